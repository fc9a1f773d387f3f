"""`duly lint` and `duly parse`, which check declarations and replies and run nothing."""

import io
import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from duly.cli.options import app_option, json_option, load_runtime
from duly.cli.output import escape_line, format_call, format_json_line
lazy from duly.actions import ActionSpace
lazy from duly.actions.parsing.common import MAX_REPLY_CHARACTERS
lazy from duly.cli.commands.gateway import inspect_servers
lazy from duly.cli.commands.servers import report_config_errors, require_mcp_sdk
lazy from duly.core import Rejected
lazy from duly.core.serialization import parse_json_float
lazy from duly.mcp.gateway.review import lint_catalog
lazy from duly.tools.lint import LintFinding, lint_tools
lazy from duly.web import ConfigError


@click.command("lint")
@app_option
@click.option(
    "--config", "-c", type=click.Path(dir_okay=False, path_type=Path), help="A gateway's file, in place of --app."
)
@json_option
def lint_command(app: str | None, config: Path | None, as_json: bool) -> None:
    """Audit tools against the contract checklist.

    Each finding comes with its fix. The exit code is 1 if there is any, so it can guard a build. To waive one, name
    it in the tool's options: waive="no_verify", or waive="raw_command:sql" for one argument.

    \b
      duly lint --app shop:runtime
      duly lint --config gateway.toml
    """
    tool_count, findings = _lint_gateway(config) if config else _lint_app(app)
    for finding in findings:
        if as_json:
            click.echo(format_json_line(asdict(finding)))
            continue
        location = escape_line(f"{finding.tool}({finding.argument})" if finding.argument else finding.tool)
        click.echo(f"{click.style(location, bold=True)}: {click.style(finding.code, fg='yellow')}: {finding.message}")
        click.echo(f"  fix: {escape_line(finding.fix)}")
    if not as_json:
        click.echo(f"Tools audited: {tool_count}. Findings: {len(findings)}.")
    raise click.exceptions.Exit(1 if findings else 0)


def _lint_app(app: str | None) -> tuple[int, list[LintFinding]]:
    tools = load_runtime(app).tools
    return len(tools), lint_tools(tools.values())


def _lint_gateway(config: Path) -> tuple[int, list[LintFinding]]:
    """Start the servers, which have the schemas, and audit their tools. A tool that cannot be audited is an error."""
    require_mcp_sdk()

    with report_config_errors():
        servers, catalog = inspect_servers(config, None)
        if issues := [*servers.connection_issues, *catalog.issues, *catalog.changes]:
            raise ConfigError(config, map(str, issues))
    return len(catalog.served_tools), lint_catalog(catalog)


@click.command("parse")
@click.option(
    "--tools",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help='A JSON list of tools, each {"name", "description", "parameters"}. Default: the tools of --app.',
)
@app_option
@json_option
def parse_command(tools: Path | None, app: str | None, as_json: bool) -> None:
    """Show the calls in a model's reply, or why it is rejected.

    Reads the reply from standard input, in any model's format, and checks each call against its tool's schema.
    Nothing runs. Exits with 1 if the reply is rejected. With --json, prints one object: `decisions`, `layer`, `errors`.

    \b
    Example:
      echo 'get_weather(city="Oslo", days="3")' | duly parse --tools tools.json
    """
    if not tools and not app:
        raise click.UsageError("Name the tools with --tools FILE or --app module:name.")
    space = _read_tools(tools) if tools else load_runtime(app).space
    try:
        decisions = space.decide(_read_reply())
    except Rejected as rejection:
        if as_json:
            errors = [{"code": error.code, "message": error.message, "path": error.path} for error in rejection.errors]
            click.echo(format_json_line({"decisions": [], "layer": rejection.layer, "errors": errors}))
        else:
            lines = [f"rejected at {rejection.layer}", *(f"  {escape_line(str(error))}" for error in rejection.errors)]
            click.echo("\n".join(lines), err=True)
        raise SystemExit(1) from None
    calls = [
        (decision.action, space.actions[decision.action].dump_arguments(decision.arguments)) for decision in decisions
    ]
    if as_json:
        records = [{"action": action, "arguments": arguments} for action, arguments in calls]
        click.echo(format_json_line({"decisions": records, "layer": None, "errors": []}))
    else:
        click.echo("\n".join(format_call(*call) for call in calls))


def _read_tools(path: Path) -> ActionSpace:
    try:
        document = json.loads(path.read_bytes(), parse_float=parse_json_float)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{path} is not JSON: {error}", param_hint="--tools") from None
    tools = document.get("tools", [document]) if isinstance(document, dict) else document
    try:
        if not tools or not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ValueError('Expected a list of tools, each {"name", "description", "parameters"}.')
        return ActionSpace(tools)
    except (TypeError, ValueError) as error:
        raise click.BadParameter(escape_line(f"{path}: {error}"), param_hint="--tools") from None


def _read_reply() -> str:
    stdin = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8", newline="")
    if stdin.isatty():
        click.echo("Paste the reply, then press Ctrl-D.", err=True)
    try:
        return stdin.read(MAX_REPLY_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise click.UsageError(f"Standard input is not UTF-8 text: {error}") from None
