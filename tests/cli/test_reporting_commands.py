"""ops, show, export and prune."""

import csv
import io
import json
import subprocess
import sys

import pytest

import duly
from duly.cli.output import escape_cell
from tests.cli.payment_app import OFFLINE, list_payments, make_pay_call

CARD = "4111111111111111"
CONTROL_TEXT = "\x1b]0;title\x07\x9b2J\u202e\nop_forged  success"


def parse_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def collect_reports(duly_cli, operation):
    reports = (["ops"], ["ops", "--json"], ["show", operation], ["show", operation, "--json"], ["export"])
    return [
        duly_cli(*arguments).stdout for arguments in (*reports, ["export", "--format", "csv"], ["approve", operation])
    ]


def test_ops_lists_every_page_in_order_and_filters(runtime, duly_cli, monkeypatch):
    monkeypatch.setattr("duly.runtime.executor.PAGE_SIZE", 2)
    for number, amount in enumerate([1, 900, 2, 3, 800]):
        runtime.execute(
            make_pay_call(str(number), amount), request="r", principal=duly.Principal("al", f"t{number % 2}")
        )

    def list_accounts(*arguments):
        return "".join(line["arguments"]["account"] for line in parse_lines(duly_cli("ops", "--json", *arguments)))

    assert list_accounts() == "01234"
    assert list_accounts("--status", "pending") == "14"
    assert list_accounts("--status", "success", "--tenant", "t0") == "02"
    assert list_accounts("--status", "unknown") == ""


def test_show_and_export_say_who_approved(runtime, duly_cli):
    operation = runtime.execute(make_pay_call("a", 899), request="ticket-7").operation_id
    runtime.approve(operation, by=duly.Principal("bob", scopes="approve"))

    [output], [exported] = parse_lines(duly_cli("show", operation, "--json")), parse_lines(duly_cli("export"))

    assert output == exported
    assert (output["status"], output["request"], output["evidence"]) == ("success", "ticket-7", True)
    assert [event["actor"] for event in output["events"] if event["event"] == "approve"] == ["bob"]
    assert "approve → approved  by bob" in duly_cli("show", operation).stdout


def test_no_report_shows_a_sensitive_argument(runtime, duly_cli):
    operation = runtime.execute(make_pay_call("a", 5, card=CARD, note=f"use {CARD}"), request="r1").operation_id

    for report in collect_reports(duly_cli, operation):
        assert "********" in report
        assert CARD not in report


def test_reports_escape_control_characters_and_line_breaks(runtime, duly_cli):
    principal = duly.Principal(CONTROL_TEXT)
    operation = runtime.execute(
        make_pay_call("a", 5, note=CONTROL_TEXT), request=CONTROL_TEXT, principal=principal
    ).operation_id

    for report in collect_reports(duly_cli, operation):
        assert operation in report
        assert all(line.isprintable() and not line.startswith("op_forged") for line in report.split("\n"))
    assert parse_lines(duly_cli("export"))[0]["arguments"]["note"] == CONTROL_TEXT


def test_a_csv_file_opens_safely_and_keeps_its_values(runtime, duly_cli, working_directory):
    note = '退款, "broken";=1+1'
    runtime.execute(make_pay_call("a", 5, note=note), request="=1+1", principal=duly.Principal("@al"))

    duly_cli("export", "--output", "out.csv")

    written = (working_directory / "out.csv").read_text("utf-8")
    [row] = csv.DictReader(io.StringIO(written.removeprefix("\ufeff")))
    assert written.startswith("\ufeffoperation_id,")
    assert (row["request"], row["principal"], json.loads(row["arguments"])["note"]) == ("'=1+1", "'@al", note)
    assert ";=" not in written
    assert (working_directory / "out.csv").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("text", "expected"), [("+1", "'+1"), ("-1+1", "'-1+1"), ("  =A1", "'  =A1"), ("＝A1", "'＝A1"), ("-1.5", "-1.5")]
)
def test_a_cell_is_never_a_formula(text, expected):
    assert escape_cell(text) == expected


def test_export_overwrites_nothing(runtime, duly_cli):
    runtime.execute(make_pay_call("a", 5), request="r1")

    assert "exists" in duly_cli("export", "--output", "payments.txt").stderr
    assert list_payments() == ["5"]


def test_closed_pipe_ends_the_export_without_an_error(runtime):
    runtime.execute(make_pay_call("a", 5), request="r1")

    with subprocess.Popen([sys.executable, "-m", "duly", "export"], stdout=-1, stderr=-1) as export:
        export.stdout.close()
        assert export.stderr.read() == b""


def test_prune_keeps_open_writes_and_still_pays_once(runtime, duly_cli):
    runtime.execute(make_pay_call("paid", 5), request="r1")
    runtime.execute(make_pay_call("waiting", 899), request="r1")
    OFFLINE.touch()
    runtime.execute(make_pay_call("doubtful", 6), request="r1")

    assert "unit" in duly_cli("prune", "--older-than", "0").stderr
    assert parse_lines(duly_cli("prune", "--older-than", "1d", "--json"))[0]["operations"] == 0
    assert parse_lines(duly_cli("prune", "--older-than", "0s", "--json"))[0]["operations"] == 1

    assert [line["status"] for line in parse_lines(duly_cli("ops", "--json"))] == ["pending", "unknown"]
    runtime.execute(make_pay_call("paid", 5), request="r1")
    assert list_payments() == ["5", "6"]
