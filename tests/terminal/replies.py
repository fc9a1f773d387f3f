"""The replies of the loopback model, in the Chat Completions format."""

import json

from tests.support.provider_server import MockResponse, make_sse_response


def _encode_calls(calls):
    return [
        {
            "index": index,
            "id": f"call_{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(args)},
        }
        for index, (name, args) in enumerate(calls)
    ]


def _make_chunk(delta, finish_reason=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def make_text_stream(*chunks):
    return make_sse_response(*(_make_chunk({"content": chunk}) for chunk in chunks), _make_chunk({}, "stop"), "[DONE]")


def make_stalled_stream(chunk):
    return make_sse_response(_make_chunk({"content": chunk}), then="hang")


def make_call_stream(name, /, **arguments):
    return make_sse_response(
        _make_chunk({"tool_calls": _encode_calls([(name, arguments)])}), _make_chunk({}, "tool_calls"), "[DONE]"
    )


def make_value_reply(received, arguments):
    """An unstreamed call to the one action that was offered."""
    message = {
        "role": "assistant",
        "tool_calls": _encode_calls([(received.body["tools"][0]["function"]["name"], arguments)]),
    }
    return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}


def make_error_response(status):
    return MockResponse({"error": {"message": "Not this time."}}, status)


def get_prompt(received):
    return next(message["content"] for message in received.body["messages"] if message["role"] == "user")
