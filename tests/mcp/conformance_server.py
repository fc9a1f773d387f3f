"""The tools, prompts and resources that the official conformance suite expects of a server."""

import asyncio

import mcp_types as types
from mcp.server.lowlevel.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, PromptsListChanged, ToolsListChanged
from mcp.shared.exceptions import MCPError

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "mimeType": "image/png", "data": PNG}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRiQAAABXQVZF"}
SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": {"type": "text", "text": "Greet."}}], "maxTokens": 50},
}
ROOTS = {"method": "roots/list", "params": {}}
CHANGES = InMemorySubscriptionBus()


def make_text_block(text):
    return {"type": "text", "text": text}


def make_resource_block(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded."}}


def make_form_request(field, json_type="string"):
    schema = {"type": "object", "properties": {field: {"type": json_type}}, "required": [field]}
    return {"method": "elicitation/create", "params": {"message": f"Your {field}?", "requestedSchema": schema}}


def make_result(**result):
    return {"resultType": "complete", **result}


def make_cacheable_result(**result):
    return make_result(ttlMs=0, cacheScope="private", **result)


CONTENT = {
    "test_simple_text": [make_text_block("This is a simple text response for testing.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [AUDIO],
    "test_embedded_resource": [make_resource_block("test://embedded-resource")],
    "test_multiple_content_types": [
        make_text_block("Several:"),
        IMAGE,
        make_resource_block("test://mixed-content-resource"),
    ],
}
# The input requests of each round.
INPUT_PREFIX = "test_input_required_result_"
ROUNDS = {
    INPUT_PREFIX + "elicitation": [{"user_name": make_form_request("name")}],
    INPUT_PREFIX + "sampling": [{"capital_question": SAMPLE}],
    INPUT_PREFIX + "list_roots": [{"client_roots": ROOTS}],
    INPUT_PREFIX + "request_state": [{"confirm": make_form_request("ok", "boolean")}],
    INPUT_PREFIX + "tampered_state": [{"confirm": make_form_request("ok", "boolean")}],
    INPUT_PREFIX + "multiple_inputs": [
        {"user_name": make_form_request("name"), "greeting": SAMPLE, "client_roots": ROOTS}
    ],
    INPUT_PREFIX + "multi_round": [{"step1": make_form_request("name")}, {"step2": make_form_request("color")}],
    INPUT_PREFIX + "capabilities": [{"greeting": SAMPLE}],
    "test_streaming_elicitation": [{"user_name": make_form_request("name")}],
}
OTHER_TOOLS = ("error_handling", "tool_with_progress", "missing_capability", "logging_tool", "trigger_prompt_change")
SCHEMAS = {
    "test_custom_headers": {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {"type": "string"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["address"]}]}],
        "if": {"required": ["address"]},
        "then": {"maxProperties": 2},
        "else": {"required": ["phone"]},
        "additionalProperties": False,
    },
}
TOOLS = [*SCHEMAS, *CONTENT, *ROUNDS, *(f"test_{name}" for name in OTHER_TOOLS), "test_trigger_tool_change"]
PROMPTS = {
    "test_simple_prompt": lambda: [make_text_block("A simple prompt.")],
    "test_prompt_with_arguments": lambda arg1, arg2: [
        make_text_block(f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'")
    ],
    "test_prompt_with_embedded_resource": lambda resourceUri: [make_resource_block(resourceUri)],
    "test_prompt_with_image": lambda: [IMAGE],
    INPUT_PREFIX + "prompt": lambda: [make_text_block("With your context.")],
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "This is the content of the static text resource."},
    "test://static-binary": {"mimeType": "image/png", "blob": PNG},
    "test://template/123/data": {"mimeType": "application/json", "text": '{"id":"123"}'},
}


def get_next_input_request(rounds, params):
    states = [f"round {number}" for number in range(len(rounds))]
    if params.request_state not in (None, *states):
        raise MCPError(types.INVALID_PARAMS, "The state has been tampered with.")
    number = states.index(params.request_state or states[0])
    number += rounds[number].keys() <= (params.input_responses or {}).keys()
    if number == len(rounds):
        return None
    return {"resultType": "input_required", "inputRequests": rounds[number], "requestState": states[number]}


async def call_tool(ctx, params):
    match params.name:
        case name if name in ROUNDS:
            return get_next_input_request(ROUNDS[name], params) or make_result(content=[make_text_block("state-ok")])
        case "test_error_handling":
            return make_result(
                content=[make_text_block("This tool intentionally returns an error for testing")], isError=True
            )
        case "test_missing_capability" if not ctx.session.client_capabilities.sampling:
            error_data = {"requiredCapabilities": {"sampling": {}}}
            raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "It needs sampling.", error_data)
        case "test_tool_with_progress":
            for progress in (0, 50, 100):
                await ctx.session.report_progress(progress, 100)
                await asyncio.sleep(0.05)
        case "test_trigger_tool_change":
            TOOLS.append(f"added_{len(TOOLS)}")
            await CHANGES.publish(ToolsListChanged())
        case "test_trigger_prompt_change":
            await CHANGES.publish(PromptsListChanged())
    return make_result(content=CONTENT.get(params.name, [make_text_block("Done.")]))


async def get_prompt(ctx, params):
    input_request = params.name.startswith(INPUT_PREFIX) and get_next_input_request(
        [{"user_context": make_form_request("context")}], params
    )
    blocks = PROMPTS[params.name](**params.arguments or {})
    return input_request or make_result(messages=[{"role": "user", "content": block} for block in blocks])


async def read_resource(ctx, params):
    if params.uri not in RESOURCES:
        raise MCPError(types.INVALID_PARAMS, "Resource not found")
    return make_cacheable_result(contents=[{"uri": params.uri, **RESOURCES[params.uri]}])


def make_handler(result):
    async def handle_request(ctx, params):
        return result()

    return handle_request


def make_entry(name, **fields):
    return {"name": name, "description": "For the suite.", **fields}


server = Server(
    "conformance",
    on_list_tools=make_handler(
        lambda: make_cacheable_result(
            tools=[make_entry(name, inputSchema=SCHEMAS.get(name, {"type": "object"})) for name in TOOLS]
        )
    ),
    on_list_prompts=make_handler(lambda: make_cacheable_result(prompts=[make_entry(name) for name in PROMPTS])),
    on_list_resources=make_handler(
        lambda: make_cacheable_result(resources=[make_entry(uri, uri=uri) for uri in RESOURCES])
    ),
    on_list_resource_templates=make_handler(
        lambda: make_cacheable_result(resourceTemplates=[make_entry("data", uriTemplate="test://template/{id}/data")])
    ),
    on_completion=make_handler(lambda: make_result(completion={"values": ["paris"]})),
    on_call_tool=call_tool,
    on_get_prompt=get_prompt,
    on_read_resource=read_resource,
    on_subscriptions_listen=ListenHandler(CHANGES),
)


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
