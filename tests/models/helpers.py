"""Shared actions, Chat Completions payloads, and a caller that runs a model from sync or async code."""

import asyncio

from duly.actions import SchemaAction
from duly.concurrency import ASYNC_IO, BLOCKING_IO, iterate_sync
from duly.models import Message, Request, resolve_model


def make_action(name, description="", **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return SchemaAction(name, description, schema)


SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEATHER = make_action("get_weather", "The weather in a city.", city={"type": "string"})
FACTORIAL = make_action("math.factorial", n={"type": "integer"})


def make_completion(content="Hello.", finish="stop", **message):
    return {"choices": [{"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}]}


def make_chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def make_request(prompt="Hi", actions=(), **options):
    return Request([Message("user", prompt)] if isinstance(prompt, str) else prompt, actions, **options)


class ModelCaller:
    """Calls a model and returns its `Reply`. The `Delta`s of the last call are in `deltas`."""

    def __init__(self, blocking=True):
        self.blocking = blocking

    def __call__(self, model, *arguments, **options):
        request, self.deltas = make_request(*arguments, **options), []

        async def collect_events():
            async for event in resolve_model(model).respond(ASYNC_IO, request):
                self.deltas.append(event)

        if self.blocking:
            self.deltas.extend(iterate_sync(resolve_model(model).respond(BLOCKING_IO, request)))
        else:
            asyncio.run(collect_events())
        return self.deltas.pop()

    def get_streamed_text(self, call=None):
        return "".join(delta.text for delta in self.deltas if delta.call == call)
