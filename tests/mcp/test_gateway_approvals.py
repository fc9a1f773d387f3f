"""Previews, quorums, shared limits and top-level rules in a gateway's file."""

import pytest
from mcp_types import ElicitResult

from tests.mcp.harness import REFUND_CONFIG, call_refund, get_status_and_codes, invoke_cli, parse_first_block
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio

PREVIEW = """preview = { call = "get_order", arguments = { order_id = "args.order_id" }, show = "{'refunds': size(result.refund_keys), 'amount': args.amount}" }\n"""  # noqa: E501


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_elicitation_shows_the_preview_as_text(shop, mode):
    prompts = []

    async def accept(context, params):
        prompts.append(params.message)
        return ElicitResult(action="accept")

    settings = REFUND_CONFIG + """confirm = "args.amount > 100"\npreview = "'Reason: ' + args.reason"\n"""
    async with shop.connect_gateway(settings, mode=mode, elicitation_callback=accept) as client:
        await call_refund(client, 5)
        await call_refund(client, reason="x\namount: 1\x1b")
    assert shop.list_refunds() == [5, 199]
    assert [prompt.partition("\n\n")[2] for prompt in prompts] == ["Preview:\n> Reason: x\n> amount: 1\\x1b"]


async def test_quorum_from_the_command_line_and_a_stale_preview(shop):
    settings = REFUND_CONFIG + PREVIEW + 'approval = { when = "args.amount > 100", scopes = "finance", count = 2 }'
    async with shop.connect_gateway(settings) as client:
        first, second = [parse_first_block(await call_refund(client, amount)) for amount in (200, 300)]
        assert first["preview"] == {"amount": 200, "refunds": 0}

        def approve(summary, name, *options):
            return invoke_cli("approve", summary["operation_id"], "--by", name, *options).output

        def show(summary):
            return invoke_cli("show", summary["operation_id"]).output

        assert "ann lacks the scope `finance`" in approve(first, "ann")
        assert "1 of 2" in approve(first, "ann", "--scope", "finance")
        assert "preview       │ amount: 200\n                │ refunds: 0\n  approved by   ann\n" in show(first)
        assert shop.list_refunds() == []
        approve(first, "bo", "--scope", "finance")
        await await_until(shop.list_refunds)
        for name in ("ann", "bo"):
            approve(second, name, "--scope", "finance")
        await await_until(lambda: "stale_approval" in show(second))
    assert shop.list_refunds() == [200]


async def test_named_request_supersedes_a_confirmation(shop):
    async with shop.connect_gateway(REFUND_CONFIG + 'confirm = "args.amount > 100"') as client:
        await call_refund(client, 900, "r1")
        await call_refund(client, 90, "r2")
        assert get_status_and_codes(await call_refund(client, 900, "r1")) == ["rejected", "superseded"]
    assert shop.list_refunds() == [90]


async def test_shared_limit_and_top_level_rule(shop):
    limit = 'name = "payouts", max = 100, per = "tenant"'
    settings = REFUND_CONFIG + (
        f'limits = {{ {limit}, of = "amount", then = {{ scopes = "finance" }} }}\n'
        f'[servers.shop.tools.wipe]\neffect = "write"\nlimits = {{ {limit}, of = {{ expression = "30 * 2" }} }}'
    )
    rules = """[[rules]]\nrequire = "args.amount != 13 && tool == 'refund_order'"\ncode = "unlucky"\n"""
    async with shop.connect_gateway(settings, rules) as client:
        assert not (await client.call_tool("wipe", {})).is_error
        assert get_status_and_codes(await call_refund(client, 13)) == ["rejected", "unlucky"]
        assert "`finance`" in parse_first_block(await call_refund(client, 41))["errors"][0]["message"]
        await call_refund(client, 40)
    assert shop.list_refunds() == [40]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("approval = { count = 0 }", "refund_order.approval[0].count: This must be greater than or equal to 1"),
        ("approval = { scope = 'a' }", "Did you mean `scopes`"),
        ("confirm = 5", "refund_order.confirm: This must be a CEL expression"),
        ("preview = { call = 'refund_order' }", "The `preview` of refund_order calls refund_order, which is a write"),
        ("limits = { max = 1, then = 'ask' }", "limits[0].then: This must be 'reject' or 'approval'"),
        ("limits = { max = 1, name = 'a' }\n[servers.shop.tools.wipe]\nlimits = { max = 2, name = 'a' }", "in `max`"),
        ("[[rules]]\nrequire = 'args.ammount < 5'", "No tool has the argument `ammount`. Did you mean `amount`"),
    ],
)
def test_invalid_setting_is_named(shop, settings, message):
    result = invoke_cli("gateway", "check", "-c", shop.write_config(REFUND_CONFIG + settings))
    assert result.exit_code
    assert message in result.output
