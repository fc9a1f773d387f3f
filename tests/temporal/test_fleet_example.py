import asyncio
import runpy

import psycopg

import duly
from duly.temporal import Fleet
from duly.testing import ScriptedModel
from tests.temporal.server import ROOT


def test_compose_example_refunds_once(deployment, monkeypatch):
    monkeypatch.setenv("DULY_LEDGER", ledger := deployment.environment["DULY_LEDGER"])
    call = {"action": "refund_order", "arguments": {"order_id": "order_1024", "amount": 20}}
    with runpy.run_path(ROOT / "examples/fleet/shop.py")["agent"].runtime as runtime:
        agent = duly.Agent(ScriptedModel([call, call, "Refunded."]), runtime=runtime)

        async def run():
            async with deployment.run_worker_task(agent):
                fleet = Fleet(agent, deployment.address, task_queue=deployment.queue)
                return await fleet.arun("Refund it", principal=duly.Principal("alice", scopes="refund"))

        assert asyncio.run(run()).status == "done"
    with psycopg.connect(ledger) as shop:
        assert shop.execute("SELECT order_id, amount FROM refunds").fetchall() == [("order_1024", 20)]
