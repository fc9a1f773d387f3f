"""What the retry of an interrupted run may repeat, and which successes correct a run's failed writes."""

from contextlib import closing, suppress
from functools import partial

import pytest

import duly
from duly import Proposal
from duly.models import Unavailable
from duly.testing import ScriptedModel
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER


@pytest.fixture
def effects():
    return []


@pytest.fixture
def runtime(effects, ledger):
    @duly.write
    def refund(order: str | list[str], reason: str = ""):
        effects.append(order)

    @duly.write
    def notify(order: str, text: str):
        effects.append(text)

    @duly.write(repeatable=True)
    def ring_bell():
        effects.append("ring")
        return len(effects)

    @duly.write
    def set_temperature(degrees: int):
        effects.append(degrees)

    @duly.write(resource="account:{account}")
    def set_limit(account: str, limit: int):
        effects.append(limit)

    with duly.Runtime([refund, notify, ring_bell, set_temperature, set_limit], ledger) as runtime:
        yield runtime


def run_agent(runtime, *calls):
    return duly.Agent(ScriptedModel([*calls, "Done."]), runtime=runtime).run("Go.", principal=ALICE)


def interrupt_agent(runtime, *calls):
    with suppress(Unavailable):
        duly.Agent(ScriptedModel([*calls, Unavailable("503")]), runtime=runtime).run("Go.", principal=ALICE)


def make_refund(order, reason=""):
    return Proposal("refund", {"order": order, "reason": reason})


@pytest.mark.parametrize(
    ("first", "second", "effect_count"),
    [
        (("a_1", "Damaged."), ("a_1", "Broken."), 1),
        (("a_1", "注文1024の商品が破損していたため"), ("a_1", "注文1024が壊れて届いた"), 1),
        (("a_1", "订单1024损坏"), ("a_1", "订单1024损坏退还199元"), 1),
        (("a_1", "คำสั่งซื้อ1024เสียหาย"), ("a_1", "สินค้า1024แตก"), 1),
        (("订单1024",), ("订单2048",), 2),
        (("a.txt",), ("b.txt",), 2),
        ((["a_1", "b_1"],), (["b_1", "a_1"],), 1),
        ((["a_1", "b_1"],), (["a_1", "c_1"],), 2),
    ],
)
def test_a_retry_runs_only_if_its_identifiers_differ(runtime, effects, first, second, effect_count):
    interrupt_agent(runtime, make_refund(*first))
    run_agent(runtime, make_refund(*second))
    assert len(effects) == effect_count


def test_identical_repeatable_writes_replay_in_order(runtime, effects):
    calls = [Proposal("ring_bell")] * 3
    interrupt_agent(runtime, *calls[:2])
    assert [outcome.value for outcome in run_agent(runtime, *calls).outcomes] == [1, 2, 3]
    assert len(effects) == 3


@pytest.mark.parametrize(("is_delivered", "is_approved"), [(False, False), (False, True), (True, False)])
def test_a_pending_write_stops_a_similar_call_until_its_run_returns(runtime, effects, is_delivered, is_approved):
    runtime.tools["refund"].approval(lambda: True)
    agent = duly.Agent(ScriptedModel([make_refund("a_1", "it is broken")]), runtime=runtime)
    with closing(agent.stream("Go.", principal=ALICE)) as events:
        next(event for event in events if event.type == ("end" if is_delivered else "outcome"))
    if is_approved:
        runtime.approve(next(iter(runtime.operations("pending"))).operation_id, by=APPROVER)
    run_agent(runtime, make_refund("a_1", "it is damaged"))
    for outcome in list(runtime.operations("pending")):
        runtime.approve(outcome.operation_id, by=APPROVER)
    assert len(effects) == (2 if is_delivered else 1)


@pytest.mark.parametrize(
    ("call", "later_call", "is_replayed"),
    [
        (Proposal("set_temperature", {"degrees": 20}), Proposal("set_temperature", {"degrees": 25}), False),
        (make_refund("a_1"), Proposal("notify", {"order": "a_1", "text": "undo it"}), False),
        (make_refund("a_1"), make_refund("b_1"), True),
        (
            Proposal("set_limit", {"account": "bob", "limit": 1}),
            Proposal("set_limit", {"account": "carol", "limit": 2}),
            True,
        ),
    ],
)
def test_a_write_that_may_have_been_reversed_is_rejected_once(runtime, effects, call, later_call, is_replayed):
    interrupt_agent(runtime, call)
    run_agent(runtime, later_call)
    first, *_ = run_agent(runtime, call, call).outcomes
    assert (get_error_codes(first), len(effects)) == (([], 2) if is_replayed else (["prior_outcome"], 3))


