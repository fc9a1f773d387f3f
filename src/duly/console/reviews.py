"""Review forms: the fields for editing arguments, and submitting an approval, denial or resolution."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from duly.concurrency import ASYNC_IO
from duly.console.auth import User
from duly.console.parameters import Form
from duly.console.rendering import escape_invisible, format_value, make_mask, make_view
from duly.core import Problem, Rejected
from duly.core.serialization import Mask, decode_json
from duly.ledger import Transaction
from duly.ledger.operations import Operation, has_transition_since
from duly.runtime import Runtime
from duly.runtime.approvals import VersionConflictError, get_review_actions

REVIEW_ACTIONS = ("approve", "deny", "applied", "not-applied", "advance")
MAX_REASON_LENGTH = 1_000
MAX_FEEDBACK_ENTRIES = 100
EDIT_PREFIX, REQUIRED_PREFIX = "edit.", "required."
TYPE_LABELS: frozendict[type, str] = frozendict(
    {str: "text", bool: "true or false", int: "a number", float: "a number", Decimal: "a number"}
)
PARSE_ERRORS = (ValueError, ArithmeticError, RecursionError)

VERSION_CONFLICT = Problem("version_conflict", "The operation has changed since the form was rendered.")
ATTEMPT_RUNNING = Problem("attempt_running", "It cannot be resolved as not applied while an attempt is running.")
ADVANCE_FORBIDDEN = Problem("forbidden", "Only an approver can run or check this operation.")
REASON_TOO_LONG = Problem("invalid_reason", f"`reason` must have at most {MAX_REASON_LENGTH} characters.")


@dataclass(frozen=True)
class Feedback:
    """What the operation's page reports about the review that redirected to it.

    Attributes:
        form: The fields of a refused form, and `problems` the reasons.
        check_result: Why a check at `checked_at` left the write unsettled, as a key of `CHECK_LABELS`.
    """

    form: Form = frozendict()
    problems: Sequence[Problem] = ()
    check_result: str = ""
    checked_at: float = 0

    @property
    def status_code(self) -> int:
        return {"version_conflict": 409, "forbidden": 403}.get(self.problems[0].code, 422) if self.problems else 200


class FeedbackStore:
    """Holds feedback in memory from a review's redirect until the request that follows it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, str], Feedback] = {}

    def add(self, feedback: Feedback, user: User, operation_id: str) -> str:
        """Return a token with which the same session can `pop` the feedback."""
        if len(self._entries) >= MAX_FEEDBACK_ENTRIES:
            del self._entries[next(iter(self._entries))]
        token = secrets.token_hex(8)
        self._entries[token, user.csrf_token, operation_id] = feedback
        return token

    def pop(self, token: str, user: User, operation_id: str) -> Feedback:
        return self._entries.pop((token, user.csrf_token, operation_id), Feedback())


async def submit_review(runtime: Runtime, user: User, operation_id: str, action: str, form: Form) -> Feedback:
    """Apply a review action to the version of the operation that the form was rendered from.

    Args:
        runtime: The runtime that records the action, and runs an approved write if it has the tool.
        user: The reviewer.
        operation_id: The operation under review.
        action: One of `REVIEW_ACTIONS`.
        form: The submitted fields.

    Returns:
        The result of a check that did not settle the write, and otherwise empty feedback.

    Raises:
        VersionConflictError: The operation has changed since the form was rendered.
        Rejected: The form is invalid, or `user` may not take `action`. Nothing was changed.
    """
    version_text = form.get("version", "")
    version = int(version_text) if version_text.isdecimal() and len(version_text) < 10 else 0

    def read_operation(transaction: Transaction) -> tuple[Operation, float]:
        operation = user.get_operation(transaction, operation_id)
        if has_transition_since(transaction, operation, version):
            raise VersionConflictError("authorization", [VERSION_CONFLICT])
        return operation, transaction.now

    operation, now = await runtime.ledger.read(ASYNC_IO, read_operation)
    reviewer, feedback = user.principal, Feedback()
    match action:
        case "approve":
            await _approve_operation(runtime, user, operation, form, version)
        case "deny":
            reason = " ".join(form.get("reason", "").split())
            if len(reason) > MAX_REASON_LENGTH:
                raise Rejected("schema", [REASON_TOO_LONG])
            await runtime.adeny(operation_id, reviewer, reason, expected_version=version)
        case "advance":
            if "advance" not in get_review_actions(operation, reviewer):
                raise Rejected("authorization", [ADVANCE_FORBIDDEN])
            feedback = await _advance_operation(runtime, operation)
        case _:
            # An attempt cannot start without a transition, so this check holds until the commit.
            if action == "not-applied" and make_view(operation, now).attempt_running:
                raise Rejected("effect", [ATTEMPT_RUNNING])
            await runtime.aresolve(operation_id, reviewer, action == "applied", expected_version=version)
    if operation.batch and runtime.tools:  # the rest of its atomic batch has waited for this write
        await runtime.executor.resume_batches(ASYNC_IO)
    return feedback


async def _approve_operation(runtime: Runtime, user: User, operation: Operation, form: Form, version: int) -> None:
    edits = parse_edits(operation, form)
    # An approved edit that fails is rejected permanently, so check it first. Rule messages are for approvers.
    if edits and "approve" in get_review_actions(operation, user.principal):
        check = await runtime.acheck_edits(operation.id, edits)
        if check.errors:
            raise Rejected(check.layer or "rules", check.errors)
    await runtime.aapprove(operation.id, user.principal, edits, expected_version=version)


