import pytest

from tests.adapters.payments import UnreliablePaymentService
from tests.support.frameworks import collect_framework_resources  # noqa: F401


@pytest.fixture(autouse=True)
def disable_network_features(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # the first that LangSmith looks at


@pytest.fixture
def payment_service():
    return UnreliablePaymentService()
