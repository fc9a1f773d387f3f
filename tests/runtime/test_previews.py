"""Previews, `confirm=` as a function, and superseded confirmations."""

import json
from decimal import Decimal

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger.admin import prune_ledger
from duly.ledger.operations import get_operation
from duly.testing import ScriptedModel
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER

SECOND_APPROVER = duly.Principal("second", APPROVER.tenant, "approve")


class Airline:
    def __init__(self, ledger):
        self.ledger, self.fare, self.charges, self.previewed_seats, self.runtimes = ledger, Decimal(600), [], [], []

    def make_runtime(self, approval=None, **options):
        @duly.write(**{"resource": "flight:{flight}", "editable": "seats"} | options)
        def book(flight: str, seats: int):
            self.charges.append(self.fare * seats)

        @book.preview
        def describe_charge(seats):
            self.previewed_seats.append(seats)
            if seats > 9:
                raise duly.Refuse("sold_out", "There are 9 seats.")
            return {"charge": self.fare * seats}

        book.approval(lambda: approval)
        self.runtimes.append(duly.Runtime([book], self.ledger))
        return self.runtimes[-1]


@pytest.fixture
def airline(ledger):
    airline = Airline(ledger)
    yield airline
    for runtime in airline.runtimes:
        runtime.close()


def make_call(seats, flight="F1"):
    return duly.Proposal("book", {"flight": flight, "seats": seats})


def book(runtime, seats, request="r1", flight="F1", principal=ALICE):
    return runtime.execute(make_call(seats, flight), request=request, principal=principal)


@pytest.mark.parametrize(
    ("options", "reviewer"),
    [
        ({"confirm": True}, ALICE),
        ({"approval": True}, APPROVER),
        ({"limits": duly.Limit(0, then="approval")}, APPROVER),
    ],
)
def test_preview_survives_a_restart_and_is_checked_again(airline, options, reviewer):
    first, second = (book(airline.make_runtime(**options), 2, flight=flight) for flight in ("F1", "F2"))
    restarted = airline.make_runtime(**options)
    assert first.preview == restarted.outcome(first.operation_id).preview == {"charge": Decimal(1200)}

    airline.fare = Decimal("600.00")
    assert restarted.approve(first.operation_id, reviewer).preview == {"charge": 1200}
    airline.fare = Decimal(601)
    assert get_error_codes(restarted.approve(second.operation_id, reviewer)) == ["stale_approval"]
    assert airline.charges == [1200]


def test_only_a_call_that_waits_is_previewed(airline):
    runtime = airline.make_runtime(confirm=lambda seats: seats > 1, limits=duly.Limit(99, then="approval"))
    assert [book(runtime, seats).status for seats in (1, 2)] == ["success", "pending"]
    assert (airline.charges, airline.previewed_seats) == ([600], [2])


@pytest.mark.parametrize("options", [{"confirm": True}, {"limits": duly.Limit(0, then="approval")}])
def test_preview_refuses_before_anyone_is_asked(airline, options):
    runtime = airline.make_runtime(**options)
    assert get_error_codes(runtime.check(make_call(10))) == get_error_codes(book(runtime, 10)) == ["sold_out"]
    assert list(runtime.operations()) == []


@pytest.mark.parametrize(("fare", "expected_charges"), [(600, [600]), (700, [])])
def test_edit_runs_unless_the_preview_that_was_shown_has_changed(airline, fare, expected_charges):
    runtime = airline.make_runtime(approval=True)
    pending = book(runtime, 2)
    airline.fare = Decimal(fare)
    assert runtime.check_edits(pending.operation_id, {"seats": 1}).valid == bool(expected_charges)
    outcome = runtime.approve(pending.operation_id, APPROVER, {"seats": 1})
    assert airline.charges == expected_charges
    assert outcome.preview == ({"charge": 600} if expected_charges else None)


@pytest.mark.parametrize(("has_tool", "expected_preview"), [(True, {"charge": 600}), (False, None)])
def test_next_approver_never_sees_the_preview_of_other_arguments(airline, has_tool, expected_preview):
    runtime = airline.make_runtime(approval=duly.Approval(count=2))
    operation_id = book(runtime, 2).operation_id
    recorder = runtime if has_tool else duly.Runtime(ledger=runtime.ledger)
    assert recorder.approve(operation_id, APPROVER, {"seats": 1}).preview == expected_preview
    assert runtime.approve(operation_id, SECOND_APPROVER).preview == {"charge": 600}
    assert airline.charges == [600]


def test_edit_that_the_preview_refuses_does_not_wait_for_more_approvers(airline):
    runtime = airline.make_runtime(approval=duly.Approval(count=2))
    outcome = runtime.approve(book(runtime, 2).operation_id, APPROVER, {"seats": 10})
    assert (outcome.status, get_error_codes(outcome)) == ("rejected", ["sold_out"])


@pytest.mark.parametrize("preview", [lambda: None, object, lambda: 1 / 0, lambda: {"text": "\ud800"}])
def test_invalid_preview_rejects_the_call(preview, tmp_path):
    tool = duly.write(lambda: pytest.fail("The tool ran."), name="wipe", confirm=True)
    tool.preview(lambda: preview())
    with duly.Runtime([tool], tmp_path / "ledger.db") as runtime:
        assert get_error_codes(runtime.execute(duly.Proposal("wipe"), request="r1")) == ["rule_error"]


