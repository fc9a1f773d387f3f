"""The sheets of an .xlsx, .xls or .ods workbook, as rows of text."""

import datetime
import io
import zipfile
from collections.abc import Iterator
from typing import IO
from xml.parsers import expat

lazy import python_calamine

from duly.documents.content import (
    ZIP_SIGNATURE,
    ContentBuilder,
    SizeBudget,
    SizeLimitError,
    convert_parser_errors,
    expand_archive,
)

MAX_SHEET_CELLS = 5_000_000


def read_workbook(builder: ContentBuilder, data: bytes) -> None:
    """Add each visible sheet, with a line for each row."""
    for name, rows in iterate_sheets(data, builder.archive_budget):
        lines = [" | ".join(row).replace("\n", " ") for row in rows if any(row)]
        if lines:
            builder.add_text("\n".join([f"[Sheet: {name}]", *lines]))


def iterate_sheets(data: bytes, budget: SizeBudget) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield the name and rows of each visible sheet. Leading empty rows are kept, so that an index is a row number."""
    with convert_parser_errors("a workbook"):
        file = io.BytesIO(data)
        if data.startswith(ZIP_SIGNATURE):
            file = expand_archive(data, budget)
            SheetSizeChecker().check_archive(file)
            file.seek(0)
        with python_calamine.CalamineWorkbook.from_filelike(file) as workbook:
            for metadata in workbook.sheets_metadata:
                is_worksheet = metadata.typ == python_calamine.SheetTypeEnum.WorkSheet
                if is_worksheet and metadata.visible == python_calamine.SheetVisibleEnum.Visible:
                    sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                    _check_sheet_size(*(index + 1 for index in sheet.end or (0, 0)))  # an .xls is not measured earlier
                    rows = [list(map(_format_cell, row)) for row in sheet.to_python(preserve_errors=True)]
                    yield metadata.name, [[]] * (sheet.start or (0, 0))[0] + rows


def _format_cell(value: object) -> str:
    match value:
        case str():
            return value.strip()
        case float():
            return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
        case int() | datetime.date() | datetime.time() | datetime.timedelta():
            return str(value)
        case _:
            return value.value if isinstance(value, python_calamine.CellError) else ""


class SheetSizeChecker:
    """Measures a workbook before calamine loads it, because a failed allocation there would end the process.

    calamine allocates the whole rectangle from a sheet's first cell to its last, and copies a shared or repeated
    string into each of its cells. So a file of a few kilobytes can need gigabytes.
    """

    def __init__(self) -> None:
        self._text_budget = SizeBudget()
        self._string_lengths: list[int] = []
        self._characters: list[str] = []
        self._row = self._column = self._row_count = self._column_count = 0
        self._row_repeats = self._cell_repeats = 1
        self._is_shared_string = False

    def check_archive(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            for name in sorted(archive.namelist(), key=lambda name: "sharedstrings" not in name.lower()):
                if name.lower().endswith(".xml") and name.lower().startswith(("xl/", "content")):
                    parser = expat.ParserCreate()
                    parser.StartElementHandler, parser.EndElementHandler = self._start_element, self._end_element
                    parser.CharacterDataHandler = self._characters.append
                    parser.StartDoctypeDeclHandler = self._reject_doctype
                    if content := archive.read(name):
                        parser.Parse(content, True)

    def _reject_doctype(self, *_: object) -> None:
        raise ValueError("its XML declares a document type")  # whose entities could expand

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                self._is_shared_string = attributes.get("t") == "s"
                self._column += 1
                if reference := attributes.get("r"):
                    letters = reference.rstrip("0123456789")
                    self._row, self._column = int(reference[len(letters) :] or 0), _parse_column(letters)
            case "row":
                self._row, self._column = int(attributes.get("r", self._row + 1)), 0
            case "table-cell" | "covered-table-cell":
                self._cell_repeats = int(attributes.get("table:number-columns-repeated", 1))
                self._column += self._cell_repeats
                if "office:value-type" in attributes:
                    self._extend_sheet()
            case "table-row":
                self._row_repeats = int(attributes.get("table:number-rows-repeated", 1))
                self._row, self._column = self._row + self._row_repeats, 0
            case "sheetData" | "table":
                self._row = self._row_count = self._column_count = 0
            case "si":
                pass
            case _:
                return
        self._characters.clear()

    def _end_element(self, tag: str) -> None:
        match tag.rpartition(":")[2]:
            case "c" if self._characters:
                self._extend_sheet()
                if self._is_shared_string and (index := "".join(self._characters).strip()).isdecimal():
                    self._text_budget.consume(self._string_lengths[int(index)])
            case "si":
                self._string_lengths.append(sum(map(len, self._characters)))
            case "table-cell":
                self._text_budget.consume(sum(map(len, self._characters)) * self._cell_repeats * self._row_repeats)

    def _extend_sheet(self) -> None:
        self._row_count, self._column_count = max(self._row_count, self._row), max(self._column_count, self._column)
        _check_sheet_size(self._row_count, self._column_count)


def _check_sheet_size(row_count: int, column_count: int) -> None:
    if row_count * column_count > MAX_SHEET_CELLS:
        raise SizeLimitError(
            f"A sheet extends to row {row_count:,} and column {column_count:,}, which is more than "
            f"{MAX_SHEET_CELLS:,} cells. Delete the outlying cells, or split it."
        )


def _parse_column(letters: str) -> int:
    number = 0
    for letter in letters[:8].upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    return number
