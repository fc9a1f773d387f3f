"""The support desk's tools and their policy. `ctx.deps` is an HTTP session for the payment provider."""

from typing import Annotated

from pydantic import Field

import duly

type OrderId = Annotated[str, Field(pattern=r"^\w+-\d+$")]
type Dollars = Annotated[int, Field(gt=0)]

DAY = 86_400
GOODWILL_CAP = duly.Limit(1000, of="amount", per="principal", within=30 * DAY, name="goodwill")
PAYOUT_OPTIONS = {"scopes": "support", "once_per": "order_id", "limits": [GOODWILL_CAP], "dedupes": DAY, "timeout": 30}


@duly.read(timeout=30)
async def get_order(order_id: OrderId, ctx: duly.Context) -> dict:
    """Look up one of the customer's orders. Not for the status of a payout."""
    async with ctx.deps.get(f"/orders/{order_id}") as response:
        if response.status != 404:
            response.raise_for_status()
            if (order := await response.json())["customer"] == ctx.principal.id:
                return order
    raise duly.Refuse("unknown_order", "The customer has no such order.")


@duly.write(confirm=True, **PAYOUT_OPTIONS)
async def refund_order(order_id: OrderId, amount: Dollars, ctx: duly.Context) -> duly.Accepted[None]:
    """Refund an order to the customer's card. Not for a voucher."""
    return await create_payout(ctx, kind="refund", order_id=order_id, amount=amount)


@duly.write(**PAYOUT_OPTIONS)
async def issue_voucher(order_id: OrderId, amount: Dollars, ctx: duly.Context) -> duly.Accepted[None]:
    """Give the customer a voucher, to make up for a problem with an order. Not for a refund."""
    return await create_payout(ctx, kind="voucher", order_id=order_id, amount=amount)


async def create_payout(ctx: duly.Context, **fields) -> duly.Accepted[None]:
    async with ctx.deps.put(f"/payouts/{ctx.key}", json=fields, raise_for_status=True) as response:
        return duly.Accepted(None, reference=(await response.json())["id"])


@refund_order.preview
async def describe_refund(order_id: str, amount: int) -> str:
    return f"${amount} for {order_id} goes back to your card."


@refund_order.rule
@issue_voucher.rule
async def check_amount(order_id: str, amount: int, ctx: duly.Context) -> None:
    if amount > (await get_order(order_id, ctx))["total"]:
        raise duly.Refuse("amount_too_high", "The amount is more than the order's total.")


@refund_order.approval
@issue_voucher.approval
async def require_finance(amount: int) -> duly.Approval | None:
    return duly.Approval(scopes="finance", count=2, reason="The payout is over $500.") if amount > 500 else None


@refund_order.verify
@issue_voucher.verify
async def find_payout(ctx: duly.Context) -> dict | duly.Accepted[None] | None:
    """Settle a payout whose response or webhook was lost."""
    async with ctx.deps.get(f"/payouts/{ctx.key}") as response:
        if response.status == 404:
            return None
        response.raise_for_status()
        payout = await response.json()
    if payout["status"] == "declined":
        raise duly.Fail("declined", "The provider declined the payout.")
    return payout if payout["status"] == "paid" else duly.Accepted(None, reference=payout["id"])
