-- A Fenwick tree, for each counter, of the amounts of charges that were released. See limits.py.
CREATE TABLE duly_released_amounts (
    counter TEXT NOT NULL,
    node BIGINT NOT NULL,
    amount TEXT NOT NULL,
    PRIMARY KEY (counter, node)
) WITHOUT ROWID;

-- Up to format 5 a counter was named from unnormalised values. The charges of each `alias` count towards `counter`.
CREATE TABLE duly_counter_aliases (
    counter TEXT NOT NULL,
    alias TEXT NOT NULL,
    PRIMARY KEY (counter, alias)
) WITHOUT ROWID;

-- A PostgreSQL index entry holds at most 2,704 bytes. A tenant and a principal can have 2,000 each.
DROP INDEX duly_operations_unusual_by_principal;
CREATE INDEX duly_operations_unusual_by_principal
ON duly_operations (tenant, substr(principal, 1, 100), state, created_at, id)
WHERE state <> 'running' AND state <> 'success';

-- One row: the number of operations pruned so far. A reader that caches counts learns of deleted rows from it.
CREATE TABLE duly_prune_count (operation_count BIGINT NOT NULL);
INSERT INTO duly_prune_count (operation_count) VALUES (0);

-- A backend's report that arrived before any write had returned its reference. `tenant` is empty if none was given.
CREATE TABLE duly_early_reports (
    reference_key TEXT NOT NULL,
    tenant TEXT NOT NULL,
    applied INTEGER NOT NULL,
    evidence TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (reference_key, tenant)
);

-- The decision log. `series` is a hash of the five columns after it and `observed`. See decisions.py.
CREATE TABLE duly_decisions (
    id TEXT PRIMARY KEY,
    series TEXT NOT NULL,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    action TEXT NOT NULL,
    code TEXT NOT NULL,
    verdict TEXT NOT NULL,
    observed INTEGER NOT NULL,
    call_count BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX duly_decisions_by_series ON duly_decisions (series, id);
CREATE INDEX duly_decisions_by_tenant ON duly_decisions (tenant, observed, id);

-- The pauses in force, and every change to them. An empty `tool` or `tenant` means all.
CREATE TABLE duly_pauses (
    tool TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    reason TEXT NOT NULL
);
CREATE TABLE duly_pause_events (
    number BIGINT PRIMARY KEY,
    at DOUBLE PRECISION NOT NULL,
    event TEXT NOT NULL,
    tool TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    reason TEXT NOT NULL
);

-- The last attempt to notify `receiver` of the operation's event `version`: 'sending', 'failed' or 'accepted'.
-- `due_at` is when the sender's lease expires, or when to retry.
CREATE TABLE duly_notifications (
    operation_id TEXT NOT NULL,
    receiver TEXT NOT NULL,
    version INTEGER NOT NULL,
    state TEXT NOT NULL,
    attempt_count INTEGER NOT NULL,
    due_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (operation_id, receiver)
) WITHOUT ROWID;

-- A conversation. The turn that is running is its `holder`, until `held_until`. `context` is a JSON list of messages
-- that replaces, for the model, those up to `context_position`.
CREATE TABLE duly_conversations (
    id TEXT PRIMARY KEY,
    updated_at DOUBLE PRECISION NOT NULL,
    holder TEXT NOT NULL,
    held_until DOUBLE PRECISION NOT NULL,
    context_position INTEGER NOT NULL,
    context TEXT NOT NULL
);

CREATE TABLE duly_conversation_messages (
    conversation_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    message TEXT NOT NULL,
    PRIMARY KEY (conversation_id, position)
);

-- A run waits for this pending operation. It resumes with `scopes`, a JSON list, or if NULL with the operation's.
CREATE TABLE duly_run_waits (
    run_id TEXT NOT NULL,
    operation_id TEXT NOT NULL,
    scopes TEXT,
    PRIMARY KEY (run_id, operation_id)
) WITHOUT ROWID;
INSERT INTO duly_run_waits (run_id, operation_id)
SELECT r.id, o.id FROM duly_operations o JOIN duly_runs r USING (tenant, principal, request)
WHERE o.state <> 'success' AND o.state IN ('pending', 'approved') AND r.state IN ('asking', 'waiting');

-- The `similarity_key` of a running operation, so that a new write skips those that it cannot repeat without decoding.
ALTER TABLE duly_operations ADD COLUMN running_key TEXT NOT NULL DEFAULT '';
