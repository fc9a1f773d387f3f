"""A run's events and a conversation's messages, in AG-UI's forms.

A browser sees the model's text, questions, and tool calls with their sensitive arguments masked. It does not see
instructions, reasoning, handoffs, a delegate's task, or the notes that duly writes for the model.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ag_ui import core as protocol

from duly.actions import parsing
from duly.agent.config import ASK_USER
from duly.agent.conversation import CONTINUATION_NOTE
from duly.agent.state import Event
from duly.agent.tool_results import RECORD_MARKER, decode_or_keep_text, is_rejection_feedback
from duly.agui.inputs import SERVER_ID_PREFIX
from duly.core import Outcome, Rejected
from duly.core.serialization import Mask, format_json
from duly.models import Call, Message
from duly.tools import Tool

# An outcome's other fields, such as the facts of its rules and the names of its approvers, are for operators.
RESULT_FIELDS = ("status", "value", "errors", "operation_id")

type Tools = Mapping[str, Tool[..., Any]]


def _generate_message_id() -> str:
    return SERVER_ID_PREFIX + os.urandom(12).hex()


def _format_result(result: Mapping[str, Any]) -> str:
    return format_json({name: result[name] for name in RESULT_FIELDS if result.get(name) not in (None, [])})


def build_result_event(call_id: str, outcome: Outcome) -> protocol.BaseEvent:
    content = _format_result(outcome.to_json())
    return protocol.ToolCallResultEvent(message_id=_generate_message_id(), tool_call_id=call_id, content=content)


class EventTranslator:
    """Translates the events of one run."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._text_message_id: str | None = None
        self._parent_message_id = _generate_message_id()  # the assistant message that the next call is part of

    def translate_event(self, event: Event) -> Iterator[protocol.BaseEvent]:
        if event.type == "text":
            yield from self.append_text(event.text)
            return
        yield from self.end_text()
        call_id, proposal, outcome = event.call_id or "", event.proposal, event.outcome
        if proposal and proposal.action in self._tools:
            yield protocol.ToolCallStartEvent(
                tool_call_id=call_id, tool_call_name=proposal.action, parent_message_id=self._parent_message_id
            )
            arguments = format_json(event.to_json()["proposal"]["arguments"])
            yield protocol.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
            yield protocol.ToolCallEndEvent(tool_call_id=call_id)
        elif outcome:
            self._parent_message_id = _generate_message_id()
            # A pending call is reported when its run returns. One that could not be parsed had no proposal.
            if outcome.action in self._tools and outcome.status != "pending" and outcome.layer != "syntax":
                yield build_result_event(call_id, outcome)

    def append_text(self, text: str) -> Iterator[protocol.BaseEvent]:
        if self._text_message_id is None:
            self._text_message_id = self._parent_message_id = _generate_message_id()
            yield protocol.TextMessageStartEvent(message_id=self._text_message_id, role="assistant")
        yield protocol.TextMessageContentEvent(message_id=self._text_message_id, delta=text)

    def end_text(self) -> Iterator[protocol.BaseEvent]:
        if message_id := self._text_message_id:
            self._text_message_id = None
            yield protocol.TextMessageEndEvent(message_id=message_id)


def build_snapshot(messages: Sequence[Message], tools: Tools) -> protocol.BaseEvent:
    """Convert a stored conversation. A write's result is the latest that the conversation has."""
    noted_results = dict(_iter_noted_results(messages))
    snapshot: list[protocol.Message] = []
    calls: dict[str, Call] = {}
    for index, message in enumerate(messages):
        message_id = f"{SERVER_ID_PREFIX}{index}"
        if message.role == "assistant":
            calls = {call.id: call for call in message.calls}
            snapshot += _convert_reply(message_id, message, tools)
        elif message.role == "user" and not _is_note(message):
            snapshot.append(protocol.UserMessage(id=message_id, content=_convert_content(message)))
        elif message.role == "tool" and isinstance(result := decode_or_keep_text(message.text), dict):
            if message.name == ASK_USER.name and result.get("answer"):
                snapshot.append(protocol.UserMessage(id=message_id, content=result["answer"]))
            elif message.name in tools and message.call_id in calls:
                mask, _ = _parse_call(calls[message.call_id], tools)
                content = _format_result(mask(noted_results.get(result.get("operation_id", ""), result)))
                snapshot.append(protocol.ToolMessage(id=message_id, tool_call_id=message.call_id, content=content))
    return protocol.MessagesSnapshotEvent(messages=snapshot)


def _is_note(message: Message) -> bool:
    return RECORD_MARKER in message.text or is_rejection_feedback(message) or message.text == CONTINUATION_NOTE


def _iter_noted_results(messages: Sequence[Message]) -> Iterator[tuple[str, dict[str, Any]]]:
    for message in messages:
        match message.role, decode_or_keep_text(message.text.partition(RECORD_MARKER)[2]):
            case "user", {"writes": [*records]}:
                for record in records:
                    if isinstance(record, dict) and isinstance(record.get("operation_id"), str):
                        yield record["operation_id"], record


def _parse_call(call: Call, tools: Tools) -> tuple[Mask, dict[str, Any]]:
    """Return the mask for a call's sensitive values, and its arguments. Those that cannot be parsed are omitted."""
    arguments = {}
    with suppress(Rejected):
        arguments = parsing.parse_arguments(call.arguments)
    return Mask(arguments, tools[call.name].options.sensitive if call.name in tools else ()), arguments


def _convert_reply(message_id: str, message: Message, tools: Tools) -> list[protocol.Message]:
    texts, tool_calls = [], []
    with suppress(Rejected):
        texts.append(parsing.get_visible_text(message.text))
    for call in message.calls:
        mask, arguments = _parse_call(call, tools)
        if call.name in tools:
            function = protocol.FunctionCall(name=call.name, arguments=format_json(mask(arguments)))
            tool_calls.append(protocol.ToolCall(id=call.id, function=function))
        elif call.name == ASK_USER.name:
            texts.append(str(arguments.get("question", "")))
    content = "\n\n".join(filter(None, texts))
    if not (content or tool_calls):
        return []
    return [protocol.AssistantMessage(id=message_id, content=content or None, tool_calls=tool_calls or None)]


def _convert_content(message: Message) -> str | list[protocol.ContentPart]:
    if not message.media:
        return message.text
    parts: list[protocol.ContentPart] = []
    for part in message.parts:
        if isinstance(part, str):
            parts.append(protocol.TextPart(text=part))
            continue
        source_type = protocol.DataSource if part.base64 else protocol.UrlSource
        source = source_type(value=part.base64 or part.url, mime_type=part.media_type)
        parts.append(protocol.ImagePart(source=source) if part.is_image else protocol.DocumentPart(source=source))
    return parts
