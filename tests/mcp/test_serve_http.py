"""One `duly serve` over HTTP, with tokens; and the gateway with it as an upstream."""

import asyncio
import json
import os
import time
from contextlib import AsyncExitStack
from decimal import Decimal
from types import SimpleNamespace

import httpx2
import jwt
import pytest

import duly
from tests.mcp.harness import (
    DULY_COMMAND,
    TESTS_DIRECTORY,
    call_refund,
    connect_gateway,
    connect_with_token,
    get_status_and_codes,
    invoke_cli,
    list_tool_names,
    run_typescript_client,
    start_http_server,
)
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio

ACME, GLOBEX, READER, SECRET = (name * 8 for name in ("acme", "globex", "reader", "secret"))
AUTH = f"""
[auth]
origins = "https://app.example"
tokens = [
    {{ token = "${{ACME_TOKEN}}", id = "al", tenant = "acme", scopes = "refund" }},
    {{ token = "{GLOBEX}", id = "al", tenant = "globex", scopes = "refund" }},
    {{ token = "{READER}", id = "reader" }},
]
jwt = {{ issuer = "https://id.example", audience = "https://shop.example/mcp", secret = "{SECRET}" }}
"""
INITIALIZE_PARAMS = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}
INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": INITIALIZE_PARAMS}


