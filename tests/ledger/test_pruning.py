"""Pruning deletes user data from every table, and preserves every guarantee even with `older_than=0`."""

from contextlib import closing
from functools import partial

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import Ledger, admin, operations
from duly.testing import ScriptedModel
from tests.ledger.helpers import execute_sql, read_ledger
from tests.support.bank import APPROVER, make_pay_call
from tests.support.outcomes import get_error_codes

with_and_without_forget = pytest.mark.parametrize("forget", [False, True])


@pytest.fixture
def prune(clock):
    def prune_ledger(runtime, forget=False, older_than=0):
        clock.advance(1)
        return run_sync(admin.prune_ledger(BLOCKING_IO, runtime.ledger, older_than, forget=forget)).operations

    return prune_ledger


def drop_one_response(bank, skip_count=0):
    faults = [False] * skip_count + [True]

    def run_step(name):
        if name == "after paying" and faults and faults.pop(0):
            raise ConnectionError

    bank.step = run_step


def dump_tables(runtime):
    """Return the rows of every table as text."""
    list_tables = (
        "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        if runtime.ledger.is_shared
        else "SELECT name FROM sqlite_master WHERE type = 'table'"
    )
    tables = read_ledger(runtime.ledger, partial(execute_sql, sql=list_tables))
    return str([read_ledger(runtime.ledger, partial(execute_sql, sql=f"SELECT * FROM {name}")) for (name,) in tables])


def test_contents_are_deleted_and_a_retry_is_still_a_replay(open_runtime, bank, prune, monkeypatch):
    monkeypatch.setattr(admin, "PAGE_SIZE", 2)
    runtime, calls = open_runtime(verify=True), [make_pay_call(f"private{index}") for index in range(5)]
    ids = [runtime.execute(call, request="r1", call_id=str(index)).operation_id for index, call in enumerate(calls)]

    assert (prune(runtime, older_than=3600), prune(runtime), prune(runtime)) == (0, 5, 0)

    assert "private" not in dump_tables(runtime)
    assert read_ledger(runtime.ledger, lambda transaction: operations.list_histories(transaction, ids)) == [[]] * 5
    assert read_ledger(runtime.ledger, lambda transaction: transaction.fetch_rows("prune_count")) == [(5,)]
    assert [runtime.execute(call, request="r1").operation_id for call in calls] == ids
    assert get_error_codes(runtime.execute(make_pay_call(), request="r1", call_id="0")) == ["conflict"]
    assert [bank.paid(f"private{index}") for index in range(5)] == [[100]] * 5


def test_only_forget_lets_an_old_request_run_again(open_runtime, bank, prune):
    runtime = open_runtime()
    runtime.execute(make_pay_call(), request="r1")
    assert (prune(runtime), prune(runtime, forget=True)) == (1, 1)

    runtime.execute(make_pay_call(), request="r1")
    assert bank.paid() == [100, 100]


def test_denial_stays_final(open_runtime, prune):
    runtime = open_runtime(limits=duly.Limit(0, then="approval"))
    runtime.deny(runtime.execute(make_pay_call(), request="r1").operation_id, APPROVER)

    assert prune(runtime) == 1
    assert get_error_codes(runtime.execute(make_pay_call(), request="r1")) == ["denied"]


@with_and_without_forget
def test_once_per_identity_is_kept(open_runtime, bank, prune, forget):
    runtime = open_runtime(once_per="order")
    runtime.execute(make_pay_call(), request="r1")

    assert prune(runtime, forget) == 1
    assert runtime.execute(make_pay_call(), request="r2").replayed
    assert get_error_codes(runtime.execute(make_pay_call(amount=5), request="r3")) == ["conflict"]
    assert bank.paid() == [100]


@with_and_without_forget
def test_unknown_write_still_blocks_and_its_undelivered_outcome_is_reported(open_runtime, bank, prune, forget):
    runtime = open_runtime()
    drop_one_response(bank)
    unknown = runtime.execute(make_pay_call(), request="r1")

    prune(runtime, forget)
    assert get_error_codes(runtime.execute(make_pay_call(amount=5), request="r2")) == ["resource_unsettled"]
    runtime.resolve(unknown.operation_id, APPROVER)
    prune(runtime, forget)
    assert get_error_codes(runtime.execute(make_pay_call(amount=5), request="r2")) == ["prior_outcome"]
    assert bank.paid() == [100]


@with_and_without_forget
def test_pending_write_can_still_be_approved(open_runtime, bank, prune, forget):
    runtime = open_runtime(limits=duly.Limit(0, then="approval"))
    pending = runtime.execute(make_pay_call(), request="r1")

    prune(runtime, forget)
    assert (runtime.approve(pending.operation_id, APPROVER).status, bank.paid()) == ("success", [100])


