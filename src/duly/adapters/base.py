"""What the adapters share: a tool's definition for a framework, and the execution of the framework's calls."""

from collections.abc import Awaitable, Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from duly.actions.parsing import parse_arguments
from duly.agent.tool_results import DEFAULT_MAX_RESULT_LENGTH, format_tool_result
from duly.concurrency import IOBackend
from duly.core import TAKEN_STATUSES, Outcome, Principal, Proposal, Rejected
from duly.core.errors import validate_identifier
from duly.core.results import format_result
from duly.runtime import Runtime
from duly.runtime.sources import ChatMessage, Conversation, Source
from duly.tools import Tool

type ValueOrGetter[T, C] = T | Callable[[C], T | Awaitable[T]]

UNSEEN_RESULT = Source("tool", "", "", "")  # for a result that the model has read and the framework does not expose


class ToolResponse(NamedTuple):
    """The tool result for the model, in the format that duly's own agent uses."""

    text: str
    is_error: bool


@dataclass(frozen=True)
class ToolAdapter[C]:
    """One tool of a runtime. `principal` and `request` may be functions of the framework's context, of type `C`."""

    runtime: Runtime
    tool: Tool[..., Any]
    principal: ValueOrGetter[Principal, C]
    request: ValueOrGetter[str, C] | None

    @property
    def name(self) -> str:
        return self.tool.action.sent_name

    @property
    def description(self) -> str:
        return self.tool.action.description

    def copy_schema(self) -> dict[str, Any]:
        """Return a copy, since frameworks edit schemas in place. Some of them require `properties`."""
        return {"type": "object", "properties": {}} | deepcopy(self.tool.action.schema)

    async def execute_call(
        self,
        io: IOBackend,
        context: C,
        arguments: str | dict[str, Any],
        run_id: str,
        call_key: str | None,
        messages: list[ChatMessage] | None,
    ) -> ToolResponse:
        """Execute a call of the framework's run `run_id`. `call_key`, if any, is unique among that run's calls."""
        try:
            proposal = Proposal(self.tool.name, parse_arguments(arguments) if isinstance(arguments, str) else arguments)
        except Rejected as rejection:
            return self.reject_call(rejection)
        [outcome] = await self.runtime.executor.execute_calls(
            io,
            [proposal],
            request=run_id if self.request is None else await _resolve_value(io, self.request, context),
            principal=await _resolve_value(io, self.principal, context),
            run_id=run_id,
            messages=None if messages is None else Conversation(messages),
            # Providers reuse call ids, so an id is used only where the arguments cannot identify a write.
            call_ids=[call_key if self.tool.options.repeatable else None],
        )
        return _format_response(outcome)

    def reject_call(self, rejection: Rejected) -> ToolResponse:
        """Return the response to a call whose arguments are truncated or malformed."""
        return _format_response(Outcome("rejected", self.tool.name, {}, errors=rejection.errors, layer=rejection.layer))


def create_adapters[C](
    runtime: Runtime, principal: ValueOrGetter[Principal, C], request: ValueOrGetter[str, C] | None
) -> list[ToolAdapter[C]]:
    if not isinstance(runtime, Runtime):
        raise TypeError(f"`runtime` must be a duly.Runtime, not a {type(runtime).__name__}. Pass duly.Runtime(tools).")
    if not (isinstance(principal, Principal) or callable(principal)):
        raise TypeError(
            f"`principal` must be a duly.Principal or a function of the framework's context, not {principal!r:.80}."
        )
    if not (request is None or callable(request)):
        validate_identifier("`request`", request)
    return [ToolAdapter(runtime, tool, principal, request) for tool in runtime.tools.values()]


def build_assistant_message(text: str, calls: Iterable[tuple[str | None, str, Any]]) -> ChatMessage:
    """Return a Chat Completions message. Each of `calls` is an id, a tool's name, and arguments."""
    tool_calls = [
        {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": _to_text(arguments)}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": tool_calls} if tool_calls else {})


def build_tool_message(call_id: str, result: Any, is_error: bool = False) -> ChatMessage:
    message = {"role": "tool", "tool_call_id": call_id, "content": _to_text(result)}
    return message | {"is_error": True} if is_error else message


def build_summary_message(text: str) -> ChatMessage:
    """Return a message for a summary. It grounds nothing, and counts as a result, since it may replace some."""
    return {"role": "assistant", "content": text, "sources": [UNSEEN_RESULT]}


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else format_result(value)


async def _resolve_value(io: IOBackend, value: Any, context: object) -> Any:
    return await io.call(value, context) if callable(value) else value


def _format_response(outcome: Outcome) -> ToolResponse:
    return ToolResponse(format_tool_result(outcome, DEFAULT_MAX_RESULT_LENGTH), outcome.status not in TAKEN_STATUSES)
