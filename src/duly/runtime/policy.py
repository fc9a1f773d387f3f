"""The policy pipeline: rules, approval requirements and limits. Reads, writes, approvals and dry runs all use it.

It has two phases. `evaluate_policy` runs `CHECKS` outside any transaction, since they call the application's code.
`PolicyEvaluation.finish` runs `TRANSACTION_CHECKS` in the transaction that records a write, so that they cannot race.

To add a check, write a function of a `PolicyEvaluation` and list it in one of those two tuples. It raises `Rejected` to
stop the call. To make the call wait, a first-phase check adds to `confirmations` or `quorums`, and a second-phase one
returns the quorums that it requires.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from math import inf
from typing import Any

import msgspec

from duly.concurrency import IOBackend
from duly.core import Problem, Refuse, Rejected
from duly.core.facts import load_facts, serialize_facts
from duly.core.results import serialize_result
from duly.core.serialization import Mask
from duly.ledger import Transaction
from duly.ledger.limits import EXACT_ARITHMETIC, get_usage
from duly.ledger.operations import Approver, Operation, OperationChanges, Quorum, UsageRecord
from duly.runtime.calls import Call, ToolRegistry, convert_error
from duly.runtime.environment import Environment
from duly.runtime.fingerprints import canonicalize
from duly.runtime.grounding import check_values, has_checked_values, read_messages
from duly.runtime.limit_requests import LimitRequest, get_error_path, make_limit_requests
from duly.runtime.observation import Observation
from duly.runtime.pauses import check_not_paused
from duly.runtime.requirements import CONFIRMATION_REQUIRED, NO_REQUIREMENTS, Requirements, find_requirements
from duly.tools import Approval, Context
from duly.tools.invocation import raise_if_exception
from duly.tools.shared_policy import is_sensitive
from duly.tools.signatures import Hook

log = logging.getLogger("duly")

DEPS_FAILED = Problem("rule_error", "The call could not be checked, because of an error in the application.")
FACTS_NOT_JSON = Problem("rule_error", "A rule returned facts that cannot be written as JSON, such as an object.")
FACTS_CHANGED = Problem("stale_approval", "What the approval relied on has changed since. Propose the call again.")
FACTS_CHANGED_BY_EDITS = Problem(
    "stale_approval", "With these changes the rules rely on other facts than those shown, so it would be rejected."
)
PREVIEW_CHANGED = Problem(
    "stale_approval", "What the call would do has changed since its preview was shown. Propose the call again."
)
INVALID_PREVIEW = "%s: the preview `%s` returned a %s. Return text, or a dict of values that can be written as JSON."
INVALID_RULE_RESULT = (
    "%s: the rule `%s` returned a %s. Return nothing or a dict of facts, or raise duly.Refuse(code, message)."
)


class PreviewRequiredError(Exception):
    """The second phase found that the call must wait, and its preview cannot be computed inside a transaction."""


@dataclass(slots=True)
class PolicyEvaluation:
    """One call's progress through the pipeline.

    Attributes:
        operation: The write's record, new or stored. None for a read or a dry run.
        observation: Collects what is observed and not enforced.
        confirmations: The reasons for which the requester must confirm the call, as errors of its outcome.
        quorums: Who must approve the call.
        serialized_preview: The preview as the ledger stores it, if it has been computed: JSON values, and their types.
        serialized_facts: A write's `ctx.facts` as the ledger stores them: JSON values, and their types.
        confirmation_keys: The lookup keys by which later calls of its request find the values that it holds.
        limit_requests: What the call would add to each limit counter.
        batch_usage: What the earlier calls of an atomic batch will add to each counter.
    """

    env: Environment
    io: IOBackend
    registry: ToolRegistry
    call: Call
    ctx: Context[Any]
    operation: Operation | None
    observation: Observation
    confirmations: list[Problem] = field(default_factory=list)
    quorums: list[Quorum] = field(default_factory=list)
    serialized_preview: tuple[Any, Any] | None = None
    serialized_facts: tuple[dict[str, Any], dict[str, Any]] = field(default_factory=lambda: ({}, {}))
    limit_requests: list[LimitRequest] = field(default_factory=list)
    confirmation_keys: Sequence[str] = ()
    batch_usage: dict[str, Decimal] = field(default_factory=dict)

    @property
    def rules(self) -> Sequence[Hook]:
        """The runtime's rules for the tool, and then the tool's own."""
        tool = self.call.tool
        return [*shared, *tool.rules] if (shared := self.registry.shared_rules.get(tool.name)) else tool.rules

    def finish(self, transaction: Transaction) -> Requirements:
        """Run the second phase, and return what is outstanding. Call it through `run_with_preview`.

        Raises:
            Rejected: A check stops the call.
        """
        if not self.operation or self.operation.state != "pending":  # a review goes on during a pause
            check_not_paused(transaction, self.call)
        if not self.observation.waives_all:
            return self._find_requirements(transaction)
        try:
            self.observation.final_result = self._find_requirements(transaction)
        except Rejected as rejection:
            self.observation.final_result = rejection
        return NO_REQUIREMENTS

    def _find_requirements(self, transaction: Transaction) -> Requirements:
        quorums = list(self.quorums)  # a transaction may be retried, so it must not change the evaluation
        for check in TRANSACTION_CHECKS:
            quorums += check(self, transaction)
        if not (quorums or self.confirmations):
            return NO_REQUIREMENTS
        granted, approvers = (self.operation.granted, self.operation.approvers) if self.operation else ((), ())
        if "approval" in granted and not approvers:
            approvers = (Approver(""),)  # format 5 names the approver only in an event
        required = find_requirements(() if "confirm" in granted else self.confirmations, quorums, approvers)
        if (
            required
            and self.call.tool.previewer
            and self.serialized_preview is None
            and not self.observation.waives_all
        ):
            raise PreviewRequiredError
        return required

    async def run_with_preview[T](self, run_transaction: Callable[[], Awaitable[T]]) -> T:
        """Await a transaction that calls `finish`. If that needs the preview, compute it and try again."""
        try:
            return await run_transaction()
        except PreviewRequiredError:
            self.serialized_preview = await _compute_preview(self, self.ctx)
        return await run_transaction()

    def get_preview_changes(self, edits: dict[str, Any]) -> OperationChanges:
        """Return the fields that store the preview in an operation that has these `edits`."""
        preview, types = self.serialized_preview or (None, None)
        return {"preview": preview, "preview_types": types, "previewed_edits": edits}

    def get_usage_records(self) -> tuple[UsageRecord, ...]:
        """Return one record for each counter, to be kept for the longest of its windows."""
        requests = sorted(self.limit_requests, key=lambda request: request.within or inf)
        return tuple(
            {each.counter: UsageRecord(each.counter, str(each.amount), each.within) for each in requests}.values()
        )


async def evaluate_policy(
    env: Environment, call: Call, operation: Operation | None = None, observation: Observation | None = None
) -> PolicyEvaluation:
    """Run the first phase. Raises `Rejected`."""
    ctx = await create_context(env, call, operation)
    if operation and not operation.undoes:  # a compensation keeps the facts of the write that it undoes
        ctx.facts.clear()
    evaluation = PolicyEvaluation(env, env.io, env.registry, call, ctx, operation, observation or Observation())
    for check in CHECKS if call.tool.writes else READ_CHECKS:
        try:
            await check(evaluation)
        except Rejected as rejection:
            evaluation.observation.waive(rejection)
    return evaluation


async def dry_run_policy(
    env: Environment, call: Call, operation: Operation | None = None, batch_usage: dict[str, Decimal] | None = None
) -> Requirements:
    """Run both phases without writing, and return what is outstanding. Raises `Rejected`.

    The call's usage of each limit is added to `batch_usage`.
    """
    evaluation = await evaluate_policy(env, call, operation)
    if not call.tool.writes:
        return NO_REQUIREMENTS
    usage = evaluation.batch_usage = {} if batch_usage is None else batch_usage
    required = await evaluation.run_with_preview(lambda: env.read_ledger(evaluation.finish))
    for record in evaluation.get_usage_records():
        usage[record.counter] = EXACT_ARITHMETIC.add(usage.get(record.counter, 0), Decimal(record.amount))
    return required


async def create_context(env: Environment, call: Call, operation: Operation | None = None) -> Context[Any]:
    """Build the `ctx` of a call's tool and hooks. Raises `Rejected` if `deps_for` raises."""
    principal, config = call.caller.principal, env.config
    try:
        deps = await env.io.call(config.deps_for, principal) if config.deps_for else config.deps
    except Exception as error:
        call.log_exception("deps_for", error)
        raise Rejected("rules", [DEPS_FAILED]) from None
    key, facts = (operation.key, load_facts(operation.facts, operation.fact_types)) if operation else ("", {})
    load_messages = partial(read_messages, call, operation)
    return Context(
        principal,
        deps,
        call.caller.request,
        key,
        dict(facts),
        call.arguments,
        tool=call.tool.name,
        load_messages=load_messages,
    )


