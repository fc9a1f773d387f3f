"""The MCP request handlers, which identify the caller and its request, and pass each call to the runtime."""

import asyncio
import logging
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel.server import NotificationOptions, Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ServerEvent, event_to_notification
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from duly.concurrency import ASYNC_IO, AsyncioBackend, IOBackend
from duly.core import ANONYMOUS, Outcome, Principal, Proposal
from duly.core.errors import validate_identifier
from duly.core.serialization import decode_json, format_json, split_preview
from duly.ledger import LedgerError
from duly.mcp.context import RELAY_CONTEXT, JsonObject, RelayContext
from duly.mcp.server.sources import ResultHistory
from duly.mcp.server.toolset import ToolSet, build_summary_result, summarize_outcome
from duly.runtime import Runtime
from duly.runtime.recovery import RecoveryLoop
from duly.runtime.requirements import CONFIRMATION_REQUIRED
from duly.runtime.sources import Conversation

logger = logging.getLogger("duly")

REQUEST_META_KEY = "duly/request"
PRINCIPAL_SCOPE_KEY = "duly.principal"  # the entry of an ASGI scope that holds the bearer token's principal
CONFIRMATION_KEY = "confirm"

# Calls that name no request share this one, in which a write counts as a duplicate for only `WINDOW_SECONDS`.
DEFAULT_REQUEST = "mcp"
WINDOW_SECONDS = 600
NAMED_REQUEST_RUN_ID = "mcp"  # all the calls of a named request are one run

POLL_INTERVAL_SECONDS = 1
WRITE_WAIT_TIMEOUT_SECONDS = 30
DELIVERABLE_STATUSES = ("accepted", "success", "failure")
LONG_NUMBER = re.compile(rb"[\d.]{16}|\d[eE][-+]?\d{3}")

type WriteFunction = Callable[[IOBackend], Awaitable[Outcome]]


