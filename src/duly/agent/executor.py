"""The loop handler of an agent's run: it requests replies, executes their calls, and verifies the output."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any
lazy from asyncio import CancelledError

from duly.actions import parsing
from duly.agent.action_sets import ActionSet
from duly.agent.config import ASK_USER, AgentConfig, AgentGraph, Budget
from duly.agent.extraction_source import QuoteSource
from duly.agent.history import (
    SUMMARY_INSTRUCTIONS,
    TokenCounter,
    TrimPlan,
    deliver_status_notes,
    estimate_request_overhead,
    insert_status_note,
)
from duly.agent.loop import LoopHandler, parse_output, run_loop
from duly.agent.sources import RunSources, collect_sources, is_guessing, retain_dropped_sources
from duly.agent.state import Event, Run, RunState, Thought, WaitingCall, WriteTarget
from duly.agent.store import RunStore
from duly.agent.tool_results import (
    SUCCESS_RESULT,
    build_tool_result,
    format_delegate_result,
    iter_source_parts,
)
from duly.agent.transcript import Step, StopReason, ToolCallState, Transcript
from duly.concurrency import IOBackend
from duly.core import TAKEN_STATUSES, Outcome, Principal, Problem, Proposal, Refuse, Rejected
from duly.models import Message, Reply, Request, Responder, resolve_traced_model
from duly.runtime.calls import Call, Caller, list_sensitive_names
from duly.runtime.executor import Executor
from duly.runtime.fingerprints import get_identifiers
from duly.runtime.grounding import has_checked_values
from duly.tools import Tool
from duly.tools.invocation import raise_if_exception
from duly.tools.options import PLACEHOLDER
from duly.tools.signatures import Context, Hook
lazy from duly.agent.streaming import VisibleTextFilter

# The write may depend on the call that could not be parsed.
SIBLING_PARSE_ERROR = Rejected(
    "syntax", [Problem("dependency_failed", "Another call of this reply could not be read.")]
)
GOAL_NOT_MET = Problem("goal_not_met", "The goal is not met yet.")
EMPTY_QUESTION = Rejected("schema", [Problem("invalid_question", "The question is empty.", "question")])


@dataclass
class CancellationToken:
    """Stops a run at its next request or its next calls, so that no write is interrupted."""

    _is_cancelled: bool = False
    _is_executing_calls: bool = False

    def cancel(self) -> bool:
        """Request a stop, and return whether no call is running, so that the run's task can be cancelled at once."""
        self._is_cancelled = True
        return not self._is_executing_calls

    def enter_phase(self, *, executes_calls: bool) -> None:
        """Record the run's next phase, or raise `CancelledError` if a stop was requested."""
        if self._is_cancelled:
            raise CancelledError
        self._is_executing_calls = executes_calls


