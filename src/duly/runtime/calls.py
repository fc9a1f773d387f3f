"""Validated calls, their callers, and the registry that makes calls from proposals and from stored operations."""

import logging
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from duly.actions import ActionSpace
from duly.core import Decision, Layer, Outcome, Principal, Problem, Proposal, Rejected, Status
from duly.core.errors import CodedError, check_type, suggest_name
from duly.core.results import serialize_result
from duly.core.serialization import Mask, decode_json, encode_json
from duly.ledger.limits import normalize_text
from duly.ledger.operations import WINDOW_RUN_ID, Operation, generate_id, get_public_run_id
from duly.runtime.fingerprints import Fingerprint, compute_fingerprint, format_value, get_argument
from duly.runtime.sources import Conversation, IndexCache
from duly.tools import Tool
from duly.tools.options import PLACEHOLDER
from duly.tools.shared_policy import assign_rules, check_shared_limits, find_sensitive_limit_names
from duly.tools.tool import COMPENSATION_SUFFIX

log = logging.getLogger("duly")

type CallLike = Proposal | Decision | Mapping[str, Any]

MALFORMED_CALL = Problem(
    "invalid_call", 'A call is an object with "action", a name, and "arguments", and nothing else.'
)
TOOL_CHANGED = Problem("stale_approval", "The tool has changed since this call was recorded, and reads it differently.")


@dataclass(slots=True)
class BatchDelivery:
    """The outcomes that a batch will deliver when it ends, by operation id.

    Attributes:
        id: The batch's `Caller.run_id`, if it is not part of a run.
        received: The operations that its calls made or replayed. They do not stop its later calls.
        reported: The operations that a `prior_outcome` reported. They stop later calls, since that error is unread.
    """

    id: str = field(default_factory=lambda: generate_id("batch"))
    received: dict[str, Operation] = field(default_factory=dict)
    reported: dict[str, Operation] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Caller:
    """Who makes a call, and how its outcome reaches them.

    Attributes:
        principal: Whom the call is made for.
        request: The user's request that the call serves.
        window: For how many seconds the request remembers a write; None means indefinitely.
        run_id: The run that the call is part of, or "".
        defers_delivery: Whether outcomes stay undelivered until the run returns.
        batch: The parallel batch that the call is part of.
        is_requester: False when an approver or the recovery loop runs a stored operation.
        conversation: The messages that the call follows, if the caller supplied them.
        prompt_digest: Identifies the prompt of an agent's run, and so whether it retries an earlier run.
    """

    principal: Principal
    request: str
    window: float | None = None
    run_id: str = ""
    defers_delivery: bool = False
    batch: BatchDelivery | None = None
    is_requester: bool = True
    conversation: Conversation | None = field(default=None, kw_only=True)
    prompt_digest: str = ""

    @property
    def is_window(self) -> bool:
        """Whether the request is a time window, which holds unrelated tasks and possibly several anonymous users."""
        return self.run_id == WINDOW_RUN_ID

    @property
    def is_named_run(self) -> bool:
        """Whether an agent or an adapter supplied `run_id`."""
        return self.is_requester and self.run_id not in ("", WINDOW_RUN_ID, self.batch and self.batch.id)

    def has_received(self, operation: Operation) -> bool:
        return self.run_id in operation.received_by or (self.batch is not None and operation.id in self.batch.received)

    def shares_request(self, operation: Operation) -> bool:
        return operation.request == self.request and not self.is_window

    def make_outcome(self, status: Status, action: str, arguments: dict[str, Any], **fields: Any) -> Outcome:
        """Return the outcome of a call of this caller that has no record in the ledger."""
        return Outcome(
            status,
            action,
            arguments,
            principal=self.principal.id,
            tenant=self.principal.tenant,
            request=self.request,
            run_id=get_public_run_id(self.run_id),
            **fields,
        )


