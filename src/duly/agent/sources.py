"""The conversation that a run's calls are grounded in.

A run and its delegates share one set of sources. When messages leave a transcript, by trimming or with a delegate that
has ended, the message that replaces them keeps their sources, so that a resumed run and the next turn have them too.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from duly.agent.config import AgentGraph
from duly.agent.tool_results import is_trim_note
from duly.agent.transcript import Transcript
from duly.core.results import REJECTION_PREFIX
from duly.models import Message
from duly.runtime.sources import Conversation, IndexCache, Source, SourceIndex, SourceReader
from duly.tools import Tool
lazy from duly.agent.conversation import StoredConversation

UNGROUNDED_PREFIX = REJECTION_PREFIX + '"errors":[{"code":"ungrounded_'


class _TranscriptCursor:
    """The messages of one transcript that have been read, in their Chat Completions form."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.converted: list[dict[str, Any]] = []
        self.reader = SourceReader()


class RunSources:
    """Keeps the index of one run up to date, reading each message once."""

    def __init__(
        self, graph: AgentGraph, transcripts: Mapping[str, Transcript], stored: StoredConversation | None
    ) -> None:
        self._graph, self._transcripts = graph, transcripts
        self._unread = stored if stored and stored.unread_count else None
        self._index = SourceIndex(self._find_tool)
        self._cursors: dict[str, _TranscriptCursor] = {}

    def _find_tool(self, name: str) -> Tool[..., Any] | None:
        """If several agents have a tool with this name, return the one whose results are trusted least."""
        tools = [runtime.tools[name] for runtime in self._graph.list_runtimes() if name in runtime.tools]
        return min(tools, key=lambda tool: ("none", "fields", "all").index(tool.options.trust), default=None)

    def create_conversation(self, transcript_key: str) -> Conversation:
        return _RunConversation(self, transcript_key, self._load_unread if self._unread else None)

    async def _load_unread(self) -> None:
        """Index the stored messages that the run's context does not include."""
        if stored := self._unread:
            messages = [message.to_json() for message in await stored.load_unread_messages()]
            with self._index.lock:
                self._index.add_sources(SourceReader().iter_sources(messages))
            self._unread = None

    def add_instructions(self, text: str) -> None:
        with self._index.lock:
            self._index.add_sources([Source("system", "", "", text)])

    def update_index(self) -> SourceIndex:
        with self._index.lock:
            for transcript in list(self._transcripts.values()):
                self._read_new_messages(transcript)
        return self._index

    def list_messages(self, key: str) -> list[dict[str, Any]]:
        """Return the messages of the root transcript, and then those of the delegates down to the transcript `key`."""
        with self._index.lock:
            callers = [transcript for transcript in list(self._transcripts.values()) if key.startswith(transcript.key)]
            return [message for each in callers for message in _omit_task(self._read_new_messages(each), each)]

    def _read_new_messages(self, transcript: Transcript) -> list[dict[str, Any]]:
        cursor = self._cursors.get(transcript.key)
        if cursor is None or cursor.messages is not transcript.messages:
            cursor = self._cursors[transcript.key] = _TranscriptCursor(transcript.messages)
        converted = [message.to_json() for message in transcript.messages[len(cursor.converted) :]]
        cursor.converted += converted
        self._index.add_sources(cursor.reader.iter_sources(_omit_task(converted, transcript)))
        return cursor.converted


class _RunConversation(Conversation):
    """The conversation of one step's calls. It reads the transcripts only if a call needs them."""

    def __init__(
        self, sources: RunSources, transcript_key: str, load_older_sources: Callable[[], Awaitable[None]] | None
    ) -> None:
        super().__init__(load_older_sources=load_older_sources)
        self._sources, self._transcript_key = sources, transcript_key

    def list_messages(self) -> list[Any]:
        return self._sources.list_messages(self._transcript_key)

    def get_index(self, cache: IndexCache, owner: Hashable) -> SourceIndex:
        return self._sources.update_index()


def _omit_task(messages: list[dict[str, Any]], transcript: Transcript) -> list[dict[str, Any]]:
    """No user writes to a delegate. Its task is the text of the model that called it."""
    if not transcript.key:
        return messages
    return [message for message in messages if message["role"] != "user" or "sources" in message]


def is_guessing(messages: Sequence[Message]) -> bool:
    """Return whether each of the last two replies had a single call, which was rejected for an invented value."""
    last = messages[-4:]
    return [message.role for message in last] == ["assistant", "tool"] * 2 and all(
        message.text.startswith(UNGROUNDED_PREFIX) for message in last[1::2]
    )


def collect_sources(messages: Iterable[Message], transcript: Transcript) -> tuple[Source, ...]:
    """Return the distinct sources in `messages`, which belong to `transcript`."""
    converted = _omit_task([message.to_json() for message in messages], transcript)
    return tuple(dict.fromkeys(SourceReader().iter_sources(converted)))


def retain_dropped_sources(transcript: Transcript, dropped: Sequence[Message], kept: list[Message]) -> list[Message]:
    """Return `kept`, whose trim note now has the sources of the previous note and of the `dropped` messages."""
    sources = collect_sources([*filter(is_trim_note, transcript.messages), *dropped], transcript)
    return [replace(message, sources=sources) if is_trim_note(message) else message for message in kept]
