"""One model at one URL, and one request to it: its encoding, its adaptation to an error, and its reply or error."""

from collections.abc import Mapping
from copy import copy
from functools import cache, reduce
from importlib import import_module
from typing import cast
from urllib.parse import quote

from duly.concurrency import IOBackend
from duly.models.codecs.base import Codec, ReplyBuilder, Target, encode_payload, get_catalog
from duly.models.errors import (
    BadKey,
    ContextTooLong,
    ModelError,
    ProviderError,
    QuotaExhausted,
    Refusal,
    Unavailable,
    UnknownModel,
    log_warning,
    sanitize_message,
)
from duly.models.providers import ConnectionSettings
from duly.models.transport.base import RequestConfig, ResponseTooLargeError, TransportError
from duly.models.types import Message, ProviderPayload, Reply, Request, generate_call_id
lazy from duly.models.adaptations import Adaptation, find_adaptations, find_claude_adaptations, find_replacement
lazy from duly.models.bindings import remove_invalid_payloads
lazy from duly.models.prompting import build_format_request, build_prompted_request

ERROR_HINTS: Mapping[type[ModelError], str] = frozendict(
    {
        UnknownModel: "Check the model name, and that this account or server has the model.",
        QuotaExhausted: "The account has no credit or quota left.",
        ContextTooLong: "Shorten the input, or use a model with a larger context window.",
    }
)

type AttemptError = ProviderError | TransportError | ResponseTooLargeError


@cache
def _import_codec(api: str) -> Codec:
    return cast(Codec, import_module(f"duly.models.codecs.{api}"))