class RunExecutor(LoopHandler[Event]):
    """Executes a run from when one caller acquires it until it ends or waits.

    A step can be executed again after a crash or a wait: a call that has a result is skipped, and a write replays.

    Attributes:
        received_outcomes: The writes with a final effect that this execution has made or replayed.
    """

    def __init__(
        self,
        io: IOBackend,
        graph: AgentGraph,
        principal: Principal,
        state: RunState,
        store: RunStore,
        cancellation: CancellationToken,
        is_streaming: bool,
    ) -> None:
        self.state = state
        self.received_outcomes: list[Outcome] = []
        self._io, self._graph, self._principal, self._store = io, graph, principal, store
        self._cancellation, self._is_streaming = cancellation, is_streaming
        self._budget = Budget(graph, state)
        state.max_result_length = self._get_max_result_length(state.root_transcript)
        self._instructions: dict[str, str] = {}
        self._models: dict[str, Responder] = {}
        self._token_counters: dict[str, TokenCounter] = {}
        self._queued_events: list[Event] = []
        self._sources = RunSources(graph, state.transcripts, store.conversation)

    def _get_active_agent(self, transcript: Transcript) -> AgentConfig:
        return self._graph.get_agent(transcript.active_agent)

    def _get_executor(self, transcript: Transcript) -> Executor:
        return self._graph.get_executor(self._get_active_agent(transcript))

    async def _get_instructions(self, agent: AgentConfig) -> str:
        """Call an `instructions` function once, because a changed system message invalidates a provider's cache."""
        if isinstance(agent.instructions, str):
            return agent.instructions
        if agent.name not in self._instructions:
            config = self._graph.get_executor(agent).config
            deps = await self._io.call(config.deps_for, self._principal) if config.deps_for else config.deps
            text = await self._io.call(agent.instructions, Context(self._principal, deps, self._store.request))
            if not isinstance(text, str):
                raise TypeError(f"{agent.name}: `instructions` must return a string, not {type(text).__name__}.")
            self._instructions[agent.name] = text
        return self._instructions[agent.name]

    def _get_max_result_length(self, transcript: Transcript) -> int:
        return self._graph.get_max_result_length(self._get_active_agent(transcript))

    def get_action_set(self, transcript: Transcript) -> ActionSet:
        return self._get_active_agent(transcript).get_action_set(self._principal)

    def get_stop_reason(self, transcript: Transcript) -> StopReason | None:
        return self._budget.get_stop_reason(transcript)

    # Requests

    async def request_reply(self, actions: ActionSet, transcript: Transcript) -> AsyncGenerator[Event]:
        self._cancellation.enter_phase(executes_calls=False)
        agent = self._get_active_agent(transcript)
        model = self._get_model(agent)
        has_new_history = not transcript.step_count and len(transcript.messages) > 1
        if has_new_history:
            await insert_status_note(self._io, self._graph, self._principal, transcript)
        if context_tokens := self._graph.get_context_tokens(agent):
            await self._trim_transcript(agent, actions, transcript, context_tokens)
        # A delegate's text is addressed to the agent that called it, so it is not streamed.
        text_filter = VisibleTextFilter() if self._is_streaming and not transcript.key else None
        # A small model repeats a rejected guess whatever it is told, so it is left with only the question.
        must_ask = agent.ask_user and is_guessing(transcript.messages)
        request = Request(
            [message if message.sources is None else message.without_sources for message in transcript.messages],
            (ASK_USER,) if must_ask else actions.offered,
            await self._get_instructions(agent),
            required=must_ask or not actions.allows_text,
            stream=text_filter is not None,
            cache=True,
        )
        async with aclosing(model.respond(self._io, request)) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, Reply):
                    reply = chunk
                elif text_filter and chunk.call is None and (text := text_filter.feed(chunk.text)):
                    yield Event("text", agent.name, text)
        self._budget.record_request(reply)
        if has_new_history:
            await deliver_status_notes(self._io, self._graph, self._principal, transcript)
        step = self.append_reply(reply, actions, transcript)
        if text_filter and step.text and not text_filter.has_emitted:
            yield Event("text", agent.name, step.text)

    def _get_model(self, agent: AgentConfig) -> Responder:
        if agent.name not in self._models:
            self._models[agent.name] = resolve_traced_model(agent.model)
        return self._models[agent.name]

    async def _trim_transcript(
        self, agent: AgentConfig, actions: ActionSet, transcript: Transcript, context_tokens: int
    ) -> None:
        max_tokens = context_tokens - estimate_request_overhead(actions, await self._get_instructions(agent))
        counter = self._token_counters.setdefault(transcript.key, TokenCounter())
        if counter.count_tokens(transcript.messages) <= max_tokens:
            return
        plan = TrimPlan(transcript.messages, max_tokens, self._graph.get_write_tool_names())
        if not plan.dropped:
            return
        if self._graph.should_summarize(agent) and self._budget.get_remaining_steps(transcript) > 1:
            prompt = plan.build_summary_prompt(context_tokens * 3 // 4)
            request = Request([prompt], instructions=SUMMARY_INSTRUCTIONS.format(words=context_tokens // 16))
            reply = await self._get_model(agent).reply(self._io, request)
            self._budget.record_request(reply)
            plan.set_summary(reply, context_tokens // 2)
        messages = retain_dropped_sources(transcript, plan.dropped, plan.build_messages())
        if self._store.conversation and not transcript.key:
            self._store.conversation.record_trim(transcript.messages, messages)
        transcript.messages, transcript.stored_count = messages, 0
        del self._token_counters[transcript.key]

    # Calls

    async def execute_calls(self, actions: ActionSet, transcript: Transcript) -> AsyncGenerator[Event]:
        self._cancellation.enter_phase(executes_calls=True)
        tool_calls, builtin_calls = self._parse_calls(actions, transcript)
        for event in self._take_events():
            yield event
        if tool_calls:
            await self._execute_tools(actions, transcript, tool_calls)
        await self._advance_pending_writes(transcript)
        delegate_tasks = self._execute_builtins(actions, transcript, builtin_calls)
        for event in self._take_events():
            yield event
        for index, task in delegate_tasks.items():
            async with aclosing(self._run_delegate(transcript, index, task)) as events:
                async for event in events:
                    yield event

    def _queue_proposal(self, transcript: Transcript, call_id: str, proposal: Proposal) -> None:
        tool = self._get_active_agent(transcript).runtime.tools.get(proposal.action)
        call_id, sensitive = transcript.key + call_id, list_sensitive_names(tool, proposal.arguments) if tool else ()
        self._queued_events.append(
            Event("proposal", transcript.active_agent, proposal=proposal, call_id=call_id, sensitive=sensitive)
        )

    def _take_events(self) -> list[Event]:
        events, self._queued_events = self._queued_events, []
        return events

    def _parse_calls(
        self, actions: ActionSet, transcript: Transcript
    ) -> tuple[dict[int, Proposal], dict[int, Proposal]]:
        """Return the unstarted calls to tools, and those to any other name, by their index in the reply."""
        call_states = _get_call_states(transcript)
        proposals, has_parse_error = {}, False
        for index, call_state in enumerate(call_states):
            call = call_state.call
            if not call_state.is_unstarted or actions.types.get(call.name) in ("output", "handoff"):
                continue
            try:
                proposals[index] = Proposal(call.name, parsing.parse_arguments(call.arguments))
            except Rejected as rejection:
                self._reject_call(transcript, call_state, {}, rejection)
                has_parse_error = True
            else:
                if self._is_streaming:
                    self._queue_proposal(transcript, call.id, proposals[index])
        tool_calls, builtin_calls = {}, {}
        for index, proposal in proposals.items():
            action_type = actions.types.get(proposal.action)
            if has_parse_error and action_type in ("write", "delegate"):
                self._reject_call(transcript, call_states[index], proposal.arguments, SIBLING_PARSE_ERROR)
            elif action_type in ("read", "write"):
                tool_calls[index] = proposal
            else:
                builtin_calls[index] = proposal
        return tool_calls, builtin_calls

    async def _execute_tools(self, actions: ActionSet, transcript: Transcript, proposals: dict[int, Proposal]) -> None:
        if self._store.is_stored or any(actions.types[proposal.action] == "write" for proposal in proposals.values()):
            await self._store.save_state(self.state)
        executor = self._get_executor(transcript)
        if any(has_checked_values(executor.registry.tools[proposal.action]) for proposal in proposals.values()):
            await self._add_instruction_sources()
        outcomes = await executor.execute_calls(
            self._io,
            list(proposals.values()),
            request=self._store.request,
            principal=self._principal,
            call_ids=[f"{self.state.counters.call_id_salt}/{transcript.get_call_id(index)}" for index in proposals],
            run_id=self._store.run_id,
            defer_delivery=True,
            prompt_digest=self.state.counters.prompt_digest[:8],
            messages=self._sources.create_conversation(transcript.key),
        )
        call_states = _get_call_states(transcript)
        for index, outcome in zip(proposals, outcomes, strict=True):
            self._record_outcome(transcript, call_states[index], outcome)
        self._budget.record_elapsed_time()

    async def _add_instruction_sources(self) -> None:
        for transcript in self.state.transcripts.values():
            for name in (transcript.initial_agent, transcript.active_agent):
                self._sources.add_instructions(await self._get_instructions(self._graph.get_agent(name)))

    async def _advance_pending_writes(self, transcript: Transcript) -> None:
        """Run the writes that have been approved, and set the result of each that is no longer pending."""
        for call_state in _get_call_states(transcript):
            if call_state.operation_id:
                outcome = await self._get_executor(transcript).advance_operation(
                    self._io,
                    call_state.operation_id,
                    principal=self._principal,
                    run_id=self._store.run_id,
                    defer_delivery=True,
                    wait=True,
                )
                if outcome.status != "pending":
                    self.state.writes.update_outcome(outcome)
                    self._set_call_result(transcript, call_state, outcome, was_pending=True)

    def _execute_builtins(
        self, actions: ActionSet, transcript: Transcript, proposals: dict[int, Proposal]
    ) -> dict[int, str]:
        """Record thoughts and questions, reject unknown actions, and return the delegates' tasks by call index."""
        tasks = {}
        for index, proposal in proposals.items():
            call_state = _get_call_states(transcript)[index]
            try:
                arguments = actions.offered_space.validate(proposal).arguments
            except Rejected as rejection:
                self._reject_call(transcript, call_state, proposal.arguments, rejection)
                continue
            match arguments:
                case {"task": task}:
                    tasks[index] = task
                case {"question": question} if question.strip():
                    call_state.question = question
                case {"thought": text} | {"analysis": text}:
                    self.state.thoughts.append(Thought(proposal.action, text, arguments["title"]))
                    call_state.set_result(SUCCESS_RESULT)
                case _:
                    self._reject_call(transcript, call_state, arguments, EMPTY_QUESTION)
        return tasks

    async def _run_delegate(self, caller: Transcript, index: int, task: str) -> AsyncGenerator[Event]:
        call_state, key = _get_call_states(caller)[index], caller.get_delegate_key(index)
        name = call_state.call.name
        transcript = self.state.transcripts.setdefault(
            key, Transcript([Message("user", task)], active_agent=name, initial_agent=name, key=key)
        )
        async with aclosing(run_loop(self, transcript)) as events:
            async for event in events:
                yield event
        if transcript.has_ended:
            self.restore_output(transcript)
            has_output, writes = transcript.stopped_by is None, await self._refresh_outcomes(key)
            result = format_delegate_result(has_output, transcript.output, writes, self._get_max_result_length(caller))
            call_state.set_result(result, is_error=not has_output)
            call_state.sources = collect_sources(transcript.messages, transcript)
            del self.state.transcripts[key]

    def _reject_call(
        self, transcript: Transcript, call_state: ToolCallState, arguments: dict[str, Any], rejection: Rejected
    ) -> None:
        name = call_state.call.name
        tool = self._get_active_agent(transcript).runtime.tools.get(name)
        sensitive = tool.options.sensitive if tool else ()
        errors = list(rejection.errors)
        caller = Caller(self._principal, self._store.request, run_id=self._store.run_id)
        outcome = caller.make_outcome(
            "rejected", name, arguments, errors=errors, layer=rejection.layer, sensitive=sensitive
        )
        self._get_active_agent(transcript).runtime.executor.log_rejection(outcome, self._principal, self._store.request)
        self._record_outcome(transcript, call_state, outcome)

    def _record_outcome(self, transcript: Transcript, call_state: ToolCallState, outcome: Outcome) -> None:
        tool = self._get_active_agent(transcript).runtime.tools.get(call_state.call.name)
        if outcome.layer == "schema" and any(error.code == "too_large" for error in outcome.errors):
            outcome = replace(outcome, arguments={})  # too large to store, too
        if tool and tool.writes:
            target = _get_write_target(tool, outcome, Caller(self._principal, self._store.request))
            self.state.writes.add_write(transcript, self.state.counters.step_count, target, outcome)
        self._set_call_result(transcript, call_state, outcome)

    def _set_call_result(
        self, transcript: Transcript, call_state: ToolCallState, outcome: Outcome, was_pending: bool = False
    ) -> None:
        if outcome.status == "pending":
            call_state.operation_id = outcome.operation_id
        else:
            result, media = build_tool_result(outcome, self._get_max_result_length(transcript), was_pending)
            call_state.media = tuple(media)
            call_state.set_result(result, is_error=outcome.status not in TAKEN_STATUSES)
        if has_final_effect(outcome):
            self.received_outcomes.append(outcome)
        if outcome.status == "rejected":
            self._budget.record_rejection(transcript, call_state.call.name, call_state.call.arguments)
        elif outcome.status in TAKEN_STATUSES and outcome.operation_id and not outcome.replayed:
            self._budget.clear_rejections()
        if self._is_streaming:
            call_id = transcript.key + call_state.call.id
            self._queued_events.append(Event("outcome", transcript.active_agent, outcome=outcome, call_id=call_id))

    # The output and the result of the run

    async def accept_output(self, actions: ActionSet, transcript: Transcript, step: Step) -> Any:
        with QuoteSource(iter_source_parts(transcript.messages)):
            output = parse_output(step, actions)
        # The initial agent's verifiers apply after a handoff too.
        for name in dict.fromkeys((transcript.active_agent, transcript.initial_agent)):
            for verifier in self._graph.get_agent(name).verifiers:
                await self._run_verifier(verifier, output, await self._refresh_outcomes(transcript.key))
        return output

    async def _run_verifier(self, verifier: Hook, output: Any, outcomes: list[Outcome]) -> None:
        try:
            bound = verifier.bind_arguments({"output": output, "outcomes": outcomes})
            result = raise_if_exception(await self._io.call(bound))
        except Refuse as refusal:
            raise Rejected("rules", [Problem(refusal.code, refusal.message)]) from None
        if isinstance(result, Iterator | AsyncIterator):
            raise TypeError(
                f"The verifier `{verifier.name}` returned an iterator, which is truthy even when it is empty. "
                "Return a bool or a list."
            )
        if result is not None and not result:
            raise Rejected("rules", [GOAL_NOT_MET])

    def record_rejection(self, transcript: Transcript, step: Step, rejection: Rejected) -> None:
        if rejection.layer != "rules":
            codes = (problem.code for problem in rejection.errors)
            texts = [call_state.call.arguments for call_state in step.calls] or [step.text]
            self._budget.record_rejection(transcript, *codes, *texts)

    def restore_output(self, transcript: Transcript) -> None:
        """Parse the output of a loaded transcript, which stores only the text that the model wrote."""
        if transcript.final_step and transcript.output is None:
            transcript.output = parse_output(transcript.final_step, self.get_action_set(transcript))

    async def _refresh_outcomes(self, transcript_key: str = "") -> list[Outcome]:
        """Return the writes of a conversation and its delegates, as the ledger has them now."""
        writes = self.state.writes
        for operation_id, agent_name in writes.get_stale_operations().items():
            writes.update_outcome(
                await self._graph.get_agent(agent_name).runtime.executor.get_outcome(self._io, operation_id)
            )
        return writes.list_outcomes(transcript_key)

    async def build_run(self) -> Run[Any]:
        state, transcript = self.state, self.state.root_transcript
        self.restore_output(transcript)
        outcomes = await self._refresh_outcomes()
        return Run(
            id=self._store.run_id,
            status=state.get_status(),
            output=transcript.output,
            outcomes=outcomes,
            question="\n".join(call_state.question or "" for call_state in state.list_open_questions()) or None,
            usage=state.counters.usage,
            request=self._store.request,
            agent=transcript.active_agent,
            thoughts=state.thoughts,
            stopped_by=transcript.stopped_by,
            _messages=transcript.messages + state.build_placeholders(),
            conversation_id=state.counters.conversation_id,
            waiting_calls={
                call_id: WaitingCall(call_state.operation_id, call_state.question)
                for call_id, call_state in state.list_waiting_calls()
            },
            _request_usages=state.request_usages,
        )


def _get_call_states(transcript: Transcript) -> list[ToolCallState]:
    assert transcript.step is not None
    return transcript.step.calls


def has_final_effect(outcome: Outcome) -> bool:
    """Return whether `outcome` is a write that is known to have had an effect, which a retry must not repeat."""
    is_partial_failure = outcome.status == "failure" and bool(outcome.partial)
    return bool(outcome.operation_id) and (outcome.status in TAKEN_STATUSES or is_partial_failure)


def _get_write_target(tool: Tool[..., Any], outcome: Outcome, caller: Caller) -> WriteTarget:
    options, arguments = tool.options, outcome.arguments
    is_validated = outcome.operation_id is not None or outcome.layer not in ("syntax", "schema")
    identifiers = get_identifiers(tool, arguments)
    invalid_paths = () if is_validated else tuple(error.path for error in outcome.errors)
    if not is_validated:
        invalid_names = {path.partition(".")[0] for path in invalid_paths}
        arguments = {name: value for name, value in arguments.items() if name not in invalid_names}
    paths = options.once_per if options.resource is None else PLACEHOLDER.findall("".join(options.resource))
    # This also excludes dotted paths, which could traverse any value in arguments that were not validated.
    if not is_validated and not arguments.keys() >= set(paths):
        return WriteTarget((), identifiers, invalid_paths=invalid_paths)
    call = Call(tool, arguments, arguments, caller)
    resources = () if call.has_default_resource else call.resource_ids
    if is_validated and options.resource == () and not identifiers:  # declared to be independent of every other call
        resources = (call.compute_fingerprint().value,)
    fingerprint = call.compute_fingerprint().value if is_validated and options.idempotent else ""
    return WriteTarget(resources, identifiers, is_validated, invalid_paths, fingerprint)
