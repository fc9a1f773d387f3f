"""What a write still needs from people before it may run: a confirmation, and quorums of approvers. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from duly.core import Problem
from duly.ledger.operations import Approver, Quorum

CONFIRMATION_REQUIRED = Problem("approval_required", "The requester must confirm it.")


@dataclass(frozen=True, slots=True)
class Requirements:
    """It is falsy if nothing is outstanding.

    Attributes:
        names: Those of "confirm" and "approval" that are outstanding.
        errors: What the write waits for, as the errors of its outcome.
        quorums: Every quorum that applies to the write, also those that are met.
    """

    names: tuple[str, ...] = ()
    errors: tuple[Problem, ...] = ()
    quorums: tuple[Quorum, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.names)


NO_REQUIREMENTS = Requirements()


def find_requirements(
    confirmations: Sequence[Problem], quorums: Iterable[Quorum], approvers: Sequence[Approver]
) -> Requirements:
    """Return what is outstanding, given the reasons for an outstanding confirmation and the `approvers` so far."""
    merged = _merge_quorums(quorums)
    unmet = list_unmet_quorums(merged, approvers)
    sentences = [CONFIRMATION_REQUIRED.message] if CONFIRMATION_REQUIRED in confirmations else []
    sentences += [_describe_quorum(quorum, approvers) for quorum in unmet]
    errors = [problem for problem in confirmations if problem != CONFIRMATION_REQUIRED]
    errors += [Problem("approval_required", " ".join(sentences))] if sentences else []
    names = [name for name, outstanding in (("confirm", confirmations), ("approval", unmet)) if outstanding]
    return Requirements(tuple(names), tuple(errors), merged)


def list_unmet_quorums(quorums: Iterable[Quorum], approvers: Sequence[Approver]) -> list[Quorum]:
    """An approver counts towards every quorum whose scopes they have."""
    return [quorum for quorum in quorums if quorum.count_approvers(approvers) < quorum.count]


def _merge_quorums(quorums: Iterable[Quorum]) -> tuple[Quorum, ...]:
    """Combine the quorums that differ only in their reasons."""
    reasons: dict[tuple[tuple[str, ...], int], list[str]] = {}
    for quorum in quorums:
        reasons.setdefault((quorum.scopes, quorum.count), []).append(quorum.reason)
    return tuple(Quorum(*key, " ".join(filter(None, dict.fromkeys(texts)))) for key, texts in reasons.items())


def _describe_quorum(quorum: Quorum, approvers: Sequence[Approver]) -> str:
    subject = "A person" if quorum.count == 1 else f"{quorum.count} different people"
    scopes = f" with {describe_scopes(quorum.scopes)}" if quorum.scopes else ""
    approver_count = quorum.count_approvers(approvers)
    progress = f" ({approver_count} of {quorum.count} so far)" if approver_count else ""
    reason = quorum.reason + "." if quorum.reason[-1:].isalnum() else quorum.reason
    return f"{reason} {subject}{scopes} must approve it{progress}.".lstrip()


def describe_scopes(scopes: Sequence[str]) -> str:
    return f"the scope{'s' if len(scopes) > 1 else ''} {' and '.join(f'`{scope}`' for scope in scopes)}"