# The first phase


async def check_grounding(evaluation: PolicyEvaluation) -> None:
    """A stored operation was checked when it was proposed, and an approver's edits need no source."""
    operation = evaluation.operation
    if has_checked_values(evaluation.call.tool) and (operation is None or operation.state == "new"):
        errors, evaluation.confirmation_keys = await check_values(evaluation.env, evaluation.call)
        evaluation.confirmations += errors


async def run_rules(evaluation: PolicyEvaluation) -> None:
    """Run the rules in order, collecting their facts. Stop at a refusal, since a later one might disclose too much."""
    for rule in evaluation.rules:
        try:
            facts = await _run_rule(evaluation, rule)
        except Rejected as rejection:
            if rule.observe:
                evaluation.observation.rule_refusals.append(rejection)
            else:
                evaluation.observation.waive(rejection)
        else:
            if not rule.observe:  # its facts could make an approval stale, and so stop a call
                evaluation.ctx.facts.update(facts)


async def _run_rule(evaluation: PolicyEvaluation, rule: Hook) -> Mapping[str, Any]:
    result = await _call_hook(evaluation, rule)
    if isinstance(result, Mapping):
        return result
    if result is None or result is True:
        return {}
    if result is not False:
        log.warning(INVALID_RULE_RESULT, evaluation.call.tool.name, rule.name, type(result).__name__)
    raise Rejected("rules", [Problem("rule_error", f"The rule `{rule.name}` did not pass the call.")])


