-- name: acquire_conversation_lease
INSERT INTO duly_conversations (id, updated_at, holder, held_until, context, context_position)
VALUES (:id, :now, :holder, :until, '[]', 0)
ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until
WHERE duly_conversations.held_until < :now OR duly_conversations.holder = excluded.holder

-- name: find_conversation_lease
SELECT 1 FROM duly_conversations WHERE id = :id AND held_until >= :now

-- name: update_conversation_lease
-- A released lease stays released, even if a renewal was already in flight.
UPDATE duly_conversations SET held_until = :until WHERE id = :id AND holder = :holder AND held_until > 0

-- name: advance_conversation
UPDATE duly_conversations SET updated_at = :now, held_until = :until WHERE id = :id AND holder = :holder

-- name: get_conversation_context
SELECT context, context_position FROM duly_conversations WHERE id = :id

-- name: update_conversation_context
UPDATE duly_conversations SET context = :context, context_position = :position WHERE id = :id

-- name: upsert_conversation_message
INSERT INTO duly_conversation_messages (conversation_id, position, run_id, message)
VALUES (:id, :position, :run_id, :message)
ON CONFLICT (conversation_id, position) DO UPDATE SET run_id = excluded.run_id, message = excluded.message

-- name: list_conversation_messages
SELECT position, run_id, message FROM duly_conversation_messages
WHERE conversation_id = :id AND position > :after AND position < :before
ORDER BY position DESC LIMIT :count

-- name: list_waiting_conversation_runs
SELECT id FROM duly_runs
WHERE state IN ('asking', 'waiting')
AND id IN (SELECT run_id FROM duly_conversation_messages WHERE conversation_id = :id)
ORDER BY created_at

-- name: delete_idle_conversations
-- The outer conditions are evaluated again if a turn has locked the row in the meantime.
DELETE FROM duly_conversations
WHERE updated_at < :cutoff AND held_until < :now AND id IN (
    SELECT id FROM duly_conversations c
    WHERE updated_at < :cutoff AND held_until < :now AND (updated_at < :suspended_cutoff OR NOT EXISTS (
        SELECT 1 FROM duly_conversation_messages m JOIN duly_runs r ON r.id = m.run_id
        WHERE m.conversation_id = c.id AND r.state IN ('asking', 'waiting')
    ))
    LIMIT :count
)
RETURNING id

-- name: delete_messages_of_conversations
DELETE FROM duly_conversation_messages WHERE conversation_id = ANY(:ids)

-- name: delete_run_waits
DELETE FROM duly_run_waits WHERE run_id = :id

-- name: insert_run_wait
INSERT INTO duly_run_waits (run_id, operation_id, scopes) VALUES (:id, :operation_id, :scopes)

-- name: list_ready_runs
-- A run on a fleet is resumed by the fleet. The subqueries make each database start from the few rows of waits.
SELECT run_id, operation_id, scopes FROM duly_run_waits w
WHERE (
    SELECT state NOT IN ('pending', 'queued', 'running') AND action = ANY(:actions)
    FROM duly_operations WHERE id = w.operation_id
)
AND (SELECT agent = :agent AND held_until < :now FROM duly_runs WHERE id = w.run_id)
AND NOT EXISTS (SELECT 1 FROM duly_fleet_runs WHERE id = w.run_id)
ORDER BY operation_id

-- name: delete_orphaned_run_waits
DELETE FROM duly_run_waits WHERE NOT EXISTS (SELECT 1 FROM duly_runs WHERE id = run_id)
