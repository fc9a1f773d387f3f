-- name: list_counter_aliases
SELECT alias FROM duly_counter_aliases WHERE counter = :counter

-- name: get_window_bounds
SELECT at, amount, total,
    (SELECT total FROM duly_charges WHERE counter = :counter ORDER BY at DESC LIMIT 1),
    EXISTS (SELECT 1 FROM duly_released_amounts WHERE counter = :counter)
FROM duly_charges WHERE counter = :counter AND at > :since ORDER BY at LIMIT 1

-- name: get_last_charge
SELECT at, total FROM duly_charges WHERE counter = :counter ORDER BY at DESC LIMIT 1

-- name: find_charge
SELECT at FROM duly_charges WHERE counter = :counter AND at >= :since AND operation_id = :id ORDER BY at LIMIT 1

-- name: insert_charge
INSERT INTO duly_charges (counter, at, operation_id, amount, total, expires_at)
VALUES (:counter, :at, :id, :amount, :total, :expires_at)

-- name: delete_charge
DELETE FROM duly_charges WHERE counter = :counter AND at = :at

-- name: mark_charge_released
-- Without its operation's id, the charge cannot be released twice.
UPDATE duly_charges SET operation_id = '' WHERE counter = :counter AND at = :at

-- name: list_released_amounts
SELECT node, amount FROM duly_released_amounts WHERE counter = :counter AND node = ANY(:nodes)

-- name: upsert_released_amount
INSERT INTO duly_released_amounts (counter, node, amount) VALUES (:counter, :node, :amount)
ON CONFLICT (counter, node) DO UPDATE SET amount = excluded.amount

-- name: list_charged_operations
-- For each counter, the last charge and its operation. The last is the least likely to have been pruned.
SELECT charge.counter, charge.amount, operation.record
FROM (
    SELECT counter, max(at) AS at FROM duly_charges WHERE counter > :after
    GROUP BY counter ORDER BY counter LIMIT :count
) AS latest
JOIN duly_charges AS charge ON charge.counter = latest.counter AND charge.at = latest.at
LEFT JOIN duly_operations AS operation ON operation.id = charge.operation_id
ORDER BY charge.counter

-- name: insert_counter_alias
INSERT INTO duly_counter_aliases (counter, alias) VALUES (:counter, :alias)
