"""Error codes and coercion, which are the same for a declared tool and for a dict tool with its schema."""

import copy
import enum
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from duly import ActionSpace, Rejected
from duly.actions import SchemaAction
from duly.core.serialization import decode_json, format_json
from tests.validation.helpers import get_problems, get_rejection_codes, make_declared_action, make_typed_action


@pytest.fixture(params=["declared", "dict"])
def convert_action(request):
    return lambda action: action if request.param == "declared" else SchemaAction(action.name, "", action.schema)


@make_declared_action
def refund(
    order_id: Annotated[str, Field(pattern=r"^order_\d+$")],
    amount: Annotated[Decimal, Field(gt=0, decimal_places=2)],
    currency: Literal["CNY", "USD"],
    reason: str,
): ...


class Level(enum.IntEnum):
    LOW = 1


class Item(BaseModel):
    sku: str
    quantity: int = 1


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    breed: str
    tricks: list[str] = []


class Tree(BaseModel):
    size: int
    children: list[Tree] = []


TAGGED = Annotated[Cat | Dog, Field(discriminator="kind")]


def test_errors_are_in_field_order(convert_action):
    arguments = {"note": "", "currency": "EUR", "amount": -5, "order_id": "1024"}
    assert get_rejection_codes(convert_action(refund), arguments) == [
        "invalid_order_id",
        "invalid_amount",
        "unsupported_currency",
        "missing_reason",
        "unexpected_note",
    ]


def test_message_states_the_expected_value(convert_action):
    found = get_problems(
        convert_action(refund), {"order_id": "1", "amount": True, "currency": 5, "reason": "", "why": ""}
    )
    assert r"^order_\d+$" in found[0].message
    assert found[1].message == "`amount` must be a number."
    assert found[2].message == '`currency` must be "CNY" or "USD".'
    assert "`reason`" in found[3].message


def test_nested_error_has_the_innermost_name_and_the_whole_path(convert_action):
    items = [{"sku": "a"}, {"quantity": "many", "colour": "red"}, 5]
    assert [(p.code, p.path) for p in get_problems(convert_action(make_typed_action(list[Item])), {"x": items})] == [
        ("missing_sku", "x.1.sku"),
        ("invalid_quantity", "x.1.quantity"),
        ("unexpected_colour", "x.1.colour"),
        ("invalid_x", "x.2"),
    ]


@pytest.mark.parametrize("union", [Cat | Dog, Cat | Dog | None, int | Cat | Dog])
def test_error_in_a_union_names_the_nearest_branch(convert_action, union):
    (problem,) = get_problems(
        convert_action(make_typed_action(union)), {"x": {"kind": "dog", "breed": "pug", "tricks": [3]}}
    )
    assert (problem.code, problem.path) == ("invalid_tricks", "x.tricks.0")
    assert "`Dog`" in problem.message


@pytest.mark.parametrize("union", [Cat | Dog, TAGGED])
def test_discriminator_selects_the_union_branch(convert_action, union):
    action = convert_action(make_typed_action(union))
    assert get_rejection_codes(action, {"x": {"kind": "dog", "lives": 9}}) == ["missing_breed", "unexpected_lives"]
    assert get_rejection_codes(action, {"x": {"lives": 9}}) == ["missing_kind"]
    (problem,) = get_problems(action, {"x": {"kind": "eel"}})
    assert (problem.code, problem.message) == ("unsupported_kind", '`x.kind` must be "cat" or "dog".')


