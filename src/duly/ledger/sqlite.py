"""The SQLite driver: write-ahead logging, a sync at every commit, and group commit for concurrent writers."""

import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from duly.concurrency import reset_after_fork
from duly.core.serialization import format_json
from duly.ledger.driver import CommitInDoubt, Driver, LedgerUnavailable, Transaction, load_queries
from duly.ledger.schema import apply_migrations, list_pending_migrations
from duly.ledger.tool_connection import SET_SAVEPOINT, ToolTransaction

BUSY_TIMEOUT_SECONDS = 30
# `secure_delete` overwrites what is pruned, which would otherwise stay readable in the file's free space.
# A write changes a few bytes in each of a dozen pages, so with half the default `page_size` it syncs a third less.
# That applies only to a new file, whose log then still holds 4 MB between checkpoints.
CONNECTION_PRAGMAS = (
    "PRAGMA page_size = 2048; PRAGMA wal_autocheckpoint = 2000; "
    "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"
)
# A cached statement is not authorized again, so this text must differ from any COMMIT that a tool would run.
COMMIT = "COMMIT /* duly */"
clock = time.time  # all processes that open a file are on one machine, so this is the database's clock

type FileId = tuple[int, int]  # device and inode


class SQLiteDriver(Driver):
    """Runs transactions on the SQLite file at `path`, which the first write creates."""

    is_shared = False

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self._pool = ConnectionPool(path)
        # The queue refers to the pool and not to the driver, so an unused driver is freed without a garbage collection.
        self._commit_queue = GroupCommitQueue(partial(_commit_jobs, self._pool))
        weakref.finalize(self, self._pool.close_idle)

    def exists(self) -> bool:
        return self._pool.has_ledger()

    def read[T](self, callback: Callable[[Transaction], T]) -> T:
        return self._pool.use_connection(lambda connection: callback(SQLiteTransaction(connection)))

    def write[T](self, callback: Callable[[Transaction], T]) -> T:
        return cast(T, self._commit_queue.submit(callback))

    def write_exclusive[T](self, callback: Callable[[Transaction], T]) -> T:
        return cast(T, self._commit_queue.submit(callback, is_exclusive=True))

    def close(self) -> None:
        self._pool.close_idle()


def read_empty_ledger[T](callback: Callable[[Transaction], T]) -> T:
    """Call `callback` on a new in-memory ledger, and return its result."""
    with closing(sqlite3.connect(":memory:")) as connection:
        apply_migrations(SQLiteTransaction(connection))
        return callback(SQLiteTransaction(connection))


class SQLiteTransaction(Transaction):
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.now = clock()

    def fetch_rows(self, query: str, /, **parameters: Any) -> list[tuple[Any, ...]]:
        return self._open_cursor(query, parameters).fetchall()

    def execute_query(self, query: str, /, **parameters: Any) -> int:
        return self._open_cursor(query, parameters).rowcount

    def execute_many(self, query: str, parameters: Iterable[Mapping[str, Any]], /) -> None:
        self._connection.executemany(translate_query(query)[0], parameters)

    def acquire_locks(self, names: Iterable[str]) -> None:
        """Do nothing: a write transaction already excludes every other writer."""

    def execute_ddl(self, statement: str) -> None:
        self._connection.execute(statement)

    def begin_tool_transaction(self, idle_timeout: float) -> ToolTransaction:
        return SQLiteToolTransaction(cast(Connection, self._connection))

    def _open_cursor(self, query: str, parameters: dict[str, Any]) -> sqlite3.Cursor:
        sql, list_parameters = translate_query(query)
        for name in list_parameters:
            parameters[name] = format_json(parameters[name])
        return self._connection.execute(sql, parameters)


class TransactionAuthorizer:
    """Denies BEGIN, COMMIT and ROLLBACK while a tool has the connection."""

    is_lent = False

    def __call__(self, action: int, *_: object) -> int:
        return sqlite3.SQLITE_DENY if self.is_lent and action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK


class Connection(sqlite3.Connection):
    @cached_property
    def authorizer(self) -> TransactionAuthorizer:
        """Installed once, on first use: each `set_authorizer` makes SQLite compile every cached statement again."""
        authorizer = TransactionAuthorizer()
        self.set_authorizer(authorizer)
        return authorizer


class SQLiteToolTransaction(ToolTransaction):
    cursor_types = (sqlite3.Cursor,)

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        connection.execute(SET_SAVEPOINT)
        connection.authorizer.is_lent = True

    def is_open(self) -> bool:
        return bool(self.connection.in_transaction)

    def count_changes(self) -> int:
        return int(self.connection.total_changes)

    def interrupt(self) -> None:
        self.connection.interrupt()

    def restore_connection(self) -> None:
        super().restore_connection()
        self.connection.authorizer.is_lent = False


