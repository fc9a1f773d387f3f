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
INSERT INTO "duly_charges" VALUES('2a817dd6b9efbfefa0d9f775',1799421474.1878789,'op_6649075c529607f727878f6e2','450','450',1799507874.1878789);
INSERT INTO "duly_charges" VALUES('3d94951595b0b91390ce90ba',1799421473.6008313,'op_6649075bbf792accba26ea60d','450','450',NULL);
INSERT INTO "duly_charges" VALUES('440bcb9dfd689895642044d8',1799421474.1785739,'op_6649075c5051db5d0683aed88','5','5',NULL);
INSERT INTO "duly_charges" VALUES('4bf73c17acef37df9e47a7d6',1799421474.074539,'op_6649075c36d94579deaa25df4','450.10','450.10',NULL);
INSERT INTO "duly_charges" VALUES('8dcd2879b97140f25ebbc36b',1799421474.1819863,'op_6649075c512976917ac77784a','5','5',NULL);
INSERT INTO "duly_charges" VALUES('cf9f12bef3d2eac8ae77323f',1799421474.1696758,'op_6649075c4dfa6d70f2e5c0c47','450.00','450.00',NULL);
INSERT INTO "duly_charges" VALUES('cfcf0e27732052437e17c024',1799421474.1963639,'op_6649075c54ad081aa1b2847b0','1','1',NULL);
INSERT INTO "duly_charges" VALUES('d21c36f12e5ef8b626959754',1799421474.0803485,'op_6649075c381994752e0356bae','5','5',NULL);
INSERT INTO "duly_charges" VALUES('f2e8928e344b0d90ffb29af6',1799421474.1728454,'op_6649075c4eeea7cfbc6429079','300','300',NULL);
INSERT INTO "duly_charges" VALUES('f2e8928e344b0d90ffb29af6',1799421474.1765986,'op_6649075c4fd7abc4cf4e6ec98','150','450',NULL);
CREATE TABLE duly_conversation_messages (
    conversation_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    message TEXT NOT NULL,
    PRIMARY KEY (conversation_id, position)
);
CREATE TABLE duly_conversations (
    id TEXT PRIMARY KEY,
    updated_at DOUBLE PRECISION NOT NULL,
    holder TEXT NOT NULL,
    held_until DOUBLE PRECISION NOT NULL,
    context_position INTEGER NOT NULL,
    context TEXT NOT NULL
);
CREATE TABLE duly_counter_aliases (
    counter TEXT NOT NULL,
    alias TEXT NOT NULL,
    PRIMARY KEY (counter, alias)
) WITHOUT ROWID;
CREATE TABLE duly_decisions (
    id TEXT PRIMARY KEY,
    series TEXT NOT NULL,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    action TEXT NOT NULL,
    code TEXT NOT NULL,
    verdict TEXT NOT NULL,
    observed INTEGER NOT NULL,
    call_count BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    record TEXT NOT NULL
);
CREATE TABLE duly_early_reports (
    reference_key TEXT NOT NULL,
    tenant TEXT NOT NULL,
    applied INTEGER NOT NULL,
    evidence TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (reference_key, tenant)
);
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
INSERT INTO "duly_events" VALUES('op_6649075c381994752e0356bae',2,1799421474.0829022,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6649075c472640281be761ff3',1,1799421474.1637893,'propose','pending','','approval_required');
INSERT INTO "duly_events" VALUES('op_6649075c5051db5d0683aed88',2,1799421474.1802652,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6649075c512976917ac77784a',2,1799421474.184227,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6649075c512976917ac77784a',3,1799421474.1856852,'resolve_applied','success','manager','');
INSERT INTO "duly_events" VALUES('op_6649075c55eb289b0d34ceb66',2,1799421474.2029629,'doubt','unknown','','tool_error');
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
INSERT INTO "duly_format" VALUES(6);
CREATE TABLE duly_marks (
    name TEXT PRIMARY KEY,
    operation_id TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "duly_marks" VALUES('008f7bb740de019df072aa6e','op_6649075bbf792accba26ea60d');
INSERT INTO "duly_marks" VALUES('008f7bb740de019df072aa6e@8dd59acad8efe6890fd8f48a','op_6649075bbf792accba26ea60d');
INSERT INTO "duly_marks" VALUES('07ba09e2a8dfb215f5520ad5=c2be78d79ed8981f52a1e444','op_6649075bbf792accba26ea60d');
INSERT INTO "duly_marks" VALUES('07ba09e2a8dfb215f5520ad5>008f7bb740de019df072aa6e','op_6649075bbf792accba26ea60d');
INSERT INTO "duly_marks" VALUES('193164962df9609468131dfb','op_6649075c53d86546b6fe28ef0');
INSERT INTO "duly_marks" VALUES('193164962df9609468131dfb@671e2c055aff4f9833a54a6b','op_6649075c53d86546b6fe28ef0');
INSERT INTO "duly_marks" VALUES('2316950075d6b826d631b806','op_6649075c5051db5d0683aed88');
INSERT INTO "duly_marks" VALUES('2316950075d6b826d631b806@8dd59acad8efe6890fd8f48a','op_6649075c5051db5d0683aed88');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7','op_6649075c36d94579deaa25df4');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a','op_6649075c36d94579deaa25df4');
INSERT INTO "duly_marks" VALUES('2e269f2175e4ba801942f80f=fee3aa5546d0e3172e0d9fae','op_6649075c55eb289b0d34ceb66');
INSERT INTO "duly_marks" VALUES('2e269f2175e4ba801942f80f>cf045e2591e98e31738021d1','op_6649075c55eb289b0d34ceb66');
INSERT INTO "duly_marks" VALUES('3463b80273d1d8e14542b59e=52b0bd318d46b45b76b53d64','op_6649075c381994752e0356bae');
INSERT INTO "duly_marks" VALUES('3463b80273d1d8e14542b59e>e5b157393b7386ea0bdb90ff','op_6649075c381994752e0356bae');
INSERT INTO "duly_marks" VALUES('36ce1b6c76767f218f443541=fee3aa5546d0e3172e0d9fae','op_6649075c55eb289b0d34ceb66');
INSERT INTO "duly_marks" VALUES('36ce1b6c76767f218f443541~bebd1ecb245f07fd9baac6a6bebd1ecb245f07fd9baac6a62e269f2175e4ba801942f80fop_6649075c55eb289b0d34ceb66','op_6649075c55eb289b0d34ceb66');
INSERT INTO "duly_marks" VALUES('37189cb65a3ace8c2df4355d=b3221c3431f7ea89a85f86a3','op_6649075c512976917ac77784a');
INSERT INTO "duly_marks" VALUES('37189cb65a3ace8c2df4355d>7079a8338cac7d5cbb7bd10e','op_6649075c512976917ac77784a');
INSERT INTO "duly_marks" VALUES('3b461ac6b6181af54ee7e808','op_6649075c529607f727878f6e2');
INSERT INTO "duly_marks" VALUES('3b461ac6b6181af54ee7e808@5a8c1e3897c75c440b38246a','op_6649075c529607f727878f6e2');
INSERT INTO "duly_marks" VALUES('46bf5770bbca3a27eda59412=2d9ff1caefd22a4689297ec5','op_6649075c5051db5d0683aed88');
INSERT INTO "duly_marks" VALUES('46bf5770bbca3a27eda59412>2316950075d6b826d631b806','op_6649075c5051db5d0683aed88');
INSERT INTO "duly_marks" VALUES('49364d47a39648e0edc37e52=1736e0234f5c61b3a738c3a3','op_6649075c54ad081aa1b2847b0');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb#96186ad4fed8a0d17ded1c78','op_6649075c36d94579deaa25df4');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb=14a52204b042341d7d238cca','op_6649075c36d94579deaa25df4');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb>2b42e8161c103ba46e3002f7','op_6649075c36d94579deaa25df4');
INSERT INTO "duly_marks" VALUES('5a8c1e3897c75c440b38246a=cbcb532dba7dbc38a827576a','op_6649075c529607f727878f6e2');
INSERT INTO "duly_marks" VALUES('671e2c055aff4f9833a54a6b=c1492900cf4d1c00c21b0ebc','op_6649075c53d86546b6fe28ef0');
INSERT INTO "duly_marks" VALUES('6d19c05c08b7db19e050d14a=14a52204b042341d7d238cca','op_6649075c36d94579deaa25df4');
INSERT INTO "duly_marks" VALUES('6d19c05c08b7db19e050d14a=52b0bd318d46b45b76b53d64','op_6649075c381994752e0356bae');
INSERT INTO "duly_marks" VALUES('6d19c05c08b7db19e050d14a=c3e336778adbeeefd6cd9cc2','op_6649075c472640281be761ff3');
INSERT INTO "duly_marks" VALUES('6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f85c2dc0206ffc769a9f3ed3ef63463b80273d1d8e14542b59eop_6649075c381994752e0356bae','op_6649075c381994752e0356bae');
INSERT INTO "duly_marks" VALUES('7079a8338cac7d5cbb7bd10e','op_6649075c512976917ac77784a');
INSERT INTO "duly_marks" VALUES('7079a8338cac7d5cbb7bd10e@8dd59acad8efe6890fd8f48a','op_6649075c512976917ac77784a');
INSERT INTO "duly_marks" VALUES('776b19fa4917567d4d7c7656=1736e0234f5c61b3a738c3a3','op_6649075c54ad081aa1b2847b0');
INSERT INTO "duly_marks" VALUES('776b19fa4917567d4d7c7656>7bf934d81fce1f2e6347de43','op_6649075c54ad081aa1b2847b0');
INSERT INTO "duly_marks" VALUES('7bf934d81fce1f2e6347de43','op_6649075c54ad081aa1b2847b0');
INSERT INTO "duly_marks" VALUES('7bf934d81fce1f2e6347de43@49364d47a39648e0edc37e52','op_6649075c54ad081aa1b2847b0');
INSERT INTO "duly_marks" VALUES('7f9428e05aae69feea0e5d76=c1492900cf4d1c00c21b0ebc','op_6649075c53d86546b6fe28ef0');
INSERT INTO "duly_marks" VALUES('7f9428e05aae69feea0e5d76>193164962df9609468131dfb','op_6649075c53d86546b6fe28ef0');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a=12d8c043e88d1c478684ad44','op_6649075c4dfa6d70f2e5c0c47');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a=2d9ff1caefd22a4689297ec5','op_6649075c5051db5d0683aed88');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a=b3221c3431f7ea89a85f86a3','op_6649075c512976917ac77784a');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a=c2be78d79ed8981f52a1e444','op_6649075bbf792accba26ea60d');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a=d47c6c0d213c7be27bcbe513','op_6649075c4eeea7cfbc6429079');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a=e442ca04b9c487bd5333a504','op_6649075c4fd7abc4cf4e6ec98');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a0058aaff6f9330f85e8f00d316649075c512976917ac77784a37189cb65a3ace8c2df4355d','op_6649075c512976917ac77784a');
INSERT INTO "duly_marks" VALUES('8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a084fb0eb6fcc875011479158546bf5770bbca3a27eda59412op_6649075c5051db5d0683aed88','op_6649075c5051db5d0683aed88');
INSERT INTO "duly_marks" VALUES('90f1926368b2271a75b4d16e','op_6649075c4dfa6d70f2e5c0c47');
INSERT INTO "duly_marks" VALUES('90f1926368b2271a75b4d16e@8dd59acad8efe6890fd8f48a','op_6649075c4dfa6d70f2e5c0c47');
INSERT INTO "duly_marks" VALUES('9d3ccb9d4db9b14d10065538=d47c6c0d213c7be27bcbe513','op_6649075c4eeea7cfbc6429079');
INSERT INTO "duly_marks" VALUES('9d3ccb9d4db9b14d10065538>d52af1162d58db18abf7ba65','op_6649075c4eeea7cfbc6429079');
INSERT INTO "duly_marks" VALUES('a514978b8c3f5a5300a7b688!','op_6649075c53d86546b6fe28ef0');
INSERT INTO "duly_marks" VALUES('c37f4074a742f390540ed7bb=cbcb532dba7dbc38a827576a','op_6649075c529607f727878f6e2');
INSERT INTO "duly_marks" VALUES('c37f4074a742f390540ed7bb>3b461ac6b6181af54ee7e808','op_6649075c529607f727878f6e2');
INSERT INTO "duly_marks" VALUES('cf045e2591e98e31738021d1','op_6649075c55eb289b0d34ceb66');
INSERT INTO "duly_marks" VALUES('cf045e2591e98e31738021d1@36ce1b6c76767f218f443541','op_6649075c55eb289b0d34ceb66');
INSERT INTO "duly_marks" VALUES('d52af1162d58db18abf7ba65','op_6649075c4fd7abc4cf4e6ec98');
INSERT INTO "duly_marks" VALUES('d52af1162d58db18abf7ba65@8dd59acad8efe6890fd8f48a','op_6649075c4fd7abc4cf4e6ec98');
INSERT INTO "duly_marks" VALUES('e485d6890ef620084db14d79=12d8c043e88d1c478684ad44','op_6649075c4dfa6d70f2e5c0c47');
INSERT INTO "duly_marks" VALUES('e485d6890ef620084db14d79>90f1926368b2271a75b4d16e','op_6649075c4dfa6d70f2e5c0c47');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff','op_6649075c381994752e0356bae');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a','op_6649075c381994752e0356bae');
INSERT INTO "duly_marks" VALUES('e71a36037f89e445e0877e0e=e442ca04b9c487bd5333a504','op_6649075c4fd7abc4cf4e6ec98');
INSERT INTO "duly_marks" VALUES('e71a36037f89e445e0877e0e>d52af1162d58db18abf7ba65','op_6649075c4fd7abc4cf4e6ec98');
INSERT INTO "duly_marks" VALUES('ee7d1e3f075043f50703148a#777d98b0dc018e9866c0233c','op_6649075c472640281be761ff3');
INSERT INTO "duly_marks" VALUES('ee7d1e3f075043f50703148a=c3e336778adbeeefd6cd9cc2','op_6649075c472640281be761ff3');
CREATE TABLE duly_notifications (
    operation_id TEXT NOT NULL,
    receiver TEXT NOT NULL,
    version INTEGER NOT NULL,
    state TEXT NOT NULL,
    attempt_count INTEGER NOT NULL,
    due_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (operation_id, receiver)
) WITHOUT ROWID;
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
, running_key TEXT NOT NULL DEFAULT '');
INSERT INTO "duly_operations" VALUES('op_6649075bbf792accba26ea60d','default','alice','r0','transfer','success',3,1799421473.6008313,1799421473.6054666,NULL,1,'{"id":"op_6649075bbf792accba26ea60d","state":"success","version":3,"created_at":1799421473.6008313,"updated_at":1799421473.6054666,"tenant":"default","principal":"alice","request":"r0","action":"transfer","key":"12226872-12de-4f8f-8d03-ea35aff001a2","digests":["c2be78d79ed8981f52a1e444"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a00b1edd574298d658261f58c507ba09e2a8dfb215f5520ad5","charges":[["3d94951595b0b91390ce90ba","450",null]],"sender":"f03baebaefb79342","sends":1,"first_sent_at":1799421473.6008313,"alive_until":1799421473.6054666,"lease_cap":1799422073.6008313,"returned":true,"settled_at":1799421473.6054666,"pruned":true}','');
INSERT INTO "duly_operations" VALUES('op_6649075c36d94579deaa25df4','default','alice','r1','refund','success',2,1799421474.074539,1799421474.0781357,NULL,0,'{"id":"op_6649075c36d94579deaa25df4","state":"success","version":2,"created_at":1799421474.074539,"updated_at":1799421474.0781357,"events":[[1,1799421474.074539,"start","running"],[2,1799421474.0781357,"succeed","success"]],"tenant":"default","principal":"alice","request":"r1","action":"refund","arguments":{"order":"paid","amount":450.1},"proposed":{"order":"paid","amount":"450.10"},"resources":["order:paid"],"key":"80593070-bdb0-4675-948e-e6950e4f5b36","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"digests":["14a52204b042341d7d238cca"],"similarity_key":"6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f852d664ae3183a8ce9d4ef455a551b0ef1336332954754ddfb","charges":[["4bf73c17acef37df9e47a7d6","450.10",null]],"sender":"df886f20ad4ce394","sends":1,"first_sent_at":1799421474.074539,"alive_until":1799421474.0781357,"lease_cap":1799422074.074539,"returned":true,"value":"450.10","settled_at":1799421474.0781357}','');
INSERT INTO "duly_operations" VALUES('op_6649075c381994752e0356bae','default','alice','r2','refund','unknown',2,1799421474.0803485,1799421474.0829022,NULL,0,'{"id":"op_6649075c381994752e0356bae","state":"unknown","version":2,"created_at":1799421474.0803485,"updated_at":1799421474.0829022,"events":[[1,1799421474.0803485,"start","running"]],"tenant":"default","principal":"alice","request":"r2","action":"refund","arguments":{"order":"lost","amount":5},"resources":["order:lost"],"key":"1fd0f3d9-a384-4bd4-8593-1bf94214ad54","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"digests":["52b0bd318d46b45b76b53d64"],"similarity_key":"6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f85c2dc0206ffc769a9f3ed3ef63463b80273d1d8e14542b59e","charges":[["d21c36f12e5ef8b626959754","5",null]],"sender":"46d53cdc11de8834","sends":1,"first_sent_at":1799421474.0803485,"alive_until":1799421474.0829022,"lease_cap":1799422074.0803485,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}','');
INSERT INTO "duly_operations" VALUES('op_6649075c472640281be761ff3','default','alice','chat','refund','pending',2,1799421474.1637893,1799421474.1637893,1799507874.1637893,0,'{"id":"op_6649075c472640281be761ff3","state":"pending","version":2,"created_at":1799421474.1637893,"updated_at":1799421474.1637893,"due_at":1799507874.1637893,"tenant":"default","principal":"alice","request":"chat","run":"run_730c947b3dbcbebb5446b56c3d605d26","prompt_digest":"0ca612a5","action":"refund","arguments":{"order":"large","amount":899},"resources":["order:large"],"key":"328f7593-e977-403e-abe2-da870de4588f","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"digests":["c3e336778adbeeefd6cd9cc2"],"similarity_key":"6d19c05c08b7db19e050d14a~8e9c2b44f4a7ed8aec6e7f8571777152e3ce8c15d8c738f0d7ad931e64b873a7d7e62781","needs":["approval"],"quorums":[{"reason":"The limit on `amount` is 500 per resource, and this call goes over it."}],"errors":[{"code":"approval_required","message":"The limit on `amount` is 500 per resource, and this call goes over it. A person must approve it.","path":""}],"layer":"authorization"}','');
INSERT INTO "duly_operations" VALUES('op_6649075c4dfa6d70f2e5c0c47','default','alice','r4','transfer','success',2,1799421474.1696758,1799421474.171747,NULL,0,'{"id":"op_6649075c4dfa6d70f2e5c0c47","state":"success","version":2,"created_at":1799421474.1696758,"updated_at":1799421474.171747,"events":[[1,1799421474.1696758,"start","running"],[2,1799421474.171747,"succeed","success"]],"tenant":"default","principal":"alice","request":"r4","action":"transfer","arguments":{"payee":"Bob@Example.com","amount":450},"proposed":{"payee":"Bob@Example.com","amount":"450.00"},"resources":["Payee:Bob@Example.com"],"key":"e02591bd-cf4a-4211-a40e-8357f43b439f","digests":["12d8c043e88d1c478684ad44"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a0e646deb5758e19a0351c03c5e485d6890ef620084db14d79","charges":[["cf9f12bef3d2eac8ae77323f","450.00",null]],"sender":"c72160af0c1745bb","sends":1,"first_sent_at":1799421474.1696758,"alive_until":1799421474.171747,"lease_cap":1799422074.1696758,"returned":true,"settled_at":1799421474.171747}','');
INSERT INTO "duly_operations" VALUES('op_6649075c4eeea7cfbc6429079','default','alice','r5','transfer','success',2,1799421474.1728454,1799421474.175555,NULL,0,'{"id":"op_6649075c4eeea7cfbc6429079","state":"success","version":2,"created_at":1799421474.1728454,"updated_at":1799421474.175555,"events":[[1,1799421474.1728454,"start","running"],[2,1799421474.175555,"succeed","success"]],"tenant":"default","principal":"alice","request":"r5","action":"transfer","arguments":{"payee":" Eve@Example.com ","amount":300},"resources":["Payee: Eve@Example.com "],"key":"0617ec11-7dbf-48a5-b0d8-0ad4bf72cc18","digests":["d47c6c0d213c7be27bcbe513"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a02ae4b93d76388b393be155539d3ccb9d4db9b14d10065538","charges":[["f2e8928e344b0d90ffb29af6","300",null]],"sender":"f2a34cea4c984ceb","sends":1,"first_sent_at":1799421474.1728454,"alive_until":1799421474.175555,"lease_cap":1799422074.1728454,"returned":true,"settled_at":1799421474.175555}','');
INSERT INTO "duly_operations" VALUES('op_6649075c4fd7abc4cf4e6ec98','default','alice','r6','transfer','success',2,1799421474.1765986,1799421474.1776118,NULL,0,'{"id":"op_6649075c4fd7abc4cf4e6ec98","state":"success","version":2,"created_at":1799421474.1765985,"updated_at":1799421474.1776118,"events":[[1,1799421474.1765985,"start","running"],[2,1799421474.1776118,"succeed","success"]],"tenant":"default","principal":"alice","request":"r6","action":"transfer","arguments":{"payee":"eve@example.com","amount":150},"resources":["Payee:eve@example.com"],"key":"95717f4f-6df5-4002-9e00-0c6085873034","digests":["e442ca04b9c487bd5333a504"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a07f678c93a552054df254f677e71a36037f89e445e0877e0e","charges":[["f2e8928e344b0d90ffb29af6","150",null]],"sender":"2268d5e34753d9dd","sends":1,"first_sent_at":1799421474.1765985,"alive_until":1799421474.1776118,"lease_cap":1799422074.1765985,"returned":true,"settled_at":1799421474.1776118}','');
INSERT INTO "duly_operations" VALUES('op_6649075c5051db5d0683aed88','default','alice','r7','transfer','unknown',2,1799421474.1785739,1799421474.1802652,NULL,0,'{"id":"op_6649075c5051db5d0683aed88","state":"unknown","version":2,"created_at":1799421474.1785738,"updated_at":1799421474.1802652,"events":[[1,1799421474.1785738,"start","running"]],"tenant":"default","principal":"alice","request":"r7","action":"transfer","arguments":{"payee":"Lost@Example.com","amount":5},"resources":["Payee:Lost@Example.com"],"key":"11d421e1-a425-4f97-a0dc-b5e20f4b922d","digests":["2d9ff1caefd22a4689297ec5"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a084fb0eb6fcc875011479158546bf5770bbca3a27eda59412","charges":[["440bcb9dfd689895642044d8","5",null]],"sender":"6a11f6b0c876b6fa","sends":1,"first_sent_at":1799421474.1785738,"alive_until":1799421474.1802652,"lease_cap":1799422074.1785738,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}','');
INSERT INTO "duly_operations" VALUES('op_6649075c512976917ac77784a','default','alice','r8','transfer','success',3,1799421474.1819863,1799421474.1856852,NULL,0,'{"id":"op_6649075c512976917ac77784a","state":"success","version":3,"created_at":1799421474.1819863,"updated_at":1799421474.1856852,"events":[[1,1799421474.1819863,"start","running"]],"tenant":"default","principal":"alice","request":"r8","action":"transfer","arguments":{"payee":"Lost-and-found@Example.com","amount":5},"resources":["Payee:Lost-and-found@Example.com"],"key":"6bfa5523-33ce-415b-92f4-12d3b02e230c","digests":["b3221c3431f7ea89a85f86a3"],"similarity_key":"8dd59acad8efe6890fd8f48a~5fdf67076ad3e9d5273311a0058aaff6f9330f85e8f00d3137189cb65a3ace8c2df4355d","charges":[["8dcd2879b97140f25ebbc36b","5",null]],"sender":"9527563e38bfe56d","sends":1,"first_sent_at":1799421474.1819863,"alive_until":1799421474.184227,"lease_cap":1799422074.1819863,"settled_at":1799421474.1856852,"owed":true}','');
INSERT INTO "duly_operations" VALUES('op_6649075c529607f727878f6e2','default','alice','r9','grant_budget','success',2,1799421474.1878789,1799421474.1906347,NULL,0,'{"id":"op_6649075c529607f727878f6e2","state":"success","version":2,"created_at":1799421474.1878788,"updated_at":1799421474.1906347,"events":[[1,1799421474.1878788,"start","running"],[2,1799421474.1906347,"succeed","success"]],"tenant":"default","principal":"alice","request":"r9","action":"grant_budget","arguments":{"team":"OPS","amount":450},"resources":["grant_budget for alice"],"key":"e9f678d5-39ef-4c87-8abd-9a7d2fc1d0c6","digests":["cbcb532dba7dbc38a827576a"],"similarity_key":"5a8c1e3897c75c440b38246a~8e9c2b44f4a7ed8aec6e7f85a5e6559624901a24af9489bbc37f4074a742f390540ed7bb","charges":[["2a817dd6b9efbfefa0d9f775","450",86400.0]],"sender":"bd1e514fe4ee28f2","sends":1,"first_sent_at":1799421474.1878788,"alive_until":1799421474.1906347,"lease_cap":1799422074.1878788,"returned":true,"settled_at":1799421474.1906347}','');
INSERT INTO "duly_operations" VALUES('op_6649075c53d86546b6fe28ef0','default','alice','r10','pay_invoice','success',2,1799421474.1929364,1799421474.1947069,NULL,0,'{"id":"op_6649075c53d86546b6fe28ef0","state":"success","version":2,"created_at":1799421474.1929364,"updated_at":1799421474.194707,"events":[[1,1799421474.1929364,"start","running"],[2,1799421474.194707,"succeed","success"]],"tenant":"default","principal":"alice","request":"r10","action":"pay_invoice","arguments":{"invoice":"INV-7","amount":70},"resources":["pay_invoice(INV-7)"],"key":"0442114a-7480-4ed0-a528-22eea6aabbf4","digests":["c1492900cf4d1c00c21b0ebc"],"similarity_key":"671e2c055aff4f9833a54a6b~1446b0eafb820482de0f7f87a95a0e85dbe6c166664f259d7f9428e05aae69feea0e5d76","once":true,"sender":"70af3f9607b3d5bb","sends":1,"first_sent_at":1799421474.1929364,"alive_until":1799421474.194707,"lease_cap":1799422074.1929364,"returned":true,"settled_at":1799421474.194707}','');
INSERT INTO "duly_operations" VALUES('op_6649075c54ad081aa1b2847b0','default','Carol','r11','send_mail','success',2,1799421474.1963639,1799421474.1985807,NULL,0,'{"id":"op_6649075c54ad081aa1b2847b0","state":"success","version":2,"created_at":1799421474.196364,"updated_at":1799421474.1985807,"events":[[1,1799421474.196364,"start","running"],[2,1799421474.1985807,"succeed","success"]],"tenant":"default","principal":"Carol","request":"r11","action":"send_mail","arguments":{"recipient":"Dan@Example.com"},"resources":["send_mail for Carol"],"key":"4685e0d0-7bce-4dfa-8147-ba2d398cb351","digests":["1736e0234f5c61b3a738c3a3"],"similarity_key":"49364d47a39648e0edc37e52~5cdd980f1e8b5c737d131ba6cb9640f60e576ba85d3cc6ce776b19fa4917567d4d7c7656","charges":[["cfcf0e27732052437e17c024","1",null]],"sender":"dfb016fa6b2c5dce","sends":1,"first_sent_at":1799421474.196364,"alive_until":1799421474.1985807,"lease_cap":1799422074.196364,"returned":true,"settled_at":1799421474.1985807}','');
INSERT INTO "duly_operations" VALUES('op_6649075c55eb289b0d34ceb66','default','Carol','r12','post_message','unknown',2,1799421474.2014179,1799421474.2029629,NULL,0,'{"id":"op_6649075c55eb289b0d34ceb66","state":"unknown","version":2,"created_at":1799421474.201418,"updated_at":1799421474.2029629,"events":[[1,1799421474.201418,"start","running"]],"tenant":"default","principal":"Carol","request":"r12","action":"post_message","arguments":{"text":"Lost in transit"},"resources":["post_message for Carol"],"key":"e63e6054-2d66-48f3-82f5-1a69abcdb641","digests":["fee3aa5546d0e3172e0d9fae"],"similarity_key":"36ce1b6c76767f218f443541~bebd1ecb245f07fd9baac6a6bebd1ecb245f07fd9baac6a62e269f2175e4ba801942f80f","sender":"0019ae1ae4a95620","sends":1,"first_sent_at":1799421474.201418,"alive_until":1799421474.2029629,"lease_cap":1799422074.201418,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}','');
CREATE TABLE duly_pause_events (
    number BIGINT PRIMARY KEY,
    at DOUBLE PRECISION NOT NULL,
    event TEXT NOT NULL,
    tool TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    reason TEXT NOT NULL
);
CREATE TABLE duly_pauses (
    tool TEXT NOT NULL,
    tenant TEXT NOT NULL,
    actor TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    reason TEXT NOT NULL
);
CREATE TABLE duly_pins (
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    served_as TEXT NOT NULL,
    definition TEXT NOT NULL,
    pinned_by TEXT NOT NULL,
    pinned_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (server, tool)
);
CREATE TABLE duly_prune_count (operation_count BIGINT NOT NULL);
INSERT INTO "duly_prune_count" VALUES(1);
CREATE TABLE duly_receipts (
    connection TEXT PRIMARY KEY,
    token TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL
);
CREATE TABLE duly_released_amounts (
    counter TEXT NOT NULL,
    node BIGINT NOT NULL,
    amount TEXT NOT NULL,
    PRIMARY KEY (counter, node)
) WITHOUT ROWID;
CREATE TABLE duly_run_entries (
    run_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (run_id, version)
);
INSERT INTO "duly_run_entries" VALUES('run_730c947b3dbcbebb5446b56c3d605d26',1,'{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"525f978069083152","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1,"cache_write_tokens":0},"seconds":0.00038385900006687734,"conversation_id":null},"transcripts":[{"messages":[{"role":"user","content":"Refund 899."},{"role":"assistant","content":"","tool_calls":[{"id":"call_bc9c57247bd30deda15a2ac9","type":"function","function":{"name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_bc9c57247bd30deda15a2ac9","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}}],"request_usages":[["scripted",{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1,"cache_write_tokens":0},1799421474]]}');
INSERT INTO "duly_run_entries" VALUES('run_730c947b3dbcbebb5446b56c3d605d26',2,'{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"525f978069083152","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1,"cache_write_tokens":0},"seconds":0.0289206479992572,"conversation_id":null},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_bc9c57247bd30deda15a2ac9","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"},"operation":"op_6649075c472640281be761ff3"}]},"stored":2}],"writes":[{"agent":"agent","key":"","operation":"op_6649075c472640281be761ff3","target":{"resources":["order:large"],"is_validated":true},"reply_number":1}]}');
CREATE TABLE duly_run_waits (
    run_id TEXT NOT NULL,
    operation_id TEXT NOT NULL,
    scopes TEXT,
    PRIMARY KEY (run_id, operation_id)
) WITHOUT ROWID;
INSERT INTO "duly_run_waits" VALUES('run_730c947b3dbcbebb5446b56c3d605d26','op_6649075c472640281be761ff3','[]');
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
INSERT INTO "duly_runs" VALUES('run_730c947b3dbcbebb5446b56c3d605d26','default','alice','chat','agent','waiting',2,1799421474.1385851,1799421474.1661117,'19c1014bbffca348',0.0);
CREATE INDEX duly_operations_by_state ON duly_operations (state, id) WHERE state <> 'success';
CREATE INDEX duly_batches_by_request ON duly_batches (fingerprint, request);
CREATE INDEX duly_batches_owed ON duly_batches (fingerprint) WHERE owed = 1;
CREATE INDEX duly_batches_open ON duly_batches (id) WHERE state <> 'done';
CREATE INDEX duly_runs_by_state ON duly_runs (state, id);
CREATE INDEX duly_operations_by_tenant ON duly_operations (tenant, created_at, id);
CREATE INDEX duly_operations_unusual ON duly_operations (tenant, state, created_at, id)
WHERE state <> 'running' AND state <> 'success';
CREATE INDEX duly_operations_changed_late ON duly_operations (tenant, updated_at) WHERE updated_at > created_at + 30;
CREATE INDEX duly_operations_unusual_by_principal
ON duly_operations (tenant, substr(principal, 1, 100), state, created_at, id)
WHERE state <> 'running' AND state <> 'success';
CREATE INDEX duly_decisions_by_series ON duly_decisions (series, id);
CREATE INDEX duly_decisions_by_tenant ON duly_decisions (tenant, observed, id);
COMMIT;
