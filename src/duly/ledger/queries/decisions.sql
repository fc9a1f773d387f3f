-- name: insert_decision
-- A flush whose commit was in doubt is repeated.
INSERT INTO duly_decisions (id, series, tenant, principal, action, code, verdict, observed, call_count, at, record)
VALUES (:id, :series, :tenant, :principal, :action, :code, :verdict, :observed, :count, :now, :record)
ON CONFLICT (id) DO NOTHING

-- name: get_oldest_kept_decision
SELECT id FROM duly_decisions WHERE series = :series ORDER BY id DESC LIMIT 1 OFFSET :skip

-- name: evict_decisions
DELETE FROM duly_decisions WHERE series = :series AND id < :before RETURNING call_count

-- name: increase_decision_count
UPDATE duly_decisions SET call_count = call_count + :count WHERE id = :id

-- name: list_decisions
SELECT record, at, call_count FROM duly_decisions
WHERE id > :after AND id < :before AND tenant = coalesce(:tenant, tenant) AND principal = coalesce(:principal, principal)
    AND action = coalesce(:action, action) AND code = coalesce(:code, code) AND observed = coalesce(:observed, observed)
ORDER BY id LIMIT :count

-- name: list_decisions_descending
SELECT record, at, call_count FROM duly_decisions
WHERE id > :after AND id < :before AND tenant = coalesce(:tenant, tenant) AND principal = coalesce(:principal, principal)
    AND action = coalesce(:action, action) AND code = coalesce(:code, code) AND observed = coalesce(:observed, observed)
ORDER BY id DESC LIMIT :count

-- name: count_decisions
SELECT action, code, verdict, observed, sum(call_count) AS total FROM duly_decisions
WHERE at >= :since AND tenant = coalesce(:tenant, tenant) AND principal = coalesce(:principal, principal)
    AND observed = coalesce(:observed, observed)
GROUP BY action, code, verdict, observed ORDER BY total DESC, action, code

-- name: delete_old_decisions
DELETE FROM duly_decisions WHERE id IN (SELECT id FROM duly_decisions WHERE at <= :cutoff ORDER BY id LIMIT :count)