async def collect_required_approvals(evaluation: PolicyEvaluation) -> None:
    call, tool = evaluation.call, evaluation.call.tool
    if await _call_hook(evaluation, tool.confirm_hook) if tool.confirm_hook else tool.options.confirm:
        evaluation.confirmations.append(CONFIRMATION_REQUIRED)
    for hook in tool.approval_hooks:
        approvals = _list_approvals(await _call_hook(evaluation, hook))
        evaluation.quorums += [_make_quorum(call, approval) for approval in approvals]


def _list_approvals(result: Any) -> list[Approval]:
    """Interpret an approval hook's result. In a list, `condition and Approval(...)` may leave False or None."""
    if not isinstance(result, list | tuple | set | frozenset):
        return [result] if isinstance(result, Approval) else [Approval()] if result else []
    items = [item for item in result if item is not False and item is not None]
    return [item for item in items if isinstance(item, Approval)] or ([Approval()] if items else [])


def _make_quorum(call: Call, approval: Approval, preface: str = "") -> Quorum:
    """The reason is masked now, since an edit may replace the sensitive value that it quotes."""
    reason = Mask(call.arguments, call.tool.options.sensitive)(serialize_result(approval.reason))
    return Quorum(tuple(sorted(approval.scopes)), approval.count, f"{preface} {reason}".strip())


async def collect_limit_requests(evaluation: PolicyEvaluation) -> None:
    call = evaluation.call
    for index in range(len(call.tool.options.limits)):
        hook = call.tool.amount_hooks.get(index)
        evaluation.limit_requests += make_limit_requests(call, index, hook and await _call_hook(evaluation, hook))


async def check_facts(evaluation: PolicyEvaluation) -> None:
    """The facts must be storable, and an approval holds only for the facts that the approver was shown."""
    try:
        evaluation.serialized_facts = serialize_facts(evaluation.ctx.facts)
    except TypeError, ValueError:
        raise Rejected("rules", [FACTS_NOT_JSON]) from None
    operation = evaluation.operation
    if operation and operation.state in ("pending", "approved"):
        reviewed = canonicalize(load_facts(operation.facts, operation.fact_types))
        if reviewed != canonicalize(load_facts(*evaluation.serialized_facts)):
            raise Rejected(
                "authorization", [FACTS_CHANGED if operation.state == "approved" else FACTS_CHANGED_BY_EDITS]
            )


