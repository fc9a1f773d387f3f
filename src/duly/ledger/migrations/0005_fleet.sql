-- A run that was handed to a fleet. Callers have `asked` for it to be carried on so many times, and workers have
-- `served` that many. `error` says why the last worker gave up, if it did.
CREATE TABLE duly_fleet_runs (
    id TEXT PRIMARY KEY REFERENCES duly_runs (id) ON DELETE CASCADE,
    scopes TEXT NOT NULL,
    asked INTEGER NOT NULL,
    served INTEGER NOT NULL,
    error TEXT
);

-- A waiting workflow is to be woken when `subject`, an operation or the run itself, has moved past `version`.
-- The workers of its task `queue` do that.
CREATE TABLE duly_fleet_waits (
    run_id TEXT NOT NULL REFERENCES duly_runs (id) ON DELETE CASCADE,
    subject TEXT NOT NULL,
    queue TEXT NOT NULL,
    version INTEGER NOT NULL,
    PRIMARY KEY (run_id, subject)
);
