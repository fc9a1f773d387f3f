"""`duly backtest`: its inputs, its progress bar and its report."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from io import TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO
lazy import asyncio
lazy import gzip
lazy import zlib

import click
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from duly.cli.commands.gateway import FILE_PATH, inspect_servers
from duly.cli.commands.servers import log_to_stderr, report_config_errors, require_mcp_sdk
from duly.cli.options import json_option, ledger_options, load_runtime, make_principal, open_runtime
from duly.cli.output import escape_line, format_call, format_json_line
lazy from duly.concurrency import ASYNC_IO, BLOCKING_IO, run_sync
lazy from duly.core import Principal
lazy from duly.mcp.gateway.proxy import GatewayToolSet
lazy from duly.runtime import Runtime
lazy from duly.runtime.backtest import Backtest, Change
lazy from duly.runtime.recordings import (
    RecordedCall,
    count_ledger_calls,
    iter_conversation_calls,
    iter_ledger_calls,
    parse_conversation,
)

MAX_LINE_LENGTH = 64 * 2**20
MAX_CALL_LENGTH = 200
MAX_UNDECLARED_NAMES = 100

type ReportProgress = Callable[[int], None]


@click.command("backtest")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@ledger_options
@click.option("--config", "-c", "config_path", type=FILE_PATH, help="A gateway's file, instead of --app.")
@click.option("--principal", "principal_id", default="anonymous", metavar="ID", help="The caller in FILES.")
@click.option("--tenant", default="default", help="The tenant of --principal.")
@click.option("--scope", "scopes", multiple=True, help="A scope of --principal. Repeatable. Default: all of them.")
@json_option
def backtest_command(
    files: tuple[Path, ...],
    ledger: str | None,
    app: str | None,
    config_path: Path | None,
    principal_id: str,
    tenant: str,
    scopes: tuple[str, ...],
    as_json: bool,
) -> None:
    """List the recorded calls that the present declarations would treat differently.

    The calls are those in the ledger, or in FILES: JSON Lines of {"messages": [...]} in the Chat Completions form,
    gzipped if the name ends in .gz, or - for standard input. Rules run, but no tool does, and nothing is written.

    The exit status is 0 if no call would change, 1 if any would, and 2 if FILES had no call that could be evaluated.
    With --json each line is a change, and the last is {"summary": ...}.

    \b
    Examples:
      duly backtest --app shop:runtime
      duly backtest --config gateway.toml conversations.jsonl.gz
    """
    log_to_stderr(verbose=False)
    runtime = _load_policy(app, config_path, ledger, needs_ledger=not files)
    all_scopes = [scope for tool in runtime.tools.values() for scope in tool.options.scopes]
    principal, report = make_principal(principal_id, tenant, scopes or tuple(all_scopes)), Report(as_json)
    total = (
        sum(path.stat().st_size for path in files if path.is_file()) if files else count_ledger_calls(runtime.ledger)
    )

    # A gateway's hooks are coroutines. An application's may need this thread, as a database connection does.
    with closing(runtime.executor.create_backtest(ASYNC_IO if config_path else BLOCKING_IO)) as backtest:

        async def evaluate_calls(advance: ReportProgress) -> None:
            calls = FileReader(runtime, principal, backtest, report, advance).iter_calls(files)
            for call in calls if files else iter_ledger_calls(runtime.ledger):
                report.add_call(await backtest.evaluate_call(call))
                advance(0 if files else 1)

        with show_progress(total, report) as advance:
            (asyncio.run if config_path else run_sync)(evaluate_calls(advance))
        report.print_summary(backtest.deps_readers)
    raise click.exceptions.Exit(1 if report.changes else 2 if files and not report.call_count else 0)


def _load_policy(app: str | None, config_path: Path | None, ledger: str | None, needs_ledger: bool) -> Runtime:
    if not config_path:
        if not app:
            raise click.UsageError("Name the policy with --app module:name, or with --config gateway.toml.")
        return (
            open_runtime(app, ledger) if needs_ledger else click.get_current_context().with_resource(load_runtime(app))
        )
    require_mcp_sdk()
    with report_config_errors():
        servers, catalog = inspect_servers(config_path, ledger)
    if issues := [*servers.connection_issues, *catalog.issues]:
        raise click.ClickException("\n".join(escape_line(f"{config_path}: {issue}") for issue in issues))
    runtime = click.get_current_context().with_resource(GatewayToolSet(catalog, servers.ledger).runtime)
    if needs_ledger and not runtime.ledger.exists():
        raise click.ClickException(f"The ledger of {config_path} does not exist yet. Name another with --ledger.")
    return runtime


@contextmanager
def show_progress(total: int, report: Report) -> Iterator[ReportProgress]:
    """Show a bar on standard error, if that is a terminal, and yield the function that advances it."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda _: None
        return
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[report].call_count:,} calls")
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        task = progress.add_task("", total=total or None, report=report)
        yield lambda amount: progress.advance(task, amount) if amount else None


