"""`duly run`, `duly chat` and `duly worker`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from duly.cli.commands.servers import EscapingFormatter, verbose_option
from duly.cli.options import (
    agent_options,
    app_option,
    check_ledger,
    describe_withheld_tools,
    import_object,
    json_option,
    make_principal,
    open_agent,
    parse_duration,
    set_default_ledger,
)
from duly.cli.output import escape_line, format_json_line
lazy from duly.agent import LocalWorker
lazy from duly.cli.interactive import Chat, FleetTurn, Terminal, Turn, describe_run, is_waiting, validate_input
lazy from duly.core.errors import validate_identifier
lazy from duly.models.pricing import describe_cost
lazy from duly.temporal import Fleet, Worker

EXIT_CODES = {"done": 0, "waiting": 3}


@click.command("run")
@click.argument("prompt", required=False)
@click.option("--request", metavar="ID", help="Names this request, so that repeating the command continues its run.")
@click.option("--resume", "run_id", metavar="RUN_ID", help="Continue a run, in place of PROMPT.")
@click.option("--answer", help="With --resume, the answer to the run's question.")
@click.option("--temporal", "address", metavar="HOST:PORT", help="Submit the run to `duly worker`, through Temporal.")
@click.option("--namespace", help="With --temporal. Default: TEMPORAL_NAMESPACE, else default.")
@click.option("--task-queue", help="With --temporal. Default: TEMPORAL_TASK_QUEUE, else duly.")
@agent_options
@json_option
def run_command(
    prompt: str | None,
    request: str | None,
    run_id: str | None,
    answer: str | None,
    address: str | None,
    namespace: str | None,
    task_queue: str | None,
    app: str | None,
    ledger: str | None,
    principal_id: str,
    tenant: str,
    scopes: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run an agent on one prompt.

    The model's text goes to standard output, and each call with its outcome to standard error. In a terminal, it asks
    you the agent's questions and confirmations. A PROMPT of `-` is read from standard input. With --json it asks
    nothing and prints one object: `id`, `status`, `output`, `outcomes`, `question`, `request`, `usage`, `cost`.

    Exits with 0 if the run is done, 3 if it is waiting, and 1 if it is failed, unsettled or stopped.

    \b
    Examples:
      duly run --app shop:agent --principal alice --scope refund "Refund order_1024"
      duly run --app shop:agent --request ticket-7 --json "Where is my order?"
      duly run --app shop:agent --resume run_5f0c1d --answer order_1024
      duly run --app shop:agent --temporal localhost:7233 "Refund order_1024"
    """
    prompt, answer = (
        validate_input(_validate_prompt(prompt, request, run_id, answer)),
        answer and validate_input(answer),
    )
    if address is None and (namespace or task_queue):
        raise click.UsageError("--namespace and --task-queue need --temporal HOST:PORT.")
    agent, principal, terminal = open_agent(app, ledger), make_principal(principal_id, tenant, scopes), Terminal()
    turn_arguments = agent, principal, None if as_json else terminal, not as_json and sys.stdin.isatty()
    if address is None:
        turn = Turn(*turn_arguments)
    else:
        turn = FleetTurn(Fleet(agent, address, namespace=namespace, task_queue=task_queue), *turn_arguments)
    if not as_json and (note := describe_withheld_tools(agent, principal)):
        terminal.print_note(note)
    with _report_interruption(turn, terminal):
        run = turn.resume(run_id, answer) if run_id else turn.start(prompt, request)
    if as_json:
        click.echo(format_json_line(run.to_json()))
    else:
        terminal.print_answer(run)
        for line in describe_run(run):
            terminal.print_note(line)
        if run.cost is not None:
            terminal.print_note(describe_cost(run.cost, run.usage))
        if is_waiting(run) and address and not run.question:
            terminal.print_note(f"The fleet resumes the run after the review. `--resume {run.id}` shows its result.")
        elif is_waiting(run):
            _print_resume_hint(turn, terminal)
    raise click.exceptions.Exit(EXIT_CODES.get(run.status, 1))


@contextmanager
def _report_interruption(turn: Turn, terminal: Terminal) -> Iterator[None]:
    """If the run is interrupted or raises, print its state and how to resume it."""
    try:
        yield
    except KeyboardInterrupt:
        terminal.print_note(turn.describe_interruption())
        _print_resume_hint(turn, terminal)
        raise click.exceptions.Exit(130) from None
    except Exception as error:
        terminal.end_line()
        if hasattr(error, "run_id"):
            _print_resume_hint(turn, terminal)
        elif isinstance(error, ValueError) and turn.is_resumable():  # the stored run has another prompt or agent
            raise click.ClickException(escape_line(str(error))) from None
        raise


