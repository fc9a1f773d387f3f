"""One process of callers. It claims jobs until none is left, and retries each until it has a final status."""

import logging
import os
import random
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Empty, PriorityQueue
from typing import Any

import duly
from benchmarks.chaos.bank import Bank, make_call, open_runtime
from duly.models import Request, Unavailable
from duly.testing import ScriptedModel

CALLERS = 8
MAX_ATTEMPTS = 8
RETRYABLE_CODES = {"resource_unsettled", "resource_busy", "ledger_unavailable", "not_applied"}


AGENT_SHARE = 11  # one job in this many is made by an agent


def get_reported_status(outcome: duly.Outcome) -> str:
    """Return the status that a caller reads from `outcome`. Some rejections report an earlier call of the same job."""
    match [error.code for error in outcome.errors]:
        case ["repeated_write"]:
            return "paid earlier"
        case ["prior_outcome"]:
            return "paid earlier" if "ended in success" in outcome.errors[0].message else "not paid earlier"
        case ["conflict"]:
            return "conflict"
    return outcome.status


class Worker:
    def __init__(self, name: int, bank: Bank, runtime: duly.Runtime, jobs: int, retry_delay: float) -> None:
        self.name, self.bank, self.runtime, self.jobs, self.retry_delay = name, bank, runtime, jobs, retry_delay
        self.retries: PriorityQueue[tuple[float, int, str, int]] = PriorityQueue()
        # Jobs that were open when this worker's last process was killed are retried in the same request.
        for job, request in bank.run_sql("SELECT job, request FROM jobs WHERE worker = ? AND status IS NULL", name):
            self.retries.put((0, job, request, 0))

    def run_caller(self, _: int) -> None:
        while True:
            new_job = self._claim_job()
            if new_job:
                self._submit_job(*new_job, 0)
            try:
                due, *retry = self.retries.get_nowait()
            except Empty:
                if new_job:
                    continue
                return
            if new_job and due > time.monotonic():
                self.retries.put((due, *retry))
            else:
                time.sleep(max(0, due - time.monotonic()))
                self._submit_job(*retry)

    def _claim_job(self) -> tuple[int, str] | None:
        claimed = self.bank.run_sql(
            "INSERT INTO jobs (worker, request) SELECT ?, ? WHERE (SELECT coalesce(max(job), 0) FROM jobs) < ?"
            " RETURNING job, request",
            *(self.name, uuid.uuid4().hex, self.jobs),
        )
        if claimed and claimed[0][0] % 50 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.bank.run_sql("INSERT INTO memory VALUES (?, ?, ?)", os.getpid(), claimed[0][0], pages * 4)
        return claimed[0] if claimed else None

    def _submit_job(self, job: int, request: str, attempts: int) -> None:
        [(wording, retry_count)] = self.bank.run_sql("SELECT wording, retry_count FROM jobs WHERE job = ?", job)
        # Each job has its own principal, so that no other job's call receives its outcome.
        call, caller = make_call(job, wording), {"request": request, "principal": duly.Principal(f"caller {job}")}
        copies = 2 if random.random() < 0.02 else 1  # a reply that has the call twice
        try:
            if job % AGENT_SHARE:
                # Only its id tells a reworded call that is sent again after a kill from one that follows
                # `prior_outcome`.
                call_ids = [f"{retry_count}/{index}" for index in range(copies)] if wording else None
                outcome = self.runtime.execute_all([call] * copies, call_ids=call_ids, **caller)[-1]
            else:
                outcome = self._run_agent(call, caller)
        except Unavailable:
            self.bank.run_sql("INSERT INTO faults VALUES (?, 'provider error after the call')", job)
            status, operation_id, may_change_request = "interrupted", None, True
        except duly.LedgerError:
            status, operation_id, may_change_request = "interrupted", None, False
        else:
            status, operation_id = get_reported_status(outcome), outcome.operation_id
            may_change_request = status == "unknown" and operation_id is not None and copies == 1
            if RETRYABLE_CODES & {error.code for error in outcome.errors}:
                status = "retryable"
        should_retry = status in ("unknown", "interrupted", "retryable", "not paid earlier")
        if not should_retry or attempts == MAX_ATTEMPTS:
            status = "no answer" if should_retry else status
            self.bank.run_sql("UPDATE jobs SET status = ?, operation_id = ? WHERE job = ?", status, operation_id, job)
            return
        # A run that has returned would return the same outcome for its request, so an agent's retry takes a new one.
        if (may_change_request and random.random() < 0.5) or (job % AGENT_SHARE == 0 and status != "interrupted"):
            request, wording = uuid.uuid4().hex, wording + random.randrange(2)
            self.bank.run_sql("UPDATE jobs SET request = ?, wording = ? WHERE job = ?", request, wording, job)
            self.bank.run_sql("INSERT INTO faults VALUES (?, 'retry in a new request')", job)
        self.bank.run_sql("UPDATE jobs SET retry_count = retry_count + 1 WHERE job = ?", job)
        self.retries.put((time.monotonic() + self.retry_delay, job, request, attempts + 1))

    def _run_agent(self, call: duly.Proposal, caller: dict[str, Any]) -> duly.Outcome:
        def get_reply(request: Request) -> object:
            if request.messages[-1].role != "tool":
                return call
            return Unavailable("503") if random.random() < 0.3 else "Done."

        return duly.Agent(ScriptedModel([get_reply] * 2), runtime=self.runtime).run("Pay.", **caller).outcomes[-1]


def main(name: str, bank_path: str, ledger: str, jobs: str, lease: str, retry_delay: str, release: str) -> None:
    logging.disable(logging.WARNING)  # every fault is logged
    bank = Bank(Path(bank_path))
    with open_runtime(ledger, bank, float(lease), int(release)) as runtime, ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(Worker(int(name), bank, runtime, int(jobs), float(retry_delay)).run_caller, range(CALLERS)))


if __name__ == "__main__":
    main(*sys.argv[1:])
