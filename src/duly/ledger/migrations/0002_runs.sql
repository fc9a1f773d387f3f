-- An agent's run. `version` counts its entries. Whoever is carrying it on is its `holder`, until `held_until`.
CREATE TABLE duly_runs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    request TEXT NOT NULL,
    agent TEXT NOT NULL,
    state TEXT NOT NULL,
    version INTEGER NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    holder TEXT NOT NULL,
    held_until DOUBLE PRECISION NOT NULL
);
CREATE INDEX duly_runs_by_state ON duly_runs (state, id);

-- An entry holds only the messages since the one before, so that storing a step does not cost more as a run grows.
CREATE TABLE duly_run_entries (
    run_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (run_id, version)
);
