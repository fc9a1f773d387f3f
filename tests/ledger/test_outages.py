"""Ledger outages: a full disk, a stopped server, and a connection that is lost during a commit."""

import resource
from contextlib import closing

import pytest

from duly.ledger import operations
from tests.ledger.faulty_proxy import FaultyProxy
from tests.ledger.helpers import allow_fork_with_threads, read_ledger
from tests.support.bank import CONTRACTS, make_pay_call
from tests.support.outcomes import get_error_codes
from tests.support.processes import ChildProcess

pytestmark = allow_fork_with_threads


class FullDisk:
    """Limits the size of files. The limit applies to the whole process, so tests set it in a child."""

    def __init__(self):
        self.original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def begin_outage(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, self.original_limits[1]))

    def end_outage(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.original_limits)


class StoppedServer:
    """Stops the server, and shortens the driver's retry period while it is stopped."""

    def __init__(self, server):
        self.server, self.patch = server, pytest.MonkeyPatch()

    def begin_outage(self):
        self.server.stop()
        self.patch.setattr("duly.ledger.postgres.RETRY_SECONDS", 0.3)

    def end_outage(self):
        self.patch.undo()
        self.server.start()


@pytest.fixture
def outage(ledger, request):
    """Makes the ledger unavailable between `begin_outage()` and `end_outage()`."""
    if not ledger.startswith("postgresql:"):
        yield FullDisk()
        return
    server = request.getfixturevalue("postgres")
    yield StoppedServer(server)
    if not server.running:
        server.start()


def test_without_a_recorded_intent_the_tool_is_not_called(open_runtime, bank, outage):
    def run_scenario():
        runtime = open_runtime()
        runtime.execute(make_pay_call("earlier"), request="r0")
        outage.begin_outage()
        rejected = [runtime.execute_all([make_pay_call()], request="r1", atomic=atomic)[0] for atomic in (False, True)]
        paid_during_outage = bank.paid()
        outage.end_outage()
        return rejected, paid_during_outage, runtime.execute(make_pay_call(), request="r1")

    rejected, paid_during_outage, retried = ChildProcess(run_scenario).result()

    assert {(each.status, *get_error_codes(each), each.retryable) for each in rejected} == {
        ("rejected", "ledger_unavailable", True)
    }
    assert (paid_during_outage, retried.status, bank.paid()) == ([], "success", [100])


def test_without_a_recorded_result_the_write_is_unknown_and_later_reconciled(open_runtime, bank, clock, outage):
    def run_scenario():
        runtime = open_runtime(verify=True)
        bank.step = lambda name: name == "after paying" and outage.begin_outage()
        outcome = runtime.execute(make_pay_call(), request="r1")
        outage.end_outage()
        return outcome

    unknown = ChildProcess(run_scenario).result()
    clock.advance(100)
    runtime = open_runtime(verify=True)

    assert (unknown.status, get_error_codes(unknown)) == ("unknown", ["ledger_unavailable"])
    assert [(each.operation_id, each.status) for each in runtime.reconcile()] == [(unknown.operation_id, "success")]
    assert runtime.execute(make_pay_call(), request="r2").replayed
    assert bank.paid() == [100]


def test_write_survives_a_crash_and_restart_of_the_server(postgres, open_at, bank, monkeypatch):
    monkeypatch.setattr("duly.ledger.postgres.RETRY_SECONDS", 60)
    runtime = open_at(postgres.create_ledger())
    bank.step = lambda name: name == "after paying" and (postgres.stop(), postgres.start())

    assert runtime.execute(make_pay_call(), request="r1").status == "success"
    assert runtime.execute(make_pay_call(), request="r1").replayed
    assert bank.paid() == [100]


@pytest.fixture
def proxy(postgres):
    with closing(FaultyProxy(postgres.create_ledger(), postgres.port)) as proxy:
        yield proxy


@pytest.fixture
def runtime(proxy, open_at):
    runtime = open_at(proxy.url, lease=1000, **CONTRACTS["dedupes"])
    runtime.execute(make_pay_call("earlier"), request="r0")
    yield runtime
    runtime.close()


def list_events(runtime, outcome):
    events = read_ledger(runtime.ledger, lambda transaction: operations.list_events(transaction, outcome.operation_id))
    return [event.event for event in events]


def test_lost_connection_is_reopened(runtime, proxy, bank):
    bank.step = lambda name: proxy.drop_connections()
    proxy.drop_connections()

    assert (runtime.execute(make_pay_call(), request="r1").status, bank.paid()) == ("success", [100])


@pytest.mark.parametrize("dropped", ["request", "response"])
@pytest.mark.parametrize("commit", ["intent", "result"])
def test_unacknowledged_commit_is_applied_once(runtime, proxy, bank, commit, dropped):
    proxy.commit_faults = [dropped] if commit == "intent" else [None, dropped]

    outcome = runtime.execute(make_pay_call(), request="r1")

    assert proxy.commit_faults == []
    assert (outcome.status, outcome.replayed, bank.paid()) == ("success", False, [100])
    assert list_events(runtime, outcome) == ["start", "succeed"]


@pytest.mark.parametrize("dropped", ["request", "response"])
def test_intent_in_doubt_is_unknown_and_the_tool_is_not_called(runtime, proxy, bank, clock, monkeypatch, dropped):
    proxy.commit_faults, proxy.stays_down_after_fault = [dropped], True
    with monkeypatch.context() as patch:
        patch.setattr("duly.ledger.postgres.RETRY_SECONDS", 0.3)
        outcome = runtime.execute(make_pay_call(), request="r1")
    assert (outcome.status, get_error_codes(outcome), bank.paid()) == ("unknown", ["ledger_unavailable"], [])

    proxy.is_down = False
    clock.advance(2000)
    assert (runtime.execute(make_pay_call(), request="r2").status, bank.paid()) == ("success", [100])
