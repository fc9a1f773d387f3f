"""`deps` for one run, `instructions` as a function, and the ids and JSON form of events."""

import json

import pytest

import duly
from duly.testing import ScriptedModel
from tests.agent.harness import RUN_METHODS, make_call

ALICE = duly.Principal("alice")


@duly.write(sensitive="card")
def save_card(card: str, ctx: duly.Context) -> str:
    """Save a card."""
    ctx.deps.append(card)
    return f"Saved {card}"


@pytest.mark.parametrize("method", RUN_METHODS)
def test_run_deps_replace_those_of_the_runtime(method):
    shared, own = [], []
    script = [make_call("save_card", card="4111"), "Saved", make_call("save_card", card="5500"), "Saved"]
    agent = duly.Agent(ScriptedModel(script), runtime=duly.Runtime([save_card], deps_for=lambda principal: shared))
    RUN_METHODS[method](agent, deps=own)
    RUN_METHODS[method](agent)
    assert (own, shared) == (["4111"], ["5500"])


@pytest.mark.parametrize("delegate_deps", [None, []])
def test_delegate_gets_run_deps_unless_it_has_its_own(delegate_deps):
    model, run_deps = ScriptedModel([make_call("save_card", card="4111"), "Saved"]), []
    delegate = duly.Agent(model, name="cards", runtime=duly.Runtime([save_card], deps=delegate_deps))
    duly.Agent(ScriptedModel([make_call("cards", task="Save"), "Done"]), tools=[delegate]).run("Save", deps=run_deps)
    assert (run_deps, delegate_deps) == ((["4111"], None) if delegate_deps is None else ([], ["4111"]))


@pytest.mark.parametrize("method", RUN_METHODS)
def test_instructions_function_is_called_once_with_the_context(method):
    requests = []

    async def build_instructions(ctx):
        requests.append(ctx.request)
        return f"Serve {ctx.principal.id}, who has {len(ctx.deps)} cards."

    model = ScriptedModel([make_call("save_card", card="4111"), "Saved"])
    agent = duly.Agent(model, tools=[save_card], instructions=build_instructions, context_tokens=5000)
    RUN_METHODS[method](agent, principal=ALICE, request="r1", deps=[])
    assert [request.instructions for request in model.requests] == ["Serve alice, who has 0 cards."] * 2
    assert requests == ["r1"]


def test_invalid_instructions_are_errors():
    with pytest.raises(TypeError, match="one parameter, `ctx`"):
        duly.Agent(instructions=lambda: "Hello")
    with pytest.raises(TypeError, match="must return a string, not NoneType"):
        duly.Agent(ScriptedModel(["Hi"]), instructions=lambda ctx: None).run("Hello")


def test_events_have_ids_and_a_masked_json_form():
    calls = [make_call("save_card", card="4111111111111111"), make_call("save_card", card="5500000000000004")]
    events = list(duly.Agent(ScriptedModel([calls, "Saved"]), tools=[save_card]).stream("Save", deps=[]))
    run, encoded = events[-1].run, json.dumps([event.to_json() for event in events])
    call_ids = [call["id"] for call in run.messages[1]["tool_calls"]]
    for event_type in ("proposal", "outcome"):
        assert [event["call_id"] for event in json.loads(encoded) if event["type"] == event_type] == call_ids
    assert {event["run_id"] for event in json.loads(encoded)} == {run.id}
    assert "4111111111111111" not in encoded
