-- The only one of these that an ordinary write touches. New rows go at the end of their tenant's part.
CREATE INDEX duly_operations_by_tenant ON duly_operations (tenant, created_at, id);

-- The few that did not simply run and succeed: all of a tenant's, and those of one requester, who may see no others.
CREATE INDEX duly_operations_unusual ON duly_operations (tenant, state, created_at, id)
WHERE state <> 'running' AND state <> 'success';
CREATE INDEX duly_operations_unusual_by_principal ON duly_operations (tenant, principal, state, created_at, id)
WHERE state <> 'running' AND state <> 'success';

-- The few that changed long after they were proposed, so that counts of the past can be kept and corrected.
CREATE INDEX duly_operations_changed_late ON duly_operations (tenant, updated_at) WHERE updated_at > created_at + 30;
