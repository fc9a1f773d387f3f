"""The application under test. Each effect is a line of a file in the working directory."""

import sys
from pathlib import Path

from pydantic import BaseModel, Field

import duly
from tests.support.polling import wait_until


def list_effects():
    return Path("effects").read_text().splitlines() if Path("effects").exists() else []


def _record_effect(effect):
    with Path("effects").open("a") as file:
        file.write(f"{effect}\n")
    if Path("slow").exists():
        print("The bank is slow.", file=sys.stderr, flush=True)
    wait_until(lambda: not Path("slow").exists())


@duly.write(resource="account:{account}", sensitive="card")
def pay(account: str, amount: int, card: str = "") -> str:
    """The bank does not deduplicate."""
    _record_effect(f"{amount} to {account}")
    return f"paid {account} with {card}"


@pay.approval
def large(amount: int):
    return amount > 500


@duly.write(confirm=True, sensitive="pin")
def close_account(account: str, pin: str = "") -> None:
    _record_effect(f"closed {account}")


@close_account.preview
def describe_closing(account: str, pin: str):
    return f"The balance of {account} is forfeited.\nPIN {pin}\x1b[2J"


@close_account.approval
def shared(account: str):
    return account == "joint"


@duly.write(scopes="audit")
def freeze(account: str) -> None:
    _record_effect(f"froze {account}")


@duly.read
def balance(account: str) -> str:
    return f"{account} has 12"


class Person(BaseModel):
    name: str
    age: int = Field(ge=0)


def __getattr__(name):
    """Created on access, so that each uses the current default ledger."""
    runtime = duly.Runtime([pay, close_account, freeze, balance])
    if name == "runtime":
        return runtime
    if name in ("agent", "typed"):
        return duly.Agent(runtime=runtime, ask_user=True, max_steps=4, output=Person if name == "typed" else str)
    raise AttributeError(name)
