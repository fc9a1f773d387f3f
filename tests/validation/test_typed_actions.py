"""Typed actions and outputs: strict validation, JSON Schema generation, and dumps that validate again."""

import dataclasses
import enum
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from duly import Rejected
from duly.actions import OutputAction, Parameter, TypedAction
from duly.core.serialization import decode_json, format_json
from tests.validation.helpers import get_problems, get_rejection_codes, make_object_schema, make_typed_action


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int = 0


class Span(NamedTuple):
    start: date
    days: int


class Mail(TypedDict):
    sender: Annotated[str, Field(alias="from")]


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    pair: tuple[int, Point]

    @pydantic.model_validator(mode="before")
    @classmethod
    def pass_through(cls, fields):
        return fields


class CustomSerializers(BaseModel):
    hidden: int = Field(exclude=True)
    price: Decimal = Field(serialization_alias="cost")

    @pydantic.field_serializer("price")
    def round_price(self, price):
        return f"${price:.0f}"

    @pydantic.computed_field
    def double(self) -> int:
        return 2 * self.hidden


class CustomInit(BaseModel):
    count: int

    def __init__(self, **fields):
        super().__init__(**fields)
        self.count += 0


class Node(BaseModel):
    """A node."""

    name: str
    next: Node | None = None


ID = "123e4567-e89b-12d3-a456-426614174000"
LONG_DECIMAL = Decimal("0.1234567890123456789012345678901234567891")


@pytest.mark.parametrize(
    ("annotation", "json_value", "expected"),
    [
        (Decimal, 19.99, Decimal("19.99")),
        (Decimal, LONG_DECIMAL, LONG_DECIMAL),
        (Decimal | str, 1.5, Decimal("1.5")),
        (dict[str, Any], {"a": LONG_DECIMAL}, {"a": LONG_DECIMAL}),
        (date, "2030-01-31", date(2030, 1, 31)),
        (datetime, "2030-01-31T09:30:00Z", datetime(2030, 1, 31, 9, 30, tzinfo=UTC)),
        (time, "09:30", time(9, 30)),
        (timedelta, "PT90M", timedelta(minutes=90)),
        (UUID, ID, UUID(ID)),
        (Path, "a/b", Path("a/b")),
        (IPv4Address, "192.0.2.1", IPv4Address("192.0.2.1")),
        (pydantic.HttpUrl, "https://example.com/", pydantic.HttpUrl("https://example.com/")),
        (Fraction, "1/3", Fraction(1, 3)),
        (bytes, "abc", b"abc"),
        (pydantic.Base64Bytes, "/w==", b"\xff"),
        (Colour, "red", Colour.RED),
        (Colour, 1, Colour.ONE),
        (Literal[Colour.RED], "red", Colour.RED),
        (Access, 3, Access.READ | Access.WRITE),
        (Point, {"x": 1}, Point(1)),
        (Span, ["2030-01-31", 2], Span(date(2030, 1, 31), 2)),
        (Mail, {"from": "a"}, {"sender": "a"}),
        (set[int] | str, "ab", "ab"),
        (frozenset[Point], [{"x": 2}, {"x": 1}], frozenset([Point(1), Point(2)])),
        (deque[int], [1], deque([1])),
        (Sequence[date], ["2030-01-31"], [date(2030, 1, 31)]),
        (Iterable[int], [1], [1]),
        (dict[int, date], {"7": "2030-01-31"}, {7: date(2030, 1, 31)}),
        (dict[Colour, bool], {"red": True, "1": False}, {Colour.RED: True, Colour.ONE: False}),
        (StrictModel, {"day": "2030-01-31", "pair": [1, {"x": 2}]}, None),
        (CustomSerializers, {"hidden": 1, "price": 1.25}, CustomSerializers(hidden=1, price=Decimal("1.25"))),
        (CustomInit, {"count": 1}, CustomInit(count=1)),
        (Node, {"name": "a", "next": {"name": "b"}}, Node(name="a", next=Node(name="b"))),
    ],
)
def test_json_validates_to_typed_values_and_round_trips(annotation, json_value, expected):
    action = make_typed_action(annotation)
    valid = action.validate({"x": json_value}, coerce=False)
    assert expected is None or (valid["x"] == expected and type(valid["x"]) is type(expected))
    assert action.validate(decode_json(format_json(action.dump_arguments(valid))), coerce=False) == valid
    assert annotation is pydantic.Base64Bytes or action.validate(valid, coerce=False) == valid


