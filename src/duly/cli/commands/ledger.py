"""The commands that review, list and maintain the operations in a ledger."""

import csv
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import click

from duly.cli.commands.rollout import iterate_decisions
from duly.cli.options import (
    filter_options,
    json_option,
    ledger_options,
    make_approver,
    open_runtime,
    parse_duration,
    reviewer_options,
)
from duly.cli.output import (
    escape_cell,
    escape_controls,
    escape_line,
    format_call,
    format_detail,
    format_json_line,
    format_outcome,
    format_status,
    format_timestamp,
    print_outcome,
)
lazy from duly.actions.parsing import parse_arguments
lazy from duly.concurrency import BLOCKING_IO, iterate_sync, run_sync
lazy from duly.core import Outcome, Rejected, Status
lazy from duly.ledger import LedgerUnavailable, operations
lazy from duly.ledger.admin import prune_ledger
lazy from duly.ledger.operations import Operation
lazy from duly.runtime import Runtime
lazy from duly.runtime.executor import PAGE_SIZE


def parse_edits(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else parse_arguments(text)
    except Rejected:
        raise click.BadParameter("""it must be one JSON object, such as '{"amount": 450}'.""") from None


@click.command("approve")
@click.argument("operation_id")
@click.option("--arguments", metavar="JSON", callback=parse_edits, help="New values for editable arguments.")
@click.option("--scope", "scopes", multiple=True, metavar="SCOPE", help="A scope that the approver has. Repeatable.")
@reviewer_options
@ledger_options
@json_option
def approve_command(
    operation_id: str,
    arguments: dict[str, Any] | None,
    scopes: tuple[str, ...],
    by: str,
    tenant: str,
    ledger: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Approve a pending write.

    With --app it is checked again and runs now. Without, the approval is recorded, and a process that has the tool runs
    it at its next reconcile. Approving twice runs it once. If the write needs several approvers, this counts as one
    of them. Exits with 1 if it is rejected, failed or unknown.

    \b
    Examples:
      duly approve op_6641b340cdb5f5aac1d2e1df1 --app shop:runtime
      duly approve op_6641b340cdb5f5aac1d2e1df1 --arguments '{"amount": 450}'
      duly approve op_6641b340cdb5f5aac1d2e1df1 --by dana --scope finance
    """
    with report_rejection(tenant):
        outcome = open_runtime(app, ledger).approve(operation_id, make_approver(by, tenant, scopes), arguments)
    report_review(outcome, as_json, expected_statuses=("success", "accepted", "pending"))


@click.command("deny")
@click.argument("operation_id")
@click.option("--reason", default="", help="The reason, which is recorded and returned to the model.")
@reviewer_options
@ledger_options
@json_option
def deny_command(
    operation_id: str, reason: str, by: str, tenant: str, ledger: str | None, app: str | None, as_json: bool
) -> None:
    """Deny a pending write permanently.

    Exits with 1 if it is too late, because the write has already been sent.

    \b
    Example:
      duly deny op_6641b340cdb5f5aac1d2e1df1 --reason "The parcel was signed for."
    """
    with report_rejection(tenant):
        outcome = open_runtime(app, ledger).deny(operation_id, by=make_approver(by, tenant), reason=reason)
    report_review(
        outcome,
        as_json,
        expected_statuses=("rejected",),
        mismatch_message="Not denied: it no longer waits for a person.",
    )


@click.command("resolve")
@click.argument("operation_id")
@click.option("--applied", is_flag=True, help="You found that it happened.")
@click.option("--not-applied", is_flag=True, help="You found that it did not happen, and never will.")
@reviewer_options
@ledger_options
@json_option
def resolve_command(
    operation_id: str,
    applied: bool,
    not_applied: bool,
    by: str,
    tenant: str,
    ledger: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Record whether an unknown or accepted write took effect.

    Try `duly reconcile` first. If the write stays unknown, look in the backend and say what you found: its resource
    then accepts writes again. After --not-applied the same call may run again, so be sure. Exits with 1 if the write
    already has the opposite status.

    \b
    Example:
      duly resolve op_6641b340cdb5f5aac1d2e1df1 --applied
    """
    if applied == not_applied:
        raise click.UsageError("Say what you found in the backend: either --applied or --not-applied.")
    with report_rejection(tenant):
        outcome = open_runtime(app, ledger).resolve(operation_id, by=make_approver(by, tenant), applied=applied)
    expected_statuses = ("success",) if applied else ("failure", "rejected")
    report_review(outcome, as_json, expected_statuses, mismatch_message="Not changed: it has the opposite status.")


@click.command("report")
@click.argument("reference")
@click.option("--applied", is_flag=True, help="The backend has applied it.")
@click.option("--not-applied", is_flag=True, help="The backend will never apply it.")
@click.option("--evidence", metavar="JSON", callback=parse_edits, help="An object to store with the result.")
@click.option("--tenant", help="The write's tenant, if several tenants have the reference.")
@ledger_options
@json_option
def report_command(
    reference: str,
    applied: bool,
    not_applied: bool,
    evidence: dict[str, Any] | None,
    tenant: str | None,
    ledger: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Record a backend's final result for an accepted write.

    REFERENCE is the backend's id, which `duly show` prints. If no write has it yet, the report is kept for it.
    Exits with 1 if --not-applied names a write that is already a success.

    \b
    Example:
      duly report re_1 --applied --evidence '{"event": "evt_7"}'
    """
    if applied == not_applied:
        raise click.UsageError("Pass either --applied or --not-applied.")
    try:
        outcome = open_runtime(app, ledger).report_result(reference, applied, evidence, tenant=tenant)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if outcome is None:
        click.echo("No write has this reference yet. The report is stored, and applies when one does.", err=True)
        return
    expected_statuses = ("success",) if applied else ("failure",)
    report_review(outcome, as_json, expected_statuses, mismatch_message="Not changed: it has the opposite status.")


MAX_CALL_LENGTH = 200


@click.command("ops")
@filter_options
@ledger_options
@json_option
def ops_command(status: Status | None, tenant: str | None, ledger: str | None, app: str | None, as_json: bool) -> None:
    """List the writes in a ledger, oldest first.

    Each line has the id, the time in UTC, the status, who asked, the call, and any error codes. With --json each line
    is an outcome. Sensitive arguments are masked.

    \b
    Examples:
      duly ops --status pending
      duly ops --ledger shop.db --json | jq .arguments
    """
    format_record = format_json_line if as_json else format_summary
    is_empty = True
    for page in iterate_pages(open_runtime(app, ledger), status, tenant):
        click.echo("\n".join(format_record(serialize_operation(operation)) for operation in page))
        is_empty = False
    if is_empty and not as_json:
        click.echo("No operation matches." if status or tenant else "The ledger has no operations.", err=True)


def format_summary(record: dict[str, Any]) -> str:
    requester = record["principal"] if record["tenant"] == "default" else f"{record['tenant']}/{record['principal']}"
    call = format_call(record["action"], record["arguments"])
    if len(call) > MAX_CALL_LENGTH:
        call = f"{call[:MAX_CALL_LENGTH]}… (cut: see `duly show`)"
    codes = escape_line("".join(f"  {error['code']}" for error in record["errors"]))
    created_at = record["created_at"][:19].replace("T", " ")
    status = format_status(record["status"])
    return f"{record['operation_id']}  {created_at}  {status}  {escape_line(requester)}  {call}{codes}"


@click.command("show")
@click.argument("operation_id")
@ledger_options
@json_option
def show_command(operation_id: str, ledger: str | None, app: str | None, as_json: bool) -> None:
    """Show one write, with its evidence and history.

    The key is what the tool got as ctx.key: search the backend for it. The history has every change of state, with its
    time in UTC and who caused it. Sensitive arguments are masked.

    \b
    Example:
      duly show op_6641b340cdb5f5aac1d2e1df1
    """
    runtime = open_runtime(app, ledger)
    with report_rejection():
        runtime.outcome(operation_id)  # records an expired lease or an expired approval, so that the history has it
    operation = run_sync(runtime.ledger.read(BLOCKING_IO, lambda db: operations.get_operation(db, operation_id)))
    record, [events] = serialize_operation(operation), load_histories(runtime, [operation_id])
    if as_json:
        click.echo(format_json_line(record | {"events": events}))
        return
    lines = format_outcome(record)
    lines += [format_detail(name, record[name]) for name in ("principal", "tenant", "request", "key")]
    lines += [format_detail("edited", f"{name} by {editor}") for name, editor in operation.editors.items()]
    if record["status"] == "pending" and operation.due_at:
        lines.append(format_detail("expires", format_timestamp(operation.due_at)))
    lines.append(format_detail("history", "pruned" if operation.pruned else "").rstrip())
    for event in events:
        actor = event["actor"] and f"by {event['actor']}"
        message = "  ".join(filter(None, [f"{event['event']} → {event['state']}", actor, event["codes"]]))
        lines.append(f"    {event['at']}  {escape_line(message)}")
    click.echo("\n".join(lines))


TEXT_COLUMNS = (
    "operation_id",
    "created_at",
    "updated_at",
    "tenant",
    "principal",
    "request",
    "key",
    "action",
    "status",
    "layer",
    "verified_at",
)
JSON_COLUMNS = (
    "arguments",
    "value",
    "errors",
    "retryable",
    "partial",
    "evidence",
    "events",
    "facts",
    "preview",
    "approvers",
    "proposed_arguments",
)
DECISION_TEXT_COLUMNS = ("decision_id", "created_at", "tenant", "principal", "request", "action", "verdict", "layer")
DECISION_JSON_COLUMNS = ("operation_id", "observed", "count", "arguments", "errors")


@click.command("export")
@click.option(
    "--format", "output_format", type=click.Choice(["jsonl", "csv"]), help="Default: csv for FILE.csv, else jsonl."
)
@click.option("--json", "output_format", flag_value="jsonl", help="The same as --format jsonl.")
@click.option("--output", "-o", metavar="FILE", type=click.Path(path_type=Path), help="Write to this new file.")
@click.option("--decisions", is_flag=True, help="Export the decision log instead of the writes.")
@filter_options
@ledger_options
def export_command(
    output_format: str | None,
    output: Path | None,
    decisions: bool,
    status: Status | None,
    tenant: str | None,
    ledger: str | None,
    app: str | None,
) -> None:
    """Export writes and their history, for an audit.

    One operation a line, oldest first, with sensitive arguments masked. In CSV the nested values are JSON, and no cell
    can become a formula in a spreadsheet.

    \b
    Examples:
      duly export > ledger.jsonl
      duly export --tenant acme --output acme.csv
      duly export --decisions --output decisions.csv
    """
    if decisions and status:
        raise click.UsageError("--status selects writes. Leave it out with --decisions.")
    runtime = open_runtime(app, ledger)
    rows = iterate_decisions(runtime, tenant) if decisions else iterate_records(runtime, status, tenant)
    columns = (DECISION_TEXT_COLUMNS, DECISION_JSON_COLUMNS) if decisions else (TEXT_COLUMNS, JSON_COLUMNS)
    as_csv = output_format == "csv" if output_format else bool(output and output.suffix.lower() == ".csv")
    # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
    with open_output(output, "utf-8-sig" if as_csv else "utf-8") as file:
        if as_csv:
            write_csv(rows, file, *columns)
        else:
            file.writelines(f"{format_json_line(row)}\n" for row in rows)


def iterate_records(runtime: Runtime, status: Status | None, tenant: str | None) -> Iterator[dict[str, Any]]:
    for page in iterate_pages(runtime, status, tenant):
        for operation, events in zip(page, load_histories(runtime, [item.id for item in page]), strict=True):
            yield serialize_operation(operation) | {"events": events}


@contextmanager
def open_output(path: Path | None, encoding: str) -> Iterator[TextIO]:
    """Yield standard output, or a new file with the ledger's permissions that is deleted if the export fails."""
    if path is None:
        yield sys.stdout
        sys.stdout.flush()
        return
    if os.path.lexists(path):
        raise click.ClickException(f"{path} exists. Name a new file.")
    path.touch(0o600, exist_ok=False)
    try:
        with path.open("w", encoding=encoding, newline="") as file:
            yield file
    except BaseException:
        path.unlink()
        raise


def write_csv(
    rows: Iterable[dict[str, Any]], file: TextIO, text_columns: Sequence[str], json_columns: Sequence[str]
) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*text_columns, *json_columns])
    for row in rows:
        texts = [escape_line(row[name] or "") for name in text_columns]
        texts += ["" if row[name] is None else format_json_line(row[name]) for name in json_columns]
        writer.writerow(map(escape_cell, texts))


@click.command("prune")
@click.option(
    "--older-than", type=parse_duration, required=True, help="How long ago a write became final, such as 90d."
)
@click.option("--forget", is_flag=True, help="Also delete tombstones, runs of that age and undelivered contents.")
@ledger_options
@json_option
def prune_command(older_than: float, forget: bool, ledger: str | None, app: str | None, as_json: bool) -> None:
    """Delete the contents of old writes that are final, and old entries of the decision log.

    Arguments, results and history are deleted, so export first. A tombstone stays, so a duplicate is still a replay.
    A write is kept if it is pending or unknown, if its outcome is undelivered, or if a limit still counts it.

    Use --forget only if requests so old are never sent again: one that is would run again, unless its tool has
    `once_per`.

    \b
    Example:
      duly export --output 2027-q1.jsonl && duly prune --older-than 90d
    """
    pruned = run_sync(prune_ledger(BLOCKING_IO, open_runtime(app, ledger).ledger, older_than, forget=forget))._asdict()
    click.echo(
        format_json_line(pruned) if as_json else "Pruned: {operations:,} operations, {runs:,} runs.".format(**pruned)
    )


@click.command("reconcile")
@click.option("--watch", is_flag=True, help="Keep going until interrupted, and print only what changes.")
@click.option("--every", type=parse_duration, default="5s", show_default=True, help="The interval of --watch.")
@ledger_options
@json_option
def reconcile_command(watch: bool, every: float, ledger: str | None, app: str | None, as_json: bool) -> None:
    """Verify unknown and accepted writes, and run approved ones.

    It asks each tool's `verify` whether an unknown write took effect, runs what was approved elsewhere, and resumes
    interrupted batches. That requires the tools, so name the application. It prints each write that it examined.

    \b
    Examples:
      duly reconcile --app shop:runtime
      duly reconcile --app shop:runtime --watch --every 30s
    """
    runtime = open_runtime(app, ledger)
    if not app:
        click.echo("Without --app nothing can be verified or run. Only what has timed out is recorded.", err=True)
        click.echo("A running gateway verifies and runs its own writes.", err=True)
    if watch:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            watch_ledger(runtime, every, as_json)
        return
    outcomes = runtime.reconcile()
    for outcome in outcomes:
        print_outcome(outcome, as_json)
    if not as_json:
        unknown_count = sum(outcome.status == "unknown" for outcome in outcomes)
        hint = " Look in the backend, then use `duly resolve`." if unknown_count and app else ""
        click.echo(f"{len(outcomes):,} examined, {unknown_count:,} still unknown.{hint}", err=True)


def watch_ledger(runtime: Runtime, interval: float, as_json: bool) -> None:
    printed: set[tuple[str | None, str]] = set()
    while True:
        try:
            outcomes = runtime.reconcile()
        except LedgerUnavailable as error:
            click.echo(escape_controls(f"{error} Trying again in {interval:g} s."), err=True)
        else:
            for outcome in outcomes:
                if (outcome.operation_id, outcome.status) not in printed:
                    print_outcome(outcome, as_json)
            printed = {(outcome.operation_id, outcome.status) for outcome in outcomes}
        time.sleep(interval)


def iterate_pages(runtime: Runtime, status: Status | None, tenant: str | None) -> Iterator[list[Operation]]:
    """Yield pages of operations in their current state, oldest first."""
    records = iterate_sync(runtime.executor.iter_operations(BLOCKING_IO, status, tenant))
    while page := list(islice(records, PAGE_SIZE)):
        yield page


def load_histories(runtime: Runtime, ids: list[str]) -> list[list[dict[str, Any]]]:
    """Return each operation's events, oldest first, as JSON values."""
    histories = run_sync(runtime.ledger.read(BLOCKING_IO, lambda db: operations.list_histories(db, ids)))
    return [
        [
            {"at": format_timestamp(e.at), "event": e.event, "state": e.state, "actor": e.actor, "codes": e.codes}
            for e in events
        ]
        for events in histories
    ]


@contextmanager
def report_rejection(tenant: str | None = None) -> Iterator[None]:
    """Report a rejected command in words that cannot be mistaken for a rejection of the write."""
    try:
        yield
    except Rejected as rejection:
        message = " ".join(map(str, rejection.errors))
        if tenant and isinstance(rejection, LookupError):
            message += f" Only the tenant {tenant!r} was searched: --tenant names another."
        raise click.ClickException(escape_controls(message)) from None


def report_review(
    outcome: Outcome, as_json: bool, expected_statuses: Collection[str], mismatch_message: str = ""
) -> None:
    """Print an operation after a review action, and exit with 1 unless its status is in `expected_statuses`."""
    print_outcome(outcome, as_json)
    if outcome.status not in expected_statuses:
        if mismatch_message and not as_json:
            click.echo(mismatch_message, err=True)
        raise click.exceptions.Exit(1)


def serialize_operation(operation: Operation) -> dict[str, Any]:
    """Return an operation's masked outcome as JSON values, with its idempotency key and timestamps."""
    return operation.to_outcome().to_json() | {
        "key": operation.key,
        "created_at": format_timestamp(operation.created_at),
        "updated_at": format_timestamp(operation.updated_at),
    }
