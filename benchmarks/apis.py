"""The Responses, Anthropic and Gemini APIs for the stub server, built on the fakes that the tests validate."""

import json

from tests.models.fake_apis import FAKE_APIS, ReplySpec


def get_tool_results(request):
    """Return the content of each tool result in the body of `request`."""
    if "messages" in request:
        contents = [message["content"] for message in request["messages"]]
        blocks = [block for content in contents if isinstance(content, list) for block in content]
        return [block["content"] for block in blocks if block["type"] == "tool_result"]
    fields = {"function_call_output": "output", "function_result": "result"}
    return [item[fields[item["type"]]] for item in request["input"] if item.get("type") in fields]


def encode_response(api, reply):
    return json.dumps(FAKE_APIS[api].build_response(_to_reply_spec(reply))).encode()


def encode_events(api, reply):
    return [
        f"event: {event.get('type') or event['event_type']}\ndata: {json.dumps(event)}\n\n".encode()
        for event in FAKE_APIS[api].build_events(_to_reply_spec(reply))
    ]


def _to_reply_spec(reply):
    return ReplySpec(calls=[(reply.call_id, reply.tool, reply.text)]) if reply.tool else ReplySpec(reply.text)