@pytest.mark.parametrize(
    ("annotation", "json_value"),
    [
        (Colour, True),
        (Access, True),
        (Fraction, True),
        (complex, True),
        (IPv4Address, 7),
        (pydantic.IPvAnyAddress, True),
        (CustomInit, {"count": True}),
        (Point, {"x": True}),
        (Span, [0, 1]),
        (Iterable[int], ["a"]),
        (Sequence[int], [True]),
        (dict[int, int], {"01": 1}),
        (float, Decimal("1e999")),
        (Annotated[Decimal, Field(decimal_places=2)], Decimal("1.0000000000000000000000000000001")),
    ],
)
def test_lax_conversions_are_rejected(annotation, json_value):
    assert len(get_rejection_codes(make_typed_action(annotation), {"x": json_value})) == 1


def test_user_model_keeps_its_own_lax_validator():
    get_rejection_codes(make_typed_action(Node), {"x": {"name": "a", "other": 1}})
    assert Node.model_validate({"name": b"a", "other": 1}).name == "a"


def test_equal_values_have_identical_dumps():
    action = TypedAction("t", "", {"amount": Parameter(Decimal), "tags": Parameter(set[int])})
    calls = [(199, [8, 0]), (199.0, [0, 8]), ("199.00", [0, 8]), (Decimal("1.99E2"), {8, 0})]
    records = {format_json(action.dump_arguments(action.validate({"amount": a, "tags": t}))) for a, t in calls}
    assert records == {'{"amount":199,"tags":[0,8]}'}


@pytest.mark.parametrize("first", [Field(), AfterValidator(abs)])
def test_decimal_schema_is_a_number_with_bounds(first):
    amount = Annotated[Decimal, first, Field(gt=0, le=Decimal("99.5"), decimal_places=2, description="In yuan.")]
    assert make_typed_action(amount, default=Decimal("1.50")).schema["properties"]["x"] == {
        "type": "number",
        "exclusiveMinimum": 0,
        "maximum": 99.5,
        "default": 1.5,
        "description": "In yuan. At most 2 decimal places.",
    }


@pytest.mark.parametrize("name", ["schema", "json", "model_config", "_x", "__x__", "copy", "type", "ref", "城市"])
def test_parameter_may_have_any_name(name):
    action = TypedAction("t", "", {name: Parameter(int), "other": Parameter(Node | None, None)})
    assert action.fields == (name, "other")
    assert action.dump_arguments(action.validate({name: "1"})) == {name: 1, "other": None}
    assert get_rejection_codes(action, {}) == [f"missing_{name}"]


def test_alias_is_in_the_schema_and_name_is_in_the_arguments():
    action = TypedAction("t", "", {"sender": Parameter(int, Field(alias="from"))})
    assert action.fields == ("from",)
    assert action.validate({"from": "1"}) == {"sender": 1}
    assert get_rejection_codes(action, {}) == ["missing_from"]
    assert get_rejection_codes(action, {"from": 1, "sender": 2}) == ["unexpected_sender"]


def test_annotation_description_overrides_docstring():
    parameters = {
        "a": Parameter(Annotated[int, Field(description="Own.")], description="Docstring."),
        "b": Parameter(Annotated[int, Field(gt=0)], description="Docstring."),
        "c": Parameter(Annotated[int, "Bare."]),
    }
    properties = TypedAction("t", "", parameters).schema["properties"]
    assert [part["description"] for part in properties.values()] == ["Own.", "Docstring.", "Bare."]


def test_defaults_are_copied_and_validate_again():
    parameters = {
        "tags": Parameter(list[str], []),
        "key": Parameter(UUID, Field(default_factory=uuid4)),
        "limit": Parameter(int, None),
        "note": Parameter(Annotated[str, Field(min_length=1)], ""),
    }
    action = TypedAction("t", "", parameters)
    first = action.validate({})
    assert action.validate(action.dump_arguments(first), coerce=False) == first
    first["tags"].append("mine")
    second = action.validate({})
    assert second["tags"] == [] and second["key"] != first["key"]


@pytest.mark.parametrize(("extra", "expected"), [("allow", {"a": 1, "b": 2}), ("ignore", {"a": 1})])
def test_nested_model_keeps_its_extra_setting(extra, expected):
    action = make_typed_action(pydantic.create_model("M", a=int, __config__={"extra": extra}))
    assert action.dump_arguments(action.validate({"x": {"a": 1, "b": 2}})) == {"x": expected}


def test_validator_runs_once_with_the_context():
    validated_names = []

    def check_customer(name, info):
        validated_names.append(name)
        if name not in info.context:
            raise ValueError("no such customer")
        return name

    action = make_typed_action(Annotated[str, AfterValidator(check_customer)])
    action.validate({"x": "ann"}, context={"ann"})
    with pytest.raises(Rejected, match="invalid_x: `x` is not valid: no such customer"):
        action.validate({"x": "bob"}, context={"ann"})
    assert validated_names == ["ann", "bob"]


