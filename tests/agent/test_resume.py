import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel

import duly
from duly.concurrency import BlockingBackend
from duly.ledger import runs
from duly.models import Unavailable
from duly.testing import ScriptedModel
from tests.agent import crash_target
from tests.agent.harness import (
    REJECTED_AMOUNT,
    UNKNOWN_AMOUNT,
    assert_calls_have_results,
    get_last_result,
    get_last_results,
    make_call,
    make_refund,
)
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER
from tests.support.polling import wait_until

QUESTION = make_call("ask_user", question="哪个城市?")


@pytest.fixture
def caller_is_waiting(monkeypatch):
    """Return an event that is set when a sync caller starts to poll for a lease or a running write."""
    event, sleep = threading.Event(), BlockingBackend.sleep

    async def record_sleep(self, seconds):
        event.set()
        await sleep(self, seconds)

    monkeypatch.setattr(BlockingBackend, "sleep", record_sleep)
    return event


def run_concurrently(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def test_question_is_answered_in_another_process(make_harness):
    harness = make_harness()
    run = harness.make_agent([QUESTION, make_refund(20)], ask_user=True).run("帮我查一下天气", principal=ALICE)
    assert (run.status, run.question, run.output) == ("waiting", "哪个城市?", None)
    assert_calls_have_results(run.messages)
    agent = make_harness().make_agent("上海晴。", ask_user=True)
    assert agent.resume(run.id, principal=ALICE) == run
    run = agent.resume(run.id, principal=ALICE, answer="上海")
    assert (run.status, run.question, run.output, run.usage.requests) == ("done", None, "上海晴。", 2)
    answer, paid = get_last_results(agent.model.requests[0], 2)
    assert (answer["answer"], paid["value"], harness.paid) == ("上海", "paid 20", [20])


def test_resume_runs_write_approved_without_the_tool(make_harness, ledger):
    harness = make_harness()
    run = harness.make_agent(make_refund(900)).run("Refund it", principal=ALICE)
    assert (run.status, run.question, run.outcomes[0].status) == ("waiting", None, "pending")
    assert make_harness().make_agent().resume(run.id, principal=ALICE).status == "waiting"
    with duly.Runtime([], ledger=ledger) as console:
        console.approve(run.outcomes[0].operation_id, by=APPROVER, arguments={"amount": 600})
    assert harness.paid == []
    agent = make_harness().make_agent("Refunded.")
    run = agent.resume(run.id, principal=ALICE)
    assert (run.status, [outcome.status for outcome in run.outcomes], harness.paid) == ("done", ["success"], [600])
    assert get_last_result(agent.model.requests[0])["arguments_as_approved"]["amount"] == 600


def test_resume_checks_current_scopes(harness):
    agent = harness.make_agent(make_refund(900), "Refunded.")
    run = agent.run("Refund it", principal=ALICE)
    duly.Runtime(ledger=harness.runtime.ledger).approve(run.outcomes[0].operation_id, by=APPROVER)
    assert agent.resume(run.id, principal=duly.Principal("alice")).status == "failed"
    assert (harness.paid, get_error_codes(get_last_result(agent.model.requests[1]))) == ([], ["forbidden"])


def test_denial_reaches_model_and_fails_run(harness):
    agent = harness.make_agent(make_refund(900), "Done!")
    run = agent.run("Refund it", principal=ALICE)
    harness.runtime.deny(run.outcomes[0].operation_id, by=APPROVER, reason="Too much.")
    assert (agent.resume(run.id, principal=ALICE).status, harness.paid) == ("failed", [])
    assert get_error_codes(get_last_result(agent.model.requests[1])) == ["denied"]


def test_resume_waits_for_write_that_approver_is_running(make_harness, caller_is_waiting):
    payment_started = threading.Event()
    harness = make_harness(after_payment=lambda: (payment_started.set(), caller_is_waiting.wait(60)))
    agent = harness.make_agent(make_refund(900), "Refunded.")
    run = agent.run("Refund it", principal=ALICE)
    approve = partial(harness.runtime.approve, run.outcomes[0].operation_id, by=APPROVER)
    run_concurrently(approve, lambda: payment_started.wait() and agent.resume(run.id, principal=ALICE))
    assert (get_last_result(agent.model.requests[1])["status"], harness.paid) == ("success", [900])


@pytest.mark.parametrize("other_principal", [duly.Principal("bob", scopes="refund"), duly.Principal("alice", "other")])
def test_only_starting_principal_can_resume(harness, other_principal):
    agent = harness.make_agent(QUESTION, "Their own run.", ask_user=True)
    run = agent.run("Go", principal=ALICE, request="r1")
    for run_id in (run.id, "run_nothing", "\0"):
        with pytest.raises(duly.Rejected) as caught:
            agent.resume(run_id, principal=other_principal, answer="x")
        assert caught.value.layer == "authorization"
    assert agent.run("Go", principal=other_principal, request="r1").output == "Their own run."


def test_ended_run_is_returned_unchanged(make_harness):
    class Receipt(BaseModel):
        amount: Decimal

    final = {"action": "final_Receipt", "arguments": '{"amount": 20.000000000000000001}'}
    options = {"output": Receipt, "reasoning": True}
    run = make_harness().make_agent(
        make_call("think", thought="\0"), make_refund(REJECTED_AMOUNT), make_refund(20), final, **options
    )
    run = run.run("Refund it", principal=ALICE, request="r1")
    harness = make_harness()
    agent = harness.make_agent(**options)
    for reloaded in (agent.resume(run.id, principal=ALICE), agent.run("Refund it", principal=ALICE, request="r1")):
        assert (reloaded, reloaded.messages) == (run, run.messages)
    assert (run.output.amount, harness.paid) == (Decimal("20.000000000000000001"), [20])


def test_status_of_ended_run_follows_ledger(harness):
    agent = harness.make_agent(make_refund(UNKNOWN_AMOUNT), "Unsure.")
    run = agent.run("Refund it", principal=ALICE)
    harness.runtime.resolve(run.outcomes[0].operation_id, by=APPROVER, applied=True)
    assert (run.status, agent.resume(run.id, principal=ALICE).status) == ("unsettled", "done")


def test_same_request_with_different_prompt_is_rejected(harness):
    agent = harness.make_agent(make_refund(20), "Refunded.")
    agent.run("Refund order_1", principal=ALICE, request="r1")
    with pytest.raises(ValueError, match="another prompt"):
        agent.run("Refund order_2", principal=ALICE, request="r1")


def test_resume_after_provider_error_repeats_nothing(make_harness):
    with pytest.raises(duly.ModelError) as caught:
        make_harness().make_agent(make_refund(20), Unavailable("503", 503)).run("Refund it", principal=ALICE)
    harness = make_harness()
    agent = harness.make_agent("Refunded.")
    run = agent.resume(caught.value.run_id, principal=ALICE)
    assert (run.status, len(run.outcomes), harness.paid) == ("done", 1, [20])
    assert get_last_result(agent.model.requests[0])["value"] == "paid 20"


@pytest.mark.parametrize(
    ("crash_point", "requests"),
    [("request 2", 4), ("rule 20", 2), ("payment 1", 2), ("request 3", 2), ("payment 2", 1)],
)
def test_killed_run_is_continued_and_pays_once(make_harness, tmp_path, ledger, crash_point, requests):
    crash_target.run_until_killed(tmp_path, ledger, crash_point, "ticket-7")
    harness = make_harness(verifiable=True, lease=crash_target.LEASE)
    agent = harness.make_agent(*[crash_target.get_next_reply] * 4)
    run = agent.run("Refund it", principal=ALICE, request="ticket-7")
    assert harness.paid == [20, 30]
    assert (run.status, run.output, len(agent.model.requests)) == ("done", "Refunded twice.", requests)
    assert [outcome.status for outcome in run.outcomes] == ["success", "success"]
    assert_calls_have_results(run.messages)


def test_concurrent_resumes_execute_once_across_lease_renewals(make_harness):
    run = make_harness().make_agent(QUESTION, ask_user=True).run("Go", principal=ALICE)
    get_stored_run = partial(make_harness().query_ledger, runs.get_run, run.id)

    def reply_after_first_lease(request):
        first_expiry = get_stored_run().leased_until
        wait_until(lambda: get_stored_run().leased_until > first_expiry + 1.2)
        return make_refund(20)

    model = ScriptedModel([reply_after_first_lease, "Refunded."])
    agents = [duly.Agent(model, runtime=make_harness(lease=0.9).runtime, ask_user=True) for _ in range(3)]
    results = run_concurrently(*(partial(agent.resume, run.id, principal=ALICE, answer="x") for agent in agents))
    assert [(result.status, result.output) for result in results] == [("done", "Refunded.")] * 3
    assert (len(model.requests), make_harness().paid) == (2, [20])


def test_duplicate_answer_does_not_answer_next_question(harness, caller_is_waiting):
    def ask_again(request):
        assert caller_is_waiting.wait(60)
        return make_call("ask_user", question="Really?")

    agent = harness.make_agent(QUESTION, ask_again, ask_user=True)
    run = agent.run("Go")
    results = run_concurrently(*[partial(agent.resume, run.id, answer="yes")] * 2)
    assert [result.question for result in results] == ["Really?"] * 2


def test_concurrent_runs_of_one_request_use_one_reply(make_harness):
    barrier = threading.Barrier(2)

    def make_script(amount):
        return [lambda request: (barrier.wait(), make_refund(amount))[1], f"Paid {amount}."]

    agents = [make_harness().make_agent(*make_script(amount)) for amount in (20, 30)]
    results = run_concurrently(*(partial(agent.run, "Refund it", principal=ALICE, request="r1") for agent in agents))
    [amount] = make_harness().paid
    assert [result.output for result in results] == [f"Paid {amount}."] * 2


def test_abandoned_stream_loses_lease_and_writes_nothing(make_harness):
    harness = make_harness(lease=0.1)
    abandoned = harness.make_agent(make_refund(20), make_refund(30)).stream("Refund it", principal=ALICE, request="r1")
    assert [next(abandoned).type for _ in range(3)] == ["proposal", "outcome", "proposal"]
    run = make_harness().make_agent("One is enough.").run("Refund it", principal=ALICE, request="r1")
    assert list(abandoned)[-1].run.output == run.output == "One is enough."
    assert harness.paid == [20]


def test_run_cancelled_during_write_continues_without_paying_again(make_harness):
    payment_started, release = threading.Event(), threading.Event()
    harness = make_harness(after_payment=lambda: (payment_started.set(), release.wait()))
    agent = harness.make_agent(make_refund(20), "Refunded.")

    async def main():
        task = asyncio.create_task(agent.arun("Refund it", principal=ALICE, request="r1"))
        await asyncio.to_thread(payment_started.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        release.set()
        return await agent.arun("Refund it", principal=ALICE, request="r1")

    assert (asyncio.run(main()).output, harness.paid) == ("Refunded.", [20])


def test_entry_size_is_independent_of_history_length(harness):
    run = harness.make_agent(*[make_refund(20, f"order_{n}") for n in range(40)], "Done.", max_steps=50).run(
        "Go", principal=ALICE
    )
    entries = harness.list_entries(run.id)
    assert len(entries) == 41 and len(entries[-2]) < 1.2 * len(entries[2])


def test_resuming_waiting_run_stores_nothing(harness):
    agent = harness.make_agent(make_refund(900))
    run = agent.run("Go", principal=ALICE)
    before = harness.query_ledger(runs.get_run, run.id)
    agent.resume(run.id, principal=ALICE)
    assert harness.query_ledger(runs.get_run, run.id) == before


def test_runs_are_listed_by_state_and_found_by_request(make_harness):
    harness = make_harness()
    asking = harness.make_agent(QUESTION, ask_user=True).run("Go", principal=ALICE)
    waiting = harness.make_agent(make_refund(900)).run("Go", principal=ALICE, request="r2")
    answered = harness.make_agent(make_refund(20), "Done.").run("Go", principal=ALICE)
    for state, run in {"asking": asking, "waiting": waiting, "answered": answered}.items():
        assert [stored.id for stored in harness.query_ledger(runs.list_runs, state)] == [run.id]
    assert (
        harness.query_ledger(runs.list_runs, "waiting", "", 10, "other")
        == harness.query_ledger(runs.list_runs, "waiting", waiting.id)
        == []
    )
    assert harness.query_ledger(runs.get_run_by_request, "default", "alice", "r2").id == waiting.id


def test_closed_stream_continues_without_paying_again(harness):
    agent = harness.make_agent(make_refund(20), "Refunded.")
    events = agent.stream("Refund it", principal=ALICE, request="r1")
    assert [next(events).type for _ in range(2)] == ["proposal", "outcome"]
    events.close()
    assert (agent.run("Refund it", principal=ALICE, request="r1").status, harness.paid) == ("done", [20])


def test_immediate_approval_does_not_make_run_wait(harness):
    def approve_at_once(outcome):
        runtime.approve(outcome.operation_id, by=APPROVER)

    runtime = duly.Runtime(harness.runtime.tools.values(), on_pending=approve_at_once)
    run = duly.Agent(ScriptedModel([make_refund(900), "Refunded."]), runtime=runtime).run("Go", principal=ALICE)
    assert (run.status, harness.paid) == ("done", [900])


def test_unknown_run_error_can_be_pickled(harness):
    with pytest.raises(duly.Rejected) as caught:
        harness.make_agent().resume("run_missing")
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (type(restored), str(restored)) == (type(caught.value), str(caught.value))
