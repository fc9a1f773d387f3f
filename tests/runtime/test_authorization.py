from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator

import duly
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, BOB, FakePaymentService, make_refund_call, make_refund_tool

OVER_500 = [duly.Limit(500, of="amount", then="approval")]


def test_check_gives_every_code_and_writes_nothing(create_harness, service, ledger):
    harness = create_harness(limits=OVER_500)
    assert harness.check(make_refund_call(), principal=ALICE).valid
    bad = harness.check(make_refund_call(-5, "1024", currency="EUR"), principal=ALICE)
    assert get_error_codes(bad) == ["invalid_order_id", "invalid_amount", "unsupported_currency"] and not bad.valid
    assert get_error_codes(harness.check(make_refund_call(899), principal=ALICE)) == ["approval_required"]
    assert (service.list_amounts(), list(harness.runtime.operations())) == ([], [])
    assert not Path(ledger).exists()


def test_scopes_come_before_rules(create_harness, service):
    outcome = create_harness().submit(make_refund_call(5000), principal=duly.Principal("eve"))
    assert (get_error_codes(outcome), outcome.operation_id, service.list_amounts()) == (["forbidden"], None, [])


@pytest.mark.parametrize("rule", [lambda: False, lambda: 1 / 0, lambda: "not allowed"])
def test_a_rule_that_does_not_pass_rejects(create_harness, service, rule):
    tool = make_refund_tool()
    tool.rule(rule)
    assert (get_error_codes(create_harness([tool]).submit(make_refund_call())), service.list_amounts()) == (
        ["rule_error"],
        [],
    )


def test_each_tenant_gets_its_own_deps(create_harness):
    services = {"a": FakePaymentService(), "b": FakePaymentService()}
    harness = create_harness(runtime={"deps_for": lambda principal: services[principal.tenant]})
    harness.submit(make_refund_call(), principal=duly.Principal("alice", "b", {"refund"}))
    assert (services["a"].list_amounts(), services["b"].list_amounts()) == ([], [199])


def test_approving_twice_at_once_pays_once(create_harness, service):
    notifications = []
    harness = create_harness(limits=OVER_500, runtime={"on_pending": notifications.append})
    pending = harness.submit(make_refund_call(899))
    assert (pending.status, get_error_codes(pending), service.list_amounts()) == ("pending", ["approval_required"], [])
    assert harness.submit(make_refund_call(899), "r2").operation_id == pending.operation_id
    assert notifications == [pending]
    with ThreadPoolExecutor() as pool:
        harnesses = [create_harness(limits=OVER_500) for _ in range(4)]
        outcomes = list(pool.map(lambda each: each.approve(pending.operation_id, by=APPROVER), harnesses))
    assert {outcome.status for outcome in outcomes} == {"success"}
    assert harness.submit(make_refund_call(899), "r2").replayed
    assert service.list_amounts() == [899]


def test_a_split_does_not_evade_the_threshold(create_harness, service):
    harness = create_harness(limits=OVER_500)
    assert [harness.submit(make_refund_call(amount), f"r{amount}").status for amount in (450, 449)] == [
        "success",
        "pending",
    ]
    assert service.list_amounts() == [450]


def test_a_hard_limit_holds_under_a_race_across_resources(create_harness, service):
    harnesses = [create_harness(limits=[duly.Limit(Decimal("0.3"), of="amount", per="tenant")]) for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: harnesses[n % 4].submit(make_refund_call(0.1, f"order_{n}")), range(8)))
    assert sum(service.list_amounts()) == Decimal("0.3")


def test_a_limit_counts_an_unknown_write_and_releases_a_failed_one(create_harness, service):
    harness, service.faults = (
        create_harness(verify=False, limits=[duly.Limit(300, of="amount", per="principal")]),
        ["error_before_commit"],
    )
    unknown = harness.submit(make_refund_call(200, "order_1"))
    harness.submit(make_refund_call(50, "order_2"))
    assert get_error_codes(harness.submit(make_refund_call(250, "order_3"))) == ["limit_exceeded"]
    harness.resolve(unknown.operation_id, by=APPROVER, applied=False)
    assert [harness.submit(make_refund_call(amount, "order_3")).status for amount in (251, 250)] == [
        "rejected",
        "success",
    ]
    assert service.list_amounts() == [50, 250]


