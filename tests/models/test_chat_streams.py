"""Decoding of nonconforming Chat Completions streams, event framing, and errors within a stream."""

import json
import random

import pytest

from duly.models import ModelError, Refusal
from tests.models.helpers import WEATHER, make_action, make_chunk, make_completion
from tests.support.provider_server import MockResponse, make_sse_response
from tests.support.requirements import get_data_file

TOOLS = [WEATHER, make_action("get_time"), make_action("get_time_zone")]
WEATHER_NAME, TIME_NAME = "get_weather", "get_time"
ROME, OSLO = '{"city": "Rome"}', '{"city": "Oslo"}'
HEAD, END_ROME, END_OSLO = '{"city": ', '"Rome"}', '"Oslo"}'
ROME_CALL, BOTH_CALLS = [(WEATHER_NAME, ROME)], [(WEATHER_NAME, ROME), (WEATHER_NAME, OSLO)]

# Each fragment is (index, id, name, arguments).
IRREGULAR_STREAMS = {
    "interleaved": (
        [
            (0, "a", WEATHER_NAME, HEAD),
            (1, "b", WEATHER_NAME, HEAD),
            (0, None, None, END_ROME),
            (1, None, None, END_OSLO),
        ],
        BOTH_CALLS,
    ),
    "interleaved by id": (
        [
            (0, "a", WEATHER_NAME, ""),
            (0, "b", WEATHER_NAME, ""),
            (0, "a", None, ROME),
            (0, "b", None, HEAD),
            (0, "b", None, END_OSLO),
        ],
        BOTH_CALLS,
    ),
    "headers first": (
        [(0, "a", WEATHER_NAME, ""), (1, "b", WEATHER_NAME, ""), (0, None, None, ROME), (1, None, None, OSLO)],
        BOTH_CALLS,
    ),
    "arguments before header, beside an unfinished call": (
        [
            (0, "a", WEATHER_NAME, HEAD),
            (1, None, None, HEAD),
            (0, None, None, END_ROME),
            (1, "b", WEATHER_NAME, END_OSLO),
        ],
        BOTH_CALLS,
    ),
    "index always zero, after a call without parameters": (
        [(0, "a", TIME_NAME, ""), (0, "b", WEATHER_NAME, ""), (0, None, None, ROME)],
        [(TIME_NAME, ""), *ROME_CALL],
    ),
    "name after a new id": (
        [(0, "a", TIME_NAME, ""), (0, "b", None, ROME), (0, "b", WEATHER_NAME, "")],
        [(TIME_NAME, ""), *ROME_CALL],
    ),
    "index always zero": (
        [(0, "a", WEATHER_NAME, ROME), (0, "b", WEATHER_NAME, HEAD), (0, None, None, END_OSLO)],
        BOTH_CALLS,
    ),
    "index always zero, no ids": ([(0, "", WEATHER_NAME, ROME), (0, "", WEATHER_NAME, OSLO)], BOTH_CALLS),
    "no index and no id": (
        [(None, None, WEATHER_NAME, ROME), (None, None, WEATHER_NAME, ""), (None, None, None, OSLO)],
        BOTH_CALLS,
    ),
    "index from one": (
        [(1, "a", WEATHER_NAME, HEAD), (1, None, None, END_ROME), (3, "b", WEATHER_NAME, OSLO)],
        BOTH_CALLS,
    ),
    "index negative": ([(-1, "a", WEATHER_NAME, HEAD), (-1, None, None, END_ROME)], ROME_CALL),
    "index only at first": ([(0, "a", WEATHER_NAME, ""), (None, None, None, ROME)], ROME_CALL),
    "index only later": (
        [(None, "a", WEATHER_NAME, ""), (0, None, None, ROME), (None, "b", WEATHER_NAME, ""), (1, None, None, OSLO)],
        BOTH_CALLS,
    ),
    "index counts fragments": (
        [(0, "a", WEATHER_NAME, ""), (1, None, None, HEAD), (2, None, None, END_ROME)],
        ROME_CALL,
    ),
    "index lags behind": (
        [(0, "a", WEATHER_NAME, ROME), (0, "b", WEATHER_NAME, ""), (1, None, None, OSLO)],
        BOTH_CALLS,
    ),
    "one id for two calls": (
        [(0, "a", WEATHER_NAME, HEAD), (1, "a", WEATHER_NAME, OSLO), (0, "a", None, END_ROME)],
        BOTH_CALLS,
    ),
    "one id and one index for two calls": ([(0, "a", WEATHER_NAME, ROME), (0, "a", WEATHER_NAME, OSLO)], BOTH_CALLS),
    "id changes": ([(0, "a", WEATHER_NAME, ""), (0, "b", None, HEAD), (0, "c", None, END_ROME)], ROME_CALL),
    "id changes, name repeats": (
        [
            (0, "a", WEATHER_NAME, ""),
            (0, "b", WEATHER_NAME, HEAD),
            (0, "c", WEATHER_NAME, END_ROME),
            (0, "d", WEATHER_NAME, ""),
        ],
        ROME_CALL,
    ),
    "id late": ([(0, None, WEATHER_NAME, HEAD), (0, "a", None, END_ROME)], ROME_CALL),
    "name in pieces": ([(0, "a", "get_", None), (0, None, "weather", None), (0, None, None, ROME)], ROME_CALL),
    "name grows": ([(0, "a", "get_", None), (0, None, WEATHER_NAME, None), (0, None, None, ROME)], ROME_CALL),
    "name that extends another": ([(0, "a", TIME_NAME, None), (0, None, "_zone", "{}")], [("get_time_zone", "{}")]),
    "name last": ([(0, None, None, HEAD), (0, None, None, END_ROME), (0, "a", WEATHER_NAME, None)], ROME_CALL),
    "name again at the end": ([(0, "a", WEATHER_NAME, ROME), (0, "a", WEATHER_NAME, "")], ROME_CALL),
    "arguments as an object": ([(0, "a", WEATHER_NAME, {"city": "Rome"})], ROME_CALL),
    "cumulative arguments": ([(0, "a", WEATHER_NAME, '{"ci'), (0, None, None, HEAD), (0, None, None, ROME)], ROME_CALL),
    "arguments again at the end": (
        [(0, "a", WEATHER_NAME, HEAD), (0, None, None, END_ROME), (0, "a", WEATHER_NAME, ROME)],
        ROME_CALL,
    ),
    "arguments again, respaced": ([(0, "a", WEATHER_NAME, ROME), (0, "a", WEATHER_NAME, '{"city":"Rome"}')], ROME_CALL),
    "placeholder first": ([(0, "a", WEATHER_NAME, "{}"), (0, None, None, HEAD), (0, None, None, END_ROME)], ROME_CALL),
    "placeholder last": ([(0, "a", WEATHER_NAME, ROME), (0, None, None, "{}")], ROME_CALL),
    "nesting that looks like a restart": (
        [(0, "a", WEATHER_NAME, '{"a":'), (0, None, None, '{"a":1}'), (0, None, None, "}")],
        [(WEATHER_NAME, '{"a":{"a":1}}')],
    ),
    "no arguments": (
        [(0, "a", TIME_NAME, None), (1, "b", TIME_NAME, ""), (2, "c", TIME_NAME, "{}")],
        [(TIME_NAME, ""), (TIME_NAME, ""), (TIME_NAME, "{}")],
    ),
    "no arguments and no index": (
        [(None, None, TIME_NAME, ""), (None, None, WEATHER_NAME, ROME)],
        [(TIME_NAME, ""), *ROME_CALL],
    ),
    "the same call twice": ([(0, "a", WEATHER_NAME, ROME), (0, "b", WEATHER_NAME, ROME)], ROME_CALL * 2),
    "an empty fragment": ([(0, "a", WEATHER_NAME, ROME), (1, None, None, "")], ROME_CALL),
    "two objects in one call stay invalid": (
        [(0, "a", WEATHER_NAME, ROME), (0, None, None, OSLO)],
        [(WEATHER_NAME, ROME + OSLO)],
    ),
    "an incomplete call is not completed by the next": (
        [(0, "a", WEATHER_NAME, HEAD), (0, "b", WEATHER_NAME, OSLO)],
        [(WEATHER_NAME, HEAD), (WEATHER_NAME, OSLO)],
    ),
}


