"""Equivalent arguments count as one call, and the server receives the original arguments."""

import sys

import pytest

import duly
from duly.testing import ScriptedModel
from tests.mcp.harness import (
    READ_CONFIG,
    REFUND_CONFIG,
    call_refund,
    get_status_and_codes,
    invoke_cli,
    parse_first_block,
)
from tests.mcp.shop_server import NUMBER, STRING, make_object_schema
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio

OPTIONAL = {"anyOf": [STRING, {"type": "null"}], "default": None}
CARD = make_object_schema(["kind"], kind={"const": "card"}, brand=STRING | {"default": "visa"})
CASH = make_object_schema(["kind"], kind={"const": "cash"}, brand=STRING | {"default": "none"})
SCHEMA = make_object_schema(
    ["order_id", "amount"],
    order_id=STRING,
    amount=NUMBER,
    currency=STRING | {"default": "USD"},
    note=OPTIONAL,
    fee={"anyOf": [NUMBER, STRING]},
    invalid_default=NUMBER | {"default": "none"},
    to={"$ref": "#/$defs/Address"},
    by={"type": "array", "items": {"oneOf": [CARD, CASH]}},
    tree={"$ref": "#/$defs/Tree", "default": {}},
    labels=make_object_schema(known=STRING) | {"additionalProperties": True},
    anything=make_object_schema(),
) | {
    "$defs": {
        "Address": make_object_schema(city=STRING, zip=OPTIONAL),
        "Tree": make_object_schema(left={"$ref": "#/$defs/Tree", "default": {}}),
    }
}


@pytest.fixture(autouse=True)
def install_schema_with_defaults(shop):
    shop.set_definitions(refund_order={"inputSchema": SCHEMA})


async def test_explicit_default_is_a_duplicate_and_defaults_are_not_sent(shop):
    first = {"to": {"city": "Oslo"}, "by": [{"kind": "card"}]}
    equivalent = [{"currency": "USD"}, {"note": None}, {"to": {"city": "Oslo", "zip": None}}]
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        for overrides in [{}, *equivalent, {"by": [{"kind": "card", "brand": "visa"}]}]:
            assert not (await call_refund(client, **first | overrides)).is_error
        await call_refund(client, currency="EUR", note=None)
    required = {"order_id": "o1", "amount": 199}
    assert shop.list_calls("refund_order") == [required | first, required | {"currency": "EUR", "note": None}]


async def test_decimal_string_and_number_are_duplicates(shop):
    async with shop.connect_gateway(REFUND_CONFIG + 'approval = "args.fee > 5"') as client:
        for fee in ("1.50", 1.5, "1.5"):
            assert not (await call_refund(client, fee=fee)).is_error
        assert get_status_and_codes(await call_refund(client, fee="6")) == ["pending", "approval_required"]
    assert [sent["fee"] for sent in shop.list_calls("refund_order")] == ["1.50"]


async def test_rules_and_limits_receive_defaults(shop):
    rule = "rules = [{ require = \"args.currency == 'USD' && !has(args.note) && !has(args.invalid_default)\" }]\n"
    async with shop.connect_gateway(
        REFUND_CONFIG + rule + 'limits = [{ max = 300, of = "amount", by = "currency" }]'
    ) as client:
        await call_refund(client, note=None)
        assert get_status_and_codes(await call_refund(client, 198, currency="USD")) == ["rejected", "limit_exceeded"]
    assert shop.list_refunds() == [199]


async def test_approved_call_sends_the_original_arguments(shop):
    shop.set_definitions(
        refund_order={
            "inputSchema": make_object_schema(order_id=STRING, amount=NUMBER, note=OPTIONAL, tip={"default": 0})
        }
    )
    async with shop.connect_gateway(REFUND_CONFIG + "approval = true") as client:
        invoke_cli("approve", parse_first_block(await call_refund(client, note=None))["operation_id"], "--by", "boss")
        await await_until(shop.list_refunds)
    assert shop.list_calls("refund_order") == [{"order_id": "o1", "amount": 199, "note": None}]


def test_agent_passes_defaults_to_hooks_but_not_to_the_server(shop):
    arguments, seen_currencies = {"order_id": "o1", "amount": 199}, []
    calls = [
        duly.Proposal("refund_order", arguments | overrides) for overrides in ({}, {"currency": "USD"}, {"again": True})
    ]
    with duly.mcp.Server(sys.executable, shop.args) as server:
        tool = server.write("refund_order")
        tool.rule(lambda currency: seen_currencies.append(currency))
        duly.Agent(ScriptedModel([*calls, "Done."]), tools=[tool]).run("Refund o1")
    assert (shop.list_calls("refund_order"), seen_currencies) == ([arguments], ["USD"])


async def test_undeclared_argument_of_a_write_is_rejected(shop):
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        await call_refund(client)
        assert get_status_and_codes(await call_refund(client, reason="again")) == ["rejected", "unexpected_reason"]
        assert get_status_and_codes(await call_refund(client, to={"town": "Oslo"})) == ["rejected", "unexpected_town"]
    assert shop.list_refunds() == [199]


async def test_reads_and_open_schemas_accept_undeclared_arguments(shop):
    async with shop.connect_gateway(REFUND_CONFIG) as client:
        await client.call_tool("get_order", {"order_id": "o1", "verbose": True})
        await call_refund(client, labels={"a": 1}, anything={"b": 2})
    async with shop.connect_gateway(REFUND_CONFIG + "extra_arguments = true") as client:
        await call_refund(client, 5, reason="undeclared")
    assert (len(shop.list_calls("get_order")), shop.list_refunds()) == (1, [199, 5])


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("args.to.cty == 'Oslo'", "`args.to` has no field `cty`. Did you mean `city`?"),
        ("args.amount > '500'", "`args.amount` is compared with a string"),
        ("args['order_id'] == 1024", "`args.order_id` is compared with a number"),
        ("args.fee == '5'", "Remove the quotes."),
        ("has(args.currency)", "`args.currency` has a default"),
        ("has(args.currency) && args.currency == 'USD'", "No errors."),
        ("size(args.order_id) > 3 && args.to.city.size() > 1 && args.amount > 'x'.size()", "No errors."),
        ("has(args.note) && args.labels.any == 1 && args.anything.a.b == 'args.x' && args.by[0].x", "No errors."),
    ],
)
def test_check_validates_expressions_against_the_schema(shop, expression, expected_message):
    assert (
        expected_message
        in invoke_cli("gateway", "check", "-c", shop.write_config(f'{REFUND_CONFIG}approval = "{expression}"')).output
    )


def test_check_reports_all_errors_in_one_run(shop):
    shop.set_definitions(get_order={"outputSchema": make_object_schema(refund_keys={"type": "array"})})
    verify = 'verify = { call = "get_order", arguments = { id = "args.order" }, expect = "key in result.refund_key" }'
    output = invoke_cli(
        "gateway", "check", "-c", shop.write_config(f'{REFUND_CONFIG}key_argument = "k"\n{verify}')
    ).output
    for name in ("names `k`", "no argument `id`", "no argument `order`", "`result` has no field `refund_key`"):
        assert name in output


def test_check_reports_a_scope_that_the_principal_lacks(shop):
    for preamble, forbidden in [("", True), ('[principal]\nid = "al"\nscopes = ["look"]', False)]:
        output = invoke_cli(
            "gateway", "check", "-c", shop.write_config(READ_CONFIG + 'scopes = "look"', preamble)
        ).output
        assert ("forbidden until [principal] has the scope look" in output) == forbidden
