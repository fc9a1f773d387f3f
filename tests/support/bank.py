"""A backend that keeps its payments in a file of its own, which outlives the process that is killed."""

from pathlib import Path

import duly

ALICE = duly.Principal("alice")
APPROVER = duly.Principal("boss", scopes={"approve"})

# What a tool can declare of its backend.
CONTRACTS = {
    "bare": {},
    "verify": {"verify": True},
    "settles": {"verify": True, "settles": 60},
    "dedupes": {"dedupes": 10**6},
}


class FileBank:
    """`step(name)` is called just before and just after each payment, for a test to put its fault there."""

    def __init__(self, path, honours_keys=False):
        self.path, self.honours_keys = Path(path), honours_keys
        self.path.touch()
        self.step = lambda name: None

    def _read_payments(self):
        return [line.split() for line in self.path.read_text().splitlines()]

    def pay(self, order, amount, key):
        self.step("before paying")
        if order.startswith("closed"):
            raise duly.Fail("declined")
        if not (self.honours_keys and self.find(key)):
            with self.path.open("a") as file:
                file.write(f"{key} {order} {amount}\n")
        self.step("after paying")
        return amount

    def find(self, key):
        return [order for paid, order, _ in self._read_payments() if paid == key]

    def paid(self, order="a"):
        return [int(amount) for _, paid, amount in self._read_payments() if paid == order]


def make_pay_tool(verify=False, **options):
    @duly.write(**{"resource": "order:{order}"} | options)
    def pay(order: str, amount: int, ctx: duly.Context[FileBank]) -> int:
        return ctx.deps.pay(order, amount, ctx.key)

    @pay.rule
    def within_credit(order, amount, ctx):
        if sum(ctx.deps.paid(order)) + amount > 1000:
            raise duly.Refuse("no_credit")

    @pay.compensate
    def pay_back(order, amount, ctx):
        ctx.deps.pay(order, -amount, ctx.key)

    if verify:
        pay.verify(lambda ctx: ctx.deps.find(ctx.key))
    return pay


def make_pay_call(order="a", amount=100):
    return duly.Proposal("pay", {"order": order, "amount": amount})
