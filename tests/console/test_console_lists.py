import re
import sqlite3
import time
from collections import Counter

import pytest

import duly
from benchmarks.console import generate_operations, insert_decisions, insert_operations
from duly.concurrency import BLOCKING_IO, run_sync
from duly.console import rollout, search
from duly.ledger import operations
from duly.ledger.admin import prune_operations
from duly.ledger.postgres import PostgresTransaction, translate_query
from tests.console.harness import propose_refund
from tests.support.payments import BOB

STATE_WEIGHTS = {"success": 2, "failure": 1, "pending": 1}
LIST_PATHS = [
    "/",
    "/operations",
    "/operations?status=failure",
    "/operations?status=success",
    "/operations?status=pending",
    "/operations?status=unknown",
    "/operations?q=none",
    "/operations?requester=none",
    "/operations?resource=none",
    "/decisions",
    "/decisions?code=none",
]


@pytest.fixture
def stored_operations(runtime, monkeypatch):
    """The default tenant's 600 or so operations, newest first, with small scan windows."""
    monkeypatch.setattr(search, "FIRST_WINDOW_SIZE", 40)
    monkeypatch.setattr(search, "LATER_WINDOW_SIZE", 90)
    generated = list(generate_operations(650, {"success": 6, "failure": 1, "pending": 1, "unknown": 1}, days=20))
    insert_operations(runtime, iter(generated))
    return [each for each in reversed(generated) if each.tenant == "default"]


def test_pagination_returns_each_match_once_in_order(ledger, runtime, sign_in, stored_operations):
    approver, oldest = sign_in(runtime), stored_operations[-1]
    day = time.strftime("%Y-%m-%d", time.gmtime(stored_operations[500].created_at))
    cases = [
        ({}, lambda each: True),
        ({"status": "failure"}, lambda each: each.state == "failure"),
        (
            {"status": "success", "tool": "close_account"},
            lambda each: (each.state, each.action) == ("success", "close_account"),
        ),
        ({"q": "CAROL ship"}, lambda each: (each.principal, each.action) == ("carol", "ship_order")),
        ({"q": oldest.arguments["order_id"]}, lambda each: each is oldest),
        ({"q": f" {oldest.id} "}, lambda each: each is oldest),
        ({"requester": "carol"}, lambda each: each.principal == "carol"),
        ({"resource": oldest.resources[0].upper()}, lambda each: each is oldest),
        ({"since": day, "until": day}, lambda each: time.strftime("%Y-%m-%d", time.gmtime(each.created_at)) == day),
        ({"until": day}, lambda each: time.strftime("%Y-%m-%d", time.gmtime(each.created_at)) <= day),
    ]

    for query, matches in cases:
        assert approver.list_all_ids("/operations", **query) == [
            each.id for each in stored_operations if matches(each)
        ], query
    assert approver.list_all_ids("/") == [
        each.id for each in reversed(stored_operations) if each.state in ("pending", "unknown")
    ]


def test_decision_pages_return_each_match_once_across_windows(ledger, runtime, sign_in, monkeypatch):
    monkeypatch.setattr(rollout, "DECISION_WINDOW_SIZE", 30)
    records = [each for each in reversed(insert_decisions(runtime, 150)) if each.tenant == "default"]
    approver = sign_in(runtime)
    cases = [
        ({}, lambda each: True),
        ({"mode": "enforced"}, lambda each: not each.observed),
        ({"tool": "close_account"}, lambda each: each.action == "close_account"),
    ]

    for query, matches in cases:
        pages = [approver.get_page("/decisions", **query)]
        while pages[-1].next_url:
            pages.append(approver.get_page(pages[-1].next_url))
        listed = [order_id for page in pages for order_id in re.findall(r"order_\d+", page.text)]
        assert listed == [each.arguments["order_id"] for each in records if matches(each)], query
    assert "in the newest 30 decisions" in approver.get_page("/decisions").text
    assert "order_" not in sign_in(runtime, "bob").get_page("/decisions").text


def test_pagination_keeps_operations_with_equal_timestamps(runtime, clock, sign_in, monkeypatch):
    monkeypatch.setattr(search, "FIRST_WINDOW_SIZE", 10)
    clock.frozen_at = time.time()
    ids = [propose_refund(runtime, order_id=f"order_{index}") for index in range(30)]

    assert sign_in(runtime).list_all_ids("/") == ids
    assert sign_in(runtime).list_all_ids("/operations") == ids[::-1]


def test_search_folds_unicode_case_and_matches_wildcards_literally(ledger, runtime, sign_in):
    reasons = ["ÄRGER mit der Tür", "耳机没有声音", "ВОЗВРАТ", '50% "off" C:\\temp', "a_b", "axb"]
    ids = [propose_refund(runtime, order_id=f"order_{index}", reason=reason) for index, reason in enumerate(reasons)]
    approver = sign_in(runtime)

    for text, index in {"ärger TÜR": 0, "没有": 1, "возврат": 2, "%": 3, '"off"': 3, "c:\\temp": 3, "a_b": 4}.items():
        assert approver.get_page("/operations", q=text).operation_ids == [ids[index]], text


