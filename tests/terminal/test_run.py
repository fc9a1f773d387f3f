import json
import re
import signal
from pathlib import Path

import pytest

import duly
from tests.support.provider_server import make_sse_response
from tests.terminal.bank_app import list_effects
from tests.terminal.processes import finish_command, run_command, start_command
from tests.terminal.replies import (
    get_prompt,
    make_call_stream,
    make_error_response,
    make_stalled_stream,
    make_text_stream,
)

CTRL_C, CTRL_D = "\x03", "\x04"
PAY = make_call_stream("pay", account="ann", amount=5)
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1A\r\u202e"


def run_id(text):
    return re.search(r"run_[0-9a-f]+", text)[0]


def statuses(in_process):
    return [json.loads(line)["status"] for line in in_process("ops", "--json").stdout.splitlines()]


def test_the_answer_goes_to_standard_output_and_each_call_to_standard_error(model):
    model.set_responses(make_call_stream("balance", account="ann"), PAY, make_text_stream("It is ", "paid, 安."))
    completed = run_command("run", "-", stdin_text="\ufeffPay 安\r\n")
    assert (completed.returncode, completed.stdout, list_effects()) == (0, "It is paid, 安.\n", ["5 to ann"])
    calls = [line for line in completed.stderr.splitlines() if line.startswith("success")]
    assert calls == ['success  balance(account="ann")', 'success  pay(account="ann", amount=5, card="********")']
    assert get_prompt(model.received[0]).strip() == "Pay 安"


def test_json_is_one_object_and_the_same_request_pays_once(model):
    model.set_responses(PAY, make_text_stream("Paid."))
    first, again = (json.loads(run_command("run", "--json", "--request", "t-7", "Pay").stdout) for _ in range(2))
    assert (first["status"], first["output"], first["outcomes"][0]["status"]) == ("done", "Paid.", "success")
    assert (again["id"], again["output"], list_effects(), len(model.received)) == (
        first["id"],
        "Paid.",
        ["5 to ann"],
        2,
    )


def test_a_request_that_is_used_for_another_prompt_is_refused(model, in_process):
    model.set_responses(PAY, make_text_stream("Paid."))
    in_process("run", "--request", "t-7", "Pay")
    refused = in_process("run", "--request", "t-7", "Pay more")
    assert (refused.exit_code, list_effects()) == (1, ["5 to ann"])
    assert "another prompt" in refused.stderr


def test_the_exit_code_follows_the_ledger_and_not_the_prose(model, in_process):
    model.set_responses(make_call_stream("freeze", account="ann"), make_text_stream("Frozen!"))
    refused = in_process("run", "Freeze")
    assert (refused.exit_code, list_effects()) == (1, [])
    assert "Not offered without --scope audit: freeze." in refused.stderr
    assert "The run is failed.\nfreeze ended as rejected: forbidden." in refused.stderr

    model.set_responses(make_call_stream("freeze", account="ann"), make_text_stream("Frozen!"))
    assert (in_process("run", "--scope", "audit", "Freeze").exit_code, list_effects()) == (0, ["froze ann"])


def test_a_run_that_is_out_of_steps_says_so(model, in_process):
    model.set_responses(make_call_stream("balance", account="ann"))
    stopped = in_process("run", "Look")
    assert (stopped.exit_code, stopped.stdout) == (1, "")
    assert "max_steps" in stopped.stderr


def test_a_typed_output_is_printed_as_json(model, in_process):
    model.set_responses(make_call_stream("final_Person", name="Ann", age=30))
    completed = in_process("run", "--app", "tests.terminal.bank_app:typed", "Who?")
    assert json.loads(completed.stdout) == {"name": "Ann", "age": 30}


def test_a_runtime_gets_the_default_model_and_only_reading_makes_no_ledger(model, in_process):
    model.set_responses(make_call_stream("balance", account="ann"), make_text_stream("12"))
    assert in_process("run", "--app", "tests.terminal.bank_app:runtime", "Look").stdout == "12\n"
    assert list(Path().iterdir()) == []


def test_text_is_shown_while_the_model_is_still_writing(model, terminal):
    model.set_responses(make_stalled_stream("Let me see"))
    output_text = terminal("run", "Hello").expect_text("Let me see").send_keys(CTRL_C)
    assert output_text.wait_for_exit() == 130


def test_control_characters_from_the_model_are_escaped(model, terminal):
    model.set_responses(
        make_call_stream("balance", account=HOSTILE),
        make_call_stream(f"no{HOSTILE}", **{HOSTILE: 1}),
        make_call_stream("ask_user", question=f"{HOSTILE}Which?"),
        make_text_stream(*HOSTILE, "The end."),
    )
    output_text = terminal("run", "Hello").expect_text("Which?\n> ").send_keys("That one\n")
    assert output_text.wait_for_exit() == 0
    assert output_text.text.count(r"\u001b]0;title\u0007\u001b[2J\u009b1A") >= 4
    assert not re.search(r"\x1b\]|\x1b\[2J|[\x07\x9b\u202e]", output_text.raw.decode())


