"""An in-memory payment service with fault injection, and the refund tool that calls it."""

import threading
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, Field

import duly

ALICE = duly.Principal("alice", scopes={"refund"})
BOB = duly.Principal("bob", scopes={"refund"})
APPROVER = duly.Principal("boss", scopes={"approve"})

FAULTS = ("error_before_commit", "error_after_commit", "hang_before_commit", "hang_after_commit", "decline", "no_op")


class Refund(BaseModel):
    amount: Decimal


class FakePaymentService:
    """Tests assert on `payments`. A call that hangs sets `entered`, and continues when `release` is set."""

    def __init__(self, deduplicates=False):
        self.payments = []  # (key, order_id, amount)
        self.received_keys = []
        self.faults = []
        self.deduplicates = deduplicates
        self.reachable = True
        self.version = 1
        self.entered = threading.Event()
        self.release = threading.Event()

    def inject_fault(self, *faults):
        """Apply these `FAULTS` to the next calls, one to each. None lets a call through."""
        assert set(faults) <= {None, *FAULTS}
        self.faults += faults

    def list_amounts(self):
        return [amount for _, _, amount in self.payments]

    def create_refund(self, order_id, amount, key):
        fault = self.faults.pop(0) if self.faults else None
        self.received_keys.append(key)
        self.entered.set()
        if fault == "hang_before_commit":
            self.release.wait(60)
        if fault == "error_before_commit":
            raise ConnectionError("password=hunter2")
        if fault == "decline":
            raise duly.Fail("declined", "The bank said no.", retryable=True)
        is_duplicate = self.deduplicates and any(paid_key == key for paid_key, _, _ in self.payments)
        if fault != "no_op" and not is_duplicate:
            self.payments.append((key, order_id, amount))
        if fault == "error_after_commit":
            raise ConnectionError("password=hunter2")
        if fault == "hang_after_commit":
            self.release.wait(60)
        return Refund(amount=amount)

    def find_refund(self, key):
        if not self.reachable:
            raise ConnectionError
        return next(({"paid": amount} for paid_key, _, amount in self.payments if paid_key == key), None)


def make_refund_tool(verify=True, **options):
    """Declare `refund_order`, which takes a `FakePaymentService` as `ctx.deps`. `options` override its defaults."""

    @duly.write(**{"resource": "order:{order_id}", "scopes": "refund", "ignore": "reason"} | options)
    def refund_order(
        order_id: Annotated[str, Field(pattern=r"^order_\d+$")],
        amount: Annotated[Decimal, Field(gt=0, decimal_places=2)],
        currency: Literal["CNY", "USD"],
        reason: str,
        ctx: duly.Context[FakePaymentService],
    ) -> Refund:
        """Refund a paid order."""
        return ctx.deps.create_refund(order_id, amount, ctx.key)

    @refund_order.rule
    def within_payment(order_id, amount, ctx):
        if amount + sum(paid for _, order, paid in ctx.deps.payments if order == order_id) > 1000:
            raise duly.Refuse("exceeds_payment", "More than was paid.")
        return {"version": ctx.deps.version}

    if verify:
        refund_order.verify(lambda ctx: ctx.deps.find_refund(ctx.key))
    return refund_order


def make_refund_call(amount=199, order_id="order_1024", **changes):
    arguments = {"order_id": order_id, "amount": amount, "currency": "CNY", "reason": "broken"}
    return {"action": "refund_order", "arguments": arguments | changes}
