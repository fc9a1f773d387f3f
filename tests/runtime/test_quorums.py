"""Approval by several people, and the fields of an outcome that record it."""

from decimal import Decimal

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger.operations import get_operation, list_events
from duly.runtime.approvals import get_review_actions
from duly.testing import crash_test
from tests.support.outcomes import get_error_codes

REQUESTER = duly.Principal("alice", scopes={"approve", "finance"})
ANN, BO, CY = (duly.Principal(name, scopes={"approve", "finance"}) for name in ("ann", "bo", "cy"))
LAWYER, MANAGER = duly.Principal("lee", scopes={"approve", "legal"}), duly.Principal("max", scopes="approve")
TWO_FROM_FINANCE = duly.Approval("finance", 2, "It is large")


@pytest.fixture
def paid():
    return []


def make_tool(paid, approval, **options):
    @duly.write(editable="amount", **options)
    def pay(amount: Decimal):
        paid.append(amount)

    pay.approval(approval)
    pay.rule(lambda: {"fee": Decimal("1.5")})
    return pay


@pytest.fixture
def propose(ledger, paid):
    """Returns a runtime and the id of a pending payment in it."""
    runtimes = []

    def propose(approval=lambda: TWO_FROM_FINANCE, amount=900, **options):
        runtimes.append(duly.Runtime([make_tool(paid, approval, **options)], ledger))
        pending = runtimes[-1].execute(duly.Proposal("pay", {"amount": amount}), request="r1", principal=REQUESTER)
        return runtimes[-1], pending.operation_id

    yield propose
    for runtime in runtimes:
        runtime.close()


def read_ledger(runtime, query, operation_id):
    return run_sync(runtime.ledger.read(BLOCKING_IO, lambda transaction: query(transaction, operation_id)))


def list_possible_approvers(runtime, operation_id):
    operation = read_ledger(runtime, get_operation, operation_id)
    principals = (REQUESTER, ANN, BO, CY, LAWYER, MANAGER)
    return [principal.id for principal in principals if "approve" in get_review_actions(operation, principal)]


def test_quorum_takes_different_approvers_with_the_scope(propose, paid):
    runtime, operation_id = propose()
    for principal in (REQUESTER, MANAGER, duly.Principal("clerk", scopes="finance")):
        with pytest.raises(duly.Rejected) as raised:
            runtime.approve(operation_id, principal)
        assert get_error_codes(raised.value) == ["forbidden"]
    pending = [runtime.approve(operation_id, ANN) for _ in range(2)][-1]
    assert (paid, pending.approvers, list_possible_approvers(runtime, operation_id)) == ([], ["ann"], ["bo", "cy"])
    assert pending.errors[0].message == (
        "It is large. 2 different people with the scope `finance` must approve it (1 of 2 so far)."
    )

    outcome = runtime.approve(operation_id, BO)
    assert (paid, outcome.approvers) == ([900], ["ann", "bo"])
    assert [event.actor for event in read_ledger(runtime, list_events, operation_id) if event.actor] == ["ann", "bo"]
    assert (outcome.principal, outcome.tenant, outcome.request, outcome.run_id) == ("alice", "default", "r1", None)
    assert (outcome.facts, outcome.proposed_arguments) == ({"fee": Decimal("1.5")}, {"amount": 900})


def test_edit_restarts_the_count_and_never_lowers_it(propose, paid):
    runtime, operation_id = propose(lambda amount: amount > 500 and TWO_FROM_FINANCE)
    runtime.approve(operation_id, ANN)
    assert runtime.approve(operation_id, BO, {"amount": 100}).approvers == ["bo"]
    assert paid == []

    outcome = runtime.approve(operation_id, ANN, {"amount": 100})
    assert (paid, outcome.arguments, outcome.proposed_arguments) == ([100], {"amount": 100}, {"amount": Decimal(900)})
    assert read_ledger(runtime, get_operation, operation_id).editors == {"amount": "bo"}


@pytest.mark.parametrize("amount", [900, 900.0, "900", Decimal("900.0")])
def test_repeating_a_value_is_not_an_edit(propose, paid, amount):
    runtime, operation_id = propose()
    runtime.approve(operation_id, ANN)
    runtime.approve(operation_id, BO, {"amount": amount})
    assert paid == [900]


def test_edit_past_a_threshold_waits_for_the_larger_quorum(propose, paid):
    runtime, operation_id = propose(lambda amount: TWO_FROM_FINANCE if amount > 500 else True, amount=100)
    assert runtime.approve(operation_id, MANAGER, {"amount": 900}).status == "pending"
    runtime.approve(operation_id, ANN)
    assert paid == []
    assert runtime.approve(operation_id, BO).proposed_arguments == {"amount": 100}
    assert paid == [900]


def test_every_quorum_of_hooks_and_limits_must_be_met_after_the_confirmation(propose, paid):
    limit = duly.Limit(500, of="amount", then=duly.Approval("legal"))
    runtime, operation_id = propose(lambda: [TWO_FROM_FINANCE, duly.Approval()], limits=limit, confirm=True)
    assert list_possible_approvers(runtime, operation_id) == ["alice"]
    for principal in (REQUESTER, ANN, BO):
        runtime.approve(operation_id, principal)
    assert (paid, list_possible_approvers(runtime, operation_id)) == ([], ["lee"])
    with pytest.raises(duly.Rejected, match="cy lacks the scope `legal`"):
        runtime.approve(operation_id, CY)
    assert runtime.approve(operation_id, LAWYER).approvers == ["ann", "bo", "lee"]
    assert paid == [900]


@pytest.mark.parametrize(
    ("approval", "expected_paid"), [(lambda: [False, None], [900]), (lambda: iter([False, TWO_FROM_FINANCE]), [])]
)
def test_hook_may_return_conditional_approvals(propose, paid, approval, expected_paid):
    runtime, operation_id = propose(approval)
    assert paid == expected_paid
    runtime.approve(operation_id, ANN)
    assert paid == expected_paid


def test_one_denial_ends_a_partly_approved_write(propose, paid):
    runtime, operation_id = propose()
    runtime.approve(operation_id, ANN)
    runtime.deny(operation_id, MANAGER)
    assert (get_error_codes(runtime.approve(operation_id, BO)), paid) == (["denied"], [])


def test_crash_test_supplies_a_quorum(paid):
    tool = make_tool(paid, lambda: TWO_FROM_FINANCE, confirm=lambda amount: amount > 5)
    crash_test(lambda: duly.Runtime([tool]), duly.Proposal("pay", {"amount": 9}), effects=lambda: len(paid))
    assert paid


@pytest.mark.parametrize("arguments", [{"count": 0}, {"count": True}, {"count": "2"}, {"scopes": 5}, {"reason": None}])
def test_invalid_approval_names_its_parameter(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        duly.Approval(**arguments)
