"""What a tool's result, or its exception, becomes for the caller, the model and the ledger."""

import asyncio
import dataclasses
import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import make_dataclass
from types import SimpleNamespace

import httpx2
import numpy
import pandas
import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row, namedtuple_row, tuple_row
from pydantic import BaseModel, SecretStr, create_model

import duly
from duly.core import results
from duly.core.results import serialize_result, split_media
from tests.support.outcomes import get_error_codes

PNG = duly.Media.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(16))
CALL = duly.Proposal("act", {})


class Reading(BaseModel):
    value: float
    key: SecretStr = SecretStr("hunter2")


class Screenshot(BaseModel):
    image: duly.Media


@dataclasses.dataclass(frozen=True)
class Page:
    rows: object


class Client:
    def __repr__(self):
        return "Client(key='hunter2')"


def execute_twice(function, declare=duly.write, **options):
    """Return the outcomes of two identical calls in one request, and the number of times that `function` ran."""
    calls = []

    def act():
        calls.append(None)
        return function()

    if "returns" in options:
        act.__annotations__["return"] = options.pop("returns")
    with duly.Runtime([declare(act, **options)]) as runtime:
        return runtime.execute(CALL, request="r1"), runtime.execute(CALL, request="r1"), len(calls)


def get_model_view(outcome):
    return json.loads(split_media(outcome.value)[0])


def query_sqlite(sql):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(sql).fetchall()


def query_sqlalchemy(sql):
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as connection:
        return connection.execute(sqlalchemy.text(sql)).fetchall()


def make_frame():
    return pandas.DataFrame({"city": ["Oslo", "Oslo"], "orders": [4, 7]})