@dataclass(slots=True)
class Call:
    """A call that has passed its schema.

    Attributes:
        arguments: The validated arguments; `proposed` holds them as they were before validation.
        resources: The resources as the call spells them; `resource_ids` holds them normalised, in the same order.
        has_default_resource: Whether it is a write that declares neither `resource` nor `once_per`.
    """

    tool: Tool[..., Any]
    arguments: dict[str, Any]
    proposed: dict[str, Any]
    caller: Caller
    call_id: str | None = None
    resources: tuple[str, ...] = field(init=False)
    resource_ids: tuple[str, ...] = field(init=False)
    has_default_resource: bool = field(init=False)

    def __post_init__(self) -> None:
        tool, options = self.tool, self.tool.options
        self.has_default_resource = tool.writes and options.resource is None and not options.once_per
        if options.resource is not None:
            names = {self._normalize_resource(each): self._format_resource(each) for each in options.resource}
        elif not tool.writes:
            names = {}
        elif options.once_per:
            values = [self.format_argument(path) for path in options.once_per]
            names = {f"{tool.name}({', '.join(map(normalize_text, values))})": f"{tool.name}({', '.join(values)})"}
        else:
            name = f"{tool.name} for {self.caller.principal.id}"
            names = {name: name}
        self.resource_ids, self.resources = tuple(names), tuple(names.values())

    def _format_resource(self, template: str) -> str:
        return PLACEHOLDER.sub(lambda match: self.format_argument(match[1]), template)

    def _normalize_resource(self, template: str) -> str:
        return normalize_text(PLACEHOLDER.sub(lambda match: normalize_text(self.format_argument(match[1])), template))

    @property
    def may_repeat(self) -> bool:
        """Whether an identical call in the same request runs again."""
        return self.tool.options.repeatable or self.tool.options.idempotent

    def format_argument(self, path: str) -> str:
        return format_value(get_argument(self.arguments, path))

    def compute_fingerprint(self) -> Fingerprint:
        return compute_fingerprint(self.tool, self.arguments, self.proposed)

    def make_outcome(self, status: Status, **fields: Any) -> Outcome:
        tool = self.tool
        return self.caller.make_outcome(status, tool.name, self.arguments, sensitive=tool.options.sensitive, **fields)

    def make_rejection(self, layer: Layer, *errors: Problem) -> Outcome:
        retryable = all(error.code in ("resource_busy", "ledger_unavailable", "paused") for error in errors)
        return self.make_outcome(status="rejected", layer=layer, errors=list(errors), retryable=retryable)

    def check_scopes(self) -> None:
        """Raise `Rejected` unless the principal has every scope that the tool requires."""
        if not self.tool.is_allowed_for(self.caller.principal):
            missing = ", ".join(sorted(self.tool.options.scopes - self.caller.principal.scopes))
            raise Rejected("authorization", [Problem("forbidden", f"{self.tool.name} needs the scope {missing}.")])

    def log_exception(self, source: str, error: BaseException) -> None:
        """Log an unexpected exception. Its message may hold a secret, so a warning has only its type and location."""
        frames = traceback.extract_tb(error.__traceback__)[-1:]
        location = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames)
        name = type(error).__name__
        log.warning("%s: %s raised %s%s; the INFO level has its text", self.tool.name, source, name, location)
        if log.isEnabledFor(logging.INFO):
            mask = Mask(self.arguments, self.tool.options.sensitive)
            log.info("%s", mask("".join(traceback.format_exception(error)).rstrip()))


def list_sensitive_names(tool: Tool[..., Any], arguments: object) -> tuple[str, ...]:
    """Return the names to mask in unvalidated `arguments`. An undeclared one may be a misspelt sensitive one."""
    if not (tool.options.sensitive and isinstance(arguments, dict)):
        return tool.options.sensitive
    declared = tool.action.schema.get("properties", {})
    return (*tool.options.sensitive, *(name for name in arguments if name not in declared))


def convert_error(error: CodedError) -> Problem:
    """Convert an exception whose code and message are meant for the model."""
    return Problem(serialize_result(str(error.code)), serialize_result(str(error.message)))


def load_result(tool: Tool[..., Any], stored_value: Any) -> Any:
    """Return a stored result as the tool's return type, or unchanged if it does not fit that type."""
    with suppress(Exception):
        return tool.load_result(stored_value)
    return stored_value


