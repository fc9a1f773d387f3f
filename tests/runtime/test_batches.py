import threading

import pytest

import duly
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool


class BookingService:
    """Three bookings. `faults` maps a step to what it raises after, or instead of, its effect."""

    def __init__(self):
        self.log, self.faults = [], {}
        self.tools = [self._declare_tool(name) for name in ("flight", "hotel", "car")]
        self.calls = [{"action": tool.name, "arguments": {"city": "Oslo"}} for tool in self.tools]

    def _run_step(self, name):
        fault = self.faults.pop(name, None)
        if not isinstance(fault, duly.Fail):
            self.log.append(name)
        if fault:
            raise fault

    def _declare_tool(self, name):
        def book(city: str) -> str:
            self._run_step(name)
            return name

        book.__name__ = name
        tool = duly.write(book)
        if name != "car":
            tool.compensate(lambda result: self._run_step(f"cancel {result}"))
        return tool


@pytest.fixture
def bookings():
    return BookingService()


def summarize_outcomes(outcomes):
    return [(outcome.status, *get_error_codes(outcome)) for outcome in outcomes]


def test_the_same_call_twice_in_a_batch_pays_once(create_harness, service):
    outcomes = create_harness().submit([make_refund_call(), make_refund_call(), {"action": "nope"}])
    assert summarize_outcomes(outcomes) == [("success",), ("success",), ("rejected", "unknown_action")]
    assert service.list_amounts() == [199]


def test_separate_resources_run_in_parallel_and_a_read_without_one_keeps_its_order(create_harness):
    barrier, written = threading.Barrier(2), []

    @duly.write(resource="file:{name}")
    def touch(name: str) -> None:
        barrier.wait(10)
        written.append(name)

    @duly.read
    def listing() -> list[str]:
        return sorted(written)

    a, b, c, d = ({"action": "touch", "arguments": {"name": name}} for name in "abcd")
    outcomes = create_harness([touch, listing]).submit([a, b, {"action": "listing"}, c, d])
    assert (outcomes[2].value, sorted(written)) == (["a", "b"], ["a", "b", "c", "d"])


def test_after_reorders_and_needs_success(create_harness, bookings):
    @duly.write(after="flight")
    def mail() -> None:
        bookings.log.append("mail")

    harness, bookings.faults = create_harness([*bookings.tools, mail]), {"flight": duly.Fail("full")}
    calls = [{"action": "mail"}, bookings.calls[0]]
    assert summarize_outcomes(harness.submit(calls)) == [("rejected", "dependency_failed"), ("failure", "full")]
    harness.submit(calls)
    assert bookings.log == ["flight", "mail"]


def test_an_atomic_batch_runs_in_order_and_replays(create_harness, bookings):
    harness = create_harness(bookings.tools)
    assert [outcome.value for outcome in harness.submit(bookings.calls, atomic=True)] == ["flight", "hotel", "car"]
    assert all(outcome.replayed for outcome in harness.submit(bookings.calls, atomic=True))
    assert bookings.log == ["flight", "hotel", "car"]


def test_a_failure_compensates_in_reverse_and_once(create_harness, bookings):
    harness, bookings.faults = create_harness(bookings.tools), {"car": duly.Fail("none_left")}
    for _ in range(2):
        outcomes = harness.submit(bookings.calls, atomic=True)
        assert summarize_outcomes(outcomes) == [("failure", "compensated")] * 2 + [("failure", "none_left")]
        harness.reconcile()
    assert bookings.log == ["flight", "hotel", "cancel hotel", "cancel flight"]


def test_a_replay_is_never_compensated_and_a_failed_compensation_leaves_success(create_harness, bookings):
    harness, bookings.faults = (
        create_harness(bookings.tools),
        {"car": duly.Fail("none_left"), "cancel hotel": duly.Fail("too_late")},
    )
    harness.submit(bookings.calls[0])
    assert summarize_outcomes(harness.submit(bookings.calls, atomic=True)) == [
        ("success",),
        ("success",),
        ("failure", "none_left"),
    ]
    assert bookings.log == ["flight", "hotel"]


def test_an_atomic_batch_runs_only_if_every_call_passes(create_harness, bookings, service):
    harness = create_harness(bookings.tools)
    outcomes = harness.submit(bookings.calls[::-1], atomic=True)
    assert summarize_outcomes(outcomes) == [("rejected", "not_compensable")] + [("rejected", "dependency_failed")] * 2
    harness = create_harness(limits=[duly.Limit(500, of="amount", then="approval")])
    harness.runtime.tools["refund_order"].compensate(lambda: None)
    outcomes = harness.submit([make_refund_call(450), make_refund_call(449)], atomic=True)
    assert summarize_outcomes(outcomes) == [("rejected", "dependency_failed"), ("rejected", "approval_required")]
    assert (bookings.log, service.list_amounts(), list(harness.runtime.operations())) == ([], [], [])


