"""An application has one default ledger, whatever directory it is started from."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import duly
from duly.ledger import Ledger
from tests.support.bank import make_pay_call

PRINT_PATH = "from duly.ledger import Ledger\nprint(Ledger().path)\n"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch, isolate_default_ledger):
    """A directory with `app/jobs/` and `elsewhere/`. The working directory is `elsewhere/`."""
    monkeypatch.delenv("DULY_LEDGER")
    for name in ("app/jobs", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path


@pytest.fixture
def main_script(root, monkeypatch):
    """Make `app/jobs/main.py` this process's main script."""
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(root / "app/jobs/main.py"), raising=False)
    monkeypatch.delitem(sys.modules, "__mp_main__", raising=False)


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, **options).stdout


def test_script_started_from_two_directories_writes_once(root):
    script = root / "app/jobs/main.py"
    script.write_text(
        "import duly\n"
        "@duly.write\n"
        "def refund(order: str):\n"
        "    print('refunded', order)\n"
        "duly.Runtime([refund]).execute(duly.Proposal('refund', {'order': 'A'}), request='ticket')\n"
    )

    assert [run_python(script, cwd=root / name) for name in ("elsewhere", "app")] == ["refunded A\n", ""]
    assert list(root.rglob("*.db")) == [root / "app/jobs/duly.db"]


@pytest.mark.parametrize("marker", ["pyproject.toml", ".git"])
def test_ledger_is_in_the_nearest_project_root(root, main_script, marker):
    (root / ".git").mkdir()
    (root / "app" / marker).touch()

    assert Ledger().path == root / "app/duly.db"


def test_installed_program_starts_from_the_working_directory(root, monkeypatch):
    (root / "app/pyproject.toml").touch()
    monkeypatch.chdir(root / "app/jobs")
    installed_scripts = [Path(sys.executable).with_name("some-server"), pytest.__file__, duly.__file__, os.__file__]

    for script in [*installed_scripts, "<stdin>", None]:
        monkeypatch.setattr(sys.modules["__main__"], "__file__", script and str(script), raising=False)
        assert Ledger().path == root / "app/duly.db", script


def test_spawned_child_uses_the_ledger_of_its_parent(root):
    script = root / "app/jobs/main.py"
    script.write_text(
        f"{PRINT_PATH}import multiprocessing\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process().start()\n"
    )

    assert run_python(script).splitlines() == [str(root / "app/jobs/duly.db")] * 2


def test_ledger_only_in_the_working_directory_is_used(root, main_script):
    Path("duly.db").touch()

    assert Ledger().path == root / "elsewhere/duly.db"


def test_two_default_ledgers_are_an_error_that_names_both(root, main_script):
    paths = [root / "app/jobs/duly.db", root / "elsewhere/duly.db"]
    for path in paths:
        path.touch()

    with pytest.raises(duly.LedgerError, match=f"{paths[0]} and {paths[1]}.*DULY_LEDGER"):
        duly.Runtime()

    paths[1].unlink()
    paths[1].symlink_to(paths[0])
    assert Ledger().path == paths[0]


def test_changing_directory_does_not_start_a_second_ledger(root, open_at, bank, monkeypatch):
    runtime = open_at("relative.db")
    runtime.execute(make_pay_call(), request="r1")
    runtime.close()
    monkeypatch.chdir(root / "app")

    runtime.execute(make_pay_call(), request="r1")

    assert (bank.paid(), list(root.rglob("*.db"))) == ([100], [root / "elsewhere/relative.db"])