class ToolRegistry:
    """A runtime's tools by name, their action space, and the runtime's own rules for each of them.

    Raises:
        TypeError: An item of `tools` is not a declared tool, or an item of `rules` applies to no tool.
        ValueError: Two tools have one name, two limits with one name differ, or the `after` options form a cycle.
    """

    def __init__(self, tools: Iterable[Tool[..., Any]], rules: Iterable[Callable[..., Any]] = ()) -> None:
        check_type("tools", tools, Iterable, "a list of tools")
        self.tools: dict[str, Tool[..., Any]] = {}
        for tool in tools:
            if not isinstance(tool, Tool):
                name = getattr(tool, "__name__", None) or repr(tool)[:80]
                raise TypeError(
                    f"{name} is not a declared tool. Put @duly.read above it, or @duly.write if it changes anything."
                )
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"Two tools are named {tool.name}. Give one of them another `name`.")
        self._check_options()
        check_shared_limits({name: tool.options for name, tool in self.tools.items()})
        self.sensitive_limit_names = find_sensitive_limit_names(self.tools.values())
        self.shared_rules = assign_rules(rules, self.tools.values())
        self.space = ActionSpace(self.tools.values())
        self.has_writes = any(tool.writes for tool in self.tools.values())
        self.index_cache = IndexCache(self.find_by_name)

    def _check_options(self) -> None:
        for tool in self.tools.values():
            for name in set(tool.options.after) - self.tools.keys():
                hint = suggest_name(name, self.tools)
                log.warning("%s: `after` names `%s`, which this runtime does not have.%s", tool.name, name, hint)
            if tool.options.settles is not None and not tool.verifier:
                log.warning("%s: `settles` does nothing without a `verify` hook.", tool.name)
        try:
            TopologicalSorter({name: tool.options.after for name, tool in self.tools.items()}).prepare()
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise ValueError(f"The `after` options form a dependency cycle: {cycle}. Remove one dependency.") from None

    def validate_call(self, call: CallLike, caller: Caller, call_id: str | None = None) -> Call | Outcome:
        """Check the schema and the scopes, and return the valid call or its rejection."""
        proposal = _convert_to_proposal(call)
        if proposal is None:
            return caller.make_outcome("rejected", "", {}, errors=[MALFORMED_CALL], layer="syntax")
        try:
            decision = self.space.validate(proposal)
            valid_call = Call(self.tools[decision.action], decision.arguments, proposal.arguments, caller, call_id)
            valid_call.check_scopes()
        except Rejected as rejection:
            action = self.space.find(proposal.action)
            arguments = proposal.arguments if isinstance(proposal.arguments, dict) else {}
            return caller.make_outcome(
                "rejected",
                action.name if action else proposal.action,
                arguments,
                errors=rejection.errors,
                layer=rejection.layer,
                sensitive=list_sensitive_names(self.tools[action.name], arguments) if action else (),
            )
        _ = valid_call.tool.result_validator  # a return annotation that cannot be checked must raise before the effect
        return valid_call

    def find_by_name(self, name: str) -> Tool[..., Any] | None:
        """Return the tool that has this declared name, or that is sent to providers under it."""
        action = self.space.find(name)
        return self.tools[action.name] if action else None

    def find_tool(self, operation: Operation) -> Tool[..., Any] | None:
        """Return the tool that runs `operation`, or None if this runtime does not have it."""
        if operation.undoes is None:
            return self.tools.get(operation.action)
        original = self.tools.get(operation.action.removesuffix(COMPENSATION_SUFFIX))
        return original and original.make_compensation_tool()

    def restore_call(self, operation: Operation, tool: Tool[..., Any], caller: Caller | None = None) -> Call:
        """Validate a stored call again, with an approver's edits. `caller` is its requester, if they are present.

        Raises:
            Rejected: The arguments are no longer valid, or validate to other values.
        """
        source, arguments = _revalidate_arguments(operation, tool)
        if operation.edits:
            source |= operation.edits
            arguments = tool.action.validate(source)
        proposed = (operation.proposed or source) | operation.edits
        if operation.proposed:
            tool.action.restore_unset(arguments, proposed)
        if caller is None:
            caller = Caller(operation.requester, operation.request, run_id=operation.run, is_requester=False)
            caller = replace(caller, defers_delivery=operation.proposal_undelivered)
        call = Call(tool, arguments, proposed, replace(caller, request=operation.request))
        if operation.undoes:
            original = replace(call, tool=self.tools[operation.action.removesuffix(COMPENSATION_SUFFIX)])
            call.resources, call.resource_ids = original.resources, original.resource_ids
            call.has_default_resource = original.has_default_resource
        return call

    def make_outcome(self, operation: Operation, *, replayed: bool = False) -> Outcome:
        """Return an operation's outcome. Its arguments and value are typed if this runtime has a tool that they fit."""
        outcome, tool = operation.to_outcome(), self.find_tool(operation)
        arguments, original, value = outcome.arguments, outcome.original_arguments, outcome.value
        if tool and not operation.pruned:
            with suppress(Rejected):
                arguments = self.restore_call(operation, tool).arguments
            with suppress(Rejected):
                original = original and tool.action.validate(original)
            value = load_result(tool, value)
        return replace(outcome, arguments=arguments, original_arguments=original, value=value, replayed=replayed)


def _convert_to_proposal(call: object) -> Proposal | None:
    if isinstance(call, Proposal | Decision):
        action, arguments = call.action, call.arguments
    elif isinstance(call, Mapping) and call.keys() <= {"action", "arguments"}:
        action, arguments = call.get("action", 0), call.get("arguments", {})
    else:
        return None
    return Proposal(action, arguments) if isinstance(action, str) else None


def _revalidate_arguments(operation: Operation, tool: Tool[..., Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the JSON that validates to exactly the stored arguments, and those arguments.

    That is the proposal, which keeps what canonical JSON loses, such as the scale of a decimal. If a default or a
    `default_factory` now gives another value, it is the stored JSON.
    """
    rejection, stored = Rejected("authorization", [TOOL_CHANGED]), decode_json(encode_json(operation.arguments))
    if operation.attempt_count and operation.proposed is not None:
        # A write that has run must stay verifiable by an earlier release, which lacks a parameter that was defaulted.
        stored = {
            name: value for name, value in stored.items() if name in tool.action.fields or name in operation.proposed
        }
    for source in (operation.proposed, operation.arguments):
        if source is None:
            continue
        try:
            arguments = tool.action.validate(source)
        except Rejected as error:
            rejection = error
            continue
        if _preserves_values(stored, decode_json(encode_json(tool.action.dump_arguments(arguments)))):
            return dict(source), arguments
    raise rejection


def _preserves_values(stored: dict[str, Any], revalidated: dict[str, Any]) -> bool:
    return all(revalidated.get(name) == value for name, value in stored.items())
