"""A user's own workflows, which run in Temporal's sandbox."""

from datetime import timedelta
from decimal import Decimal

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import duly
    from duly.temporal import call_tool
    from tests.temporal.payment_app import get_statement, pay

CASHIER = duly.Principal("cashier", scopes="pay")
CARD = "4111-1111"


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, queue: str, account: str, amounts: list[str]) -> list[str | None]:
        values, options = [], {"task_queue": queue, "heartbeat_timeout": timedelta(seconds=2)}
        for index, amount in enumerate(amounts):
            arguments = {"account": account, "amount": Decimal(amount)}
            call_id = str(index) if arguments["amount"] > 500 else None
            while True:
                outcome = await call_tool(pay, arguments, principal=CASHIER, call_id=call_id, **options)
                if outcome.status != "pending":
                    break
                await workflow.sleep(0.2)
            values.append(outcome.value)
        return values


@workflow.defn
class InvalidCalls:
    @workflow.run
    async def run(self, queue: str, invalid_part: str) -> None:
        if invalid_part == "card":
            await call_tool(pay, {"account": "a", "amount": 1, "card": CARD}, principal=CASHIER, task_queue=queue)
        if invalid_part == "arguments":
            await call_tool(pay, {"account": "a" * 3_000_000, "amount": 1}, principal=CASHIER, task_queue=queue)
        await call_tool(get_statement, {"size": 3_000_000}, task_queue=queue)
