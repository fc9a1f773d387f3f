"""What every adapter promises, in each framework's own loop, sync and async."""

import json
import subprocess
import sys
import threading
from decimal import Decimal

import pytest

import duly
from tests.adapters.frameworks import LangChain, LangGraph, OpenAIAgents, PydanticAI, parametrize_sync_and_async
from tests.adapters.payments import make_raw_refund_call
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER


@pytest.fixture(**parametrize_sync_and_async(PydanticAI, OpenAIAgents, LangChain, LangGraph))
def framework(request):
    return request.param


@pytest.fixture(**parametrize_sync_and_async(PydanticAI, OpenAIAgents))
def raw_text_framework(request):
    """A framework that lets a tool see its arguments as the model wrote them."""
    return request.param


@pytest.fixture(params=["pydantic_ai", "openai_agents", "langchain"])
def adapter(request):
    return getattr(duly.adapters, request.param)


def test_without_the_adapter_a_timeout_and_a_retry_pay_twice(framework, payment_service):
    def refund_order(order_id: str, amount: Decimal) -> str:
        """Refund a paid order."""
        try:
            payment_service.pay(amount)
        except TimeoutError as error:
            return str(error)
        return "Refunded."

    payment_service.timeouts = 1
    framework.run([framework.native(refund_order)], [[make_raw_refund_call()], [make_raw_refund_call()]])
    assert payment_service.paid == [199, 199]


@pytest.mark.parametrize(("searchable", "status"), [(True, "success"), (False, "unknown")])
def test_a_timeout_and_a_retry_pay_once(framework, payment_service, searchable, status):
    payment_service.timeouts, payment_service.searchable = 1, searchable
    first, second = framework.run_and_parse(
        framework.create_tools(payment_service.create_runtime(), principal=ALICE),
        [[make_raw_refund_call()], [make_raw_refund_call()]],
    )
    assert payment_service.paid == [199]
    assert (first["status"], second["status"], second["replayed"]) == (status, status, True)


def test_a_backend_that_hangs_is_paid_once_though_the_user_asks_again(framework, payment_service):
    entered, released = threading.Event(), threading.Event()

    @duly.write(timeout=0.02)
    def pay(amount: int) -> None:
        payment_service.pay(amount)
        entered.set()
        released.wait(120)

    tools = framework.create_tools(duly.Runtime([pay]), principal=ALICE)
    response = [framework.run_and_parse(tools, [[("pay", '{"amount": 5}')]])[0] for _ in range(2)]
    released.set()
    assert entered.wait(120)
    assert (payment_service.paid, [one["status"] for one in response]) == ([5], ["unknown", "unknown"])


def test_the_same_call_twice_in_one_reply_pays_once(framework, payment_service):
    response = framework.run_and_parse(
        framework.create_tools(payment_service.create_runtime(), principal=ALICE),
        [[make_raw_refund_call("199"), make_raw_refund_call("199.00")]],
    )
    assert payment_service.paid == [199]
    assert sorted((one["status"], "replayed" in one) for one in response) == [("success", False), ("success", True)]


def test_a_repeatable_write_runs_for_each_call(framework, payment_service):
    tools = framework.create_tools(payment_service.create_runtime(repeatable=True), principal=ALICE, request="ticket-7")
    framework.run(tools, [[make_raw_refund_call(), make_raw_refund_call()], [make_raw_refund_call()]])
    assert payment_service.paid == [199] * 3


def test_boolean_amount_is_rejected_and_the_model_can_correct_it(framework, payment_service):
    script = [[make_raw_refund_call("true")]] * 3 + [[make_raw_refund_call("1")]]
    *refused, corrected = framework.run_and_parse(
        framework.create_tools(payment_service.create_runtime(), principal=ALICE), script
    )
    assert [get_error_codes(response) for response in refused] == [["invalid_amount"]] * 3
    assert (payment_service.paid, corrected["status"]) == ([1], "success")


