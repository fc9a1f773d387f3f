import os
from pathlib import Path

import pytest

from tests.mcp.harness import ShopServer
from tests.support.requirements import skip_or_fail


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def shorten_recovery_intervals(monkeypatch):
    monkeypatch.setattr("duly.mcp.server.service.POLL_INTERVAL_SECONDS", 0.05)


@pytest.fixture
def shop(tmp_path):
    return ShopServer(tmp_path / "shop")


@pytest.fixture(scope="session")
def reference_directory():
    """The directory of the reference servers, the TypeScript client and the conformance suite."""
    directory = Path(os.environ.get("DULY_MCP_TOOLS") or Path.home() / ".cache/duly/mcp")
    if not (directory / "installed").exists():
        skip_or_fail("the reference MCP servers are not installed: run .ci/mcp")
    return directory
