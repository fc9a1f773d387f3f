"""`duly console` and `duly demo --console` as real processes."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

from duly.cli import main
from tests.support.polling import wait_until

APP = """
import os, pathlib, duly

@duly.write
def pay(amount: int) -> None:
    "Pay."
    with pathlib.Path("paid").open("a") as file:
        print(amount, file=file)
    if amount == 13:
        os._exit(1)

pay.approval(lambda amount: amount > 500)
runtime = duly.Runtime([pay], ledger="shop.db", lease=0.2)

if __name__ == "__main__":
    for amount in (899, 13):
        runtime.execute(duly.Proposal("pay", {"amount": amount}), request="r1")
"""


@pytest.fixture
def start_command(tmp_path, stack, make_client):
    """Return a function that starts a command, and returns its process, a client and its sign-in URL."""

    def start_command(*arguments, **options):
        command = [sys.executable, "-m", "duly", *arguments]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        url = next(line.strip() for line in process.stdout if "/sign-in" in line)
        return process, make_client(url.partition("/sign-in")[0]), url

    return start_command


def test_console_with_app_runs_approvals_and_detects_an_expired_lease(tmp_path, start_command):
    (tmp_path / "shop.py").write_text(APP)
    process, client, url = start_command("console", "--app", "shop:runtime", "--by", "erin")
    assert url.startswith("http://127.0.0.1:")
    assert client.get_page().status == 401
    assert "Nothing is waiting" in client.get_page(url).text

    subprocess.run([sys.executable, "shop.py"], cwd=tmp_path)
    wait_until(lambda: "It was not applied" in client.get_page().text, interval=0.1)
    client.get_page().submit_form("applied")

    assert "Approved by erin" in client.get_page().submit_form("approve").text
    assert (tmp_path / "paid").read_text().split() == ["13", "899"]
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


@pytest.mark.parametrize("options", [[], ["--verbose"]])
def test_tool_exception_message_is_logged_only_with_verbose(tmp_path, start_command, options):
    (tmp_path / "shop.py").write_text(APP.replace("amount == 13:", "int('jammed'):"))
    subprocess.run([sys.executable, "shop.py"], cwd=tmp_path, capture_output=True)
    process, client, url = start_command("console", "--app", "shop:runtime", *options, stderr=subprocess.PIPE)
    client.get_page(url).submit_form("not-applied")
    client.get_page().submit_form("approve")
    process.send_signal(signal.SIGINT)

    log = process.stderr.read()
    assert ("ValueError" in log, "jammed" in log) == (True, bool(options))


def test_demo_leaves_a_pending_refund_that_approval_pays(tmp_path, start_command):
    process, client, url = start_command("demo", "--scripted", "--console", "--keep", "shop")

    def list_refunds():
        with closing(sqlite3.connect(tmp_path / "shop/shop.db")) as connection:
            return connection.execute("SELECT cents FROM refunds WHERE order_id = 'order_3072'").fetchall()

    inbox = client.get_page(url)
    assert (len(inbox.operation_ids), "amount 899 currency CNY" in inbox.text, list_refunds()) == (1, True, [])
    inbox.submit_form("approve")
    assert list_refunds() == [(89900,)]

    process.send_signal(signal.SIGINT)
    assert "899 success, verified" in process.stdout.read()
    assert process.wait(30) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--host", "0.0.0.0"], "--auth FILE"),
        (["--ledger", "missing.db"], "There is no ledger"),
        (["--auth", "team.toml"], "No credentials are configured"),
        (["--auth", "team.toml", "--by", "erin"], "Leave out --by"),
    ],
)
def test_invalid_options_exit_with_an_error(tmp_path, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team.toml").write_text("[auth]\n")

    result = CliRunner().invoke(main, ["console", *arguments])

    assert result.exit_code != 0
    assert expected_message in result.output