class TemporaryLedger(SQLiteTransaction):
    """One transaction on an empty, private ledger, which SQLite spills to a temporary file as it grows."""

    def __init__(self) -> None:
        super().__init__(sqlite3.connect("", isolation_level=None))
        apply_migrations(self)
        self._connection.execute("BEGIN")

    def clear(self) -> None:
        self._connection.rollback()
        self._connection.execute("BEGIN")

    def close(self) -> None:
        self._connection.close()


@cache
def translate_query(query: str) -> tuple[str, list[str]]:
    """Return a query in SQLite's dialect, and the names of its list parameters, which are passed as JSON."""
    any_clause = re.compile(r"= ANY\(:(\w+)\)")
    unnest_call = re.compile(r"unnest\(CAST\(:(\w+) AS TEXT\[\]\)\)")
    sql = load_queries()[query]
    list_parameters = list({*any_clause.findall(sql), *unnest_call.findall(sql)})
    sql = any_clause.sub(r"IN (SELECT value FROM json_each(:\1))", sql)
    return unnest_call.sub(r"json_each(:\1)", sql), list_parameters


class CommitJob:
    """One writer's callback, and its result or error."""

    __slots__ = ("callback", "error", "is_done", "is_exclusive", "result", "wakeup")

    def __init__(self, callback: Callable[[Transaction], Any], is_exclusive: bool = False) -> None:
        self.callback, self.is_exclusive = callback, is_exclusive
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_done = False
        self.wakeup = threading.Lock()  # released when the job is done or becomes the leader; cheaper than an Event
        self.wakeup.acquire()


class GroupCommitQueue:
    """The first writer in the queue, the leader, commits all queued jobs. A single writer needs no other thread."""

    def __init__(self, commit_jobs: Callable[[list[CommitJob]], None]) -> None:
        self._commit_jobs = commit_jobs
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._jobs: list[CommitJob] = []

    def submit(self, callback: Callable[[Transaction], Any], is_exclusive: bool = False) -> Any:
        """Block until `callback` has been committed, and return its result or raise its error.

        An exclusive job is a group of its own, so it runs only when its thread is the leader.
        """
        job, group = CommitJob(callback, is_exclusive), []
        try:
            with self._lock:
                self._jobs.append(job)
                is_leader = self._jobs[0] is job
            if not is_leader:
                job.wakeup.acquire()
            if not job.is_done:
                group = [job] if is_exclusive else [*takewhile(lambda other: not other.is_exclusive, self._jobs[:])]
                self._commit_group(group)
        finally:
            if not job.is_done:
                self._remove_jobs(group or [job])
        if job.error:
            raise job.error
        return job.result

    def _commit_group(self, jobs: list[CommitJob]) -> None:
        try:
            self._commit_jobs(jobs)
        except BaseException as error:
            group_error = error if isinstance(error, Exception) else CommitInDoubt("The commit was interrupted.")
            for job in jobs:
                job.error = group_error
            raise

    def _remove_jobs(self, jobs: list[CommitJob]) -> None:
        """Remove `jobs` and wake their writers. If they include the leader, wake the next leader too."""
        with self._lock:
            includes_leader = bool(self._jobs) and self._jobs[0] is jobs[0]
            to_wake = [job for job in jobs if not job.is_done]
            for job in to_wake:
                job.is_done = True
            self._jobs = [job for job in self._jobs if not job.is_done]
            if includes_leader:
                to_wake += self._jobs[:1]
        for job in to_wake[1:]:  # the first is the calling thread's own
            job.wakeup.release()


def _commit_jobs(pool: ConnectionPool, jobs: list[CommitJob]) -> None:
    """Run `jobs` in one transaction. A job that raises is rolled back alone, but a database error fails all."""

    def run_jobs(connection: sqlite3.Connection) -> None:
        while not _try_jobs(connection, [job for job in jobs if job.error is None]):
            connection.rollback()
        connection.execute(COMMIT)

    pool.use_connection(run_jobs)


def _try_jobs(connection: sqlite3.Connection, jobs: list[CommitJob]) -> bool:
    """Begin a transaction and run `jobs`. Return False if one raised after it had changed a row.

    That is rare, so the others are then run again. A savepoint for each job would copy every page that it changes.
    """
    connection.execute("BEGIN IMMEDIATE")
    transaction = SQLiteTransaction(connection)
    if len(jobs) == 1 and jobs[0].is_exclusive:  # an exception rolls back the transaction, which a tool may have ended
        jobs[0].result = jobs[0].callback(transaction)
        return True
    errors: dict[CommitJob, Exception] = {}
    for job in jobs:
        change_count = connection.total_changes
        try:
            job.result = job.callback(transaction)
        except sqlite3.OperationalError:
            raise
        except Exception as error:
            if connection.total_changes != change_count or not connection.in_transaction:
                job.error = error
                return False
            errors[job] = error
    for job, job_error in errors.items():
        job.error = job_error
    return True


