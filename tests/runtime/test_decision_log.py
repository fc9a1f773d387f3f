"""The decision log: what it records, what it leaves out, and its bounds."""

import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import Ledger, LedgerUnavailable, decisions
from duly.ledger.admin import prune_ledger
from duly.runtime import decisions as decision_log
from duly.testing import ScriptedModel
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool
from tests.support.polling import wait_until

CARD = "4111111111111111"


@duly.write(sensitive="card")
def charge(amount: int, card: str, note: str = ""):
    raise AssertionError("a rejected call ran")


@charge.rule
def refuse_card(card):
    raise duly.Refuse("blocked", f"The card {card} is blocked.")


def make_charge_call(**arguments):
    return duly.Proposal("charge", arguments)


def read_records(location, **filters):
    """Read what is committed, without the flush that `list_decisions` makes."""
    with closing(Ledger(location)) as ledger:
        return run_sync(ledger.read(BLOCKING_IO, partial(decisions.list_decisions, count=10_000, **filters)))


def test_each_rejected_write_is_committed_with_its_layer_and_codes(create_harness, ledger):
    harness = create_harness(limits=duly.Limit(300, of="amount"))
    harness.submit(make_refund_call(-1))
    harness.submit(make_refund_call(), principal=duly.Principal("eve", "acme"))
    harness.submit([make_refund_call(2000), make_refund_call(400, "order_2")])
    harness.submit(make_refund_call())
    harness.check(make_refund_call(2000), principal=ALICE)
    harness.submit({"action": "invented", "arguments": {}})

    assert [(record.layer, record.code) for record in read_records(ledger)] == [
        ("schema", "invalid_amount"),
        ("authorization", "forbidden"),
        ("rules", "exceeds_payment"),
        ("authorization", "limit_exceeded"),
    ]
    [outcome] = harness.runtime.list_decisions(tenant="acme")
    assert (outcome.status, outcome.principal, outcome.request, outcome.observed) == ("rejected", "eve", "r1", False)
    assert outcome.arguments == make_refund_call()["arguments"]


def test_write_that_is_refused_after_approval_is_logged_with_its_operation(create_harness, service):
    harness = create_harness(limits=duly.Limit(0, then="approval"))
    pending = harness.submit(make_refund_call())
    service.version += 1
    harness.approve(pending.operation_id, APPROVER)

    [outcome] = harness.runtime.list_decisions()
    assert (outcome.operation_id, get_error_codes(outcome)) == (pending.operation_id, ["stale_approval"])


def test_unparsable_call_of_an_agent_is_logged():
    model = ScriptedModel([{"action": "charge", "arguments": f'{{"amount": 1, "card": "" {CARD}}}'}, "I could not."])
    with duly.Runtime([charge]) as runtime:
        duly.Agent(model, runtime=runtime).run("Charge it.")
        assert [(outcome.action, outcome.layer) for outcome in runtime.list_decisions()] == [("charge", "syntax")]
        assert CARD[:4] not in repr(next(runtime.list_decisions()).errors)


@pytest.mark.parametrize(
    "arguments",
    [
        {"amount": 1, "card": CARD},
        {"amount": 1, "crad": CARD},
        {"amount": f"{CARD}x"},
        {"amount": 1, "card": [CARD]},
        {"amount": 1, "card": {"a": CARD * 20}},
        {"amount": 1, "crad": CARD * 20},
    ],
)
def test_sensitive_value_is_never_stored(tmp_path, arguments):
    with duly.Runtime([charge], tmp_path / "ledger.db") as runtime:
        runtime.execute(make_charge_call(**arguments), request="r1")
        assert len(list(runtime.list_decisions())) == 1
    assert CARD.encode() not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("note", "expected_code"),
    [("x" * 500_000, "blocked"), ([[0] * 1000] * 2000, "too_large"), ("\0\ud800", "invalid_note")],
    ids=["long", "oversized", "invalid text"],
)
def test_record_is_small_whatever_the_call(ledger, note, expected_code):
    with duly.Runtime([charge], ledger) as runtime:
        runtime.execute(make_charge_call(amount=1, card=CARD, note=note), request="r1")
    [record] = read_records(ledger)
    assert (record.code, record.is_partial) == (expected_code, True)
    assert len(repr(record)) < 2000