def test_sensitive_argument_is_never_printed(model, terminal, in_process):
    script = (
        make_call_stream("pay", account="ann", amount="x", card="4111"),
        make_call_stream("pay", account="ann", amount=5, card="4111"),
    )
    model.set_responses(
        *script, make_call_stream("close_account", account="ann", pin="pin-90210"), make_text_stream("Done.")
    )
    output_text = terminal("run", "Pay").expect_text("[y/n] ").send_keys("y\n")
    assert (output_text.wait_for_exit(), list_effects()) == (0, ["5 to ann", "closed ann"])
    model.set_responses(*script, make_text_stream("Done."))
    output = re.sub(r"(op|run|req)_\w+", "", output_text.text + in_process("run", "--json", "Pay").output)
    assert "paid ann with ********" in output
    assert "4111" not in output and "pin-90210" not in output


def test_a_question_is_asked_in_the_terminal(model, terminal):
    model.set_responses(make_call_stream("ask_user", question="哪个城市？"), make_text_stream("Sunny."))
    output_text = (
        terminal("run", "帮我查一下天气")
        .expect_text("哪个城市？\n> ")
        .send_keys("\n")
        .expect_text("> ")
        .send_keys("北京\n")
    )
    assert output_text.expect_text("Sunny.").wait_for_exit() == 0
    assert "北京" in model.received[1].body["messages"][-1]["content"]


def test_without_a_terminal_a_question_waits_for_another_process(model, in_process):
    model.set_responses(make_call_stream("ask_user", question="Whom?"), PAY, make_text_stream("Paid."))
    waiting = run_command("run", "Pay", stdin_text="not an answer\n")
    assert (waiting.returncode, waiting.stdout) == (3, "Whom?\n")
    resume = "run", "--resume", run_id(waiting.stderr), "--answer", "ann"
    assert (in_process(*resume, "--principal", "eve").exit_code, list_effects()) == (1, [])
    assert (in_process(*resume).stdout, list_effects()) == ("Paid.\n", ["5 to ann"])


@pytest.mark.parametrize(("keys", "code", "created"), [("YES\n", 0, ["closed ann"]), ("n\n", 1, []), (CTRL_D, 3, [])])
def test_a_write_that_needs_confirming_runs_only_after_a_yes(model, terminal, keys, code, created):
    model.set_responses(make_call_stream("close_account", account="ann"), make_text_stream("Closed."))
    output_text = terminal("run", "Close").send_keys(
        "y\n"
    )  # typed ahead, so no answer to a question that was not yet asked
    output_text.expect_text('Run close_account(account="ann"').expect_text("[y/n] ").send_keys("maybe\n").expect_text(
        "[y/n] "
    )
    assert list_effects() == []
    assert (output_text.send_keys(keys).wait_for_exit(), list_effects()) == (code, created)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_preview_is_shown_once_as_masked_text_before_the_question(model, terminal, in_process, is_resumed):
    model.set_responses(make_call_stream("close_account", account="ann", pin="4321"), make_text_stream("Closed."))
    arguments = ["--resume", run_id(in_process("run", "Close").stderr)] if is_resumed else ["Close"]
    output_text = terminal("run", *arguments).expect_text("[y/n] ")
    assert output_text.text.count("│ The balance of ann is forfeited.") == 1
    assert "│ PIN ********\\u001b[2J" in output_text.text
    assert (output_text.send_keys("y\n").wait_for_exit(), list_effects()) == (0, ["closed ann"])


def test_a_pipe_confirms_nothing_and_a_confirmation_is_no_approval(model, terminal, in_process):
    model.set_responses(make_call_stream("close_account", account="joint"), make_text_stream("Closed."))
    piped = in_process("run", "Close", stdin_text="y\n")
    output_text = terminal("run", "--resume", run_id(piped.stderr)).expect_text("[y/n] ").send_keys("y\n")
    assert (piped.exit_code, output_text.wait_for_exit(), list_effects()) == (3, 3, [])
    in_process("approve", re.search(r"op_\w+", output_text.text)[0], "--by", "bob")
    assert (in_process("run", "--resume", run_id(piped.stderr)).stdout, list_effects()) == (
        "Closed.\n",
        ["closed joint"],
    )


def test_ctrl_c_lets_a_write_finish_and_the_run_goes_on_without_paying_again(model, terminal, in_process):
    model.set_responses(PAY, make_text_stream("Paid."))
    Path("slow").touch()
    output_text = (
        terminal("run", "Pay").expect_text("The bank is slow.").send_keys(CTRL_C).expect_text("A write is running")
    )
    Path("slow").unlink()
    assert output_text.expect_text("success  pay(").wait_for_exit() == 130
    assert (statuses(in_process), len(model.received)) == (["success"], 1)
    assert (in_process("run", "--resume", run_id(output_text.text)).stdout, list_effects()) == ("Paid.\n", ["5 to ann"])


