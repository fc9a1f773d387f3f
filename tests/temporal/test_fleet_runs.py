import asyncio
import json
from unittest.mock import Mock

import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import Replayer

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger.admin import prune_ledger
from duly.models.errors import BadKey
from duly.temporal import Fleet, FleetError, workflows
from tests.support.polling import wait_until
from tests.temporal.deployment import ALICE, APPROVER
from tests.temporal.payment_app import make_payment, make_prompt

QUESTION = {"action": "ask_user", "arguments": {"question": "Which card?"}}
CARD = "4111-1111-1111-1111"


def count_executions(deployment, run_id):
    async def count_workflows(client):
        return len(
            [found async for found in client.list_workflows(f"WorkflowId = '{deployment.fleet.workflow_id(run_id)}'")]
        )

    return wait_until(lambda: deployment.call_with_client(count_workflows))


def test_fleet_returns_same_run_as_agent(shared_deployment):
    run = shared_deployment.fleet.run(make_prompt(make_payment("plain"), "Paid."), principal=ALICE)
    assert (run.status, run.output, run.usage.requests) == ("done", "Paid.", 2)
    assert [outcome.value for outcome in run.outcomes] == ["paid 5"]
    assert shared_deployment.bank.list_payer_pids("plain") == [shared_deployment.workers[0].pid]
    assert shared_deployment.wait_for_result(run.id) == "done"


def test_worker_has_only_scopes_of_caller(shared_deployment):
    run = shared_deployment.fleet.run(make_prompt(make_payment("no scope"), "Paid."), principal=duly.Principal("bob"))
    assert (run.status, shared_deployment.bank.list_amounts("no scope")) == ("failed", [])


def test_duplicate_submit_starts_one_workflow(shared_deployment):
    prompt = make_prompt(make_payment("twice"), "Paid.")

    async def run_concurrently():
        return await asyncio.gather(
            *(shared_deployment.fleet.arun(prompt, principal=ALICE, request="twice") for _ in range(5))
        )

    ended = asyncio.run(run_concurrently())
    assert {run.status for run in ended} == {"done"}
    assert {run.id for run in ended} == {shared_deployment.fleet.submit(prompt, principal=ALICE, request="twice")}
    assert (shared_deployment.bank.list_amounts("twice"), count_executions(shared_deployment, ended[0].id)) == (
        ["5"],
        1,
    )
    with pytest.raises(ValueError, match="another prompt"):
        shared_deployment.fleet.submit(make_prompt("Hello."), principal=ALICE, request="twice")


def test_outcomes_are_delivered_only_when_the_caller_receives_the_run(shared_deployment):
    fleet, prompt = shared_deployment.fleet, make_prompt(make_payment("delivery"), "Paid.")
    shared_deployment.wait_for_result(fleet.submit(make_prompt(make_payment("other"), "Paid."), principal=ALICE))
    failing = make_prompt(make_payment("delivery"), {"raise": "bug"})
    with pytest.raises(FleetError):
        fleet.run(failing, principal=ALICE)
    assert fleet.run(prompt, principal=ALICE).status == "done"
    assert shared_deployment.bank.list_amounts("delivery") == ["5"]
    fleet.run(prompt, principal=ALICE)
    assert shared_deployment.bank.list_amounts("delivery") == ["5", "5"]
    fleet.run(make_prompt(make_payment("other"), "Paid."), principal=ALICE)
    assert shared_deployment.bank.list_amounts("other") == ["5"]


def test_request_is_scoped_to_tenant_and_principal(shared_deployment):
    for principal in (ALICE, duly.Principal("alice", "other", "pay"), duly.Principal("bob", scopes="pay")):
        run = shared_deployment.fleet.run(make_prompt(make_payment("own"), "Paid."), principal=principal, request="own")
    assert shared_deployment.bank.list_amounts("own") == ["5"] * 3
    with pytest.raises(duly.Rejected, match="unknown_run"):
        shared_deployment.fleet.resume(run.id, principal=ALICE)


