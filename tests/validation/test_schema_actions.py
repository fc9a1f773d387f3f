"""Dict tools: JSON Schema drafts, references, errors and names."""

import http.server
import json
import threading
from decimal import Decimal

import pytest

from duly import ActionSpace, Proposal, Rejected
from tests.validation.helpers import (
    get_problems,
    get_rejection_codes,
    load_real_schemas,
    make_object_schema,
    make_schema_action,
    make_typed_action,
)

DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 6, 7)]
DRAFTS += [f"https://json-schema.org/draft/{year}/schema" for year in ("2019-09", "2020-12")]
INTEGER = {"type": "integer"}


@pytest.mark.parametrize("draft", [*DRAFTS, "https://json-schema.org/draft-07/schema"])
@pytest.mark.parametrize(
    ("name", "good"),
    [
        ("date", "2030-01-31"),
        ("email", "a@example.com"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
        ("duration", "P1D"),
    ],
)
def test_format_is_asserted_in_every_draft(draft, name, good):
    action = make_schema_action({"type": "string", "format": name}, **{"$schema": draft})
    assert action.validate({"x": good}) == {"x": good}
    assert get_rejection_codes(action, {"x": "soon"}) == ["invalid_x"]


def test_schema_without_a_draft_may_use_legacy_keywords():
    assert get_rejection_codes(make_schema_action({"minimum": 0, "exclusiveMinimum": True}), {"x": 0}) == ["invalid_x"]
    assert make_schema_action({"items": [INTEGER, {"type": "string"}]}).validate({"x": ["1", "2"]}) == {"x": [1, "2"]}


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({"$ref": "#/definitions/a~1b%20c"}, {"definitions": {"a/b c": INTEGER}}),
        ({"$ref": "#whole"}, {"$defs": {"n": {"$anchor": "whole", **INTEGER}}}),
        ({"$ref": "#whole"}, {"$schema": DRAFTS[0], "definitions": {"n": {"id": "#whole", **INTEGER}}}),
        ({"$ref": "n.json"}, {"$id": "https://example.com/t.json", "$defs": {"n": {"$id": "n.json", **INTEGER}}}),
        ({"$ref": "#/$defs/n"}, {"$id": "urn:example:t", "$defs": {"n": INTEGER}}),
        ({"$ref": "#/definitions/n", "type": "string"}, {"$schema": DRAFTS[2], "definitions": {"n": INTEGER}}),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, {}),
        ({"oneOf": [{"const": 3}, {"const": "three"}]}, {}),
        ({}, {"patternProperties": {"^\\p{L}$": INTEGER}}),
        ({}, {"allOf": [{"additionalProperties": INTEGER}]}),
    ],
)
def test_type_is_resolved_through_references_and_combinators(schema, keywords):
    assert make_schema_action(schema, **keywords).validate({"x": "3"}) == {"x": 3}


def test_fraction_is_validated_at_full_precision():
    action = make_schema_action({"type": "number", "maximum": 1, "multipleOf": 0.01})
    assert action.validate({"x": 0.07}) == {"x": 0.07}
    assert get_rejection_codes(action, {"x": Decimal("1.0000000000000000000001")}) == ["invalid_x"]


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"additionalProperties": False}, {"a": 1, "b": 2}, [("unexpected_a", "x.a"), ("unexpected_b", "x.b")]),
        ({"properties": {"a": False}}, {"a": 1}, [("unexpected_a", "x.a")]),
        ({"unevaluatedProperties": False}, {"a": 1}, [("unexpected_a", "x.a")]),
        ({"propertyNames": {"maxLength": 1}}, {"ab": 1}, [("unexpected_ab", "x.ab")]),
        ({"additionalProperties": INTEGER}, {"007": []}, [("invalid_007", "x.007")]),
        ({"additionalProperties": INTEGER}, {"7": [], "": []}, [("invalid_", "x."), ("invalid_7", "x.7")]),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1}, [("missing_b", "x.b")]),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1}, [("missing_b", "x.b")]),
        ({"oneOf": [INTEGER, {"minimum": 0}]}, 1, [("invalid_x", "x")]),
        ({"prefixItems": [INTEGER], "items": False}, [1, 2], [("invalid_x", "x.1")]),
        ({"enum": []}, 1, [("invalid_x", "x")]),
        ({"anyOf": [False, INTEGER]}, [], [("invalid_x", "x")]),
    ],
)
def test_each_kind_of_error_has_its_code(schema, value, expected):
    assert [(p.code, p.path) for p in get_problems(make_schema_action(schema), {"x": value})] == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "dict"},
        {"required": "x"},
        {"$ref": "#/nowhere"},
        {"pattern": "("},
        {"type": "string"},
        {"const": print},
        [],
    ],
)
def test_invalid_schema_raises_when_the_space_is_built(schema):
    with pytest.raises(ValueError, match=r"^search: "):
        ActionSpace([{"name": "search", "parameters": schema}])


