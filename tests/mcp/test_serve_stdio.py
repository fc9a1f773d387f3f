"""`duly serve` and `duly gateway` as processes, over stdio."""

import json
import os
import select
import signal
import subprocess
from contextlib import contextmanager

import pytest
from mcp import Client, StdioServerParameters
from mcp_types import ElicitResult

import duly
from duly.mcp.jsonrpc import MAX_REQUEST_BYTES
from duly.mcp.server.toolset import REPLAY_NOTE
from tests.mcp.harness import (
    DULY_COMMAND,
    READ_CONFIG,
    REFUND_CONFIG,
    TESTS_DIRECTORY,
    VERIFIED_CONFIG,
    call_refund,
    get_status_and_codes,
)
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio

SERVE_COMMAND = [*DULY_COMMAND, "serve", "--app", "served_app:runtime", "--principal", "al", "--scope", "refund"]
META = '{"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}'


@pytest.fixture(autouse=True)
def use_app_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)


def format_refund_request(amount, request_id=1):
    params = f'{{"name": "refund_order", "arguments": {{"order_id": "o1", "amount": {amount}}}, "_meta": {META}}}'
    return f'{{"jsonrpc": "2.0", "id": {request_id}, "method": "tools/call", "params": {params}}}\n'


@contextmanager
def start_with_input(command, lines):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdin.write(lines)
            process.stdin.flush()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tools_are_served_with_hints_and_structured_outcomes(tmp_path, mode):
    async def accept_elicitation(context, params):
        return ElicitResult(action="accept")

    command = StdioServerParameters(command=SERVE_COMMAND[0], args=SERVE_COMMAND[1:], env=dict(os.environ))
    async with Client(command, mode=mode, elicitation_callback=accept_elicitation) as client:
        count, pay, _ = (await client.list_tools()).tools
        assert (count.annotations.read_only_hint, pay.annotations.read_only_hint) == (True, False)
        assert list(pay.input_schema["properties"]) == ["order_id", "amount"]
        assert "Refund" in json.dumps(pay.output_schema)
        assert (await client.call_tool("count_refunds")).structured_content == {"status": "success", "value": 0}
        first, replay = await call_refund(client, 19.9), await call_refund(client, "19.90")
        assert first.structured_content["value"] == {"order_id": "o1", "amount": "19.9"}
        assert replay.structured_content == first.structured_content | {"replayed": True, "note": REPLAY_NOTE}
        assert "was not run again" in replay.content[0].text
        assert get_status_and_codes(await call_refund(client, True)) == ["rejected", "invalid_amount"]
        assert not (await client.call_tool("close_account", {"account": "a1"})).is_error
    assert (tmp_path / "refund_o1").read_text() == "default/al 19.9\n"
    assert (tmp_path / "closed_a1").exists()


def test_invalid_lines_get_errors_and_numbers_keep_their_precision(tmp_path):
    lines = "nonsense\n\n[]\n" + format_refund_request("NaN", 2) + format_refund_request("0.12345678901234567890123", 3)
    with start_with_input(SERVE_COMMAND, lines) as process:
        responses = [json.loads(process.stdout.readline()) for _ in range(4)]
        process.stdin.close()
        assert process.wait() == 0
    codes = [(response["id"], response.get("error", {}).get("code")) for response in responses]
    assert codes == [(None, -32700), (None, -32600), (2, -32700), (3, None)]
    assert (tmp_path / "refund_o1").read_text() == "default/al 0.12345678901234567890123\n"


def test_oversized_request_is_refused_and_the_next_one_runs(tmp_path):
    padding = " " * MAX_REQUEST_BYTES
    id_first = format_refund_request(f"1{padding}", 7)
    id_last = format_refund_request(f"2{padding}").replace('"id": 1, ', "").removesuffix("}\n") + ', "id": "last"}\n'
    with start_with_input(SERVE_COMMAND, id_first + id_last + format_refund_request(3, 9)) as process:
        responses = [json.loads(process.stdout.readline()) for _ in range(3)]
    assert [(response["id"], "16 MiB" in str(response)) for response in responses] == [
        (7, True),
        ("last", True),
        (9, False),
    ]
    assert (tmp_path / "refund_o1").read_text() == "default/al 3\n"


async def test_running_write_completes_after_sigterm(shop):
    shop.set_faults(refund="hold")
    with start_with_input(
        [*DULY_COMMAND, "gateway", "--config", shop.write_config(REFUND_CONFIG)], format_refund_request(199)
    ) as process:
        await await_until(lambda: shop.list_calls("refund_order"))
        process.send_signal(signal.SIGTERM)

        def ignores_ping():
            process.stdin.write('{"jsonrpc": "2.0", "id": 2, "method": "ping"}\n')
            process.stdin.flush()
            return not (select.select([process.stdout], [], [], 0.2)[0] and process.stdout.readline())

        await await_until(ignores_ping)  # the gateway has handled the signal
        process.stdin.close()
        shop.set_faults()
        assert process.wait() == 0
    assert [outcome.status for outcome in duly.Runtime().operations()] == ["success"]
    with pytest.raises(ProcessLookupError):
        os.kill(shop.read_log("starts")[0]["pid"], 0)


async def test_write_of_a_killed_gateway_is_reconciled_by_the_next(shop):
    shop.set_faults(refund="hold_after")
    with start_with_input(
        [*DULY_COMMAND, "gateway", "--config", shop.write_config(VERIFIED_CONFIG, "lease = 0.5")],
        format_refund_request(199),
    ):
        await await_until(shop.list_refunds)
    shop.set_faults()
    async with shop.connect_gateway(VERIFIED_CONFIG) as client:
        await await_until(lambda: shop.list_calls("get_order"))
        assert not (await call_refund(client, request="another")).is_error
    assert len(shop.list_calls("refund_order")) == 1


async def test_server_that_exits_at_discovery_is_restarted_with_the_handshake(shop):
    shop.set_faults(strict=True)
    async with shop.connect_gateway(READ_CONFIG) as client:
        assert not (await client.call_tool("get_order", {"order_id": "o1"})).is_error
