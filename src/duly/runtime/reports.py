"""Results that an asynchronous backend reports after it has accepted a write, and the references that find them."""

import logging
from typing import Any, NamedTuple
from uuid import UUID

from duly.core import Problem, Rejected
from duly.core.errors import validate_identifier
from duly.core.serialization import decode_json, format_json
from duly.ledger import Transaction
from duly.ledger.operations import (
    Operation,
    OperationChanges,
    apply_transition,
    lock_existing,
    lock_operation,
    set_keys,
)
from duly.runtime.fingerprints import compute_digest

log = logging.getLogger("duly")

COMPENSATED = Problem("compensated", "It was done, and then undone because its batch failed.")
REPORTED_NOT_APPLIED = Problem("not_applied", "The backend accepted it, and later reported that it was not applied.")
AMBIGUOUS_REFERENCE = Problem("conflict", "Writes of several tenants have this `reference`. Pass `tenant`.")


class Report(NamedTuple):
    """A backend's final result for one write. `evidence` holds JSON values."""

    applied: bool
    evidence: Any = None


def normalize_reference(reference: object) -> str:
    """Return a backend's id as text, so that 7 in a response equals "7" in a webhook. Raises `ValueError`."""
    is_id = isinstance(reference, int | UUID) and not isinstance(reference, bool)
    return validate_identifier("`reference`", str(reference) if is_id else reference)


def lock_reference(transaction: Transaction, reference: str) -> str:
    """Lock a reference and return its lookup key. Every writer takes this lock before that of an operation."""
    reference_key = f"{compute_digest('reference', reference)}&"
    transaction.acquire_locks([reference_key])
    return reference_key


def register_reference(transaction: Transaction, operation: Operation, reference: str) -> Operation:
    """Make `reference` find a locked operation, and apply the report that arrived before it, if there is one."""
    reference_key = lock_reference(transaction, reference)
    set_keys(transaction, [(reference_key + operation.id, operation.id)])
    if rows := transaction.fetch_rows("pop_early_reports", reference_key=reference_key, tenant=operation.tenant):
        applied, evidence = max(rows)
        return _apply_report(transaction, operation, Report(bool(applied), decode_json(evidence)))
    return operation


def record_report(reference: str, tenant: str | None, report: Report, transaction: Transaction) -> list[Operation]:
    """Apply `report` to the accepted writes that have `reference`, or else to the latest write that had it.

    Returns:
        Those operations. If there are none, the report is stored until a write returns the reference.

    Raises:
        Rejected: `tenant` is None, and writes of several tenants have the reference.
    """
    reference_key = lock_reference(transaction, reference)
    rows = transaction.fetch_rows("list_ids_by_reference", prefix=reference_key)
    locked = lock_existing(transaction, (operation_id for (operation_id,) in rows))
    matches = [operation for operation in locked if tenant in (None, operation.tenant)]
    if len({operation.tenant for operation in matches}) > 1:
        raise Rejected("effect", [AMBIGUOUS_REFERENCE])
    if not matches:
        columns = {"tenant": tenant or "", "applied": int(report.applied), "evidence": format_json(report.evidence)}
        transaction.execute_query("save_early_report", reference_key=reference_key, now=transaction.now, **columns)
    targets = [operation for operation in matches if operation.state == "accepted"] or matches[-1:]
    return [_apply_report(transaction, operation, report) for operation in targets]


def _apply_report(transaction: Transaction, operation: Operation, report: Report) -> Operation:
    """Reports arrive in any order, so "applied" always prevails: a wrong `failure` would let the write run twice."""
    evidence = None if operation.pruned else report.evidence
    match operation.state, report.applied:
        case "accepted" | "failure", True if COMPENSATED not in operation.errors:
            changes = clear_errors() | {"evidence": evidence, "verified_at": transaction.now}
            if operation.state == "failure":
                log.warning("%s was recorded as a failure, and is now reported as applied.", operation.id)
                changes["undelivered"] = True
            else:
                changes["received_by"] = operation.received_by
            return mark_compensated(transaction, apply_transition(transaction, operation, "report_applied", **changes))
        case "accepted", False:
            changes = {"errors": (REPORTED_NOT_APPLIED,), "layer": "effect", "retryable": True, "evidence": evidence}
            changes |= {"undelivered": False, "unclaimed": False}  # so that the next identical call runs
            return apply_transition(transaction, operation, "report_not_applied", **changes)
        case "success", False:
            log.warning("%s is reported as not applied, and stays a success. Check it in the backend.", operation.id)
            return apply_transition(transaction, operation, "report_not_applied")
    return operation


def clear_errors() -> OperationChanges:
    return {"errors": (), "layer": None, "retryable": False, "partial": None, "is_key_reusable": False}


def mark_compensated(transaction: Transaction, operation: Operation) -> Operation:
    """If `operation` is a successful compensation, fail its original in the same commit. Returns `operation`."""
    if operation.undoes and operation.state == "success":
        original = lock_operation(transaction, operation.undoes)
        if original.state == "success":
            changes: OperationChanges = {"errors": (COMPENSATED,), "layer": "effect", "undelivered": True}
            changes |= {"value": None, "evidence": None, "verified_at": None}
            apply_transition(transaction, original, "compensate", **changes)
    return operation
