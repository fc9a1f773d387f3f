"""Real processes that race, or that stall."""

import signal
from collections import Counter
from functools import partial

import duly
from tests.support.bank import APPROVER, CONTRACTS, make_pay_call, make_pay_tool
from tests.support.outcomes import get_error_codes
from tests.support.polling import wait_until
from tests.support.processes import FORK, ChildProcess, instrument_steps, make_signal_hook, run_concurrently


def test_concurrent_duplicates_pay_once_and_all_get_success(open_runtime, bank):
    runtime, orders = open_runtime(), [f"order{number}" for number in range(10)]

    results = run_concurrently([lambda: [runtime.execute(make_pay_call(order), request="r1") for order in orders]] * 4)

    assert [bank.paid(order) for order in orders] == [[100]] * 10
    assert Counter((outcome.status, outcome.replayed) for item in results for outcome in item) == {
        ("success", False): 10,
        ("success", True): 30,
    }


def test_racing_payments_never_pass_what_a_rule_allows(open_runtime, bank):
    runtime, orders = open_runtime(), [f"order{number}" for number in range(10)]

    def pay_each(request):
        return [runtime.execute(make_pay_call(order, 600), request=request) for order in orders]

    run_concurrently([partial(pay_each, request) for request in "wxyz"])

    assert [bank.paid(order) for order in orders] == [[600]] * 10


def test_racing_payments_on_separate_resources_never_pass_a_limit(open_runtime, bank):
    runtime = open_runtime(limits=duly.Limit(100, of="amount", per="request"))
    requests, barrier = [f"r{number}" for number in range(10)], FORK.Barrier(4)
    runtime.tools["pay"].rule(lambda: {"arrival": barrier.wait(60)})  # so that all four commit at one moment

    def pay_each(order):
        return [runtime.execute(make_pay_call(order), request=request) for request in requests]

    run_concurrently([partial(pay_each, order) for order in "wxyz"])

    assert sum(len(bank.paid(order)) for order in "wxyz") == 10


def test_racing_approvers_pay_once(open_runtime, bank):
    runtime, orders = open_runtime(limits=duly.Limit(0, then="approval")), [f"order{number}" for number in range(5)]
    pending = [runtime.execute(make_pay_call(order), request="r1").operation_id for order in orders]

    results = run_concurrently([lambda: [runtime.approve(item, APPROVER).status for item in pending]] * 4)

    assert results == [["success"] * 5] * 4
    assert [bank.paid(order) for order in orders] == [[100]] * 5


def test_racing_tools_never_pass_a_shared_limit(ledger, bank):
    limit, barrier = duly.Limit(100, of="amount", per="tenant", by="amount", name="payouts"), FORK.Barrier(4)
    tools, amounts = [make_pay_tool(name=f"pay_{order}", limits=limit) for order in "wxyz"], range(51, 61)

    def pay_each(order):
        calls = [duly.Proposal(f"pay_{order}", {"order": order, "amount": amount}) for amount in amounts]
        return [runtime.execute(call, request=order) for call in calls]

    with duly.Runtime(tools, ledger, deps=bank, rules=[lambda: {"arrival": barrier.wait(60)}]) as runtime:
        run_concurrently([partial(pay_each, order) for order in "wxyz"])

    assert sorted(amount for order in "wxyz" for amount in bank.paid(order)) == list(amounts)


def test_racing_approvers_each_count_once_towards_a_quorum(open_runtime, bank):
    runtime = open_runtime(limits=duly.Limit(0, then=duly.Approval(count=3)))
    orders, barrier = [f"order{number}" for number in range(5)], FORK.Barrier(4)
    pending = [runtime.execute(make_pay_call(order), request="r1").operation_id for order in orders]

    def approve_each(name):
        for operation_id in pending:
            barrier.wait(60)
            runtime.approve(operation_id, duly.Principal(name, scopes="approve"))

    run_concurrently([partial(approve_each, name) for name in ("ann", "ann", "bo", "bo")])
    assert [
        (bank.paid(order), sorted(runtime.outcome(item).approvers)) for order, item in zip(orders, pending, strict=True)
    ] == [([], ["ann", "bo"])] * 5

    run_concurrently([partial(approve_each, name) for name in ("ann", "cy", "dee", "eli")])
    assert [bank.paid(order) for order in orders] == [[100]] * 5


