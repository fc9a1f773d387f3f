"""Size limits and timeouts for endless, oversized and slow responses, and the resources that a `Model` holds."""

import asyncio
import gzip
import itertools
import json
import threading
import time
import tracemalloc
import zlib

import pytest

from duly.concurrency import ASYNC_IO, BLOCKING_IO, iterate_sync
from duly.models import BadKey, Model, ModelError, Unavailable
from tests.models.fake_apis import FAKE_APIS, ReplySpec
from tests.models.helpers import make_chunk, make_completion, make_request
from tests.support.provider_server import MockResponse, make_sse_response

MIB = 2**20
FILLER = b"x" * 2**16
JSON_HEADERS = {"Content-Type": "application/json"}


def encode_event(event):
    return f"data: {json.dumps(event)}\n\n".encode()


def repeat_chunk(data, total_mib=300):
    """Repeat `data` well past every limit. The total is finite so that a missing limit cannot exhaust memory."""
    return itertools.repeat(data, total_mib * MIB // len(data))


def trickle_chunks(chunks, interval=0.02):
    """Yield at most 500 of `chunks`, one every `interval` seconds."""
    for data in itertools.islice(chunks, 500):
        yield data
        time.sleep(interval)


def measure_peak_memory(function, error_type, pattern):
    """Call `function`, expect an error, and return the peak of allocated bytes."""
    tracemalloc.start()
    try:
        with pytest.raises(error_type, match=pattern):
            function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def gzip_bomb():
    compressor = zlib.compressobj(wbits=31)
    return b"".join(map(compressor.compress, repeat_chunk(FILLER, 100))) + compressor.flush()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FILLER, {"headers": JSON_HEADERS}, "response body larger than the limit of 16 MiB"),
        (FILLER, {"headers": JSON_HEADERS, "chunked": False}, "response body"),
        (FILLER, {}, "stream event larger"),
        (b"data: " + FILLER + b"\n", {}, "stream event larger"),
        (encode_event(make_chunk(content=FILLER.decode())), {}, "streamed content"),
        (encode_event(make_chunk(reasoning_content=FILLER.decode())), {}, "streamed content"),
        (b": " + FILLER + b"\n\n", {}, "stream larger than the limit of 128 MiB"),
    ],
    ids=["chunked body", "unframed body", "line", "event", "text", "reasoning", "comments"],
)
def test_endless_response_is_abandoned_without_retry(server, model, call_sync_or_async, data, options, message):
    chunks = repeat_chunk(data)
    server.set_responses(MockResponse(chunks=chunks, **options))
    assert measure_peak_memory(lambda: call_sync_or_async(model, stream=True), ModelError, message) < 40 * MIB
    assert next(chunks, None) and len(server.received) == 1


def test_huge_declared_chunk_is_not_buffered(server, model, call_sync_or_async):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n7fffffff\r\n"
    server.set_responses(MockResponse(raw_chunks=itertools.chain([head], repeat_chunk(FILLER)), then="drop"))
    assert measure_peak_memory(lambda: call_sync_or_async(model), ModelError, "16 MiB") < 40 * MIB


def test_endless_error_body_keeps_its_status(server, model, call_sync_or_async):
    server.set_responses(MockResponse(chunks=repeat_chunk(FILLER), status=401))
    assert measure_peak_memory(lambda: call_sync_or_async(model), BadKey, "HTTP 401") < 10 * MIB


@pytest.mark.parametrize("stream", [False, True])
def test_decompressed_size_is_limited(server, model, call_sync_or_async, gzip_bomb, stream):
    body = {"chunks": [gzip_bomb]} if stream else {"body": gzip_bomb}
    server.set_responses(MockResponse(headers={"Content-Encoding": "gzip"}, **body))
    assert measure_peak_memory(lambda: call_sync_or_async(model, stream=stream), ModelError, "16 MiB") < 40 * MIB


