-- name: list_ids_by_reference
-- An operation's id follows the prefix, and sorts before '~'.
SELECT operation_id FROM duly_marks WHERE name > :prefix AND name < :prefix || '~' ORDER BY name

-- name: save_early_report
-- As for an operation, a report that the write was applied is never replaced.
INSERT INTO duly_early_reports (reference_key, tenant, applied, evidence, at)
VALUES (:reference_key, :tenant, :applied, :evidence, :now)
ON CONFLICT (reference_key, tenant) DO UPDATE SET applied = excluded.applied, evidence = excluded.evidence
WHERE duly_early_reports.applied < excluded.applied

-- name: pop_early_reports
DELETE FROM duly_early_reports WHERE reference_key = :reference_key AND tenant IN (:tenant, '')
RETURNING applied, evidence

-- name: delete_old_early_reports
-- A write that started before the report and has no result yet can still return its reference.
DELETE FROM duly_early_reports WHERE at < :cutoff AND NOT EXISTS (
    SELECT 1 FROM duly_operations
    WHERE state IN ('running', 'unknown') AND state <> 'success' AND created_at <= duly_early_reports.at
)
