"""Each provider's documented schema rules, stated independently of duly's dialect definitions."""

import re

import jsonschema_rs

STRUCTURE = {"type", "description", "properties", "required", "additionalProperties", "items", "enum", "anyOf"}
STRUCTURE |= {"$ref", "$defs"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}


def iter_children(node):
    yield from node.get("properties", {}).values()
    yield from node.get("anyOf", ())
    yield from node.get("prefixItems", ())
    yield from (node[key] for key in ("items", "additionalProperties") if isinstance(node.get(key), dict))


def iter_nodes(node):
    yield node
    for child in (*iter_children(node), *node.get("$defs", {}).values()):
        yield from iter_nodes(child)


def resolve_reference(node, root):
    return root["$defs"][node["$ref"].removeprefix("#/$defs/")] if "$ref" in node else node


def has_cycle(root, get_children=iter_children):
    def reaches_cycle(node, seen):
        if "$ref" in node:
            return node["$ref"] in seen or reaches_cycle(resolve_reference(node, root), {*seen, node["$ref"]})
        return any(reaches_cycle(child, seen) for child in get_children(node))

    return any(reaches_cycle({"$ref": f"#/$defs/{name}"}, set()) for name in root.get("$defs", ()))


def check_common_rules(schema):
    assert jsonschema_rs.meta.is_valid(schema)
    for node in iter_nodes(schema):
        assert "$ref" not in node or (len(node) == 1 and resolve_reference(node, schema))
        assert set(node.get("required", ())) <= set(node.get("properties", ()))
        assert node.get("type") != "array" or "items" in node


def check_root(schema):
    assert schema["type"] == "object" and "properties" in schema
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}


def check_strict(node, keywords, formats):
    assert node.keys() <= STRUCTURE | keywords
    assert len(node.keys() & {"type", "anyOf", "$ref"}) == 1
    assert node.get("format", "date") in formats
    assert not re.search(r"\(\?<?[=!]|\\[1-9bB]", node.get("pattern", ""))
    assert not any(isinstance(option, list | dict) for option in node.get("enum", ()))
    assert node.get("type") != "object" or node["additionalProperties"] is False


def check_openai(schema, strict):
    check_root(schema)
    if not strict:
        return
    for node in iter_nodes(schema):
        check_strict(node, BOUNDS | {"pattern", "format", "minItems", "maxItems"}, FORMATS)
        assert node.get("required", []) == list(node.get("properties", ()))
        assert not re.search('["\n]', "".join(map(str, [*node.get("enum", ()), *node.get("properties", ())])))

    def measure_depth(node):
        return ("properties" in node) + max(map(measure_depth, iter_children(node)), default=0)

    assert max(map(measure_depth, [schema, *schema.get("$defs", {}).values()])) <= 10
    assert sum(len(node.get("properties", ())) for node in iter_nodes(schema)) <= 5000
    assert sum(len(node.get("enum", ())) for node in iter_nodes(schema)) <= 1000


def count_anthropic_usage(schema):
    fields = [(name, field, node) for node in iter_nodes(schema) for name, field in node.get("properties", {}).items()]
    return sum(name not in node["required"] for name, _, node in fields), sum("anyOf" in f for _, f, _ in fields)


def check_anthropic(schema, strict):
    check_root(schema)
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema["properties"])
    if not strict:
        return
    for node in iter_nodes(schema):
        check_strict(node, {"pattern", "format", "minItems", "default"}, FORMATS | {"uri"})
        assert node.get("minItems", 0) in (0, 1)
    optional, unions = count_anthropic_usage(schema)
    assert optional <= 24 and unions <= 16
    assert not has_cycle(schema)


def check_gemini(schema, strict):
    check_root(schema)
    for node in iter_nodes(schema):
        assert node.keys() <= STRUCTURE | {"format", "prefixItems", "minItems", "maxItems", "minimum", "maximum"}
        assert all(type(option) in (str, int, float) for option in node.get("enum", ()))

    def get_required_children(node):
        if "properties" in node:
            return [node["properties"][name] for name in node["required"]]
        return iter_children(node)

    assert not has_cycle(schema, get_required_children)


def check_llama_patterns(schema):
    for pattern in (node["pattern"] for node in iter_nodes(schema) if "pattern" in node):
        assert re.fullmatch(r"\^.*\$", pattern) and not re.search(r"\\[a-zA-Z/-]", pattern)


def check_plain(schema, strict):
    check_root(schema)
    assert not strict
    check_llama_patterns(schema)


def check_grammar(schema, strict):
    """Compile the schema with llguidance, the compiler that mistralrs uses."""
    from llguidance import LLMatcher

    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)) == ""
    check_llama_patterns(schema)


CHECKS = {
    "openai": check_openai,
    "anthropic": check_anthropic,
    "gemini": check_gemini,
    "plain": check_plain,
    "grammar": check_grammar,
}


def check_translation(dialect, translation):
    assert re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}", translation.name)
    check_common_rules(translation.schema)
    CHECKS[dialect](translation.schema, translation.strict)


def is_valid_value(value, node, root):
    return jsonschema_rs.is_valid({**node, "$defs": root.get("$defs", {})}, value, validate_formats=True)


def fill_required_with_null(value, node, root):
    """Return `value` as a model constrained to `node` must write it: with null for each absent required field."""
    node = resolve_reference(node, root)
    if "anyOf" in node:
        attempts = ((fill_required_with_null(value, branch, root), branch) for branch in node["anyOf"])
        return next((attempt for attempt, branch in attempts if is_valid_value(attempt, branch, root)), value)
    if isinstance(value, list) and "items" in node and "prefixItems" not in node:
        return [fill_required_with_null(item, node["items"], root) for item in value]
    if isinstance(value, dict) and "properties" in node:
        present = {
            name: fill_required_with_null(item, node["properties"].get(name, {}), root) for name, item in value.items()
        }
        return dict.fromkeys(node["required"]) | present
    return value
