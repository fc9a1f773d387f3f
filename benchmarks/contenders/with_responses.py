"""The `openai` SDK by hand, on the Responses API."""

import json

from openai import OpenAI

from benchmarks.contenders import MODEL, manual_loop


def make_extractor(url, output_type):
    create, definitions = (
        OpenAI(base_url=url).responses.create,
        [manual_loop.make_flat_definition(output_type.__name__, output_type.model_json_schema())],
    )
    return lambda: output_type.model_validate_json(
        create(model=MODEL, input=manual_loop.make_initial_messages(), tools=definitions, tool_choice="required")
        .output[0]
        .arguments
    )


def make_streamer(url, output_type):
    create, definitions = (
        OpenAI(base_url=url).responses.create,
        [manual_loop.make_flat_definition(output_type.__name__, output_type.model_json_schema())],
    )

    def iterate_chunks():
        for event in create(model=MODEL, input=manual_loop.make_initial_messages(), tools=definitions, stream=True):
            if event.type == "response.function_call_arguments.delta":
                yield event.delta

    return lambda: manual_loop.iterate_partial_values(iterate_chunks(), output_type)


def make_agent(url, tools, steps):
    create, (definitions, tools_by_name) = (
        OpenAI(base_url=url).responses.create,
        manual_loop.describe_tools(tools, manual_loop.make_flat_definition),
    )

    def run():
        items = manual_loop.make_initial_messages()
        while (call := create(model=MODEL, input=items, tools=definitions).output[0]).type == "function_call":
            result = json.dumps(tools_by_name[call.name](**json.loads(call.arguments)))
            items += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": result}]
        return call.content[0].text

    return run
