"""Starts or resumes a run, executes its loop, and leaves it resumable however the loop exits.

A run's writes are marked as delivered only when the run returns to its caller. Until then a retry in another request
gets a replay or `prior_outcome`, because that caller may not know that they were made.
"""

import os
import sys
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from hashlib import blake2b
from time import monotonic
from typing import Any, Self

from msgspec.structs import replace

from duly.agent.config import AgentConfig, AgentGraph
from duly.agent.executor import CancellationToken, RunExecutor, has_final_effect
from duly.agent.loop import run_loop
from duly.agent.state import Event, Run, RunCounters, RunState
from duly.agent.store import LeaseLostError, RunStore
from duly.agent.tool_results import format_user_answer
from duly.agent.transcript import History, Prompt, Transcript, parse_history, parse_prompt
from duly.concurrency import BLOCKING_IO, IOBackend, run_sync
from duly.core import Principal
from duly.core.errors import validate_identifier
from duly.core.serialization import encode_json
from duly.ledger import LedgerError, runs
from duly.models import Message
from duly.runtime.delivery import MAX_LOCKS_PER_TRANSACTION
from duly.runtime.idempotency import get_reported_ids
from duly.runtime.leases import LEASE_RENEWER
from duly.telemetry import Recorder, Span, get_recorder

CLOSE_TIMEOUT_SECONDS = 2.0
PROMPT_DIGEST_FIELDS = ("role", "content", "calls", "call_id", "name", "is_error", "original")