def _print_resume_hint(turn: Turn, terminal: Terminal) -> None:
    if turn.is_resumable():
        terminal.print_note(f"To continue, use `--resume {turn.run_id}` in place of PROMPT and --request.")


def _validate_prompt(prompt: str | None, request: str | None, run_id: str | None, answer: str | None) -> str:
    if run_id:
        if prompt is not None or request is not None:
            raise click.UsageError("--resume takes no PROMPT or --request. To answer a question, use --answer.")
        if answer is not None and not answer.strip():
            raise click.UsageError("--answer is empty.")
        return ""
    if answer is not None:
        raise click.UsageError("--answer needs --resume RUN_ID, which names the run that asked.")
    try:
        if request is not None:
            validate_identifier("--request", request)
        text = sys.stdin.read() if prompt == "-" else prompt
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not text or not text.strip():
        raise click.UsageError("Give a PROMPT, or `-` to read it from standard input.")
    return text


@click.command("chat")
@agent_options
def chat_command(app: str | None, ledger: str | None, principal_id: str, tenant: str, scopes: tuple[str, ...]) -> None:
    """Talk with an agent, turn after turn.

    Each call is shown with its outcome, and you are asked the agent's questions and confirmations. Ctrl-C stops a
    turn, but lets a running write finish first. /resume continues the latest unfinished run, such as after an
    approval; /new forgets the conversation; /exit or Ctrl-D leaves.

    \b
    Example:
      duly chat --app shop:agent --principal alice --scope refund
    """
    Chat(open_agent(app, ledger), make_principal(principal_id, tenant, scopes)).run_loop()


@click.command("worker")
@app_option
@click.option(
    "--temporal", "address", metavar="HOST:PORT", help="Work for a fleet on Temporal. Default: TEMPORAL_ADDRESS."
)
@click.option("--namespace", help="Default: TEMPORAL_NAMESPACE, else default.")
@click.option("--task-queue", help="One for each application. Default: TEMPORAL_TASK_QUEUE, else duly.")
@click.option(
    "--ledger",
    metavar="PATH|URL",
    help="On Temporal, a postgresql:// URL. Default: the app's ledger, else DULY_LEDGER.",
)
@click.option("--concurrency", type=click.IntRange(1), default=100, show_default=True, help="The most runs at once.")
@click.option(
    "--drain", type=parse_duration, default="20s", show_default=True, help="How long runs have after SIGTERM."
)
@click.option(
    "--reconcile-every", type=parse_duration, default="10s", show_default=True, help="How often to reconcile."
)
@verbose_option
def worker_command(
    app: str | None,
    address: str | None,
    namespace: str | None,
    task_queue: str | None,
    ledger: str | None,
    concurrency: int,
    drain: float,
    reconcile_every: float,
    verbose: bool,
) -> None:
    """Resume an agent's runs when their approvals are decided, and reconcile its writes.

    Start as many as you need, on any machines that reach the ledger. If one dies, another finishes its runs.

    With --temporal, --namespace, --task-queue or TEMPORAL_ADDRESS it is one worker of a fleet on Temporal, which also
    executes submitted runs. Given a Runtime, that serves the tools as activities for your own workflows. TLS and the
    API key come from Temporal's own settings: TEMPORAL_API_KEY, TEMPORAL_TLS_*, or a profile in temporal.toml.

    \b
    Examples:
      duly worker --app shop:agent
      export DULY_LEDGER=postgresql://duly@db/duly
      duly worker --app shop:agent --temporal localhost:7233
      duly run --app shop:agent --temporal localhost:7233 "Refund order_1024"
    """
    location = ledger and set_default_ledger(ledger)
    application = import_object(app)
    options: dict[str, Any] = {"concurrency": concurrency, "drain": drain, "reconcile_every": reconcile_every}
    uses_temporal = address or namespace or task_queue or os.environ.get("TEMPORAL_ADDRESS")
    try:
        worker = (
            Worker(application, address, namespace=namespace, task_queue=task_queue, **options)
            if uses_temporal
            else LocalWorker(application, **options)
        )
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    check_ledger(app, worker.ledger, location)
    _configure_worker_logging(verbose)
    worker.run()


def _configure_worker_logging(verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("duly" if verbose else "duly.worker").setLevel(logging.INFO)
    logging.getLogger("temporalio.activity").addFilter(_drop_traceback)


def _drop_traceback(record: logging.LogRecord) -> bool:
    """Log a failed attempt in one line: the SDK's traceback has no application frame, and hides the cause."""
    if record.exc_info:
        record.msg, record.args, record.exc_info = "%s: %s", (record.getMessage(), record.exc_info[1]), None
    return True
