"""Connection reuse and closing, TLS, proxies, event loop shutdown and forks."""

import asyncio
import ssl
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import aclosing, closing
from textwrap import dedent

import pytest
import trustme

from duly.concurrency import ASYNC_IO, BLOCKING_IO, iterate_sync
from duly.models import Media, Message, Model, NotConfigured, Unavailable
from tests.models.helpers import make_chunk, make_completion, make_request
from tests.support.provider_server import MockResponse, ProviderServer, make_sse_response


@pytest.fixture
def tls_server(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with ProviderServer(tls) as started_server:
        started_server.authority = tmp_path / "ca.pem"
        authority.cert_pem.write_to_path(started_server.authority)
        started_server.set_responses(make_completion())
        yield started_server


def run_program(server, text):
    start = f"""
        import asyncio, os, sys
        from duly.models import *
        from duly.concurrency import ASYNC_IO, BLOCKING_IO, run_sync
        model = Model("openai/m", base_url="{server.url}", retries=0, timeout=20)
        def call_model(io, prompt="Hi"):
            return model.reply(io, Request([Message("user", prompt)]))
    """
    program = [sys.executable, "-W", "error::ResourceWarning:aiohttp", "-c", dedent(start) + dedent(text)]
    result = subprocess.run(program, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_connection_is_reused_for_streamed_and_plain_requests(server, model, call_model):
    server.set_responses(
        *[make_completion(), make_sse_response(make_chunk(content="Hello."), make_chunk("stop"), "[DONE]")] * 4
    )

    async def send_four_requests():
        for stream in (False, True) * 2:
            await model.reply(ASYNC_IO, make_request(stream=stream))

    asyncio.run(send_four_requests())
    for stream in (False, True) * 2:
        call_model(model, stream=stream)
    assert len({sent.client_address for sent in server.received}) == 2


@pytest.mark.parametrize("server_name", ["server", "tls_server"])
def test_connection_closed_while_idle_is_replaced_without_retry(request, server_name, call_model, monkeypatch):
    server, closed = request.getfixturevalue(server_name), threading.Event()
    server.set_responses(make_completion(), MockResponse(make_completion(), then="drop"), make_completion())
    monkeypatch.setattr(server, "close_request", lambda connection: (connection.close(), closed.set()))
    model = Model("openai/m", base_url=server.url, retries=0, ca_bundle=getattr(server, "authority", None))
    call_model(model)
    call_model(model)
    assert closed.wait(10)
    call_model(model)
    first, second, third = (sent.client_address for sent in server.received)
    assert first == second != third


@pytest.mark.parametrize("framing", [b"Content-Length: 9\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n9\r\n"])
def test_truncated_body_is_a_connection_error(server, call_sync_or_async, framing):
    server.set_responses(MockResponse(raw_chunks=[b"HTTP/1.1 200 OK\r\n" + framing + b"{}"], then="drop"))
    with pytest.raises(Unavailable, match="did not respond"):
        call_sync_or_async(Model("openai/m", base_url=server.url, retries=0))


def test_request_line_and_header_names_cannot_inject_headers(server, call_model):
    server.set_responses(make_completion())
    call_model(Model("openai/m", base_url=f"{server.url}/a b/é", headers={"host": "gateway"}))
    with pytest.raises(ValueError, match="header name"):
        call_model(Model("openai/m", base_url=server.url, headers={"A: b\r\nC": "d"}))
    [sent] = server.received
    assert sent.path.startswith("/a%20b/%C3%A9/") and sent.headers.get_all("Host") == ["gateway"]


@pytest.mark.parametrize("chunked", [True, False])
def test_closing_sync_stream_closes_connection(server, model, chunked):
    server.set_responses(make_sse_response(make_chunk(content="Hel"), then="hang", chunked=chunked))
    events = iterate_sync(model.respond(BLOCKING_IO, make_request(stream=True)))
    assert next(events).text == "Hel"
    events.close()
    assert server.client_disconnected.wait(10)


@pytest.mark.parametrize("tail", [b"", b"\r\n", b"\r\n0000ffff\r", b"\r\n0000ffff\r\n", b"\r\nffff\r\ndata: {"])
def test_buffered_events_are_delivered_without_waiting_for_the_next_chunk(server, model, tail):
    events = make_sse_response(make_chunk(content="Hel"), make_chunk(content="lo")).chunks
    body = b"\r\n".join(b"%x\r\n%b" % (len(event), event) for event in events)
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    server.set_responses(MockResponse(raw_chunks=[head + body + tail], then="hang"))
    with closing(iterate_sync(model.respond(BLOCKING_IO, make_request(stream=True)))) as deltas:
        assert [next(deltas).text, next(deltas).text] == ["Hel", "lo"]


@pytest.mark.parametrize("exit_method", ["closed", "cancelled"])
def test_abandoning_async_stream_closes_connection(server, model, exit_method):
    server.set_responses(make_sse_response(make_chunk(content="Hel"), then="hang"))

    async def abandon_stream():
        async with aclosing(model.respond(ASYNC_IO, make_request(stream=True))) as events:
            assert (await anext(events)).text == "Hel"
            if exit_method == "cancelled":
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(events), 0.01)
        return await asyncio.to_thread(server.client_disconnected.wait, 10)

    assert asyncio.run(abandon_stream())


def test_two_hundred_requests_run_concurrently(server, model):
    barrier = threading.Barrier(200, timeout=30)
    server.set_responses(lambda received: make_completion(str(barrier.wait())))

    async def send_concurrently():
        return await asyncio.gather(*(model.reply(ASYNC_IO, make_request()) for _ in range(200)))

    assert len({reply.message.text for reply in asyncio.run(send_concurrently())}) == len(server.received) == 200


@pytest.mark.filterwarnings("error::ResourceWarning:aiohttp")
def test_large_request_body_is_sent_completely(server, model, call_sync_or_async):
    server.set_responses(make_completion())
    document = Media.from_bytes(b"%PDF-" + bytes(3_000_000))
    call_sync_or_async(model, [Message("user", (document,))])
    assert document.url.encode() in server.received[0].raw


def test_certificate_is_verified_against_ca_bundle(tls_server, call_sync_or_async, monkeypatch, retry_delays):
    with pytest.raises(Unavailable, match="ca_bundle"):
        call_sync_or_async(Model("openai/m", base_url=tls_server.url))
    assert tls_server.received == retry_delays == []
    call_sync_or_async(Model("openai/m", base_url=tls_server.url, ca_bundle=tls_server.authority))
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_server.authority))
    call_sync_or_async(Model("openai/m", base_url=tls_server.url))
    assert len(tls_server.received) == 2


