"""Conversations that the ledger stores, and runs that continue after an approval."""

import asyncio
import json
import os
import signal
import threading
from contextlib import closing

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import conversations
from duly.ledger.admin import prune_ledger
from duly.models import Unavailable
from duly.testing import ScriptedModel
from tests.agent.harness import RUN_METHODS, Harness, assert_calls_have_results, make_call, make_refund
from tests.support.polling import await_until
from tests.support.processes import ChildProcess, run_concurrently

ALICE = duly.Principal("alice", "acme", "refund")
MANAGER = duly.Principal("mia", "acme", "approve")
CHAT = {"principal": ALICE, "conversation_id": "chat"}


def get_texts(agent, index=-1):
    return [message.text for message in agent.model.requests[index].messages]


def get_stored_texts(agent):
    return [message["content"] for message in agent.get_messages("chat", principal=ALICE)]


def prune(harness, older_than=0, **options):
    run_sync(prune_ledger(BLOCKING_IO, harness.runtime.ledger, older_than, **options))


@pytest.mark.parametrize("method", RUN_METHODS)
def test_turn_sees_earlier_turns(harness, method):
    first = RUN_METHODS[method](harness.make_agent(make_refund(5), "Refunded."), **CHAT)
    agent = harness.make_agent("Five.")
    second = agent.run("How much?", **CHAT)
    assert [message.to_json() for message in agent.model.requests[0].messages[:-1]] == first.messages
    assert agent.get_messages("chat", principal=ALICE) == second.messages
    assert len(second.messages) == 6


def test_conversation_belongs_to_its_tenant_and_principal(make_harness):
    agent = make_harness().make_agent("Hi", "Hi", "Hi")
    agent.run("My secret", **CHAT)
    for other in (duly.Principal("alice", "globex"), duly.Principal("bob", "acme")):
        assert agent.get_messages("chat", principal=other) == []
        agent.run("Hello", principal=other, conversation_id="chat")
        assert get_texts(agent) == ["Hello"]


def test_agent_without_tools_stores_a_retried_turn_once():
    agent = duly.Agent(ScriptedModel(["Hi"]))
    assert [agent.run("Hello", request="r1", **CHAT).output for _ in range(2)] == ["Hi", "Hi"]
    assert get_stored_texts(agent) == ["Hello", "Hi"]
    with pytest.raises(ValueError, match="another `conversation_id`"):
        agent.run("Hello", request="r1", principal=ALICE, conversation_id="other")
    with pytest.raises(ValueError, match="`history` and `conversation_id`"):
        agent.run("Hello", history=[{"role": "user", "content": "Hi"}], **CHAT)
    with pytest.raises(ValueError, match="conversation_id"):
        agent.run("Hello", conversation_id="")


def test_turns_of_several_processes_run_one_at_a_time(make_harness):
    def run_turns():
        agent = make_harness().make_agent(*[lambda request: str(len(request.messages))] * 3)
        return [int(agent.run("Count", **CHAT).output) for _ in range(3)]

    message_counts = [count for counts in run_concurrently([run_turns] * 3) for count in counts]
    assert sorted(message_counts) == list(range(1, 18, 2))


def test_turn_that_lost_its_lease_starts_again_after_the_other(tmp_path):
    harness = Harness(tmp_path, lease=0.2)
    with closing(harness.runtime):
        agent = harness.make_agent("Stale", "Fresh")
        stream = agent.stream("First", **CHAT)
        next(stream)
        harness.make_agent("Other").run("Second", **CHAT)
        assert list(stream)[-1].run.output == "Fresh"
        assert get_stored_texts(agent) == ["Second", "Other", "First", "Fresh"]


def test_failed_or_closed_turn_releases_the_conversation(harness):
    agent = harness.make_agent(Unavailable("down"), "Unread")
    key = conversations.get_key(ALICE, "chat")
    with pytest.raises(Unavailable):
        agent.run("Hello", **CHAT)
    assert not harness.query_ledger(conversations.is_leased, key)
    with closing(agent.stream("Hello", **CHAT)) as stream:
        next(stream)
        assert harness.query_ledger(conversations.is_leased, key)
    assert not harness.query_ledger(conversations.is_leased, key)
    assert get_stored_texts(agent) == []


