from contextlib import closing

import pytest

from tests.ledger.pgbouncer import PgBouncer
from tests.proof.fixtures import bank, clock, open_at, open_runtime  # noqa: F401


@pytest.fixture
def pgbouncer(postgres):
    with closing(PgBouncer(postgres)) as pooler:
        yield pooler
