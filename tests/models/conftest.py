import os

import pytest

from duly.models import Model
from tests.models.helpers import ModelCaller
from tests.support.provider_server import ProviderServer


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch, request):
    """Unset the host's keys, URLs and proxies. The local model's tests keep the proxies, which a download needs."""
    suffixes = (
        "_API_KEY",
        "_BASE_URL",
        "_ENDPOINT",
        "DULY_MODEL",
        "OLLAMA_HOST",
        *(() if "local" in request.path.name else ["_PROXY"]),
    )
    for name in list(os.environ):
        if name.upper().endswith(suffixes):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with ProviderServer() as started_server:
        yield started_server


@pytest.fixture
def model(server):
    return Model("openai/m", base_url=f"{server.url}/v1")


@pytest.fixture
def call_model():
    return ModelCaller()


@pytest.fixture(params=["sync", "async"])
def call_sync_or_async(request):
    return ModelCaller(blocking=request.param == "sync")


@pytest.fixture
def retry_delays(monkeypatch):
    """Record the delays between attempts instead of sleeping."""
    delays = []

    async def record_delay(io, seconds):
        delays.append(seconds)

    monkeypatch.setattr("duly.concurrency.BlockingBackend.sleep", record_delay)
    monkeypatch.setattr("duly.concurrency.AsyncioBackend.sleep", record_delay)
    return delays
