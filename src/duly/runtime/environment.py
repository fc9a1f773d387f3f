"""A runtime's configuration, and the services that every step of a call uses."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from duly.concurrency import IOBackend
from duly.core import Principal
from duly.ledger import Ledger, Transaction
from duly.ledger.operations import Operation, get_operation, lock_operation
from duly.runtime.calls import ToolRegistry
from duly.runtime.decisions import DecisionLog
from duly.runtime.leases import AttemptLeases, Deadline, ResourceQueue
from duly.runtime.middleware import Middleware
from duly.runtime.notifications import Notifier, Receiver


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeConfig:
    """The validated options of a `Runtime`, which documents them."""

    deps: Any
    deps_for: Callable[[Principal], Any] | None
    lease: float
    approval_ttl: float
    receivers: tuple[Receiver, ...]
    parallel: int
    is_observing: bool
    middleware: tuple[Middleware, ...]


@dataclass(slots=True)
class Environment:
    """An executor's services, bound to the I/O backend of one caller."""

    io: IOBackend
    config: RuntimeConfig
    registry: ToolRegistry
    ledger: Ledger
    leases: AttemptLeases
    resource_queue: ResourceQueue
    decision_log: DecisionLog
    notifier: Notifier | None

    def read_ledger[T](self, callback: Callable[[Transaction], T]) -> Awaitable[T]:
        return self.ledger.read(self.io, callback)

    def write_ledger[T](self, callback: Callable[[Transaction], T]) -> Awaitable[T]:
        return self.ledger.write(self.io, callback)

    async def load_operation(self, operation_id: str) -> Operation:
        """Return an operation's current record. An expired lease or approval is recorded first."""
        return (await self.load_operation_and_time(operation_id))[0]

    async def load_operation_and_time(self, operation_id: str) -> tuple[Operation, float]:
        """As `load_operation`, with the database's time of the reading."""
        operation, now = await self.read_ledger(
            lambda transaction: (get_operation(transaction, operation_id), transaction.now)
        )
        if operation.is_overdue(now):
            return await self.write_ledger(
                lambda transaction: (lock_operation(transaction, operation_id), transaction.now)
            )
        return operation, now

    async def wait_while_running(self, operation: Operation) -> Operation:
        """Return the operation when it has stopped running, or when a `Deadline` expires."""
        deadline = Deadline()
        while operation.state == "running" and not deadline.expired:
            await deadline.pause(self.io)
            operation = await self.load_operation(operation.id)
        return operation
