"""A runtime's tools for LangChain and LangGraph."""

from collections.abc import Iterator, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

from langchain_core.callbacks import (
    AsyncCallbackManagerForToolRun,
    BaseCallbackHandler,
    BaseRunManager,
    CallbackManagerForToolRun,
)
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from pydantic import BaseModel, PrivateAttr

from duly.actions import ActionSpace
from duly.actions.validation import FieldPath, ValidationIssue, make_rejection
from duly.adapters.base import (
    ToolAdapter,
    ValueOrGetter,
    build_assistant_message,
    build_summary_message,
    build_tool_message,
    create_adapters,
)
from duly.agent.loop import CUT_OFF
from duly.concurrency import ASYNC_IO, BLOCKING_IO, IOBackend, run_sync
from duly.core import ANONYMOUS, Principal, Proposal, Rejected
from duly.core.serialization import iter_leaves
from duly.runtime import Runtime
from duly.runtime.sources import ChatMessage

# The arguments, and the id of the model's call if it is one.
Invocation = tuple[str | dict[str, Any], str | None]


def tools(
    runtime: Runtime,
    principal: ValueOrGetter[Principal, RunnableConfig] = ANONYMOUS,
    *,
    request: ValueOrGetter[str, RunnableConfig] | None = None,
) -> list[BaseTool]:
    """Create tools for `create_agent`, `ToolNode` or `bind_tools` whose calls go through `runtime`.

    Args:
        runtime: The runtime with the tools and the ledger.
        principal: The requester, or a function of the `RunnableConfig` that returns it.
        request: The user's request, or a function of the `RunnableConfig` that names it. Default: the id of the
            outermost run; on a LangGraph thread, the turn, which a resumed run shares with the run that it continues.

    Returns:
        One framework tool for each tool of `runtime`.

    Raises:
        TypeError: `runtime` or `principal` has the wrong type.
        ValueError: `request` is empty or too long.
    """
    return [DulyTool(adapter) for adapter in create_adapters(runtime, principal, request)]


