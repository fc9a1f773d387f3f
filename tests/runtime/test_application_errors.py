"""Common errors in application code produce no false status, and each is reported by name."""

from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

import duly
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool

OVER_500 = [duly.Limit(500, of="amount", then="approval")]
SEND = duly.Proposal("send", {})


@pytest.fixture
def ledger(tmp_path):
    """None of this depends on the database."""
    return tmp_path / "duly.transaction"


def declare_send(result, returns=object, declare=duly.write):
    def send() -> returns:
        return result

    return declare(send)


def test_an_exception_that_is_returned_counts_as_raised(create_harness):
    no, looked_up, ruled = duly.Fail("declined"), declare_send(None), declare_send(None)
    looked_up.verify(lambda: no)
    ruled.rule(lambda: duly.Refuse("closed"))
    tools = [declare_send(no), declare_send(no, declare=duly.read), looked_up, ruled, declare_send(ConnectionError())]
    outcomes = [create_harness([tool]).submit(SEND) for tool in tools]
    assert [(outcome.status, *get_error_codes(outcome)) for outcome in outcomes] == [
        *[("failure", "declined")] * 3,
        ("rejected", "closed"),
        ("unknown", "tool_error"),
    ]


def test_an_iterator_is_not_evidence(create_harness, service, caplog):
    tool, service.faults = make_refund_tool(verify=False), ["no_op"]
    tool.verify(lambda ctx: (payment for payment in service.payments if ctx.key in payment))
    assert (create_harness([tool]).submit(make_refund_call()).status, service.list_amounts()) == ("unknown", [])
    assert "returned an iterator" in caplog.text


def test_the_log_explains_how_to_fix_a_declaration(create_harness, caplog):
    tool = declare_send(None)
    tool.rule(lambda: "Too much.")
    assert get_error_codes(create_harness([tool]).submit(SEND)) == ["rule_error"]
    assert create_harness([declare_send(duly.Refuse("closed"))]).submit(SEND).status == "unknown"
    create_harness(verify=False, settles=5)
    for hint in ("raise duly.Refuse", "raises duly.Fail", "without a `verify`"):
        assert hint in caplog.text


def test_a_dry_run_is_true_only_if_the_call_would_run(create_harness):
    harness = create_harness(limits=OVER_500)
    assert [bool(harness.check(make_refund_call(amount), principal=ALICE)) for amount in (5, 899, -1)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("applied", ["false", None])
def test_only_true_or_false_settles_an_unknown_write(create_harness, service, applied):
    harness, service.faults = create_harness(verify=False), ["error_after_commit"]
    unknown = harness.submit(make_refund_call())
    with pytest.raises(TypeError, match="`applied`"):
        harness.resolve(unknown.operation_id, by=APPROVER, applied=applied)
    assert (harness.submit(make_refund_call()).status, service.list_amounts()) == ("unknown", [199])


def test_an_argument_of_the_wrong_type_is_named_and_changes_nothing(create_harness, service):
    harness = create_harness(limits=OVER_500, editable="amount")
    pending = harness.submit(make_refund_call(899))
    for name, make_invalid_call in [
        ("by", lambda: harness.approve(pending.operation_id, by="boss")),
        ("operation_id", lambda: harness.deny(pending, by=APPROVER)),
        ("operation_id", lambda: harness.outcome(None)),
        ("arguments", lambda: harness.approve(pending.operation_id, by=APPROVER, arguments='{"amount": 5}')),
        ("principal", lambda: harness.check(make_refund_call(), principal="alice")),
        ("calls", lambda: harness.execute_all(make_refund_call(), request="r1")),
        ("call_ids", lambda: harness.submit([make_refund_call(1), make_refund_call(2)], call_ids="ab")),
        ("tools", lambda: duly.Runtime(make_refund_tool())),
    ]:
        with pytest.raises(TypeError, match=f"`{name}`"):
            make_invalid_call()
    denied = harness.deny(pending.operation_id, by=APPROVER, reason=None)
    assert (denied.errors[0].message, service.list_amounts()) == ("A person denied it.", [])


def test_a_correction_to_an_approval_is_refused_and_not_dropped(create_harness, service):
    harness, reviewer = create_harness(limits=OVER_500, editable="amount"), create_harness([])
    pending = harness.submit(make_refund_call(899)).operation_id
    reviewer.approve(pending, by=APPROVER, arguments={"amount": Decimal("800.10")})
    with pytest.raises(duly.Rejected, match="conflict"):
        harness.approve(pending, by=APPROVER, arguments={"amount": 80})
    assert service.list_amounts() == []
    harness.approve(pending, by=APPROVER, arguments={"amount": Decimal("800.10")})
    assert service.list_amounts() == [Decimal("800.10")]


def test_a_pending_outcome_explains_which_limit_it_exceeds(create_harness):
    harness = create_harness(limits=duly.Limit(500.0, of="amount", then="approval"))
    harness.submit(make_refund_call(450))
    [error] = harness.submit(make_refund_call(51)).errors
    assert "is 500 per resource, of which 450 is used, and this call goes over it" in error.message


class Receipt(BaseModel, strict=True):
    paid_on: date
    amount: Decimal


class Label(BaseModel):
    image: bytes


@pytest.mark.parametrize("result", [b"\x89PNG", Receipt(paid_on=date(2027, 1, 4), amount=Decimal("1.10"))])
def test_a_replay_has_the_value_that_the_first_call_had(create_harness, result):
    harness = create_harness([declare_send(result, type(result))])
    first, again = harness.submit(SEND), harness.submit(SEND)
    assert again.replayed and first.value == again.value == result


def test_a_result_with_no_json_form_can_still_be_shown(create_harness):
    serialized = create_harness([declare_send(Label(image=b"\x89PNG"), Label)]).submit(SEND).to_json()
    assert (serialized["status"], serialized["value"]["image"]["media_type"]) == ("success", "image/png")
