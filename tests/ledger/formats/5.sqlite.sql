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
INSERT INTO "duly_charges" VALUES('00e63787188d70f66f7ddf9e',1799415427.692153,'op_6648f0d5eb94ebc0dd9b24b61','450','450',NULL);
INSERT INTO "duly_charges" VALUES('42c93c24ae96a5c0265c6b59',1799415428.3165016,'op_6648f0d687cf2e2619540f919','450','450',1799501828.3165016);
INSERT INTO "duly_charges" VALUES('4bf73c17acef37df9e47a7d6',1799415428.1710489,'op_6648f0d66445280db011f131c','450.10','450.10',NULL);
INSERT INTO "duly_charges" VALUES('7e59e5e7e87009fc4c083521',1799415428.2804132,'op_6648f0d67f014cea7a42740a5','300','300',NULL);
INSERT INTO "duly_charges" VALUES('8fb265eddadfb2f85f84ffd5',1799415428.2884586,'op_6648f0d680f7c1db5bee0da59','150','150',NULL);
INSERT INTO "duly_charges" VALUES('a1e40ec79220927e961212ee',1799415428.2964649,'op_6648f0d682ebfcb8f86c6b85e','5','5',NULL);
INSERT INTO "duly_charges" VALUES('a62bd88435776d625c216c34',1799415428.2727447,'op_6648f0d67d206a33c526f61d5','450.00','450.00',NULL);
INSERT INTO "duly_charges" VALUES('cfcf0e27732052437e17c024',1799415428.3325629,'op_6648f0d68bb88dcf53d6c2fb8','1','1',NULL);
INSERT INTO "duly_charges" VALUES('d21c36f12e5ef8b626959754',1799415428.1728373,'op_6648f0d664be632e759e561d1','5','5',NULL);
INSERT INTO "duly_charges" VALUES('daa9d226c0ebc1a538eaafe4',1799415428.3045957,'op_6648f0d684e774a46e9898e7c','5','5',NULL);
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
INSERT INTO "duly_events" VALUES('op_6648f0d66445280db011f131c',1,1799415428.1710489,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d66445280db011f131c',2,1799415428.1721444,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d664be632e759e561d1',1,1799415428.1728373,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d664be632e759e561d1',2,1799415428.1739614,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6648f0d67a6c20a16a29fe952',1,1799415428.2616684,'propose','pending','','approval_required');
INSERT INTO "duly_events" VALUES('op_6648f0d67d206a33c526f61d5',1,1799415428.2727447,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d67d206a33c526f61d5',2,1799415428.2761591,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d67f014cea7a42740a5',1,1799415428.2804132,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d67f014cea7a42740a5',2,1799415428.2841609,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d680f7c1db5bee0da59',1,1799415428.2884586,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d680f7c1db5bee0da59',2,1799415428.2921565,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d682ebfcb8f86c6b85e',1,1799415428.2964649,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d682ebfcb8f86c6b85e',2,1799415428.3004048,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6648f0d684e774a46e9898e7c',1,1799415428.3045957,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d684e774a46e9898e7c',2,1799415428.3083425,'doubt','unknown','','tool_error');
INSERT INTO "duly_events" VALUES('op_6648f0d684e774a46e9898e7c',3,1799415428.3116241,'resolve_applied','success','manager','');
INSERT INTO "duly_events" VALUES('op_6648f0d687cf2e2619540f919',1,1799415428.3165016,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d687cf2e2619540f919',2,1799415428.3201795,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d689c9a55490b7bf750',1,1799415428.3246546,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d689c9a55490b7bf750',2,1799415428.3282189,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d68bb88dcf53d6c2fb8',1,1799415428.3325629,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d68bb88dcf53d6c2fb8',2,1799415428.3362134,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648f0d68da896f5cfe9cd09f',1,1799415428.3404656,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648f0d68da896f5cfe9cd09f',2,1799415428.3443458,'doubt','unknown','','tool_error');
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
INSERT INTO "duly_marks" VALUES('07ba09e2a8dfb215f5520ad5=c2be78d79ed8981f52a1e444','op_6648f0d5eb94ebc0dd9b24b61');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7','op_6648f0d66445280db011f131c');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a','op_6648f0d66445280db011f131c');
INSERT INTO "duly_marks" VALUES('2b42e8161c103ba46e3002f7@6d19c05c08b7db19e050d14a=14a52204b042341d7d238cca','op_6648f0d66445280db011f131c');
INSERT INTO "duly_marks" VALUES('2cebb6fc2a0dcb80b118adb0','op_6648f0d5eb94ebc0dd9b24b61');
INSERT INTO "duly_marks" VALUES('2cebb6fc2a0dcb80b118adb0@8dd59acad8efe6890fd8f48a','op_6648f0d5eb94ebc0dd9b24b61');
INSERT INTO "duly_marks" VALUES('2cebb6fc2a0dcb80b118adb0@8dd59acad8efe6890fd8f48a=c2be78d79ed8981f52a1e444','op_6648f0d5eb94ebc0dd9b24b61');
INSERT INTO "duly_marks" VALUES('2e269f2175e4ba801942f80f=fee3aa5546d0e3172e0d9fae','op_6648f0d68da896f5cfe9cd09f');
INSERT INTO "duly_marks" VALUES('3463b80273d1d8e14542b59e=52b0bd318d46b45b76b53d64','op_6648f0d664be632e759e561d1');
INSERT INTO "duly_marks" VALUES('37189cb65a3ace8c2df4355d=b3221c3431f7ea89a85f86a3','op_6648f0d684e774a46e9898e7c');
INSERT INTO "duly_marks" VALUES('3720365f6cfbd80b6c46073b','op_6648f0d680f7c1db5bee0da59');
INSERT INTO "duly_marks" VALUES('3720365f6cfbd80b6c46073b@8dd59acad8efe6890fd8f48a','op_6648f0d680f7c1db5bee0da59');
INSERT INTO "duly_marks" VALUES('3720365f6cfbd80b6c46073b@8dd59acad8efe6890fd8f48a=e442ca04b9c487bd5333a504','op_6648f0d680f7c1db5bee0da59');
INSERT INTO "duly_marks" VALUES('3ac3fd05bb63734170f4c316','op_6648f0d689c9a55490b7bf750');
INSERT INTO "duly_marks" VALUES('3ac3fd05bb63734170f4c316@671e2c055aff4f9833a54a6b','op_6648f0d689c9a55490b7bf750');
INSERT INTO "duly_marks" VALUES('3ac3fd05bb63734170f4c316@671e2c055aff4f9833a54a6b=c1492900cf4d1c00c21b0ebc','op_6648f0d689c9a55490b7bf750');
INSERT INTO "duly_marks" VALUES('3b461ac6b6181af54ee7e808','op_6648f0d687cf2e2619540f919');
INSERT INTO "duly_marks" VALUES('3b461ac6b6181af54ee7e808@5a8c1e3897c75c440b38246a','op_6648f0d687cf2e2619540f919');
INSERT INTO "duly_marks" VALUES('3b461ac6b6181af54ee7e808@5a8c1e3897c75c440b38246a=cbcb532dba7dbc38a827576a','op_6648f0d687cf2e2619540f919');
INSERT INTO "duly_marks" VALUES('43f291d15274b481c0b33e22@6d19c05c08b7db19e050d14a=c3e336778adbeeefd6cd9cc2','op_6648f0d67a6c20a16a29fe952');
INSERT INTO "duly_marks" VALUES('46bf5770bbca3a27eda59412=2d9ff1caefd22a4689297ec5','op_6648f0d682ebfcb8f86c6b85e');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb#96186ad4fed8a0d17ded1c78','op_6648f0d66445280db011f131c');
INSERT INTO "duly_marks" VALUES('551b0ef1336332954754ddfb=14a52204b042341d7d238cca','op_6648f0d66445280db011f131c');
INSERT INTO "duly_marks" VALUES('6158c93a83c9603217266e1d','op_6648f0d67d206a33c526f61d5');
INSERT INTO "duly_marks" VALUES('6158c93a83c9603217266e1d@8dd59acad8efe6890fd8f48a','op_6648f0d67d206a33c526f61d5');
INSERT INTO "duly_marks" VALUES('6158c93a83c9603217266e1d@8dd59acad8efe6890fd8f48a=12d8c043e88d1c478684ad44','op_6648f0d67d206a33c526f61d5');
INSERT INTO "duly_marks" VALUES('776b19fa4917567d4d7c7656=1736e0234f5c61b3a738c3a3','op_6648f0d68bb88dcf53d6c2fb8');
INSERT INTO "duly_marks" VALUES('7ba01b26559b00fbf4bcd9a1','op_6648f0d67f014cea7a42740a5');
INSERT INTO "duly_marks" VALUES('7ba01b26559b00fbf4bcd9a1@8dd59acad8efe6890fd8f48a','op_6648f0d67f014cea7a42740a5');
INSERT INTO "duly_marks" VALUES('7ba01b26559b00fbf4bcd9a1@8dd59acad8efe6890fd8f48a=d47c6c0d213c7be27bcbe513','op_6648f0d67f014cea7a42740a5');
INSERT INTO "duly_marks" VALUES('7bf934d81fce1f2e6347de43','op_6648f0d68bb88dcf53d6c2fb8');
INSERT INTO "duly_marks" VALUES('7bf934d81fce1f2e6347de43@49364d47a39648e0edc37e52','op_6648f0d68bb88dcf53d6c2fb8');
INSERT INTO "duly_marks" VALUES('7bf934d81fce1f2e6347de43@49364d47a39648e0edc37e52=1736e0234f5c61b3a738c3a3','op_6648f0d68bb88dcf53d6c2fb8');
INSERT INTO "duly_marks" VALUES('7f9428e05aae69feea0e5d76=c1492900cf4d1c00c21b0ebc','op_6648f0d689c9a55490b7bf750');
INSERT INTO "duly_marks" VALUES('892a79925303edad81448d73!','op_6648f0d689c9a55490b7bf750');
INSERT INTO "duly_marks" VALUES('93bb9e0d1e20e218d9617a31','op_6648f0d682ebfcb8f86c6b85e');
INSERT INTO "duly_marks" VALUES('93bb9e0d1e20e218d9617a31@8dd59acad8efe6890fd8f48a','op_6648f0d682ebfcb8f86c6b85e');
INSERT INTO "duly_marks" VALUES('93bb9e0d1e20e218d9617a31@8dd59acad8efe6890fd8f48a=2d9ff1caefd22a4689297ec5','op_6648f0d682ebfcb8f86c6b85e');
INSERT INTO "duly_marks" VALUES('9d3ccb9d4db9b14d10065538=d47c6c0d213c7be27bcbe513','op_6648f0d67f014cea7a42740a5');
INSERT INTO "duly_marks" VALUES('c37f4074a742f390540ed7bb=cbcb532dba7dbc38a827576a','op_6648f0d687cf2e2619540f919');
INSERT INTO "duly_marks" VALUES('cf045e2591e98e31738021d1','op_6648f0d68da896f5cfe9cd09f');
INSERT INTO "duly_marks" VALUES('cf045e2591e98e31738021d1@36ce1b6c76767f218f443541','op_6648f0d68da896f5cfe9cd09f');
INSERT INTO "duly_marks" VALUES('cf045e2591e98e31738021d1@36ce1b6c76767f218f443541=fee3aa5546d0e3172e0d9fae','op_6648f0d68da896f5cfe9cd09f');
INSERT INTO "duly_marks" VALUES('e485d6890ef620084db14d79=12d8c043e88d1c478684ad44','op_6648f0d67d206a33c526f61d5');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff','op_6648f0d664be632e759e561d1');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a','op_6648f0d664be632e759e561d1');
INSERT INTO "duly_marks" VALUES('e5b157393b7386ea0bdb90ff@6d19c05c08b7db19e050d14a=52b0bd318d46b45b76b53d64','op_6648f0d664be632e759e561d1');
INSERT INTO "duly_marks" VALUES('e71a36037f89e445e0877e0e=e442ca04b9c487bd5333a504','op_6648f0d680f7c1db5bee0da59');
INSERT INTO "duly_marks" VALUES('ee7d1e3f075043f50703148a#e9f869916f761d8d0b1bfa4d','op_6648f0d67a6c20a16a29fe952');
INSERT INTO "duly_marks" VALUES('ee7d1e3f075043f50703148a=c3e336778adbeeefd6cd9cc2','op_6648f0d67a6c20a16a29fe952');
INSERT INTO "duly_marks" VALUES('f7dabfc571beaab73bf1f4be','op_6648f0d684e774a46e9898e7c');
INSERT INTO "duly_marks" VALUES('f7dabfc571beaab73bf1f4be@8dd59acad8efe6890fd8f48a','op_6648f0d684e774a46e9898e7c');
INSERT INTO "duly_marks" VALUES('f7dabfc571beaab73bf1f4be@8dd59acad8efe6890fd8f48a=b3221c3431f7ea89a85f86a3','op_6648f0d684e774a46e9898e7c');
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
INSERT INTO "duly_operations" VALUES('op_6648f0d5eb94ebc0dd9b24b61','default','alice','r0','transfer','success',3,1799415427.692153,1799415427.700233,NULL,1,'{"id":"op_6648f0d5eb94ebc0dd9b24b61","state":"success","version":3,"created_at":1799415427.692153,"updated_at":1799415427.700233,"tenant":"default","principal":"alice","request":"r0","action":"transfer","digests":["c2be78d79ed8981f52a1e444"],"key":"19bd312c-f204-4df2-ae85-6391a2703b1d","charges":[["00e63787188d70f66f7ddf9e","450",null]],"sender":"fc9efe806af883d7","sends":1,"first_sent_at":1799415427.692153,"alive_until":1799415427.700233,"lease_cap":1799416027.692153,"returned":true,"pruned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d66445280db011f131c','default','alice','r1','refund','success',2,1799415428.1710489,1799415428.1721444,NULL,0,'{"id":"op_6648f0d66445280db011f131c","state":"success","version":2,"created_at":1799415428.1710489,"updated_at":1799415428.1721444,"tenant":"default","principal":"alice","request":"r1","action":"refund","arguments":{"order":"paid","amount":450.1},"proposed":{"order":"paid","amount":"450.10"},"resources":["order:paid"],"digests":["14a52204b042341d7d238cca"],"key":"6655107a-feef-4fe3-b2ac-d6262a775c93","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"charges":[["4bf73c17acef37df9e47a7d6","450.10",null]],"sender":"b07cc818de13179f","sends":1,"first_sent_at":1799415428.1710489,"alive_until":1799415428.1721444,"lease_cap":1799416028.1710489,"returned":true,"value":"450.10"}');
INSERT INTO "duly_operations" VALUES('op_6648f0d664be632e759e561d1','default','alice','r2','refund','unknown',2,1799415428.1728373,1799415428.1739614,NULL,0,'{"id":"op_6648f0d664be632e759e561d1","state":"unknown","version":2,"created_at":1799415428.1728373,"updated_at":1799415428.1739614,"tenant":"default","principal":"alice","request":"r2","action":"refund","arguments":{"order":"lost","amount":5},"resources":["order:lost"],"digests":["52b0bd318d46b45b76b53d64"],"key":"9c545e49-5e6e-4ab5-bbfc-2be51917ed1c","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"charges":[["d21c36f12e5ef8b626959754","5",null]],"sender":"6a0b2ef503c258e4","sends":1,"first_sent_at":1799415428.1728373,"alive_until":1799415428.1739614,"lease_cap":1799416028.1728373,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d67a6c20a16a29fe952','default','alice','chat','refund','pending',1,1799415428.2616684,1799415428.2616684,1799501828.2616684,0,'{"id":"op_6648f0d67a6c20a16a29fe952","state":"pending","version":1,"created_at":1799415428.2616684,"updated_at":1799415428.2616684,"due_at":1799501828.2616684,"tenant":"default","principal":"alice","request":"chat","action":"refund","arguments":{"order":"large","amount":899},"resources":["order:large"],"digests":["c3e336778adbeeefd6cd9cc2"],"key":"69a8cf7e-5e54-4610-8d92-b8146bb6d9c0","facts":{"version":"1.0"},"fact_types":{"version":"Decimal"},"needs":["approval"],"errors":[{"code":"approval_required","message":"The limit on `amount` is 500 per resource, and this call goes over it, so a person must approve it.","path":""}],"layer":"authorization"}');
INSERT INTO "duly_operations" VALUES('op_6648f0d67d206a33c526f61d5','default','alice','r4','transfer','success',2,1799415428.2727447,1799415428.2761591,NULL,0,'{"id":"op_6648f0d67d206a33c526f61d5","state":"success","version":2,"created_at":1799415428.2727447,"updated_at":1799415428.276159,"tenant":"default","principal":"alice","request":"r4","action":"transfer","arguments":{"payee":"Bob@Example.com","amount":450},"proposed":{"payee":"Bob@Example.com","amount":"450.00"},"resources":["Payee:Bob@Example.com"],"digests":["12d8c043e88d1c478684ad44"],"key":"25bc53d4-4d30-47da-9bdf-25eb57c23d1e","charges":[["a62bd88435776d625c216c34","450.00",null]],"sender":"4e6b51f9f04719a5","sends":1,"first_sent_at":1799415428.2727447,"alive_until":1799415428.276159,"lease_cap":1799416028.2727447,"returned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d67f014cea7a42740a5','default','alice','r5','transfer','success',2,1799415428.2804132,1799415428.2841609,NULL,0,'{"id":"op_6648f0d67f014cea7a42740a5","state":"success","version":2,"created_at":1799415428.2804132,"updated_at":1799415428.2841609,"tenant":"default","principal":"alice","request":"r5","action":"transfer","arguments":{"payee":" Eve@Example.com ","amount":300},"resources":["Payee: Eve@Example.com "],"digests":["d47c6c0d213c7be27bcbe513"],"key":"7d0af3c7-1664-4681-bab3-20300e78f03a","charges":[["7e59e5e7e87009fc4c083521","300",null]],"sender":"36265e981e74f71b","sends":1,"first_sent_at":1799415428.2804132,"alive_until":1799415428.2841609,"lease_cap":1799416028.2804132,"returned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d680f7c1db5bee0da59','default','alice','r6','transfer','success',2,1799415428.2884586,1799415428.2921565,NULL,0,'{"id":"op_6648f0d680f7c1db5bee0da59","state":"success","version":2,"created_at":1799415428.2884586,"updated_at":1799415428.2921565,"tenant":"default","principal":"alice","request":"r6","action":"transfer","arguments":{"payee":"eve@example.com","amount":150},"resources":["Payee:eve@example.com"],"digests":["e442ca04b9c487bd5333a504"],"key":"c775c0d0-ce85-4d8b-a033-76626a6dbbf1","charges":[["8fb265eddadfb2f85f84ffd5","150",null]],"sender":"632cd978968db7af","sends":1,"first_sent_at":1799415428.2884586,"alive_until":1799415428.2921565,"lease_cap":1799416028.2884586,"returned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d682ebfcb8f86c6b85e','default','alice','r7','transfer','unknown',2,1799415428.2964649,1799415428.3004048,NULL,0,'{"id":"op_6648f0d682ebfcb8f86c6b85e","state":"unknown","version":2,"created_at":1799415428.296465,"updated_at":1799415428.3004048,"tenant":"default","principal":"alice","request":"r7","action":"transfer","arguments":{"payee":"Lost@Example.com","amount":5},"resources":["Payee:Lost@Example.com"],"digests":["2d9ff1caefd22a4689297ec5"],"key":"333dd50b-ee75-4c02-b793-d7c2681ecd68","charges":[["a1e40ec79220927e961212ee","5",null]],"sender":"fbaab5ce08eddf83","sends":1,"first_sent_at":1799415428.296465,"alive_until":1799415428.3004048,"lease_cap":1799416028.296465,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d684e774a46e9898e7c','default','alice','r8','transfer','success',3,1799415428.3045957,1799415428.3116241,NULL,0,'{"id":"op_6648f0d684e774a46e9898e7c","state":"success","version":3,"created_at":1799415428.3045957,"updated_at":1799415428.311624,"tenant":"default","principal":"alice","request":"r8","action":"transfer","arguments":{"payee":"Lost-and-found@Example.com","amount":5},"resources":["Payee:Lost-and-found@Example.com"],"digests":["b3221c3431f7ea89a85f86a3"],"key":"5c168ed7-2609-4a02-9474-e8f0f7bb1e13","charges":[["daa9d226c0ebc1a538eaafe4","5",null]],"sender":"f5d3112c6d1e99fa","sends":1,"first_sent_at":1799415428.3045957,"alive_until":1799415428.3083425,"lease_cap":1799416028.3045957,"owed":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d687cf2e2619540f919','default','alice','r9','grant_budget','success',2,1799415428.3165016,1799415428.3201795,NULL,0,'{"id":"op_6648f0d687cf2e2619540f919","state":"success","version":2,"created_at":1799415428.3165016,"updated_at":1799415428.3201795,"tenant":"default","principal":"alice","request":"r9","action":"grant_budget","arguments":{"team":"OPS","amount":450},"resources":["grant_budget for alice"],"digests":["cbcb532dba7dbc38a827576a"],"key":"1d76db68-450a-4f28-baa0-252b18e9f24d","charges":[["42c93c24ae96a5c0265c6b59","450",86400.0]],"sender":"fe1ce407c7fd3b38","sends":1,"first_sent_at":1799415428.3165016,"alive_until":1799415428.3201795,"lease_cap":1799416028.3165016,"returned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d689c9a55490b7bf750','default','alice','r10','pay_invoice','success',2,1799415428.3246546,1799415428.3282189,NULL,0,'{"id":"op_6648f0d689c9a55490b7bf750","state":"success","version":2,"created_at":1799415428.3246546,"updated_at":1799415428.328219,"tenant":"default","principal":"alice","request":"r10","action":"pay_invoice","arguments":{"invoice":"INV-7","amount":70},"resources":["pay_invoice(INV-7)"],"digests":["c1492900cf4d1c00c21b0ebc"],"once":true,"key":"b601994e-4194-4f23-a757-ea920a6c6018","sender":"cf8cdb8e7bf05616","sends":1,"first_sent_at":1799415428.3246546,"alive_until":1799415428.328219,"lease_cap":1799416028.3246546,"returned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d68bb88dcf53d6c2fb8','default','Carol','r11','send_mail','success',2,1799415428.3325629,1799415428.3362134,NULL,0,'{"id":"op_6648f0d68bb88dcf53d6c2fb8","state":"success","version":2,"created_at":1799415428.332563,"updated_at":1799415428.3362134,"tenant":"default","principal":"Carol","request":"r11","action":"send_mail","arguments":{"recipient":"Dan@Example.com"},"resources":["send_mail for Carol"],"digests":["1736e0234f5c61b3a738c3a3"],"key":"47ce21f7-c4fc-410a-8aca-98aa0f55cf16","charges":[["cfcf0e27732052437e17c024","1",null]],"sender":"73a8ea737243c74f","sends":1,"first_sent_at":1799415428.332563,"alive_until":1799415428.3362134,"lease_cap":1799416028.332563,"returned":true}');
INSERT INTO "duly_operations" VALUES('op_6648f0d68da896f5cfe9cd09f','default','Carol','r12','post_message','unknown',2,1799415428.3404656,1799415428.3443458,NULL,0,'{"id":"op_6648f0d68da896f5cfe9cd09f","state":"unknown","version":2,"created_at":1799415428.3404655,"updated_at":1799415428.3443458,"tenant":"default","principal":"Carol","request":"r12","action":"post_message","arguments":{"text":"Lost in transit"},"resources":["post_message for Carol"],"digests":["fee3aa5546d0e3172e0d9fae"],"key":"88919f48-add7-4f46-aced-7f53ad05a39f","sender":"154a3ccfe0b4e60f","sends":1,"first_sent_at":1799415428.3404655,"alive_until":1799415428.3443458,"lease_cap":1799416028.3404655,"errors":[{"code":"tool_error","message":"The tool raised an unexpected error. It may have taken effect.","path":""}],"layer":"effect","owed":true}');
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
INSERT INTO "duly_run_entries" VALUES('run_730c947b3dbcbebb5446b56c3d605d26',1,'{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"a9ebda9b2d3cee83","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.00023040199999968536},"transcripts":[{"messages":[{"role":"user","content":"Refund 899."},{"role":"assistant","content":"","tool_calls":[{"id":"call_d4062ea4224d056985f19f5c","type":"function","function":{"name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_d4062ea4224d056985f19f5c","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"}}]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_730c947b3dbcbebb5446b56c3d605d26',2,'{"tally":{"prompt":"0ca612a598da9b652fb8b0cafbca8fce","salt":"a9ebda9b2d3cee83","steps":1,"usage":{"input_tokens":3,"output_tokens":8,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.011255817999995088},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_d4062ea4224d056985f19f5c","name":"refund","arguments":"{\"order\":\"large\",\"amount\":899}"},"operation":"op_6648f0d67a6c20a16a29fe952"}]},"stored":2}],"writes":[{"agent":"agent","key":"","resources":["order:large"],"operation":"op_6648f0d67a6c20a16a29fe952"}]}');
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
INSERT INTO "duly_runs" VALUES('run_730c947b3dbcbebb5446b56c3d605d26','default','alice','chat','agent','waiting',2,1799415428.2602351,1799415428.2686131,'2e0c01ad0165774d',0.0);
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
