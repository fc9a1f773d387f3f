"""Limits that share a name or compute their amount, and a runtime's own rules."""

from dataclasses import replace
from decimal import Decimal

import pytest
from pydantic import BaseModel

import duly
from tests.support.outcomes import get_error_codes

SHARED_LIMIT = duly.Limit(1000, of="amount", name="payouts")


class Item(BaseModel):
    price: Decimal
    name: str = ""
    fees: list[int] = []


def make_tools(paid, refund_limit=SHARED_LIMIT, voucher_limit=None, **options):
    @duly.write(limits=refund_limit, **options)
    def refund(order: str, amount: int, currency: str = "EUR"):
        paid.append(amount)

    @duly.write(limits=voucher_limit or replace(refund_limit, of="value", by=refund_limit.by and "unit"), **options)
    def voucher(order: str, value: int, unit: str = "eur"):
        if value == 13:
            raise duly.Fail("declined")
        paid.append(value)

    return [refund, voucher]


def execute_call(runtime, action, **arguments):
    return runtime.execute(duly.Proposal(action, arguments), request="r1")


@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {}), ({}, {"resource": "order:{order}"}), ({"per": "tenant", "by": "currency", "within": 60}, {})],
)
def test_tools_share_one_total(ledger, changes, options):
    paid = []
    with duly.Runtime(make_tools(paid, replace(SHARED_LIMIT, **changes), **options), ledger) as runtime:
        execute_call(runtime, "refund", order="o1", amount=900)
        execute_call(runtime, "voucher", order="o1", value=13)
        rejection = execute_call(runtime, "voucher", order="o1", value=900)
        execute_call(runtime, "voucher", order="o1", value=100)
    assert paid == [900, 100]
    assert "`payouts` is 1000" in rejection.errors[0].message


def test_atomic_batch_adds_up_the_tools_of_a_shared_limit(ledger):
    paid = []
    refund, voucher = make_tools(paid)
    refund.compensate(lambda: None)
    calls = [
        duly.Proposal("refund", {"order": "o1", "amount": 600}),
        duly.Proposal("voucher", {"order": "o1", "value": 600}),
    ]
    with duly.Runtime([refund, voucher], ledger) as runtime:
        outcomes = runtime.execute_all(calls, request="r1", atomic=True)
    assert (paid, get_error_codes(outcomes[1])) == ([], ["limit_exceeded"])


def test_shared_total_with_a_sensitive_part_is_not_disclosed(tmp_path):
    salary = duly.write(lambda amount: None, name="pay_salary", sensitive="amount", limits=SHARED_LIMIT)
    with duly.Runtime([salary, *make_tools([])], tmp_path / "ledger.db") as runtime:
        execute_call(runtime, "pay_salary", amount=987)
        rejection = execute_call(runtime, "refund", order="o1", amount=100)
    assert get_error_codes(rejection) == ["limit_exceeded"]
    assert "987" not in rejection.errors[0].message


@pytest.mark.parametrize("changes", [{"max": 999}, {"per": "tenant"}, {"within": 60}, {"of": None}, {"by": "unit"}])
def test_conflicting_declarations_of_a_name_are_an_error(changes):
    tools = make_tools([], voucher_limit=replace(SHARED_LIMIT, **{"of": "value"} | changes))
    with pytest.raises(ValueError, match=f"name='payouts' differ in `{next(iter(changes))}`.*refund.*voucher"):
        duly.Runtime(tools)


@pytest.mark.parametrize("of", ["items.price", "items.fees", lambda items: sum(item.price for item in items)])
def test_amount_is_summed_through_lists_or_computed(of, tmp_path):
    bought = []

    @duly.write(limits=duly.Limit(10, of=of))
    def buy(items: list[Item]):
        bought.append([item.price for item in items])

    with duly.Runtime([buy], tmp_path / "ledger.db") as runtime:
        for prices in ([3, 4], [2, 2], [-1], [], [1, 2]):
            execute_call(runtime, "buy", items=[{"price": price, "fees": [price, 0]} for price in prices])
    assert bought == [[3, 4], [], [1, 2]]


def test_negative_item_does_not_offset_the_others(tmp_path):
    tool = duly.write(lambda amounts: pytest.fail("The tool ran."), name="pay", limits=duly.Limit(10, of="amounts"))
    with duly.Runtime([tool], tmp_path / "ledger.db") as runtime:
        assert get_error_codes(execute_call(runtime, "pay", amounts=[500, -495])) == ["limit_exceeded"]


def test_two_lambdas_have_separate_totals(tmp_path):
    paid = []
    limits = [duly.Limit(100, of=lambda amount: amount), duly.Limit(100, of=lambda: 1)]
    tool = duly.write(lambda amount: paid.append(amount), name="pay", limits=limits)
    with duly.Runtime([tool], tmp_path / "ledger.db") as runtime:
        for amount in (60, 50, 40):
            execute_call(runtime, "pay", amount=amount)
    assert paid == [60, 40]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (duly.Limit(1, of="items.name"), "not a number"),
        (duly.Limit(1, of="items.cost"), "does not have"),
        (duly.Limit(1, of=lambda item: 1), "Did you mean `items`"),
        ([duly.Limit(1, name="a"), duly.Limit(2, name="a")], "would count twice"),
    ],
)
def test_limit_that_cannot_work_is_an_error_at_declaration(limits, message):
    def buy(items: list[Item]): ...

    with pytest.raises((TypeError, ValueError), match=message):
        duly.write(buy, limits=limits)


def test_runtime_rule_applies_to_each_tool_that_has_its_parameters(tmp_path):
    paid, calls = [], []

    def check_amount(amount, unit="none"):
        if amount > 5:
            raise duly.Refuse("too_much", unit)

    tools = [*make_tools(paid), duly.read(lambda order: 1, name="look_up"), duly.read(lambda: 1, name="ping")]
    rules = [lambda order, ctx: calls.append(ctx.tool), check_amount]
    with duly.Runtime(tools, tmp_path / "ledger.db", rules=rules) as runtime:
        assert execute_call(runtime, "refund", order="o1", amount=6).errors == [duly.Problem("too_much", "none")]
        execute_call(runtime, "voucher", order="o1", value=7)
        execute_call(runtime, "look_up", order="o1")
        execute_call(runtime, "ping")
    with duly.Runtime(tools, tmp_path / "ledger.db") as other_runtime:
        execute_call(other_runtime, "refund", order="o1", amount=8)
    assert (paid, calls) == ([7, 8], ["refund", "voucher", "look_up"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda ammount: None, "Did you mean `amount`"),
        (lambda amount, value: None, "no tool has all"),
        (5, "a function"),
    ],
)
def test_runtime_rule_that_applies_to_no_tool_is_an_error(rule, message):
    with pytest.raises(TypeError, match=message):
        duly.Runtime(make_tools([]), rules=[rule])
