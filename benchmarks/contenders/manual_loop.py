"""The tool loop that a programmer writes over a bare client: no validation, no limits, no record."""

import json

from benchmarks.contenders import PROMPT

PARAMETERS = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "description": "The first number."},
        "b": {"type": "integer", "description": "The second number."},
    },
    "required": ["a", "b"],
    "additionalProperties": False,
}


def make_initial_messages():
    return [{"role": "user", "content": PROMPT}]


def make_definition(name, parameters, description=""):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def make_flat_definition(name, parameters, description=""):
    """As Responses and Gemini take a tool."""
    return {"type": "function", **make_definition(name, parameters, description)["function"]}


def iterate_partial_values(iterate_chunks, output_type):
    """As the SDKs' own helpers do it: all that has come is parsed again for each piece."""
    from jiter import from_json

    text = b""
    for chunk in iterate_chunks:
        text += chunk.encode()
        yield from_json(text, partial_mode=True)
    yield output_type.model_validate_json(text)


def make_manual_agent(complete, tools):
    """`complete(messages, offers)` gives the assistant's message as a dict."""
    definitions, tools_by_name = describe_tools(tools)

    def run():
        messages = make_initial_messages()
        while (message := complete(messages, definitions)).get("tool_calls"):
            messages.append(message)
            messages += [_execute_call(call, _prepare_tools(tools_by_name, call)) for call in message["tool_calls"]]
        return message["content"]

    return run


def make_async_manual_agent(complete, tools):
    definitions, tools_by_name = describe_tools(tools)

    async def run():
        messages = make_initial_messages()
        while (message := await complete(messages, definitions)).get("tool_calls"):
            messages.append(message)
            messages += [
                _execute_call(call, await _prepare_tools(tools_by_name, call)) for call in message["tool_calls"]
            ]
        return message["content"]

    return run


def describe_tools(tools, make_definition=make_definition):
    definitions = [make_definition(tool.__name__, PARAMETERS, tool.__doc__.splitlines()[0]) for tool in tools]
    return definitions, {tool.__name__: tool for tool in tools}


def _prepare_tools(tools_by_name, call):
    return tools_by_name[call["function"]["name"]](**json.loads(call["function"]["arguments"]))


def _execute_call(call, value):
    return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(value)}
