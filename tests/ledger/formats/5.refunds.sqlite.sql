BEGIN TRANSACTION;
CREATE TABLE duly_batches (
    id TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    request TEXT NOT NULL,
    state TEXT NOT NULL,
    owed INTEGER NOT NULL,
    record TEXT NOT NULL
);
CREATE TABLE duly_charges (
    counter TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    operation_id TEXT NOT NULL,
    amount TEXT NOT NULL,
    total TEXT NOT NULL,
    expires_at DOUBLE PRECISION,
    PRIMARY KEY (counter, at)
) WITHOUT ROWID;
INSERT INTO "duly_charges" VALUES('4bf73c17acef37df9e47a7d6',1800000000.0,'op_6643ff585d12a0cdedd9ccaff','450.10','450.10',NULL);
INSERT INTO "duly_charges" VALUES('d21c36f12e5ef8b626959754',1800000000.0,'op_6643ff5861da745f9eb85d7c6','5','5',NULL);
CREATE TABLE duly_events (
    operation_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    event TEXT NOT NULL,
    state TEXT NOT NULL,
    actor TEXT NOT NULL,
    codes TEXT NOT NULL,
    PRIMARY KEY (operation_id, version)
) WITHOUT ROWID;
INSERT INTO "duly_events" VALUES('op_6643ff585d12a0cdedd9ccaff',1,1800000000.0,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6643ff585d12a0cdedd9ccaff',2,1800000000.0,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6643ff5861da745f9eb85d7c6',1,1800000000.0,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6643ff5861da745f9eb85d7c6',2,1800000000.0,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6643ff5874f04b5d58a86e361',1,1800000000.0,'propose','pending','','approval_required');
CREATE TABLE duly_fleet_runs (
    id TEXT PRIMARY KEY REFERENCES duly_runs (id) ON DELETE CASCADE,
    scopes TEXT NOT NULL,
    asked INTEGER NOT NULL,
    served INTEGER NOT NULL,
    error TEXT
);
CREATE TABLE duly_fleet_waits (
    run_id TEXT NOT NULL REFERENCES duly_runs (id) ON DELETE CASCADE,
    subject TEXT NOT NULL,
    queue TEXT NOT NULL,
    version INTEGER NOT NULL,
    PRIMARY KEY (run_id, subject)
);
CREATE TABLE duly_format (version INTEGER PRIMARY KEY);
INSERT INTO "duly_format" VALUES(1);
INSERT INTO "duly_format" VALUES(2);
INSERT INTO "duly_format" VALUES(3);
INSERT INTO "duly_format" VALUES(4);
INSERT INTO "duly_format" VALUES(5);
CREATE TABLE duly_marks (
    name TEXT PRIMARY KEY,
    operation_id TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7','op_6643ff585d12a0cdedd9ccaff');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a','op_6643ff585d12a0cdedd9ccaff');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a=14a52204b042341d7d238cca','op_6643ff585d12a0cdedd9ccaff');
