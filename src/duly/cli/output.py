"""Formats outcomes for terminals and spreadsheets. Text from a model or a backend is escaped, never interpreted."""

import re
import time
from functools import cache, lru_cache
from typing import Any

import click

lazy from duly.core import Outcome
lazy from duly.core.serialization import format_json, split_preview

STATUS_COLORS = {
    "success": "green",
    "accepted": "cyan",
    "pending": "yellow",
    "unknown": "magenta",
    "failure": "red",
    "rejected": "red",
}

# Control, bidirectional and invisible characters, Unicode tags, and lone surrogates. The joiners U+200C and
# U+200D stay, since Persian and emoji are spelled with them.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff\ud800-\udfff"
    "\U000e0000-\U000e007f]"
)
INVALID_TEXT = re.compile("[\0\ud800-\udfff]")  # UTF-16 has NULs, and a byte that is not UTF-8 is read as a surrogate


def escape_controls(text: str) -> str:
    """Replace each character that could control a terminal by its JSON escape. Line feeds and tabs are kept."""
    return text if text.isprintable() else _CONTROL_CHARACTERS.sub(_escape_match, text.replace("\r\n", "\n"))


def escape_line(text: str) -> str:
    """As `escape_controls`, for output in which a line break could be mistaken for a new record."""
    return text if text.isprintable() else escape_controls(text).replace("\n", "\\n").replace("\t", "\\t")


def _escape_match(match: re.Match[str]) -> str:
    units = match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2)
    return "".join(f"\\u{unit}" for unit in units.split())


def format_json_line(value: Any) -> str:
    """Serialize JSON values as one line that is safe to print, and that parses to the same values."""
    return escape_controls(format_json(value))


def format_call(action: str, arguments: dict[str, Any]) -> str:
    """Format a call as one line: `refund_order(order_id="order_1024", amount=199)`."""
    return escape_line(f"{action}({', '.join(f'{name}={format_json(value)}' for name, value in arguments.items())})")


@cache
def format_status(status: str) -> str:
    """Color a status, and pad it to the width of the longest."""
    return click.style(f"{status:8}", fg=STATUS_COLORS.get(status), bold=True)


def print_outcome(outcome: Outcome, as_json: bool = False, err: bool = False) -> None:
    """Print an outcome with its sensitive arguments masked, as one line of JSON or as readable lines."""
    record = outcome.to_json()
    click.echo(format_json_line(record) if as_json else "\n".join(format_outcome(record)), err=err)


def format_outcome(record: dict[str, Any]) -> list[str]:
    """Format the result of `Outcome.to_json` as readable lines."""
    details = [("operation", record["operation_id"]), ("reference", record.get("reference"))]
    details += list_review_details(record)
    details += [
        (name, format_json_line(record[name])) for name in ("value", "partial", "evidence") if record[name] is not None
    ]
    details += [("verified", record["verified_at"]), ("replayed", record["replayed"] and "nothing ran again")]
    heading = f"{format_status(record['status'])} {format_call(record['action'], record['arguments'])}"
    return [heading, *(format_detail(name, text) for name, text in details if text)]


def list_review_details(record: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the labelled lines that a reviewer needs: the errors, the preview, any edit, and the approvers so far."""
    details = [(record["layer"] or "error", f"{error['code']}: {error['message']}") for error in record["errors"]]
    # The bar keeps a line of the preview from passing for one of duly's own.
    lines = split_preview(record.get("preview"))
    details += [("" if index else "preview", f"│ {line}") for index, line in enumerate(lines)]
    if (proposed := record.get("proposed_arguments", record["arguments"])) != record["arguments"]:
        details.append(("proposed as", format_call(record["action"], proposed)))
    return [*details, ("approved by", ", ".join(record["approvers"]))] if record.get("approvers") else details


def format_detail(name: str, text: str) -> str:
    """Format a labelled line for display under a heading."""
    return f"  {click.style(f'{name:13}', dim=True)} {escape_line(text)}"


FORMULA = "[=+@＝＋－＠-]"
STARTS_FORMULA = re.compile(rf"(?!-[0-9.]+(e[+-]?[0-9]+)?$)\s*{FORMULA}")
# Where the list separator is a semicolon, a spreadsheet starts a new cell at one, even inside quotes.
SPLITS_OFF_FORMULA = re.compile(rf';(?=[\s"]*{FORMULA})')


def escape_cell(text: str) -> str:
    """Escape a CSV cell so that a spreadsheet does not evaluate it. A JSON cell still parses to the same value."""
    if ";" in text:
        text = SPLITS_OFF_FORMULA.sub(r"\\u003b", text)
    return f"'{text}" if STARTS_FORMULA.match(text) else text


def format_timestamp(seconds: float) -> str:
    """Format as ISO 8601 in UTC, with milliseconds."""
    whole_seconds, microseconds = divmod(round(seconds * 1e6), 1_000_000)
    return f"{_format_second(whole_seconds)}.{microseconds // 1000:03}+00:00"


@lru_cache(maxsize=64)  # an export has four timestamps for each operation, mostly within one second
def _format_second(whole_seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole_seconds))
