"""A process is killed with SIGKILL at each step of a write in turn, and another process retries."""

import itertools
import signal
from collections import Counter

import pytest

import duly
from duly.runtime.leases import Deadline
from tests.support.bank import ALICE, APPROVER, CONTRACTS, make_pay_call
from tests.support.outcomes import get_error_codes
from tests.support.processes import ChildProcess, instrument_steps, make_signal_hook

EXPIRY_SECONDS = 100  # for a lease to expire, and then for `settles` to pass


def run_killed_at(step_index, runtime, function):
    return ChildProcess(lambda: function(instrument_steps(runtime, make_signal_hook(step_index)))).result() is None


def resolve_truthfully(runtime, was_applied):
    for outcome in list(runtime.operations("unknown")):
        runtime.resolve(outcome.operation_id, APPROVER, applied=was_applied(outcome))


@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_kill_at_any_step_and_a_retry_pay_exactly_once(open_runtime, bank, clock, contract):
    runtime, first_statuses = open_runtime(**CONTRACTS[contract]), []
    for step_index in itertools.count():
        order = f"order{step_index}"

        def send(runtime, order=order):
            return runtime.execute(make_pay_call(order), request=order, principal=ALICE)

        if not run_killed_at(step_index, runtime, send):
            break
        clock.advance(EXPIRY_SECONDS)
        first = send(runtime)
        first_statuses.append(first.status)
        assert bank.paid(order) in {"success": [[100]], "failure": [[]], "unknown": [[], [100]]}[first.status]

        resolve_truthfully(runtime, lambda outcome: bool(bank.paid(outcome.arguments["order"])))
        assert [send(runtime).status for _ in range(3)][1:] == ["success", "success"]
        assert bank.paid(order) == [100]

    # Five of the eight steps lie between the two commits, and two of those before the payment.
    expected = {"bare": {"unknown": 5}, "verify": {"unknown": 2}, "settles": {"failure": 2}, "dedupes": {}}[contract]
    assert Counter(first_statuses) == expected | {"success": 8 - sum(expected.values())}


def test_a_retry_in_a_new_request_pays_again_only_if_the_result_had_been_committed(open_runtime, bank, clock):
    runtime, payments = open_runtime(**CONTRACTS["dedupes"]), []
    for step_index in range(8):
        call = make_pay_call(f"order{step_index}")
        assert run_killed_at(step_index, runtime, lambda child, call=call: child.execute(call, request="first"))
        clock.advance(EXPIRY_SECONDS)
        assert [runtime.execute(call, request="second").status for _ in range(2)] == ["success", "success"]
        payments.append(len(bank.paid(f"order{step_index}")))

    assert payments == [1, 1, 1, 1, 1, 1, 1, 2]  # the last is where the guarantee ends, but for `once_per`


def test_once_per_pays_once_whatever_the_step_and_the_request(open_runtime, bank, clock):
    runtime = open_runtime(once_per="order", **CONTRACTS["dedupes"])
    for step_index in range(8):
        call = make_pay_call(f"order{step_index}")
        assert run_killed_at(step_index, runtime, lambda child, call=call: child.execute(call, request="first"))
        clock.advance(EXPIRY_SECONDS)
        assert [runtime.execute(call, request=request).status for request in "xy"] == ["success", "success"]
        assert bank.paid(f"order{step_index}") == [100]


def test_different_write_after_a_kill_gets_prior_outcome(open_runtime, bank, clock):
    runtime = open_runtime(verify=True)
    assert run_killed_at("after paying", runtime, lambda child: child.execute(make_pay_call(), request="r1"))
    clock.advance(EXPIRY_SECONDS)

    assert get_error_codes(runtime.execute(make_pay_call(amount=99), request="r2")) == ["prior_outcome"]
    assert bank.paid() == [100]


def test_a_kill_at_any_step_of_an_approval_pays_exactly_once(open_runtime, bank, clock):
    runtime = open_runtime(limits=duly.Limit(0, then="approval"), **CONTRACTS["dedupes"])
    for step_index in itertools.count():
        pending = runtime.execute(make_pay_call(f"order{step_index}"), request="r1").operation_id
        if not run_killed_at(step_index, runtime, lambda child, pending=pending: child.approve(pending, APPROVER)):
            break
        clock.advance(EXPIRY_SECONDS)
        runtime.reconcile()
        assert runtime.approve(pending, APPROVER).status == "success"
        assert bank.paid(f"order{step_index}") == [100]
    assert step_index > 8


