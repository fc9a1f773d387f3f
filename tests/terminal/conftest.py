import sys
from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner

from duly.cli import main
from tests.support.provider_server import ProviderServer
from tests.terminal.processes import Terminal


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch, pytestconfig):
    """The model of every command that a test starts, in an empty working directory."""
    with ProviderServer() as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("DULY_MODEL", "openai/stub")
        monkeypatch.setenv("DULY_APP", "tests.terminal.bank_app:agent")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "path", list(sys.path))
        yield server


@pytest.fixture
def terminal():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(Terminal(*arguments)))


@pytest.fixture
def in_process():
    """For the many small cases that need no signal, pipe or terminal. A traceback fails the test."""
    return lambda *arguments, stdin_text=None: CliRunner().invoke(
        main, arguments, input=stdin_text, catch_exceptions=False
    )
