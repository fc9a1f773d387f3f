"""A ledger that one release wrote keeps every guarantee in all later releases, on both databases."""

import re
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
lazy import psycopg

from duly.ledger import Ledger
from duly.ledger.schema import load_migrations
from tests.ledger.formats.application import (
    ALICE,
    CAROL,
    DUMP_DIRECTORY,
    MANAGER,
    create_runtime,
    execute_call,
    run_agent,
)
from tests.support.outcomes import get_error_codes

ALL_DUMPS = sorted(path.name for path in DUMP_DIRECTORY.glob("*.sql"))
FULL_DUMPS = [name for name in ALL_DUMPS if ".refunds." not in name]  # the oldest dump has only the `refund` tool


@pytest.fixture
def effects():
    return []


@pytest.fixture(params=FULL_DUMPS)
def runtime(request, tmp_path, effects):
    """A runtime on a copy of a dump, with its clock a minute after the dump was written."""
    script = (DUMP_DIRECTORY / request.param).read_text("utf-8")
    written_at = float(re.search(r'"created_at":([\d.]+)', script)[1])
    if request.param.endswith(".sqlite.sql"):
        location = tmp_path / "ledger.db"
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {script}")
    else:
        location = request.getfixturevalue("postgres").create_ledger()
        with psycopg.connect(location) as connection:
            connection.execute(script)
    with create_runtime(Ledger(location, clock=lambda: written_at + 60), effects) as runtime:
        yield runtime


@pytest.mark.parametrize("runtime", ALL_DUMPS, indirect=True)
def test_replays_limits_approvals_and_waiting_runs_survive(runtime, effects):
    operations = [each for each in runtime.operations() if each.action == "refund"]
    pending = operations[2]

    assert [each.status for each in operations] == ["success", "unknown", "pending"]
    assert execute_call(runtime, "refund", "r1", order="paid", amount=450.1).value == Decimal("450.1")
    assert get_error_codes(execute_call(runtime, "refund", "r1", call_id="c1", order="paid", amount=1)) == ["conflict"]
    assert execute_call(runtime, "refund", "new", order="paid", amount=50).status == "pending"
    assert get_error_codes(execute_call(runtime, "refund", "new", order="lost", amount=6)) == ["resource_unsettled"]
    runtime.approve(pending.operation_id, by=MANAGER)
    assert run_agent(runtime, ["Done."]).outcomes[0].operation_id == pending.operation_id
    assert effects == [("large", 899)]


def test_retries_are_replayed(runtime, effects):
    outcomes = [
        execute_call(runtime, "transfer", "r0", payee="Pruned@Example.com", amount=450),
        execute_call(runtime, "transfer", "r4", payee="Bob@Example.com", amount=450),
        execute_call(runtime, "send_mail", "r11", CAROL, recipient="Dan@Example.com"),
        # This outcome was never delivered, so it is replayed in any request.
        execute_call(runtime, "transfer", "new", payee="Lost-and-found@Example.com", amount=5),
    ]

    assert [(each.status, each.replayed) for each in outcomes] == [("success", True)] * 4
    assert effects == []


def test_once_per_identity_survives(runtime, effects):
    assert execute_call(runtime, "pay_invoice", "new", invoice="INV-7", amount=70).replayed
    assert get_error_codes(execute_call(runtime, "pay_invoice", "newer", invoice="INV-7", amount=71)) == ["conflict"]
    assert effects == []


def test_unknown_writes_block_until_they_are_resolved(runtime, effects):
    def retry_writes():
        return [
            execute_call(runtime, "transfer", "new", CAROL, payee="Lost@Example.com", amount=6),
            execute_call(runtime, "post_message", "new", CAROL, text="It was lost in transit"),
        ]

    assert list(map(get_error_codes, retry_writes())) == [["resource_unsettled"]] * 2
    assert effects == []

    for unknown in list(runtime.operations("unknown")):
        runtime.resolve(unknown.operation_id, MANAGER, applied=False)
    assert all("resource_unsettled" not in get_error_codes(each) for each in retry_writes())


@pytest.mark.parametrize(
    ("action", "name", "values"),
    [
        ("transfer", "payee", ["Bob@Example.com", "bob@example.com", "Eve@example.com", "Pruned@Example.com"]),
        ("grant_budget", "team", ["ops"]),
    ],
)
def test_limit_totals_count_under_any_spelling(runtime, effects, action, name, values):
    for index, value in enumerate(values):
        rejected = execute_call(runtime, action, f"over{index}", **{name: value}, amount=51)
        assert get_error_codes(rejected) == ["limit_exceeded"], value

    for index, amount in enumerate([50, 1]):
        execute_call(runtime, action, f"new{index}", **{name: values[0]}, amount=amount)
    assert effects == [(values[0], 50)]


def test_limit_of_a_tool_without_a_resource_counts_earlier_calls(runtime, effects):
    for index, principal in enumerate([CAROL, CAROL, ALICE]):
        execute_call(runtime, "send_mail", f"new{index}", principal, recipient=f"user{index}@example.com")

    assert effects == [("user0@example.com",), ("user2@example.com",)]


def test_resolving_an_earlier_write_releases_its_charge(runtime):
    call = {"action": "transfer", "arguments": {"payee": "Lost@Example.com", "amount": 500}}
    [unknown] = [each for each in runtime.operations("unknown") if each.action == "transfer"]
    runtime.resolve(unknown.operation_id, MANAGER, applied=False)

    assert runtime.check(call, principal=CAROL).valid


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_newest_format_has_a_dump(database):
    assert f"{len(load_migrations())}.{database}.sql" in ALL_DUMPS
