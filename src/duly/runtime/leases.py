"""Lease renewal, which shows other processes that this one is alive, and waiting for other writes."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import inf
from typing import Self

from duly.concurrency import BLOCKING_IO, Backoff, IOBackend, ThreadPool, reset_after_fork, run_sync
from duly.ledger import Ledger, LedgerError, Transaction, operations

log = logging.getLogger("duly")

WAIT_TIMEOUT_SECONDS = 30.0
RENEWALS_PER_LEASE = 3
MAX_RENEWAL_THREADS = 16


class LeaseRenewer:
    """Calls renewal functions periodically, with one timer thread for the process.

    The functions run on a pool of their own, so that neither a ledger that hangs nor a tool that hangs delays the
    renewals for another ledger.
    """

    def __init__(self) -> None:
        self._workers = ThreadPool(MAX_RENEWAL_THREADS)
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._schedule: dict[Callable[[], object], tuple[float, float]] = {}  # due time and interval
        self._running: set[Callable[[], object]] = set()
        self._changed = threading.Condition()  # reentrant, since a finalizer may call `add`
        self._wake_time = inf
        self._started = False

    def add(self, renew: Callable[[], object], interval: float, delay: float | None = None) -> None:
        """Call `renew` every `interval` seconds, first after `delay`. Adding it again replaces its schedule."""
        with self._changed:
            due_time = time.monotonic() + (interval if delay is None else delay)
            self._schedule[renew] = due_time, interval
            if not self._started:
                self._started = True
                threading.Thread(target=self._run_timer, name="duly-leases", daemon=True).start()
            if due_time < self._wake_time:
                self._wake_time = due_time
                self._changed.notify()

    def remove(self, renew: Callable[[], object]) -> None:
        """Stop calling `renew`. A call that has already started is not interrupted."""
        with self._changed:
            self._schedule.pop(renew, None)

    def _run_timer(self) -> None:
        with self._changed:
            while True:
                self._start_due_renewals()
                self._changed.wait(None if self._wake_time == inf else self._wake_time - time.monotonic())

    def _start_due_renewals(self) -> None:
        now, self._wake_time = time.monotonic(), inf
        for renew, (due_time, interval) in self._schedule.copy().items():
            if due_time <= now:
                due_time = now + interval
                self._schedule[renew] = due_time, interval
                if renew not in self._running:
                    self._running.add(renew)
                    self._workers.submit(partial(self._run_renewal, renew))
            self._wake_time = min(self._wake_time, due_time)

    def _run_renewal(self, renew: Callable[[], object]) -> None:
        try:
            renew()
        except LedgerError as error:
            log.warning("A lease could not be renewed. %s", error)
        finally:
            self._running.discard(renew)


LEASE_RENEWER = LeaseRenewer()


class AttemptLeases:
    """The leases of one runtime's running attempts. They are renewed together, in one transaction."""

    def __init__(self, ledger: Ledger, lease_seconds: float) -> None:
        self._ledger = ledger
        self._lease_seconds = lease_seconds
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._attempt_counts: dict[str, int] = {}

    def add(self, operation_id: str) -> None:
        with self._lock:
            if not self._attempt_counts:
                LEASE_RENEWER.add(self._renew_all, self._lease_seconds / RENEWALS_PER_LEASE)
            self._attempt_counts[operation_id] = self._attempt_counts.get(operation_id, 0) + 1

    def remove(self, operation_id: str) -> None:
        with self._lock:
            if (count := self._attempt_counts.pop(operation_id, 0)) > 1:
                self._attempt_counts[operation_id] = count - 1
            if not self._attempt_counts:
                LEASE_RENEWER.remove(self._renew_all)

    def _renew_all(self) -> None:
        with self._lock:
            operation_ids = sorted(self._attempt_counts)
        if operation_ids:
            run_sync(self._ledger.write(BLOCKING_IO, partial(self.renew_leases, operation_ids)))

    def renew_leases(self, operation_ids: list[str], transaction: Transaction) -> None:
        transaction.acquire_locks(operation_ids)
        expiry = transaction.now + self._lease_seconds
        for operation_id in operation_ids:
            with suppress(operations.NoSuchOperation):  # it has just ended and been pruned
                operation = operations.get_operation(transaction, operation_id)
                if operation.in_flight:
                    due_at = min(expiry, operation.max_lease_expiry) if operation.state == "running" else None
                    alive_until = max(expiry, operation.alive_until)
                    operations.update_operation(transaction, operation, alive_until=alive_until, due_at=due_at)


class Deadline:
    """Bounds the total time that one caller waits for other writes, at `WAIT_TIMEOUT_SECONDS`."""

    def __init__(self) -> None:
        self._expiry = time.monotonic() + WAIT_TIMEOUT_SECONDS
        self._backoff = Backoff(0.001, 0.05)

    @property
    def remaining_seconds(self) -> float:
        return max(0, self._expiry - time.monotonic())

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._expiry

    async def pause(self, io: IOBackend) -> None:
        """Sleep before the next poll of the ledger, for longer each time."""
        await io.sleep(self._backoff.next_delay())


class QueuePosition:
    """One write's position in a `ResourceQueue`, which it leaves when its `with` block ends.

    Attributes:
        predecessors: The completions of the writes ahead of it.
        completion: Its own completion, which its first successor creates.
    """

    __slots__ = ("_leave", "completion", "predecessors")

    def __init__(self, leave: Callable[[QueuePosition], None]) -> None:
        self._leave = leave
        self.predecessors: list[Future[None]] = []
        self.completion: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._leave(self)

    async def wait_for_predecessors(self, io: IOBackend, deadline: Deadline) -> None:
        while self.predecessors:
            await io.wait(self.predecessors.pop(), deadline.remaining_seconds)


class ResourceQueue:
    """Orders one runtime's writes to each resource, so that they need not poll. Between runtimes the ledger decides."""

    def __init__(self) -> None:
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._tails: dict[str, QueuePosition] = {}

    def enqueue(self, names: Sequence[str]) -> QueuePosition:
        """Join the queue of each of `names`. Use the result in a `with` statement."""
        position = QueuePosition(partial(self._dequeue, names))
        with self._lock:
            for name in names:
                if (tail := self._tails.get(name, position)) is not position:
                    tail.completion = tail.completion or Future()
                    position.predecessors.append(tail.completion)
                self._tails[name] = position
        return position

    def _dequeue(self, names: Sequence[str], position: QueuePosition) -> None:
        with self._lock:
            for name in names:
                if self._tails.get(name) is position:
                    del self._tails[name]
        if position.completion:
            position.completion.set_result(None)