def test_a_limit_expires_after_its_window_and_is_partitioned_by_an_argument(create_harness, service, clock):
    harness = create_harness(limits=[duly.Limit(1, by="currency", within=100)])
    for call in (make_refund_call(1), make_refund_call(2), make_refund_call(3, currency="USD")):
        harness.submit(call)
    clock.advance(101)
    harness.submit(make_refund_call(4))
    assert service.list_amounts() == [1, 3, 4]


@pytest.mark.parametrize(
    "approver", [BOB, duly.Principal("alice", scopes={"approve"}), duly.Principal("boss", "other", {"approve"})]
)
def test_only_an_approver_approves(create_harness, service, approver):
    harness = create_harness(limits=OVER_500)
    pending = harness.submit(make_refund_call(899))
    with pytest.raises(duly.Rejected) as caught:
        harness.approve(pending.operation_id, by=approver)
    assert (caught.value.layer, service.list_amounts()) == ("authorization", [])


def test_changed_facts_a_refusal_and_expiry_each_invalidate_an_approval(create_harness, service, clock):
    harness = create_harness(limits=OVER_500)
    stale, refused = harness.submit(make_refund_call(899, "order_1")), harness.submit(make_refund_call(899, "order_2"))
    expired = create_harness(limits=OVER_500, runtime={"approval_ttl": 10}).submit(make_refund_call(899, "order_3"))
    harness.submit(make_refund_call(200, "order_2"))
    service.version += 1
    clock.advance(11)
    error_codes = [
        get_error_codes(harness.approve(each.operation_id, by=APPROVER)) for each in (stale, refused, expired)
    ]
    assert error_codes == [["stale_approval"], ["exceeds_payment"], ["approval_expired"]]
    assert service.list_amounts() == [200]


def test_a_denial_is_final_in_its_request(create_harness, service):
    harness = create_harness(limits=OVER_500)
    pending = harness.submit(make_refund_call(899))
    harness.deny(pending.operation_id, by=APPROVER, reason="Too much.")
    assert (
        get_error_codes(harness.approve(pending.operation_id, by=APPROVER))
        == get_error_codes(harness.submit(make_refund_call(899)))
        == ["denied"]
    )
    assert (harness.submit(make_refund_call(899), "r2").status, service.list_amounts()) == ("pending", [])


def test_an_edit_pays_the_edited_amount_and_only_if_editable(create_harness, service):
    harness = create_harness(limits=OVER_500, editable="amount")
    pending = harness.submit(make_refund_call(899))
    with pytest.raises(duly.Rejected, match="not_editable"):
        harness.approve(pending.operation_id, by=APPROVER, arguments={"order_id": "order_7"})
    approved = harness.approve(pending.operation_id, by=APPROVER, arguments={"amount": Decimal("400.10")})
    assert approved.arguments["amount"] == Decimal("400.10")
    assert harness.submit(make_refund_call(899)).replayed and harness.submit(make_refund_call("400.1")).replayed
    assert service.list_amounts() == [Decimal("400.10")]


def test_a_confirmation_is_the_requesters_and_comes_before_the_approval(create_harness, service):
    harness = create_harness(limits=OVER_500, confirm=True)
    small, large = harness.submit(make_refund_call(5, "order_1")), harness.submit(make_refund_call(899))
    with pytest.raises(duly.Rejected):
        harness.approve(small.operation_id, by=APPROVER)
    harness.approve(small.operation_id, by=ALICE)
    assert (harness.approve(large.operation_id, by=ALICE).status, service.list_amounts()) == ("pending", [5])
    harness.approve(large.operation_id, by=APPROVER)
    assert service.list_amounts() == [5, 899]


