-- name: list_due_notifications
-- The events are those that make an operation pending or unknown, as in get_notified_event. A running
-- operation whose lease has expired becomes unknown when its notification is claimed.
SELECT id FROM duly_operations AS operation
WHERE state IN ('pending', 'unknown', 'running') AND state <> 'success' AND action = ANY(:actions)
    AND replace(state, 'running', 'unknown') = ANY(:states) AND (state <> 'running' OR due_at < :now)
    AND NOT EXISTS (
        SELECT 1 FROM duly_notifications AS sent
        WHERE sent.operation_id = operation.id AND sent.receiver = :receiver AND operation.state <> 'running'
            AND (sent.state = 'accepted' OR (sent.due_at > :now AND (sent.state = 'sending' OR :ignores_backoff = 0)))
            AND NOT EXISTS (
                SELECT 1 FROM duly_events AS later
                WHERE later.operation_id = operation.id AND later.version > sent.version
                    AND later.event IN ('propose', 'doubt', 'lapse')
            )
    )
ORDER BY id

-- name: get_notified_event
SELECT version, at FROM duly_events WHERE operation_id = :id AND event IN ('propose', 'doubt', 'lapse')
ORDER BY version DESC LIMIT 1

-- name: claim_notification
INSERT INTO duly_notifications AS sent (operation_id, receiver, version, state, attempt_count, due_at)
VALUES (:id, :receiver, :version, 'sending', 1, :lease_expiry)
ON CONFLICT (operation_id, receiver) DO UPDATE
SET version = excluded.version, state = 'sending', due_at = excluded.due_at,
    attempt_count = CASE WHEN sent.version = excluded.version THEN sent.attempt_count + 1 ELSE 1 END
WHERE sent.version < excluded.version
    OR (sent.state <> 'accepted' AND (sent.due_at <= :now OR (sent.state = 'failed' AND :ignores_backoff = 1)))
RETURNING attempt_count

-- name: renew_notification
UPDATE duly_notifications SET due_at = :due_at
WHERE operation_id = :id AND receiver = :receiver AND version = :version AND attempt_count = :attempt_count
    AND state = 'sending'

-- name: finish_notification
-- An acceptance counts even if another sender has taken the lease since.
UPDATE duly_notifications SET state = :state, due_at = :due_at
WHERE operation_id = :id AND receiver = :receiver AND version = :version AND state <> 'accepted'
    AND (attempt_count = :attempt_count OR :state = 'accepted')

-- name: delete_settled_notifications
DELETE FROM duly_notifications WHERE NOT EXISTS (SELECT 1 FROM duly_operations WHERE id = operation_id AND pruned = 0)
