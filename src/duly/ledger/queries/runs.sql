-- name: get_run
SELECT id, tenant, principal, request, agent, state, version, created_at, updated_at, held_until
FROM duly_runs WHERE id = :id

-- name: list_runs
SELECT id, tenant, principal, request, agent, state, version, created_at, updated_at, held_until
FROM duly_runs
WHERE state = :state AND id > :after AND tenant = coalesce(:tenant, tenant)
ORDER BY id LIMIT :count

-- name: list_run_entries
SELECT entry FROM duly_run_entries WHERE run_id = :id AND version <= :version ORDER BY version

-- name: insert_run
INSERT INTO duly_runs (id, tenant, principal, request, agent, state, version, created_at, updated_at, holder, held_until)
VALUES (:id, :tenant, :principal, :request, :agent, 'running', 0, :now, :now, :holder, 0)
ON CONFLICT (id) DO NOTHING

-- name: acquire_run_lease
UPDATE duly_runs SET holder = :holder, held_until = :until WHERE id = :id AND version = :version AND held_until < :now

-- name: update_run_lease
-- A released lease stays released, even if a renewal was already in flight.
UPDATE duly_runs SET held_until = :until WHERE id = :id AND holder = :holder AND held_until > 0

-- name: advance_run
UPDATE duly_runs SET state = :state, version = version + 1, updated_at = :now, held_until = :until
WHERE id = :id AND holder = :holder AND version = :version

-- name: insert_run_entry
INSERT INTO duly_run_entries (run_id, version, entry) VALUES (:id, :version, :entry)

-- name: old_runs
SELECT id FROM duly_runs WHERE state IN ('answered', 'stopped') AND updated_at < :cutoff LIMIT :count

-- name: drop_run_entries
DELETE FROM duly_run_entries WHERE run_id = ANY(:ids)

-- name: drop_runs
DELETE FROM duly_runs WHERE id = ANY(:ids)

-- name: request_fleet_execution
INSERT INTO duly_fleet_runs (id, scopes, asked, served) VALUES (:id, :scopes, 1, 0)
ON CONFLICT (id) DO UPDATE SET scopes = excluded.scopes, asked = duly_fleet_runs.asked + 1
RETURNING asked

-- name: get_fleet_run
SELECT tenant, principal, scopes, state, asked, served, error
FROM duly_fleet_runs JOIN duly_runs USING (id) WHERE id = :id

-- name: serve_fleet_ticket
UPDATE duly_fleet_runs SET served = :ticket, error = :error WHERE id = :id AND served <= :ticket

-- name: delete_fleet_subscriptions
DELETE FROM duly_fleet_waits WHERE run_id = :id AND NOT (subject = ANY(:kept))

-- name: upsert_fleet_subscription
INSERT INTO duly_fleet_waits (run_id, subject, queue, version) VALUES (:run_id, :subject, :queue, :version)
ON CONFLICT (run_id, subject) DO UPDATE
SET queue = excluded.queue, version = greatest(duly_fleet_waits.version, excluded.version)

-- name: list_wake_events
SELECT run_id, subject, o.version FROM duly_fleet_waits w JOIN duly_operations o ON o.id = subject
WHERE queue = :queue AND o.version > w.version AND o.state NOT IN ('pending', 'queued', 'running')
UNION ALL
SELECT run_id, subject, r.version FROM duly_fleet_waits w JOIN duly_runs r ON r.id = subject
WHERE queue = :queue AND r.version > w.version AND r.held_until < :now
LIMIT :count

-- name: acknowledge_wake_event
UPDATE duly_fleet_waits SET version = :version WHERE run_id = :run_id AND subject = :subject AND version < :version
