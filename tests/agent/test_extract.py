import asyncio
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import AliasChoices, BaseModel, Field, ValidationInfo, field_validator

import duly
from duly.agent import Quote
from duly.models import Call, Media, Message, Reply
from duly.testing import ScriptedModel


class User(BaseModel):
    name: str
    age: Annotated[int, Field(ge=0)]


@dataclass
class Point:
    x: int


class Colour(Enum):
    RED = "red"


JOHN = {"name": "John", "age": 25}


def make_output_call(arguments):
    """Return a scripted reply that calls the request's only action."""
    return lambda request: {"action": request.actions[0].name, "arguments": arguments}


@pytest.mark.parametrize(
    ("shape", "arguments", "value"),
    [
        (User, JOHN, User(**JOHN)),
        (Point, {"x": 1}, Point(1)),
        (list[User], {"value": [JOHN]}, [User(**JOHN)]),
        (User | None, {"value": None}, None),
        (User | Point, {"value": {"x": 2}}, Point(2)),
        (Colour, {"value": "red"}, Colour.RED),
        (Literal["a", "b"], {"value": "b"}, "b"),
        (str, {"value": "text"}, "text"),
        (bool, {"value": False}, False),
        (Decimal, '{"value": 0.10000000000000000001}', Decimal("0.10000000000000000001")),
        (Annotated[int, Field(gt=0), {"unhashable": []}], {"value": 3}, 3),
        ({"type": "object", "properties": {"n": {"type": "integer"}}}, {"n": 1}, {"n": 1}),
        ({"type": "array", "items": {"type": "integer"}}, {"value": [1]}, [1]),
    ],
)
def test_each_shape_returns_its_value(shape, arguments, value):
    assert duly.extract(shape, "text", model=ScriptedModel([make_output_call(arguments)])) == value


def test_request_has_one_required_action_and_instructions():
    model = ScriptedModel([make_output_call(JOHN)])
    duly.extract(User, "John is 25", model=model, instructions="Be exact.")
    [request] = model.requests
    assert [action.name for action in request.actions] == ["final_User"]
    assert (request.required, request.instructions) == (True, "Be exact.")
    assert [message.text for message in request.messages] == ["John is 25"]


def test_retry_includes_every_error():
    model = ScriptedModel([make_output_call({"age": -1}), make_output_call(JOHN)])
    result = duly.extract(User, "John is 25", model=model, details=True)
    feedback = model.requests[1].messages[-1]
    assert feedback.role == "tool" and "missing_name" in feedback.text and "invalid_age" in feedback.text
    assert result.value == User(**JOHN)
    assert [len(attempt.errors) for attempt in result.attempts] == [2, 0]
    assert result.usage.requests == 2 and result.usage.total_tokens > 0


@pytest.mark.parametrize("retries", [0, 2, 5])
def test_rejection_lists_every_attempt(retries):
    model = ScriptedModel([make_output_call({"name": "John"})] * 9)
    with pytest.raises(duly.Rejected) as caught:
        duly.extract(User, "John", model=model, retries=retries)
    assert len(model.requests) == len(caught.value.attempts) == retries + 1
    assert (caught.value.layer, [error.code for error in caught.value.errors]) == ("schema", ["missing_age"])
    assert caught.value.attempts[0].text == '{"name":"John"}'


@pytest.mark.parametrize("finish", ["length", "interrupted"])
def test_truncated_reply_is_never_accepted(finish):
    complete_json = '{"name": "John", "age": 2}'
    messages = [
        Message("assistant", calls=(Call("1", "final_User", complete_json),)),
        Message("assistant", complete_json),
    ]
    model = ScriptedModel([Reply(message, finish=finish) for message in messages])
    with pytest.raises(duly.Rejected, match="cut_off"):
        duly.extract(User, "John is 25", model=model, retries=1)
    assert not any(message.calls for message in model.requests[1].messages)


@pytest.mark.parametrize(
    ("shape", "text", "value"),
    [
        (User, '{"name": "John", "age": 25}', User(**JOHN)),
        (User, '<think>{"name": "Jo"}</think>\n```json\n{"name": "John", "age": 25}\n```', User(**JOHN)),
        (User, '<tool_call>{"name": "final_User", "arguments": {"name": "John", "age": 25}}</tool_call>', User(**JOHN)),
        (User, '{"action": "final_User", "arguments": {"name": "John", "age": 25}}', User(**JOHN)),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (User | None, "null", None),
    ],
)
def test_value_in_text_is_accepted(shape, text, value):
    assert duly.extract(shape, "text", model=ScriptedModel([text])) == value


@pytest.mark.parametrize(
    "reply",
    [
        "John is 25.",
        "",
        '{"name": "John", "age": 25',
        '{"name": "John", "age": 25, "age": 52}',
        {"action": "other", "arguments": JOHN},
        [{"action": "final_User", "arguments": JOHN}, {"action": "final_User", "arguments": JOHN | {"age": 52}}],
        [{"action": "final_User", "arguments": JOHN}, {"action": "other"}],
    ],
)
def test_ambiguous_or_missing_value_is_rejected(reply):
    with pytest.raises(duly.Rejected) as caught:
        duly.extract(User, "text", model=ScriptedModel([reply]), retries=0)
    assert caught.value.errors