class Endpoint:
    """One model at one URL, and what has been learned from its responses.

    Attributes:
        target: The model with every adaptation that it has needed so far.
        ignores_tools: Whether the server has silently dropped the tools of a request.
        config: The URL and headers of the provider's default API.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        provider, options = settings.provider, settings.options
        self.name, self.settings = settings.name, settings
        # Stored messages contain this string, so its format must not change.
        origin = f"{provider.url_variable.partition('_')[0].lower()} {provider.api} {settings.url.netloc}"
        self.target = Target(settings.model_id, provider, origin, options)
        self.is_strict = provider.supports_strict if options.get("strict") is None else options["strict"]
        self.ignores_tools = provider.may_ignore_tools and options.get("tool_calling") is False
        self._configs: dict[tuple[str, bool], RequestConfig] = {}
        self.config = self.get_config(provider.api, is_streamed=False)
        for adaptation in find_claude_adaptations(self.target) if provider.api == "anthropic" else ():
            self.keep_adaptation(adaptation)

    def get_config(self, api: str, is_streamed: bool) -> RequestConfig:
        if (config := self._configs.get((api, is_streamed))) is None:
            codec = _import_codec(api)
            path = codec.PATH
            if (self.settings.provider.cloud, api) == ("vertex", "anthropic"):
                method = "streamRawPredict" if is_streamed else "rawPredict"
                path = f"/publishers/anthropic/models/{quote(self.target.model, safe='@')}:{method}"
            config = self._configs[api, is_streamed] = self.settings.build_request_config(path, codec.HEADERS)
        return config

    def keep_adaptation(self, adaptation: Adaptation) -> None:
        previous, self.target = self.target, adaptation.apply(self.target)
        if adaptation.warning and self.target != previous:
            log_warning(f"{self.name} {adaptation.warning}")


class Exchange:
    """The attempts of one request. Its adaptations affect other requests only once it has succeeded.

    Attributes:
        codec, catalog, body, config: The encoding and the destination of the next attempt.
    """

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        self.endpoint, self.request = endpoint, request
        self._initial_target = endpoint.target
        self._adaptations: dict[str, Adaptation] = {}
        self._auth_headers: Mapping[str, str] = {}
        self._encode_request(endpoint.target)

    def _encode_request(self, target: Target) -> None:
        request, actions = self.request, tuple(self.request.actions)
        self._target, self._binding = target, ""
        self.codec = _import_codec(target.provider.api)
        if self.endpoint.ignores_tools and request.required and len(actions) == 1:
            self.catalog = get_catalog(actions, "grammar", as_format=True)
            request = build_format_request(request, self.catalog)
        else:
            if target.options.get("tool_calling") is False:
                request, actions = build_prompted_request(request, get_catalog(actions, "plain")), ()
            dialect = self.codec.DIALECT if self.endpoint.is_strict else "plain"
            self.catalog = get_catalog(actions, dialect)
            if target.complex_catalogs and self.catalog.checksum in target.complex_catalogs:
                self.catalog = get_catalog(actions, dialect, allows_strict=False)
        if target.binds_payloads:
            request, self._binding = remove_invalid_payloads(target, request, self.catalog)
        self.body = self.codec.encode_request(target, request, self.catalog)
        self.config = self.endpoint.get_config(target.provider.api, target.should_stream(request))

    async def authorize(self, io: IOBackend) -> RequestConfig:
        """Return `config` with the cloud's credentials. They expire, so each attempt needs its own."""
        cloud = self.endpoint.settings.cloud
        assert cloud is not None
        self._auth_headers = await io.call(cloud.authorize, self.config.url, self.body)
        config = copy(self.config)
        config.headers = {**self._auth_headers, **config.headers}
        return config

    def adapt_request(self, error: ProviderError) -> bool:
        """Apply the first adaptation to `error` that changes the request, and return whether there was one."""
        replacements = filter(None, (find_replacement(applied, error) for applied in self._adaptations.values()))
        found = find_adaptations(self._target, self.request, self.catalog, error)
        rejected = self.config.url, self.body
        for adaptation in [*(each for each in found if each.name not in self._adaptations), *replacements]:
            adaptations = self._adaptations | {adaptation.name: adaptation}
            self._encode_request(_apply_adaptations(self._initial_target, adaptations))
            if (self.config.url, self.body) != rejected:
                self._adaptations = adaptations
                return True
            self._encode_request(_apply_adaptations(self._initial_target, self._adaptations))
        return False

    def build_reply(self, builder: ReplyBuilder) -> Reply:
        """Return the decoded reply, or raise `Refusal`."""
        endpoint, target = self.endpoint, self._target
        for adaptation in self._adaptations.values():
            endpoint.keep_adaptation(adaptation)
        if builder.refusal is not None:
            raise Refusal(f"{endpoint.name} refused the request: {sanitize_message(builder.refusal)}")
        if builder.calls:
            self._replace_invalid_call_ids(builder)
        elif self.request.required and builder.text_chunks:  # a server that used the tools would have forced a call
            endpoint.ignores_tools = target.provider.may_ignore_tools
        payload = None
        if builder.needs_payload and builder.finish == "stop":
            items = tuple(encode_payload(item).decode() for item in self.codec.build_payload_items(builder))
            payload = ProviderPayload(target.origin, items, self._binding)
        in_text = bool(self.request.actions and not self.catalog.entries)
        message = builder.build_message(payload)
        return Reply(message, builder.usage, builder.finish, in_text, endpoint.name, builder.ambiguity)

    def _replace_invalid_call_ids(self, builder: ReplyBuilder) -> None:
        """Replace each id that is missing, already used, or not accepted by the provider."""
        used_ids = {message.call_id for message in self.request.messages}
        for call in builder.calls:
            if not call.id or call.id in used_ids or self._target.normalize_call_id(call.id) != call.id:
                call.id = self._target.normalize_call_id(generate_call_id())
            used_ids.add(call.id)

    def recover_reply(self, error: ProviderError) -> Reply | None:
        """Return the output that the server could not parse as a text reply, so that the model can correct it."""
        text = error.failed_generation
        if text is None or not (self.request.required or any(name in text for name in self.catalog.entries)):
            return None
        return Reply(Message("assistant", text), in_text=True, model=self.endpoint.name)

    def build_error(self, cause: AttemptError, attempt_count: int) -> ModelError:
        """Convert `cause` to a public error whose message contains no secret."""
        subject = f"{self.endpoint.name} at {self.config.display_url}"
        if isinstance(cause, ResponseTooLargeError):
            return ModelError(f"{subject} sent {cause}.")
        attempts = f" ({attempt_count} attempts)" if attempt_count > 1 else ""
        reason = str(cause) if isinstance(cause, TransportError) else cause.message
        reason = self.endpoint.settings.redact_secrets(reason, self._auth_headers)
        reason = sanitize_message(reason).rstrip(".") or "no reason given"
        if isinstance(cause, TransportError):
            hint = (
                " To trust its certificate, pass ca_bundle= or set SSL_CERT_FILE." if cause.is_certificate_error else ""
            )
            return Unavailable(f"{subject} did not respond{attempts}: {reason}.{hint}")
        result = f"returned HTTP {cause.status}" if cause.status else "returned HTTP 200 without a reply"
        return cause.error_type(
            f"{subject} {result}{attempts}: {reason}. {self._get_hint(cause)}".rstrip(), cause.status
        )

    def _get_hint(self, error: ProviderError) -> str:
        error_type = error.error_type
        if error_type is BadKey:
            return self.endpoint.settings.key_source
        if error_type is Unavailable and (retry_after := error.retry_after):
            return f"Retry-After is {retry_after:.0f} s."
        if error_type is ModelError and (error.status in (404, 405) or 300 <= (error.status or 0) < 400):
            return "Check the base URL; redirects are not followed."
        return ERROR_HINTS.get(error_type, "")


def _apply_adaptations(target: Target, adaptations: Mapping[str, Adaptation]) -> Target:
    return reduce(lambda adapted, adaptation: adaptation.apply(adapted), adaptations.values(), target)
