"""Files, directories, records and standard input, as one stream of inputs. An unreadable input reports the cause."""

import codecs
import io
import json
import math
import os
import stat
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from duly.cli.extraction.tables import TABLE_SUFFIXES, Table, TableRow, read_delimited_table, read_workbook_tables
from duly.cli.output import INVALID_TEXT
from duly.core.media import PDF, Media, detect_media_type
from duly.core.serialization import format_json, parse_json_float
from duly.documents import Document, DocumentError
from duly.documents.content import COMPOUND_FILE_SIGNATURE, MAX_BYTES, TOO_LARGE, ZIP_SIGNATURE
from duly.documents.document import CONTAINS_NUL, NOT_UTF8

STDIN = "-"
SIGNATURE_LENGTH = 12
LINE_SUFFIXES = (".jsonl", ".ndjson")
HIDDEN_PREFIXES = (".", "~$")  # Word and Excel create a hidden `~$` lock file beside each open file
DIRECTORY_SYMLINK = "It is a link to a directory, and those are followed only if they are named in FILES."


# Unlike `decode_json`, it accepts the NaN that Python and pandas write for a missing value.
_decode_json_line = json.JSONDecoder(parse_float=parse_json_float).decode

type Content = str | Media | Document


@dataclass(frozen=True, slots=True)
class Input:
    """`read` returns the content or raises `DocumentError`. It is deferred so that counting inputs is cheap."""

    source: str
    read: Callable[[], Content]


@dataclass(frozen=True)
class Inputs:
    """Every input in `names`, in order, except for `excluded_files` and a directory's hidden files.

    `as_lines`, `as_rows`, `field`, `sends_pdf` and `cite` are the command's options. `report_note` receives a message
    for each sheet and each title that is skipped.
    """

    names: Sequence[str]
    as_lines: bool = False
    as_rows: bool = False
    field: str | None = None
    sends_pdf: bool = False
    cite: bool = False
    excluded_files: Collection[tuple[int, int] | None] = ()
    report_note: Callable[[str], None] = lambda note: None

    def __iter__(self) -> Iterator[Input]:
        for name in self.names:
            yield from (
                self._iterate_directory(name) if name != STDIN and Path(name).is_dir() else self._iterate_file(name)
            )

    def count(self) -> int | None:
        """Return the number of inputs, or None if any comes from a pipe, which can be read only once."""
        piped = any(name == STDIN or Path(name).is_fifo() or Path(name).is_char_device() for name in self.names)
        return None if piped else sum(1 for _ in replace(self, report_note=lambda note: None))

    def _iterate_directory(self, name: str) -> Iterator[Input]:
        try:
            with os.scandir(name) as listing:
                entries = sorted(
                    (entry for entry in listing if not entry.name.startswith(HIDDEN_PREFIXES)),
                    key=lambda entry: entry.name,
                )
        except OSError as error:
            yield _make_unreadable_input(name, f"{error.strerror}.")
            return
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from self._iterate_directory(entry.path)
            elif entry.is_dir():
                yield _make_unreadable_input(entry.path, DIRECTORY_SYMLINK)
            elif entry.is_file() or not Path(entry.path).exists():
                yield from self._iterate_file(entry.path)

    def _iterate_file(self, name: str) -> Iterator[Input]:
        if name != STDIN and (file_id := get_file_id(name)) and file_id in self.excluded_files:
            return
        suffix, has_records = Path(name).suffix.lower(), self.as_rows or self.field is not None
        try:
            if self.as_lines or suffix in LINE_SUFFIXES:
                yield from self._iterate_json_lines(name)
            elif self.as_rows or (has_records and suffix in TABLE_SUFFIXES):
                yield from self._iterate_table(name, suffix)
            elif has_records:
                yield from self._iterate_json_lines(name)
            else:
                yield Input(_format_source(name), partial(self._read_file, name))
        except OSError as error:
            yield _make_unreadable_input(name, f"{error.strerror}.")
        except DocumentError as error:
            yield _make_unreadable_input(name, error.reason)

    def _read_file(self, name: str) -> Content:
        try:
            with _open_binary(name) as file:
                data = _read_bytes(file)
        except OSError as error:
            raise DocumentError(f"{error.strerror}.") from None
        file_name = Path(_format_source(name)).name
        if (media_type := detect_media_type(data)) and (media_type != PDF or self.sends_pdf):
            return Media.from_bytes(data, file_name)
        document = Document.from_bytes(data, file_name)
        return document if self.cite or document.scans or document.illustrations else document.text.strip()

    def _iterate_json_lines(self, name: str) -> Iterator[Input]:
        with _open_binary(name) as file:
            _reject_document(file, name)
            with _wrap_text(file) as text_file:
                for number, line in enumerate(_iterate_lines(text_file), 1):
                    if line.strip("\0\ufeff \t\n"):
                        yield Input(f"{_format_source(name)}:{number}", partial(self._read_json_line, line))

    def _read_json_line(self, line: str) -> str:
        if len(line) > MAX_BYTES:
            raise DocumentError(TOO_LARGE)
        line = _validate_text(line.lstrip("\ufeff"))  # concatenated files have a byte order mark each
        try:
            record = _decode_json_line(line)
        except (ValueError, RecursionError) as error:
            hint = " For a CSV file, add --rows." if line[0] not in '{["' else ""
            raise DocumentError(f"Each line must be one JSON value, and this is not: {error}.{hint}") from None
        try:
            record = self._select_field(record)
            text = record if isinstance(record, str) else format_json(record)
        except (UnicodeEncodeError, RecursionError) as error:
            raise DocumentError(f"It cannot be sent as UTF-8 JSON: {error}.") from None
        return _validate_text("" if record is None or record in ({}, []) else text)

    def _select_field(self, record: Any) -> Any:
        if self.field is not None:
            if not isinstance(record, dict) or self.field not in record:
                keys = f" Its keys are {', '.join(record):.200}." if isinstance(record, dict) else ""
                keys = keys.encode(errors="backslashreplace").decode()  # a JSON escape can be a lone surrogate
                raise DocumentError(f"It has no key {format_json(self.field)}.{keys}")
            record = record[self.field]
        if isinstance(record, float) and not math.isfinite(record):
            raise DocumentError(f"Its value is {json.dumps(record)}, so there is no text to send.")
        return record

    def _iterate_table(self, name: str, suffix: str) -> Iterator[Input]:
        source = _format_source(name)
        with _open_binary(name) as file:
            if _peek_signature(file).startswith((ZIP_SIGNATURE, COMPOUND_FILE_SIGNATURE)):
                tables = read_workbook_tables(_read_bytes(file), source, self.field, self.report_note)
            else:
                _reject_document(file, name)
                tables = [read_delimited_table(_iterate_table_lines(file), source, suffix, self.field)]
            for table in tables:
                if table.title_row_count:
                    self.report_note(
                        f"{table.source}: The header is row {table.header.number}. Rows above it are skipped."
                    )
                for row in table.iterate_rows():
                    yield Input(f"{table.source}:{row.number}", partial(_read_table_row, table, row))


