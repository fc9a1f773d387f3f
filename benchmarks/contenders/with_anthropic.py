"""The `anthropic` SDK by hand."""

import json
from functools import partial

from anthropic import Anthropic

from benchmarks.contenders import MODEL, manual_loop


def _make_definition(name, parameters, description=""):
    return {"name": name, "description": description, "input_schema": parameters}


def _make_request_function(url, definitions):
    return partial(
        Anthropic(base_url=url.removesuffix("/v1")).messages.create, model=MODEL, max_tokens=99, tools=definitions
    )


def make_extractor(url, output_type):
    create = _make_request_function(url, [_make_definition(output_type.__name__, output_type.model_json_schema())])
    return lambda: output_type.model_validate(create(messages=manual_loop.make_initial_messages()).content[0].input)


def make_streamer(url, output_type):
    create = _make_request_function(url, [_make_definition(output_type.__name__, output_type.model_json_schema())])

    def iterate_chunks():
        for event in create(messages=manual_loop.make_initial_messages(), stream=True):
            if event.type == "content_block_delta" and event.delta.partial_json:
                yield event.delta.partial_json

    return lambda: manual_loop.iterate_partial_values(iterate_chunks(), output_type)


def make_agent(url, tools, steps):
    definitions, tools_by_name = manual_loop.describe_tools(tools, _make_definition)
    create = _make_request_function(url, definitions)

    def run():
        messages = manual_loop.make_initial_messages()
        while (call := create(messages=messages).content[0]).type == "tool_use":
            tool_results = {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": json.dumps(tools_by_name[call.name](**call.input)),
            }
            messages += [
                {"role": "assistant", "content": [call.to_dict()]},
                {"role": "user", "content": [tool_results]},
            ]
        return call.text

    return run
