"""The OpenAI Agents SDK, at its best on DBOS, whose runner does not stream."""

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, RunConfig, Runner, RunState, function_tool
from agents.run_config import ToolExecutionConfig
from agents.tool_context import ToolContext
from dbos_openai_agents import DBOSRunner
from openai import AsyncOpenAI
from pydantic import StrictInt

from benchmarks.contenders import MODEL
from benchmarks.faults import durable
from benchmarks.faults.shop import Receipt


def _create_agent(job):
    async def is_large(ctx, arguments, call_id):
        return await durable.needs_approval(job, **arguments)

    @function_tool(needs_approval=is_large)
    async def refund(ctx: ToolContext, order_id: str, amount: StrictInt if job.is_tuned else int) -> Receipt | str:
        """Refund an order."""
        return await durable.refund(job, order_id, amount, ctx.tool_call_id)

    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=job.url))
    options = {"model_settings": ModelSettings(parallel_tool_calls=False)} if job.is_tuned else {}
    return Agent(name="shop", model=model, tools=[refund], **options)


def create_entry_points(job):
    agent = _create_agent(job)

    async def run(given):
        if job.is_tuned:
            config = RunConfig(tool_execution=ToolExecutionConfig(max_function_tool_concurrency=1))
            return await DBOSRunner.run(agent, given, run_config=config)
        if not job.stream:
            return await Runner.run(agent, given)
        result = Runner.run_streamed(agent, given)
        async for _ in result.stream_events():
            pass
        return result

    async def start_run():
        result = await run(job.request)
        if result.interruptions:
            job.paused.write_text(result.to_state().to_string())
        return _get_status(result)

    async def approve():
        state = await RunState.from_string(agent, job.paused.read_text())
        for interruption in state.get_interruptions():
            state.approve(interruption)
        return _get_status(await run(state))

    return durable.wrap_as_workflows(job, start_run, approve)


def _get_status(result):
    return "waiting" if result.interruptions else "done"
