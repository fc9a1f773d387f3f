import pytest

from tests.agent.harness import Harness


@pytest.fixture
def harness(tmp_path):
    harness = Harness(tmp_path)
    yield harness
    harness.runtime.close()


@pytest.fixture
def make_harness(tmp_path, ledger):
    """Return a factory of harnesses that share only the ledger and the payments, as separate processes would."""
    harnesses = []

    def create_harness(**options):
        harnesses.append(Harness(tmp_path, ledger, **options))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:
        harness.runtime.close()
