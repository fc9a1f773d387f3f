"""`duly decisions`, `export --decisions`, `pause` and `unpause`."""

import csv
import io
import json

import duly
from tests.cli.payment_app import list_payments, make_pay_call, pay


def test_decisions_are_listed_counted_and_exported_masked_and_escaped(runtime, ledger, duly_cli):
    runtime.execute(make_pay_call("a\x1b[2J", "many", card="4111111111111111"), request="=1+1")
    with duly.Runtime([pay], ledger, mode="observe") as observing:
        for account in ("a", "b"):
            observing.execute(make_pay_call(account, 900), request="r1", principal=duly.Principal("eve", "acme"))

    listing = duly_cli("decisions").stdout
    assert ("\x1b" in listing, "4111" in listing, listing.count("would hold")) == (False, False, 2)
    assert "schema: invalid_amount" in listing.splitlines()[0]
    records = [json.loads(line) for line in duly_cli("decisions", "--json", "--tenant", "acme").stdout.splitlines()]
    assert [(record["status"], record["observed"]) for record in records] == [("pending", True)] * 2
    summary = duly_cli("decisions", "--observed", "--summary").stdout
    assert summary.split() == ["2", "would", "hold", "pay", "approval_required"]
    rows = list(csv.DictReader(io.StringIO(duly_cli("export", "--decisions", "--format", "csv").stdout)))
    assert [(row["request"], row["verdict"]) for row in rows] == [("'=1+1", "reject"), ("r1", "hold"), ("r1", "hold")]

    duly_cli("prune", "--older-than", "0s")
    assert "is empty" in duly_cli("decisions").stderr


def test_pause_stops_the_application_and_records_the_operator(runtime, duly_cli):
    runtime.execute(make_pay_call("a", 1), request="r1")

    assert "by dana" in duly_cli("pause", "--tool", "pay", "--by", "dana", "--reason", "incident").stdout
    runtime.execute(make_pay_call("a", 2), request="r1")
    assert duly_cli("unpause").exit_code == 1
    assert duly_cli("unpause", "--tool", "pay", "--by", "erin").stdout == "Nothing is paused.\n"
    runtime.execute(make_pay_call("a", 3), request="r1")

    assert list_payments() == ["1", "3"]
    history = json.loads(duly_cli("pause", "--list", "--json").stdout)["history"]
    assert [(event["event"], event["by"]) for event in history] == [("unpause", "erin"), ("pause", "dana")]


def test_misspelled_tool_is_reported(duly_cli):
    with duly.Runtime([pay]) as runtime:
        runtime.execute(make_pay_call("a", 1), request="r1")
    assert "Check its spelling" in duly_cli("pause", "--tool", "py").stderr
    assert "Did you mean `pay`" in duly_cli("pause", "--tool", "pya", "--app", "shop:runtime").stderr
