import gc
import importlib.util
import signal

import pytest

from tests.support.postgres import PostgresServer, find_binary_directory
from tests.support.requirements import skip_or_fail

# A run that was started in the background ignores SIGINT, and so would each process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolate_default_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("DULY_LEDGER", str(tmp_path / "default.db"))


@pytest.fixture(autouse=True)
def disable_cloud_metadata(monkeypatch):
    """The cloud libraries' default credential chains would query a metadata address."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


@pytest.fixture(scope="session")
def postgres():
    if not find_binary_directory() or not importlib.util.find_spec("psycopg"):
        skip_or_fail("PostgreSQL's server or psycopg is not installed")
    server = PostgresServer()
    yield server
    gc.collect()  # pools that are still open would log the server's shutdown
    server.remove()


@pytest.fixture(params=["sqlite", "postgres"])
def ledger(request, tmp_path):
    """The location of an empty ledger, once for each database."""
    if request.param == "sqlite":
        return str(tmp_path / "ledger.db")
    return request.getfixturevalue("postgres").create_ledger()
