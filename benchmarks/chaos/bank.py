"""The chaos run's bank, with fault injection, and its tools. The bank's database also holds the callers' jobs."""

import random
import sqlite3
import threading
import time
from pathlib import Path

import duly

TIMEOUT = 0.5
SETTLES = 2
CREDIT = 8  # a rule allows so many payments to one account
LIMIT = 12  # a hard limit allows so many to one group of accounts, with each tool

# Of every twenty jobs. The last three contracts leave some writes to a person. A bare tool has no options at all.
CONTRACTS = ["settles"] * 7 + ["dedupes"] * 3 + ["both"] * 2 + ["once"] * 2 + ["verify", "unverified"] + ["bare"] * 4
WITHOUT_VERIFY = ("bare", "unverified", "dedupes")
OPTIONS = {
    "settles": {"settles": SETTLES},
    "dedupes": {"dedupes": 86_400},
    "both": {"dedupes": 86_400, "settles": SETTLES},
    "once": {"settles": SETTLES, "once_per": "job"},
}
FAULTS = {  # chances in a thousand
    "none": 960,
    "declined": 8,
    "lost request": 8,
    "lost response": 10,
    "late effect": 6,
    "timeout before the effect": 3,
    "timeout after the effect": 3,
    "no-op": 2,
}

TABLES = """
CREATE TABLE IF NOT EXISTS payments (key, job, account, lands_at);
CREATE INDEX IF NOT EXISTS payments_by_key ON payments (key);
CREATE INDEX IF NOT EXISTS payments_by_account ON payments (account);
CREATE TABLE IF NOT EXISTS faults (job, fault);
CREATE TABLE IF NOT EXISTS jobs (
    job INTEGER PRIMARY KEY, worker, request, status, operation_id, wording DEFAULT 0, retry_count DEFAULT 0
);
CREATE INDEX IF NOT EXISTS open_jobs ON jobs (worker) WHERE status IS NULL;
CREATE TABLE IF NOT EXISTS memory (pid, jobs, kilobytes);
"""


class Bank:
    def __init__(self, path: Path) -> None:
        self.is_reliable = False
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(path, timeout=120, isolation_level=None, check_same_thread=False)
        self._connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; {TABLES}")

    def close(self) -> None:
        self._connection.close()

    def run_sql(self, statement: str, *parameters: object) -> list[tuple]:
        with self._lock:
            return self._connection.execute(statement, parameters).fetchall()

    def pay(self, job: int, account: int, key: str, contract: str) -> None:
        [fault] = random.choices(list(FAULTS), list(FAULTS.values()))
        # With no `verify`, a normal return counts as success.
        if self.is_reliable or (fault == "no-op" and contract in WITHOUT_VERIFY):
            fault = "none"
        if fault != "none":
            self.run_sql("INSERT INTO faults VALUES (?, ?)", job, fault)
        if fault == "declined":
            raise duly.Fail("declined")
        if fault == "timeout before the effect":
            time.sleep(2 * TIMEOUT)
        if fault not in ("lost request", "no-op"):
            delay = random.uniform(0, 0.9 * SETTLES) if fault == "late effect" else 0
            self._insert_payment(key, job, account, delay, deduplicate="dedupes" in OPTIONS.get(contract, ()))
        if fault == "timeout after the effect":
            time.sleep(2 * TIMEOUT)
        if fault in ("lost request", "lost response", "late effect"):
            raise ConnectionError(fault)

    def _insert_payment(self, key: str, job: int, account: int, delay: float, deduplicate: bool) -> None:
        self.run_sql(
            "INSERT INTO payments SELECT ?, ?, ?, ? WHERE NOT (? AND EXISTS (SELECT 1 FROM payments WHERE key = ?))",
            *(key, job, account, time.time() + delay, deduplicate, key),
        )

    def find(self, key: str) -> list[tuple]:
        if not self.is_reliable and random.random() < 0.01:
            raise ConnectionError("the look-up failed")
        return self.run_sql("SELECT job FROM payments WHERE key = ? AND lands_at <= ?", key, time.time())

    def has_credit(self, account: int) -> bool:
        return self.run_sql("SELECT count(*) FROM payments WHERE account = ?", account)[0][0] < CREDIT


def make_tool(contract: str, release: int) -> duly.Tool:
    """Odd releases have one more optional parameter, and every third release gives the bare tool a `resource`."""

    def pay(job: int, account: int, group: int, reason: str, ctx: duly.Context[Bank]) -> None:
        ctx.deps.pay(job, account, ctx.key, contract)

    def pay_with_option(
        job: int, account: int, group: int, reason: str, ctx: duly.Context[Bank], notify: bool = False
    ) -> None:
        pay(job, account, group, reason, ctx)

    function = pay_with_option if release % 2 else pay
    if contract == "bare":
        return duly.write(function, name=contract, **({"resource": "job:{job}"} if release % 3 == 2 else {}))
    limit = duly.Limit(LIMIT, per="tenant", by="group")
    declared = duly.write(
        function, name=contract, resource="{account}", timeout=TIMEOUT, limits=limit, **OPTIONS.get(contract, {})
    )
    declared.rule(lambda account, ctx: ctx.deps.has_credit(account))
    if contract not in WITHOUT_VERIFY:
        declared.verify(lambda ctx: ctx.deps.find(ctx.key))
    return declared


def open_runtime(ledger: str, bank: Bank, lease: float, release: int = 0) -> duly.Runtime:
    return duly.Runtime(
        [make_tool(contract, release) for contract in dict.fromkeys(CONTRACTS)], ledger, deps=bank, lease=lease
    )


def make_call(job: int, wording: int = 0) -> duly.Proposal:
    """Neighbouring jobs, which run at about the same time, share accounts: some get more jobs than their credit."""
    account = job // 60 * 12 + random.Random(job).randrange(12)
    contract = CONTRACTS[job % len(CONTRACTS)]
    if contract == "bare":
        account = -job  # no rule guards this tool
    arguments = {"job": job, "account": account, "group": job // 30, "reason": "it is due" + " again" * wording}
    return duly.Proposal(contract, arguments)
