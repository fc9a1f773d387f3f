import asyncio
import dataclasses
import threading
from contextvars import ContextVar

import pytest

import duly
from tests.support.outcomes import get_error_codes
from tests.support.payments import APPROVER, make_refund_call, make_refund_tool

OVER_500 = duly.Limit(500, of="amount", then="approval")
READ = {"action": "count_orders"}


@pytest.fixture
def ledger(tmp_path):
    """None of this depends on the database."""
    return tmp_path / "duly.db"


@duly.read
def count_orders() -> int:
    return 1


class CallRecorder:
    """A middleware that suspends on the event loop before and after each call."""

    def __init__(self):
        self.calls = []

    async def __call__(self, call, call_next):
        await asyncio.sleep(0)
        outcome = await call_next(call)
        await asyncio.to_thread(self.calls.append, (call.action, call.arguments.get("amount"), outcome.status))
        return outcome


async def reject_stored_writes(call, call_next):
    if call.operation_id and call.arguments["amount"] > 500:
        return duly.Outcome("rejected", call.action, {}, errors=[duly.Problem("frozen", "Not now.")], layer="rules")
    return await call_next(call)


@pytest.fixture
def recorder():
    return CallRecorder()


@pytest.fixture
def create_wrapped(create_harness):
    def create_wrapped(*middleware, **options):
        tool = make_refund_tool(**options)
        tool.compensate(lambda amount, ctx: ctx.deps.payments.append((ctx.key, "", -amount)))
        return create_harness([tool, count_orders], runtime={"middleware": middleware})

    return create_wrapped


@pytest.mark.parametrize("atomic", [False, True])
def test_each_call_of_a_batch_and_of_its_replay_is_wrapped_once(create_wrapped, recorder, service, atomic):
    harness = create_wrapped(recorder)
    for _ in range(2):
        harness.submit([make_refund_call(1, "order_1"), READ, make_refund_call(2, "order_2")], atomic=atomic)
    expected = [("refund_order", 1, "success"), ("count_orders", None, "success"), ("refund_order", 2, "success")]
    assert (recorder.calls, service.list_amounts()) == (expected * 2, [1, 2])


def test_rejections_and_compensations_are_wrapped(create_wrapped, recorder, service):
    harness = create_wrapped(recorder)
    harness.submit({"action": "missing"})
    service.inject_fault(None, "decline")
    harness.submit([make_refund_call(amount) for amount in (1, 2, 3)], atomic=True)
    assert recorder.calls == [
        ("missing", None, "rejected"),
        ("refund_order", 1, "success"),
        ("refund_order", 2, "failure"),
        ("refund_order.compensate", 1, "success"),
        ("refund_order", 3, "rejected"),
    ]


@pytest.mark.parametrize("trigger", ["approve", "reconcile", "repeat"])
def test_an_approved_write_is_wrapped_once_when_it_runs(create_wrapped, create_harness, recorder, service, trigger):
    harness = create_wrapped(recorder, limits=OVER_500)
    pending = harness.submit(make_refund_call(899))
    (harness if trigger == "approve" else create_harness([])).approve(pending.operation_id, by=APPROVER)
    if trigger == "repeat":
        harness.submit(make_refund_call(899))
    harness.reconcile()
    assert ([status for *_, status in recorder.calls], service.list_amounts()) == (["pending", "success"], [899])


def test_a_stored_write_that_a_middleware_rejects_never_runs(create_wrapped, service):
    harness = create_wrapped(reject_stored_writes, limits=OVER_500)
    pending = harness.submit(make_refund_call(899))
    assert get_error_codes(harness.approve(pending.operation_id, by=APPROVER)) == ["frozen"]
    create_wrapped(limits=OVER_500).reconcile()
    create_wrapped(reject_stored_writes).submit([make_refund_call(1), make_refund_call(600)], "r2", atomic=True)
    assert service.list_amounts() == [1, -1]


def test_the_first_middleware_is_outermost_and_the_tool_stays_on_a_sync_callers_thread():
    path = ContextVar("path")

    def make_middleware(name):
        async def append_name(call, call_next):
            path.set(path.get() + name)
            await asyncio.sleep(0)
            return await call_next(call)

        return append_name

    @duly.write
    def get_state() -> tuple[str, int]:
        return path.get(), threading.get_ident()

    path.set("0")
    with duly.Runtime([get_state], middleware=[make_middleware("1"), make_middleware("2")]) as runtime:
        assert runtime.execute({"action": "get_state"}, request="r").value == ("012", threading.get_ident())


def test_an_outcome_that_a_middleware_loses_is_undelivered(create_wrapped, service):
    async def raise_afterwards(call, call_next):
        await call_next(call)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        create_wrapped(raise_afterwards).submit(make_refund_call())
    assert create_wrapped().submit(make_refund_call(), "r2").replayed
    assert service.list_amounts() == [199]


def test_a_misused_middleware_is_named_and_runs_nothing(create_wrapped, service):
    async def return_nothing(call, call_next): ...

    async def change_arguments(call, call_next):
        return await call_next(dataclasses.replace(call, arguments={}))

    for middleware, error in [(return_nothing, TypeError), (change_arguments, ValueError)]:
        with pytest.raises(error, match=middleware.__name__):
            create_wrapped(middleware).submit(make_refund_call())
    with pytest.raises(TypeError, match=r"middleware\[0\]"):
        create_wrapped("tracing")
    assert service.list_amounts() == []