@pytest.mark.parametrize("has_other_turn", [False, True])
def test_killed_turn_is_continued_by_its_retry(make_harness, has_other_turn):
    def run_until_killed():
        harness = make_harness(after_payment=lambda: os.kill(os.getpid(), signal.SIGKILL), verifiable=True, lease=0.2)
        harness.make_agent(make_refund(5)).run("Refund it", request="r1", **CHAT)

    assert ChildProcess(run_until_killed).result() is None
    harness = make_harness(verifiable=True)
    if has_other_turn:
        agent = harness.make_agent("Still here.")
        agent.run("Hello?", **CHAT)
        assert json.loads(get_texts(agent)[2])["status"] == "unknown"
    run = harness.make_agent("Refunded.").run("Refund it", request="r1", **CHAT)
    assert (run.status, harness.paid) == ("done", [5])
    assert '"status":"success"' in run.messages[-2]["content"]
    assert_calls_have_results(run.messages)


def test_result_replaces_its_placeholder_if_no_turn_followed(make_harness):
    harness = make_harness()
    agent = harness.make_agent(make_refund(900), "Refunded.")
    run = agent.run("Refund it", **CHAT)
    assert json.loads(get_stored_texts(agent)[-1])["status"] == "pending"
    assert agent.resume_ready_runs() == []
    harness.runtime.approve(run.outcomes[0].operation_id, MANAGER)
    [resumed] = agent.resume_ready_runs()
    assert (resumed.id, resumed.status, resumed.conversation_id, harness.paid) == (run.id, "done", "chat", [900])
    _, _, result, answer = get_stored_texts(agent)
    assert (json.loads(result)["value"], answer) == ("paid 900", "Refunded.")
    assert agent.resume_ready_runs() == []


def test_resumed_run_sees_turns_made_while_it_waited(make_harness):
    harness = make_harness()
    agent = harness.make_agent(make_refund(900), "Noted.", "Refunded, Al.", "Bye.")
    run = agent.run("Refund it", **CHAT)
    agent.run("Call me Al", **CHAT)
    assert agent.resume(run.id, principal=ALICE).status == "waiting"
    harness.runtime.approve(run.outcomes[0].operation_id, MANAGER)
    assert agent.resume(run.id, principal=ALICE).output == "Refunded, Al."
    *earlier, note = get_texts(agent)
    assert earlier[3:] == ["Call me Al", "Noted."]
    assert "paid 900" in note
    agent.run("Thanks", **CHAT)
    assert get_texts(agent) == [*earlier, note, "Refunded, Al.", "Thanks"]
    assert_calls_have_results(agent.get_messages("chat", principal=ALICE))


def test_late_answer_is_a_user_message(harness):
    agent = harness.make_agent(make_call("ask_user", question="Which?"), "Hi.", "Thanks.", ask_user=True)
    run = agent.run("Refund it", **CHAT)
    agent.run("Hello", **CHAT)
    agent.resume(run.id, principal=ALICE, answer="order_7")
    assert agent.model.requests[-1].messages[-1] == duly.Message("user", "order_7")


def test_interrupted_turn_continues_after_another(harness):
    agent = harness.make_agent(make_refund(5), Unavailable("down"), "Hi.", "Refunded.")
    with pytest.raises(Unavailable):
        agent.run("Refund it", request="r1", **CHAT)
    agent.run("Hello", **CHAT)
    assert agent.run("Refund it", request="r1", **CHAT).output == "Refunded."
    assert (agent.model.requests[-1].messages[-1].role, harness.paid) == ("user", [5])


def test_handoff_lasts_into_the_next_turn(harness):
    billing = duly.Agent(ScriptedModel(["One", "Two"]), name="billing")
    agent = harness.make_agent(make_call("transfer_to_billing"), handoffs=[billing])
    assert [agent.run("Hello", **CHAT).output for _ in range(2)] == ["One", "Two"]