async def _advance_operation(runtime: Runtime, operation: Operation) -> Feedback:
    check_result = "unsettled"

    def record_lookup(is_missing: bool) -> None:
        nonlocal check_result
        check_result = "not_found" if is_missing else "lookup_failed"

    outcome = await runtime.executor.advance_operation(ASYNC_IO, operation.id, on_unverified=record_lookup)
    if outcome.status not in ("unknown", "accepted") or operation.state == "approved":
        return Feedback()
    now = await runtime.ledger.read(ASYNC_IO, lambda transaction: transaction.now)
    return Feedback(check_result=check_result, checked_at=now)


@dataclass(frozen=True)
class EditField:
    """The form field of an editable argument.

    Attributes:
        name: The argument's name.
        type_label: The JSON type that the text must have, as shown to the user.
        text: The field's initial text.
        hidden: The stored value cannot be shown, so an empty field keeps it.
        required: The submitted text cannot be echoed, so the user must enter it again.
    """

    name: str
    type_label: str
    text: str
    hidden: bool
    required: bool = False

    @property
    def input_name(self) -> str:
        return EDIT_PREFIX + self.name

    def get_submitted_text(self, form: Form) -> str:
        return form.get(self.input_name, self.text).replace("\r\n", "\n")

    def is_missing(self, form: Form) -> bool:
        return REQUIRED_PREFIX + self.name in form and not form.get(self.input_name)

    def parse_text(self, text: str) -> Any:
        value = text if self.type_label == "text" else decode_json(text.strip())
        if self.type_label not in ("JSON", _get_type_label(value)):
            raise ValueError(self.type_label)
        return Decimal(text) if isinstance(value, float) else value  # a float has no trailing zeros


def parse_edits(operation: Operation, form: Form) -> dict[str, Any]:
    """Return the changed fields of `form` as JSON values. Raises `Rejected` for an unknown, missing or invalid one."""
    fields, edits = _make_fields(operation), {}
    unknown_keys = {key for key in form if key.startswith(EDIT_PREFIX)} - {field.input_name for field in fields}
    problems = [
        Problem("not_editable", f"`{key.removeprefix(EDIT_PREFIX)}` cannot be changed.") for key in sorted(unknown_keys)
    ]
    for field in fields:
        name, text = field.name, field.get_submitted_text(form)
        if field.is_missing(form):
            problems.append(Problem(f"missing_{name}", f"Enter `{name}` again, or discard the changes."))
        elif text != field.text:
            try:
                edits[name] = field.parse_text(text)
            except PARSE_ERRORS:
                example = ", such as 1250.5" if field.type_label == "a number" else ""
                problems.append(Problem(f"invalid_{name}", f"`{name}` must be {field.type_label}{example}."))
    if problems:
        raise Rejected("schema", problems)
    return edits


@dataclass(frozen=True)
class FormState:
    """The contents of an operation's review forms. `locked_names` are editable, but not in the console."""

    fields: list[EditField]
    locked_names: list[str]
    has_unsaved_edits: bool
    reason: str


def get_form_state(operation: Operation, form: Form) -> FormState:
    """Return the contents of the review forms, filled in from a refused `form`, which may be empty."""
    mask = _make_form_mask(operation, form)
    return FormState(
        fields=[_restore_field(field, form, mask) for field in _make_fields(operation)],
        locked_names=[name for name in operation.editable if _is_locked(operation, name)],
        has_unsaved_edits=any(key.startswith(EDIT_PREFIX) for key in form),
        reason=mask(form.get("reason", "")),
    )


def _make_fields(operation: Operation) -> list[EditField]:
    arguments, mask, fields = operation.arguments | operation.edits, make_mask(operation), []
    for name in operation.editable:
        if _is_locked(operation, name):
            continue
        value = arguments.get(name)
        text = value if isinstance(value, str) else format_value(value)
        hidden = not _can_display(name, value, text, mask)
        fields.append(EditField(name, _get_type_label(value), "" if hidden else text, hidden))
    return fields


def _restore_field(field: EditField, form: Form, mask: Mask) -> EditField:
    """Text that cannot be echoed makes the field `required`, since an empty field would keep the stored value."""
    text = field.get_submitted_text(form)
    if field.is_missing(form) or (text != field.text and not _can_display(field.name, text, text, mask)):
        return replace(field, text="", required=True)
    return replace(field, text=text)


def _can_display(name: str, value: Any, text: str, mask: Mask) -> bool:
    return mask({name: value}) == {name: value} and escape_invisible(text) == text


def _make_form_mask(operation: Operation, form: Form) -> Mask:
    """Return a mask for the stored sensitive values and for those in `form`, whether or not they parse."""
    texts = {name: form.get(EDIT_PREFIX + name, "").strip() for name in operation.sensitive}
    values = {}
    for name, text in texts.items():
        with suppress(*PARSE_ERRORS):
            values[name] = decode_json(text)
    return make_mask(operation, texts, values)


def _is_locked(operation: Operation, name: str) -> bool:
    """Whether a sensitive value recurs in the record. Replacing it would leave the other occurrences unmasked."""
    others = [operation.request, operation.facts, *(item for key, item in operation.arguments.items() if key != name)]
    return name in operation.sensitive and Mask(operation.arguments, [name])(others) != others


def _get_type_label(value: Any) -> str:
    return TYPE_LABELS.get(type(value), "JSON")
