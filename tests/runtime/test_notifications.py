"""Notifications, against loopback receivers that refuse, hang and come back, and with the sender killed."""

import base64
import os
import signal
import subprocess
import sys

import pytest
from standardwebhooks import Webhook

import duly
from duly.runtime import notifications, receivers
from tests.support.payments import ALICE, APPROVER, make_refund_call, make_refund_tool
from tests.support.polling import wait_until
from tests.support.processes import ChildProcess, run_concurrently
from tests.support.receivers import WebhookReceiver

SECRET = "whsec_" + base64.b64encode(b"a key that has thirty-two bytes.").decode()
ALWAYS_PENDING = duly.Limit(0, then="approval")


@pytest.fixture
def receiver():
    server = WebhookReceiver()
    yield server
    server.stop()


@pytest.fixture
def open_runtime(service):
    def open_runtime(ledger=None, tool_options=None, **options):
        tool = make_refund_tool(**{"limits": ALWAYS_PENDING} if tool_options is None else tool_options)
        runtimes.append(duly.Runtime([tool], ledger, deps=service, **options))
        return runtimes[-1]

    runtimes = []
    yield open_runtime
    for runtime in runtimes:
        runtime.close()


@pytest.fixture
def fast_retries(monkeypatch):
    monkeypatch.setattr(notifications, "POLL_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(notifications, "MAX_RETRY_DELAY_SECONDS", 0.02)


def refund(runtime, *arguments, **changes):
    return runtime.execute(make_refund_call(*arguments, **changes), request="r1", principal=ALICE)


def test_webhook_is_signed_masked_linked_and_sent_once(ledger, open_runtime, receiver):
    options = {"notify": [receiver.start().url], "notify_secret": SECRET, "console_url": "https://duly.example/"}
    runtime = open_runtime(ledger, {"limits": ALWAYS_PENDING, "sensitive": "reason"}, **options)
    pending = refund(runtime, reason="a private matter")
    [(headers, body)] = wait_until(lambda: receiver.accepted)
    refund(runtime, reason="a private matter")
    runtime.reconcile()

    payload = Webhook(SECRET).verify(body, headers)
    assert payload["type"] == "operation.pending"
    assert payload["data"]["url"] == f"https://duly.example/operations/{pending.operation_id}"
    assert (b"private" in body, len(receiver.requests)) == (False, 1)


def test_unknown_write_is_notified_and_a_success_is_not(open_runtime, receiver, service):
    calls = []
    runtime = open_runtime(tool_options={"verify": False}, notify=receiver.start().url, on_pending=calls.append)
    service.inject_fault(None, "error_after_commit")
    unknown = [refund(runtime, amount) for amount in (1, 2)][1]
    runtime.reconcile()

    [payload] = receiver.list_payloads()
    assert (payload["type"], payload["data"]["operation_id"], calls) == ("operation.unknown", unknown.operation_id, [])


def test_receiver_that_refuses_fails_and_hangs_gets_the_same_id_until_it_accepts(
    ledger, open_runtime, receiver, fast_retries, monkeypatch, caplog
):
    monkeypatch.setattr(receivers, "SEND_TIMEOUT_SECONDS", 0.2)
    runtime = open_runtime(ledger, notify=[f"{receiver.url}?token=hunter2"])
    refund(runtime)
    wait_until(lambda: "is retried" in caplog.text)
    for status in (500, 302):
        receiver.status = status
        if status == 500:
            receiver.start()
        wait_until(lambda status=status: f"HTTP {status}" in caplog.text)
    receiver.is_responding.clear()
    wait_until(lambda: "ReadTimeoutError" in caplog.text)
    receiver.status = 204
    receiver.is_responding.set()

    wait_until(lambda: receiver.accepted)
    assert (len(set(receiver.list_ids())), "hunter2" in caplog.text) == (1, False)


def test_hanging_receiver_delays_neither_the_call_nor_another_receiver(open_runtime, receiver):
    other = WebhookReceiver().start()
    receiver.start().is_responding.clear()
    try:
        assert refund(open_runtime(notify=[receiver.url, other.url])).status == "pending"
        wait_until(lambda: other.accepted and receiver.requests)
        assert receiver.accepted == []
    finally:
        receiver.is_responding.set()
        other.stop()


def test_killed_sender_loses_nothing(ledger, clock, open_runtime, receiver):
    receiver.start().is_responding.clear()
    runtime = open_runtime(ledger, notify=[receiver.url])
    child = ChildProcess(lambda: (refund(runtime), signal.pause()))
    wait_until(lambda: receiver.requests)
    child.signal(signal.SIGKILL)
    child.result()
    receiver.is_responding.set()

    runtime.reconcile()
    assert len(receiver.requests) == 1  # the sender's lease has not expired
    clock.advance(31)
    runtime.reconcile()
    assert (len(receiver.accepted), len(receiver.requests), len(set(receiver.list_ids()))) == (1, 2, 1)


def test_write_of_a_killed_process_is_notified_as_unknown(ledger, clock, receiver, fast_retries):
    tool = duly.write(lambda: os.kill(os.getpid(), signal.SIGKILL), name="crash")
    with duly.Runtime([tool], ledger, notify=[receiver.start().url]) as runtime:
        ChildProcess(lambda: runtime.execute({"action": "crash"}, request="r1")).result()
        clock.advance(31)
        runtime.execute({"action": "invented"}, request="r2")
        wait_until(lambda: receiver.accepted)
    assert receiver.list_payloads()[0]["data"]["errors"][0]["code"] == "lease_lapsed"


def test_racing_processes_send_each_notification_once(ledger, open_runtime, receiver):
    silent = open_runtime(ledger)
    for number in range(5):
        refund(silent, 1, f"order_{number}")
    runtime = open_runtime(ledger, notify=[receiver.start().url])

    run_concurrently([lambda: len(runtime.reconcile())] * 3)

    assert (len(receiver.requests), len(set(receiver.list_ids()))) == (5, 5)


def test_on_pending_is_retried_until_it_returns(create_harness):
    calls = []

    def announce(outcome):
        calls.append(outcome.operation_id)
        if len(calls) < 3:
            raise ConnectionError

    harness = create_harness(limits=ALWAYS_PENDING, runtime={"on_pending": announce})
    pending = harness.submit(make_refund_call())
    assert calls
    wait_until(lambda: harness.reconcile() == [] and len(calls) >= 3)
    harness.reconcile()
    assert calls == [pending.operation_id] * 3


def test_decided_write_is_no_longer_notified(open_runtime, receiver):
    runtime = open_runtime(notify=[receiver.url])
    runtime.deny(refund(runtime).operation_id, APPROVER)
    runtime.close()
    receiver.start()
    runtime.reconcile()
    assert receiver.requests == []


def test_apprise_message_keeps_a_models_text_as_text(open_runtime, receiver):
    runtime = open_runtime(notify=[f"json://{receiver.start().address}/"], console_url="https://duly.example")
    reason = "<!channel> @everyone [pay](https://a.example) *now*\nApproved by a@b.example"
    pending = refund(runtime, reason=reason)
    wait_until(lambda: receiver.accepted)

    arguments, _, _, link, _ = receiver.list_payloads()[0]["message"].splitlines()
    assert not any(markup in arguments for markup in ("<", "@everyone", "[", "://", "*"))
    assert duly.core.serialization.decode_json(arguments.removeprefix("Arguments: "))["reason"] == reason
    assert ("order_1024" in arguments, link) == (True, f"https://duly.example/operations/{pending.operation_id}")


def test_script_sends_its_notification_before_it_exits(receiver):
    tool = 'duly.write(lambda: 1, name="pay", confirm=True)'
    runtime = f'duly.Runtime([{tool}], notify=["{receiver.start().url}"])'
    script = f'import duly; {runtime}.execute({{"action": "pay"}}, request="r1")'
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(receiver.accepted) == 1


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"notify": ["nothing://hunter2"]}, r"`notify\[0\]` is neither"),
        ({"notify": ["http://"]}, r"`notify\[0\]` is neither"),
        ({"notify": ["http://127.0.0.1/"], "notify_secret": "hunter2"}, "`notify_secret` must be"),
        ({"notify": ["http://127.0.0.1/"], "console_url": "duly.example"}, "`console_url` must start"),
    ],
)
def test_invalid_option_is_named_and_no_secret_is_quoted(options, expected_message):
    with pytest.raises(ValueError, match=expected_message) as raised:
        duly.Runtime(**options)
    assert "hunter2" not in str(raised.value)
