"""A bulk extraction: its output schema, row writers, progress report, result cache and concurrent execution."""

import csv
import json
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, TextIO

import click
from pydantic import PydanticUserError, TypeAdapter
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from duly.actions.output import SHAPE_KEYWORDS
from duly.agent.action_sets import get_extraction_actions
from duly.cli.extraction.inputs import Content, Input
from duly.cli.options import import_object
from duly.cli.output import escape_cell, escape_controls, escape_line, format_json_line
from duly.concurrency import run_in_thread
from duly.core import Problem, Rejected
from duly.core.serialization import decode_json, encode_json, parse_json_float, to_json_values
from duly.documents import DocumentError
from duly.models import BadKey, ModelError, NotConfigured, QuotaExhausted, Unavailable, UnknownModel
lazy from duly.actions.schemas.nodes import resolve_schema

EXAMPLE_SCHEMA = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'


@dataclass(frozen=True)
class OutputSchema:
    """The `target` that is passed to `extract`, and the JSON Schema of the values as they are written."""

    target: Any
    schema: dict[str, Any]

    def to_json(self, value: Any) -> Any:
        return value if isinstance(self.target, dict) else to_json_values(value)

    def list_fields(self) -> tuple[str, ...]:
        return resolve_schema(self.schema).field_names

    def is_closed(self) -> bool:
        """Return whether every value is an object with only the listed fields. That is a Python type's default."""
        additional = self.schema.get("additionalProperties", isinstance(self.target, dict))
        return self.schema.get("type") == "object" and additional is False and "patternProperties" not in self.schema


def load_output_schema(spec: str) -> OutputSchema:
    is_type = ":" in spec and not Path(spec).exists() and not spec.lower().endswith(".json")
    target = import_object(spec) if is_type else _read_schema(Path(spec))
    try:
        if isinstance(target, dict) and not SHAPE_KEYWORDS & target.keys():
            raise ValueError(
                f"It has no `type` or `properties`, so anything would fit. A JSON Schema reads: {EXAMPLE_SCHEMA}"
            )
        get_extraction_actions(target)
        return OutputSchema(
            target, target if isinstance(target, dict) else TypeAdapter(target).json_schema(mode="serialization")
        )
    except (TypeError, ValueError, PydanticUserError) as error:
        raise _make_schema_error(f"{spec}: {error}") from None


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes(), parse_float=parse_json_float)
    except OSError as error:
        raise _make_schema_error(
            f"{path}: {error.strerror}. Name a JSON Schema file, or a type as module:Type."
        ) from None
    except UnicodeDecodeError:
        raise _make_schema_error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        hint = f" For a type in it, say {path.stem}:Type." if path.suffix == ".py" else ""
        raise _make_schema_error(f"{path} is not JSON: {error}.{hint}") from None
    if not isinstance(schema, dict):
        raise _make_schema_error(f"{path} is not a JSON Schema, which is an object such as {EXAMPLE_SCHEMA}")
    return schema


def _make_schema_error(message: str) -> click.BadParameter:
    return click.BadParameter(escape_line(message), param_hint="--schema")


@dataclass(frozen=True, slots=True)
class Row:
    """A `value`, or the `errors` that replace it. `reused` is true if it came from the result cache.

    With --cite, `value` is an object with the keys `value` and `citations`.
    """

    source: str
    value: Any = None
    errors: Sequence[Problem] = ()
    reused: bool = False

    @property
    def error_summary(self) -> str:
        return "; ".join(map(str, self.errors))


class JsonLinesWriter:
    def __init__(self, output_file: TextIO, cite: bool) -> None:
        self._file, self._cite = output_file, cite

    def write(self, row: Row) -> None:
        errors = [{"code": error.code, "message": error.message, "path": error.path} for error in row.errors]
        result = {"errors": errors} if errors else row.value if self._cite else {"value": row.value}
        self._file.write(format_json_line({"source": row.source} | result) + "\n")


