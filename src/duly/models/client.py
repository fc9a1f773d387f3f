"""A model behind HTTP: retries, and reading of the response."""

import os
import time
from collections.abc import AsyncGenerator
from contextlib import suppress

from duly.concurrency import Backoff, IOBackend
from duly.models.codecs.base import Codec, ReplyBuilder, StreamDecoder
from duly.models.endpoint import AttemptError, Endpoint, Exchange
from duly.models.errors import MalformedResponseError, ProviderError, Unavailable
from duly.models.providers import PROVIDERS, ConnectionSettings
from duly.models.transport import send_request
from duly.models.transport.base import (
    MAX_ERROR_BODY_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_STREAM_BYTES,
    EventParser,
    Response,
    ResponseTooLargeError,
    SurrogateJoiner,
    TransportError,
)
from duly.models.types import Delta, ModelOptions, Reply, Request, Responder

DEFAULT_RETRIES = 2
MAX_RETRY_AFTER_SECONDS = 60.0
DRAIN_TIMEOUT = 0.1

# What a codec raises for invalid JSON, or for JSON that does not match the API's format.
DECODING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class RemoteModel(Responder):
    """Sends a request over HTTP, with retries. One implementation serves sync and async callers, streaming or not."""

    def __init__(self, name: str, provider_name: str, options: ModelOptions) -> None:
        self.name, self.provider_name, self.options = name, provider_name, options
        self._variables = PROVIDERS[provider_name].environment_variables
        self._may_discover = PROVIDERS[provider_name].cloud in ("vertex", "bedrock")  # its project or region, blocking
        self._cached_endpoint: tuple[list[str | None], Endpoint] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteModel, (self.name, self.provider_name, self.options)

    def get_endpoint(self) -> Endpoint:
        """Return the endpoint for the current environment, since keys may be loaded late or rotated."""
        environment = list(map(os.environ.get, self._variables))
        if self._cached_endpoint is None or self._cached_endpoint[0] != environment:
            settings = ConnectionSettings(self.name, self.provider_name, self.options)
            self._cached_endpoint = environment, Endpoint(settings)
        return self._cached_endpoint[1]

    async def respond(self, io: IOBackend, request: Request) -> AsyncGenerator[Delta | Reply]:
        endpoint = await io.call(self.get_endpoint) if self._may_discover else self.get_endpoint()
        exchange, backoff = Exchange(endpoint, request), Backoff(0.5, 8, jitter=True)
        attempt_count, has_emitted = 0, False
        while True:
            config = await exchange.authorize(io) if endpoint.settings.uses_credentials else exchange.config
            builder = ReplyBuilder(request, exchange.catalog)
            try:
                start_time = time.monotonic()
                response = await send_request(io, config, exchange.body)
                try:
                    reader = ResponseReader(response, exchange.codec, builder, config.timeout, start_time)
                    while not reader.is_finished:
                        await reader.read_next(has_emitted)
                        if request.stream:
                            for delta in builder.deltas:
                                has_emitted = True
                                yield delta
                        builder.deltas.clear()
                finally:
                    response.close()
                break
            except (ProviderError, TransportError, ResponseTooLargeError) as error:
                # Handled outside this block: as a `__context__`, it could expose the API key. Its traceback would form
                # a reference cycle with this frame, and keep a large partial reply in memory.
                cause = error.with_traceback(None)
            if isinstance(cause, ProviderError) and not has_emitted:
                if reply := exchange.recover_reply(cause):
                    yield reply
                    return
                if exchange.adapt_request(cause):
                    continue
            attempt_count += 1
            delay = None if has_emitted else self._get_retry_delay(cause, attempt_count, backoff.next_delay())
            if delay is None:
                raise exchange.build_error(cause, attempt_count)
            await io.sleep(delay)
        yield exchange.build_reply(builder)

    def _get_retry_delay(self, cause: AttemptError, attempt_count: int, default_delay: float) -> float | None:
        """Return the seconds to wait before the next attempt, or None if the request must not be retried."""
        retries = self.options.get("retries")
        if attempt_count > (DEFAULT_RETRIES if retries is None else retries) or isinstance(
            cause, ResponseTooLargeError
        ):
            return None
        if isinstance(cause, TransportError):
            return None if cause.is_certificate_error else default_delay
        if cause.error_type is not Unavailable or cause.headers.get("x-should-retry") == "false":
            return None
        retry_after = cause.retry_after
        if retry_after is None or not retry_after >= 0:  # negative or NaN
            return default_delay
        return retry_after if retry_after <= MAX_RETRY_AFTER_SECONDS else None


