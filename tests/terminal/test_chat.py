import re
from pathlib import Path

import pytest

from tests.terminal.bank_app import list_effects
from tests.terminal.processes import run_command
from tests.terminal.replies import make_call_stream, make_error_response, make_stalled_stream, make_text_stream

CTRL_C, CTRL_D = "\x03", "\x04"
PAY = make_call_stream("pay", account="ann", amount=5)


def list_messages(received):
    return [message["content"] for message in received.body["messages"] if message["role"] != "system"]


def test_each_turn_has_the_history_until_new(model):
    model.set_responses(make_text_stream("One."), make_text_stream("Two."), make_text_stream("Three."))
    completed = run_command("chat", stdin_text="first\r\n\n/hlep\nsecond\n/new\n/etc/hosts is gone\n/exit\nunread\n")
    assert (completed.returncode, completed.stdout) == (0, "One.\nTwo.\nThree.\n")
    assert list(map(list_messages, model.received)) == [["first"], ["first", "One.", "second"], ["/etc/hosts is gone"]]


def test_each_turn_is_a_request_of_its_own(model, in_process):
    model.set_responses(PAY, PAY, make_text_stream("Paid."), PAY, make_text_stream("Paid again."))
    in_process("chat", stdin_text="Pay\nPay once more\n")
    assert list_effects() == ["5 to ann"] * 2


def test_questions_confirmations_and_an_approval_from_elsewhere(model, terminal, in_process):
    model.set_responses(
        make_call_stream("ask_user", question="Which account?"),
        make_call_stream("close_account", account="ann"),
        make_text_stream("Closed."),
        make_call_stream("pay", account="bo", amount=900),
        make_text_stream("Paid."),
    )
    output_text = (
        terminal("chat").expect_text("> ").send_keys("Close it\n").expect_text("Which account?\n> ").send_keys("ann\n")
    )
    output_text.expect_text("[y/n] ").send_keys("y\n").expect_text("Closed.\n> ").send_keys("Pay bo\n").expect_text(
        "The run is waiting."
    ).expect_text("> ")
    assert list_effects() == ["closed ann"]
    in_process("approve", re.findall(r"op_\w+", output_text.text)[-1], "--by", "bob", "--app", "")
    assert output_text.send_keys("/resume\n").expect_text("Paid.\n> ").send_keys(CTRL_D).wait_for_exit() == 0
    assert list_effects() == ["closed ann", "900 to bo"]


def test_ctrl_c_stops_a_turn_and_the_next_one_knows_what_was_paid(model, terminal):
    model.set_responses(make_stalled_stream("Thinking"), PAY, make_text_stream("Yes, it is paid."))
    Path("slow").touch()
    output_text = (
        terminal("chat")
        .expect_text("> ")
        .send_keys("Hello\n")
        .expect_text("Thinking")
        .send_keys(CTRL_C)
        .expect_text("Interrupted.\n> ")
    )
    output_text.send_keys("Pay\n").expect_text("The bank is slow.").send_keys(CTRL_C).expect_text("A write is running")
    Path("slow").unlink()
    output_text.expect_text("Interrupted.").expect_text("> ").send_keys("Is it paid?\n").expect_text(
        "Yes, it is paid.\n> "
    )
    assert (output_text.send_keys("/exit\n").wait_for_exit(), list_effects()) == (0, ["5 to ann"])
    asked, record, asked_next = list_messages(model.received[-1])
    assert (asked, asked_next) == ("Pay", "Is it paid?") and '"success"' in record


def test_a_provider_error_costs_one_turn_and_resume_does_not_pay_again(model, in_process):
    model.set_responses(PAY, make_error_response(400), make_text_stream("Paid."))
    completed = in_process("chat", stdin_text="/resume\nPay\n/resume\n")
    assert (completed.exit_code, completed.stdout, list_effects()) == (0, "Paid.\n", ["5 to ann"])
    assert "no run to continue" in completed.stderr and "400" in completed.stderr


def test_several_lines_that_are_pasted_are_one_turn(model, terminal):
    if "libedit" in (pytest.importorskip("readline").__doc__ or ""):
        pytest.skip("libedit cannot tell a paste from typing")
    model.set_responses(make_text_stream("Noted."))
    output_text = terminal("chat").expect_text("> ").send_keys("\x1b[200~Refund it,\rbut only half.\x1b[201~\r")
    assert output_text.expect_text("Noted.\n> ").send_keys(CTRL_D).wait_for_exit() == 0
    assert list(map(list_messages, model.received)) == [["Refund it,\nbut only half."]]


def test_a_run_that_waits_can_be_resumed_after_later_turns_and_those_are_kept(model, terminal, in_process):
    model.set_responses(
        make_call_stream("pay", account="bo", amount=900),
        make_text_stream("Not yet."),
        make_text_stream("Paid."),
        make_text_stream("Welcome."),
    )
    output_text = (
        terminal("chat").expect_text("> ").send_keys("Pay bo\n").expect_text("The run is waiting.").expect_text("> ")
    )
    output_text.send_keys("Well?\n").expect_text("Not yet.\n> ")
    in_process("approve", re.findall(r"op_\w+", output_text.text)[-1], "--by", "bob", "--app", "")
    output_text.send_keys("/resume\n").expect_text("Paid.\n> ").send_keys("Thanks\n").expect_text("Welcome.\n> ")
    assert (output_text.send_keys(CTRL_D).wait_for_exit(), list_effects()) == (0, ["900 to bo"])
    *_, later, record, thanks = list_messages(model.received[-1])
    assert (later, thanks) == ("Not yet.", "Thanks") and '"success"' in record


def test_interrupted_turn_is_not_resumed_after_a_later_turn(model, in_process):
    rest = make_call_stream("pay", account="bo", amount=6)
    model.set_responses(PAY, make_error_response(400), rest, make_text_stream("Paid."), rest, make_text_stream("Paid."))
    completed = in_process("chat", stdin_text="Pay both\nGo on\n/resume\n")
    assert list_effects() == ["5 to ann", "6 to bo"] and "no run to continue" in completed.stderr
