-- name: backlog
SELECT id, state FROM duly_operations
WHERE state IN ('approved', 'unknown', 'running') AND state <> 'success' AND (state <> 'running' OR due_at < :now)
    AND action = ANY(:actions)
UNION ALL
SELECT id, state FROM duly_operations WHERE state = 'accepted' AND state <> 'success' AND action = ANY(:verifiable)
ORDER BY id
