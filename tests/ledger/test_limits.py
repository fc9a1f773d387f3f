"""The counters behind limits: which calls share one, and what recording, releasing and pruning do to its sum."""

import random
from contextlib import closing
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import Ledger
from duly.ledger.admin import prune_operations
from duly.ledger.limits import get_usage, release_usage, reserve_usage
from tests.ledger.helpers import execute_sql, read_ledger, write_ledger
from tests.support.outcomes import get_error_codes

SPELLINGS = ["bob@example.com", "Bob@example.com", " bob@example.com\t", "ｂｏｂ@example.com"]


def execute_payments(payments, **options):
    """Propose 450 for each (payee, principal) in its own request. Return the payees paid, and the outcomes."""
    paid = []

    @duly.write(**options)
    def pay(payee: str, amount: int):
        paid.append(payee)

    with duly.Runtime([pay]) as runtime:
        outcomes = [
            runtime.execute(
                duly.Proposal("pay", {"payee": payee, "amount": 450}), request=f"r{index}", principal=duly.Principal(id)
            )
            for index, (payee, id) in enumerate(payments)
        ]
    return paid, outcomes


@pytest.mark.parametrize(
    "options",
    [
        {"resource": "payee:{payee}", "limits": duly.Limit(500, of="amount")},
        {"resource": "payee:{payee}:account", "limits": duly.Limit(1)},
        {"limits": duly.Limit(500, of="amount", by="payee")},
        {"limits": duly.Limit(500, of="amount", per="tenant", by="payee")},
    ],
)
def test_spellings_of_one_value_share_a_counter(options):
    paid, _ = execute_payments([(payee, "alice") for payee in [*SPELLINGS, "rob@example.com"]], **options)

    assert paid == ["bob@example.com", "rob@example.com"]


@pytest.mark.parametrize("per", ["resource", "principal"])
def test_principals_that_differ_in_case_have_separate_counters(per):
    paid, _ = execute_payments([("a", "xY"), ("b", "Xy"), ("c", "xY")], limits=duly.Limit(1, per=per))

    assert paid == ["a", "b"]


@pytest.mark.parametrize(("then", "code"), [("reject", "limit_exceeded"), ("approval", "approval_required")])
@pytest.mark.parametrize("sensitive", [(), "amount"])
def test_message_shows_the_total_unless_it_is_sensitive(then, code, sensitive):
    limit = duly.Limit(1000, of="amount", then=then)
    _, outcomes = execute_payments([(payee, "alice") for payee in "abc"], limits=limit, sensitive=sensitive)

    assert get_error_codes(outcomes[2]) == [code]
    assert ("900" in outcomes[2].errors[0].message) == (not sensitive)


def make_operation(index, amount, now, keep=None):
    charge = SimpleNamespace(counter="counter", amount=str(amount), keep=keep)
    return SimpleNamespace(id=f"op_{index}", charges=[charge], first_sent_at=now)


def test_usage_matches_a_model_under_random_charges_releases_and_pruning(ledger):
    generator, now, retention = random.Random(1), 1_800_000_000.0, 500
    active = {}  # index -> operation

    with closing(Ledger(ledger, clock=lambda: now)) as opened:
        for index in range(200):
            now += generator.choice([0, 0, 1, 7, 60])
            if active and generator.random() < 0.35:
                write_ledger(opened, partial(release_usage, operation=active.pop(generator.choice(list(active)))))
            else:
                active[index] = make_operation(index, Decimal(generator.randrange(10**6)) / 100, now, retention)
                write_ledger(opened, partial(reserve_usage, operation=active[index]))
            if index % 25 == 0:
                run_sync(prune_operations(BLOCKING_IO, opened, 0))

            within = generator.randrange(retention) + 0.5
            expected = sum(
                Decimal(each.charges[0].amount) for each in active.values() if each.first_sent_at > now - within
            )
            assert read_ledger(opened, partial(get_usage, counter="counter", within=within)) == expected

        now += 2 * retention
        run_sync(prune_operations(BLOCKING_IO, opened, 0))
        for table in ("duly_charges", "duly_released_amounts"):
            assert read_ledger(opened, partial(execute_sql, sql=f"SELECT * FROM {table}")) == []


def test_charge_that_is_recorded_again_after_its_release_is_released_once_more(ledger):
    def run_scenario(transaction):
        retried = make_operation("retried", 7, transaction.now)
        for index in range(2):
            reserve_usage(transaction, retried)
            reserve_usage(transaction, make_operation(index, 100, transaction.now))
            release_usage(transaction, retried)
        release_usage(transaction, retried)
        return get_usage(transaction, "counter", None)

    with closing(Ledger(ledger)) as opened:
        assert write_ledger(opened, run_scenario) == 200


def test_release_cost_does_not_grow_with_the_counter(tmp_path):
    def count_release_steps(charge_count, transaction):
        operations = [make_operation(index, 1, transaction.now) for index in range(charge_count)]
        for operation in operations:
            reserve_usage(transaction, operation)
        steps = []
        transaction._connection.set_progress_handler(lambda: steps.append(None), 10)
        release_usage(transaction, operations[0])
        assert get_usage(transaction, "counter", None) == charge_count - 1
        transaction._connection.set_progress_handler(None, 0)
        return len(steps)

    step_counts = []
    for charge_count in (10, 5000):
        with closing(Ledger(tmp_path / f"{charge_count}.db", clock=lambda: 1_800_000_000.5)) as ledger:
            step_counts.append(write_ledger(ledger, partial(count_release_steps, charge_count)))

    assert 0 < step_counts[1] < 2 * step_counts[0]
