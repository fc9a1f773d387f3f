"""examples/service, as processes on loopback. The payment provider's own records are the evidence."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import aiohttp
import pytest
import urllib3

import duly
from duly.agent.tool_results import RECORD_MARKER
from tests.support.polling import wait_until
from tests.support.postgres import find_free_port

EXAMPLE = Path(__file__).parents[2] / "examples/service"
CONVERSATION_COUNT = 200
UVICORN_OPTIONS = "--log-level=warning", "--timeout-keep-alive=75", "--timeout-graceful-shutdown=0"


@pytest.fixture
def start_process():
    """Return a function that runs Python with some arguments in the example's directory."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DULY_")}

    with ExitStack() as stack:

        def start(*arguments, **environment):
            command = [sys.executable, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, cwd=EXAMPLE, env=inherited | environment))
            stack.callback(process.terminate)
            return process

        yield start


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def list_payouts(port):
    return urllib3.request("GET", f"http://127.0.0.1:{port}/payouts", headers={"Connection": "close"}).json()


class Client:
    """A user who sends each request again, to the next server, until it has been answered."""

    def __init__(self, session, ports, name, first_port_index=0):
        self._session, self._ports, self.name = session, ports, name
        self._attempts, self.retry_count = count(first_port_index), 0

    async def post(self, path, body=None):
        while True:
            url = f"http://127.0.0.1:{self._ports[next(self._attempts) % len(self._ports)]}{path}"
            with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                async with self._session.post(url, json=body, headers={"Authorization": self.name}) as response:
                    assert response.status == 200, await response.text()
                    return await response.text()
            self.retry_count += 1

    async def chat(self, text=None, resume=None):
        messages = [{"id": os.urandom(4).hex(), "role": "user", "content": text}] if text else []
        body = await self.post("/chat/", {"threadId": "chat", "runId": "run", "messages": messages, "resume": resume})
        events = [json.loads(data) for data in re.findall(r"(?m)^data: (.*)$", body)]
        assert events[-1]["type"] == "RUN_FINISHED", events[-1]
        return events

    async def request_refund(self, amount, order_number):
        """Ask for a refund and confirm it. Returns its operation id."""
        events = await self.chat(f"refund {amount} for {self.name}-{order_number}")
        assert events[-1]["outcome"]["type"] == "interrupt", json.dumps(events[-5:])
        [interrupt] = events[-1]["outcome"]["interrupts"]
        await self.chat(resume=[{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}])
        return interrupt["metadata"]["operation_id"]

    async def wait_for_answer(self):
        while (last := (await self.chat())[-2]["messages"][-1])["role"] != "assistant":
            await asyncio.sleep(0.5)
        return last["content"]


def test_one_command_serves_approvals_a_shared_cap_and_webhooks(start_process, tmp_path):
    port, payments_port, ledger = find_free_port(), find_free_port(), str(tmp_path / "duly.db")
    process = start_process(EXAMPLE, port, payments_port, DULY_LEDGER=ledger)
    wait_until(lambda: is_listening(port) and is_listening(payments_port))

    async def use_service():
        async with aiohttp.ClientSession() as session:
            alice, bob, mia, noor = (Client(session, [port], name) for name in ("alice", "bob", "mia", "noor"))
            path = f"/approvals/{await alice.request_refund(900, 2)}"
            await mia.post(path)
            assert list_payouts(payments_port) == []
            await noor.post(path)
            assert re.search("accepted|success", await alice.wait_for_answer())
            assert "limit_exceeded" in json.dumps(await alice.chat("voucher 150 for alice-1"))
            assert "unknown_order" in json.dumps(await bob.chat("voucher 10 for alice-1"))
            await alice.chat("voucher 13 for alice-1")

    asyncio.run(use_service())
    with duly.Runtime(ledger=ledger) as runtime:
        wait_until(lambda: [outcome.status for outcome in runtime.operations()] == ["success", "failure"])
    assert [(each["amount"], each["status"]) for each in list_payouts(payments_port)] == [
        (900, "paid"),
        (13, "declined"),
    ]
    process.terminate()
    process.wait()
    assert not is_listening(payments_port)


def test_concurrent_conversations_survive_a_killed_server(start_process, postgres):
    import psycopg

    *ports, payments_port = (find_free_port() for _ in range(3))
    ledger = postgres.create_ledger() + "&application_name=service_example"
    environment = {
        "DULY_LEDGER": ledger,
        "PAYMENTS_URL": f"http://127.0.0.1:{payments_port}",
        "WEBHOOK_URLS": " ".join(f"http://127.0.0.1:{port}/webhooks/payments" for port in ports),
    }
    _, crash_target, survivor = (
        start_process("-m", "uvicorn", app, "--port", port, *UVICORN_OPTIONS, **environment)
        for app, port in zip(["payments:app", "app:app", "app:app"], [payments_port, *ports], strict=True)
    )
    wait_until(lambda: all(map(is_listening, [*ports, payments_port])))
    names, samples = [f"user{index}" for index in range(CONVERSATION_COUNT)], []

    async def converse(client, approvers, needs_approval):
        await client.chat(f"voucher 20 for {client.name}-1")
        operation_id = await client.request_refund(900 if needs_approval else 50, 2)
        for approver in approvers if needs_approval else ():
            await approver.post(f"/approvals/{operation_id}")
        assert re.search("accepted|success", await client.wait_for_answer())

    def take_sample(database):
        """Record the survivor's threads and all connections, and kill the other server in the middle of the load."""
        query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'service_example'"
        samples.append((len(list(Path(f"/proc/{survivor.pid}/task").iterdir())), database.execute(query).fetchone()[0]))
        if len(list_payouts(payments_port)) >= CONVERSATION_COUNT // 2:
            crash_target.kill()

    async def run_load(database):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            approvers = [Client(session, ports, name) for name in ("mia", "noor")]
            clients = [Client(session, ports, name, index) for index, name in enumerate(names)]
            load = asyncio.gather(*(converse(each, approvers, index % 10 == 0) for index, each in enumerate(clients)))
            while not (await asyncio.wait([load], timeout=0.1))[0]:
                await asyncio.to_thread(take_sample, database)
            await load
            return sum(client.retry_count for client in clients)

    with psycopg.connect(ledger.partition("&")[0], autocommit=True) as database:
        assert asyncio.run(run_load(database)) > 0
    with duly.Runtime(ledger=ledger) as runtime:
        expected_statuses = {"success": 2 * CONVERSATION_COUNT}
        wait_until(lambda: Counter(each.status for each in runtime.operations()) == expected_statuses, interval=0.5)
        agent = duly.Agent(runtime=runtime)
        for name in names:
            messages = agent.get_messages("chat", principal=duly.Principal(name, "acme"))
            roles = [message["role"] for message in messages if RECORD_MARKER not in message["content"]]
            assert roles == ["user", "assistant", "tool", "assistant"] * 2
    payouts = Counter((payout["order_id"], payout["status"]) for payout in list_payouts(payments_port))
    assert payouts == {(f"{name}-{number}", "paid"): 1 for name in names for number in (1, 2)}
    thread_counts, connection_counts = zip(*samples, strict=True)
    print(f"Peak threads: {max(thread_counts)}. Peak connections: {max(connection_counts)}.")
    assert crash_target.wait() < 0
    assert max(thread_counts) <= 100  # the pools for I/O and for leases have 64 and 16
    assert max(connection_counts) <= 20
