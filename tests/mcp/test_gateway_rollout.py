"""Observe mode, backtests and notifications in the gateway's file."""

import asyncio
import json
import sys

import pytest

import duly
from tests.mcp.harness import REFUND_CONFIG, call_refund, connect_gateway, get_status_and_codes, invoke_cli
from tests.support.polling import await_until
from tests.support.receivers import WebhookReceiver

pytestmark = pytest.mark.anyio


def list_decision_codes():
    with duly.Runtime() as runtime:
        return [(outcome.errors[0].code if outcome.errors else "replay") for outcome in runtime.list_decisions()]


async def test_observing_gateway_changes_no_call_or_result_and_its_ledger_can_be_backtested(shop):
    path, error = shop.config_path, {"isError": True, "content": [{"type": "text", "text": "No such order."}]}
    await asyncio.to_thread(invoke_cli, "gateway", "init", "--observe", "-c", path, "--", sys.executable, *shop.args)
    async with connect_gateway(path) as client:
        results = [await call_refund(client) for _ in range(2)]
        shop.set_results(refund_order=error)
        failed = await call_refund(client, 5)

    assert [call["amount"] for call in shop.list_calls("refund_order")] == [199, 199, 5]
    assert [[block.text for block in result.content] for result in results] == [["Refunded."]] * 2
    assert (failed.is_error, [block.text for block in failed.content]) == (True, ["No such order."])
    assert list_decision_codes() == ["approval_required", "replay", "approval_required"]

    result = await asyncio.to_thread(invoke_cli, "backtest", "--config", path, "--json")
    assert [json.loads(line).get("after") for line in result.stdout.splitlines()] == ["hold", "replay", "hold", None]
    assert len(shop.list_calls("refund_order")) == 3


async def test_observed_rule_is_logged_and_a_pending_call_is_notified(shop):
    receiver = WebhookReceiver().start()
    settings = (
        'rules = [{ require = "args.amount < 100", code = "high", observe = true }]\napproval = "args.amount > 500"\n'
    )
    try:
        async with shop.connect_gateway(REFUND_CONFIG + settings, f'notify = "{receiver.url}"') as client:
            await call_refund(client)
            assert get_status_and_codes(await call_refund(client, 600)) == ["pending", "approval_required"]
            await await_until(lambda: receiver.accepted)
    finally:
        receiver.stop()

    assert (shop.list_refunds(), list_decision_codes()) == ([199], ["high", "high"])
    assert receiver.list_payloads()[0]["data"]["arguments"]["amount"] == 600
