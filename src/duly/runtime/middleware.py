"""Middleware: functions that wrap each call. Tracing is the first."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any
lazy import asyncio
lazy from concurrent.futures import Future
lazy from queue import SimpleQueue

from duly.concurrency import IOBackend, run_on_loop, run_sync
from duly.core import Outcome, Principal
from duly.core.serialization import format_json
from duly.telemetry import get_recorder
from duly.tools import Tool


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call, as middleware receives it.

    Attributes:
        action: The tool's name, or the name that the model gave if there is no such tool.
        arguments: The arguments, read-only and not masked. They are validated, unless the call is about to be rejected.
        principal: Whom the call is made for.
        request: The user's request that the call serves.
        tool: The declared tool, or None if there is no such tool.
        operation_id: The id of a write that has waited in the ledger, for approval or in an atomic batch.
    """

    action: str
    arguments: Mapping[str, Any] = field(repr=False)
    principal: Principal
    request: str
    tool: Tool[..., Any] | None = None
    operation_id: str | None = None


type CallNext = Callable[[CallInfo], Awaitable[Outcome]]
type Middleware = Callable[[CallInfo, CallNext], Awaitable[Outcome]]
type Handler = Callable[[], Awaitable[Outcome]]


async def run_middleware(io: IOBackend, middleware: Sequence[Middleware], call: CallInfo, handler: Handler) -> Outcome:
    """Run `handler` inside tracing and then `middleware`, of which the first is outermost."""

    def call_next(_: CallInfo) -> Awaitable[Outcome]:
        if not middleware:
            return handler()
        run_chain = partial(_run_chain, middleware, call)
        return _run_chain_from_thread(run_chain, handler) if io.blocking else run_chain(handler)

    return await trace_call(call, call_next)  # it awaits only `call_next`, so it needs no event loop


async def _run_chain(middleware: Sequence[Middleware], call: CallInfo, handler: Handler) -> Outcome:
    if not middleware:
        return await handler()
    name = getattr(middleware[0], "__name__", type(middleware[0]).__name__)

    async def call_next(passed_call: CallInfo) -> Outcome:
        if passed_call is not call:
            raise ValueError(f"The middleware `{name}` passed another call to `call_next`. Pass the one that it got.")
        return await _run_chain(middleware[1:], call, handler)

    outcome = await middleware[0](call, call_next)
    if not isinstance(outcome, Outcome):
        raise TypeError(f"The middleware `{name}` returned a {type(outcome).__name__}. Return `await call_next(call)`.")
    return outcome


async def _run_chain_from_thread(run_chain: Callable[[Handler], Awaitable[Outcome]], handler: Handler) -> Outcome:
    """Run the middleware on an event loop, where it may await anything, and `handler` on the sync caller's thread."""
    jobs: SimpleQueue[tuple[Context, Future[Outcome]] | None] = SimpleQueue()

    async def submit_handler() -> Outcome:
        result: Future[Outcome] = Future()
        jobs.put((copy_context(), result))  # the tool sees the context variables that the middleware has set
        return await asyncio.wrap_future(result)

    chain = run_on_loop(run_chain(submit_handler), None)
    chain.add_done_callback(lambda _: jobs.put(None))
    try:
        for context, result in iter(jobs.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(context.run(run_sync, handler()))
                except Exception as error:
                    result.set_exception(error)
        return chain.result()
    finally:
        chain.cancel()  # after an interrupt on this thread


async def trace_call(call: CallInfo, call_next: CallNext, span_type: str = "execute_tool") -> Outcome:
    """The middleware that records an OpenTelemetry span, if the application has set up an SDK."""
    recorder = get_recorder()
    if recorder is None:
        return await call_next(call)
    # A name that the model invented is arbitrary text, and each one would create a metric series.
    name = call.action if call.tool or call.operation_id else "unknown_action"
    with recorder.start_span(span_type, name, {"gen_ai.tool.name": name}) as span, span.make_current():
        outcome = await call_next(call)
        span.labels["duly.status"] = outcome.status
        if outcome.layer:
            span.labels["duly.layer"] = outcome.layer
        if outcome.status in ("failure", "unknown"):
            span.labels["error.type"] = outcome.status
        codes = [error.code for error in outcome.errors]
        span.set_attributes(
            {"duly.codes": codes, "duly.operation.id": outcome.operation_id, "duly.replayed": outcome.replayed}
        )
        # Arguments that failed their schema may hold a sensitive value under another name.
        if recorder.captures_content and outcome.layer not in ("syntax", "schema"):
            masked = outcome.to_json()
            arguments, result = format_json(masked["arguments"]), format_json(masked["value"])
            span.set_attributes({"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result})
        return outcome
