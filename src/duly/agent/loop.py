"""The model loop: request a reply, parse it, execute its calls, and decide whether the conversation has ended.

`extract` and `Agent` both use it, sync or async, streamed or not. They differ in their `LoopHandler`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, cast

from duly.actions import OutputAction, parsing
from duly.agent.action_sets import HANDOFF_ACTION_PREFIX, ActionSet
from duly.agent.tool_results import SUCCESS_RESULT, format_handoff_result, format_rejection
from duly.agent.transcript import Step, StopReason, ToolCallState, Transcript
from duly.core import Problem, Proposal, Rejected
from duly.core.serialization import format_json
from duly.models import Call, Message, Reply, generate_call_id
lazy from duly.agent.state import Event

CUT_OFF = Problem("cut_off", "The reply was cut off before its end, so none of it was used. Send a shorter one.")
INTERRUPTED = Problem("cut_off", "The reply was interrupted before its end, so none of it was used. Send it again.")
NOT_ALONE = Problem(
    "not_alone", "This was written before the results of the other calls. Read them, then send it by itself."
)
MORE_THAN_ONE = Problem(
    "more_than_one", "A reply may hold one answer or one transfer. Choose one, and send it by itself."
)


class LoopHandler[Item](ABC):
    """The model, the budget and the tools of a loop. `run_loop` passes on each `Item` that its generators yield."""

    @abstractmethod
    def get_action_set(self, transcript: Transcript) -> ActionSet: ...

    @abstractmethod
    def get_stop_reason(self, transcript: Transcript) -> StopReason | None:
        """Return the budget that forbids another request, if any."""

    @abstractmethod
    def request_reply(self, actions: ActionSet, transcript: Transcript) -> AsyncGenerator[Item]:
        """Send a request to the model, and pass its reply to `append_reply`."""

    @abstractmethod
    def execute_calls(self, actions: ActionSet, transcript: Transcript) -> AsyncGenerator[Item]:
        """Set the result of each call that is neither an output nor a handoff, unless it must wait for a person."""

    @abstractmethod
    async def accept_output(self, actions: ActionSet, transcript: Transcript, step: Step) -> Any:
        """Return the output in `step`, or raise `Rejected` if it is invalid or does not meet the goal."""

    @abstractmethod
    def record_rejection(self, transcript: Transcript, step: Step, rejection: Rejected) -> None:
        """Record that `step`, which has no tool calls, was rejected and did not end the conversation."""

    def parse_reply(self, reply: Reply, actions: ActionSet) -> tuple[Message, Step]:
        """Return the message to keep, with every call in it as a native tool call, and its step.

        Raises:
            Rejected: The reply is truncated or cannot be parsed.
        """
        message = reply.message
        if reply.cut_off:
            raise Rejected("syntax", [_describe_unusable_reply(reply)])
        if message.calls:
            return message, Step(calls=[ToolCallState(call) for call in message.calls])
        find_calls = parsing.parse_prompted_reply if reply.in_text else parsing.parse_stray_calls
        if proposals := find_calls(message.text, actions.known_space.find):
            return build_call_step(to_native_calls(proposals, actions))
        return message, Step(parsing.get_visible_text(message.text))

    def append_reply(self, reply: Reply, actions: ActionSet, transcript: Transcript) -> Step:
        """Parse `reply` and make it the current step of `transcript`."""
        try:
            message, step = self.parse_reply(reply, actions)
        except Rejected as rejection:
            # Its calls are dropped, because providers reject a history that contains an incomplete one.
            message, step = Message("assistant", reply.message.text), Step(parse_errors=rejection.errors)
        if message.calls or message.text.strip():
            transcript.messages.append(message)
        transcript.step = step
        transcript.step_count += 1
        return step


def _describe_unusable_reply(reply: Reply) -> Problem:
    if reply.ambiguity:
        return Problem(
            "ambiguous_calls",
            f"The server streamed the calls in an ambiguous form ({reply.ambiguity}), so none of them was used. "
            "Send them again, one call in each reply.",
        )
    return CUT_OFF if reply.finish == "length" else INTERRUPTED


async def run_loop[Item](handler: LoopHandler[Item], transcript: Transcript) -> AsyncGenerator[Item | Event]:
    """Continue `transcript` until it ends or waits. A reply that it already holds is not requested again."""
    while not transcript.has_ended:
        actions = handler.get_action_set(transcript)
        if transcript.step is None:
            if stop_reason := handler.get_stop_reason(transcript):
                transcript.stopped_by = stop_reason
                return
            async with aclosing(handler.request_reply(actions, transcript)) as items:
                async for item in items:
                    yield item
        async with aclosing(handler.execute_calls(actions, transcript)) as items:
            async for item in items:
                yield item
        handoff_target = await _conclude_step(handler, actions, transcript)
        if transcript.step is not None:  # a call waits for an approval or an answer
            return
        if handoff_target:
            yield Event("handoff", handoff_target)


async def _conclude_step(handler: LoopHandler[Any], actions: ActionSet, transcript: Transcript) -> str | None:
    """Close the current step unless a call is waiting, and return the target agent if the step was a handoff.

    An output or a handoff is accepted only if it is the only call of its reply.
    """
    step = transcript.step
    assert step is not None
    final_calls = [state for state in step.calls if actions.types.get(state.call.name) in ("output", "handoff")]
    if len(final_calls) < len(step.calls):
        _reject_calls(final_calls, [NOT_ALONE])
        if all(state.result is not None for state in step.calls):
            transcript.close_step()
        return None
    try:
        return await _accept_final_step(handler, actions, transcript, step)
    except Rejected as rejection:
        handler.record_rejection(transcript, step, rejection)
        _reject_calls(final_calls, rejection.errors)
        transcript.close_step("" if final_calls else format_rejection(rejection.errors))
        return None


async def _accept_final_step(
    handler: LoopHandler[Any], actions: ActionSet, transcript: Transcript, step: Step
) -> str | None:
    if step.parse_errors:
        raise Rejected("syntax", step.parse_errors)
    if len(step.calls) > 1:
        raise Rejected("schema", [MORE_THAN_ONE])
    handoff_target, result = None, SUCCESS_RESULT
    if step.calls and actions.types[step.calls[0].call.name] == "handoff":
        transcript.active_agent = handoff_target = step.calls[0].call.name.removeprefix(HANDOFF_ACTION_PREFIX)
        result = format_handoff_result(handoff_target)
    else:
        transcript.output = await handler.accept_output(actions, transcript, step)
        transcript.final_step = step
    for call_state in step.calls:
        call_state.set_result(result)
    transcript.close_step()
    return handoff_target


def _reject_calls(call_states: list[ToolCallState], problems: list[Problem]) -> None:
    for call_state in call_states:
        call_state.set_result(format_rejection(problems), is_error=True)


def parse_output(step: Step, actions: ActionSet, context: Any = None) -> Any:
    """Return the output of a `step` that has one output call or only text, or raise `Rejected`."""
    if step.calls:
        call = step.calls[0].call
        return cast(OutputAction, actions.known_space.actions[call.name]).parse_value(call.arguments, context=context)
    if not actions.allows_text:
        expected = " or ".join(actions.output_names)
        raise Rejected("syntax", [Problem("no_output", f"Plain text is not an answer here. Call {expected}.")])
    if not step.text:
        raise Rejected("syntax", [Problem("no_output", "The reply was empty. Answer the user.")])
    return step.text


def to_native_calls(proposals: Sequence[Proposal], actions: ActionSet) -> list[Call]:
    """Convert calls that were parsed from text to the form in which a provider sends them."""
    calls = []
    for proposal in proposals:
        action = actions.known_space.find(proposal.action)
        calls.append(
            Call(generate_call_id(), action.name if action else proposal.action, format_json(proposal.arguments))
        )
    return calls


def build_call_step(calls: Sequence[Call]) -> tuple[Message, Step]:
    return Message("assistant", calls=tuple(calls)), Step(calls=[ToolCallState(call) for call in calls])