def test_type_mismatch_in_a_union_lists_every_branch(convert_action):
    assert [p.message for p in get_problems(convert_action(make_typed_action(int | list[int])), {"x": "a"})] == [
        "`x` must be an integer or an array."
    ]
    assert get_rejection_codes(convert_action(make_typed_action(Literal["a", "b"] | None)), {"x": "c"}) == [
        "unsupported_x"
    ]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, "3", 3),
        (int, 3.0, 3),
        (int, "-3.0", -3),
        (int, "12345678901234567890123", 12345678901234567890123),
        (float, "19.5", 19.5),
        (bool, "false", False),
        (Literal[1, 2], "2", 2),
        (int | None, "3", 3),
        (int | Literal["auto"], "3", 3),
        (list[int], '[1, "2", 3.0]', [1, 2, 3]),
        (dict[str, bool], '{"a": "true"}', {"a": True}),
        (int | str, "3", "3"),
        (str | list[int], "[1]", "[1]"),
        (Any, "3", "3"),
    ],
)
def test_lossless_conversion_is_applied(convert_action, annotation, value, expected):
    assert repr(convert_action(make_typed_action(annotation)).validate({"x": value})["x"]) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *[
            (annotation, True)
            for annotation in (int, float, Decimal, str, Literal[1], Literal[1, "a"], Level, int | None)
        ],
        *[
            (annotation, text)
            for annotation in (int, float, Decimal, Level)
            for text in ("1,000", "1_0", " 1", "01", "+1", "１")
        ],
        *[(annotation, text) for annotation in (float, Decimal) for text in ("NaN", "Infinity", "", "1e9999", "1.\n")],
        *[(annotation, value) for annotation in (bool, Literal[True]) for value in (1, 1.0, "1", "yes", "on")],
        *[
            (annotation, value)
            for annotation in (date, datetime, time, timedelta, UUID)
            for value in (0, 86400, "86400")
        ],
        (int, 2.5),
        (int, "3.0000000000000000000001"),
        (int, Decimal("3.0000000000000000000001")),
        (str, 100),
        (Literal["USD"], "usd"),
        (datetime, "2030-01-31"),
        (date, "2030-01-31T00:00:00"),
        (list[int], 1),
        (list[int], "[1, 2"),
        (list[float], "[NaN]"),
        (list[str], '["\\ud800"]'),
        (dict[str, int], '{"a": 1, "a": 2}'),
        (list[list[Literal[0, 1]]], [[True]]),
        (dict[str, Item], {"a": {"sku": "s", "quantity": True}}),
        (int, None),
    ],
)
def test_lossy_or_ambiguous_conversion_is_rejected(convert_action, annotation, value):
    assert len(get_rejection_codes(convert_action(make_typed_action(annotation)), {"x": value})) == 1


def test_null_for_an_optional_field_means_absent(convert_action):
    action = convert_action(make_typed_action(list[Item], default=[]))
    assert action.validate({"x": None}) == action.validate({})
    assert action.validate({"x": [{"sku": "a", "quantity": None}]}) == action.validate({"x": [{"sku": "a"}]})
    assert convert_action(make_typed_action(int | None, default=5)).validate({"x": None}) == {"x": None}


def test_coercion_follows_the_branch_that_the_tag_names(convert_action):
    action = convert_action(make_typed_action(list[Cat | Dog]))
    valid = action.validate({"x": [{"kind": "cat", "lives": "9"}, {"kind": "dog", "breed": "9", "tricks": "[]"}]})
    assert action.dump_arguments(valid) == {
        "x": [{"kind": "cat", "lives": 9}, {"kind": "dog", "breed": "9", "tricks": []}]
    }


def test_coercion_can_be_turned_off(convert_action):
    assert get_rejection_codes(convert_action(make_typed_action(int)), {"x": "3"}, coerce=False) == ["invalid_x"]
    assert get_rejection_codes(convert_action(make_typed_action(int, default=1)), {"x": None}, coerce=False) == [
        "invalid_x"
    ]


def test_decimal_keeps_every_digit_from_the_text(convert_action):
    space = ActionSpace([convert_action(make_typed_action(Decimal))])
    for amount in ("0.1000000000000000000000000000000001", '"0.1000000000000000000000000000000001"'):
        (decision,) = space.decide(f'{{"action": "t", "arguments": {{"x": {amount}}}}}')
        assert decision.arguments["x"] == Decimal(amount.strip('"'))