class Service(Server[Any]):
    """An MCP server for a set of tools, independent of the transport.

    Args:
        toolset: The tools to serve.
        principal: The caller of a request that has no bearer token.
    """

    unseen_values: Literal["confirm", "allow"] = "confirm"  # see `Conversation`

    def __init__(self, toolset: ToolSet, principal: Principal = ANONYMOUS) -> None:
        super().__init__("duly", version=version("duly"), get_tool_input_schema=self._get_input_schema)
        self.toolset, self.principal = toolset, principal
        self.middleware = []  # the SDK's default only traces calls, which the runtime does with masking
        self.tasks = BackgroundTasks()
        self.result_history = ResultHistory(lambda name: self.toolset.runtime.tools.get(name))
        self.recovery_loop = ServiceRecoveryLoop(self)
        self.change_bus = InMemorySubscriptionBus()
        self.listen_handler = ListenHandler(self.change_bus)
        self.add_request_handler("tools/list", types.PaginatedRequestParams, self.list_tools)
        self.add_request_handler("tools/call", types.CallToolRequestParams, self._call_tool)
        self.add_request_handler("subscriptions/listen", types.SubscriptionsListenRequestParams, self._handle_listen)
        self.add_notification_handler("notifications/initialized", types.NotificationParams, self._forward_changes)

    def get_capabilities(self, _: Any = None, *args: Any, **kwargs: Any) -> types.ServerCapabilities:  # type: ignore[override]
        capabilities = super().get_capabilities(NotificationOptions(True, True, True), *args, **kwargs)
        if capabilities.resources:
            capabilities.resources.subscribe = False
        return capabilities

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Run approved writes and reconcile unknown ones. On exit, wait for the writes that have started."""
        recovery = asyncio.create_task(self.recovery_loop.run(POLL_INTERVAL_SECONDS))
        try:
            yield
        finally:
            recovery.cancel()
            timeout = WRITE_WAIT_TIMEOUT_SECONDS
            await asyncio.gather(self.tasks.drain(timeout), self.recovery_loop.drain(timeout))

    async def refresh_toolset(self) -> None:
        """Update `toolset` before each poll of the ledger. An application's tools never change."""

    def identify_caller(self, ctx: ServerRequestContext) -> tuple[Principal, bool]:
        """Return the principal of a request, and whether a bearer token authenticated it."""
        authenticated = None if ctx.request is None else ctx.request.scope.get(PRINCIPAL_SCOPE_KEY)
        return authenticated or self.principal, authenticated is not None

    def build_relay_context(self, ctx: ServerRequestContext, allows_input: bool) -> RelayContext:
        """With `allows_input`, an upstream server may respond to the request by requesting input from the client."""
        params = ctx.params or {}
        meta = params.get("_meta") or {}
        relay = RelayContext(self.identify_caller(ctx)[0])
        if "progressToken" in meta:
            relay.on_progress = ctx.session.report_progress
        if allows_input and ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            declared = meta.get(types.CLIENT_CAPABILITIES_META_KEY, {})
            relay.client_capabilities = {
                key: declared[key] for key in ("elicitation", "sampling", "roots") if key in declared
            }
            relay.input_responses = {key: params[key] for key in ("inputResponses", "requestState") if key in params}
        return relay

    async def list_tools(self, ctx: ServerRequestContext, _: object) -> JsonObject:
        definitions = [self.toolset.definitions[name] for name in self._get_visible_names(ctx)]
        if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            definitions = list(map(_omit_unsupported_output_schema, definitions))
        return build_list_result("tools", definitions)

    def _get_visible_names(self, ctx: ServerRequestContext) -> list[str]:
        """An authenticated caller sees only the tools that its scopes allow."""
        principal, is_authenticated = self.identify_caller(ctx)
        tools = self.toolset.runtime.tools
        return [name for name, tool in tools.items() if not is_authenticated or tool.is_allowed_for(principal)]

    def _get_input_schema(self, name: str) -> JsonObject | None:
        return self.toolset.definitions.get(name, {}).get("inputSchema")

    async def _call_tool(self, ctx: ServerRequestContext, params: types.CallToolRequestParams) -> JsonObject:
        toolset = self.toolset  # a gateway may replace it during the call
        runtime = toolset.runtime
        if (tool := runtime.tools.get(params.name)) is None:
            problem = toolset.describe_missing_tool(params.name, self._get_visible_names(ctx))
            rejection = Outcome("rejected", params.name, {}, errors=[problem], layer="schema")
            return mark_complete(build_summary_result(summarize_outcome(rejection)))
        relay = self.build_relay_context(ctx, allows_input=not tool.writes or runtime.mode == "observe")
        RELAY_CONTEXT.set(relay)
        request, proposal = _get_request_name(params), Proposal(tool.name, await _read_exact_arguments(ctx, params))
        conversation = Conversation((), self.result_history.get_index(relay.principal), self.unseen_values)
        execute = partial(_execute_call, runtime, proposal, relay.principal, request, conversation)
        if not tool.writes:
            return self._build_result(toolset, proposal, await execute(ASYNC_IO), relay)

        call_key = (relay.principal, repr(proposal))
        outcome = await self.tasks.run_write(runtime, execute, call_key)
        if await _should_elicit_confirmation(ctx, runtime, outcome):
            match await _elicit_confirmation(ctx, params, outcome):
                case dict() as input_request:
                    return input_request
                case bool() as is_confirmed:
                    apply_decision = partial(_apply_decision, runtime, outcome, relay.principal, is_confirmed)
                    outcome = await self.tasks.run_write(runtime, apply_decision, call_key)
        if outcome.status == "pending" and not outcome.replayed:
            await _log_approval_commands(outcome, runtime, relay.principal)
        return self._build_result(toolset, proposal, outcome, relay)

    def _build_result(self, toolset: ToolSet, proposal: Proposal, outcome: Outcome, relay: RelayContext) -> JsonObject:
        """Convert an outcome, and record the result as a source for the principal's later calls."""
        result = toolset.build_result(outcome, relay)
        name, arguments = proposal.action, proposal.arguments
        self.result_history.record_result(relay.principal, name, arguments, result, outcome.operation_id)
        return mark_complete(result)

    async def _handle_listen(self, ctx: ServerRequestContext, params: types.SubscriptionsListenRequestParams) -> Any:
        params.notifications.resource_subscriptions = None
        return await self.listen_handler(ctx, params)

    async def _forward_changes(self, ctx: ServerRequestContext, _: object) -> None:
        """Send list changes to a client of a handshake revision, until the end of its session cancels this."""
        events: asyncio.Queue[ServerEvent] = asyncio.Queue()
        unsubscribe = self.change_bus.subscribe(events.put_nowait)
        try:
            while True:
                await ctx.session.send_notification(event_to_notification(await events.get(), {}))
        finally:
            unsubscribe()


