"""Translation of schemas to each provider's dialect."""

from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

import duly
from duly.actions import OutputAction, SchemaAction
from duly.actions.dialects import DIALECTS, translate, translate_all
from duly.actions.types import make_sent_name
from duly.core.serialization import format_json
from tests.validation.helpers import (
    get_rejection_codes,
    load_real_schemas,
    make_declared_action,
    make_object_schema,
    make_schema_action,
    make_typed_action,
)
from tests.validation.provider_rules import (
    check_translation,
    count_anthropic_usage,
    fill_required_with_null,
    is_valid_value,
)

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class Directory(BaseModel):
    """A directory."""

    name: str
    size: int = 0
    parent: Directory | None = Field(None, description="Its parent.")


class Chain(BaseModel):
    next: Chain | None


@make_declared_action
def refund(
    order_id: Annotated[str, Field(pattern=r"^order_\d+$", max_length=20)],
    amount: Annotated[Decimal, Field(gt=0)],
    currency: Literal["CNY", "USD"] = "CNY",
    reason: str | None = None,
): ...


def round_trips(action, dialect, arguments):
    """Return whether a model that is constrained to the translation can produce `arguments`."""
    translated = translate(action, dialect)
    names = {original: name for name, original in translated.arguments.items()}
    reply = fill_required_with_null(
        {names.get(name, name): value for name, value in arguments.items()}, translated.schema, translated.schema
    )
    return (
        is_valid_value(reply, translated.schema, translated.schema)
        and (reply if translated.is_identity else translated.restore(reply)) == arguments
    )


def make_tool(schema):
    return SchemaAction("t", "", schema)


def make_branch(tag, **fields):
    return make_object_schema({"kind": {"const": tag}, **fields}, ["kind"], additionalProperties=False)


