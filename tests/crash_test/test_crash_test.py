"""`crash_test` passes correct tools, and detects declarations that are untrue."""

import logging
from pathlib import Path

import pytest

import duly
from duly.testing import crash_test
from tests.support.payments import FakePaymentService, make_refund_call, make_refund_tool


def run_crash_test(tool, deduplicates=False, call=None):
    service = FakePaymentService(deduplicates)

    def make_runtime():
        service.payments.clear()
        return duly.Runtime([tool], deps=service)

    return crash_test(make_runtime, call or make_refund_call(), effects=lambda: len(service.payments))


@pytest.mark.parametrize(
    "options",
    [{}, {"verify": False}, {"settles": 60}, {"settles": 0}, {"dedupes": 3600, "timeout": 10}, {"repeatable": True}],
    ids=str,
)
def test_correct_tool_passes_without_using_the_runtime_ledger(options):
    injected_faults = run_crash_test(make_refund_tool(**options), deduplicates="dedupes" in options)
    assert {"the answer is lost", "the process dies before commit 2", "the process dies after commit 2"} <= set(
        injected_faults
    )
    assert not Path(duly.Runtime().ledger.location).exists()


def test_confirmation_and_approval_commits_are_crash_points():
    assert "the process dies after commit 5" in run_crash_test(
        make_refund_tool(confirm=True, limits=duly.Limit(0, then="approval"))
    )


@pytest.mark.parametrize("verify", [True, False])
def test_detects_dedupes_on_a_backend_that_ignores_the_key(verify):
    with pytest.raises(AssertionError, match=r"took effect 2 times.*dedupes"):
        run_crash_test(make_refund_tool(verify, dedupes=3600))


def test_detects_verify_that_always_returns_true():
    tool = make_refund_tool(verify=False)
    tool.verify(lambda: True)
    with pytest.raises(AssertionError, match="the request is lost, it was reported as success"):
        run_crash_test(tool)


def test_detects_verify_that_never_finds_the_effect():
    tool = make_refund_tool(verify=False, settles=60)
    tool.verify(lambda: None)
    with pytest.raises(AssertionError, match="reported as failure, and took effect"):
        run_crash_test(tool)


def test_detects_idempotent_on_a_backend_that_repeats_the_effect():
    with pytest.raises(AssertionError, match=r"took effect 2 times.*idempotent"):
        run_crash_test(make_refund_tool(idempotent=True))


def test_detects_failure_exception_that_can_follow_the_effect():
    with pytest.raises(AssertionError, match="the answer is lost, it was reported as failure, and took effect"):
        run_crash_test(make_refund_tool(failure_exceptions=ConnectionError))


def test_rejected_call_fails_the_test():
    with pytest.raises(AssertionError, match=r"never called.*exceeds_payment"):
        run_crash_test(make_refund_tool(), call=make_refund_call(5000))


@pytest.mark.parametrize("error", [KeyError("a bug"), duly.Fail("declined", "No.")], ids=repr)
def test_tool_without_an_effect_fails_the_test(error):
    @duly.write
    def send() -> None:
        raise error

    with pytest.raises(AssertionError, match="when nothing goes wrong, it did not take effect"):
        run_crash_test(send, call=duly.Proposal("send"))


def test_injected_faults_are_not_printed(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("duly"), "propagate", False)  # as in a program that sets up no logging
    monkeypatch.setattr(logging.getLogger("duly"), "handlers", [])
    run_crash_test(make_refund_tool())
    assert (capsys.readouterr().err, logging.getLogger("duly").handlers) == ("", [])


@pytest.mark.parametrize(
    ("make_runtime", "effects", "message"),
    [
        (duly.Runtime(), int, "`make_runtime` is called"),
        (duly.Agent, int, "must return a duly.Runtime"),
        (duly.Runtime, 0, "`effects` is called"),
        (lambda: duly.Runtime([make_refund_tool()]), list, "must return a count"),
    ],
)
def test_invalid_argument_is_named(make_runtime, effects, message):
    with pytest.raises(TypeError, match=message):
        crash_test(make_runtime, make_refund_call(), effects=effects)