def test_waiting_run_frees_worker_and_continues_after_cli_approval(shared_deployment):
    run = shared_deployment.fleet.run(make_prompt(make_payment("large", 900), "Paid."), principal=ALICE)
    assert (run.status, shared_deployment.bank.list_amounts("large")) == ("waiting", [])
    assert shared_deployment.fleet.run(make_prompt("Next."), principal=ALICE).output == "Next."
    assert shared_deployment.run_cli("approve", run.outcomes[0].operation_id, "--by", "manager").returncode == 0
    assert (shared_deployment.wait_for_result(run.id), shared_deployment.bank.list_amounts("large")) == (
        "done",
        ["900"],
    )


def test_worker_rejects_an_approval_whose_preview_has_changed(shared_deployment):
    run = shared_deployment.fleet.run(make_prompt(make_payment("stale", 900), "Sorry."), principal=ALICE)
    assert run.outcomes[0].preview == {"total": 900}
    shared_deployment.bank.inject_fault("fee for stale")
    duly.Runtime(ledger=shared_deployment.runtime.ledger).approve(run.outcomes[0].operation_id, by=APPROVER)
    assert (shared_deployment.wait_for_result(run.id), shared_deployment.bank.list_amounts("stale")) == ("failed", [])


def test_worker_holds_an_invented_address_and_remembers_its_confirmation(shared_deployment):
    address, lookup = "eve@example.com", {"action": "get_statement", "arguments": {"size": 1}}
    prompt = make_prompt(lookup, make_payment(address), make_payment(address, 6), "Paid.")
    run = shared_deployment.fleet.run(prompt.replace("@", "\\u0040"), principal=ALICE)  # the prompt must not ground it
    assert (run.outcomes[0].errors[0].code, shared_deployment.bank.list_amounts(address)) == ("untrusted_account", [])
    shared_deployment.runtime.approve(run.outcomes[0].operation_id, by=ALICE)
    assert shared_deployment.wait_for_result(run.id) == "done"
    assert shared_deployment.bank.list_amounts(address) == ["5", "6"]


def test_denied_run_continues(shared_deployment):
    run = shared_deployment.fleet.run(make_prompt(make_payment("denied", 900), "Sorry."), principal=ALICE)
    shared_deployment.runtime.deny(run.outcomes[0].operation_id, by=APPROVER)
    assert (shared_deployment.wait_for_result(run.id), shared_deployment.bank.list_amounts("denied")) == ("failed", [])


def test_waiting_run_adds_no_history_events(shared_deployment):
    run = shared_deployment.fleet.run(
        make_prompt([make_payment("first", 900), make_payment("second", 900)], "Paid."), principal=ALICE
    )
    duly.Runtime(ledger=shared_deployment.runtime.ledger).approve(run.outcomes[0].operation_id, by=APPROVER)
    wait_until(lambda: shared_deployment.bank.list_amounts("first"))

    def is_history_stable():
        before = shared_deployment.describe_workflow(run.id).history_length
        # Waking another run takes the worker at least one poll of the ledger.
        other = shared_deployment.fleet.run(make_prompt(QUESTION, "Thanks."))
        shared_deployment.agent.resume(other.id, answer="Mine")
        shared_deployment.wait_for_result(other.id)
        return shared_deployment.describe_workflow(run.id).history_length == before

    wait_until(is_history_stable)
    assert shared_deployment.describe_workflow(run.id).status == WorkflowExecutionStatus.RUNNING


def test_run_answered_outside_fleet_completes_workflow(shared_deployment):
    run = shared_deployment.fleet.run(make_prompt(QUESTION, "Thanks."), principal=ALICE)
    assert shared_deployment.agent.resume(run.id, principal=ALICE, answer="Mine").status == "done"
    assert shared_deployment.wait_for_result(run.id) == "done"


