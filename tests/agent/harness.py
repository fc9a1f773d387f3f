"""The application that agents act on in these tests. Payments are lines in a file, so they survive a killed process."""

import asyncio
import json
from pathlib import Path

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import runs
from duly.models import Message
from duly.testing import ScriptedModel

REJECTED_AMOUNT, FAILING_AMOUNT, UNKNOWN_AMOUNT = 13, 14, 15


def make_call(action, **arguments):
    return {"action": action, "arguments": arguments}


def make_refund(amount, order="order_1"):
    return make_call("refund", order=order, amount=amount)


def get_last_result(request):
    """Return the last tool result in a model request."""
    return json.loads(request.messages[-1].text)


def get_last_results(request, count):
    return [json.loads(message.text) for message in request.messages[-count:]]


def assert_calls_have_results(messages):
    """Assert that each call has exactly one result, directly after the message that made it."""
    open_call_ids = []
    for message in map(Message.from_json, messages):
        if message.role == "tool":
            assert message.call_id == open_call_ids.pop(0)
        else:
            assert not open_call_ids
            open_call_ids = [call.id for call in message.calls]
    assert not open_call_ids


async def _consume_astream(agent, **options):
    return [event async for event in agent.astream("Refund it", **options)][-1].run


RUN_METHODS = {
    "run": lambda agent, **options: agent.run("Refund it", **options),
    "arun": lambda agent, **options: asyncio.run(agent.arun("Refund it", **options)),
    "stream": lambda agent, **options: list(agent.stream("Refund it", **options))[-1].run,
    "astream": lambda agent, **options: asyncio.run(_consume_astream(agent, **options)),
}


class Harness:
    """A runtime with the tools `look_up` and `refund`.

    `refund` needs approval above 500. It rejects `REJECTED_AMOUNT`, fails for `FAILING_AMOUNT`, and for
    `UNKNOWN_AMOUNT` pays and then raises.
    """

    def __init__(self, directory, ledger=None, after_payment=lambda: None, verifiable=False, lease=30):
        self._payments_path = Path(directory) / "payments.jsonl"
        self.looked_up = []

        @duly.read
        def look_up(order: str) -> dict:
            """Look an order up."""
            self.looked_up.append(order)
            return {"order": order, "note": "It arrived\nbroken."}

        @duly.write(resource="order:{order}", scopes="refund", editable="amount")
        def refund(order: str, amount: int, ctx: duly.Context) -> str:
            """Refund an order."""
            if amount == FAILING_AMOUNT:
                raise duly.Fail("declined", "The bank declined.", retryable=True)
            with self._payments_path.open("a") as file:
                file.write(json.dumps([amount, ctx.key]) + "\n")
            after_payment()
            if amount == UNKNOWN_AMOUNT:
                raise ConnectionError("secret-host dropped the connection")
            return f"paid {amount}"

        @refund.rule
        def check_amount(amount):
            if amount == REJECTED_AMOUNT:
                raise duly.Refuse("forbidden_amount", "This amount is not allowed.")

        refund.approval(lambda amount: amount > 500)
        if verifiable:
            refund.verify(lambda ctx: [amount for amount, key in self._read_payments() if key == ctx.key])
        self.runtime = duly.Runtime([look_up, refund], ledger=ledger or Path(directory) / "harness.db", lease=lease)

    def _read_payments(self):
        path = self._payments_path
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    @property
    def paid(self):
        return [amount for amount, _ in self._read_payments()]

    def make_agent(self, *script, **options):
        return duly.Agent(ScriptedModel(script), runtime=self.runtime, **options)

    def query_ledger(self, function, *arguments):
        return run_sync(self.runtime.ledger.read(BLOCKING_IO, lambda transaction: function(transaction, *arguments)))

    def list_entries(self, run_id):
        return self.query_ledger(runs.list_entries, self.query_ledger(runs.get_run, run_id))
