"""agno, which does not stream a typed answer."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat

from benchmarks.contenders import MODEL, PROMPT


def _create_agent(url, **options):
    return Agent(model=OpenAIChat(id=MODEL, base_url=url), telemetry=False, **options)


def make_extractor(url, output_type):
    instance = _create_agent(url, output_schema=output_type)
    return lambda: instance.run(PROMPT).content


def make_agent(url, tools, steps):
    instance = _create_agent(url, tools=tools)
    return lambda: instance.run(PROMPT).content


def make_async_agent(url, tools, steps):
    instance = _create_agent(url, tools=tools)

    async def run():
        return (await instance.arun(PROMPT)).content

    return run
