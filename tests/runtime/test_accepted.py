"""Writes that a backend accepts now and settles later."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger.admin import prune_ledger
from duly.ledger.operations import list_backlog
from duly.testing import ScriptedModel, crash_test
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER


class AsyncBackend:
    """`refunds` has the amount, idempotency key and status of each request, by reference."""

    def __init__(self):
        self.refunds, self._numbers, self.on_request = {}, itertools.count(1), lambda reference: None

    def make_tool(self, verify=False, **options):
        @duly.write(**options)
        def refund(order: str, amount: int, ctx: duly.Context):
            reference = f"re_{next(self._numbers)}"
            self.refunds[reference] = {"amount": amount, "key": ctx.key, "status": "open"}
            self.on_request(reference)
            return duly.Accepted({"amount": amount}, reference=reference)

        if verify:
            refund.verify(self.find_refund)
        return refund

    def find_refund(self, ctx: duly.Context):
        for reference, refund in self.refunds.items():
            if refund["key"] == ctx.key:
                if refund["status"] == "failed":
                    raise duly.Fail("card_closed", "The card is closed.")
                return refund if refund["status"] == "paid" else duly.Accepted(reference=reference)
        return None

    def list_amounts(self):
        return [refund["amount"] for refund in self.refunds.values()]


@pytest.fixture
def backend():
    return AsyncBackend()


def make_call(amount=5, order="o1"):
    return {"action": "refund", "arguments": {"order": order, "amount": amount}}


def prune(runtime):
    return run_sync(prune_ledger(BLOCKING_IO, runtime.ledger, 0))


@pytest.mark.parametrize("options", [{}, {"resource": "order:{order}"}], ids=str)
def test_accepted_write_replays_and_blocks_nothing(create_harness, backend, options):
    harness = create_harness([backend.make_tool(**options)])
    first = harness.submit(make_call())
    assert (first.status, first.value, first.reference, first.errors) == ("accepted", {"amount": 5}, "re_1", [])
    for request in ("r1", "r2"):
        replay = harness.submit(make_call(), request)
        assert (replay.status, replay.replayed, replay.operation_id) == ("accepted", True, first.operation_id)
    assert harness.submit(make_call(6), "r3").status == "accepted"
    assert backend.list_amounts() == [5, 6]

    final = harness.report_result("re_1", applied=True, evidence={"event": 1})
    assert (final.status, final.value, final.evidence) == ("success", {"amount": 5}, {"event": 1})
    assert harness.report_result("re_1", applied=True, evidence={"event": 2}) == final
    assert harness.submit(make_call()).status == "success"
    assert [outcome.reference for outcome in harness.runtime.operations("accepted")] == ["re_2"]
    assert backend.list_amounts() == [5, 6]


def test_failure_frees_identity_and_limit(create_harness, backend):
    limit = duly.Limit(10, of="amount", per="principal")
    harness = create_harness([backend.make_tool(once_per="order", limits=limit)])
    harness.submit(make_call(8))
    assert harness.submit(make_call(8, "o2")).status == "rejected"
    failed = harness.report_result("re_1", applied=False)
    assert (failed.status, get_error_codes(failed), failed.retryable) == ("failure", ["not_applied"], True)
    assert harness.submit(make_call(8)).reference == "re_2"
    assert harness.report_result("re_1", applied=False).operation_id == failed.operation_id
    assert harness.submit(make_call(8)).replayed
    assert backend.list_amounts() == [8, 8]


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    "reports", [[True], [False, False], [True, False], [False, True], [True, False, True]], ids=str
)
def test_status_does_not_depend_on_the_order_of_reports(ledger, backend, reports, is_early):
    def send_reports(reference):
        return [runtime.report_result(reference, applied, {"applied": applied}) for applied in reports]

    with duly.Runtime([backend.make_tool(limits=duly.Limit(1))], ledger) as runtime:
        backend.on_request = send_reports if is_early else backend.on_request
        outcome = runtime.execute(make_call(), request="r1")
        if not is_early:
            outcome = send_reports("re_1")[-1]
        assert (outcome.status, outcome.evidence) == (
            "success" if any(reports) else "failure",
            {"applied": any(reports)},
        )
        runtime.execute(make_call(6, "o2"), request="r2")
    assert backend.list_amounts() == ([5] if any(reports) else [5, 6])


def test_report_that_races_with_the_result_is_not_lost(ledger, backend):
    with duly.Runtime([backend.make_tool(resource=[])], ledger) as runtime, ThreadPoolExecutor(2) as pool:
        backend.on_request = lambda reference: pool.submit(runtime.report_result, reference, True)
        for amount in range(30):
            runtime.execute(make_call(amount), request="r1")
        pool.shutdown()
        assert [outcome.status for outcome in runtime.operations()] == ["success"] * 30


@pytest.mark.parametrize(
    ("backend_status", "expected"), [("open", "accepted"), ("paid", "success"), ("failed", "failure")]
)
def test_reconcile_verifies_an_accepted_write(ledger, backend, clock, backend_status, expected):
    with duly.Runtime([backend.make_tool(verify=True, settles=1, dedupes=3600)], ledger) as runtime:
        runtime.execute(make_call(), request="r1")
        backlog = run_sync(runtime.ledger.read(BLOCKING_IO, lambda db: list_backlog(db, ["refund"], ["refund"])))
        assert [state for _, state in backlog] == ["accepted"]
        backend.refunds["re_1"]["status"] = backend_status
        clock.advance(60)
        assert [outcome.status for outcome in runtime.reconcile()] == [expected]
    assert backend.list_amounts() == [5]


def test_verify_recovers_the_reference_of_a_lost_response(ledger, backend):
    def report_and_disconnect(reference):
        assert runtime.report_result(reference, applied=True) is None
        raise ConnectionError

    backend.on_request = report_and_disconnect
    with duly.Runtime([backend.make_tool(verify=True)], ledger) as runtime:
        outcome = runtime.execute(make_call(), request="r1")
    assert (outcome.status, outcome.reference, backend.list_amounts()) == ("success", "re_1", [5])


def test_identical_call_after_a_day_is_stopped_once(ledger, backend, clock):
    with duly.Runtime([backend.make_tool()], ledger) as runtime:
        runtime.execute(make_call(), request="r1")
        clock.advance(90_000)
        assert get_error_codes(runtime.execute(make_call(), request="r2")) == ["prior_outcome"]
        runtime.execute(make_call(), request="r2")
    assert backend.list_amounts() == [5, 5]


def test_person_resolves_an_accepted_write(backend):
    with duly.Runtime([backend.make_tool()]) as runtime:
        operation_id = runtime.execute(make_call(), request="r1", principal=ALICE).operation_id
        assert runtime.resolve(operation_id, APPROVER, applied=False).status == "failure"
        runtime.execute(make_call(), request="r1", principal=ALICE)
    assert backend.list_amounts() == [5, 5]


def test_reference_of_two_tenants_requires_the_tenant(ledger):
    @duly.write
    def refund(order: str, amount: int) -> duly.Accepted[int]:
        return duly.Accepted(amount, reference=7)

    with duly.Runtime([refund], ledger) as runtime:
        assert runtime.report_result("7", applied=False, tenant="c") is None
        for tenant in "ab":
            runtime.execute(make_call(), request="r1", principal=duly.Principal("alice", tenant))
        with pytest.raises(duly.Rejected, match="tenant"):
            runtime.report_result(7, applied=True)
        runtime.report_result("7", applied=True, tenant="b")
        assert [outcome.status for outcome in runtime.operations()] == ["accepted", "success"]


@pytest.mark.parametrize(("value", "reference"), [("text", "re_1"), (5, None), (5, "")])
def test_invalid_value_or_reference_is_unknown(value, reference):
    @duly.write(failure_exceptions=ValueError)
    def refund(order: str, amount: int) -> int | duly.Accepted[int]:
        return duly.Accepted(value, reference=reference)

    with duly.Runtime([refund]) as runtime:
        outcome = runtime.execute(make_call(), request="r1")
        assert (outcome.status, get_error_codes(outcome)) == ("unknown", ["invalid_result"])
        with pytest.raises(TypeError, match="applied"):
            runtime.report_result("re_1", applied="false")


@pytest.mark.parametrize("applied", [True, False])
def test_atomic_batch_waits_for_the_report(ledger, backend, applied):
    effects = []

    @duly.write(resource="step:{name}")
    def run_step(name: str):
        effects.append(name)

    run_step.compensate(lambda name: effects.remove(name))
    refund = backend.make_tool()
    refund.compensate(lambda: effects.append("refund undone"))
    calls = [duly.Proposal("run_step", {"name": "a"}), make_call(), duly.Proposal("run_step", {"name": "b"})]
    with duly.Runtime([run_step, refund], ledger) as runtime:
        outcomes = runtime.execute_all(calls, request="r1", atomic=True)
        runtime.reconcile()
        assert ([outcome.status for outcome in outcomes], effects) == (["success", "accepted", "pending"], ["a"])
        runtime.report_result("re_1", applied)
    assert effects == (["a", "b"] if applied else [])


def test_prune_keeps_accepted_writes_and_deletes_unused_reports(ledger, backend):
    with duly.Runtime([backend.make_tool()], ledger) as runtime:
        runtime.execute(make_call(), request="r1")
        runtime.report_result("re_2", applied=True)
        assert prune(runtime).operations == 0
        assert runtime.report_result("re_1", applied=True).value == {"amount": 5}
        assert prune(runtime).operations == 1
        repeated = runtime.report_result("re_1", applied=True, evidence="personal data")
        assert (repeated.status, repeated.reference, repeated.evidence) == ("success", None, None)
        assert runtime.execute(make_call(6), request="r1").status == "accepted"

        backend.on_request = lambda reference: (runtime.report_result(reference, True), prune(runtime))
        assert runtime.execute(make_call(7), request="r1").status == "success"


def test_run_is_done_and_the_next_turn_learns_of_the_failure(backend):
    model = ScriptedModel([make_call(), "It is on its way.", "It failed."])
    with duly.Runtime([backend.make_tool()]) as runtime:
        agent = duly.Agent(model, runtime=runtime)
        run = agent.run("Refund o1.")
        message = model.requests[1].messages[-1]
        result = json.loads(message.text)
        assert (run.status, result["status"], result["value"]) == ("done", "accepted", {"amount": 5})
        assert ("may still fail" in result["next"], message.is_error) == (True, False)
        runtime.report_result("re_1", applied=False)
        agent.run("Has it arrived?", history=run.messages)
    assert "not_applied" in model.requests[2].messages[-2].text


def run_crash_test(backend, report):
    def make_runtime():
        backend.refunds.clear()
        return duly.Runtime([backend.make_tool(verify=True)])

    def settle(runtime):
        for reference, refund in backend.refunds.items():
            refund["status"] = "paid"
            runtime.report_result(reference, applied=report)

    def count_paid():
        return sum(refund["status"] == "paid" for refund in backend.refunds.values())

    return crash_test(make_runtime, make_call(), effects=count_paid, settle=None if report is None else settle)


def test_crash_test_passes_a_correct_webhook(backend):
    assert "the report arrives before the tool returns" in run_crash_test(backend, report=True)


@pytest.mark.parametrize(("report", "message"), [(False, "took effect 2 times"), (None, "Pass a `settle`")])
def test_crash_test_detects_a_wrong_or_missing_webhook(backend, report, message):
    with pytest.raises(AssertionError, match=message):
        run_crash_test(backend, report)
