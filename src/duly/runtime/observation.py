"""Observe mode: collecting what the runtime would have done to a call, which runs anyway, for the decision log."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from duly.core import Outcome, Rejected
from duly.runtime.calls import Call
from duly.runtime.decisions import create_record
from duly.runtime.environment import Environment
from duly.runtime.idempotency import Conflict, LedgerSnapshot, Reject, Replay
from duly.runtime.requirements import Requirements


@dataclass(slots=True)
class Observation:
    """What was not enforced in one evaluation of a call.

    Attributes:
        waives_all: Whether nothing is enforced. Otherwise only the rules with `observe=True` are not.
        rule_refusals: The refusals of the rules with `observe=True`.
        conflict: What duplicate detection found.
        rejection: The first rejection in the policy's first phase.
        final_result: What the policy's second phase found.
    """

    waives_all: bool = False
    rule_refusals: list[Rejected] = field(default_factory=list)
    conflict: Conflict = None
    rejection: Rejected | None = None
    final_result: Rejected | Requirements | None = None

    def waive(self, rejection: Rejected) -> None:
        """Keep `rejection` for the log if nothing is enforced, and otherwise raise it."""
        if not self.waives_all:
            raise rejection
        self.rejection = self.rejection or rejection

    def log(self, env: Environment, call: Call, operation_id: str | None = None) -> None:
        """Add each observed rule's refusal to the decision log, and the first thing that would have stopped `call`."""
        if self.waives_all or self.rule_refusals:
            log_observed(env, call, self._list_outcomes(call), operation_id)

    def _list_outcomes(self, call: Call) -> list[Outcome]:
        outcomes = [call.make_rejection(refusal.layer, *refusal.errors) for refusal in self.rule_refusals]
        match self.conflict, self.rejection or self.final_result:
            case Replay(operation), _:
                outcomes.append(call.make_outcome(operation.to_outcome().status, replayed=True))
            case Reject(problem), _:
                outcomes.append(call.make_rejection("effect", problem))
            case _, Rejected() as rejection:
                outcomes.append(call.make_rejection(rejection.layer, *rejection.errors))
            case _, Requirements() as required if required:
                outcomes.append(call.make_outcome("pending", layer="authorization", errors=list(required.errors)))
        return outcomes


def log_observed(env: Environment, call: Call, outcomes: Iterable[Outcome], operation_id: str | None = None) -> None:
    """Log the `outcomes` that `call` would have had. `operation_id` is the operation that it became instead."""
    records = [create_record(outcome, call.tool, call.caller) for outcome in outcomes]
    if records:
        env.decision_log.append([replace(each, observed=True, operation_id=operation_id) for each in records])


def keep_identity_keys(
    snapshot: LedgerSnapshot, conflict: Conflict, entries: list[tuple[str, str]]
) -> list[tuple[str, str]]:
    """Return `entries` without the keys by which the first write is found, if this call is a duplicate that runs.

    If the duplicate took them over and then failed, the identity would be free once the policy is enforced.
    """
    keys = snapshot.keys
    names = [keys.unique_key, keys.call_id_key, *([keys.request_key] if isinstance(conflict, Replay) else [])]
    kept = {name for name in names if (earlier := snapshot.by_key.get(name)) and not earlier.has_no_effect}
    return [entry for entry in entries if entry[0] not in kept]
