"""An application for a fleet. Nothing in it knows of Temporal.

Its refunds are rows in the ledger's database, which stands in for a payment service that every worker can reach.
"""

import os
from decimal import Decimal
from typing import Annotated

import psycopg
from pydantic import Field

import duly


def connect() -> psycopg.Connection:
    """Leaving its `with` block commits."""
    connection = psycopg.connect(os.environ["DULY_LEDGER"])
    connection.execute("SELECT pg_advisory_xact_lock(1)")  # or two workers could both create the table
    connection.execute("CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, amount NUMERIC)")
    return connection


@duly.write(resource="order:{order_id}", scopes="refund", dedupes=86_400)
def refund_order(order_id: str, amount: Annotated[Decimal, Field(gt=0)], ctx: duly.Context[None]) -> str:
    """Refund part or all of an order."""
    with connect() as shop:
        shop.execute("INSERT INTO refunds VALUES (%s, %s, %s) ON CONFLICT DO NOTHING", (ctx.key, order_id, amount))
    return f"Refunded {amount}."


@refund_order.approval
def large(amount: Decimal) -> bool:
    return amount > 500


@refund_order.verify
def refunded(ctx: duly.Context[None]) -> bool:
    with connect() as shop:
        return bool(shop.execute("SELECT 1 FROM refunds WHERE key = %s", (ctx.key,)).fetchone())


agent = duly.Agent(tools=[refund_order], ask_user=True)
