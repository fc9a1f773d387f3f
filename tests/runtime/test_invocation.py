"""How tools are called: reads, threads, leases, and values that are hard to store."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import operations
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool
from tests.support.polling import wait_until


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("body", "code", "retryable"),
    [
        (lambda service: raise_error(duly.Fail("no_such_order")), "no_such_order", False),
        (lambda service: raise_error(OSError("hunter2")), "tool_error", True),
        (lambda service: "not a number", "invalid_result", False),
        (lambda service: service.release.wait(20), "timeout", True),
    ],
)
def test_a_read_error_is_a_failure_and_creates_no_ledger(service, tmp_path, body, code, retryable):
    @duly.read(timeout=0.01 if code == "timeout" else None)
    def count() -> int:
        return body(service)

    outcome = duly.Runtime([count], tmp_path / "ledger.transaction").execute({"action": "count"}, request="r1")

    assert (outcome.status, get_error_codes(outcome), outcome.retryable) == ("failure", [code], retryable)
    assert (outcome.operation_id, "hunter2" in str(outcome), list(Path(tmp_path).iterdir())) == (None, False, [])


@pytest.mark.parametrize("declare", [duly.read, duly.write])
def test_a_sync_tool_leaves_its_callers_thread_only_for_a_timeout_or_an_event_loop(declare):
    def get_thread_id() -> int:
        return threading.get_ident()

    plain, timed = duly.Runtime([declare(get_thread_id)]), duly.Runtime([declare(get_thread_id, timeout=60)])

    async def inside_a_loop():
        return [
            plain.execute({"action": "get_thread_id"}, request="r1"),
            timed.execute({"action": "get_thread_id"}, request="r2"),
            await plain.aexecute({"action": "get_thread_id"}, request="r3"),
        ]

    assert [outcome.value == threading.get_ident() for outcome in asyncio.run(inside_a_loop())] == [True, False, False]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (duly.Decision("refund_order", make_refund_call(-1)["arguments"]), "invalid_amount"),
        ({"action": "refund_order", "args": {}}, "invalid_call"),
        ({"action": None}, "invalid_call"),
        ("refund_order()", "invalid_call"),
    ],
)
def test_every_call_is_validated_again(service, call, code):
    outcome = duly.Runtime([make_refund_tool()], deps=service).execute(call, request="r1", principal=ALICE)
    assert (outcome.status, get_error_codes(outcome), service.list_amounts()) == ("rejected", [code], [])


@pytest.mark.parametrize("request_name", [None, "", "a\0b"])
def test_a_write_needs_a_request(service, request_name):
    with pytest.raises((TypeError, ValueError), match="`request`"):
        duly.Runtime([make_refund_tool()], deps=service).execute(
            make_refund_call(), request=request_name, principal=ALICE
        )
    assert service.list_amounts() == []


def make_cyclic_list():
    loop = []
    loop.append(loop)
    return loop


UNUSUAL_TEXT = ["a\0b", "\ud800", "%s :id '; --", "退款 🧾"]
UNUSUAL_VALUES = [*UNUSUAL_TEXT, b"\xff", float("nan"), 10**5000, object(), make_cyclic_list(), {1: {2}}, range(3)]


def test_unusual_text_neither_raises_nor_runs_twice(ledger):
    written = []

    @duly.write(resource="{text}", once_per="text", limits=duly.Limit(1000, per="principal"))
    def note(text: str) -> None:
        written.append(text)

    with duly.Runtime([note], ledger) as runtime:
        for text in UNUSUAL_TEXT * 2:
            outcome = runtime.execute(duly.Proposal("note", {"text": text}), request="r1", call_id=text)
            assert written.count(text) == {"success": 1, "rejected": 0}[outcome.status]
        assert [outcome.arguments["text"] for outcome in runtime.operations()] == written


@pytest.mark.parametrize("source", ["result", "evidence", "failure"])
def test_unusual_results_are_recorded(ledger, source):
    @duly.write
    def ask(number: int) -> Any:
        value = UNUSUAL_VALUES[number]
        if source == "failure":
            raise duly.Fail(*[value if isinstance(value, str) else "odd"] * 2, partial=value)
        return value

    if source == "evidence":
        ask.verify(lambda number: UNUSUAL_VALUES[number])
    expected = ["failure" if source == "failure" else "success"] * len(UNUSUAL_VALUES)

    with duly.Runtime([ask], ledger) as runtime:
        calls = [duly.Proposal("ask", {"number": number}) for number in range(len(UNUSUAL_VALUES))]
        assert [runtime.execute(call, request="r1").status for call in calls] == expected
        assert [outcome.to_json()["status"] for outcome in runtime.operations()] == expected


class TestHangingWrite:
    LEASE = 100

    @pytest.fixture
    def start_hanging_write(self, ledger, service, clock, monkeypatch):
        """A function that starts a write that hangs, and returns a function that advances time while it is alive."""
        monkeypatch.setattr("duly.runtime.leases.RENEWALS_PER_LEASE", self.LEASE * 100)
        service.faults = ["hang_before_commit"]

        def start(**options):
            self.runtime = duly.Runtime(
                [make_refund_tool(settles=0, **options)], ledger, deps=service, lease=self.LEASE
            )
            self.future = pool.submit(self.runtime.execute, make_refund_call(), request="r1", principal=ALICE)
            service.entered.wait()
            [running] = self.runtime.operations()
            return lambda seconds: self.advance_time(seconds, clock, running.operation_id)

        with ThreadPoolExecutor(1) as pool:
            yield start
            service.release.set()
        self.runtime.close()

    def advance_time(self, seconds, clock, operation_id):
        def is_renewed(transaction):
            return operations.get_operation(transaction, operation_id).alive_until > transaction.now + self.LEASE / 2

        for _ in range(seconds // 50):
            clock.advance(50)
            wait_until(lambda: run_sync(self.runtime.ledger.read(BLOCKING_IO, is_renewed)))
        self.runtime.reconcile()
        return get_error_codes(self.runtime.outcome(operation_id))

    def test_lease_lapses_after_ten_minutes_but_the_write_never_fails(self, start_hanging_write, service):
        advance_time = start_hanging_write()
        assert (advance_time(500), advance_time(300)) == (["in_progress"], ["lease_lapsed"])
        service.release.set()
        assert (self.future.result().status, service.list_amounts()) == ("success", [199])

    def test_lease_lasts_for_a_longer_timeout(self, start_hanging_write):
        assert start_hanging_write(timeout=3600)(800) == ["in_progress"]


def test_a_verify_that_raises_neither_settles_nor_resends(create_harness, service, clock):
    harness, service.faults, service.reachable = create_harness(settles=1, dedupes=3600), ["error_after_commit"], False
    harness.submit(make_refund_call())
    clock.advance(100)
    assert [outcome.status for outcome in harness.reconcile()] == ["unknown"]
    assert service.list_amounts() == [199]


def test_operations_are_listed_by_status_and_tenant(create_harness, service):
    harness, service.faults = create_harness(verify=False), [None, "error_after_commit", "error_after_commit"]
    ids = [harness.submit(make_refund_call(order_id=order)).operation_id for order in ("order_1", "order_2")]
    ids.append(harness.submit(make_refund_call(), principal=duly.Principal("alice", "other", {"refund"})).operation_id)

    def list_ids(*filters):
        return [outcome.operation_id for outcome in harness.runtime.operations(*filters)]

    assert (list_ids(), list_ids("unknown"), list_ids("unknown", "default")) == (ids, ids[1:], ids[1:2])
    assert harness.resolve(ids[1], by=APPROVER).verified_at is None
    with pytest.raises(LookupError):
        harness.outcome("op_missing")


def test_lease_may_be_a_decimal_and_deps_may_be_assigned():
    @duly.write(repeatable=True)
    def get_deps(ctx: duly.Context[str]) -> str:
        return ctx.deps

    with duly.Runtime([get_deps], deps="old", lease=Decimal(30), approval_ttl=Decimal(60)) as runtime:
        runtime.deps = "new"
        assert runtime.execute({"action": "get_deps"}, request="r").value == "new"


def test_a_missing_operation_error_can_be_unpickled():
    with duly.Runtime() as runtime, pytest.raises(LookupError) as caught:
        runtime.outcome("op_missing")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_runtime_for_each_request_starts_no_thread_of_its_own():
    @duly.write
    def note(number: int): ...

    thread_count = threading.active_count()
    for number in range(20):
        with duly.Runtime([note]) as runtime:
            runtime.execute(duly.Proposal("note", {"number": number}), request="r")
    assert threading.active_count() <= thread_count + 1
