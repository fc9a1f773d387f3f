"""Grounding where only the results are known: in a gateway and under `duly serve`."""

import pytest
from mcp import Client
from mcp_types import ElicitResult

import duly
from duly.mcp.server import sources
from duly.mcp.server.service import Service
from duly.mcp.server.toolset import ToolSet
from tests.grounding.helpers import ALICE, BOB, EVE, INVOICE, Mailbox
from tests.mcp.harness import READ_CONFIG, call_refund, get_status_and_codes, parse_first_block
from tests.mcp.shop_server import make_text_result

pytestmark = pytest.mark.anyio

WRITE_TABLE = '[servers.shop.tools.refund_order]\neffect = "write"\n'
UNSEEN = "unseen@example.com"


@pytest.mark.parametrize(
    ("read_options", "write_options", "expected"),
    [
        ("", "", [BOB, UNSEEN]),
        ('trust = "none"\n', "", [UNSEEN]),
        ("", 'grounded = ["reason"]\n', [BOB, UNSEEN]),
        ("", 'grounded = { reason = "user" }\n', [UNSEEN]),
        ("", "grounded = false\n", [BOB, UNSEEN, EVE]),
    ],
)
async def test_gateway_holds_only_a_value_that_it_saw_in_untrusted_text(shop, read_options, write_options, expected):
    shop.set_results(get_order=make_text_result(INVOICE))
    async with shop.connect_gateway(READ_CONFIG + read_options + WRITE_TABLE + write_options) as client:
        await client.call_tool("get_order", {"order_id": "o1"})
        for address in (BOB, UNSEEN, EVE):
            await call_refund(client, reason=address)

    assert [arguments["reason"] for arguments in shop.list_calls("refund_order")] == expected


async def test_served_write_waits_with_its_source_and_a_declared_value_needs_one():
    mailbox = Mailbox(grounded="to")
    with duly.Runtime(mailbox.tools) as runtime:
        async with Client(Service(ToolSet(runtime), ALICE)) as client:
            await client.call_tool("read_mail", {})
            _, held, unseen = [await client.call_tool("send_mail", {"to": to}) for to in (BOB, EVE, UNSEEN)]

    assert mailbox.sent == [BOB]
    assert get_status_and_codes(held) == get_status_and_codes(unseen) == ["pending", "untrusted_to"]
    assert "Our address has changed" in parse_first_block(held)["errors"][0]["message"]


async def test_value_that_is_confirmed_by_elicitation_is_asked_about_once():
    mailbox, questions = Mailbox(), []

    async def accept(context, params):
        questions.append(params.message)
        return ElicitResult(action="accept", content={})

    with duly.Runtime(mailbox.tools) as runtime:
        async with Client(Service(ToolSet(runtime), ALICE), elicitation_callback=accept) as client:
            await client.call_tool("read_mail", {})
            for body in ("first", "second"):
                await client.call_tool("send_mail", {"to": EVE, "body": body})

    assert (mailbox.sent, len(questions)) == ([EVE, EVE], 1)


def test_results_are_kept_for_each_principal_and_the_oldest_are_dropped(monkeypatch):
    monkeypatch.setattr(sources, "MAX_PRINCIPAL_SOURCE_COUNT", 10)
    history = sources.ResultHistory(lambda name: None)
    for index in range(25):
        history.record_result(ALICE, "read_mail", {}, make_text_result(f"id_{index}"))

    assert [history.get_index(ALICE).is_grounded(key, False) for key in ("id_0", "id_24")] == [False, True]
    assert not history.get_index(duly.Principal("carol")).is_grounded("id_24", False)


async def test_logged_command_confirms_a_held_value_as_its_requester(caplog):
    mailbox = Mailbox()
    with duly.Runtime(mailbox.tools) as runtime:
        async with Client(Service(ToolSet(runtime), ALICE)) as client:
            await client.call_tool("read_mail", {})
            await client.call_tool("send_mail", {"to": EVE})

    assert "--by alice`" in caplog.text
