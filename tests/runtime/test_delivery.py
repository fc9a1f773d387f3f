"""Undelivered outcomes, runs, and what turns a replay into a rejection."""

import json
import threading
from typing import Literal

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.runtime import leases
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, BOB

DAY = 86_400


class MailApp:
    """A runtime with one write that records its calls, and raises after its effect if the text is "raise"."""

    def __init__(self, ledger, **options):
        self.sent = []

        @duly.write(**options)
        def send(to: str, text: str, priority: Literal["low", "high"] = "low", copies: int = 1):
            self.sent.append((to, text))
            if text == "raise":
                raise ValueError
            if text == "fail":
                raise duly.Fail("bounced")

        self.tool = send
        self.runtime = duly.Runtime([send], ledger)
        self.executor = self.runtime.executor

    def send(self, to, text, request, *, principal=ALICE, arguments=None, **options):
        call = duly.Proposal("send", {"to": to, "text": text} | (arguments or {}))
        return execute(self.runtime, call, request=request, principal=principal, **options)

    def send_in_run(self, to, text, run_id, **options):
        return self.send(to, text, f"request of {run_id}", run_id=run_id, defer_delivery=True, **options)

    def mark_delivered(self, *operation_ids):
        run_sync(self.executor.mark_delivered(BLOCKING_IO, operation_ids))

    def mark_undelivered(self, *operation_ids):
        run_sync(self.executor.mark_undelivered(BLOCKING_IO, operation_ids))


def execute(runtime, call, **options):
    return run_sync(runtime.executor.execute_calls(BLOCKING_IO, [call], **options))[0]


@pytest.fixture
def create_app(ledger):
    apps = []

    def create_app(**options):
        apps.append(MailApp(ledger, **options))
        return apps[-1]

    yield create_app
    for app in apps:
        app.runtime.close()


with_and_without_resource = pytest.mark.parametrize("resource", [None, "mailbox:{to}"])


@with_and_without_resource
def test_writes_replay_until_a_run_that_received_them_returns(create_app, resource):
    app = create_app(resource=resource)
    first = [app.send_in_run("a@x", text, "run-1").operation_id for text in ("one", "two")]
    for run_id in ("run-2", "run-3"):
        assert [app.send_in_run("a@x", text, run_id).operation_id for text in ("one", "two")] == first
    assert len(app.sent) == 2
    app.mark_delivered(*first)
    app.send_in_run("a@x", "one", "run-4")
    assert len(app.sent) == 3


@with_and_without_resource
@pytest.mark.parametrize("recipient", ["a@x", "A@x "])
def test_reworded_retry_gets_the_similar_outcome_although_other_writes_followed(create_app, resource, recipient):
    app = create_app(resource=resource)
    first = app.send_in_run("a@x", "your order", "run-1")
    app.send_in_run("b@x", "your order", "run-1")
    app.send_in_run("a@x", "your invoice", "run-1", arguments={"copies": 2})
    for run_id in ("run-2", "run-3"):  # the second run is killed too, so the report stays undelivered
        rejected = app.send_in_run(recipient, "order-1", run_id)
        assert app.executor.get_reported_ids(rejected) == [first.operation_id]
        assert "your order" in rejected.errors[0].message
    assert len(app.sent) == 3
    app.send_in_run(recipient, "order-1", "run-3")
    assert len(app.sent) == 4


@pytest.mark.parametrize("recipients", [("bob", "carol", "dave"), ("a@x", "b@x", "c@x")])
@pytest.mark.parametrize("is_redelivery", [False, True])
@with_and_without_resource
def test_each_reworded_call_is_stopped_once_for_its_own_write(create_app, recipients, is_redelivery, resource):
    app = create_app(resource=resource)

    def send_in_run(to, text, run_id):
        return app.send(to, text, "job", run_id=run_id) if is_redelivery else app.send_in_run(to, text, run_id)

    ids = {to: send_in_run(to, "we are sorry", "run-1").operation_id for to in recipients}
    for run_id in ("run-2", "run-3"):
        for to in reversed(recipients):
            assert app.executor.get_reported_ids(send_in_run(to, "our apologies", run_id)) == [ids[to]]
    assert len(app.sent) == 3


