import signal

import pytest
from temporalio.client import WorkflowFailureError, WorkflowHandle

from duly.runtime.leases import WAIT_TIMEOUT_SECONDS
from duly.temporal import FleetError
from duly.temporal.activity_definitions import get_heartbeat_interval, get_heartbeat_timeout
from tests.support.polling import wait_until
from tests.temporal import server
from tests.temporal.deployment import ALICE, Deployment
from tests.temporal.payment_app import make_payment, make_prompt

TWO_PAYMENTS = make_prompt(make_payment("a"), make_payment("b"), "Paid.")


def test_worker_killed_after_payment_pays_once(deployment):
    deployment.bank.inject_fault("crash after a")
    workers = deployment.start_worker(), deployment.start_worker()
    run = deployment.fleet.run(TWO_PAYMENTS, principal=ALICE)
    assert (run.status, deployment.bank.list_amounts("a"), deployment.bank.list_amounts("b")) == ("done", ["5"], ["5"])
    exit_codes = {worker.pid: worker.poll() for worker in workers}
    assert [exit_codes[pid] for pid in deployment.bank.list_payer_pids("a") + deployment.bank.list_payer_pids("b")] == [
        -signal.SIGKILL,
        None,
    ]


def test_sigterm_finishes_current_run_and_accepts_no_other(deployment):
    deployment.bank.inject_fault("block a")
    worker = deployment.start_worker()
    run_id = deployment.fleet.submit(TWO_PAYMENTS, principal=ALICE)
    wait_until(lambda: deployment.bank.list_amounts("a"))
    worker.terminate()
    wait_until(lambda: "Draining" in deployment.log.read_text())
    deployment.fleet.submit(make_prompt(make_payment("late"), "Paid."), principal=ALICE)
    deployment.bank.clear_fault("block a")
    assert worker.wait(30) == 0
    assert (deployment.bank.list_amounts("b"), deployment.bank.list_amounts("late")) == (["5"], [])
    assert deployment.fleet.resume(run_id, principal=ALICE).status == "done"


def test_run_that_outlasts_drain_moves_to_another_worker(temporal, postgres, tmp_path):
    deployment = Deployment(temporal.address, postgres.create_ledger(), tmp_path, lease=30)
    try:
        deployment.bank.inject_fault("block a")
        first = deployment.start_worker("--drain", "0s")
        run_id = deployment.fleet.submit(make_prompt(make_payment("a"), make_payment("b"), "{}"), principal=ALICE)
        wait_until(lambda: deployment.bank.list_amounts("a"))
        first.terminate()
        second = deployment.start_worker()
        wait_until(
            lambda: deployment.log.read_text().count("Working on") == 2 and "Stopping" in deployment.log.read_text()
        )
        deployment.bank.clear_fault("block a")
        assert first.wait(30) == 0
        run = deployment.fleet.resume(run_id, principal=ALICE)
        assert (deployment.bank.list_payer_pids("a"), deployment.bank.list_payer_pids("b")) == (
            [first.pid],
            [second.pid],
        )
        assert run.status == "done"
        assert "unknown" not in str(run.messages)
    finally:
        deployment.close()


def test_cancelled_workflow_finishes_only_current_write(deployment):
    deployment.bank.inject_fault("block a")
    worker = deployment.start_worker()
    run_id = deployment.fleet.submit(TWO_PAYMENTS, principal=ALICE)
    wait_until(lambda: deployment.bank.list_amounts("a"))
    deployment.call_with_handle(run_id, WorkflowHandle.cancel)
    with pytest.raises(WorkflowFailureError):
        deployment.wait_for_result(run_id)
    wait_until(lambda: "Stopping" in deployment.log.read_text())
    deployment.bank.clear_fault("block a")
    worker.terminate()
    assert worker.wait(30) == 0
    assert ([outcome.status for outcome in deployment.runtime.operations()], deployment.bank.list_amounts("b")) == (
        ["success"],
        [],
    )
    assert "Traceback" not in deployment.log.read_text()


def test_unreachable_server_raises_without_printing(temporal, postgres, tmp_path, monkeypatch, capfd):
    own_server = server.Server()
    deployment = Deployment(own_server.address, postgres.create_ledger(), tmp_path)
    try:
        deployment.fleet.submit(make_prompt("Hello."))
    finally:
        own_server.stop()
    monkeypatch.setattr("duly.temporal.connection.RPC_TIMEOUT_SECONDS", 2)  # the SDK warns from its fifth try on
    with pytest.raises(FleetError, match=f"Temporal at {own_server.address} cannot be reached"):
        deployment.fleet.run(make_prompt("Hello."))
    assert capfd.readouterr().out == ""
    deployment.close()


@pytest.mark.parametrize("lease", [0.5, 2, 10, 30, 45, 600])
def test_next_attempt_outlasts_lease_of_dead_worker(lease):
    timeout = get_heartbeat_timeout(lease)
    earliest_start = timeout - 2 * get_heartbeat_interval(timeout)  # a heartbeat may be both old and throttled
    assert earliest_start + WAIT_TIMEOUT_SECONDS > lease >= timeout
