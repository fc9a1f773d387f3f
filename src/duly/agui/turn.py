"""Serves one AG-UI request: it applies the replies to interrupts, runs the new prompt, and reports what waits."""

import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from ag_ui import core as protocol

from duly.agent.config import AgentConfig, AgentGraph
from duly.agent.conversation import StoredConversation
from duly.agent.runner import Runner
from duly.agent.state import Run
from duly.agui.inputs import ANSWER_SCHEMA, CONFIRMATION_SCHEMA, RunReplies, TurnInput, format_interrupt_id
from duly.agui.translation import EventTranslator, build_result_event, build_snapshot
from duly.concurrency import ASYNC_IO
from duly.core import Outcome, Principal, Rejected
from duly.core.serialization import to_json_values
from duly.ledger import Ledger, LedgerError, conversations, operations, runs
from duly.models import ModelError
from duly.runtime import Runtime

log = logging.getLogger("duly")

# An exception's own message can name a host, a key or an argument, so it goes only to the log.
RETRY_MESSAGE = "The assistant could not finish. Send the same request again: no write is repeated."


class Turn:
    """One request of `principal`. It passes each of the response's events to `emit`."""

    def __init__(
        self,
        agent: AgentConfig,
        principal: Principal,
        turn_input: TurnInput,
        emit: Callable[[protocol.BaseEvent], None],
    ) -> None:
        self._agent, self._principal, self._input, self._emit = agent, principal, turn_input, emit
        self._graph = AgentGraph(agent)
        self._tools = {name: tool for runtime in self._graph.list_runtimes() for name, tool in runtime.tools.items()}
        self._conversation = StoredConversation(ASYNC_IO, self._graph.runtime.ledger, principal, turn_input.thread_id)
        self._runs: list[Run[Any]] = []
        self._interrupts: list[protocol.Interrupt] = []
        self._needs_snapshot = False

    async def serve(self) -> None:
        """Emit the whole response. An exception becomes its last event."""
        self._emit(protocol.RunStartedEvent(thread_id=self._input.thread_id, run_id=self._input.client_run_id))
        try:
            await self._execute_input()
        except Rejected as rejection:
            self._emit(protocol.RunErrorEvent(message=rejection.errors[0].message, code=rejection.errors[0].code))
        except (ModelError, LedgerError) as error:
            log.warning("A turn was interrupted. %s", error)
            code = "model_error" if isinstance(error, ModelError) else "ledger_unavailable"
            self._emit(protocol.RunErrorEvent(message=RETRY_MESSAGE, code=code))
        except Exception as error:
            log.warning("A turn was interrupted by %s; the INFO level has its text", type(error).__name__)
            log.info("A turn was interrupted", exc_info=True)
            self._emit(protocol.RunErrorEvent(message=RETRY_MESSAGE, code="internal_error"))
        else:
            self._emit(self._build_finished_event())

    async def _execute_input(self) -> None:
        turn_input = self._input
        for run_id, replies in turn_input.replies.items():
            await self._apply_replies(run_id, replies)
        if turn_input.prompt:
            runner = self._create_runner().with_prompt(
                turn_input.prompt, turn_input.request, None, turn_input.thread_id
            )
            if runner.run_id not in turn_input.replies:
                await self._stream_run(runner)
        elif not turn_input.replies:
            await self._restore_thread()
        if self._needs_snapshot:
            self._emit(build_snapshot(await self._conversation.load_all_messages(), self._tools))

    def _create_runner(self) -> Runner:
        return Runner(ASYNC_IO, self._agent, self._principal)

    async def _apply_replies(self, run_id: str, replies: RunReplies) -> None:
        """Apply the replies to interrupts that are still open. A repeated request finds none, and changes nothing."""
        run = await self._create_runner().with_run_id(run_id).load_run()
        if run.conversation_id != self._input.thread_id:
            raise runs.NoSuchRun(run_id)
        for call in run.waiting_calls.values():
            operation_id = call.operation_id or ""
            if operation_id in replies.confirmations and (ledger := await self._find_unconfirmed(operation_id)):
                # A runtime without tools only records it. The run then makes the call, with the current scopes.
                recorder = Runtime(ledger=ledger)
                review = recorder.aapprove if replies.confirmations[operation_id] else recorder.adeny
                with suppress(Rejected):  # a concurrent copy of this request has confirmed it
                    await review(operation_id, self._principal)
        if replies.confirmations or replies.answers:
            question_ids = _list_question_ids(run)
            answer = replies.answers.get(question_ids[0]) if question_ids else None
            await self._stream_run(self._create_runner().with_run_id(run_id, answer, question_ids))

    async def _find_unconfirmed(self, operation_id: str) -> Ledger | None:
        """Return the operation's ledger if it waits for its requester's confirmation."""
        for runtime in self._graph.list_ledger_runtimes():
            with suppress(operations.NoSuchOperation):
                return runtime.ledger if await runtime.executor.requires_confirmation(ASYNC_IO, operation_id) else None
        return None

    async def _stream_run(self, runner: Runner) -> None:
        translator = EventTranslator(self._tools)
        try:
            async with aclosing(runner.stream_events()) as events:
                async for event in events:
                    self._emit_all(translator.translate_event(event))
            assert event.run is not None
            await self._report_waiting_calls(event.run)
            if event.run.question:
                self._emit_all(translator.append_text(event.run.question))
        finally:
            self._emit_all(translator.end_text())
        self._runs.append(event.run)
        # Otherwise an earlier request or a worker did the work, and the client may have missed it.
        self._needs_snapshot |= not runner.has_advanced

    async def _restore_thread(self) -> None:
        """Report the conversation, its open confirmations, and a question that no later turn has followed."""
        self._needs_snapshot = True
        ledger, key = self._graph.runtime.ledger, self._conversation.key
        last_rows = await ledger.read(ASYNC_IO, partial(conversations.list_messages, key=key, count=1))
        for run_id in await ledger.read(ASYNC_IO, partial(conversations.list_waiting_run_ids, key=key)):
            run = await self._create_runner().with_run_id(run_id).load_run()
            is_last_turn = any(row.run_id == run_id for row in last_rows)
            await self._report_waiting_calls(run, includes_question=is_last_turn, emits_results=False)

    async def _report_waiting_calls(
        self, run: Run[Any], *, includes_question: bool = True, emits_results: bool = True
    ) -> None:
        """Make an interrupt of what the user can decide. A write that waits for an approver blocks nothing."""
        outcomes = {outcome.operation_id: outcome for outcome in run.outcomes}
        for call_id, call in run.waiting_calls.items():
            if call.operation_id and await self._find_unconfirmed(call.operation_id):
                self._interrupts.append(_build_confirmation(run.id, call_id, outcomes[call.operation_id]))
            elif call.operation_id and emits_results:
                self._emit(build_result_event(call_id, outcomes[call.operation_id]))
        if run.question and includes_question:
            interrupt_id = format_interrupt_id(run.id, "question", _list_question_ids(run)[0])
            self._interrupts.append(
                protocol.Interrupt(
                    id=interrupt_id, reason="input_required", message=run.question, response_schema=ANSWER_SCHEMA
                )
            )

    def _emit_all(self, events: Iterable[protocol.BaseEvent]) -> None:
        for event in events:
            self._emit(event)

    def _build_finished_event(self) -> protocol.BaseEvent:
        event = protocol.RunFinishedEvent(thread_id=self._input.thread_id, run_id=self._input.client_run_id)
        if self._interrupts:
            event.outcome = protocol.RunFinishedInterruptOutcome(interrupts=self._interrupts)
            return event
        event.outcome = protocol.RunFinishedSuccessOutcome()
        if self._runs:
            run = self._runs[-1]
            event.result = {"id": run.id, "status": run.status, "output": to_json_values(run.output)}
        return event


def _list_question_ids(run: Run[Any]) -> list[str]:
    return [call_id for call_id, call in run.waiting_calls.items() if call.question is not None]


def _build_confirmation(run_id: str, call_id: str, outcome: Outcome) -> protocol.Interrupt:
    record = outcome.to_json()
    preview, reasons = record["preview"], [error["message"] for error in record["errors"]]
    return protocol.Interrupt(
        id=format_interrupt_id(run_id, "confirmation", record["operation_id"]),
        reason="confirmation",
        message="\n".join([preview, *reasons] if isinstance(preview, str) else reasons),
        tool_call_id=call_id,
        response_schema=CONFIRMATION_SCHEMA,
        metadata={name: record[name] for name in ("action", "arguments", "preview", "errors", "operation_id")},
    )
