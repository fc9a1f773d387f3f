"""Compares the ledger, and what each caller received, with the bank's database."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import duly
from benchmarks.chaos.bank import CREDIT, LIMIT, Bank, make_call


@dataclass
class Audit:
    statuses: Counter[str] = field(default_factory=Counter)
    last_statuses: Counter[str] = field(default_factory=Counter)  # what the callers received last
    faults: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)  # by the reason
    violations: dict[str, list[object]] = field(default_factory=dict)  # each kind, with the jobs concerned
    memory: list[tuple[int, int]] = field(default_factory=list)  # of the worker that was never killed: job, kilobytes


def audit_ledger(runtime: duly.Runtime, bank: Bank, survivor_pid: int) -> Audit:
    result = Audit(faults=Counter(fault for (fault,) in bank.run_sql("SELECT fault FROM faults")))
    result.memory = bank.run_sql("SELECT jobs, kilobytes FROM memory WHERE pid = ? ORDER BY jobs", survivor_pid)
    paid = Counter(job for (job,) in bank.run_sql("SELECT job FROM payments"))
    no_op_jobs = {job for (job,) in bank.run_sql("SELECT job FROM faults WHERE fault = 'no-op'")}
    recorded, ids, unexplained = defaultdict(list), set(), []
    for outcome in runtime.operations():
        job = outcome.arguments["job"]
        ids.add(outcome.operation_id)
        recorded[job].append(outcome.status)
        result.statuses[outcome.status] += 1
        if outcome.status == "unknown":
            reason = _explain_unknown(outcome.action, paid[job] > 0, job in no_op_jobs)
            result.unknown[reason] += 1
            if reason == UNEXPLAINED:
                unexplained.append((job, outcome.action, paid[job], outcome.errors[0].code))
    received = bank.run_sql("SELECT job, status, operation_id FROM jobs")
    result.last_statuses.update(status for _, status, _ in received)
    accounts = Counter(make_call(job).arguments["account"] for job in paid.elements())
    groups = Counter((make_call(job).action, make_call(job).arguments["group"]) for job in paid.elements())
    result.violations = {
        "double effects": [job for job, count in paid.items() if count > 1],
        "false statuses": [job for job, status, _ in received if not _is_true_status(status, recorded[job], paid[job])],
        "lost operations": [
            job
            for job, status, id in received
            if not status or (id and id not in ids) or (paid[job] and not recorded[job])
        ],
        "rules exceeded": [account for account, count in accounts.items() if count > CREDIT],
        "limits exceeded": [group for group, count in groups.items() if count > LIMIT and group[0] != "bare"],
        "unknown without cause": unexplained,
    }
    return result


def _is_true_status(received: str, recorded: list[str], payments: int) -> bool:
    success_count = recorded.count("success")
    in_ledger = success_count <= payments <= success_count + recorded.count("unknown")
    claims_payment = {"success": True, "paid earlier": True, "failure": False, "rejected": False}
    return in_ledger and (received not in claims_payment or claims_payment[received] == (payments > 0))


UNEXPLAINED = "it should have become final"


def _explain_unknown(contract: str, paid: bool, was_no_op: bool) -> str:
    if contract in ("bare", "unverified"):
        return "the tool declares neither `verify` nor `dedupes`"
    if contract == "dedupes":
        return "no `verify`, and three sends gave no answer"
    if paid:
        return UNEXPLAINED
    if was_no_op:
        return "the backend answered yes, and `verify` finds nothing"
    return "`verify` finds nothing, and there is no `settles`" if contract == "verify" else UNEXPLAINED
