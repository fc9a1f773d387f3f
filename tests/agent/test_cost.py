"""A run's cost, against the prices for a million tokens that Anthropic and OpenAI publish."""

from decimal import Decimal

import pytest

import duly
from duly.models import Call, Message, Reply, Unavailable, Usage
from duly.models.pricing import format_cost
from duly.testing import ScriptedModel
from tests.agent.harness import make_call

SONNET, MINI = "anthropic/claude-sonnet-4-5", "openai-chat/gpt-4o-mini"


def make_reply(model, usage, action=None, arguments="{}"):
    calls = (Call("call_1", action, arguments),) if action else ()
    return Reply(Message("assistant", "" if action else "Done", calls), usage, model=model)


def test_cache_reads_and_writes_have_their_own_prices():
    usage = Usage(100_000, 1000, cached_tokens=60_000, reasoning_tokens=500, cache_write_tokens=30_000)
    run = duly.Agent(ScriptedModel([make_reply(SONNET, usage)])).run("Hello")
    assert run.cost == (10_000 * 3 + 60_000 * Decimal("0.3") + 30_000 * Decimal("3.75") + 1000 * 15) / 10**6


def test_requests_are_priced_separately_and_survive_a_resume():
    """Together they exceed the 200,000 tokens above which a request costs twice as much."""
    usage = Usage(150_000, 0)
    model = ScriptedModel([make_reply(SONNET, usage, "ask_user", '{"question": "Which?"}'), make_reply(SONNET, usage)])
    agent = duly.Agent(model, ask_user=True)
    run_id = agent.run("Hello").id
    assert agent.resume(run_id, answer="That").cost == agent.resume(run_id).cost == Decimal("0.9")


def test_cost_covers_fallbacks_and_delegates():
    usage = Usage(100_000, 0)
    primary = ScriptedModel([make_reply(SONNET, usage, "helper", '{"task": "Help"}'), Unavailable("down")])
    helper = duly.Agent(ScriptedModel([make_reply(MINI, usage)]), name="helper")
    run = duly.Agent([primary, ScriptedModel([make_reply(MINI, usage)])], tools=[helper]).run("Hello")
    assert run.usage_by_model == {SONNET: usage, MINI: usage + usage}
    assert run.cost == Decimal("0.33")
    assert Decimal(run.to_json()["cost"]) == run.cost


@pytest.mark.parametrize("model", ["scripted", "ollama/llama3", "openai/no-such-model"])
def test_model_without_a_price_has_no_cost(model):
    assert duly.Agent(ScriptedModel([make_reply(model, Usage(10, 10))])).run("Hello").cost is None


def test_extraction_has_a_cost():
    reply = Reply(Message("assistant", '{"value": 7}'), Usage(100_000, 0), model=MINI)
    assert duly.extract(int, "Seven", model=ScriptedModel([reply]), details=True).cost == Decimal("0.015")


def test_cost_budget_stops_the_run(harness):
    reply = make_reply(SONNET, Usage(100_000, 0), "look_up", '{"order": "o_1"}')
    run = harness.make_agent(*[reply] * 5, cost_budget=0.50).run("Hello")
    assert (run.status, run.stopped_by, run.cost, len(harness.looked_up)) == ("stopped", "cost", Decimal("0.6"), 2)


def test_cost_budget_is_never_ignored(harness, caplog):
    with pytest.raises(ValueError, match="ollama/llama3 has no known price"):
        duly.Agent([SONNET, duly.Model("ollama/llama3")], cost_budget=1)
    with pytest.raises(ValueError, match="`cost_budget` must be above 0"):
        duly.Agent(SONNET, cost_budget=Decimal(0))
    assert harness.make_agent(make_call("look_up", order="o_1"), cost_budget=1).run("Hello").stopped_by == "cost"
    assert "no known price" in caplog.text


def test_format_cost_keeps_two_significant_digits():
    assert [format_cost(Decimal(cost)) for cost in ("0", "0.000123", "1234.5")] == ["$0.00", "$0.00012", "$1,234.50"]
