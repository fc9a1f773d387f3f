"""One application's fleet: a ledger, a task queue, a bank and its workers."""

import asyncio
import os
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

from temporalio.client import Client, WorkflowHandle

import duly
from duly.temporal import Fleet, Worker
from tests.temporal import payment_app
from tests.temporal.server import ROOT, start_worker

ALICE = duly.Principal("alice", scopes="pay")
APPROVER = duly.Principal("manager", scopes="approve")


class Deployment:
    def __init__(self, address, ledger, directory, lease=2):
        self.address, self.queue, self.log = address, uuid.uuid4().hex, directory / "workers.log"
        self.bank, self.agent = payment_app.FakeBank(directory), payment_app.make_agent(directory, ledger, lease)
        self.runtime = self.agent.runtime
        self.fleet = Fleet(self.agent, address, task_queue=self.queue)
        self.environment = {"DULY_LEDGER": ledger, "BANK": str(directory), "BANK_LEASE": str(lease)}
        self.environment["TEMPORAL_TASK_QUEUE"] = self.queue
        self.workers = []

    def start_worker(self, *options, app="agent"):
        worker = start_worker(f"tests.temporal.payment_app:{app}", self.address, self.environment, self.log, *options)
        self.workers.append(worker)
        return worker

    @asynccontextmanager
    async def run_worker_task(self, app=None, address=None):
        """Run a worker in this process."""
        task = asyncio.create_task(Worker(app or self.agent, address or self.address, task_queue=self.queue).arun())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    def run_cli(self, *arguments, **environment):
        command, environment = [sys.executable, "-m", "duly", *arguments], os.environ | self.environment | environment
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60)

    def call_with_client(self, function):
        """Return the result of `await function(client)`."""

        async def connect_and_call():
            return await function(await Client.connect(self.address))

        return asyncio.run(connect_and_call())

    def call_with_handle(self, run_id, function):
        return self.call_with_client(
            lambda client: function(client.get_workflow_handle(self.fleet.workflow_id(run_id)))
        )

    def describe_workflow(self, run_id):
        return self.call_with_handle(run_id, WorkflowHandle.describe)

    def wait_for_result(self, run_id):
        """Return the workflow's result, without signalling it or resuming its run."""
        return self.call_with_handle(run_id, lambda handle: asyncio.wait_for(handle.result(), 60))

    def fetch_history(self, run_id):
        return self.call_with_handle(run_id, WorkflowHandle.fetch_history)

    def fetch_history_bytes(self, run_id):
        return b"".join(event.SerializeToString() for event in self.fetch_history(run_id).events)

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.runtime.close()
        print(self.log.read_text() if self.log.exists() else "")
