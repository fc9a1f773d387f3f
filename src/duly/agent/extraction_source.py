"""The source of an extraction: the messages that are sent for it, and the texts that passages must occur in."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any
lazy from binascii import a2b_base64

from msgspec.structs import replace

from duly.agent.transcript import parse_prompt
from duly.models import Media, Message
lazy from duly.agent.passages import PassageFinder
lazy from duly.documents import Document, DocumentError

type SourcePart = str | Media | Document | os.PathLike[str]
type Source = SourcePart | Iterable[SourcePart | Message | Mapping[str, Any]]

NO_TEXT = (
    "The source has no text, so no quotation or citation can be checked. An image, a scan and a linked PDF have none, "
    'and the text of other PDFs requires pip install "duly[documents]". Run OCR on a scan, or extract without '
    "`Quote` and `cite`."
)

# A context variable, because pydantic's `context` belongs to the caller and must reach their validators unchanged.
CURRENT_SOURCE: ContextVar[QuoteSource] = ContextVar("duly_source")


class QuoteSource:
    """The texts and PDFs that a `Quote` is validated against inside a `with` block. They are read on first use."""

    def __init__(self, parts: Iterable[str | Media]) -> None:
        self._parts = parts

    def __enter__(self) -> None:
        self._token = CURRENT_SOURCE.set(self)

    def __exit__(self, *_: object) -> None:
        CURRENT_SOURCE.reset(self._token)

    @cached_property
    def finder(self) -> PassageFinder:
        return PassageFinder([part if isinstance(part, str) else _read_media_text(part) for part in self._parts])


class ExtractionSource:
    """The `source` argument of `extract`, as messages whose parts may also be documents or paths.

    Attributes:
        is_plain_text: Whether it has only strings, so that there is no file to read.
    """

    def __init__(self, source: Source) -> None:
        self._parts: list[list[Any]]
        self._is_nonblank_string = isinstance(source, str) and source != "" and not source.isspace()  # the usual case
        if isinstance(source, str):
            self._messages, self._parts, self.is_plain_text = [Message("user", source)], [[source]], True
            return
        items: Any = [source] if _is_file(source) else source
        if isinstance(items, Iterable) and not isinstance(items, bytes | bytearray | Mapping):
            items = list(items)
        if isinstance(items, list) and any(map(_is_file, items)):
            if not all(isinstance(item, str | Media) or _is_file(item) for item in items):
                raise TypeError("A `source` list with a path or a Document may hold only those, strings and Media.")
            self._messages, self._parts = [Message("user", ())], [items]
        else:
            self._messages = parse_prompt(items)
            self._parts = [list(message.parts) for message in self._messages]
        self.is_plain_text = all(isinstance(part, str) for parts in self._parts for part in parts)

    def read_files(self, include_pdf_media: bool) -> None:
        """Replace each path with its `Document` and, if `include_pdf_media`, each embedded PDF too."""
        for parts in self._parts:
            for index, part in enumerate(parts):
                if isinstance(part, os.PathLike):
                    parts[index] = Document.from_file(part)
                elif include_pdf_media and isinstance(part, Media):
                    parts[index] = _read_media(part)

    def build_messages(self, include_illustrations: bool = True) -> list[Message]:
        if self.is_plain_text:
            return list(self._messages)
        messages = []
        for message, parts in zip(self._messages, self._parts, strict=True):
            if not all(isinstance(part, str | Media) for part in parts):
                content = tuple(item for part in parts for item in _expand_part(part, include_illustrations))
                is_text = len(content) == 1 and isinstance(content[0], str)
                message = replace(message, content=str(content[0]) if is_text else content)
            messages.append(message)
        return messages

    def list_quotable_parts(self) -> list[str | Media | Document]:
        """Return the parts of every message but the system's."""
        return [
            part
            for message, parts in zip(self._messages, self._parts, strict=True)
            if message.role != "system"
            for part in parts
        ]

    def iterate_texts(self) -> Iterator[str]:
        """Yield the text of each quotable part. That of a `Media` is empty."""
        for part in self.list_quotable_parts():
            yield part if isinstance(part, str) else "" if isinstance(part, Media) else part.text

    def has_text(self) -> bool:
        return self._is_nonblank_string or any(text and not text.isspace() for text in self.iterate_texts())

    def has_scans(self) -> bool:
        """Return whether a part has content that no text represents."""
        parts = [part for message_parts in self._parts for part in message_parts]
        return any(isinstance(part, Media) or (not isinstance(part, str) and part.scans) for part in parts)

    def build_text_messages(self) -> list[Message] | None:
        """Return the messages for a model that reads only text, or None if they would lack an image or a scan."""
        try:
            self.read_files(include_pdf_media=True)
        except DocumentError:
            return None
        return None if self.has_scans() else self.build_messages(include_illustrations=False)


def _is_file(item: object) -> bool:
    # The first condition avoids the import of `Document` for a source that has none.
    return not isinstance(item, str | Media | Message | Mapping | list | tuple) and isinstance(
        item, os.PathLike | Document
    )


def _read_media(media: Media) -> Media | Document:
    """Return the document of an embedded PDF that has text, with the PDF attached; other media unchanged."""
    if media.is_image or not media.has_embedded_content():
        return media
    document = Document.from_bytes(a2b_base64(media.base64 or ""), media.name)
    return replace(document, illustrations=(media,)) if document.text else media


def _read_media_text(media: Media) -> str:
    with suppress(DocumentError):
        if isinstance(document := _read_media(media), Document):
            return document.text
    return ""


def _expand_part(part: str | Media | Document, include_illustrations: bool) -> list[str | Media]:
    if isinstance(part, str | Media):
        return [part]
    text = [part.text.strip()] if part.text else []
    return [*text, *part.scans, *(part.illustrations if include_illustrations else ())]
