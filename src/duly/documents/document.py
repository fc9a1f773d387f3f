"""`Document`, and the selection of a reader for a file."""

import io
import os
import re
from bisect import bisect_right
from pathlib import Path
from typing import Literal

import msgspec

from duly.core.media import PDF, Media, detect_media_type
from duly.documents.content import (
    COMPOUND_FILE_SIGNATURE,
    MAX_BYTES,
    TOO_LARGE,
    ZIP_SIGNATURE,
    ContentBuilder,
    DocumentError,
    Section,
    list_archive_members,
)
lazy from duly.documents.mail import MailReader
lazy from duly.documents.pdf import read_pdf
lazy from duly.documents.word import read_word
lazy from duly.documents.workbook import read_workbook

NOT_UTF8 = (
    "It is not UTF-8 text, an image, a PDF, an e-mail, a Word file or a workbook. If it is text, save it as UTF-8."
)
CONTAINS_NUL = "It holds a NUL character, as UTF-16 and binary files do. If it is text, save it as UTF-8 without any."
UNSUPPORTED_SUFFIXES = frozendict(
    {
        ".doc": "Save it as .docx.",
        ".odt": "Save it as .docx.",
        ".msg": "Save it as .eml.",
        ".xlsb": "Save it as .xlsx.",
        ".ppt": "Save it as PDF.",
        ".pptx": "Save it as PDF.",
    }
)
PDF_PREFIX_PATTERN = rb"(?:\xef\xbb\xbf|\s)++(?=%PDF-)"  # a server that generates a PDF may write these before it
MIME_HEADERS_PATTERN = rb"(?i)(?:[!-9;-~]++:.*+\n(?:[ \t].*+\n)*+)*?MIME-Version:"


class Document(msgspec.Struct, frozen=True):
    """The content of a file, as a source for `extract`.

    Attributes:
        name: The file name.
        text: All its text, that of attachments included. The offsets of a `Citation` refer to it.
        sections: Where each page and attachment starts in `text`.
        scans: Images, and PDFs with no text. Only a model that accepts them can read the document.
        illustrations: Images and PDFs that accompany `text`. They are omitted if the model rejects them.
    """

    name: str
    text: str
    sections: tuple[Section, ...] = ()
    scans: tuple[Media, ...] = ()
    illustrations: tuple[Media, ...] = ()

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "") -> Document:
        """Read an e-mail, a Word file, a workbook, a PDF, an image or UTF-8 text.

        Args:
            data: The content, from which the format is detected.
            name: The file name. With `.eml`, the content is an e-mail.

        Returns:
            The document.

        Raises:
            DocumentError: `data` is empty, damaged, encrypted, in another format, or above 32 MB when expanded.
            ModuleNotFoundError: A Word file or a workbook needs the `documents` extra.
        """
        builder = ContentBuilder(name)
        try:
            if len(data) > MAX_BYTES:
                raise DocumentError(TOO_LARGE)
            _read_content(builder, data, name)
            if not (builder.sections or builder.scans):
                raise DocumentError("It is empty.")
        except DocumentError as error:
            raise DocumentError(error.reason, name) from error.__cause__
        illustrations = tuple(dict.fromkeys(builder.illustrations))
        return cls(name, builder.get_text(), tuple(builder.sections), tuple(builder.scans), illustrations)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Document:
        """As `from_bytes`, with the content and name of the file at `path`."""
        with Path(path).open("rb") as file:
            return cls.from_bytes(file.read(MAX_BYTES + 1), os.fsencode(Path(path).name).decode(errors="replace"))

    def find_section(self, offset: int) -> Section:
        """Return the section that contains `offset`, an index of `text`."""
        index = bisect_right(self.sections, offset, key=lambda section: section.start)
        return self.sections[index - 1] if index else Section(0, None, None)

    def __repr__(self) -> str:
        return f"Document({self.name!r}, {len(self.text)} characters)"


def _read_content(builder: ContentBuilder, data: bytes, name: str) -> None:
    if prefix := re.match(PDF_PREFIX_PATTERN, data):
        data = data[prefix.end() :]
    suffix, media_type = Path(name).suffix.lower(), detect_media_type(data)
    if media_type == PDF:
        read_pdf(builder, data, name)
    elif media_type:
        builder.scans.append(Media.from_bytes(data, name))
    elif data.startswith((ZIP_SIGNATURE, COMPOUND_FILE_SIGNATURE)):
        read_office_file = read_word if detect_office_format(data, suffix) == "word" else read_workbook
        read_office_file(builder, data)
    elif suffix == ".eml" or (not suffix and re.match(MIME_HEADERS_PATTERN, data)):
        MailReader(builder, _read_content).read_message(data)
    else:
        builder.add_text(_decode_text(data))


def detect_office_format(data: bytes, suffix: str) -> Literal["word", "workbook"]:
    """Return the format of a ZIP archive or a compound file, or raise `DocumentError`."""
    if suffix in UNSUPPORTED_SUFFIXES:
        raise DocumentError(f"The {suffix} format is not supported. {UNSUPPORTED_SUFFIXES[suffix]}")
    if data.startswith(COMPOUND_FILE_SIGNATURE):
        if "EncryptedPackage".encode("utf-16-le") in data:  # the name of a stream
            raise DocumentError("It is protected by a password. Save a copy without one.")
        return "workbook"
    members = list_archive_members(data)
    if any(member.startswith("word/") for member in members):
        return "word"
    if "xl/workbook.xml" in members or "content.xml" in members:
        return "workbook"
    raise DocumentError("It is a ZIP archive, and not a Word file or a workbook. Unpack it.")


def _decode_text(data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise DocumentError(NOT_UTF8) from None
    if "\0" in text:
        raise DocumentError(CONTAINS_NUL)
    return text
