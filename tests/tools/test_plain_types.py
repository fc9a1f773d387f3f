"""The fast paths for plain annotations and plain results agree with pydantic."""

import json
from datetime import UTC, timedelta, timezone
from inspect import Parameter as SignatureParameter
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from duly.actions import Parameter, TypedAction
from duly.actions.typed.adapter import StrictAdapter
from duly.actions.types import make_typed_dict
from duly.core.results import ResultSerializer, encode_plain_result
from duly.tools.signatures import have_exact_type

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
LITERALS = st.one_of(
    st.lists(options, min_size=1, max_size=3).map(lambda values: Literal[*values])
    for options in (st.text(max_size=2), st.integers(), st.sampled_from(["a", 1, True, None]))
)
ANNOTATIONS = st.recursive(
    st.sampled_from([str, int, float, bool, Any, list, dict, int | str]) | LITERALS,
    lambda inner: st.one_of(
        inner.map(wrap)
        for wrap in (
            lambda item: list[item],
            lambda item: dict[str, item],
            lambda item: item | None,
            lambda item: None | item,
            lambda item: Annotated[item, "A note."],
        )
    ),
    max_leaves=4,
)
PARAMETERS = st.builds(
    Parameter, ANNOTATIONS, st.just(SignatureParameter.empty) | SCALARS, st.sampled_from(["", " The text.\n"])
)


def make_values(leaves):
    keys = st.text(max_size=2) | st.integers(0, 3)
    return st.recursive(
        leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner), max_leaves=6
    )


@settings(max_examples=300, deadline=None)
@given(st.dictionaries(st.sampled_from(["b", "a", "title", "default", "properties", "_x"]), PARAMETERS, max_size=3))
def test_schema_equals_that_of_pydantic_including_key_order(parameters):
    expected = StrictAdapter(make_typed_dict("act", parameters), closed=True).schema
    del expected["title"]
    action = TypedAction("act", "", parameters)

    assert action.schema == expected
    if not parameters.keys() & {"default", "properties"}:  # pydantic mistakes these for keywords, and skips sorting
        assert json.dumps(action.schema) == json.dumps(expected)
    assert action.fields == tuple(parameters)


@settings(max_examples=300, deadline=None)
@given(ANNOTATIONS, make_values(SCALARS))
def test_result_skips_validation_only_if_pydantic_would_not_change_it(annotation, value):
    if have_exact_type([value], annotation):
        assert repr(TypeAdapter(annotation).validate_python(value)) == repr(value)


@pytest.mark.parametrize("value", [[{"a": True}], [{1: 1}], [{"a": 1}, None], ({"a": 1},), [{"a": 1}, {"a": "1"}]])
def test_one_inexact_item_requires_validation(value):
    assert have_exact_type([[{"a": 1}]], list[dict[str, int]])
    assert not have_exact_type([value], list[dict[str, int]])


DATETIMES = st.datetimes(timezones=st.sampled_from([None, UTC, timezone(timedelta(hours=-3, minutes=-30))]))


@settings(max_examples=300, deadline=None)
@given(make_values(SCALARS | st.binary(max_size=2) | st.decimals() | st.dates() | DATETIMES | st.timedeltas()))
def test_plain_encoding_equals_the_general_one(value):
    scan = encode_plain_result(value)

    assert json.loads(ResultSerializer().to_text(value, scan)) == json.loads(ResultSerializer().to_text(value))
    assert ResultSerializer().to_values(value, scan) == ResultSerializer().to_values(value)
