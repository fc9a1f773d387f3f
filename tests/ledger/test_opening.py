"""Opening a ledger: its location, permissions and format version, the length of its keys, and forks."""

import os
import random
import stat
from contextlib import closing
from functools import partial

import pytest

import duly
from duly.ledger import Ledger, schema
from duly.ledger.sqlite import SQLiteDriver
from duly.testing import ScriptedModel
from tests.ledger.helpers import allow_fork_with_threads, write_ledger
from tests.support.bank import make_pay_call
from tests.support.outcomes import get_error_codes
from tests.support.processes import ChildProcess, run_concurrently

pytestmark = allow_fork_with_threads


def pay_from_six_processes(open_runtime):
    def pay_order(index):
        return open_runtime().execute(make_pay_call(f"order{index}"), request="r1").status

    return run_concurrently([partial(pay_order, index) for index in range(6)])


def test_processes_can_create_a_ledger_concurrently(open_runtime, bank):
    assert pay_from_six_processes(open_runtime) == ["success"] * 6
    assert [bank.paid(f"order{index}") for index in range(6)] == [[100]] * 6
    assert len(list(open_runtime().operations("success"))) == 6


def test_processes_can_migrate_a_ledger_concurrently(open_runtime, bank, monkeypatch):
    with open_runtime() as runtime:
        runtime.execute(make_pay_call(), request="r1")
    migrations = [*schema.load_migrations(), ["CREATE TABLE duly_later (id TEXT)"]]  # this fails if it is run twice
    monkeypatch.setattr(schema, "load_migrations", lambda: migrations)

    assert pay_from_six_processes(open_runtime) == ["success"] * 6
    assert write_ledger(runtime.ledger, lambda each: each.fetch_rows("get_format_version")) == [(len(migrations),)]
    assert runtime.execute(make_pay_call(), request="r1").replayed
    assert bank.paid() == [100]


def test_newer_format_is_refused_and_the_tool_is_not_called(open_runtime, ledger, bank):
    version = len(schema.load_migrations())
    with closing(Ledger(ledger)) as newer:
        write_ledger(newer, lambda transaction: transaction.execute_query("insert_format_version", version=version + 1))
    runtime = open_runtime()

    for use in (
        lambda: runtime.execute(make_pay_call(), request="r1"),
        lambda: list(runtime.operations()),
        runtime.reconcile,
    ):
        with pytest.raises(duly.LedgerError, match=f"has format {version + 1}, .* up to {version}. .*upgrade duly"):
            use()
    assert bank.paid() == []


def test_check_reconcile_and_listing_do_not_create_a_ledger(open_runtime, ledger):
    runtime = open_runtime()
    assert runtime.check(make_pay_call()).valid
    assert (runtime.reconcile(), list(runtime.operations())) == ([], [])
    assert not Ledger(ledger).exists()

    runtime.execute(make_pay_call(), request="r1")
    assert Ledger(ledger).exists()


def test_longest_tenant_principal_and_request_fit_every_index(open_runtime, bank):
    generator = random.Random(1)  # random four-byte characters, which PostgreSQL cannot compress
    tenant, id, request = ("".join(chr(generator.randrange(0x20000, 0x2A6D0)) for _ in range(500)) for _ in range(3))
    principal, runtime = duly.Principal(id, tenant), open_runtime(limits=duly.Limit(100, of="amount", then="approval"))

    run = duly.Agent(ScriptedModel([make_pay_call(amount=200)]), runtime=runtime).run(
        "Pay.", principal=principal, request=request
    )
    runtime.approve(run.outcomes[0].operation_id, duly.Principal("manager", tenant, "approve"))
    runtime.execute_all(
        [make_pay_call("b"), make_pay_call("closed")], request=request, principal=principal, atomic=True
    )

    assert (bank.paid(), bank.paid("b")) == ([200], [100, -100])


@pytest.mark.parametrize("file_exists", [False, True])
def test_only_its_owner_can_read_a_sqlite_ledger(open_at, tmp_path, file_exists):
    def get_file_modes():
        os.umask(0)
        if file_exists:
            (tmp_path / "ledger.db").touch(0o666)
        open_at(tmp_path / "ledger.db").execute(make_pay_call(), request="r1")
        return {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("ledger.db*")}

    assert ChildProcess(get_file_modes).result() == dict.fromkeys(
        ["ledger.db", "ledger.db-wal", "ledger.db-shm"], 0o600
    )


def test_parent_and_forked_children_can_use_one_runtime(open_runtime, bank):
    runtime = open_runtime(timeout=60)  # a timeout requires worker threads, which a fork does not copy
    runtime.execute(make_pay_call(amount=1), request="r1")

    def pay_three_times(amount):
        with runtime:
            return [runtime.execute(make_pay_call(amount=amount), request=f"r{index}").status for index in range(2, 5)]

    children = [ChildProcess(partial(pay_three_times, amount)) for amount in (2, 3)]
    parent_statuses = pay_three_times(4)

    assert [parent_statuses, *(child.result() for child in children)] == [["success"] * 3] * 3
    assert sorted(bank.paid()) == [1, 2, 2, 2, 3, 3, 3, 4, 4, 4]
    assert len(list(runtime.operations("success"))) == 10


@pytest.mark.parametrize("location", [":memory:", "file::memory:?cache=shared", "sqlite:///duly.db"])
def test_in_memory_and_foreign_locations_are_refused(location):
    with pytest.raises(ValueError, match="a file's path or a postgresql:// URL"):
        duly.Runtime([], location)


def test_location_and_driver_are_mutually_exclusive(tmp_path):
    with pytest.raises(ValueError, match="`location` and `driver`"):
        Ledger(tmp_path / "a.db", driver=SQLiteDriver(tmp_path / "b.db"))


def test_file_that_is_not_a_database_is_named_and_left_unchanged(open_at, bank, tmp_path, caplog):
    path, content = tmp_path / "notes.txt", "Not a database. " * 100
    path.write_text(content)

    assert get_error_codes(open_at(path).execute(make_pay_call(), request="r1")) == ["ledger_unavailable"]

    assert (bank.paid(), path.read_text()) == ([], content)
    assert f"{path} cannot be used: file is not a database" in caplog.text
