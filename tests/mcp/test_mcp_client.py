"""Another server's tools in a Runtime and an Agent."""

import asyncio
import os
import sys
from decimal import Decimal

import pytest

import duly
from duly.testing import ScriptedModel

REFUND_CALL = duly.Proposal("refund_order", {"order_id": "o1", "amount": 199})


@pytest.fixture
def server(shop):
    with duly.mcp.Server(sys.executable, shop.args) as server:
        yield server


def test_undeclared_tool_is_a_write_that_requires_approval(shop, server):
    runtime = duly.Runtime(server.tools())
    pending = runtime.execute(duly.Proposal("wipe"), request="r")
    assert (pending.status, shop.list_calls("wipe")) == ("pending", [])
    assert runtime.approve(pending.operation_id, duly.Principal("boss", scopes="approve")).value == "Done."


@pytest.mark.parametrize("is_async", [False, True])
def test_declared_tool_accepts_options_and_hooks(shop, server, is_async):
    refund_order = server.write("refund_order", resource="order:{order_id}", key_argument="request_key")

    @refund_order.rule
    def check_amount(amount):
        if amount > 500:
            raise duly.Refuse("too_large")

    @refund_order.verify
    def find_refund(order_id, ctx):
        return ctx.key in server.call("get_order", order_id=order_id)["refund_keys"]

    shop.set_faults(refund="die_after")
    runtime, calls = (
        duly.Runtime(server.tools()),
        [REFUND_CALL, REFUND_CALL, duly.Proposal("refund_order", REFUND_CALL.arguments | {"amount": 501})],
    )
    outcomes = (
        asyncio.run(runtime.aexecute_all(calls, request="r")) if is_async else runtime.execute_all(calls, request="r")
    )
    assert [outcome.status for outcome in outcomes] == ["success", "success", "rejected"]
    assert len(shop.list_calls("refund_order")) == 1


def test_failed_call_in_verify_leaves_the_write_unknown(shop, server):
    server.write("refund_order").verify(lambda order_id: server.call("get_order", order_id=order_id))
    shop.set_faults(refund="error_after", lookup=True)
    outcome = duly.Runtime(server.tools()).execute(REFUND_CALL, request="r")
    assert (outcome.status, shop.list_refunds()) == ("unknown", [199])
    assert "The mail server is down." in outcome.errors[0].message


def test_error_matched_by_failed_is_a_failure(shop, server):
    shop.set_faults(refund="decline")
    refund_order = server.write("refund_order", failed=lambda result: result["code"] == "declined")
    assert duly.Runtime([refund_order]).execute(REFUND_CALL, request="r").status == "failure"


def test_agent_calls_an_upstream_read(shop, server):
    model = ScriptedModel([duly.Proposal("get_order", {"order_id": "o1"}), "No refunds."])
    run = duly.Agent(model, tools=[server.read("get_order")]).run("Was o1 refunded?")
    assert (run.status, shop.list_calls("get_order")) == ("done", [{"order_id": "o1"}])
    assert "refund_keys" in str(run.messages)


def test_long_decimal_reaches_a_stdio_server_as_a_number(shop, server):
    server.call("refund_order", order_id="o1", amount=Decimal("1.50000000000000000001"))
    assert shop.list_refunds() == [1.5]


def test_invalid_declarations_raise_specific_errors(server):
    with pytest.raises(LookupError, match="Did you mean `get_order`"):
        server.read("get_ordr")
    with pytest.raises(ValueError, match="`dedupes` requires `key_argument`"):
        server.write("refund_order", dedupes=60)
    with pytest.raises(TypeError, match="only the executable"):
        duly.mcp.Server(["python", "server.py"])
    with pytest.raises(ConnectionError, match="No such file"):
        duly.mcp.Server("no-such-program").tools()


@pytest.mark.anyio
async def test_context_manager_stops_the_server(shop):
    async with duly.mcp.Server(sys.executable, shop.args, prefix="shop_") as server:
        assert server.read("photo").name == "shop_photo"
        assert (await server.acall("photo"))[0]["type"] == "image"
    with pytest.raises(ProcessLookupError):
        os.kill(shop.read_log("starts")[0]["pid"], 0)
