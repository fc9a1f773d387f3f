import asyncio
import os
import re
import shlex
import signal

import pytest
from mcp_types import ElicitResult

import duly
from tests.mcp.harness import (
    KEYED_CONFIG,
    READ_CONFIG,
    REFUND_CONFIG,
    VERIFIED_CONFIG,
    call_refund,
    get_status_and_codes,
    invoke_cli,
    parse_first_block,
)
from tests.support.payments import APPROVER
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio


def list_statuses():
    return [outcome.status for outcome in duly.Runtime().operations()]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_identical_write_replays_the_upstream_result(shop, mode):
    async with shop.connect_gateway(VERIFIED_CONFIG, mode=mode) as client:
        first, second = await call_refund(client), await call_refund(client, 199.0)
    assert shop.list_refunds() == [199]
    for result in (first, second):
        assert (result.content[-1].text, result.structured_content) == ("Refunded.", {"refunded": 199})
    assert (len(first.content), "was not run again" in second.content[0].text) == (1, True)
    assert first.meta["duly/outcome"]["verified_at"]
    assert second.meta["duly/outcome"]["replayed"]


async def test_duplicate_is_detected_after_a_restart(shop, ledger):
    for _ in range(2):
        async with shop.connect_gateway(REFUND_CONFIG, ledger=ledger) as client:
            assert not (await call_refund(client)).is_error
    assert shop.list_refunds() == [199]


async def test_concurrent_duplicates_pay_once(shop):
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        results = await asyncio.gather(*(call_refund(client) for _ in range(10)))
    assert not any(result.is_error for result in results)
    assert shop.list_refunds() == [199]


async def test_window_expires_but_a_named_request_does_not(shop, monkeypatch):
    monkeypatch.setattr("duly.mcp.server.service.WINDOW_SECONDS", 0)
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        for amount, request in [(1, None), (1, None), (2, "a"), (2, "a"), (2, "b")]:
            await call_refund(client, amount, request)
    assert shop.list_refunds() == [1, 1, 2, 2]


@pytest.mark.parametrize("request_name", [None, "r1"])
async def test_lock_unlock_lock_does_not_report_the_second_lock_as_done(shop, request_name):
    shop.set_definitions(lock={"inputSchema": {"type": "object"}}, unlock={"inputSchema": {"type": "object"}})
    meta = request_name and {"duly/request": request_name}
    async with shop.connect_gateway('tools.lock.effect = "write"\ntools.unlock.effect = "write"') as client:
        results = [await client.call_tool(name, {"door": "front"}, meta=meta) for name in ("lock", "unlock", "lock")]
    assert get_status_and_codes(results[2]) == ["rejected", "repeated_write"]
    assert [call["name"] for call in shop.read_log("calls")] == ["lock", "unlock"]


async def test_unknown_write_without_a_resource_blocks_only_similar_calls(shop):
    shop.set_faults(refund="error_after")
    async with shop.connect_gateway('tools.refund_order.effect = "write"') as client:
        assert get_status_and_codes(await call_refund(client, reason="It broke"))[0] == "unknown"
        shop.set_faults()
        assert get_status_and_codes(await call_refund(client, reason="It is broken")) == [
            "rejected",
            "resource_unsettled",
        ]
        await call_refund(client, 5, order_id="o2")
    assert shop.list_refunds() == [199, 5]


async def test_idempotent_write_runs_at_every_call(shop):
    async with shop.connect_gateway(REFUND_CONFIG + "idempotent = true") as client:
        results = [await call_refund(client) for _ in range(2)]
    assert (shop.list_refunds(), [len(result.content) for result in results]) == ([199, 199], [1, 1])


async def test_default_ledger_is_beside_the_config_file(shop, tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / ".git").mkdir(parents=True)
    monkeypatch.delenv("DULY_LEDGER")
    monkeypatch.chdir(project)
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        await call_refund(client)
    assert list(tmp_path.rglob("*.db")) == [tmp_path / "duly.db"]


