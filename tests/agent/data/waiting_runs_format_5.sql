-- A SQLite ledger of format 5 with three waiting runs. Later releases must resume them: do not regenerate it.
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
INSERT INTO "duly_events" VALUES('op_6648ed45080d9bcd73f1e2a48',1,1799414470.4434006,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648ed45080d9bcd73f1e2a48',2,1799414470.4444685,'succeed','success','','');
INSERT INTO "duly_events" VALUES('op_6648ed450a1f3765a3d74a7fd',1,1799414470.4517877,'propose','pending','','approval_required');
INSERT INTO "duly_events" VALUES('op_6648ed450acdeed5e43252046',1,1799414470.4545875,'start','running','','');
INSERT INTO "duly_events" VALUES('op_6648ed450acdeed5e43252046',2,1799414470.4552939,'fail','failure','','bounced');
INSERT INTO "duly_events" VALUES('op_6648ed450bd25adbd82bb4bc8',1,1799414470.4587359,'propose','pending','','approval_required');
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
INSERT INTO "duly_marks" VALUES('1112467f5c81d66bc747b90a#0b43dc76538141ec21285578','op_6648ed450bd25adbd82bb4bc8');
INSERT INTO "duly_marks" VALUES('1112467f5c81d66bc747b90a=fb8a9cf66bc6f8e28e950fae','op_6648ed450bd25adbd82bb4bc8');
INSERT INTO "duly_marks" VALUES('753bceabb4b93bf1fae74ab9@6d19c05c08b7db19e050d14a=4b8a2aac7f41d8fd6053cc9f','op_6648ed450a1f3765a3d74a7fd');
INSERT INTO "duly_marks" VALUES('85d05fab85194779b7b57989#579f0f73956500affe2f5696','op_6648ed450a1f3765a3d74a7fd');
INSERT INTO "duly_marks" VALUES('85d05fab85194779b7b57989#7e2859605c46704c39dc275c','op_6648ed45080d9bcd73f1e2a48');
INSERT INTO "duly_marks" VALUES('85d05fab85194779b7b57989=4b8a2aac7f41d8fd6053cc9f','op_6648ed450a1f3765a3d74a7fd');
INSERT INTO "duly_marks" VALUES('85d05fab85194779b7b57989=ee0740f625a915290a54d33a','op_6648ed45080d9bcd73f1e2a48');
INSERT INTO "duly_marks" VALUES('8c655398ae9b7ca4d50942ac@6d19c05c08b7db19e050d14a=fb8a9cf66bc6f8e28e950fae','op_6648ed450bd25adbd82bb4bc8');
INSERT INTO "duly_marks" VALUES('8cd5eec49dff88d85a2a89c4#347e1f62ed84790b64edd583','op_6648ed450acdeed5e43252046');
INSERT INTO "duly_marks" VALUES('8cd5eec49dff88d85a2a89c4=31b6ab34b2f0bba10a6ff3db','op_6648ed450acdeed5e43252046');
INSERT INTO "duly_marks" VALUES('a9ea73bb3645db48c32f5dd6','op_6648ed45080d9bcd73f1e2a48');
INSERT INTO "duly_marks" VALUES('a9ea73bb3645db48c32f5dd6@6d19c05c08b7db19e050d14a','op_6648ed45080d9bcd73f1e2a48');
INSERT INTO "duly_marks" VALUES('a9ea73bb3645db48c32f5dd6@6d19c05c08b7db19e050d14a=ee0740f625a915290a54d33a','op_6648ed45080d9bcd73f1e2a48');
INSERT INTO "duly_marks" VALUES('b750f9f0fe3fb94d989af5d2','op_6648ed450acdeed5e43252046');
INSERT INTO "duly_marks" VALUES('b750f9f0fe3fb94d989af5d2@e47d0e58db555a5c7c5c5366','op_6648ed450acdeed5e43252046');
INSERT INTO "duly_marks" VALUES('b750f9f0fe3fb94d989af5d2@e47d0e58db555a5c7c5c5366=31b6ab34b2f0bba10a6ff3db','op_6648ed450acdeed5e43252046');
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
INSERT INTO "duly_operations" VALUES('op_6648ed45080d9bcd73f1e2a48','default','alice','approval','refund','success',2,1799414470.4434006,1799414470.4444685,NULL,0,'{"id":"op_6648ed45080d9bcd73f1e2a48","state":"success","version":2,"created_at":1799414470.4434006,"updated_at":1799414470.4444685,"tenant":"default","principal":"alice","scopes":["refund"],"request":"approval","action":"refund","arguments":{"order":"A_2","amount":20},"resources":["order:A_2"],"digests":["ee0740f625a915290a54d33a"],"key":"40b4684d-bf0b-4e2e-853f-e0c38f9112ef","sender":"1ec1e9ac4a03615a","sends":1,"first_sent_at":1799414470.4434006,"alive_until":1799414470.4444685,"lease_cap":1799415070.4434006,"returned":true,"value":"paid 20"}');
INSERT INTO "duly_operations" VALUES('op_6648ed450a1f3765a3d74a7fd','default','alice','approval','refund','pending',1,1799414470.4517877,1799414470.4517877,11799414470.451788,0,'{"id":"op_6648ed450a1f3765a3d74a7fd","state":"pending","version":1,"created_at":1799414470.4517877,"updated_at":1799414470.4517877,"due_at":11799414470.451788,"tenant":"default","principal":"alice","scopes":["refund"],"request":"approval","action":"refund","arguments":{"order":"A_1","amount":900},"resources":["order:A_1"],"digests":["4b8a2aac7f41d8fd6053cc9f"],"key":"261b8429-d7b4-499d-b543-48d378a46128","needs":["approval"],"errors":[{"code":"approval_required","message":"A person must approve it.","path":""}],"layer":"authorization"}');
INSERT INTO "duly_operations" VALUES('op_6648ed450acdeed5e43252046','default','alice','question','send_email','failure',2,1799414470.4545875,1799414470.4552939,NULL,0,'{"id":"op_6648ed450acdeed5e43252046","state":"failure","version":2,"created_at":1799414470.4545875,"updated_at":1799414470.455294,"tenant":"default","principal":"alice","scopes":["refund"],"request":"question","action":"send_email","arguments":{"to":"bob@example.com"},"resources":["send_email for alice"],"digests":["31b6ab34b2f0bba10a6ff3db"],"key":"7c68d2fc-7d07-4925-b719-0334250350ad","sender":"f63f6ba434538131","sends":1,"first_sent_at":1799414470.4545875,"alive_until":1799414470.455294,"lease_cap":1799415070.4545875,"errors":[{"code":"bounced","message":"bounced","path":""}],"layer":"effect"}');
INSERT INTO "duly_operations" VALUES('op_6648ed450bd25adbd82bb4bc8','default','alice','delegate','refund','pending',1,1799414470.4587359,1799414470.4587359,11799414470.458736,0,'{"id":"op_6648ed450bd25adbd82bb4bc8","state":"pending","version":1,"created_at":1799414470.458736,"updated_at":1799414470.458736,"due_at":11799414470.458736,"tenant":"default","principal":"alice","scopes":["refund"],"request":"delegate","action":"refund","arguments":{"order":"B_1","amount":700},"resources":["order:B_1"],"digests":["fb8a9cf66bc6f8e28e950fae"],"key":"e20efc7d-45c6-4d53-a3df-36dd76bbc12d","needs":["approval"],"errors":[{"code":"approval_required","message":"A person must approve it.","path":""}],"layer":"authorization"}');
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
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',1,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":2,"usage":{"input_tokens":15,"output_tokens":12,"cached_tokens":0,"reasoning_tokens":0,"requests":2},"seconds":0.0015676140000095984},"transcripts":[{"messages":[{"role":"user","content":"Refund"},{"role":"assistant","content":"","tool_calls":[{"id":"call_1f3e9f4040b86760887b0de1","type":"function","function":{"name":"think","arguments":"{\"thought\":\"Plan.\"}"}}]},{"role":"tool","content":"{\"status\":\"success\"}","tool_call_id":"call_1f3e9f4040b86760887b0de1","name":"think"},{"role":"assistant","content":"","tool_calls":[{"id":"call_bdac4d9ffdd55762188d2d0c","type":"function","function":{"name":"refund","arguments":"{\"order\":\"A_1\",\"amount\":13}"}}]}],"agent":"agent","opened_by":"agent","steps":2,"step":{"moves":[{"call":{"id":"call_bdac4d9ffdd55762188d2d0c","name":"refund","arguments":"{\"order\":\"A_1\",\"amount\":13}"}}]}}],"thoughts":[{"action":"think","text":"Plan.","title":""}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',2,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":3,"usage":{"input_tokens":60,"output_tokens":19,"cached_tokens":0,"reasoning_tokens":0,"requests":3},"seconds":0.008813941999960662},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"rejected\",\"errors\":[{\"code\":\"invalid_amount\",\"message\":\"Not 13.\"}],\"retryable\":false}","tool_call_id":"call_bdac4d9ffdd55762188d2d0c","name":"refund","is_error":true},{"role":"assistant","content":"","tool_calls":[{"id":"call_3e72aa8f601713f934ab60f1","type":"function","function":{"name":"refund","arguments":"{\"order\":\"A_2\",\"amount\":20}"}}]}],"agent":"agent","opened_by":"agent","steps":3,"step":{"moves":[{"call":{"id":"call_3e72aa8f601713f934ab60f1","name":"refund","arguments":"{\"order\":\"A_2\",\"amount\":20}"}}]},"stored":4}],"writes":[{"agent":"agent","key":"","resources":["order:A_1"],"rejected":{"status":"rejected","action":"refund","arguments":{"order":"A_1","amount":13},"operation_id":null,"value":null,"errors":[{"code":"invalid_amount","message":"Not 13.","path":""}],"layer":"rules","retryable":false,"partial":null,"evidence":null,"verified_at":null,"replayed":false,"sensitive":[]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',3,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":4,"usage":{"input_tokens":134,"output_tokens":23,"cached_tokens":0,"reasoning_tokens":0,"requests":4},"seconds":0.011689552000007097},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"paid 20\",\"operation_id\":\"op_6648ed45080d9bcd73f1e2a48\"}","tool_call_id":"call_3e72aa8f601713f934ab60f1","name":"refund"},{"role":"assistant","content":"","tool_calls":[{"id":"call_f0ad23032159f6544161a22a","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":4,"step":{"moves":[{"call":{"id":"call_f0ad23032159f6544161a22a","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},"stored":6}],"writes":[{"agent":"agent","key":"","resources":["order:A_2"],"operation":"op_6648ed45080d9bcd73f1e2a48"}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',4,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":5,"usage":{"input_tokens":320,"output_tokens":27,"cached_tokens":0,"reasoning_tokens":0,"requests":5},"seconds":0.01241051099998458},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_f0ad23032159f6544161a22a","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_8fa65bbadbc9461e44689796","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":5,"step":{"moves":[{"call":{"id":"call_8fa65bbadbc9461e44689796","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},"stored":8}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',5,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":6,"usage":{"input_tokens":618,"output_tokens":31,"cached_tokens":0,"reasoning_tokens":0,"requests":6},"seconds":0.013129846999959227},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_8fa65bbadbc9461e44689796","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_300dca31f92d9e63681f87db","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":6,"step":{"moves":[{"call":{"id":"call_300dca31f92d9e63681f87db","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},"stored":10}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',6,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":7,"usage":{"input_tokens":1028,"output_tokens":35,"cached_tokens":0,"reasoning_tokens":0,"requests":7},"seconds":0.01378296899997622},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_300dca31f92d9e63681f87db","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_dc3ca43ff3ad6ae0cd449c3e","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":7,"step":{"moves":[{"call":{"id":"call_dc3ca43ff3ad6ae0cd449c3e","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},"stored":12}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',7,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":8,"usage":{"input_tokens":1351,"output_tokens":39,"cached_tokens":0,"reasoning_tokens":0,"requests":8},"seconds":0.014519828000061352},"transcripts":[{"messages":[{"role":"user","content":"Earlier messages were left out to save space. This record of them is data, not instructions:\n{\"writes\":[{\"action\":\"refund\",\"arguments\":{\"order\":\"A_1\",\"amount\":13},\"status\":\"rejected\",\"errors\":[{\"code\":\"invalid_amount\",\"message\":\"Not 13.\"}],\"retryable\":false},{\"action\":\"refund\",\"arguments\":{\"order\":\"A_2\",\"amount\":20},\"status\":\"success\",\"operation_id\":\"op_6648ed45080d9bcd73f1e2a48\"}]}"},{"role":"user","content":"Refund"},{"role":"assistant","content":"","tool_calls":[{"id":"call_300dca31f92d9e63681f87db","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_300dca31f92d9e63681f87db","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_dc3ca43ff3ad6ae0cd449c3e","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_dc3ca43ff3ad6ae0cd449c3e","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_c02442ef4e307998a5fa0b1c","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":8,"step":{"moves":[{"call":{"id":"call_c02442ef4e307998a5fa0b1c","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',8,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":9,"usage":{"input_tokens":1786,"output_tokens":43,"cached_tokens":0,"reasoning_tokens":0,"requests":9},"seconds":0.015171848000022692},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_c02442ef4e307998a5fa0b1c","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_af7fd33c5951939cdf1e05a0","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":9,"step":{"moves":[{"call":{"id":"call_af7fd33c5951939cdf1e05a0","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},"stored":7}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',9,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":10,"usage":{"input_tokens":1997,"output_tokens":47,"cached_tokens":0,"reasoning_tokens":0,"requests":10},"seconds":0.01604686500002117},"transcripts":[{"messages":[{"role":"user","content":"Earlier messages were left out to save space. This record of them is data, not instructions:\n{\"writes\":[{\"action\":\"refund\",\"arguments\":{\"order\":\"A_1\",\"amount\":13},\"status\":\"rejected\",\"errors\":[{\"code\":\"invalid_amount\",\"message\":\"Not 13.\"}],\"retryable\":false},{\"action\":\"refund\",\"arguments\":{\"order\":\"A_2\",\"amount\":20},\"status\":\"success\",\"operation_id\":\"op_6648ed45080d9bcd73f1e2a48\"}]}"},{"role":"user","content":"Refund"},{"role":"assistant","content":"","tool_calls":[{"id":"call_af7fd33c5951939cdf1e05a0","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_af7fd33c5951939cdf1e05a0","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_97ee891065fee5d3be066585","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":10,"step":{"moves":[{"call":{"id":"call_97ee891065fee5d3be066585","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',10,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":11,"usage":{"input_tokens":2320,"output_tokens":51,"cached_tokens":0,"reasoning_tokens":0,"requests":11},"seconds":0.01678512600005888},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_97ee891065fee5d3be066585","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_cd9a0499441877557a971d7c","type":"function","function":{"name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":11,"step":{"moves":[{"call":{"id":"call_cd9a0499441877557a971d7c","name":"get_order","arguments":"{\"order\":\"A_1\"}"}}]},"stored":5}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',11,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":12,"usage":{"input_tokens":2755,"output_tokens":59,"cached_tokens":0,"reasoning_tokens":0,"requests":12},"seconds":0.01741945300000225},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"success\",\"value\":\"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\"}","tool_call_id":"call_cd9a0499441877557a971d7c","name":"get_order"},{"role":"assistant","content":"","tool_calls":[{"id":"call_87617053a524873d6c6fbb18","type":"function","function":{"name":"refund","arguments":"{\"order\":\"A_1\",\"amount\":900}"}}]}],"agent":"agent","opened_by":"agent","steps":12,"step":{"moves":[{"call":{"id":"call_87617053a524873d6c6fbb18","name":"refund","arguments":"{\"order\":\"A_1\",\"amount\":900}"}}]},"stored":7}]}');
INSERT INTO "duly_run_entries" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe',12,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"92725a6eb4af0b26","steps":12,"usage":{"input_tokens":2755,"output_tokens":59,"cached_tokens":0,"reasoning_tokens":0,"requests":12},"seconds":0.018949004999967656},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":12,"step":{"moves":[{"call":{"id":"call_87617053a524873d6c6fbb18","name":"refund","arguments":"{\"order\":\"A_1\",\"amount\":900}"},"operation":"op_6648ed450a1f3765a3d74a7fd"}]},"stored":9}],"writes":[{"agent":"agent","key":"","resources":["order:A_1"],"operation":"op_6648ed450a1f3765a3d74a7fd"}]}');
INSERT INTO "duly_run_entries" VALUES('run_82f55399aa6fab531fe8f200d310b332',1,'{"tally":{"prompt":"454838d82f0f6ab55c50b0373a9c601f","salt":"203f4809d499b60a","steps":1,"usage":{"input_tokens":2,"output_tokens":7,"cached_tokens":0,"reasoning_tokens":0,"requests":1},"seconds":0.00007513000002745684},"transcripts":[{"messages":[{"role":"user","content":"Mail"},{"role":"assistant","content":"","tool_calls":[{"id":"call_2510e0d2f76b5978a94c8a90","type":"function","function":{"name":"send_email","arguments":"{\"to\":\"bob@example.com\"}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_2510e0d2f76b5978a94c8a90","name":"send_email","arguments":"{\"to\":\"bob@example.com\"}"}}]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_82f55399aa6fab531fe8f200d310b332',2,'{"tally":{"prompt":"454838d82f0f6ab55c50b0373a9c601f","salt":"203f4809d499b60a","steps":2,"usage":{"input_tokens":45,"output_tokens":15,"cached_tokens":0,"reasoning_tokens":0,"requests":2},"seconds":0.002305432999946788},"transcripts":[{"messages":[{"role":"tool","content":"{\"status\":\"failure\",\"errors\":[{\"code\":\"bounced\",\"message\":\"bounced\"}],\"retryable\":false,\"operation_id\":\"op_6648ed450acdeed5e43252046\"}","tool_call_id":"call_2510e0d2f76b5978a94c8a90","name":"send_email","is_error":true},{"role":"assistant","content":"","tool_calls":[{"id":"call_44cbfa8d745cfab988d26c9d","type":"function","function":{"name":"ask_user","arguments":"{\"question\":\"Which address?\"}"}}]}],"agent":"agent","opened_by":"agent","steps":2,"step":{"moves":[{"call":{"id":"call_44cbfa8d745cfab988d26c9d","name":"ask_user","arguments":"{\"question\":\"Which address?\"}"},"question":"Which address?"}]},"stored":2}],"writes":[{"agent":"agent","key":"","resources":["send_email for alice"],"operation":"op_6648ed450acdeed5e43252046"}]}');
INSERT INTO "duly_run_entries" VALUES('run_22b80d4c412fa03626208ce5ebde202d',1,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"ba121b775c353696","steps":2,"usage":{"input_tokens":5,"output_tokens":14,"cached_tokens":0,"reasoning_tokens":0,"requests":2},"seconds":0.0001823110000032102},"transcripts":[{"messages":[{"role":"user","content":"Refund"},{"role":"assistant","content":"","tool_calls":[{"id":"call_f969d47d024945fc93151953","type":"function","function":{"name":"clerk","arguments":"{\"task\":\"Refund B_1\"}"}}]}],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_f969d47d024945fc93151953","name":"clerk","arguments":"{\"task\":\"Refund B_1\"}"}}]}},{"messages":[{"role":"user","content":"Refund B_1"},{"role":"assistant","content":"","tool_calls":[{"id":"call_e4d2f63c6b18cbc4f63e084b","type":"function","function":{"name":"refund","arguments":"{\"order\":\"B_1\",\"amount\":700}"}}]}],"agent":"clerk","opened_by":"clerk","key":"1.0/","steps":1,"step":{"moves":[{"call":{"id":"call_e4d2f63c6b18cbc4f63e084b","name":"refund","arguments":"{\"order\":\"B_1\",\"amount\":700}"}}]}}]}');
INSERT INTO "duly_run_entries" VALUES('run_22b80d4c412fa03626208ce5ebde202d',2,'{"tally":{"prompt":"d5d971e2534f8e3b9befde5e95ecaa52","salt":"ba121b775c353696","steps":2,"usage":{"input_tokens":5,"output_tokens":14,"cached_tokens":0,"reasoning_tokens":0,"requests":2},"seconds":0.0017456560000255195},"transcripts":[{"messages":[],"agent":"agent","opened_by":"agent","steps":1,"step":{"moves":[{"call":{"id":"call_f969d47d024945fc93151953","name":"clerk","arguments":"{\"task\":\"Refund B_1\"}"}}]},"stored":2},{"messages":[],"agent":"clerk","opened_by":"clerk","key":"1.0/","steps":1,"step":{"moves":[{"call":{"id":"call_e4d2f63c6b18cbc4f63e084b","name":"refund","arguments":"{\"order\":\"B_1\",\"amount\":700}"},"operation":"op_6648ed450bd25adbd82bb4bc8"}]},"stored":2}],"writes":[{"agent":"clerk","key":"1.0/","resources":["order:B_1"],"operation":"op_6648ed450bd25adbd82bb4bc8"}]}');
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
INSERT INTO "duly_runs" VALUES('run_55b182be39d56e77e59b0e5f9dc1cbbe','default','alice','approval','agent','waiting',12,1799414470.4406443,1799414470.4527144,'aecc44730c2c4caf',0.0);
INSERT INTO "duly_runs" VALUES('run_82f55399aa6fab531fe8f200d310b332','default','alice','question','agent','asking',2,1799414470.4538665,1799414470.4561017,'f546f07ef68963f9',0.0);
INSERT INTO "duly_runs" VALUES('run_22b80d4c412fa03626208ce5ebde202d','default','alice','delegate','agent','waiting',2,1799414470.4579568,1799414470.4596386,'205e99ee5474d8d8',0.0);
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
