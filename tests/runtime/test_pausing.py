"""Pausing and resuming writes."""

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import pauses
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool


def test_pause_rejects_new_writes_of_every_runtime_until_it_is_lifted(create_harness, service):
    harness, operator = create_harness(), create_harness(tools=[])
    harness.submit(make_refund_call(1))

    assert [operator.pause_writes(by=APPROVER, reason="incident 7") for _ in range(2)] == [True, False]
    rejected = harness.submit(make_refund_call(2))
    assert (rejected.status, get_error_codes(rejected), rejected.retryable) == ("rejected", ["paused"], True)
    assert get_error_codes(harness.check(make_refund_call(2), principal=ALICE)) == ["paused"]
    assert get_error_codes(harness.submit([make_refund_call(2)], atomic=True)[0]) == ["paused"]
    assert harness.submit(make_refund_call(1)).replayed
    assert [(pause.by, pause.reason) for pause in harness.list_pauses()] == [("boss", "incident 7")]
    assert service.list_amounts() == [1]

    assert [operator.resume_writes(by="dana") for _ in range(2)] == [True, False]
    harness.submit(make_refund_call(2))
    assert service.list_amounts() == [1, 2]
    events = run_sync(harness.runtime.ledger.read(BLOCKING_IO, pauses.list_pause_events))
    assert [(event.event, event.by) for event in events] == [("unpause", "dana"), ("pause", "boss")]


@pytest.mark.parametrize(
    ("tool", "tenant", "expected_writes"),
    [
        ("lock", None, ["ring a", "ring b"]),
        (None, "a", ["lock b", "ring b"]),
        ("lock", "a", ["lock b", "ring a", "ring b"]),
    ],
)
def test_pause_stops_only_its_tool_and_tenant(ledger, tool, tenant, expected_writes):
    writes = []

    def record_write(ctx):
        writes.append(f"{ctx.tool} {ctx.principal.tenant}")

    with duly.Runtime([duly.write(record_write, name=name) for name in ("lock", "ring")], ledger) as runtime:
        runtime.pause_writes(tool, tenant)
        assert not runtime.resume_writes()
        for name, caller_tenant in [("lock", "a"), ("lock", "b"), ("ring", "a"), ("ring", "b")]:
            runtime.execute({"action": name}, request="r1", principal=duly.Principal("alice", caller_tenant))
    assert writes == expected_writes


def test_approved_write_waits_and_then_runs_once(create_harness, service):
    harness = create_harness(limits=duly.Limit(0, then="approval"), editable="amount")
    pending = harness.submit(make_refund_call())
    harness.pause_writes()

    assert get_error_codes(harness.submit(make_refund_call(5, "order_2"))) == ["paused"]
    assert harness.check_edits(pending.operation_id, {"amount": 100}).valid
    approved = harness.approve(pending.operation_id, APPROVER)
    harness.reconcile()
    assert (approved.status, get_error_codes(approved)[-1], service.payments) == ("pending", "paused", [])

    harness.resume_writes()
    harness.reconcile()
    assert service.list_amounts() == [199]


def test_unknown_write_is_not_sent_again_during_a_pause(service):
    tool = make_refund_tool(dedupes=600)
    with duly.Runtime([tool], deps=service) as runtime:
        service.inject_fault("error_before_commit")
        service.reachable = False
        runtime.execute(make_refund_call(), request="r1", principal=ALICE)
        service.reachable = True
        runtime.pause_writes(tool)
        runtime.reconcile()
        assert service.payments == []
        runtime.resume_writes(tool)
        runtime.reconcile()
    assert service.list_amounts() == [199]


def test_atomic_batch_waits_at_a_pause_and_resumes():
    writes = []

    @duly.write
    def book(leg: int):
        writes.append(leg)
        if leg == 1:
            runtime.pause_writes()

    book.compensate(lambda leg: writes.append(-leg))
    with duly.Runtime([book]) as runtime:
        outcomes = runtime.execute_all([duly.Proposal("book", {"leg": n}) for n in (1, 2)], request="r1", atomic=True)
        assert ([outcome.status for outcome in outcomes], writes) == (["success", "pending"], [1])
        runtime.resume_writes()
        runtime.reconcile()
    assert writes == [1, 2]


def test_misspelled_tool_is_an_error():
    with duly.Runtime([make_refund_tool()]) as runtime, pytest.raises(ValueError, match="Did you mean `refund_order`"):
        runtime.pause_writes("refund_ordr")
