"""The public model errors, and the classification of a provider's error responses into them."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
lazy from email.utils import parsedate_to_datetime
lazy from logging import getLogger

import msgspec


class ModelError(Exception):
    """A model produced no usable reply. The message never contains an API key.

    Attributes:
        status: The HTTP status of the response, if it was an error status.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NotConfigured(ModelError):
    """No model is specified, its provider is unknown, or an API key, a URL or the `local` extra is missing."""


class BadKey(ModelError):
    """The provider rejected the API key."""


class UnknownModel(ModelError):
    """The provider has no model with that name, or the model could not be downloaded."""


class QuotaExhausted(ModelError):
    """The account has no credit or quota left. A retry would not succeed."""


class ContextTooLong(ModelError):
    """The conversation exceeds the model's context window."""


class Unavailable(ModelError):
    """The provider was unreachable, timed out or was overloaded on every attempt."""


class Refusal(ModelError):
    """The model or the provider's content filter refused the request."""


MAX_QUOTED_CHARACTERS = 600
MAX_SEARCHED_CHARACTERS = 4000

URL_PATTERN = r'https?://[^\s"\\]+'
EXCESS_PATTERN = r"exceed|maximum|limit|overflow|too (long|large|many|small)|(longer|larger|greater) than|\bonly\b"

# Statuses are inconsistent (an invalid key is a 400 at Gemini, no credit a 429 at OpenAI), so the body is searched too.
ERROR_PATTERNS: tuple[tuple[type[ModelError], str], ...] = (
    (QuotaExhausted, r"insufficient.(quota|balance|credits)|billing_error|credit balance|exceeded_current_quota"),
    (QuotaExhausted, r"arrearage|余额不足"),
    (BadKey, r"invalid.api.key|api.key.(not valid|invalid|expired)|authentication_error"),
    (ContextTooLong, rf"(?s)\A(?=.*({EXCESS_PATTERN})).*context.(length|window|size|limit)"),
    (ContextTooLong, r"(prompt|input) is too long|input token count.{0,40}exceeds"),
    (UnknownModel, r"model.not.(found|exist)|(invalid|unknown).model|模型不存在"),
    (UnknownModel, r"model\b.{0,100}(not found|does not exist)"),
    (Refusal, r"content.(filter|policy)|policy.violation|bio_policy|data_inspection_failed"),
    (Refusal, r"prohibited.content|\bsafety\b"),
)
ERRORS_BY_STATUS: Mapping[int, type[ModelError]] = frozendict(
    {401: BadKey, 402: QuotaExhausted, 408: Unavailable, 409: Unavailable}
)
TRANSIENT_PATTERN = r"overloaded|rate.limit|server.error|api_error|timeout|unavailable|internal|\b(429|5\d\d)\b"


class ProviderError(Exception):
    """An error response, before classification. It may contain secrets, so it never leaves this package.

    `status` is None for an error that is reported inside the body of a 200 response.
    """

    def __init__(self, body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        self.body = body.decode(errors="replace")
        self.status = status
        self.headers = headers or {}

    def search(self, pattern: str) -> re.Match[str] | None:
        """Search the start of the body, except its URLs: a link to a manual's page on a subject is not a diagnosis."""
        return re.search(pattern, re.sub(URL_PATTERN, "", self.body[:MAX_SEARCHED_CHARACTERS]), re.IGNORECASE)

    def matches_pattern(self, pattern: str) -> bool:
        return self.search(pattern) is not None

    @property
    def error_type(self) -> type[ModelError]:
        """The public error that corresponds to this response."""
        status = self.status or 0
        if status >= 500:
            return Unavailable
        matched_type = next((error for error, pattern in ERROR_PATTERNS if self.matches_pattern(pattern)), None)
        if status == 429:
            return QuotaExhausted if matched_type is QuotaExhausted else Unavailable
        if status == 404 and self.matches_pattern(r"\bmodels?\b|deployment"):
            return UnknownModel
        is_transient = not status and self.matches_pattern(TRANSIENT_PATTERN)
        return ERRORS_BY_STATUS.get(status) or matched_type or (Unavailable if is_transient else ModelError)

    @property
    def message(self) -> str:
        """The message inside a JSON body, or else the whole body."""
        return _extract_message(self.body)

    @property
    def failed_generation(self) -> str | None:
        """The model's output, if the server reports an unparsable tool call as an error, as Groq does."""
        with suppress(msgspec.DecodeError):
            match msgspec.json.decode(self.body):
                case {"error": {"code": "tool_use_failed", "failed_generation": str(text)}}:
                    return text
        return None

    @property
    def retry_after(self) -> float | None:
        """The delay in seconds that the headers request, if any."""
        with suppress(KeyError, ValueError):
            return float(self.headers["retry-after-ms"]) / 1000
        with suppress(KeyError, ValueError):
            return float(self.headers["retry-after"])
        with suppress(KeyError, ValueError):
            return parsedate_to_datetime(self.headers["retry-after"]).timestamp() - time.time()
        return None


class MalformedResponseError(ProviderError):
    """A body that does not match the API's format. It may contain model output, so no pattern applies to it."""

    def __init__(self, error: Exception, body: bytes) -> None:
        super().__init__(f"the response cannot be decoded ({error}): ".encode() + body)

    def search(self, pattern: str) -> None:
        return None


def _extract_message(body: str) -> str:
    with suppress(msgspec.DecodeError, RecursionError):
        return _find_message(msgspec.json.decode(body)) or body
    return body


def _find_message(value: Any) -> str:
    match value:
        case {"metadata": {"raw": str(upstream_body)}, **fields}:  # OpenRouter relays its provider's response
            return ": ".join(filter(None, (_find_message(fields), _extract_message(upstream_body))))
        case str():
            return value
        case [first, *_]:
            return _find_message(first)
        case dict():
            keys = ("error", "errors", "response", "message", "detail")
            return next(filter(None, (_find_message(value.get(key)) for key in keys)), "")
    return ""


def sanitize_message(text: str) -> str:
    """Return untrusted `text` as one printable line, truncated to `MAX_QUOTED_CHARACTERS`."""
    printable = "".join(char if char.isprintable() else " " for char in text[: 4 * MAX_QUOTED_CHARACTERS])
    line = " ".join(printable.split())
    return line if len(line) <= MAX_QUOTED_CHARACTERS else line[:MAX_QUOTED_CHARACTERS] + "…"


def log_warning(message: str) -> None:
    """Log a failure that was handled without raising an error."""
    getLogger("duly.models").warning("%s", message)
