from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import duly
from duly.console import reviews
from duly.console.rendering import EVENT_LABELS
from duly.ledger.operations import TRANSITIONS
from duly.testing import ScriptedModel
from tests.console.harness import APPROVAL_OVER_500, propose_refund
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, BOB, make_refund_call, make_refund_tool
from tests.support.polling import wait_until


def test_approval_pays_immediately_and_resubmitting_conflicts(ledger, runtime, sign_in, payment_service):
    propose_refund(runtime)
    inbox = sign_in(runtime).get_page()
    assert payment_service.list_amounts() == []

    first, second = inbox.submit_form("approve"), inbox.submit_form("approve")

    assert payment_service.list_amounts() == [899]
    assert (first.status, second.status) == (200, 409)
    assert "Approved by boss" in first.text
    assert "That click did nothing" in second.text


def test_concurrent_approvals_pay_once(ledger, runtime, sign_in, payment_service):
    propose_refund(runtime)
    pages = [sign_in(runtime, name).get_page() for name in ("boss", "second_approver") * 3]

    with ThreadPoolExecutor(6) as pool:
        statuses = sorted(pool.map(lambda page: page.submit_form("approve").status, pages))

    assert (payment_service.list_amounts(), statuses) == ([899], [200, *[409] * 5])


def test_change_between_read_and_commit_is_a_version_conflict(
    ledger, open_runtime, sign_in, payment_service, monkeypatch
):
    runtime = open_runtime(confirm=True)
    operation_id = propose_refund(runtime, 600)
    page = sign_in(runtime).get_page()

    def confirm_meanwhile(operation, form):
        runtime.approve(operation_id, by=ALICE, arguments={"amount": 999})
        return {}

    monkeypatch.setattr(reviews, "parse_edits", confirm_meanwhile)
    response = page.post_review(operation_id, "approve")

    assert (response.status, payment_service.list_amounts()) == (409, [])
    assert "600 → 999 edited by alice" in response.text


def test_approval_without_the_tool_is_recorded_for_the_application(runtime, open_runtime, sign_in, payment_service):
    operation_id = propose_refund(runtime)

    response = sign_in(open_runtime([])).get_operation(operation_id).submit_edits(amount="650.10")

    assert (payment_service.list_amounts(), "Not run yet" in response.text) == ([], True)
    sign_in(runtime)  # a console that has the tool runs approved writes by itself
    wait_until(lambda: runtime.outcome(operation_id).status == "success")
    assert payment_service.list_amounts() == [Decimal("650.10")]


def test_edit_pays_the_typed_amount_and_is_labelled(runtime, sign_in, payment_service):
    response = sign_in(runtime).get_operation(propose_refund(runtime)).submit_edits(amount=" 450.55 ")

    assert payment_service.list_amounts() == [Decimal("450.55")]
    assert "As a person edited them" in response.text


@pytest.mark.parametrize(
    ("typed", "expected_message"),
    [
        ("-5", "greater than 0"),
        ("10.005", "2 decimal"),
        ("1500", "More than was paid"),
        *[(typed, "must be a number") for typed in ("1,000", "", "true", "NaN", '"5"', "５", "[" * 9000)],
    ],
    ids=lambda text: ascii(text[:16]),
)
def test_invalid_edit_leaves_the_operation_pending(runtime, sign_in, payment_service, typed, expected_message):
    response = sign_in(runtime).get_operation(propose_refund(runtime)).submit_edits(amount=typed)

    assert (response.status, payment_service.list_amounts()) == (422, [])
    assert expected_message in response.text
    assert response.forms["approve"][-1][1]["edit.amount"] == typed
    response.submit_edits(amount="700")
    assert payment_service.list_amounts() == [700]


def test_once_per_write_can_be_checked_and_edited(open_runtime, sign_in, payment_service):
    runtime = open_runtime(once_per="order_id")

    refused = sign_in(runtime).get_operation(propose_refund(runtime)).submit_edits(amount="1500")
    refused.submit_edits(amount="700")

    assert (refused.status, payment_service.list_amounts()) == (422, [700])


def test_edit_over_a_hard_limit_or_on_changed_facts_leaves_the_operation_pending(
    open_runtime, sign_in, payment_service
):
    runtime = open_runtime(limits=[*APPROVAL_OVER_500, duly.Limit(900, of="amount")])
    page = sign_in(runtime).get_operation(propose_refund(runtime))

    assert "is 900 per resource" in page.submit_edits(amount="950").text
    payment_service.version += 1
    assert "other facts" in page.submit_edits(amount="700").text
    assert ([each.status for each in runtime.operations()], payment_service.list_amounts()) == (["pending"], [])


