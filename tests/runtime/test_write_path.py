"""The shortcuts of the write path: no read before the intent, and one thread switch for an async caller."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

import duly
from duly.concurrency import BLOCKING_IO, USER_THREADS, ThreadPool, run_sync
from duly.core import ANONYMOUS
from duly.ledger import Ledger, operations, sqlite
from tests.support.outcomes import get_error_codes
from tests.support.polling import wait_until

CALL = {"action": "pay", "arguments": {"amount": 5}}


class GatedLedger(Ledger):
    """Stops inside the transaction of its commit number `gated_commit`, until `release` is set."""

    def __init__(self, location, gated_commit):
        super().__init__(location)
        self.entered, self.release, self._remaining = threading.Event(), threading.Event(), gated_commit

    async def write(self, io, callback, *, exclusive=False):
        def run_gated(transaction):
            self._remaining -= 1
            if self._remaining == 0:
                self.entered.set()
                self.release.wait(30)
            return callback(transaction)

        return await super().write(io, run_gated, exclusive=exclusive)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @duly.write
    def pay(amount: int) -> int:
        paid.append(amount)
        return amount

    return pay


def cancel_during_commit(runtime):
    async def cancel_call():
        task = asyncio.create_task(runtime.aexecute(CALL, request="r1"))
        await asyncio.to_thread(runtime.ledger.entered.wait, 30)
        task.cancel()
        await asyncio.sleep(0)
        runtime.ledger.release.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_call())


def test_cancellation_during_the_intent_does_not_call_the_tool(tmp_path, pay, paid):
    with duly.Runtime([pay], GatedLedger(tmp_path / "ledger.db", 1)) as runtime:
        cancel_during_commit(runtime)

        assert [(each.status, get_error_codes(each)) for each in runtime.operations()] == [("failure", ["cancelled"])]
    assert paid == []


def test_cancellation_during_the_result_leaves_it_undelivered(tmp_path, pay, paid):
    with duly.Runtime([pay], GatedLedger(tmp_path / "ledger.db", 2)) as runtime:
        cancel_during_commit(runtime)
        retry = runtime.execute(CALL, request="r2")

    assert (retry.status, retry.replayed, paid) == ("success", True, [5])


def test_an_async_write_takes_one_thread_switch(tmp_path, pay, paid, monkeypatch):
    pools, submit = [], ThreadPool.submit
    monkeypatch.setattr(ThreadPool, "submit", lambda pool, function: pools.append(pool) or submit(pool, function))
    with duly.Runtime([pay], tmp_path / "ledger.db") as runtime:
        asyncio.run(runtime.aexecute(CALL, request="r1"))

        assert (pools, paid) == ([USER_THREADS], [5])


def test_a_replay_needs_no_write_lock(tmp_path, pay, paid, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_SECONDS", 0.01)
    path = tmp_path / "ledger.db"
    with duly.Runtime([pay], path) as runtime:
        runtime.execute(CALL, request="r1")
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")

            assert runtime.execute(CALL, request="r1").replayed
            assert get_error_codes(runtime.execute(CALL, request="r2")) == ["ledger_unavailable"]
    assert paid == [5]


def test_a_job_that_fails_after_a_change_is_rolled_back_alone(tmp_path):
    driver, entered, release = sqlite.SQLiteDriver(tmp_path / "ledger.db"), threading.Event(), threading.Event()

    def set_key(name, transaction):
        operations.set_keys(transaction, [(name, "op")])
        if name == "b":
            raise ValueError(name)

    with closing(driver), ThreadPoolExecutor(4) as pool:
        pool.submit(driver.write, lambda _: (entered.set(), release.wait(30)))
        entered.wait(30)
        futures = [pool.submit(driver.write, partial(set_key, name)) for name in "abc"]
        wait_until(lambda: len(driver._commit_queue._jobs) == 4)
        release.set()

        assert [future.exception() is None for future in futures] == [True, False, True]
        rows = driver.read(lambda transaction: [transaction.fetch_rows("get_key", name=name) for name in "abc"])
        assert rows == [[("op",)], [], [("op",)]]


def test_events_in_the_record_and_in_rows_form_one_history(ledger):
    @duly.write(confirm=True)
    def pay(amount: int) -> int:
        return amount

    with duly.Runtime([pay], ledger) as runtime:
        operation_id = runtime.execute(CALL, request="r1").operation_id
        runtime.approve(operation_id, by=ANONYMOUS)
        events = run_sync(runtime.ledger.read(BLOCKING_IO, partial(operations.list_events, operation_id=operation_id)))

    assert [event.state for event in events][:1] + [event.event for event in events][-2:] == [
        "pending",
        "start",
        "succeed",
    ]


def test_an_unknown_write_that_no_key_leads_to_stops_a_reworded_call(tmp_path, paid):
    def pay(order: int, note: str) -> None:
        paid.append(order)
        raise TimeoutError

    def execute_call(tool, note):
        with duly.Runtime([tool], tmp_path / "ledger.db") as runtime:
            return runtime.execute(duly.Proposal("pay", {"order": 7, "note": note}), request=note)

    execute_call(duly.write(pay), "first")
    retry = execute_call(duly.write(resource="order:{order}")(pay), "second")

    assert (get_error_codes(retry), paid) == (["resource_unsettled"], [7])


def test_a_result_keeps_what_changed_in_the_record_while_the_tool_ran(ledger):
    def mark_referenced(transaction):
        [operation] = operations.list_operations(transaction, "", 1, None, None)
        operations.update_operation(transaction, operation, is_referenced=True)

    @duly.write
    def pay(amount: int) -> int:
        run_sync(runtime.ledger.write(BLOCKING_IO, mark_referenced))
        return amount

    with duly.Runtime([pay], ledger) as runtime:
        outcome = runtime.execute(CALL, request="r1")
        get_record = partial(operations.get_operation, operation_id=outcome.operation_id)
        record = run_sync(runtime.ledger.read(BLOCKING_IO, get_record))

    assert (outcome.status, record.state, record.is_referenced) == ("success", "success", True)
