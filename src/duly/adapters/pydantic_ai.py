"""A runtime's tools for Pydantic AI."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import (
    BaseToolReturnPart,
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    SystemPromptPart,
    TextContent,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import SchemaValidator

from duly.actions.parsing import parse_arguments
from duly.adapters.base import (
    ToolAdapter,
    ValueOrGetter,
    build_assistant_message,
    build_summary_message,
    build_tool_message,
    create_adapters,
)
from duly.agent.loop import CUT_OFF
from duly.concurrency import ASYNC_IO
from duly.core import ANONYMOUS, Principal, Rejected
from duly.runtime import Runtime
from duly.runtime.sources import ChatMessage


def tools(
    runtime: Runtime,
    principal: ValueOrGetter[Principal, RunContext[Any]] = ANONYMOUS,
    *,
    request: ValueOrGetter[str, RunContext[Any]] | None = None,
) -> list[Tool[Any]]:
    """Create tools for `pydantic_ai.Agent(tools=...)` whose calls go through `runtime`.

    Args:
        runtime: The runtime with the tools and the ledger.
        principal: The requester, or a function of the `RunContext` that returns it.
        request: The user's request, or a function of the `RunContext` that names it. Default: the run's id.

    Returns:
        One framework tool for each tool of `runtime`.

    Raises:
        TypeError: `runtime` or `principal` has the wrong type.
        ValueError: `request` is empty or too long.
    """
    return [_create_tool(adapter) for adapter in create_adapters(runtime, principal, request)]


def _create_tool(adapter: ToolAdapter[RunContext[Any]]) -> Tool[Any]:
    async def call_tool(ctx: RunContext[Any], /, **arguments: Any) -> str:
        if _is_truncated(ctx):
            raise ToolFailed(adapter.reject_call(Rejected("syntax", [CUT_OFF])).text)
        call_key = ctx.tool_call_id and f"{ctx.run_id}/{ctx.run_step}/{ctx.tool_call_id}"
        messages = list(_convert_messages(ctx.messages))
        response = await adapter.execute_call(ASYNC_IO, ctx, arguments, ctx.run_id or "", call_key, messages)
        if response.is_error:
            raise ToolFailed(response.text)  # unlike ModelRetry, it neither asks for a retry nor ends the run
        return response.text

    tool: Tool[Any] = Tool.from_schema(
        call_tool,
        adapter.name,
        adapter.description,
        adapter.copy_schema(),
        takes_ctx=True,
        sequential=adapter.tool.writes,
    )
    tool.function_schema.validator = cast(SchemaValidator, _ExactValidator(adapter))
    return tool


def _convert_messages(messages: Sequence[ModelMessage]) -> Iterator[ChatMessage]:
    instructions = None
    for message in messages:
        if isinstance(message, ModelResponse):
            if any(isinstance(part, BaseToolReturnPart | CompactionPart) for part in message.parts):
                yield build_summary_message("")  # the provider has run a tool, or has summarized the history
            calls = ((call.tool_call_id, call.tool_name, call.args or {}) for call in message.tool_calls)
            yield build_assistant_message(message.text or "", calls)
            continue
        if message.instructions and message.instructions != instructions:
            instructions = message.instructions
            yield {"role": "system", "content": instructions}
        yield from _convert_request(message)


def _convert_request(message: ModelRequest) -> Iterator[ChatMessage]:
    has_result = False
    for part in message.parts:
        match part:
            case SystemPromptPart():
                yield {"role": "system", "content": part.content}
            case UserPromptPart() if has_result:  # the `content` of a ToolReturn, which is not the user's
                yield build_tool_message("", _get_prompt_text(part), is_error=True)
            case UserPromptPart():
                yield {"role": "user", "content": _get_prompt_text(part)}
            case ToolReturnPart():
                has_result = True
                yield build_tool_message(part.tool_call_id, part.content, part.outcome != "success")
            case RetryPromptPart() if part.tool_name:
                yield build_tool_message(part.tool_call_id, part.content, is_error=True)


def _get_prompt_text(part: UserPromptPart) -> str:
    items = [part.content] if isinstance(part.content, str) else part.content
    texts = (item.content if isinstance(item, TextContent) else item for item in items)
    return "\n".join(text for text in texts if isinstance(text, str))


def _is_truncated(ctx: RunContext[Any]) -> bool:
    """Return whether the last reply was truncated. Some providers deliver such a call as a valid, incomplete object."""
    reply = next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)
    return reply is not None and reply.finish_reason in ("length", "content_filter")


class _ExactValidator:
    """Replaces pydantic's validator, which rounds a long number and keeps the last of two equal keys."""

    def __init__(self, adapter: ToolAdapter[RunContext[Any]]) -> None:
        self._adapter = adapter

    def validate_json(self, text: str, **_: Any) -> dict[str, Any]:
        try:
            return parse_arguments(text)
        except Rejected as rejection:
            raise ToolFailed(self._adapter.reject_call(rejection).text) from None

    def validate_python(self, arguments: dict[str, Any], **_: Any) -> dict[str, Any]:
        return arguments