def get_file_id(file: str | Path | int) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, by path or descriptor; None for anything else."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path takes no descriptor)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _read_bytes(file: BinaryIO) -> bytes:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise DocumentError(TOO_LARGE)
    return data


def _peek_signature(file: io.BufferedReader) -> bytes:
    if not file.seekable():
        return file.peek(SIGNATURE_LENGTH)[:SIGNATURE_LENGTH]
    start = file.read(SIGNATURE_LENGTH)
    file.seek(-len(start), os.SEEK_CUR)
    return start


def _reject_document(file: io.BufferedReader, name: str) -> None:
    """Raise one error for a file that has no records, in place of one for each of its lines."""
    start = _peek_signature(file)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DocumentError("It is UTF-16 text. Save it as UTF-8.")
    is_binary = detect_media_type(start) or start.startswith((ZIP_SIGNATURE, COMPOUND_FILE_SIGNATURE))
    if is_binary or name.lower().endswith(".eml"):
        raise DocumentError("It is not JSON Lines or a CSV file. For a document, omit --rows, --lines and --field.")


def _read_table_row(table: Table, row: TableRow) -> str:
    return _validate_text(table.format_row(row))


def _iterate_table_lines(file: BinaryIO) -> Iterator[str]:
    with _wrap_text(file) as text_file:
        for line in _iterate_lines(text_file):
            if len(line) > MAX_BYTES:
                raise DocumentError(TOO_LARGE)
            yield line.lstrip("\ufeff")


def _iterate_lines(file: io.TextIOWrapper) -> Iterator[str]:
    """Yield each line. A line above the size limit is truncated to just past the limit."""
    while line := file.readline(MAX_BYTES + 1):
        yield line
        while len(line) > MAX_BYTES and not line.endswith("\n"):
            line = file.readline(MAX_BYTES + 1)


def _open_binary(name: str) -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer) if name == STDIN else Path(name).open("rb")


def _wrap_text(file: BinaryIO) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _validate_text(text: str) -> str:
    if result := INVALID_TEXT.search(text):
        raise DocumentError(CONTAINS_NUL if result[0] == "\0" else NOT_UTF8)
    if not (text := text.strip()):
        raise DocumentError("It is empty.")
    return text


def _format_source(name: str) -> str:
    """Decode a file name for a row, which must be UTF-8 even if the name is not."""
    return "stdin" if name == STDIN else os.fsencode(name).decode(errors="backslashreplace")


def _make_unreadable_input(name: str, reason: str) -> Input:
    def read() -> str:
        raise DocumentError(reason)

    return Input(_format_source(name), read)
