"""A fleet on a real Temporal server and a real PostgreSQL, all on this machine. It needs Linux and .ci/temporal.

python -m benchmarks.fleet [write] [throughput] [faults]

- write: what one write costs PostgreSQL.
- throughput: runs a second with one, two and three workers, against a model with latency.
- faults: 1,000 runs on three workers, while workers are killed and both servers crash.
"""

import asyncio
import json
import logging
import os
import random
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psycopg
from temporalio.client import Client

import duly
from benchmarks import fleet_app, stub
from duly.ledger import LedgerUnavailable
from duly.temporal import Fleet, FleetError
from tests.support.polling import wait_until
from tests.support.postgres import PostgresServer
from tests.temporal import server as temporal

PAYMENTS = 2  # in a run, which so makes three model requests
LATENCY = 0.5
KILL_EVERY = 40  # runs
MAX_OPEN_RUNS = 100  # runs that are submitted and have not ended, under faults
STALL_TIMEOUT = 120  # seconds in which some run must end


class RetryingModel:
    """A model that makes its payments in order, and retries each until its result is `success`."""

    def reply(self, tools: list[str], results: list[str]) -> stub.Said:
        paid_count = sum(json.loads(result)["status"] == "success" for result in results)
        return stub.Said("Paid.") if paid_count == PAYMENTS else stub.Said(json.dumps({"a": paid_count, "b": 0}), "pay")


class FleetDeployment:
    """A fresh ledger and task queue, and their workers."""

    def __init__(self, database, server, model: str, directory: Path, *options: str, **settings: str) -> None:
        name = uuid.uuid4().hex
        self.ledger, self.address, self.options = database.create_ledger(), server.address, options
        self.payment_file, self.log = directory / f"{name}.payments", directory / f"{name}.log"
        self.payment_file.touch()
        self.agent = fleet_app.create_agent(self.ledger, float(settings.get("BENCH_LEASE", 30)))
        self.fleet = Fleet(self.agent, self.address, task_queue=name)
        self.environment = settings | {
            "DULY_LEDGER": self.ledger,
            "TEMPORAL_TASK_QUEUE": name,
            "OPENAI_BASE_URL": model,
            "OPENAI_API_KEY": "stub",
            "BENCH_PAYMENTS": str(self.payment_file),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(directory / "bytecode"),  # or every new worker may compile all that it imports
        }
        self.workers = []

    def start_worker(self):
        app = "benchmarks.fleet_app:agent"
        return temporal.start_worker(app, self.address, self.environment, self.log, *self.options)

    def start_workers(self, count: int) -> None:
        self.workers = [self.start_worker() for _ in range(count)]
        wait_until(lambda: self.log.read_text().count("Working on") == count, timeout=STALL_TIMEOUT, interval=0.05)

    def submit_run(self, request: str) -> str:
        """As a caller would, it sends the request again while a server is down."""

        # Runs of one principal would be duplicates of each other while a write is unknown, since their calls are alike.
        customer = duly.Principal(f"customer {request}", scopes="pay")

        def try_submit() -> str | None:
            with suppress(FleetError, LedgerUnavailable):
                return self.fleet.submit("Pay.", principal=customer, request=request)

        return wait_until(try_submit, timeout=STALL_TIMEOUT, interval=0.05)

    def wait_for_progress(self, before: int) -> int:
        """How many runs have ended, once that is more than `before`. Workers that have exited are replaced."""
        deadline = time.monotonic() + STALL_TIMEOUT
        while time.monotonic() < deadline:
            time.sleep(0.25)
            self.workers = [worker if worker.poll() is None else self.start_worker() for worker in self.workers]
            if (ended := self.ended()) > before:
                return ended
        raise TimeoutError(f"Only {before} runs ended. Worker log:\n{self.log.read_text()[-5000:]}")

    def ended(self) -> int:
        return self.count("duly_runs WHERE state <> 'running'")

    def count(self, rows: str) -> int:
        with psycopg.connect(self.ledger) as connection:
            return connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

    def payments(self) -> Counter:
        return Counter(tuple(line.split()[:2]) for line in self.payment_file.read_text().splitlines())

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.agent.runtime.close()


