"""Rendering pages: the masked view of an operation, its timeline, text escaping, and the template environment."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse

from duly.console.auth import User
from duly.console.statistics import STATUS_ORDER, stack_segments
from duly.core import Layer, Problem
from duly.core.serialization import MASK, MIN_SECRET_LENGTH, Mask, format_json
from duly.ledger import operations
from duly.ledger.operations import Operation, State

# Characters that `str.isprintable` accepts but that have no glyph: fillers, variation selectors and blank Braille.
BLANK_PATTERN = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
NON_ASCII_PATTERN = re.compile(r"[^ -~\n]")  # control characters too
MAX_INLINE_JSON_LENGTH = 50
DURATION_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))

EVENT_LABELS = frozendict(
    propose="Proposed, awaiting review",
    confirm="Confirmed",
    add_approval="Approval added",
    preview="Preview updated",
    approve="Approved",
    deny="Denied",
    expire="Expired",
    queue="Queued in its batch",
    refuse="Rejected when checked again",
    start="Sent to the tool",
    succeed="Succeeded",
    fail="Failed",
    doubt="Ended with an unknown result",
    lapse="Its process died or stalled",
    resend="Sent again, with the same key",
    resolve_applied="Resolved as applied",
    resolve_not_applied="Resolved as not applied",
    land_late="Took effect late",
    compensate="Undone, because its batch failed",
    return_late="An earlier attempt returned",
    accept="Accepted by the backend",
    report_applied="Reported as applied",
    report_not_applied="Reported as not applied",
    tell="Outcome delivered to the requester",
)
EFFECT_LABELS = frozendict(
    approved="Not run yet",
    queued="Waits for its batch",
    running="Running",
    unknown="May have happened",
    accepted="Accepted, not final",
    success="Done",
    failure="Did not happen",
    rejected="Not run",
)
VERDICT_LABELS = frozendict(reject="rejected", hold="held", replay="replayed")
CHECK_LABELS = frozendict(
    not_found="Its effect was not found. It may still take effect.",
    lookup_failed="Its effect could not be looked up. The console’s log has the cause.",
    unsettled="Its effect could not be looked up, and it is still not settled.",
)


class Edit(NamedTuple):
    """The value that was proposed for an argument, and the principal that replaced it.

    Attributes:
        entered: The argument's current value with the trailing zeros that `editor` entered, if it is a decimal.
    """

    proposed: Any
    editor: str
    entered: Decimal | None


class QuorumProgress(NamedTuple):
    scopes: tuple[str, ...]
    approver_count: int
    required_count: int


@dataclass(frozen=True, slots=True)
class OperationView:
    """An operation with its sensitive values masked. Templates and search use this, never the stored record."""

    id: str
    state: State
    layer: Layer | None
    created_at: float
    started_at: float
    due_at: float | None
    verified_at: float | None
    principal: str
    action: str
    key: str
    required_approvals: tuple[str, ...]
    pruned: bool
    undoes: str | None
    was_edited: bool
    approvers: list[str]
    quorums: list[QuorumProgress]
    attempt_running: bool  # an attempt has not returned and its process is alive, so it may still take effect
    # The remaining fields are masked.
    request: str
    arguments: dict[str, Any]
    edits: dict[str, Edit]
    preview: Any
    reference: str
    resources: list[str]
    facts: dict[str, Any]
    errors: list[Problem]
    value: Any
    partial: Any
    evidence: Any


def make_view(operation: Operation, now: float) -> OperationView:
    """Return the masked view of `operation` at the ledger time `now`."""
    mask, outcome = make_mask(operation), operation.to_outcome()
    arguments = mask(outcome.arguments)
    return OperationView(
        id=operation.id,
        state=operation.state,
        layer=outcome.layer,
        created_at=operation.created_at,
        started_at=operation.first_sent_at,
        due_at=operation.due_at,
        verified_at=operation.verified_at,
        principal=operation.principal,
        action=operation.action,
        key=operation.key,
        required_approvals=operation.required_approvals,
        pruned=operation.pruned,
        undoes=operation.undoes,
        was_edited=bool(operation.edits) or len(operation.digests) > 1,
        approvers=outcome.approvers,
        quorums=[
            QuorumProgress(each.scopes, each.count_approvers(operation.approvers), each.count)
            for each in operation.get_quorums()
        ],
        attempt_running=operation.in_flight > 0 and operation.alive_until > now,
        request=MASK if operation.pruned and operation.sensitive else mask(operation.request),
        arguments=arguments,
        edits={
            name: Edit(
                proposed=mask({name: outcome.proposed_arguments.get(name)})[name],
                editor=operation.editors.get(name, ""),
                entered=_get_entered_decimal(operation.entered_decimals.get(name), arguments.get(name), mask),
            )
            for name in operation.editors.keys() | operation.edits.keys()
        },
        preview=mask(outcome.preview),
        reference=mask(operation.reference or ""),
        resources=_mask_resources(operation, mask),
        facts=mask(operation.facts),
        errors=[Problem(mask(error.code), mask(error.message), error.path) for error in outcome.errors],
        value=mask(operation.value),
        partial=mask(operation.partial),
        evidence=mask(operation.evidence),
    )


def _get_entered_decimal(text: str | None, value: Any, mask: Mask) -> Decimal | None:
    """Return `text` as a Decimal, unless masking, validation or a later edit has made `value` differ from it."""
    if text is None or mask(text) != text or type(value) not in (int, float, Decimal):
        return None
    return Decimal(text) if Decimal(text) == Decimal(str(value)) else None


def make_mask(operation: Operation, *edits: dict[str, Any]) -> Mask:
    """Return a mask for every value of the sensitive arguments: proposed, validated, edited, or in `edits`."""
    versions = [
        operation.proposed or {},
        operation.original_arguments or {},
        operation.arguments,
        operation.edits,
        *edits,
    ]
    values = {name: [arguments.get(name) for arguments in versions] for name in operation.sensitive}
    return Mask(values, operation.sensitive)


def _mask_resources(operation: Operation, mask: Mask) -> list[str]:
    """Hide the names entirely if `mask` could miss a value in them: a short string, or a reformatted number."""
    values = (operation.arguments.get(name) for name in operation.sensitive)
    if all(value is None or (isinstance(value, str) and len(value) >= MIN_SECRET_LENGTH) for value in values):
        return [mask(name) for name in operation.resources]
    return [MASK] * len(operation.resources)


class TimelineStep(NamedTuple):
    """One layer of an operation. `style` selects the colour and icon: a state, or "skipped" if it was not reached."""

    layer: str
    style: str
    label: str


def build_timeline(view: OperationView, events: list[operations.Event]) -> list[TimelineStep]:
    """Return one step for each of the five layers."""
    approvers = view.approvers or [event.actor for event in events if event.event == "approve"][-1:]
    passed_labels = {
        "syntax": "One clear call",
        "schema": "Arguments valid",
        "rules": "None refused",
        "authorization": f"Approved by {', '.join(approvers)}" if approvers else "Allowed",
    }
    layers = [*passed_labels, "effect"]
    last_layer = (view.layer or "effect") if view.state in ("pending", "rejected") else "effect"
    index = layers.index(last_layer)
    return [
        *(TimelineStep(layer, "success", passed_labels[layer]) for layer in layers[:index]),
        TimelineStep(last_layer, view.state, _describe_last_layer(view, last_layer)),
        *(
            TimelineStep(layer, "skipped", "Not run" if layer == "effect" else "Not reached")
            for layer in layers[index + 1 :]
        ),
    ]


def _describe_last_layer(view: OperationView, layer: str) -> str:
    if view.state == "pending":
        return "Needs confirming" if "confirm" in view.required_approvals else "Needs approval"
    if layer != "effect":
        return ", ".join(error.code for error in view.errors)
    if view.state == "failure" and view.partial:
        return "Partly happened"
    if any(error.code == "compensated" for error in view.errors):
        return "Done, then undone"
    return "Done and verified" if view.verified_at else EFFECT_LABELS[view.state]


def escape_invisible(text: str, template: str = "‹U+{:04X}›") -> str:
    """Replace each invisible or bidirectional control character with its code point, formatted by `template`."""

    def escape_match(match: re.Match[str]) -> str:
        char = match[0]
        return char if char.isprintable() and not BLANK_PATTERN.match(char) else template.format(ord(char))

    is_visible = text.replace("\n", "").isprintable() and not BLANK_PATTERN.search(text)
    return text if is_visible else NON_ASCII_PATTERN.sub(escape_match, text)


def format_untrusted(text: str) -> Markup:
    """Return `text` as HTML with invisible characters marked, in a `<bdi>` so that it cannot reorder adjacent text."""
    return Markup(f"<bdi>{escape_invisible(str(escape(text)), '<mark>U+{:04X}</mark>')}</bdi>")


def format_value(value: Any) -> str:
    """Return a string unchanged unless it is empty or padded, and all else as JSON, one item per line if long."""
    if isinstance(value, str) and value and value == value.strip():
        return value
    text = format_json(value)
    if len(text) <= MAX_INLINE_JSON_LENGTH or not isinstance(value, dict | list):
        return text
    items = (
        [format_json({key: item})[1:-1] for key, item in value.items()]
        if isinstance(value, dict)
        else map(format_json, value)
    )
    return f"{text[0]}\n  " + ",\n  ".join(items) + f"\n{text[-1]}"


def format_time(timestamp: float, pattern: str = "%d %b %Y, %H:%M:%S UTC") -> str:
    """Format `timestamp` in UTC, without a leading zero on the day."""
    return datetime.fromtimestamp(timestamp, UTC).strftime(pattern).lstrip("0" if pattern.startswith("%d") else "")


def format_duration(seconds: float) -> str:
    """Format `seconds` in its largest unit, rounded down so that the time until a deadline is never overstated."""
    for unit, unit_seconds in DURATION_UNITS:
        if seconds >= unit_seconds:
            return f"{int(seconds // unit_seconds)} {unit}"
    return f"{int(max(seconds, 0))} s"


def add_query(path: str, user: User | None, **parameters: Any) -> str:
    """Return `path` with a query string of the truthy `parameters`, and the tenant if `user` may switch to another."""
    if user and user.any_tenant:
        parameters["tenant"] = user.tenant
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path


@jinja2.pass_context
def build_url(context: jinja2.runtime.Context, path: str, **parameters: Any) -> str:
    return add_query(path, context.get("user"), **parameters)


def _finalize_output(value: Any) -> Any:
    return escape_invisible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    finalize=_finalize_output,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {each.__name__: each for each in (format_untrusted, format_value, format_time, format_duration)}
TEMPLATES.globals |= {
    "build_url": build_url,
    "stack_segments": stack_segments,
    "CHECK_LABELS": CHECK_LABELS,
    "EVENT_LABELS": EVENT_LABELS,
    "STATUS_ORDER": STATUS_ORDER,
    "VERDICT_LABELS": VERDICT_LABELS,
    "MASK": MASK,
}


def render_template(name: str, status_code: int = 200, /, **context: Any) -> HTMLResponse:
    """Render `templates/<name>.html`. All output is HTML-escaped, and invisible characters appear as code points."""
    return HTMLResponse(TEMPLATES.get_template(f"{name}.html").render(context), status_code)