@pytest.mark.parametrize("last", ["open", "closed"])
def test_an_atomic_batch_killed_at_any_step_ends_whole_or_undone(open_runtime, bank, clock, last):
    runtime = open_runtime(**CONTRACTS["dedupes"] | {"verify": True})
    for step_index in itertools.count():
        orders = [f"a{step_index}", f"b{step_index}", f"{last}{step_index}"]

        def send(runtime, orders=orders):
            return runtime.execute_all(map(make_pay_call, orders), request=orders[0], atomic=True)

        if not run_killed_at(step_index, runtime, send):
            break
        clock.advance(EXPIRY_SECONDS)
        runtime.reconcile() if step_index % 2 else send(runtime)
        # What is left is a declined resend, or a compensation that was interrupted: only a person can resolve those.
        unknown_orders = [outcome.arguments["order"] for outcome in runtime.operations("unknown")]
        resolve_truthfully(runtime, lambda outcome: -100 in bank.paid(outcome.arguments["order"]))
        outcomes = send(runtime)

        if last == "open":
            assert (unknown_orders, [bank.paid(order) for order in orders]) == ([], [[100]] * 3)
        else:
            assert all(bank.paid(order) == [100, -100] for order in orders[:2] if order not in unknown_orders)
            assert all(bank.paid(order) in ([100], [100, -100]) for order in orders[:2])
        assert [outcome.status == "success" for outcome in outcomes] == [sum(bank.paid(o)) == 100 for o in orders]
    assert step_index > 25


class TestAtomicBatchOfKilledCaller:
    @pytest.fixture
    def runtime(self, open_runtime, clock):
        runtime = open_runtime(verify=True)
        assert run_killed_at("after paying", runtime, self.send)
        clock.advance(EXPIRY_SECONDS)
        runtime.reconcile()
        return runtime

    def send(self, runtime, request="first"):
        return runtime.execute_all([make_pay_call("a"), make_pay_call("b")], request=request, atomic=True)

    def test_replays_in_a_new_request_however_often_that_is_sent(self, runtime, bank):
        for _ in range(3):
            assert [outcome.status for outcome in self.send(runtime, "second")] == ["success", "success"]
        assert (bank.paid("a"), bank.paid("b")) == ([100], [100])

    def test_writes_made_by_reconcile_are_undelivered(self, runtime, bank):
        assert runtime.execute(make_pay_call("b"), request="second").replayed
        assert bank.paid("b") == [100]


@pytest.mark.parametrize("amount", [100, 99])
def test_a_batch_does_not_overtake_the_write_of_a_process_that_has_just_died(
    open_runtime, bank, clock, monkeypatch, amount
):
    runtime = open_runtime(verify=True)
    assert run_killed_at("after paying", runtime, lambda child: child.execute(make_pay_call(), request="first"))
    pause = Deadline.pause
    monkeypatch.setattr(Deadline, "pause", lambda *args: clock.advance(EXPIRY_SECONDS) or pause(*args))

    outcome, _ = runtime.execute_all([make_pay_call(amount=amount), make_pay_call("b")], request="second", atomic=True)

    assert bank.paid() == [100]
    assert get_error_codes(outcome) == ([] if amount == 100 else ["prior_outcome"])


def test_ctrl_c_at_any_step_loses_nothing(open_runtime, bank, clock):
    runtime = open_runtime(**CONTRACTS["dedupes"])

    def run_interrupted(step_index, call):
        with pytest.raises(KeyboardInterrupt):
            instrument_steps(runtime, make_signal_hook(step_index, signal.SIGINT)).execute(call, request="first")
        return True

    for step_index in range(8):
        call = make_pay_call(f"order{step_index}")
        assert ChildProcess(lambda step_index=step_index, call=call: run_interrupted(step_index, call)).result()
        clock.advance(EXPIRY_SECONDS)
        assert runtime.execute(call, request="second").status == "success"
        assert bank.paid(f"order{step_index}") == [100]


@pytest.mark.parametrize("resource", ["order:{order}", "one for all"])
def test_a_plain_batch_killed_at_any_step_is_not_made_again_in_a_new_request(open_runtime, bank, clock, resource):
    opened, payments = open_runtime(resource=resource, **CONTRACTS["dedupes"]), []
    runtime = duly.Runtime(opened.tools.values(), opened.ledger, deps=bank, parallel=1)
    for step_index in itertools.count():
        orders = [f"a{step_index}", f"b{step_index}"]

        def send(runtime, request="first", orders=orders):
            return runtime.execute_all(map(make_pay_call, orders), request=request)

        if not run_killed_at(step_index, runtime, send):
            break
        clock.advance(EXPIRY_SECONDS)
        assert [outcome.status for outcome in send(runtime, "second")] == ["success", "success"]
        payments.append([len(bank.paid(order)) for order in orders])

    assert payments == [[1, 1]] * 18 + [[2, 2]]  # as for one call, it ends with the last commit


class TestAPlainBatchKilledInItsSecondCall:
    @pytest.fixture
    def runtime(self, open_runtime, bank):
        opened = open_runtime(verify=True)
        runtime = duly.Runtime(opened.tools.values(), opened.ledger, deps=bank, parallel=1)
        assert run_killed_at(
            8, runtime, lambda child: child.execute_all([make_pay_call("a"), make_pay_call("b")], request="first")
        )
        return runtime

    def test_replays_its_first_without_waiting_for_the_lease(self, runtime, bank):
        assert runtime.execute(make_pay_call("a"), request="second").replayed
        assert bank.paid("a") == [100]

    def test_different_write_gets_prior_outcome_after_the_lease(self, runtime, bank, clock):
        clock.advance(EXPIRY_SECONDS)
        assert get_error_codes(runtime.execute(make_pay_call("a", 99), request="second")) == ["prior_outcome"]
        assert bank.paid("a") == [100]
