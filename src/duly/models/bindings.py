"""Removal of the reasoning that a model would reject.

Claude binds a thinking block to the system prompt, the tools and the messages before it. A handoff, a trimmed context
or new instructions change those, and the request is then accepted only without the block. So each payload records a
checksum of the request that it answered, and is sent only after a prefix with the same checksum.
"""

import zlib

from msgspec.structs import replace

from duly.models.codecs.base import Target, ToolCatalog, build_system_prompt, encode_payload
from duly.models.types import Message, Request


def remove_invalid_payloads(target: Target, request: Request, catalog: ToolCatalog) -> tuple[Request, str]:
    """Return `request` without the payloads that `target` would reject, and the binding for its reply's payload."""
    system_prompt = build_system_prompt(request, is_call_forced=False)
    checksum = zlib.crc32(system_prompt.encode(errors="replace"), catalog.checksum)
    rejected_payloads = set(target.rejected_payloads)
    messages = []
    for message in request.messages:
        payload = message.original
        if payload and (payload.binding not in ("", f"{checksum:08x}") or hash(payload) in rejected_payloads):
            message = _remove_payload(message)
        messages.append(message)
        checksum = zlib.crc32(_get_checksum(message), checksum)
    return replace(request, messages=messages), f"{checksum:08x}"


def _remove_payload(message: Message) -> Message:
    """Return a copy with only the text and the calls. It is cached, so that its own encodings are."""
    if _remove_payload not in message.encodings:
        message.encodings[_remove_payload] = replace(message, original=None)
    copy: Message = message.encodings[_remove_payload]
    return copy


def _get_checksum(message: Message) -> bytes:
    if _get_checksum not in message.encodings:
        parts = [part if isinstance(part, str) else part.url for part in message.parts]
        calls = [[call.id, call.name, call.arguments] for call in message.calls]
        content = [message.role, parts, calls, message.call_id, message.is_error, message.original is None]
        message.encodings[_get_checksum] = zlib.crc32(encode_payload(content)).to_bytes(4)
    checksum: bytes = message.encodings[_get_checksum]
    return checksum
