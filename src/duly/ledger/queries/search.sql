-- A query uses a partial index only if it repeats that index's condition verbatim.
-- Each LIMIT is a subquery, which hides its value from PostgreSQL's planner. Given a limit near the estimated row count,
-- as on a table without statistics, the planner reads and sorts all rows instead of following the index.

-- name: list_in_state
SELECT record FROM duly_operations
WHERE tenant = :tenant AND state = :state AND state <> 'running' AND state <> 'success' AND (created_at, id) > (:created_at, :id)
ORDER BY created_at, id LIMIT (SELECT :limit)

-- name: list_in_state_by_principal
SELECT record FROM duly_operations
WHERE tenant = :tenant AND principal = :principal AND substr(principal, 1, 100) = substr(:principal, 1, 100)
    AND state = :state AND state <> 'running' AND state <> 'success'
    AND (created_at, id) > (:created_at, :id)
ORDER BY created_at, id LIMIT (SELECT :limit)

-- name: count_in_state
SELECT count(*) FROM (
    SELECT 1 FROM duly_operations
    WHERE tenant = :tenant AND state = :state AND state <> 'running' AND state <> 'success'
    ORDER BY created_at, id LIMIT (SELECT :limit)
) AS first

-- name: count_in_state_by_principal
SELECT count(*) FROM (
    SELECT 1 FROM duly_operations
    WHERE tenant = :tenant AND principal = :principal AND substr(principal, 1, 100) = substr(:principal, 1, 100)
    AND state = :state AND state <> 'running' AND state <> 'success'
    ORDER BY created_at, id LIMIT (SELECT :limit)
) AS first

-- name: scan_tenant_bound
SELECT created_at FROM duly_operations
WHERE tenant = :tenant AND (created_at, id) < (:created_at, :id)
ORDER BY created_at DESC, id DESC LIMIT 1 OFFSET (SELECT :size)

-- name: scan_tenant
SELECT record FROM duly_operations
WHERE tenant = :tenant AND (created_at, id) < (:created_at, :id) AND created_at >= :start AND pruned = 0
    AND state = coalesce(:state, state) AND action = coalesce(:action, action)
    AND principal = coalesce(:principal, principal) AND request = coalesce(:request, request)
    AND (:pattern = '' OR lower(record) LIKE :pattern)
ORDER BY created_at DESC, id DESC LIMIT (SELECT :limit)

-- name: scan_state_bound
SELECT created_at FROM duly_operations
WHERE tenant = :tenant AND state = :state AND state <> 'running' AND state <> 'success' AND (created_at, id) < (:created_at, :id)
ORDER BY created_at DESC, id DESC LIMIT 1 OFFSET (SELECT :size)

-- name: scan_state
SELECT record FROM duly_operations
WHERE tenant = :tenant AND state = :state AND state <> 'running' AND state <> 'success'
    AND (created_at, id) < (:created_at, :id) AND created_at >= :start AND pruned = 0 AND action = coalesce(:action, action)
    AND principal = coalesce(:principal, principal) AND request = coalesce(:request, request)
    AND (:pattern = '' OR lower(record) LIKE :pattern)
ORDER BY created_at DESC, id DESC LIMIT (SELECT :limit)

-- name: scan_running
-- MATERIALIZED makes the planner use the index by state, instead of scanning the tenant's rows in order.
WITH running AS MATERIALIZED (SELECT * FROM duly_operations WHERE state = 'running' AND state <> 'success')
SELECT record FROM running
WHERE tenant = :tenant AND (created_at, id) < (:created_at, :id) AND created_at >= :start
    AND action = coalesce(:action, action)
    AND principal = coalesce(:principal, principal) AND request = coalesce(:request, request)
    AND (:pattern = '' OR lower(record) LIKE :pattern)
ORDER BY created_at DESC, id DESC LIMIT (SELECT :limit)

-- name: list_recent_actions
SELECT DISTINCT action FROM (
    SELECT action, principal FROM duly_operations WHERE tenant = :tenant
    ORDER BY created_at DESC, id DESC LIMIT (SELECT :limit)
) AS recent
WHERE principal = coalesce(:principal, principal)

-- name: get_next_tenant
SELECT tenant FROM duly_operations WHERE tenant > :after ORDER BY tenant LIMIT 1

-- name: count_created_between
SELECT action, state, count(*) FROM duly_operations
WHERE tenant = :tenant AND created_at >= :start AND created_at < :end AND pruned = 0
GROUP BY action, state

-- name: list_late_changes
SELECT created_at FROM duly_operations WHERE tenant = :tenant AND updated_at > :since AND updated_at > created_at + 30

-- name: scan_decisions_bound
SELECT id FROM duly_decisions WHERE tenant = :tenant AND observed = :observed AND id < :before
ORDER BY id DESC LIMIT 1 OFFSET (SELECT :size)

-- name: scan_decisions
SELECT record, at, call_count FROM duly_decisions
WHERE tenant = :tenant AND observed = :observed AND id < :before AND id >= :start
    AND principal = coalesce(:principal, principal) AND action = coalesce(:action, action) AND code = coalesce(:code, code)
ORDER BY id DESC LIMIT (SELECT :limit)

-- name: count_observed_decisions
SELECT action, code, verdict, sum(call_count) AS total FROM duly_decisions
WHERE tenant = :tenant AND observed = 1 AND id > :after AND principal = coalesce(:principal, principal)
GROUP BY action, code, verdict ORDER BY total DESC, action, code
