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
    record text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE duly_pins (
    server text NOT NULL COLLATE pg_catalog."C",
    tool text NOT NULL COLLATE pg_catalog."C",
    served_as text NOT NULL COLLATE pg_catalog."C",
    definition text NOT NULL COLLATE pg_catalog."C",
    pinned_by text NOT NULL COLLATE pg_catalog."C",
    pinned_at double precision NOT NULL
);
CREATE TABLE duly_receipts (
    connection text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL COLLATE pg_catalog."C",
    at double precision NOT NULL
);
CREATE TABLE duly_run_entries (
    run_id text NOT NULL COLLATE pg_catalog."C",
    version integer NOT NULL,
    entry text NOT NULL COLLATE pg_catalog."C"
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
INSERT INTO duly_charges VALUES ('00e63787188d70f66f7ddf9e', 1799415430.144071, 'op_6648f0d82b82f79bac0d62e85', '450', '450', NULL);
INSERT INTO duly_charges VALUES ('4bf73c17acef37df9e47a7d6', 1799415431.195802, 'op_6648f0d946a6fce3b27aafd47', '450.10', '450.10', NULL);
INSERT INTO duly_charges VALUES ('d21c36f12e5ef8b626959754', 1799415431.203362, 'op_6648f0d9488e08f2c42354b90', '5', '5', NULL);
INSERT INTO duly_charges VALUES ('a62bd88435776d625c216c34', 1799415431.219484, 'op_6648f0d94c7e27c3585c701e6', '450.00', '450.00', NULL);
INSERT INTO duly_charges VALUES ('7e59e5e7e87009fc4c083521', 1799415431.225114, 'op_6648f0d94de1964429b1aae5b', '300', '300', NULL);
INSERT INTO duly_charges VALUES ('8fb265eddadfb2f85f84ffd5', 1799415431.230527, 'op_6648f0d94f301398b3515f534', '150', '150', NULL);
INSERT INTO duly_charges VALUES ('a1e40ec79220927e961212ee', 1799415431.235627, 'op_6648f0d95072276ad95dffa15', '5', '5', NULL);
INSERT INTO duly_charges VALUES ('daa9d226c0ebc1a538eaafe4', 1799415431.254023, 'op_6648f0d954efefbcea4a0bcff', '5', '5', NULL);
INSERT INTO duly_charges VALUES ('42c93c24ae96a5c0265c6b59', 1799415431.273534, 'op_6648f0d959b08aafb8dcad8d0', '450', '450', 1799501831.273534);
INSERT INTO duly_charges VALUES ('cfcf0e27732052437e17c024', 1799415431.301259, 'op_6648f0d96076d5bd584c46805', '1', '1', NULL);
INSERT INTO duly_events VALUES ('op_6648f0d946a6fce3b27aafd47', 1, 1799415431.195802, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d946a6fce3b27aafd47', 2, 1799415431.20043, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d9488e08f2c42354b90', 1, 1799415431.203362, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d9488e08f2c42354b90', 2, 1799415431.206892, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_events VALUES ('op_6648f0d94b0b4022e8959bace', 1, 1799415431.213551, 'propose', 'pending', '', 'approval_required');
INSERT INTO duly_events VALUES ('op_6648f0d94c7e27c3585c701e6', 1, 1799415431.219484, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d94c7e27c3585c701e6', 2, 1799415431.222667, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d94de1964429b1aae5b', 1, 1799415431.225114, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d94de1964429b1aae5b', 2, 1799415431.228193, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d94f301398b3515f534', 1, 1799415431.230527, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d94f301398b3515f534', 2, 1799415431.233408, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d95072276ad95dffa15', 1, 1799415431.235627, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d95072276ad95dffa15', 2, 1799415431.24505, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_events VALUES ('op_6648f0d954efefbcea4a0bcff', 1, 1799415431.254023, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d954efefbcea4a0bcff', 2, 1799415431.259934, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_events VALUES ('op_6648f0d954efefbcea4a0bcff', 3, 1799415431.267463, 'resolve_applied', 'success', 'manager', '');
INSERT INTO duly_events VALUES ('op_6648f0d959b08aafb8dcad8d0', 1, 1799415431.273534, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d959b08aafb8dcad8d0', 2, 1799415431.280473, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d95d95e61109d4022c0', 1, 1799415431.289472, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d95d95e61109d4022c0', 2, 1799415431.296567, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d96076d5bd584c46805', 1, 1799415431.301259, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d96076d5bd584c46805', 2, 1799415431.308518, 'succeed', 'success', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d96362d0f9c3926488e', 1, 1799415431.31323, 'start', 'running', '', '');
INSERT INTO duly_events VALUES ('op_6648f0d96362d0f9c3926488e', 2, 1799415431.320823, 'doubt', 'unknown', '', 'tool_error');
INSERT INTO duly_format VALUES (1);
INSERT INTO duly_format VALUES (2);
INSERT INTO duly_format VALUES (3);
INSERT INTO duly_format VALUES (4);
INSERT INTO duly_format VALUES (5);
INSERT INTO duly_marks VALUES ('07ba09e2a8dfb215f5520ad5=c2be78d79ed8981f52a1e444', 'op_6648f0d82b82f79bac0d62e85');
INSERT INTO duly_marks VALUES ('2cebb6fc2a0dcb80b118adb0@8dd59acad8efe6890fd8f48a=c2be78d79ed8981f52a1e444', 'op_6648f0d82b82f79bac0d62e85');
INSERT INTO duly_marks VALUES ('2cebb6fc2a0dcb80b118adb0', 'op_6648f0d82b82f79bac0d62e85');
INSERT INTO duly_marks VALUES ('2cebb6fc2a0dcb80b118adb0@8dd59acad8efe6890fd8f48a', 'op_6648f0d82b82f79bac0d62e85');
INSERT INTO duly_marks VALUES ('551b0ef1336332954754ddfb#96186ad4fed8a0d17ded1c78', 'op_6648f0d946a6fce3b27aafd47');
INSERT INTO duly_marks VALUES ('551b0ef1336332954754ddfb=14a52204b042341d7d238cca', 'op_6648f0d946a6fce3b27aafd47');
INSERT INTO duly_marks VALUES ('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a=14a52204b042341d7d238cca', 'op_6648f0d946a6fce3b27aafd47');
INSERT INTO duly_marks VALUES ('2b42e8161c103ba46e3002f7', 'op_6648f0d946a6fce3b27aafd47');
INSERT INTO duly_marks VALUES ('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a', 'op_6648f0d946a6fce3b27aafd47');
INSERT INTO duly_marks VALUES ('3463b80273d1d8e14542b59e=52b0bd318d46b45b76b53d64', 'op_6648f0d9488e08f2c42354b90');
INSERT INTO duly_marks VALUES ('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a=52b0bd318d46b45b76b53d64', 'op_6648f0d9488e08f2c42354b90');
INSERT INTO duly_marks VALUES ('e5b157393b7386ea0bdb90ff', 'op_6648f0d9488e08f2c42354b90');
INSERT INTO duly_marks VALUES ('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a', 'op_6648f0d9488e08f2c42354b90');
INSERT INTO duly_marks VALUES ('ee7d1e3f075043f50703148a#6187f1fb910d0e427c9a90f9', 'op_6648f0d94b0b4022e8959bace');
INSERT INTO duly_marks VALUES ('ee7d1e3f075043f50703148a=c3e336778adbeeefd6cd9cc2', 'op_6648f0d94b0b4022e8959bace');
INSERT INTO duly_marks VALUES ('43f291d15274b481c0b33e22@6d19c05c08b7db19e050d14a=c3e336778adbeeefd6cd9cc2', 'op_6648f0d94b0b4022e8959bace');
INSERT INTO duly_marks VALUES ('e485d6890ef620084db14d79=12d8c043e88d1c478684ad44', 'op_6648f0d94c7e27c3585c701e6');
INSERT INTO duly_marks VALUES ('6158c93a83c9603217266e1d@8dd59acad8efe6890fd8f48a=12d8c043e88d1c478684ad44', 'op_6648f0d94c7e27c3585c701e6');
INSERT INTO duly_marks VALUES ('6158c93a83c9603217266e1d', 'op_6648f0d94c7e27c3585c701e6');
INSERT INTO duly_marks VALUES ('6158c93a83c9603217266e1d@8dd59acad8efe6890fd8f48a', 'op_6648f0d94c7e27c3585c701e6');
INSERT INTO duly_marks VALUES ('9d3ccb9d4db9b14d10065538=d47c6c0d213c7be27bcbe513', 'op_6648f0d94de1964429b1aae5b');
INSERT INTO duly_marks VALUES ('7ba01b26559b00fbf4bcd9a1@8dd59acad8efe6890fd8f48a=d47c6c0d213c7be27bcbe513', 'op_6648f0d94de1964429b1aae5b');
INSERT INTO duly_marks VALUES ('7ba01b26559b00fbf4bcd9a1', 'op_6648f0d94de1964429b1aae5b');
INSERT INTO duly_marks VALUES ('7ba01b26559b00fbf4bcd9a1@8dd59acad8efe6890fd8f48a', 'op_6648f0d94de1964429b1aae5b');
INSERT INTO duly_marks VALUES ('e71a36037f89e445e0877e0e=e442ca04b9c487bd5333a504', 'op_6648f0d94f301398b3515f534');
INSERT INTO duly_marks VALUES ('3720365f6cfbd80b6c46073b@8dd59acad8efe6890fd8f48a=e442ca04b9c487bd5333a504', 'op_6648f0d94f301398b3515f534');
INSERT INTO duly_marks VALUES ('3720365f6cfbd80b6c46073b', 'op_6648f0d94f301398b3515f534');
INSERT INTO duly_marks VALUES ('3720365f6cfbd80b6c46073b@8dd59acad8efe6890fd8f48a', 'op_6648f0d94f301398b3515f534');
INSERT INTO duly_marks VALUES ('46bf5770bbca3a27eda59412=2d9ff1caefd22a4689297ec5', 'op_6648f0d95072276ad95dffa15');
INSERT INTO duly_marks VALUES ('93bb9e0d1e20e218d9617a31@8dd59acad8efe6890fd8f48a=2d9ff1caefd22a4689297ec5', 'op_6648f0d95072276ad95dffa15');
INSERT INTO duly_marks VALUES ('93bb9e0d1e20e218d9617a31', 'op_6648f0d95072276ad95dffa15');
INSERT INTO duly_marks VALUES ('93bb9e0d1e20e218d9617a31@8dd59acad8efe6890fd8f48a', 'op_6648f0d95072276ad95dffa15');
INSERT INTO duly_marks VALUES ('37189cb65a3ace8c2df4355d=b3221c3431f7ea89a85f86a3', 'op_6648f0d954efefbcea4a0bcff');
INSERT INTO duly_marks VALUES ('f7dabfc571beaab73bf1f4be@8dd59acad8efe6890fd8f48a=b3221c3431f7ea89a85f86a3', 'op_6648f0d954efefbcea4a0bcff');
INSERT INTO duly_marks VALUES ('f7dabfc571beaab73bf1f4be', 'op_6648f0d954efefbcea4a0bcff');
INSERT INTO duly_marks VALUES ('f7dabfc571beaab73bf1f4be@8dd59acad8efe6890fd8f48a', 'op_6648f0d954efefbcea4a0bcff');
INSERT INTO duly_marks VALUES ('c37f4074a742f390540ed7bb=cbcb532dba7dbc38a827576a', 'op_6648f0d959b08aafb8dcad8d0');
INSERT INTO duly_marks VALUES ('3b461ac6b6181af54ee7e808@5a8c1e3897c75c440b38246a=cbcb532dba7dbc38a827576a', 'op_6648f0d959b08aafb8dcad8d0');
INSERT INTO duly_marks VALUES ('3b461ac6b6181af54ee7e808', 'op_6648f0d959b08aafb8dcad8d0');
INSERT INTO duly_marks VALUES ('3b461ac6b6181af54ee7e808@5a8c1e3897c75c440b38246a', 'op_6648f0d959b08aafb8dcad8d0');
INSERT INTO duly_marks VALUES ('7f9428e05aae69feea0e5d76=c1492900cf4d1c00c21b0ebc', 'op_6648f0d95d95e61109d4022c0');
INSERT INTO duly_marks VALUES ('892a79925303edad81448d73!', 'op_6648f0d95d95e61109d4022c0');
INSERT INTO duly_marks VALUES ('3ac3fd05bb63734170f4c316@671e2c055aff4f9833a54a6b=c1492900cf4d1c00c21b0ebc', 'op_6648f0d95d95e61109d4022c0');
INSERT INTO duly_marks VALUES ('3ac3fd05bb63734170f4c316', 'op_6648f0d95d95e61109d4022c0');
INSERT INTO duly_marks VALUES ('3ac3fd05bb63734170f4c316@671e2c055aff4f9833a54a6b', 'op_6648f0d95d95e61109d4022c0');
INSERT INTO duly_marks VALUES ('776b19fa4917567d4d7c7656=1736e0234f5c61b3a738c3a3', 'op_6648f0d96076d5bd584c46805');
INSERT INTO duly_marks VALUES ('7bf934d81fce1f2e6347de43@49364d47a39648e0edc37e52=1736e0234f5c61b3a738c3a3', 'op_6648f0d96076d5bd584c46805');
INSERT INTO duly_marks VALUES ('7bf934d81fce1f2e6347de43', 'op_6648f0d96076d5bd584c46805');
INSERT INTO duly_marks VALUES ('7bf934d81fce1f2e6347de43@49364d47a39648e0edc37e52', 'op_6648f0d96076d5bd584c46805');
INSERT INTO duly_marks VALUES ('2e269f2175e4ba801942f80f=fee3aa5546d0e3172e0d9fae', 'op_6648f0d96362d0f9c3926488e');
INSERT INTO duly_marks VALUES ('cf045e2591e98e31738021d1@36ce1b6c76767f218f443541=fee3aa5546d0e3172e0d9fae', 'op_6648f0d96362d0f9c3926488e');
INSERT INTO duly_marks VALUES ('cf045e2591e98e31738021d1', 'op_6648f0d96362d0f9c3926488e');
INSERT INTO duly_marks VALUES ('cf045e2591e98e31738021d1@36ce1b6c76767f218f443541', 'op_6648f0d96362d0f9c3926488e');
INSERT INTO duly_operations VALUES ('op_6648f0d82b82f79bac0d62e85', 'default', 'alice', 'r0', 'transfer', 'success', 3, 1799415430.144071, 1799415430.15137, NULL, 1, '{"id":"op_6648f0d82b82f79bac0d62e85","state":"success","version":3,"created_at":1799415430.144071,"updated_at":1799415430.15137,"tenant":"default","principal":"alice","request":"r0","action":"transfer","digests":["c2be78d79ed8981f52a1e444"],"key":"45f9a941-7748-44da-836a-60bf27b33628","charges":[["00e63787188d70f66f7ddf9e","450",null]],"sender":"a9882a2b404b2420","sends":1,"first_sent_at":1799415430.144071,"alive_until":1799415430.15137,"lease_cap":1799416030.144071,"returned":true,"pruned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d946a6fce3b27aafd47', 'default', 'alice', 'r1', 'refund', 'success', 2, 1799415431.195802, 1799415431.20043, NULL, 0, '{"id":"op_6648f0d946a6fce3b27aafd47","state":"success","version":2,"created_at":1799415431.195802,"updated_at":1799415431.20043,"tenant":"default","principal":"alice","request":"r1","action":"refund","arguments":{"order":"paid","amount":450.1},"proposed":{"order":"paid","amount":"450.10"},"resources":["order:paid"],"digests":["14a52204b042341d7d238cca"],"key":"376d09f0-a1cd-4348-a397-b2698c0d4ec0","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"charges":[["4bf73c17acef37df9e47a7d6","450.10",null]],"sender":"32dad83838b3a27e","sends":1,"first_sent_at":1799415431.195802,"alive_until":1799415431.20043,"lease_cap":1799416031.195802,"returned":true,"value":"450.10"}');
INSERT INTO duly_operations VALUES ('op_6648f0d9488e08f2c42354b90', 'default', 'alice', 'r2', 'refund', 'unknown', 2, 1799415431.203362, 1799415431.206892, NULL, 0, '{"id":"op_6648f0d9488e08f2c42354b90","state":"unknown","version":2,"created_at":1799415431.203362,"updated_at":1799415431.206892,"tenant":"default","principal":"alice","request":"r2","action":"refund","arguments":{"order":"lost","amount":5},"resources":["order:lost"],"digests":["52b0bd318d46b45b76b53d64"],"key":"c43f311c-3cc9-40ac-ae3f-43fdf875d42f","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"charges":[["d21c36f12e5ef8b626959754","5",null]],"sender":"471ba44627712bb0","sends":1,"first_sent_at":1799415431.203362,"alive_until":1799415431.206892,"lease_cap":1799416031.203362,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d94b0b4022e8959bace', 'default', 'alice', 'chat', 'refund', 'pending', 1, 1799415431.213551, 1799415431.213551, 1799501831.213551, 0, '{"id":"op_6648f0d94b0b4022e8959bace","state":"pending","version":1,"created_at":1799415431.213551,"updated_at":1799415431.213551,"due_at":1799501831.213551,"tenant":"default","principal":"alice","request":"chat","action":"refund","arguments":{"order":"large","amount":899},"resources":["order:large"],"digests":["c3e336778adbeeefd6cd9cc2"],"key":"d60858c5-3987-48bc-9ac0-786cb353d03b","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"needs":["approval"],"errors":[{"code":"approval_required","message":"The limit on `amount` is 500 per resource, and this call goes over it, so a person must approve it.","path":""}],"layer":"authorization"}');
INSERT INTO duly_operations VALUES ('op_6648f0d94c7e27c3585c701e6', 'default', 'alice', 'r4', 'transfer', 'success', 2, 1799415431.219484, 1799415431.222667, NULL, 0, '{"id":"op_6648f0d94c7e27c3585c701e6","state":"success","version":2,"created_at":1799415431.219484,"updated_at":1799415431.222667,"tenant":"default","principal":"alice","request":"r4","action":"transfer","arguments":{"payee":"Bob@Example.com","amount":450},"proposed":{"payee":"Bob@Example.com","amount":"450.00"},"resources":["Payee:Bob@Example.com"],"digests":["12d8c043e88d1c478684ad44"],"key":"a534a5dd-42a9-48f7-9fef-cae6d1341ca0","charges":[["a62bd88435776d625c216c34","450.00",null]],"sender":"58e0f301075fcf5f","sends":1,"first_sent_at":1799415431.219484,"alive_until":1799415431.222667,"lease_cap":1799416031.219484,"returned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d94de1964429b1aae5b', 'default', 'alice', 'r5', 'transfer', 'success', 2, 1799415431.225114, 1799415431.228193, NULL, 0, '{"id":"op_6648f0d94de1964429b1aae5b","state":"success","version":2,"created_at":1799415431.225114,"updated_at":1799415431.228193,"tenant":"default","principal":"alice","request":"r5","action":"transfer","arguments":{"payee":" Eve@Example.com ","amount":300},"resources":["Payee: Eve@Example.com "],"digests":["d47c6c0d213c7be27bcbe513"],"key":"33cc549a-1812-494a-8aba-4c1568046ce1","charges":[["7e59e5e7e87009fc4c083521","300",null]],"sender":"270f856cfa2035d3","sends":1,"first_sent_at":1799415431.225114,"alive_until":1799415431.228193,"lease_cap":1799416031.225114,"returned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d94f301398b3515f534', 'default', 'alice', 'r6', 'transfer', 'success', 2, 1799415431.230527, 1799415431.233408, NULL, 0, '{"id":"op_6648f0d94f301398b3515f534","state":"success","version":2,"created_at":1799415431.230527,"updated_at":1799415431.233408,"tenant":"default","principal":"alice","request":"r6","action":"transfer","arguments":{"payee":"eve@example.com","amount":150},"resources":["Payee:eve@example.com"],"digests":["e442ca04b9c487bd5333a504"],"key":"8b2c6fb2-6bde-41dd-b6dc-4999e5a3a7d6","charges":[["8fb265eddadfb2f85f84ffd5","150",null]],"sender":"4b61f86158807524","sends":1,"first_sent_at":1799415431.230527,"alive_until":1799415431.233408,"lease_cap":1799416031.230527,"returned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d95072276ad95dffa15', 'default', 'alice', 'r7', 'transfer', 'unknown', 2, 1799415431.235627, 1799415431.24505, NULL, 0, '{"id":"op_6648f0d95072276ad95dffa15","state":"unknown","version":2,"created_at":1799415431.235627,"updated_at":1799415431.24505,"tenant":"default","principal":"alice","request":"r7","action":"transfer","arguments":{"payee":"Lost@Example.com","amount":5},"resources":["Payee:Lost@Example.com"],"digests":["2d9ff1caefd22a4689297ec5"],"key":"54456270-608b-4187-b145-73767fd010dc","charges":[["a1e40ec79220927e961212ee","5",null]],"sender":"7c9f9fbe176ebaa8","sends":1,"first_sent_at":1799415431.235627,"alive_until":1799415431.24505,"lease_cap":1799416031.235627,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d954efefbcea4a0bcff', 'default', 'alice', 'r8', 'transfer', 'success', 3, 1799415431.254023, 1799415431.267463, NULL, 0, '{"id":"op_6648f0d954efefbcea4a0bcff","state":"success","version":3,"created_at":1799415431.254023,"updated_at":1799415431.267463,"tenant":"default","principal":"alice","request":"r8","action":"transfer","arguments":{"payee":"Lost-and-found@Example.com","amount":5},"resources":["Payee:Lost-and-found@Example.com"],"digests":["b3221c3431f7ea89a85f86a3"],"key":"5ad1ce19-f70b-48b2-abd3-80101cb92582","charges":[["daa9d226c0ebc1a538eaafe4","5",null]],"sender":"0fd6e280e13a336f","sends":1,"first_sent_at":1799415431.254023,"alive_until":1799415431.259934,"lease_cap":1799416031.254023,"owed":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d959b08aafb8dcad8d0', 'default', 'alice', 'r9', 'grant_budget', 'success', 2, 1799415431.273534, 1799415431.280473, NULL, 0, '{"id":"op_6648f0d959b08aafb8dcad8d0","state":"success","version":2,"created_at":1799415431.273534,"updated_at":1799415431.280473,"tenant":"default","principal":"alice","request":"r9","action":"grant_budget","arguments":{"team":"OPS","amount":450},"resources":["grant_budget for alice"],"digests":["cbcb532dba7dbc38a827576a"],"key":"5e96d2fe-a964-4608-ba0d-306e5a7d0259","charges":[["42c93c24ae96a5c0265c6b59","450",86400.0]],"sender":"224236e5d4f1baa5","sends":1,"first_sent_at":1799415431.273534,"alive_until":1799415431.280473,"lease_cap":1799416031.273534,"returned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d95d95e61109d4022c0', 'default', 'alice', 'r10', 'pay_invoice', 'success', 2, 1799415431.289472, 1799415431.296567, NULL, 0, '{"id":"op_6648f0d95d95e61109d4022c0","state":"success","version":2,"created_at":1799415431.289472,"updated_at":1799415431.296567,"tenant":"default","principal":"alice","request":"r10","action":"pay_invoice","arguments":{"invoice":"INV-7","amount":70},"resources":["pay_invoice(INV-7)"],"digests":["c1492900cf4d1c00c21b0ebc"],"once":true,"key":"e7ce4dbb-cd98-49c5-8708-45bd6b00d7c3","sender":"0df5f2970673fffa","sends":1,"first_sent_at":1799415431.289472,"alive_until":1799415431.296567,"lease_cap":1799416031.289472,"returned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d96076d5bd584c46805', 'default', 'Carol', 'r11', 'send_mail', 'success', 2, 1799415431.301259, 1799415431.308518, NULL, 0, '{"id":"op_6648f0d96076d5bd584c46805","state":"success","version":2,"created_at":1799415431.301259,"updated_at":1799415431.308518,"tenant":"default","principal":"Carol","request":"r11","action":"send_mail","arguments":{"recipient":"Dan@Example.com"},"resources":["send_mail for Carol"],"digests":["1736e0234f5c61b3a738c3a3"],"key":"052ed16a-bec4-4a64-b464-a7b00d2394ab","charges":[["cfcf0e27732052437e17c024","1",null]],"sender":"5196394382eea864","sends":1,"first_sent_at":1799415431.301259,"alive_until":1799415431.308518,"lease_cap":1799416031.301259,"returned":true}');
INSERT INTO duly_operations VALUES ('op_6648f0d96362d0f9c3926488e', 'default', 'Carol', 'r12', 'post_message', 'unknown', 2, 1799415431.31323, 1799415431.320823, NULL, 0, '{"id":"op_6648f0d96362d0f9c3926488e","state":"unknown","version":2,"created_at":1799415431.31323,"updated_at":1799415431.320823,"tenant":"default","principal":"Carol","request":"r12","action":"post_message","arguments":{"text":"Lost in transit"},"resources":["post_message for Carol"],"digests":["fee3aa5546d0e3172e0d9fae"],"key":"9b694531-883f-410c-9329-bb7b1fd3f5f5","sender":"d5c939f42e344d9b","sends":1,"first_sent_at":1799415431.31323,"alive_until":1799415431.320823,"lease_cap":1799416031.31323,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
INSERT INTO duly_receipts VALUES ('9d8e2d248600f200', '82816f9890c9c776', 1799415431.036758);
INSERT INTO duly_receipts VALUES ('59ac34831f36dc9f', '9c28d0954993b450', 1799415431.044513);
INSERT INTO duly_receipts VALUES ('cac826652d3278b9', '3e99086e1159dd50', 1799415431.31323);
INSERT INTO duly_receipts VALUES ('009b83c58974dd28', '6bd403f8cd350eed', 1799415431.320823);
INSERT INTO duly_run_entries VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 1, '{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"75154c602023d630","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.00014628400003857678},"transcripts":[{"messages":[{"role":"user","content":"Refund 899."},{"role":"assistant","content":"","tool_calls":[{"id":"call_ded421135e5a4b45afe278e9","type":"function","function":{"name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_ded421135e5a4b45afe278e9","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}}]}');
INSERT INTO duly_run_entries VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 2, '{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"75154c602023d630","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.005914286000006541},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_ded421135e5a4b45afe278e9","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"},"operation":"op_6648f0d94b0b4022e8959bace"}]},"stored":2}],"writes":[{"agent":"agent","key":"","resources":["order:large"],"operation":"op_6648f0d94b0b4022e8959bace"}]}');
INSERT INTO duly_runs VALUES ('run_730c947b3dbcbebb5446b56c3d605d26', 'default', 'alice', 'chat', 'agent', 'waiting', 2, 1799415431.21064, 1799415431.217, '3e372f8a581a86fe', 0);
ALTER TABLE ONLY duly_batches
    ADD CONSTRAINT duly_batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_charges
    ADD CONSTRAINT duly_charges_pkey PRIMARY KEY (counter, at);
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
ALTER TABLE ONLY duly_operations
    ADD CONSTRAINT duly_operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY duly_pins
    ADD CONSTRAINT duly_pins_pkey PRIMARY KEY (server, tool);
ALTER TABLE ONLY duly_receipts
    ADD CONSTRAINT duly_receipts_pkey PRIMARY KEY (connection);
ALTER TABLE ONLY duly_run_entries
    ADD CONSTRAINT duly_run_entries_pkey PRIMARY KEY (run_id, version);
ALTER TABLE ONLY duly_runs
    ADD CONSTRAINT duly_runs_pkey PRIMARY KEY (id);
CREATE INDEX duly_batches_by_request ON duly_batches USING btree (fingerprint, request);
CREATE INDEX duly_batches_open ON duly_batches USING btree (id) WHERE (state <> 'done'::text);
CREATE INDEX duly_batches_owed ON duly_batches USING btree (fingerprint) WHERE (owed = 1);
CREATE INDEX duly_operations_by_state ON duly_operations USING btree (state, id) WHERE (state <> 'success'::text);
CREATE INDEX duly_operations_by_tenant ON duly_operations USING btree (tenant, created_at, id);
CREATE INDEX duly_operations_changed_late ON duly_operations USING btree (tenant, updated_at) WHERE (updated_at > (created_at + (30)::double precision));
CREATE INDEX duly_operations_unusual ON duly_operations USING btree (tenant, state, created_at, id) WHERE ((state <> 'running'::text) AND (state <> 'success'::text));
CREATE INDEX duly_operations_unusual_by_principal ON duly_operations USING btree (tenant, principal, state, created_at, id) WHERE ((state <> 'running'::text) AND (state <> 'success'::text));
CREATE INDEX duly_runs_by_state ON duly_runs USING btree (state, id);
ALTER TABLE ONLY duly_fleet_runs
    ADD CONSTRAINT duly_fleet_runs_id_fkey FOREIGN KEY (id) REFERENCES duly_runs(id) ON DELETE CASCADE;
ALTER TABLE ONLY duly_fleet_waits
    ADD CONSTRAINT duly_fleet_waits_run_id_fkey FOREIGN KEY (run_id) REFERENCES duly_runs(id) ON DELETE CASCADE;
