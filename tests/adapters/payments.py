"""A payment service that records every payment, and loses responses on request."""

from decimal import Decimal

import duly


def make_raw_refund_call(amount="199", order="order_1"):
    """A call, with the amount as raw JSON text."""
    return "refund_order", f'{{"order_id": "{order}", "amount": {amount}}}'


class UnreliablePaymentService:
    def __init__(self):
        self.paid, self.keys, self.requesters = [], set(), []
        self.timeouts = 0  # how many of the next responses are lost
        self.searchable = True

    def pay(self, amount):
        self.paid.append(amount)
        if self.timeouts:
            self.timeouts -= 1
            raise TimeoutError("The payment service did not answer.")

    def create_runtime(self, *extra_tools, **options):
        @duly.write(resource="order:{order_id}", scopes="refund", **options)
        def refund_order(order_id: str, amount: Decimal, ctx: duly.Context) -> None:
            """Refund a paid order."""
            self.keys.add(ctx.key)
            self.requesters.append((ctx.principal.id, ctx.request))
            self.pay(amount)

        @refund_order.verify
        def refunded(ctx: duly.Context):
            return self.searchable and ctx.key in self.keys

        return duly.Runtime([refund_order, *extra_tools])