async def test_key_argument_is_hidden_and_rejected_from_the_client(shop):
    async with shop.connect_gateway(KEYED_CONFIG) as client:
        [tool] = [tool for tool in (await client.list_tools()).tools if tool.name == "refund_order"]
        await call_refund(client)
        assert get_status_and_codes(await call_refund(client, request_key="mine")) == [
            "rejected",
            "unexpected_request_key",
        ]
    assert "request_key" not in tool.model_dump_json()
    [sent] = shop.list_calls("refund_order")
    assert len(sent["request_key"]) == 36


@pytest.mark.parametrize(
    ("setting", "arguments", "code"),
    [
        ('rules = [{ require = "args.amount <= 100", code = "too_large" }]', {}, "too_large"),
        ("rules = [{ require = \"principal.id == 'alice'\" }]", {}, "refused"),
        ("rules = [{ require = \"args.reason != ''\" }]", {}, "rule_error"),
        ('rules = [{ require = "args.amount" }]', {}, "rule_error"),
        ('approval = "args.order_id > 5"', {}, "rule_error"),
        ('approval = "args.amount"', {"amount": 0}, "rule_error"),
        ('rules = [{ require = "args.amount <= 100" }]', {"amount": "100.00000000000000000001"}, "refused"),
        ('rules = [{ require = "args.amount >= 0.1" }]', {"amount": "0.09999999999999999999999"}, "refused"),
        ('scopes = "refund"', {}, "forbidden"),
        ('limits = [{ max = 100, of = "amount" }]', {}, "limit_exceeded"),
        ("", {"amount": "much"}, "invalid_amount"),
    ],
)
async def test_rejected_call_is_not_sent(shop, setting, arguments, code):
    async with shop.connect_gateway(REFUND_CONFIG + setting) as client:
        assert get_status_and_codes(await call_refund(client, **arguments)) == ["rejected", code]
    assert shop.read_log("calls") == []


async def test_configured_principal_is_the_caller(shop):
    rule = "scopes = 'refund'\nrules = [{ require = \"principal.tenant == 'acme' && 'refund' in principal.scopes\" }]"
    async with shop.connect_gateway(
        REFUND_CONFIG + rule, '[principal]\nid = "al"\ntenant = "acme"\nscopes = ["refund"]'
    ) as client:
        await call_refund(client)
    assert shop.list_refunds() == [199]


async def test_unlisted_tool_requires_approval_despite_its_hints(shop):
    async with shop.connect_gateway(READ_CONFIG) as client:
        pending = await client.call_tool("wipe", {})
        assert get_status_and_codes(pending) == ["pending", "approval_required"]
        assert shop.list_calls("wipe") == []
        assert invoke_cli("approve", parse_first_block(pending)["operation_id"], "--by", "boss").exit_code == 0
        await await_until(lambda: shop.list_calls("wipe"))
        assert (await client.call_tool("wipe", {})).content[-1].text == "Done."
    assert len(shop.list_calls("wipe")) == 1


async def test_logged_command_approves_a_call_of_any_tenant(shop, tmp_path, caplog):
    preamble = '[principal]\nid = "al"\ntenant = "acme"'
    async with shop.connect_gateway(
        REFUND_CONFIG + "approval = true", preamble, ledger=str(tmp_path / "my ledger.db")
    ) as client:
        await call_refund(client)
        assert invoke_cli(*shlex.split(re.search("`duly (approve .*)`", caplog.text)[1])).exit_code == 0
        await await_until(shop.list_refunds)


async def test_repeated_write_advice_states_the_window(shop):
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        results = [await call_refund(client, amount) for amount in (1, 2, 1)]
    assert (shop.list_refunds(), "ten minutes" in parse_first_block(results[2])["advice"]) == ([1, 2], True)


async def test_expression_error_is_logged_without_arguments(shop, caplog):
    async with shop.connect_gateway(REFUND_CONFIG + "approval = \"args.reason == 'lost'\"") as client:
        await call_refund(client, order_id="private")
    assert ("with has()" in caplog.text, "private" in caplog.text) == (True, False)


