"""A small application for the ledger's commands. It works in the current directory, and pays into a text file."""

import os
import signal
from decimal import Decimal
from pathlib import Path

import duly

PAYMENTS = Path("payments.txt")
OFFLINE = Path("offline")  # while this file exists, the backend pays but does not answer


def list_payments():
    """The amounts paid, as the backend recorded them."""
    return [line.split()[1] for line in PAYMENTS.read_text().splitlines()] if PAYMENTS.exists() else []


@duly.write(
    resource="account:{account}",
    sensitive="card",
    editable="amount",
    limits=[duly.Limit(500, of="amount", per="resource", then="approval")],
)
def pay(account: str, amount: Decimal, ctx: duly.Context, note: str = "", card: str = "") -> str:
    with PAYMENTS.open("a") as file:
        print(ctx.key, amount, file=file)
    if note == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if OFFLINE.exists():
        raise ConnectionError
    return f"paid with {card}"


@pay.verify
def paid(ctx: duly.Context):
    if OFFLINE.exists():
        raise ConnectionError
    return ctx.key in PAYMENTS.read_text()


def make_pay_call(account, amount, **extra_arguments):
    return {"action": "pay", "arguments": {"account": account, "amount": amount, **extra_arguments}}
