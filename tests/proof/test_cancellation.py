"""An async caller is cancelled at each of its awaits in turn. It receives nothing, and retries in a new request."""

import asyncio
import itertools
import threading

import pytest

import duly
from duly.concurrency import AsyncioBackend
from tests.support.bank import APPROVER, CONTRACTS, make_pay_call
from tests.support.outcomes import get_error_codes
from tests.support.polling import wait_until


class CancellingBackend(AsyncioBackend):
    """Cancels its caller just before or just after the await with the given index."""

    def __init__(self, step_index):
        self.remaining_awaits = step_index

    async def _cancel_if_due(self):
        self.remaining_awaits -= 1
        if self.remaining_awaits == -1:
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

    async def wait(self, future, timeout):
        await self._cancel_if_due()
        done = await super().wait(future, timeout)
        await self._cancel_if_due()
        return done


def run_cancelled_at(step_index, runtime, calls, **options):
    io = CancellingBackend(step_index)

    async def run_caller():
        task = asyncio.create_task(runtime.executor.execute_calls(io, calls, request="cancelled", **options))
        await asyncio.wait([task])
        assert task.cancelled() == (io.remaining_awaits < 0), "a cancellation was swallowed"
        return task.cancelled()

    return asyncio.run(run_caller())


def create_undelivered_write(runtime, bank, call):
    """Make `call` a success whose caller has only received `unknown`."""

    def lose_response(name):
        if name == "after paying":
            raise ConnectionError

    bank.step = lose_response
    unknown = runtime.execute(call, request="first")
    bank.step = lambda name: None
    assert (unknown.status, runtime.resolve(unknown.operation_id, APPROVER).status) == ("unknown", "success")


@pytest.mark.parametrize("atomic", [False, True])
def test_a_cancelled_write_is_paid_once(open_runtime, bank, atomic):
    runtime = open_runtime(**CONTRACTS["dedupes"] | {"verify": True})
    for step_index in itertools.count():
        calls = [make_pay_call(f"{name}{step_index}") for name in ("ab" if atomic else "a")]
        if not run_cancelled_at(step_index, runtime, calls, atomic=atomic):
            break
        for _ in range(2):
            outcomes = runtime.execute_all(calls, request="again", atomic=atomic)
        final_states = {(item.status, sum(bank.paid(item.arguments["order"]))) for item in outcomes}
        # A step that is cancelled before its tool is called has failed, and so its batch is undone.
        assert final_states == {("success", 100)} or (atomic and final_states <= {("failure", 0), ("rejected", 0)})
    assert step_index >= 8


def test_the_finished_writes_of_a_cancelled_batch_are_not_made_again(open_runtime, bank):
    runtime = open_runtime(verify=True)
    calls = [make_pay_call("a"), make_pay_call("b")]
    release = threading.Event()
    bank.step = lambda name: name == "after paying" and bank.paid("b") and release.wait(20)
    runtime = duly.Runtime(runtime.tools.values(), runtime.ledger, deps=bank, parallel=1)

    async def cancel_during_the_second():
        task = asyncio.create_task(runtime.aexecute_all(calls, request="cancelled"))
        await asyncio.to_thread(wait_until, lambda: bank.paid("b"))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_during_the_second())
    release.set()

    assert [outcome.replayed for outcome in runtime.execute_all(calls, request="again")] == [True, True]
    assert (bank.paid("a"), bank.paid("b")) == ([100], [100])


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("amount", [100, 99])
def test_outcome_stays_undelivered_when_its_caller_is_cancelled(open_runtime, bank, amount, atomic):
    runtime = open_runtime()
    for step_index in itertools.count():
        order = f"order{step_index}"
        create_undelivered_write(runtime, bank, make_pay_call(order))
        if not run_cancelled_at(step_index, runtime, [make_pay_call(order, amount)], atomic=atomic):
            break
        assert get_error_codes(runtime.execute(make_pay_call(order, 98), request="again")) == ["prior_outcome"]
        assert bank.paid(order) == [100]
    assert step_index >= 4


def test_batch_that_is_cancelled_while_it_logs_a_rejection_pays_once(open_runtime, bank):
    runtime = open_runtime(**CONTRACTS["dedupes"] | {"verify": True})
    for step_index in itertools.count():
        calls = [make_pay_call(f"a{step_index}"), make_pay_call(f"b{step_index}", 5000)]
        if not run_cancelled_at(step_index, runtime, calls):
            break
        runtime.execute_all(calls, request="again")
        assert bank.paid(f"a{step_index}") in ([], [100])