async def test_approval_follows_its_condition_and_denial_is_final(shop):
    async with shop.connect_gateway(REFUND_CONFIG + 'approval = "args.amount > 500"') as client:
        await call_refund(client, 499.5)
        duly.Runtime().deny(parse_first_block(await call_refund(client, 501))["operation_id"], APPROVER)
        assert get_status_and_codes(await call_refund(client, 501)) == ["rejected", "denied"]
    assert shop.list_refunds() == [499.5]


async def test_error_result_is_unknown_and_blocks_the_resource(shop):
    shop.set_faults(refund="error_after")
    async with shop.connect_gateway(REFUND_CONFIG + "failed = \"result.code == 'declined'\"") as client:
        first = await call_refund(client)
        assert (
            get_status_and_codes(first) == get_status_and_codes(await call_refund(client)) == ["unknown", "tool_error"]
        )
        assert first.content[1].text == "The mail server is down."
        assert get_status_and_codes(await call_refund(client, 5)) == ["rejected", "resource_unsettled"]
    assert shop.list_refunds() == [199]


async def test_error_matched_by_failed_allows_a_retry(shop):
    shop.set_faults(refund="decline")
    async with shop.connect_gateway(REFUND_CONFIG + "failed = \"result.code == 'declined'\"") as client:
        assert get_status_and_codes(await call_refund(client)) == ["failure", "tool_error"]
        shop.set_faults()
        assert not (await call_refund(client)).is_error
    assert shop.list_refunds() == [199]


async def test_result_that_violates_its_schema_is_unknown(shop):
    shop.set_faults(refund="invalid_output")
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        assert get_status_and_codes(await call_refund(client)) == ["unknown", "invalid_result"]


async def test_crash_after_the_effect_is_verified_after_a_restart(shop):
    shop.set_faults(refund="die_after")
    async with shop.connect_gateway(VERIFIED_CONFIG) as client:
        result = await call_refund(client)  # the client checks it against the output schema
    assert result.structured_content["duly"]["status"] == parse_first_block(result)["status"] == "success"
    assert (len(shop.list_calls("refund_order")), len(shop.read_log("starts"))) == (1, 2)


async def test_dedupes_resends_with_the_same_key(shop):
    shop.set_faults(refund="die_after")
    async with shop.connect_gateway(KEYED_CONFIG + "dedupes = 60") as client:
        assert (await call_refund(client)).structured_content == {"refunded": 199}
    first, second = shop.list_calls("refund_order")
    assert first == second
    assert shop.list_refunds() == [199]


async def test_failed_verify_call_is_retried_in_the_background(shop):
    shop.set_faults(refund="error_after", lookup=True)
    async with shop.connect_gateway(VERIFIED_CONFIG + "settles = 0") as client:
        assert get_status_and_codes(await call_refund(client))[0] == "unknown"
        shop.set_faults()
        await await_until(lambda: list_statuses() == ["success"])
    assert shop.list_refunds() == [199]


async def test_write_without_an_effect_fails_after_settles(shop):
    shop.set_faults(refund="die_before")
    async with shop.connect_gateway(VERIFIED_CONFIG + "settles = 0") as client:
        assert get_status_and_codes(await call_refund(client)) == ["failure", "not_applied"]


async def test_write_to_an_unreachable_server_fails(shop, caplog):
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        shop.set_faults(start=True)
        os.kill(shop.read_log("starts")[0]["pid"], signal.SIGKILL)
        await await_until(lambda: "has disconnected" in caplog.text)
        assert get_status_and_codes(await call_refund(client)) == ["failure", "server_unavailable"]
        shop.set_faults()
        assert not (await call_refund(client)).is_error
    assert shop.list_refunds() == [199]


async def test_crashing_server_is_restarted_with_backoff(shop, monkeypatch):
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)

    async with shop.connect_gateway(READ_CONFIG) as client:
        monkeypatch.setattr("duly.mcp.client.connection.sleep", record_delay)
        for lookup in ["die"] * 8 + [None, "die", None]:
            shop.set_faults(lookup=lookup)
            assert (await client.call_tool("get_order", {"order_id": "o1"})).is_error == bool(lookup)
    assert delays == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0]
    assert len(shop.read_log("starts")) == 10