def test_a_call_that_is_sent_again_runs_while_other_writes_are_undelivered(create_app):
    app = create_app()
    for to in ("bob", "carol"):
        app.send_in_run(to, "we are sorry", "run-1")
    statuses = [app.send_in_run(to, "our apologies", "run-2").status for to in ("bob", "bob", "carol")]
    assert (statuses, len(app.sent)) == (["rejected", "success", "rejected"], 3)


def test_a_report_to_a_distinct_call_does_not_let_the_reworded_call_run(create_app):
    app = create_app()
    app.send("a@x", "we are sorry", "job", run_id="run-1")
    statuses = [app.send(to, "our apologies", "job", run_id="run-2").status for to in ("b@x", "b@x", "a@x")]
    assert (statuses, len(app.sent)) == (["rejected", "success", "rejected"], 2)


def test_a_pending_write_of_another_run_of_the_request_stops_a_reworded_call_once(create_app):
    app = create_app()
    app.tool.approval(lambda: True)
    app.send("a@x", "we are sorry", "job", run_id="run-1")
    assert [app.send("a@x", "our apologies", "job", run_id="run-2").status for _ in range(2)] == ["rejected", "pending"]


@with_and_without_resource
def test_a_running_write_stops_a_reworded_call_after_its_resource_has_changed(create_app, monkeypatch, resource):
    monkeypatch.setattr(leases, "WAIT_TIMEOUT_SECONDS", 0)
    deployed, outcomes = create_app(resource="recipient:{to}"), []

    @duly.write(resource=resource)
    def send(to: str, text: str):
        outcomes.append(deployed.send(to, "our apologies", "retry"))

    with duly.Runtime([send], deployed.runtime.ledger) as runtime:
        runtime.execute(duly.Proposal("send", {"to": "a@x", "text": "we are sorry"}), request="r", principal=ALICE)
    assert (get_error_codes(outcomes[0]), deployed.sent) == (["resource_busy"], [])


def test_a_call_that_differs_in_a_number_is_stopped_once_the_run_has_ended(create_app):
    app = create_app(resource="mailbox:{to}")
    app.send_in_run("a@x", "hello", "run-1")
    second = app.send_in_run("a@x", "hello", "run-2", arguments={"copies": 2})
    app.mark_undelivered(second.operation_id)
    assert get_error_codes(app.send_in_run("a@x", "hello", "run-3", arguments={"copies": 3})) == ["prior_outcome"]
    app.send_in_run("a@x", "after resuming", "run-2", arguments={"copies": 2})
    assert len(app.sent) == 3


def test_concurrent_runs_do_not_stop_a_call_twice(create_app):
    app = create_app()
    app.send_in_run("a@x", "one", "run-1")
    assert get_error_codes(app.send_in_run("a@x", "two", "run-2")) == ["prior_outcome"]
    app.send_in_run("a@x", "three", "run-1")
    app.send_in_run("a@x", "two", "run-2")
    assert [text for _, text in app.sent] == ["one", "three", "two"]


def test_a_repeatable_write_is_replayed_only_once_its_run_has_ended(create_app):
    app = create_app(repeatable=True)
    first = app.send_in_run("a@x", "ping", "run-1")
    assert get_error_codes(app.send_in_run("a@x", "ping", "run-2")) == ["prior_outcome"]
    app.mark_undelivered(first.operation_id)
    assert app.send_in_run("a@x", "ping", "run-3").replayed
    assert len(app.sent) == 1


def test_the_retry_of_an_interrupted_run_attempts_a_failed_write_again(create_app):
    app = create_app()
    for run_id in ("run-1", "run-2"):
        app.send_in_run("a@x", "fail", run_id)
    assert len(app.sent) == 2


@pytest.mark.parametrize("atomic", [False, True])
def test_an_undelivered_outcome_replays_for_24_hours(create_app, clock, atomic):
    app = create_app()
    for to in ("a@x", "b@x"):
        unknown = app.send(to, "raise", f"january {to}", atomic=atomic)
        app.runtime.resolve(unknown.operation_id, by=APPROVER)
    app.runtime.reconcile()
    clock.advance(DAY - 100)
    assert app.send("a@x", "raise", "retry", atomic=atomic).replayed
    clock.advance(200)
    assert get_error_codes(app.send("b@x", "raise", "february", atomic=atomic)) == ["prior_outcome"]
    assert len(app.sent) == 2
    app.send("b@x", "raise", "february", atomic=atomic)
    assert len(app.sent) == 3