def test_certificate_for_another_host_is_rejected(tls_server, call_sync_or_async, retry_delays):
    with pytest.raises(Unavailable):
        call_sync_or_async(
            Model("openai/m", base_url=tls_server.url.replace("127.0.0.1", "localhost"), ca_bundle=tls_server.authority)
        )
    assert tls_server.received == []


def test_missing_ca_bundle_error_includes_path(tls_server, call_model):
    with pytest.raises(NotConfigured, match=r"nowhere\.pem"):
        call_model(Model("openai/m", base_url=tls_server.url, ca_bundle="nowhere.pem"))


def test_https_proxy_receives_credentials_but_not_api_key(server, tls_server, call_sync_or_async, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", server.url.replace("//", "//me:p%40ss@"))
    call_sync_or_async(Model("openai/m", base_url=tls_server.url, ca_bundle=tls_server.authority, api_key="the-key"))
    [tunnel], [sent] = server.tunnels, tls_server.received
    assert tunnel.headers["Proxy-Authorization"] == "Basic " + b64encode(b"me:p@ss").decode()
    assert "the-key" not in str(tunnel.headers) and "Proxy-Authorization" not in sent.headers


def test_tunnel_through_tls_proxy_is_reused(tls_server, call_model):
    model = Model("openai/m", base_url=tls_server.url, proxy=tls_server.url, ca_bundle=tls_server.authority, retries=0)
    call_model(model)
    call_model(model)
    assert (len(tls_server.tunnels), len(tls_server.received)) == (1, 2)


def test_rejected_tunnel_reports_its_status(server, tls_server, call_sync_or_async, monkeypatch):
    monkeypatch.setattr(server.RequestHandlerClass, "do_CONNECT", lambda handler: handler.send_error(407))
    with pytest.raises(Unavailable, match="407"):
        call_sync_or_async(Model("openai/m", base_url=tls_server.url, proxy=server.url, retries=0))
    assert tls_server.received == []


def test_http_proxy_respects_no_proxy(server, call_sync_or_async, monkeypatch):
    with ProviderServer() as proxy:
        proxy.set_responses(make_completion("Through the proxy."))
        server.set_responses(make_completion("Direct."))
        model = Model("openai/m", base_url=server.url)
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:secret@"))
        assert call_sync_or_async(model).message.text == "Through the proxy."
        assert proxy.received[0].path == f"{server.url}/chat/completions"
        assert proxy.received[0].headers["Proxy-Authorization"] == "Basic " + b64encode(b"me:secret").decode()
        monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.1")
        assert call_sync_or_async(Model("openai/m", base_url=server.url)).message.text == "Direct."


def test_session_is_released_however_loop_ends(server):
    server.set_responses(make_completion())
    run_program(
        server,
        """
        import gc, threading
        for _ in range(2):
            asyncio.run(call_model(ASYNC_IO))
        closed, left, running = (asyncio.new_event_loop() for _ in range(3))
        closed.run_until_complete(call_model(ASYNC_IO))
        closed.close()
        left.run_until_complete(call_model(ASYNC_IO))
        threading.Thread(target=running.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(call_model(ASYNC_IO), running).result()
        gc.collect()
        """,
    )
    assert len(server.received) == 5


def test_unclosed_loop_exits_without_warning(server):
    server.set_responses(make_completion())
    run_program(server, "loop = asyncio.new_event_loop(); loop.run_until_complete(call_model(ASYNC_IO))")
    assert len(server.received) == 1


def test_forked_child_does_not_share_connections(server):
    server.set_responses(make_completion())
    run_program(
        server,
        """
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def call_twice(caller, run):
            run_sync(call_model(BLOCKING_IO, caller))
            run(call_model(ASYNC_IO, caller))
        loop = asyncio.new_event_loop()
        call_twice("parent", loop.run_until_complete)
        if os.fork() == 0:
            gc.collect()
            call_twice("child", asyncio.run)
            sys.exit()
        os.wait()
        call_twice("parent", loop.run_until_complete)
        """,
    )
    clients = [sent.client_address for sent in server.received]
    assert clients[:2] == clients[4:] and len(set(clients)) == 4


def test_sync_request_imports_only_its_client_and_codec(server):
    server.set_responses(make_completion())
    loaded = run_program(server, "run_sync(call_model(BLOCKING_IO)); print(*sys.modules)").split()
    unused = (
        "aiohttp",
        "urllib3",
        "mistralrs",
        "urllib.request",
        "duly.models.codecs.anthropic",
        "duly.models.codecs.responses",
    )
    assert "duly.models.codecs.chat" in loaded and not set(unused) & set(loaded)
