"""Writing the decision log, so that neither a loop of refusals nor a ledger outage affects other calls.

A decision is normally committed before its outcome is returned. Beyond a small rate, and during an outage, decisions
wait in a bounded buffer, which a timer flushes with a small share of the ledger's time.
"""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import batched, chain
from typing import Any

from msgspec.structs import replace

from duly.concurrency import BLOCKING_IO, IOBackend, reset_after_fork, run_in_thread, run_sync
from duly.core import Layer, Outcome, Problem
from duly.core.results import serialize_result
from duly.core.serialization import Mask, encode_json, format_json
from duly.ledger import Ledger, LedgerError
from duly.ledger.decisions import MAX_SERIES_ROWS, DecisionRecord, add_decisions
from duly.ledger.operations import generate_id
from duly.runtime.calls import Caller, list_sensitive_names
from duly.runtime.leases import LEASE_RENEWER
from duly.tools import Tool

log = logging.getLogger("duly")

MAX_ARGUMENT_BYTES = 4096
MAX_TEXT_LENGTH = 500
MAX_ERRORS = 10
MAX_BUFFERED_RECORDS = 10_000
RECORDS_PER_TRANSACTION = 100

# A token bucket limits the commits that callers wait for.
MAX_TOKENS = 100
TOKENS_PER_SECOND = 5
COMMIT_TIMEOUT_SECONDS = 1
CLOSE_TIMEOUT_SECONDS = 5
MIN_FLUSH_INTERVAL_SECONDS = 0.1
MAX_FLUSH_INTERVAL_SECONDS = 5
FLUSH_DUTY_CYCLE = 0.02

WITHHELD_MESSAGE = "The message is left out, because it may quote a sensitive value."

_UNFLUSHED_LOGS: set[DecisionLog] = set()


def create_record(outcome: Outcome, tool: Tool[..., Any] | None, caller: Caller) -> DecisionRecord:
    """Return the record of `outcome`, with its sensitive values masked and its size bounded."""
    principal = caller.principal
    values = _serialize_arguments(outcome, tool)
    mask = Mask(values or {}, _list_masked_names(outcome, tool, values or {}))
    arguments = truncate_arguments(mask(values or {}))
    return DecisionRecord(
        id=generate_id("dec"),
        tenant=_truncate_text(principal.tenant),
        principal=_truncate_text(principal.id),
        scopes=tuple(sorted(map(_truncate_text, principal.scopes))),
        request=_truncate_text(caller.request),
        run=caller.run_id,
        action=outcome.action,
        arguments=arguments,
        is_partial=outcome.layer == "syntax" or arguments != values,
        status=outcome.status,
        errors=tuple(_mask_error(error, outcome.layer, mask) for error in outcome.errors[:MAX_ERRORS]),
        layer=outcome.layer,
        retryable=outcome.retryable,
        replayed=outcome.replayed,
        operation_id=outcome.operation_id,
    )


def _serialize_arguments(outcome: Outcome, tool: Tool[..., Any] | None) -> dict[str, Any] | None:
    """Return the arguments as JSON values, or None if they are too large or have no such form."""
    is_invalid, codes = outcome.layer in ("syntax", "schema"), {error.code for error in outcome.errors}
    if is_invalid and "too_large" in codes:
        return None
    is_validated = not (is_invalid or "forbidden" in codes or outcome.operation_id)
    with suppress(ValueError, TypeError, RecursionError):  # a rejection must be returned whatever its call holds
        dump = tool.action.dump_arguments if tool and is_validated else serialize_result
        if isinstance(values := dump(outcome.arguments), dict) and encode_json(values):
            return values
    return None


def _mask_error(error: Problem, layer: Layer | None, mask: Mask) -> Problem:
    """The parser and the validator quote only a part of a value, which `mask` would not find."""
    may_quote_secret = layer == "syntax" or (layer == "schema" and error.path.partition(".")[0] in mask.names)
    message = WITHHELD_MESSAGE if mask.names and may_quote_secret else mask(error.message)
    return Problem(*map(_truncate_text, (error.code, message, mask(error.path))))


def _list_masked_names(outcome: Outcome, tool: Tool[..., Any] | None, arguments: dict[str, Any]) -> tuple[str, ...]:
    """A call that fails its schema may hold a sensitive value under a misspelled name, or in another argument."""
    sensitive = (*outcome.sensitive, *(tool.options.sensitive if tool else ()))
    if not (sensitive and tool) or outcome.layer != "schema":
        return sensitive
    is_complete = all(name in arguments for name in sensitive)
    invalid = {error.path.partition(".")[0] for error in outcome.errors}
    suspect = [name for name in arguments if name in invalid and not is_complete]
    return (*sensitive, *list_sensitive_names(tool, arguments), *suspect)