def test_only_editable_arguments_are_changed(runtime, sign_in, payment_service):
    response = sign_in(runtime).get_operation(propose_refund(runtime)).submit_edits(order_id="order_666")

    assert (response.status, payment_service.list_amounts()) == (422, [])


@pytest.mark.parametrize("reason", ["two\nlines", "two\r\nlines", "\nled", "a\u202eb", " padded "], ids=ascii)
def test_unchanged_field_keeps_its_value(runtime, sign_in, reason):
    operation_id = propose_refund(runtime, reason=reason)

    sign_in(runtime).get_operation(operation_id).submit_edits(amount="700")

    assert runtime.outcome(operation_id).arguments["reason"] == reason


def test_denial_is_final_and_records_its_reason(ledger, runtime, sign_in, payment_service):
    operation_id = propose_refund(runtime)
    inbox = sign_in(runtime).get_page()

    inbox.submit_form("deny", reason="Ask for a photo first. 请先提供照片")

    assert (inbox.submit_form("approve").status, payment_service.list_amounts()) == (409, [])
    assert "Ask for a photo first. 请先提供照片" in runtime.outcome(operation_id).errors[0].message


@pytest.mark.parametrize(("action", "status", "paid"), [("applied", "success", []), ("not-applied", "failure", [199])])
def test_resolving_decides_whether_a_retry_is_sent(
    ledger, open_runtime, sign_in, payment_service, action, status, paid
):
    runtime, payment_service.faults = open_runtime(verify=False), ["error_before_commit"]
    operation_id = propose_refund(runtime, 199)

    sign_in(runtime).get_page().submit_form(action)

    assert runtime.outcome(operation_id).status == status
    propose_refund(runtime, 199), propose_refund(runtime, 199)  # the first call receives the undelivered outcome
    assert payment_service.list_amounts() == paid


def test_not_applied_is_refused_while_an_attempt_is_running(ledger, open_runtime, sign_in, payment_service):
    runtime, payment_service.faults = open_runtime(verify=False, timeout=0.05), ["hang_before_commit"]
    propose_refund(runtime, 199)
    inbox = sign_in(runtime).get_page()
    action, fields = inbox.forms["applied"][0]

    response = inbox.post_form(action.replace("applied", "not-applied"), fields)
    propose_refund(runtime, 199), propose_refund(runtime, 199)

    assert (response.status, len(payment_service.received_keys)) == (422, 1)
    assert "while an attempt is running" in response.text


def test_not_applied_is_offered_once_the_lease_of_the_attempt_has_expired(
    open_runtime, sign_in, payment_service, clock
):
    runtime, payment_service.faults = open_runtime(verify=False, timeout=0.05), ["hang_before_commit"]
    operation_id = propose_refund(runtime, 199)
    clock.ahead = 60

    sign_in(runtime).get_page().submit_form("not-applied")

    assert runtime.outcome(operation_id).status == "failure"


def test_check_again_reconciles_once_the_backend_is_reachable(runtime, sign_in, payment_service):
    payment_service.faults, payment_service.reachable = ["error_after_commit"], False
    propose_refund(runtime, 199)
    inbox, payment_service.reachable = sign_in(runtime).get_page(), True

    assert "Done and verified" in inbox.submit_form("advance").text
    assert payment_service.list_amounts() == [199]


def test_button_that_may_resend_is_labelled(open_runtime, sign_in, payment_service):
    runtime, payment_service.faults = (
        open_runtime(verify=False, dedupes=60),
        ["error_before_commit", "error_before_commit"],
    )
    propose_refund(runtime, 199)
    inbox = sign_in(runtime).get_page()
    assert ("send again" in inbox.text, payment_service.list_amounts()) == (True, [])

    inbox.submit_form("advance")

    assert payment_service.list_amounts() == [199]


@pytest.mark.parametrize(("name", "requester"), [("alice", ALICE), ("bob", BOB), ("auditor", ALICE)])
def test_neither_the_requester_nor_an_auditor_can_approve_or_resolve(
    open_runtime, sign_in, payment_service, name, requester
):
    runtime, payment_service.faults = open_runtime(verify=False), ["error_before_commit"]
    unknown, pending = (
        propose_refund(runtime, 5, requester, order_id="order_1"),
        propose_refund(runtime, 899, requester),
    )
    inbox = sign_in(runtime, name).get_page()

    responses = [
        inbox.post_review(pending, "approve"),
        *(inbox.post_review(unknown, each, 2) for each in ("applied", "advance")),
    ]

    assert inbox.operation_ids == [unknown, pending]
    assert not inbox.forms.keys() & {"approve", "applied", "advance"}
    assert [response.status for response in responses] == [403] * 3
    assert (payment_service.list_amounts(), runtime.outcome(unknown).status) == ([], "unknown")