CONVERSIONS = {
    "generator": (lambda: (number * 2 for number in (1, 2)), [2, 4]),
    "nested iterators": (lambda: {"ids": [map(str, [1]), zip("a", "b", strict=True)]}, {"ids": [["1"], [["a", "b"]]]}),
    "iterator in a dataclass": (lambda: Page(iter([1, 2])), {"rows": [1, 2]}),
    "iterator in a namespace": (lambda: SimpleNamespace(rows={"a": iter([1])}.values()), {"rows": [[1]]}),
    "views": (lambda: [{"a": 1}.keys(), {"a": 1}.items(), range(2)], [["a"], [["a", 1]], [0, 1]]),
    "numpy": (lambda: {numpy.int64(1): [numpy.bool_(1), numpy.eye(1, dtype="f4")]}, {"1": [True, [[1.0]]]}),
    "numpy dates": (lambda: numpy.array(["2030-01-31"], "M8[ns]"), ["2030-01-31T00:00:00.000000000"]),
    "numpy records": (lambda: numpy.array([(1, 2)], [("x", "i4"), ("y", "i4")]), [{"x": 1, "y": 2}]),
    "frame": (make_frame, [{"city": "Oslo", "orders": 4}, {"city": "Oslo", "orders": 7}]),
    "frame with an index": (lambda: make_frame().groupby("city").sum(), [{"city": "Oslo", "orders": 11}]),
    "series": (lambda: make_frame().set_index("city").orders, [["Oslo", 4], ["Oslo", 7]]),
    "pandas missing values": (lambda: [pandas.NA, pandas.NaT], [None, None]),
    "sqlite rows": (lambda: query_sqlite("select 1 as id"), [{"id": 1}]),
    "repeated column": (lambda: query_sqlite("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
    "sqlalchemy rows": (lambda: query_sqlalchemy("select 'Oslo' as city"), [{"city": "Oslo"}]),
    "text bytes": (lambda: "café".encode(), "café"),
    "binary bytes": (lambda: [b"\xff\x00"], [{"encoding": "base64", "data": "/wA="}]),
    "non-finite floats": (lambda: [float("inf"), float("-inf"), float("nan")], ["Infinity", "-Infinity", "NaN"]),
    "non-finite field": (lambda: Reading(value=float("inf")), {"value": "Infinity", "key": "**********"}),
    "lone surrogate": (lambda: "a\udc80", "a\\udc80"),
    "http response": (lambda: httpx2.Response(201, text="made"), {"status_code": 201, "text": "made"}),
}


@pytest.mark.parametrize("declare", [duly.read, duly.write])
@pytest.mark.parametrize("case", CONVERSIONS)
def test_result_keeps_its_data_when_first_returned_and_when_replayed(case, declare, caplog):
    function, expected = CONVERSIONS[case]
    first, second, _ = execute_twice(function, declare)

    assert (first.status, second.status, caplog.text) == ("success", "success", "")
    assert get_model_view(first) == first.to_json()["value"] == get_model_view(second) == expected


@pytest.mark.parametrize(
    ("row_factory", "expected"), [(tuple_row, [[7]]), (dict_row, [{"id": 7}]), (namedtuple_row, [[7]])]
)
def test_psycopg_cursor_is_read_into_rows(postgres, row_factory, expected):
    with psycopg.connect(postgres.create_ledger(), row_factory=row_factory) as connection:
        first, second, _ = execute_twice(lambda: connection.execute("select 7 as id"))

    assert get_model_view(first) == get_model_view(second) == expected


def test_cursor_is_read_on_the_thread_that_created_it():
    def query():
        with closing(sqlite3.connect(":memory:")) as connection:
            yield from connection.execute("select 1")

    assert execute_twice(query, duly.read, timeout=30)[0].value == [(1,)]


def test_async_iterator_is_read():
    async def count():
        yield 1
        yield 2

    async def act():
        return count()

    with duly.Runtime([duly.write(act)]) as runtime:
        assert asyncio.run(runtime.aexecute(CALL, request="r1")).value == [1, 2]


@pytest.mark.parametrize("returns", [Iterator[int], Iterable[int], list[int]])
def test_return_annotation_accepts_an_iterator(returns):
    first, second, _ = execute_twice(lambda: iter([1, 2]), returns=returns)

    assert first.value == second.value == [1, 2]


def test_annotated_bytes_are_replayed_as_bytes():
    assert execute_twice(lambda: b"\xffab", returns=bytes)[1].value == b"\xffab"


def make_cycle():
    nodes = [[] for _ in range(30)]
    for node in nodes:
        node += nodes
    return nodes


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda: {"client": Client()}, "a value of type Client has no JSON form"),
        (make_cycle, "a value of type list is part of a reference cycle"),
        (itertools.count, "an iterator exceeds the limit"),
        (lambda: itertools.repeat("x" * 2**20), "an iterator exceeds the limit"),
    ],
)
def test_unconvertible_result_fails_a_read_and_is_noted_for_a_write(function, reason, caplog, monkeypatch):
    monkeypatch.setattr(results, "MAX_ITERATOR_ITEMS", 1000)
    monkeypatch.setattr(results, "MAX_ITERATOR_BYTES", 2**21)
    read = execute_twice(function, duly.read)[0]
    caplog.clear()
    first, second, call_count = execute_twice(function)

    assert (read.status, get_error_codes(read)) == ("failure", ["invalid_result"])
    assert reason in read.errors[0].message
    assert (first.status, second.status, call_count) == ("success", "success", 1)
    for text in split_media(first.value)[0], split_media(second.value)[0], caplog.text:
        assert reason in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (PNG, {}),
        (PNG, {"returns": duly.Media}),
        ({"pages": [PNG]}, {}),
        (Screenshot(image=PNG), {"returns": Screenshot}),
    ],
)
def test_media_is_split_from_a_live_and_a_replayed_result(value, options):
    first, second, _ = execute_twice(lambda: value, **options)
    text, media = split_media(first.value)

    assert (text, media) == split_media(second.value)
    assert media == [PNG] and '{"attachment":1,"media_type":"image/png"}' in text


