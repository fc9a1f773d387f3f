"""Calls a tool's function and interprets what it returns or raises."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from pydantic import BaseModel

from duly.core import Accepted, Doubt, Fail
from duly.core.results import IteratorReader, encode_plain_result, get_http_status, scan_result, split_media
from duly.core.serialization import decode_json

MAX_ERROR_JSON_LENGTH = 65_536
MAX_MESSAGE_LENGTH = 2000

type ExceptionTypes = tuple[type[Exception], ...]


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A tool's return value with its iterators read. `scan` is its `encode_plain_result`, kept for reuse."""

    value: Any
    scan: bytes | None = None
    accepted: Accepted[Any] | None = None  # what the tool returned `value` in


def invoke_sync(function: Callable[[], Any], failure_exceptions: ExceptionTypes) -> ToolResult | Awaitable[ToolResult]:
    """Call `function` and read the iterators in its result.

    Iterators are read here because a database cursor belongs to the tool's thread, and because the time that a
    generator takes counts towards the tool's timeout. An exception from an iterator is never converted to `Fail`: the
    function has already returned, so it may have had an effect.
    """
    with _convert_to_fail(failure_exceptions):
        value = raise_if_exception(function())
    if isinstance(value, Awaitable | AsyncIterator):
        return invoke_async(lambda: value, failure_exceptions)
    return _read_iterators(value)


async def invoke_async(function: Callable[[], Any], failure_exceptions: ExceptionTypes) -> ToolResult:
    """As `invoke_sync`, for a function that returns an awaitable or an async iterator."""
    with _convert_to_fail(failure_exceptions):
        value = function()
        value = raise_if_exception(await value if isinstance(value, Awaitable) else value)
    if not isinstance(value, AsyncIterator):
        return _read_iterators(value)
    reader = IteratorReader()
    items: list[Any] = []
    async for item in value:
        if not reader.append_item(items, item):
            break
    return ToolResult(items)


def _read_iterators(value: Any) -> ToolResult:
    if type(value) is str:
        return ToolResult(value)
    if isinstance(value, Accepted):
        return replace(_read_iterators(value.value), accepted=value)
    if (text := encode_plain_result(value)) or scan_result(value):
        return ToolResult(value, text)
    return ToolResult(IteratorReader().materialize(value))


@contextmanager
def _convert_to_fail(failure_exceptions: ExceptionTypes) -> Iterator[None]:
    try:
        yield
    except Fail, Doubt:
        raise
    except failure_exceptions as error:
        raise Fail("tool_error", str(error)[:MAX_MESSAGE_LENGTH] or type(error).__name__) from error


def raise_if_exception(result: Any) -> Any:
    """Return `result`, or raise it if it is an exception: `return Refuse(...)` must not count as a success."""
    if isinstance(result, Exception):
        raise result
    if isinstance(result, type) and issubclass(result, Exception):
        raise TypeError(f"The function returned the class {result.__name__}. Raise an instance of it.")
    return result


def resembles_error(value: Any) -> bool:
    """Whether `value` is False, an HTTP error response, text after `Error:`, or a record that reports an error.

    A record is a mapping, a model, a dataclass, a named tuple, or the JSON text of an object.
    """
    if isinstance(value, str):
        if value.startswith("{") and len(value) <= MAX_ERROR_JSON_LENGTH:
            with suppress(ValueError, RecursionError):
                return resembles_error(decode_json(value))
        return value.startswith("Error:")
    if isinstance(value, Mapping):
        return _reports_error(value.get)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy scalar
        return value.item() is False
    is_record = isinstance(value, BaseModel | tuple) or is_dataclass(value)
    if is_record and _reports_error(lambda name: getattr(value, name, None)):
        return True
    return value is False or (get_http_status(value) or 0) >= 400


def _reports_error(get_field: Callable[[str], Any]) -> bool:
    return bool(get_field("error")) or False in (get_field("ok"), get_field("success"))


def describe_error_result(value: Any) -> str:
    """Return a sentence for the model that quotes the start of an error result."""
    status = get_http_status(value)
    text = f"HTTP status {status}" if status else split_media(value)[0][:MAX_MESSAGE_LENGTH]
    return f"The tool returned an error: {text}."
