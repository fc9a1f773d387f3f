"""Parsing query strings and forms."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request

from duly.ledger.search import MAX_CURSOR, MIN_CURSOR, Cursor

type Form = Mapping[str, str]

MAX_PARAMETER_LENGTH = 500
MAX_FORM_FIELDS = 500


def get_parameter(request: Request, name: str) -> str | None:
    """Return the query parameter `name`, or None if it is empty. Like each parser below, raises HTTP 400 if invalid."""
    value = request.query_params.get(name, "")
    if len(value) > MAX_PARAMETER_LENGTH or "\0" in value:
        raise _make_parameter_error(name, f"text of at most {MAX_PARAMETER_LENGTH} characters")
    return value or None


def parse_choice(request: Request, name: str, choices: Collection[str]) -> str | None:
    value = get_parameter(request, name)
    if value and value not in choices:
        raise _make_parameter_error(name, f"one of {', '.join(choices)}")
    return value


def parse_timestamp(request: Request, name: str) -> float | None:
    if not (value := get_parameter(request, name)):
        return None
    with suppress(ValueError):
        if MIN_CURSOR.created_at <= float(value) <= MAX_CURSOR.created_at:
            return float(value)
    raise _make_parameter_error(name, "a Unix time in seconds")


def parse_cursor(request: Request) -> Cursor | None:
    created_at = parse_timestamp(request, "at")
    return None if created_at is None else Cursor(created_at, get_parameter(request, "id") or "")


def parse_day(request: Request, name: str) -> float | None:
    """Return the time at which the day begins in UTC."""
    if not (value := get_parameter(request, name)):
        return None
    try:
        return datetime.strptime(value, "%Y-%m-%d").replace(tzinfo=UTC).timestamp()
    except ValueError:
        raise _make_parameter_error(name, "a date, such as 2027-01-31") from None


async def parse_form(request: Request) -> Form:
    try:
        body = (await request.body()).decode()
        return dict(parse_qsl(body, keep_blank_values=True, errors="strict", max_num_fields=MAX_FORM_FIELDS))
    except ValueError:
        raise HTTPException(400, "The form could not be parsed, so nothing was done. Reload the page.") from None


def _make_parameter_error(name: str, expected: str) -> HTTPException:
    return HTTPException(400, f"The query parameter “{name}” must be {expected}.")
