"""Pydantic AI, at its best on DBOS."""

import pickle

from pydantic import StrictInt
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.contenders import MODEL
from benchmarks.faults import durable
from benchmarks.faults.shop import Receipt


async def _consume_events(ctx, events):
    async for _ in events:
        pass


def _create_agent(job):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=job.url))
    watch = _consume_events if job.stream else None
    best = {
        "model_settings": {"parallel_tool_calls": False},
        "capabilities": [DBOSDurability(parallel_execution_mode="sequential", event_stream_handler=watch)],
    }

    async def refund(ctx: RunContext, order_id: str, amount: StrictInt if job.is_tuned else int) -> Receipt | str:
        """Refund an order."""
        if not ctx.tool_call_approved and await durable.needs_approval(job, order_id, amount):
            raise ApprovalRequired
        return await durable.refund(job, order_id, amount, ctx.tool_call_id)

    options = best if job.is_tuned else {}
    return Agent(model, name="shop", tools=[refund], output_type=[str, DeferredToolRequests], **options)


def create_entry_points(job):
    agent = _create_agent(job)

    async def start_run():
        result = await agent.run(
            job.request, event_stream_handler=_consume_events if job.stream and not job.is_tuned else None
        )
        if isinstance(result.output, DeferredToolRequests):
            job.paused.write_bytes(pickle.dumps((result.all_messages(), result.output)))
        return _get_status(result)

    async def approve():
        messages, requests = pickle.loads(job.paused.read_bytes())
        approvals = DeferredToolResults(approvals={call.tool_call_id: True for call in requests.approvals})
        return _get_status(await agent.run(message_history=messages, deferred_tool_results=approvals))

    return durable.wrap_as_workflows(job, start_run, approve)


def _get_status(result):
    return "waiting" if isinstance(result.output, DeferredToolRequests) else "done"