@pytest.mark.parametrize(
    "annotation",
    [int, date, UUID, Literal["a"], Annotated[str, Field(pattern="^a$", max_length=3)], TAGGED, Cat | Dog, list[int]],
)
@pytest.mark.parametrize("value", ["zz-secret", ["zz-secret"], {"kind": "zz-secret"}])
def test_message_never_repeats_the_value(convert_action, annotation, value):
    assert "z" not in " ".join(
        p.message for p in get_problems(convert_action(make_typed_action(annotation)), {"x": value})
    )


def make_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def make_circular_dict():
    value = {}
    value["again"] = value
    return value


NON_JSON_VALUES = [
    float("nan"),
    float("-inf"),
    Decimal("sNaN"),
    Decimal("1e999999999"),
    "\ud800",
    {"\udfff": 1},
    object(),
    print,
]
NON_JSON_VALUES += [
    10**5000,
    make_nested_list(5000),
    make_circular_dict(),
    iter([1]),
    b"\xff",
    {object(): 1},
    (float("nan"),),
]


@pytest.mark.parametrize("annotation", [Any, str, float, Decimal, list[Any], dict[str, Any]])
@pytest.mark.parametrize("index", range(len(NON_JSON_VALUES)))
def test_non_json_value_in_a_proposal_is_rejected(convert_action, annotation, index):
    for problem in get_problems(convert_action(make_typed_action(annotation)), {"x": NON_JSON_VALUES[index]}):
        assert len(str(problem).encode()) < 500


@pytest.mark.parametrize("arguments", [None, "x", [1], 5, {1: 2}])
def test_arguments_must_be_an_object(convert_action, arguments):
    assert get_rejection_codes(convert_action(make_typed_action(int)), arguments) == ["invalid_arguments"]


def test_error_at_maximum_depth_is_reported(convert_action):
    tree = {"size": "none"}
    for _ in range(98):
        tree = {"size": "1", "children": [tree]}
    assert get_rejection_codes(convert_action(make_typed_action(Tree)), {"x": tree}) == ["invalid_size"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["1", "true", "[]", "cat", "dog", "1.5"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["kind", "lives", "breed", "sku", "size", "children", "7", "[key]"]), inner)
    ),
    max_leaves=8,
)
SHAPES = [Tree, TAGGED, list[Cat | Dog | int], dict[str, Item | bool], Decimal | None, tuple[int, Any], Level | str]
ACTIONS = [make_typed_action(shape) for shape in SHAPES]
ACTIONS += [SchemaAction("t", "", action.schema) for action in ACTIONS]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(JSON)
def test_any_json_is_rejected_or_round_trips_without_mutation(value):
    before = repr(copy.deepcopy(value))
    for action in ACTIONS:
        try:
            valid = action.validate({"x": value})
        except Rejected as rejected:
            assert rejected.errors
        else:
            stored = decode_json(format_json(action.dump_arguments(valid)))
            assert action.validate(stored, coerce=False) == valid
        assert repr(value) == before


class Negation(BaseModel):
    operand: Negation | Square | int
    operator: Literal["-"]


class Square(BaseModel):
    operand: Negation | Square | int
    operator: Literal["²"]


def make_expression(leaf, depth, **tag):
    for _ in range(depth):
        leaf = {"operand": leaf, **tag}
    return {"x": leaf}


def test_recursive_union_does_not_double_its_work_at_each_level(convert_action):
    action = convert_action(make_typed_action(Negation | Square))
    assert action.dump_arguments(action.validate(make_expression("1", 60, operator="²"))) == make_expression(
        1, 60, operator="²"
    )
    assert get_rejection_codes(action, make_expression("one", 5, operator="²")) == ["invalid_operand"]
    assert get_rejection_codes(action, make_expression("one", 60, operator="²"))
    assert get_rejection_codes(action, make_expression(1, 60)) == ["invalid_arguments"]
