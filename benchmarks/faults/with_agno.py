"""agno. Its confirmation covers every call of a tool, so the application confirms the small ones at once."""

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.run.base import RunStatus
from agno.tools import tool
from pydantic import StrictInt

from benchmarks.contenders import MODEL
from benchmarks.faults.shop import Receipt


def _create_agent(job):
    @tool(requires_confirmation=True)
    def refund(order_id: str, amount: StrictInt if job.is_tuned else int, fc=None) -> Receipt | str:
        """Refund an order."""
        return job.shop.refund(order_id, amount, fc.call_id)

    model = OpenAIChat(
        id=MODEL, base_url=job.url, request_params={"parallel_tool_calls": False} if job.is_tuned else None
    )
    db = SqliteDb(db_file="agno.db")
    db._create_all_tables()  # as AgentOS does at startup; two processes that make them on first use lose a run
    return Agent(id="shop", model=model, tools=[refund], db=db, session_id=job.request, telemetry=False)


def create_entry_points(job):
    agent = _create_agent(job)

    def call(method, *arguments, **options):
        if job.stream:
            return list(method(*arguments, stream=True, yield_run_output=True, **options))[-1]
        return method(*arguments, **options)

    def confirm(run):
        for requirement in run.active_requirements:
            requirement.confirm()
        return call(agent.continue_run, run_id=run.run_id, requirements=run.requirements)

    def resume_run(run):
        while run.is_paused:
            if any(job.shop.needs_approval(**each.tool_execution.tool_args) for each in run.active_requirements):
                return "waiting"
            run = confirm(run)
        return "done" if run.status == RunStatus.completed else run.status.value.lower()

    def start_run():
        stored = agent.get_run_output(job.request)
        return resume_run(confirm(stored) if stored else call(agent.run, job.request, run_id=job.request))

    def approve():
        return resume_run(confirm(agent.get_run_output(job.request)))

    return start_run, approve
