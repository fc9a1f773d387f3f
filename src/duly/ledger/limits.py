"""The counters behind limits: their names, and recording, releasing and summing their usage.

Each charge stores its counter's running total, so the sum over a window is the difference of two rows. Releasing a
charge leaves those totals unchanged, and adds its amount to a Fenwick tree over time, which sums subtract. Every
operation therefore touches a bounded number of rows, however many charges the counter has.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from functools import reduce
from hashlib import blake2b
from itertools import product
from typing import Any, NamedTuple, Protocol

from duly.core.serialization import decode_json
from duly.ledger.driver import Transaction

EXACT_ARITHMETIC = Context(prec=200, rounding=ROUND_CEILING)
MIN_CHARGE_INTERVAL_SECONDS = 1e-6  # a counter's charges are keyed by time, so no two may have the same
TICKS_PER_SECOND = 2**21  # fine enough to give each charge its own tick; queries/admin.sql repeats this number
MAX_TICK = 2**56
MIGRATION_PAGE_SIZE = 500


class UsageLike(Protocol):
    """The `amount` that a write adds to a `counter`, and the number of seconds to `keep` it (None is forever)."""

    @property
    def counter(self) -> str: ...
    @property
    def amount(self) -> str: ...
    @property
    def keep(self) -> float | None: ...


class ChargedOperation(Protocol):
    """The fields of an operation that this module reads."""

    @property
    def id(self) -> str: ...
    @property
    def charges(self) -> Sequence[UsageLike]: ...
    @property
    def first_sent_at(self) -> float: ...


class CounterKey(NamedTuple):
    """What identifies a counter. It omits the limit's maximum and window, so that changing them keeps the usage.

    `of`, `per` and `by` are the limit's options, `by_value` is the call's value of the argument `by`, and `owner` is
    the resource, request, principal or tenant that `per` selects.
    """

    tenant: str
    tool: str
    of: str | None
    per: str
    by: str | None
    by_value: str | None
    owner: str | tuple[str, str]

    def compute_name(self) -> str:
        """Return the name under which the counter is stored. The hash's input is part of the ledger's format."""
        return blake2b(ascii((self[:-1], self.owner)).encode(), digest_size=12).hexdigest()


def normalize_text(text: str) -> str:
    """Return `text` after NFKC normalisation, case folding and stripping."""
    # Case folding can produce a sequence that is not in normal form.
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).strip()


def get_usage(transaction: Transaction, counter: str, within: float | None, aliases: Iterable[str] = ()) -> Decimal:
    """Return the sum of a counter's charges, including those recorded under its names from before format 6.

    Args:
        transaction: The transaction to read in.
        counter: The counter's name.
        within: The window in seconds, or None for all time.
        aliases: Earlier names to include besides those that `link_legacy_counters` found.
    """
    since = 0.0 if within is None else transaction.now - within
    names = {
        counter,
        *aliases,
        *(alias for (alias,) in transaction.fetch_rows("list_counter_aliases", counter=counter)),
    }
    return _add_exactly(_sum_charges(transaction, name, since) for name in names)


def _sum_charges(transaction: Transaction, counter: str, since: float) -> Decimal:
    rows = transaction.fetch_rows("get_window_bounds", counter=counter, since=since)
    if not rows:
        return Decimal(0)
    [(first_at, first_amount, first_total, last_total, has_releases)] = rows
    released = _read_nodes(transaction, counter, _list_suffix_nodes(first_at)).values() if has_releases else ()
    return EXACT_ARITHMETIC.subtract(_add_exactly([last_total, first_amount]), _add_exactly([first_total, *released]))


def reserve_usage(transaction: Transaction, operation: ChargedOperation) -> None:
    """Add each of the operation's charges to its counter."""
    transaction.acquire_locks(charge.counter for charge in operation.charges)
    for charge in operation.charges:
        last_at, last_total = _get_last_charge(transaction, charge.counter)
        at = max(transaction.now, last_at + MIN_CHARGE_INTERVAL_SECONDS)
        transaction.execute_query(
            "insert_charge",
            counter=charge.counter,
            at=at,
            id=operation.id,
            amount=charge.amount,
            total=str(_add_exactly([last_total, charge.amount])),
            expires_at=None if charge.keep is None else at + charge.keep,
        )


def release_usage(transaction: Transaction, operation: ChargedOperation) -> None:
    """Remove the charges of an operation that had no effect from their counters."""
    transaction.acquire_locks(charge.counter for charge in operation.charges)
    for charge in operation.charges:
        counter = charge.counter
        # There is no row if the charge has expired and been pruned.
        for (at,) in transaction.fetch_rows(
            "find_charge", counter=counter, since=operation.first_sent_at, id=operation.id
        ):
            if at == _get_last_charge(transaction, counter)[0]:  # no running total includes it but its own
                transaction.execute_query("delete_charge", counter=counter, at=at)
            else:
                transaction.execute_query("mark_charge_released", counter=counter, at=at)
                _add_to_nodes(transaction, counter, _list_covering_nodes(at), charge.amount)


