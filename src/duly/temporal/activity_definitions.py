"""The activities: executing a run, reconciling, and a runtime's tools for users' own workflows.

Each sends heartbeats, delays cancellation until its writes have returned, and redacts its exceptions.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from duly.agent import Agent
from duly.agent.executor import CancellationToken
from duly.agent.runner import Runner
from duly.concurrency import ASYNC_IO
from duly.core import ANONYMOUS, Outcome, Principal, Proposal
from duly.core.serialization import decode_json, format_json, to_json_values
from duly.ledger import LedgerError, LedgerUnavailable, runs
from duly.models import ModelError, errors
from duly.models.errors import NotConfigured, Unavailable
from duly.runtime import Runtime
from duly.runtime.leases import WAIT_TIMEOUT_SECONDS
from duly.temporal.connection import get_shared_runtimes
from duly.temporal.workflows import ACTIVITY_TIMEOUT, RECONCILE_NAME, RETRY_POLICY, RUN_NAME
from duly.tools import Tool

log = logging.getLogger("duly")

DEFAULT_HEARTBEAT_TIMEOUT = 10.0
MAX_HEARTBEAT_INTERVAL = 3.0
MAX_MODEL_ATTEMPTS = 8
MAX_PAYLOAD_BYTES = 1_000_000  # Temporal's limit is 2 MB, and JSON text grows when it is quoted
RETRIED_ERROR_CODES = ("ledger_unavailable", "in_progress")

_encode_payload = msgspec.json.Encoder(decimal_format="number", enc_hook=to_json_values).encode


class LedgerMismatchError(LedgerError):
    """The run was submitted to one ledger, and the worker has another. The message is safe to store in a history."""


def get_heartbeat_timeout(lease: float) -> float:
    """Return the seconds without a heartbeat after which a worker is considered dead.

    The next attempt waits only `WAIT_TIMEOUT_SECONDS` for the `lease` of a running write, so it must not start early.
    """
    return max(min(lease, DEFAULT_HEARTBEAT_TIMEOUT), lease - WAIT_TIMEOUT_SECONDS + DEFAULT_HEARTBEAT_TIMEOUT)


def get_heartbeat_interval(heartbeat_timeout: float) -> float:
    return min(heartbeat_timeout / 3, MAX_HEARTBEAT_INTERVAL)


async def run_with_heartbeat[T](
    coroutine: Coroutine[Any, Any, T], grace_seconds: float, cancellation: CancellationToken | None = None
) -> T:
    """Await `coroutine` while sending heartbeats.

    Temporal cancels an activity even for a late heartbeat, and an interrupted write is unknown. So a cancelled
    coroutine has `grace_seconds` to finish, unless `cancellation` reports that no call is running.
    """
    task, timeout = asyncio.create_task(coroutine), activity.info().heartbeat_timeout
    interval = get_heartbeat_interval(timeout.total_seconds() if timeout else DEFAULT_HEARTBEAT_TIMEOUT)
    try:
        while not (await asyncio.wait([task], timeout=interval))[0]:
            activity.heartbeat()
    except asyncio.CancelledError:
        if not (cancellation and cancellation.cancel()):
            log.warning("Stopping %s, once its tools have returned", activity.info().workflow_id)
            await asyncio.wait([task], timeout=grace_seconds)
        task.cancel()
    return await task


def _is_transient(error: Exception) -> bool:
    if isinstance(error, Unavailable):
        return activity.info().attempt < MAX_MODEL_ATTEMPTS
    return isinstance(error, LedgerUnavailable | TimeoutError)


@contextmanager
def redact_errors(subject: str) -> Iterator[None]:
    """Log an exception, and give Temporal only its type: its message can quote a prompt, an argument or a key."""
    try:
        yield
    except asyncio.CancelledError:
        if (details := activity.cancellation_details()) and details.cancel_requested:
            raise
        # A drain or a late heartbeat. The SDK would log and store the traceback, including any chained exception.
        message = "The worker stopped, and the next attempt continues the work"
        raise ApplicationError(message, type="Stopped", category=ApplicationErrorCategory.BENIGN) from None
    except Exception as error:
        type_name = type(error).__name__
        if isinstance(error, LedgerError | NotConfigured | Unavailable):
            log.warning("%s was interrupted. %s", subject, error)
        else:
            log.warning("%s was interrupted by %s; the INFO level has its text", subject, type_name)
            log.info("%s was interrupted", subject, exc_info=True)
        is_safe = isinstance(error, LedgerMismatchError)
        message = str(error) if is_safe else "Raised on a worker, whose log has the details"
        raise ApplicationError(message, type=type_name, non_retryable=not _is_transient(error)) from None


class RunActivity:
    """Executes the runs of `agent`, which `runtime` stores, until each ends or waits."""

    def __init__(self, agent: Agent[Any], runtime: Runtime, queue: str) -> None:
        self._agent, self._ledger, self._lease, self._queue = agent, runtime.ledger, runtime.lease, queue

    @activity.defn(name=RUN_NAME)
    async def execute_run(self, run_id: str) -> str:
        """Return the run's status if it has ended, and otherwise `waiting`."""
        cancellation = CancellationToken()
        with redact_errors(run_id):
            return await run_with_heartbeat(self._serve_ticket(run_id, cancellation), self._lease, cancellation)

    async def _serve_ticket(self, run_id: str, cancellation: CancellationToken) -> str:
        fleet_run = await self._ledger.read(ASYNC_IO, partial(runs.get_fleet_run, run_id=run_id))
        if fleet_run is None:
            raise LedgerMismatchError(
                "The run is not in the worker's ledger. Give a task queue's callers and workers one ledger"
            )
        checkpoint = partial(runs.checkpoint_run, run_id=run_id, ticket=fleet_run.requested_ticket, queue=self._queue)
        runner = Runner(ASYNC_IO, self._agent, fleet_run.principal, cancellation).with_run_id(run_id)
        try:
            run = await runner.execute_run(delivers_outcomes=False)
        except ModelError as error:
            if not _is_transient(error):
                encoded_error = format_json([type(error).__name__, str(error), error.status])
                await self._ledger.write(ASYNC_IO, partial(checkpoint, subscriptions={}, error=encoded_error))
            raise
        # An operation may have been reviewed since the run read it, so any version that is not pending wakes the run.
        pending_ids = filter(None, (outcome.operation_id for outcome in run.outcomes if outcome.status == "pending"))
        subscriptions = {} if runner.has_ended else {run_id: runner.version, **dict.fromkeys(pending_ids, 0)}
        await self._ledger.write(ASYNC_IO, partial(checkpoint, subscriptions=subscriptions))
        return run.status if runner.has_ended else "waiting"


