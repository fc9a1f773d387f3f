"""Direct access to a ledger, for tests below the runtime."""

import pytest

from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger import operations
from duly.ledger.operations import Operation

# These tests fork on purpose while duly's threads are running, as a preforking web server does.
allow_fork_with_threads = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")


def read_ledger(ledger, callback):
    return run_sync(ledger.read(BLOCKING_IO, callback))


def write_ledger(ledger, callback):
    return run_sync(ledger.write(BLOCKING_IO, callback))


def execute_sql(transaction, sql):
    return transaction._connection.execute(sql).fetchall()


def insert_operation(operation_id, transaction):
    operation = Operation(id=operation_id, tenant="t", principal="p", request="r", action="pay", digests=(), key="k")
    return operations.apply_transition(transaction, operation, "queue").id


def list_operation_ids(ledger):
    return [
        id
        for (id,) in read_ledger(ledger, lambda each: execute_sql(each, "SELECT id FROM duly_operations ORDER BY id"))
    ]