def test_hooks_of_a_method_are_bound_to_its_instance(tmp_path):
    class Shop:
        price, sold_count = 7, 0

        def get_total(self, count):
            return self.price * count

        @duly.write(confirm=lambda self, count: self.get_total(count) > 10, limits=duly.Limit(21, of=get_total))
        def sell(self, count: int):
            self.sold_count += count

        @sell.preview
        async def describe_sale(self, count, ctx):
            return f"{ctx.tool} for {self.get_total(count)}"

    shop = Shop()
    with duly.Runtime([shop.sell], tmp_path / "ledger.db") as runtime:
        outcomes = [runtime.execute(duly.Proposal("sell", {"count": count}), request="r1") for count in (1, 2, 3)]
    assert [outcome.status for outcome in outcomes] == ["success", "pending", "rejected"]
    assert (outcomes[1].preview, shop.sold_count) == ("sell for 14", 1)


def test_sensitive_values_are_masked_before_and_after_an_edit_and_pruned(ledger):
    tool = duly.write(lambda card: None, name="charge", sensitive="card", editable="card")
    tool.preview(lambda card: f"Charge {card}.")
    tool.rule(lambda: {"default_card": "card-1111"})
    tool.approval(lambda card: duly.Approval(count=2, reason=f"{card} is new."))
    with duly.Runtime([tool], ledger) as runtime:
        outcomes = [runtime.execute(duly.Proposal("charge", {"card": "card-1111"}), request="r1", principal=ALICE)]
        operation_id = outcomes[0].operation_id
        outcomes.append(runtime.approve(operation_id, APPROVER, {"card": "card-2222"}))
        outcomes.append(runtime.approve(operation_id, SECOND_APPROVER))
        assert [outcome.preview for outcome in outcomes] == ["Charge card-1111.", *["Charge card-2222."] * 2]
        assert "card-" not in json.dumps([outcome.to_json() for outcome in outcomes])
        assert duly.Outcome.from_json(outcomes[1].to_json()).to_json() == outcomes[1].to_json()

        run_sync(prune_ledger(BLOCKING_IO, runtime.ledger, -1))
        tombstone = run_sync(runtime.ledger.read(BLOCKING_IO, lambda db: get_operation(db, operation_id)))
    assert tombstone.pruned
    assert "card-" not in repr(tombstone)


def test_model_sees_the_preview_and_a_resumed_run_checks_it(airline):
    run = duly.Agent(ScriptedModel([make_call(2)]), runtime=airline.make_runtime(confirm=True)).run(
        "Go.", principal=ALICE
    )
    assert json.loads(run.messages[-1]["content"])["preview"] == {"charge": "1200"}
    assert run.outcomes[0].run_id == run.id

    restarted = airline.make_runtime(confirm=True)
    duly.Runtime(ledger=restarted.ledger).approve(run.outcomes[0].operation_id, ALICE)
    airline.fare = Decimal(700)
    resumed = duly.Agent(ScriptedModel(["It costs more now."]), runtime=restarted).resume(run.id, principal=ALICE)
    assert (get_error_codes(resumed.outcomes[0]), airline.charges) == (["stale_approval"], [])


# Superseded confirmations


@pytest.mark.parametrize("options", [{}, {"resource": None}, {"resource": None, "once_per": "flight"}])
def test_correction_supersedes_the_waiting_confirmation(airline, options):
    first = book(airline.make_runtime(confirm=True, **options), 2)
    runtime = airline.make_runtime(confirm=True, **options)
    second = book(runtime, 3, "r2")
    assert get_error_codes(runtime.approve(first.operation_id, ALICE)) == ["superseded"]
    assert get_error_codes(book(runtime, 2)) == ["superseded"]  # a late retry does not undo the correction
    runtime.approve(second.operation_id, ALICE)
    assert airline.charges == [1800]


def test_call_that_needs_no_confirmation_supersedes_all_that_wait(airline):
    runtime = airline.make_runtime(confirm=lambda seats: seats > 1)
    pending = [book(runtime, seats) for seats in (2, 3, 4)]
    runtime.deny(pending[-1].operation_id, ALICE)
    book(runtime, 1, "r2")
    codes = [get_error_codes(runtime.approve(outcome.operation_id, ALICE)) for outcome in pending]
    assert (codes, airline.charges) == ([["superseded"], ["superseded"], ["denied"]], [600])


def test_unrelated_calls_supersede_nothing(airline):
    runtime = airline.make_runtime(confirm=True)
    pending = book(runtime, 2)
    book(runtime, 3)
    book(runtime, 3, "r2", flight="F2")
    book(runtime, 3, "r3", principal=duly.Principal("bob", ALICE.tenant))
    assert book(runtime, 10, "r4").status == "rejected"
    assert book(runtime, 2, "r5").operation_id == pending.operation_id
    book(runtime, 4, "r5")  # this request means both calls
    runtime.approve(pending.operation_id, ALICE)
    assert airline.charges == [1200]


def test_confirmed_write_that_waits_for_approval_is_not_superseded(airline):
    runtime = airline.make_runtime(confirm=True, approval=True)
    operation_id = book(runtime, 2).operation_id
    runtime.approve(operation_id, ALICE)
    book(runtime, 3, "r2")
    runtime.approve(operation_id, APPROVER)
    assert airline.charges == [1200]
