"""`duly serve` and `duly console`, and the transport and logging setup that they share with the other servers."""

import getpass
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
lazy import asyncio

import click
from click.core import ParameterSource

from duly.cli.options import (
    app_option,
    check_ledger,
    ledger_option,
    ledger_options,
    load_runtime,
    make_approver,
    open_runtime,
    set_default_ledger,
)
from duly.cli.output import escape_controls
lazy from duly.concurrency import BLOCKING_IO, run_sync
lazy from duly.console import Console
lazy from duly.core import ANONYMOUS, Principal
lazy from duly.mcp.server.service import Service
lazy from duly.mcp.server.toolset import ToolSet
lazy from duly.mcp.server.transports import ENDPOINT_PATH, reserve_stdio, serve_stdio, serve_streamable_http
lazy from duly.runtime import Runtime
lazy from duly.web import (
    AuthConfig,
    ConfigError,
    get_listener_url,
    is_loopback,
    load_auth_config,
    open_listener,
    serve_http,
)

port_option = click.option(
    "--port", type=click.IntRange(0, 65535), help="Serve Streamable HTTP at /mcp on this port, instead of stdio."
)
host_option = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address for --port. An address other than loopback requires [auth].",
)
verbose_option = click.option("--verbose", "-v", is_flag=True, help="Also log the text of errors, which may hold data.")


def require_mcp_sdk() -> None:
    """Call this first, so that the error names the extra `mcp` and not `console`, which shares some packages."""
    if find_spec("mcp") is None:
        raise ModuleNotFoundError(name="mcp")


def prepare_transport(
    host: str, port: int | None, auth: AuthConfig | None
) -> Callable[[Service], Coroutine[None, None, None]]:
    """Reserve stdio or validate the address, before other code can print or start a server.

    Returns:
        A function that serves a service on that transport until it is stopped.

    Raises:
        click.UsageError: `host` is not loopback, and `port` or `auth` is missing.
    """
    if not is_loopback(host) and port is None:
        raise click.UsageError("--host requires --port.")
    if not is_loopback(host) and auth is None:
        raise click.UsageError(f"Anyone who reaches {host} could call the tools. Configure [auth], or omit --host.")
    streams = reserve_stdio() if port is None else None

    async def run_service(service: Service) -> None:
        if streams:
            return await serve_stdio(service, streams)
        listener = open_listener(host, port or 0)
        url = get_listener_url(listener) + ENDPOINT_PATH
        click.echo(f"Serving {len(service.toolset.definitions)} tools at {url}", err=True)
        return await serve_streamable_http(service, listener, auth)

    return run_service


class EscapingFormatter(logging.Formatter):
    """Escapes control characters, so that text from a model or a server cannot control the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


def log_to_stderr(verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("duly: %(message)s"))
    logging.basicConfig(handlers=[handler])
    if verbose:
        logging.getLogger("duly").setLevel(logging.INFO)


@contextmanager
def report_config_errors() -> Iterator[None]:
    """Convert a `ConfigError` to a command-line error."""
    try:
        yield
    except ConfigError as error:
        raise click.ClickException(escape_controls(str(error))) from None


@click.command("serve")
@app_option
@ledger_option
@port_option
@host_option
@click.option("--auth", type=click.Path(dir_okay=False, path_type=Path), help="A TOML file with an [auth] table.")
@click.option("--principal", metavar="ID", help="The caller over stdio. Default: anonymous.")
@click.option("--tenant", help="The tenant of --principal.")
@click.option("--scope", "scopes", multiple=True, help="A scope of --principal. Can be repeated.")
@verbose_option
def serve_command(
    app: str | None,
    ledger: str | None,
    port: int | None,
    host: str,
    auth: Path | None,
    principal: str | None,
    tenant: str | None,
    scopes: tuple[str, ...],
    verbose: bool,
) -> None:
    """Serve an application's tools over MCP, with every check and the ledger.

    While it runs, it also executes approved writes and reconciles unknown ones.

    \b
      duly serve --app shop:runtime --principal alice --scope refund
      duly serve --app shop:runtime --port 8000 --auth auth.toml
    """
    require_mcp_sdk()
    if port is not None and (principal or tenant or scopes):
        raise click.UsageError(
            "With --port, a token identifies the caller: use --auth, not --principal, --tenant or --scope."
        )
    if port is None and auth:
        raise click.UsageError("--auth requires --port. Over stdio, --principal identifies the caller.")
    with report_config_errors():
        run_service = prepare_transport(host, port, load_auth_config(auth) if auth else None)
    location = ledger and set_default_ledger(ledger)
    runtime = load_runtime(app)
    check_ledger(app, runtime.ledger, location)
    log_to_stderr(verbose)
    with runtime:
        caller = Principal(principal or ANONYMOUS.id, tenant or ANONYMOUS.tenant, scopes)
        asyncio.run(run_service(Service(ToolSet(runtime), caller)))


LOOPBACK = "127.0.0.1"


@click.command("console")
@ledger_options
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@click.option("--host", default=LOOPBACK, show_default=True, help="Any but a loopback address needs --auth.")
@click.option(
    "--auth",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TOML file whose [auth] table names a team's users. A gateway's file will do.",
)
@click.option("--by", default=getpass.getuser, show_default="the login name", help="The approver to record.")
@click.option("--tenant", help="Show this tenant alone. Without it you start in `default`, and may change to any.")
@verbose_option
def console_command(
    app: str | None,
    ledger: str | None,
    port: int,
    host: str,
    auth: Path | None,
    by: str,
    tenant: str | None,
    verbose: bool,
) -> None:
    """Serve the web console: approve, deny and resolve writes, and look through the ledger.

    It prints the URL that signs you in. With --app an approval runs at once. Without it the approval is recorded, and
    the application runs the write when it next reconciles or resumes.

    \b
    Examples:
      duly console --app shop:runtime
      duly console --ledger postgresql://db.internal/duly --auth team.toml --host 0.0.0.0 --port 8400
    """
    import_console()

    has_explicit_by = click.get_current_context().get_parameter_source("by") is not ParameterSource.DEFAULT
    if auth and (has_explicit_by or tenant is not None):
        raise click.UsageError("With --auth, each user's token says who they are. Leave out --by and --tenant.")
    if not auth and not is_loopback(host):
        raise click.UsageError(f"Other machines can reach {host}, so name the users with --auth FILE.")
    try:
        users = load_auth_config(auth) if auth else make_approver(by, "default" if tenant is None else tenant)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    # An application says where its ledger will be, so the console may be open before the first write.
    with load_runtime(app) if app and not ledger else open_runtime(app, ledger) as runtime:
        log_to_stderr(verbose)
        serve_console(runtime, users, host, port, any_tenant=tenant is None)


def import_console() -> None:
    """Import the console's packages now, so that a missing extra is reported before any other output."""
    import_module("duly.console")
    import_module("uvicorn")


def serve_console(
    runtime: Runtime, users: AuthConfig | Principal, host: str = LOOPBACK, port: int = 0, any_tenant: bool = False
) -> None:
    """Print the sign-in URL, and serve until interrupted."""
    run_sync(runtime.ledger.read(BLOCKING_IO, lambda db: None))  # a ledger that cannot be opened is reported here
    console = Console(runtime, users, host=host, any_tenant=any_tenant)
    with open_listener(host, port) as listener, suppress(KeyboardInterrupt):
        click.echo("The console is open until you press Ctrl-C. Sign in at:", err=True)
        click.echo(get_listener_url(listener) + console.sign_in_path)
        asyncio.run(serve_http(console, listener))
