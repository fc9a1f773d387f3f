"""The shop's tools against its real backend, counting the refunds in the backend's own database."""

import pytest

import duly
from duly.demo.backend import ShopClient, run_backend
from duly.demo.scenarios import MANAGER
from duly.demo.tools import TOOLS

ALICE, CAROL = (duly.Principal(name, scopes={"orders", "refund"}) for name in ("alice", "carol"))


@pytest.fixture
def backend(tmp_path):
    with run_backend(tmp_path / "shop.db") as backend:
        yield backend


@pytest.fixture
def runtime(backend):
    with duly.Runtime(TOOLS, deps=ShopClient(backend.url)) as runtime:
        yield runtime


def make_refund_proposal(order_id="order_1024", amount=199, currency="CNY"):
    return duly.Proposal("refund_order", {"order_id": order_id, "amount": amount, "currency": currency, "reason": "x"})


def list_paid_cents(backend):
    return [cents for (cents,) in backend.store.db.execute("SELECT cents FROM refunds ORDER BY id")]


@pytest.mark.parametrize(
    ("call", "principal", "codes"),
    [
        (make_refund_proposal(), ALICE, []),
        (
            make_refund_proposal("1024", -5, "EUR"),
            ALICE,
            ["invalid_order_id", "invalid_amount", "unsupported_currency"],
        ),
        (make_refund_proposal("order_3072", 899), CAROL, ["approval_required"]),
        (make_refund_proposal(amount=True), ALICE, ["invalid_amount"]),
        (make_refund_proposal(amount=0.001), ALICE, ["invalid_amount"]),
        (make_refund_proposal(amount=199.01), ALICE, ["exceeds_payment"]),
        (make_refund_proposal(currency="USD"), ALICE, ["exceeds_payment"]),
        (make_refund_proposal(), CAROL, ["not_your_order"]),
        (make_refund_proposal("order_1"), ALICE, ["no_such_order"]),
        (make_refund_proposal(), duly.Principal("alice"), ["forbidden"]),
        (duly.Proposal("query_order", {"order_id": "order_1024"}), CAROL, ["not_your_order"]),
        (duly.Proposal("destroy_planet"), ALICE, ["unknown_action"]),
    ],
)
def test_a_check_names_every_error_and_pays_nothing(runtime, backend, call, principal, codes):
    check = runtime.check(call, principal=principal)

    assert ([error.code for error in check.errors], check.valid) == (codes, not codes)
    assert list_paid_cents(backend) == []


def test_a_large_refund_waits_and_is_paid_once(runtime, backend):
    outcome = runtime.execute(make_refund_proposal("order_3072", 899), request="r1", principal=CAROL)
    assert (outcome.status, list_paid_cents(backend)) == ("pending", [])

    runtime.approve(outcome.operation_id, by=MANAGER)
    runtime.approve(outcome.operation_id, by=MANAGER)

    assert list_paid_cents(backend) == [89900]


def test_splitting_a_refund_does_not_evade_approval(runtime, backend):
    runtime.execute(make_refund_proposal("order_3072", 450), request="r1", principal=CAROL)
    runtime.execute(make_refund_proposal("order_3072", 449), request="r2", principal=CAROL)

    assert list_paid_cents(backend) == [45000]


def test_a_dropped_connection_pays_once_though_the_order_could_bear_a_second_refund(runtime, backend):
    backend.fails_after_paying = True
    statuses = [
        runtime.execute(make_refund_proposal(amount=19.99), request=request, principal=ALICE).status
        for request in ("r1", "r2")
    ]
    backend.recover()
    statuses.append(runtime.execute(make_refund_proposal(amount=19.99), request="r3", principal=ALICE).status)

    assert (statuses, list_paid_cents(backend)) == (["unknown", "unknown", "success"], [1999])