def truncate_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return JSON `arguments` unchanged if they fit `MAX_ARGUMENT_BYTES`, or else the start of as many as fit."""
    if len(encode_json(arguments)) <= MAX_ARGUMENT_BYTES:
        return arguments
    truncated: dict[str, Any] = {}
    byte_count = 0
    for name, value in arguments.items():
        text = value if isinstance(value, str) else format_json(value)
        entry = {_truncate_text(name): value if len(text) <= MAX_TEXT_LENGTH else _truncate_text(text)}
        if (byte_count := byte_count + len(encode_json(entry))) > MAX_ARGUMENT_BYTES:
            break
        truncated |= entry
    return truncated


def _truncate_text(text: str) -> str:
    shortened = text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
    return shortened.encode(errors="replace").decode()  # JSON has no form for a lone surrogate


class DecisionLog:
    """One runtime's writer of the decision log.

    Attributes:
        has_observations: Whether an observed decision has been appended since the last `commit`.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._buffer: dict[str, deque[DecisionRecord]] = {}  # by series
        self._record_count = 0
        self._tokens, self._refill_time = float(MAX_TOKENS), time.monotonic()
        self._is_scheduled = self._is_failing = self._is_stalled = self.has_observations = False
        self._timer_flush: Future[None] | None = None

    async def commit(self, io: IOBackend) -> None:
        """Wait briefly for the commit of what was appended, if the rate allows. A ledger error is only logged."""
        self.has_observations = False
        if self._is_stalled:
            return
        # A caller that loops waits for the timer's flush too. It would otherwise compete with it for the interpreter
        # lock, while the flush holds the ledger's write lock.
        flush = run_in_thread(self._flush_or_log) if self._take_token() else self._timer_flush
        if flush and not await io.wait(flush, COMMIT_TIMEOUT_SECONDS):
            self._is_stalled = True
            flush.add_done_callback(lambda _: setattr(self, "_is_stalled", False))

    def append(self, records: Iterable[DecisionRecord]) -> None:
        """Buffer `records` for the next flush."""
        with self._lock:
            for record in records:
                self._buffer_record(record)
                self.has_observations |= record.observed
            if not self._is_scheduled:
                self._is_scheduled = True
                _UNFLUSHED_LOGS.add(self)
                LEASE_RENEWER.add(self._flush_on_timer, MIN_FLUSH_INTERVAL_SECONDS)

    def _buffer_record(self, record: DecisionRecord) -> None:
        is_full, series = self._record_count >= MAX_BUFFERED_RECORDS, record.series
        if is_full and series not in self._buffer:
            return
        queue = self._buffer.setdefault(series, deque())
        queue.append(record)
        if is_full or len(queue) > MAX_SERIES_ROWS:
            evicted = queue.popleft()
            queue[0] = replace(queue[0], count=queue[0].count + evicted.count)
        else:
            self._record_count += 1

    def _take_token(self) -> bool:
        with self._lock:
            now = time.monotonic()
            self._tokens = min(MAX_TOKENS, self._tokens + (now - self._refill_time) * TOKENS_PER_SECOND)
            self._refill_time = now
            has_token = self._tokens >= 1
            self._tokens -= has_token
            return has_token

    def flush(self) -> None:
        """Commit the buffered records. Raises `LedgerError`, and then keeps those that were not committed."""
        with self._flush_lock:
            chunks = deque(batched(self._take_records(), RECORDS_PER_TRANSACTION, strict=False))
            try:
                while chunks:
                    run_sync(self._ledger.write(BLOCKING_IO, partial(add_decisions, records=chunks[0])))
                    chunks.popleft()
            finally:
                if chunks:
                    self._restore_records(chunks)

    def _restore_records(self, chunks: Iterable[Iterable[DecisionRecord]]) -> None:
        """Put records back in front of the newer ones. It does not start the timer, which `close` may have stopped."""
        with self._lock:
            newer, self._buffer, self._record_count = self._buffer, {}, 0
            for record in chain(*chunks, *newer.values()):
                self._buffer_record(record)

    def _take_records(self) -> list[DecisionRecord]:
        with self._lock:
            buffer, self._buffer, self._record_count = self._buffer, {}, 0
        return sorted((record for queue in buffer.values() for record in queue), key=lambda record: record.id)

    def _flush_or_log(self) -> None:
        try:
            self.flush()
            self._is_failing = False
        except LedgerError as error:
            log.log(logging.DEBUG if self._is_failing else logging.WARNING, "The decision log is delayed. %s", error)
            self._is_failing = True

    def _flush_on_timer(self) -> None:
        start_time = time.monotonic()
        self._timer_flush = run_in_thread(self._flush_or_log)
        self._timer_flush.result()
        interval = min((time.monotonic() - start_time) / FLUSH_DUTY_CYCLE, MAX_FLUSH_INTERVAL_SECONDS)
        with self._lock:
            if self._is_scheduled and (self._buffer or self._tokens < 1):
                interval = MAX_FLUSH_INTERVAL_SECONDS if self._is_failing else interval
                LEASE_RENEWER.add(self._flush_on_timer, max(interval, MIN_FLUSH_INTERVAL_SECONDS))
            else:
                self._unschedule()

    def _unschedule(self) -> None:
        self._is_scheduled = False
        _UNFLUSHED_LOGS.discard(self)
        LEASE_RENEWER.remove(self._flush_on_timer)

    def flush_ledger(self) -> None:
        """Flush every log of this process that writes to the same ledger. Raises `LedgerError`."""
        for other in _UNFLUSHED_LOGS.copy():
            if other._ledger.location == self._ledger.location:
                other.flush()

    def close(self) -> None:
        """Flush for at most `CLOSE_TIMEOUT_SECONDS`, and stop the timer."""
        if self._is_scheduled:
            with suppress(TimeoutError):
                run_in_thread(self._flush_or_log).result(CLOSE_TIMEOUT_SECONDS)
            with self._lock:
                self._unschedule()


@atexit.register
def _close_logs() -> None:
    for decision_log in _UNFLUSHED_LOGS.copy():
        decision_log.close()
