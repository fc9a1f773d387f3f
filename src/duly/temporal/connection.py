"""What callers and workers connect to: the Temporal server, and a ledger that every machine can open."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import temporalio.runtime
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from duly.agent import Agent
from duly.agent.config import AgentGraph
from duly.ledger import LedgerError
from duly.runtime import Runtime

RPC_TIMEOUT_SECONDS = 10
# The SDK reports a failed connection as nested Rust values, in which the operating system's message follows `kind`.
OS_ERROR_PATTERN = re.compile(r'kind: \w+, (?:message|error): "([^"]+)"')


class FleetError(OSError):
    """Temporal cannot be used, or a run's workflow closed before the run ended."""


@cache
def _get_sdk_runtime(pid: int) -> temporalio.runtime.Runtime:
    """Return the SDK's native runtime for process `pid`. The default one prints warnings to standard output."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    telemetry = TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding))
    return temporalio.runtime.Runtime(telemetry=telemetry)


class TemporalConnection:
    """A lazily connected client and a task queue. An argument that is None comes from TEMPORAL_* or temporal.toml."""

    def __init__(self, address: str | Client | None, namespace: str | None, task_queue: str | None) -> None:
        self.task_queue = task_queue or os.environ.get("TEMPORAL_TASK_QUEUE") or "duly"
        self._client = address if isinstance(address, Client) else None
        if isinstance(address, Client):
            if namespace not in (None, address.namespace):
                raise ValueError(
                    f"namespace={namespace!r} differs from the client's, {address.namespace!r}. Omit `namespace`."
                )
            self.address, self.namespace = address.service_client.config.target_host, address.namespace
            return
        try:
            self._settings = ClientConfig.load_client_connect_config()
        except (RuntimeError, OSError) as error:
            raise FleetError(f"Temporal's settings (TEMPORAL_* or temporal.toml) cannot be read: {error}") from None
        self.address = address or self._settings.get("target_host") or "localhost:7233"
        if not re.search(r":\d+/?$", self.address):  # the SDK would use the default HTTP port
            raise FleetError(f"Temporal's address {self.address!r} has no port. Write it as in localhost:7233.")
        self.namespace = namespace or self._settings.get("namespace") or "default"
        self._settings.update({"target_host": self.address, "namespace": self.namespace})

    @property
    def qualified_queue(self) -> str:
        return f"{self.namespace}/{self.task_queue}"

    def get_workflow_id(self, run_id: str) -> str:
        """Prefix `run_id` with the task queue, because another application in the namespace may use the same id."""
        return f"{self.task_queue}/{run_id}"

    @asynccontextmanager
    async def use_client(self) -> AsyncIterator[Client]:
        """Yield the client for a few short calls. An RPC error or a timeout in the block raises `FleetError`."""
        try:
            async with asyncio.timeout(RPC_TIMEOUT_SECONDS):
                self._client = self._client or await self._connect_client()
                yield self._client
        except TimeoutError:
            raise self._build_unreachable_error(f"it did not answer in {RPC_TIMEOUT_SECONDS} seconds") from None
        except RPCError as error:
            raise self._build_unreachable_error(error.message) from error

    async def get_client(self) -> Client:
        async with self.use_client() as client:
            return client

    async def _connect_client(self) -> Client:
        try:
            client = await Client.connect(**self._settings, runtime=_get_sdk_runtime(os.getpid()))
        except (RuntimeError, ValueError) as error:
            cause = OS_ERROR_PATTERN.search(str(error))
            raise self._build_unreachable_error(cause[1] if cause else str(error)) from None
        try:
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=self.namespace))
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise FleetError(
                f"Temporal at {self.address} has no namespace {self.namespace!r}. "
                "Create it, or name another with --namespace or TEMPORAL_NAMESPACE."
            ) from None
        return client

    def _build_unreachable_error(self, reason: str) -> FleetError:
        return FleetError(
            f"Temporal at {self.address} cannot be reached: {reason.rstrip('.')}. "
            "Check that it is running there, and the TEMPORAL_* settings for TLS and the key."
        )


def get_shared_runtimes(app: Agent[Any] | Runtime) -> list[Runtime]:
    """Return the runtime that stores the runs of `app`, followed by each other runtime that has a write tool.

    Raises:
        LedgerError: They do not all use the same PostgreSQL ledger.
    """
    if isinstance(app, Runtime):
        runtimes = [app]
    elif isinstance(app, Agent):
        graph = AgentGraph(app)
        runtimes = list(dict.fromkeys([graph.runtime, *graph.list_writing_runtimes()]))
    else:
        raise TypeError(f"`app` must be an Agent or a Runtime, not a {type(app).__name__}.")
    for runtime in runtimes:
        if not runtime.ledger.is_shared:
            raise LedgerError(
                f"A fleet cannot use the SQLite ledger {runtime.ledger.path}: a worker on another machine would not "
                "see its writes, and would repeat them. Set DULY_LEDGER, or `ledger=`, to a postgresql:// URL."
            )
    if len({runtime.ledger.location for runtime in runtimes}) > 1:
        raise LedgerError("The agents of one fleet must share one ledger. Give their runtimes the same URL.")
    return runtimes
