"""duly, with every check on: there is no way to turn them off."""

import os

import duly
from benchmarks.contenders import MODEL, PROMPT


def _create_model(url):
    return duly.Model(f"{os.environ.get('BENCH_PROVIDER', 'openai-chat')}/{MODEL}", base_url=url)


def _create_agent(url, tools, steps):
    # The peers send a result whole, however long it is.
    return duly.Agent(_create_model(url), tools=map(duly.read, tools), max_steps=steps, longest_result=10**8)


def make_extractor(url, output_type):
    model = _create_model(url)
    return lambda: duly.extract(output_type, PROMPT, model=model)


def make_async_extractor(url, output_type):
    model = _create_model(url)
    return lambda: duly.aextract(output_type, PROMPT, model=model)


def make_streamer(url, output_type):
    model = _create_model(url)
    return lambda: duly.stream(output_type, PROMPT, model=model)


def make_agent(url, tools, steps):
    instance = _create_agent(url, tools, steps)
    return lambda: instance.run(PROMPT).output


def make_async_agent(url, tools, steps):
    instance = _create_agent(url, tools, steps)

    async def run():
        return (await instance.arun(PROMPT)).output

    return run
