"""Agent runs on a fleet of workers. Temporal schedules and retries them, and the ledger makes a retry safe."""

import duly
from duly.temporal.activity_definitions import activities, call_tool
from duly.temporal.client import Fleet
from duly.temporal.connection import FleetError
from duly.temporal.worker import Worker

__all__ = ["Fleet", "FleetError", "Worker", "activities", "call_tool"]

# duly imports its public names on first use. Inside a workflow, the sandbox would import a second copy of each class
# and publish it to the whole process: a `duly.Refuse` that the runtime does not catch, for example.
for _name in vars(duly)["__all__"]:
    getattr(duly, _name)