class DulyTool(BaseTool):
    """Its schema is a dict, against which LangChain validates nothing."""

    _adapter: ToolAdapter[RunnableConfig] = PrivateAttr()

    def __init__(self, adapter: ToolAdapter[RunnableConfig]) -> None:
        super().__init__(name=adapter.name, description=adapter.description, args_schema=adapter.copy_schema())
        self._adapter = adapter

    def _to_args_and_kwargs(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Keep the arguments together: spread out, one that is named `config` would be overwritten."""
        return (), {"invocation": (tool_input, tool_call_id)}

    def _run(
        self, invocation: Invocation, config: RunnableConfig, run_manager: CallbackManagerForToolRun
    ) -> ToolMessage | str:
        return run_sync(self._execute_call(BLOCKING_IO, invocation, config, run_manager))

    async def _arun(
        self, invocation: Invocation, config: RunnableConfig, run_manager: AsyncCallbackManagerForToolRun
    ) -> ToolMessage | str:
        return await self._execute_call(ASYNC_IO, invocation, config, run_manager)

    async def _execute_call(
        self, io: IOBackend, invocation: Invocation, config: RunnableConfig, run: BaseRunManager
    ) -> ToolMessage | str:
        (arguments, call_id), config = invocation, config or {}
        messages = get_graph_messages(config)
        request = RUN_TRACKER.get_request(run.run_id, config, messages)
        try:
            check_not_truncated(call_id, messages)
            if isinstance(arguments, dict):
                check_digits(Proposal(self._adapter.tool.name, arguments), self._adapter.runtime.space)
        except Rejected as error:
            response = self._adapter.reject_call(error)
        else:
            response = await self._adapter.execute_call(
                io,
                config,
                arguments,
                request,
                call_id and get_call_key(call_id, config),
                list(map(_convert_message, messages)) or None,
            )
        if call_id is None:
            return response.text
        return ToolMessage(
            response.text,
            tool_call_id=call_id,
            name=self.name,
            status="error" if response.is_error else "success",
            response_metadata={REQUEST_METADATA_KEY: request},
        )


REQUEST_METADATA_KEY = (
    "duly_request"  # in the `response_metadata` of each result, which is stored with the thread and sent to no model
)


@dataclass
class RootRun:
    id: UUID
    is_resumed: bool = False
    request: str | None = None  # fixed by the run's first call, since its messages may be rewritten later


class RunTracker(BaseCallbackHandler):
    """Maps each step to its outermost run, which is the default request.

    LangChain calls every step a run, and gives a tool only its parent's id, which changes with each step. It adds this
    handler to every run once this module is imported.
    """

    run_inline = True
    ignore_llm = ignore_chat_model = True

    def __init__(self) -> None:
        self._root_runs: dict[UUID | None, RootRun] = {}

    def get_request(self, run_id: UUID, config: RunnableConfig, messages: Sequence[BaseMessage]) -> str:
        run = self._root_runs.get(run_id) or RootRun(run_id)
        run.request = run.request or _get_turn_id(config, messages, run.is_resumed) or str(run.id)
        return run.request

    def _on_start(self, _: Any, value: Any, *, run_id: UUID, parent_run_id: UUID | None = None, **details: Any) -> None:
        # An unknown parent is a graph that began before this module was imported, or else only a LangSmith trace.
        in_graph = "langgraph_node" in (details.get("metadata") or ())
        root_id = parent_run_id if parent_run_id and in_graph else run_id
        is_resumed = value is None or type(value).__name__ == "Command"  # by name, since LangGraph may not be installed
        self._root_runs[run_id] = self._root_runs.get(parent_run_id) or RootRun(root_id, is_resumed)

    def _on_end(self, *_: Any, run_id: UUID, **details: Any) -> None:
        self._root_runs.pop(run_id, None)

    on_chain_start = on_tool_start = on_retriever_start = _on_start  # type: ignore[assignment]
    on_chain_end = on_tool_end = on_retriever_end = on_chain_error = on_tool_error = on_retriever_error = _on_end


def get_graph_messages(config: RunnableConfig) -> list[BaseMessage]:
    """Return the `messages` of the running graph, if any. ToolNode reads its state in the same way."""
    read = config.get("configurable", {}).get("__pregel_read")
    try:
        messages = read("messages") if read else None
    except KeyError:  # its state has no such key
        return []
    return [message for message in messages if isinstance(message, BaseMessage)] if isinstance(messages, list) else []


def _convert_message(message: BaseMessage) -> ChatMessage:
    text = message.content if isinstance(message.content, str) else str(message.text)
    if isinstance(message, ToolMessage):
        return build_tool_message(message.tool_call_id, text, message.status == "error")
    if isinstance(message, AIMessage):
        return build_assistant_message(text, ((call["id"], call["name"], call["args"]) for call in message.tool_calls))
    # The summarization middleware stores the model's summary as a human message.
    if message.additional_kwargs.get("lc_source") == "summarization":
        return build_summary_message(text)
    role = (
        "user" if isinstance(message, HumanMessage) else "system" if isinstance(message, SystemMessage) else "assistant"
    )
    return {"role": role, "content": text}


def _get_turn_id(config: RunnableConfig, messages: Sequence[BaseMessage], is_resumed: bool) -> str | None:
    """Return an id for the turn of a LangGraph thread: that of the message that precedes the current calls.

    After a crash or an interrupt, LangGraph runs the unfinished node again under a new run id, in the same turn.
    """
    settings = config.get("configurable", {})
    if not settings.get("__pregel_checkpointer"):
        return None
    for message in reversed(messages):
        if REQUEST_METADATA_KEY in message.response_metadata:  # an earlier run's, which only a resumed run continues
            return str(message.response_metadata[REQUEST_METADATA_KEY]) if is_resumed else None
        if not (isinstance(message, ToolMessage) or getattr(message, "tool_calls", None)):
            return message.id and f"{settings['thread_id']}/{message.id}"
    return None


def get_call_key(call_id: str, config: RunnableConfig) -> str:
    """Return a key for one call that is stable when its node runs again, and differs between steps."""
    return f"{config.get('metadata', {}).get('langgraph_checkpoint_ns', '')}/{call_id}"


RUN_TRACKER = RunTracker()
register_configure_hook(ContextVar("duly_runs", default=RUN_TRACKER), inheritable=True)


ROUNDED_MESSAGE = "may have been rounded. Send it as a string, with every digit"

# Each provider's integration has its own key and value for a truncated reply.
FINISH_REASON_KEYS = ("normalized_finish_reason", "finish_reason", "stop_reason", "done_reason", "status")
TRUNCATION_REASONS = {
    "length",
    "max_tokens",
    "context_exceeded",
    "model_context_window_exceeded",
    "content_filter",
    "incomplete",
}


def check_not_truncated(call_id: str | None, messages: Sequence[BaseMessage]) -> None:
    """Reject a truncated call, which LangChain completes: `{"amount": 19` arrives as 19, and may have been 199."""
    for message in reversed(messages):
        if isinstance(message, AIMessage) and any(call["id"] == call_id for call in message.tool_calls):
            if TRUNCATION_REASONS & {str(message.response_metadata.get(key)).lower() for key in FINISH_REASON_KEYS}:
                raise Rejected("syntax", [CUT_OFF])
            return


def check_digits(proposal: Proposal, space: ActionSpace) -> None:
    """Reject a `Decimal` argument that LangChain has parsed as a float, which keeps only 15 digits for certain."""
    leaves = iter_leaves(proposal.arguments)
    imprecise = {
        Decimal(repr(value)) for _, value in leaves if type(value) is float and float(f"{value:.15g}") != value
    }
    if not imprecise:
        return
    validated = _iter_typed_leaves(space.validate(proposal).arguments)
    if rounded := [path for path, value in validated if isinstance(value, Decimal) and value in imprecise]:
        raise make_rejection(ValidationIssue("invalid", path, ROUNDED_MESSAGE) for path in rounded)


def _iter_typed_leaves(value: Any, prefix: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """As `iter_leaves`, but also descend into models, dataclasses and sets."""
    for path, leaf in iter_leaves(value):
        if isinstance(leaf, BaseModel | Set):
            yield from _iter_typed_leaves(dict(leaf) if isinstance(leaf, BaseModel) else list(leaf), prefix + path)
        elif is_dataclass(leaf):
            yield from _iter_typed_leaves({f.name: getattr(leaf, f.name) for f in fields(leaf)}, prefix + path)
        else:
            yield prefix + path, leaf
