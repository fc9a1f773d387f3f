"""The PostgreSQL driver. It reconnects, and determines whether a commit whose response was lost took effect.

Its settings and locks last for one transaction, so it works behind a pooler in transaction mode, such as PgBouncer.
"""

import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import IdleInTransactionSessionTimeout, UndefinedTable
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

from duly.concurrency import reset_after_fork
from duly.ledger.driver import CommitInDoubt, Driver, LedgerUnavailable, Transaction, load_queries
from duly.ledger.schema import apply_migrations, list_pending_migrations
from duly.ledger.tool_connection import SET_SAVEPOINT, ToolTransaction

RETRY_SECONDS = 10
RETRY_INTERVAL_SECONDS = 0.05
MAX_CONNECTIONS = 10
CHANGE_COMMANDS = ("INSERT", "UPDATE", "DELETE", "MERGE")
# A URL's own parameters override these. Without them, a network that drops packets blocks a caller for many minutes.
CONNECTION_DEFAULTS = frozendict(connect_timeout=5, tcp_user_timeout=15_000, keepalives_idle=10, keepalives_interval=5)

type PoolsByProcess = dict[int, ConnectionPool[Connection]]  # a forked child neither uses nor closes its parent's


class PostgresDriver(Driver):
    """Runs transactions on the database at `url`. Raises `ValueError` if `url` is malformed."""

    is_shared = True

    def __init__(self, url: str) -> None:
        self.location = url
        self._connect_options: dict[str, Any] = {**CONNECTION_DEFAULTS, **_parse_url(url), "autocommit": True}
        self._pools: PoolsByProcess = {}
        reset_after_fork(self._reset_lock)
        weakref.finalize(self, _close_abandoned_pool, self._pools)

    def _reset_lock(self) -> None:
        self._open_lock = threading.Lock()

    def exists(self) -> bool:
        if self._pools:
            return True
        with self._open_lock:  # so that a burst of first reads opens one connection at a time
            return bool(self._pools) or self._run_unpooled(_has_format_table)

    def read[T](self, callback: Callable[[Transaction], T]) -> T:
        return self._run_with_retries(lambda connection: callback(_start_transaction(connection, "postgres_get_time")))

    def write[T](self, callback: Callable[[Transaction], T]) -> T:
        write = RetryableWrite(callback)
        try:
            return self._run_with_retries(write.run_attempt)
        except LedgerUnavailable as error:
            if write.in_doubt_receipt_id:
                raise CommitInDoubt(str(error)) from error
            raise

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.close()

    def _run_with_retries[T](self, function: Callable[[Connection], T]) -> T:
        deadline, has_reopened = time.monotonic() + RETRY_SECONDS, False
        while True:
            pool = self._pools.get(os.getpid()) or self._open_pool()
            try:
                connection = pool.getconn(RETRY_SECONDS / 2)
                try:
                    return function(connection)
                finally:
                    pool.putconn(connection)
            except psycopg.Error as error:
                is_transient = isinstance(error, psycopg.OperationalError | IdleInTransactionSessionTimeout)
                if isinstance(error, UndefinedTable) and not has_reopened:
                    self.close()  # the ledger was dropped while the pool was open; opening another migrates again
                    has_reopened = True
                elif is_transient and time.monotonic() <= deadline:
                    time.sleep(RETRY_INTERVAL_SECONDS)
                else:
                    raise _convert_error(error) from error

    def _open_pool(self) -> ConnectionPool[Connection]:
        with self._open_lock:
            if (pool := self._pools.get(os.getpid())) is None:
                self._run_unpooled(_migrate_if_needed)
                pool = self._pools[os.getpid()] = ConnectionPool(
                    connection_class=Connection,
                    kwargs=self._connect_options,
                    configure=_configure_connection,
                    min_size=1,
                    max_size=MAX_CONNECTIONS,
                    reconnect_timeout=2,  # the pool's backoff grows to minutes; each new caller restarts it
                    open=True,
                )
            return pool

    def _run_unpooled[T](self, callback: Callable[[Transaction], T]) -> T:
        """Run `callback` on a new connection, because a pool reports a wrong password only as a timeout."""
        try:
            with Connection.connect(**self._connect_options) as connection:
                _configure_connection(connection)
                with connection.transaction():
                    return callback(_start_transaction(connection, "postgres_begin_migration"))
        except psycopg.Error as error:
            raise _convert_error(error) from error


def _close_abandoned_pool(pools: PoolsByProcess) -> None:
    """Close the pool of a driver that was garbage collected, or that is still open at exit."""
    if (pool := pools.pop(os.getpid(), None)) is None:
        return
    if threading.main_thread().is_alive():
        # Closing joins the pool's threads, and the garbage collector can be running in one of them.
        threading.Thread(target=pool.close, name="duly-pool-close").start()
    else:
        pool.close()


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """`receipt_id` is the key of this connection's row in duly_receipts, which each of its writes overwrites."""

    receipt_id = ""


def _configure_connection(connection: Connection) -> None:
    connection.receipt_id = secrets.token_hex(8)
    # A statement that follows a lock must see what the lock's previous holder committed.
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    # Prepared statements save 40% of the server's CPU time for a write, but belong to one server session. A pooler
    # reports a process id of its own at login, since the session behind it changes.
    if connection.execute(translate_query("postgres_get_process_id")).fetchall() != [(connection.info.backend_pid,)]:
        connection.prepare_threshold = None


