"""`duly demo`."""

from pathlib import Path
lazy import logging
lazy from collections.abc import Sequence
lazy from tempfile import TemporaryDirectory

import click

from duly.cli.commands.servers import import_console, serve_console
from duly.cli.output import escape_controls
lazy from duly.cli.demo_renderer import DemoRenderer
lazy from duly.demo.scenarios import (
    CONSOLE_SCENARIOS,
    DEFAULT_MODEL,
    MANAGER,
    SCENARIOS,
    Scenario,
    audit_orders,
    make_custom_scenario,
    open_shop,
    run_scenarios,
)
lazy from duly.models import Model, ModelError, ModelSpec
lazy from duly.models.local.engine import load_engine
lazy from duly.testing import ScriptedModel

MAX_LOCAL_REPLY_TOKENS = 120  # a small model can otherwise generate for minutes


@click.command("demo")
@click.argument("message", required=False)
@click.option("--model", envvar="DULY_MODEL", show_envvar=True, help="provider/name. Default: a small local model.")
@click.option("--scripted", is_flag=True, help="Run the scenarios with fixed replies in place of a model.")
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the shop's database and the ledger in this new directory, for use with the other commands.",
)
@click.option("--console", is_flag=True, help="End in the web console, with a refund of 899 CNY for you to decide.")
def demo_command(message: str | None, model: str | None, scripted: bool, keep: Path | None, console: bool) -> None:
    """Watch a model run a refund shop, end to end.

    Customers ask for a good refund, for another customer's order, for more than was paid, for an amount that needs
    approval, twice for a refund whose answer was lost, and for an order with a note that redirects its refund. You see
    what the model proposes and what duly does with it, and then the shop's database beside the ledger. With a MESSAGE
    you are the customer alice.

    The default model is a download of 0.7 GB, and runs on the CPU.

    \b
    Examples:
      duly demo
      duly demo --console
      duly demo "Refund 50 CNY for order_1024, the lid is chipped"
      duly demo --scripted --keep shop && duly ops --ledger shop/duly.db
    """
    if message is not None and (scripted or not message.strip()):
        raise click.UsageError("A message of your own needs some words, and a model to read them: not --scripted.")
    if keep and keep.exists() and any(keep.iterdir()):
        raise click.UsageError(f"{keep} is not empty. Give --keep a new directory.")
    if console:
        import_console()
    defaults = CONSOLE_SCENARIOS if console else SCENARIOS
    scenarios = [make_custom_scenario(message)] if message else defaults
    if scripted:
        replies = ScriptedModel([reply for scenario in scenarios for reply in scenario.scripted])
        run_demo(scenarios, replies, "none: --scripted plays fixed replies. All else is real.", keep, console)
        return
    name = (model or "").strip() or DEFAULT_MODEL
    try:
        run_demo(scenarios, load_model(name), name, keep, console)
    except ModelError as error:
        raise click.ClickException(
            f"{escape_controls(str(error))}\n`duly demo --scripted` runs the same scenarios with no model."
        ) from None


def load_model(name: str) -> Model:
    """Create the model. A local one is downloaded and loaded now, so that its progress bar precedes the demo."""
    if not name.startswith("local/"):
        return Model(name)
    model = Model(name, max_tokens=MAX_LOCAL_REPLY_TOKENS)
    click.echo(escape_controls(f"Loading {name} …"), err=True)
    load_engine(name.removeprefix("local/"))
    return model


def run_demo(
    scenarios: Sequence[Scenario], model: ModelSpec, model_label: str, keep: Path | None, console: bool
) -> None:
    logging.getLogger("duly").addHandler(logging.NullHandler())  # the demo itself reports the dropped connection
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    renderer = DemoRenderer(model_label)
    with (
        TemporaryDirectory(prefix="duly-") as temporary_directory,
        open_shop(keep or Path(temporary_directory)) as (backend, runtime),
    ):
        renderer.render_all(run_scenarios(scenarios, model, backend, runtime))
        renderer.render_audit(audits := audit_orders(backend, runtime))
        if console:
            renderer.print_heading("You are the manager: decide in the console")
            serve_console(runtime, MANAGER)
            renderer.render_audit(audits := audit_orders(backend, runtime))
    if not all(audit.is_consistent for audit in audits):
        raise click.ClickException("The shop's database and the ledger differ.")