def test_a_second_ctrl_c_leaves_the_write_unknown_and_it_is_not_sent_again(model, terminal, in_process):
    model.set_responses(PAY, PAY, make_text_stream("Paid."))
    Path("slow").touch()
    output_text = (
        terminal("run", "Pay").expect_text("The bank is slow.").send_keys(CTRL_C).expect_text("again").send_keys(CTRL_C)
    )
    assert output_text.expect_text("may have happened").wait_for_exit() == 130
    Path("slow").unlink()
    resumed = in_process("run", "--resume", run_id(output_text.text))
    assert (resumed.exit_code, statuses(in_process), list_effects()) == (1, ["unknown"], ["5 to ann"])
    assert "The run is unsettled." in resumed.stderr


def test_ctrl_c_also_waits_for_a_write_that_was_approved_meanwhile(model, in_process):
    model.set_responses(make_call_stream("pay", account="ann", amount=900), make_text_stream("Paid."))
    waiting = json.loads(in_process("run", "--json", "Pay").stdout)
    in_process("approve", waiting["outcomes"][0]["operation_id"], "--by", "bob", "--app", "")
    assert (waiting["status"], list_effects()) == ("waiting", [])
    Path("slow").touch()
    process = start_command("run", "--resume", waiting["id"])
    assert "The bank is slow.\n" in process.stderr
    process.send_signal(signal.SIGINT)
    assert any("A write is running" in line for line in process.stderr)
    Path("slow").unlink()
    assert (finish_command(process).returncode, statuses(in_process), list_effects()) == (
        130,
        ["success"],
        ["900 to ann"],
    )


def test_after_a_provider_error_the_run_can_be_continued(model, in_process):
    model.set_responses(PAY, make_error_response(400), make_text_stream("Paid."))
    broken = in_process("run", "Pay")
    assert broken.exit_code == 1 and "400" in broken.stderr
    assert (in_process("run", "--resume", run_id(broken.stderr)).stdout, list_effects()) == ("Paid.\n", ["5 to ann"])


@pytest.mark.parametrize(
    ("arguments", "stdin_text", "cause"),
    [
        ([], None, "Give a PROMPT"),
        (["-"], b" \n", "Give a PROMPT"),
        (["-"], "Zoë".encode("cp1252"), "UTF-8"),
        (["-"], "Pay".encode("utf-16-le"), "UTF-8"),
        (["--answer", "ann", "Pay"], None, "--answer needs --resume"),
        (["--resume", "run_1", "Pay"], None, "takes no PROMPT"),
        (["--resume", "run_1", "--answer", ""], None, "--answer is empty"),
        (["--resume", "run_1"], None, "no run"),
        (["--request", "", "Pay"], None, "--request"),
        (["--task-queue", "q", "Pay"], None, "need --temporal"),
        (["--app", "tests.terminal.bank_app:Person", "Pay"], None, "not an Agent"),
    ],
)
def test_usage_error_is_reported_before_any_model_request(model, in_process, arguments, stdin_text, cause):
    refused = in_process("run", *arguments, stdin_text=stdin_text)
    assert refused.exit_code in (1, 2) and cause in refused.stderr
    assert model.received == []


def test_a_finished_run_is_printed_again_with_its_writes(model, in_process):
    model.set_responses(make_call_stream("pay", account="ann", amount=5), make_text_stream("Paid."))
    for _ in range(2):
        completed = in_process("run", "--request", "ticket-7", "Pay")
        assert (completed.stdout, completed.stderr.count("success  pay("), list_effects()) == (
            "Paid.\n",
            1,
            ["5 to ann"],
        )


def test_known_cost_is_printed(model, in_process, monkeypatch):
    monkeypatch.setenv("DULY_MODEL", "openai-chat/gpt-4o-mini")
    choice = {"index": 0, "delta": {"content": "Hi."}, "finish_reason": "stop"}
    chunk = {"choices": [choice], "usage": {"prompt_tokens": 100_000, "completion_tokens": 0}}
    model.set_responses(*[make_sse_response(chunk, "[DONE]")] * 2)
    assert "Cost: $0.015 for 100,000 tokens." in in_process("run", "Hello").stderr
    assert float(json.loads(in_process("run", "--json", "Hello").stdout)["cost"]) == 0.015


def test_worker_without_temporal_resumes_an_approved_run(model, in_process):
    model.set_responses(make_call_stream("pay", account="ann", amount=900))
    [outcome] = json.loads(in_process("run", "--json", "Pay").stdout)["outcomes"]
    model.set_responses({"choices": [{"message": {"content": "Paid."}, "finish_reason": "stop"}]})
    worker = start_command("worker")
    with duly.Runtime() as reviewer:
        reviewer.approve(outcome["operation_id"], duly.Principal("mia", scopes="approve"))
    assert any(line.endswith("which is now done\n") for line in worker.stderr)
    worker.terminate()
    assert (finish_command(worker).returncode, list_effects()) == (0, ["900 to ann"])