def test_misspelled_type_error_lists_the_valid_types():
    with pytest.raises(ValueError, match='at properties/city/type, the types are "string", "integer"'):
        ActionSpace([{"name": "search", "parameters": {"properties": {"city": {"type": "String"}}}}])


def test_reference_to_another_document_is_never_fetched(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (tmp_path / "n.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for address in (f"http://127.0.0.1:{server.server_port}/n.json", (tmp_path / "n.json").as_uri()):
                with pytest.raises(ValueError, match=r"n\.json"):
                    make_schema_action({"$ref": address})
        finally:
            server.shutdown()
    assert requests == []


def test_decision_shares_nothing_with_its_proposal():
    arguments = {"x": [[1]]}
    make_schema_action({}).validate(arguments)["x"][0].append(2)
    assert arguments == {"x": [[1]]}


@pytest.mark.parametrize(
    "name", ["destroy_planet", "Math.factorial", "\ud800", "x" * 10_000, None, ["t"]], ids=range(6)
)
def test_unknown_action_error_lists_the_declared_actions(name):
    with pytest.raises(Rejected) as caught:
        ActionSpace([{"name": "math.factorial"}, make_typed_action(int)]).validate(Proposal(name, {}))
    (problem,) = caught.value.errors
    assert problem.code == "unknown_action"
    assert "math.factorial, t" in problem.message and len(problem.message.encode()) < 200


@pytest.mark.parametrize("name", ["math.factorial", "math_factorial", "functions.math_factorial"])
def test_action_is_found_by_its_provider_name(name):
    assert ActionSpace([{"name": "math.factorial"}]).validate(Proposal(name)).action == "math.factorial"


@pytest.mark.parametrize("names", [("a", "a"), ("a.b", "a_b"), ("a b", "a.b")])
def test_colliding_provider_names_raise(names):
    with pytest.raises(ValueError, match="Rename"):
        ActionSpace([{"name": name} for name in names])


def test_undeclared_function_error_gives_the_fix():
    with pytest.raises(TypeError, match=r"duly\.read\(get_rejection_codes\)"):
        ActionSpace([get_rejection_codes])


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "t", "input_schema": make_object_schema({"x": INTEGER})},
        {"name": "t", "inputSchema": make_object_schema({"x": INTEGER})},
        {"type": "function", "function": {"name": "t", "parameters": make_object_schema({"x": INTEGER})}},
    ],
)
def test_dict_tool_accepts_each_provider_layout(tool):
    assert ActionSpace([tool]).validate(Proposal("t", {"x": "1"})).arguments == {"x": 1}


def test_tool_without_a_schema_takes_no_arguments():
    assert get_rejection_codes(ActionSpace([{"name": "t", "paramters": {}}]).actions["t"], {"x": 1}) == ["unexpected_x"]


def test_one_bad_call_rejects_the_reply_and_every_error_is_listed():
    calls = [{"action": "t", "arguments": {"x": x}} for x in (1, "a")] + [{"action": "u", "arguments": {}}]
    with pytest.raises(Rejected) as caught:
        ActionSpace([make_typed_action(int)]).decide(json.dumps(calls))
    assert [(p.code, p.message[:6]) for p in caught.value.errors] == [
        ("invalid_x", "Call 2"),
        ("unknown_action", "Call 3"),
    ]


def test_real_schemas_match_their_labels_and_coercion_keeps_valid_values():
    agreed = []
    for action, tests in load_real_schemas():
        for test in tests:
            try:
                action.validate(test["data"], coerce=False)
            except Rejected as rejected:
                assert rejected.errors
                agreed.append(not test["valid"])
            else:
                assert action.validate(test["data"]) == test["data"]
                agreed.append(test["valid"])
    assert sum(agreed) >= 0.997 * len(agreed) > 0


def test_bare_properties_raise():
    with pytest.raises(ValueError, match="the fields go inside a schema"):
        ActionSpace([{"name": "f", "parameters": {"count": INTEGER}}])
    assert ActionSpace([{"name": "f", "parameters": {"additionalProperties": INTEGER}}]).decide("f(count=1)")


def test_hyphen_after_a_character_class_is_literal():
    schema = {"type": "string", "pattern": r"^[\w-.]+$"}
    action = make_schema_action(schema)
    assert action.validate({"x": "a-b.c"}) == {"x": "a-b.c"}
    assert get_rejection_codes(action, {"x": "a/b"}) == ["invalid_x"]
    assert schema["pattern"] == r"^[\w-.]+$"
