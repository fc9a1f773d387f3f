"""The chaos run: python -m benchmarks.chaos [sqlite] [postgres] [--jobs N]

A job is one payment that a caller wants made. Some are refused by a rule or a limit, and some take several operations.
It exits with 1 if a guarantee was broken, and then keeps its files. It needs Linux, and for `postgres` the server.
"""

import argparse
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.chaos.audit import Audit
from benchmarks.chaos.run import ChaosRun
from tests.support.postgres import PostgresServer


def run_on_sqlite(directory: Path, jobs: int) -> tuple[ChaosRun, Audit]:
    chaos = ChaosRun(str(directory / "ledger.db"), directory, jobs)
    return chaos, chaos.run()


def run_on_postgres(directory: Path, jobs: int) -> tuple[ChaosRun, Audit]:
    server = PostgresServer()
    try:
        chaos = ChaosRun(
            server.create_ledger(), directory, jobs, restart_database=lambda: (server.stop(), server.start())
        )
        return chaos, chaos.run()
    finally:
        server.remove()


def print_counts(title: str, counts: dict[str, int]) -> None:
    print(f"  {title}")
    for name, count in counts.items():
        print(f"  {count:>9,}  {name}")


def print_report(chaos: ChaosRun, result: Audit) -> None:
    print_counts(f"operations: {result.statuses.total():,}", dict(result.statuses.most_common()))
    print_counts("jobs, by their last status", dict(result.last_statuses.most_common()))
    print_counts("faults", Counter({"SIGKILL": chaos.kills, "database restart": chaos.restarts}) + result.faults)
    print_counts("violations", {kind: len(jobs) for kind, jobs in result.violations.items()})
    print_counts("still unknown, and why", dict(result.unknown.most_common()))
    samples = [result.memory[(len(result.memory) - 1) * tenths // 10] for tenths in (1, 3, 5, 7, 10) if result.memory]
    print_counts(
        "resident kilobytes of the worker that was never killed", {f"at job {job:,}": size for job, size in samples}
    )


def main() -> int:
    ledgers = {"sqlite": run_on_sqlite, "postgres": run_on_postgres}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ledgers", nargs="*", default=list(ledgers), metavar="|".join(ledgers))
    parser.add_argument("--jobs", type=int, default=115_000, help="the default makes over 100,000 operations")
    options, failed = parser.parse_args(), False
    logging.disable(logging.WARNING)  # every fault is logged
    for name in options.ledgers:
        directory, started_at = Path(tempfile.mkdtemp(prefix="duly-chaos-")), time.monotonic()
        chaos, result = ledgers[name](directory, options.jobs)
        print(f"{name}: {chaos.jobs:,} jobs from {chaos.workers} processes in {time.monotonic() - started_at:.0f} s")
        print_report(chaos, result)
        if violations := {kind: jobs[:10] for kind, jobs in result.violations.items() if jobs}:
            failed = True
            print(f"  broken: {violations}; the files are in {directory}")
        else:
            shutil.rmtree(directory)
    return failed


sys.exit(main())
