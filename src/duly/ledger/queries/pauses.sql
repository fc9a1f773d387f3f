-- name: find_pause
SELECT 1 FROM duly_pauses WHERE tool IN (:tool, '') AND tenant IN (:tenant, '') LIMIT 1

-- name: list_pauses
SELECT nullif(tool, ''), nullif(tenant, ''), actor, at, reason FROM duly_pauses
WHERE tenant IN (coalesce(:tenant, tenant), '') ORDER BY at, tenant, tool

-- name: insert_pause
INSERT INTO duly_pauses (tool, tenant, actor, at, reason)
SELECT :tool, :tenant, :actor, :now, :reason
WHERE NOT EXISTS (SELECT 1 FROM duly_pauses WHERE tool = :tool AND tenant = :tenant)

-- name: delete_pause
DELETE FROM duly_pauses WHERE tool = :tool AND tenant = :tenant

-- name: insert_pause_event
INSERT INTO duly_pause_events (number, at, event, tool, tenant, actor, reason)
SELECT coalesce(max(number), 0) + 1, :now, :event, :tool, :tenant, :actor, :reason FROM duly_pause_events

-- name: list_pause_events
SELECT at, event, nullif(tool, ''), nullif(tenant, ''), actor, reason FROM duly_pause_events
WHERE tenant IN (coalesce(:tenant, tenant), '') ORDER BY number DESC LIMIT :count

-- name: delete_old_pause_events
DELETE FROM duly_pause_events WHERE at < :cutoff

-- name: find_write_of_tool
SELECT 1 FROM duly_operations WHERE action = :tool LIMIT 1
