import json

import duly
from duly.agent.history import TrimNote, estimate_tokens
from duly.agent.tool_results import TRIM_NOTE_PREFIX
from duly.models import Call, Message, Reply
from duly.models.types import ProviderPayload
from duly.testing import ScriptedModel
from tests.agent.harness import (
    UNKNOWN_AMOUNT,
    assert_calls_have_results,
    make_call,
    make_refund,
)
from tests.support.payments import ALICE, APPROVER

BUDGET = 1200


def make_lookup(index):
    return make_call("look_up", order=f"order_{index}_" + "x" * 200)


LOOKUPS = [make_lookup(index) for index in range(20)]


def get_trim_note(request):
    [note] = [message.text for message in request.messages if message.text.startswith(TRIM_NOTE_PREFIX)]
    return json.loads(note.removeprefix(TRIM_NOTE_PREFIX))


def test_requests_fit_budget_and_keep_prompt_and_latest_result(harness):
    agent = harness.make_agent(*LOOKUPS, "Done.", context_tokens=BUDGET)
    agent.run([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Check them all"}])
    for request in agent.model.requests:
        assert estimate_tokens(request.messages) <= BUDGET
        assert request.messages[0].text == "Be kind." and request.messages[1].role == "user"
        assert "Check them all" in [message.text for message in request.messages]
        assert_calls_have_results(request.messages)
    sent = json.dumps([message.to_json() for message in agent.model.requests[-1].messages])
    assert "order_19_" in sent and "order_0_" not in sent


def test_reasoning_is_kept_with_its_call(harness):
    def make_reasoning_reply(index):
        calls = (Call(f"c{index}", "look_up", '{"order": "o"}'),)
        return Reply(
            Message("assistant", calls=calls, original=ProviderPayload("provider", [f"c{index}", "hm " * 200]))
        )

    agent = harness.make_agent(*map(make_reasoning_reply, range(12)), "Done.", context_tokens=BUDGET)
    agent.run("Go")
    call_messages = [message for message in agent.model.requests[-1].messages if message.calls]
    assert 0 < len(call_messages) < 12 and all(
        message.original.items[0] == message.calls[0].id for message in call_messages
    )


def test_write_records_survive_trims_and_turns(harness):
    agent = harness.make_agent(
        make_refund(20),
        make_refund(UNKNOWN_AMOUNT, "order_2"),
        *LOOKUPS,
        "Done.",
        *LOOKUPS,
        "Again.",
        context_tokens=BUDGET,
    )
    first = agent.run("Go", principal=ALICE)
    agent.run("Go on", principal=ALICE, history=json.loads(json.dumps(first.messages)))
    writes = get_trim_note(agent.model.requests[-1])["writes"]
    assert [(write["arguments"]["amount"], write["status"]) for write in writes] == [(20, "success"), (15, "unknown")]
    assert [write["operation_id"] for write in writes] == [outcome.operation_id for outcome in first.outcomes]


def test_summary_replaces_dropped_messages_and_counts_as_request(harness):
    reply = iter([make_refund(20), *LOOKUPS[:12], "Done."])
    agent = harness.make_agent(
        *[lambda request: next(reply) if request.actions else "They want refunds."] * 25,
        context_tokens=BUDGET,
        summarize=True,
    )
    run = agent.run("Go", principal=ALICE)
    summaries = [request for request in agent.model.requests if not request.actions]
    assert "order_0_" in summaries[0].messages[0].text
    assert summaries[1].messages[0].text.startswith("They want refunds.")
    note = get_trim_note(agent.model.requests[-1])
    assert (note["summary"], note["writes"][0]["action"]) == ("They want refunds.", "refund")
    assert (run.output, run.usage.requests) == ("Done.", 14 + len(summaries))


def test_active_agent_survives_trim(harness):
    refunds = harness.make_agent(*LOOKUPS, "Done.", "Still me.", name="refunds")
    triage = duly.Agent(ScriptedModel([make_call("transfer_to_refunds")]), handoffs=[refunds], context_tokens=BUDGET)
    first = triage.run("Go")
    assert len(first.messages) < 20
    assert triage.run("And?", history=first.messages).output == "Still me."


def test_trimmed_run_is_stored_trimmed(harness):
    run = harness.make_agent(make_refund(20), *LOOKUPS, make_refund(900), context_tokens=BUDGET).run(
        "Go", principal=ALICE
    )
    harness.runtime.approve(run.outcomes[1].operation_id, by=APPROVER)
    resumed = harness.make_agent("Done.").resume(run.id, principal=ALICE)
    assert resumed.messages[:-2] == run.messages[:-1]


def test_note_of_many_writes_fits_budget_and_counts_each_write(harness):
    refunds = [make_refund(20, f"order_{index}") for index in range(60)]
    script = [make_refund(UNKNOWN_AMOUNT, "order_unknown"), *refunds, "Done."]
    agent = harness.make_agent(*script, context_tokens=BUDGET, max_steps=99)
    agent.run("Go", principal=ALICE)
    assert max(estimate_tokens(request.messages) for request in agent.model.requests) <= BUDGET
    last_request = agent.model.requests[-1]
    note, kept_count = get_trim_note(last_request), sum(len(message.calls) for message in last_request.messages)
    unknown_write, *recent_writes = note["writes"]
    assert (unknown_write["status"], unknown_write["arguments"]["order"]) == ("unknown", "order_unknown")
    assert note["earlier_write_counts"] == {"refund": {"success": 60 - kept_count - len(recent_writes)}}


def test_note_keeps_ids_of_latest_open_writes_and_counts_operation_once():
    def make_record(operation_id, status):
        return {"action": "refund", "arguments": "x" * 100, "status": status, "operation_id": operation_id}

    pending = [make_record(f"op_{index}", "pending") for index in range(4)]
    note = TrimNote([*pending, make_record("op_0", "success"), "not a record"])
    note.limit_writes(130)
    assert note.writes == [{"action": "refund", "status": "pending", "operation_id": f"op_{n}"} for n in (2, 3)]
    assert note.earlier_write_counts == {"refund": {"success": 1, "pending": 1}, "": {"": 1}}


def test_long_chinese_summary_fits_budget(harness):
    replies = iter([*LOOKUPS, "Done."])
    script = [lambda request: next(replies) if request.actions else "退款" * 2000] * 50
    agent = harness.make_agent(*script, context_tokens=BUDGET, summarize=True, max_steps=50)
    agent.run("Go")
    assert len(get_trim_note(agent.model.requests[-1])["summary"].encode()) < BUDGET * 0.6


def test_stored_size_of_trimmed_run_is_linear_in_steps(harness):
    def measure_stored_bytes(step_count):
        script = [make_refund(20, f"order_{step_count}_{index}") for index in range(step_count)]
        agent = harness.make_agent(*script, "Done.", context_tokens=BUDGET, max_steps=999)
        run = agent.run("Go " * 100, principal=ALICE)
        assert agent.resume(run.id, principal=ALICE).messages == run.messages
        entries = harness.list_entries(run.id)
        return sum(map(len, entries))

    assert measure_stored_bytes(100) < 2.2 * measure_stored_bytes(50)