def make_fragment(index, id, name, arguments):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def get_calls(reply):
    return [(call.name, call.arguments) for call in reply.message.calls]


@pytest.mark.parametrize("case_name", IRREGULAR_STREAMS)
def test_irregular_fragments_are_repaired(server, model, call_model, case_name):
    fragments, calls = IRREGULAR_STREAMS[case_name]
    server.set_responses(
        make_sse_response(
            *(make_chunk(tool_calls=[make_fragment(*part)]) for part in fragments), make_chunk("stop"), "[DONE]"
        )
    )
    reply = call_model(model, "Hi", TOOLS, stream=True)
    assert (get_calls(reply), reply.finish) == (calls, "stop")
    assert [call_model.get_streamed_text(position) for position in range(len(calls))] == [
        arguments for _, arguments in calls
    ]
    assert len({call.id for call in reply.message.calls} - {""}) == len(calls)


def test_public_stream_cases(server, model, call_model):
    for line in get_data_file("stream_cases.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        server.set_responses(make_sse_response(*case["chunks"], *["[DONE]"] * case["done"]))
        reply = call_model(model, "Hi", TOOLS, stream=True)
        calls = (
            "incomplete" if reply.cut_off else [{"action": n, "arguments": json.loads(a)} for n, a in get_calls(reply)]
        )
        assert calls == case["expect"], case["id"]


def test_conforming_calls_survive_random_splitting(server, model, call_model):
    generator = random.Random(5)
    texts = ['{"a":{"a":{"a":{}}}}', '{"s": "{}", "t": "{\\"s\\": 1}"}', "{}", '{"城": "北京😀"}', '{"l":[{},{}]} ']
    for _ in range(150):
        calls, events = [(WEATHER_NAME, text) for text in generator.choices(texts, k=3)], []
        repeats = generator.random() < 0.5
        for index, (name, text) in enumerate(calls):
            offsets = [0, *sorted(generator.choices(range(len(text)), k=4)), len(text)]
            for n in range(5):
                head = (f"id{index}", name) if repeats or n == 0 else (None, None)
                events.append(make_chunk(tool_calls=[make_fragment(index, *head, text[offsets[n] : offsets[n + 1]])]))
        body, size = b"".join(make_sse_response(*events, make_chunk("tool_calls")).chunks), generator.randrange(20, 900)
        server.set_responses(MockResponse(chunks=[body[start : start + size] for start in range(0, len(body), size)]))
        assert get_calls(call_model(model, "Hi", TOOLS, stream=True)) == calls
        assert [(WEATHER_NAME, call_model.get_streamed_text(position)) for position in range(3)] == calls


@pytest.mark.parametrize(
    ("arguments", "ending", "finish"),
    [
        (ROME, [make_chunk("tool_calls")], "stop"),
        (ROME, ["[DONE]"], "stop"),
        (ROME, [make_chunk(""), make_chunk("STOP"), make_chunk()], "stop"),
        (ROME, [], "interrupted"),
        ("", ["[DONE]"], "interrupted"),
        (ROME, [make_chunk("length"), make_chunk("stop"), "[DONE]"], "length"),
        (ROME, [make_chunk("insufficient_system_resource"), "[DONE]"], "interrupted"),
    ],
)
def test_finish_reason_depends_on_stream_ending(server, model, call_model, arguments, ending, finish):
    server.set_responses(
        make_sse_response(make_chunk(tool_calls=[make_fragment(0, "a", WEATHER_NAME, arguments)]), *ending)
    )
    assert call_model(model, "Hi", TOOLS, stream=True).finish == finish


@pytest.mark.parametrize("newline", ["\r", "\r\n"])
def test_stream_may_use_carriage_returns_and_byte_order_mark(server, model, call_model, newline):
    event = json.dumps(make_chunk("stop", content="a")).replace("[", f"[{newline}data: ")
    body = f"\ufeffdata: {event}{newline * 2}".encode()
    server.set_responses(MockResponse(chunks=[bytes([byte]) for byte in body]))
    assert call_model(model, stream=True).message.text == "a"


@pytest.mark.parametrize("chunked", [True, False])
def test_event_framing_follows_sse_specification(server, model, call_sync_or_async, chunked):
    one, two, end = (
        json.dumps(event) for event in (make_chunk(content="a\u2028"), make_chunk(content="b"), make_chunk("stop"))
    )
    two = two.replace("[", "[\ndata: ")
    body = f": keep-alive\r\n\r\nevent: message\r\ndata:{one}\r\n\r\ndata:\n\nid: 4\ndata: {two}\n\ndata: {end}"
    server.set_responses(MockResponse(chunks=[bytes([byte]) for byte in body.encode()], chunked=chunked))
    reply = call_sync_or_async(model, stream=True)
    assert (reply.message.text, reply.finish) == ("a\u2028b", "stop")


def test_truncated_event_interrupts_reply(server, model, call_model):
    server.set_responses(
        MockResponse(chunks=[*make_sse_response(make_chunk(content="Hel")).chunks, b'data: {"choices": [{"del'])
    )
    assert call_model(model, stream=True).finish == "interrupted"


def test_json_response_to_streaming_request_is_decoded(server, model, call_model):
    server.set_responses(make_completion(None, tool_calls=[make_fragment(0, "a", WEATHER_NAME, ROME)]))
    assert get_calls(call_model(model, "Hi", TOOLS, stream=True)) == ROME_CALL
    assert call_model.get_streamed_text(0) == ROME


@pytest.mark.parametrize("event", [{"error": {"message": "overloaded"}}, "not json"])
def test_error_after_first_delta_is_not_retried(server, model, call_model, event):
    server.set_responses(make_sse_response(make_chunk(content="Hel"), event, make_chunk("stop")))
    with pytest.raises(ModelError, match=r"overloaded|not json"):
        call_model(model, stream=True)
    assert (len(server.received), call_model.get_streamed_text()) == (1, "Hel")


def test_error_before_first_delta_is_retried(server, model, call_sync_or_async, retry_delays):
    valid_response = make_sse_response(make_chunk(content="Hello."), make_chunk("stop"))
    server.set_responses(
        make_sse_response({"error": {"type": "overloaded_error"}}),
        make_sse_response(make_chunk(role="assistant"), then="drop"),
        valid_response,
    )
    assert call_sync_or_async(model, stream=True).message.text == call_sync_or_async.get_streamed_text() == "Hello."


def test_streamed_refusal_includes_reason(server, model, call_model):
    server.set_responses(
        make_sse_response(make_chunk(refusal="I will "), make_chunk(refusal="not."), make_chunk("stop"))
    )
    with pytest.raises(Refusal, match="I will not"):
        call_model(model, stream=True)


def test_streamed_reasoning_is_merged_and_sent_back(server, model, call_model):
    detail = {"type": "reasoning.text", "index": 0}
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    signed = {"extra_content": {"google": {"thought_signature": "abc"}}}
    details = [detail | {"text": "Let me "}, detail | {"text": "see."}, detail | {"signature": "sig"}]
    events = [make_chunk(reasoning_details=[piece]) for piece in details]
    events += [
        make_chunk(content=[thinking]),
        make_chunk(tool_calls=[make_fragment(0, "a", WEATHER_NAME, ROME) | signed]),
        make_chunk("stop"),
    ]
    server.set_responses(make_sse_response(*events))
    call_model(model, [call_model(model, "Hi", TOOLS, stream=True).message], TOOLS, stream=True)
    [sent] = server.received[1].body["messages"]
    assert sent["reasoning_details"] == [detail | {"text": "Let me see.", "signature": "sig"}]
    assert sent["content"] == [thinking]
    assert sent["tool_calls"][0]["extra_content"] == signed["extra_content"]
