"""A stand-in for a payment provider. It answers a payout with 202, and reports the result by webhook.

Each customer has two orders: `alice-1` of $200 and `alice-2` of $900. A payout of $13 is declined.
"""

import asyncio
import os
from contextlib import suppress
from itertools import cycle

import aiohttp
from fastapi import BackgroundTasks, FastAPI, HTTPException

WEBHOOK_URLS = cycle(os.environ.get("WEBHOOK_URLS", "http://127.0.0.1:8000/webhooks/payments").split())
ORDER_TOTALS = {"1": 200, "2": 900}
DECLINED_AMOUNT = 13

app = FastAPI()
payouts: dict[str, dict] = {}  # by idempotency key


@app.get("/orders/{order_id}")
async def get_order(order_id: str) -> dict:
    customer, _, number = order_id.rpartition("-")
    if number not in ORDER_TOTALS:
        raise HTTPException(404)
    return {"id": order_id, "customer": customer, "total": ORDER_TOTALS[number]}


@app.put("/payouts/{key}", status_code=202)
async def create_payout(key: str, fields: dict, background: BackgroundTasks) -> dict:
    if key not in payouts:
        payouts[key] = fields | {"id": f"po_{os.urandom(8).hex()}", "status": "processing"}
        background.add_task(settle_payout, payouts[key])
    return payouts[key]


@app.get("/payouts/{key}")
async def get_payout(key: str) -> dict:
    if key not in payouts:
        raise HTTPException(404)
    return payouts[key]


@app.get("/payouts")
async def list_payouts() -> list[dict]:
    return list(payouts.values())


async def settle_payout(payout: dict) -> None:
    """Settle `payout`, and send its webhook until one is acknowledged."""
    await asyncio.sleep(0.2)
    payout["status"] = "declined" if payout["amount"] == DECLINED_AMOUNT else "paid"
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer payments"}, raise_for_status=True) as session:
        for _ in range(30):
            with suppress(aiohttp.ClientError):
                async with session.post(next(WEBHOOK_URLS), json=payout):
                    return
            await asyncio.sleep(1)
