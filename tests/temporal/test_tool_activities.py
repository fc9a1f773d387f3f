import asyncio
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

import duly
from duly.temporal import activities
from tests.support.polling import wait_until
from tests.temporal.deployment import APPROVER
from tests.temporal.user_workflows import Checkout, InvalidCalls

FIRST_USE = """
import asyncio, sys
from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import duly
    from duly.temporal import call_tool

@workflow.defn
class First:
    @workflow.run
    async def run(self) -> None:
        duly.Principal("till"), duly.Refuse("no", "No.")

async def main():
    from temporalio.client import Client
    from temporalio.worker import Worker
    client = await Client.connect(sys.argv[1])
    async with Worker(client, task_queue=sys.argv[2], workflows=[First]):
        await client.execute_workflow(First.run, id=sys.argv[2], task_queue=sys.argv[2])
    print(duly.Refuse is sys.modules["duly.core"].Refuse)

if __name__ == "__main__":
    asyncio.run(main())
"""


def execute_workflow(deployment, workflow, *arguments, definitions=(), while_running=lambda: None, **options):
    """Run a user's workflow on their own worker, which serves `definitions`."""

    async def run(client):
        queue = deployment.queue if definitions else f"{deployment.queue}-own"
        async with Worker(
            client, task_queue=queue, workflows=[Checkout, InvalidCalls], activities=definitions, **options
        ):
            handle = await client.start_workflow(
                workflow.run,
                args=[deployment.queue, *arguments],
                id=deployment.fleet.workflow_id("own"),
                task_queue=queue,
            )
            await asyncio.to_thread(while_running)
            return await handle.result()

    return deployment.call_with_client(run)


def test_first_use_inside_workflow_creates_no_second_class(deployment, tmp_path):
    (script := tmp_path / "first.py").write_text(FIRST_USE)
    process = subprocess.run(
        [sys.executable, script, deployment.address, deployment.queue], capture_output=True, text=True, timeout=60
    )
    assert (process.stdout, "Warning" in process.stderr) == ("True\n", False), process.stderr


def test_retried_activity_pays_once(deployment):
    deployment.bank.inject_fault("crash after a")
    workers = deployment.start_worker(app="runtime"), deployment.start_worker(app="runtime")
    assert len(execute_workflow(deployment, Checkout, "a", ["5", "5"])) == 2
    assert deployment.bank.list_amounts("a") == ["5", "5"]
    assert {worker.poll() for worker in workers} == {-signal.SIGKILL, None}


def test_activity_with_lost_result_pays_once(deployment):
    class DropFirstResult(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            result = await super().execute_activity(input)
            if activity.info().attempt == 1:
                raise ApplicationError("lost", next_retry_delay=timedelta(milliseconds=1))
            return result

    class DropFirstResultInterceptor(Interceptor):
        def intercept_activity(self, next):
            return DropFirstResult(next)

    result = execute_workflow(
        deployment,
        Checkout,
        "a",
        ["5"],
        definitions=activities(deployment.runtime),
        interceptors=[DropFirstResultInterceptor()],
    )
    assert (result, deployment.bank.list_amounts("a")) == (["paid 5"], ["5"])


def test_workflow_waits_for_approval_and_keeps_decimal_precision(deployment):
    def approve_pending():
        [pending] = wait_until(lambda: list(deployment.runtime.operations("pending")))
        assert deployment.bank.list_amounts("a") == []
        duly.Runtime(ledger=deployment.runtime.ledger).approve(pending.operation_id, by=APPROVER)

    amount = "900.0000000000000000001"
    result = execute_workflow(
        deployment, Checkout, "a", [amount], definitions=activities(deployment.runtime), while_running=approve_pending
    )
    assert (result, deployment.bank.list_amounts("a")) == ([f"paid {amount}"], [amount])


def test_sensitive_argument_is_rejected_before_history(deployment):
    with pytest.raises(WorkflowFailureError) as raised:
        execute_workflow(deployment, InvalidCalls, "card", definitions=activities(deployment.runtime))
    assert "`card` is sensitive" in str(raised.value.cause)
    assert b"4111-1111" not in deployment.fetch_history_bytes("own")
    assert deployment.bank.list_amounts("a") == []


def test_oversized_arguments_fail_without_retry(deployment):
    with pytest.raises(WorkflowFailureError) as raised:
        execute_workflow(deployment, InvalidCalls, "arguments")
    assert raised.value.cause.type == "arguments_too_large"


def test_oversized_result_fails_without_retry(deployment):
    with pytest.raises(WorkflowFailureError) as raised:
        execute_workflow(deployment, InvalidCalls, "size", definitions=activities(deployment.runtime))
    assert raised.value.cause.cause.type == "result_too_large"