def decode_model_error(encoded_error: str) -> ModelError:
    """Rebuild the provider error that `RunActivity` stored, for the caller to raise."""
    type_name, message, status = decode_json(encoded_error)
    error: ModelError = getattr(errors, type_name, ModelError)(message, status)
    return error


@activity.defn(name=RUN_NAME)
async def reject_run(run_id: str) -> str:
    """Fail a run on a worker that has no agent. Without this activity, Temporal would retry the run silently."""
    message = "The workers of this task queue have a Runtime. Start them with an Agent"
    raise ApplicationError(message, type="NoAgent", non_retryable=True)


class ReconcileActivity:
    def __init__(self, runtimes: list[Runtime]) -> None:
        self._runtimes = runtimes

    @activity.defn(name=RECONCILE_NAME)
    async def reconcile_runtimes(self) -> int:
        """Return the number of operations examined."""
        with redact_errors("Reconciling"):
            outcomes = [await run_with_heartbeat(runtime.areconcile(), runtime.lease) for runtime in self._runtimes]
            return sum(map(len, outcomes))


def activities(runtime: Runtime) -> list[Callable[..., Any]]:
    """Create activities for a Temporal worker of your own. A workflow calls them with `call_tool`.

    Args:
        runtime: The tools, with a PostgreSQL ledger.

    Returns:
        An activity for each tool, under the tool's name.

    Raises:
        LedgerError: The ledger is SQLite.
    """
    get_shared_runtimes(runtime)
    return [_create_tool_activity(runtime, name) for name in runtime.tools]