@pytest.fixture
def read_row_counts(monkeypatch):
    row_counts, list_messages = [], conversations.list_messages

    def count_rows(*arguments, **options):
        rows = list_messages(*arguments, **options)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(conversations, "list_messages", count_rows)
    return row_counts


def test_long_conversation_is_not_read_whole(harness, read_row_counts):
    messages = [{"role": role, "content": f"Turn {n}"} for n in range(1000) for role in ("user", "assistant")]
    harness.make_agent("Done").run([*messages, {"role": "user", "content": "Last"}], **CHAT)
    agent = harness.make_agent("One", "Two", context_tokens=1000)
    for max_row_count in (400, 10):
        read_row_counts.clear()
        agent.run("Next", **CHAT)
        assert sum(read_row_counts) <= max_row_count
        assert "Turn 999" in get_texts(agent)
    assert len(get_stored_texts(agent)) == 2006


def test_trimmed_conversation_equals_trimmed_history(harness, tmp_path):
    def make_agent(harness):
        replies = [reply for n in range(20) for reply in (make_call("look_up", order=f"o_{n}"), f"Found {n}. " * 9)]
        return harness.make_agent(*replies, context_tokens=700)

    stored, manual, history = make_agent(harness), make_agent(harness), None
    for index in range(20):
        stored.run(f"Find {index}", **CHAT)
        history = manual.run(f"Find {index}", principal=ALICE, history=history).messages
        assert get_texts(stored) == get_texts(manual)
    assert "Find 0" not in get_texts(stored)
    assert get_stored_texts(stored)[::4] == [f"Find {index}" for index in range(20)]


@pytest.mark.parametrize("initial_context_tokens", [None, 600])
def test_unread_turns_still_ground_values(initial_context_tokens, read_row_counts):
    sent = []

    @duly.write(grounded=["to"])
    def send_mail(to: str) -> None:
        sent.append(to)

    def run_turn(prompt, *script, context_tokens=600):
        agent = duly.Agent(ScriptedModel([*script, "Done"]), tools=[send_mail], context_tokens=context_tokens)
        return agent.run(prompt, **CHAT)

    filler = [{"role": role, "content": f"Turn {n}"} for n in range(200) for role in ("assistant", "user")]
    run_turn([{"role": "user", "content": "I am al@example.com"}, *filler], context_tokens=initial_context_tokens)
    assert "al@example.com" not in json.dumps(run_turn("Hello").messages[1:])
    read_row_counts.clear()
    run = run_turn("Write to bo@example.com", make_call("send_mail", to="bo@example.com"))
    assert sum(read_row_counts) < 10
    assert "al@example.com" not in json.dumps(run.messages)
    for address in ("al@example.com", "invented@example.com"):
        run_turn("Write to me", make_call("send_mail", to=address))
    assert sent == ["bo@example.com", "al@example.com"]


def test_late_output_of_a_delegate_grounds_nothing(harness):
    @duly.write(grounded=["to"])
    def send_mail(to: str) -> None:
        raise AssertionError("An invented address was used.")

    clerk = harness.make_agent(make_call("ask_user", question="Which?"), "eve@example.com", name="clerk", ask_user=True)
    script = [make_call("clerk", task="Find"), "Hi.", make_call("send_mail", to="eve@example.com"), "Done"]
    agent = duly.Agent(ScriptedModel(script), tools=[send_mail, clerk])
    run = agent.run("Write", **CHAT)
    agent.run("Hello", **CHAT)
    assert agent.resume(run.id, principal=ALICE, answer="Mine").outcomes[0].errors[0].code == "ungrounded_to"


def test_run_entries_do_not_copy_the_conversation(harness):
    agent = harness.make_agent("Hi", make_refund(5), "Refunded.")
    agent.run("My secret", **CHAT)
    assert "secret" not in "".join(harness.list_entries(agent.run("Refund it", **CHAT).id))


