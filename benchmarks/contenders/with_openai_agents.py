"""The OpenAI Agents SDK, which streams text but no partial values."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.contenders import MODEL, PROMPT

set_tracing_disabled(True)


def _create_agent(url, tools=(), **options):
    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url))
    return Agent(name="contender", model=model, tools=[function_tool(tool) for tool in tools], **options)


def make_extractor(url, output_type):
    instance = _create_agent(url, output_type=output_type)
    return lambda: Runner.run_sync(instance, PROMPT).final_output


def make_agent(url, tools, steps):
    instance = _create_agent(url, tools)
    return lambda: Runner.run_sync(instance, PROMPT, max_turns=steps).final_output


def make_async_agent(url, tools, steps):
    instance = _create_agent(url, tools)

    async def run():
        return (await Runner.run(instance, PROMPT)).final_output

    return run
