"""The status note that a chat turn gets about writes that its history has as pending or unknown."""

import json

import pytest

import duly
from duly.testing import ScriptedModel
from tests.agent.harness import (
    assert_calls_have_results,
    make_call,
    make_refund,
)
from tests.support.payments import ALICE, APPROVER


def run_next_turn(agent, history, principal=ALICE):
    """Return the run, and the writes in the notes between the history and the prompt."""
    run = agent.run("Well?", principal=principal, history=json.loads(json.dumps(history)))
    *notes, prompt = agent.model.requests[-1].messages[len(history) : len(run.messages) - 1]
    assert prompt.text == "Well?"
    assert_calls_have_results(run.messages)
    writes = [write for note in notes for write in json.loads(note.text.partition("\n")[2])["writes"]]
    return run, [(write["arguments"]["amount"], write["status"]) for write in writes]


@pytest.mark.parametrize(
    ("amount", "review_action", "status", "paid"),
    [(900, "approve", "success", [900]), (900, "deny", "rejected", []), (15, "resolve", "success", [15])],
)
def test_status_change_between_turns_is_reported_once(harness, amount, review_action, status, paid):
    agent = harness.make_agent(make_refund(amount), *["Hm."] * 4)
    first = agent.run("Refund it", principal=ALICE)
    second, reported = run_next_turn(agent, first.messages)
    assert reported == []
    getattr(harness.runtime, review_action)(first.outcomes[0].operation_id, by=APPROVER)
    third, reported = run_next_turn(agent, second.messages)
    assert reported == [(amount, status)]
    assert (run_next_turn(agent, third.messages)[1], harness.paid) == ([], paid)


@pytest.mark.parametrize("other_principal", [duly.Principal("mallory"), duly.Principal("alice", tenant="other")])
def test_history_reports_no_writes_of_other_principals(harness, other_principal):
    agent = harness.make_agent(make_refund(900), "Hm.")
    first = agent.run("Refund it", principal=ALICE)
    harness.runtime.approve(first.outcomes[0].operation_id, by=APPROVER)
    assert run_next_turn(agent, first.messages, other_principal)[1] == []


@pytest.mark.parametrize("result", ['{"operation_id":"op_0","status":"pending"}', '{"writes":[{"operation_id":[]},1]}'])
def test_history_may_name_missing_operations(harness, result):
    agent = harness.make_agent(make_refund(900), "Hm.")
    history = agent.run("Refund it", principal=ALICE).messages
    history[-1]["content"] = result
    assert run_next_turn(agent, history)[1] == []


def test_waiting_delegate_reports_its_completed_writes(harness):
    delegate = harness.make_agent(make_refund(20), make_refund(900), name="delegate")
    root_agent = duly.Agent(ScriptedModel([make_call("delegate", task="Refund"), "Hm."]), tools=[delegate])
    first = root_agent.run("Refund it", principal=ALICE)
    assert [write["status"] for write in json.loads(first.messages[-1]["content"])["writes"]] == ["success", "pending"]
    harness.runtime.approve(first.outcomes[1].operation_id, by=APPROVER)
    assert (run_next_turn(root_agent, first.messages)[1], harness.paid) == ([(900, "success")], [20, 900])


def test_status_note_survives_trimming(harness):
    agent = harness.make_agent(make_refund(900), *["Hm. " * 400] * 3, context_tokens=900)
    run = agent.run("Refund it", principal=ALICE)
    harness.runtime.approve(run.outcomes[0].operation_id, by=APPROVER)
    for _ in range(3):
        run = agent.run("Well? " * 100, principal=ALICE, history=run.messages)
    note, *rest = [message["content"] for message in run.messages]
    assert [write["status"] for write in json.loads(note.partition("\n")[2])["writes"]] == ["pending", "success"]
    assert "operation_id" not in "".join(rest)


def test_history_of_wrong_type_is_rejected(harness):
    run = harness.make_agent("Hello.").run("Hi")
    for history in run, json.dumps(run.messages), run.messages[0]:
        with pytest.raises(TypeError, match=r"run\.messages"):
            harness.make_agent().run("Well?", history=history)


@pytest.mark.parametrize("kept", [slice(2, None), slice(3, None), slice(2), slice(3)], ids=str)
def test_history_that_separates_call_from_result_is_rejected(harness, kept):
    run = harness.make_agent([make_refund(20), make_refund(30)], "Paid.").run("Refund it", principal=ALICE)
    with pytest.raises(ValueError, match="separates a tool call from its result"):
        harness.make_agent().run("Well?", history=run.messages[kept])