INSERT INTO "duly_marks" VALUES('3463b80273d1d8e14542b59e=52b0bd318d46b45b76b53d64','op_6643ff5861da745f9eb85d7c6');
INSERT INTO "duly_marks" VALUES('43f291d15274b481c0b33e22@6d19c05c08b7db19e050d14a=c3e336778adbeeefd6cd9cc2','op_6643ff5874f04b5d58a86e361');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb#96186ad4fed8a0d17ded1c78','op_6643ff585d12a0cdedd9ccaff');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb=14a52204b042341d7d238cca','op_6643ff585d12a0cdedd9ccaff');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff','op_6643ff5861da745f9eb85d7c6');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a','op_6643ff5861da745f9eb85d7c6');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a=52b0bd318d46b45b76b53d64','op_6643ff5861da745f9eb85d7c6');
INSERT INTO "duly_marks" VALUES('ee7d1e3f075043f50703148a#b61f67f5fd32c1fd17136bfc','op_6643ff5874f04b5d58a86e361');
INSERT INTO "duly_marks" VALUES('ee7d1e3f075043f50703148a=c3e336778adbeeefd6cd9cc2','op_6643ff5874f04b5d58a86e361');
CREATE TABLE duly_operations (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    request TEXT NOT NULL,
    action TEXT NOT NULL,
    state TEXT NOT NULL,
    version INTEGER NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    due_at DOUBLE PRECISION,
    pruned INTEGER NOT NULL,
    record TEXT NOT NULL
);
INSERT INTO "duly_operations" VALUES('op_6643ff585d12a0cdedd9ccaff','default','alice','r1','refund','success',2,1800000000.0,1800000000.0,NULL,0,'{"id":"op_6643ff585d12a0cdedd9ccaff","state":"success","version":2,"created_at":1800000000.0,"updated_at":1800000000,"tenant":"default","principal":"alice","request":"r1","action":"refund","arguments":{"order":"paid","amount":450.1},"proposed":{"order":"paid","amount":"450.10"},"resources":["order:paid"],"digests":["14a52204b042341d7d238cca"],"key":"b012a799-3e3c-4559-9404-b1ce360d2d61","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"charges":[["4bf73c17acef37df9e47a7d6","450.10",null]],"sender":"539735d8bf84f46c","sends":1,"first_sent_at":1800000000.0,"alive_until":1800000000,"lease_cap":1800000600.0,"returned":true,"value":"450.10"}');
INSERT INTO "duly_operations" VALUES('op_6643ff5861da745f9eb85d7c6','default','alice','r2','refund','unknown',2,1800000000.0,1800000000.0,NULL,0,'{"id":"op_6643ff5861da745f9eb85d7c6","state":"unknown","version":2,"created_at":1800000000.0,"updated_at":1800000000,"tenant":"default","principal":"alice","request":"r2","action":"refund","arguments":{"order":"lost","amount":5},"resources":["order:lost"],"digests":["52b0bd318d46b45b76b53d64"],"key":"370abe15-af9d-45b8-9cbd-f0f2e187916c","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"charges":[["d21c36f12e5ef8b626959754","5",null]],"sender":"8928030b11e1dee8","sends":1,"first_sent_at":1800000000.0,"alive_until":1800000000,"lease_cap":1800000600.0,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
INSERT INTO "duly_operations" VALUES('op_6643ff5874f04b5d58a86e361','default','alice','chat','refund','pending',1,1800000000.0,1800000000.0,1800086400.0,0,'{"id":"op_6643ff5874f04b5d58a86e361","state":"pending","version":1,"created_at":1800000000,"updated_at":1800000000,"due_at":1800086400,"tenant":"default","principal":"alice","request":"chat","action":"refund","arguments":{"order":"large","amount":899},"resources":["order:large"],"digests":["c3e336778adbeeefd6cd9cc2"],"key":"a4b78e98-4376-4dfb-8268-fa98b3daaabd","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"needs":["approval"],"errors":[{"code":"approval_required","message":"The limit on `amount` is 500 per resource, and this call goes over it, so a person must approve it.","path":""}],"layer":"authorization"}');
CREATE TABLE duly_pins (
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    served_as TEXT NOT NULL,
    definition TEXT NOT NULL,
    pinned_by TEXT NOT NULL,
    pinned_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (server, tool)
);
CREATE TABLE duly_receipts (
    connection TEXT PRIMARY KEY,
    token TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL
);
CREATE TABLE duly_run_entries (
    run_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (run_id, version)
);
INSERT INTO "duly_run_entries" VALUES('run_730c947b3dbcbebb5446b56c3d605d26',1,'{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"18d4ce1324302050","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.0020282460000089486},"transcripts":[{"messages":[{"role":"user","content":"Refund 899."},{"role":"assistant","content":"","tool_calls":[{"id":"call_80369cc6b3dcb9c2f1ea746c","type":"function","function":{"name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_80369cc6b3dcb9c2f1ea746c","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_730c947b3dbcbebb5446b56c3d605d26',2,'{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"18d4ce1324302050","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.010549683000135701},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_80369cc6b3dcb9c2f1ea746c","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"},"operation":"op_6643ff5874f04b5d58a86e361"}]},"stored":2}],"writes":[{"agent":"agent","key":"","resources":["order:large"],"operation":"op_6643ff5874f04b5d58a86e361"}]}');
CREATE TABLE duly_runs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    request TEXT NOT NULL,
    agent TEXT NOT NULL,
    state TEXT NOT NULL,
    version INTEGER NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    holder TEXT NOT NULL,
    held_until DOUBLE PRECISION NOT NULL
);
INSERT INTO "duly_runs" VALUES('run_730c947b3dbcbebb5446b56c3d605d26','default','alice','chat','agent','waiting',2,1800000000.0,1800000000.0,'b10204ab1145a776',0.0);
CREATE INDEX duly_operations_by_state ON duly_operations (state, id) WHERE state <> 'success';
CREATE INDEX duly_batches_by_request ON duly_batches (fingerprint, request);
CREATE INDEX duly_batches_owed ON duly_batches (fingerprint) WHERE owed = 1;
CREATE INDEX duly_batches_open ON duly_batches (id) WHERE state <> 'done';
CREATE INDEX duly_runs_by_state ON duly_runs (state, id);
CREATE INDEX duly_operations_by_tenant ON duly_operations (tenant, created_at, id);
CREATE INDEX duly_operations_unusual ON duly_operations (tenant, state, created_at, id)
WHERE state <> 'running' AND state <> 'success';
CREATE INDEX duly_operations_unusual_by_principal ON duly_operations (tenant, principal, state, created_at, id)
WHERE state <> 'running' AND state <> 'success';
CREATE INDEX duly_operations_changed_late ON duly_operations (tenant, updated_at) WHERE updated_at > created_at + 30;
COMMIT;
