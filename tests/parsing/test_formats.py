"""Properties that hold in every format."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duly import Rejected
from duly.actions.parsing import get_visible_text, parse_arguments, parse_prompted_reply, parse_stray_calls
from duly.actions.parsing.common import parse_standard_json
from duly.actions.parsing.literals import LiteralReader
from tests.parsing.samples import SPACE, WRITERS, parse_calls, to_json, write_reply

every_format = pytest.mark.parametrize("format_name", WRITERS)
quick_settings = settings(max_examples=20, derandomize=True, deadline=None, database=None)

DELIMITERS = [
    *"\"'\\{}[](),:#\n“”，｝ ",
    *("```", "<think>", "</think>", "<tool_call>", "</tool_call>", "</function>", "[TOOL_CALLS]", "<|call|>", "//"),
    *("\nObservation: done", "\nAction: orders\n", "orders()", '{"action": "orders"}', "null", "12", "<|end|>"),
]
# Bare text cannot carry a final carriage return: before the closing tag's line feed it reads as a line's end.
texts = st.lists(st.sampled_from(DELIMITERS) | st.text(max_size=4), max_size=4).map(
    lambda parts: "".join(parts).rstrip("\r")
)
numbers = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(),
        "ratio": numbers,
        "flag": st.booleans(),
        "items": st.lists(values, max_size=2),
        "record": st.dictionaries(texts, values, max_size=2),
    },
)
CALLS = [("refund", {"order": "A-1", "amount": 199}), ("orders", {}), ("weather", {"city": "Oslo", "days": 12})]


def drop_untyped_values(format_name, arguments):
    """MiniMax-M3 writes no types at any depth, so it cannot carry a value that the schema leaves open."""
    is_lossy = format_name == "minimax m3"
    return {key: type(v)() if is_lossy and isinstance(v, list | dict) else v for key, v in arguments.items()}


@settings(quick_settings, max_examples=120)
@given(st.lists(st.tuples(st.just("store"), arguments), min_size=1, max_size=2))
def test_any_value_round_trips_in_every_format(calls):
    for format_name in WRITERS:
        expected = [(name, drop_untyped_values(format_name, arguments)) for name, arguments in calls]
        reply = write_reply(format_name, expected)
        if format_name == "python dict" and '"' in reply and re.search(r"\\[xU]", reply):
            continue  # outside a Python call, a double-quoted string has JSON's escapes only
        assert to_json(parse_calls(reply)) == to_json(expected), format_name


@every_format
@pytest.mark.parametrize("delimiter", DELIMITERS[14:])
def test_tag_or_fence_inside_a_string_is_data(format_name, delimiter):
    calls = [("say", {"text": f"a {delimiter} b"}), ("say", {"text": delimiter})]
    assert parse_calls(write_reply(format_name, calls)) == calls


def parse_prefixes(text):
    for end in range(len(text)):
        try:
            yield end, parse_calls(text[:end])
        except Rejected:
            continue


@every_format
def test_prefix_yields_only_complete_calls(format_name):
    text = write_reply(format_name, CALLS)
    for end, calls in parse_prefixes(text):
        assert calls == CALLS[: len(calls)], text[:end]
        if len(calls) < len(CALLS):  # the next call's arguments must not have started
            assert "Oslo" not in text[:end]


@quick_settings
@given(arguments, st.sampled_from(list(WRITERS)))
def test_no_prefix_yields_other_arguments(arguments, format_name):
    calls = [("store", drop_untyped_values(format_name, arguments))]
    text = write_reply(format_name, calls)
    for end, found in parse_prefixes(text):
        assert found == calls, text[:end]


@pytest.mark.parametrize(
    "format_name",
    [
        *("list", "python", "mistral old", "deepseek v3", "dsml", "minimax", "kimi", "llama 4"),
        *("kimi k3", "minimax m3", "apertus"),
    ],
)
def test_truncated_list_yields_no_calls(format_name):
    assert all(calls == CALLS for _, calls in parse_prefixes(write_reply(format_name, CALLS)))


@every_format
def test_surrounding_reasoning_and_prose_are_ignored(format_name):
    draft = write_reply(format_name, [("refund", {"order": "A-1", "amount": 1})]).replace("<|channel|>analysis", "")
    calls = write_reply(format_name, CALLS)
    text = f"<think>Perhaps\n{draft}\nNo.</think>It's {{late}}, so (briefly):\n{calls}\nThat's all."
    assert parse_calls(text) == CALLS
    assert parse_calls(text.removeprefix("<think>")) == CALLS
    assert parse_calls("\ufeff" + write_reply(format_name, CALLS).replace("\n", "\r\n")) == CALLS


@every_format
def test_draft_and_correction_are_ambiguous(format_name):
    draft, corrected = (
        write_reply(format_name, [("refund", {"order": "A-1", "amount": amount})]) for amount in (50, 35)
    )
    with pytest.raises(Rejected, match="ambiguous_calls"):
        parse_calls(f"{draft}\nSorry, I mean:\n{corrected}")
    assert parse_calls(f"{corrected}\nOnce more:\n{corrected}") == [("refund", {"order": "A-1", "amount": 35})]


@settings(quick_settings, max_examples=100)
@given(st.lists(values, max_size=3))
def test_native_and_the_lenient_reader_agree(value):
    assert repr(parse_standard_json(to_json(value))) == repr(LiteralReader(to_json(value)).read_value()) == repr(value)


@settings(quick_settings, max_examples=300)
@given(st.sampled_from(list(WRITERS)), st.integers(0, 300), st.integers(0, 9), texts)
def test_corrupted_text_raises_only_rejected(format_name, offset, deleted_count, inserted):
    original = write_reply(format_name, CALLS)
    text = original[:offset] + inserted + original[offset + deleted_count :]
    parsers = (
        parse_calls,
        get_visible_text,
        parse_arguments,
        lambda t: parse_stray_calls(t, SPACE.find),
        lambda t: parse_prompted_reply(t, SPACE.find),
    )
    for parser in parsers:
        try:
            parser(text)
        except Rejected as rejection:
            assert rejection.layer == "syntax" and rejection.errors[0].message