def test_decimals_are_exact(framework, payment_service):
    amounts = ["19.99", "0.1", "1234567890123.45", '"12345678901234567.89"']
    framework.run(
        framework.create_tools(payment_service.create_runtime(), principal=ALICE),
        [[make_raw_refund_call(amount)] for amount in amounts],
    )
    assert payment_service.paid == [Decimal(amount.strip('"')) for amount in amounts]
    assert {type(amount) for amount in payment_service.paid} == {Decimal}


def test_a_number_too_long_for_a_float_keeps_every_digit(raw_text_framework, payment_service):
    raw_text_framework.run(
        raw_text_framework.create_tools(payment_service.create_runtime(), principal=ALICE),
        [[make_raw_refund_call("12345678901234567.89")]],
    )
    assert payment_service.paid == [Decimal("12345678901234567.89")]


def test_ambiguous_arguments_run_nothing(raw_text_framework, payment_service):
    broken = ['{"order_id": "order_1", "amount": 19', '{"order_id": "order_1", "amount": 1, "amount": 2}', "[1]"]
    script = [[("refund_order", text)] for text in broken]
    response = raw_text_framework.run_and_parse(
        raw_text_framework.create_tools(payment_service.create_runtime(), principal=ALICE), script
    )
    assert (payment_service.paid, [one["status"] for one in response]) == ([], ["rejected"] * 3)


def test_a_pending_write_waits_for_a_person_and_then_runs_once(framework, payment_service):
    runtime = payment_service.create_runtime(limits=[duly.Limit(500, of="amount", then="approval")])
    first, again = framework.run_and_parse(
        framework.create_tools(runtime, principal=ALICE), [[make_raw_refund_call("899")], [make_raw_refund_call("899")]]
    )
    assert (first["status"], get_error_codes(first), payment_service.paid) == ("pending", ["approval_required"], [])
    assert again["operation_id"] == first["operation_id"]

    runtime.approve(first["operation_id"], by=APPROVER)
    assert payment_service.paid == [899]


def test_model_sees_the_preview_and_a_later_run_supersedes_the_confirmation(framework, payment_service):
    runtime = payment_service.create_runtime(confirm=lambda amount: amount > 500)
    runtime.tools["refund_order"].preview(lambda amount: f"{amount} to the Visa card")
    tools = framework.create_tools(runtime, principal=ALICE)
    [pending] = framework.run_and_parse(tools, [[make_raw_refund_call("899")]])
    assert pending["preview"] == "899 to the Visa card"

    framework.run(tools, [[make_raw_refund_call("89")]])
    assert get_error_codes(runtime.approve(pending["operation_id"], by=ALICE)) == ["superseded"]
    assert payment_service.paid == [89]


def test_a_run_that_asks_again_after_the_approval_does_not_pay_again(framework, payment_service):
    runtime = payment_service.create_runtime(limits=[duly.Limit(500, of="amount", then="approval")])
    tools = framework.create_tools(runtime, principal=ALICE, request="ticket-7")
    [pending] = framework.run_and_parse(tools, [[make_raw_refund_call("899")]])
    runtime.approve(pending["operation_id"], by=APPROVER)
    [response] = framework.run_and_parse(tools, [[make_raw_refund_call("899")]])
    assert (response["status"], payment_service.paid) == ("success", [899])


def test_two_runs_are_two_requests(framework, payment_service):
    tools = framework.create_tools(payment_service.create_runtime(), principal=ALICE)
    for _ in range(2):
        framework.run(tools, [[make_raw_refund_call()]])
    assert payment_service.paid == [199, 199]


def test_two_runs_under_one_request_pay_once(framework, payment_service):
    tools = framework.create_tools(
        payment_service.create_runtime(), principal=ALICE, request=lambda context: framework.get_user(context)
    )
    for ticket in ("ticket-7", "ticket-7", "ticket-8"):
        framework.run(tools, [[make_raw_refund_call()]], user=ticket)
    assert payment_service.requesters == [("alice", "ticket-7"), ("alice", "ticket-8")]