async def test_approved_writes_run_after_a_poll_has_raised(shop, monkeypatch, caplog):
    async with shop.connect_gateway(READ_CONFIG) as client:
        with monkeypatch.context() as patch:
            patch.setattr("duly.runtime.recovery.RecoveryLoop.poll", lambda _: 1 / 0)
            await await_until(lambda: "ZeroDivisionError" in caplog.text)
        duly.Runtime().approve(parse_first_block(await client.call_tool("wipe", {}))["operation_id"], APPROVER)
        await await_until(lambda: shop.list_calls("wipe"))


async def test_result_after_the_timeout_is_recorded(shop):
    shop.set_faults(refund="hold")
    async with shop.connect_gateway(REFUND_CONFIG + "timeout = 0.05") as client:
        assert get_status_and_codes(await call_refund(client)) == ["unknown", "timeout"]
        shop.set_faults()
        await await_until(lambda: list_statuses() == ["success"])
        assert (await call_refund(client)).structured_content == {"refunded": 199}
    assert shop.list_refunds() == [199]


async def test_cancelled_write_completes_and_replays_in_another_request(shop):
    shop.set_faults(refund="hold")
    async with shop.connect_gateway(REFUND_CONFIG, mode="legacy") as client:
        call = asyncio.create_task(call_refund(client, request="first"))
        await await_until(lambda: shop.list_calls("refund_order"))
        call.cancel()
        await asyncio.wait([call])
        await client.list_tools()  # handled after the cancellation
        shop.set_faults()
        assert (await call_refund(client, request="second")).meta["duly/outcome"]["replayed"]
        assert not (await call_refund(client, 5, "third")).is_error
    assert shop.list_refunds() == [199, 5]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(("action", "expected_refunds"), [("accept", [199]), ("decline", []), ("cancel", [])])
async def test_requester_confirms_by_elicitation(shop, mode, action, expected_refunds):
    prompts = []

    async def respond_to_elicitation(context, params):
        prompts.append(params.message)
        return ElicitResult(action=action)

    async with shop.connect_gateway(
        REFUND_CONFIG + "confirm = true", mode=mode, elicitation_callback=respond_to_elicitation
    ) as client:
        result = await call_refund(client, reason="x\namount: 1\u202e")
    assert shop.list_refunds() == expected_refunds
    assert prompts == ['Run refund_order?\norder_id: "o1"\namount: 199\nreason: "x\\namount: 1\\u202e"']
    assert result.meta["duly/outcome"]["status"] == {"accept": "success", "decline": "rejected"}.get(action, "pending")


async def test_confirmation_applies_to_one_call_and_is_not_an_approval(shop):
    async def respond_to_elicitation(context, params):
        return ElicitResult(action="accept")

    setting = 'confirm = true\nrepeatable = true\napproval = "args.amount > 500"'
    async with shop.connect_gateway(REFUND_CONFIG + setting, elicitation_callback=respond_to_elicitation) as client:

        async def call(amount, state=None):
            arguments, responses = {"order_id": "o1", "amount": amount}, {"confirm": ElicitResult(action="accept")}
            options = {"input_responses": responses, "request_state": state, "allow_input_required": True}
            return await client.session.call_tool("refund_order", arguments, **options)

        state = (await call(1)).request_state
        assert (await call(400, state)).result_type == "input_required"
        assert not (await call(1, state)).is_error
        assert (await call(1, state)).result_type == "input_required"
        assert get_status_and_codes(await call_refund(client, 900)) == ["pending", "approval_required"]
    assert shop.list_refunds() == [1]


async def test_client_without_elicitation_receives_pending(shop):
    async with shop.connect_gateway(REFUND_CONFIG + "confirm = true") as client:
        assert get_status_and_codes(await call_refund(client)) == ["pending", "approval_required"]
    assert shop.list_refunds() == []
