"""`Model`, fallback chains and tracing, and the resolution of a `model=` argument to a `Responder`."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import lru_cache, partial
from typing import Unpack

from duly.core.errors import suggest_name
from duly.models.errors import ModelError, NotConfigured, log_warning
from duly.models.providers import PROVIDER_ALIASES, PROVIDERS
from duly.models.types import Delta, ModelOptions, Reply, Request, Responder
lazy from duly.concurrency import IOBackend
lazy from duly.models.client import RemoteModel
lazy from duly.models.local.model import LocalModel
lazy from duly.telemetry import Recorder, Span, get_recorder

type ModelSpec = str | Responder | Sequence[str | Responder] | None

# The providers whose name in OpenTelemetry's GenAI conventions differs from their prefix.
TELEMETRY_PROVIDER_NAMES = frozendict(
    {
        "openai-chat": "openai",
        "openai-responses": "openai",
        "azure": "azure.ai.openai",
        "azure-responses": "azure.ai.openai",
        "gemini": "gcp.gemini",
        "vertex": "gcp.vertex_ai",
        "bedrock": "aws.bedrock",
        "mistral": "mistral_ai",
    }
)


class Model(Responder):
    """A model and its connection settings: `Model("openai/gpt-6.1-terra", temperature=0)`.

    Settings that are not passed are read from the provider's environment variables on each request. A `Model` owns no
    connections, so it needs no closing.

    Args:
        name: `provider/name`, or `local/` followed by a Hugging Face id or a directory.
        **options: `base_url`, `api_key`, `headers`, `proxy`, `ca_bundle`, `timeout` (seconds to wait for a response, or
            for a stream's next content), `retries`, `temperature`, `top_p`, `max_tokens`, `reasoning_effort`,
            `extra_body` (additional request fields), `tool_calling` (False describes the actions in the prompt) and
            `strict` (False disables strict schemas). For Azure, Vertex and Bedrock: `credentials` (an object of the
            vendor's library, instead of its default chain), `region` and `project`.

    Raises:
        NotConfigured: `name` does not start with a known provider.
        TypeError: An option is unknown, `api_key` is not a string, or the provider takes no `credentials`.
    """

    def __init__(self, name: str, **options: Unpack[ModelOptions]) -> None:
        for option in options.keys() - ModelOptions.__optional_keys__:
            raise TypeError(
                f"Model has no option `{option}`.{suggest_name(option, ModelOptions.__optional_keys__)} "
                "Pass a provider-specific field in `extra_body`."
            )
        if not isinstance(api_key := options.get("api_key"), str | None):
            raise TypeError(
                f"`api_key` must be a string, not {type(api_key).__name__}. For a SecretStr, pass get_secret_value()."
            )
        self.name = name = name.strip()
        prefix, _, model_id = name.partition("/")
        provider = PROVIDER_ALIASES.get(prefix.lower(), prefix.lower())
        self._responder: Responder
        if provider == "local" and model_id:
            self._responder = LocalModel(name, options)
        elif provider in PROVIDERS and model_id:
            if options.get("credentials") is not None and not PROVIDERS[provider].cloud:
                raise TypeError(f"`credentials` is for azure/, vertex/ and bedrock/ models. For {name}, pass api_key=.")
            self._responder = RemoteModel(name, provider, options)
        else:
            prefixes = [*PROVIDERS, "local"]
            raise NotConfigured(
                f"{name!r} is not a model name. Use provider/name, such as openai/gpt-6.1-terra."
                f"{suggest_name(provider, prefixes) if model_id else ''} The providers are {', '.join(prefixes)}."
            )

    def respond(self, io: IOBackend, request: Request) -> AsyncGenerator[Delta | Reply]:
        return self._responder.respond(io, request)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"


class FallbackChain(Responder):
    """Tries `models` in order, and uses the first one that replies."""

    def __init__(self, models: Sequence[Responder]) -> None:
        self.models = models

    async def respond(self, io: IOBackend, request: Request) -> AsyncGenerator[Delta | Reply]:
        errors: list[ModelError] = []
        for model in self.models:
            if errors:
                log_warning(f"Falling back to the next model: {errors[-1]}")
            has_emitted = False
            try:
                async with aclosing(model.respond(io, request)) as events:
                    async for event in events:
                        has_emitted = True
                        yield event
                return
            except ModelError as error:
                if has_emitted:  # the next model's deltas would be appended to this one's
                    raise
                errors.append(error)
        error_types = {type(error) for error in errors}
        error_type = error_types.pop() if len(error_types) == 1 else ModelError
        raise error_type(
            "\n- ".join(["Every model of the fallback chain failed:", *map(str, errors)]), errors[-1].status
        )


class TracedModel(Responder):
    """Records a span for each call of `model`. Prompts and replies are omitted, because free text cannot be masked."""

    def __init__(self, recorder: Recorder, model: Responder) -> None:
        self._recorder, self._model = recorder, model

    async def respond(self, io: IOBackend, request: Request) -> AsyncGenerator[Delta | Reply]:
        provider, _, model_id = getattr(self._model, "name", f"custom/{type(self._model).__name__}").partition("/")
        labels = {
            "gen_ai.provider.name": TELEMETRY_PROVIDER_NAMES.get(provider, provider),
            "gen_ai.request.model": model_id,
        }
        with self._recorder.start_span("chat", model_id, labels) as span:
            events = span.trace_stream(self._model.respond(io, request), partial(self._record_event, span))
            async with aclosing(events):
                async for event in events:
                    yield event

    def _record_event(self, span: Span, event: Delta | Reply) -> None:
        if isinstance(event, Delta):
            return
        usage = event.usage
        token_counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read.input_tokens": usage.cached_tokens,
            "cache_write.input_tokens": usage.cache_write_tokens,
            "reasoning.output_tokens": usage.reasoning_tokens,
        }
        span.set_attributes(
            {
                "gen_ai.response.model": event.model,
                "gen_ai.response.finish_reasons": [event.finish],
                **{f"gen_ai.usage.{name}": count for name, count in token_counts.items()},
            }
        )
        self._recorder.record_tokens(token_counts, span.labels)


_get_model_by_name = lru_cache(maxsize=128)(Model)


def resolve_model(spec: ModelSpec) -> Responder:
    """Convert a `model=` argument to a `Responder`.

    Args:
        spec: A `provider/name` string, a `Responder`, a list of these to try in order, or None for `DULY_MODEL`.

    Returns:
        The model. Equal names return the same object.

    Raises:
        NotConfigured: No model is specified, or its provider is unknown.
        TypeError: `spec` has another type.
    """
    if spec is None:
        spec = os.environ.get("DULY_MODEL", "").strip()
    if isinstance(spec, str) and spec:
        return _get_model_by_name(spec)
    if isinstance(spec, Responder):
        return spec
    if not spec:
        raise NotConfigured('No model is specified. Pass one, such as model="openai/gpt-6.1-terra", or set DULY_MODEL.')
    if not isinstance(spec, list | tuple):
        raise TypeError(
            f"`model` must be a provider/name string, a duly.Model or a list of them, not {type(spec).__name__}."
        )
    return FallbackChain([resolve_model(model) for model in spec])


def resolve_traced_model(spec: ModelSpec) -> Responder:
    """Like `resolve_model`, but if tracing is enabled, record spans for each model, also within a fallback chain."""
    if not (recorder := get_recorder()):
        return resolve_model(spec)
    if isinstance(spec, list | tuple):
        return resolve_model([resolve_traced_model(model) for model in spec])
    return TracedModel(recorder, resolve_model(spec))
