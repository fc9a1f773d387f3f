"""Upstream servers that refuse a call, never finish a response, or list a malformed tool."""

import gzip
import json
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import duly
from duly.mcp.jsonrpc import MAX_RESPONSE_BYTES
from tests.mcp.harness import (
    DULY_COMMAND,
    REFUND_CONFIG,
    call_refund,
    get_status_and_codes,
    invoke_cli,
    list_tool_names,
)
from tests.support.outcomes import get_error_codes

PAY = duly.Proposal("pay")
MEBIBYTE = b" " * (1 << 20)
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "payments", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Paid."}]},
}
MALFORMED_DEFINITIONS = {
    "dangling_reference": {"inputSchema": {"type": "object", "properties": {"size": {"$ref": "#/$defs/Size"}}}},
    "unknown_type": {"inputSchema": {"type": "object", "properties": {"size": {"type": "large"}}}},
    "property_is_a_string": {"inputSchema": {"type": "object", "properties": {"size": "integer"}}},
    "required_is_a_boolean": {"inputSchema": {"type": "object", "required": True}},
    "schema_is_null": {"inputSchema": None},
    "description_is_a_list": {"description": ["A picture."]},
}


class PaymentHandler(BaseHTTPRequestHandler):
    """A Streamable HTTP server whose `tools/call` is handled by `server.fault`, if that is set."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "id" not in message:
            return self.send_body(202)
        if message["method"] not in RESULTS:
            return self.send_body(self.server.unknown_method_status)
        if message["method"] == "tools/call":
            if self.server.fault:
                with suppress(ConnectionError):
                    self.server.fault(self)
                return None
            self.server.payment_count += 1
        response = {"jsonrpc": "2.0", "id": message["id"], "result": RESULTS[message["method"]]}
        return self.send_body(200, gzip.compress(json.dumps(response).encode()), encoding="gzip")

    def do_GET(self):
        self.send_body(401)

    def send_body(self, status, body=b"", content_type="application/json", encoding="identity"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-encoding", encoding)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), PaymentHandler) as server:
        server.fault, server.payment_count, server.unknown_method_status = None, 0, 404
        server.stopped = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()


@pytest.fixture
def remote(http_server):
    with duly.mcp.Server(url=f"http://127.0.0.1:{http_server.server_port}/mcp") as server:
        yield server


@pytest.mark.parametrize(
    ("status", "code", "retryable"),
    [(401, "server_unauthorized", False), (403, "server_unauthorized", False), (429, "rate_limited", True)],
)
def test_http_refusal_fails_the_write_and_allows_a_retry(http_server, remote, status, code, retryable):
    http_server.fault = lambda handler: handler.send_body(status)
    with duly.Runtime([remote.write("pay")]) as runtime:
        outcome = runtime.execute(PAY, request="r1")
        assert (outcome.status, get_error_codes(outcome), outcome.retryable) == ("failure", [code], retryable)
        http_server.fault = None
        assert runtime.execute(PAY, request="r1").value == "Paid."
    assert http_server.payment_count == 1


def test_http_500_leaves_the_write_unknown(http_server, remote):
    http_server.fault = lambda handler: handler.send_body(500)
    with duly.Runtime([remote.write("pay")]) as runtime:
        assert runtime.execute(PAY, request="r1").status == "unknown"


def test_refused_discovery_probe_falls_back_to_the_handshake(http_server):
    http_server.unknown_method_status = 403
    with duly.mcp.Server(url=f"http://127.0.0.1:{http_server.server_port}/mcp") as server:
        assert server.call("pay") == "Paid."


@pytest.mark.parametrize("refuses_connection", [False, True])
def test_failure_to_resume_a_response_leaves_the_write_unknown(http_server, remote, refuses_connection):
    def pay_and_disconnect(handler):
        http_server.payment_count += 1
        if refuses_connection:
            http_server.shutdown()
            http_server.socket.close()
        handler.send_body(200, b"id: 1\nretry: 1\ndata:\n\n", "text/event-stream")

    http_server.fault = pay_and_disconnect
    with duly.Runtime([remote.write("pay")]) as runtime:
        assert runtime.execute(PAY, request="r1").status == "unknown"
    assert http_server.payment_count == 1


@pytest.mark.parametrize(
    ("status", "content_type", "encoding", "chunk"),
    [
        (200, "application/json", "identity", MEBIBYTE),
        (200, "application/json", "gzip", gzip.compress(MEBIBYTE)),
        (500, "application/json", "identity", MEBIBYTE),
        (200, "text/event-stream", "identity", b":" + MEBIBYTE + b"\n\n"),
    ],
    ids=["json", "gzip", "error", "comments"],
)
def test_endless_http_response_is_abandoned(http_server, remote, status, content_type, encoding, chunk):
    def send_past_the_limit(handler):
        handler.send_body(status, b"", content_type, encoding)
        for _ in range(2 * MAX_RESPONSE_BYTES // len(MEBIBYTE)):
            handler.wfile.write(chunk)

    http_server.fault = send_past_the_limit
    with duly.Runtime([remote.write("pay")]) as runtime:
        outcome = runtime.execute(PAY, request="r1")
    assert outcome.status == "unknown"
    assert "64 MiB" in outcome.errors[0].message
    http_server.fault = None
    assert remote.call("pay") == "Paid."


@pytest.mark.parametrize(("effect", "status"), [("read", "failure"), ("write", "unknown")])
def test_keep_alive_comments_do_not_extend_the_timeout(http_server, remote, effect, status):
    def send_keep_alives(handler):
        handler.send_body(200, b"", "text/event-stream")
        while not http_server.stopped.wait(0.01):
            handler.wfile.write(b": keep-alive\n\n")

    http_server.fault = send_keep_alives
    with duly.Runtime([getattr(remote, effect)("pay", timeout=0.2)]) as runtime:
        outcome = runtime.execute(PAY, request="r1")
    assert (outcome.status, get_error_codes(outcome)) == (status, ["timeout"])


@pytest.mark.anyio
@pytest.mark.parametrize("fault", ["endless_line", "endless_log"])
async def test_endless_stdio_response_is_abandoned_and_the_server_is_restarted(shop, fault):
    shop.set_faults(refund=fault)
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        result = await call_refund(client)
        assert get_status_and_codes(result) == ["unknown", "server_error"]
        assert "64 MiB" in result.content[0].text
        shop.set_faults()
        await call_refund(client, order_id="o2")
    assert (shop.list_refunds(), len(shop.read_log("starts"))) == ([199], 2)


@pytest.mark.parametrize("defect", MALFORMED_DEFINITIONS)
def test_malformed_tool_is_omitted_by_the_client(shop, defect, caplog):
    shop.set_definitions(photo=MALFORMED_DEFINITIONS[defect])
    with duly.mcp.Server(sys.executable, shop.args) as server:
        assert [tool.name for tool in server.tools()] == [
            "get_order",
            "refund_order",
            "wipe",
            "announce",
            "environment",
        ]
        assert server.call("wipe") == "Done."
        with pytest.raises(ValueError, match="photo: the"):
            server.read("photo")
    assert "photo" in caplog.text


@pytest.mark.anyio
@pytest.mark.parametrize("defect", MALFORMED_DEFINITIONS)
async def test_malformed_tool_is_withheld_by_the_gateway(shop, defect):
    shop.set_definitions(photo=MALFORMED_DEFINITIONS[defect])
    async with shop.connect_gateway(
        REFUND_CONFIG + '[servers.shop.tools.photo]\neffect = "read"', mode="legacy"
    ) as client:
        assert "photo" not in await list_tool_names(client)
        assert get_status_and_codes(await client.call_tool("photo", {})) == ["rejected", "withheld"]
        await call_refund(client)
    assert (shop.list_refunds(), shop.list_calls("photo")) == ([199], [])


@pytest.mark.anyio
@pytest.mark.parametrize("schema", [{"type": "object", "$ref": "#/$defs/Photo"}, {"type": "array"}])
async def test_output_schema_that_would_invalidate_the_tool_list_is_omitted(shop, schema):
    shop.set_definitions(photo={"outputSchema": schema})
    async with shop.connect_gateway('[servers.shop.tools.photo]\neffect = "read"', mode="legacy") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert (tools["photo"].output_schema, len(tools)) == (None, 6)


def test_init_and_check_accept_a_server_with_malformed_tools(shop):
    shop.set_definitions(
        photo=MALFORMED_DEFINITIONS["dangling_reference"], wipe=MALFORMED_DEFINITIONS["schema_is_null"]
    )
    assert invoke_cli("gateway", "init", "--config", shop.config_path, "--", sys.executable, *shop.args).exit_code == 0
    report = json.loads(invoke_cli("gateway", "check", "--json", "--config", shop.config_path).output)
    assert (len(report["tools"]), len(report["mistakes"])) == (4, 2)
    run = subprocess.run(
        [*DULY_COMMAND, "gateway", "--config", shop.config_path], input="", capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
