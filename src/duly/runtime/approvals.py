"""Reviews by people: approving, denying and resolving an operation. Recording one does not need the tool."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from duly.core import Check, Principal, Problem, Rejected
from duly.core.errors import check_type
from duly.core.results import serialize_result
from duly.core.serialization import Mask, decode_json, encode_json
from duly.ledger import Transaction
from duly.ledger.operations import (
    Approver,
    NoSuchOperation,
    Operation,
    OperationChanges,
    apply_transition,
    get_operation,
    has_transition_since,
    lock_operation,
)
from duly.runtime.environment import Environment
from duly.runtime.execution import reject_stored
from duly.runtime.policy import dry_run_policy, evaluate_policy
from duly.runtime.reports import clear_errors, mark_compensated
from duly.runtime.requirements import CONFIRMATION_REQUIRED, describe_scopes, find_requirements, list_unmet_quorums

APPROVE_SCOPE = "approve"

RESOLVED_NOT_APPLIED = Problem("not_applied", "A person found that it did not happen.")

type ReviewAction = Literal["approve", "deny", "resolve", "advance"]
type Review = Callable[[Transaction, Operation, Principal], Operation]


class VersionConflictError(Rejected):
    """The operation has changed since the reviewer saw it. Nothing was recorded."""


# Who may review


def get_review_actions(operation: Operation, principal: Principal) -> frozenset[ReviewAction]:
    """Return the actions that `principal` may apply to `operation` now. "approve" includes confirming."""
    if principal.tenant != operation.tenant:
        return frozenset()
    is_requester, is_approver = principal.id == operation.principal, not _explain_not_approver(operation, principal)
    allowed: dict[ReviewAction, bool] = {
        "approve": operation.state == "pending"
        and (
            is_requester
            if "confirm" in operation.required_approvals
            else is_approver and _is_needed(operation, principal)
        ),
        "deny": operation.state in ("pending", "approved") and (is_requester or is_approver),
        "resolve": operation.state in ("unknown", "accepted") and is_approver,
        "advance": operation.state in ("approved", "unknown", "accepted") and is_approver,
    }
    return frozenset(action for action, is_allowed in allowed.items() if is_allowed)


def _explain_not_approver(operation: Operation, principal: Principal) -> str:
    """Return why `principal` is not an approver of `operation`, or "" if they are."""
    if principal.id == operation.principal:
        return "Nobody approves or resolves their own request."
    return "" if APPROVE_SCOPE in principal.scopes else f"{principal.id} lacks the scope `{APPROVE_SCOPE}`."


def _is_needed(operation: Operation, principal: Principal) -> bool:
    """Return whether an approval by `principal` would count towards a quorum that is not met."""
    approvers = _add_approver(operation.approvers, principal)
    unmet = list_unmet_quorums(operation.get_quorums(), operation.approvers)
    return any(quorum.count_approvers(approvers) > quorum.count_approvers(operation.approvers) for quorum in unmet)


def _add_approver(approvers: tuple[Approver, ...], principal: Principal) -> tuple[Approver, ...]:
    """A principal who approves again, possibly with other scopes, still has one entry."""
    scopes = {approver.id: set(approver.scopes) for approver in approvers}
    scopes.setdefault(principal.id, set()).update(principal.scopes)
    return tuple(Approver(approver_id, tuple(sorted(names))) for approver_id, names in scopes.items())


def _require_approver(operation: Operation, principal: Principal) -> None:
    if reason := _explain_not_approver(operation, principal):
        raise _make_error("forbidden", reason)


def _make_error(code: str, message: str) -> Rejected:
    return Rejected("authorization", [Problem(code, message)])


# Recording a review


def check_operation_id(operation_id: object) -> None:
    check_type(
        "operation_id", operation_id, str, "the string in an outcome's `operation_id`, which reads and rejections lack"
    )


def record_review(
    review: Review, operation_id: str, by: Principal, expected_version: int | None, transaction: Transaction
) -> Operation:
    """Lock the operation, compare its version, and apply `review`. Raises `Rejected`."""
    check_operation_id(operation_id)
    check_type("by", by, Principal, "a duly.Principal")
    operation = lock_operation(transaction, operation_id)
    if operation.tenant != by.tenant:
        raise NoSuchOperation(operation_id)  # another tenant must not learn that it exists
    if expected_version is not None and has_transition_since(transaction, operation, expected_version):
        message = f"{operation_id} has changed since expected_version={expected_version!r}. Read it again."
        raise VersionConflictError("authorization", [Problem("version_conflict", message)])
    return review(transaction, operation, by)


def approve_operation(
    transaction: Transaction, operation: Operation, by: Principal, *, edits: Mapping[str, Any]
) -> Operation:
    is_confirmation = by.id == operation.principal and "confirm" in (*operation.required_approvals, *operation.granted)
    if not is_confirmation or (operation.state == "pending" and "confirm" in operation.granted):
        _require_approver(operation, by)
    if operation.state == "approved" and _merge_edits(operation, edits) != operation.edits:
        raise _make_error("conflict", "It is already approved with other arguments, and will run unless it is denied.")
    if operation.state != "pending":
        return operation
    if "confirm" in operation.required_approvals and not is_confirmation:
        raise _make_error("forbidden", f"{operation.principal} must confirm it first: nobody else can.")
    changes = _get_edit_changes(operation, by, edits)
    reviewed = replace(operation, **changes)
    if not is_confirmation:
        if not _is_needed(reviewed, by):
            return _ignore_repeated_approval(reviewed, by)
        changes["approvers"] = _add_approver(reviewed.approvers, by)
    required = find_requirements((), operation.get_quorums(), changes.get("approvers", operation.approvers))
    granted = ("confirm",) if is_confirmation or "confirm" in operation.granted else ()
    changes["required_approvals"] = required.names
    if required:
        # An approver still needs the reasons for the confirmation, such as the source of an untrusted value.
        reasons = [_mark_confirmed(error) for error in operation.errors if error.code != "approval_required"]
        changes |= {"granted": granted, "quorums": required.quorums, "errors": (*reasons, *required.errors)}
        return apply_transition(
            transaction, operation, "confirm" if is_confirmation else "add_approval", by.id, **changes
        )
    changes["granted"] = (*granted, "approval") if required.quorums else granted
    return apply_transition(transaction, operation, "approve", by.id, **changes)


def _mark_confirmed(error: Problem) -> Problem:
    """Return the reason for a confirmation as it reads once that has been given."""
    message = error.message.replace(f". {CONFIRMATION_REQUIRED.message}", ". The requester has confirmed it.")
    return Problem(error.code, message, error.path)


def _ignore_repeated_approval(operation: Operation, by: Principal) -> Operation:
    """Return `operation` if `by` has approved it already. Otherwise `by` lacks a scope, so raise `Rejected`."""
    if any(approver.id == by.id for approver in operation.approvers):
        return operation
    unmet = list_unmet_quorums(operation.get_quorums(), operation.approvers)
    missing = dict.fromkeys(describe_scopes(sorted(set(quorum.scopes) - by.scopes)) for quorum in unmet)
    raise _make_error("forbidden", f"{by.id} lacks {', or '.join(missing)}.")


def deny_operation(transaction: Transaction, operation: Operation, by: Principal, *, reason: str) -> Operation:
    is_requester = by.id == operation.principal
    if not is_requester:
        _require_approver(operation, by)
    if "deny" not in get_review_actions(operation, by):
        return operation
    summary = "The requester withdrew it." if is_requester else "A person denied it."
    error = Problem("denied", serialize_result(f"{summary} {reason or ''}".strip()))
    return apply_transition(transaction, operation, "deny", by.id, errors=(error,), layer="authorization")


def resolve_operation(transaction: Transaction, operation: Operation, by: Principal, *, applied: bool) -> Operation:
    check_type("applied", applied, bool, "True or False")  # the string "false" from a form is truthy
    _require_approver(operation, by)
    if operation.is_settled and operation.state != "accepted":
        return operation
    if "resolve" not in get_review_actions(operation, by):
        raise _make_error("not_unknown", f"{operation.id} is {operation.state}. Only an unknown write can be resolved.")
    if applied:
        resolved = apply_transition(transaction, operation, "resolve_applied", by.id, **clear_errors())
        return mark_compensated(transaction, resolved)
    errors = (RESOLVED_NOT_APPLIED,)
    return apply_transition(transaction, operation, "resolve_not_applied", by.id, errors=errors, retryable=True)


# An approver's edits


def _get_edit_changes(operation: Operation, by: Principal, edits: Mapping[str, Any]) -> OperationChanges:
    """Return the changes that record `edits`, if they change a value. The earlier approvals were for other values."""
    merged = _merge_edits(operation, edits)
    names = [name for name in merged if name not in operation.edits or merged[name] != operation.edits[name]]
    if not names:
        return {}
    decimals = {name: str(edits[name]) for name in names if isinstance(edits[name], Decimal)}
    return {
        "edits": merged,
        "entered_decimals": operation.entered_decimals | decimals,
        "editors": operation.editors | dict.fromkeys(names, by.id),
        "original_arguments": operation.original_arguments or operation.arguments,
        "approvers": (),
    }


async def refresh_preview(env: Environment, operation: Operation) -> Operation:
    """After an edit that leaves an operation pending, compute its preview for the remaining approvers."""
    is_outdated = operation.preview is not None and operation.previewed_edits != operation.edits
    if not (operation.state == "pending" and is_outdated and (tool := env.registry.find_tool(operation))):
        return operation
    try:
        evaluation = await evaluate_policy(env, env.registry.restore_call(operation, tool), operation)
    except Rejected as rejection:
        return await env.write_ledger(partial(reject_stored, operation, rejection))

    def store_preview(transaction: Transaction) -> Operation:
        current = lock_operation(transaction, operation.id)
        if current.version != operation.version:
            return current
        return apply_transition(transaction, current, "preview", **evaluation.get_preview_changes(operation.edits))

    return await env.write_ledger(store_preview)


async def dry_run_edits(env: Environment, operation_id: str, edits: Mapping[str, Any]) -> Check:
    """Return what would reject the operation if it were approved with `edits`. The messages are masked."""
    operation = await env.read_ledger(lambda transaction: get_operation(transaction, operation_id))
    if not edits or not (tool := env.registry.find_tool(operation)):
        return Check()
    try:
        edited = replace(operation, edits=_merge_edits(operation, edits))
        await dry_run_policy(env, env.registry.restore_call(edited, tool), edited)
    except Rejected as rejection:
        converted = {name: _convert_to_json(value) for name, value in edits.items()}  # as the rules received them
        versions = (operation.proposed or {}, operation.edits, edits, converted)
        mask = Mask(operation.arguments, operation.sensitive, *versions)
        errors = [Problem(error.code, mask(error.message), error.path) for error in rejection.errors]
        return Check(errors, rejection.layer)
    return Check()


def _merge_edits(operation: Operation, edits: Mapping[str, Any]) -> dict[str, Any]:
    """Add those of `edits` that change a value to the operation's. Raises `Rejected` if one is not allowed."""
    current = operation.arguments | operation.edits
    values = {name: _convert_to_json(value) for name, value in edits.items()}
    changed = {
        name: value for name, value in values.items() if name not in current or not _is_same_value(current[name], value)
    }
    if forbidden := [name for name in changed if name not in operation.editable]:
        editable = ", ".join(operation.editable) or "none"
        raise _make_error(
            "not_editable", f"`{forbidden[0]}` cannot be changed. The editable arguments are: {editable}."
        )
    return operation.edits | changed


def _is_same_value(stored: Any, value: Any) -> bool:
    """An approver may repeat a number as a string, as a form or JSON with a decimal does."""
    if type(stored) in (int, float, Decimal) and isinstance(value, str):
        with suppress(ArithmeticError):
            return Decimal(str(stored)) == Decimal(value)
    return bool(stored == value)


def _convert_to_json(value: Any) -> Any:
    try:
        return decode_json(encode_json(value))  # keeps a Decimal a number, as a tool with a JSON Schema requires
    except TypeError, ValueError:
        return serialize_result(value)
