import asyncio
import copy
import json
from contextlib import aclosing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

import duly
from duly.agent.streaming import NO_VALUE, PartialJSON
from duly.models import Call, Message, Reply
from duly.testing import ScriptedModel


class Report(BaseModel):
    title: str
    scores: list[int]


REPORT = {"title": '上海 \U0001f600 "quoted"\n', "scores": [199, 20, 3]}
CALL = {"action": "final_Report", "arguments": json.dumps(REPORT)}


def is_prefix(prefix, value):
    if isinstance(prefix, dict):
        return isinstance(value, dict) and all(key in value and is_prefix(prefix[key], value[key]) for key in prefix)
    if isinstance(prefix, list):
        last = len(prefix) - 1
        return last < len(value) and (
            not prefix or (prefix[:last] == value[:last] and is_prefix(prefix[last], value[last]))
        )
    return value.startswith(prefix) if isinstance(prefix, str) else (prefix == value and type(prefix) is type(value))


def iter_snapshots(text, chunk):
    parser = PartialJSON()
    for start in range(0, len(text), chunk):
        if (snapshot := parser.feed(text[start : start + chunk])) is not NO_VALUE:
            yield snapshot


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, max_size=3), st.integers(1, 9), st.booleans(), st.sampled_from([None, 1]))
def test_snapshots_are_immutable_prefixes(value, chunk, ascii_only, indent):
    text = json.dumps(value, ensure_ascii=ascii_only, indent=indent)
    seen = [(snapshot, copy.deepcopy(snapshot)) for snapshot in iter_snapshots(text, chunk)]
    assert all(snapshot == original and is_prefix(snapshot, value) for snapshot, original in seen)
    assert seen[-1][0] == value


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text('{}[]":,\\u0d8 1e-tn', max_size=30), st.integers(1, 4))
def test_invalid_json_yields_only_containers(text, chunk):
    assert all(isinstance(snapshot, dict | list) for snapshot in iter_snapshots(text, chunk))


@pytest.mark.parametrize(
    "make_value",
    [lambda n: ["x" * n], lambda n: [7] * (n // 3), lambda n: {str(i): i for i in range(n // 14)}],
    ids=["string", "list", "object"],
)
def test_snapshot_copying_is_linear(make_value):
    def count_copied_slots(size):
        return sum(len(s) + sum(len(x) for x in s[:1] if isinstance(x, str)) if isinstance(s, list) else len(s)
                   for s in iter_snapshots(json.dumps(make_value(size)), 4))  # fmt: skip

    assert count_copied_slots(200_000) < 5 * count_copied_slots(50_000)


def test_partial_values_are_plain_json_and_last_is_validated():
    *partials, last = duly.stream(Report, "text", model=ScriptedModel([CALL], chunk=1))
    assert last == Report(**REPORT)
    assert all(type(partial) is dict and is_prefix(partial, REPORT) for partial in partials)
    assert {"title": "上"} in partials and partials[-1] == REPORT


def test_list_streams_without_wrapper():
    model = ScriptedModel([{"action": "final_list", "arguments": {"value": [100, 200, 300]}}], chunk=1)
    assert list(duly.stream(list[int], "text", model=model)) == [
        [],
        [100],
        [100, 200],
        [100, 200, 300],
        [100, 200, 300],
    ]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(REPORT),
        f'<think>{{"title": "draft"}}</think>```json\n{json.dumps(REPORT)}\n```',
        json.dumps({"action": "final_Report", "arguments": REPORT}),
    ],
)
def test_value_in_text_streams_without_envelope(text):
    model = ScriptedModel([Reply(Message("assistant", text), in_text=True)], chunk=2)
    *partials, last = duly.stream(Report, "text", model=model)
    assert last == Report(**REPORT)
    assert len(partials) > 5 and all(is_prefix(partial, REPORT) for partial in partials)


def test_truncated_stream_raises_rejected():
    message = Message("assistant", calls=(Call("1", "final_Report", '{"title": "a", "scores": [19'),))
    seen = []
    with pytest.raises(duly.Rejected, match="cut_off"):
        seen.extend(duly.stream(Report, "x", model=ScriptedModel([Reply(message, finish="length")]), retries=0))
    assert seen[-1] == {"title": "a", "scores": []}


def test_invalid_stream_is_retried():
    model = ScriptedModel([{"action": "final_Report", "arguments": {"title": "no scores"}}, CALL])
    assert list(duly.stream(Report, "text", model=model))[-1] == Report(**REPORT)


class StreamTrackingModel(ScriptedModel):
    is_open = False

    async def respond(self, io, request):
        self.is_open = True
        try:
            async for chunk in super().respond(io, request):
                yield chunk
        finally:
            self.is_open = False


def test_closing_iterator_closes_reply():
    model = StreamTrackingModel([CALL, CALL])
    values = duly.stream(Report, "text", model=model)
    next(values)
    assert model.is_open
    values.close()
    assert not model.is_open

    async def main():
        async with aclosing(duly.astream(Report, "text", model=model)) as values:
            await anext(values)
            assert model.is_open
        assert not model.is_open

    asyncio.run(main())
