"""DBOS, the durable engine under Pydantic AI and the OpenAI Agents SDK at their best, and nothing at their defaults."""

import asyncio
from functools import partial

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID

POLL = 0.1  # seconds


async def refund(job, order_id, amount, call_id):
    """The tool's body. The queue lets one refund of an order run at a time, across processes."""
    if not job.is_tuned:
        return await asyncio.to_thread(job.shop.refund, order_id, amount, call_id)
    with SetEnqueueOptions(queue_partition_key=order_id):
        handle = await DBOS.enqueue_workflow_async("refunds", _refund, job, order_id, amount, call_id)
    return await handle.get_result(polling_interval_sec=POLL)


@DBOS.workflow()
def _refund(job, *arguments):
    return DBOS.run_step(None, job.shop.refund, *arguments)


async def needs_approval(job, order_id, amount):
    if not job.is_tuned:
        return job.shop.needs_approval(order_id, amount)
    return await DBOS.run_step_async(None, job.shop.needs_approval, order_id, amount)


def wrap_as_workflows(job, *functions):
    """What `create_entry_points` returns, given as coroutine functions.

    Each becomes a workflow that runs once for a request.
    """
    if not job.is_tuned:
        return [partial(_run, function) for function in functions]
    workflows = [DBOS.workflow()(function) for function in functions]
    DBOS(config={"name": "shop", "application_version": "1", "executor_id": f"worker-{job.worker}"})
    DBOS.launch()
    DBOS.register_queue("refunds", partition_concurrency=1, polling_interval_sec=POLL)
    return [partial(_run_once, job.request, workflow) for workflow in workflows]


def _run(function):
    return asyncio.run(function())


def _run_once(request, workflow):
    with SetWorkflowID(f"{request}-{workflow.__name__}"):
        return _run(workflow)
