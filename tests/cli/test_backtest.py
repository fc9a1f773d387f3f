"""`duly backtest`, over a ledger and over conversations."""

import gzip
import json
from pathlib import Path

import pytest

import duly
from duly.ledger import Ledger
from tests.support.clock import Clock
from tests.support.payments import APPROVER

APP = """
import duly

def get_blocked(ctx):
    return ctx.deps

@duly.write(sensitive="card", scopes="pay", limits=duly.Limit(100, of="amount", per="principal", within=3600))
def pay(account: str, amount: int, card: str = ""):
    raise SystemExit("the backtest ran a tool")

@pay.rule
def not_blocked(account, ctx):
    if account.startswith("b") and account in get_blocked(ctx):
        raise duly.Refuse("blocked")

@pay.rule(observe=True)
def not_thirteen(amount):
    if amount == 13:
        raise duly.Refuse("thirteen")

pay.approval(lambda amount: amount > 80)

@duly.write(once_per="order", grounded=["order"])
def cancel(order: str, note: str = ""):
    raise SystemExit("the backtest ran a tool")

runtime = duly.Runtime([pay, cancel], deps={"b1"}, mode="observe")
"""


@pytest.fixture(autouse=True)
def application(working_directory):
    Path("shop.py").write_text(APP)


@pytest.fixture
def backtest(duly_cli):
    def backtest(*arguments):
        result = duly_cli("backtest", "--app", "shop:runtime", "--json", *arguments)
        *changes, last = map(json.loads, result.stdout.splitlines())
        return result, changes, last["summary"]

    return backtest


def summarize_changes(changes):
    return [(change["before"], change["after"], *(error["code"] for error in change["errors"])) for change in changes]


def make_turn(name, arguments, result="ok"):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1", "content": result}]


def make_payment(account, amount, result="ok"):
    return make_turn("pay", {"account": account, "amount": amount}, result)


def format_line(*turns, prompt="Please see to order o_1."):
    return json.dumps({"messages": [{"role": "user", "content": prompt}, *(each for turn in turns for each in turn)]})


def test_ledger_is_evaluated_in_order_at_the_recorded_times_and_left_unchanged(ledger, backtest, monkeypatch):
    @duly.write
    def pay(account: str, amount: int, card: str = ""): ...

    pay.rule(lambda amount: amount != 7)
    pay.approval(lambda amount: amount in (5, 90))
    clock, principal = Clock(), duly.Principal("alice", scopes="pay")
    with duly.Runtime([pay], Ledger(ledger, clock=clock)) as runtime:
        for index, (account, amount) in enumerate([("a", 60), ("a", 50), ("b1", 1), ("a", 7), ("a", 5), ("a", 90)]):
            clock.advance(4000 if amount == 90 else 1)
            arguments = {"account": account, "amount": amount} | ({"card": "4111"} if amount == 50 else {})
            outcome = runtime.execute(duly.Proposal("pay", arguments), request=f"r{index}", principal=principal)
        runtime.approve(outcome.operation_id, APPROVER)
        recorded = [*runtime.operations(), *runtime.list_decisions()]

        result, changes, summary = backtest("--ledger", ledger)

        assert [*runtime.operations(), *runtime.list_decisions()] == recorded
    assert summarize_changes(changes) == [
        ("run", "reject", "limit_exceeded"),
        ("run", "reject", "blocked"),
        ("reject", "run"),
        ("hold", "run"),
    ]
    assert [change["reads_deps"] for change in changes] == [[], ["not_blocked"], [], []]
    assert (result.exit_code, summary["calls"], "4111" in result.stdout) == (1, 6, False)


def test_conversations_are_independent_and_have_their_messages(backtest):
    rejected = json.dumps({"status": "rejected", "errors": [{"code": "blocked", "message": "No."}]})
    lines = [
        format_line(make_payment("a", 60), make_payment("a", 60), make_payment("c", 60), make_turn("think", {})),
        format_line(make_payment("a", 60, "Error: declined"), make_payment("a", 60), make_payment("b1", 1, rejected)),
        format_line(make_payment("a", 90), make_payment("a", "many"), make_payment("a", 13)),
        format_line(
            *(
                make_turn("cancel", {"order": order, "note": note})
                for order, note in [("o_1", ""), ("o_1", "x"), ("o_2", "")]
            )
        ),
    ]
    Path("calls.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))

    result, changes, summary = backtest("calls.jsonl.gz")

    assert [
        (change["source"].split(":")[1], *row) for change, row in zip(changes, summarize_changes(changes), strict=True)
    ] == [
        ("1", "run", "replay"),
        ("1", "run", "reject", "limit_exceeded"),
        ("3", "run", "hold", "approval_required"),
        ("3", "run", "reject", "invalid_amount"),
        ("3", "run", "reject", "thirteen"),
        ("4", "run", "reject", "conflict"),
        ("4", "run", "reject", "ungrounded_order"),
    ]
    assert (result.exit_code, summary["calls"], summary["undeclared"]) == (1, 12, {"think": 1})
    assert not Path("default.db").exists()


def test_malformed_lines_are_named_and_skipped(backtest):
    valid = format_line(make_payment("a", 1)).encode()
    nameless = b'{"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}'
    lines = [
        b"\xef\xbb\xbf" + valid,
        b"",
        b"{",
        b"[]",
        b'{"messages": [1]}',
        nameless,
        b'"\xff"',
        b"[" * 100_000,
        valid,
    ]
    Path("calls.jsonl").write_bytes(b"\r\n".join(lines))

    result, changes, summary = backtest("calls.jsonl")

    assert [line.split(": skipped")[0] for line in result.stderr.splitlines()] == [
        f"calls.jsonl:{n}" for n in range(3, 9)
    ]
    assert (result.exit_code, changes, summary["calls"], summary["malformed_lines"]) == (0, [], 2, 6)


def test_input_without_a_call_does_not_pass(duly_cli):
    Path("calls.jsonl").write_text("id,messages\n")
    Path("cut.gz").write_bytes(gzip.compress(b"{}\n" * 100)[:-10])
    assert [duly_cli("backtest", "--app", "shop:runtime", name).exit_code for name in ("calls.jsonl", "cut.gz")] == [
        2,
        2,
    ]


def test_report_escapes_text_and_counts_by_tool_and_code(duly_cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    Path("calls.jsonl").write_text(format_line(make_payment("a\x1b[2J", 13), make_payment("b2", 13)))

    result = duly_cli("backtest", "--app", "shop:runtime", "calls.jsonl")

    assert ("\x1b" in result.stdout, "2 calls" in result.stderr) == (False, True)
    assert result.stdout.splitlines()[-3:] == [
        "       2  pay  run → reject  thirteen",
        "2 of 2 calls would change.",
        "These read ctx.deps, so they saw today's data: pay.not_blocked.",
    ]
