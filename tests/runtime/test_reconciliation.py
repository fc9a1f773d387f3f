import asyncio
import logging

import pytest

import duly
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool
from tests.support.polling import wait_until


@pytest.mark.parametrize("fault", ["hang_after_commit", "error_after_commit"])
def test_a_lost_response_followed_by_a_retry_pays_once(create_harness, service, fault):
    harness, service.faults = create_harness(timeout=0.3), [fault]
    assert [harness.submit(make_refund_call()).status for _ in range(2)] == ["success", "success"]
    assert service.list_amounts() == [199]


def test_an_empty_200_is_not_success_and_never_becomes_failure(create_harness, service):
    harness, service.faults = create_harness(settles=0), ["no_op"]
    outcome = harness.submit(make_refund_call())
    assert (outcome.status, get_error_codes(outcome), outcome.verified_at) == ("unknown", ["not_verified"], None)
    assert [each.status for each in harness.reconcile()] == ["unknown"]
    assert len(service.received_keys) == 1


def test_dedupes_resends_with_the_same_key_three_times_at_most(create_harness, service):
    harness, service.faults = (
        create_harness(dedupes=60),
        ["error_before_commit", "decline", "error_before_commit", "error_before_commit"],
    )
    harness.submit(make_refund_call())
    for _ in range(3):
        assert [each.status for each in harness.reconcile()] == ["unknown"]
    assert service.received_keys == service.received_keys[:1] * 3


def test_a_resend_that_returns_is_success(create_harness, service):
    harness, service.faults, service.deduplicates = (
        create_harness(dedupes=60, verify=False),
        ["error_after_commit"],
        True,
    )
    assert harness.submit(make_refund_call()).value.amount == 199
    assert (service.list_amounts(), len(service.received_keys)) == ([199], 2)


def test_nothing_is_resent_once_dedupes_has_passed(create_harness, service):
    harness, service.faults = create_harness(dedupes=0.01, timeout=0.1, verify=False), ["hang_after_commit"]
    assert harness.submit(make_refund_call()).status == "unknown"
    assert service.list_amounts() == [199]


def test_settles_turns_not_found_into_failure_and_the_retry_takes_the_key(create_harness, service, clock):
    harness, service.faults = create_harness(settles=100), ["error_before_commit"]
    unknown = harness.submit(make_refund_call())
    assert unknown.status == "unknown"
    clock.advance(101)
    assert harness.reconcile()[0].status == "failure"
    report = harness.submit(make_refund_call(), "r2")
    assert (report.status, report.retryable, service.list_amounts()) == ("failure", True, [])
    harness.submit(make_refund_call(), "r2")
    assert (service.list_amounts(), len(set(service.received_keys))) == ([199], 1)


def test_settles_waits_for_a_live_attempt_whose_late_result_is_recorded(create_harness, service):
    harness, service.faults = create_harness(settles=0, timeout=0.05), ["hang_before_commit"]
    unknown = harness.submit(make_refund_call())
    assert [each.status for each in harness.reconcile()] == ["unknown"]
    service.release.set()
    wait_until(lambda: harness.outcome(unknown.operation_id).status == "success")
    assert harness.submit(make_refund_call(), "r2").value.amount == 199
    assert service.list_amounts() == [199]


def test_a_write_that_returns_after_being_resolved_as_not_applied_is_success(create_harness, service):
    harness, service.faults = (
        create_harness(timeout=0.05, limits=[duly.Limit(200, of="amount")]),
        ["hang_before_commit"],
    )
    unknown = harness.submit(make_refund_call())
    assert harness.resolve(unknown.operation_id, by=APPROVER, applied=False).status == "failure"
    service.release.set()
    wait_until(lambda: harness.outcome(unknown.operation_id).status == "success")
    assert [get_error_codes(harness.submit(make_refund_call(5))) for _ in range(2)] == [
        ["prior_outcome"],
        ["limit_exceeded"],
    ]


def test_verify_may_report_a_failure(create_harness, service):
    tool, service.faults = make_refund_tool(verify=False), ["error_before_commit"]

    @tool.verify
    def bounced():
        raise duly.Fail("bounced", "It bounced.")

    outcome = create_harness([tool]).submit(make_refund_call())
    assert (outcome.status, get_error_codes(outcome)) == ("failure", ["bounced"])


def test_a_result_that_breaks_its_annotation_is_unknown(create_harness):
    @duly.write
    def count() -> int:
        return "many"

    outcome = create_harness([count]).submit({"action": "count"})
    assert (outcome.status, get_error_codes(outcome)) == ("unknown", ["invalid_result"])


def test_the_outcome_of_a_cancelled_call_is_undelivered(ledger, service):
    runtime, service.faults = duly.Runtime([make_refund_tool()], ledger, deps=service), ["hang_before_commit"]

    async def cancel_call():
        task = asyncio.create_task(runtime.aexecute(make_refund_call(), request="r1", principal=ALICE))
        await asyncio.to_thread(service.entered.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_call())
    assert [each.status for each in runtime.operations()] == ["unknown"]
    service.release.set()
    wait_until(lambda: list(runtime.operations("success")))
    assert runtime.execute(make_refund_call(), request="r2", principal=ALICE).replayed
    assert service.list_amounts() == [199]


def test_async_tools_and_hooks_work_under_either_form(create_harness):
    paid = []

    @duly.write(timeout=5)
    async def pay(amount: int, ctx: duly.Context) -> int:
        await asyncio.sleep(0)
        paid.append(ctx.facts["fee"] + amount)
        return amount

    @pay.rule
    async def fee():
        return {"fee": 1}

    @pay.verify
    async def found():
        return paid

    assert create_harness([pay]).submit({"action": "pay", "arguments": {"amount": "3"}}).evidence == paid == [4]


def test_an_exceptions_text_reaches_only_the_log_and_only_when_asked_for(create_harness, service, caplog):
    harness, service.faults = create_harness(verify=False), ["error_after_commit", "error_after_commit"]
    outcome = harness.submit(make_refund_call())
    assert "hunter2" not in repr(outcome) + caplog.text and "ConnectionError" in caplog.text
    with caplog.at_level(logging.INFO):
        harness.submit(make_refund_call(order_id="order_2"))
    assert "hunter2" in caplog.text


def test_write_is_verified_after_a_rollback_removes_a_defaulted_parameter(ledger):
    paid_keys = []

    def pay_with_option(order: int, ctx, notify: bool = False):
        paid_keys.append(ctx.key)
        raise TimeoutError

    with duly.Runtime([duly.write(pay_with_option, name="pay")], ledger) as runtime:
        runtime.execute(duly.Proposal("pay", {"order": 1}), request="r")
    earlier_release = duly.write(lambda order, ctx: paid_keys.append(ctx.key), name="pay")
    earlier_release.verify(lambda ctx: ctx.key in paid_keys)

    with duly.Runtime([earlier_release], ledger) as runtime:
        assert ([outcome.status for outcome in runtime.reconcile()], len(paid_keys)) == (["success"], 1)