def test_validator_cannot_mutate_the_input_or_the_coercion_retry():
    def rename_field(fields):
        fields["x"] = fields.pop("old")
        return fields

    action = TypedAction(
        "t", "", {"a": Parameter(Annotated[Point, BeforeValidator(rename_field)]), "b": Parameter(int)}
    )
    arguments = {"a": {"old": 1}, "b": "2"}
    assert action.validate(arguments) == {"a": Point(1), "b": 2}
    assert arguments == {"a": {"old": 1}, "b": "2"}


def test_validator_exception_rejects_the_call_and_is_only_logged(caplog):
    (problem,) = get_problems(
        make_typed_action(Annotated[str, AfterValidator(lambda _: {}["db-password"])]), {"x": "a"}
    )
    assert "db-password" not in problem.message
    assert "db-password" in caplog.text


def test_non_json_parameter_is_rejected_at_declaration():
    with pytest.raises(TypeError, match=r"Popen.*ctx\.deps"):
        make_typed_action(subprocess.Popen)


@pytest.mark.parametrize(
    ("shape", "text", "answer"),
    [
        (Node, '{"name": "a", "remark": "dropped"}', Node(name="a")),
        (Point, '{"x": "1"}', Point(1)),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (make_object_schema({"a": {"type": "integer"}}), '{"a": "1"}', {"a": 1}),
    ],
)
def test_object_output_is_not_wrapped(shape, text, answer):
    action = OutputAction("final", shape)
    assert not action.is_wrapped and action.schema["type"] == "object"
    assert action.parse_value(text) == action.extract_value(action.validate(decode_json(text))) == answer


@pytest.mark.parametrize(
    ("shape", "text", "answer"),
    [
        (int, "3", 3),
        (Decimal, str(LONG_DECIMAL), LONG_DECIMAL),
        (Colour, '"red"', Colour.RED),
        (Node | None, "null", None),
        (list[Node], '[{"name": "a", "remark": 1}]', [Node(name="a")]),
        (list[Point], '[{"x": 1, "remark": 1}]', [Point(1)]),
        (pydantic.RootModel[list[int]], "[1]", pydantic.RootModel[list[int]]([1])),
        ({"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}}, '["1"]', [1]),
        ({"type": ["array", "integer"], "items": {"$ref": "#"}}, '[["1"]]', [[1]]),
    ],
)
def test_non_object_output_is_wrapped_as_value(shape, text, answer):
    action = OutputAction("final", shape)
    assert action.is_wrapped and action.fields == ("value",)
    assert action.parse_value(f'{{"value": {text}}}') == answer
    assert get_rejection_codes(action, {}) == ["missing_value"]


@pytest.mark.parametrize(
    "text", ['{"x": 1, "x": 2}', '{"x": 1', '{"x": NaN}', '{"x": true}', '{"x": 1, "z": "\\ud800"}']
)
def test_reading_an_output_applies_every_check(text):
    with pytest.raises(Rejected):
        OutputAction("final", Point).parse_value(text)


@pytest.mark.parametrize(
    ("shape", "unused_module"),
    [("list[int]", "jsonschema_rs"), ("{'type': 'array', 'items': {'type': 'integer'}}", "pydantic")],
)
def test_only_the_validator_in_use_is_imported(shape, unused_module):
    program = f"""
import sys
from duly.actions import OutputAction
from duly.actions.dialects import translate
action = OutputAction("final", {shape})
translate(action, "openai")
print(action.parse_value('{{"value": ["1"]}}'), "{unused_module}" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1] False\n"


def test_alias_that_collides_with_a_field_is_rejected_for_tools_only():
    swapped = pydantic.create_model("M", a=(int, Field(alias="b")), b=(int, Field(0, alias="c")))
    with pytest.raises(ValueError, match="alias of `a`"):
        make_typed_action(swapped)
    assert dict(OutputAction("final", swapped).parse_value('{"b": 1}')) == {"a": 1, "b": 0}


def test_nested_model_is_dumped_by_validation_alias():
    action = make_typed_action(pydantic.create_model("M", sender=(str, Field(alias="from"))))
    assert action.dump_arguments(action.validate({"x": {"from": "a"}})) == {"x": {"from": "a"}}


def test_literal_options_are_listed_as_json():
    (problem,) = get_problems(make_typed_action(Literal['6" nail', "it's", True, None]), {"x": "other"})
    assert problem.message == r"""`x` must be "6\" nail", "it's", true or null."""


def test_schema_error_is_located_in_the_schema_as_it_was_given():
    with pytest.raises(ValueError, match="at items/type,"):
        OutputAction("final", {"type": "array", "items": {"type": "Object"}})
