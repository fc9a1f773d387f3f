"""A run's writes are delivered only when it returns, so a retry with no `request` does not repeat them."""

import asyncio
import gc
from contextlib import aclosing, closing

import pytest

import duly
from duly.models import Unavailable
from duly.testing import ScriptedModel
from tests.agent import crash_target
from tests.agent.harness import RUN_METHODS, UNKNOWN_AMOUNT, get_last_result, make_call, make_refund
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER

CALL = make_call("pay", order="order_1", reason="it is broken")
REWORDED_CALL = make_call("pay", order="order_1", reason="it arrived damaged")


@pytest.fixture
def payments():
    return []


@pytest.fixture(params=[{}, {"resource": "order:{order}"}, {"repeatable": True}], ids=str)
def make_agent(request, payments, tmp_path):
    @duly.write(**request.param)
    def pay(order: str, reason: str):
        payments.append(order)

    with duly.Runtime([pay], tmp_path / "ledger.db") as runtime:
        yield lambda *script, **options: duly.Agent(ScriptedModel(script), runtime=runtime, **options)


def interrupt_by_provider_error(make_agent):
    with pytest.raises(duly.ModelError):
        make_agent(CALL, Unavailable("503")).run("Refund it", principal=ALICE)


def interrupt_by_verifier_error(make_agent):
    agent = make_agent(CALL, "Refunded.")
    agent.verify(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        agent.run("Refund it", principal=ALICE)


def interrupt_by_keyboard(make_agent):
    def press_ctrl_c(request):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_agent(CALL, press_ctrl_c).run("Refund it", principal=ALICE)


def interrupt_by_closing_stream(make_agent):
    with closing(make_agent(CALL, "Refunded.").stream("Refund it", principal=ALICE)) as events:
        assert [next(events).type for _ in range(3)] == ["proposal", "outcome", "text"]


def interrupt_by_dropping_stream(make_agent):
    cycle = [make_agent(CALL, "Refunded.").stream("Refund it", principal=ALICE)]
    cycle.append(cycle)
    assert [next(cycle[0]).type for _ in range(2)] == ["proposal", "outcome"]
    del cycle
    gc.collect()


def interrupt_by_closing_async_stream(make_agent):
    async def main():
        async with aclosing(make_agent(CALL, "Refunded.").astream("Refund it", principal=ALICE)) as events:
            assert [(await anext(events)).type for _ in range(2)] == ["proposal", "outcome"]

    asyncio.run(main())


def interrupt_by_cancellation(make_agent):
    async def cancel_run():
        asyncio.current_task().cancel()  # it takes effect at the run's last commit

    agent = make_agent(CALL, "Refunded.")
    agent.verify(cancel_run)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(agent.arun("Refund it", principal=ALICE))


def interrupt_after_delegate_returns(make_agent):
    model = ScriptedModel([make_call("delegate", task="Refund it"), Unavailable("503")])
    with pytest.raises(duly.ModelError):
        duly.Agent(model, tools=[make_agent(CALL, "Refunded.", name="delegate")]).run("Refund it", principal=ALICE)


INTERRUPTIONS = [function for name, function in list(globals().items()) if name.startswith("interrupt_")]


@pytest.mark.parametrize("interrupt", INTERRUPTIONS)
def test_retry_of_interrupted_run_replays_until_a_run_returns(make_agent, payments, interrupt):
    interrupt(make_agent)
    interrupt(make_agent)
    run = make_agent(CALL, "Refunded.").run("Refund it", principal=ALICE)
    assert (run.status, payments) == ("done", ["order_1"])
    make_agent(CALL, "Refunded.").run("Refund it again", principal=ALICE)
    assert payments == ["order_1"] * 2


@pytest.mark.parametrize("interrupt", INTERRUPTIONS)
def test_reworded_retry_of_interrupted_run_gets_prior_outcome(make_agent, payments, interrupt):
    interrupt(make_agent)
    agent = make_agent(REWORDED_CALL, "It was already refunded.")
    agent.run("Refund it", principal=ALICE)
    assert (get_error_codes(get_last_result(agent.model.requests[1])), payments) == (["prior_outcome"], ["order_1"])
    make_agent(REWORDED_CALL, "Refunded.").run("Refund it again", principal=ALICE)
    assert payments == ["order_1"] * 2


def test_retry_of_killed_run_repeats_no_write(make_harness, tmp_path, ledger):
    crash_target.run_until_killed(tmp_path, ledger, "request 4")
    harness = make_harness()
    run = harness.make_agent(*crash_target.SCRIPT).run("Refund it", principal=ALICE)
    assert (run.status, harness.paid) == ("done", [20, 30])


@pytest.mark.parametrize("method", RUN_METHODS)
@pytest.mark.parametrize("ending", ["Refunded.", make_call("ask_user", question="More?")], ids=["ended", "waiting"])
def test_returned_run_delivers_its_writes(make_harness, method, ending):
    harness = make_harness()
    for _ in range(2):
        RUN_METHODS[method](harness.make_agent(make_refund(20), ending, ask_user=True), principal=ALICE)
    assert harness.paid == [20, 20]


def test_resume_delivers_writes_of_interrupted_run(harness):
    with pytest.raises(duly.ModelError) as caught:
        harness.make_agent(make_refund(20), Unavailable("503")).run("Refund it", principal=ALICE)
    harness.make_agent(make_refund(30), "Refunded.").resume(caught.value.run_id, principal=ALICE)
    harness.make_agent(make_refund(20), "Refunded.").run("Refund it again", principal=ALICE)
    assert harness.paid == [20, 30, 20]


def test_interrupted_resume_leaves_delivered_writes_delivered(harness):
    agent = harness.make_agent(
        make_refund(20), make_call("ask_user", question="More?"), Unavailable("503"), ask_user=True
    )
    run = agent.run("Refund it", principal=ALICE)
    with pytest.raises(duly.ModelError):
        agent.resume(run.id, principal=ALICE, answer="No.")
    harness.make_agent(make_refund(20), "Refunded.").run("Refund it again", principal=ALICE)
    assert harness.paid == [20, 20]


def test_writes_in_the_ledger_of_a_delegate_are_delivered(harness, tmp_path):
    with duly.Runtime(ledger=tmp_path / "root.db") as runtime:
        for _ in range(2):
            delegate = harness.make_agent(make_refund(20), "Refunded.", name="delegate")
            model = ScriptedModel([make_call("delegate", task="Refund it"), "Refunded."])
            duly.Agent(model, runtime=runtime, tools=[delegate]).run("Refund it", principal=ALICE)
    assert harness.paid == [20, 20]


@pytest.mark.parametrize(("has_history", "payment_count"), [(True, 2), (False, 1)])
def test_status_note_delivers_resolved_write(harness, has_history, payment_count):
    agent = harness.make_agent(*[make_refund(UNKNOWN_AMOUNT), "Unsure."] * 2)
    first = agent.run("Pay January", principal=ALICE)
    harness.runtime.resolve(first.outcomes[0].operation_id, by=APPROVER, applied=True)
    agent.run("Pay February", principal=ALICE, history=first.messages if has_history else None)
    assert len(harness.paid) == payment_count


def test_status_note_that_the_model_never_answered_delivers_nothing(harness):
    agent = harness.make_agent(
        make_refund(UNKNOWN_AMOUNT), "Unsure.", Unavailable("503"), make_refund(UNKNOWN_AMOUNT), "Ok."
    )
    first = agent.run("Pay January", principal=ALICE)
    harness.runtime.resolve(first.outcomes[0].operation_id, by=APPROVER, applied=True)
    with pytest.raises(duly.ModelError):
        agent.run("Did it work?", principal=ALICE, history=first.messages)
    agent.run("Pay January", principal=ALICE)
    assert harness.paid == [UNKNOWN_AMOUNT]
