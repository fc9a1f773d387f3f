"""An application for `duly serve`. It keeps its state in the working directory."""

import time
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

import duly

print("Loading the shop")


class Refund(BaseModel):
    order_id: str
    amount: Decimal


@duly.read
def count_refunds() -> int:
    """Count the refunds."""
    print("Counting")
    return len(list(Path().glob("refund_*")))


@duly.write(resource="order:{order_id}", scopes="refund")
def refund_order(order_id: str, amount: Decimal, ctx: duly.Context[None]) -> Refund:
    """Refund an order."""
    Path(f"started_{order_id}").touch()
    while Path(f"hold_{order_id}").exists():
        time.sleep(0.01)
    with Path(f"refund_{order_id}").open("a") as file:
        file.write(f"{ctx.principal.tenant}/{ctx.principal.id} {amount}\n")
    return Refund(order_id=order_id, amount=amount)


@duly.write(confirm=True)
def close_account(account: str) -> None:
    """Close an account."""
    Path(f"closed_{account}").touch()


runtime = duly.Runtime([count_refunds, refund_order, close_account])
