"""The public value types: who calls, what is proposed, and what became of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from duly.core.errors import Layer, Problem, validate_identifier
from duly.core.serialization import Mask, to_json_values
lazy from duly.core.media import Media
lazy from duly.core.results import ResultSerializer, serialize_result, split_media

Status = Literal["rejected", "pending", "accepted", "success", "failure", "unknown"]
TAKEN_STATUSES = ("success", "accepted")  # the backend took the call, so it has a value and no errors


@dataclass(frozen=True, slots=True, init=False)
class Principal:
    """The person or service that a call is made for. It comes from the application, never from the model.

    Args:
        id: Identifies the principal within its tenant.
        tenant: The organization. Tenants share no resources, limits or operations.
        scopes: One permission or several.

    Raises:
        ValueError: `id` or `tenant` is not a string of 1 to 500 characters without NUL.
    """

    id: str
    tenant: str
    scopes: frozenset[str]

    def __init__(self, id: str, tenant: str = "default", scopes: str | Iterable[str] = ()) -> None:
        object.__setattr__(self, "id", validate_identifier("A principal's id", id))
        object.__setattr__(self, "tenant", validate_identifier("A tenant", tenant))
        object.__setattr__(self, "scopes", frozenset([scopes] if isinstance(scopes, str) else scopes))


ANONYMOUS = Principal("anonymous")


@dataclass(frozen=True, slots=True)
class Proposal:
    """A call as the model wrote it. It has been neither validated nor run.

    Attributes:
        action: The name of the tool.
        arguments: The arguments by name.
    """

    action: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Decision:
    """A proposal that is in the action space and fits its schema.

    Attributes:
        action: The name of the tool.
        arguments: The validated arguments by name, with their declared types and defaults.
    """

    action: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Accepted[T]:
    """What a write or its `verify` hook returns when the backend has taken the call, and reports its result later.

    Args:
        value: The tool's result, as the model is shown it.
        reference: The backend's id for the call, which `Runtime.report_result` takes: a string, an integer or a UUID.
    """

    value: T = None  # type: ignore[assignment]
    reference: object = field(kw_only=True)


class _SerializedValueSlot:
    """A cache that is not a dataclass field, so that `replace`, `asdict`, pickling and the ledger leave it out."""

    __slots__ = ("_serialized_value",)


@dataclass(frozen=True, slots=True)
class Outcome(_SerializedValueSlot):
    """What the runtime did with a call, and the evidence. Every outcome is truthy, so read `status`.

    Attributes:
        status: `rejected`, `pending`, `accepted`, `success`, `failure` or `unknown`.
        action: The tool's name.
        arguments: The call's arguments, not masked.
        operation_id: The write's id in the ledger. Reads, and calls rejected when first proposed, have none.
        value: What the tool returned.
        errors: What is wrong, or what the call waits for. Empty only for `success` and `accepted`.
        layer: The layer that the errors come from.
        retryable: Whether the same call may succeed if it is made again.
        partial: The part of a failed write that took effect.
        evidence: What `verify` found.
        verified_at: When `verify` returned the evidence.
        replayed: Whether the call was a duplicate, and got the outcome of the first one.
        sensitive: The arguments that `to_json` masks.
        principal: The id of the principal that the call was made for.
        tenant: That principal's tenant.
        request: The request that the call serves. For a replay, the request of the first call.
        run_id: The run that made the call, if it is part of one.
        facts: What the rules returned.
        preview: What the tool's `preview` hook returned, if the call has waited for a person.
        approvers: The ids of the principals who have approved the present arguments, in order.
        original_arguments: The arguments before a reviewer edited them, if one did. See `proposed_arguments`.
        observed: Whether this is what duly would have done in observe mode, while the call went on.
        reference: The backend's id for a write that it accepted.
    """

    status: Status
    action: str
    arguments: dict[str, Any]
    operation_id: str | None = None
    value: Any = None
    errors: list[Problem] = field(default_factory=list)
    layer: Layer | None = None
    retryable: bool = False
    partial: Any = None
    evidence: Any = None
    verified_at: datetime | None = None
    replayed: bool = False
    sensitive: tuple[str, ...] = ()
    principal: str = ""
    tenant: str = ""
    request: str = ""
    run_id: str | None = None
    facts: dict[str, Any] = field(default_factory=dict, repr=False)
    preview: Any = None
    approvers: list[str] = field(default_factory=list)
    original_arguments: dict[str, Any] | None = field(default=None, repr=False)
    observed: bool = False
    reference: str | None = field(default=None, kw_only=True)

    @property
    def proposed_arguments(self) -> dict[str, Any]:
        """The arguments as they were proposed. They differ from `arguments` only after a reviewer's edit."""
        return self.arguments if self.original_arguments is None else self.original_arguments

    def serialize_value(self, scan: bytes | None = None) -> list[str]:
        """Serialize `value` for the next `split_media` call, and return why any part of it has no JSON form."""
        if type(self.value) is str:
            return []
        serializer = ResultSerializer(extract_media=True)
        object.__setattr__(self, "_serialized_value", (serializer.to_text(self.value, scan), serializer.media))
        return serializer.errors

    def split_media(self) -> tuple[str, list[Media]]:
        """Return `value` as JSON text, and the `Media` in it, which the text refers to as numbered attachments."""
        cached: tuple[str, list[Media]] | None = getattr(self, "_serialized_value", None)
        object.__setattr__(self, "_serialized_value", None)  # a long run must not keep two copies of each result
        return cached or split_media(self.value)

    def to_json(self) -> dict[str, Any]:
        """Return the outcome as JSON values for display or export, with sensitive values masked wherever they occur."""
        original = self.original_arguments
        mask = Mask(self.arguments, self.sensitive, original or {})
        arguments = mask(to_json_values(self.arguments))
        return {
            "operation_id": self.operation_id,
            "status": self.status,
            "action": self.action,
            "arguments": arguments,
            "value": mask(serialize_result(self.value)),
            "errors": [{"code": e.code, "message": mask(e.message), "path": e.path} for e in self.errors],
            "layer": self.layer,
            "retryable": self.retryable,
            "partial": mask(serialize_result(self.partial)),
            "evidence": mask(serialize_result(self.evidence)),
            "verified_at": self.verified_at and self.verified_at.isoformat(),
            "replayed": self.replayed,
            "principal": self.principal,
            "tenant": self.tenant,
            "request": self.request,
            "run_id": self.run_id,
            "facts": mask(serialize_result(self.facts)) if self.facts else {},
            "preview": self.preview and mask(serialize_result(self.preview)),
            "approvers": list(self.approvers),
            "proposed_arguments": arguments if original is None else mask(to_json_values(original)),
            "observed": self.observed,
            **({"reference": mask(self.reference)} if self.reference else {}),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Outcome:
        """Return the outcome that `to_json` converted to `record`. Its values stay masked JSON values."""
        fields = dict(record)
        proposed = fields.pop("proposed_arguments", fields["arguments"])
        fields["original_arguments"] = None if proposed == fields["arguments"] else proposed
        fields["errors"] = [Problem(**error) for error in fields["errors"]]
        fields["verified_at"] = fields["verified_at"] and datetime.fromisoformat(fields["verified_at"])
        return cls(**fields)


@dataclass(frozen=True, slots=True)
class Check:
    """The result of a dry run. It is truthy if `valid` is.

    Attributes:
        errors: What would stop the call now.
        layer: The layer that the errors come from.
    """

    errors: list[Problem] = field(default_factory=list)
    layer: Layer | None = None

    @property
    def valid(self) -> bool:
        """Whether the call would run now, without an approval."""
        return not self.errors

    def __bool__(self) -> bool:
        return self.valid
