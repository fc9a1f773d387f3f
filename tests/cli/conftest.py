import sys

import pytest
from click.testing import CliRunner

import duly
from duly.cli import main
from tests.cli import payment_app

APP = "import duly\nfrom tests.cli.payment_app import pay\nruntime = duly.Runtime([pay], lease=0.3)\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, pytestconfig):
    """An empty working directory with shop.py in it, for this process and its children."""
    (tmp_path / "shop.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    monkeypatch.delenv("DULY_APP", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("shop", None)


@pytest.fixture
def runtime(ledger, monkeypatch):
    monkeypatch.setenv("DULY_LEDGER", ledger)
    with duly.Runtime([payment_app.pay], ledger=ledger) as runtime:
        yield runtime


@pytest.fixture
def duly_cli():
    """Runs a command in this process. A traceback fails the test."""
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)