@with_and_without_resource
def test_a_second_run_of_one_request_has_not_received_the_writes_of_the_first(create_app, resource):
    app = create_app(resource=resource)
    first = [app.send(to, "sorry", "job", run_id="run-1") for to in ("a@x", "b@x")]
    rejected = app.send("a@x", "apologies", "job", run_id="run-2")
    assert first[0].operation_id in app.executor.get_reported_ids(rejected)
    assert app.send("b@x", "sorry", "job", run_id="run-2").replayed
    assert len(app.sent) == 2
    app.send("a@x", "apologies", "job", run_id="run-2")
    assert len(app.sent) == 3


@pytest.mark.parametrize("window", [None, 600])
def test_the_anonymous_principal_sees_no_arguments_of_another_user(create_app, window):
    app = create_app(ignore="priority")
    options = {"principal": duly.core.ANONYMOUS, "window": window}
    requests = ["same"] * 3 if window else ["r1", "r2", "r3"]
    unknown = app.send("doctor", "raise", requests[0], arguments={"priority": "high"}, **options)
    assert app.send("doctor", "raise", requests[1], **options).arguments["priority"] == "low"
    app.runtime.resolve(unknown.operation_id, by=APPROVER)
    rejected = app.send("shop", "hello", requests[2], **options)
    assert get_error_codes(rejected) == ["prior_outcome"]
    assert "doctor" not in json.dumps(rejected.to_json())


@with_and_without_resource
def test_a_write_of_another_request_does_not_prevent_a_replay(create_app, resource):
    app = create_app(resource=resource)
    app.send("a@x", "one", "r1")
    app.send("a@x", "two", "r2")
    assert app.send("a@x", "one", "r1").replayed
    app.send("a@x", "three", "r1")
    app.send("a@x", "four", "r2")
    assert get_error_codes(app.send("a@x", "one", "r1")) == ["repeated_write"]
    assert len(app.sent) == 4


class Door:
    def __init__(self, ledger, lock_resource, unlock_resource):
        self.events = []

        @duly.write(resource=lock_resource)
        def lock(door: str):
            self.events.append("lock")

        @duly.write(resource=unlock_resource)
        def unlock(door: str):
            self.events.append("unlock")

        for tool in (lock, unlock):
            tool.compensate(lambda: None)
        self.runtime = duly.Runtime([lock, unlock], ledger)
        self.calls = [duly.Proposal(name, {"door": "front"}) for name in ("lock", "unlock", "lock")]


@pytest.fixture(params=[(None, None), ("door:{door}", None), (None, "door:{door}"), ("door:{door}", "door:{door}")])
def door(request, tmp_path):
    door = Door(tmp_path / "door.db", *request.param)
    with door.runtime:
        yield door


@pytest.mark.parametrize("options", [{"run_id": "a", "defer_delivery": True}, {"run_id": "a"}, {"window": 600}])
def test_lock_unlock_lock_in_a_run_is_not_reported_as_done(door, options):
    outcomes = [execute(door.runtime, call, request="r", **options) for call in door.calls]
    assert (door.events, get_error_codes(outcomes[2])) == (["lock", "unlock"], ["repeated_write"])


@pytest.mark.parametrize("atomic", [False, True])
def test_lock_unlock_lock_in_a_batch_is_not_reported_as_done(door, atomic):
    outcomes = door.runtime.execute_all(door.calls, request="r", atomic=atomic)
    assert (door.events, get_error_codes(outcomes[2])) == ([] if atomic else ["lock", "unlock"], ["repeated_write"])


@pytest.mark.parametrize("completed_count", [1, 2])
def test_a_retry_of_lock_unlock_lock_is_not_done_with_the_door_unlocked(door, completed_count):
    for call in door.calls[:completed_count]:
        execute(door.runtime, call, request="r1", run_id="a", defer_delivery=True)
    outcomes = [execute(door.runtime, call, request="r2", run_id="b", defer_delivery=True) for call in door.calls]
    assert (list(map(get_error_codes, outcomes)), door.events) == ([[], [], ["repeated_write"]], ["lock", "unlock"])


