"""The `google-genai` SDK by hand, on the Interactions API."""

import json

from google import genai

from benchmarks.contenders import MODEL, PROMPT, manual_loop


def _make_initial_input():
    return [{"type": "user_input", "content": [{"type": "text", "text": PROMPT}]}]


def _make_request_function(url, definitions):
    client = genai.Client(http_options={"base_url": url.removesuffix("/v1")})
    return lambda steps, **extra: client.interactions.create(
        model=MODEL, input=steps, tools=definitions, store=False, **extra
    )


def make_extractor(url, output_type):
    create = _make_request_function(
        url, [manual_loop.make_flat_definition(output_type.__name__, output_type.model_json_schema())]
    )
    return lambda: output_type.model_validate(create(_make_initial_input()).steps[0].arguments)


def make_streamer(url, output_type):
    create = _make_request_function(
        url, [manual_loop.make_flat_definition(output_type.__name__, output_type.model_json_schema())]
    )

    def iterate_chunks():
        return (
            event.delta.arguments
            for event in create(_make_initial_input(), stream=True)
            if event.event_type == "step.delta"
        )

    return lambda: manual_loop.iterate_partial_values(iterate_chunks(), output_type)


def make_agent(url, tools, steps):
    definitions, tools_by_name = manual_loop.describe_tools(tools, manual_loop.make_flat_definition)
    create = _make_request_function(url, definitions)

    def run():
        steps = _make_initial_input()
        while (call := create(steps).steps[0]).type == "function_call":
            result = json.dumps(tools_by_name[call.name](**call.arguments))
            steps += [call, {"type": "function_result", "call_id": call.id, "name": call.name, "result": result}]
        return call.content[0].text

    return run
