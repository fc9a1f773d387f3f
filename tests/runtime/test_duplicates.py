from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import duly
from duly.runtime import leases
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, BOB, Refund, make_refund_call, make_refund_tool


def test_a_valid_refund_is_paid_and_verified(create_harness, service):
    outcome = create_harness().submit(make_refund_call("199.10"))
    assert service.list_amounts() == [Decimal("199.10")]
    assert (outcome.status, outcome.value, outcome.errors) == ("success", Refund(amount=Decimal("199.10")), [])
    assert outcome.evidence and outcome.verified_at and not outcome.replayed


def test_the_intent_is_in_the_ledger_before_the_tool_runs(create_harness):
    observer, seen = create_harness([]).runtime, []

    @duly.write
    def look() -> None:
        seen.extend(outcome.action for outcome in observer.operations())

    create_harness([look]).submit({"action": "look"})
    assert seen == ["look"]


def test_an_identical_write_in_a_request_replays_even_after_a_restart(create_harness, service):
    first = create_harness().submit(make_refund_call(600))
    again = create_harness().submit(make_refund_call("600.00", reason="in other words"))
    assert service.list_amounts() == [600]
    assert (again.operation_id, again.replayed, again.value) == (first.operation_id, True, first.value)


def test_a_new_request_or_principal_or_tenant_is_a_new_write(create_harness, service):
    harness = create_harness()
    harness.submit(make_refund_call())
    harness.submit(make_refund_call(), "r2")
    harness.submit(make_refund_call(), principal=BOB)
    harness.submit(make_refund_call(), principal=duly.Principal("alice", "other", {"refund"}))
    assert service.list_amounts() == [199] * 4
    assert len(set(service.received_keys)) == 4


def test_a_call_id_replays_and_conflicts(create_harness, service):
    harness = create_harness(repeatable=True)
    harness.submit(make_refund_call(), call_id="a")
    assert harness.submit(make_refund_call(), call_id="a").replayed
    assert get_error_codes(harness.submit(make_refund_call(5), call_id="a")) == ["conflict"]
    harness.submit(make_refund_call(), call_id="b")
    assert service.list_amounts() == [199, 199]


def test_once_per_holds_across_requests(create_harness, service):
    harness = create_harness(once_per="order_id")
    harness.submit(make_refund_call())
    assert harness.submit(make_refund_call(), "r2").replayed
    assert (
        get_error_codes(harness.submit(make_refund_call(5), "r3"))
        == get_error_codes(harness.submit(make_refund_call(), principal=BOB))
        == ["conflict"]
    )
    assert service.list_amounts() == [199]


def test_a_failure_frees_the_identity_and_its_replay_does_not_replace_a_later_success(create_harness, service):
    harness, service.faults = create_harness(), ["decline"]
    failed = harness.submit(make_refund_call(), call_id="a")
    assert (failed.status, get_error_codes(failed), failed.retryable) == ("failure", ["declined"], True)
    assert harness.submit(make_refund_call(), call_id="b").status == "success"
    assert harness.submit(make_refund_call(), call_id="a").status == "failure"
    assert harness.submit(make_refund_call(), call_id="c").replayed
    assert service.list_amounts() == [199]


def test_a_partial_failure_keeps_the_identity(create_harness):
    sent = []

    @duly.write
    def mail(to: list[str]) -> None:
        sent.append(to[0])
        raise duly.Fail("bounced", "One bounced.", partial=to[:1])

    harness, call = create_harness([mail]), {"action": "mail", "arguments": {"to": ["a", "b"]}}
    harness.submit(call)
    assert harness.submit(call).partial == sent == ["a"]


def test_a_repeat_after_another_write_of_its_request_is_rejected(create_harness, service):
    harness, service.faults = create_harness(), [None, "decline"]
    harness.submit(make_refund_call(1))
    harness.submit(make_refund_call(2))
    assert harness.submit(make_refund_call(1)).replayed  # the write between left nothing behind
    harness.submit(make_refund_call(3))
    service.faults = ["decline"]
    harness.submit(make_refund_call(4))
    assert get_error_codes(harness.submit(make_refund_call(1))) == ["repeated_write"]
    assert service.list_amounts() == [1, 3]


def test_racing_refunds_from_separate_runtimes_never_exceed_the_payment(create_harness, service):
    harnesses = [create_harness() for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: harnesses[n % 4].submit(make_refund_call(400), f"r{n}"), range(8)))
    assert service.list_amounts() == [400, 400]