STRICT_PROVIDERS = {"openai", "anthropic"}
CASES = {
    "optional fields": (refund, {"order_id": "order_1", "amount": 1.5, "reason": None}, STRICT_PROVIDERS),
    "no arguments": (make_tool({"type": "object", "properties": {}}), {}, STRICT_PROVIDERS),
    "a union at the root": (
        make_tool({"oneOf": [make_branch("a", n=INTEGER), make_branch("b", n=STRING, s=STRING)]}),
        {"kind": "a", "n": 1},
        STRICT_PROVIDERS,
    ),
    "oneOf": (
        make_schema_action({"oneOf": [make_branch("a", n=INTEGER), make_branch("b", s=STRING)]}),
        {"x": {"kind": "b"}},
        STRICT_PROVIDERS,
    ),
    "open branches": (
        make_schema_action(
            {
                "anyOf": [
                    make_object_schema({"k": STRING, "a": STRING}, ["k"]),
                    make_object_schema({"k": STRING, "b": STRING}, ["k"]),
                ]
            }
        ),
        {"x": {"k": ""}},
        STRICT_PROVIDERS,
    ),
    "allOf": (
        make_schema_action({"allOf": [make_object_schema({"a": INTEGER}), make_object_schema({"b": STRING})]}),
        {"x": {"a": 1, "b": ""}},
        STRICT_PROVIDERS,
    ),
    "a $ref with siblings": (
        make_schema_action({"$ref": "#/$defs/n", "maximum": 5}, **{"$defs": {"n": INTEGER}}),
        {"x": 5},
        STRICT_PROVIDERS,
    ),
    "a tuple": (make_typed_action(tuple[int, str]), {"x": [1, "a"]}, STRICT_PROVIDERS),
    "odd options": (make_schema_action({"enum": ['6" nail', True, 1.5, None]}), {"x": '6" nail'}, STRICT_PROVIDERS),
    "look-ahead": (
        make_schema_action({"type": "string", "pattern": "^(?!x)", "format": "iri"}),
        {"x": "a:b"},
        STRICT_PROVIDERS,
    ),
    "odd argument names": (
        make_tool(make_object_schema({"$top": INTEGER, "@top": INTEGER, "城市": STRING})),
        {"$top": 1, "@top": 2, "城市": ""},
        STRICT_PROVIDERS,
    ),
    "recursion": (OutputAction("t", Directory), {"name": "a", "parent": {"name": "b", "parent": None}}, {"openai"}),
    "required recursion": (OutputAction("t", Chain), {"next": {"next": None}}, {"openai"}),
    "null that is not absence": (
        make_schema_action({"type": ["string", "null"]}, required=[], additionalProperties=False),
        {},
        {"anthropic"},
    ),
    "a map": (make_typed_action(dict[str, int]), {"x": {"a": 1}}, set()),
    "keys by pattern": (
        make_schema_action({"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False}),
        {"x": {"ab": 1}},
        set(),
    ),
    "a free-form object": (make_schema_action({"type": "object"}), {"x": {"a": [1]}}, set()),
    "any value": (make_typed_action(list[Any]), {"x": [1, {"a": None}]}, set()),
    "conditional fields": (
        make_tool(make_object_schema({"a": STRING}, **{"if": {}, "then": make_object_schema({"b": STRING})})),
        {"a": "", "b": ""},
        set(),
    ),
    "many options": (make_schema_action({"enum": list(range(1001))}), {"x": 7}, {"anthropic"}),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("case", CASES)
def test_translation_is_valid_and_strict_where_possible(case, dialect):
    action, arguments, strict_for = CASES[case]
    before = format_json(action.schema)
    translated = translate(action, dialect)
    check_translation(dialect, translated)
    assert translated.strict == (dialect in {*strict_for, "grammar"})
    assert round_trips(action, dialect, arguments)
    assert format_json(action.schema) == before


@pytest.fixture(scope="module")
def real_schemas():
    return list(load_real_schemas())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_real_schemas_translate_and_their_instances_round_trip(real_schemas, dialect):
    results = []
    for action, tests in real_schemas:
        check_translation(dialect, translate(action, dialect))
        results += [round_trips(action, dialect, test["data"]) for test in tests if test["valid"]]
    print(f"{dialect}: {sum(results)} of {len(results)}")
    assert sum(results) >= 0.98 * len(results) > 0


def test_unsupported_constraint_is_described_and_still_enforced():
    translated = translate(refund, "anthropic").schema["properties"]
    assert translated["amount"] == {"type": "number", "description": "(exclusiveMinimum: 0)"}
    assert translated["order_id"] == {"type": "string", "pattern": r"^order_\d+$", "description": "(maxLength: 20)"}
    assert get_rejection_codes(refund, {"order_id": "order_1", "amount": 0}) == ["invalid_amount"]


def test_merged_union_describes_its_field_combinations():
    translated = translate(CASES["a union at the root"][0], "openai").schema
    assert translated["description"] == 'Give one of: {kind: "a", n?} | {kind: "b", n?, s?}.'


def test_restore_drops_only_placeholder_nulls():
    reply = {"order_id": None, "amount": "1", "currency": None, "reason": None, "other": None}
    restored = translate(refund, "openai").restore(reply)
    assert restored == {"order_id": None, "amount": "1", "reason": None, "other": None}
    assert "currency" in reply


def test_argument_given_under_both_its_names_is_not_merged():
    translated = translate(make_tool(make_object_schema({"$top": INTEGER})), "anthropic")
    (name,) = translated.schema["properties"]
    assert len(translated.restore({name: 1, "$top": 2})) == 2


@pytest.mark.parametrize(("optional", "strict"), [(0, 20), (5, 4)])
def test_one_request_stays_within_anthropics_budget(optional, strict):
    schema = make_object_schema({"id": STRING} | {f"o{n}": STRING for n in range(optional)}, ["id"])
    actions = [SchemaAction(f"t{n}", "", schema) for n in range(30)]
    translated = translate_all(actions, "anthropic")
    assert sum(translation.strict for translation in translated) == strict
    assert sum(count_anthropic_usage(translation.schema)[0] for translation in translated if translation.strict) <= 24
    assert translate_all(actions[-1:], "anthropic")[0].strict


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reused_definitions_do_not_grow_exponentially(dialect):
    parts = {f"d{n}": make_object_schema({side: {"$ref": f"#/$defs/d{n + 1}"} for side in "lr"}) for n in range(40)}
    action = make_schema_action({"$ref": "#/$defs/d0"}, **{"$defs": {**parts, "d40": INTEGER}})
    assert len(format_json(translate(action, dialect).schema)) < 200_000


def test_distinct_names_stay_distinct_for_providers():
    names = ["天气", "订单", "a" * 70 + "1", "a" * 70 + "2", "3d", "-x", "a.b"]
    assert len({make_sent_name(name) for name in names}) == len(names)
    for name in names:
        check_translation("plain", translate(SchemaAction(name, "", make_object_schema({})), "plain"))


def test_titles_descriptions_and_examples_are_kept():
    levels = {"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "description": "High"}], "examples": [2]}
    translated = translate(make_schema_action(levels), "openai").schema["properties"]["x"]
    assert [branch["description"] for branch in translated["anyOf"]] == ["Low", "High"]
    assert translated["description"] == "(examples: [2])"


@pytest.mark.parametrize(
    ("pattern", "translated"),
    [
        (r"^a_\d+$", "^a_[0-9]+$"),
        (r"^[\d\.]\.\-\/$", r"^[0-9.]\.-/$"),
        (r"^\w$", None),
        (r"^[a\-z]$", None),
        ("a", None),
    ],
)
def test_grammar_gets_only_patterns_that_llama_cpp_compiles(pattern, translated):
    field = translate(make_schema_action({"type": "string", "pattern": pattern}), "grammar").schema["properties"]["x"]
    assert field.get("pattern") == translated
    assert translated or pattern in field["description"]


def test_write_tool_is_not_strict_where_strict_mode_would_erase_unset_fields():
    class Patch(BaseModel):
        email: str | None = None

    def update_user(patch: Patch, note: str | None = None) -> None:
        """Update a user."""

    def add_note(note: str | None = None) -> None:
        """Add a note."""

    translation = translate(duly.write(update_user).action, "openai")
    assert not translation.strict and translation.schema["properties"]["patch"]["required"] == []
    assert translate(duly.read(update_user).action, "openai").strict
    assert translate(duly.write(add_note).action, "openai").strict
    assert translate(duly.write(update_user).action, "anthropic").strict  # its strict mode keeps optional fields
