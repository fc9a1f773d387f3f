"""Accepted writes over MCP: from a gateway's file, and from a served runtime."""

import json

import pytest

import duly
from duly.mcp.server.toolset import ToolSet
from tests.mcp.harness import KEYED_CONFIG, call_refund, invoke_cli
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio

ACCEPTED_CONFIG = KEYED_CONFIG + """accepted = { when = "args.amount > 10", reference = "'re_' + args.order_id" }\n"""


async def test_gateway_reports_accepted_until_the_command_settles_it(shop):
    async with shop.connect_gateway(ACCEPTED_CONFIG) as client:
        assert (await call_refund(client, 5)).meta["duly/outcome"]["status"] == "success"
        for _ in range(2):
            result = await call_refund(client)
            assert (result.is_error, result.meta["duly/outcome"]["status"]) == (False, "accepted")
            assert ("may still fail" in result.content[-2].text, result.content[-1].text) == (True, "Refunded.")
        assert shop.list_refunds() == [5, 199]

        reported = invoke_cli("report", "re_o1", "--not-applied", "--evidence", '{"event": 7}', "--json")
        assert (reported.exit_code, json.loads(reported.stdout)["evidence"]) == (0, {"event": 7})
        await call_refund(client)
        assert shop.list_refunds() == [5, 199, 199]
    assert [invoke_cli("report", "re_o1", flag).exit_code for flag in ("--applied", "--not-applied")] == [0, 1]
    assert "No write has this reference yet" in invoke_cli("report", "re_2", "--applied").stderr


@pytest.mark.parametrize(("failed", "expected"), [("false", "success"), ("key in result.refund_keys", "failure")])
async def test_gateway_verifies_an_accepted_write_in_the_background(shop, failed, expected):
    verify = (
        'verify = { call = "get_order", arguments = { order_id = "args.order_id" }, '
        f'expect = "key in result.refund_keys", failed = "{failed}" }}\n'
    )
    async with shop.connect_gateway(ACCEPTED_CONFIG + verify) as client:
        assert (await call_refund(client)).meta["duly/outcome"]["status"] == "accepted"
        with duly.Runtime() as runtime:
            await await_until(lambda: list(runtime.operations(expected)))
    assert shop.list_refunds() == [199]


def test_served_result_has_the_value_and_is_not_an_error():
    @duly.write
    def refund(amount: int) -> duly.Accepted[int]:
        return duly.Accepted(amount, reference="re_1")

    with duly.Runtime([refund]) as runtime:
        outcome = runtime.execute(duly.Proposal("refund", {"amount": 5}), request="r1")
        result = ToolSet(runtime).build_result(outcome, None)
    content = result["structuredContent"]
    assert (result["isError"], content["status"], content["value"]) == (False, "accepted", 5)