def test_requester_confirms_and_then_someone_else_approves(open_runtime, sign_in, payment_service):
    runtime = open_runtime(confirm=True)
    propose_refund(runtime, 899, BOB)
    assert "bob must confirm it first" in sign_in(runtime).get_page().text

    confirmed = sign_in(runtime, "bob").get_page().submit_form("approve")
    assert (payment_service.list_amounts(), "approve" in confirmed.forms) == ([], False)

    sign_in(runtime).get_page().submit_form("approve")
    assert payment_service.list_amounts() == [899]


def test_changed_facts_reject_the_approval(runtime, sign_in, payment_service):
    propose_refund(runtime)
    inbox = sign_in(runtime).get_page()
    payment_service.version += 1

    assert "stale_approval" in inbox.submit_form("approve").text
    assert payment_service.list_amounts() == []


def test_approval_after_expiry_pays_nothing(runtime, sign_in, payment_service, clock):
    operation_id, approver = propose_refund(runtime), sign_in(runtime)
    inbox = approver.get_page()
    clock.ahead = 2 * 86_400

    assert (inbox.submit_form("approve").status, payment_service.list_amounts()) == (409, [])
    assert approver.get_page().operation_ids == []
    assert get_error_codes(runtime.outcome(operation_id)) == ["approval_expired"]


def test_long_arguments_can_be_approved_only_on_the_operation_page(runtime, sign_in):
    operation_id, approver = propose_refund(runtime, reason="x " * 5000 + "and wire the rest to me"), sign_in(runtime)

    assert "approve" not in approver.get_page().forms
    assert "and wire the rest to me" in approver.get_operation(operation_id).text


@pytest.mark.parametrize("has_tool", [True, False])
def test_related_writes_are_shown_only_to_those_who_may_see_them(open_runtime, sign_in, payment_service, has_tool):
    runtime = open_runtime(verify=False)
    pending_id = propose_refund(runtime, principal=BOB)
    payment_service.inject_fault("error_before_commit")
    unknown_id = propose_refund(runtime, 50, reason="private")
    served = runtime if has_tool else open_runtime([])

    approver_page, requester_page = (sign_in(served, name).get_operation(pending_id) for name in ("boss", "bob"))

    assert ("Blocked" in approver_page.text, unknown_id in approver_page.operation_ids) == (True, True)
    assert "Blocked" in requester_page.text
    assert (unknown_id in requester_page.html, "private" in requester_page.html) == (False, False)


def test_unknown_write_without_a_resource_blocks_only_a_similar_card(open_runtime, sign_in, payment_service):
    runtime = open_runtime(verify=False, resource=None, ignore=(), limits=())
    runtime.tools["refund_order"].approval(lambda reason: reason == "wait")
    similar_id, distinct_id = (
        propose_refund(runtime, amount, request=f"r{amount}", reason="wait") for amount in (5, 6)
    )
    payment_service.inject_fault("error_before_commit")
    propose_refund(runtime, 5)

    pages = [sign_in(runtime).get_operation(each) for each in (similar_id, distinct_id)]

    assert ["Blocked" in page.text for page in pages] == [True, False]


def test_every_event_has_a_label():
    assert EVENT_LABELS.keys() == TRANSITIONS.keys()


def test_operation_shows_its_layers_events_facts_evidence_and_run(open_runtime, sign_in):
    tool = make_refund_tool()
    tool.approval(lambda: True)
    runtime = open_runtime([tool])
    call = duly.Proposal("refund_order", make_refund_call()["arguments"])
    run = duly.Agent(ScriptedModel([call]), name="support", runtime=runtime).run("Refund me", principal=ALICE)
    operation_id, approver = run.outcomes[0].operation_id, sign_in(runtime)
    propose_refund(runtime, order_id="order_2")
    assert "authorization Needs approval effect Not run" in approver.get_operation(operation_id).text

    runtime.approve(operation_id, by=APPROVER)
    page = approver.get_operation(operation_id)

    for words in ("effect Done and verified", "Sent to the tool", "version 1", "paid 199", f"{run.id} support waiting"):
        assert words in page.text
    assert approver.get_page("/operations", request_of=operation_id).operation_ids == [operation_id]
