"""Lends the connection of a ledger transaction to a tool, which can neither end the transaction nor use it later."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self
from weakref import WeakSet

SET_SAVEPOINT = "SAVEPOINT duly_tool"
RELEASE_SAVEPOINT = "RELEASE SAVEPOINT duly_tool"
ROLL_BACK_TO_SAVEPOINT = "ROLLBACK TO SAVEPOINT duly_tool"
INTERRUPT_INTERVAL_SECONDS = 0.01


class ToolConnectionError(RuntimeError):
    """A tool used `ctx.connection` in a way that would separate its SQL from its record."""


class ToolTransaction:
    """The part of a transaction that belongs to a tool. Each driver has a subclass.

    Attributes:
        proxy: What the tool gets as `ctx.connection`.
        has_discarded_changes: Whether the tool has rolled back a row that it had changed.
    """

    cursor_types: tuple[type, ...]

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.proxy = ConnectionProxy(self, connection)
        self.has_discarded_changes = False
        self._row_factory = connection.row_factory
        self._lock = threading.RLock()  # held while the tool is inside a call of the connection or of a cursor
        self._is_revoked = False
        self._cursors: WeakSet[Any] = WeakSet()
        self._saved_change_count = self.count_changes()

    def is_open(self) -> bool:
        """Return whether the connection is still in the ledger's transaction."""
        raise NotImplementedError

    def count_changes(self) -> int:
        """Return a number that grows whenever a statement changes a row."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Cancel the statement that another thread is running."""
        raise NotImplementedError

    def is_transient(self, error: Exception) -> bool:
        """Return whether `error` is a conflict with another transaction or an outage, so that a retry may succeed."""
        return False

    def abandon(self) -> None:
        """Called after `revoke` if the tool is still running."""

    def restore_connection(self) -> None:
        """Undo the changes to the client's state. This is called whether or not the transaction is to commit."""
        self.connection.row_factory = self._row_factory

    def prepare_commit(self) -> None:
        """Raise an exception if what the tool did cannot be committed."""
        if not self.is_open():
            raise ToolConnectionError("A statement of the tool ended the transaction of `ctx.connection`.")

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a `method` of the connection or of a cursor for the tool. A cursor in the result becomes a proxy."""
        with self._lock:
            if self._is_revoked or not self.is_open():  # a statement would otherwise commit by itself
                raise ToolConnectionError("`ctx.connection` cannot be used, because its transaction has ended.")
            result = method(*args, **kwargs)
            if not isinstance(result, self.cursor_types):
                return result
            self._cursors.add(result)
            return CursorProxy(self, result)

    def move_savepoint(self) -> None:
        self.connection.execute(RELEASE_SAVEPOINT)
        self.connection.execute(SET_SAVEPOINT)
        self._saved_change_count = self.count_changes()

    def roll_back_to_savepoint(self) -> None:
        self.has_discarded_changes |= self.count_changes() != self._saved_change_count
        self.connection.execute(ROLL_BACK_TO_SAVEPOINT)

    def revoke(self) -> None:
        """Take the connection back, interrupting the tool's statement if one is running."""
        self._is_revoked = True
        while not self._lock.acquire(timeout=INTERRUPT_INTERVAL_SECONDS):
            self.interrupt()
        try:
            self.restore_connection()
            for cursor in self._cursors:  # on SQLite an unread cursor keeps a snapshot, or prevents the commit
                cursor.close()
        finally:
            self._lock.release()


class _Proxy:
    """Forwards to a driver's object, and passes `isinstance` for its class, which SQLAlchemy and pandas check."""

    __slots__ = ("__weakref__", "_target", "_transaction")
    _settable_names = frozenset({"row_factory", "arraysize", "itersize"})

    def __init__(self, transaction: ToolTransaction, target: Any) -> None:
        object.__setattr__(self, "_transaction", transaction)
        object.__setattr__(self, "_target", target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        is_method = getattr(value, "__self__", None) is self._target
        return partial(self._transaction.call_method, value) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._settable_names:
            raise ToolConnectionError(f"`{name}` cannot be set, because `ctx.connection` belongs to the ledger.")
        self._transaction.call_method(setattr, self._target, name, value)

    def __enter__(self) -> Self:
        return self


class ConnectionProxy(_Proxy):
    """`ctx.connection`: a DB-API connection whose `commit` and `rollback` act on a savepoint."""

    __slots__ = ()

    def commit(self) -> None:
        """Protect the changes so far from `rollback`. They are committed with the record, once the tool returns."""
        self._transaction.call_method(self._transaction.move_savepoint)

    def rollback(self) -> None:
        """Return to the last `commit`. If that discards a change, the whole write fails."""
        self._transaction.call_method(self._transaction.roll_back_to_savepoint)

    def close(self) -> None:
        """Do nothing, since the connection belongs to the ledger's pool."""

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.commit()
        elif self._transaction.is_open():
            self.rollback()


class CursorProxy(_Proxy):
    __slots__ = ()

    @property
    def connection(self) -> ConnectionProxy:
        proxy: ConnectionProxy = self._transaction.proxy
        return proxy

    def close(self) -> None:
        self._target.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._transaction.call_method(next, self._target)