def test_no_process_pays_after_a_pause_that_arrived_while_its_rules_ran(open_runtime, bank):
    runtime, barrier = open_runtime(), FORK.Barrier(4)

    @runtime.tools["pay"].rule
    def wait_for_pause():
        barrier.wait(60)
        barrier.wait(60)

    def pause_writes():
        barrier.wait(60)
        runtime.pause_writes()
        barrier.wait(60)

    payers = [partial(runtime.execute, make_pay_call(order), request="r1") for order in "xyz"]
    *outcomes, _ = run_concurrently([*payers, pause_writes])

    assert [get_error_codes(outcome) for outcome in outcomes] == [["paused"]] * 3
    assert ([bank.paid(order) for order in "xyz"], len(list(runtime.list_decisions()))) == ([[]] * 3, 3)


def test_approved_writes_pay_once_while_pauses_race_with_reconciliation(open_runtime, bank):
    runtime, orders = open_runtime(limits=duly.Limit(0, then="approval")), [f"order{number}" for number in range(5)]
    pending = [runtime.execute(make_pay_call(order), request="r1").operation_id for order in orders]
    runtime.pause_writes()
    for operation_id in pending:
        runtime.approve(operation_id, APPROVER)
    assert [bank.paid(order) for order in orders] == [[]] * 5

    def toggle_pause():
        return [(runtime.pause_writes(), runtime.resume_writes()) for _ in range(10)]

    run_concurrently([toggle_pause, toggle_pause, *[lambda: [runtime.reconcile() for _ in range(5)]] * 2])
    runtime.reconcile()

    assert (runtime.list_pauses(), [bank.paid(order) for order in orders]) == ([], [[100]] * 5)


def test_racing_corrections_leave_one_confirmation_waiting(open_runtime, bank):
    runtime, orders = open_runtime(confirm=True), [f"order{number}" for number in range(5)]

    def propose_each(amount):
        return [runtime.execute(make_pay_call(order, amount), request=f"r{amount}").operation_id for order in orders]

    for operation_ids in run_concurrently([partial(propose_each, amount) for amount in (1, 2, 3, 4)]):
        for operation_id in operation_ids:
            runtime.approve(operation_id, duly.Principal("anonymous"))

    assert [len(bank.paid(order)) for order in orders] == [1] * 5


def test_concurrent_executors_of_a_batch_compensate_once(open_runtime, bank):
    runtime = open_runtime()

    run_concurrently(
        [
            partial(
                runtime.execute_all,
                [make_pay_call("a"), make_pay_call("b"), make_pay_call("closed")],
                request="r1",
                atomic=True,
            )
        ]
        * 4
    )

    assert (bank.paid("a"), bank.paid("b")) == ([100, -100], [100, -100])


def start_stalled_at(step_index, runtime):
    child = ChildProcess(
        lambda: instrument_steps(runtime, make_signal_hook(step_index, signal.SIGSTOP)).execute(
            make_pay_call(), request="r1"
        )
    )
    child.wait_until_stopped()
    return child


def test_stalled_write_blocks_its_resource_and_its_late_result_is_recorded(open_runtime, bank, clock):
    runtime = open_runtime(verify=True)
    child = start_stalled_at("before paying", runtime)
    clock.advance(100)
    repeat, other = (
        runtime.execute(make_pay_call(), request="r2"),
        runtime.execute(make_pay_call(amount=5), request="r2"),
    )

    child.signal(signal.SIGCONT)

    assert (repeat.status, get_error_codes(other)) == ("unknown", ["resource_unsettled"])
    assert child.result().status == runtime.outcome(repeat.operation_id).status == "success"
    assert bank.paid() == [100]


def test_a_process_that_stalls_past_its_lease_in_the_commit_does_not_call_the_tool(open_runtime, bank):
    runtime = open_runtime(lease=0.2, verify=True, settles=0)
    child = start_stalled_at("after a commit", runtime)
    wait_until(lambda: open_runtime(verify=True, settles=0).execute(make_pay_call(), request="r1").status == "success")

    child.signal(signal.SIGCONT)

    assert child.result().status == "failure"
    assert bank.paid() == [100]


def test_a_write_that_stalls_past_settles_lands_under_the_key_of_its_retry(open_runtime, bank, clock):
    runtime = open_runtime(**CONTRACTS["settles"])
    bank.honours_keys = True
    child = start_stalled_at("before paying", runtime)
    clock.advance(100)
    results = [runtime.execute(make_pay_call(), request="r1").status for _ in range(2)]

    child.signal(signal.SIGCONT)

    assert (results, child.result().status) == (["failure", "success"], "success")
    assert bank.paid() == [100]
