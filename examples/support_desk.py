"""A support desk: triage hands a customer to the refunds agent, and a large refund waits for a manager.

Run `python examples/support_desk.py`. The model is scripted, unless DULY_MODEL names a real one.
"""

import os
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from pydantic import Field

import duly
from duly.testing import ScriptedModel


@dataclass
class Order:
    customer: str
    refundable: Decimal


# These two stand in for a shop's backend.
orders = {"order_1024": Order("alice", Decimal("899.00"))}
refunds: dict[str, Decimal] = {}


@duly.write(
    scopes="refund",
    resource="order:{order_id}",
    timeout=10,
    limits=[duly.Limit(500, of="amount", then="approval")],
)
def refund_order(order_id: str, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)], ctx: duly.Context) -> None:
    """Refund a paid order. Not for cancelling an unpaid one."""
    orders[order_id].refundable -= amount
    refunds[ctx.key] = amount


@refund_order.rule
def within_payment(order_id: str, amount: Decimal, ctx: duly.Context):
    order = orders.get(order_id)
    if order is None or order.customer != ctx.principal.id:
        raise duly.Refuse("no_such_order", "This customer has no such order.")
    if amount > order.refundable:
        raise duly.Refuse("exceeds_payment", f"At most {order.refundable} can be refunded.")
    return {"refundable": order.refundable}  # if this changes, an approval no longer holds


@refund_order.verify
def refunded(ctx: duly.Context):
    return refunds.get(ctx.key)


SCRIPT = [
    duly.Proposal("transfer_to_refunds"),
    duly.Proposal("refund_order", {"order_id": "order_1024", "amount": 900}),
    duly.Proposal("refund_order", {"order_id": "order_1024", "amount": 899}),
    "I have refunded the 899.00 that you paid.",
    duly.Proposal("transfer_to_triage"),
    "We are open from nine to six.",
]
model = os.environ.get("DULY_MODEL") or ScriptedModel(SCRIPT)

directory = TemporaryDirectory()  # a real program keeps its ledger
runtime = duly.Runtime([refund_order], ledger=Path(directory.name, "ledger.db"))
refund_agent = duly.Agent(
    model, name="refunds", runtime=runtime, instructions="Make refunds. Hand anything else to triage."
)
triage = duly.Agent(
    model, name="triage", handoffs=[refund_agent], instructions="We open from nine to six. Hand refunds over."
)
refund_agent.handoffs.append(triage)

alice = duly.Principal("alice", scopes={"refund"})
manager = duly.Principal("manager", scopes={"approve"})


def run_turn(prompt, history=None):
    print("Customer:", prompt)
    run = triage.run(prompt, principal=alice, history=history)
    if run.status == "waiting":
        for outcome in run.outcomes:
            print(f"  {outcome.action} of {outcome.arguments.get('amount')}: {outcome.status}")
            if outcome.status == "pending":
                print("  The manager approves.")
                runtime.approve(outcome.operation_id, by=manager)
        run = triage.resume(run.id, principal=alice)
    print(f"{run.agent} ({run.status}): {run.output}")
    return run


def main():
    first = run_turn("The desk from order_1024 arrived broken. I want my 900 back.")
    run_turn("Thanks. When are you open?", history=first.messages)
    print("Refunds paid:", *refunds.values())


if __name__ == "__main__":
    print("Model:", os.environ.get("DULY_MODEL") or "scripted (set DULY_MODEL for a real one)")
    with directory, runtime:
        main()
