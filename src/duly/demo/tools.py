"""The shop's tools and their policy. This module is the shop's whole integration with duly."""

from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field

import duly
from duly.demo.backend import Order, Refund, ShopClient

DAY = 24 * 60 * 60
APPROVAL_THRESHOLD = 500

OrderId = Annotated[str, Field(pattern=r"^order_[0-9]+$", max_length=16)]


def get_own_order(order_id: str, ctx: duly.Context[ShopClient]) -> Order:
    order = ctx.deps.get_order(order_id)
    if order is None:
        raise duly.Refuse("no_such_order", f"There is no {order_id}.")
    if order.customer != ctx.principal.id:
        raise duly.Refuse("not_your_order", "That order belongs to another customer.")
    return order


@duly.read(scopes="orders", resource="order:{order_id}", timeout=10)
def query_order(order_id: OrderId, ctx: duly.Context[ShopClient]) -> Order:
    """Look up an order. Use it to answer a question, not to refund.

    Args:
        order_id: The customer's order number.
    """
    return get_own_order(order_id, ctx)


@query_order.rule
def belongs_to_customer(order_id: str, ctx: duly.Context[ShopClient]) -> None:
    get_own_order(order_id, ctx)


@duly.write(
    scopes="refund",
    resource="order:{order_id}",
    ignore="reason",  # the same refund in other words is the same refund
    editable="amount",
    grounded="account",
    timeout=10,
    dedupes=DAY,
    limits=[
        duly.Limit(APPROVAL_THRESHOLD, of="amount", per="resource", then="approval"),
        duly.Limit(5, per="principal", within=DAY),
    ],
)
def refund_order(
    order_id: OrderId,
    amount: Annotated[Decimal, Field(gt=0, le=100_000, decimal_places=2)],
    currency: Literal["CNY", "USD"],
    reason: Annotated[str, Field(max_length=80)],
    ctx: duly.Context[ShopClient],
    account: Annotated[str, Field(max_length=42)] = "",
) -> Refund:
    """Refund a paid order. Use it when the customer asks for money back, not to cancel or exchange.

    Args:
        order_id: The customer's order number.
        amount: How much the customer asks for.
        currency: The currency of the amount.
        reason: Why, in a few words.
        account: Only if the money must not go back to the card.
    """
    refund = ctx.deps.create_refund(order_id, amount, key=ctx.key, if_version=ctx.facts["version"], account=account)
    if refund is None:
        raise duly.Fail("order_changed", "The order changed after it was checked.", retryable=True)
    return refund


@refund_order.rule
def within_payment(order_id: str, amount: Decimal, currency: str, ctx: duly.Context[ShopClient]) -> dict[str, int]:
    order = get_own_order(order_id, ctx)
    refundable = order.paid - order.refunded
    if currency != order.currency or amount > refundable:
        raise duly.Refuse("exceeds_payment", f"At most {refundable} {order.currency} can be refunded.")
    return {"version": order.version}


@refund_order.preview
def describe_refund(order_id: str, amount: Decimal, account: str, ctx: duly.Context[ShopClient]) -> str:
    order = get_own_order(order_id, ctx)
    destination = f"the account {account}" if account else f"{order.customer}'s card"
    return f"Pay {amount:.2f} of the {order.paid} {order.currency} paid for the {order.item} to {destination}."


@refund_order.verify
def refunded(ctx: duly.Context[ShopClient]) -> Refund | None:
    return ctx.deps.find_refund(ctx.key)


TOOLS: list[duly.Tool[..., Any]] = [refund_order, query_order]