def test_job_delivered_twice_with_a_reworded_reason_pays_once(framework):
    payments = []

    @duly.write
    def refund_order(order_id: str, reason: str) -> None:
        payments.append(order_id)

    tools = framework.create_tools(duly.Runtime([refund_order]), principal=ALICE, request="job-7")
    for reason in ("it is broken", "arrived in pieces"):
        call = ("refund_order", json.dumps({"order_id": "order_1", "reason": reason}))
        [response] = framework.run_and_parse(tools, [[call]])
    assert (payments, get_error_codes(response)) == (["order_1"], ["prior_outcome"])


def test_lock_after_unlock_is_not_reported_as_a_success_that_did_not_run(framework):
    states = []

    @duly.write
    def lock(name: str) -> None:
        states.append("locked")

    @duly.write
    def unlock(name: str) -> None:
        states.append("unlocked")

    script = [[(action, '{"name": "front"}')] for action in ("lock", "unlock", "lock")]
    *_, response = framework.run_and_parse(framework.create_tools(duly.Runtime([lock, unlock])), script)
    assert (states, get_error_codes(response)) == (["locked", "unlocked"], ["repeated_write"])


@pytest.mark.parametrize("awaited", [False, True])
def test_the_principal_comes_from_the_context_of_each_run(framework, payment_service, awaited):
    async def look_up(context):
        return framework.get_user(context)

    tools = framework.create_tools(
        payment_service.create_runtime(), principal=look_up if awaited else framework.get_user
    )
    [refused] = framework.run_and_parse(tools, [[make_raw_refund_call()]], user=duly.Principal("bob"))
    framework.run(tools, [[make_raw_refund_call()]], user=ALICE)
    assert (get_error_codes(refused), [name for name, _ in payment_service.requesters]) == (["forbidden"], ["alice"])


def test_a_function_that_names_no_principal_fails_the_run(framework, payment_service):
    with pytest.raises(Exception, match=r"`principal` is a duly\.Principal, not "):
        framework.run(
            framework.create_tools(payment_service.create_runtime(), principal=framework.get_user),
            [[make_raw_refund_call()]],
            user="alice",
        )
    assert payment_service.paid == []


def test_an_argument_may_have_a_name_that_the_framework_uses(framework):
    @duly.read
    async def echo(config: str, runtime: str, run_manager: str, context: str, type: str, self: str) -> str:
        return config + runtime + run_manager + context + type + self

    @duly.read
    def today() -> str:
        return "Monday"

    arguments = json.dumps(dict(zip(echo.action.fields, "abcdef", strict=True)))
    response = framework.run_and_parse(
        framework.create_tools(duly.Runtime([echo, today])), [[("echo", arguments), ("today", "{}")]]
    )
    assert [one["value"] for one in response] == ["abcdef", "Monday"]


def test_the_text_of_an_exception_does_not_reach_the_model(framework):
    @duly.read
    def look_up() -> None:
        raise ConnectionError("postgresql://shop:hunter2@db")

    [response] = framework.run(framework.create_tools(duly.Runtime([look_up])), [[("look_up", "{}")]])
    assert '"status":"failure"' in response
    assert "hunter2" not in response


def test_invalid_adapter_arguments_raise_immediately(adapter, payment_service):
    with pytest.raises(TypeError, match=r"Pass duly\.Runtime\(tools\)"):
        adapter.tools([], principal=ALICE)
    with pytest.raises(TypeError, match="`principal`"):
        adapter.tools(payment_service.create_runtime(), principal="alice")
    with pytest.raises(ValueError, match="`request`"):
        adapter.tools(payment_service.create_runtime(), principal=ALICE, request="")


def test_a_framework_is_needed_only_by_its_own_adapter():
    program = """
import sys
sys.modules.update(dict.fromkeys(["agents", "langchain_core", "pydantic_ai"]))  # as if not installed
import duly
adapters = duly.adapters
print("imported")
adapters.openai_agents
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout == "imported\n"
    assert "pip install openai-agents" in process.stderr
