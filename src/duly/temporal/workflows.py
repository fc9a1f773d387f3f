"""The two workflows. Their histories hold only ids and statuses; prompts, arguments and results stay in the ledger.

Open workflows are replayed against this code, so a change to the commands that it issues needs `workflow.patched`.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

# Stored in Temporal's histories. Each of the first two names both a workflow and its activity.
RUN_NAME = "duly.run"
RECONCILE_NAME = "duly.reconcile"
WAKE_SIGNAL = "wake"

ACTIVITY_TIMEOUT = timedelta(days=7)  # heartbeats detect a dead worker, and the agent's budgets end a run
RETRY_POLICY = RetryPolicy(maximum_interval=timedelta(seconds=30), maximum_attempts=100)
MAX_HISTORY_EVENTS = 500


# Temporal's sandbox would import duly again for each run, and this code uses nothing that the sandbox restricts.
@workflow.defn(name=RUN_NAME, sandboxed=False)
class RunWorkflow:
    """Executes a run in an activity and, while the run waits for a person, waits for the wake signal."""

    def __init__(self) -> None:
        self._is_signalled = False

    @workflow.signal(name=WAKE_SIGNAL)
    def receive_wake_signal(self) -> None:
        self._is_signalled = True

    @workflow.run
    async def run(self, run_id: str, heartbeat_timeout: float) -> str:
        """Return the run's final status. `heartbeat_timeout` is in seconds."""
        while (status := await self._execute_activity(run_id, heartbeat_timeout)) == "waiting":
            await workflow.wait_condition(lambda: self._is_signalled)
            info = workflow.info()
            if info.get_current_history_length() > MAX_HISTORY_EVENTS or info.is_continue_as_new_suggested():
                workflow.continue_as_new(args=[run_id, heartbeat_timeout])
        return status

    async def _execute_activity(self, run_id: str, heartbeat_timeout: float) -> str:
        self._is_signalled = False
        try:
            status: str = await workflow.execute_activity(
                RUN_NAME,
                run_id,
                start_to_close_timeout=ACTIVITY_TIMEOUT,
                heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
                retry_policy=RETRY_POLICY,
            )
        except ActivityError as error:
            if self._is_signalled and isinstance(error.cause, ApplicationError):
                return "waiting"  # a caller that signalled during the failed attempt gets a new one
            raise
        return status


@workflow.defn(name=RECONCILE_NAME, sandboxed=False)
class ReconcileWorkflow:
    @workflow.run
    async def run(self, heartbeat_timeout: float) -> int:
        """Return the number of operations examined. A failure is not retried before the schedule's next action."""
        operation_count: int = await workflow.execute_activity(
            RECONCILE_NAME,
            start_to_close_timeout=ACTIVITY_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return operation_count