def get_cpu_seconds(pid: int) -> float:
    """Seconds used by a process and its children, running or exited."""
    try:
        own = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except FileNotFoundError, ProcessLookupError:
        return 0
    return own / os.sysconf("SC_CLK_TCK") + sum(get_cpu_seconds(int(child)) for child in children)


def read_resource_usage(database, **processes: list[int]) -> dict[str, float]:
    """What PostgreSQL, and each group of processes, has used so far."""
    postmaster = int((database.directory / "data" / "postmaster.pid").read_text().split()[0])
    used = {
        f"{name} ms": 1000 * sum(map(get_cpu_seconds, pids))
        for name, pids in (processes | {"ledger": [postmaster]}).items()
    }
    with psycopg.connect(host="127.0.0.1", port=database.port, user="duly", dbname="postgres") as connection:
        query = "SELECT txid_current(), pg_current_wal_lsn() - '0/0', pg_database_size(current_database())"
        commits, wal, disk = map(float, connection.execute(query).fetchone())
    return used | {"commits": commits, "WAL kB": wal / 1000, "disk kB": disk / 1000}


def measure_costs(before: dict[str, float], after: dict[str, float], count: int) -> dict[str, float]:
    return {name: (after[name] - before[name]) / count for name in after}


def print_table(rows: list[dict[str, float]]) -> None:
    for cells in [list(rows[0]), *([f"{round(value, 2):g}" for value in row.values()] for row in rows)]:
        print("".join(cell.rjust(len(name) + 3) for name, cell in zip(rows[0], cells, strict=True)))


def write(database, directory: Path, count: int = 2000, warm_up: int = 200) -> None:
    @duly.write(resource="order:{order}", scopes="pay")
    def pay(order: int, amount: int) -> int:
        paid.append(order)
        return amount

    def execute(order: int) -> str:
        call = {"action": "pay", "arguments": {"order": order, "amount": 1}}
        return runtime.execute(call, request=f"request {order}", principal=duly.Principal("alice", scopes="pay")).status

    rows = []
    for threads in (1, 8):
        paid = []
        with duly.Runtime([pay], database.create_ledger()) as runtime, ThreadPoolExecutor(threads) as pool:
            list(pool.map(execute, range(-warm_up, 0)))
            before, started_at, own = read_resource_usage(database), time.monotonic(), time.process_time()
            assert set(pool.map(execute, range(count))) == {"success"}
            rate, own = count / (time.monotonic() - started_at), 1000 * (time.process_time() - own) / count
            row = {"threads": threads, "writes/s": round(rate), "caller ms": own}
            rows.append(row | measure_costs(before, read_resource_usage(database), count))
        assert sorted(paid) == list(range(-warm_up, count))
    print("A write with a request and a resource of its own, synced to disk. Costs are for one; ms are of CPU.")
    print_table(rows)


def measure_throughput(database, directory: Path) -> None:
    # With few at once the model's latency is the limit, and with many this machine is.
    trials = [*((workers, 10, 50 * workers) for workers in (1, 2, 3)), *((workers, 100, 300) for workers in (1, 2, 3))]
    rows = []
    with ExitStack() as stack:
        server = temporal.Server()
        stack.callback(server.stop)
        model = stack.enter_context(stub.run_stub_server(RetryingModel(), LATENCY))
        for workers, concurrency, runs in trials:
            with closing(
                FleetDeployment(database, server, model, directory, "--concurrency", str(concurrency))
            ) as deployment:
                deployment.start_workers(workers)
                processes = {"worker": [worker.pid for worker in deployment.workers], "Temporal": [server.process.pid]}
                before = read_resource_usage(database, **processes)
                row = {"workers": workers, "concurrency": concurrency, "runs/s": measure_run_rate(deployment, runs)}
                rows.append(row | measure_costs(before, read_resource_usage(database, **processes), runs))
    print(f"Runs of {PAYMENTS} writes and {PAYMENTS + 1} model requests of {LATENCY} s each. Costs are for one run.")
    print_table(rows)


