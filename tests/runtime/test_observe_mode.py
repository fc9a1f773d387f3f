"""Observe mode: calls run, and the decision log says what enforcement would have done."""

import pytest

import duly
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool

OBSERVE = {"mode": "observe"}


def summarize_decisions(runtime):
    return [
        ("replay" if outcome.replayed else outcome.status, *get_error_codes(outcome), outcome.observed)
        for outcome in runtime.list_decisions()
    ]


@pytest.fixture
def open_runtime(service):
    def open_runtime(tools=None, mode="observe", **options):
        runtimes.append(duly.Runtime(tools or [make_refund_tool(**options)], deps=service, mode=mode))
        return runtimes[-1]

    runtimes = []
    yield open_runtime
    for runtime in runtimes:
        runtime.close()


def refund(runtime, *arguments, request="r1"):
    return runtime.execute(make_refund_call(*arguments), request=request, principal=ALICE)


def test_only_the_schema_and_scopes_stop_a_call(create_harness, service):
    limits = [duly.Limit(300, of="amount", then="approval"), duly.Limit(600, of="amount")]
    harness = create_harness(limits=limits, runtime=OBSERVE)
    calls = [make_refund_call(amount, f"order_{index}") for index, amount in enumerate([1, 400, 700, 2000, -1])]

    outcomes = [harness.submit(call) for call in [*calls, calls[0]]]
    harness.submit(calls[0], principal=duly.Principal("eve"))

    assert service.list_amounts() == [1, 400, 700, 2000, 1]
    assert not any(outcome.replayed or outcome.observed for outcome in outcomes)
    assert summarize_decisions(harness.runtime) == [
        ("pending", "approval_required", True),
        ("rejected", "limit_exceeded", True),
        ("rejected", "exceeds_payment", True),
        ("rejected", "invalid_amount", False),
        ("replay", True),
        ("rejected", "forbidden", False),
    ]
    assert next(harness.runtime.list_decisions()).operation_id == outcomes[1].operation_id


def test_unknown_write_blocks_nothing(open_runtime, service):
    runtime = open_runtime(verify=False)
    service.inject_fault("error_after_commit")
    assert [refund(runtime, amount).status for amount in (1, 2)] == ["unknown", "success"]
    assert summarize_decisions(runtime) == [("rejected", "resource_unsettled", True)]


def test_observed_writes_count_once_the_policy_is_enforced(open_runtime, service):
    options = {"once_per": "order_id", "limits": duly.Limit(250, of="amount", per="principal")}
    observing, enforcing = open_runtime(**options), open_runtime(mode="enforce", **options)
    refund(observing, 199)
    service.inject_fault("decline")
    refund(observing, 5, request="r2")

    assert get_error_codes(refund(enforcing, 6, request="r3")) == ["conflict"]
    assert get_error_codes(refund(enforcing, 100, "order_2")) == ["limit_exceeded"]
    assert service.list_amounts() == [199]


def test_tool_gets_the_facts_of_later_rules_and_a_failing_hook_stops_nothing(open_runtime):
    @duly.write(confirm=True)
    def ship(ctx):
        return ctx.facts

    @duly.read
    def look():
        return "seen"

    for tool in (ship, look):
        tool.rule(lambda: 1 / 0)
    ship.rule(lambda: {"carrier": "post"})
    ship.preview(lambda: 1 / 0)
    runtime = open_runtime([ship, look])

    outcomes = [runtime.execute({"action": name}, request="r1") for name in ("ship", "look")]
    assert [outcome.value for outcome in outcomes] == [{"carrier": "post"}, "seen"]
    assert summarize_decisions(runtime) == [("rejected", "rule_error", True)] * 2


def test_ungrounded_value_is_only_logged(open_runtime):
    sent = []

    @duly.write(grounded=["to"])
    def send(to: str):
        sent.append(to)

    runtime = open_runtime([send])
    runtime.execute(duly.Proposal("send", {"to": "a_1"}), request="r1", messages=[{"role": "user", "content": "Hi"}])
    assert (sent, summarize_decisions(runtime)) == (["a_1"], [("rejected", "ungrounded_to", True)])


def test_batches_run_whole(open_runtime, service):
    notes = []
    notify = duly.write(lambda: notes.append("sent"), name="notify", after="refund_order")
    runtime = open_runtime([make_refund_tool(), notify])
    for _ in range(2):
        runtime.execute_all([make_refund_call(600)], request="r1", principal=ALICE, atomic=True)
    runtime.execute_all([make_refund_call(-1), {"action": "notify"}], request="r2", principal=ALICE)

    assert (service.list_amounts(), notes) == ([600, 600], ["sent"])
    assert {("replay", True), ("rejected", "dependency_failed", True)} <= set(summarize_decisions(runtime))


@pytest.mark.parametrize("atomic", [False, True])
def test_pause_applies_in_observe_mode(open_runtime, service, atomic):
    runtime = open_runtime()
    runtime.pause_writes()
    [outcome] = runtime.execute_all([make_refund_call()], request="r1", principal=ALICE, atomic=atomic)
    assert (outcome.status, get_error_codes(outcome), service.payments) == ("rejected", ["paused"], [])


def test_observed_rule_is_logged_and_the_others_are_enforced(open_runtime, service):
    tool = make_refund_tool(limits=duly.Limit(300, of="amount", then="approval"))

    @tool.rule(observe=True)
    def below_threshold(amount):
        if amount > 100 * service.version:
            raise duly.Refuse("too_high")
        return {"calls": len(service.received_keys)}

    runtime = open_runtime([tool], mode="enforce")
    outcomes = [refund(runtime, amount, f"order_{amount}") for amount in (50, 200, 400, 2000)]
    runtime.approve(outcomes[2].operation_id, APPROVER)

    assert service.list_amounts() == [50, 200, 400]
    assert outcomes[0].facts == {"version": 1}
    assert summarize_decisions(runtime) == [("rejected", "too_high", True)] * 2 + [
        ("rejected", "exceeds_payment", False)
    ]


def test_ordinary_write_pays_no_commit_or_round_trip_for_these_features(ledger, service):
    with duly.Runtime([make_refund_tool()], ledger, deps=service) as runtime:
        queries, write = [], runtime.ledger.write

        def write_and_list_queries(io, callback, **options):
            def run_callback(transaction):
                fetch_rows = transaction.fetch_rows
                transaction.fetch_rows = lambda query, **values: queries.append(query) or fetch_rows(query, **values)
                queries.append("commit")
                return callback(transaction)

            return write(io, run_callback, **options)

        runtime.ledger.write = write_and_list_queries
        refund(runtime)
    assert (queries.count("commit"), queries.count("find_pause")) == (2, 0 if runtime.ledger.is_shared else 1)


def test_invalid_mode_is_an_error():
    with pytest.raises(ValueError, match='`mode` must be "enforce" or "observe"'):
        duly.Runtime(mode="dry")


def test_every_consecutive_duplicate_is_logged_as_a_replay(open_runtime, service):
    runtime = open_runtime()
    for amount in (1, 1, 1, 1, 2, 1):
        refund(runtime, amount)

    assert service.list_amounts() == [1, 1, 1, 1, 2, 1]
    assert summarize_decisions(runtime) == [*[("replay", True)] * 3, ("rejected", "repeated_write", True)]