class CsvWriter:
    """Writes a column for each field of the schema, and one for any additional properties."""

    def __init__(self, output_file: TextIO, output_schema: OutputSchema, cite: bool) -> None:
        self._cite = cite
        self._writer = csv.writer(output_file, lineterminator="\n")
        self._fields = dict.fromkeys(output_schema.list_fields())
        self._has_extra_column = not (self._fields and output_schema.is_closed())
        rest = [self._make_unique_column("other" if self._fields else "value")] if self._has_extra_column else []
        rest += [self._make_unique_column("citations")] if cite else []
        self._write([self._make_unique_column("source"), *self._fields, *rest, self._make_unique_column("errors")])

    def _make_unique_column(self, column: str) -> str:
        return self._make_unique_column(f"_{column}") if column in self._fields else column

    def write(self, row: Row) -> None:
        result = row.value if self._cite and not row.errors else {"value": row.value}
        named, rest = {}, result["value"]
        if self._fields and isinstance(rest, dict):
            named, rest = rest, {key: item for key, item in rest.items() if key not in self._fields} or None
        cells = [row.source, *map(named.get, self._fields)]
        cells += [rest] if self._has_extra_column else []
        cells += [result.get("citations")] if self._cite else []
        self._write([*cells, row.error_summary])

    def _write(self, values: list[Any]) -> None:
        self._writer.writerow(map(_format_cell, values))


def _format_cell(value: Any) -> str:
    text = "" if value is None else escape_controls(value) if isinstance(value, str) else format_json_line(value)
    # Where the list separator is a semicolon, a spreadsheet starts a new row at a line break, even inside quotes.
    return "\n".join(map(escape_cell, text.split("\n")))


class ProgressReport:
    """Reports on standard error: a progress bar, each failure, and the totals."""

    def __init__(self) -> None:
        self.rows = self.failed = self.reused = 0
        self._advance: Callable[[], None] = lambda: None

    def add(self, row: Row) -> None:
        self.rows += 1
        self.reused += row.reused
        if row.errors:
            self.failed += 1
            click.echo(
                escape_line(f"{row.source}: {row.error_summary}"), file=sys.stderr
            )  # which the bar replaces with its own
        self._advance()

    @contextmanager
    def show_progress_bar(self, total: int | None) -> Iterator[None]:
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            self._advance = partial(progress.advance, progress.add_task("", total=total))
            yield

    def __str__(self) -> str:
        reused = f" ({self.reused:,} of them saved earlier)" if self.reused else ""
        return f"Extracted: {self.rows - self.failed:,}{reused}. Failed: {self.failed:,}."


CACHE_SUFFIXES = (".progress", ".progress-wal")  # SQLite makes the second