async def check_preview(evaluation: PolicyEvaluation) -> None:
    """Compute the preview of a call that will wait. An approval holds only for the preview that was shown."""
    operation, tool = evaluation.operation, evaluation.call.tool
    was_previewed = operation is not None and operation.preview is not None
    if tool.previewer and (was_previewed or evaluation.confirmations or evaluation.quorums):
        evaluation.serialized_preview = await _compute_preview(evaluation, evaluation.ctx)
    if operation is None or not was_previewed:
        return
    current = evaluation.serialized_preview
    if current and operation.previewed_edits != operation.edits:
        # An edit changes the preview by intent. What must not have changed is the preview that the editor saw.
        unedited = msgspec.structs.replace(operation, edits=operation.previewed_edits)
        arguments = evaluation.registry.restore_call(unedited, tool).arguments
        current = await _compute_preview(evaluation, replace(evaluation.ctx, arguments=arguments))
    shown = load_facts(operation.preview, operation.preview_types)
    if current is None or canonicalize(load_facts(*current)) != canonicalize(shown):
        raise Rejected("authorization", [PREVIEW_CHANGED])


async def _compute_preview(evaluation: PolicyEvaluation, ctx: Context[Any]) -> tuple[Any, Any]:
    tool = evaluation.call.tool
    assert tool.previewer is not None
    preview = await _call_hook(evaluation, tool.previewer, ctx)
    if preview is not None:
        with suppress(TypeError, ValueError):
            values, types = serialize_facts({"preview": preview})
            return values["preview"], types.get("preview")
    log.warning(INVALID_PREVIEW, tool.name, tool.previewer.name, type(preview).__name__)
    raise Rejected("rules", [Problem("rule_error", f"The preview `{tool.previewer.name}` could not be computed.")])


async def _call_hook(evaluation: PolicyEvaluation, hook: Hook, ctx: Context[Any] | None = None) -> Any:
    """Any exception from a hook rejects the call."""
    try:
        result = raise_if_exception(await evaluation.io.call(hook.bind_context(ctx or evaluation.ctx)))
        return list(result) if isinstance(result, Iterator) else result
    except Refuse as refusal:
        raise Rejected("rules", [convert_error(refusal)]) from None
    except Exception as error:
        evaluation.call.log_exception(f"`{hook.name}`", error)
        raise Rejected("rules", [Problem("rule_error", f"The rule `{hook.name}` could not be checked.")]) from None


# The second phase


def check_limits(evaluation: PolicyEvaluation, transaction: Transaction) -> list[Quorum]:
    """Compare each request, plus the recorded usage and `batch_usage`, with its `Limit.max`.

    Returns the quorums of the exceeded limits that require approval, and raises `Rejected` for `then="reject"`. The
    usage is reserved by the `start` transition, in the same transaction.
    """
    quorums, errors = [], []
    for request in evaluation.limit_requests:
        limit = request.limit
        recorded = get_usage(transaction, request.counter, request.within, request.aliases)
        usage = EXACT_ARITHMETIC.add(recorded, evaluation.batch_usage.get(request.counter, 0))
        if EXACT_ARITHMETIC.add(usage, request.amount) <= Decimal(str(limit.max)):
            continue
        period = f" in {request.within:g} seconds" if request.within else ""
        message = f"The limit on {request.subject} is {str(limit.max).removesuffix('.0')} per {limit.per}{period}"
        is_secret = limit.name in evaluation.registry.sensitive_limit_names or is_sensitive(limit, evaluation.call.tool)
        if not is_secret and (usage or limit.then == "reject"):
            message += f", of which {usage:f} is used"
        if limit.then == "reject":
            errors.append(Problem("limit_exceeded", f"{message}.", get_error_path(limit)))
        else:
            approval = limit.then if isinstance(limit.then, Approval) else Approval()
            quorums.append(_make_quorum(evaluation.call, approval, f"{message}, and this call goes over it."))
    if errors:
        raise Rejected("authorization", errors)
    return quorums


type PolicyCheck = Callable[[PolicyEvaluation], Awaitable[None]]

READ_CHECKS: tuple[PolicyCheck, ...] = (check_grounding, run_rules)
CHECKS: tuple[PolicyCheck, ...] = (
    *READ_CHECKS,
    collect_required_approvals,
    collect_limit_requests,
    check_facts,
    check_preview,
)
# These return the quorums that they require.
TRANSACTION_CHECKS: tuple[Callable[[PolicyEvaluation, Transaction], list[Quorum]], ...] = (check_limits,)