def test_json_that_imitates_media_cannot_attach_a_link():
    link = duly.Media.from_url("https://example.com/a.png")
    not_an_image = duly.Media("data:image/png;base64,AAAAAAAAAAAAAAAA", "image/png")

    assert split_media(link)[1] == [link]
    assert split_media(serialize_result([link, not_an_image]))[1] == []


ERROR_RESULTS = [False, httpx2.Response(404), {"error": "declined"}, {"ok": False}, {"success": 0}, "Error: declined"]
ERROR_RESULTS += [
    '{"error": "declined"}',
    create_model("Receipt", success=(bool, False))(),
    make_dataclass("Receipt", ["error"])("declined"),
]


def test_numpy_false_is_an_error_result():
    first, _, call_count = execute_twice(lambda: pytest.importorskip("numpy").False_)

    assert (first.status, call_count) == ("unknown", 1)


def test_data_frame_keeps_an_unnamed_integer_index():
    frame = pytest.importorskip("pandas").DataFrame({"due": [5, 7]}, index=[1024, 2048])

    assert serialize_result(frame) == [{"index": 1024, "due": 5}, {"index": 2048, "due": 7}]


@pytest.mark.parametrize("value", ERROR_RESULTS, ids=repr)
def test_error_result_makes_a_write_unknown_and_is_data_for_a_read(value):
    first, second, call_count = execute_twice(lambda: value)

    assert (first.status, get_error_codes(first), second.status, call_count) == (
        "unknown",
        ["error_result"],
        "unknown",
        1,
    )
    assert execute_twice(lambda: value, duly.read)[0].status == "success"


@pytest.mark.parametrize("value", [None, 0, [], "", "No Error: fine", {"error": None, "ok": True}, {"status": 500}])
def test_other_results_are_successes(value):
    assert execute_twice(lambda: value)[0].status == "success"


@pytest.mark.parametrize("declare", [duly.read, duly.write])
def test_is_error_replaces_the_default_test(declare):
    failed, _, call_count = execute_twice(lambda: "declined", declare, is_error=lambda result: result == "declined")

    assert (failed.status, get_error_codes(failed), call_count) == ("failure", ["error_result"], 2)
    assert "declined" in failed.errors[0].message
    assert execute_twice(lambda: False, declare, is_error=lambda result: False)[0].status == "success"


def test_exception_in_is_error_leaves_a_write_unknown():
    first, _, call_count = execute_twice(lambda: {}, is_error=lambda result: result["error"])

    assert (first.status, call_count) == ("unknown", 1)


@pytest.mark.parametrize(
    ("options", "evidence", "status"),
    [
        ({}, "found", "success"),
        ({}, None, "unknown"),
        ({}, httpx2.Response(404), "unknown"),
        ({}, duly.Fail, "unknown"),
        ({}, duly.Refuse("absent"), "unknown"),
        ({}, duly.Fail("absent"), "failure"),
        ({"is_error": bool}, "found", "success"),
        ({"is_error": bool}, None, "failure"),
    ],
)
def test_verify_decides_an_error_result(options, evidence, status):
    tool = duly.write(lambda: {"error": "timeout"}, name="act", **options)
    tool.verify(lambda: evidence)

    with duly.Runtime([tool]) as runtime:
        assert runtime.execute(CALL, request="r1").status == status


@pytest.mark.parametrize("declare", [duly.read, duly.write])
def test_failure_exception_is_a_failure_with_its_message(declare):
    first, _, call_count = execute_twice(lambda: int("x"), declare, failure_exceptions=(ValueError,))

    assert (first.status, first.retryable, call_count) == ("failure", False, 2)
    assert "invalid literal" in first.errors[0].message


@pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: map(int, ["1", "x"]), lambda: duly.core.Doubt("lost")])
def test_other_exceptions_and_those_of_a_returned_iterator_leave_a_write_unknown(function):
    first, _, call_count = execute_twice(function, failure_exceptions=(ValueError, duly.core.Doubt))

    assert (first.status, call_count) == ("unknown", 1)
