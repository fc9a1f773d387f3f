"""Parallel calls keep their own arguments in every order of stream events, and ambiguous streams run nothing."""

import itertools
import json
import random
from unittest.mock import Mock

import pytest

import duly
from duly.models import Model
from tests.models.fake_apis import FAKE_APIS, ReplySpec
from tests.models.helpers import make_action, make_chunk, make_completion
from tests.support.provider_server import make_sse_response

NAMES = ["ship_order", "cancel_order", "ship"]
TOOLS = [make_action(name, order_id={"type": "string"}) for name in NAMES]
ORDER_A, ORDER_B = '{"order_id":"A"}', '{"order_id":"B"}'
ARGUMENTS = [
    ORDER_A,
    ORDER_B,
    "{}",
    '{"a":{"a":{"a":{}}}}',
    '{"s":"{}","t":"}{"}',
    ' {"l":[{},{}]} ',
    '{"城":"北京😀"}',
]


def get_call_index(event):
    """Return the index of the call that `event` belongs to, or None."""
    if "choices" in event:
        return next(
            (call["index"] for choice in event["choices"] for call in choice["delta"].get("tool_calls", ())), None
        )
    return event.get("index", event.get("output_index"))


def interleave_events(api, calls, order_indexes):
    """Return the events for `calls`, merged in the order that `order_indexes` gives to their indexes."""
    events = list(FAKE_APIS[api].build_events(ReplySpec(calls=calls)))
    indexes = [index for index in map(get_call_index, events) if index is not None]
    queues = {index: iter([event for event in events if get_call_index(event) == index]) for index in indexes}
    order = iter(order_indexes(indexes))
    return [event if get_call_index(event) is None else next(queues[next(order)]) for event in events]


@pytest.fixture(params=FAKE_APIS)
def assert_assembled(request, server, call_model, monkeypatch):
    """Return a function that streams `calls` in a given order and checks the reply. Repair must not be attempted."""
    monkeypatch.setattr("duly.models.codecs.fragments.StreamRepairer", Mock(side_effect=AssertionError))
    model = Model(FAKE_APIS[request.param].model, base_url=server.url, strict=False)

    def check_order(calls, order_indexes):
        server.set_responses(make_sse_response(*interleave_events(request.param, calls, order_indexes)))
        reply = call_model(model, "Hi", TOOLS, stream=True)
        actual = [(call.id, call.name, json.loads(call.arguments)) for call in reply.message.calls]
        if request.param in ("anthropic", "gemini"):  # these APIs order blocks by their start events
            actual.sort(key=lambda call: call[0])
        assert (actual, reply.finish) == ([(id, name, json.loads(text)) for id, name, text in calls], "stop")

    return check_order


def test_every_interleaving_of_two_calls(assert_assembled):
    calls = [("id0", "ship_order", '{"n":1}'), ("id1", "cancel_order", '{"n":2}')]
    indexes = []
    assert_assembled(calls, lambda original: indexes.extend(original) or original)
    for positions in itertools.combinations(range(len(indexes)), indexes.count(0)):
        order = [int(position not in positions) for position in range(len(indexes))]
        assert_assembled(calls, lambda _, order=order: order)


def test_random_interleavings_of_randomly_split_calls(assert_assembled, monkeypatch):
    generator = random.Random(13)

    def split_randomly(text):
        offsets = [0, *sorted(generator.choices(range(len(text) + 1), k=generator.randrange(4))), len(text)]
        return [text[start:end] for start, end in itertools.pairwise(offsets)] if text else []

    monkeypatch.setattr("tests.models.fake_apis.split_text", split_randomly)
    for _ in range(150):
        call_count = generator.randint(2, 4)
        calls = [(f"id{index}", generator.choice(NAMES), generator.choice(ARGUMENTS)) for index in range(call_count)]
        assert_assembled(calls, lambda indexes: generator.sample(indexes, len(indexes)))


def make_chat_stream(fragments):
    tool_calls = [
        {"index": index, "id": id, "function": {"name": name, "arguments": text}} for index, id, name, text in fragments
    ]
    return make_sse_response(
        *(make_chunk(tool_calls=[call]) for call in tool_calls), make_chunk("tool_calls"), "[DONE]"
    )


@pytest.fixture
def run_agent(server, model, tmp_path):
    """Return a function that streams fragments to an agent, and returns the writes that ran."""
    writes = []

    @duly.write
    def ship_order(order_id: str) -> None:
        writes.append(("ship", order_id))

    @duly.write
    def cancel_order(order_id: str) -> None:
        writes.append(("cancel", order_id))

    def stream_fragments(fragments):
        server.set_responses(make_chat_stream(fragments), make_completion())
        runtime = duly.Runtime([ship_order, cancel_order], ledger=tmp_path / "ledger.db")
        list(duly.Agent(model, runtime=runtime, max_steps=2).stream("Go."))
        return sorted(writes)

    return stream_fragments


HEADERS = [(0, "a", "ship_order", ""), (1, "b", "cancel_order", "")]


def test_agent_runs_each_write_with_its_own_arguments(run_agent):
    fragments = [*HEADERS, (0, None, None, ORDER_A), (1, None, None, ORDER_B)]
    assert run_agent(fragments) == [("cancel", "B"), ("ship", "A")]


AMBIGUOUS_STREAMS = {
    "no index": [*HEADERS, (None, None, None, ORDER_A), (None, None, None, ORDER_B)],
    "unknown index": [*HEADERS, (2, None, None, ORDER_A), (3, None, None, ORDER_B)],
    "shared index": [(0, *header[1:]) for header in HEADERS] + [(0, None, None, ORDER_A), (0, None, None, ORDER_B)],
    "shared index, placeholders": [(0, *header[1:3], "{}") for header in HEADERS] + [(0, None, None, ORDER_A)],
    "index contradicts id": [*HEADERS, (0, "b", None, ORDER_A), (1, "a", None, ORDER_B)],
    "restated or repeated": [(0, None, "ship_order", ORDER_A)] * 2,
    "extended or repeated": [(0, "a", "ship_order", ORDER_A), (0, "a", "ship_order", '{"order_id":"A1"}')],
    "no name": [(0, "a", "ship_order", ORDER_A), (0, "b", None, ORDER_B)],
}


@pytest.mark.parametrize("fragments", AMBIGUOUS_STREAMS.values(), ids=AMBIGUOUS_STREAMS)
def test_ambiguous_chat_stream_is_syntax_error(run_agent, server, caplog, fragments):
    assert run_agent(fragments) == []
    feedback = server.received[1].body["messages"][-1]["content"]
    assert "ambiguous_calls" in feedback and "shorter" not in feedback
    assert "ambiguous stream" in caplog.text


@pytest.mark.parametrize("api", ["anthropic", "gemini"])
@pytest.mark.parametrize(("overlap", "finish"), [(True, "interrupted"), (False, "stop")])
def test_blocks_may_share_index_only_if_they_do_not_overlap(server, call_model, api, overlap, finish):
    calls = [("a", "ship_order", ORDER_A), ("b", "cancel_order", ORDER_B)]
    events = interleave_events(api, calls, lambda indexes: [0, 1] * (len(indexes) // 2) if overlap else indexes)
    server.set_responses(make_sse_response(*(event | {"index": 0} for event in events)))
    assert call_model(Model(FAKE_APIS[api].model, base_url=server.url), "Hi", TOOLS, stream=True).finish == finish