# The exclusive lock keeps a second job off the same output, and ends with the process.
CACHE_SETUP_SQL = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS saved (input BLOB PRIMARY KEY, job BLOB NOT NULL, value BLOB NOT NULL);
"""


def list_cache_files(output: Path) -> list[Path]:
    return [output.with_name(output.name + suffix) for suffix in CACHE_SUFFIXES]


def _compute_digest(value: Any) -> bytes:
    return blake2b(encode_json(value), digest_size=16).digest()


class ResultCache:
    """Extracted values, stored beside the output by the digest of their input, so inputs may be added or reordered.

    `job` is everything else that determines a value. The cache is not thread-safe.
    """

    def __init__(self, output: Path, job: Any) -> None:
        path, self._job = list_cache_files(output)[0], _compute_digest(job)
        output_exists = output.exists()
        if output_exists and not path.exists() and (output.stat().st_size or not output.is_file()):
            raise _make_error(f"{output} exists, and is not a job to continue. Name a new file.")
        path.touch(0o600)
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self._db.executescript(CACHE_SETUP_SQL)
            if not output_exists:
                self._db.execute("DELETE FROM saved")
            is_other_job = self._db.execute("SELECT job FROM saved LIMIT 1").fetchone() not in (None, (self._job,))
        except sqlite3.Error as error:
            self.close()
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise _make_error(f"Another job is writing {output}. Let it end, or name a new file.") from None
            raise _make_error(f"{path} cannot be used: {error}. To start again, delete it and {output}.") from None
        if is_other_job:
            self.close()
            raise _make_error(
                f"{output} was made with another schema, model or instructions, or differs in --cite. "
                "Name a new file, or delete that one."
            )

    def get(self, content: object) -> bytes | None:
        result = self._db.execute("SELECT value FROM saved WHERE input = ?", (_compute_digest(content),)).fetchone()
        return bytes(result[0]) if result else None

    def put(self, content: object, value: bytes) -> None:
        try:
            self._db.execute(
                "INSERT OR IGNORE INTO saved VALUES (?, ?, ?)", (_compute_digest(content), self._job, value)
            )
        except sqlite3.OperationalError as error:
            raise _make_error(f"The job's progress cannot be saved: {error}.") from None

    def close(self) -> None:
        self._db.close()


def _make_error(message: str) -> click.ClickException:
    return click.ClickException(escape_line(message))


MAX_BUFFERED_ROWS = 2000  # finished rows that may wait in memory behind a slow one
MAX_CONNECTION_FAILURES = 16  # consecutive inputs for which the server sent no response


class ExtractionJob:
    """Extracts from inputs concurrently, and writes the rows in input order.

    The caller's thread reads the inputs, and the thread that finishes the next row writes it. So a row is written
    as soon as possible, even while a pipe has no further input.
    """

    def __init__(
        self,
        extract: Callable[[Content], Any],
        write: Callable[[Row], None],
        concurrency: int,
        cache: ResultCache | None,
    ) -> None:
        self._extract, self._write, self._concurrency, self._cache = extract, write, concurrency, cache
        self._condition = threading.Condition()
        self._finished_rows: dict[int, Row] = {}
        self._running_count = self._written_count = self._connection_failures = 0
        self._closed = False
        self._fatal_error: BaseException | None = None

    def run(self, inputs: Iterable[Input]) -> None:
        """Process `inputs`. Nothing is written or cached after this returns or raises."""
        try:
            for index, item in enumerate(inputs):
                self._submit_input(index, item)
                self._wait_until(
                    lambda: self._running_count < self._concurrency and len(self._finished_rows) < MAX_BUFFERED_ROWS
                )
            self._wait_until(lambda: not self._running_count)
        finally:
            with self._condition:
                self._closed = True

    def _wait_until(self, predicate: Callable[[], bool]) -> None:
        with self._condition:
            # After a fatal error, the results of running requests are still cached.
            self._condition.wait_for(lambda: not self._running_count if self._fatal_error else predicate())
        if self._fatal_error:
            raise self._fatal_error

    def _submit_input(self, index: int, item: Input) -> None:
        try:
            content = item.read()
        except DocumentError as error:
            self._emit_row(index, Row(item.source, errors=[Problem("unreadable", error.reason)]))
            return
        with self._condition:
            if self._cache and (cached := self._cache.get(content)):
                self._emit_row(index, Row(item.source, decode_json(cached), reused=True))
                return
            self._running_count += 1
        run_in_thread(partial(self._process_input, index, item.source, content))

    def _process_input(self, index: int, source: str, content: Content) -> None:
        try:
            row = self._extract_row(source, content)
            with self._condition:
                if self._cache and not row.errors and not self._closed:
                    self._cache.put(content, encode_json(row.value))
                self._emit_row(index, row)
        except BaseException as error:
            self._fatal_error = self._fatal_error or error  # it has no row, so no later row is written
        with self._condition:
            self._running_count -= 1
            self._condition.notify()

    def _extract_row(self, source: str, content: Content) -> Row:
        """Return the row for one input, or raise an error that every other input would also get."""
        connection_failed = False
        try:
            return Row(source, self._extract(content))
        except NotConfigured, BadKey, UnknownModel, QuotaExhausted:
            raise
        except DocumentError as error:
            return Row(source, errors=[Problem("unreadable", error.reason)])
        except Rejected as rejection:
            return Row(source, errors=rejection.errors)
        except ModelError as error:
            connection_failed = isinstance(error, Unavailable) and error.status is None
            if connection_failed and self._connection_failures >= MAX_CONNECTION_FAILURES:
                raise
            return Row(source, errors=[Problem("model_error", str(error))])
        except Exception as error:  # such as a validator's own bug
            return Row(source, errors=[Problem("unexpected_error", f"{type(error).__name__}: {error}")])
        finally:
            self._connection_failures = self._connection_failures + 1 if connection_failed else 0

    def _emit_row(self, index: int, row: Row) -> None:
        with self._condition:
            self._finished_rows[index] = row
            while self._written_count in self._finished_rows and not self._closed:
                self._write(self._finished_rows.pop(self._written_count))
                self._written_count += 1
