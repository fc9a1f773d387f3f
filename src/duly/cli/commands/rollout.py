"""The commands that operate a policy: `duly decisions`, `pause` and `unpause`."""

import getpass
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click

from duly.cli.options import json_option, ledger_options, open_runtime
from duly.cli.output import escape_line, format_call, format_json_line, format_status, format_timestamp
lazy from duly.concurrency import BLOCKING_IO, iterate_sync, run_sync
lazy from duly.ledger import decisions, pauses
lazy from duly.ledger.pauses import Pause, PauseEvent
lazy from duly.runtime import Runtime

MAX_CALL_LENGTH = 200


@click.command("decisions")
@click.option("--tenant", help="Only this tenant's.")
@click.option("--observed/--enforced", default=None, help="Only what observe mode would have done, or only the rest.")
@click.option("--summary", is_flag=True, help="Count the calls by tool and code.")
@ledger_options
@json_option
def decisions_command(
    tenant: str | None, observed: bool | None, summary: bool, ledger: str | None, app: str | None, as_json: bool
) -> None:
    """List the rejected writes, and what observe mode would have stopped, oldest first.

    Each line has the time in UTC, the decision, who asked, the call, its layer and its codes. With --json each line is
    an outcome. Sensitive arguments are masked.

    \b
    Examples:
      duly decisions --observed --summary
      duly decisions --tenant acme --json | jq .errors
    """
    runtime, is_empty = open_runtime(app, ledger), True
    records = _count_calls(runtime, tenant, observed) if summary else iterate_decisions(runtime, tenant, observed)
    for record in records:
        is_empty = False
        click.echo((format_json_line if as_json else _format_count if summary else _format_decision)(record))
    if is_empty and not as_json:
        click.echo("No decision matches." if tenant or observed is not None else "The decision log is empty.", err=True)


def iterate_decisions(runtime: Runtime, tenant: str | None, observed: bool | None = None) -> Iterator[dict[str, Any]]:
    records = iterate_sync(runtime.executor.iter_decisions(BLOCKING_IO, tenant, observed))
    return (record.to_json() for record in records)


def _count_calls(runtime: Runtime, tenant: str | None, observed: bool | None) -> Iterator[dict[str, Any]]:
    count = partial(decisions.count_decisions, tenant=tenant, observed=observed)
    return (row._asdict() for row in run_sync(runtime.ledger.read(BLOCKING_IO, count)))


def _format_verdict(record: dict[str, Any]) -> str:
    return f"would {record['verdict']:6}" if record["observed"] else f"{format_status('rejected')}    "


def _format_count(row: dict[str, Any]) -> str:
    return f"{row['call_count']:8,}  {_format_verdict(row)}  {escape_line(f'{row["action"]}  {row["code"]}')}"


def _format_decision(record: dict[str, Any]) -> str:
    requester = record["principal"] if record["tenant"] == "default" else f"{record['tenant']}/{record['principal']}"
    call = format_call(record["action"], record["arguments"])
    call = call if len(call) <= MAX_CALL_LENGTH else f"{call[:MAX_CALL_LENGTH]}…"
    codes = " ".join(error["code"] for error in record["errors"])
    parts = [record["created_at"][:19].replace("T", " "), _format_verdict(record), escape_line(requester), call]
    parts += [escape_line(f"{record['layer']}: {codes}")] if codes else []
    parts += [f"(and {record['count'] - 1:,} earlier)"] if record["count"] > 1 else []
    return "  ".join(parts)


def pause_options[F: Callable[..., Any]](command: F) -> F:
    """Add --tool, --tenant, --by, --ledger, --app and --json."""
    tool = click.option("--tool", help="The tool's name. Default: all tools.")
    tenant = click.option("--tenant", help="Default: all tenants.")
    by = click.option("--by", default=getpass.getuser, show_default="the login name", help="The operator to record.")
    return tool(tenant(by(ledger_options(json_option(command)))))


@click.command("pause")
@pause_options
@click.option("--reason", default="", help="The reason, which is recorded. The model does not see it.")
@click.option("--list", "only_list", is_flag=True, help="Change nothing: show the pauses in force and their history.")
def pause_command(
    tool: str | None,
    tenant: str | None,
    by: str,
    ledger: str | None,
    app: str | None,
    as_json: bool,
    reason: str,
    only_list: bool,
) -> None:
    """Stop writes, in every process that uses the ledger.

    New writes are rejected as `paused`, and approved ones wait. Reads, and writes that are already running, continue.

    \b
    Examples:
      duly pause --reason "Refunds are being paid twice."
      duly pause --tool refund_order --tenant acme
      duly pause --list
    """
    runtime = open_runtime(app, ledger)
    if not only_list:
        try:
            runtime.pause_writes(tool, tenant, by=by, reason=reason)
        except ValueError as error:
            raise click.UsageError(escape_line(str(error))) from None
        if tool and not app and not run_sync(runtime.ledger.read(BLOCKING_IO, partial(pauses.has_writes, tool))):
            click.echo(escape_line(f"The ledger has no write of a tool named {tool}. Check its spelling."), err=True)
    _print_pauses(runtime, as_json, shows_history=only_list)


@click.command("unpause")
@pause_options
def unpause_command(
    tool: str | None, tenant: str | None, by: str, ledger: str | None, app: str | None, as_json: bool
) -> None:
    """Lift the pause that was set with the same --tool and --tenant.

    It prints the pauses that remain, and exits with 1 if it lifted none while others are in force. Approved writes run
    at the next reconcile.

    \b
    Example:
      duly unpause --tool refund_order --tenant acme
    """
    runtime = open_runtime(app, ledger)
    try:
        was_lifted = runtime.resume_writes(tool, tenant, by=by)
    except ValueError as error:
        raise click.UsageError(escape_line(str(error))) from None
    if _print_pauses(runtime, as_json) and not was_lifted:
        raise click.ClickException("Nothing was lifted. Give the --tool and --tenant of a pause that is in force.")


def _print_pauses(runtime: Runtime, as_json: bool, shows_history: bool = False) -> list[Pause]:
    in_force = runtime.list_pauses()
    history = run_sync(runtime.ledger.read(BLOCKING_IO, pauses.list_pause_events)) if shows_history else []
    if as_json:
        record = {"pauses": [*map(_serialize_pause, in_force)]}
        click.echo(
            format_json_line(record | {"history": [*map(_serialize_pause, history)]} if shows_history else record)
        )
        return in_force
    lines = [f"Paused: {_describe_pause(pause)}" for pause in in_force] or ["Nothing is paused."]
    lines += [f"  {event.event:7}  {_describe_pause(event)}" for event in history]
    click.echo("\n".join(map(escape_line, lines)))
    return in_force


def _serialize_pause(pause: Pause | PauseEvent) -> dict[str, Any]:
    return pause._asdict() | {"at": format_timestamp(pause.at)}


def _describe_pause(pause: Pause | PauseEvent) -> str:
    target = f"{pause.tool or 'all tools'} for {f'the tenant {pause.tenant}' if pause.tenant else 'all tenants'}"
    return f"{target}, by {pause.by} at {format_timestamp(pause.at)}. {pause.reason}".rstrip()
