"""Parallel batches. The tools' declarations decide which calls overlap, not the model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal

from duly.core import TAKEN_STATUSES, Outcome, Problem
from duly.ledger import LedgerUnavailable
from duly.runtime.calls import BatchDelivery, Call, Caller
from duly.runtime.delivery import record_delivery, revoke_delivery
from duly.runtime.environment import Environment
from duly.runtime.execution import CallOrRejection, execute_call
from duly.runtime.idempotency import ACTIVE_BATCHES
from duly.runtime.observation import log_observed

# For each call of a stage, by its index in the batch, the calls of that stage that it waits for.
type Stage = dict[int, set[int]]


async def execute_batch(env: Environment, caller: Caller, calls: Sequence[CallOrRejection]) -> list[Outcome]:
    """Run `calls`, and return their outcomes in the same order. The outcomes are delivered when the batch ends."""
    if len(calls) == 1:
        return [await execute_call(env, caller, calls[0])]
    delivery = BatchDelivery()
    caller = replace(caller, run_id=caller.run_id or delivery.id, batch=delivery)
    futures: list[Future[Outcome]] = [Future() for _ in calls]
    failed_tools: set[str] = set()

    async def execute_in_order(index: int, predecessors: set[int]) -> None:
        try:
            for predecessor in predecessors:
                await env.io.wait(futures[predecessor], None)
                futures[predecessor].result()  # raises if that call was interrupted
            call = calls[index]
            if isinstance(call, Call):
                call.caller = caller
                if failed := [name for name in call.tool.options.after if name in failed_tools]:
                    rejection = call.make_rejection("effect", describe_failed_dependency(failed[0]))
                    if env.config.is_observing:
                        log_observed(env, call, [rejection])
                    else:
                        call = rejection
            outcome = await execute_call(env, caller, call)
            if outcome.status not in TAKEN_STATUSES:
                failed_tools.add(outcome.action)
            futures[index].set_result(outcome)
        finally:
            futures[index].cancel()  # if this call was interrupted, its successors must not wait indefinitely

    ACTIVE_BATCHES.add(delivery.id)
    try:
        for stage in _plan_stages(calls):
            jobs = [partial(execute_in_order, index, predecessors) for index, predecessors in stage.items()]
            # With a limit of 1, a sync caller's calls run on its own thread.
            await env.io.gather(jobs, env.config.parallel if _can_overlap(calls, stage) else 1)
        with suppress(LedgerUnavailable):  # the outcomes are then delivered twice
            await record_delivery(env, caller, (delivery.reported | delivery.received).values())
    except BaseException:
        ids = [future.result().operation_id for future in futures if future.done() and not future.cancelled()]
        await revoke_delivery(env, filter(None, ids))
        raise
    finally:
        ACTIVE_BATCHES.discard(delivery.id)
    return [future.result() for future in futures]


def describe_failed_dependency(action: str) -> Problem:
    message = f"It did not run, because {action or 'another call'} in its batch did not succeed."
    return Problem("dependency_failed", message)


def get_action_name(call: CallOrRejection) -> str:
    return call.action if isinstance(call, Outcome) else call.tool.name


def compute_execution_order(calls: Sequence[CallOrRejection]) -> list[int]:
    """Return the indexes of `calls` in order, but with the calls that one must run `after` moved in front of it."""
    indexes_by_tool: dict[str, list[int]] = {}
    for index, call in enumerate(calls):
        indexes_by_tool.setdefault(get_action_name(call), []).append(index)
    order: dict[int, None] = {}

    def append_with_dependencies(index: int) -> None:
        call = calls[index]
        for name in call.tool.options.after if isinstance(call, Call) else ():
            for dependency in indexes_by_tool.pop(name, ()):
                append_with_dependencies(dependency)
        order.setdefault(index)

    for index in range(len(calls)):
        append_with_dependencies(index)
    return list(order)


def _plan_stages(calls: Sequence[CallOrRejection]) -> Iterator[Stage]:
    """Split a batch into stages that run one after another. Within a stage, calls that share a resource are ordered."""
    stage: Stage = {}
    tools: set[str] = set()
    last_by_resource: dict[str, int] = {}
    stage_type = None
    for index in compute_execution_order(calls):
        call = calls[index]
        resources: tuple[str, ...] = ()
        if isinstance(call, Call):
            resources, call_type = call.resource_ids, _get_stage_type(call)
            types = {stage_type, call_type} - {None}
            if stage and (len(types) > 1 or "exclusive" in types or not tools.isdisjoint(call.tool.options.after)):
                yield stage
                stage, tools, last_by_resource, stage_type = {}, set(), {}, None
            stage_type = call_type or stage_type
        stage[index] = {last_by_resource[resource] for resource in resources if resource in last_by_resource}
        last_by_resource.update(dict.fromkeys(resources, index))
        tools.add(get_action_name(call))
    yield stage


def _get_stage_type(call: Call) -> Literal["exclusive", "writes", "reads"] | None:
    """A write with no declared resource may change any resource, and a read with none may read any write's effect."""
    if call.tool.writes:
        return "exclusive" if call.has_default_resource else "writes"
    return "reads" if call.tool.options.resource is None else None


def _can_overlap(calls: Sequence[CallOrRejection], stage: Stage) -> bool:
    indexes = [index for index in stage if isinstance(calls[index], Call)]
    return any(previous not in stage[index] for previous, index in pairwise(indexes))
