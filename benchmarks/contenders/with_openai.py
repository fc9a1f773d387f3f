"""The `openai` SDK by hand, with schemas built once: faster than its `parse` method, which rebuilds them."""

from openai import AsyncOpenAI, OpenAI

from benchmarks.contenders import MODEL, manual_loop


def make_extractor(url, output_type):
    client, definitions = (
        OpenAI(base_url=url),
        [manual_loop.make_definition(output_type.__name__, output_type.model_json_schema())],
    )

    def extract():
        reply = client.chat.completions.create(
            model=MODEL, messages=manual_loop.make_initial_messages(), tools=definitions, tool_choice="required"
        )
        return output_type.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)

    return extract


def make_async_extractor(url, output_type):
    client, definitions = (
        AsyncOpenAI(base_url=url),
        [manual_loop.make_definition(output_type.__name__, output_type.model_json_schema())],
    )

    async def extract():
        reply = await client.chat.completions.create(
            model=MODEL, messages=manual_loop.make_initial_messages(), tools=definitions, tool_choice="required"
        )
        return output_type.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)

    return extract


def make_streamer(url, output_type):
    client = OpenAI(base_url=url)

    def stream():
        with client.chat.completions.stream(
            model=MODEL, messages=manual_loop.make_initial_messages(), response_format=output_type
        ) as events:
            yield from (event.parsed for event in events if event.type in ("content.delta", "content.done"))

    return stream


def make_agent(url, tools, steps):
    create = OpenAI(base_url=url).chat.completions.create

    def complete(messages, definitions):
        return create(model=MODEL, messages=messages, tools=definitions).choices[0].message.to_dict()

    return manual_loop.make_manual_agent(complete, tools)


def make_async_agent(url, tools, steps):
    create = AsyncOpenAI(base_url=url).chat.completions.create

    async def complete(messages, definitions):
        return (await create(model=MODEL, messages=messages, tools=definitions)).choices[0].message.to_dict()

    return manual_loop.make_async_manual_agent(complete, tools)