def test_the_later_writes_of_the_interrupted_run_do_not_prevent_its_replay(runtime, effects):
    calls = [make_refund("a_1"), Proposal("notify", {"order": "a_1", "text": "it is refunded"})]
    interrupt_agent(runtime, calls[0])
    interrupt_agent(runtime, *calls)
    assert (run_agent(runtime, *calls).status, len(effects)) == ("done", 2)


@pytest.mark.parametrize(
    ("replies", "status"),
    [
        ([[{"stock": {"sku_1": -1}}], [{"stock": {"sku_2": 1}}]], "failed"),
        ([[{"stock": {"sku_1": -1}}], [{"stock": {"sku_1": 1}}]], "done"),
        ([[{"user_id": 1, "count": -1}], [{"user_id": 2}]], "failed"),
        ([[{"user_id": 1, "count": -1}], [{"user_id": 1}]], "done"),
        ([[{"to": ["a_1"]}], [{"to": "b_1"}]], "failed"),
        ([[{"to": ["a_1"]}], [{"to": "a_1"}]], "done"),
        ([[{"user_id": "#7"}], [{"user_id": 7}]], "done"),
        ([[{"count": -1}, {"count": -2}], [{"count": 1}]], "failed"),
        ([[{"count": -1}, {"count": -2}], [{"count": 1}, {"count": 2}]], "done"),
        ([[{"count": "x"}, {"count": "y"}], [{"count": 1}]], "failed"),
        ([[{"count": "x"}], [{"count": -1}], [{"count": -2}], [{"count": 1}]], "done"),
        ([[{"to": "bob", "count": -1}], [{"to": "carol", "count": -1}], [{"to": "carol"}]], "failed"),
    ],
)
def test_a_success_corrects_one_failed_write_with_its_target(replies, status):
    @duly.write
    def send(to: str = "", user_id: int | None = None, count: int = 0, stock: dict[str, int] | None = None):
        if min([count, *(stock or {}).values()]) < 0:
            raise duly.Fail("negative")

    with duly.Runtime([send]) as runtime:
        run = run_agent(runtime, *([Proposal("send", arguments) for arguments in reply] for reply in replies))
    assert run.status == status


@pytest.mark.parametrize(("second_value", "status"), [(1, "done"), (2, "unsettled")])
def test_an_identical_success_settles_the_run_of_an_unknown_idempotent_write(effects, second_value, status):
    @duly.write(idempotent=True)
    def put(value: int):
        effects.append(value)
        if len(effects) == 1:
            raise TimeoutError

    with duly.Runtime([put]) as runtime:
        run = run_agent(runtime, *(Proposal("put", {"value": value}) for value in (1, second_value)))
    assert (run.status, effects) == (status, [1, second_value])


@pytest.mark.parametrize(
    ("prompt", "call_count", "codes"), [("Charge and ship.", 2, []), ("Charge it.", 1, ["prior_outcome"])]
)
def test_two_tools_with_the_same_arguments_replay_only_under_the_same_prompt(prompt, call_count, codes):
    effects = []
    tools = [duly.write(partial(lambda name, order: effects.append(name), n), name=n) for n in ("charge", "ship")]
    calls = [Proposal(tool.name, {"order": "a_1"}) for tool in tools]
    agent = duly.Agent(ScriptedModel([*calls, Unavailable("503"), *calls[:call_count], "Done."]), tools=tools)
    with pytest.raises(Unavailable):
        agent.run("Charge and ship.", principal=ALICE)

    run = agent.run(prompt, principal=ALICE)

    assert (effects, get_error_codes(run.outcomes[0])) == (["charge", "ship"], codes)


def test_run_that_is_interrupted_after_a_prior_outcome_does_not_run_that_call_when_resumed(runtime, effects):
    async def interrupt_call(call, call_next):
        await call_next(call)
        raise Unavailable("the result is lost before the run stores it")

    interrupt_agent(runtime, make_refund("a_1", "it is broken"))
    with duly.Runtime(runtime.tools.values(), runtime.ledger, middleware=[interrupt_call]) as interrupted:
        agent = duly.Agent(ScriptedModel([make_refund("a_1", "it is damaged")]), runtime=interrupted)
        with pytest.raises(Unavailable):
            agent.run("Go.", principal=ALICE, request="retry")

    run = duly.Agent(ScriptedModel(["Done."]), runtime=runtime).run("Go.", principal=ALICE, request="retry")

    assert (effects, get_error_codes(run.outcomes[0])) == (["a_1"], ["prior_outcome"])