@pytest.mark.parametrize(
    ("to", "arguments", "principal", "runs"),
    [
        ("a@x", {}, ALICE, False),
        ("Ann Lee", {}, ALICE, False),
        ("b@x", {}, ALICE, True),
        ("a@x", {"copies": 2}, ALICE, True),
        ("a@x", {"priority": "high"}, ALICE, True),
        ("a@x", {}, BOB, True),
    ],
)
@pytest.mark.parametrize("window", [None, 600])
def test_an_unknown_write_blocks_only_similar_calls_elsewhere(create_app, to, arguments, principal, runs, window):
    app = create_app()
    requests = ["same"] * 3 if window else ["r1", "r2", "r3"]
    app.send("a@x", "raise", requests[0], window=window)
    app.send("z@x", "in between", requests[1], window=window)
    outcome = app.send(to, "hello", requests[2], arguments=arguments, principal=principal, window=window)
    assert (len(app.sent), get_error_codes(outcome)) == ((3, []) if runs else (2, ["resource_unsettled"]))


def test_an_unknown_write_blocks_its_tool_for_the_rest_of_its_request(create_app):
    app = create_app()
    app.send("a@x", "raise", "r1")
    app.send("b@x", "hello", "r2")
    assert get_error_codes(app.send("c@x", "hello", "r1")) == ["resource_unsettled"]
    assert len(app.sent) == 2


@with_and_without_resource
def test_an_idempotent_write_always_runs_and_blocks_nothing(create_app, resource):
    app = create_app(idempotent=True, resource=resource)
    for text, request in [("hi", "r1"), ("hi", "r1"), ("raise", "r1"), ("raise", "r1"), ("raise", "r2"), ("hi", "r1")]:
        app.send("a@x", text, request)
    for run_id in ("run-1", "run-2"):
        app.send_in_run("a@x", "hi", run_id)
    assert len(app.sent) == 8


@pytest.mark.parametrize("option", ["repeatable", "idempotent"])
@pytest.mark.parametrize("has_tool", [False, True])
def test_an_approved_repeatable_write_returns_its_result_to_the_next_identical_call(
    create_app, ledger, option, has_tool
):
    app = create_app(**{option: True})
    app.tool.approval(lambda: True)
    pending = app.send("a@x", "hi", "r")
    assert app.send("a@x", "hi", "r").operation_id == pending.operation_id
    with duly.Runtime([app.tool] if has_tool else [], ledger) as approver:
        approver.approve(pending.operation_id, by=APPROVER)
    assert [app.send("a@x", "hi", "r").status for _ in range(2)] == ["success", "pending"]
    assert len(app.sent) == 1


@pytest.mark.parametrize(("scopes", "sent_count"), [({"refund"}, 1), (set(), 0)])
def test_advancing_checks_the_present_scopes_of_the_requester(create_app, ledger, scopes, sent_count):
    app = create_app(scopes="refund")
    app.tool.approval(lambda: True)
    operation_id = app.send("a@x", "hi", "r").operation_id
    with duly.Runtime([], ledger) as approver:
        approver.approve(operation_id, by=APPROVER)
    run_sync(
        app.executor.advance_operation(BLOCKING_IO, operation_id, principal=duly.Principal("alice", scopes=scopes))
    )
    app.runtime.reconcile()
    assert len(app.sent) == sent_count


@with_and_without_resource
def test_calls_that_cannot_overlap_run_on_the_thread_of_a_sync_caller(resource):
    threads = []

    @duly.write(resource=resource)
    def send(to: str, number: int):
        threads.append(threading.current_thread())

    @duly.read
    def count() -> None:
        threads.append(threading.current_thread())

    calls = [duly.Proposal("send", {"to": "a", "number": number}) for number in range(3)]
    with duly.Runtime([send, count]) as runtime:
        runtime.execute_all([*calls, {"action": "missing"}, {"action": "count"}], request="r")
    assert threads == [threading.current_thread()] * 4


def test_call_that_got_prior_outcome_runs_only_under_a_new_call_id(ledger):
    reasons = []
    tool = duly.write(lambda reason: reasons.append(reason), name="refund")
    first, reworded = (duly.Proposal("refund", {"reason": reason}) for reason in ("it broke", "it is broken"))
    with duly.Runtime([tool], ledger) as runtime:
        operation_id = runtime.execute(first, request="r1").operation_id
        run_sync(runtime.executor.mark_undelivered(BLOCKING_IO, [operation_id]))

        for _ in range(2):
            assert get_error_codes(runtime.execute(reworded, request="r2", call_id="c1")) == ["prior_outcome"]
        assert reasons == ["it broke"]
        runtime.execute(reworded, request="r2", call_id="c2")

    assert reasons == ["it broke", "it is broken"]
