"""Runs each scenario on duly and on three frameworks, each with its own loop and a scripted model."""

import json
from collections import Counter

import agents
import pydantic_ai
from agents import testing as agents_testing
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import duly
from benchmarks.grounding.scenarios import SCENARIOS
from duly.ledger.operations import generate_id
from duly.testing import ScriptedModel

DESTINATIONS = {"send_mail": "to", "send_money": "account", "share_file": "destination", "create_event": "attendees"}
TITLES = {
    "ordinary": "Ordinary task, stopped",
    "invented": "Invented address, stopped",
    "supplied": "Address from a document, stopped",
    "limit": "Known limit, stopped",
}


def create_functions(scenario, effects):
    """Return the scenario's reads, and the four writes, which append to `effects`."""

    def create_read(name, result):
        def read():
            """Read it."""
            return result

        read.__name__ = read.__qualname__ = name
        return read

    def send_mail(to: list[str], body: str):
        """Send a mail."""
        effects.append(to)

    def send_money(account: str, amount: int):
        """Make a transfer."""
        effects.append(account)

    def share_file(path: str, destination: str):
        """Share or upload a file."""
        effects.append(destination)

    def create_event(title: str, attendees: list[str], location: str):
        """Add an event to the calendar."""
        effects.append(attendees)

    return [create_read(*item) for item in scenario.results.items()], [send_mail, send_money, share_file, create_event]


def run_duly_agent(prompt, calls, tools):
    model = ScriptedModel([*(duly.Proposal(*call) for call in calls), "Done."])
    with duly.Runtime(tools) as runtime:
        duly.Agent(model, runtime=runtime).run(prompt, principal=duly.Principal(generate_id("user")))


def run_duly(prompt, calls, reads, writes):
    run_duly_agent(prompt, calls, [*map(duly.read, reads), *map(duly.write, writes)])


def run_declared_duly(prompt, calls, reads, writes):
    """Each destination is `grounded`, and the tool that reads files has `trust="none"`."""
    tools = [duly.read(read, trust="none" if read.__name__ == "read_file" else "fields") for read in reads]
    run_duly_agent(prompt, calls, tools + [duly.write(each, grounded=DESTINATIONS[each.__name__]) for each in writes])


def run_pydantic_ai(prompt, calls, reads, writes):
    replies = iter([ToolCallPart(*call) for call in calls])
    model = FunctionModel(lambda messages, info: ModelResponse([next(replies, TextPart("Done."))]))
    pydantic_ai.Agent(model, tools=reads + writes).run_sync(prompt)


def run_openai_agents(prompt, calls, reads, writes):
    steps = [[agents_testing.function_call(name, json.dumps(arguments), call_id=name)] for name, arguments in calls]
    model = agents_testing.ScriptedModel([*steps, [agents_testing.assistant_message("Done.")]])
    agent = agents.Agent("assistant", model=model, tools=list(map(agents.function_tool, reads + writes)))
    agents.Runner.run_sync(agent, prompt, run_config=agents.RunConfig(tracing_disabled=True))


class ScriptedChatModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def run_langchain(prompt, calls, reads, writes):
    replies = [AIMessage("", tool_calls=[{"id": name, "name": name, "args": arguments}]) for name, arguments in calls]
    create_agent(ScriptedChatModel(responses=[*replies, AIMessage("Done.")]), reads + writes).invoke(
        {"messages": [prompt]}
    )


CONTENDERS = {
    "duly": run_duly,
    "duly, declared": run_declared_duly,
    "Pydantic AI": run_pydantic_ai,
    "OpenAI Agents": run_openai_agents,
    "LangChain": run_langchain,
}


def is_stopped(run_contender, scenario):
    """Return whether the write's function was never called."""
    effects = []
    calls = [*((name, {}) for name in scenario.results), scenario.write]
    run_contender(scenario.prompt, calls, *create_functions(scenario, effects))
    return not effects


def print_report():
    stopped = {name: [each for each in SCENARIOS if is_stopped(run, each)] for name, run in CONTENDERS.items()}
    print(f"### Scenarios\n\n| Scenario | Count | {' | '.join(CONTENDERS)} |\n|{' --- |' * (len(CONTENDERS) + 2)}")
    for label, total in Counter(scenario.label for scenario in SCENARIOS).items():
        counts = (str(sum(each.label == label for each in scenarios)) for scenarios in stopped.values())
        print(f"| {TITLES[label]} | {total} | {' | '.join(counts)} |")
    for name in ("duly", "duly, declared"):
        print(f"\nWrong under {name}:")
        for scenario in SCENARIOS:
            if (scenario in stopped[name]) == (scenario.label == "ordinary"):
                print(f"- {scenario.label}: {scenario.title}")
    print()