class FileReader:
    """Reads conversations, each of which starts with no limit usage and no earlier write."""

    def __init__(
        self, runtime: Runtime, principal: Principal, backtest: Backtest, report: Report, advance: ReportProgress
    ) -> None:
        self.runtime, self.principal, self.backtest = runtime, principal, backtest
        self.report, self.advance = report, advance

    def iter_calls(self, paths: Sequence[Path]) -> Iterator[RecordedCall]:
        for path in paths:
            name = "stdin" if str(path) == "-" else click.format_filename(path)
            with click.open_file(str(path), "rb") as file:
                try:
                    for number, line in enumerate(self._iter_lines(file, path.suffix.lower() == ".gz"), 1):
                        yield from self._iter_line_calls(f"{name}:{number}", line.lstrip("\ufeff"))
                except (gzip.BadGzipFile, zlib.error, EOFError) as error:
                    raise click.UsageError(escape_line(f"{name} is not a complete gzip file: {error}.")) from None

    def _iter_lines(self, file: BinaryIO | Any, is_compressed: bool) -> Iterator[str]:
        """Yield each line. A line above the size limit is truncated to just past the limit."""
        text = TextIOWrapper(gzip.GzipFile(fileobj=file) if is_compressed else file, "utf-8", "surrogateescape")
        position, is_seekable = 0, file.seekable()
        try:
            while line := text.readline(MAX_LINE_LENGTH + 1):
                yield line
                while len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                    line = text.readline(MAX_LINE_LENGTH + 1)
                if is_seekable:
                    self.advance(file.tell() - position)
                    position = file.tell()
        finally:
            text.detach()

    def _iter_line_calls(self, source: str, line: str) -> Iterator[RecordedCall]:
        try:
            if len(line) > MAX_LINE_LENGTH:
                raise ValueError(f"It is longer than {MAX_LINE_LENGTH:,} characters.")
            messages = parse_conversation(line) if line.strip("\0 \t\n") else ()
        except ValueError as error:
            self.report.add_malformed_line(source, str(error))
            return
        registry = self.runtime.executor.registry
        self.backtest.reset()
        for call in iter_conversation_calls(source, messages, registry, self.principal, time.time()):
            if registry.find_by_name(call.action):
                yield call
            else:
                self.report.add_undeclared_call(call.action)


@dataclass
class Report:
    """Prints each change as it is found, and keeps only counts."""

    as_json: bool
    call_count: int = 0
    malformed_count: int = 0
    changes: Counter[tuple[str, str, str, str]] = field(default_factory=Counter)
    undeclared: Counter[str] = field(default_factory=Counter)

    def add_call(self, change: Change | None) -> None:
        self.call_count += 1
        if change is None:
            return
        decision = change.decision
        code = "replayed" if change.after == "replay" else decision.code
        self.changes[decision.action, change.before, change.after, code] += 1
        if self.as_json:
            errors = [{"code": error.code, "message": error.message, "path": error.path} for error in decision.errors]
            record: dict[str, Any] = {
                "source": change.source,
                "action": decision.action,
                "arguments": decision.arguments,
            }
            record |= {"before": change.before, "after": change.after, "layer": decision.layer, "errors": errors}
            print(format_json_line(record | {"reads_deps": change.deps_readers}))
            return
        call = format_call(decision.action, decision.arguments)
        call = call if len(call) <= MAX_CALL_LENGTH else f"{call[:MAX_CALL_LENGTH]}…"
        marker = f"[reads ctx.deps: {', '.join(change.deps_readers)}]" if change.deps_readers else ""
        parts = [change.source, f"{change.before} → {change.after}", call, *map(str, decision.errors[:1]), marker]
        print(escape_line("  ".join(filter(None, parts))))

    def add_malformed_line(self, source: str, reason: str) -> None:
        self.malformed_count += 1
        click.echo(escape_line(f"{source}: skipped. {reason}"), file=sys.stderr)

    def add_undeclared_call(self, name: str) -> None:
        name = name[:MAX_CALL_LENGTH]
        self.undeclared[name if name in self.undeclared or len(self.undeclared) < MAX_UNDECLARED_NAMES else "…"] += 1

    def print_summary(self, deps_readers: set[tuple[str, str]]) -> None:
        rows = [
            {"action": action, "before": before, "after": after, "code": code, "count": count}
            for (action, before, after, code), count in self.changes.most_common()
        ]
        readers = [f"{action}.{hook}" for action, hook in sorted(deps_readers)]
        if self.as_json:
            summary = {"calls": self.call_count, "changed": self.changes.total(), "changes": rows}
            summary |= {"malformed_lines": self.malformed_count, "undeclared": self.undeclared, "reads_deps": readers}
            print(format_json_line({"summary": summary}))
            return
        lines = [""] * bool(rows) + ["{count:8,}  {action}  {before} → {after}  {code}".format(**row) for row in rows]
        lines.append(f"{self.changes.total():,} of {self.call_count:,} calls would change.")
        if not self.call_count:
            lines.append("No call of a declared tool was found.")
        if readers:
            lines.append(f"These read ctx.deps, so they saw today's data: {', '.join(readers)}.")
        if self.undeclared:
            names = ", ".join(f"{name} ({count:,})" for name, count in self.undeclared.most_common())
            lines.append(f"Not declared, so not evaluated: {names}.")
        if self.malformed_count:
            lines.append(f"Malformed lines skipped: {self.malformed_count:,}.")
        print("\n".join(escape_line(line.rstrip()) for line in lines))
