"""`duly gateway` and its subcommands `check`, `accept` and `init`."""

from functools import partial
from pathlib import Path
lazy import asyncio

import click

from duly.cli.commands.servers import (
    host_option,
    log_to_stderr,
    port_option,
    prepare_transport,
    report_config_errors,
    require_mcp_sdk,
    verbose_option,
)
from duly.cli.options import json_option
from duly.cli.output import escape_line, format_json_line
lazy from duly.concurrency import BLOCKING_IO, run_sync
lazy from duly.core import ANONYMOUS
lazy from duly.ledger.admin import update_pin
lazy from duly.mcp.gateway.catalog import Catalog, DefinitionChange, UpstreamServers
lazy from duly.mcp.gateway.config import GatewayConfig, load_gateway_config
lazy from duly.mcp.gateway.proxy import Gateway
lazy from duly.mcp.gateway.review import describe_policy, format_diff
lazy from duly.mcp.gateway.scaffold import generate_config
lazy from duly.web import ConfigError

DEFAULT_CONFIG_PATH = Path("gateway.toml")
FILE_PATH = click.Path(dir_okay=False, path_type=Path)

config_option = click.option(
    "--config", "-c", "config_path", type=FILE_PATH, help="The configuration file. Default: gateway.toml."
)
ledger_option = click.option(
    "--ledger", metavar="PATH|URL", help="Default: the file's `ledger`, else DULY_LEDGER, else duly.db beside the file."
)


@click.group("gateway", invoke_without_command=True)
@config_option
@ledger_option
@port_option
@host_option
@verbose_option
@click.pass_context
def gateway_command(
    ctx: click.Context, config_path: Path | None, ledger: str | None, port: int | None, host: str, verbose: bool
) -> None:
    """Put rules, approvals, limits and a ledger between an MCP client and its servers.

    \b
      duly gateway init -- npx -y @modelcontextprotocol/server-memory
      duly gateway check
      duly gateway --config gateway.toml
    """
    require_mcp_sdk()
    log_to_stderr(verbose)
    ctx.with_resource(report_config_errors())
    if ctx.invoked_subcommand:
        ctx.default_map = {ctx.invoked_subcommand: {"config_path": config_path, "ledger": ledger}}
        return
    path = config_path or DEFAULT_CONFIG_PATH
    config = _load_config(path)
    run_service = prepare_transport(host, port, config.auth)
    if config.principal and port is not None and not config.auth:
        click.echo("[principal] applies only to stdio. Over HTTP without [auth], every caller is anonymous.", err=True)
    principal = config.principal.principal if config.principal and port is None else ANONYMOUS

    async def run_gateway() -> None:
        async with _create_servers(config, path, ledger) as servers:
            await servers.check_default_ledger()
            catalog = await servers.build_catalog(store_pins=True)
            has_nothing_to_serve = len(servers.connection_issues) == len(config.servers) and not catalog.served_tools
            if has_nothing_to_serve or any(issue.is_fatal for issue in catalog.issues):
                raise ConfigError(path, map(str, servers.connection_issues + catalog.issues))
            for issue in servers.connection_issues:
                click.echo(escape_line(f"duly: {issue.message}"), err=True)
            await run_service(Gateway(servers, catalog, principal))

    asyncio.run(run_gateway())


@gateway_command.command("check")
@config_option
@ledger_option
@json_option
def check_config(config_path: Path | None, ledger: str | None, as_json: bool) -> None:
    """Report the errors in a configuration file, and list the tools to serve. No tool is called and nothing is written.

    The exit status is 1 if there is an error, or a changed tool that has not been accepted.

    \b
      duly gateway check --config gateway.toml
    """
    policies: dict[str, str] = {}
    try:
        servers, catalog = inspect_servers(config_path, ledger)
    except ConfigError as error:
        errors = error.messages
    else:
        policies = {name: describe_policy(catalog, pin) for name, (pin, _) in catalog.served_tools.items()}
        errors = [str(issue) for issue in (*servers.connection_issues, *catalog.issues, *catalog.changes)]
    if as_json:
        click.echo(format_json_line({"tools": policies, "mistakes": errors}))
    else:
        width = max(map(len, policies), default=0)
        lines = [f"{name:{width}}  {policy}" for name, policy in policies.items()]
        lines += [f"{config_path or DEFAULT_CONFIG_PATH}: {message}" for message in errors] or ["No errors."]
        click.echo("\n".join(map(escape_line, lines)))
    raise click.exceptions.Exit(1 if errors else 0)


