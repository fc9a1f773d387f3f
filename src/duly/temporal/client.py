"""The caller's side of a fleet: submitting a run, and waiting for it."""

import logging
import time
from datetime import timedelta
from functools import partial

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from duly.agent import Agent, Run
from duly.agent.runner import Runner
from duly.agent.transcript import History, Prompt
from duly.concurrency import ASYNC_IO, BLOCKING_IO, IOBackend, run_sync
from duly.core import ANONYMOUS, Principal
from duly.ledger import LedgerUnavailable, runs
from duly.models import ModelError
from duly.temporal.activity_definitions import DEFAULT_HEARTBEAT_TIMEOUT, decode_model_error, get_heartbeat_timeout
from duly.temporal.connection import FleetError, TemporalConnection, get_shared_runtimes
from duly.temporal.workflows import RUN_NAME, WAKE_SIGNAL

log = logging.getLogger("duly")

MIN_POLL_SECONDS = 0.02
MAX_POLL_SECONDS = 1.0
WORKFLOW_CHECK_SECONDS = 2.0
OPEN_WORKFLOW_STATUSES = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class Fleet[T]:
    """An agent whose runs are executed by workers. The caller needs the ledger and Temporal, but no model's key.

    Args:
        agent: The same agent that the workers have, with a PostgreSQL ledger.
        address: Temporal's `host:port`, or a connected `Client`. Default: Temporal's own settings.
        namespace: Default: Temporal's own settings, else `default`.
        task_queue: The workers' task queue. Default: `TEMPORAL_TASK_QUEUE`, else `duly`.

    Raises:
        LedgerError: The agents do not all use the same PostgreSQL ledger.
        FleetError: Temporal's settings are invalid.
    """

    def __init__(
        self,
        agent: Agent[T],
        address: str | Client | None = None,
        *,
        namespace: str | None = None,
        task_queue: str | None = None,
    ) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(f"`agent` must be an Agent, not a {type(agent).__name__}.")
        runtimes = get_shared_runtimes(agent)
        self._agent, self._ledger = agent, runtimes[0].ledger
        self._heartbeat_timeout = get_heartbeat_timeout(max(runtime.lease for runtime in runtimes))
        self._connection = TemporalConnection(address, namespace, task_queue)

    def submit(
        self, prompt: Prompt, *, principal: Principal = ANONYMOUS, request: str | None = None, history: History = None
    ) -> str:
        """Start a run, unless `request` has one, without waiting for it. The arguments are those of `Agent.run`.

        Returns:
            The run's id, for `resume`.

        Raises:
            FleetError: Temporal cannot be reached.
        """
        runner = Runner(BLOCKING_IO, self._agent, principal).with_prompt(prompt, request, history)
        run_sync(self._submit_run(BLOCKING_IO, runner))
        return runner.run_id

    async def asubmit(
        self, prompt: Prompt, *, principal: Principal = ANONYMOUS, request: str | None = None, history: History = None
    ) -> str:
        """The async form of `submit`."""
        runner = Runner(ASYNC_IO, self._agent, principal).with_prompt(prompt, request, history)
        await self._submit_run(ASYNC_IO, runner)
        return runner.run_id

    def run(
        self, prompt: Prompt, *, principal: Principal = ANONYMOUS, request: str | None = None, history: History = None
    ) -> Run[T]:
        """Like `Agent.run`, with the same arguments. The run continues if the caller exits.

        Returns:
            The run, once it has ended or is waiting.

        Raises:
            FleetError: Temporal cannot be reached, or the run's workflow failed or was cancelled.
            ModelError: The provider returned no reply to the workers.
        """
        runner = Runner(BLOCKING_IO, self._agent, principal).with_prompt(prompt, request, history)
        return run_sync(self._submit_and_wait(BLOCKING_IO, runner))

    async def arun(
        self, prompt: Prompt, *, principal: Principal = ANONYMOUS, request: str | None = None, history: History = None
    ) -> Run[T]:
        """The async form of `run`."""
        runner = Runner(ASYNC_IO, self._agent, principal).with_prompt(prompt, request, history)
        return await self._submit_and_wait(ASYNC_IO, runner)

    def resume(self, run_id: str, *, principal: Principal = ANONYMOUS, answer: str | None = None) -> Run[T]:
        """Like `Agent.resume`, with the same arguments. It returns and raises as `run` does."""
        runner = Runner(BLOCKING_IO, self._agent, principal).with_run_id(run_id, answer)
        return run_sync(self._submit_and_wait(BLOCKING_IO, runner))

    async def aresume(self, run_id: str, *, principal: Principal = ANONYMOUS, answer: str | None = None) -> Run[T]:
        """The async form of `resume`."""
        runner = Runner(ASYNC_IO, self._agent, principal).with_run_id(run_id, answer)
        return await self._submit_and_wait(ASYNC_IO, runner)

    def workflow_id(self, run_id: str) -> str:
        """Return the id of the run's workflow, for finding or cancelling it in Temporal."""
        return self._connection.get_workflow_id(run_id)

    async def _submit_and_wait(self, io: IOBackend, runner: Runner) -> Run[T]:
        try:
            if ticket := await self._submit_run(io, runner):
                await self._wait_for_ticket(io, runner.run_id, ticket)
        except (FleetError, ModelError) as error:
            vars(error)["run_id"] = runner.run_id
            raise
        return await runner.load_run()

    async def _submit_run(self, io: IOBackend, runner: Runner) -> int | None:
        """Return the ticket that a worker will serve, or None if the run has ended."""
        await io.call(self._connection.get_client)  # first, so that nothing is stored if the address is wrong
        if not await runner.submit():
            return None
        request_execution = partial(runs.request_execution, run_id=runner.run_id, principal=runner.principal)
        ticket = await self._ledger.write(io, request_execution)
        start = partial(io.call, self._signal_with_start, runner.run_id)
        # A workflow completes only after its run ends. If this run has not, the workflow was that of a pruned run.
        if not await start(WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY) and await runner.submit():
            await start(WorkflowIDReusePolicy.ALLOW_DUPLICATE)
        return ticket

    async def _signal_with_start(self, run_id: str, reuse_policy: WorkflowIDReusePolicy) -> bool:
        """Start or wake the run's workflow. Return False if it has closed and `reuse_policy` forbids a new one."""
        async with self._connection.use_client() as client:
            try:
                await client.start_workflow(
                    RUN_NAME,
                    args=[run_id, self._heartbeat_timeout],
                    id=self.workflow_id(run_id),
                    task_queue=self._connection.task_queue,
                    id_reuse_policy=reuse_policy,
                    task_timeout=timedelta(seconds=min(max(self._heartbeat_timeout, 2), DEFAULT_HEARTBEAT_TIMEOUT)),
                    start_signal=WAKE_SIGNAL,
                )
            except WorkflowAlreadyStartedError:
                return False
        return True

    async def _wait_for_ticket(self, io: IOBackend, run_id: str, ticket: int) -> None:
        """Poll the ledger until `ticket` is served. Temporal is asked only whether the workflow is still open."""
        started_at = checked_at = time.monotonic()
        close_reason = None
        while not await self._is_served(io, run_id, ticket):
            if close_reason:
                raise FleetError(
                    f"The workflow of {run_id} {close_reason}. "
                    "Fix the cause, and then resume the run or send its request again."
                )
            now = time.monotonic()
            if now - checked_at < WORKFLOW_CHECK_SECONDS:
                await io.sleep(min(max(MIN_POLL_SECONDS, (now - started_at) / 10), MAX_POLL_SECONDS))
                continue
            if checked_at == started_at:
                await io.call(self._warn_if_no_worker)
            close_reason, checked_at = await io.call(self._get_close_reason, run_id), now

    async def _is_served(self, io: IOBackend, run_id: str, ticket: int) -> bool:
        try:
            fleet_run = await self._ledger.read(io, partial(runs.get_fleet_run, run_id=run_id))
        except LedgerUnavailable as error:
            error.add_note(f"The run {run_id} continues when the ledger is available again.")
            raise
        if fleet_run is None or fleet_run.has_ended:
            return True
        if fleet_run.served_ticket >= ticket and fleet_run.error:
            raise decode_model_error(fleet_run.error)
        return fleet_run.served_ticket >= ticket and fleet_run.state != "running"

    async def _get_close_reason(self, run_id: str) -> str | None:
        """Describe how the run's workflow closed, or return None if it is open."""
        async with self._connection.use_client() as client:
            handle = client.get_workflow_handle(self.workflow_id(run_id))
            status = (await handle.describe()).status
            if status is None or status in OPEN_WORKFLOW_STATUSES:
                return None
            try:
                await handle.result()
            except WorkflowFailureError as failure:
                return f"ended as {status.name.lower()}: {failure.cause.__cause__ or failure.cause}"
            return "has completed"

    async def _warn_if_no_worker(self) -> None:
        name = self._connection.task_queue
        request = DescribeTaskQueueRequest(
            namespace=self._connection.namespace,
            task_queue=TaskQueue(name=name),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        async with self._connection.use_client() as client:
            if not (await client.workflow_service.describe_task_queue(request, retry=True)).pollers:
                log.warning("No worker is on the task queue %s yet. The run starts when `duly worker` does.", name)
