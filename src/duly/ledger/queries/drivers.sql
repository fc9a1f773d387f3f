-- name: create_format_table
CREATE TABLE IF NOT EXISTS duly_format (version INTEGER PRIMARY KEY)

-- name: get_format_version
SELECT coalesce(max(version), 0) FROM duly_format

-- name: insert_format_version
INSERT INTO duly_format (version) VALUES (:version)

-- name: sqlite_find_format_table
SELECT 1 FROM sqlite_master WHERE name = 'duly_format'

-- name: postgres_find_format_table
SELECT 1 WHERE to_regclass('duly_format') IS NOT NULL

-- name: postgres_get_process_id
SELECT pg_backend_pid()

-- name: postgres_get_time
SELECT date_part('epoch', clock_timestamp())

-- name: postgres_acquire_locks
SELECT pg_advisory_xact_lock(hashtextextended(name, 0)) FROM unnest(CAST(:names AS TEXT[])) AS name

-- name: postgres_begin_write
-- Writes the receipt. The commit is durable whatever the server's default, and a client that disappears soon loses
-- its locks. Both settings end with the transaction, since a pooler gives the session to other clients.
INSERT INTO duly_receipts (connection, token, at) VALUES (:connection, :token, date_part('epoch', clock_timestamp()))
ON CONFLICT (connection) DO UPDATE SET token = excluded.token, at = excluded.at
RETURNING at, EXISTS (SELECT 1 FROM duly_pauses),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true),
    set_config('idle_in_transaction_session_timeout', '5s', true)

-- name: postgres_begin_migration
-- A migration need not be synced: the first write after it syncs the log up to its own commit.
SELECT date_part('epoch', clock_timestamp()), set_config('idle_in_transaction_session_timeout', '5s', true)

-- name: postgres_get_receipt
-- An upsert, unlike a SELECT, waits for a transaction that is still committing this row.
INSERT INTO duly_receipts (connection, token, at) VALUES (:connection, '', date_part('epoch', clock_timestamp()))
ON CONFLICT (connection) DO UPDATE SET at = excluded.at
RETURNING token

-- name: postgres_begin_tool
-- A commit evaluates each cursor WITH HOLD, and this one raises an error. So a COMMIT from the tool is a rollback.
SET LOCAL idle_in_transaction_session_timeout = {milliseconds};
DECLARE duly_commit_guard CURSOR WITH HOLD FOR
SELECT CAST('a transactional tool must not run COMMIT, process ' || pg_backend_pid() AS INTEGER)

-- name: postgres_end_tool
-- A deferred constraint is checked now, while its violation can still be told from a commit in doubt.
CLOSE duly_commit_guard; SET CONSTRAINTS ALL IMMEDIATE