class Runner:
    """One caller's handle on one run.

    Call `with_prompt` or `with_run_id` first. Then `execute_run` or `stream_events` executes the run in this process,
    or `submit` stores it for a worker and `load_run` reads the result.

    Attributes:
        has_ended: Whether the run had ended, and was not only waiting, when its execution returned.
        has_advanced: Whether this execution requested a reply or got the result of a pending write.
    """

    def __init__(
        self,
        io: IOBackend,
        agent: AgentConfig,
        principal: Principal,
        cancellation: CancellationToken | None = None,
        deps: Any = None,
    ) -> None:
        check_principal(principal)
        self.principal = principal
        self.has_ended = self.has_advanced = False
        self._io, self._graph = io, AgentGraph(agent, deps)
        self._cancellation = cancellation or CancellationToken()
        self._initial_messages: list[Message] = []
        self._initial_counters: RunCounters | None = None
        self._delivers_outcomes = True
        self._may_be_stored = True
        self._answer: str | None = None
        self._first_seen_question_ids: list[str] | None = None

    def with_prompt(
        self, prompt: Prompt, request: str | None, history: History, conversation_id: str | None = None
    ) -> Self:
        """Select the run of `request`: the stored one if there is one, and otherwise a new one."""
        prompt_messages, history_messages = parse_prompt(prompt), parse_history(history)
        if conversation_id is not None and history_messages:
            raise ValueError("`history` and `conversation_id` were both given. A conversation has its own history.")
        self._may_be_stored = request is not None and (conversation_id is not None or self._graph.can_store_runs())
        request = f"req_{os.urandom(12).hex()}" if request is None else validate_identifier("`request`", request)
        self._open_store(runs.get_run_id(self.principal.tenant, self.principal.id, request), request)
        if conversation_id is not None:
            self._store.open_conversation(conversation_id)
        prompt_digest = _compute_prompt_digest(prompt_messages)
        self._initial_messages, self._prompt_length = history_messages + prompt_messages, len(prompt_messages)
        self._initial_counters = RunCounters(prompt_digest, os.urandom(8).hex(), conversation_id=conversation_id)
        return self

    def with_run_id(self, run_id: str, answer: str | None = None, question_ids: list[str] | None = None) -> Self:
        """Select a stored run, with the `answer` to its open questions, or only to those of `question_ids`."""
        if not isinstance(run_id, str):
            raise TypeError(f"`run_id` must be a string, such as `run.id`, not a {type(run_id).__name__}.")
        self._open_store(run_id)
        self._answer, self._first_seen_question_ids = answer, question_ids
        return self

    def _open_store(self, run_id: str, request: str = "") -> None:
        runtime = self._graph.runtime
        self._store = RunStore(self._io, runtime.ledger, runtime.lease, self.principal, run_id, request)

    @property
    def run_id(self) -> str:
        return self._store.run_id

    @property
    def version(self) -> int:
        """The run's version in the ledger, as this runner last saw it."""
        return self._store.version

    # Executing in this process

    async def execute_run(self, *, delivers_outcomes: bool = True) -> Run[Any]:
        """Execute the run until it ends or waits. A worker delivers outcomes only to a conversation."""
        self._delivers_outcomes = delivers_outcomes
        async for event in self.stream_events(is_streaming=False):
            run = event.run
        assert run is not None
        return run

    def stream_events(self, is_streaming: bool = True) -> AsyncGenerator[Event]:
        """Execute the run until it ends or waits, and yield its events. The last has the `Run`."""
        events = self._generate_events(is_streaming)
        return _trace_run(recorder, self._graph.root_agent.name, events) if (recorder := get_recorder()) else events

    async def _generate_events(self, is_streaming: bool) -> AsyncGenerator[Event]:
        while True:
            try:
                executor = self._create_executor(await self._acquire_state(), is_streaming)
            except BaseException:
                with suppress(LedgerError):
                    await self._store.release_lease()
                raise
            transcript = executor.state.root_transcript
            was_ended, progress = transcript.has_ended, executor.state.get_progress()
            try:
                await self._apply_answer(executor.state)
                async with aclosing(run_loop(executor, transcript)) as events:
                    async for event in events:
                        self._store.idle_since = monotonic()
                        yield replace(event, run_id=self.run_id)
                        self._store.idle_since = None
                run = await self._finish_run(executor, has_changed=not was_ended)
                break
            except LeaseLostError:
                await self._store.release_lease()
                self._may_be_stored = True
            except GeneratorExit:
                await self._handle_closed_stream(executor)
                raise
            except BaseException as error:
                await self._handle_interruption(executor, error)
                raise
        self.has_ended, self.has_advanced = transcript.has_ended, executor.state.get_progress() != progress
        if not self.has_ended:
            yield Event("waiting", run.agent, run.question or "", run=run, run_id=run.id)
        yield Event("end", run.agent, run=run, run_id=run.id)

    def _create_executor(self, state: RunState, is_streaming: bool = False) -> RunExecutor:
        return RunExecutor(self._io, self._graph, self.principal, state, self._store, self._cancellation, is_streaming)

    async def _acquire_state(self) -> RunState:
        """Return the run's state, with its lease unless the run is new or has ended."""
        store = self._store
        if store.conversation:
            await store.acquire_conversation()
        while state := self._may_be_stored and await self._store.load_state():
            self._check_stored_state(state)
            if self._first_seen_question_ids is None:
                self._first_seen_question_ids = state.list_question_ids()
            if state.root_transcript.has_ended:
                await store.release_lease()
                return await self._load_conversation(state)
            if store.conversation and not store.holds_lease:
                await store.acquire_conversation()
            if await store.acquire_lease():
                return await self._load_conversation(state)
        return await self._create_state()

    async def _create_state(self) -> RunState:
        if self._initial_counters is None or self._store.is_stored:
            raise runs.NoSuchRun(self.run_id)
        transcript = Transcript(list(self._initial_messages), initial_agent=self._graph.root_agent.name)
        state = await self._load_conversation(RunState(replace(self._initial_counters), [transcript]))
        transcript.active_agent = self._graph.find_active_agent(transcript.messages[: -self._prompt_length])
        return state

    async def _load_conversation(self, state: RunState) -> RunState:
        if conversation := self._store.conversation:
            await conversation.load_context(state.root_transcript, self.run_id, self._graph.root_agent.context_tokens)
        return state

    def _check_stored_state(self, state: RunState) -> None:
        for transcript in state.transcripts.values():
            self._graph.get_agent(transcript.active_agent)
        expected, stored = self._initial_counters or state.counters, state.counters
        if (expected.prompt_digest, expected.conversation_id) != (stored.prompt_digest, stored.conversation_id):
            difference = "`conversation_id`" if expected.prompt_digest == stored.prompt_digest else "prompt"
            raise ValueError(
                f"request={self._store.request!r} has a run that began with another {difference}. Give each chat turn "
                f"its own `request`, or resume that run, {self.run_id}."
            )

    async def _apply_answer(self, state: RunState) -> None:
        """Answer only the questions that were open at the first load: another caller may have answered them since."""
        question_ids = state.list_question_ids()
        if self._answer is not None and question_ids and question_ids == self._first_seen_question_ids:
            for call_state in state.list_open_questions():
                call_state.set_result(format_user_answer(self._answer))
            await self._store.save_state(state)

    async def _finish_run(self, executor: RunExecutor, has_changed: bool) -> Run[Any]:
        """Store the run and deliver its outcomes. Nothing is awaited between this and the return to the caller."""
        state, run = executor.state, await executor.build_run()
        is_in_conversation = self._store.conversation is not None
        operation_ids = _list_delivered_ids(run) if self._delivers_outcomes or is_in_conversation else []
        executor.received_outcomes += filter(has_final_effect, run.outcomes)  # a cancellation can follow the commit
        runtimes = self._graph.list_ledger_runtimes() if operation_ids else []
        if has_changed and (self._store.is_stored or is_in_conversation or not state.root_transcript.has_ended):
            # In the usual case the run's last commit also delivers its outcomes, which saves a sync to disk.
            locations = [runtime.ledger.location for runtime in runtimes]
            if locations == [self._graph.runtime.ledger.location] and len(operation_ids) <= MAX_LOCKS_PER_TRANSACTION:
                await self._store.save_and_release(state, state.get_checkpoint_state(), operation_ids)
                return run
            await self._store.save_and_release(state, state.get_checkpoint_state())
        for runtime in runtimes:
            await runtime.executor.mark_delivered(self._io, operation_ids)
        return run

    async def _revoke_delivery(self, io: IOBackend, executor: RunExecutor) -> None:
        """Record that the caller will not receive the outcomes of this execution. After a kill, a lease does that."""
        operation_ids = [outcome.operation_id for outcome in executor.received_outcomes if outcome.operation_id]
        for runtime in self._graph.list_ledger_runtimes() if operation_ids else ():
            with suppress(LedgerError):
                await runtime.executor.mark_undelivered(io, operation_ids)

    async def _handle_closed_stream(self, executor: RunExecutor) -> None:
        """Clean up on another thread, and wait for it with a timeout.

        The garbage collector can close a stream anywhere, even inside a commit, which the cleanup would wait for.
        """
        cleanup: Future[None] = Future()

        def clean_up() -> None:
            LEASE_RENEWER.remove(clean_up)
            try:
                run_sync(self._revoke_delivery(BLOCKING_IO, executor))
                run_sync(self._store.release_lease(io=BLOCKING_IO))
            finally:
                cleanup.set_result(None)

        if (self._store.is_stored or self._store.holds_lease) and not sys.is_finalizing():
            LEASE_RENEWER.add(clean_up, CLOSE_TIMEOUT_SECONDS, delay=0)  # unlike a thread pool, safe in a finalizer
            await self._io.wait(cleanup, CLOSE_TIMEOUT_SECONDS)

    async def _handle_interruption(self, executor: RunExecutor, error: BaseException) -> None:
        store, state = self._store, executor.state
        # If the ledger fails here, the run resumes from its last entry when its lease expires, as after a kill.
        with suppress(LedgerError, LeaseLostError):
            try:
                await self._revoke_delivery(self._io, executor)
                # A signal can arrive between any two statements, so the state in memory may be inconsistent.
                can_save = not isinstance(error, KeyboardInterrupt | SystemExit | LedgerError)
                if store.is_stored and store.holds_lease and can_save:
                    has_ended = state.root_transcript.has_ended
                    await store.save_and_release(state, state.get_checkpoint_state() if has_ended else "running")
            finally:
                await store.release_lease()
        if store.is_stored:
            vars(error)["run_id"] = self.run_id
            with suppress(AttributeError):
                error.add_note(f"The run is stored. Continue it with agent.resume({self.run_id!r}, principal=...).")

    # Executing on a worker

    async def submit(self) -> bool:
        """Store the prompt or the answer, unless it is stored already. No model or tool is called.

        Returns:
            False if the run has already ended.
        """
        while True:
            try:
                with suppress(LeaseLostError):
                    return not (await self._store_input()).root_transcript.has_ended
            finally:
                await self._store.release_lease()

    async def _store_input(self) -> RunState:
        if state := await self._store.load_state():
            self._check_stored_state(state)
            if self._answer is not None and state.list_open_questions():
                await self._apply_answer(await self._acquire_state())
            return state
        state = await self._create_state()
        await self._store.save_and_release(state)
        return state

    async def load_run(self) -> Run[Any]:
        """Return the run as the ledger has it, without executing it, and deliver its outcomes."""
        if (state := await self._store.load_state()) is None:
            raise runs.NoSuchRun(self.run_id)
        executor = self._create_executor(await self._load_conversation(state))
        try:
            return await self._finish_run(executor, has_changed=False)
        except BaseException:
            await self._revoke_delivery(self._io, executor)
            raise