@pytest.mark.parametrize(("applied", "last"), [(True, "car"), (False, "cancel flight")])
def test_an_atomic_batch_waits_for_an_unknown_write_and_is_then_resumed(create_harness, bookings, applied, last):
    harness, bookings.faults = create_harness(bookings.tools), {"hotel": ConnectionError()}
    outcomes = harness.submit(bookings.calls, atomic=True)
    assert summarize_outcomes(outcomes) == [("success",), ("unknown", "tool_error"), ("pending", "batch_waiting")]
    harness.reconcile()
    assert bookings.log == ["flight", "hotel"]
    harness.resolve(outcomes[1].operation_id, by=APPROVER, applied=applied)
    create_harness(bookings.tools).reconcile()
    assert all(outcome.replayed for outcome in harness.submit(bookings.calls, "r2", atomic=True))
    assert bookings.log == ["flight", "hotel", last]


def test_a_batch_is_not_stopped_by_its_own_undelivered_outcomes(create_harness, service, clock):
    tool = make_refund_tool()
    tool.rule(lambda: clock.advance(100))
    harness = create_harness([tool])
    assert summarize_outcomes(harness.submit([make_refund_call(1), make_refund_call(2), make_refund_call(1)]))[1:] == [
        ("success",),
        ("rejected", "repeated_write"),
    ]
    assert not harness.submit(make_refund_call(2), "r2").replayed
    assert service.list_amounts() == [1, 2, 2]


@pytest.mark.parametrize(("repeatable", "amount"), [(False, 2), (True, 1)])
def test_a_running_batch_does_not_stop_its_principals_other_requests(create_harness, service, repeatable, amount):
    @duly.read
    def execute_other_request() -> str:
        return (
            create_harness(repeatable=repeatable)
            .runtime.execute(make_refund_call(amount), request="r2", principal=ALICE)
            .status
        )

    outcomes = create_harness([make_refund_tool(repeatable=repeatable), execute_other_request]).submit(
        [make_refund_call(1), {"action": "execute_other_request"}]
    )
    assert (outcomes[1].value, service.list_amounts()) == ("success", [1, amount])


def test_eight_calls_run_at_once_and_no_more(create_harness):
    barrier, active, concurrency = threading.Barrier(8), [], []

    @duly.read
    def look(number: int) -> int:
        active.append(number)
        concurrency.append(len(active))
        barrier.wait(20)
        active.remove(number)
        return number

    outcomes = create_harness([look]).submit([duly.Proposal("look", {"number": number}) for number in range(16)])
    assert ([outcome.value for outcome in outcomes], max(concurrency)) == (list(range(16)), 8)


def test_a_compensation_has_its_own_key_and_no_result_if_the_tool_never_returned(create_harness, service):
    tool, undone, service.faults = make_refund_tool(), [], [None, "error_after_commit", "decline"]
    tool.compensate(lambda result, ctx: undone.append((result and result.amount, ctx.key)))
    create_harness([tool]).submit([make_refund_call(1), make_refund_call(2), make_refund_call(3)], atomic=True)
    assert [amount for amount, _ in undone] == [None, 1]
    assert len({*service.received_keys, *(key for _, key in undone)}) == 5


def test_an_atomic_batch_over_the_limit_is_rejected_before_anything_runs(create_harness, service):
    outcomes = create_harness().submit([make_refund_call(1, f"order_{number}") for number in range(1001)], atomic=True)
    assert (set(summarize_outcomes(outcomes)), service.list_amounts()) == ({("rejected", "batch_too_large")}, [])


def test_the_reads_of_an_interrupted_atomic_batch_are_not_run_again(create_harness, bookings):
    @duly.read
    def count_steps() -> int:
        bookings.log.append("read")
        return len(bookings.log)

    harness, bookings.faults = create_harness([*bookings.tools, count_steps]), {"hotel": ConnectionError()}
    calls = [{"action": "count_steps"}, bookings.calls[1], {"action": "count_steps"}]
    first, hotel, _ = harness.submit(calls, atomic=True)
    harness.resolve(hotel.operation_id, by=APPROVER)
    harness.reconcile()
    assert [first.value, *(outcome.value for outcome in harness.submit(calls, atomic=True))] == [1, 1, None, 3]
    assert bookings.log == ["read", "hotel", "read"]
