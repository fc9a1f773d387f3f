-- name: get_operation
SELECT record FROM duly_operations WHERE id = :id

-- name: add_operation
INSERT INTO duly_operations
    (id, tenant, principal, request, action, state, version, created_at, updated_at, due_at, pruned, record, running_key)
VALUES (:id, :tenant, :principal, :request, :action, :state, 1, :now, :now, :due_at, 0, :record, :running_key)

-- name: update_operation
UPDATE duly_operations
SET state = :state, version = version + 1, updated_at = :updated_at, due_at = :due_at, pruned = :pruned, record = :record,
    running_key = :running_key
WHERE id = :id AND version = :version

-- name: list_operations
SELECT record FROM duly_operations
WHERE id > :after AND (:any_state = 1 OR state = 'success') AND pruned = 0 AND tenant = coalesce(:tenant, tenant)
ORDER BY id LIMIT :count

-- name: list_operations_in_state
SELECT record FROM duly_operations
WHERE state = :state AND state <> 'success' AND id > :after AND pruned = 0 AND tenant = coalesce(:tenant, tenant)
ORDER BY id LIMIT :count

-- name: list_overdue_ids
SELECT id FROM duly_operations
WHERE state IN ('pending', 'approved', 'running') AND state <> 'success' AND due_at < :now ORDER BY id

-- name: insert_event
INSERT INTO duly_events (operation_id, version, at, event, state, actor, codes)
VALUES (:id, :version, :now, :event, :state, :actor, :codes)

-- name: get_event_version
SELECT max(version) FROM duly_events WHERE operation_id = :id

-- name: list_events
-- One statement reads both the event rows and the records, which hold the other events, so that they are consistent.
SELECT operation_id, NULL, version, at, event, state, actor, codes FROM duly_events WHERE operation_id = ANY(:ids)
UNION ALL
SELECT id, record, 0, 0, '', '', '', '' FROM duly_operations WHERE id = ANY(:ids)

-- name: find_by_keys
-- The exact keys, then three ranges of the similarity index, whose digests are hexadecimal and so sort before 'g'.
-- For `= ANY` SQLite would build a temporary index, and for a join PostgreSQL would scan a table of thousands of keys.
SELECT CASE WHEN is_exact = 1 THEN name END, (SELECT record FROM duly_operations WHERE id = operation_id)
FROM (
    SELECT value AS name, (SELECT operation_id FROM duly_marks WHERE name = value) AS operation_id, 1 AS is_exact
    FROM unnest(CAST(:names AS TEXT[])) AS value
    UNION ALL
    SELECT name, operation_id, 0 FROM duly_marks WHERE name > :same_values AND name < :same_values || 'g'
    UNION ALL
    SELECT name, operation_id, 0 FROM duly_marks WHERE name > :prefix AND name < :same_paths
    UNION ALL
    SELECT name, operation_id, 0 FROM duly_marks WHERE name > :same_paths || 'g' AND name < :prefix || 'g'
    UNION ALL
    -- A first attempt has no index entry while it runs, and a deploy may have changed the resource that leads to it.
    -- The concatenation keeps the planner on the index by state.
    SELECT id, id, 0 FROM duly_operations
    WHERE state = 'running' AND state <> 'success'
        AND tenant || '' = :tenant AND principal = :principal AND action = :action
        AND (substr(running_key, 1, length(:same_paths)) <> :same_paths
            OR substr(running_key, 1, length(:same_values)) = :same_values)
) AS entries
WHERE operation_id IS NOT NULL AND (is_exact = 1 OR substr(name, length(name) - 23) <> :excluded_suffix)

-- name: list_later_writes
-- The concatenation keeps the planner off the index by tenant, which would read the tenant's whole history.
SELECT record FROM duly_operations
WHERE id > :id AND tenant || '' = :tenant AND principal = :principal
    AND NOT (request = :request AND action = :action)

-- name: get_key_versions
SELECT name, id, version FROM duly_marks JOIN duly_operations ON id = operation_id WHERE name = ANY(:names)

-- name: set_key
INSERT INTO duly_marks (name, operation_id) VALUES (:name, :id)
ON CONFLICT (name) DO UPDATE SET operation_id = excluded.operation_id

-- name: set_keys
-- SQLite needs the WHERE clause to parse ON CONFLICT after a SELECT.
INSERT INTO duly_marks (name, operation_id) SELECT value, :id FROM unnest(CAST(:names AS TEXT[])) AS value WHERE true
ON CONFLICT (name) DO UPDATE SET operation_id = excluded.operation_id

-- name: delete_key
DELETE FROM duly_marks WHERE name = :name AND operation_id = :id

-- name: get_batch
SELECT record FROM duly_batches WHERE id = :id

-- name: get_batch_state
SELECT state FROM duly_batches WHERE id = :id

-- name: find_batch_in_request
SELECT record FROM duly_batches WHERE fingerprint = :fingerprint AND request = :request

-- name: find_undelivered_batch
SELECT record FROM duly_batches WHERE fingerprint = :fingerprint AND owed = 1 ORDER BY id DESC LIMIT 1

-- name: list_open_batch_ids
SELECT id FROM duly_batches WHERE state <> 'done' ORDER BY id

-- name: save_batch
INSERT INTO duly_batches (id, fingerprint, request, state, owed, record)
VALUES (:id, :fingerprint, :request, :state, :undelivered, :record)
ON CONFLICT (id) DO UPDATE SET state = excluded.state, owed = excluded.owed, record = excluded.record

-- name: insert_batch_read
-- The result of a read in an open batch. Its `fingerprint` is the batch's id, so that the index by request finds it.
INSERT INTO duly_batches (id, fingerprint, request, state, owed, record) VALUES (:id, :batch_id, '', 'done', 0, :record)
ON CONFLICT (id) DO NOTHING

-- name: list_batch_reads
SELECT record FROM duly_batches WHERE fingerprint = :batch_id

-- name: delete_batch_reads
DELETE FROM duly_batches WHERE fingerprint = :batch_id