class PostgresTransaction(Transaction):
    def __init__(self, connection: Connection, now: float) -> None:
        self._connection = connection
        self.now = now

    def fetch_rows(self, query: str, /, **parameters: Any) -> list[tuple[Any, ...]]:
        return self._connection.execute(translate_query(query), parameters).fetchall()

    def execute_query(self, query: str, /, **parameters: Any) -> int:
        return self._connection.execute(translate_query(query), parameters).rowcount

    def execute_many(self, query: str, parameters: Iterable[Mapping[str, Any]], /) -> None:
        self._connection.cursor().executemany(translate_query(query), parameters)

    def acquire_locks(self, names: Iterable[str]) -> None:
        self.fetch_rows("postgres_acquire_locks", names=sorted(names))  # a global order prevents deadlocks

    def execute_ddl(self, statement: str) -> None:
        # Text sorts by its bytes, as in SQLite. Only SQLite has row ids.
        statement = re.sub(r"\bTEXT\b(?! COLLATE)", 'TEXT COLLATE "C"', statement).replace("WITHOUT ROWID", "")
        self._connection.execute(statement.encode())

    def begin_tool_transaction(self, idle_timeout: float) -> ToolTransaction:
        return PostgresToolTransaction(self._connection, idle_timeout)


class PostgresToolTransaction(ToolTransaction):
    cursor_types = (psycopg.Cursor,)

    def __init__(self, connection: Connection, idle_timeout: float) -> None:
        self._change_count = 0
        self._notice_handlers: list[Callable[..., None]] = []
        super().__init__(connection)
        milliseconds = min(int(idle_timeout * 1000) + 1000, 2**31 - 1)
        statements = load_queries()["postgres_begin_tool"].format(milliseconds=milliseconds)
        connection.execute(f"{statements}; {SET_SAVEPOINT}".encode(), prepare=False)

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = super().call_method(method, *args, **kwargs)
        if method.__name__ == "add_notice_handler":  # SQLAlchemy adds one each time that it connects
            self._notice_handlers += args
        elif method.__name__ in ("executemany", "copy"):
            self._change_count += 1
        elif method.__name__ == "execute" and (result.statusmessage or "").startswith(CHANGE_COMMANDS):
            self._change_count += result.rowcount
        return result

    def is_open(self) -> bool:
        return self.connection.info.transaction_status not in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)

    def count_changes(self) -> int:
        return self._change_count

    def interrupt(self) -> None:
        self.connection.cancel_safe(timeout=CONNECTION_DEFAULTS["connect_timeout"])

    def is_transient(self, error: Exception) -> bool:
        causes = (error, error.__cause__)  # SQLAlchemy wraps the driver's exception
        return self.connection.broken or any(isinstance(cause, psycopg.OperationalError) for cause in causes)

    def abandon(self) -> None:
        self.connection.close()  # the tool may hold an object that no proxy guards, such as a `Copy`

    def restore_connection(self) -> None:
        super().restore_connection()
        for handler in self._notice_handlers:
            with suppress(ValueError):
                self.connection.remove_notice_handler(handler)

    def prepare_commit(self) -> None:
        super().prepare_commit()
        self.connection.execute(translate_query("postgres_end_tool"), prepare=False)


@cache
def translate_query(query: str) -> bytes:
    """Return a query with psycopg's placeholders."""
    return re.sub(r"(?<!:):(\w+)", r"%(\1)s", load_queries()[query].replace("%", "%%")).encode()


def _start_transaction(connection: Connection, query: str, /, **parameters: Any) -> PostgresTransaction:
    """Run `query`, whose first column is the database's time, and return a transaction that has that time."""
    [(now, *others)] = connection.execute(translate_query(query), parameters).fetchall()
    transaction = PostgresTransaction(connection, now)
    if query == "postgres_begin_write":
        transaction.may_have_pauses = others[0]
    return transaction


class RetryableWrite[T]:
    """A write that commits at most once. Each attempt stores a receipt, which the next looks for before retrying."""

    _result: T

    def __init__(self, callback: Callable[[Transaction], T]) -> None:
        self._callback = callback
        self._token = secrets.token_hex(8)
        self.in_doubt_receipt_id = ""  # set once a commit may have been sent

    def run_attempt(self, connection: Connection) -> T:
        if self.in_doubt_receipt_id and self._was_committed(connection):
            return self._result
        self.in_doubt_receipt_id = ""
        with connection.transaction():
            receipt = {"connection": connection.receipt_id, "token": self._token}
            self._result = self._callback(_start_transaction(connection, "postgres_begin_write", **receipt))
            self.in_doubt_receipt_id = connection.receipt_id
        return self._result

    def _was_committed(self, connection: Connection) -> bool:
        # Under a stricter default isolation level this can fail with a serialization error, which is retried.
        cursor = connection.execute(translate_query("postgres_get_receipt"), {"connection": self.in_doubt_receipt_id})
        return cursor.fetchall() == [(self._token,)]


def _has_format_table(transaction: Transaction) -> bool:
    return bool(transaction.fetch_rows("postgres_find_format_table"))


def _migrate_if_needed(transaction: Transaction) -> None:
    if not _has_format_table(transaction) or list_pending_migrations(transaction):
        apply_migrations(transaction)


def _parse_url(url: str) -> Mapping[str, Any]:
    # After an unescaped @ or /, libpq reads the rest of a password as the host or port, and quotes it in its errors.
    address = re.sub(r"^\w+://([^@/]*@)?", "", url).partition("?")[0]
    if "@" not in address:
        with suppress(psycopg.Error):
            return conninfo_to_dict(url)
    raise ValueError(
        "The ledger's URL does not have the form postgresql://user:password@host:port/name. "
        "In a password, write @ as %40, / as %2F and % as %25."
    )


def _convert_error(error: psycopg.Error) -> LedgerUnavailable:
    first_line = str(error).partition("\n")[0]  # later lines can quote a row
    return LedgerUnavailable(f"The PostgreSQL ledger cannot be used: {first_line}")
