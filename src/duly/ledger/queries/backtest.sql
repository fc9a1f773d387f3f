-- name: count_recorded_calls
SELECT (SELECT count(*) FROM duly_operations WHERE pruned = 0) + (SELECT count(*) FROM duly_decisions WHERE observed = 0)

-- name: get_key
SELECT operation_id FROM duly_marks WHERE name = :name