class ServiceRecoveryLoop(RecoveryLoop):
    """The recovery loop of a service, which refreshes the service's tools before each poll."""

    def __init__(self, service: Service) -> None:
        super().__init__(lambda: service.toolset.runtime.executor)
        self._service = service
        self._last_error = ""

    async def poll(self) -> None:
        try:
            await self._service.refresh_toolset()
            await super().poll()
            self._last_error = ""
        except LedgerError:
            raise
        except Exception as error:  # if the loop ended, no approved write would ever run
            if repr(error) != self._last_error:
                logger.warning("A poll of the ledger failed.", exc_info=True)
            self._last_error = repr(error)


def mark_complete(result: JsonObject) -> JsonObject:
    """Add the `resultType` that the newest revision requires. The SDK removes it for older revisions."""
    return {"resultType": "complete", **result}


def build_list_result(items_key: str, items: list[JsonObject]) -> JsonObject:
    return mark_complete({items_key: items, "ttlMs": 0, "cacheScope": "private"})


def _omit_unsupported_output_schema(definition: JsonObject) -> JsonObject:
    """Before 2026-07-28, an output schema whose type is not `object` makes the whole tool list invalid."""
    if "outputSchema" not in definition or definition["outputSchema"].get("type") == "object":
        return definition
    return {key: value for key, value in definition.items() if key != "outputSchema"}


def _get_request_name(params: types.CallToolRequestParams) -> str | None:
    if (name := (params.meta or {}).get(REQUEST_META_KEY)) is None:
        return None
    try:
        return validate_identifier(f'_meta["{REQUEST_META_KEY}"]', str(name) if type(name) is int else name)
    except ValueError as error:
        raise MCPError(types.INVALID_PARAMS, str(error)) from None


async def _read_exact_arguments(ctx: ServerRequestContext, params: types.CallToolRequestParams) -> JsonObject:
    """Over HTTP the SDK parses each fraction as a float, so a body that may hold a longer number is parsed again."""
    if params.arguments and ctx.request is not None and LONG_NUMBER.search(body := await ctx.request.body()):
        with suppress(msgspec.DecodeError):  # NaN, for example, which the schema layer then reports
            return dict(decode_json(body)["params"]["arguments"])
    return params.arguments or {}


async def _execute_call(
    runtime: Runtime,
    proposal: Proposal,
    principal: Principal,
    request: str | None,
    conversation: Conversation,
    io: IOBackend,
) -> Outcome:
    outcomes = await runtime.executor.execute_calls(
        io,
        [proposal],
        request=request or DEFAULT_REQUEST,
        principal=principal,
        window=None if request else WINDOW_SECONDS,
        run_id=NAMED_REQUEST_RUN_ID if request else None,
        messages=conversation,
    )
    return outcomes[0]


async def _log_approval_commands(pending: Outcome, runtime: Runtime, principal: Principal) -> None:
    arguments = [pending.operation_id or "", *(["--ledger", str(runtime.ledger.path)] if runtime.ledger.path else [])]
    tenant = ["--tenant", principal.tenant] if principal.tenant != ANONYMOUS.tenant else []
    requester = []
    with suppress(LedgerError):  # the call is recorded, and its caller must get the outcome
        if await runtime.executor.requires_confirmation(ASYNC_IO, pending.operation_id or ""):
            requester = ["--by", principal.id]
    show = shlex.join(["duly", "show", *arguments])
    approve = shlex.join(["duly", "approve", *arguments, *tenant, *requester])
    logger.warning("%s is pending approval: see `%s`, then `%s`.", pending.action, show, approve)


async def _should_elicit_confirmation(ctx: ServerRequestContext, runtime: Runtime, outcome: Outcome) -> bool:
    elicitation = ctx.session.client_capabilities and ctx.session.client_capabilities.elicitation
    if outcome.status != "pending" or not elicitation or (elicitation.form is None and elicitation.url is not None):
        return False
    return await runtime.executor.requires_confirmation(ASYNC_IO, outcome.operation_id or "")


