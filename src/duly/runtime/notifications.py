"""The outbox: notifications of pending and unknown writes, sent at least once to each receiver.

The operation's own record is the outbox entry, so no crash can separate the two. A notification is outstanding while
its operation is pending or unknown and the receiver has not accepted it. A sender holds a lease on it while it sends.
"""

import atexit
import logging
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from duly.concurrency import BLOCKING_IO, IOBackend, reset_after_fork, run_in_thread, run_inline, run_sync
from duly.core import Outcome
from duly.ledger import Ledger, LedgerError, outbox
from duly.ledger.outbox import Notification
from duly.runtime.calls import ToolRegistry
from duly.runtime.leases import LEASE_RENEWER, RENEWALS_PER_LEASE
from duly.tools.tool import COMPENSATION_SUFFIX

log = logging.getLogger("duly")

POLL_INTERVAL_SECONDS = 1
MAX_RETRY_DELAY_SECONDS = 300
SEND_TIMEOUT_SECONDS = 10
CLOSE_TIMEOUT_SECONDS = 5

_NOTIFIERS: weakref.WeakSet[Notifier] = weakref.WeakSet()


class DeliveryError(Exception):
    """A receiver did not accept a notification. The message holds neither its URL nor any data."""


@dataclass(frozen=True, slots=True)
class Receiver:
    """Where notifications go.

    Attributes:
        key: Its name in the ledger, which must not reveal a secret.
        label: Its name in the log.
        states: The states of which it is notified.
        send: Takes the notification and the operation's outcome, and raises unless it is accepted.
    """

    key: str
    label: str
    states: tuple[str, ...]
    send: Callable[[IOBackend, Notification, Outcome], Any]


def create_callback_receiver(on_pending: Callable[[Outcome], Any]) -> Receiver:
    return Receiver("on_pending", "on_pending", ("pending",), lambda io, _, outcome: io.call(on_pending, outcome))


class Notifier:
    """Sends the notifications for one runtime's tools. Each receiver has its own thread, so none delays another."""

    def __init__(self, ledger: Ledger, registry: ToolRegistry, receivers: Sequence[Receiver], lease: float) -> None:
        self._ledger, self._registry, self._receivers, self._lease = ledger, registry, receivers, lease
        self._actions = [name for name, tool in registry.tools.items() if tool.writes]
        self._actions += [name + COMPENSATION_SUFFIX for name in self._actions]
        self._io: IOBackend = BLOCKING_IO
        self._poll = partial(_poll_notifier, weakref.ref(self))  # the timer must not keep the runtime alive
        weakref.finalize(self, LEASE_RENEWER.remove, self._poll)
        _NOTIFIERS.add(self)
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._workers: dict[str, Future[None]] = {}  # by receiver
        self._woken: set[str] = set()  # the receivers whose worker must list the outbox again
        self._is_polling = False

    def start(self, io: IOBackend) -> None:
        """Start polling the outbox, for retries and for what other processes have left."""
        if not self._is_polling:
            self._is_polling, self._io = True, io.get_detached_backend()
            LEASE_RENEWER.add(self._poll, POLL_INTERVAL_SECONDS)

    async def notify(self, io: IOBackend, outcome: Outcome) -> None:
        """Announce a pending or unknown `outcome`: call `on_pending` now, and send to URLs in the background."""
        self.start(io)
        self.wake([receiver for receiver in self._receivers if receiver.key != "on_pending"])
        for receiver in self._receivers:
            if receiver.key == "on_pending" and outcome.status == "pending" and outcome.operation_id:
                with suppress(LedgerError):  # it stays in the outbox
                    await self._send(io, receiver, outcome.operation_id, ignores_backoff=False, outcome=outcome)

    async def send_outstanding(self, io: IOBackend) -> None:
        """Try each outstanding notification now, and wait for up to `SEND_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + SEND_TIMEOUT_SECONDS
        detached = io.get_detached_backend()
        for future in [run_in_thread(partial(self._drain, detached, each, True)) for each in self._receivers]:
            await io.wait(future, max(0, deadline - time.monotonic()))
        await self._wait_for_workers(io, deadline)

    def wake(self, receivers: Sequence[Receiver] | None = None) -> None:
        """Have the due notifications of `receivers`, by default all, sent in the background."""
        with self._lock:
            for receiver in self._receivers if receivers is None else receivers:
                self._woken.add(receiver.key)
                if receiver.key not in self._workers:
                    self._workers[receiver.key] = run_in_thread(partial(self._run_worker, receiver))

    def _run_worker(self, receiver: Receiver) -> None:
        while True:
            with self._lock:
                if receiver.key not in self._woken:
                    del self._workers[receiver.key]
                    return
                self._woken.remove(receiver.key)
            # Whatever a callback raises, even SystemExit, the worker must go on or remove itself.
            run_inline(partial(self._drain, self._io, receiver, ignores_backoff=False))

    def _drain(self, io: IOBackend, receiver: Receiver, ignores_backoff: bool) -> None:
        list_due = partial(outbox.list_due, receiver.key, receiver.states, self._actions, ignores_backoff)
        try:
            for operation_id in run_sync(self._ledger.read(io, list_due)):
                run_sync(self._send(io, receiver, operation_id, ignores_backoff))
        except LedgerError as error:
            log.debug("Notifications are delayed. %s", error)

    async def _send(
        self,
        io: IOBackend,
        receiver: Receiver,
        operation_id: str,
        ignores_backoff: bool,
        outcome: Outcome | None = None,
    ) -> None:
        claim = partial(outbox.claim, receiver.key, receiver.states, operation_id, self._lease, ignores_backoff)
        if (notification := await self._ledger.write(io, claim)) is None:
            return
        renew = partial(self._renew_lease, notification)
        LEASE_RENEWER.add(renew, self._lease / RENEWALS_PER_LEASE)
        retry_delay = None
        try:
            await receiver.send(io, notification, outcome or self._registry.make_outcome(notification.operation))
        except Exception as error:
            retry_delay = min(2 ** min(notification.attempt_count - 1, 16), MAX_RETRY_DELAY_SECONDS)
            cause = _describe_failure(error)
            log.warning("%s %s for %s. It is retried in %s s.", receiver.label, cause, operation_id, retry_delay)
        finally:
            LEASE_RENEWER.remove(renew)
        await self._ledger.write(io, partial(outbox.record_attempt, notification, retry_delay))

    def _renew_lease(self, notification: Notification) -> None:
        run_sync(self._ledger.write(BLOCKING_IO, partial(outbox.renew_lease, notification, self._lease)))

    async def _wait_for_workers(self, io: IOBackend, deadline: float) -> None:
        for future in self._workers.copy().values():
            await io.wait(future, max(0, deadline - time.monotonic()))

    def close(self) -> None:
        """Stop polling, and wait for up to `CLOSE_TIMEOUT_SECONDS` for what is being sent."""
        self._is_polling = False
        LEASE_RENEWER.remove(self._poll)
        run_sync(self._wait_for_workers(BLOCKING_IO, time.monotonic() + CLOSE_TIMEOUT_SECONDS))


def _describe_failure(error: Exception) -> str:
    """The text of an exception may hold a secret, so this has only its type and location."""
    if isinstance(error, DeliveryError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__} at {frame.filename}:{frame.lineno}"


def _poll_notifier(reference: weakref.ref[Notifier]) -> None:
    if notifier := reference():
        notifier.wake()


@atexit.register
def _close_notifiers() -> None:
    for notifier in list(_NOTIFIERS):
        notifier.close()
