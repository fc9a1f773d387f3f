CREATE TABLE duly_batches (
    id text NOT NULL COLLATE pg_catalog."C",
    fingerprint text NOT NULL COLLATE pg_catalog."C",
    request text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    owed integer NOT NULL,
    record text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_charges (
    counter text NOT NULL COLLATE pg_catalog."C",
    at double precision NOT NULL,
    operation_id text NOT NULL COLLATE pg_catalog."C",
    amount text NOT NULL COLLATE pg_catalog."C",
    total text NOT NULL COLLATE pg_catalog."C",
    expires_at double precision
);
CREATE TABLE duly_conversation_messages (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    "position" integer NOT NULL,
    run_id text NOT NULL COLLATE pg_catalog."C",
    message text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_conversations (
    id text NOT NULL COLLATE pg_catalog."C",
    updated_at double precision NOT NULL,
    holder text NOT NULL COLLATE pg_catalog."C",
    held_until double precision NOT NULL,
    context_position integer NOT NULL,
    context text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_counter_aliases (
    counter text NOT NULL COLLATE pg_catalog."C",
    alias text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_decisions (
    id text NOT NULL COLLATE pg_catalog."C",
    series text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    action text NOT NULL COLLATE pg_catalog."C",
    code text NOT NULL COLLATE pg_catalog."C",
    verdict text NOT NULL COLLATE pg_catalog."C",
    observed integer NOT NULL,
    call_count bigint NOT NULL,
    at double precision NOT NULL,
    record text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_early_reports (
    reference_key text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    applied integer NOT NULL,
    evidence text NOT NULL COLLATE pg_catalog."C",
    at double precision NOT NULL
);
CREATE TABLE duly_events (
    operation_id text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL,
    at double precision NOT NULL,
    event text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    actor text NOT NULL COLLATE pg_catalog."C",
    codes text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_fleet_runs (
    id text NOT NULL COLLATE pg_catalog."C",
    scopes text NOT NULL COLLATE pg_catalog."C",
    asked integer NOT NULL,
    served integer NOT NULL,
    error text COLLATE pg_catalog."C"
);
CREATE TABLE duly_fleet_waits (
    run_id text NOT NULL COLLATE pg_catalog."C",
    subject text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL
);
CREATE TABLE duly_format (
    version integer NOT NULL
);
CREATE TABLE duly_marks (
    name text NOT NULL COLLATE pg_catalog."C",
    operation_id text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_notifications (
    operation_id text NOT NULL COLLATE pg_catalog."C",
    receiver text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    attempt_count integer NOT NULL,
    due_at double precision NOT NULL
);
CREATE TABLE duly_operations (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    request text NOT NULL COLLATE pg_catalog."C",
    action text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL,
    due_at double precision,
    pruned integer NOT NULL,
    record text NOT NULL COLLATE pg_catalog."C",
    running_key text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_pause_events (
    number bigint NOT NULL,
    at double precision NOT NULL,
    event text NOT NULL COLLATE pg_catalog."C",
    tool text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    actor text NOT NULL COLLATE pg_catalog."C",
    reason text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_pauses (
    tool text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    actor text NOT NULL COLLATE pg_catalog."C",
    at double precision NOT NULL,
    reason text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_pins (
    server text NOT NULL COLLATE pg_catalog."C",
    tool text NOT NULL COLLATE pg_catalog."C",
    served_as text NOT NULL COLLATE pg_catalog."C",
    definition text NOT NULL COLLATE pg_catalog."C",
    pinned_by text NOT NULL COLLATE pg_catalog."C",
    pinned_at double precision NOT NULL
);
CREATE TABLE duly_prune_count (
    operation_count bigint NOT NULL
);
CREATE TABLE duly_receipts (
    connection text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL COLLATE pg_catalog."C",
    at double precision NOT NULL
);
CREATE TABLE duly_released_amounts (
    counter text NOT NULL COLLATE pg_catalog."C",
    node bigint NOT NULL,
    amount text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_run_entries (
    run_id text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL,
    entry text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_run_waits (
    run_id text NOT NULL COLLATE pg_catalog."C",
    operation_id text NOT NULL COLLATE pg_catalog."C",
    scopes text COLLATE pg_catalog."C"
);
CREATE TABLE duly_runs (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    request text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL,
    holder text NOT NULL COLLATE pg_catalog."C",
    held_until double precision NOT NULL
);
INSERT INTO duly_charges VALUES ('3d94951595b0b91390ce90ba', 1799421475.721611, 'op_6649075d93658bab4b7bf1d17', '450', '450', NULL);
INSERT INTO duly_charges VALUES ('4bf73c17acef37df9e47a7d6', 1799421476.486224, 'op_6649075e82bfda20424fbb12d', '450.10', '450.10', NULL);
INSERT INTO duly_charges VALUES ('d21c36f12e5ef8b626959754', 1799421476.507983, 'op_6649075e88e9c419dea8ccb1a', '5', '5', NULL);
INSERT INTO duly_charges VALUES ('cf9f12bef3d2eac8ae77323f', 1799421476.552861, 'op_6649075e93129350a37531850', '450.00', '450.00', NULL);
INSERT INTO duly_charges VALUES ('f2e8928e344b0d90ffb29af6', 1799421476.571182, 'op_6649075e9850f5c6f557907ac', '300', '300', NULL);
INSERT INTO duly_charges VALUES ('f2e8928e344b0d90ffb29af6', 1799421476.583626, 'op_6649075e9b2cc4cf4d6b9149d', '150', '450', NULL);
INSERT INTO duly_charges VALUES ('440bcb9dfd689895642044d8', 1799421476.610017, 'op_6649075ea1c3d809c4139d989', '5', '5', NULL);
INSERT INTO duly_charges VALUES ('8dcd2879b97140f25ebbc36b', 1799421476.623466, 'op_6649075ea52635e871fcf6948', '5', '5', NULL);
INSERT INTO duly_charges VALUES ('2a817dd6b9efbfefa0d9f775', 1799421476.652116, 'op_6649075eac1bc0070b8de3faa', '450', '450', 1799507876.652116);
INSERT INTO duly_charges VALUES ('cfcf0e27732052437e17c024', 1799421476.687924, 'op_6649075eb4d9a19cf4db8516b', '1', '1', NULL);
INSERT INTO duly_events VALUES ('op_6649075e88e9c419dea8ccb1a', 2, 1799421476.516046, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_events VALUES ('op_6649075e8e775dcb46a586707', 1, 1799421476.530787, 'propose', 'pending', '', 'approval_required');
INSERT INTO duly_events VALUES ('op_6649075ea1c3d809c4139d989', 2, 1799421476.615283, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_events VALUES ('op_6649075ea52635e871fcf6948', 2, 1799421476.636317, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_events VALUES ('op_6649075ea52635e871fcf6948', 3, 1799421476.643153, 'resolve_applied', 'success', 'manager', '');
INSERT INTO duly_events VALUES ('op_6649075eb8ab0251a090c715e', 2, 1799421476.709048, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_format VALUES (1);
INSERT INTO duly_format VALUES (2);
INSERT INTO duly_format VALUES (3);
INSERT INTO duly_format VALUES (4);
INSERT INTO duly_format VALUES (5);
INSERT INTO duly_format VALUES (6);
INSERT INTO duly_marks VALUES ('07ba09e2a8dfb215f5520ad5=c2be78d79ed8981f52a1e444', 'op_6649075d93658bab4b7bf1d17');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a=c2be78d79ed8981f52a1e444', 'op_6649075d93658bab4b7bf1d17');
INSERT INTO duly_marks VALUES ('008f7bb740de019df072aa6e', 'op_6649075d93658bab4b7bf1d17');
INSERT INTO duly_marks VALUES ('008f7bb740de019df072aa6e@8dd59acad8efe6890fd8f48a', 'op_6649075d93658bab4b7bf1d17');
INSERT INTO duly_marks VALUES ('07ba09e2a8dfb215f5520ad5>008f7bb740de019df072aa6e', 'op_6649075d93658bab4b7bf1d17');
INSERT INTO duly_marks VALUES ('551b0ef1336332954754ddfb#96186ad4fed8a0d17ded1c78', 'op_6649075e82bfda20424fbb12d');
INSERT INTO duly_marks VALUES ('551b0ef1336332954754ddfb=14a52204b042341d7d238cca', 'op_6649075e82bfda20424fbb12d');
INSERT INTO duly_marks VALUES ('6d19c05c08b7db19e050d14a=14a52204b042341d7d238cca', 'op_6649075e82bfda20424fbb12d');
INSERT INTO duly_marks VALUES ('2b42e8161c103ba46e3002f7', 'op_6649075e82bfda20424fbb12d');
INSERT INTO duly_marks VALUES ('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a', 'op_6649075e82bfda20424fbb12d');
INSERT INTO duly_marks VALUES ('551b0ef1336332954754ddfb>2b42e8161c103ba46e3002f7', 'op_6649075e82bfda20424fbb12d');
INSERT INTO duly_marks VALUES ('3463b80273d1d8e14542b59e=52b0bd318d46b45b76b53d64', 'op_6649075e88e9c419dea8ccb1a');
INSERT INTO duly_marks VALUES ('6d19c05c08b7db19e050d14a=52b0bd318d46b45b76b53d64', 'op_6649075e88e9c419dea8ccb1a');
INSERT INTO duly_marks VALUES ('e5b157393b7386ea0bdb90ff', 'op_6649075e88e9c419dea8ccb1a');
INSERT INTO duly_marks VALUES ('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a', 'op_6649075e88e9c419dea8ccb1a');
INSERT INTO duly_marks VALUES ('3463b80273d1d8e14542b59e>e5b157393b7386ea0bdb90ff', 'op_6649075e88e9c419dea8ccb1a');
INSERT INTO duly_marks VALUES ('6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f85c2dc0206ffc769a9f3ed3ef63463b80273d1d8e14542b59eop_6649075e88e9c419dea8ccb1a', 'op_6649075e88e9c419dea8ccb1a');
INSERT INTO duly_marks VALUES ('ee7d1e3f075043f50703148a#177c5ac284cb6aa9b8b6f431', 'op_6649075e8e775dcb46a586707');
INSERT INTO duly_marks VALUES ('ee7d1e3f075043f50703148a=c3e336778adbeeefd6cd9cc2', 'op_6649075e8e775dcb46a586707');
INSERT INTO duly_marks VALUES ('6d19c05c08b7db19e050d14a=c3e336778adbeeefd6cd9cc2', 'op_6649075e8e775dcb46a586707');
INSERT INTO duly_marks VALUES ('e485d6890ef620084db14d79=12d8c043e88d1c478684ad44', 'op_6649075e93129350a37531850');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a=12d8c043e88d1c478684ad44', 'op_6649075e93129350a37531850');
INSERT INTO duly_marks VALUES ('90f1926368b2271a75b4d16e', 'op_6649075e93129350a37531850');
INSERT INTO duly_marks VALUES ('90f1926368b2271a75b4d16e@8dd59acad8efe6890fd8f48a', 'op_6649075e93129350a37531850');
INSERT INTO duly_marks VALUES ('e485d6890ef620084db14d79>90f1926368b2271a75b4d16e', 'op_6649075e93129350a37531850');
INSERT INTO duly_marks VALUES ('9d3ccb9d4db9b14d10065538=d47c6c0d213c7be27bcbe513', 'op_6649075e9850f5c6f557907ac');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a=d47c6c0d213c7be27bcbe513', 'op_6649075e9850f5c6f557907ac');
INSERT INTO duly_marks VALUES ('9d3ccb9d4db9b14d10065538>d52af1162d58db18abf7ba65', 'op_6649075e9850f5c6f557907ac');
INSERT INTO duly_marks VALUES ('e71a36037f89e445e0877e0e=e442ca04b9c487bd5333a504', 'op_6649075e9b2cc4cf4d6b9149d');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a=e442ca04b9c487bd5333a504', 'op_6649075e9b2cc4cf4d6b9149d');
INSERT INTO duly_marks VALUES ('d52af1162d58db18abf7ba65', 'op_6649075e9b2cc4cf4d6b9149d');
INSERT INTO duly_marks VALUES ('d52af1162d58db18abf7ba65@8dd59acad8efe6890fd8f48a', 'op_6649075e9b2cc4cf4d6b9149d');
INSERT INTO duly_marks VALUES ('e71a36037f89e445e0877e0e>d52af1162d58db18abf7ba65', 'op_6649075e9b2cc4cf4d6b9149d');
INSERT INTO duly_marks VALUES ('46bf5770bbca3a27eda59412=2d9ff1caefd22a4689297ec5', 'op_6649075ea1c3d809c4139d989');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a=2d9ff1caefd22a4689297ec5', 'op_6649075ea1c3d809c4139d989');
INSERT INTO duly_marks VALUES ('2316950075d6b826d631b806', 'op_6649075ea1c3d809c4139d989');
INSERT INTO duly_marks VALUES ('2316950075d6b826d631b806@8dd59acad8efe6890fd8f48a', 'op_6649075ea1c3d809c4139d989');
INSERT INTO duly_marks VALUES ('46bf5770bbca3a27eda59412>2316950075d6b826d631b806', 'op_6649075ea1c3d809c4139d989');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a084fb0eb6fcc875011479158546bf5770bbca3a27eda59412op_6649075ea1c3d809c4139d989', 'op_6649075ea1c3d809c4139d989');
INSERT INTO duly_marks VALUES ('37189cb65a3ace8c2df4355d=b3221c3431f7ea89a85f86a3', 'op_6649075ea52635e871fcf6948');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a=b3221c3431f7ea89a85f86a3', 'op_6649075ea52635e871fcf6948');
INSERT INTO duly_marks VALUES ('7079a8338cac7d5cbb7bd10e', 'op_6649075ea52635e871fcf6948');
INSERT INTO duly_marks VALUES ('7079a8338cac7d5cbb7bd10e@8dd59acad8efe6890fd8f48a', 'op_6649075ea52635e871fcf6948');
INSERT INTO duly_marks VALUES ('37189cb65a3ace8c2df4355d>7079a8338cac7d5cbb7bd10e', 'op_6649075ea52635e871fcf6948');
INSERT INTO duly_marks VALUES ('8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a0058aaff6f9330f85e8f00d316649075ea52635e871fcf694837189cb65a3ace8c2df4355d', 'op_6649075ea52635e871fcf6948');
INSERT INTO duly_marks VALUES ('c37f4074a742f390540ed7bb=cbcb532dba7dbc38a827576a', 'op_6649075eac1bc0070b8de3faa');
INSERT INTO duly_marks VALUES ('5a8c1e3897c75c440b38246a=cbcb532dba7dbc38a827576a', 'op_6649075eac1bc0070b8de3faa');
INSERT INTO duly_marks VALUES ('3b461ac6b6181af54ee7e808', 'op_6649075eac1bc0070b8de3faa');
INSERT INTO duly_marks VALUES ('3b461ac6b6181af54ee7e808@5a8c1e3897c75c440b38246a', 'op_6649075eac1bc0070b8de3faa');
INSERT INTO duly_marks VALUES ('c37f4074a742f390540ed7bb>3b461ac6b6181af54ee7e808', 'op_6649075eac1bc0070b8de3faa');
INSERT INTO duly_marks VALUES ('7f9428e05aae69feea0e5d76=c1492900cf4d1c00c21b0ebc', 'op_6649075eb11462f35ce692762');
INSERT INTO duly_marks VALUES ('a514978b8c3f5a5300a7b688!', 'op_6649075eb11462f35ce692762');
INSERT INTO duly_marks VALUES ('671e2c055aff4f9833a54a6b=c1492900cf4d1c00c21b0ebc', 'op_6649075eb11462f35ce692762');
INSERT INTO duly_marks VALUES ('193164962df9609468131dfb', 'op_6649075eb11462f35ce692762');
INSERT INTO duly_marks VALUES ('193164962df9609468131dfb@671e2c055aff4f9833a54a6b', 'op_6649075eb11462f35ce692762');
INSERT INTO duly_marks VALUES ('7f9428e05aae69feea0e5d76>193164962df9609468131dfb', 'op_6649075eb11462f35ce692762');
INSERT INTO duly_marks VALUES ('776b19fa4917567d4d7c7656=1736e0234f5c61b3a738c3a3', 'op_6649075eb4d9a19cf4db8516b');
INSERT INTO duly_marks VALUES ('49364d47a39648e0edc37e52=1736e0234f5c61b3a738c3a3', 'op_6649075eb4d9a19cf4db8516b');
INSERT INTO duly_marks VALUES ('7bf934d81fce1f2e6347de43', 'op_6649075eb4d9a19cf4db8516b');
INSERT INTO duly_marks VALUES ('7bf934d81fce1f2e6347de43@49364d47a39648e0edc37e52', 'op_6649075eb4d9a19cf4db8516b');
INSERT INTO duly_marks VALUES ('776b19fa4917567d4d7c7656>7bf934d81fce1f2e6347de43', 'op_6649075eb4d9a19cf4db8516b');
INSERT INTO duly_marks VALUES ('2e269f2175e4ba801942f80f=fee3aa5546d0e3172e0d9fae', 'op_6649075eb8ab0251a090c715e');
INSERT INTO duly_marks VALUES ('36ce1b6c76767f218f443541=fee3aa5546d0e3172e0d9fae', 'op_6649075eb8ab0251a090c715e');
INSERT INTO duly_marks VALUES ('cf045e2591e98e31738021d1', 'op_6649075eb8ab0251a090c715e');
INSERT INTO duly_marks VALUES ('cf045e2591e98e31738021d1@36ce1b6c76767f218f443541', 'op_6649075eb8ab0251a090c715e');
INSERT INTO duly_marks VALUES ('2e269f2175e4ba801942f80f>cf045e2591e98e31738021d1', 'op_6649075eb8ab0251a090c715e');
INSERT INTO duly_marks VALUES ('36ce1b6c76767f218f443541~bebd1ecb245f07fd9baac6a6bebd1ecb245f07fd9baac6a62e269f2175e4ba801942f80fop_6649075eb8ab0251a090c715e', 'op_6649075eb8ab0251a090c715e');
INSERT INTO duly_operations VALUES ('op_6649075d93658bab4b7bf1d17', 'default', 'alice', 'r0', 'transfer', 'success', 3, 1799421475.721611, 1799421475.734556, NULL, 1, '{"id":"op_6649075d93658bab4b7bf1d17","state":"success","version":3,"created_at":1799421475.721611,"updated_at":1799421475.734556,"tenant":"default","principal":"alice","request":"r0","action":"transfer","key":"ace8f66c-60d1-4187-aeb6-17a586226df2","digests":["c2be78d79ed8981f52a1e444"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a00b1edd574298d658261f58c507ba09e2a8dfb215f5520ad5","charges":[["3d94951595b0b91390ce90ba","450",null]],"sender":"c91ccc86040ada8c","sends":1,"first_sent_at":1799421475.721611,"alive_until":1799421475.734556,"lease_cap":1799422075.721611,"returned":true,"settled_at":1799421475.734556,"pruned":true}', '');
INSERT INTO duly_operations VALUES ('op_6649075e82bfda20424fbb12d', 'default', 'alice', 'r1', 'refund', 'success', 2, 1799421476.486224, 1799421476.501252, NULL, 0, '{"id":"op_6649075e82bfda20424fbb12d","state":"success","version":2,"created_at":1799421476.486224,"updated_at":1799421476.501252,"events":[[1,1799421476.486224,"start","running"],[2,1799421476.501252,"succeed","success"]],"tenant":"default","principal":"alice","request":"r1","action":"refund","arguments":{"order":"paid","amount":450.1},"proposed":{"order":"paid","amount":"450.10"},"resources":["order:paid"],"key":"65c5f571-9086-45b4-9e00-3c5353567f43","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"digests":["14a52204b042341d7d238cca"],"similarity_key":"6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f852d664ae3183a8ce9d4ef455a551b0ef1336332954754ddfb","charges":[["4bf73c17acef37df9e47a7d6","450.10",null]],"sender":"e15ff63ce089228c","sends":1,"first_sent_at":1799421476.486224,"alive_until":1799421476.501252,"lease_cap":1799422076.486224,"returned":true,"value":"450.10","settled_at":1799421476.501252}', '');
INSERT INTO duly_operations VALUES ('op_6649075e88e9c419dea8ccb1a', 'default', 'alice', 'r2', 'refund', 'unknown', 2, 1799421476.507983, 1799421476.516046, NULL, 0, '{"id":"op_6649075e88e9c419dea8ccb1a","state":"unknown","version":2,"created_at":1799421476.507983,"updated_at":1799421476.516046,"events":[[1,1799421476.507983,"start","running"]],"tenant":"default","principal":"alice","request":"r2","action":"refund","arguments":{"order":"lost","amount":5},"resources":["order:lost"],"key":"72c3dbeb-7868-401b-9ae9-725c2b1328b3","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"digests":["52b0bd318d46b45b76b53d64"],"similarity_key":"6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f85c2dc0206ffc769a9f3ed3ef63463b80273d1d8e14542b59e","charges":[["d21c36f12e5ef8b626959754","5",null]],"sender":"b1f132950e597a76","sends":1,"first_sent_at":1799421476.507983,"alive_until":1799421476.516046,"lease_cap":1799422076.507983,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}', '');
INSERT INTO duly_operations VALUES ('op_6649075e8e775dcb46a586707', 'default', 'alice', 'chat', 'refund', 'pending', 2, 1799421476.530787, 1799421476.530787, 1799507876.530787, 0, '{"id":"op_6649075e8e775dcb46a586707","state":"pending","version":2,"created_at":1799421476.530787,"updated_at":1799421476.530787,"due_at":1799507876.530787,"tenant":"default","principal":"alice","request":"chat","run":"run_730c947b3dbcbebb5446b56c3d605d26","prompt_digest":"0ca612a5","action":"refund","arguments":{"order":"large","amount":899},"resources":["order:large"],"key":"6e025ed6-807a-45ca-994f-22b985c7ef48","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"digests":["c3e336778adbeeefd6cd9cc2"],"similarity_key":"6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f8571777152e3ce8c15d8c738f0d7ad931e64b873a7d7e62781","needs":["approval"],"quorums":[{"reason":"The limit on `amount` is 500 per resource, and this call goes over it."}],"errors":[{"code":"approval_required","message":"The limit on `amount` is 500 per resource, and this call goes over it. A person must approve it.","path":""}],"layer":"authorization"}', '');
INSERT INTO duly_operations VALUES ('op_6649075e93129350a37531850', 'default', 'alice', 'r4', 'transfer', 'success', 2, 1799421476.552861, 1799421476.562334, NULL, 0, '{"id":"op_6649075e93129350a37531850","state":"success","version":2,"created_at":1799421476.552861,"updated_at":1799421476.562334,"events":[[1,1799421476.552861,"start","running"],[2,1799421476.562334,"succeed","success"]],"tenant":"default","principal":"alice","request":"r4","action":"transfer","arguments":{"payee":"Bob@Example.com","amount":450},"proposed":{"payee":"Bob@Example.com","amount":"450.00"},"resources":["Payee:Bob@Example.com"],"key":"00001da9-407d-4b8c-be0b-95ff3cb3dcce","digests":["12d8c043e88d1c478684ad44"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a0e646deb5758e19a0351c03c5e485d6890ef620084db14d79","charges":[["cf9f12bef3d2eac8ae77323f","450.00",null]],"sender":"1435e17fd0a4507e","sends":1,"first_sent_at":1799421476.552861,"alive_until":1799421476.562334,"lease_cap":1799422076.552861,"returned":true,"settled_at":1799421476.562334}', '');
INSERT INTO duly_operations VALUES ('op_6649075e9850f5c6f557907ac', 'default', 'alice', 'r5', 'transfer', 'success', 2, 1799421476.571182, 1799421476.578765, NULL, 0, '{"id":"op_6649075e9850f5c6f557907ac","state":"success","version":2,"created_at":1799421476.571182,"updated_at":1799421476.578765,"events":[[1,1799421476.571182,"start","running"],[2,1799421476.578765,"succeed","success"]],"tenant":"default","principal":"alice","request":"r5","action":"transfer","arguments":{"payee":" Eve@Example.com ","amount":300},"resources":["Payee: Eve@Example.com "],"key":"7d36f3b1-771d-4100-8ef9-0925fa22c29d","digests":["d47c6c0d213c7be27bcbe513"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a02ae4b93d76388b393be155539d3ccb9d4db9b14d10065538","charges":[["f2e8928e344b0d90ffb29af6","300",null]],"sender":"c36a77a71e837804","sends":1,"first_sent_at":1799421476.571182,"alive_until":1799421476.578765,"lease_cap":1799422076.571182,"returned":true,"settled_at":1799421476.578765}', '');
INSERT INTO duly_operations VALUES ('op_6649075ea1c3d809c4139d989', 'default', 'alice', 'r7', 'transfer', 'unknown', 2, 1799421476.610017, 1799421476.615283, NULL, 0, '{"id":"op_6649075ea1c3d809c4139d989","state":"unknown","version":2,"created_at":1799421476.610017,"updated_at":1799421476.615283,"events":[[1,1799421476.610017,"start","running"]],"tenant":"default","principal":"alice","request":"r7","action":"transfer","arguments":{"payee":"Lost@Example.com","amount":5},"resources":["Payee:Lost@Example.com"],"key":"4ff12276-bb49-4b9d-89e7-c16a9e9ac525","digests":["2d9ff1caefd22a4689297ec5"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a084fb0eb6fcc875011479158546bf5770bbca3a27eda59412","charges":[["440bcb9dfd689895642044d8","5",null]],"sender":"9e05c5a1337a95f1","sends":1,"first_sent_at":1799421476.610017,"alive_until":1799421476.615283,"lease_cap":1799422076.610017,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}', '');
INSERT INTO duly_operations VALUES ('op_6649075ea52635e871fcf6948', 'default', 'alice', 'r8', 'transfer', 'success', 3, 1799421476.623466, 1799421476.643153, NULL, 0, '{"id":"op_6649075ea52635e871fcf6948","state":"success","version":3,"created_at":1799421476.623466,"updated_at":1799421476.643153,"events":[[1,1799421476.623466,"start","running"]],"tenant":"default","principal":"alice","request":"r8","action":"transfer","arguments":{"payee":"Lost-and-found@Example.com","amount":5},"resources":["Payee:Lost-and-found@Example.com"],"key":"169829d3-a7ac-4a5d-84d0-4d8482026fbf","digests":["b3221c3431f7ea89a85f86a3"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a0058aaff6f9330f85e8f00d3137189cb65a3ace8c2df4355d","charges":[["8dcd2879b97140f25ebbc36b","5",null]],"sender":"c6d12aee62dbda70","sends":1,"first_sent_at":1799421476.623466,"alive_until":1799421476.636317,"lease_cap":1799422076.623466,"settled_at":1799421476.643153,"owed":true}', '');
INSERT INTO duly_operations VALUES ('op_6649075eb11462f35ce692762', 'default', 'alice', 'r10', 'pay_invoice', 'success', 2, 1799421476.672405, 1799421476.676201, NULL, 0, '{"id":"op_6649075eb11462f35ce692762","state":"success","version":2,"created_at":1799421476.672405,"updated_at":1799421476.676201,"events":[[1,1799421476.672405,"start","running"],[2,1799421476.676201,"succeed","success"]],"tenant":"default","principal":"alice","request":"r10","action":"pay_invoice","arguments":{"invoice":"INV-7","amount":70},"resources":["pay_invoice(INV-7)"],"key":"a21c2452-7878-4d4b-b63b-0c94134d8f45","digests":["c1492900cf4d1c00c21b0ebc"],"similarity_key":"671e2c055aff4f9833a54a6b~1446b0eafb820482de0f7f87a95a0e85dbe6c166664f259d7f9428e05aae69feea0e5d76","once":true,"sender":"58d177e8ed51ce87","sends":1,"first_sent_at":1799421476.672405,"alive_until":1799421476.676201,"lease_cap":1799422076.672405,"returned":true,"settled_at":1799421476.676201}', '');
INSERT INTO duly_operations VALUES ('op_6649075eb8ab0251a090c715e', 'default', 'Carol', 'r12', 'post_message', 'unknown', 2, 1799421476.704193, 1799421476.709048, NULL, 0, '{"id":"op_6649075eb8ab0251a090c715e","state":"unknown","version":2,"created_at":1799421476.704193,"updated_at":1799421476.709048,"events":[[1,1799421476.704193,"start","running"]],"tenant":"default","principal":"Carol","request":"r12","action":"post_message","arguments":{"text":"Lost in transit"},"resources":["post_message for Carol"],"key":"6499e1a0-2c39-4fa1-b160-8a1300132603","digests":["fee3aa5546d0e3172e0d9fae"],"similarity_key":"36ce1b6c76767f218f443541~bebd1ecb245f07fd9baac6a6bebd1ecb245f07fd9baac6a62e269f2175e4ba801942f80f","sender":"51ed1c443baf906b","sends":1,"first_sent_at":1799421476.704193,"alive_until":1799421476.709048,"lease_cap":1799422076.704193,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}', '');
INSERT INTO duly_operations VALUES ('op_6649075e9b2cc4cf4d6b9149d', 'default', 'alice', 'r6', 'transfer', 'success', 2, 1799421476.583626, 1799421476.597811, NULL, 0, '{"id":"op_6649075e9b2cc4cf4d6b9149d","state":"success","version":2,"created_at":1799421476.583626,"updated_at":1799421476.597811,"events":[[1,1799421476.583626,"start","running"],[2,1799421476.597811,"succeed","success"]],"tenant":"default","principal":"alice","request":"r6","action":"transfer","arguments":{"payee":"eve@example.com","amount":150},"resources":["Payee:eve@example.com"],"key":"08f68ab0-69d7-4265-832f-81287074986b","digests":["e442ca04b9c487bd5333a504"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a07f678c93a552054df254f677e71a36037f89e445e0877e0e","charges":[["f2e8928e344b0d90ffb29af6","150",null]],"sender":"3dc36c6cb46a251c","sends":1,"first_sent_at":1799421476.583626,"alive_until":1799421476.597811,"lease_cap":1799422076.583626,"returned":true,"settled_at":1799421476.597811}', '');
INSERT INTO duly_operations VALUES ('op_6649075eac1bc0070b8de3faa', 'default', 'alice', 'r9', 'grant_budget', 'success', 2, 1799421476.652116, 1799421476.658239, NULL, 0, '{"id":"op_6649075eac1bc0070b8de3faa","state":"success","version":2,"created_at":1799421476.652116,"updated_at":1799421476.658239,"events":[[1,1799421476.652116,"start","running"],[2,1799421476.658239,"succeed","success"]],"tenant":"default","principal":"alice","request":"r9","action":"grant_budget","arguments":{"team":"OPS","amount":450},"resources":["grant_budget for alice"],"key":"5edc8828-a8c4-4508-aa0c-02881d07b3fc","digests":["cbcb532dba7dbc38a827576a"],"similarity_key":"5a8c1e3897c75c440b38246a~8e9c2b44f4a7ed8aec6e7f85a5e6559624901a24af9489bbc37f4074a742f390540ed7bb","charges":[["2a817dd6b9efbfefa0d9f775","450",86400.0]],"sender":"bdd083816811a4e0","sends":1,"first_sent_at":1799421476.652116,"alive_until":1799421476.658239,"lease_cap":1799422076.652116,"returned":true,"settled_at":1799421476.658239}', '');
INSERT INTO duly_operations VALUES ('op_6649075eb4d9a19cf4db8516b', 'default', 'Carol', 'r11', 'send_mail', 'success', 2, 1799421476.687924, 1799421476.696366, NULL, 0, '{"id":"op_6649075eb4d9a19cf4db8516b","state":"success","version":2,"created_at":1799421476.687924,"updated_at":1799421476.696366,"events":[[1,1799421476.687924,"start","running"],[2,1799421476.696366,"succeed","success"]],"tenant":"default","principal":"Carol","request":"r11","action":"send_mail","arguments":{"recipient":"Dan@Example.com"},"resources":["send_mail for Carol"],"key":"9cba4256-5ac7-4958-b203-68a262e097b9","digests":["1736e0234f5c61b3a738c3a3"],"similarity_key":"49364d47a39648e0edc37e52~5cdd980f1e8b5c737d131ba6cb9640f60e576ba85d3cc6ce776b19fa4917567d4d7c7656","charges":[["cfcf0e27732052437e17c024","1",null]],"sender":"a76df48d1c56f0f2","sends":1,"first_sent_at":1799421476.687924,"alive_until":1799421476.696366,"lease_cap":1799422076.687924,"returned":true,"settled_at":1799421476.696366}', '');
INSERT INTO duly_prune_count VALUES (1);
INSERT INTO duly_receipts VALUES ('5b642aec3f71fc34', 'c0f2db2de7ac0b24', 1799421476.248701);
INSERT INTO duly_receipts VALUES ('68069c94a4ce9b8f', '2736b3041fa1e98b', 1799421476.256754);
INSERT INTO duly_receipts VALUES ('913b33499e8d8c24', 'dfc8df35c02a7996', 1799421476.704193);
INSERT INTO duly_receipts VALUES ('db44222994d18975', '5fa5ffaafdf59347', 1799421476.709048);
INSERT INTO duly_run_entries VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 1, '{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"5e9d4bc5bb75183f","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1,"cache_write_tokens":0},"seconds":0.00021160600044822786,"conversation_id":null},"transcripts":[{"messages":[{"role":"user","content":"Refund 899."},{"role":"assistant","content":"","tool_calls":[{"id":"call_785687b437d7653f23f8cc16","type":"function","function":{"name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_785687b437d7653f23f8cc16","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}}],"request_usages":[["scripted",{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1,"cache_write_tokens":0},1799421476]]}');
INSERT INTO duly_run_entries VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 2, '{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"5e9d4bc5bb75183f","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1,"cache_write_tokens":0},"seconds":0.012515596999946865,"conversation_id":null},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_785687b437d7653f23f8cc16","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"},"operation":"op_6649075e8e775dcb46a586707"}]},"stored":2}],"writes":[{"agent":"agent","key":"","operation":"op_6649075e8e775dcb46a586707","target":{"resources":["order:large"],"is_validated":true},"reply_number":1}]}');
INSERT INTO duly_run_waits VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 'op_6649075e8e775dcb46a586707', '[]');
INSERT INTO duly_runs VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 'default', 'alice', 'chat', 'agent', 'waiting', 2, 1799421476.522309, 1799421476.535907, '037412431b289f4b', 0);
ALTER TABLE ONLY duly_batches
    ADD CONSTRAINT duly_batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_charges
    ADD CONSTRAINT duly_charges_pkey PRIMARY KEY (counter, at);
ALTER TABLE ONLY duly_conversation_messages
    ADD CONSTRAINT duly_conversation_messages_pkey PRIMARY KEY (conversation_id, "position");
ALTER TABLE ONLY duly_conversations
    ADD CONSTRAINT duly_conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_counter_aliases
    ADD CONSTRAINT duly_counter_aliases_pkey PRIMARY KEY (counter, alias);
ALTER TABLE ONLY duly_decisions
    ADD CONSTRAINT duly_decisions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_early_reports
    ADD CONSTRAINT duly_early_reports_pkey PRIMARY KEY (reference_key, tenant);
ALTER TABLE ONLY duly_events
    ADD CONSTRAINT duly_events_pkey PRIMARY KEY (operation_id, version);
ALTER TABLE ONLY duly_fleet_runs
    ADD CONSTRAINT duly_fleet_runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_fleet_waits
    ADD CONSTRAINT duly_fleet_waits_pkey PRIMARY KEY (run_id, subject);
ALTER TABLE ONLY duly_format
    ADD CONSTRAINT duly_format_pkey PRIMARY KEY (version);
ALTER TABLE ONLY duly_marks
    ADD CONSTRAINT duly_marks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY duly_notifications
    ADD CONSTRAINT duly_notifications_pkey PRIMARY KEY (operation_id, receiver);
ALTER TABLE ONLY duly_operations
    ADD CONSTRAINT duly_operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_pause_events
    ADD CONSTRAINT duly_pause_events_pkey PRIMARY KEY (number);
ALTER TABLE ONLY duly_pins
    ADD CONSTRAINT duly_pins_pkey PRIMARY KEY (server, tool);
ALTER TABLE ONLY duly_receipts
    ADD CONSTRAINT duly_receipts_pkey PRIMARY KEY (connection);
ALTER TABLE ONLY duly_released_amounts
    ADD CONSTRAINT duly_released_amounts_pkey PRIMARY KEY (counter, node);
ALTER TABLE ONLY duly_run_entries
    ADD CONSTRAINT duly_run_entries_pkey PRIMARY KEY (run_id, version);
ALTER TABLE ONLY duly_run_waits
    ADD CONSTRAINT duly_run_waits_pkey PRIMARY KEY (run_id, operation_id);
ALTER TABLE ONLY duly_runs
    ADD CONSTRAINT duly_runs_pkey PRIMARY KEY (id);
CREATE INDEX duly_batches_by_request ON duly_batches USING btree (fingerprint, request);
CREATE INDEX duly_batches_open ON duly_batches USING btree (id) WHERE (state <> 'done'::text);
CREATE INDEX duly_batches_owed ON duly_batches USING btree (fingerprint) WHERE (owed = 1);
CREATE INDEX duly_decisions_by_series ON duly_decisions USING btree (series, id);
CREATE INDEX duly_decisions_by_tenant ON duly_decisions USING btree (tenant, observed, id);
CREATE INDEX duly_operations_by_state ON duly_operations USING btree (state, id) WHERE (state <> 'success'::text);
CREATE INDEX duly_operations_by_tenant ON duly_operations USING btree (tenant, created_at, id);
CREATE INDEX duly_operations_changed_late ON duly_operations USING btree (tenant, updated_at) WHERE (updated_at > (created_at + (30)::double precision));
CREATE INDEX duly_operations_unusual ON duly_operations USING btree (tenant, state, created_at, id) WHERE ((state <> 'running'::text) AND (state <> 'success'::text));
CREATE INDEX duly_operations_unusual_by_principal ON duly_operations USING btree (tenant, substr(principal, 1, 100), state, created_at, id) WHERE ((state <> 'running'::text) AND (state <> 'success'::text));
CREATE INDEX duly_runs_by_state ON duly_runs USING btree (state, id);
ALTER TABLE ONLY duly_fleet_runs
    ADD CONSTRAINT duly_fleet_runs_id_fkey FOREIGN KEY (id) REFERENCES duly_runs(id) ON DELETE CASCADE;
ALTER TABLE ONLY duly_fleet_waits
    ADD CONSTRAINT duly_fleet_waits_run_id_fkey FOREIGN KEY (run_id) REFERENCES duly_runs(id) ON DELETE CASCADE;