def _get_last_charge(transaction: Transaction, counter: str) -> tuple[float, str]:
    [(at, total)] = transaction.fetch_rows("get_last_charge", counter=counter) or [(0.0, "0")]
    return at, total


def _add_exactly(amounts: Iterable[Decimal | str]) -> Decimal:
    return reduce(EXACT_ARITHMETIC.add, map(Decimal, amounts), Decimal(0))


# The Fenwick tree of released amounts. Node n holds the sum for the ticks from n up to, but not including,
# n + (n & -n).


def _list_covering_nodes(at: float) -> list[int]:
    """Return the nodes whose range contains the time `at`."""
    node, nodes = int(at * TICKS_PER_SECOND), []
    while node > 0:
        nodes.append(node)
        node -= node & -node
    return nodes


def _list_suffix_nodes(at: float) -> list[int]:
    """Return the nodes whose ranges partition the time from `at` onwards."""
    node, nodes = int(at * TICKS_PER_SECOND), []
    while 0 < node < MAX_TICK:
        nodes.append(node)
        node += node & -node
    return nodes


def _read_nodes(transaction: Transaction, counter: str, nodes: list[int]) -> dict[int, str]:
    return dict(transaction.fetch_rows("list_released_amounts", counter=counter, nodes=nodes))


def _add_to_nodes(transaction: Transaction, counter: str, nodes: list[int], amount: str) -> None:
    stored = _read_nodes(transaction, counter, nodes)
    totals = {node: str(_add_exactly([stored.get(node, "0"), amount])) for node in nodes}
    rows = [{"counter": counter, "node": node, "amount": total} for node, total in totals.items()]
    transaction.execute_many("upsert_released_amount", rows)


def link_legacy_counters(transaction: Transaction) -> None:
    """Migration to format 6: make each counter that was named from unnormalised values an alias of its new name.

    The ledger stores only a hash of the counter's key, so the key is recovered from an operation that charged the
    counter. If all of those were pruned, the counter is still found by calls that spell its values identically.
    """
    after = ""
    while rows := transaction.fetch_rows("list_charged_operations", after=after, count=MIGRATION_PAGE_SIZE):
        for counter, amount, record in rows:
            if (
                record
                and (normalized := _find_normalized_name(counter, Decimal(amount), decode_json(record))) != counter
            ):
                transaction.execute_query("insert_counter_alias", counter=normalized, alias=counter)
        after = rows[-1][0]


def _find_normalized_name(counter: str, amount: Decimal, operation: dict[str, Any]) -> str:
    """Return the normalised name of `counter`, or `counter` itself if `operation` does not reveal its key."""
    for key in _list_candidate_keys(operation, amount):
        if key.compute_name() == counter:
            return _normalize_key(key, operation).compute_name()
    return counter


def _list_candidate_keys(operation: dict[str, Any], amount: Decimal) -> Iterator[CounterKey]:
    """Yield every key under which a limit could have charged `amount` to the stored `operation`."""
    arguments = dict(_flatten_arguments(operation.get("arguments", {})))
    amount_paths = [path for path, value in arguments.items() if _parse_decimal(value) == amount]
    groups = [(None, None), *((path, str(value)) for path, value in arguments.items())]
    owners: list[tuple[str, Any]] = [
        *(("resource", resource) for resource in operation.get("resources", ())),
        ("request", (operation["principal"], operation["request"])),
        ("principal", operation["principal"]),
        ("tenant", ""),
    ]
    for (by, by_value), of, (per, owner) in product(groups, [None, *amount_paths], owners):
        yield CounterKey(operation["tenant"], operation["action"], of, per, by, by_value, owner)


def _normalize_key(key: CounterKey, operation: dict[str, Any]) -> CounterKey:
    owner = key.owner
    if key.per == "resource" and isinstance(owner, str) and owner != f"{key.tool} for {operation['principal']}":
        # The resource's template is not stored, so its placeholders are located by their values.
        for _, value in _flatten_arguments(operation.get("arguments", {})):
            if isinstance(value, str) and value.strip() not in ("", value):
                owner = owner.replace(value, value.strip())
        owner = normalize_text(owner)
    return key._replace(by_value=key.by_value and normalize_text(key.by_value), owner=owner)


def _flatten_arguments(arguments: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each scalar that a limit's options can name."""
    for name, value in arguments.items():
        if isinstance(value, dict):
            yield from _flatten_arguments(value, f"{prefix}{name}.")
        elif not isinstance(value, list):
            yield prefix + name, value


def _parse_decimal(value: object) -> Decimal | None:
    number = Context(prec=EXACT_ARITHMETIC.prec, traps=[]).create_decimal(str(value))
    return number if number.is_finite() else None
