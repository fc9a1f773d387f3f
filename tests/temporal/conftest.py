import os

import pytest

from tests.support.requirements import skip_or_fail
from tests.temporal import server
from tests.temporal.deployment import Deployment


@pytest.fixture(scope="package", autouse=True)
def isolate_temporal_settings():
    """Ignore the developer's own settings, and detect a failed workflow sooner."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
            patch.delenv(name)
        patch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
        patch.setattr("duly.temporal.client.WORKFLOW_CHECK_SECONDS", 0.3)
        yield


@pytest.fixture(scope="session")
def temporal():
    if not server.find_binary():
        skip_or_fail("Temporal's CLI is not installed: run .ci/temporal")
    temporal_server = server.Server()
    yield temporal_server
    temporal_server.stop()


@pytest.fixture
def deployment(temporal, postgres, tmp_path):
    """A fleet with no worker yet."""
    deployment = Deployment(temporal.address, postgres.create_ledger(), tmp_path)
    yield deployment
    deployment.close()


@pytest.fixture(scope="session")
def shared_deployment(temporal, postgres, tmp_path_factory):
    """A fleet that tests share. Its one worker executes one run at a time."""
    deployment = Deployment(
        temporal.address, postgres.create_ledger(), tmp_path_factory.mktemp("shared_deployment"), lease=10
    )
    deployment.start_worker("--concurrency", "1", "--reconcile-every", "1s")
    yield deployment
    deployment.close()
