"""Each request of a run starts with the bytes of the previous one, and Anthropic is asked to cache them."""

from itertools import pairwise

import pytest

import duly
from benchmarks.caching import MODELS, POLICY, compute_repeated_share, record_requests
from duly.models import Model
from tests.models.fake_apis import FAKE_APIS, ReplySpec
from tests.models.helpers import WEATHER, make_action
from tests.models.sdk_types import find_type_errors

CLAUDE = FAKE_APIS["anthropic"]
MARKER = {"type": "ephemeral"}


def get_prefix(body):
    """Return a body up to the end of its last message."""
    return body[: body.rindex(b"]")]


@pytest.mark.parametrize("api", MODELS)
def test_prefix_is_identical_between_steps_and_between_run_and_stream(api):
    bodies, streamed_bodies = (record_requests(api, is_streamed, instructions=POLICY) for is_streamed in (False, True))
    assert all(body.startswith(get_prefix(previous)) for previous, body in pairwise(bodies))
    assert list(map(get_prefix, bodies)) == list(map(get_prefix, streamed_bodies))
    assert compute_repeated_share(bodies) >= 0.9


def test_trim_changes_prefix_once_in_many_steps():
    bodies = record_requests("anthropic", context_tokens=4000)
    assert 1 <= sum(not body.startswith(get_prefix(previous)) for previous, body in pairwise(bodies)) <= 3


def make_claude(server, **options):
    server.set_responses(CLAUDE.build_response(ReplySpec("25")))
    return Model("anthropic/m", base_url=server.url, api_key="key-of-the-test", **options)


@pytest.mark.parametrize(
    ("extra_body", "marker"), [({}, MARKER), ({"cache_control": {"ttl": "1h"}}, MARKER | {"ttl": "1h"})]
)
def test_agent_caches_conversation_and_instructions(server, extra_body, marker):
    run = duly.Agent(make_claude(server, extra_body=extra_body), instructions=POLICY).run("Hi")
    body = server.received[0].body
    assert (body["cache_control"], body["system"]) == (
        marker,
        [{"type": "text", "text": POLICY, "cache_control": marker}],
    )
    assert find_type_errors(body, CLAUDE.request_type) == []
    assert (run.usage.input_tokens, run.usage.cached_tokens, run.usage.cache_write_tokens) == (100, 60, 5)


def test_last_tool_has_breakpoint_if_there_are_no_instructions(server, call_model):
    call_model(make_claude(server), "Hi", [make_action("refund", POLICY), WEATHER], cache=True)
    assert [tool.get("cache_control") for tool in server.received[0].body["tools"]] == [None, MARKER]


def test_extraction_and_disabled_cache_send_no_breakpoint(server):
    duly.extract(int, "He is 25.", model=make_claude(server), instructions=POLICY)
    duly.Agent(make_claude(server, extra_body={"cache_control": None}), instructions=POLICY).run("Hi")
    assert {b"cache_control" in request.raw for request in server.received} == {False}