def test_racing_repeats_pay_once_and_all_return_success(create_harness, service):
    harnesses = [create_harness() for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda n: harnesses[n % 4].submit(make_refund_call(900)), range(8)))
    assert service.list_amounts() == [900]
    assert {outcome.status for outcome in outcomes} == {"success"}


def test_waiting_for_a_running_write_times_out(create_harness, service, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_TIMEOUT_SECONDS", 0.2)
    harness, service.faults = create_harness(), ["hang_after_commit"]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(harness.submit, make_refund_call())
        service.entered.wait()
        assert harness.submit(make_refund_call()).status == "unknown"
        assert get_error_codes(create_harness().submit(make_refund_call(5), "r2")) == ["resource_busy"]
        service.release.set()
    assert first.result().status == "success"
    assert service.list_amounts() == [199]


def test_an_undelivered_outcome_is_reported_before_a_different_write_runs(create_harness, service):
    harness, service.faults = create_harness(verify=False), ["error_after_commit"]
    unknown = harness.submit(make_refund_call())
    assert harness.submit(make_refund_call(), "r2").operation_id == unknown.operation_id
    harness.resolve(unknown.operation_id, by=APPROVER, applied=True)
    report = harness.submit(make_refund_call(50), "r3")
    assert get_error_codes(report) == ["prior_outcome"] and "success" in report.errors[0].message
    assert harness.submit(make_refund_call(), "r2").replayed
    assert service.list_amounts() == [199]
    harness.submit(make_refund_call(50), "r3")
    assert service.list_amounts() == [199, 50]


def test_an_undelivered_outcome_replays_for_an_identical_call_and_its_repeats(create_harness, service):
    harness, service.faults, service.reachable = create_harness(), ["error_after_commit"], False
    assert harness.submit(make_refund_call()).status == "unknown"
    service.reachable = True
    assert [harness.submit(make_refund_call(), "r2").status for _ in range(2)] == ["success", "success"]
    assert service.list_amounts() == [199]


def test_an_unknown_write_blocks_only_its_resource(create_harness, service):
    harness, service.faults = create_harness(verify=False), ["error_after_commit"]
    unknown = harness.submit(make_refund_call())
    blocked = harness.submit(make_refund_call(5), principal=BOB)
    assert (
        get_error_codes(blocked) == ["resource_unsettled"]
        and f"duly resolve {unknown.operation_id}" in blocked.errors[0].message
    )
    harness.submit(make_refund_call(7, "order_2"))
    assert service.list_amounts() == [199, 7]


def test_a_generated_default_does_not_make_a_repeat_new(create_harness):
    from uuid import UUID, uuid4

    from pydantic import BaseModel, Field

    class Note(BaseModel):
        text: str
        id: UUID = Field(default_factory=uuid4)

    filed = []

    @duly.write
    def file(note: Note, tags: set[str], ref: UUID = Field(default_factory=uuid4)) -> None:  # noqa: B008
        filed.append(note.text)

    harness = create_harness([file])
    for tags in (["a", "b"], ["b", "a"]):
        harness.submit({"action": "file", "arguments": {"note": {"text": "x"}, "tags": tags}}, principal=ALICE)
    assert filed == ["x"]


@pytest.mark.parametrize(
    ("options", "paid"),
    [
        ({"resource": None}, [1, 3, 4]),
        ({"resource": None, "once_per": "order_id"}, [1, 2, 4]),
        ({"resource": ["order:{order_id}", "currency:{currency}"]}, [1, 4]),
        ({"resource": ()}, [1, 2, 3, 4]),
    ],
)
def test_the_resource_decides_what_an_unknown_write_blocks(create_harness, service, options, paid):
    harness, service.faults = create_harness(verify=False, **options), ["error_after_commit"]
    harness.submit(make_refund_call(1))
    harness.submit(make_refund_call(2, "order_2"))
    harness.submit(make_refund_call(3, currency="USD"), principal=BOB)
    harness.submit(make_refund_call(4), principal=duly.Principal("alice", "other", {"refund"}))
    assert service.list_amounts() == paid


def test_a_blocked_resource_allows_reads_and_is_reconciled_by_the_next_write(create_harness, service):
    @duly.read(resource="order:{order_id}")
    def refunded(order_id: str) -> int:
        return len(service.payments)

    harness, service.faults, service.reachable = (
        create_harness([make_refund_tool(), refunded]),
        ["error_after_commit"],
        False,
    )
    harness.submit(make_refund_call(1))
    assert harness.submit(duly.Proposal("refunded", {"order_id": "order_1024"})).value == 1
    service.reachable = True
    harness.submit(make_refund_call(2), principal=BOB)
    assert service.list_amounts() == [1, 2]