@with_and_without_forget
@pytest.mark.parametrize(("within", "remaining"), [(None, 100), (1000, 300)])
def test_limit_usage_is_unchanged(open_runtime, bank, clock, prune, forget, within, remaining):
    runtime = open_runtime(limits=duly.Limit(400, of="amount", within=within))
    for amount in (200, 100):
        runtime.execute(make_pay_call(amount=amount), request="r1")
        clock.advance(600)

    assert prune(runtime, forget) == 2
    for amount in (remaining + 1, remaining):
        runtime.execute(make_pay_call(amount=amount), request="r2")
    assert bank.paid() == [200, 100, remaining]


@with_and_without_forget
def test_open_batch_can_still_be_compensated_and_then_replays(open_runtime, bank, prune, forget):
    runtime, calls = open_runtime(), [make_pay_call("a"), make_pay_call("b"), make_pay_call("closed")]
    drop_one_response(bank, skip_count=1)
    _, unknown, _ = runtime.execute_all(calls, request="r1", atomic=True)

    prune(runtime, forget)
    runtime.resolve(unknown.operation_id, APPROVER)
    runtime.reconcile()
    for _ in range(2):
        prune(runtime, forget)
        outcomes = runtime.execute_all(calls, request="r1", atomic=True)
        assert list(map(get_error_codes, outcomes)) == [["compensated"], ["compensated"], ["declined"]]
    assert (bank.paid("a"), bank.paid("b")) == ([100, -100], [100, -100])


@duly.read
def look_up(query: str) -> str:
    return f"The result for {query}."


@duly.write(resource="note:{text}", sensitive="text")
def save_note(text: str) -> str:
    return text


@duly.write(limits=duly.Limit(0, then="approval"))
def publish_note(text: str) -> str:
    return text


@pytest.fixture
def note_runtime(ledger, clock):
    with duly.Runtime([look_up, save_note, publish_note], Ledger(ledger, clock=clock)) as runtime:
        yield runtime


def interrupt_run(runtime, request, action):
    """Start a run whose prompt and call contain "secret", and close its stream after the call's outcome."""
    model = ScriptedModel([duly.Proposal(action, {"text": f"secret {request}"}), "The secret is saved."])
    with closing(duly.Agent(model, runtime=runtime).stream("My secret.", request=request)) as events:
        next(event for event in events if event.type == "outcome")


def test_forget_deletes_user_data_from_every_table(note_runtime, clock, prune):
    def run_agent(request, action):
        model = ScriptedModel([duly.Proposal(action, {"text": f"secret {request}"}), "The secret is saved."])
        return duly.Agent(model, runtime=note_runtime).run("My secret.", request=request)

    read, write = duly.Proposal("look_up", {"query": "secret"}), duly.Proposal("save_note", {"text": "secret"})
    run_agent("ended", "save_note")
    run_agent("never approved", "publish_note")
    interrupt_run(note_runtime, "interrupted", "save_note")
    for calls in ([read], [read, write], [read, read, write]):  # the last has no write of its own, only a replay
        note_runtime.execute_all(calls, request="batches", atomic=True)
    clock.advance(3 * 86_400)

    prune(note_runtime, forget=True, older_than=7 * 86_400)
    assert all(f"secret {name}" in dump_tables(note_runtime) for name in ("ended", "never approved", "interrupted"))

    prune(note_runtime, forget=True, older_than=86_400)
    assert "secret" not in dump_tables(note_runtime)

    note_runtime.close()
    if path := note_runtime.ledger.path:
        assert b"secret" not in path.read_bytes()


def test_forget_keeps_runs_that_are_in_progress_or_wait_for_approval(ledger, clock, prune):
    published = []

    @duly.write(limits=duly.Limit(0, then="approval"))
    def publish(text: str):
        published.append(text)

    @duly.write
    def prune_now():
        prune(runtime, forget=True)

    with duly.Runtime([publish, prune_now], Ledger(ledger, clock=clock), approval_ttl=7 * 86_400) as runtime:
        script = [duly.Proposal("prune_now", {}), duly.Proposal("publish", {"text": "news"}), "Published."]
        agent = duly.Agent(ScriptedModel(script), runtime=runtime)
        run = agent.run("Publish it.")
        clock.advance(3 * 86_400)

        prune(runtime, forget=True)
        runtime.approve(run.outcomes[-1].operation_id, APPROVER)

        assert (agent.resume(run.id).output, published) == ("Published.", ["news"])
