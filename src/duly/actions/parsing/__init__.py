"""Layer 1 (syntax): extracts calls from a model's text if it has exactly one interpretation.

Standard JSON and plain prose are handled here without loading the scanner, whose patterns are slow to compile.
"""

import re
from collections.abc import Callable
from typing import Any

from duly.actions.parsing.common import (
    ActionLookup,
    ParseError,
    check_reply_size,
    check_surrogates,
    make_depth_error,
    parse_standard_json,
)
from duly.core import Proposal
lazy from duly.actions.parsing.calls import decode_arguments
lazy from duly.actions.parsing.literals import LiteralReader
lazy from duly.actions.parsing.reasoning import ReasoningFilter
lazy from duly.actions.parsing.scanner import ScannedReply
lazy from duly.actions.parsing.unrecognized import is_unrecognized_call

__all__ = [
    "ReasoningFilter",
    "get_visible_text",
    "parse",
    "parse_arguments",
    "parse_prompted_reply",
    "parse_stray_calls",
]


_MARKUP_MARKERS = ("<", "[TOOL_", "[ARGS]", "Action", "```tool_", "functools[", "✿", "assistantcommentary")

_HARMLESS_PREFIX = re.compile(r"[^<\[(◁✿｛［（_=/#]*+(?:<tool_call>\s*+)?")
_HARMLESS_SUFFIX = re.compile(r"\s*+(?:</tool_call>|```)?(?:\s[\w\s,']*+[.!?。])*+\s*+")
_LABELS = re.compile("Action|Thought|analysis|my thought")
_ENVELOPE_START = re.compile(r"""\{\s*+["']?(?:action|name|arguments)["']?:""")


def parse(text: str, find: ActionLookup) -> list[Proposal]:
    """Parse a reply that must contain calls.

    Args:
        text: The model's reply.
        find: Returns the declared action with a given name, or None.

    Returns:
        At least one call. Neither names nor values are validated.

    Raises:
        Rejected: At the `syntax` layer, if `text` has no call, a malformed call or several interpretations.
        TypeError: If `text` is not a string.
    """
    if not isinstance(text, str):
        raise TypeError(f"`text` must be a string, not {type(text).__name__}. Pass the text of the reply.")
    check_reply_size(text)
    return _parse_single_envelope(text, find) or _scan_reply(text, find, ScannedReply.get_calls)


def parse_prompted_reply(content: str, find: ActionLookup) -> list[Proposal]:
    """Parse the reply of a model without native tool calling.

    Args:
        content: The model's reply.
        find: Returns the declared action with a given name, or None.

    Returns:
        The calls, or an empty list if the reply is an answer.

    Raises:
        Rejected: At the `syntax` layer, if a call is malformed or the reply is cut off.
    """
    check_reply_size(content)
    return _parse_single_envelope(content, find) or _scan_reply(content, find, ScannedReply.get_prompted_calls)


def parse_stray_calls(content: str, find: ActionLookup) -> list[Proposal]:
    """Parse the calls that a server with native tool calling left in the content. Prose is not searched for calls.

    Args:
        content: The text of a reply that has no native calls.
        find: Returns the declared action with a given name, or None.

    Returns:
        The calls if `content` is entirely in a model family's format, or an empty list if it is an answer.

    Raises:
        Rejected: At the `syntax` layer, if a call is malformed, is beside prose or is in any other format.
    """
    if (
        _may_have_hidden_text(content)
        or content.lstrip().startswith(("{", "["))
        or any(marker in content for marker in _MARKUP_MARKERS)
        or is_unrecognized_call(content, find)
    ):
        return _scan_reply(content, find, ScannedReply.get_stray_calls)
    return []


def get_visible_text(content: str) -> str:
    """Remove the reasoning blocks and message delimiters from an answer.

    Args:
        content: The model's reply.

    Returns:
        The text to show to a user.

    Raises:
        Rejected: At the `syntax` layer, if a reasoning block is not closed or the reply invents a call's result.
    """
    return (
        _scan_reply(content, lambda _: None, ScannedReply.get_visible_text)
        if _may_have_hidden_text(content)
        else content
    )


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse the arguments of a native call.

    Args:
        text: A JSON object, which may use the lenient syntax. Empty text means no arguments.

    Returns:
        The arguments by name.

    Raises:
        Rejected: At the `syntax` layer, if `text` is not exactly one object or exceeds a limit.
    """
    check_reply_size(text)
    try:
        value = parse_standard_json(text)
        if type(value) is dict:
            return value
        check_surrogates(text)
        return decode_arguments(text)
    except ParseError as error:
        raise error.to_rejection(text) from None
    except RecursionError:
        raise make_depth_error().to_rejection(text) from None


def _scan_reply[T](text: str, find: ActionLookup, operation: Callable[[ScannedReply], T]) -> T:
    check_reply_size(text)
    try:
        check_surrogates(text)
        return operation(ScannedReply(text, find))
    except ParseError as error:
        raise error.to_rejection(text) from None


def _may_have_hidden_text(content: str) -> bool:
    """Return whether `content` may contain reasoning or an invented result."""
    markers = ("<", "◁", "THINK]", "[unused1", "FINAL RESPONSE]", "Observation", "Final Answer")
    return content.startswith(("analysis", "Here is my thought", "Here's my thought")) or any(
        marker in content for marker in markers
    )


def _parse_single_envelope(text: str, find: ActionLookup) -> list[Proposal] | None:
    """Fast path for the most common reply: one JSON envelope whose surrounding text cannot affect it.

    Returns None if the scanner is needed. The fuzz target checks that both paths give the same calls.
    """
    start, end = text.find("{"), text.rfind("}") + 1
    if start and (start < 0 or not _HARMLESS_PREFIX.fullmatch(text, 0, start) or _LABELS.search(text, 0, start)):
        return None
    if end < len(text) and not _HARMLESS_SUFFIX.fullmatch(text, end):
        return None
    body = text[start:end]
    try:
        value = parse_standard_json(body) or _parse_lenient_envelope(body)
    except ParseError, RecursionError:
        return None  # the scanner reports the error with its position
    if value and len(value) == 2:
        name = value.get("action") or value.get("name")
        arguments = value["arguments"] if "arguments" in value else value.get("parameters")
        if type(name) is str and type(arguments) is dict and (action := find(name)):
            return [Proposal(action.name, arguments)]
    return None


def _parse_lenient_envelope(body: str) -> Any:
    if not _ENVELOPE_START.match(body):
        return None
    check_surrogates(body)
    reader = LiteralReader(body)
    value = reader.read_value()
    return value if reader.offset == len(body) else None
