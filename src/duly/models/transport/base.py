"""What both HTTP clients share: request settings, limits, errors, and the parsing of server-sent events."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Protocol
from urllib.parse import SplitResult
lazy from ssl import SSLContext, create_default_context

from duly.models.errors import NotConfigured

MAX_CONNECT_SECONDS = 10.0

# Limits on decompressed sizes.
MAX_MESSAGE_BYTES = 16 * 2**20  # a body, a stream event, or the content of all events of a stream
MAX_STREAM_BYTES = 128 * 2**20  # including framing, about 300 bytes for each token
MAX_ERROR_BODY_BYTES = 2**20


class RequestConfig:
    """The settings of a POST. `timeout` is the longest wait for content, in seconds."""

    def __init__(
        self, url: SplitResult, headers: dict[str, str], timeout: float, proxy: str | None, ca_bundle: str | None
    ) -> None:
        self.url = url.geturl()
        self.origin = f"{url.scheme}://{url.netloc}"
        self.display_url = self.origin + url.path  # without the query, which may contain a secret
        self.headers = headers
        self.timeout = timeout
        self.connect_timeout = min(timeout, MAX_CONNECT_SECONDS)
        self.proxy = proxy
        uses_tls = url.scheme == "https" or (proxy or "").startswith("https:")
        self.ssl_context = _get_ssl_context(ca_bundle) if uses_tls else None


@lru_cache(maxsize=16)
def _get_ssl_context(ca_bundle: str | None) -> SSLContext:
    try:
        return create_default_context(cafile=ca_bundle)
    except OSError as error:
        raise NotConfigured(f"The CA bundle {ca_bundle} cannot be read: {error}") from None


class TransportError(Exception):
    """The connection failed or timed out, before or during the response."""

    def __init__(self, error: Exception, is_timeout: bool) -> None:
        reason = "timed out" if is_timeout else str(error) or type(error).__name__
        super().__init__(reason)
        self.is_certificate_error = "CERTIFICATE_VERIFY_FAILED" in reason or "CertificateError" in reason


class ResponseTooLargeError(Exception):
    """A response exceeded a size limit. `subject` names the part of it that did."""

    def __init__(self, subject: str, max_bytes: int) -> None:
        super().__init__(f"{subject} larger than the limit of {max_bytes // 2**20} MiB")


class Response(Protocol):
    """An HTTP response whose body has not been read."""

    status: int
    headers: Mapping[str, str]  # looked up by lowercase names

    async def read_chunk(self, deadline: float) -> bytes:
        """Return a bounded amount of the decompressed body as soon as it is available, or `b""` at its end.

        Raises:
            TransportError: The connection failed, or `time.monotonic()` passed `deadline`.
        """

    def close(self) -> None:
        """Return the connection to its pool if the body was read to its end, and close it otherwise."""


CARRIAGE_RETURN = ord("\r")  # searching bytes for an int is several times faster than for a bytes object


class EventParser:
    """Incremental parser of server-sent events. Only `data` is read: every API repeats the event type inside it."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data_lines: list[bytes] = []
        self._data_size = 0
        self._ends_with_cr = False

    def parse_chunk(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes.

        Raises:
            ResponseTooLargeError: The unfinished line and event exceed `MAX_MESSAGE_BYTES`.
        """
        if self._ends_with_cr or CARRIAGE_RETURN in chunk:
            chunk = self._normalize_newlines(chunk)
        line, _, rest = chunk.partition(b"\n")
        if rest == b"\n" and line[:5] == b"data:" and not (self._partial_line or self._data_lines):
            return [line[5:].strip()]  # the usual chunk: exactly one event of one line
        lines = chunk.split(b"\n")
        remainder = lines.pop()
        if lines and self._partial_line:
            lines[0] = self._partial_line.take_bytes() + lines[0]
        self._partial_line += remainder
        events = []
        for line in lines:
            if line:
                if line.startswith((b"data:", b"\xef\xbb\xbfdata:")):  # a stream may start with a byte order mark
                    self._data_lines.append(line.partition(b":")[2])
                    self._data_size += len(line)
            elif self._data_lines:
                events.append(b"\n".join(self._data_lines).strip())
                self._data_lines.clear()
                self._data_size = 0
        if self._data_size + len(self._partial_line) > MAX_MESSAGE_BYTES:
            raise ResponseTooLargeError("a stream event", MAX_MESSAGE_BYTES)
        return events

    def _normalize_newlines(self, chunk: bytes) -> bytes:
        """Convert CRLF and CR to LF. A CRLF may be split between two chunks."""
        if self._ends_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ends_with_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


SURROGATE_START = re.compile(rb"\\u[dD]")
# The last alternative consumes other escapes, so that an escaped quote or backslash cannot start a match.
SURROGATE_PATTERN = re.compile(rb'(?P<high>\\ud[89ab]\w\w)(?=")|(?P<before_low>")(?=\\ud[c-f])|\\.', re.IGNORECASE)


class SurrogateJoiner:
    """Rejoins a surrogate pair that is split between two events.

    A server that counts UTF-16 code units may end one event with a high surrogate and start the next with the low one.
    A strict JSON decoder rejects both events.
    """

    def __init__(self) -> None:
        self.pending_high = b""

    def join_surrogates(self, data: bytes) -> bytes:
        """Move a trailing high surrogate from `data` to the next event. Raise `ValueError` if one is unpaired."""
        if not SURROGATE_START.search(data):
            return data
        high_surrogates, has_joined = set(), False

        def move_surrogate(match: re.Match[bytes]) -> bytes:
            nonlocal has_joined
            if match["high"]:
                high_surrogates.add(match[0])
                return b""
            has_joined |= bool(match["before_low"])
            return match[0] + self.pending_high if match["before_low"] else match[0]

        data = SURROGATE_PATTERN.sub(move_surrogate, data)
        if len(high_surrogates) + bool(self.pending_high and not has_joined) > 1:
            raise ValueError("a high surrogate has no low surrogate")
        if high_surrogates or has_joined:
            self.pending_high = b"".join(high_surrogates)
        return data
