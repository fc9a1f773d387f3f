"""LangChain's agent on LangGraph. Approval needs a checkpointer, so it has one at its defaults too."""

import sqlite3

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from pydantic import StrictInt

from benchmarks.contenders import MODEL
from benchmarks.faults.shop import Receipt


def _create_agent(job):
    @tool
    def refund(order_id: str, amount: StrictInt if job.is_tuned else int, runtime: ToolRuntime) -> Receipt | str:
        """Refund an order."""
        return job.shop.refund(order_id, amount, runtime.tool_call_id)

    def is_large(request):
        return job.shop.needs_approval(**request.tool_call["args"])

    best = {"model_kwargs": {"parallel_tool_calls": False}, "disable_streaming": "tool_calling"}
    model = ChatOpenAI(model=MODEL, base_url=job.url, use_responses_api=False, **(best if job.is_tuned else {}))
    review = HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["approve", "reject"], "when": is_large}})
    saver = SqliteSaver(sqlite3.connect("checkpoints.db", check_same_thread=False))
    saver.setup()
    return create_agent(model, [refund], middleware=[review], checkpointer=saver)


def create_entry_points(job):
    agent, config = _create_agent(job), {"configurable": {"thread_id": job.request}}
    options = {"durability": "sync"} if job.is_tuned else {}

    def run(given):
        list(agent.stream(given, config, stream_mode="messages" if job.stream else "updates", **options))
        return "waiting" if agent.get_state(config).interrupts else "done"

    def start_run():
        unfinished = agent.get_state(config).next
        return run(None if unfinished else {"messages": [{"role": "user", "content": job.request}]})

    def approve():
        return run(Command(resume={"decisions": [{"type": "approve"}]}))

    return start_run, approve
