"""Per-request state that a gateway relays between its client and an upstream server, outside the runtime."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from duly.core import Principal

type JsonObject = dict[str, Any]
type ProgressCallback = Callable[[float, float | None, str | None], Awaitable[None]]


@dataclass(slots=True)
class RelayContext:
    """The parts of one client request, and of the upstream response, that an `Outcome` does not carry.

    Attributes:
        principal: The caller.
        on_progress: Forwards an upstream progress notification to the client.
        client_capabilities: The input that a result may request from the client; None if it may request none.
        input_responses: The `inputResponses` and `requestState` with which the client answers such a request.
        result: Set by the upstream call: its result, which observe mode returns whatever the outcome.
        error_content: Set by the upstream call: the content blocks of an error result.
        passthrough: Set by the upstream call: a request for input, or an error about one, to return unchanged.
    """

    principal: Principal
    on_progress: ProgressCallback | None = None
    client_capabilities: JsonObject | None = None
    input_responses: JsonObject = field(default_factory=dict)
    result: JsonObject | None = None
    error_content: list[JsonObject] = field(default_factory=list)
    passthrough: JsonObject | Exception | None = None


RELAY_CONTEXT: ContextVar[RelayContext | None] = ContextVar("duly_relay_context", default=None)