def test_history_contains_no_user_data(shared_deployment):
    principal = duly.Principal("alice@example.com", "acme-tenant", "pay")
    prompt = make_prompt(make_payment("private", card=CARD), QUESTION, "You reply {}")
    run = shared_deployment.fleet.run(prompt, principal=principal, request="ticket-private")
    assert (run.status, run.question) == ("waiting", "Which card?")
    run = shared_deployment.fleet.resume(run.id, principal=principal, answer="the golden one")
    assert "the golden one" in run.output
    assert shared_deployment.wait_for_result(run.id) == "done"
    history = shared_deployment.fetch_history_bytes(run.id)
    assert run.id.encode() in history
    assert not [text for text in (CARD, "private", "golden", "Which", "alice", "acme") if text.encode() in history]
    asyncio.run(Replayer(workflows=[workflows.RunWorkflow]).replay_workflow(shared_deployment.fetch_history(run.id)))


def test_provider_error_reaches_caller_but_not_history(shared_deployment):
    shared_deployment.bank.inject_fault("revoked")
    prompt = make_prompt(make_payment("key", card=CARD), {"raise": "bad key", "while": "revoked"})
    with pytest.raises(BadKey, match="HTTP 401") as raised:
        shared_deployment.fleet.run(prompt, principal=ALICE)
    run_id = raised.value.run_id
    wait_until(lambda: shared_deployment.describe_workflow(run_id).status == WorkflowExecutionStatus.FAILED)
    assert b"BadKey" in shared_deployment.fetch_history_bytes(run_id)
    assert CARD.encode() not in shared_deployment.fetch_history_bytes(run_id)
    shared_deployment.bank.clear_fault("revoked")
    assert shared_deployment.fleet.resume(run_id, principal=ALICE).output == "Recovered."
    assert shared_deployment.bank.list_amounts("key") == ["5"]


def test_overloaded_provider_is_retried(shared_deployment):
    shared_deployment.bank.inject_fault("busy")
    assert shared_deployment.fleet.run(make_prompt({"raise": "overload", "while": "busy"})).output == "Recovered."


def test_exception_message_is_not_in_history_or_log(shared_deployment):
    with pytest.raises(FleetError, match="KeyError: Raised on a worker") as raised:
        shared_deployment.fleet.run(make_prompt({"raise": "bug"}, CARD))
    assert CARD.encode() not in shared_deployment.fetch_history_bytes(raised.value.run_id)
    assert CARD not in shared_deployment.log.read_text()
    assert "Traceback" not in shared_deployment.log.read_text()


def test_verbose_worker_logs_exception_message(deployment):
    deployment.start_worker("--verbose")
    with pytest.raises(FleetError, match="KeyError"):
        deployment.fleet.run(make_prompt({"raise": "bug", "card": CARD}))
    assert CARD in deployment.log.read_text()


def test_history_size_is_independent_of_run_size(shared_deployment):
    reads = [{"action": "get_statement", "arguments": {"size": 10_000}}] * 3
    steps = [{"action": "get_statement", "arguments": {"size": 1}}] * 30
    run = shared_deployment.fleet.run(make_prompt(reads, *steps, "y" * 3_000_000))
    assert (len(run.output), shared_deployment.wait_for_result(run.id)) == (3_000_000, "done")
    assert len(shared_deployment.fetch_history_bytes(run.id)) < 5_000


def test_long_history_continues_as_new(deployment, monkeypatch):
    monkeypatch.setattr(workflows, "MAX_HISTORY_EVENTS", 15)

    async def answer_all_questions():
        async with deployment.run_worker_task():
            run = await deployment.fleet.arun(make_prompt(*[QUESTION] * 8, "Thanks."))
            while run.status == "waiting":
                run = await deployment.fleet.aresume(run.id, answer="Mine")
        return run

    run = asyncio.run(answer_all_questions())
    assert (run.output, run.usage.requests) == ("Thanks.", 9)
    assert deployment.describe_workflow(run.id).history_length < 35


