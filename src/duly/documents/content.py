"""What the readers of all formats share: the content that they collect, the size limit and the error."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
lazy import zipfile

import msgspec

from duly.core.media import Media

MAX_BYTES = 32 * 2**20
TOO_LARGE = f"It is larger than {MAX_BYTES >> 20} MB. Split it."
ZIP_SIGNATURE = b"PK\x03\x04"
COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # .xls, .doc, .msg, and any Office file that has a password
# Without its formatting, 199 and a superscript 2 would read as 1992, and a struck-out price as a current one.
SUPERSCRIPTS = frozendict(str.maketrans("0123456789+-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"))
SUBSCRIPTS = frozendict(str.maketrans("0123456789+-", "₀₁₂₃₄₅₆₇₈₉₊₋"))
STRIKETHROUGH_MARK = "~~"


class DocumentError(ValueError):
    """A file cannot be read, or has no text for a quotation.

    Attributes:
        reason: The message without the file's name.
    """

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(f"{name}: {reason}" if name else reason)
        self.reason = reason


class SizeLimitError(DocumentError):
    """A file, or what it expands to, exceeds `MAX_BYTES`."""


class SizeBudget:
    """The bytes that one file, with all its attachments, may still expand to."""

    def __init__(self) -> None:
        self._remaining = MAX_BYTES

    def consume(self, size: int) -> None:
        self._remaining -= size
        if self._remaining < 0:
            raise SizeLimitError(f"It expands to more than {MAX_BYTES >> 20} MB. Split it, or save a workbook as CSV.")


class Section(msgspec.Struct, frozen=True):
    """The `page` and `attachment` of a document's text, from the offset `start` to the next section."""

    start: int
    page: int | None
    attachment: str | None


class ContentBuilder:
    """Collects the fields of a `Document`.

    Attributes:
        attachment: The name of the attachment that is being read.
        archive_budget: For the members of archives, and for messages that are attached as files.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.attachment: str | None = None
        self.sections: list[Section] = []
        self.scans: list[Media] = []
        self.illustrations: list[Media] = []
        self.archive_budget, self._text_budget = SizeBudget(), SizeBudget()
        self._buffer = io.StringIO()

    def add_text(self, text: str, page: int | None = None) -> None:
        """Append `text`, after an empty line unless it is the first."""
        if text and not text.isspace():
            self._text_budget.consume(len(text))
            self._buffer.write("\n\n" if self.sections else "")
            self.sections.append(Section(self._buffer.tell(), page, self.attachment))
            self._buffer.write(text)

    def get_text(self) -> str:
        return self._buffer.getvalue()


@contextmanager
def convert_parser_errors(format_name: str) -> Iterator[None]:
    """Raise a `DocumentError` for a parser's error. The libraries raise many built-in types for a damaged file."""
    try:
        yield
    except DocumentError, MemoryError:
        raise
    except ModuleNotFoundError as error:
        message = f'Reading {format_name} requires the `documents` extra: pip install "duly[documents]"'
        raise ModuleNotFoundError(message, name=error.name) from error
    except Exception as error:
        raise DocumentError(f"It cannot be read as {format_name}, and may be damaged: {error!s:.200}") from error


def list_archive_members(data: bytes) -> list[str]:
    with convert_parser_errors("a Word file or a workbook"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.namelist()


def expand_archive(data: bytes, budget: SizeBudget) -> io.BytesIO:
    """Return an uncompressed copy of a ZIP archive whose declared size is within `budget`.

    A declared size can be false. Each member is read up to that size only, so a parser that gets the copy is bounded.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(buffer, "w") as expanded:
        members = {member.filename: member for member in archive.infolist()}
        budget.consume(sum(member.file_size for member in members.values()))
        for name, member in members.items():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others decompress unbounded
                raise DocumentError("It uses a ZIP compression method that Office files do not allow. Save it again.")
            with archive.open(member) as file:
                expanded.writestr(name, file.read(member.file_size))
    buffer.seek(0)
    return buffer