@gateway_command.command("accept")
@click.argument("tools", nargs=-1)
@config_option
@ledger_option
@click.option("--yes", "-y", is_flag=True, help="Accept without prompting.")
def accept_changes(tools: tuple[str, ...], config_path: Path | None, ledger: str | None, yes: bool) -> None:
    """Show the changes to withheld TOOLS, by default all of them, and prompt to accept each.

    A running gateway serves an accepted tool within two seconds.

    \b
      duly gateway accept refund_order
    """
    servers, catalog = inspect_servers(config_path, ledger)
    for issue in servers.connection_issues:
        click.echo(escape_line(issue.message), err=True)
    changes = [change for change in catalog.changes if not tools or _get_tool_names(catalog, change) & set(tools)]
    for tool in tools:
        if not any(tool in _get_tool_names(catalog, change) for change in changes):
            raise click.ClickException(escape_line(f"No tool named {tool} has changed."))
    for change in changes:
        for line in format_diff(change):
            click.secho(escape_line(line), fg={"+": "green", "-": "red"}.get(line[:1]))
        if yes or click.confirm("Accept this definition?"):
            run_sync(servers.ledger.write(BLOCKING_IO, partial(update_pin, change.current)))
            click.echo(escape_line(f"Accepted {change.pinned.served_as}."))
    if not changes:
        click.echo("No tool has changed.")


@gateway_command.command("init")
@click.argument("source", nargs=-1, required=True)
@click.option(
    "--config", "-c", "--output", "-o", "config_path", type=FILE_PATH, help="The file to write. Default: gateway.toml."
)
@click.option("--name", help="The name for a server that is given by its command or URL.")
@click.option("--trust-hints", is_flag=True, help="Accept a server's hints that a tool is read-only or idempotent.")
@click.option("--observe", is_flag=True, help="Stop nothing at first, and log what the file would have stopped.")
def init_config(
    source: tuple[str, ...], config_path: Path | None, name: str | None, trust_hints: bool, observe: bool
) -> None:
    """Write a commented configuration file from a client's JSON settings, a server's URL or its command.

    The servers are started to list their tools. Each possible secret is replaced with a ${VARIABLE}.

    \b
      duly gateway init ~/.cursor/mcp.json
      duly gateway init https://example.com/mcp
      duly gateway init -- npx -y @modelcontextprotocol/server-filesystem ~/notes
    """
    path = config_path or DEFAULT_CONFIG_PATH
    if path.exists():
        raise click.ClickException(f"{path} exists. Choose another file with --config, or remove it.")
    for line in asyncio.run(generate_config(source, name, path, trust_hints, observe)):
        click.echo(escape_line(line))


def inspect_servers(config_path: Path | None, ledger: str | None) -> tuple[UpstreamServers, Catalog]:
    """Start the servers, compare their tools with the configuration and the pins, and stop them."""
    path = config_path or DEFAULT_CONFIG_PATH

    async def build_catalog() -> tuple[UpstreamServers, Catalog]:
        async with _create_servers(_load_config(path), path, ledger) as servers:
            await servers.check_default_ledger()
            return servers, await servers.build_catalog(store_pins=False)

    return asyncio.run(build_catalog())


def _get_tool_names(catalog: Catalog, change: DefinitionChange) -> set[str]:
    return {catalog.get_tool_config(change.pinned).name or change.pinned.served_as, change.pinned.tool}


def _load_config(path: Path) -> GatewayConfig:
    if not path.exists():
        raise click.ClickException(f"{path.absolute()} does not exist. `duly gateway init` writes one.")
    if path.suffix.lower() == ".json":
        raise click.ClickException(f"--config must be a TOML file. `duly gateway init {path}` converts this one.")
    return load_gateway_config(path)


def _create_servers(config: GatewayConfig, config_path: Path, ledger: str | None) -> UpstreamServers:
    try:
        return UpstreamServers(config, config_path, ledger)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
