"""Each program in examples/ runs, does what it says, leaves nothing behind and passes `duly lint`."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import duly
from duly.cli.commands.diagnostics import lint_command as lint
from tests.support.frameworks import collect_framework_resources  # noqa: F401
from tests.support.provider_server import ProviderServer

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = sorted(path.stem for path in EXAMPLES.glob("*.py"))


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """No key and no settings, in a working directory that must stay empty."""
    for variable in list(os.environ):
        if re.match(r"DULY_|OPENAI_|.*_API_KEY", variable):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.chdir(tmp_path)
    yield
    assert list(tmp_path.iterdir()) == []


def run(name):
    """Run an example as a program, and give its variables."""
    variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "directory" not in variables or not Path(variables["directory"].name).exists()
    return variables


@pytest.fixture
def scripted(capsys):
    def run_scripted(name):
        variables = run(name)
        first, *lines = capsys.readouterr().out.splitlines()
        assert first.startswith("Model: scripted")
        return variables, lines

    return run_scripted


def test_extraction_sends_back_a_wrong_currency_and_an_invented_quotation(scripted):
    _, (*feedback, claim) = scripted("extraction")
    assert [line.split(": ")[1] for line in feedback] == ["unsupported_currency", "invalid_evidence"]
    assert json.loads(claim.removeprefix("Claim: ")) == {
        "order_id": "order_1024",
        "amount": "199.9",
        "currency": "CNY",
        "evidence": "arrived with a cracked shade",
    }


def test_the_weather_question_waits_for_a_city_and_resumes(scripted):
    variables, lines = scripted("weather")
    assert [line.partition(":")[0] for line in lines] == ["User", "Agent (waiting)", "User", "Agent (done)"]
    results = [json.loads(message.text) for message in variables["model"].requests[-1].messages[2::2]]
    assert (results[0]["answer"], results[1]["value"]) == ("上海", {"sky": "小雨", "celsius": 9})


def test_the_support_desk_pays_once_after_the_approval_and_hands_back(scripted):
    variables, lines = scripted("support_desk")
    assert (list(variables["refunds"].values()), variables["orders"]["order_1024"].refundable) == ([899], 0)
    assert "  refund_order of 899: pending" in lines
    assert [line.split()[0] for line in lines if "(done)" in line] == ["refunds", "triage"]


def test_the_trip_keeps_no_flight_without_a_room(scripted):
    variables, lines = scripted("trip")
    assert list(variables["flights"].values()) == list(variables["rooms"].values()) == ["Bergen"]
    assert "  book_flight: failure (compensated)" in lines


def test_the_adapter_pays_once_for_two_calls(scripted):
    variables, lines = scripted("adapter")
    assert [str(amount) for _, amount in variables["payments"]] == ["199.9"]
    assert ['"replayed":true' in line for line in lines if "is told" in line] == [False, True]


@pytest.mark.parametrize("name", NAMES)
def test_an_example_asks_the_model_that_duly_model_names(name, monkeypatch, capsys):
    values = {
        "extraction": '{"order_id": "order_1024", "amount": 7, "currency": "CNY", "evidence": "cracked shade"}',
        "trip": '{"city": "Bergen", "day": "2027-05-17"}',
    }
    output = {"extraction": '"amount":"7"', "trip": "Rooms held: Bergen Bergen"}
    message = {"role": "assistant", "content": values.get(name, "From the server.")}
    choice = {"index": 0, "finish_reason": "stop", "message": message}
    with ProviderServer() as server:
        server.set_responses(
            {"id": "1", "object": "chat.completion", "created": 1, "model": "small", "choices": [choice]}
        )
        monkeypatch.setenv("DULY_MODEL", "openai-chat/small")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        run(name)
    printed = capsys.readouterr().out
    assert {received.body["model"] for received in server.received} == {"small"}
    assert printed.startswith("Model: openai-chat/small\n")
    assert output.get(name, "From the server.") in printed


@pytest.mark.parametrize("name", NAMES)
def test_an_examples_tools_pass_the_audit(name, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    result = CliRunner().invoke(lint, ["--app", f"{name}:runtime"])
    module = sys.modules.pop(name)
    declared = [value for value in vars(module).values() if isinstance(value, duly.Tool)]
    if declared:
        module.directory.cleanup()
        assert (result.exit_code, result.output) == (0, f"Tools audited: {len(declared)}. Findings: 0.\n")
    else:
        assert name == "extraction"  # it has no tools


def test_an_example_runs_in_a_process_of_its_own_and_warns_of_nothing():
    process = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLES / "support_desk.py"], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr, process.stdout.splitlines()[-1]) == (0, "", "Refunds paid: 899")


def test_the_readme_lists_every_example():
    assert sorted(set(re.findall(r"\]\((\w+)\.py\)", (EXAMPLES / "README.md").read_text("utf-8")))) == NAMES
