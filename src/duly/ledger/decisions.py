"""The decision log: the calls that were rejected, and those that observe mode would have stopped.

The log is bounded. Decisions with the same tenant, principal, tool and code form a series, which keeps only its latest
rows, so a loop of refusals evicts nothing but its own. Evicted rows are added to the `count` of the oldest one left.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from duly.core import Layer, Outcome, Problem, Status
from duly.core.serialization import format_json, parse_json_float
from duly.ledger.driver import Transaction
from duly.ledger.operations import get_public_run_id

MAX_SERIES_ROWS = 1000

type Verdict = Literal["reject", "hold", "replay"]


class DecisionRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One decision. Its serialized field names are the ledger's format, and it holds no sensitive value."""

    id: str
    created_at: float = 0
    tenant: str
    principal: str
    scopes: tuple[str, ...] = ()
    request: str
    run: str = ""
    action: str
    arguments: dict[str, Any] = {}
    is_partial: bool = False  # the arguments were masked or truncated
    status: Status = "rejected"  # for a replay, the status of the earlier operation
    errors: tuple[Problem, ...] = ()
    layer: Layer | None = None
    retryable: bool = False
    replayed: bool = False
    observed: bool = False  # the decision was not enforced
    operation_id: str | None = None
    count: int = 1  # this call, plus the earlier calls of its series that were evicted

    @property
    def verdict(self) -> Verdict:
        if self.observed and self.replayed:
            return "replay"
        return "hold" if self.status == "pending" else "reject"

    @property
    def code(self) -> str:
        return "replayed" if self.verdict == "replay" else next((error.code for error in self.errors), "")

    @property
    def series(self) -> str:
        key = (self.tenant, self.principal, self.action, self.code, self.verdict, self.observed)
        return blake2b(ascii(key).encode(), digest_size=12).hexdigest()

    def to_outcome(self) -> Outcome:
        return Outcome(
            status=self.status,
            action=self.action,
            arguments=self.arguments,
            operation_id=self.operation_id,
            errors=list(self.errors),
            layer=self.layer,
            retryable=self.retryable,
            replayed=self.replayed,
            principal=self.principal,
            tenant=self.tenant,
            request=self.request,
            run_id=get_public_run_id(self.run),
            observed=self.observed,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the outcome's JSON values, with the decision's id, time, verdict and count."""
        return self.to_outcome().to_json() | {
            "decision_id": self.id,
            "created_at": datetime.fromtimestamp(self.created_at, UTC).isoformat(timespec="milliseconds"),
            "verdict": self.verdict,
            "count": self.count,
        }


class DecisionCount(NamedTuple):
    action: str
    code: str
    verdict: Verdict
    observed: bool
    call_count: int


_decode_decision = msgspec.json.Decoder(DecisionRecord, float_hook=parse_json_float).decode


def decode_decision_row(record: str, at: float, call_count: int) -> DecisionRecord:
    return replace(_decode_decision(record), created_at=at, count=call_count)


def add_decisions(transaction: Transaction, records: Iterable[DecisionRecord]) -> None:
    """Append `records`, and evict the oldest rows of each series that then has more than `MAX_SERIES_ROWS`."""
    rows = [
        {
            "id": record.id,
            "series": record.series,
            "tenant": record.tenant,
            "principal": record.principal,
            "action": record.action,
            "code": record.code.replace("\0", ""),
            "verdict": record.verdict,
            "observed": int(record.observed),
            "count": record.count,
            "now": transaction.now,
            "record": format_json(record),
        }
        for record in records
    ]
    all_series = {str(row["series"]) for row in rows}
    transaction.acquire_locks(all_series)
    transaction.execute_many("insert_decision", rows)
    for series in all_series:
        for (oldest_id,) in transaction.fetch_rows("get_oldest_kept_decision", series=series, skip=MAX_SERIES_ROWS - 1):
            if evicted := transaction.fetch_rows("evict_decisions", series=series, before=oldest_id):
                transaction.execute_query("increase_decision_count", id=oldest_id, count=sum(n for (n,) in evicted))


def list_decisions(
    transaction: Transaction,
    *,
    count: int,
    after: str = "",
    before: str = "",
    newest_first: bool = False,
    tenant: str | None = None,
    principal: str | None = None,
    action: str | None = None,
    code: str | None = None,
    observed: bool | None = None,
) -> list[DecisionRecord]:
    """Return up to `count` decisions whose ids are between `after` and `before`. A filter of None selects all."""
    rows = transaction.fetch_rows(
        "list_decisions_descending" if newest_first else "list_decisions",
        count=count,
        after=after,
        before=before or "~",
        tenant=tenant,
        principal=principal,
        action=action,
        code=code,
        observed=None if observed is None else int(observed),
    )
    return [decode_decision_row(*row) for row in rows]


def count_decisions(
    transaction: Transaction,
    *,
    tenant: str | None = None,
    principal: str | None = None,
    observed: bool | None = None,
    since: float = 0.0,
) -> list[DecisionCount]:
    """Return the number of calls for each tool and code since the time `since`, largest first."""
    flag = None if observed is None else int(observed)
    rows = transaction.fetch_rows("count_decisions", tenant=tenant, principal=principal, observed=flag, since=since)
    return [DecisionCount(action, code, verdict, bool(flag), int(total)) for action, code, verdict, flag, total in rows]


def delete_old_decisions(older_than: float, count: int, transaction: Transaction) -> int:
    """Delete up to `count` decisions that are at least `older_than` seconds old, and return their number."""
    return transaction.execute_query("delete_old_decisions", cutoff=transaction.now - older_than, count=count)
