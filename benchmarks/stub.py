"""A model server on loopback that answers at once, in a process of its own, so that only clients are timed.

`with run_stub_server(script) as base_url:` starts one. It speaks the API that a request's path names, and plays one of
two
scripts:

- `Answer(value)`: gives the value as a call to the first tool, or as content if the request offers no tool.
- `Steps(count)`: calls the tools in turn with `a` and `b`, then answers with the sum of the results that it was sent,
  where a list of items counts as its length.
"""

import asyncio
import json
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import msgspec

APIS = {b"completions": "chat", b"responses": "responses", b"messages": "anthropic", b"interactions": "gemini"}
CHUNK = 4  # characters in each piece of a stream
USAGE = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}


@dataclass(frozen=True)
class StubReply:
    """A reply: prose, or the arguments of a call to `tool`."""

    text: str
    tool: str | None = None
    call_id: str = "call_0"


class Answer:
    def __init__(self, value: Any) -> None:
        self.text = json.dumps(value)

    def reply(self, tools: list[str], results: list[str]) -> StubReply:
        return StubReply(self.text, tools[0] if tools else None)


@dataclass
class Steps:
    count: int

    def reply(self, tools: list[str], results: list[str]) -> StubReply:
        step = len(results)
        if step == self.count - 1:
            return StubReply(str(sum(map(_parse_result, results))))
        return StubReply(json.dumps({"a": step, "b": 1}), sorted(tools)[step % len(tools)], f"call_{step}")


def _parse_result(result: str) -> int:
    if items := result.count("sku"):  # not parsed, since agno sends Python's notation
        return items
    value = json.loads(result)
    return value["value"] if isinstance(value, dict) else value  # duly sends a status beside the value


@contextmanager
def run_stub_server(script: Answer | Steps, latency: float = 0) -> Iterator[str]:
    """Run the stub, which waits `latency` seconds before each reply, and give its base URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_main, args=(listener, script, latency))
        process.start()
        try:
            with socket.create_connection(listener.getsockname(), timeout=60) as probe:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)  # the stub hangs up once it is serving, so no contender is charged for its start
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()
            process.join()


def _main(listener: socket.socket, script: Answer | Steps, latency: float) -> None:
    async def serve_connections() -> None:
        server = await asyncio.start_server(partial(_handle_connection, script, latency), sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(serve_connections())


async def _handle_connection(
    script: Answer | Steps, latency: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].partition(b"\r\n")[0])
            request = msgspec.json.decode(await reader.readexactly(length))
            api = APIS[head.split()[1].partition(b"?")[0].rpartition(b"/")[2]]
            tools = [tool.get("function", tool)["name"] for tool in request.get("tools") or ()]
            stub_reply = script.reply(tools, _list_tool_results(api, request))
            if latency:
                await asyncio.sleep(latency)
            writer.write(
                _encode_stream(api, stub_reply) if request.get("stream") else _encode_response(api, stub_reply)
            )
    writer.close()


def _import_other_apis() -> Any:
    return import_module("benchmarks.apis")  # on demand, since it loads every SDK


def _list_tool_results(api: str, request: dict[str, Any]) -> list[str]:
    if api != "chat":
        return _import_other_apis().get_tool_results(request)
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


@cache
def _encode_response(api: str, stub_reply: StubReply) -> bytes:
    body = _encode_chat_response(stub_reply) if api == "chat" else _import_other_apis().encode_response(api, stub_reply)
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


@cache
def _encode_stream(api: str, stub_reply: StubReply) -> bytes:
    events = _encode_chat_events(stub_reply) if api == "chat" else _import_other_apis().encode_events(api, stub_reply)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in [*events, b""])


def _encode_chat_response(stub_reply: StubReply) -> bytes:
    message = {"role": "assistant", **_make_chunk(stub_reply, stub_reply.text, first=True)}
    return _make_completion(
        "chat.completion", {"message": message, "finish_reason": _get_finish_reason(stub_reply)}, USAGE
    )


def _encode_chat_events(stub_reply: StubReply) -> list[bytes]:
    deltas = [{"role": "assistant", **_make_chunk(stub_reply, "", first=True)}]
    deltas += [
        _make_chunk(stub_reply, stub_reply.text[index : index + CHUNK])
        for index in range(0, len(stub_reply.text), CHUNK)
    ]
    chunks = [_make_completion("chat.completion.chunk", {"delta": delta, "finish_reason": None}) for delta in deltas]
    chunks.append(
        _make_completion("chat.completion.chunk", {"delta": {}, "finish_reason": _get_finish_reason(stub_reply)}, USAGE)
    )
    return [b"data: %s\n\n" % chunk for chunk in [*chunks, b"[DONE]"]]


def _make_chunk(stub_reply: StubReply, text: str, first: bool = False) -> dict[str, Any]:
    if stub_reply.tool is None:
        return {"content": text}
    if not first:
        return {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
    call = {
        "index": 0,
        "id": stub_reply.call_id,
        "type": "function",
        "function": {"name": stub_reply.tool, "arguments": text},
    }
    return {"content": None, "tool_calls": [call]}


def _get_finish_reason(stub_reply: StubReply) -> str:
    return "tool_calls" if stub_reply.tool else "stop"


def _make_completion(kind: str, choice: dict[str, Any], usage: dict[str, int] | None = None) -> bytes:
    envelope = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": "stub", "usage": usage}
    return msgspec.json.encode({**envelope, "choices": [{"index": 0, **choice}]})
