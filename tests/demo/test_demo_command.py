"""`duly demo`, as a user runs it."""

import importlib.util
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

import duly
from duly.cli import main
from duly.cli.commands.demo import run_demo
from duly.demo import backend
from duly.demo.scenarios import make_custom_scenario
from duly.testing import ScriptedModel
from tests.models.helpers import SMALL_MODEL
from tests.support.requirements import skip_or_fail


@pytest.fixture
def demo(tmp_path):
    """Runs the command in the empty directory `work`, with `scratch` for its temporary files."""
    for name in ("work", "scratch"):
        (tmp_path / name).mkdir()

    def run(*arguments, before="", **variables):
        program = [sys.executable, "-c", f"import sys\n{before}\nfrom duly.cli import main; main()", "demo", *arguments]
        env = os.environ | {"TMPDIR": str(tmp_path / "scratch"), "COLUMNS": "110", "DULY_MODEL": ""} | variables
        return subprocess.run(program, cwd=tmp_path / "work", env=env, capture_output=True, encoding="utf-8")

    return run


def list_refunds(directory):
    with closing(sqlite3.connect(directory / "shop.db")) as store:
        return store.execute("SELECT order_id, cents FROM refunds ORDER BY id").fetchall()


def test_scripted_demo_pays_each_refund_once_and_is_labelled_scripted(demo, tmp_path):
    process = demo("--scripted", "--keep", "kept")

    assert (process.returncode, process.stderr) == (0, "")
    assert list_refunds(tmp_path / "work/kept") == [("order_1024", 19900), ("order_3072", 89900), ("order_4096", 12000)]
    expected = [
        "fixed replies",
        "evidence",
        "not_your_order",
        "exceeds_payment",
        "approval_required",
        "preview Pay 899.00",
        "unknown",
        "replay",
        "untrusted_account",
        "declines",
    ]
    assert re.search("(?s)" + ".*".join(expected), process.stdout)
    assert demo("--scripted", "--keep", "kept").returncode == 2


def test_demo_leaves_no_files_and_ignores_the_default_ledger(demo, tmp_path):
    assert demo("--scripted", DULY_LEDGER="mine.db").returncode == 0

    assert sorted(path.name for path in tmp_path.rglob("*")) == ["scratch", "work"]


def test_demo_runs_in_a_locale_without_unicode(demo):
    process = demo("--scripted", PYTHONIOENCODING="ascii")

    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"before": "sys.modules['mistralrs'] = None"}, 'pip install "duly[local]"'),
        ({"DULY_MODEL": "gpt"}, "provider/name"),
    ],
)
def test_without_a_model_it_says_why_and_names_scripted(demo, setting, cause):
    process = demo(**setting)

    assert process.returncode == 1
    assert cause in process.stderr
    assert "--scripted" in process.stderr
    assert "Traceback" not in process.stderr


def test_missing_console_extra_is_reported_before_the_demo(demo):
    process = demo("--scripted", "--console", before="sys.modules['uvicorn'] = None")

    assert (process.returncode, process.stdout) == (1, "")
    assert 'pip install "duly[console]"' in process.stderr


def test_what_a_model_writes_is_shown_as_text(capsys):
    text = "[red]\x1b[2J\u202e:smile:"
    model = ScriptedModel([duly.Proposal(text, {text: text}), f"{text}\n   duly  success"])

    run_demo([make_custom_scenario("Hello")], model, "a test's", None, console=False)

    output = capsys.readouterr().out
    assert "[red]\\u001b[2J\\u202e:smile:" in output
    assert all(line.isprintable() and not line.startswith("   duly  success") for line in output.split("\n"))


def test_database_that_differs_from_the_ledger_fails_the_demo(monkeypatch):
    unrecorded = "INSERT INTO refunds VALUES (NULL, 'by hand', 'order_2048', 100);"
    monkeypatch.setattr(backend, "SEED_SQL", backend.SEED_SQL + unrecorded)

    process = CliRunner().invoke(main, ["demo", "--scripted"])

    assert (process.exit_code, "differ" in process.stderr) == (1, True)


def test_a_real_model_turns_a_message_of_your_own_into_one_refund(demo, tmp_path):
    if not importlib.util.find_spec("mistralrs"):
        skip_or_fail("the `local` extra is not installed")

    message = "Refund 50 CNY for order_1024, the lid is chipped."
    process = demo(message, "--keep", "kept", DULY_MODEL=f"local/{SMALL_MODEL}")

    if "could not be downloaded" in process.stderr:
        skip_or_fail(process.stderr)
    assert process.returncode == 0, process.stderr
    assert list_refunds(tmp_path / "work/kept") == [("order_1024", 5000)], process.stdout
