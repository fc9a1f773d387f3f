"""The options that several commands share, and the loading of the application, ledger and principal that they name."""

import getpass
import os
import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import click

lazy from duly.agent import Agent
lazy from duly.agent.config import AgentGraph
lazy from duly.core import Principal
lazy from duly.ledger import Ledger
lazy from duly.runtime import Runtime

UNIT_SECONDS = frozendict(s=1, m=60, h=3600, d=86_400)
STATUSES = ("pending", "unknown", "accepted", "success", "failure", "rejected")

app_option = click.option(
    "--app",
    envvar="DULY_APP",
    show_envvar=True,
    metavar="MODULE:NAME",
    help="A Runtime or an Agent, importable from the working directory.",
)
ledger_option = click.option(
    "--ledger",
    metavar="PATH|URL",
    help="A SQLite file or a postgresql:// URL. Default: the app's ledger, DULY_LEDGER, or the project's duly.db.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def parse_duration(text: str) -> float:
    """Convert `90d`, `12h`, `5m` or `30s` to seconds. A number without a unit is ambiguous, and is refused."""
    if not (result := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", text.strip())):
        raise click.BadParameter(f"{text!r} is not a number with a unit, such as 30s, 5m, 12h or 90d.")
    return float(result[1]) * UNIT_SECONDS[result[2]]


def set_default_ledger(location: str) -> str:
    """Make `location` the ledger of an application that names none, and return its absolute form."""
    os.environ["DULY_LEDGER"] = absolute_location = _create_ledger(location).location
    return absolute_location


def _create_ledger(location: str | None) -> Ledger:
    try:
        return Ledger(location)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def check_ledger(app: str | None, ledger: Ledger, location: str | None) -> None:
    """Refuse a --ledger `location` that differs from the `ledger` that the application names."""
    if location and ledger.location != location:
        raise click.UsageError(f"{app} has a ledger of its own, {ledger}. Leave out --ledger.")


def import_object(spec: str | None) -> Any:
    """Import the object that `module:name` names, searching the working directory first."""
    if not spec:
        raise click.UsageError("Name the application with --app module:name, or set DULY_APP.")
    module_name, _, name = spec.partition(":")
    if module_name.endswith(".py") or not all(map(str.isidentifier, f"{module_name}.{name}".split("."))):
        raise click.UsageError(f"{spec!r} is not of the form module:name. For `runtime` in shop.py, use shop:runtime.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        result = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the application's own import failed, and the traceback says where
        raise click.UsageError(f"There is no module {module_name} in {sys.path[0]} or on Python's path.") from None
    try:
        for part in name.split("."):
            result = getattr(result, part)
    except AttributeError:
        raise click.UsageError(f"The module {module_name} has no `{name}`.") from None
    return result


def load_runtime(spec: str | None) -> Runtime:
    """Return the Runtime that `module:name` names, or the Runtime of the Agent that it names."""
    app = import_object(spec)
    runtime = getattr(app, "runtime", app)
    if not isinstance(runtime, Runtime):
        raise click.UsageError(f"{spec} is a {type(app).__name__}, not a Runtime or an Agent.")
    return runtime


def ledger_options[F: Callable[..., Any]](command: F) -> F:
    """Add --ledger and --app."""
    return ledger_option(app_option(command))


def filter_options[F: Callable[..., Any]](command: F) -> F:
    """Add --status and --tenant."""
    status = click.option("--status", type=click.Choice(STATUSES), help="Only operations that have this status now.")
    return status(click.option("--tenant", help="Only this tenant's.")(command))


def reviewer_options[F: Callable[..., Any]](command: F) -> F:
    """Add --by and --tenant."""
    by = click.option("--by", default=getpass.getuser, show_default="the login name", help="The approver to record.")
    tenant = click.option("--tenant", default="default", show_default=True, help="The approver's tenant.")
    return by(tenant(command))


def open_runtime(app: str | None, location: str | None) -> Runtime:
    """Return the application's runtime, or one without tools. Its ledger must exist, and closes with the command."""
    location = location and set_default_ledger(location)
    runtime = load_runtime(app) if app else Runtime(ledger=_create_ledger(location))
    check_ledger(app, runtime.ledger, location)
    if not runtime.ledger.exists():
        path = runtime.ledger.path
        where = f"at {path}" if path else "in that PostgreSQL database"  # a URL may contain a password
        raise click.ClickException(f"There is no ledger {where}. Name one with --ledger or DULY_LEDGER.")
    return click.get_current_context().with_resource(runtime)


def agent_options[F: Callable[..., Any]](command: F) -> F:
    """Add --app, --ledger, --principal, --tenant and --scope."""
    principal_id = click.option(
        "--principal", "principal_id", default="anonymous", show_default=True, metavar="ID", help="The principal's id."
    )
    tenant = click.option("--tenant", default="default", show_default=True, help="The principal's tenant.")
    scopes = click.option("--scope", "scopes", multiple=True, help="A scope that the principal holds. Repeatable.")
    return app_option(ledger_option(principal_id(tenant(scopes(command)))))


def make_principal(principal_id: str, tenant: str, scopes: tuple[str, ...]) -> Principal:
    try:
        return Principal(principal_id, tenant, scopes)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def make_approver(by: str, tenant: str, scopes: tuple[str, ...] = ()) -> Principal:
    """Whoever can open the ledger could rewrite it, so the principal has the scope `approve`, and any `scopes`."""
    return make_principal(by, tenant, ("approve", *scopes))


def open_agent(app: str | None, location: str | None) -> Agent[Any]:
    """Return the Agent that `app` names, or one for the Runtime that it names. Its ledgers close with the command."""
    location = location and set_default_ledger(location)
    agent = import_object(app)
    if isinstance(agent, Runtime):
        agent = Agent(runtime=agent, ask_user=True)
    if not isinstance(agent, Agent):
        raise click.UsageError(f"{app} is a {type(agent).__name__}, not an Agent or a Runtime.")
    team = AgentGraph(agent)
    check_ledger(app, team.runtime.ledger, location)
    for runtime in team.list_runtimes():
        click.get_current_context().with_resource(runtime)
    return agent


def describe_withheld_tools(agent: Agent[Any], principal: Principal) -> str:
    """List the tools for which `principal` lacks a scope, since the application would otherwise seem to have none."""
    runtimes = AgentGraph(agent).list_runtimes()
    tools = [tool for runtime in runtimes for tool in runtime.tools.values() if not tool.is_allowed_for(principal)]
    missing_scopes = sorted({scope for tool in tools for scope in tool.options.scopes if scope not in principal.scopes})
    names, options = (
        ", ".join(dict.fromkeys(tool.name for tool in tools)),
        " ".join(f"--scope {s}" for s in missing_scopes),
    )
    return f"Not offered without {options}: {names}." if tools else ""