def _create_tool_activity(runtime: Runtime, name: str) -> Callable[..., Any]:
    # The input and the result are JSON text, so that a decimal keeps its digits under any data converter.
    @activity.defn(name=name)
    async def execute_tool(encoded_call: str) -> str:
        with redact_errors(name):
            call, info = decode_json(encoded_call), activity.info()
            execution = runtime.aexecute(
                Proposal(name, call["arguments"]),
                request=call["request"],
                principal=Principal(**call["principal"]),
                call_id=call["call_id"] or f"{info.workflow_run_id}/{info.activity_id}",
            )
            outcome = await run_with_heartbeat(execution, runtime.lease)
            encoded_outcome = format_json(outcome.to_json())
        if outcome.errors and (code := outcome.errors[0].code) in RETRIED_ERROR_CODES:
            raise ApplicationError(f"{name} has no result yet.", type=code)
        if len(encoded_outcome.encode()) > MAX_PAYLOAD_BYTES:
            message = (
                f"{name} ended as {outcome.status}, with a result over {MAX_PAYLOAD_BYTES:,} bytes, which is too large "
                "for a history. Have the tool return an id."
            )
            raise ApplicationError(message, outcome.operation_id, type="result_too_large", non_retryable=True)
        return encoded_outcome

    return execute_tool


async def call_tool(
    tool: Tool[..., Any],
    arguments: Mapping[str, Any],
    *,
    principal: Principal = ANONYMOUS,
    request: str | None = None,
    call_id: str | None = None,
    **options: Any,
) -> Outcome:
    """Inside a workflow, execute a call on a worker, as `Runtime.execute` does.

    Args:
        tool: A tool that a worker serves through `activities`.
        arguments: The call's arguments. They are stored in the workflow's history.
        principal: The user. By default an anonymous one with no scopes.
        request: Identifies the user's request. By default the workflow's id.
        call_id: Identifies the call within `request`. By default the activity's id.
        **options: Passed to `workflow.execute_activity`, such as `task_queue`.

    Returns:
        The outcome, with its arguments and value as JSON.

    Raises:
        ApplicationError: `arguments` has a `sensitive` value or is over 1 MB.
    """
    if sensitive_names := [name for name in tool.options.sensitive if arguments.get(name) is not None]:
        raise ApplicationError(
            f"{tool.name}: `{sensitive_names[0]}` is sensitive, and an activity's arguments are kept in the history. "
            "Fetch it and call `runtime.aexecute` inside an activity of your own.",
            type="sensitive_argument",
            non_retryable=True,
        )
    encoded_call = _encode_payload(
        {
            "arguments": dict(arguments),
            "principal": {"id": principal.id, "tenant": principal.tenant, "scopes": sorted(principal.scopes)},
            "request": request or workflow.info().workflow_id,
            "call_id": call_id,
        }
    )
    if len(encoded_call) > MAX_PAYLOAD_BYTES:
        message = (
            f"{tool.name}: `arguments` is over {MAX_PAYLOAD_BYTES:,} bytes, which is too large for a history. "
            "Have the tool take an id."
        )
        raise ApplicationError(message, type="arguments_too_large", non_retryable=True)
    defaults: dict[str, Any] = {
        "start_to_close_timeout": ACTIVITY_TIMEOUT,
        "heartbeat_timeout": timedelta(seconds=DEFAULT_HEARTBEAT_TIMEOUT),
        "retry_policy": RETRY_POLICY,
    }
    record = await workflow.execute_activity(tool.name, encoded_call.decode(), **defaults | options)
    return Outcome.from_json(decode_json(record))
