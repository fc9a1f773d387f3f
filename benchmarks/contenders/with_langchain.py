"""LangChain."""

from langchain_openai import ChatOpenAI

from benchmarks.contenders import MODEL, PROMPT, manual_loop


def _create_model(url):
    return ChatOpenAI(model=MODEL, base_url=url, use_responses_api=False)


def _create_agent(url, tools):
    from langchain.agents import create_agent

    return create_agent(_create_model(url), tools)


def make_extractor(url, output_type):
    model = _create_model(url).with_structured_output(output_type)
    return lambda: model.invoke(PROMPT)


def make_streamer(url, output_type):
    model = _create_model(url).with_structured_output(
        output_type.model_json_schema()
    )  # a class would give no partial values
    return lambda: model.stream(PROMPT)


def make_agent(url, tools, steps):
    instance, config = _create_agent(url, tools), {"recursion_limit": 2 * steps + 1}
    return lambda: instance.invoke({"messages": manual_loop.make_initial_messages()}, config)["messages"][-1].content


def make_async_agent(url, tools, steps):
    instance = _create_agent(url, tools)

    async def run():
        return (await instance.ainvoke({"messages": manual_loop.make_initial_messages()}))["messages"][-1].content

    return run
