"""The `duly` command line."""

import sys
from io import TextIOWrapper
from typing import Any

import click

from duly.cli.commands import agents, backtest, demo, diagnostics, extract, gateway, ledger, rollout, servers
from duly.cli.output import escape_controls
lazy from duly.core import Rejected
lazy from duly.ledger import LedgerError
lazy from duly.models import ModelError

# The optional packages that duly imports, each with the extra that installs it.
EXTRA_BY_PACKAGE = {
    "mistralrs": "local",
    "huggingface_hub": "local",
    "mcp": "mcp",
    "mcp_types": "mcp",
    "cel": "mcp",
    "starlette": "console",
    "uvicorn": "console",
    "jinja2": "console",
    "jwt": "console",
    "psycopg": "postgres",
    "psycopg_pool": "postgres",
    "temporalio": "temporal",
    "opentelemetry": "otel",
    "apprise": "notify",
    "standardwebhooks": "notify",
    "ag_ui": "agui",
    "pypdfium2": "documents",
    "docx": "documents",
    "python_calamine": "documents",
    "botocore": "bedrock",
}


class CommandGroup(click.Group):
    """Reports an expected error in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
            raise
        except Exception as error:
            if message := describe_expected_error(error):
                raise click.ClickException(escape_controls(message)) from None
            raise


def describe_expected_error(error: Exception) -> str | None:
    """Return a message for an error in the environment, or None for a bug, which keeps its traceback."""
    for cause in (error, error.__cause__):
        package = cause.name or "" if isinstance(cause, ModuleNotFoundError) else ""
        if extra := EXTRA_BY_PACKAGE.get(package.partition(".")[0]):
            return f'This needs {package}, which is not installed. Run: pip install "duly[{extra}]"'

    return str(error) if isinstance(error, Rejected | LedgerError | ModelError | OSError) else None


COMMANDS = (
    agents.run_command,
    agents.chat_command,
    agents.worker_command,
    servers.console_command,
    demo.demo_command,
    diagnostics.lint_command,
    diagnostics.parse_command,
    extract.extract_command,
    gateway.gateway_command,
    ledger.approve_command,
    ledger.deny_command,
    ledger.resolve_command,
    ledger.report_command,
    ledger.ops_command,
    ledger.show_command,
    ledger.export_command,
    ledger.prune_command,
    ledger.reconcile_command,
    backtest.backtest_command,
    rollout.decisions_command,
    rollout.pause_command,
    rollout.unpause_command,
    servers.serve_command,
)


@click.group("duly", cls=CommandGroup, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="duly")
def main() -> None:
    """A model proposes; duly decides whether the proposal may run, runs it once, and proves what happened.

    Start with `duly demo`. Each command's --help has an example.
    """
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON and CSV are UTF-8, whatever the locale of a pipe
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")  # so that invalid UTF-8 is reported by name
