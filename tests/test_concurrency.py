"""The thread pools are bounded, and tools that hang cannot starve the ledger."""

import asyncio
import threading
from functools import partial

import pytest

import duly
from duly import concurrency
from duly.concurrency import Backoff, ThreadPool
from tests.support.polling import await_until


def test_pool_runs_every_job_on_at_most_max_threads():
    pool, release = ThreadPool(3), threading.Event()

    futures = [pool.submit(lambda: (release.wait(60), threading.get_ident())[1]) for _ in range(50)]
    release.set()

    assert len({future.result(60) for future in futures}) == 3


def test_job_that_waits_for_a_nested_job_does_not_deadlock():
    pool = ThreadPool(1)

    assert pool.submit(lambda: pool.submit(lambda: 7).result(5)).result(60) == 7


def test_cancelled_job_does_not_start():
    pool, release, started = ThreadPool(1), threading.Event(), []
    pool.submit(partial(release.wait, 60))

    pool.submit(partial(started.append, "cancelled")).cancel()
    last = pool.submit(partial(started.append, "last"))
    release.set()
    last.result(60)

    assert started == ["last"]


def test_job_that_was_queued_for_too_long_does_not_start(monkeypatch):
    monkeypatch.setattr(concurrency, "MAX_QUEUE_SECONDS", -1)
    started = []

    with pytest.raises(TimeoutError):
        ThreadPool(1).submit(partial(started.append, 1)).result(60)

    assert started == []


def test_concurrent_writes_share_a_bounded_pool_and_all_run(monkeypatch):
    monkeypatch.setattr(concurrency, "USER_THREADS", ThreadPool(4))
    release, thread_ids = threading.Event(), []

    @duly.write(resource="order:{order}")
    def refund(order: int):
        thread_ids.append(threading.get_ident())
        release.wait(60)

    async def execute_writes(runtime):
        calls = [duly.Proposal("refund", {"order": order}) for order in range(20)]
        outcomes = asyncio.gather(*(runtime.aexecute(call, request="r") for call in calls))
        await await_until(lambda: len(list(runtime.operations())) == 20)  # the ledger works while the tools hang
        release.set()
        return await outcomes

    with duly.Runtime([refund]) as runtime:
        assert {outcome.status for outcome in asyncio.run(execute_writes(runtime))} == {"success"}
    assert (len(thread_ids), len(set(thread_ids))) == (20, 4)


def test_backoff_doubles_up_to_its_maximum_and_resets():
    backoff = Backoff(1, 5)

    assert [backoff.next_delay() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next_delay() == 1