def test_search_normalizes_decimals_and_sharp_s(ledger, runtime, sign_in):
    cases = [("603.50", "Hauptstraße"), ("603.55", "Classic"), ("899", "late")]
    ids = [propose_refund(runtime, amount, request=reason, reason=reason) for amount, reason in cases]
    approver = sign_in(runtime)

    for text, index in {"603.50": 0, "899.00": 2, "HAUPTSTRASSE": 0, "hauptstraße": 0, "classic": 1}.items():
        assert approver.get_page("/operations", q=text).operation_ids == [ids[index]], text


def test_search_covers_approvers_proposed_values_previews_and_references(open_runtime, sign_in):
    @duly.write(editable=["amount", "card"], sensitive="card")
    def pay_out(amount: int, card: str) -> duly.Accepted[str]:
        return duly.Accepted("Queued.", reference="re_77")

    pay_out.approval(lambda: True)
    pay_out.preview(lambda card: {"bank": "Nordbank", "account": card})
    runtime = open_runtime([pay_out])
    call = duly.Proposal("pay_out", {"amount": 899, "card": "4242-1111"})
    operation_id = runtime.execute(call, request="r1", principal=BOB).operation_id
    reviewer = duly.Principal("reviewer", scopes={"approve"})
    runtime.approve(operation_id, by=reviewer, arguments={"amount": 600, "card": "5555-2222"})
    auditor = sign_in(runtime, "auditor")

    for text in ("reviewer", "899", "nordbank", "re_77"):
        assert auditor.get_page("/operations", q=text).operation_ids == [operation_id], text
    for text in ("4242-1111", "5555-2222"):
        assert auditor.get_page("/operations", q=text).operation_ids == [], text


def test_requester_filter_does_not_widen_what_a_user_may_see(runtime, sign_in):
    propose_refund(runtime)
    own_id, bob = propose_refund(runtime, principal=BOB, order_id="order_2"), sign_in(runtime, "bob")

    assert [bob.list_all_ids("/operations", requester=name) for name in ("alice", "bob")] == [[], [own_id]]


def test_pruned_operation_is_unlisted_and_labelled(runtime, sign_in):
    operation_id, approver = propose_refund(runtime, 5), sign_in(runtime)
    run_sync(prune_operations(BLOCKING_IO, runtime.ledger, -1))

    assert approver.get_page("/operations").operation_ids == []
    assert "were pruned" in approver.get_operation(operation_id).text


def test_sqlite_steps_per_page_do_not_grow_with_the_ledger(tmp_path, sign_in, monkeypatch):
    steps, connect = Counter(), sqlite3.connect

    def connect_with_counter(path, *args, **kwargs):
        connection = connect(path, *args, **kwargs)
        connection.set_progress_handler(lambda: steps.update([path]), 100)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_counter)
    monkeypatch.setattr(operations, "list_overdue_ids", lambda transaction: [])  # exclude the recovery loop
    monkeypatch.setattr(rollout, "DECISION_WINDOW_SIZE", 200)
    costs = []
    for size in (5_000, 20_000):
        with duly.Runtime(ledger=tmp_path / f"{size}.db") as runtime:
            insert_operations(runtime, generate_operations(size, STATE_WEIGHTS))
            insert_decisions(runtime, size // 10)
            approver, unscoped = sign_in(runtime), sign_in(runtime, "unscoped")
            approver.get_page("/outcomes?period=month")
            costs.append([])
            for client, page in [
                *((approver, page) for page in LIST_PATHS),
                (approver, "/outcomes?period=month"),
                (unscoped, "/"),
            ]:
                steps.clear()
                assert client.get_page(page).status == 200
                costs[-1].append(steps.total())

    small, large = costs
    assert all(large_cost < 2 * small_cost + 50 for small_cost, large_cost in zip(small, large, strict=True)), costs
    assert sum(small) > 0


def test_postgres_scans_at_most_one_window_without_statistics(postgres, stack, sign_in, monkeypatch):
    runtime, get_rows, row_counts = (
        stack.enter_context(duly.Runtime(ledger=postgres.create_ledger())),
        PostgresTransaction.fetch_rows,
        [],
    )
    run_sync(
        runtime.ledger.write(
            BLOCKING_IO,
            lambda transaction: transaction.execute_ddl("ALTER TABLE duly_operations SET (autovacuum_enabled = 0)"),
        )
    )
    insert_operations(runtime, generate_operations(6_000, STATE_WEIGHTS))
    insert_decisions(runtime, 3_000)
    monkeypatch.setattr(rollout, "DECISION_WINDOW_SIZE", 200)

    def explain_rows(transaction, query, /, **parameters):
        plan = str(transaction._connection.execute(b"EXPLAIN ANALYZE " + translate_query(query), parameters).fetchall())
        row_counts.extend((int(count), query) for count in re.findall(r"(?:actual \S+ rows=|by Filter: )(\d+)", plan))
        return get_rows(transaction, query, **parameters)

    monkeypatch.setattr(operations, "list_overdue_ids", lambda transaction: [])
    monkeypatch.setattr(PostgresTransaction, "fetch_rows", explain_rows)
    statuses = {sign_in(runtime, name).get_page(page).status for name in ("boss", "unscoped") for page in LIST_PATHS}

    assert statuses == {200}
    assert max(row_counts)[0] <= search.FIRST_WINDOW_SIZE + 1, max(row_counts)