@pytest.mark.parametrize("stream", [False, True])
def test_large_compressed_response_below_limit_is_read(server, model, call_sync_or_async, stream):
    text = "x" * 15 * MIB
    body = encode_event(make_chunk("stop", content=text)) if stream else json.dumps(make_completion(text)).encode()
    headers = {"Content-Encoding": "gzip"} | ({} if stream else JSON_HEADERS)
    server.set_responses(MockResponse(chunks=[gzip.compress(body, 1)], headers=headers))
    assert len(call_sync_or_async(model, stream=stream).message.text) == len(text)


def test_call_count_is_limited(server, model, call_model):
    server.set_responses(
        make_sse_response(make_chunk(tool_calls=[{"index": index, "id": "a"} for index in range(10_001)]))
    )
    with pytest.raises(ModelError, match="at most 10000 tool calls"):
        call_model(model, stream=True)


STATUS_LINE = b"HTTP/1.1 200 OK\r\n"
STREAM_HEAD = STATUS_LINE + b"Content-Type: text/event-stream\r\n\r\n"


@pytest.mark.parametrize(
    ("api", "head", "data"),
    [
        ("chat", STATUS_LINE + b"X-Slow: ", b"x"),
        ("chat", STATUS_LINE + b"Content-Length: 9999\r\n\r\n", b" "),
        ("chat", STATUS_LINE + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n", b" "),
        ("chat", b"HTTP/1.1 503 Unavailable\r\n\r\n", b" "),
        ("chat", STREAM_HEAD + b"data: ", b" "),
        ("chat", STREAM_HEAD, b": keep-alive\n\n"),
        ("chat", STREAM_HEAD, encode_event(make_chunk(content="", tool_calls=[{"index": 0}]))),
        ("anthropic", STREAM_HEAD, encode_event({"type": "ping"})),
        ("responses", STREAM_HEAD, encode_event({"type": "keepalive"})),
        ("gemini", STREAM_HEAD, encode_event({"event_type": "interaction.status_update", "status": "in_progress"})),
    ],
    ids=["header", "body", "chunk", "error body", "event", "comment", "empty delta", "ping", "keepalive", "status"],
)
def test_bytes_without_content_do_not_extend_timeout(server, call_sync_or_async, api, head, data):
    chunks = trickle_chunks(itertools.chain([head], itertools.repeat(data)))
    server.set_responses(MockResponse(raw_chunks=chunks, then="drop"))
    with pytest.raises(Unavailable, match="timed out"):
        call_sync_or_async(Model(FAKE_APIS[api].model, base_url=server.url, timeout=0.15, retries=0))


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that moves `time.monotonic` forward by a number of seconds."""
    offsets, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(offsets))
    return offsets.append


@pytest.mark.parametrize("api", FAKE_APIS)
def test_content_restarts_timeout_and_consumer_time_does_not_count(server, api, advance_clock):
    text = "A reply in several deltas."
    events = make_sse_response(*FAKE_APIS[api].build_events(ReplySpec(text))).chunks
    # The padding exceeds the read buffer, so each event needs a read from the socket.
    server.set_responses(MockResponse(chunks=[event + b": " + FILLER + b"\n" for event in events]))
    model = Model(FAKE_APIS[api].model, base_url=server.url, retries=0)
    for event in iterate_sync(model.respond(BLOCKING_IO, make_request(stream=True))):
        advance_clock(1000)
        reply = event
    assert (reply.message.text, reply.finish) == (text, "stop")


def test_model_per_request_shares_one_connection_and_starts_no_thread(server, call_model):
    server.set_responses(make_completion())
    models = [
        Model("openai/m", base_url=server.url, api_key=f"key-{index}", timeout=60 + index) for index in range(300)
    ]
    threads_before = set(threading.enumerate())

    async def request_each():
        for model in models:
            await model.reply(ASYNC_IO, make_request())
        return set(threading.enumerate()) - threads_before

    for model in models:
        call_model(model)
    new_threads = asyncio.run(request_each())
    assert len({received.client_address for received in server.received}) == 2  # one sync and one async
    assert len(new_threads) == 2  # the server's handlers of those connections
