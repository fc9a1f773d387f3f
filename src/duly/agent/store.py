"""Stores one run in the ledger, under a lease that lets one caller at a time execute it.

A run in a conversation also holds the conversation's lease, which it acquires first, and both are stored in one commit.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from duly.agent.state import RunState
from duly.concurrency import BLOCKING_IO, Backoff, IOBackend, run_sync
from duly.core import Principal
from duly.ledger import Ledger, Transaction, conversations, operations, runs
from duly.runtime.leases import LEASE_RENEWER, RENEWALS_PER_LEASE
lazy from duly.agent.conversation import StoredConversation

# Taking a run from a stalled holder is safe, because its next entry is refused and its writes replay. So the lease can
# be short, and the run of a killed process is soon available.
MAX_LEASE_SECONDS = 5.0
ACQUIRE_TIMEOUT_SECONDS = 600.0


class LeaseLostError(Exception):
    """Another process or task has acquired the run."""


class RunStore:
    """The ledger's copy of one run.

    Attributes:
        request: The run's request. `load_state` sets it.
        version: The number of stored entries, as last read or written.
        holds_lease: Whether this store has, or may have, the run's lease or its conversation's.
        conversation: The conversation that the run is a turn of, once `open_conversation` has been called.
        idle_since: When the run last yielded an event, while its consumer has not asked for the next.
    """

    def __init__(
        self, io: IOBackend, ledger: Ledger, lease: float, principal: Principal, run_id: str, request: str = ""
    ) -> None:
        self.run_id, self.request = run_id, request
        self.version = 0
        self.idle_since: float | None = None
        self._lease = min(lease, MAX_LEASE_SECONDS)
        self._io, self._ledger, self._principal = io, ledger, principal
        self._holder = os.urandom(8).hex()
        self.holds_lease = False
        self.conversation: StoredConversation | None = None
        self._may_have_waits = False
        self._empty_entry = ""  # what `encode_entry` returns while nothing has changed since the load

    @property
    def is_stored(self) -> bool:
        return self.version > 0

    def open_conversation(self, conversation_id: str) -> None:
        self.conversation = StoredConversation(self._io, self._ledger, self._principal, conversation_id)

    async def load_state(self) -> RunState | None:
        """Return the stored state, or None if the principal has no such run."""
        run, entries = await self._ledger.read(self._io, self._read_entries)
        if run is None or not entries:
            return None
        self.request, self.version = run.request, run.version
        state = RunState.from_entries(entries)
        self._may_have_waits = True
        if self.conversation is None and state.counters.conversation_id:
            self.open_conversation(state.counters.conversation_id)
        self._empty_entry = state.encode_entry()
        return state

    def _read_entries(self, transaction: Transaction) -> tuple[runs.StoredRun | None, list[str]]:
        run = runs.get_run(transaction, self.run_id)
        if run is None or (run.tenant, run.principal) != (self._principal.tenant, self._principal.id):
            return None, []
        return run, runs.list_entries(transaction, run)

    async def acquire_lease(self) -> bool:
        """Acquire the run at its loaded version. Otherwise wait until it is free, and return False: reload it."""
        acquire = partial(
            runs.acquire_lease, run_id=self.run_id, holder=self._holder, version=self.version, lease=self._lease
        )
        if await self._ledger.write(self._io, acquire):
            self._set_holds_lease(True)
            return True
        await self._wait_until_released(self._is_leased, f"the run {self.run_id}", time.monotonic())
        return False

    async def acquire_conversation(self) -> None:
        """Acquire the lease of the run's conversation, waiting for the turn that has it."""
        assert self.conversation is not None
        key, started_at = self.conversation.key, time.monotonic()
        acquire = partial(conversations.acquire_lease, key=key, holder=self._holder, lease=self._lease)
        while True:
            self._set_holds_lease(True)  # a cancellation is raised only after the commit
            if await self._ledger.write(self._io, acquire):
                return
            self._set_holds_lease(False)
            subject = f"a turn of conversation_id={self.conversation.id!r}"
            await self._wait_until_released(partial(conversations.is_leased, key=key), subject, started_at)

    async def _wait_until_released(
        self, is_leased: Callable[[Transaction], bool], subject: str, started_at: float
    ) -> None:
        backoff = Backoff(0.02, 0.25)
        while await self._ledger.read(self._io, is_leased):
            if time.monotonic() - started_at > ACQUIRE_TIMEOUT_SECONDS:
                raise TimeoutError(
                    f"Another caller is still executing {subject} after {ACQUIRE_TIMEOUT_SECONDS:g} seconds. "
                    "Retry later."
                )
            await self._io.sleep(backoff.next_delay())

    def _is_leased(self, transaction: Transaction) -> bool:
        run = runs.get_run(transaction, self.run_id)
        return run is not None and run.leased_until >= transaction.now

    async def save_state(self, state: RunState) -> None:
        """Append the changes to `state` durably, and keep the lease.

        Raises:
            LeaseLostError: Another caller has acquired the run.
        """
        await self._append_entry(state, state.encode_entry(), "running", self._lease, ())

    async def save_and_release(
        self, state: RunState, stored_state: runs.StoredState = "running", delivered_ids: Sequence[str] = ()
    ) -> None:
        """Like `save_state`, but in the same commit release the lease and mark `delivered_ids` as delivered."""
        if (entry := state.encode_entry()) == self._empty_entry:
            await self.release_lease(delivered_ids)
        else:
            await self._append_entry(state, entry, stored_state, None, delivered_ids)

    async def _append_entry(
        self,
        state: RunState,
        entry: str,
        stored_state: runs.StoredState,
        lease: float | None,
        delivered_ids: Sequence[str],
    ) -> None:
        version, conversation, messages = self.version, self.conversation, state.root_transcript.messages
        update = conversation and conversation.build_update(messages, state.build_placeholders(), self.run_id)
        # An interrupted run keeps its waits, so that a worker retries it.
        waits = state.list_pending_operation_ids() if stored_state != "running" else None

        def append_entry(transaction: Transaction) -> None:
            if conversation and update and not update.commit(transaction, conversation.key, self._holder, lease):
                raise LeaseLostError
            if not version:
                agent_name = state.root_transcript.initial_agent
                runs.insert_run(transaction, self._principal, self.request, agent_name, self._holder)
            if not runs.append_entry(transaction, self.run_id, self._holder, version, stored_state, entry, lease):
                raise LeaseLostError
            if waits is not None and (waits or self._may_have_waits):
                runs.set_waits(transaction, self.run_id, self._principal, waits)
            operations.mark_delivered(transaction, delivered_ids)

        # A cancellation is raised only after the commit, so from here on the lease may be held.
        self._set_holds_lease(True)
        await self._ledger.write(self._io, append_entry)
        self._set_holds_lease(lease is not None)
        self.version, self._empty_entry = version + 1, ""
        state.mark_stored()
        if conversation and update:
            conversation.mark_stored(messages, update)

    async def release_lease(self, delivered_ids: Sequence[str] = (), io: IOBackend | None = None) -> None:
        """Release the lease, if it is held, and mark `delivered_ids` as delivered."""

        def release(transaction: Transaction) -> None:
            self._update_leases(None, transaction)
            operations.mark_delivered(transaction, delivered_ids)

        if self.holds_lease or delivered_ids:
            self._set_holds_lease(False)
            await self._ledger.write(io or self._io, release)

    def _renew_lease(self) -> None:
        """Renew the lease, except for a stream that is no longer consumed: that must not block a resume."""
        idle_since = self.idle_since
        if idle_since is None or time.monotonic() - idle_since <= self._lease:
            run_sync(self._ledger.write(BLOCKING_IO, partial(self._update_leases, self._lease)))

    def _update_leases(self, lease: float | None, transaction: Transaction) -> None:
        if self.conversation:
            conversations.update_lease(transaction, self.conversation.key, self._holder, lease)
        runs.update_lease(transaction, self.run_id, self._holder, lease)

    def _set_holds_lease(self, holds_lease: bool) -> None:
        self.holds_lease = holds_lease
        if holds_lease:
            LEASE_RENEWER.add(self._renew_lease, self._lease / RENEWALS_PER_LEASE)
        else:
            LEASE_RENEWER.remove(self._renew_lease)