class ConnectionPool:
    """Connections to the file at `path`. Those to a file that has been deleted or replaced are discarded."""

    def __init__(self, path: Path) -> None:
        self._path, self._path_text = path, str(path)
        self._idle: list[tuple[FileId | None, sqlite3.Connection]] = []
        with _FORK_GUARD.file_lock:
            _FORK_GUARD.pools.add(self)

    def has_ledger(self) -> bool:
        try:
            file_id = self._get_file_id()
            if file_id is None:
                return False
            if any(pooled_id == file_id for pooled_id, _ in self._idle):
                return True
            with _FORK_GUARD:
                self._close_stale(file_id)
                with closing(sqlite3.connect(self._path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
                    return bool(SQLiteTransaction(connection).fetch_rows("sqlite_find_format_table"))
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._convert_error(error) from error

    def use_connection[T](self, function: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with _FORK_GUARD:
                file_id, connection = self._take_connection()
                try:
                    return function(connection)
                finally:
                    connection.rollback()
                    self._idle.append((file_id, connection))
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._convert_error(error) from error

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _get_file_id(self) -> FileId | None:
        try:
            status = os.stat(self._path_text)  # noqa: PTH116 - it runs for each transaction
        except FileNotFoundError:
            return None
        return status.st_dev, status.st_ino  # an open connection keeps its inode from being reused

    def _close_stale(self, file_id: FileId | None) -> None:
        if any(pooled_id != file_id for pooled_id, _ in self._idle):
            self.close_idle()

    def _take_connection(self) -> tuple[FileId | None, sqlite3.Connection]:
        file_id = self._get_file_id()
        try:
            while (entry := self._idle.pop())[0] != file_id:
                entry[1].close()
        except IndexError:
            pass
        else:
            return entry
        _create_private_file(self._path)
        file_id = self._get_file_id()
        connection = sqlite3.connect(
            self._path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, factory=Connection
        )
        try:
            connection.executescript(CONNECTION_PRAGMAS)
            _enable_wal(connection)
            _migrate_if_needed(connection)
        except BaseException:
            connection.close()
            raise
        return file_id, connection

    def _convert_error(self, error: Exception) -> LedgerUnavailable:
        # A commit that was written but not synced can reappear when the log is next recovered.
        sync_failed = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_FSYNC
        error_type = CommitInDoubt if sync_failed else LedgerUnavailable
        return error_type(f"The ledger {self._path} cannot be used: {error}.")


def _create_private_file(path: Path) -> None:
    # Closing a file descriptor releases all of this process's locks on the file, so no thread may open it meanwhile.
    with _FORK_GUARD.file_lock, suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    if path.stat().st_size == 0:
        path.chmod(0o600)


def _enable_wal(connection: sqlite3.Connection) -> None:
    # When two processes switch a new file to WAL, one gets SQLITE_BUSY without waiting for the busy timeout.
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _migrate_if_needed(connection: sqlite3.Connection) -> None:
    transaction = SQLiteTransaction(connection)
    if not transaction.fetch_rows("sqlite_find_format_table") or list_pending_migrations(transaction):
        connection.execute("BEGIN IMMEDIATE")
        apply_migrations(transaction)
        connection.execute(COMMIT)


class ForkGuard:
    """Closes every connection before a fork: a child that inherited one would assume that it holds the parent's locks.

    A thread uses a connection only inside `with guard:`, and a fork waits until no thread is inside.
    """

    def __init__(self) -> None:
        self.pools: weakref.WeakSet[ConnectionPool] = weakref.WeakSet()
        self.file_lock = threading.Lock()  # held while creating a file or adding to `pools`
        self._entry_lock = threading.Lock()
        self._active_uses: list[None] = []  # a counter that can be decremented without a lock

    def __enter__(self) -> None:
        with self._entry_lock:
            self._active_uses.append(None)

    def __exit__(self, *_: object) -> None:
        self._active_uses.pop()

    def prepare_fork(self) -> None:
        self._entry_lock.acquire()
        while self._active_uses:
            time.sleep(0.001)
        self.file_lock.acquire()
        for pool in self.pools:
            pool.close_idle()

    def finish_fork(self) -> None:
        self.file_lock.release()
        self._entry_lock.release()


_FORK_GUARD = ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_FORK_GUARD.prepare_fork, after_in_parent=_FORK_GUARD.finish_fork, after_in_child=_FORK_GUARD.finish_fork
    )