def test_any_rejection_is_returned_unchanged_and_logged(ledger):
    cyclic, nested = [], []
    cyclic.append(cyclic)
    for _ in range(5000):
        nested = [nested]
    values = [cyclic, nested, 10**5000, float("nan"), object(), b"\xff", {1: 2}, {"\ud800": {3}}, "\ud800"]
    arguments = [{name: value} for value in values for name in ("amount", "card")] + [{1: 2}, {"\ud800\0": 1}, [], None]
    with duly.Runtime([charge], ledger) as runtime:
        principal = duly.Principal("\ud800")
        outcomes = [
            runtime.execute(duly.Proposal("charge", each), request="\ud800", principal=principal) for each in arguments
        ]
        assert [each.layer for each in runtime.list_decisions()] == [each.layer for each in outcomes]


def test_loop_of_refusals_has_bounded_rows_and_commits_and_evicts_only_its_own(ledger, service, monkeypatch):
    for module in (decisions, decision_log):
        monkeypatch.setattr(module, "MAX_SERIES_ROWS", 20)
    monkeypatch.setattr(decision_log, "MAX_TOKENS", 30)
    monkeypatch.setattr(decision_log, "TOKENS_PER_SECOND", 0)
    monkeypatch.setattr(decision_log, "MIN_FLUSH_INTERVAL_SECONDS", 60)
    with duly.Runtime([charge], ledger) as runtime:
        commits, write = [], runtime.ledger.write
        runtime.ledger.write = lambda io, callback: commits.append(callback) or write(io, callback)
        runtime.execute(make_charge_call(amount=0, card=CARD), request="r1", principal=ALICE)
        for amount in range(500):
            runtime.execute(make_charge_call(amount=amount, card=CARD), request="r1")

    records = read_records(ledger)
    assert [record.arguments["amount"] for record in records] == [0, *range(480, 500)]
    assert (sum(record.count for record in records), len(commits)) == (501, 31)


@pytest.mark.parametrize("fault", ["error", "hang"])
def test_outage_changes_no_rejection_and_loses_no_decision(tmp_path, service, monkeypatch, fault):
    monkeypatch.setattr(decision_log, "COMMIT_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(decision_log, "MAX_FLUSH_INTERVAL_SECONDS", 0.01)
    is_reachable = threading.Event()
    with duly.Runtime([make_refund_tool()], tmp_path / "ledger.db", deps=service) as runtime:
        write = runtime.ledger.write

        def write_if_reachable(io, callback):
            if not is_reachable.wait(60 if fault == "hang" else 0):
                raise LedgerUnavailable("down")
            return write(io, callback)

        runtime.ledger.write = write_if_reachable
        outcomes = [runtime.execute(make_refund_call(n), request="r1", principal=ALICE) for n in (2000, 2001)]
        is_reachable.set()

        assert [get_error_codes(outcome) for outcome in outcomes] == [["exceeds_payment"]] * 2
        wait_until(lambda: len(read_records(tmp_path / "ledger.db")) == 2)


def test_process_that_exits_without_closing_flushes_its_buffer(tmp_path):
    script = """
import duly
from duly.runtime import decisions
decisions.MAX_TOKENS, decisions.MIN_FLUSH_INTERVAL_SECONDS = 0, 60
duly.Runtime([duly.write(lambda: 1, name="pay", scopes="pay")]).execute({"action": "pay"}, request="r1")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [record.code for record in read_records(tmp_path / "default.db")] == ["forbidden"]


def test_prune_deletes_old_decisions(ledger, clock):
    with duly.Runtime([charge], ledger) as runtime:
        for amount in (1, 2):
            clock.advance(1000)
            runtime.execute(make_charge_call(amount=amount, card=CARD), request="r1")
        run_sync(prune_ledger(BLOCKING_IO, runtime.ledger, 500))
        assert [outcome.arguments["amount"] for outcome in runtime.list_decisions()] == [2]
