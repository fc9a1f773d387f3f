"""All runtimes of one process share one connection pool for each ledger."""

import gc
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
lazy import psycopg

import duly
from duly.ledger import Ledger
from duly.testing import ScriptedModel
from tests.ledger.helpers import execute_sql, insert_operation, list_operation_ids, write_ledger
from tests.support.bank import make_pay_call
from tests.support.polling import wait_until


@pytest.fixture
def url(postgres):
    return f"{postgres.create_ledger()}&application_name=test_{uuid.uuid4().hex}"


def list_connection_ids(url):
    """Return the server's process id for each connection that was opened with `url`."""
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
    with psycopg.connect(url, application_name="monitor") as connection:
        return {pid for (pid,) in connection.execute(query, [url.rpartition("=")[2]])}


def list_pool_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("pool-")}


def test_agent_for_each_request_shares_one_pool_which_closes_when_unused(url, monkeypatch):
    monkeypatch.setenv("DULY_LEDGER", url)
    threads_before, shipped, agents = list_pool_threads(), [], []

    @duly.write
    def ship(order: int):
        shipped.append(order)

    for order in range(25):
        agents.append(duly.Agent(ScriptedModel([duly.Proposal("ship", {"order": order}), "Done."]), tools=[ship]))
        agents[-1].run("Ship it.")

    assert shipped == list(range(25))
    assert 0 < len(list_connection_ids(url)) <= 10
    assert 0 < len(list_pool_threads() - threads_before) <= 4

    agents.clear()
    wait_until(lambda: (gc.collect(), not list_connection_ids(url))[1], interval=0.2)
    wait_until(lambda: list_pool_threads() <= threads_before)


def test_pool_stays_open_until_its_last_user_closes(url):
    first, second, _unused = Ledger(url), Ledger(url), Ledger(url)
    write_ledger(first, partial(insert_operation, "a"))
    [(connection_id,)] = write_ledger(second, partial(execute_sql, sql="SELECT pg_backend_pid()"))

    first.close()
    list_operation_ids(second)
    assert connection_id in list_connection_ids(url)

    second.close()
    wait_until(lambda: not list_connection_ids(url))


def test_closing_runtimes_does_not_disturb_concurrent_writes(open_runtime, bank):
    def pay_and_close(index):
        with open_runtime() as runtime:
            return runtime.execute(make_pay_call(f"order{index}"), request="r1").status

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(pay_and_close, range(24))) == ["success"] * 24
    assert [bank.paid(f"order{index}") for index in range(24)] == [[100]] * 24


def test_sqlite_file_is_closed_when_its_ledgers_are_freed(tmp_path):
    ledgers = [Ledger(tmp_path / "ledger.db"), Ledger(tmp_path / ".." / tmp_path.name / "ledger.db")]
    connections = {write_ledger(ledger, lambda transaction: transaction._connection) for ledger in ledgers}
    assert (len(connections), (tmp_path / "ledger.db-wal").exists()) == (1, True)

    ledgers.clear()

    assert not (tmp_path / "ledger.db-wal").exists()  # the last connection deletes it when it closes


@pytest.mark.parametrize("deleted_files", ["ledger.db", "ledger.db*"])
def test_sqlite_file_that_is_deleted_and_created_again_is_reopened(tmp_path, deleted_files):
    path = tmp_path / "ledger.db"
    with closing(Ledger(path)) as first, closing(Ledger(path)) as second:
        write_ledger(first, partial(insert_operation, "old"))
        for file in tmp_path.glob(deleted_files):
            file.unlink()

        assert (first.exists(), list_operation_ids(first)) == (False, [])
        write_ledger(second, partial(insert_operation, "new"))
        assert list_operation_ids(first) == ["new"]

    assert list_operation_ids(Ledger(path)) == ["new"]


def test_sqlite_file_that_is_replaced_is_reopened(tmp_path):
    with closing(Ledger(tmp_path / "backup.db")) as backup:
        write_ledger(backup, partial(insert_operation, "restored"))

    with closing(Ledger(tmp_path / "ledger.db")) as ledger:
        write_ledger(ledger, partial(insert_operation, "old"))
        for file in tmp_path.glob("ledger.db*"):
            file.unlink()
        Path(backup.location).rename(ledger.location)

        assert list_operation_ids(ledger) == ["restored"]


def test_postgres_ledger_that_is_dropped_is_created_again(url):
    with closing(Ledger(url)) as ledger, psycopg.connect(url, autocommit=True) as connection:
        write_ledger(ledger, partial(insert_operation, "old"))
        [(schema,)] = connection.execute("SELECT current_schema()")
        connection.execute(f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")

        write_ledger(ledger, partial(insert_operation, "new"))

        assert list_operation_ids(ledger) == ["new"]