@pytest.mark.parametrize("by", ["reconcile", "repeat"])
def test_a_write_approved_by_a_process_without_the_tool_runs_later(create_harness, service, by):
    harness = create_harness(limits=OVER_500)
    pending = harness.submit(make_refund_call(899))
    assert (create_harness([]).approve(pending.operation_id, by=APPROVER).status, service.list_amounts()) == (
        "pending",
        [],
    )
    [outcome] = harness.reconcile() if by == "reconcile" else [harness.submit(make_refund_call(899))]
    assert (outcome.status, service.list_amounts()) == ("success", [899])


def test_what_runs_is_what_was_approved_and_the_facts_keep_their_types(create_harness):
    paid = []

    @duly.write
    def pay(cents: Annotated[int, AfterValidator(lambda yuan: yuan * 100)], ctx: duly.Context) -> None:
        paid.append((cents, ctx.facts))

    pay.rule(lambda: {"fee": Decimal("0.10")})
    pay.approval(lambda cents: cents > 0)
    harness = create_harness([pay])
    harness.approve(harness.submit({"action": "pay", "arguments": {"cents": 3}}).operation_id, by=APPROVER)
    assert paid == [(300, {"fee": Decimal("0.10")})]


@pytest.mark.parametrize(
    ("per", "paid"), [("resource", [1, 3, 6]), ("request", [1, 4, 5, 6]), ("principal", [1, 5, 6]), ("tenant", [1, 6])]
)
def test_a_limit_has_one_counter_for_each_value_of_per(create_harness, service, per, paid):
    harness = create_harness(limits=duly.Limit(1, per=per))
    for call in (make_refund_call(1), make_refund_call(2), make_refund_call(3, "order_2")):
        harness.submit(call)
    harness.submit(make_refund_call(4), "r2")
    harness.submit(make_refund_call(5), principal=BOB)
    harness.submit(make_refund_call(6), principal=duly.Principal("alice", "other", {"refund"}))
    assert service.list_amounts() == paid


def test_a_negative_amount_an_absent_amount_and_a_partial_failure_release_no_usage(create_harness):
    sent = []

    @duly.write(limits=duly.Limit(100, of="amount"))
    def send(amount: int | None) -> None:
        sent.append(amount)
        raise duly.Fail("halfway", partial={"sent": 1})

    harness = create_harness([send])
    error_codes = [
        get_error_codes(harness.submit(duly.Proposal("send", {"amount": amount}))) for amount in (-50, None, 100, 1)
    ]
    assert (error_codes, sent) == ([["limit_exceeded"]] * 2 + [["halfway"], ["limit_exceeded"]], [100])


def test_an_approval_checks_the_hard_limits_the_schema_and_the_scopes_again(create_harness, service):
    options = {"limits": [*OVER_500, duly.Limit(1000, of="amount", per="principal")], "editable": "amount"}
    harness = create_harness(**options)
    over, malformed, unscoped = (harness.submit(make_refund_call(899, f"order_{n}")).operation_id for n in range(3))
    harness.submit(make_refund_call(200))
    assert get_error_codes(harness.approve(over, by=APPROVER)) == ["limit_exceeded"]
    assert get_error_codes(harness.approve(malformed, by=APPROVER, arguments={"amount": "0.001"})) == ["invalid_amount"]
    assert get_error_codes(create_harness(scopes="treasury", **options).approve(unscoped, by=APPROVER)) == ["forbidden"]
    assert service.list_amounts() == [200]


@pytest.mark.parametrize("review", ["deny", "resolve"])
def test_only_an_approver_denies_anothers_write_or_resolves_one(create_harness, service, review):
    harness, service.faults = create_harness(verify=False, limits=OVER_500), ["error_after_commit"]
    before = harness.submit(make_refund_call(899 if review == "deny" else 199))
    unauthorized = [BOB, duly.Principal("boss", "other", {"approve"})]
    for by in unauthorized if review == "deny" else [*unauthorized, duly.Principal("alice", scopes={"approve"})]:
        with pytest.raises(duly.Rejected) as caught:
            getattr(harness, review)(before.operation_id, by=by)
        assert caught.value.layer == "authorization"
    assert harness.outcome(before.operation_id).status == before.status


