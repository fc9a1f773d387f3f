"""Starts the workers, kills them and restarts the database until the jobs are done, and then audits."""

import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import duly
from benchmarks.chaos.audit import Audit, audit_ledger
from benchmarks.chaos.bank import SETTLES, Bank, open_runtime


@dataclass
class ChaosRun:
    """Worker 0 is never killed, so that its memory can be watched. Intervals are counted in jobs."""

    ledger: str
    directory: Path
    jobs: int
    workers: int = 4
    lease: float = 6
    retry_delay: float = 1.0  # seconds before a caller retries
    kill_every: int = 500
    restart_every: int = 10_000
    restart_database: Callable[[], None] | None = None
    kills: int = 0
    restarts: int = 0

    def run(self) -> Audit:
        bank = Bank(self.directory / "bank.db")
        workers = [self._start_worker(name) for name in range(self.workers)]
        try:
            with open_runtime(self.ledger, bank, self.lease) as runtime:
                while any(worker.poll() is None for worker in workers):
                    time.sleep(0.1)
                    self._inject_faults(workers, bank.run_sql("SELECT coalesce(max(job), 0) FROM jobs")[0][0], runtime)
                if any(worker.returncode for worker in workers):
                    raise RuntimeError("A worker ended with an error of its own.")
                time.sleep(self.lease + SETTLES)
                bank.is_reliable = True
                runtime.reconcile()
                return audit_ledger(runtime, bank, workers[0].pid)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
            bank.close()

    def _start_worker(self, name: int) -> subprocess.Popen[bytes]:
        arguments = map(
            str, (name, self.directory / "bank.db", self.ledger, self.jobs, self.lease, self.retry_delay, self.kills)
        )
        command = [sys.executable, "-m", "benchmarks.chaos.worker", *arguments]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    def _inject_faults(self, workers: list[subprocess.Popen[bytes]], claimed: int, runtime: duly.Runtime) -> None:
        target = random.randrange(1, self.workers)
        if claimed > (self.kills + 1) * self.kill_every and workers[target].poll() is None:
            workers[target].kill()
            workers[target].wait()
            self.kills += 1
            workers[target] = self._start_worker(target)  # as a new release of the application
            if self.kills % 10 == 0:
                with suppress(duly.LedgerError):
                    runtime.reconcile()
        if self.restart_database and claimed > (self.restarts + 0.5) * self.restart_every:
            self.restart_database()
            self.restarts += 1
