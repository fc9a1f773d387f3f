"""The application that the workers run. Payments are lines of a file, and each injected fault is a file."""

import json
import os
import signal
from decimal import Decimal
from pathlib import Path

import duly
from duly.models.errors import BadKey, Unavailable
from duly.testing import ScriptedModel
from tests.support.polling import wait_until


class FakeBank:
    def __init__(self, directory):
        self.directory = Path(directory)

    def record_payment(self, *payment_fields):
        with (self.directory / "payments").open("a") as file:
            file.write(json.dumps(payment_fields) + "\n")

    def list_payments(self):
        path = self.directory / "payments"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def list_amounts(self, account):
        return [amount for to, amount, _, _ in self.list_payments() if to == account]

    def list_payer_pids(self, account):
        return [pid for to, _, _, pid in self.list_payments() if to == account]

    def inject_fault(self, fault):
        (self.directory / fault).touch()

    def has_fault(self, fault):
        return (self.directory / fault).exists()

    def clear_fault(self, fault):
        was_set = self.has_fault(fault)
        (self.directory / fault).unlink(missing_ok=True)
        return was_set


@duly.write(resource="account:{account}", scopes="pay", sensitive="card", repeatable=True)
def pay(account: str, amount: Decimal, ctx: duly.Context[FakeBank], card: str | None = None) -> str:
    """Pay an account. The bank does not deduplicate."""
    ctx.deps.record_payment(account, str(amount), ctx.key, os.getpid())
    if ctx.deps.clear_fault(f"crash after {account}"):
        os.kill(os.getpid(), signal.SIGKILL)
    wait_until(lambda: not ctx.deps.has_fault(f"block {account}"))
    return f"paid {amount}"


@pay.approval
def needs_approval(amount: Decimal):
    return amount > 500


@pay.preview
def describe_payment(account: str, amount: Decimal, ctx: duly.Context[FakeBank]):
    return {"total": amount + ctx.deps.has_fault(f"fee for {account}")}


@pay.verify
def find_payment(account: str, ctx: duly.Context[FakeBank]):
    if ctx.deps.has_fault(f"fail verify {account}"):
        raise ConnectionError
    return any(key == ctx.key for _, _, key, _ in ctx.deps.list_payments())


@duly.read
def get_statement(size: int) -> str:
    return "x" * size


def make_prompt(*replies):
    """Return a prompt that lists the model's replies. `{}` in a text is replaced by the last tool result."""
    return json.dumps(replies)


def make_payment(account, amount=5, **extra_arguments):
    return {"action": "pay", "arguments": {"account": account, "amount": amount, **extra_arguments}}


def make_agent(directory, ledger, lease):
    bank = FakeBank(directory)

    def get_next_reply(request):
        match reply := json.loads(request.messages[0].text)[sum(m.role == "assistant" for m in request.messages)]:
            case {"raise": "bad key", "while": fault} if bank.has_fault(fault):
                raise BadKey(f"HTTP 401 for {request.messages[0].text}", 401)
            case {"raise": "overload", "while": fault} if bank.clear_fault(fault):
                raise Unavailable("HTTP 529", 529)
            case {"raise": "bug"}:
                raise KeyError(request.messages[0].text)
            case {"raise": _}:
                return "Recovered."
        return reply.replace("{}", request.messages[-1].text) if isinstance(reply, str) else reply

    runtime = duly.Runtime([pay, get_statement], ledger, deps=bank, lease=lease)
    return duly.Agent(ScriptedModel([get_next_reply] * 10_000), runtime=runtime, ask_user=True, max_steps=500)


def __getattr__(name):
    """Provide `agent` and `runtime` for --app."""
    if name not in ("agent", "runtime"):
        raise AttributeError(name)
    agent = make_agent(os.environ["BANK"], None, float(os.environ["BANK_LEASE"]))
    return agent if name == "agent" else agent.runtime
