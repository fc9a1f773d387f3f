"""The HTTP layer: it authenticates and validates a request, and streams the events of its turn."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from ag_ui.core import BaseEvent
from ag_ui.encoder import EventEncoder
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from duly.agent import Agent
from duly.agui.inputs import parse_input
from duly.agui.turn import Turn
from duly.concurrency import ASYNC_IO
from duly.core import Principal
from duly.core.errors import check_type

MAX_BODY_BYTES = 20 * 1024 * 1024
KEEPALIVE_SECONDS = 15.0  # proxies close a connection that is silent for a minute or less
STREAM_HEADERS = frozendict({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

type Authenticate = Callable[[Request], Principal | Awaitable[Principal | None] | None]


def create_app(agent: Agent[Any], *, authenticate: Authenticate) -> Starlette:
    """Create an ASGI application that serves `agent` over AG-UI at `POST /`. A thread is a stored conversation.

    Args:
        agent: The agent. Its tools get `ctx.deps` from its runtime.
        authenticate: Takes the Starlette `Request`, and returns its `Principal`, or None for a 401. It may be async,
            and may raise `HTTPException`.

    Returns:
        An application to mount in FastAPI or Starlette, or to serve by itself.

    Raises:
        TypeError: `agent` is not an `Agent`, or `authenticate` is not callable.
    """
    check_type("agent", agent, Agent, "a duly.Agent")
    check_type("authenticate", authenticate, Callable, "a function of the request")
    tasks: set[asyncio.Task[None]] = set()  # an event loop holds only weak references to its tasks

    async def handle_request(request: Request) -> Response:
        if (principal := await ASYNC_IO.call(authenticate, request)) is None:
            return _make_error(401, "The request is not authenticated.")
        if not isinstance(principal, Principal):
            raise TypeError(f"`authenticate` must return a duly.Principal or None, not a {type(principal).__name__}.")
        # Another site's page can send any other type with the user's cookies, and without a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return _make_error(415, "Content-Type must be application/json.")
        try:
            turn_input = parse_input(await request.body())
        except ValidationError as error:
            first = error.errors()[0]
            return _make_error(422, f"`{'.'.join(map(str, first['loc'])) or 'body'}`: {first['msg']}.")
        except ValueError as error:
            return _make_error(422, str(error))
        # A disconnect cancels the response. The turn has its own task, so that a write finishes and is recorded.
        events: asyncio.Queue[BaseEvent | None] = asyncio.Queue()
        task = asyncio.create_task(Turn(agent, principal, turn_input, events.put_nowait).serve())
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: events.put_nowait(None))
        return StreamingResponse(
            _encode_events(events),
            headers=STREAM_HEADERS,
            media_type="text/event-stream",
            background=BackgroundTask(asyncio.wait, [task]),  # a graceful shutdown then waits for the turn
        )

    return Starlette(routes=[Route("/", handle_request, methods=["POST"])], max_body_size=MAX_BODY_BYTES)


def _make_error(status_code: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status_code)


async def _encode_events(events: asyncio.Queue[BaseEvent | None]) -> AsyncGenerator[str]:
    encoder = EventEncoder()
    while True:
        try:
            event = await asyncio.wait_for(events.get(), KEEPALIVE_SECONDS)
        except TimeoutError:
            yield ": keepalive\n\n"
            continue
        if event is None:
            return
        yield encoder.encode(event)
