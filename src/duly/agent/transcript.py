"""The state of one conversation, as plain data that another process can load and continue.

The structs are part of the ledger's format. `field(name=...)` gives a stored name, and a new field needs a default.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from duly.agent.tool_results import build_late_result_messages
from duly.core import Problem
from duly.models import Call, Media, Message

type Prompt = str | Media | Iterable[str | Media | Message | Mapping[str, Any]]
type History = Iterable[Message | Mapping[str, Any]] | None
type StopReason = Literal["steps", "tokens", "cost", "time", "repetition"]


class ToolCallState(msgspec.Struct, omit_defaults=True):
    """One call of a reply. Until it has a `result`, it may wait for an operation or for the answer to a `question`."""

    call: Call
    result: str | None = None
    is_error: bool = False
    operation_id: str | None = msgspec.field(default=None, name="operation")
    question: str | None = None
    media: tuple[Media, ...] = ()  # the attachments of `result`
    sources: tuple[tuple[str, str, str, str], ...] | None = None  # a delegate's results, which its output replaces

    @property
    def is_unstarted(self) -> bool:
        return self.result is None and self.operation_id is None and self.question is None

    def set_result(self, result: str, is_error: bool = False) -> None:
        self.result, self.is_error, self.operation_id, self.question = result, is_error, None, None

    def to_message(self, placeholder: str = "") -> Message:
        """Return the tool message for this call, with `placeholder` as its text if there is no result yet."""
        text = placeholder if self.result is None else self.result
        content: str | tuple[str | Media, ...] = (text, *self.media) if self.media else text
        return Message(
            "tool", content, call_id=self.call.id, name=self.call.name, is_error=self.is_error, sources=self.sources
        )


class Step(msgspec.Struct, omit_defaults=True):
    """One parsed reply. If it has `parse_errors`, it has no calls.

    It `is_detached` if other turns have followed its message, and the placeholders of its results, in a conversation.
    """

    text: str = ""
    calls: list[ToolCallState] = msgspec.field(default=[], name="moves")
    parse_errors: list[Problem] = msgspec.field(default=[], name="fault")
    is_detached: bool = False


class Transcript(msgspec.Struct, omit_defaults=True):
    """One conversation: a run's own, or a delegate's.

    Attributes:
        messages: `Message` objects in memory, and their encoded form in a ledger entry.
        active_agent: The agent that gets the next request. A handoff changes it.
        initial_agent: The agent that the conversation was started with.
        key: "" for the run's own conversation. A delegate's key starts with that of its caller.
        step_count: The number of replies so far.
        step: The reply being executed. It is in `messages` already, and its results are not.
        final_step: The reply that ended the conversation.
        output: The value parsed from `final_step`. It is not stored.
        stopped_by: The budget that ended the conversation, if one did.
        stored_count: How many of the first `messages` the ledger has.
    """

    messages: list[Any]
    active_agent: str = msgspec.field(default="", name="agent")
    initial_agent: str = msgspec.field(default="", name="opened_by")
    key: str = ""
    step_count: int = msgspec.field(default=0, name="steps")
    step: Step | None = None
    final_step: Step | None = msgspec.field(default=None, name="answer")
    output: Any = None
    stopped_by: StopReason | None = None
    stored_count: int = msgspec.field(default=0, name="stored")

    @property
    def has_ended(self) -> bool:
        return self.final_step is not None or self.stopped_by is not None

    def get_call_id(self, index: int) -> str:
        """Return an id for call `index` of `step` that is unique in the run and the same after a resume.

        A provider's own ids can be empty or repeat.
        """
        return f"{self.key}{self.step_count}.{index}"

    def get_delegate_key(self, index: int) -> str:
        """Return the key of the conversation that call `index` of `step` starts."""
        return f"{self.get_call_id(index)}/"

    def close_step(self, feedback: str = "") -> None:
        """Append each call's result directly after the message that made it, and then `feedback`, if any."""
        assert self.step is not None
        results = [call_state.to_message() for call_state in self.step.calls]
        if self.step.is_detached:
            calls = [call_state.call for call_state in self.step.calls]
            results = build_late_result_messages(zip(calls, results, strict=True))
        self.messages.extend(results)
        if feedback:
            self.messages.append(Message("user", feedback))
        self.step = None


def parse_history(history: History) -> list[Message]:
    """Convert `history` to messages, and check that each call has its result. Providers reject any other history."""
    if not history:
        return []
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise TypeError(
            f"`history` must be a list of messages, such as `run.messages`, not a {type(history).__name__}."
        )
    messages = [Message.from_json(message) for message in history]
    missing_result_count = 0
    for index, message in enumerate([*messages, Message("user")]):
        if (message.role == "tool") != (missing_result_count > 0):
            raise ValueError(
                f"`history` separates a tool call from its result at index {index}. Slice it only before a user "
                "message, or pass all of `run.messages` and let `context_tokens` trim it."
            )
        missing_result_count = missing_result_count - 1 if missing_result_count else len(message.calls)
    return messages


def parse_prompt(prompt: Prompt) -> list[Message]:
    """Convert a string, a list of strings and `Media` (one message), or a list of messages to messages."""
    if isinstance(prompt, str):
        return [Message("user", prompt)]
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Media | Message | Iterable):
        raise TypeError(
            f"The input must be a string, a duly.Media or a list of messages, not {type(prompt).__name__}. "
            "For an image or a PDF, use Media.from_file or Media.from_bytes."
        )
    items: list[Any] = [prompt] if isinstance(prompt, Media | Message | Mapping) else list(prompt)
    if not items:
        raise ValueError("The input is an empty list. Pass at least one string, duly.Media or message.")
    if all(isinstance(item, str | Media) for item in items):
        return [Message("user", tuple(items))]
    return [Message.from_json(item) for item in items]
