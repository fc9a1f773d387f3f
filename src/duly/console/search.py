"""Full-text search over a tenant's operations, one scan window at a time. Masked values never match."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from duly.console.auth import User
from duly.console.rendering import OperationView, make_view
from duly.core.serialization import iter_leaves
from duly.ledger import Transaction, operations
from duly.ledger.limits import normalize_text
from duly.ledger.operations import STATUS_BY_STATE, State
from duly.ledger.search import Cursor, OperationFilter, ScanWindow

PAGE_SIZE = 25
FIRST_WINDOW_SIZE, LATER_WINDOW_SIZE = 1_000, 20_000
DECIMAL_PATTERN = re.compile(r"-?\d+\.\d+")
# A letter or a digit, except in scripts that do not delimit every word: Thai, Lao, Myanmar, Khmer and CJK.
WORD_CHARACTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
WORD_BOUNDARY = f"(?:(?<!{WORD_CHARACTER})|(?!{WORD_CHARACTER}))"
MATCH_MODES = frozendict(words="Whole words", exact="Exact value", substring="Substrings")

# A status selects every state that is reported under it, as on the Outcomes page. "approved" is a subset of "pending".
STATUS_FILTERS: frozendict[str, tuple[State, ...]] = frozendict(
    {
        name: tuple(state for state, status in STATUS_BY_STATE.items() if name in (state, status))
        for name in ("pending", "approved", "unknown", "accepted", "success", "failure", "rejected")
    }
)


@dataclass(frozen=True, kw_only=True)
class SearchQuery:
    """The parameters of one page of results.

    Attributes:
        text: An operation id, or the text to match.
        match_mode: A key of `MATCH_MODES`. "exact" compares all of `text` with each value; the others find each word.
        requester: Match only the operations of the principal with this id.
        resource: Match only the writes to this resource. The part up to its first colon may be omitted.
        status: A key of `STATUS_FILTERS`.
        tool_name: Match only calls of this tool.
        request_of: An operation id. Match only the operations of its request.
        start: The inclusive lower bound of the creation time.
        before: The exclusive upper bound.
        is_continuation: Scan `LATER_WINDOW_SIZE` rows, because the previous window did not fill the page.
    """

    text: str
    match_mode: str
    requester: str
    resource: str
    status: str | None
    tool_name: str | None
    request_of: str | None
    start: float
    before: Cursor
    is_continuation: bool


@dataclass(frozen=True)
class SearchResult:
    """One page of results. `is_partial` means that the scan window ended before the page was full."""

    operations: list[OperationView]
    next_cursor: Cursor | None = None
    is_partial: bool = False


def search_operations(transaction: Transaction, user: User, query: SearchQuery) -> SearchResult:
    """Return the operations that match `query` and that `user` may see, newest first."""
    now = transaction.now
    if query.text.startswith("op_"):
        with suppress(operations.NoSuchOperation):
            return SearchResult(
                [make_view(operations.apply_timeouts(user.get_operation(transaction, query.text), now), now)]
            )
    operation_filter = OperationFilter(
        tenant=user.tenant,
        principal=query.requester or user.requester_filter,
        action=query.tool_name,
        states=STATUS_FILTERS[query.status] if query.status else (),
        pattern=_make_like_pattern(query.text),
        start=query.start,
    )
    if query.request_of:
        sibling = user.get_operation(transaction, query.request_of)
        operation_filter = replace(operation_filter, principal=sibling.principal, request=sibling.request)
    if not {query.requester or None, user.requester_filter} <= {None, operation_filter.principal}:
        return SearchResult([])  # the conditions name different requesters
    window_size = LATER_WINDOW_SIZE if query.is_continuation else FIRST_WINDOW_SIZE
    window = ScanWindow(transaction, operation_filter, query.before, window_size)
    matches_text, resource = _make_matcher(query.text.casefold(), query.match_mode), normalize_text(query.resource)
    matches: list[OperationView] = []
    # The LIKE pattern also matches sensitive values, so neither the rows nor the cursor may depend on it alone.
    for operation in window:
        if not _has_resource(operation.resources, resource):  # before masking, which is slower
            continue
        view = make_view(operations.apply_timeouts(operation, now), now)
        if not _has_resource(view.resources, resource) or (query.text and not matches_text(_list_values(view))):
            continue
        if len(matches) == PAGE_SIZE:
            return SearchResult(matches, Cursor(matches[-1].created_at, matches[-1].id))
        matches.append(view)
    return SearchResult(matches, window.next_cursor, is_partial=window.next_cursor is not None)


def _make_like_pattern(text: str) -> str:
    """Return a prefilter for `text`: its longest substring that JSON does not escape and SQL `lower` can fold."""
    foldable = "".join(char if char.isascii() or char.lower() == char.upper() else " " for char in text)
    foldable = " ".join(map(_strip_trailing_zeros, foldable.lower().split()))
    foldable = foldable.replace("ss", " ")  # the record may have ß
    longest = max(re.findall(r"[\w.:@/+-]+", foldable), key=len, default="")
    return longest and f"%{longest}%"


def _has_resource(names: Iterable[str], resource: str) -> bool:
    return not resource or any(resource in (name, name.partition(":")[2]) for name in map(normalize_text, names))


def _make_matcher(text: str, match_mode: str) -> Callable[[list[str]], bool]:
    """Return a predicate over an operation's values. `text` and the values are case-folded."""
    if match_mode == "exact":
        return lambda values: text in values or _strip_trailing_zeros(text) in values
    boundary = WORD_BOUNDARY if match_mode == "words" else ""
    patterns = {word: re.compile(boundary + re.escape(word) + boundary) for word in text.split()}

    def matches_values(values: list[str]) -> bool:
        joined = "\n".join(values)
        return all(
            (word in joined and pattern.search(joined)) or _strip_trailing_zeros(word) in values
            for word, pattern in patterns.items()
        )

    return matches_values


def _list_values(view: OperationView) -> list[str]:
    errors = [[error.code, error.message] for error in view.errors]
    metadata = [view.id, view.key, view.principal, view.action, view.request, view.resources, errors]
    review = [view.approvers, view.preview, [edit.proposed for edit in view.edits.values()]]
    searchable = [metadata, review, view.reference, view.arguments, view.facts, view.value, view.partial, view.evidence]
    return [str(leaf).casefold() for _, leaf in iter_leaves(searchable) if leaf is not None]


def _strip_trailing_zeros(word: str) -> str:
    """Format a decimal as the ledger stores it: 603.50 as 603.5, and 899.00 as 899."""
    return word.rstrip("0").rstrip(".") if DECIMAL_PATTERN.fullmatch(word) else word
