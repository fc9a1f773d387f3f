"""Builds actions and collects their validation errors."""

import gzip
import inspect
import json

import pytest

from duly import ActionSpace, Proposal, Rejected
from duly.actions import Parameter, SchemaAction, TypedAction
from tests.support.requirements import get_data_file


def make_declared_action(function):
    signature = inspect.signature(function).parameters
    return TypedAction(function.__name__, "", {n: Parameter(p.annotation, p.default) for n, p in signature.items()})


def make_typed_action(annotation, **default):
    """Return an action with the one parameter `x`."""
    return TypedAction("t", "", {"x": Parameter(annotation, **default)})


def make_object_schema(properties, required=None, **keywords):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, **keywords}


def make_schema_action(schema, **keywords):
    """Return a dict tool with the one argument `x`."""
    return SchemaAction("t", "", make_object_schema({"x": schema}, **keywords))


def get_problems(action, arguments, coerce=True):
    with pytest.raises(Rejected) as caught:
        ActionSpace([action], coerce=coerce).validate(Proposal(action.name, arguments))
    assert caught.value.layer == "schema"
    return caught.value.errors


def get_rejection_codes(action, arguments, coerce=True):
    return [problem.code for problem in get_problems(action, arguments, coerce)]


def load_real_schemas():
    with gzip.open(get_data_file("schemas.jsonl.gz"), "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if isinstance(row["schema"], dict) and row["schema"].get("type") == "object":
                yield SchemaAction("t", "", row["schema"]), [t for t in row["tests"] if isinstance(t["data"], dict)]
