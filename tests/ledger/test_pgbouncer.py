"""Behind PgBouncer in transaction mode, each transaction can run in a different server session."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import pytest
lazy import psycopg

import duly
from tests.ledger.faulty_proxy import FaultyProxy
from tests.ledger.helpers import execute_sql, write_ledger
from tests.support.bank import make_pay_call

SHOW_SETTINGS = """
SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation'),
    current_setting('idle_in_transaction_session_timeout'), (SELECT count(*) FROM pg_prepared_statements)
"""


def test_concurrent_writes_all_succeed_and_respect_a_limit(pgbouncer, open_at, bank):
    runtime = open_at(pgbouncer.url, limits=duly.Limit(50, per="tenant"))

    with ThreadPoolExecutor(6) as executor:
        outcomes = list(
            executor.map(lambda index: runtime.execute(make_pay_call(f"order{index}"), request="r1"), range(60))
        )

    assert sorted(error.code for outcome in outcomes for error in outcome.errors) == ["limit_exceeded"] * 10
    assert sum(len(bank.paid(f"order{index}")) for index in range(60)) == 50


def test_settings_apply_to_each_write_and_leak_to_no_other_client(pgbouncer, open_at):
    runtime = open_at(pgbouncer.url)
    for index in range(8):
        runtime.execute(make_pay_call(f"order{index}"), request="r1")
        assert write_ledger(runtime.ledger, partial(execute_sql, sql=SHOW_SETTINGS)) == [
            ("on", "read committed", "5s", 0)
        ]

    with ExitStack() as stack:
        for _ in range(pgbouncer.SESSION_COUNT):  # each open transaction occupies another session
            connection = stack.enter_context(psycopg.connect(pgbouncer.url))
            assert connection.execute(SHOW_SETTINGS).fetchall() == [("off", "serializable", "0", 0)]


def test_direct_connection_still_prepares_statements(postgres, open_at):
    def count_prepared_statements(transaction):
        for _ in range(10):
            transaction.fetch_rows("get_format_version")
        return execute_sql(transaction, "SELECT count(*) FROM pg_prepared_statements")

    assert write_ledger(open_at(postgres.create_ledger()).ledger, count_prepared_statements) != [(0,)]


@pytest.mark.parametrize("dropped", ["request", "response"])
def test_unacknowledged_commit_is_applied_once(pgbouncer, open_at, bank, dropped):
    with closing(FaultyProxy(pgbouncer.url, pgbouncer.port)) as proxy, open_at(proxy.url) as runtime:
        runtime.execute(make_pay_call("earlier"), request="r0")
        proxy.commit_faults = [dropped]

        outcome = runtime.execute(make_pay_call(), request="r1")

    assert proxy.commit_faults == []
    assert (outcome.status, outcome.replayed, bank.paid()) == ("success", False, [100])