async def _elicit_confirmation(
    ctx: ServerRequestContext, params: types.CallToolRequestParams, outcome: Outcome
) -> bool | JsonObject | None:
    """Return the user's decision, None if there is none, or the `input_required` result that requests it.

    The `requestState` from the client is only compared with the id of the operation that this call resolved to, so it
    cannot confirm another call, or the same call twice.
    """
    message, schema = _format_confirmation(outcome), {"type": "object", "properties": {}}
    if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
        try:
            return _get_decision(await ctx.session.elicit_form(message, schema, ctx.request_id))
        except MCPError:
            return None
    response = (params.input_responses or {}).get(CONFIRMATION_KEY)
    if params.request_state == outcome.operation_id and isinstance(response, types.ElicitResult):
        return _get_decision(response)
    form = {"mode": "form", "message": message, "requestedSchema": schema}
    return {
        "resultType": "input_required",
        "inputRequests": {CONFIRMATION_KEY: {"method": "elicitation/create", "params": form}},
        "requestState": outcome.operation_id,
    }


async def _apply_decision(
    runtime: Runtime, pending: Outcome, principal: Principal, is_confirmed: bool, io: IOBackend
) -> Outcome:
    operation_id = pending.operation_id or ""
    outcome = await (runtime.aapprove if is_confirmed else runtime.adeny)(operation_id, principal)
    # `approve` keeps a repeatable write's result for the next identical call, but this client receives it now.
    if outcome.status in DELIVERABLE_STATUSES:
        await runtime.executor.mark_delivered(io, [operation_id])
    return outcome


def _get_decision(response: types.ElicitResult) -> bool | None:
    return {"accept": True, "decline": False}.get(response.action)


def _format_confirmation(outcome: Outcome) -> str:
    """Put each argument on its own line and escape invisible characters, so that no value can imitate the prompt."""
    record = outcome.to_json()
    lines = [
        f"Run {outcome.action}?",
        *(f"{name}: {format_json(value)}" for name, value in record["arguments"].items()),
    ]
    if preview := split_preview(record["preview"]):
        lines += ["", "Preview:", *(f"> {line}" for line in preview)]
    if reasons := [error["message"] for error in record["errors"] if error["message"] != CONFIRMATION_REQUIRED.message]:
        lines += ["", *reasons]
    return "\n".join("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines)


class InlineCommitBackend(AsyncioBackend):
    """Commits on the event loop, which saves a thread switch when a SQLite write has no commit to share."""

    async def offload[T](self, function: Callable[[], T]) -> T:
        return function()


INLINE_COMMIT_IO = InlineCommitBackend()


class BackgroundTasks:
    """Tasks that continue when the client that caused them cancels or disconnects."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cancelled_writes: dict[Hashable, asyncio.Task[None]] = {}

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def run_write(self, runtime: Runtime, write: WriteFunction, call_key: Hashable) -> Outcome:
        """Run `write`, shielded from cancellation. Identical calls must have an equal `call_key`."""
        io = ASYNC_IO if runtime.ledger.is_shared or self._tasks else INLINE_COMMIT_IO
        task = self.start_task(self._run_after(self._cancelled_writes.get(call_key), write, io))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._cancelled_writes[call_key] = self.start_task(self._mark_undelivered(runtime, task, call_key))
            raise

    async def drain(self, timeout: float) -> None:
        """Give the running tasks `timeout` seconds to record their results."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def _run_after(self, predecessor: asyncio.Task[None] | None, write: WriteFunction, io: IOBackend) -> Outcome:
        # Otherwise a retry could receive the outcome just before it is marked undelivered, and receive it again later.
        if predecessor:
            await asyncio.wait([predecessor], timeout=WRITE_WAIT_TIMEOUT_SECONDS)
        return await write(io)

    async def _mark_undelivered(self, runtime: Runtime, write: asyncio.Task[Outcome], call_key: Hashable) -> None:
        """The ledger records the outcome of a shielded write as delivered, though its client did not receive it."""
        try:
            outcome = await write
            if outcome.operation_id and outcome.status in DELIVERABLE_STATUSES:
                await runtime.executor.mark_undelivered(ASYNC_IO, [outcome.operation_id])
        except LedgerError as error:
            logger.warning("%s", error)
        finally:
            if self._cancelled_writes.get(call_key) is asyncio.current_task():
                del self._cancelled_writes[call_key]
