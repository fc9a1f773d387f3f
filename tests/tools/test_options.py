"""A mistake in an option would disable a guard, so each is an error at declaration."""

import re
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

import duly


class Order(BaseModel):
    id: str


@dataclass
class Parcel:
    order: Order | None


DAILY_LIMIT = duly.Limit(500, of="amount", within=86_400)


def refund(order: Order, amount: int, reason: str, parcel: Parcel | None = None, extra: dict | None = None): ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "refund"}, "`scope` is not an option of this tool. Did you mean `scopes`?"),
        ({"resource": "order:{ordr}"}, "`resource` names `ordr`, which the tool does not have. Did you mean `order`?"),
        ({"resource": "order:{}"}, "`resource` names ``"),
        ({"resource": "order:{amount:d}"}, "`resource` names `amount:d`"),
        ({"resource": "order:{order"}, "has an unmatched brace"),
        ({"resource": "order:{order.idd}"}, "`resource` names `order.idd`, which the tool does not have"),
        ({"once_per": "parcel.order.number"}, "`once_per` names `parcel.order.number`"),
        ({"once_per": "amount.value"}, "`once_per` names `amount.value`"),
        ({"once_per": "order, amount"}, "`once_per` names `order, amount`"),
        ({"ignore": "reasons"}, "`ignore` names `reasons`"),
        ({"editable": ["amount", "price"]}, "`editable` names `price`"),
        ({"sensitive": "order.id"}, "`sensitive` names `order.id`"),
        ({"limits": duly.Limit(5, of="total")}, "`limits` names `total`"),
        ({"limits": duly.Limit(5, by="order.currency")}, "`limits` names `order.currency`"),
        ({"limits": [500]}, "`limits` takes one Limit or several"),
        ({"limits": duly.Limit(5), "resource": ()}, "a limit is per resource, and the tool has none"),
        ({"ignore": "amount", "limits": duly.Limit(5, of="amount")}, "cannot be in `ignore`"),
        ({"ignore": "order", "once_per": "order.id"}, "cannot be in `ignore`"),
        ({"once_per": "order", "repeatable": True}, "cannot be both `once_per` and `repeatable`"),
        ({"once_per": "order", "idempotent": True}, "cannot be both `once_per` and `idempotent`"),
        ({"limits": duly.Limit(5, of="reason")}, "of='reason', which is not a number"),
        ({"limits": duly.Limit(5, of="parcel.order.id")}, "of='parcel.order.id', which is not a number"),
        ({"once_per": "order", "limits": DAILY_LIMIT}, "never accumulates"),
        ({"once_per": "order", "limits": duly.Limit(3)}, "never accumulates"),
        ({"once_per": "order.id", "resource": "order:{order.id}", "limits": DAILY_LIMIT}, "never accumulates"),
        ({"once_per": "reason", "limits": duly.Limit(3, per="tenant", by="reason")}, "never accumulates"),
        ({"failure_exceptions": [KeyboardInterrupt]}, "`failure_exceptions` must be one or more subclasses"),
        ({"is_error": True}, "`is_error` must be a synchronous function"),
        ({"confirm": "no"}, "`confirm` is True or False"),
        ({"scopes": 7}, "`scopes` takes one str or several"),
        ({"timeout": 0}, "`timeout` must be a positive number of seconds"),
        ({"timeout": "10s"}, "`timeout` must be a positive number of seconds"),
        ({"dedupes": True}, "`dedupes` must be a positive number of seconds"),
        ({"settles": float("nan")}, "`settles` must be a positive number of seconds"),
    ],
)
def test_invalid_option_is_rejected_with_the_tool_name(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^refund: .*{re.escape(message)}"):
        duly.write(refund, **options)


@pytest.mark.parametrize("path", ["order.id", "parcel.order.id", "extra.anything.at_all"])
def test_possible_argument_path_is_accepted(path):
    assert duly.write(refund, once_per=path).options.once_per == (path,)


@pytest.mark.parametrize("option", ["once_per", "ignore", "repeatable", "confirm", "dedupes", "settles", "limits"])
def test_read_rejects_write_option(option):
    with pytest.raises(TypeError, match="Only a write takes it"):
        duly.read(refund, **{option: 1})


@pytest.mark.parametrize(
    "fields", [{"max": -1}, {"max": "500"}, {"max": float("inf")}, {"per": "user"}, {"then": "ask"}, {"within": 0}]
)
def test_invalid_limit_is_rejected(fields):
    [name] = fields
    with pytest.raises(ValueError, match=f"^Limit: `{name}`"):
        duly.Limit(**{"max": 1} | fields)


def test_principal_needs_every_scope_and_string_is_one_scope():
    one, both = duly.write(refund, scopes="refund"), duly.write(refund, scopes=["refund", "large"])
    alice = duly.Principal("alice", scopes={"refund"})

    assert (one.is_allowed_for(alice), both.is_allowed_for(alice)) == (True, False)


def test_after_accepts_tool_or_name_and_rejects_a_cycle():
    first = duly.write(refund, after="notify")

    @duly.write(after=first)
    def notify(): ...

    with pytest.raises(ValueError, match=r"`after` .*notify -> refund"):
        duly.Runtime([first, notify])


@pytest.mark.parametrize(
    "options",
    [
        {"once_per": "order", "limits": duly.Limit(500, of="amount")},
        {"once_per": "order", "limits": duly.Limit(500, of="amount", per="principal", within=60)},
        {"once_per": ["order", "reason"], "resource": "order:{order.id}", "limits": DAILY_LIMIT},
        {"once_per": "order", "resource": ["order:{order}", "treasury"], "limits": DAILY_LIMIT},
        {"limits": duly.Limit(5, of="extra.total")},
    ],
)
def test_limit_that_can_work_is_accepted(options):
    assert duly.write(refund, **options).options.limits == (options["limits"],)


def test_limit_on_a_string_of_a_json_definition_is_an_error():
    schema = {"name": "pay", "parameters": {"type": "object", "properties": {"amount": {"type": "string"}}}}

    with pytest.raises(ValueError, match="of='amount', which is not a number"):
        duly.write(lambda amount: None, schema=schema, limits=duly.Limit(5, of="amount"))