def start_served_app(directory, port=0):
    (directory / "auth.toml").write_text(AUTH)
    command = [*DULY_COMMAND, "serve", "--app", "served_app:runtime", "--auth", "auth.toml", "--ledger", "served.db"]
    path = os.pathsep.join([str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH", "")])
    return start_http_server(
        [*command, f"--port={port}"], cwd=directory, env=os.environ | {"PYTHONPATH": path, "ACME_TOKEN": ACME}
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    with start_served_app(directory) as url:
        yield SimpleNamespace(
            url=url, directory=directory, read_refunds=lambda order: (directory / f"refund_{order}").read_text()
        )


def send_post(served, token=ACME, headers=(), **options):
    default_headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    default_headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.post(
        served.url, headers=default_headers | dict(headers), timeout=60, **options or {"json": INITIALIZE}
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tenants_are_isolated(served, mode):
    outcomes = []
    for token in (ACME, GLOBEX, ACME):
        async with connect_with_token(served.url, token, mode=mode) as client:
            outcomes.append(
                (await call_refund(client, request="same", order_id=mode)).structured_content["operation_id"]
            )
    assert outcomes[0] == outcomes[2] != outcomes[1]
    assert served.read_refunds(mode) == "acme/al 199\nglobex/al 199\n"


async def test_tool_is_hidden_and_forbidden_without_its_scope(served):
    async with connect_with_token(served.url, READER) as client:
        assert await list_tool_names(client) == ["count_refunds", "close_account"]
        assert get_status_and_codes(await call_refund(client, order_id="forbidden")) == ["rejected", "forbidden"]
    assert not (served.directory / "started_forbidden").exists()


async def test_jwt_identifies_the_caller(served):
    claims = {"iss": "https://id.example", "aud": "https://shop.example/mcp", "exp": time.time() + 600}
    async with connect_with_token(
        served.url, jwt.encode(claims | {"sub": "bo", "scope": "read refund"}, jwt.Key.load(SECRET, "HS256"))
    ) as client:
        await call_refund(client, order_id="jwt")
    assert served.read_refunds("jwt") == "default/bo 199\n"
    metadata = send_post(served, None).headers["www-authenticate"].split('"')[3]
    assert httpx2.get(metadata).json()["authorization_servers"] == ["https://id.example"]


async def test_write_completes_after_a_disconnect(served):
    (served.directory / "hold_gone").touch()
    async with connect_with_token(served.url, ACME) as client:
        call = asyncio.create_task(call_refund(client, order_id="gone"))
        await await_until((served.directory / "started_gone").exists)
        call.cancel()
    async with connect_with_token(served.url, ACME) as client:
        (served.directory / "hold_gone").unlink()
        assert (await call_refund(client, order_id="gone")).structured_content["value"]["amount"] == "199"
    assert served.read_refunds("gone") == "acme/al 199\n"


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (ACME, {}, 200),
        (ACME, {"Origin": "https://app.example"}, 200),
        (None, {}, 401),
        (ACME[:-1], {}, 401),
        (ACME, {"Origin": "https://evil.example"}, 403),
        (ACME, {"Origin": "null"}, 403),
        (ACME, {"Host": "evil.example"}, 421),
        (ACME, {"Host": "localhost.evil.example"}, 421),
    ],
)
def test_token_host_and_origin_are_checked(served, token, headers, status):
    assert send_post(served, token, headers).status_code == status


@pytest.mark.parametrize("chunked", [False, True])
def test_oversized_body_is_refused(served, chunked):
    body = json.dumps(INITIALIZE).encode() + b" " * (4 << 20)
    assert send_post(served, content=iter([body]) if chunked else body).status_code == 413


def test_session_is_restricted_to_its_principal(served):
    session = {"Mcp-Session-Id": send_post(served).headers["mcp-session-id"]}
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    assert [send_post(served, token, session, json=ping).status_code for token in (GLOBEX, ACME)] == [404, 200]


def test_long_number_keeps_its_precision(served):
    meta = '{"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}'
    arguments = '{"order_id": "exact", "amount": 1.00000000000000000001}'
    params = f'{{"name": "refund_order", "arguments": {arguments}, "_meta": {meta}}}'
    headers = {"Mcp-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "refund_order"}
    send_post(
        served, ACME, headers, content=f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}'
    )
    assert served.read_refunds("exact") == "acme/al 1.00000000000000000001\n"


def test_typescript_client_calls_and_confirms(served, reference_directory):
    calls = [("refund_order", {"order_id": "ts", "amount": 5}), ("close_account", {"account": "ts"}), ("absent", {})]
    results = run_typescript_client(reference_directory, calls, served.url, f"Bearer {ACME}")
    assert [result["structuredContent"]["status"] for result in results] == ["success", "success", "rejected"]
    assert (served.directory / "closed_ts").exists()


def test_number_that_http_would_round_is_not_sent(served):
    with duly.mcp.Server(url=served.url, headers={"Authorization": f"Bearer {ACME}"}) as server:
        call = duly.Proposal("refund_order", {"order_id": "long", "amount": Decimal("1.00000000000000000001")})
        outcome = duly.Runtime([server.write("refund_order")]).execute(call, request="r")
    assert (outcome.status, outcome.errors[0].code) == ("failure", "too_precise")
    assert not (served.directory / "started_long").exists()


async def test_gateway_authenticates_tokens_and_does_not_forward_them(served, tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", ACME)
    server = f'[servers.shop]\nurl = "{served.url}"\nheaders.Authorization = "Bearer {GLOBEX}"\n'
    tool = """tools.refund_order = { scopes = "refund", approval = "principal.tenant != 'acme'" }"""
    (tmp_path / "gateway.toml").write_text(AUTH + server + tool)
    outcomes = []
    with start_http_server([*DULY_COMMAND, "gateway", "--port", "0"], cwd=tmp_path) as url:
        gateway = SimpleNamespace(url=url)
        assert send_post(gateway, None).status_code == 401
        for token in (ACME, GLOBEX, READER):
            async with connect_with_token(gateway.url, token) as client:
                outcomes.append((await call_refund(client, order_id="relayed")).meta["duly/outcome"]["status"])
    assert outcomes == ["success", "pending", "rejected"]
    assert served.read_refunds("relayed") == "globex/al 199\n"  # by the file's token, though acme's is good there too


async def test_gateway_reconnects_to_a_restarted_http_server(tmp_path):
    config = tmp_path / "gateway.toml"
    async with AsyncExitStack() as stack:
        with start_served_app(tmp_path) as url:
            server = f'[servers.shop]\nurl = "{url}"\nheaders.Authorization = "Bearer {GLOBEX}"\n'
            config.write_text(server + 'tools.refund_order.effect = "write"')
            client = await stack.enter_async_context(connect_gateway(config))
            await call_refund(client, 1)
        assert get_status_and_codes(await call_refund(client, 2)) == ["failure", "server_unavailable"]
        with start_served_app(tmp_path, httpx2.URL(url).port):
            await call_refund(client, 2)
    assert (tmp_path / "refund_o1").read_text() == "globex/al 1\nglobex/al 2\n"


def test_public_address_requires_authentication(shop):
    for command in (["serve", "--app", "absent:runtime"], ["gateway", "--config", shop.write_config()]):
        result = invoke_cli(*command, "--host", "0.0.0.0", "--port", "0")
        assert (result.exit_code, "[auth]" in result.output) == (2, True)
    assert shop.read_log("starts") == []


def test_connection_error_reports_http_401(served):
    with pytest.raises(ConnectionError, match="answered HTTP 401"), duly.mcp.Server(url=served.url):
        pass