def test_schedule_reconciles_unknown_write(shared_deployment):
    shared_deployment.bank.inject_fault("fail verify unsure")
    run = shared_deployment.fleet.run(make_prompt(make_payment("unsure"), "Perhaps."), principal=ALICE)
    assert run.status == "unsettled"
    shared_deployment.bank.clear_fault("fail verify unsure")
    wait_until(lambda: shared_deployment.runtime.outcome(run.outcomes[0].operation_id).status == "success")
    assert (
        shared_deployment.fleet.resume(run.id, principal=ALICE).status,
        shared_deployment.bank.list_amounts("unsure"),
    ) == ("done", ["5"])


def test_request_of_pruned_run_can_run_again(shared_deployment, monkeypatch):
    first = shared_deployment.fleet.run(make_prompt("One."), request="pruned")
    shared_deployment.wait_for_result(first.id)
    run_sync(prune_ledger(BLOCKING_IO, shared_deployment.runtime.ledger, 0, forget=True))
    with monkeypatch.context() as patch, pytest.raises(FleetError):
        patch.setattr(Client, "start_workflow", Mock(side_effect=TimeoutError))
        shared_deployment.fleet.submit(make_prompt("Two."), request="pruned")
    assert shared_deployment.fleet.run(make_prompt("Two."), request="pruned").output == "Two."


def test_request_sent_to_wrong_task_queue_runs_on_correct_one(shared_deployment):
    prompt = make_prompt(make_payment("misrouted"), "Paid.")
    run_id = Fleet(shared_deployment.agent, shared_deployment.address, task_queue="misspelt").submit(
        prompt, principal=ALICE, request="lost"
    )
    assert shared_deployment.fleet.submit(prompt, principal=ALICE, request="lost") == run_id
    assert (shared_deployment.wait_for_result(run_id), shared_deployment.bank.list_amounts("misrouted")) == (
        "done",
        ["5"],
    )


def test_task_queues_may_share_request_id(shared_deployment, deployment):
    deployment.fleet.submit(make_prompt("Theirs."), request="ticket-7")
    assert (
        shared_deployment.wait_for_result(shared_deployment.fleet.submit(make_prompt("Ours."), request="ticket-7"))
        == "done"
    )


def test_worker_without_agent_is_reported(deployment):
    async def run():
        async with deployment.run_worker_task(deployment.runtime):
            await asyncio.wait_for(deployment.fleet.arun(make_prompt("Hello.")), 60)

    with pytest.raises(FleetError, match="Start them with an Agent"):
        asyncio.run(run())


def test_worker_with_different_ledger_is_reported(shared_deployment, deployment):
    with pytest.raises(FleetError, match="callers and workers one ledger"):
        Fleet(deployment.agent, shared_deployment.address, task_queue=shared_deployment.queue).run(
            make_prompt("Hello.")
        )


def test_cli_starts_and_answers_fleet_run(shared_deployment):
    run = "run", "--app", "tests.temporal.payment_app:agent", "--temporal", shared_deployment.address, "--scope", "pay"
    asked = shared_deployment.run_cli(*run, "--json", make_prompt(QUESTION, make_payment("remote"), "Paid remotely."))
    printed_run = json.loads(asked.stdout)
    assert (asked.returncode, printed_run["status"], printed_run["question"]) == (3, "waiting", "Which card?")
    answered = shared_deployment.run_cli(*run, "--resume", printed_run["id"], "--answer", "Mine")
    assert (answered.returncode, answered.stdout.strip()) == (0, "Paid remotely.")
    assert (shared_deployment.wait_for_result(printed_run["id"]), shared_deployment.bank.list_payer_pids("remote")) == (
        "done",
        [shared_deployment.workers[0].pid],
    )
