"""A Pydantic AI agent with duly's tools: the payment's answer is lost, the model retries, and it is paid once.

Run `pip install pydantic-ai`, then `python examples/adapter.py`. The model is scripted, unless DULY_MODEL names a
real one that Pydantic AI knows too: `openai/gpt-6.1-terra` is passed on as `openai:gpt-6.1-terra`.
"""

import os
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import pydantic_ai
from pydantic import Field
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import duly

payments: list[tuple[str, Decimal]] = []  # stands in for a payment service that pays whenever it is asked


@duly.write(scopes="refund", resource="order:{order_id}", timeout=10, limits=[duly.Limit(500, of="amount")])
def refund_order(order_id: str, amount: Annotated[Decimal, Field(gt=0)], ctx: duly.Context) -> None:
    """Refund a paid order. Not for cancelling an unpaid one."""
    payments.append((ctx.key, amount))
    raise TimeoutError  # the money has left, and the answer is lost


@refund_order.verify
def refunded(ctx: duly.Context):
    return dict(payments).get(ctx.key)


REFUND = ("refund_order", '{"order_id": "order_1024", "amount": 199.90}')
script = iter([ToolCallPart(*REFUND), ToolCallPart(*REFUND), TextPart("I have refunded 199.90.")])
scripted = FunctionModel(lambda messages, info: ModelResponse([next(script)]))
model = os.environ.get("DULY_MODEL", "").replace("/", ":", 1) or scripted

directory = TemporaryDirectory()  # a real program keeps its ledger
runtime = duly.Runtime([refund_order], ledger=Path(directory.name, "ledger.db"))


def main():
    tools = duly.adapters.pydantic_ai.tools(runtime, principal=lambda ctx: ctx.deps)  # the one line
    agent = pydantic_ai.Agent(model, tools=tools, deps_type=duly.Principal)
    result = agent.run_sync("Refund 199.90 for order_1024.", deps=duly.Principal("alice", scopes={"refund"}))
    for message in result.all_messages():
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                print("The model is told:", part.content)
    print("Agent:", result.output)
    print("Refunds paid:", *(amount for _, amount in payments))


if __name__ == "__main__":
    print("Model:", os.environ.get("DULY_MODEL") or "scripted (set DULY_MODEL for a real one)")
    with directory, runtime:
        main()
