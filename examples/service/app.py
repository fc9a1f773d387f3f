"""The web service: a chat for customers, approvals for staff, and the payment provider's webhook."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

import aiohttp
from fastapi import Depends, FastAPI, HTTPException, Request
from offline_model import OfflineModel
from tools import get_order, issue_voucher, refund_order

import duly

STAFF_SCOPES = {"mia": {"approve", "finance"}, "noor": {"approve", "finance"}, "payments": {"report"}}


async def get_principal(request: Request) -> duly.Principal:
    """Trust the bearer token as a user's name. A real service verifies a session or a signed token here."""
    name = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if not name.isidentifier() or len(name) > 100:
        raise HTTPException(401)
    return duly.Principal(name, tenant="acme", scopes=STAFF_SCOPES.get(name, "support"))


def require_scope(scope: str):
    async def check_scope(principal: Annotated[duly.Principal, Depends(get_principal)]) -> duly.Principal:
        if scope not in principal.scopes:
            raise HTTPException(403)
        return principal

    return Depends(check_scope)


async def build_instructions(ctx: duly.Context) -> str:
    return f"You are Acme's support desk, and the customer is {ctx.principal.id}. Be brief."


runtime = duly.Runtime([get_order, refund_order, issue_voucher], lease=10)
model = os.environ.get("DULY_MODEL") or OfflineModel()
agent = duly.Agent(model, runtime=runtime, instructions=build_instructions, ask_user=True, context_tokens=20_000)


@asynccontextmanager
async def manage_lifespan(app: FastAPI):
    payments_url = os.environ.get("PAYMENTS_URL", "http://127.0.0.1:8001")
    with runtime:
        async with aiohttp.ClientSession(payments_url) as runtime.deps, duly.LocalWorker(agent):
            yield


app = FastAPI(lifespan=manage_lifespan)
app.mount("/chat", duly.agui.create_app(agent, authenticate=get_principal))


@app.get("/approvals")
async def list_approvals(approver: Annotated[duly.Principal, require_scope("approve")]) -> list[dict]:
    return [outcome.to_json() async for outcome in runtime.aoperations("pending", approver.tenant)]


@app.post("/approvals/{operation_id}")
async def approve_payout(operation_id: str, approver: Annotated[duly.Principal, require_scope("approve")]) -> dict:
    try:
        return (await runtime.aapprove(operation_id, by=approver)).to_json()
    except duly.Rejected as rejection:
        raise HTTPException(403, rejection.errors[0].message) from None


@app.post("/webhooks/payments", dependencies=[require_scope("report")])
async def report_payout(payout: dict) -> None:
    await runtime.areport_result(payout["id"], applied=payout["status"] == "paid", evidence=payout)
