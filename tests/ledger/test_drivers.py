"""The `Driver` contract, which every driver must meet, and how each driver commits concurrent writes."""

import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from duly.ledger import Ledger
from duly.ledger.sqlite import SQLiteDriver
from tests.ledger.helpers import execute_sql, insert_operation, list_operation_ids, read_ledger, write_ledger
from tests.support.polling import wait_until
lazy from duly.ledger.postgres import PostgresDriver

sqlite_only = pytest.mark.parametrize("ledger", ["sqlite"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def ledger(request, tmp_path):
    """A ledger on each driver. To test another driver, add it here."""
    if request.param == "sqlite":
        driver = SQLiteDriver(tmp_path / "ledger.db")
    else:
        server = request.getfixturevalue(request.param)
        driver = PostgresDriver(server.url if request.param == "pgbouncer" else server.create_ledger())
    with closing(Ledger(driver=driver)) as ledger:
        yield ledger


def test_only_a_write_creates_the_ledger(ledger):
    assert (list_operation_ids(ledger), ledger.exists()) == ([], False)

    assert write_ledger(ledger, partial(insert_operation, "a")) == "a"
    assert (list_operation_ids(ledger), ledger.exists()) == (["a"], True)


def test_callback_that_raises_is_rolled_back(ledger):
    with pytest.raises(ZeroDivisionError):
        write_ledger(ledger, lambda transaction: (insert_operation("a", transaction), 1 / 0))

    assert list_operation_ids(ledger) == []


def test_closed_driver_reconnects(ledger):
    for operation_id in "ab":
        write_ledger(ledger, partial(insert_operation, operation_id))
        ledger.close()

    assert list_operation_ids(ledger) == ["a", "b"]


def test_lock_serializes_read_modify_write(ledger):
    def insert_next(transaction):
        transaction.acquire_locks(["sequence"])
        [(row_count,)] = execute_sql(transaction, "SELECT count(*) FROM duly_operations")
        insert_operation(f"{row_count:02}", transaction)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(lambda _: write_ledger(ledger, insert_next), range(30)))

    assert list_operation_ids(ledger) == [f"{index:02}" for index in range(30)]


def test_transaction_has_the_current_time(ledger):
    for run_transaction in (write_ledger, read_ledger):
        assert run_transaction(ledger, lambda transaction: transaction.now) == pytest.approx(time.time(), abs=600)


def test_clock_applies_only_to_its_own_ledger(ledger):
    with closing(Ledger(ledger.location, clock=lambda: 5.0)) as other:
        assert (other.is_shared, other.path) == (ledger.is_shared, ledger.path)
        assert [run(other, lambda transaction: transaction.now) for run in (write_ledger, read_ledger)] == [5.0, 5.0]
        assert write_ledger(ledger, lambda transaction: transaction.now) > 5.0


def count_wal_commits(path):
    """In SQLite's write-ahead log, only the last frame of a commit has a nonzero database size."""
    log = Path(f"{path}-wal").read_bytes()
    [page_size] = struct.unpack_from(">I", log, 8)
    return sum(struct.unpack_from(">I", log, offset + 4) != (0,) for offset in range(32, len(log), 24 + page_size))


def write_during_another_commit(ledger, callbacks):
    """Queue all `callbacks` while another writer's transaction is open, and return their futures."""
    has_started = threading.Event()

    def wait_for_queue(transaction):
        has_started.set()
        wait_until(lambda: len(ledger._shared.driver._commit_queue._jobs) > len(callbacks))
        insert_operation("leader", transaction)

    with ThreadPoolExecutor(len(callbacks) + 1) as executor:
        executor.submit(write_ledger, ledger, wait_for_queue)
        has_started.wait()
        return [executor.submit(write_ledger, ledger, callback) for callback in callbacks]


@sqlite_only
def test_queued_sqlite_writers_share_one_commit(ledger):
    write_ledger(ledger, lambda transaction: None)
    commits_before = count_wal_commits(ledger.path)

    futures = write_during_another_commit(ledger, [partial(insert_operation, name) for name in "abcdefgh"])

    assert [future.result() for future in futures] == list("abcdefgh")
    assert list_operation_ids(ledger) == [*"abcdefgh", "leader"]
    assert count_wal_commits(ledger.path) - commits_before == 2


@sqlite_only
def test_writer_that_raises_in_a_group_commit_is_rolled_back_alone(ledger):
    def insert_and_raise(transaction):
        insert_operation("b", transaction)
        raise ValueError

    callbacks = [partial(insert_operation, "a"), insert_and_raise, partial(insert_operation, "c")]
    futures = write_during_another_commit(ledger, callbacks)

    assert [type(future.exception()) for future in futures] == [type(None), ValueError, type(None)]
    assert list_operation_ids(ledger) == ["a", "c", "leader"]


@sqlite_only
def test_sqlite_commit_is_synced(ledger):
    synchronous_full = 2
    assert write_ledger(ledger, partial(execute_sql, sql="PRAGMA synchronous")) == [(synchronous_full,)]


def test_postgres_commit_is_synced_whatever_the_default(postgres):
    with closing(Ledger(postgres.create_ledger() + "%20-csynchronous_commit%3Doff")) as ledger:
        assert write_ledger(ledger, partial(execute_sql, sql="SHOW synchronous_commit")) == [("on",)]


@pytest.mark.parametrize("ledger", ["postgres"], indirect=True)
def test_postgres_writers_with_different_locks_run_concurrently(ledger):
    barrier = threading.Barrier(3)

    def insert_at_barrier(name, transaction):
        transaction.acquire_locks([name])
        barrier.wait(60)
        insert_operation(name, transaction)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda name: write_ledger(ledger, partial(insert_at_barrier, name)), "abc"))

    assert list_operation_ids(ledger) == ["a", "b", "c"]