@pytest.mark.parametrize("forget", [False, True])
def test_prune_deletes_idle_conversations_but_not_waiting_ones(make_harness, forget):
    harness = make_harness()
    agent = harness.make_agent("Hi", make_refund(900))
    agent.run("Hello", **CHAT)
    agent.run("Refund it", principal=ALICE, conversation_id="waiting")
    prune(harness, 3600, forget=forget)
    assert get_stored_texts(agent) == ["Hello", "Hi"]
    prune(harness, forget=forget)
    assert get_stored_texts(agent) == []
    assert len(agent.get_messages("waiting", principal=ALICE)) == 3


def test_ready_run_is_retried_after_an_error_and_does_not_block_others(harness, caplog):
    agent = harness.make_agent(make_refund(900), make_refund(901, "order_2"), Unavailable("down"), "Second", "First")
    for run in [agent.run("Refund it", principal=ALICE) for _ in range(2)]:
        harness.runtime.deny(run.outcomes[0].operation_id, MANAGER)
    assert (
        harness.make_agent(name="other").resume_ready_runs()
        == duly.Agent(runtime=duly.Runtime(ledger=harness.runtime.ledger)).resume_ready_runs()
        == []
    )
    assert [[run.output for run in agent.resume_ready_runs()] for _ in range(3)] == [["Second"], ["First"], []]
    assert "will be retried" in caplog.text
    assert harness.paid == []


def test_run_is_ready_when_its_approval_expires(harness):
    runtime = duly.Runtime(harness.runtime.tools.values(), harness.runtime.ledger, approval_ttl=0.3)
    agent = duly.Agent(ScriptedModel([make_refund(900), "Expired."]), runtime=runtime)
    agent.run("Refund it", principal=ALICE)
    [run] = asyncio.run(await_until(agent.resume_ready_runs))
    assert (run.status, harness.paid) == ("failed", [])


def test_ready_run_is_resumed_by_one_of_several_processes(make_harness):
    harness = make_harness()
    run = harness.make_agent(make_refund(900)).run("Refund it", **CHAT)
    with duly.Runtime(ledger=harness.runtime.ledger.location) as reviewer:
        reviewer.approve(run.outcomes[0].operation_id, MANAGER)
    counts = run_concurrently([lambda: len(make_harness().make_agent("Refunded.").resume_ready_runs())] * 3)
    assert (sorted(counts), harness.paid) == ([0, 0, 1], [900])


def test_worker_resumes_runs_and_finishes_a_write_before_it_stops(tmp_path):
    is_paying, may_return = threading.Event(), threading.Event()
    harness = Harness(tmp_path, after_payment=lambda: (is_paying.set(), may_return.wait(30)))
    agent = harness.make_agent(make_refund(900), "Refunded.")

    async def work():
        run = await agent.arun("Refund it", **CHAT)
        async with duly.LocalWorker(agent):
            await duly.Runtime(ledger=harness.runtime.ledger).aapprove(run.outcomes[0].operation_id, MANAGER)
            await await_until(is_paying.is_set)
            asyncio.get_running_loop().call_later(0.05, may_return.set)
        return await harness.runtime.aoutcome(run.outcomes[0].operation_id)

    with closing(harness.runtime):
        assert (asyncio.run(work()).status, harness.paid) == ("success", [900])
        agent.resume_ready_runs()  # in case reconciliation, and not the run, made the write
        assert get_stored_texts(agent)[-1] == "Refunded."


def test_approved_run_waits_while_writes_are_paused(harness):
    agent = harness.make_agent(make_refund(900), "Refunded.")
    run = agent.run("Refund it", **CHAT)
    harness.runtime.pause_writes()
    harness.runtime.approve(run.outcomes[0].operation_id, MANAGER)
    assert (agent.resume_ready_runs(), harness.paid) == ([], [])
    harness.runtime.resume_writes()
    assert ([run.status for run in agent.resume_ready_runs()], harness.paid) == (["done"], [900])