def test_context_reaches_validators_unchanged():
    class Pick(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        def check_allowed(cls, name, info: ValidationInfo):
            if name not in info.context:
                raise ValueError("not on the list")
            return name

    model = ScriptedModel([make_output_call({"name": "x"}), make_output_call({"name": "y"})])
    assert duly.extract(Pick, "text", model=model, context=["y"]).name == "y"
    assert "not on the list" in model.requests[1].messages[-1].text


class Claim(BaseModel):
    evidence: Quote


def test_quote_must_occur_in_source():
    quotes = ["It was shipped", "It was shipped", " ", "parcel never came"]
    model = ScriptedModel([make_output_call({"evidence": quote}) for quote in quotes])
    source = [
        {"role": "system", "content": "It was shipped"},
        {"role": "user", "content": "The parcel\r\n never came."},
    ]
    assert duly.extract(Claim, source, model=model, retries=3).evidence == "parcel never came"
    assert Claim(evidence="read back later").evidence == "read back later"


def test_texts_and_images_form_one_message():
    image = Media.from_bytes(b"\x89PNG\r\n")
    model = ScriptedModel([make_output_call(JOHN)])
    duly.extract(User, ["Who is this?", image], model=model)
    assert [message.parts for message in model.requests[0].messages] == [("Who is this?", image)]


@pytest.mark.parametrize("source", [b"bytes", None, 7, [], [{"role": "wizard"}]])
def test_invalid_source_is_rejected_before_request(source):
    model = ScriptedModel([])
    with pytest.raises((TypeError, ValueError)):
        duly.extract(User, source, model=model)
    assert not model.requests


def test_mutated_schema_is_not_served_from_cache():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    duly.extract(schema, "text", model=ScriptedModel([make_output_call({"n": 1})]))
    schema["properties"]["n"]["minimum"] = 5
    with pytest.raises(duly.Rejected):
        duly.extract(schema, "text", model=ScriptedModel([make_output_call({"n": 1})]), retries=0)


def test_output_action_is_cached():
    model = ScriptedModel([make_output_call({"value": []})] * 2)
    for _ in range(2):
        duly.extract(list[User], "text", model=model)
    assert model.requests[0].actions[0] is model.requests[1].actions[0]


def test_sync_and_async_forms_work_inside_event_loop():
    async def main():
        model = ScriptedModel([make_output_call({}), make_output_call(JOHN), make_output_call(JOHN)])
        return await duly.aextract(User, "text", model=model), duly.extract(User, "text", model=model)

    assert asyncio.run(main()) == (User(**JOHN), User(**JOHN))


def test_extract_loads_no_runtime_ledger_or_asyncio():
    program = (
        "import sys, duly; from duly.testing import ScriptedModel;"
        "assert duly.extract(int, 'x', model=ScriptedModel(['3'])) == 3;"
        "print([m for m in ('duly.runtime', 'duly.ledger', 'duly.tools', 'asyncio', 'sqlite3') if m in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


class Contact(BaseModel):
    name: str | None = Field(None, validation_alias=AliasChoices("name", "called"))


@dataclass
class Card:
    name: Annotated[str | None, Field(validation_alias=AliasChoices("name", "called"))] = None


class Entry(TypedDict, total=False):
    name: str


@pytest.mark.parametrize("shape", [Contact, Card, Entry, Contact | None])
@pytest.mark.parametrize("reply", ['{"properties": {"name": "Jo"}}', '{"error": "I cannot."}'])
def test_object_without_any_known_field_is_rejected(shape, reply):
    result = duly.extract(shape, "Jo", model=ScriptedModel([reply, '{"name": "Jo", "age": 3}']), details=True)
    assert "'Jo'" in repr(result.value)
    assert "none of the fields" in result.attempts[0].errors[0].message


@pytest.mark.parametrize(("reply", "name"), [("{}", None), ('{"name": null}', None), ('{"called": "Jo"}', "Jo")])
@pytest.mark.parametrize("shape", [Contact, Card | None])
def test_empty_object_and_field_alias_are_accepted(shape, reply, name):
    assert duly.extract(shape, "text", model=ScriptedModel([reply])).name == name


def test_call_with_wrong_name_is_not_read_as_value():
    model = ScriptedModel(['{"name": "Contact", "arguments": {"name": "Jo"}}', '{"name": "Jo"}'])
    assert duly.extract(Contact, "Jo", model=model).name == "Jo"
    assert "final_Contact" in model.requests[1].messages[-1].text


@pytest.mark.parametrize("shape", [User(**JOHN), "Person", [User], {"name": "string"}, {"name": "u", "schema": {}}])
def test_invalid_shape_is_rejected_before_request(shape):
    with pytest.raises((TypeError, ValueError), match="A shape is a type"):
        duly.extract(shape, "text", model=ScriptedModel([]))


def test_token_limit_is_named_in_exception_note():
    with pytest.raises(duly.Rejected, match="max_tokens"):
        duly.extract(User, "text", model=ScriptedModel([Reply(Message("assistant", "{"), finish="length")]), retries=0)
