"""A usage error on the command line gets one clear line, and changes nothing."""

import sqlite3
import subprocess
import sys

import pytest

import duly
from duly.cli import main
from tests.cli.payment_app import list_payments, make_pay_call, pay

LEDGER_COMMANDS = [
    ["ops"],
    ["show", "op_1"],
    ["approve", "op_1"],
    ["deny", "op_1"],
    ["resolve", "op_1", "--applied"],
    ["reconcile"],
    ["reconcile", "--app", "shop:runtime"],
    ["export"],
    ["prune", "--older-than", "1d"],
]


def get_error_line(result):
    assert result.exit_code != 0
    return result.stderr.splitlines()[-1]


def create_pending_write(ledger):
    with duly.Runtime([pay], ledger=ledger) as runtime:
        return runtime.execute(make_pay_call("a", 899), request="r1").operation_id


@pytest.mark.parametrize("arguments", LEDGER_COMMANDS, ids=" ".join)
def test_mistyped_ledger_is_reported_and_not_created(duly_cli, working_directory, arguments):
    assert f"no ledger at {working_directory / 'dully.db'}" in get_error_line(
        duly_cli(*arguments, "--ledger", "dully.db")
    )
    assert not list(working_directory.glob("*.db*"))


def test_foreign_database_is_not_modified(duly_cli, working_directory):
    sqlite3.connect("shop.db").executescript("CREATE TABLE orders (id)").connection.close()
    before = (working_directory / "shop.db").read_bytes()

    assert "no ledger" in get_error_line(duly_cli("prune", "--older-than", "1d", "--ledger", "shop.db"))
    assert (working_directory / "shop.db").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ops", "--ledger", "shop.py"], "not a database"),
        (["ops", "--ledger", "sqlite:///duly.db"], "postgresql://"),
        (["ops", "--app", "shop"], "module:name"),
        (["ops", "--app", "shop.py:runtime"], "shop:runtime"),
        (["ops", "--app", "shoop:runtime"], "no module shoop"),
        (["ops", "--app", "shop:runtim"], "has no `runtim`"),
        (["ops", "--app", "shop:pay"], "not a Runtime or an Agent"),
        (["show", "op_1", "--ledger", "real.db"], "no operation 'op_1'"),
        (["export", "--ledger", "real.db", "--output", "nowhere/out.csv"], "nowhere/out.csv"),
    ],
)
def test_the_cause_is_named(duly_cli, arguments, cause):
    create_pending_write("real.db")

    assert cause in get_error_line(duly_cli(*arguments))


def test_an_app_without_a_ledger_takes_the_one_named(duly_cli):
    duly_cli("approve", create_pending_write("real.db"), "--app", "shop:runtime", "--ledger", "real.db")

    assert list_payments() == ["899"]


def test_an_app_is_not_silently_run_on_another_ledger_than_the_one_named(duly_cli, working_directory):
    operation = create_pending_write("real.db")
    (working_directory / "shop.py").write_text("import duly\nruntime = duly.Runtime(ledger='own.db')")

    assert "own.db" in get_error_line(duly_cli("approve", operation, "--app", "shop:runtime", "--ledger", "real.db"))


def test_a_bug_in_the_application_keeps_its_traceback(duly_cli, working_directory):
    (working_directory / "shop.py").write_text("import no_such_library")

    with pytest.raises(ModuleNotFoundError, match="no_such_library"):
        duly_cli("ops", "--app", "shop:runtime")


def test_a_missing_extra_names_the_command_that_installs_it():
    script = "import sys; sys.modules['psycopg'] = None; from duly.cli import main; main()"

    process = subprocess.run([sys.executable, "-c", script, "ops", "--ledger", "postgresql:///x"], capture_output=True)

    [line] = process.stderr.splitlines()
    assert b'pip install "duly[postgres]"' in line


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_help_text_has_an_example(duly_cli, name):
    _, _, after_usage = duly_cli(name, "--help").stdout.partition("\n")

    assert f"duly {name}" in after_usage


def test_help_loads_nothing_heavy():
    script = "import sys; from duly.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert not {"pydantic", "rich", "asyncio", "urllib3", "sqlite3"} & set(loaded.splitlines()[-1].split())


@pytest.mark.parametrize("app", ["shoop:runtime", "shop:runtim", "shop:pay"])
def test_wrong_app_is_a_usage_error(duly_cli, app):
    assert duly_cli("ops", "--app", app).exit_code == 2