def check_principal(principal: object) -> None:
    if not isinstance(principal, Principal):
        raise TypeError(f'`principal` must be a duly.Principal, such as Principal("alice"), not {principal!r:.80}.')


def _list_delivered_ids(run: Run[Any]) -> list[str]:
    """Return the operations whose outcome `run` delivers: its own, and those that a `prior_outcome` reported."""
    operation_ids = []
    for outcome in run.outcomes:
        if outcome.status == "rejected":
            operation_ids += get_reported_ids(outcome)
        elif outcome.operation_id and outcome.status != "unknown":
            operation_ids.append(outcome.operation_id)
    return operation_ids


async def _trace_run(recorder: Recorder, agent_name: str, events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """Yield `events` inside a span. It has no prompts or replies, because free text cannot be masked reliably."""
    with recorder.start_span("invoke_agent", agent_name, {"gen_ai.agent.name": agent_name}) as span:
        async with aclosing(span.trace_stream(events, partial(_record_run_attributes, span))) as traced_events:
            async for event in traced_events:
                yield event


def _record_run_attributes(span: Span, event: Event) -> None:
    if run := event.run:
        span.labels["duly.status"] = run.status
        span.set_attributes({"duly.run.id": run.id, "duly.stopped_by": run.stopped_by})


def _compute_prompt_digest(messages: Sequence[Message]) -> str:
    """The digest is stored with a run, so a field that is added to `Message` must not change it."""
    records = [{name: getattr(message, name) for name in PROMPT_DIGEST_FIELDS} for message in messages]
    return blake2b(encode_json(records), digest_size=16).hexdigest()
