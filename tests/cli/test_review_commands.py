"""approve, deny, resolve and reconcile."""

import json
import signal
import subprocess
import sys

import pytest

import duly
from tests.cli.payment_app import OFFLINE, PAYMENTS, list_payments, make_pay_call

DULY = [sys.executable, "-m", "duly"]
ALICE = duly.Principal("alice")


def create_pending_write(runtime, principal=ALICE):
    return runtime.execute(make_pay_call("a", 899), request="r1", principal=principal).operation_id


def create_unknown_write(runtime):
    OFFLINE.touch()
    outcome = runtime.execute(make_pay_call("a", 5), request="r1", principal=ALICE)
    assert outcome.status == "unknown"
    return outcome.operation_id


def test_processes_that_approve_at_once_pay_once(runtime):
    approve = [*DULY, "approve", create_pending_write(runtime), "--app", "shop:runtime", "--json"]

    processes = [subprocess.Popen([*approve, "--by", name], stdout=subprocess.PIPE) for name in ("bob", "carol")]

    assert [json.loads(process.communicate()[0])["status"] for process in processes] == ["success", "success"]
    assert list_payments() == ["899"]


def test_an_approval_without_the_app_runs_at_the_next_reconcile(runtime, duly_cli):
    assert duly_cli("approve", create_pending_write(runtime)).exit_code == 0
    assert "--app" in duly_cli("reconcile").stderr
    assert list_payments() == []

    duly_cli("reconcile", "--app", "shop:runtime")

    assert list_payments() == ["899"]


def test_an_approver_edits_only_what_is_editable(runtime, duly_cli):
    approve = ["approve", create_pending_write(runtime), "--app", "shop:runtime", "--arguments"]

    assert "not_editable" in duly_cli(*approve, '{"account": "mine"}').stderr
    assert "one JSON object" in duly_cli(*approve, "450").stderr
    assert duly_cli(*approve, '{"amount": 450.123456789012345678}').exit_code == 0

    assert list_payments() == ["450.123456789012345678"]


@pytest.mark.parametrize("options", [["--by", "alice", "--tenant", "acme"], ["--by", "bob"], ["--by", ""]])
def test_requester_other_tenant_and_empty_name_cannot_approve(runtime, duly_cli, options):
    operation = create_pending_write(runtime, duly.Principal("alice", "acme"))

    refused = duly_cli("approve", operation, "--app", "shop:runtime", *options)

    assert refused.exit_code != 0
    assert list_payments() == []
    assert duly_cli("approve", operation, "--app", "shop:runtime", "--by", "bob", "--tenant", "acme").exit_code == 0
    assert list_payments() == ["899"]


def test_a_denial_is_final(runtime, duly_cli):
    operation = create_pending_write(runtime)

    assert duly_cli("deny", operation, "--reason", "Signed for.").exit_code == 0
    late = duly_cli("approve", operation, "--app", "shop:runtime")

    assert (late.exit_code, "Signed for." in late.stdout, list_payments()) == (1, True, [])


def test_a_denial_that_comes_too_late_says_so(runtime, duly_cli):
    operation = create_pending_write(runtime)
    duly_cli("approve", operation, "--app", "shop:runtime")

    late = duly_cli("deny", operation)

    assert (late.exit_code, late.stdout.split()[0]) == (1, "success")


def test_resolve_requires_one_flag_and_unblocks_the_resource(runtime, duly_cli):
    operation = create_unknown_write(runtime)

    assert duly_cli("resolve", operation).exit_code == 2
    assert duly_cli("resolve", operation, "--applied", "--not-applied").exit_code == 2
    runtime.execute(make_pay_call("a", 7), request="r2")
    assert list_payments() == ["5"]

    assert duly_cli("resolve", operation, "--applied").exit_code == 0
    assert duly_cli("resolve", operation, "--not-applied").exit_code == 1
    runtime.execute(make_pay_call("a", 7), request="r2")
    assert list_payments() == ["5", "7"]


def test_watch_reconciles_the_write_of_a_killed_process_and_exits_cleanly(runtime):
    crash_script = (
        "import shop, tests.cli.payment_app as app\n"
        "shop.runtime.execute(app.make_pay_call('a', 5, note='die'), request='r1')"
    )
    assert subprocess.run([sys.executable, "-c", crash_script]).returncode == -signal.SIGKILL
    OFFLINE.touch()
    watch = [*DULY, "reconcile", "--app", "shop:runtime", "--watch", "--every", "0.02s", "--json"]

    with subprocess.Popen(watch, stdout=subprocess.PIPE) as watcher:
        try:
            statuses = [json.loads(watcher.stdout.readline())["status"]]
            OFFLINE.unlink()
            statuses.append(json.loads(watcher.stdout.readline())["status"])
        finally:
            watcher.terminate()

    assert (statuses, watcher.returncode, list_payments()) == (["unknown", "success"], 0, ["5"])


def test_reports_include_the_idempotency_key(runtime, duly_cli):
    operation = create_unknown_write(runtime)
    key = PAYMENTS.read_text().split()[0]

    for command in (["show", operation], ["export"], ["export", "--format", "csv"]):
        assert key in duly_cli(*command).stdout


def test_review_without_effect_reports_the_reason(runtime, duly_cli):
    waiting, sent = create_pending_write(runtime, duly.Principal("alice", "acme")), create_unknown_write(runtime)

    elsewhere = duly_cli("approve", waiting).stderr

    assert "--tenant" in elsewhere and "rejected" not in elsewhere
    assert "expires" in duly_cli("show", waiting).stdout
    assert "Not denied" in duly_cli("deny", sent).stderr
