"""The records of a CSV file, a TSV file or a workbook: the separator, the header, and the text of each record."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from unicodedata import normalize

from duly.cli.output import INVALID_TEXT
from duly.documents.content import MAX_BYTES, DocumentError, SizeBudget
from duly.documents.document import CONTAINS_NUL, NOT_UTF8, detect_office_format
lazy from duly.documents.workbook import iterate_sheets

TAB_SUFFIXES = (".tsv", ".tab")
TABLE_SUFFIXES = (".csv", *TAB_SUFFIXES, ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SEPARATORS = ",;\t|"
SAMPLE_SIZE = 100  # the lines or rows from which the separator and the header are determined
MIN_REGULAR_SHARE = 0.75


class MissingColumnError(DocumentError):
    """A table has no column with the name of --field."""


@dataclass(frozen=True, slots=True)
class TableRow:
    """The `cells` of the row with this `number`, or the `error` that prevented parsing it."""

    number: int
    cells: list[str]
    error: str = ""

    @property
    def value_count(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((len(self.cells) - index for index, cell in enumerate(reversed(self.cells)) if cell), 0)


class Table:
    """The records under the header in `rows`. With `field`, only that column is sent.

    Raises:
        DocumentError: There are no records, the header is ambiguous, or it does not have `field` exactly once.
    """

    def __init__(self, source: str, rows: Iterable[TableRow], field: str | None) -> None:
        self.source, self._field = source, field
        rows = (row for row in rows if row.error or any(row.cells))
        sample = list(islice(rows, SAMPLE_SIZE))
        if not sample:
            raise DocumentError("It is empty.")
        self.title_row_count = _find_header(sample, field)
        self.header = sample[self.title_row_count]
        self._names = [" ".join(cell.split()) or f"Column {index}" for index, cell in enumerate(self.header.cells, 1)]
        if invalid := INVALID_TEXT.search("".join(self._names)):
            raise DocumentError(CONTAINS_NUL if invalid[0] == "\0" else NOT_UTF8)
        self._field_index = None if field is None else self._find_column(field)
        if self.header is sample[-1]:
            raise DocumentError(f"It has no records under its header, which is row {self.header.number}.")
        self._rows = chain(sample[self.title_row_count + 1 :], rows)

    def _find_column(self, field: str) -> int:
        indexes = [index for index, name in enumerate(self._names) if name == field] or [
            index for index, name in enumerate(self._names) if _normalize_name(name) == _normalize_name(field)
        ]
        if not indexes:
            columns = f"{', '.join(self._names):.200}"
            raise MissingColumnError(
                f'It has no column "{field}". Its columns, in row {self.header.number}, are {columns}.'
            )
        if len(indexes) > 1:
            raise DocumentError(f'It has {len(indexes)} columns named "{field}". Rename all but one.')
        return indexes[0]

    def iterate_rows(self) -> Iterator[TableRow]:
        """Yield each record once. A repeated header, as in concatenated exports, is not a record."""
        return (row for row in self._rows if row.error or row.cells != self.header.cells)

    def format_row(self, row: TableRow) -> str:
        """Return the text that is sent for `row`, or raise `DocumentError`."""
        if row.error:
            raise DocumentError(row.error)
        if row.width > len(self._names):
            raise DocumentError(
                f"It has {row.width} cells, and the header in row {self.header.number} has {len(self._names)}. "
                "Put quotes around a cell that contains the separator."
            )
        if self._field_index is None:
            return "\n".join(f"{name}: {cell}" for name, cell in zip(self._names, row.cells, strict=False) if cell)
        if self._field_index >= len(row.cells) or not row.cells[self._field_index]:
            raise DocumentError(f'Its column "{self._field}" is empty.')
        return row.cells[self._field_index]


def _normalize_name(name: str) -> str:
    return " ".join(normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split())


def _find_header(sample: list[TableRow], field: str | None) -> int:
    """Return the index of the header in `sample`, which has no empty rows."""
    if sample[0].error:
        raise DocumentError(f"Row {sample[0].number}: {sample[0].error}")
    if field is not None and (index := _find_header_with_field(sample, _normalize_name(field))) is not None:
        return index
    if _is_single_column(sample):
        return 0
    width_counts = Counter(row.width for row in sample if row.value_count > 1)
    usual_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    for index, row in enumerate(sample[:-1]):
        column_count = max(later.value_count for later in sample[index + 1 :])
        names_most_columns = row.value_count >= min(column_count // 2 + 1, column_count - 1)
        if (row.width >= usual_width and names_most_columns) or row.value_count > column_count:
            return index
        if row.value_count > 1 and not _precedes_empty_row(sample, index, usual_width):
            if field is not None:
                return index
            raise DocumentError(
                f"Its header is ambiguous: row {row.number} does not name the columns of the rows below it. "
                "Name every column, delete the rows above the header, or pass --field."
            )
    return len(sample) - 1


def _is_single_column(sample: list[TableRow]) -> bool:
    """Return whether the first row with several cells is a record with an unquoted separator, and not a header."""
    index = next((index for index, row in enumerate(sample) if len(row.cells) > 1), 0)
    lengths = [len(row.cells) for row in sample[index + 1 :]]
    return index > 0 and (not lengths or 2 * lengths.count(1) > len(lengths))


def _precedes_empty_row(sample: list[TableRow], index: int, usual_width: int) -> bool:
    """Return whether an empty row separates row `index` from the next row that has `usual_width`."""
    end = next((later for later in range(index + 1, len(sample)) if sample[later].width >= usual_width), index)
    return sample[end].number - sample[index].number > end - index


def _find_header_with_field(sample: list[TableRow], name: str) -> int | None:
    """Find the row that has `name`, among those that follow an empty row or have more values than all before."""
    indexes, max_value_count = [], 0
    for index, row in enumerate(sample):
        may_be_header = row.value_count > max_value_count or row.number > sample[index - 1].number + 1
        if may_be_header and name in map(_normalize_name, row.cells):
            indexes.append(index)
        max_value_count = max(max_value_count, row.value_count)
    return min(indexes, key=lambda index: sample[index].value_count == 1, default=None)  # a title may equal `name`


def read_delimited_table(lines: Iterator[str], source: str, suffix: str, field: str | None) -> Table:
    """Return the table in `lines`, which are read as its records are."""
    csv.field_size_limit(MAX_BYTES)
    sample = list(islice(lines, SAMPLE_SIZE))
    default = "\t" if suffix in TAB_SUFFIXES else ","
    separator = max(default + SEPARATORS, key=lambda separator: _score_separator(sample, separator, field))
    return Table(source, _parse_rows(chain(sample, lines), separator), field)


def _score_separator(sample: list[str], separator: str, field: str | None) -> tuple[int, int, int]:
    """Rank by whether `field` names a column, then by how many rows have the usual length, then by that length."""
    rows = [row for row in _parse_rows(sample, separator) if row.error or any(row.cells)]
    index = None if field is None else _find_header_with_field(rows, _normalize_name(field))
    if index is not None and len(rows[index].cells) == 1:
        return 1, 0, 0
    lengths = [len(row.cells) for row in rows]
    length = Counter([length for length in lengths if length > 1] or [1]).most_common(1)[0][0]
    if index is not None:
        return 2, lengths.count(length), length
    if length == 1:
        return 0, 0, 0
    # Under a title, nearly every row must agree. Otherwise it is one column of prose that contains the separator.
    start, count = lengths.index(length), lengths.count(length)
    is_table = start == 0 or (count > 1 and count >= MIN_REGULAR_SHARE * (len(rows) - start))
    return (0, count, length) if is_table else (0, 0, 0)


def _parse_rows(lines: Iterable[str], separator: str) -> Iterator[TableRow]:
    last_line = ""

    def record_lines() -> Iterator[str]:
        nonlocal last_line
        for last_line in lines:  # noqa: UP028 (it assigns `last_line`)
            yield last_line

    reader = csv.reader(record_lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if separator != "\t" or reader.line_num > number:
                reason = f"The quotes in lines {number} to {reader.line_num} are not balanced: {error}."
                yield TableRow(number, [], f'{reason} Close each quoted cell, and write a quote inside one as "".')
                continue
            cells = last_line.split("\t")  # TSV need not have quoting, and then a cell may start with a quote
        yield TableRow(number, [cell.strip() for cell in cells])


def read_workbook_tables(
    data: bytes, source: str, field: str | None, report_note: Callable[[str], None]
) -> list[Table]:
    """Return the table of each visible sheet. Sheets without records or `field` are skipped, unless all are."""
    if detect_office_format(data, Path(source).suffix.lower()) != "workbook":
        raise DocumentError("It is a Word file, which has no records. Omit --rows and --field.")
    tables, notes = [], []
    for name, cells in iterate_sheets(data, SizeBudget()):
        rows = [TableRow(number, row) for number, row in enumerate(cells, 1) if any(row)]
        try:
            tables += [Table(f"{source}:{name}", rows, field)] if rows else []
        except DocumentError as error:
            notes.append(f'Sheet "{name}": {error.reason}')
            if len(rows) > 1 and not isinstance(error, MissingColumnError):
                raise DocumentError(notes[-1]) from None
    if not tables:
        raise DocumentError(" ".join(notes) or "It is empty.")
    if field is None and any(table.header.value_count > 1 for table in tables):  # the others are notes or covers
        for table in tables:
            if table.header.value_count == 1:
                report_note(f"{table.source}: It has only one column, and is skipped. To read it, pass --field.")
        tables = [table for table in tables if table.header.value_count > 1]
    for note in notes:
        report_note(f"{source}: {note} It is skipped.")
    return tables
