"""Requests and responses of every API, streamed or not, validated against the official SDKs' types."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel

import duly
from duly.actions import SchemaAction
from duly.models import Call, Media, Message, Model, Refusal, Usage
from tests.models.fake_apis import FAKE_APIS, SIGNATURE, ReplySpec
from tests.models.helpers import FACTORIAL, WEATHER, make_action
from tests.models.sdk_types import find_type_errors
from tests.support.provider_server import MockResponse, make_sse_response

TOOLS = [WEATHER, FACTORIAL]
PARIS = ("call_1", "get_weather", '{"city": "Paris"}')
FIVE = ("call_2", "math_factorial", '{"n": 5}')
PNG = Media.from_bytes(b"\x89PNG\r\n\x1a\nimage")
PDF = Media.from_bytes(b"%PDF-1.7 document", "invoice.pdf")


class ApiHarness:
    def __init__(self, name, server):
        self.fake_api, self.server = FAKE_APIS[name], server
        self.fake_api.type_errors.clear()
        self.model = self.make_model()

    def make_model(self, **options):
        return Model(
            self.fake_api.model,
            base_url=self.server.url + "/v1" * ("OPENAI" in self.fake_api.variable),
            api_key="key-of-the-test",
            **options,
        )

    def set_responses(self, *replies):
        self.server.set_responses(*map(self.fake_api.make_handler, replies))

    @property
    def last_request(self):
        return self.server.received[-1]


@pytest.fixture
def apis(server):
    yield {name: ApiHarness(name, server) for name in FAKE_APIS}
    assert [type_error for fake_api in FAKE_APIS.values() for type_error in fake_api.type_errors] == []


@pytest.fixture(params=FAKE_APIS)
def api(request, apis):
    return apis[request.param]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def make_history(reply):
    results = [Message("tool", f"result of {call.id}", call_id=call.id, name=call.name) for call in reply.message.calls]
    return [Message("user", "Hi"), reply.message, *results]


@pytest.mark.parametrize("fake_api", FAKE_APIS.values(), ids=FAKE_APIS)
def test_type_checker_rejects_invalid_request(fake_api):
    assert any(
        "surprise" in type_error
        for type_error in find_type_errors({"model": "m", "surprise": 1}, fake_api.request_type)
    )
    assert any(
        "tools[0]" in type_error for type_error in find_type_errors({"model": "m", "tools": [7]}, fake_api.request_type)
    )


def test_reply_has_text_calls_declared_names_and_usage(api, call_sync_or_async, stream):
    api.set_responses(ReplySpec("One moment, 请稍等.", (PARIS, FIVE)))
    reply = call_sync_or_async(api.model, "Hi", TOOLS, instructions="Be brief.", stream=stream)
    assert reply.message == Message(
        "assistant", "One moment, 请稍等.", (Call(*PARIS), Call("call_2", "math.factorial", FIVE[2]))
    )
    usage = Usage(100, 30, 60, 10, cache_write_tokens=5 if api.fake_api is FAKE_APIS["anthropic"] else 0)
    assert (reply.usage, reply.cut_off, reply.in_text) == (usage, False, False)
    assert api.last_request.path == api.fake_api.path
    assert b"Be brief." in api.last_request.raw and b"math.factorial" not in api.last_request.raw
    shown = [
        call_sync_or_async.get_streamed_text(),
        call_sync_or_async.get_streamed_text(0),
        call_sync_or_async.get_streamed_text(1),
    ]
    assert shown == (["One moment, 请稍等.", PARIS[2], FIVE[2]] if stream else ["", "", ""])
    assert {delta.name for delta in call_sync_or_async.deltas if delta.call == 1} <= {"math.factorial"}


def test_token_limit_marks_reply_as_cut_off(api, call_model, stream):
    api.set_responses(ReplySpec(calls=(PARIS,), has_reasoning=True, finish="length"))
    reply = call_model(api.model, "Hi", TOOLS, stream=stream)
    assert (reply.finish, reply.message.original) == ("length", None)


@pytest.mark.parametrize("then", ["end", "drop"])
def test_stream_without_final_event_is_interrupted(api, call_sync_or_async, then):
    complete = api.fake_api.make_handler(ReplySpec(calls=(PARIS,)))
    last = 1 if api.fake_api is FAKE_APIS["responses"] or api.fake_api is FAKE_APIS["gemini"] else 2
    api.server.set_responses(lambda received: MockResponse(chunks=complete(received).chunks[:-last], then=then))
    reply = call_sync_or_async(api.model, "Hi", TOOLS, stream=True)
    assert (reply.finish, reply.message.calls, len(api.server.received)) == ("interrupted", (Call(*PARIS),), 1)


def test_final_event_ends_stream_that_server_keeps_open(api, call_sync_or_async):
    complete = api.fake_api.make_handler(ReplySpec("Hello."))
    done = [b"data: [DONE]\n\n"] if api.fake_api is FAKE_APIS["chat"] else []
    api.server.set_responses(lambda received: MockResponse(chunks=complete(received).chunks + done, then="hang"))
    reply = call_sync_or_async(api.model, stream=True)
    assert (reply.message.text, reply.finish, reply.usage.output_tokens) == ("Hello.", "stop", 30)
    assert api.server.client_disconnected.wait(10)


def test_refusal_raises_refusal_error(api, call_model, stream):
    api.set_responses(ReplySpec(finish="refusal"))
    with pytest.raises(Refusal):
        call_model(api.model, stream=stream)
    assert len(api.server.received) == 1


def test_reasoning_is_sent_back_unchanged_after_json_round_trip(api, call_model, stream):
    spec = ReplySpec("Checking.", (PARIS,), has_reasoning=True)
    api.set_responses(spec)
    history = make_history(call_model(api.model, "Hi", TOOLS, stream=stream))
    call_model(api.model, history, TOOLS)
    call_model(
        api.model, [Message.from_json(item) for item in json.loads(json.dumps([m.to_json() for m in history]))], TOOLS
    )
    direct, restored = api.server.received[1:]
    assert direct.raw == restored.raw
    complete, sent = api.fake_api.build_response(spec), direct.body.get("messages") or direct.body["input"]
    if "choices" in complete:
        assert sent[1] == complete["choices"][0]["message"]
    elif "content" in complete:
        assert sent[1]["content"] == complete["content"]
    else:
        assert sent[1:-1] == (complete.get("output") or complete["steps"])


@pytest.mark.parametrize("second", FAKE_APIS)
def test_signatures_are_not_sent_to_another_provider(api, apis, second, call_model):
    api.set_responses(ReplySpec("Checking.", (PARIS, FIVE), has_reasoning=True))
    history = make_history(call_model(api.model, "Hi", TOOLS))
    apis[second].set_responses(ReplySpec("Sunny."))
    assert call_model(apis[second].model, history, TOOLS).message.text == "Sunny."
    sent = api.last_request.raw.decode()
    assert (SIGNATURE in sent) == (apis[second] is api)
    assert sent.count('"call_1"') == sent.count('"call_2"') == 2
    assert all(
        expected_text in sent for expected_text in ("Checking.", "Paris", "result of call_1", "result of call_2")
    )


def test_missing_and_duplicate_call_ids_are_replaced(api, call_model, stream):
    api.set_responses(ReplySpec(calls=(PARIS, PARIS, ("", *FIVE[1:])), has_reasoning=True))
    history = make_history(call_model(api.model, "Hi", TOOLS, stream=stream))
    history += make_history(call_model(api.model, history, TOOLS, stream=stream))[1:]
    ids = [call.id for message in history for call in message.calls]
    assert ids[0] == "call_1" and all(ids) and len(set(ids)) == 6
    call_model(api.model, history, TOOLS)
    assert [api.last_request.raw.count(f'"{id}"'.encode()) for id in ids] == [2] * 6


def test_arguments_keep_precision_and_duplicate_keys(api, call_model):
    arguments = '{"n": 0.10000000000000000000001, "n": 2}'
    body = json.dumps(api.fake_api.build_response(ReplySpec(calls=(("c", "math_factorial", '{"n": 777}'),))))
    body = body.replace('{"n": 777}', arguments).replace(json.dumps('{"n": 777}'), json.dumps(arguments))
    api.server.set_responses(MockResponse(body.encode()))
    assert call_model(api.model, "Hi", TOOLS).message.calls[0].arguments == arguments


def test_arguments_are_restored_to_original_schema(apis, call_model, stream):
    schema = {"type": "object", "properties": {"sum": {"type": "number"}, "note": {"type": "string"}}}
    pay = SchemaAction("pay", "", schema | {"required": ["sum"], "additionalProperties": False})
    apis["chat"].set_responses(ReplySpec(calls=(("c", "pay", '{"sum": 0.10000000000000000000001, "note": null}'),)))
    [call] = call_model(apis["chat"].model, "Hi", [pay], stream=stream).message.calls
    assert apis["chat"].last_request.body["tools"][0]["function"]["strict"] is True
    assert json.loads(call.arguments, parse_float=Decimal) == {"sum": Decimal("0.10000000000000000000001")}


def test_media_is_sent_inline_or_by_url(api, call_model):
    api.set_responses(ReplySpec("A cat."))
    linked = [Media.from_url("https://example.com/cat.png"), Media.from_url("https://example.com/a.pdf?v=1")]
    linked = linked[:1] if api.fake_api is FAKE_APIS["chat"] else linked
    call_model(api.model, [Message("user", ("What is this?", PNG, PDF, *linked))])
    for expected_text in (PNG.base64, PDF.base64, "image/png", "application/pdf", *(media.url for media in linked)):
        assert expected_text.encode() in api.last_request.raw


def test_malformed_history_produces_valid_request(api, call_model):
    api.set_responses(ReplySpec("Fine."))
    history = [
        Message("user", "a file named \udcff"),
        Message("assistant", "", (Call("functions.get_weather:0" * 4, "get weather!", '{"city": "Par'),)),
        Message("tool", "", call_id="functions.get_weather:0" * 4, name="get weather!", is_error=True),
        Message("system", "A summary of earlier turns."),
        Message("assistant", ""),
        Message("user", "Well?"),
    ]
    call_model(api.model, history, TOOLS)
    assert api.last_request.raw.count(b"A summary") == 1
    assert b"Par" not in api.last_request.raw and b"get weather!" not in api.last_request.raw


def test_options_map_to_api_fields(api, call_model):
    api.set_responses(ReplySpec("Fine."))
    call_model(
        api.make_model(max_tokens=321, reasoning_effort="low", headers={"X-Team": "shop"}), "Hi", TOOLS, required=True
    )
    assert b":321" in api.last_request.raw and b'"low"' in api.last_request.raw
    assert api.last_request.headers["X-Team"] == "shop"
    header = {"anthropic/m": "x-api-key", FAKE_APIS["gemini"].model: "x-goog-api-key"}.get(
        api.fake_api.model, "Authorization"
    )
    assert [name for name, value in api.last_request.headers.items() if "key-of-the-test" in value] == [header]


def test_extra_body_merges_objects_and_removes_none(apis, call_model):
    api = apis["gemini"]
    api.set_responses(ReplySpec("Fine."))
    call_model(api.make_model(temperature=0, extra_body={"generation_config": {"seed": 7}, "store": None}))
    assert api.last_request.body["generation_config"] == {"temperature": 0, "seed": 7}
    assert "store" not in api.last_request.body


def test_anthropic_single_required_action_uses_output_format(apis, call_model, stream):
    api = apis["anthropic"]
    api.set_responses(ReplySpec('{"city": "Paris"}', has_reasoning=True), ReplySpec(calls=(PARIS,)))
    reply = call_model(api.model, "Hi", [WEATHER], required=True, stream=stream)
    assert [(call.name, call.arguments) for call in reply.message.calls] == [PARIS[1:]]
    assert (reply.message.text, call_model.get_streamed_text(0)) == ("", PARIS[2] if stream else "")
    assert api.last_request.body["output_config"]["format"]["schema"]["required"] == ["city"]
    call_model(api.model, make_history(reply), [WEATHER], required=True)
    assert [block["type"] for turn in api.last_request.body["messages"] for block in turn["content"]] == [
        "text",
        "tool_use",
        "tool_result",
    ]
    assert api.last_request.body["tools"] and not any("tool_choice" in sent.body for sent in api.server.received)


def test_anthropic_groups_results_and_limits_strict_tools(apis, call_model):
    api = apis["anthropic"]
    api.set_responses(ReplySpec(calls=(PARIS, FIVE)))
    call_model(
        api.model, make_history(call_model(api.model, "Hi", TOOLS)), [make_action(f"tool_{n}") for n in range(30)]
    )
    assert [len(turn["content"]) for turn in api.last_request.body["messages"]] == [1, 2, 2]
    assert sum(tool.get("strict", False) for tool in api.last_request.body["tools"]) == 20


@pytest.mark.parametrize("reason", ["schema_enforcement_failed", "pause_turn"])
def test_anthropic_unfinished_stop_reason_is_cut_off(apis, call_model, reason):
    apis["anthropic"].set_responses(ReplySpec(calls=(PARIS,), finish=reason))
    assert call_model(apis["anthropic"].model, "Hi", TOOLS).cut_off


def test_colliding_action_names_are_rejected(api, call_model):
    with pytest.raises(ValueError, match="math_factorial"):
        call_model(api.model, "Hi", [FACTORIAL, make_action("math_factorial")])
    assert api.server.received == []


def test_surrogate_pair_split_between_events_is_joined(api, call_model):
    # The fakes send five characters per event. The text has a split pair, an intact pair, and an escaped backslash.
    text, arguments = "1234\ud83d\ude00 \ud83d\ude00\\ud83d", '{"city": "Oslo\ud83c\udf27"}'
    events = api.fake_api.build_events(ReplySpec(text, (("call_1", "get_weather", arguments),)))
    api.server.set_responses(make_sse_response(*map(json.dumps, events)))
    message = call_model(api.model, "Hi", TOOLS, stream=True).message
    assert message.text == call_model.get_streamed_text() == "1234😀 😀\\ud83d"
    assert message.calls[0].arguments == call_model.get_streamed_text(0) == '{"city": "Oslo🌧"}'


MEDIA_HISTORY = [
    Message("user", "Hi"),
    Message("assistant", "", (Call(*PARIS), Call(*FIVE))),
    Message("tool", ("A map.", PNG, PDF), call_id="call_1", name="get_weather"),
    Message("tool", "120", call_id="call_2", name="math.factorial"),
]


@pytest.mark.parametrize(
    ("name", "key", "part_types"),
    [
        ("responses", "output", ["input_text", "input_image", "input_file"]),
        ("anthropic", "content", ["text", "image", "document"]),
        ("gemini", "result", ["text", "image", "document"]),
    ],
)
def test_tool_media_is_sent_inside_tool_result(apis, call_model, name, key, part_types):
    api = apis[name]
    api.set_responses(ReplySpec("Sunny."))
    call_model(api.model, MEDIA_HISTORY, TOOLS)
    media_result, text_result = (
        api.last_request.body.get("input") or api.last_request.body["messages"][-1]["content"]
    )[-2:]
    assert [part["type"] for part in media_result[key]] == part_types
    assert PNG.base64 in json.dumps(media_result[key][1])
    assert text_result[key] == "120"


@pytest.mark.parametrize(
    ("options", "roles"),
    [({}, ["user", "assistant", "tool", "tool", "user"]), ({"tool_calling": False}, ["user", "assistant", "user"])],
)
def test_chat_sends_tool_media_in_user_message_after_all_results(apis, call_model, options, roles):
    api = apis["chat"]
    api.set_responses(ReplySpec("Sunny."))
    call_model(api.make_model(**options), MEDIA_HISTORY, TOOLS)
    messages = [message for message in api.last_request.body["messages"] if message["role"] != "system"]
    assert [message["role"] for message in messages] == roles
    assert {"type": "image_url", "image_url": {"url": PNG.url}} in messages[-1]["content"]
    assert api.last_request.raw.count(b"A map.") == api.last_request.raw.count(PDF.base64.encode()) == 1


class CustomerPatch(BaseModel):
    name: str | None = None
    email: str | None = None


def test_write_tool_may_omit_nullable_field(api):
    row = {"name": "Ann", "email": "ann@example.com"}

    @duly.write
    def update_customer(patch: CustomerPatch) -> None:
        row.update(patch.model_dump(exclude_unset=True))

    api.set_responses(ReplySpec(calls=(("c", "update_customer", '{"patch": {"name": "Bo"}}'),)), ReplySpec("Done."))
    duly.Agent(api.model, tools=[update_customer]).run("Rename her to Bo.")
    tool = api.last_request.body["tools"][0]
    function = tool.get("function", tool)
    assert not (function.get("parameters") or function["input_schema"])["properties"]["patch"].get("required")
    assert function.get("strict", False) == (api.fake_api is FAKE_APIS["anthropic"])
    assert row == {"name": "Bo", "email": "ann@example.com"}