def measure_run_rate(deployment: FleetDeployment, runs: int) -> float:
    """From the first submission until the ledger has the end of the last run."""
    started_at = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        run_ids = list(pool.map(deployment.submit, map(str, range(runs))))
    # The file first, so that asking does not add to the ledger's costs.
    wait_until(lambda: deployment.payments().total() >= runs * PAYMENTS, timeout=STALL_TIMEOUT, interval=0.05)
    wait_until(lambda: deployment.ended() == runs, timeout=STALL_TIMEOUT, interval=0.05)
    rate = runs / (time.monotonic() - started_at)
    assert asyncio.run(count_workflow_statuses(deployment, run_ids)) == {"done": runs}
    assert Counter(deployment.payments().values()) == {1: runs * PAYMENTS}
    return rate


async def count_workflow_statuses(deployment: FleetDeployment, run_ids: list[str]) -> Counter:
    """How the workflows ended. Nothing is resumed to get them there."""
    client, found = await Client.connect(deployment.address), Counter()
    for workflow_id in map(deployment.fleet.workflow_id, run_ids):
        found[await asyncio.wait_for(client.get_workflow_handle(workflow_id).result(), STALL_TIMEOUT)] += 1
    return found


def measure_faults(database, directory: Path, runs: int = 1000) -> None:
    with ExitStack() as stack:
        server = temporal.Server(directory / "temporal.db")
        stack.callback(server.stop)
        model = stack.enter_context(stub.run_stub_server(RetryingModel(), 0.2))
        deployment = FleetDeployment(
            database, server, model, directory, "--concurrency", "20", BENCH_LEASE="3", BENCH_LANDING="0.1"
        )
        stack.enter_context(closing(deployment)).start_workers(3)
        started_at = time.monotonic()
        run_ids, fault = run_with_faults(deployment, [(0.3, "PostgreSQL", database), (0.6, "Temporal", server)], runs)
        ended = asyncio.run(count_workflow_statuses(deployment, run_ids))
        seconds, paid = time.monotonic() - started_at, deployment.payments()
        statuses = Counter(outcome.status for outcome in deployment.agent.runtime.operations())
        rows = {**fault, "writes cut off by a fault": deployment.count("duly_events WHERE event = 'lapse'")}
    duplicates = sum(count > 1 for count in paid.values())
    rows |= {f"runs that ended {status}": count for status, count in ended.items()}
    rows |= {f"operations at {status}": count for status, count in statuses.items()}
    print(f"{runs:,} runs of {PAYMENTS} payments on three workers, in {seconds:.0f} s")
    for name, count in (rows | {"payments made": paid.total(), "payments made twice": duplicates}).items():
        print(f"   {name:28}{count:7,}")
    assert not duplicates, "A payment was made twice."
    assert ended == {"done": runs}
    assert paid.total() == statuses["success"] == runs * PAYMENTS


def run_with_faults(deployment: FleetDeployment, crashes: list, runs: int) -> tuple[list[str], Counter]:
    """Submit runs until all have ended. Kill workers, and crash each server when its share of the runs is over.

    Faults are paced by the runs and not by the clock, so that a slow machine has as many as a fast one.
    """
    fault, chance, submitted, ended = Counter(), random.Random(1), [], 0
    pool = ThreadPoolExecutor(4)
    try:
        while ended < runs:
            submitted += [
                pool.submit(deployment.submit, str(at))
                for at in range(len(submitted), min(ended + MAX_OPEN_RUNS, runs))
            ]
            if crashes and ended >= crashes[0][0] * runs:
                _, name, server = crashes.pop(0)
                server.stop()
                time.sleep(3)
                server.start()
                fault[f"{name} crashed"] += 1
            elif ended >= KILL_EVERY * (fault["workers killed"] + 1):
                chance.choice(deployment.workers).kill()
                fault["workers killed"] += 1
            ended = deployment.wait_for_progress(ended)
        return [future.result() for future in submitted], fault
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


PARTS = {"write": write, "throughput": measure_throughput, "faults": measure_faults}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS) or not temporal.find_binary():
        sys.exit(__doc__)
    logging.disable(logging.WARNING)  # the clients report every try while a server is down
    database = PostgresServer()
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for part in sys.argv[1:] or PARTS:
                print(f"\n{part}: {os.cpu_count()} cores, at a load average of {os.getloadavg()[0]:.1f}", flush=True)
                PARTS[part](database, Path(temporary_directory))
    finally:
        database.remove()
