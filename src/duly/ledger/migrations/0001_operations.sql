-- `record` is the whole operation as JSON. The other columns repeat what queries select by.
CREATE TABLE duly_operations (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    request TEXT NOT NULL,
    action TEXT NOT NULL,
    state TEXT NOT NULL,
    version INTEGER NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    due_at DOUBLE PRECISION,
    pruned INTEGER NOT NULL,
    record TEXT NOT NULL
);
-- Most operations succeed, and each page of an index that they enter is one more to sync.
CREATE INDEX duly_operations_by_state ON duly_operations (state, id) WHERE state <> 'success';

CREATE TABLE duly_events (
    operation_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    event TEXT NOT NULL,
    state TEXT NOT NULL,
    actor TEXT NOT NULL,
    codes TEXT NOT NULL,
    PRIMARY KEY (operation_id, version)
) WITHOUT ROWID;

-- A mark is a hashed name, such as "this call id" or "the last write to this resource", that leads to an operation.
CREATE TABLE duly_marks (
    name TEXT PRIMARY KEY,
    operation_id TEXT NOT NULL
) WITHOUT ROWID;

-- What limits count. `total` runs over a counter's whole life, so a window's sum is a difference of two rows.
-- Amounts are text, since SQLite has no exact decimals.
CREATE TABLE duly_charges (
    counter TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    operation_id TEXT NOT NULL,
    amount TEXT NOT NULL,
    total TEXT NOT NULL,
    expires_at DOUBLE PRECISION,
    PRIMARY KEY (counter, at)
) WITHOUT ROWID;

CREATE TABLE duly_batches (
    id TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    request TEXT NOT NULL,
    state TEXT NOT NULL,
    owed INTEGER NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX duly_batches_by_request ON duly_batches (fingerprint, request);
CREATE INDEX duly_batches_owed ON duly_batches (fingerprint) WHERE owed = 1;
CREATE INDEX duly_batches_open ON duly_batches (id) WHERE state <> 'done';

-- The last transaction of each PostgreSQL connection.
CREATE TABLE duly_receipts (
    connection TEXT PRIMARY KEY,
    token TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL
);