def test_a_requester_may_withdraw_a_write_whose_on_pending_raised(create_harness, service):
    harness = create_harness(limits=OVER_500, runtime={"on_pending": lambda outcome: 1 / 0})
    pending = harness.submit(make_refund_call(899))
    assert get_error_codes(harness.deny(pending.operation_id, by=ALICE)) == ["denied"]
    assert (get_error_codes(harness.approve(pending.operation_id, by=APPROVER)), service.list_amounts()) == (
        ["denied"],
        [],
    )


def test_an_approved_write_waits_behind_an_unknown_one(create_harness, service):
    harness, service.faults = create_harness(verify=False, limits=OVER_500), ["error_before_commit"]
    pending, unknown = harness.submit(make_refund_call(899)), harness.submit(make_refund_call(5))
    assert (
        "resource_unsettled" in get_error_codes(harness.approve(pending.operation_id, by=APPROVER)),
        service.list_amounts(),
    ) == (True, [])
    harness.resolve(unknown.operation_id, by=APPROVER, applied=False)
    harness.reconcile()
    assert service.list_amounts() == [899]


def test_rules_run_before_approval_hooks_and_a_hook_that_raises_rejects(create_harness, service):
    tool = make_refund_tool()
    tool.approval(lambda: 1 / 0)
    assert get_error_codes(create_harness([tool]).submit(make_refund_call(5000))) == ["exceeds_payment"]
    assert get_error_codes(create_harness([tool]).submit(make_refund_call())) == ["rule_error"]
    assert get_error_codes(
        create_harness(runtime={"deps_for": lambda principal: 1 / 0}).submit(make_refund_call())
    ) == ["rule_error"]
    assert service.list_amounts() == []


def test_check_edits_reports_what_would_reject_the_write_and_changes_nothing(create_harness, service):
    harness = create_harness(limits=OVER_500, editable="amount")
    operation_id = harness.submit(make_refund_call(899)).operation_id
    checks = [harness.check_edits(operation_id, {"amount": amount}) for amount in (800, 5000, -1)]
    checks.append(harness.check_edits(operation_id, {"order_id": "order_7"}))
    assert [*map(get_error_codes, checks)] == [[], ["exceeds_payment"], ["invalid_amount"], ["not_editable"]]
    service.version += 1
    assert get_error_codes(harness.check_edits(operation_id, {"amount": 800})) == ["stale_approval"]
    assert (harness.outcome(operation_id).status, service.list_amounts()) == ("pending", [])


def test_a_review_of_another_version_changes_nothing(create_harness, service):
    harness = create_harness(limits=OVER_500, confirm=True)
    operation_id = harness.submit(make_refund_call(899)).operation_id
    harness.approve(operation_id, by=ALICE, expected_version=1)
    for review in (harness.approve, harness.deny, harness.resolve):
        with pytest.raises(duly.Rejected, match="version_conflict"):
            review(operation_id, by=APPROVER, expected_version=1)
    assert service.list_amounts() == []
    harness.approve(operation_id, by=APPROVER, expected_version=2)
    assert service.list_amounts() == [899]


@pytest.mark.parametrize(("annotation", "value"), [(Decimal, "100.00"), (float | Decimal, "1.5")])
def test_approval_keeps_the_type_and_scale_of_a_number(annotation, value):
    received = []

    @duly.write
    def pay(amount: annotation):
        received.append(repr(amount))

    pay.approval(lambda ctx: ctx.request == "approved")
    with duly.Runtime([pay]) as runtime:
        runtime.execute(duly.Proposal("pay", {"amount": value}), request="direct")
        pending = runtime.execute(duly.Proposal("pay", {"amount": value}), request="approved")
        runtime.approve(pending.operation_id, by=APPROVER)

    assert received == [f"Decimal('{value}')"] * 2
