"""The baseline: a bare HTTP client that checks nothing but the final value, and gives no partial values."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

from benchmarks.contenders import MODEL, manual_loop


def _make_post_function(url):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)

    def post(messages, definitions, **extra):
        body = {"model": MODEL, "messages": messages, "tools": definitions, **extra}
        connection.request("POST", f"{parts.path}/chat/completions", json.dumps(body).encode())
        return connection.getresponse().read()

    return post


def _get_message(body):
    return json.loads(body)["choices"][0]["message"]


def make_extractor(url, output_type):
    post, definitions = (
        _make_post_function(url),
        [manual_loop.make_definition(output_type.__name__, output_type.model_json_schema())],
    )
    return lambda: output_type.model_validate_json(
        _get_message(post(manual_loop.make_initial_messages(), definitions))["tool_calls"][0]["function"]["arguments"]
    )


def make_streamer(url, output_type):
    post = _make_post_function(url)

    def stream():
        chunks = []
        for event in post(manual_loop.make_initial_messages(), [], stream=True).split(b"\n\n")[:-2]:
            chunks.append(json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"].get("content", ""))
            yield chunks[-1]
        yield output_type.model_validate_json("".join(chunks))

    return stream


def make_agent(url, tools, steps):
    post = _make_post_function(url)
    return manual_loop.make_manual_agent(lambda messages, definitions: _get_message(post(messages, definitions)), tools)


def make_async_agent(url, tools, steps):
    import aiohttp

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def complete(messages, definitions):
        body = {"model": MODEL, "messages": messages, "tools": definitions}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            return _get_message(await response.read())

    return manual_loop.make_async_manual_agent(complete, tools)
