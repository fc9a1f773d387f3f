"""Pydantic AI."""

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.contenders import MODEL, PROMPT


def _create_agent(url, **options):
    return Agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url)), **options)


def make_extractor(url, output_type):
    instance = _create_agent(url, output_type=output_type)
    return lambda: instance.run_sync(PROMPT).output


def make_streamer(url, output_type):
    instance = _create_agent(url, output_type=output_type)
    # By default it gives one value a tenth of a second, and the stub has sent everything sooner than that.
    return lambda: instance.run_stream_sync(PROMPT).stream_output(debounce_by=None)


def make_agent(url, tools, steps):
    instance = _create_agent(url, tools=tools)
    return lambda: instance.run_sync(PROMPT, usage_limits=UsageLimits(request_limit=steps)).output


def make_async_agent(url, tools, steps):
    instance = _create_agent(url, tools=tools)

    async def run():
        return (await instance.run(PROMPT)).output

    return run