class ResponseReader:
    """Decodes a response body, streamed or not, into a reply builder within the size and time limits."""

    def __init__(
        self, response: Response, codec: Codec, builder: ReplyBuilder, timeout: float, start_time: float
    ) -> None:
        self.response, self.codec, self.builder, self.timeout = response, codec, builder, timeout
        self.deadline = start_time + timeout
        self.parser, self.joiner = EventParser(), SurrogateJoiner()
        self.deferred_errors: list[ProviderError] = []
        self.stream_size = self.content_size = 0
        self.has_new_content = self.is_finished = False
        # The content type decides: servers answer a streaming request with one JSON body, and the reverse.
        content_type = response.headers.get("content-type", "")
        is_stream = "event-stream" in content_type or (
            builder.request.stream and "json" not in content_type and "html" not in content_type
        )
        self.decoder = codec.Decoder(builder) if is_stream and response.status == 200 else None

    async def read_next(self, has_emitted: bool) -> None:
        """Decode the next chunk of a stream, or the whole of another body.

        If `has_emitted`, the request cannot be retried, so a lost connection ends the reply and is not raised.
        """
        if self.deferred_errors:
            raise self.deferred_errors.pop()
        if self.decoder is None:
            await self._read_body()
        elif self.builder.has_final_event:
            self._finish_stream(self.decoder)
            await self._drain_body()
        else:
            await self._read_events(self.decoder, has_emitted)

    async def _read_body(self) -> None:
        self.is_finished = True
        response, body = self.response, bytearray()
        max_bytes = MAX_MESSAGE_BYTES if response.status == 200 else MAX_ERROR_BODY_BYTES
        while len(body) <= max_bytes and (chunk := await response.read_chunk(self.deadline)):
            body += chunk
        if response.status != 200:
            raise ProviderError(bytes(body[:max_bytes]), response.status, response.headers)
        if len(body) > max_bytes:
            raise ResponseTooLargeError("a response body", max_bytes)
        data = body.take_bytes()
        try:
            self.codec.decode_response(data, self.builder)
        except DECODING_ERRORS as error:
            raise MalformedResponseError(error, data) from None
        for call in self.builder.calls if self.builder.request.stream else ():
            self.builder.emit_arguments(call)

    async def _read_events(self, decoder: StreamDecoder, has_emitted: bool) -> None:
        if self.has_new_content:  # restarted here, so that the consumer's time between reads does not count
            self.deadline, self.has_new_content = time.monotonic() + self.timeout, False
        try:
            chunk = await self.response.read_chunk(self.deadline)
        except TransportError:
            self._finish_stream(decoder)
            if self.builder.finish == "interrupted" and not has_emitted:
                raise
            return
        try:
            for data in self.parser.parse_chunk(chunk):
                self._decode_event(decoder, data)
        except ProviderError as error:
            # The preceding deltas are emitted first, so that the outcome does not depend on how events were batched.
            self.deferred_errors.append(error)
            return
        self.stream_size += len(chunk)
        if self.stream_size > MAX_STREAM_BYTES:
            raise ResponseTooLargeError("a stream", MAX_STREAM_BYTES)
        if self.content_size > MAX_MESSAGE_BYTES:
            raise ResponseTooLargeError("streamed content", MAX_MESSAGE_BYTES)
        if not chunk:
            self._finish_stream(decoder)

    def _decode_event(self, decoder: StreamDecoder, data: bytes) -> None:
        if data == b"[DONE]":
            self.builder.has_final_event = True
        elif data:
            try:
                size = decoder.decode_event(self.joiner.join_surrogates(data))
            except DECODING_ERRORS as error:
                raise MalformedResponseError(error, data) from None
            if size:
                self.content_size += size
                self.has_new_content = True

    def _finish_stream(self, decoder: StreamDecoder) -> None:
        self.is_finished = True
        for data in self.parser.parse_chunk(b"\n\n"):  # the last event may be unterminated or truncated
            with suppress(MalformedResponseError):
                self._decode_event(decoder, data)
        decoder.finish_stream()
        if self.joiner.pending_high:  # a character was lost
            self.builder.mark_unreliable()

    async def _drain_body(self) -> None:
        """Wait briefly for the end of the body, so that the connection can be reused. Some servers never end it."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        with suppress(TransportError):
            while await self.response.read_chunk(deadline):
                pass
