"""The results that each principal has received. They are all that an MCP server knows of a conversation."""

from typing import Any

from duly.core import Principal
from duly.core.results import format_result
from duly.mcp.context import JsonObject
from duly.runtime.sources import Source, SourceIndex, ToolFinder, evict_oldest_indexes

MAX_PRINCIPAL_COUNT = 1024
MAX_PRINCIPAL_LENGTH = 32_000_000  # characters
MAX_PRINCIPAL_SOURCE_COUNT = 20_000
MAX_TOTAL_LENGTH = 128_000_000
EVICTION_INTERVAL_LENGTH = 1_000_000


class ResultHistory:
    """The most recent results of each principal, in memory."""

    def __init__(self, find_tool: ToolFinder) -> None:
        self._find_tool = find_tool
        self._indexes: dict[tuple[str, str], SourceIndex] = {}
        self._length_since_eviction = 0

    def get_index(self, principal: Principal) -> SourceIndex:
        key = (principal.tenant, principal.id)
        index = self._indexes[key] = self._indexes.pop(key) if key in self._indexes else SourceIndex(self._find_tool)
        if len(self._indexes) > MAX_PRINCIPAL_COUNT or self._length_since_eviction > EVICTION_INTERVAL_LENGTH:
            evict_oldest_indexes(self._indexes, MAX_PRINCIPAL_COUNT, MAX_TOTAL_LENGTH)
            self._length_since_eviction = 0
        return index

    def record_result(
        self, principal: Principal, name: str, arguments: Any, result: JsonObject, operation_id: str | None = None
    ) -> None:
        """Add the result of a tool call or of a resource read, as it is sent to the client."""
        blocks = [block.get("resource", block) for block in (*result.get("content", ()), *result.get("contents", ()))]
        texts = [block["text"] for block in blocks if isinstance(block.get("text"), str)]
        texts += [format_result(result["structuredContent"])] if "structuredContent" in result else []
        texts += [operation_id] if operation_id else []
        role, index = "error" if result.get("isError") else "tool", self.get_index(principal)
        encoded_arguments = format_result(arguments)
        with index.lock:
            index.add_sources(Source(role, name, encoded_arguments, text) for text in texts)
        self._length_since_eviction += sum(map(len, texts)) + len(encoded_arguments)
        if index.text_length > MAX_PRINCIPAL_LENGTH or len(index.sources) > MAX_PRINCIPAL_SOURCE_COUNT:
            self._indexes[principal.tenant, principal.id] = self._copy_newer_half(index)

    def _copy_newer_half(self, index: SourceIndex) -> SourceIndex:
        newer: list[Source] = []
        length = 0
        for source in reversed(index.sources):
            if length > MAX_PRINCIPAL_LENGTH // 2 or len(newer) >= MAX_PRINCIPAL_SOURCE_COUNT // 2:
                break
            newer.append(source)
            length += len(source.text) + len(source.arguments)
        copy = SourceIndex(self._find_tool)
        copy.add_sources(reversed(newer))
        return copy
