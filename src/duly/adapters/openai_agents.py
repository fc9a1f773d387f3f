"""A runtime's tools for the OpenAI Agents SDK."""

from collections.abc import Iterator
from typing import Any

from agents import FunctionTool, Tool
from agents.tool_context import ToolContext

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
from duly.ledger.operations import generate_id
from duly.runtime import Runtime
from duly.runtime.sources import ChatMessage


def tools(
    runtime: Runtime,
    principal: ValueOrGetter[Principal, ToolContext[Any]] = ANONYMOUS,
    *,
    request: ValueOrGetter[str, ToolContext[Any]] | None = None,
) -> list[Tool]:
    """Create tools for `agents.Agent(tools=...)` whose calls go through `runtime`.

    Args:
        runtime: The runtime with the tools and the ledger.
        principal: The requester, or a function of the `ToolContext` that returns it.
        request: The user's request, or a function of the `ToolContext` that names it. Default: one for each run.

    Returns:
        One framework tool for each tool of `runtime`.

    Raises:
        TypeError: `runtime` or `principal` has the wrong type.
        ValueError: `request` is empty or too long.
    """
    return [_create_tool(adapter) for adapter in create_adapters(runtime, principal, request)]


def _create_tool(adapter: ToolAdapter[ToolContext[Any]]) -> FunctionTool:
    async def call_tool(ctx: ToolContext[Any], arguments: str) -> str:
        if ctx.tool_call and ctx.tool_call.status == "incomplete":  # its text may be empty, which reads as no arguments
            return adapter.reject_call(Rejected("syntax", [CUT_OFF])).text
        exchanges = _get_exchanges(ctx)
        messages = [*_convert_input(ctx), *exchanges]
        text, is_error = await adapter.execute_call(
            ASYNC_IO, ctx, arguments, _get_run_id(ctx), ctx.tool_call_id, messages
        )
        exchanges.append(build_assistant_message("", [(ctx.tool_call_id, adapter.name, arguments)]))
        exchanges.append(build_tool_message(ctx.tool_call_id, text, is_error))
        return text

    # The SDK's strict mode would make optional arguments required, and refuses a dict.
    return FunctionTool(adapter.name, adapter.description, adapter.copy_schema(), call_tool, strict_json_schema=False)


def _convert_input(ctx: ToolContext[Any]) -> Iterator[ChatMessage]:
    """Yield the agent's instructions, unless they are a function, and the input of the run."""
    if isinstance(instructions := getattr(ctx.agent, "instructions", None), str):
        yield {"role": "system", "content": instructions}
    items: list[Any] = ctx.turn_input
    calls = {}
    for item in items:
        match item:
            case {"role": role, "content": content}:
                yield {"role": role, "content": content}
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                calls[call_id] = build_assistant_message("", [(call_id, name, arguments)])
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                yield from [calls[call_id]] if call_id in calls else []
                yield {"role": "tool", "tool_call_id": call_id, "content": output}


def _get_exchanges(ctx: ToolContext[Any]) -> list[ChatMessage]:
    """Return the calls and results of this run. The SDK does not show them to a tool, so duly's tools record theirs."""
    exchanges: list[ChatMessage] = vars(ctx.usage).setdefault("_duly_exchanges", [])
    if not exchanges and ctx.usage.requests > 1:  # another tool has run, or the run was restored from its JSON
        exchanges.append(build_summary_message(""))
    return exchanges


def _get_run_id(ctx: ToolContext[Any]) -> str:
    """The SDK gives a run no id, and a trace's id is the same for all runs while tracing is off.

    But each run has one `Usage`, which its handoffs and nested agents share and its `RunState` copies. So the id is
    kept on that.
    """
    return str(vars(ctx.usage).setdefault("_duly_request", generate_id("req")))
