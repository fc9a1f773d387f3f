"""Conversion of an MCP tool result to the values that hooks, programs and models receive."""

from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jsonschema_rs
import msgspec

from duly.core.media import Media
from duly.core.serialization import decode_json
from duly.mcp.context import JsonObject

type Predicate = Callable[[Any], bool]

CONTENT_KEY = "_content"


def get_text(result: JsonObject) -> str:
    return "\n".join(block["text"] for block in result.get("content", ()) if block["type"] == "text")


def parse_text(text: str) -> Any:
    """Return `text` parsed as JSON, or unchanged if it is not JSON."""
    try:
        return decode_json(text)
    except msgspec.DecodeError, RecursionError:
        return text


def get_payload(result: JsonObject) -> Any:
    """Return the structured content, else the text parsed as JSON, else the text."""
    return result["structuredContent"] if "structuredContent" in result else parse_text(get_text(result))


def get_payload_or_blocks(result: JsonObject) -> Any:
    """Return the payload, or the content blocks if there is no structured content and a block is not text."""
    if "structuredContent" in result or all(block["type"] == "text" for block in result["content"]):
        return get_payload(result)
    return result["content"]


def get_additional_blocks(result: JsonObject) -> list[JsonObject]:
    """Return the content blocks that do not merely repeat the structured content.

    The specification asks a server to repeat its structured content as JSON text. The SDKs also wrap a value that
    is not an object under a single key, and repeat a list as one block for each item.
    """
    structured, blocks = result["structuredContent"], result["content"]
    repeated = [structured, *(structured.values() if isinstance(structured, dict) and len(structured) == 1 else ())]
    texts = [block.get("text") for block in blocks]
    parsed_texts = [parse_text(text) if text else text for text in texts]
    if texts in repeated or parsed_texts in repeated:
        return []
    return [
        block
        for block, text, parsed in zip(blocks, texts, parsed_texts, strict=True)
        if text is None or not (text in repeated or parsed in repeated)
    ]


def build_tool_value(result: JsonObject) -> Any:
    """Convert a result to a tool's value without dropping any part of it. Images and PDFs become `Media`."""
    if "structuredContent" not in result:
        value = get_payload_or_blocks(result)
        return list(map(_convert_block, value)) if value is result["content"] else value
    structured, blocks = result["structuredContent"], get_additional_blocks(result)
    if not blocks:
        return structured
    content = list(map(_convert_block, blocks))
    if not isinstance(structured, dict) or CONTENT_KEY in structured:
        return {"result": structured, CONTENT_KEY: content}
    if blocks in structured.values():  # the reference filesystem server repeats an image in this way
        return {key: content if value == blocks else value for key, value in structured.items()}
    return structured | {CONTENT_KEY: content}


def _convert_block(block: JsonObject) -> JsonObject | Media:
    """Return a block as `Media` if it holds an image or a PDF in a format that models accept, else unchanged."""
    match block:
        case {"type": "image", "data": data} | {"type": "resource", "resource": {"blob": data}}:
            with suppress(ValueError):
                return Media.from_bytes(b64decode(data))
    return block


def compile_output_schema(schema: JsonObject | None) -> Predicate | None:
    """Return a validator for structured content, or None if `schema` is absent or invalid."""
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True).is_valid if schema else None
    except ValueError, jsonschema_rs.ReferencingError:
        return None
