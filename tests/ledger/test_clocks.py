"""Machines that share a PostgreSQL ledger need not agree on the time."""

import time
from contextlib import contextmanager

import pytest

import duly
from tests.support.bank import APPROVER, make_pay_call
from tests.support.outcomes import get_error_codes

YEAR_SECONDS = 365 * 86_400


@pytest.fixture
def ledger(postgres):
    return postgres.create_ledger()


@contextmanager
def skew_clock_by_a_year():
    get_time, get_time_ns = time.time, time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: get_time() + YEAR_SECONDS)
        patch.setattr(time, "time_ns", lambda: get_time_ns() + YEAR_SECONDS * 10**9)
        yield


def test_skewed_clock_expires_no_approval_and_no_limit_window(open_runtime, bank):
    runtime = open_runtime(verify=True, limits=duly.Limit(1, within=3600, then="approval"))
    runtime.execute(make_pay_call(amount=1), request="r1")
    pending = runtime.execute(make_pay_call(amount=2), request="r1")

    with skew_clock_by_a_year():
        assert get_error_codes(runtime.execute(make_pay_call(amount=3), request="r1")) == ["approval_required"]
        approved = runtime.approve(pending.operation_id, APPROVER)

    assert bank.paid() == [1, 2]
    assert abs(approved.verified_at.timestamp() - time.time()) < 3600


def test_skewed_clock_expires_no_lease(open_runtime, bank):
    runtime, observer, observed_codes = open_runtime(lease=3600), open_runtime(), []

    def observe(_):
        with skew_clock_by_a_year():
            observed_codes.extend(map(get_error_codes, observer.operations()))

    bank.step = observe
    runtime.execute(make_pay_call(), request="r1")

    assert observed_codes == [["in_progress"]] * 2


def test_failure_recorded_with_a_skewed_clock_does_not_hide_a_later_replay(open_runtime, bank):
    def make_failing_step(error, step_name):
        def run_step(name):
            if name == step_name:
                raise error

        return run_step

    runtime, bank.step = open_runtime(), make_failing_step(duly.Fail("declined"), "before paying")
    with skew_clock_by_a_year():
        assert runtime.execute(make_pay_call(), request="r1").status == "failure"
    bank.step = make_failing_step(ConnectionError(), "after paying")
    runtime.resolve(runtime.execute(make_pay_call(), request="r2").operation_id, APPROVER)

    assert [runtime.execute(make_pay_call(), request="r1").replayed for _ in range(2)] == [True, True]
    assert bank.paid() == [100]
