-- name: list_old_operations
-- An approval that expired is recorded as such only when its operation is next locked.
SELECT id FROM duly_operations
WHERE id > :after AND pruned <= :pruned AND (
    (state IN ('success', 'failure', 'rejected') AND updated_at < :cutoff)
    OR (state IN ('pending', 'approved') AND due_at < :cutoff)
)
ORDER BY id LIMIT :count

-- name: delete_events
DELETE FROM duly_events WHERE operation_id = :id

-- name: delete_operation
DELETE FROM duly_operations WHERE id = :id

-- name: prune_count
SELECT operation_count FROM duly_prune_count

-- name: increase_prune_count
UPDATE duly_prune_count SET operation_count = operation_count + :count

-- name: list_old_batches
SELECT id FROM duly_batches WHERE id > :after AND id < :before AND state = 'done' ORDER BY id LIMIT :count

-- name: find_unpruned_operation
SELECT 1 FROM duly_operations WHERE id = ANY(:ids) AND pruned = 0 LIMIT 1

-- name: delete_orphaned_lookup_keys
DELETE FROM duly_marks WHERE NOT EXISTS (SELECT 1 FROM duly_operations WHERE id = operation_id)

-- name: delete_expired_charges
-- Only a prefix of each counter is deleted, because the totals of later rows include the earlier ones.
DELETE FROM duly_charges WHERE (counter, at) IN (
    SELECT counter, at FROM (
        SELECT counter, at, max(coalesce(expires_at, :cutoff)) OVER (PARTITION BY counter ORDER BY at) AS last_expiry
        FROM duly_charges
    ) AS charges
    WHERE last_expiry < :cutoff
)

-- name: delete_expired_released_amounts
-- A sum reads only the nodes from its first charge onwards. The divisor is TICKS_PER_SECOND in limits.py, and the
-- millisecond covers rounding.
DELETE FROM duly_released_amounts WHERE NOT EXISTS (
    SELECT 1 FROM duly_charges
    WHERE counter = duly_released_amounts.counter AND at <= CAST(node AS DOUBLE PRECISION) / 2097152 + 0.001
)

-- name: delete_expired_counter_aliases
DELETE FROM duly_counter_aliases WHERE NOT EXISTS (SELECT 1 FROM duly_charges WHERE duly_charges.counter = alias)

-- name: delete_old_receipts
DELETE FROM duly_receipts WHERE at < :cutoff

-- name: list_prunable_runs
-- Operations have no index by request. EXCEPT reads them once, where NOT EXISTS would read them for each run.
SELECT id FROM duly_runs WHERE state NOT IN ('asking', 'waiting') AND updated_at < :cutoff
UNION ALL
SELECT id FROM duly_runs JOIN (
    SELECT tenant, principal, request FROM duly_runs
    WHERE state IN ('asking', 'waiting') AND updated_at < :suspended_cutoff
    EXCEPT
    SELECT tenant, principal, request FROM duly_operations WHERE pruned = 0
) AS abandoned USING (tenant, principal, request)

-- name: delete_idle_runs
-- A run can have been resumed since it was listed. Its rows in the fleet's tables are deleted by cascade.
DELETE FROM duly_runs WHERE id = ANY(:ids) AND updated_at < :cutoff AND held_until < :now RETURNING id

-- name: delete_entries_of_runs
DELETE FROM duly_run_entries WHERE run_id = ANY(:ids)

-- name: list_pins
SELECT server, tool, served_as, definition FROM duly_pins WHERE server = ANY(:servers) ORDER BY server, tool

-- name: list_other_gateway_tools
SELECT DISTINCT pinned_by, served_as FROM duly_pins WHERE pinned_by <> :file_name ORDER BY pinned_by, served_as

-- name: insert_pin
INSERT INTO duly_pins (server, tool, served_as, definition, pinned_by, pinned_at)
VALUES (:server, :tool, :served_as, :definition, :file_name, :now)
ON CONFLICT (server, tool) DO NOTHING

-- name: update_pin
UPDATE duly_pins SET definition = :definition, pinned_at = :now WHERE server = :server AND tool = :tool
