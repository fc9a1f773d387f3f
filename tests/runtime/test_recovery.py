"""The recovery loop and the lease renewer."""

import asyncio
import threading

import pytest

import duly
from duly.runtime.leases import LeaseRenewer
from duly.runtime.recovery import RecoveryLoop
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool
from tests.support.polling import await_until, wait_until


@pytest.mark.parametrize(("advance", "expected"), [(True, [199]), (False, [])])
def test_the_loop_runs_an_approved_write_once_and_cancelling_it_loses_nothing(ledger, service, advance, expected):
    tool = make_refund_tool()
    tool.approval(lambda: True)
    service.inject_fault("hang_before_commit")

    async def run_loop():
        loop = RecoveryLoop(lambda: runtime.executor, advance=advance)
        await loop.poll()
        task = asyncio.create_task(loop.run(0.001))
        await await_until(lambda: service.entered.is_set() == advance)
        task.cancel()
        service.release.set()
        await loop.drain()

    with duly.Runtime([tool], ledger, deps=service) as runtime, duly.Runtime([], ledger) as reviewer:
        pending = runtime.execute(make_refund_call(), request="r", principal=ALICE)
        reviewer.approve(pending.operation_id, by=APPROVER)
        asyncio.run(run_loop())
        assert service.list_amounts() == expected
        assert runtime.outcome(pending.operation_id).status == ("success" if advance else "pending")


def test_a_renewal_that_hangs_delays_no_other_and_is_not_started_twice():
    renewer, release, calls = LeaseRenewer(), threading.Event(), []

    def renew_slowly():
        calls.append("slow")
        release.wait(60)

    def renew_quickly():
        calls.append("quick")

    renewer.add(renew_slowly, 0.001)
    renewer.add(renew_quickly, 0.001)
    wait_until(lambda: calls.count("quick") > 5)
    renewer.remove(renew_slowly)
    renewer.remove(renew_quickly)
    release.set()
    assert calls.count("slow") == 1
