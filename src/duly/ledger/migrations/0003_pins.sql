-- The definition of an MCP server's tool as a gateway first saw it, or as a person last accepted it.
-- `served_as` is the name under which its operations are recorded, so it never changes. `pinned_by` is the
-- name of the gateway's file.
CREATE TABLE duly_pins (
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    served_as TEXT NOT NULL,
    definition TEXT NOT NULL,
    pinned_by TEXT NOT NULL,
    pinned_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (server, tool)
);
