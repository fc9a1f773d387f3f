-- name: list_confirmation_entries
-- The entries under `prefix`, without those of one request. Their suffixes are hexadecimal, and so sort before 'g'.
SELECT name, operation_id FROM (
    SELECT name, operation_id FROM duly_marks WHERE name > :prefix AND name < :own_prefix
    UNION ALL
    SELECT name, operation_id FROM duly_marks WHERE name > :own_prefix || 'g' AND name < :prefix || 'g'
) AS entries
WHERE EXISTS (SELECT 1 FROM duly_operations WHERE id = operation_id)
ORDER BY operation_id
