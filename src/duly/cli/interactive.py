"""Agent runs in a terminal, for `duly run` and `duly chat`."""

import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any
lazy import termios

import click

from duly.agent import Agent, Event, Run
from duly.agent.config import AgentGraph
from duly.agent.tool_results import format_status_note, truncate_value
from duly.agent.transcript import History
from duly.cli.options import describe_withheld_tools
from duly.cli.output import (
    INVALID_TEXT,
    escape_controls,
    escape_line,
    format_call,
    format_detail,
    format_json_line,
    format_outcome,
    list_review_details,
)
from duly.concurrency import BLOCKING_IO, iterate_sync, run_sync
from duly.core import Outcome, Principal
from duly.core.serialization import to_json_values
from duly.ledger import Ledger, operations, runs
from duly.ledger.operations import Operation, generate_id
from duly.models import ModelError, NotConfigured
from duly.runtime import Runtime
from duly.temporal import Fleet

INTERRUPT_NOTICE = b"\nA write is running, and duly stops once it has ended. Press Ctrl-C again to leave it unknown.\n"


class InterruptGuard:
    """Defers the first Ctrl-C while `active_writes` is positive.

    An interrupted write is unknown, and blocks its resource until it is reconciled or resolved.
    """

    def __init__(self) -> None:
        self.active_writes = 0
        self._requested = False

    @contextmanager
    def install(self) -> Iterator[None]:
        self._requested = False
        previous_handler = signal.signal(signal.SIGINT, self._handle_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    def _handle_signal(self, *_: object) -> None:
        if self._requested or not self.active_writes:
            raise KeyboardInterrupt
        self._requested = True
        os.write(2, INTERRUPT_NOTICE)  # the signal may have arrived inside a buffered write

    def raise_if_requested(self) -> None:
        if self._requested and not self.active_writes:
            raise KeyboardInterrupt


MAX_VALUE_LENGTH = 300


class Terminal:
    """Prints a run: the model's text to standard output, and duly's messages to standard error."""

    def __init__(self) -> None:
        self._line_open = False
        self._pending_carriage_return = ""
        self._answer_streamed = False
        self._last_printed = ""

    def print_event(self, event: Event) -> None:
        """Print `event`, except for a proposal: its arguments are not masked, and its outcome repeats the call."""
        if event.type == "text":
            self._print_text(event.text)
        elif event.outcome:
            record = event.outcome.to_json()
            self.print_line(
                "\n".join(format_outcome(record | {"value": truncate_value(record["value"], MAX_VALUE_LENGTH)}))
            )
        elif event.type == "handoff":
            self.print_note(f"{event.agent} takes over.")
        if event.type not in ("waiting", "end"):
            self._answer_streamed = event.type == "text"

    def _print_text(self, text: str) -> None:
        text = self._pending_carriage_return + text
        self._pending_carriage_return = "\r" if text.endswith("\r") else ""  # its line feed may be in the next chunk
        if text := text.removesuffix(self._pending_carriage_return):
            click.echo(escape_controls(text), nl=False)
            self._line_open, self._last_printed = not text.endswith("\n"), text

    def end_line(self) -> None:
        if self._line_open:
            click.echo()
        self._line_open, self._pending_carriage_return = False, ""

    def print_answer(self, run: Run[Any]) -> None:
        """Print the run's output, unless it is the text that has just been streamed."""
        self.end_line()
        if run.output is not None and not (self._answer_streamed and isinstance(run.output, str)):
            click.echo(
                escape_controls(run.output)
                if isinstance(run.output, str)
                else format_json_line(to_json_values(run.output))
            )
        self._answer_streamed = False

    def print_question(self, text: str) -> None:
        self.end_line()
        click.echo(escape_controls(text))

    def print_line(self, text: str) -> None:
        self.end_line()
        click.echo(text, err=True)
        self._last_printed = text

    def print_note(self, text: str) -> None:
        self.print_line(click.style(escape_line(text), fg="cyan"))

    def read_line(self, prompt: str) -> str:
        """Read a line of user input, or raise `EOFError`."""
        self.end_line()
        try:
            line = _read_with_editing(prompt) if sys.stdin.isatty() and sys.stdout.isatty() else _read_plain(prompt)
        except KeyboardInterrupt, EOFError:
            click.echo(err=True)
            raise
        return validate_input(line).strip()

    def ask_confirmation(self, outcome: Outcome) -> bool:
        """Ask whether to run the call. Input that was typed before the question is discarded."""
        if sys.stdin.isatty() and sys.platform != "win32":
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        record = outcome.to_json()
        details = "\n".join(format_detail(name, text) for name, text in list_review_details(record))
        if not self._last_printed.endswith(details):
            self.print_line("\n".join(format_outcome(record)))
        self.print_line(click.style(f"Run {format_call(outcome.action, record['arguments'])}?", bold=True))
        while (word := self.read_line("[y/n] ").lower()) not in ("y", "yes", "n", "no"):
            pass
        return word.startswith("y")


def _read_with_editing(prompt: str) -> str:
    with suppress(ImportError):
        import readline  # gives `input` editing and history

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # or each pasted line would be a turn
    return input(prompt)


def _read_plain(prompt: str) -> str:
    click.echo(prompt, nl=False, err=True)
    if not (line := sys.stdin.readline()):
        raise EOFError
    if not sys.stdin.isatty():
        click.echo(err=True)
    return line


def validate_input(text: str) -> str:
    """Check that a prompt or an answer is UTF-8 text, and remove its byte order mark."""
    if INVALID_TEXT.search(text):
        raise click.UsageError("The input is not UTF-8 text. Check the encoding of the terminal or file.")
    return text.removeprefix("\ufeff")


STOP_REASONS = {
    "steps": "it reached `max_steps`",
    "tokens": "it used its `token_budget`",
    "cost": "it used its `cost_budget`",
    "time": "it used its `time_budget`",
}


class Turn:
    """One run, resumed for as long as the user can answer its questions and confirmations.

    `interactive` is true if a user is present. `writes` holds the outcomes of the writes so far.
    """

    def __init__(self, agent: Agent[Any], principal: Principal, terminal: Terminal | None, interactive: bool) -> None:
        self._agent, self._principal, self._interactive = agent, principal, interactive
        self._terminal, self._quiet = terminal or Terminal(), terminal is None
        self._team = AgentGraph(agent)
        self._runtimes, self._write_tool_names = self._team.list_runtimes(), self._team.get_write_tool_names()
        self._interrupt_guard = InterruptGuard()
        self.run_id = ""
        self.writes: list[Outcome] = []

    def start(self, prompt: str, request: str | None = None, history: History = None) -> Run[Any]:
        request = generate_id("req") if request is None else request
        self.run_id = runs.get_run_id(self._principal.tenant, self._principal.id, request)
        return self._answer_prompts(self._start_run(prompt, request, history))

    def resume(self, run_id: str, answer: str | None = None) -> Run[Any]:
        self.run_id = run_id
        return self._answer_prompts(self._resume_run(answer))

    def _start_run(self, prompt: str, request: str, history: History) -> Run[Any]:
        return self._consume_events(
            self._agent.stream(prompt, principal=self._principal, request=request, history=history)
        )

    def _resume_run(self, answer: str | None) -> Run[Any]:
        return self._consume_events(self._agent.resume_stream(self.run_id, principal=self._principal, answer=answer))

    def _consume_events(self, events: Generator[Event]) -> Run[Any]:
        self._interrupt_guard.active_writes = self._count_approved() if self._write_tool_names else 0
        with self._interrupt_guard.install(), closing(events):
            for count, event in enumerate(events):
                if event.run and not count:  # the run had already ended, so its writes have no events
                    self._print_new_outcomes(event.run)
                if event.proposal and event.proposal.action in self._write_tool_names:
                    self._interrupt_guard.active_writes += 1
                if event.outcome and event.outcome.action in self._write_tool_names:
                    self.writes.append(event.outcome)
                    self._interrupt_guard.active_writes = max(self._interrupt_guard.active_writes - 1, 0)
                self._print_event(event)
                self._interrupt_guard.raise_if_requested()
        assert event.run is not None
        self._interrupt_guard.active_writes = 0
        return event.run

    def _print_new_outcomes(self, run: Run[Any]) -> Run[Any]:
        """Print the outcomes of `run` that have not been printed yet."""
        new_outcomes = [outcome for outcome in run.outcomes if outcome not in self.writes]
        self.writes += new_outcomes
        for outcome in new_outcomes:
            self._print_event(Event("outcome", run.agent, outcome=outcome))
        return run

    def _count_approved(self) -> int:
        """Count the approved writes that run as soon as the run resumes. No proposal event precedes them."""
        if not (run := self._load_stored_run()):
            return 0
        approved = {
            operation.id
            for runtime in self._runtimes
            for operation in iterate_sync(runtime.executor.iter_operations(BLOCKING_IO, "pending", run.tenant))
            if (operation.state, operation.principal, operation.request) == ("approved", run.principal, run.request)
        }
        return len(approved)

    def _print_event(self, event: Event) -> None:
        if not self._quiet:
            self._terminal.print_event(event)

    def _answer_prompts(self, run: Run[Any]) -> Run[Any]:
        with suppress(EOFError):
            while True:
                if run.question and not self._quiet:
                    self._terminal.print_question(run.question)
                if not self._interactive:
                    break
                answer = self._read_answer() if run.question else None
                if not self._ask_confirmations(run) and answer is None:
                    break
                run = self._resume_run(answer)
        return run

    def _read_answer(self) -> str:
        while not (answer := self._terminal.read_line("> ")):
            pass
        return answer

    def _ask_confirmations(self, run: Run[Any]) -> bool:
        """Confirm or deny each write that waits for the requester, and return whether there was one."""
        has_prompted = False
        for outcome in run.outcomes:
            for ledger, operation in self._find_unconfirmed(outcome):
                # A runtime without tools only records it. The run then makes the call, with the right agent's deps.
                recorder, has_prompted = Runtime(ledger=ledger), True
                if self._terminal.ask_confirmation(outcome):
                    recorder.approve(operation.id, self._principal)
                else:
                    recorder.deny(operation.id, self._principal)
        return has_prompted

    def _find_unconfirmed(self, outcome: Outcome) -> list[tuple[Ledger, Operation]]:
        get = partial(operations.get_operation, operation_id=outcome.operation_id or "")
        for runtime in self._runtimes if outcome.status == "pending" else ():
            with suppress(operations.NoSuchOperation):
                operation = run_sync(runtime.ledger.read(BLOCKING_IO, get))
                return [(runtime.ledger, operation)] if "confirm" in operation.required_approvals else []
        return []

    def is_resumable(self) -> bool:
        """Return whether the run is stored in the ledger. A run that has only read is not."""
        return self._load_stored_run() is not None

    def _load_stored_run(self) -> runs.StoredRun | None:
        return run_sync(self._team.runtime.ledger.read(BLOCKING_IO, partial(runs.get_run, run_id=self.run_id)))

    def describe_interruption(self) -> str:
        if self._interrupt_guard.active_writes:
            return "Interrupted in the middle of a write, which may have happened: see `duly ops --status unknown`."
        return "Interrupted."


def is_waiting(run: Run[Any]) -> bool:
    """Return whether `run` waits for a person. Its status does not tell, since `unsettled` has precedence."""
    return bool(run.question) or any(outcome.status == "pending" for outcome in run.outcomes)


def describe_run(run: Run[Any]) -> list[str]:
    """Describe a run that is not simply done, from its outcomes and regardless of the model's text."""
    lines = []
    for outcome in run.outcomes:
        name, operation = outcome.action, outcome.operation_id
        if outcome.status == "unknown":
            lines.append(f"{name} may have happened. Check it with `duly reconcile` or `duly resolve {operation}`.")
        elif outcome.status == "pending":
            reasons = " ".join(error["message"] for error in outcome.to_json()["errors"])
            lines.append(f"{name} has not run. {reasons} See `duly show {operation}`.")
        elif outcome.status == "accepted":
            lines.append(f"{name} was accepted, and may still fail. See `duly show {operation}`.")
        elif outcome.status != "success" and run.status == "failed":
            lines.append(f"{name} ended as {outcome.status}: {outcome.errors[0].code}.")
    if run.stopped_by:
        lines.append(f"There is no answer: {STOP_REASONS.get(run.stopped_by, 'the model repeated what was rejected')}.")
    return [] if run.status == "done" and not lines else [f"The run is {run.status}.", *lines]


class FleetTurn(Turn):
    """A turn that a fleet's workers execute. Nothing is streamed, so outcomes are printed whenever the run returns."""

    def __init__(
        self, fleet: Fleet[Any], agent: Agent[Any], principal: Principal, terminal: Terminal | None, interactive: bool
    ) -> None:
        super().__init__(agent, principal, terminal, interactive)
        self._fleet = fleet

    def _start_run(self, prompt: str, request: str, history: History) -> Run[Any]:
        return self._print_new_outcomes(
            self._fleet.run(prompt, principal=self._principal, request=request, history=history)
        )

    def _resume_run(self, answer: str | None) -> Run[Any]:
        return self._print_new_outcomes(self._fleet.resume(self.run_id, principal=self._principal, answer=answer))

    def describe_interruption(self) -> str:
        return "No longer waiting. The run continues in the fleet." if self.is_resumable() else "Interrupted."


CHAT_HELP = "/resume continues an unfinished run, /new forgets the conversation, and /exit or Ctrl-D leaves."


class Chat:
    """A conversation. Each turn has its own request, and the history of the earlier turns."""

    def __init__(self, agent: Agent[Any], principal: Principal) -> None:
        self._terminal, self._banner = Terminal(), [CHAT_HELP, describe_withheld_tools(agent, principal)]
        self._new_turn = partial(Turn, agent, principal, self._terminal, interactive=True)
        self._history: list[dict[str, Any]] = []
        self._last_turn: Turn | None = None
        self._waiting_turns: list[Turn] = []
        self._interrupted_turn: Turn | None = None  # the next turn clears it, since that turn may finish its work
        self._history_with_prompt: list[dict[str, Any]] = []  # the history up to and with the last prompt

    def run_loop(self) -> None:
        for line in filter(None, self._banner):
            self._terminal.print_note(line)
        with suppress(EOFError):
            while (line := self._read_command()) not in ("/exit", "/quit"):
                self._handle_line(line)

    def _read_command(self) -> str:
        try:
            return self._terminal.read_line("> ")
        except KeyboardInterrupt:
            self._terminal.print_note("To leave, type /exit or press Ctrl-D.")
            return ""

    def _handle_line(self, line: str) -> None:
        if line == "/new":
            self._history, self._last_turn, self._waiting_turns, self._interrupted_turn = [], None, [], None
        elif line == "/resume" and (self._interrupted_turn or self._waiting_turns):
            turn = self._interrupted_turn or self._waiting_turns.pop()
            self._run_turn(turn, partial(turn.resume, turn.run_id))
        elif line == "/resume":
            self._terminal.print_note("There is no run to continue.")
        elif line.startswith("/") and line[1:].isalpha():
            self._terminal.print_note(CHAT_HELP)
        elif line:
            self._last_turn, self._history_with_prompt = (
                self._new_turn(),
                [*self._history, {"role": "user", "content": line}],
            )
            self._run_turn(self._last_turn, partial(self._last_turn.start, line, history=self._history))

    def _run_turn(self, turn: Turn, execute: Callable[[], Run[Any]]) -> None:
        self._interrupted_turn = None
        try:
            run = execute()
        except KeyboardInterrupt:
            self._handle_interruption(turn, turn.describe_interruption())
        except NotConfigured:
            raise
        except ModelError as error:
            self._handle_interruption(turn, f"Error: {error}")
        else:
            self._finish_turn(turn, run)

    def _finish_turn(self, turn: Turn, run: Run[Any]) -> None:
        if turn is self._last_turn:
            self._history = run.messages
        else:
            self._add_writes_to_history(turn, "An earlier turn was continued, and these are its writes.", run.outcomes)
        self._terminal.print_answer(run)
        for line in describe_run(run):
            self._terminal.print_note(line)
        if is_waiting(run):
            self._waiting_turns.append(turn)
            self._terminal.print_note(
                f"/resume continues it. So does `duly run --resume {run.id}`, with the same options."
            )

    def _handle_interruption(self, turn: Turn, reason: str) -> None:
        self._terminal.print_note(reason)
        self._add_writes_to_history(turn, "A turn was interrupted after these writes.", turn.writes)
        if turn.is_resumable():
            self._interrupted_turn = turn
            self._terminal.print_note("/resume continues the run.")

    def _add_writes_to_history(self, turn: Turn, reason: str, writes: list[Outcome]) -> None:
        """Tell the model about `writes`: the next turn is a new request, in which they could run again."""
        if writes:
            before = self._history_with_prompt if turn is self._last_turn else self._history
            self._history = [*before, {"role": "user", "content": format_status_note(reason, writes)}]
