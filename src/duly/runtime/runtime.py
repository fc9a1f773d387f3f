"""The public `Runtime`. The sync and the async form of each method run the same coroutine of its `Executor`."""

import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from duly.concurrency import ASYNC_IO, BLOCKING_IO, IOBackend, iterate_sync, run_sync
from duly.core import ANONYMOUS, Check, Outcome, Principal, Status
from duly.core.errors import check_positive, check_type
from duly.ledger import Ledger, pauses
from duly.ledger.pauses import Pause
from duly.runtime.approvals import approve_operation, deny_operation, resolve_operation
from duly.runtime.calls import CallLike, ToolRegistry
from duly.runtime.environment import RuntimeConfig
from duly.runtime.executor import Executor
from duly.runtime.middleware import Middleware
from duly.runtime.notifications import create_callback_receiver
from duly.runtime.pauses import ToolOrName, check_pausable, validate_pause
from duly.tools import Tool
lazy from duly.runtime.receivers import create_receivers


class Runtime:
    """Takes calls through the schema, the rules, authorization and the effect, and records every write in a ledger.

    Args:
        tools: Functions declared with `@duly.read` or `@duly.write`.
        ledger: A path or a `postgresql://` URL; by default `DULY_LEDGER`, else the application's `duly.db`. It is
            opened on first use.
        deps: What tools get as `ctx.deps`. It never reaches a model, a trace or the ledger.
        deps_for: A function of the principal that returns `ctx.deps` instead, such as a tenant's own client.
        lease: Seconds without a renewal after which a running write is unknown.
        on_pending: Called with the outcome when a write starts to wait for a person, and again until it returns.
        approval_ttl: Seconds from its proposal within which a pending write must be approved and run.
        parallel: The maximum number of calls of a batch that run concurrently.
        middleware: Functions `async def (call, call_next) -> Outcome` that wrap every call. The first is outermost.
        rules: Functions like those of `@tool.rule`. Each applies to every tool that has the parameters that it names.
        mode: With "observe", only the schema, the scopes and a pause stop a call. What "enforce" would have done to it
            goes to the decision log.
        notify: URLs to notify of pending and unknown writes. An HTTP URL gets a Standard Webhook, and any other is
            passed to Apprise. It requires the extra `notify`.
        notify_secret: The `whsec_` secret that signs webhooks; by default `DULY_NOTIFY_SECRET`.
        console_url: The console's address, for the link in a notification; by default `DULY_CONSOLE_URL`.

    Raises:
        TypeError: An item of `tools` is not a declared tool, an item of `middleware` is not callable, or an item of
            `rules` applies to no tool.
        ValueError: A number is not positive, two tools have one name, two limits with one name differ, or the `after`
            options form a cycle.
    """

    def __init__(
        self,
        tools: Iterable[Tool[..., Any]] = (),
        ledger: str | os.PathLike[str] | Ledger | None = None,
        deps: Any = None,
        deps_for: Callable[[Principal], Any] | None = None,
        lease: float = 30,
        on_pending: Callable[[Outcome], Any] | None = None,
        *,
        approval_ttl: float = 86_400,
        parallel: int = 8,
        middleware: Iterable[Middleware] = (),
        rules: Iterable[Callable[..., Any]] = (),
        mode: Literal["enforce", "observe"] = "enforce",
        notify: str | Iterable[str] = (),
        notify_secret: str | None = None,
        console_url: str | None = None,
    ) -> None:
        for name, number in (("lease", lease), ("approval_ttl", approval_ttl), ("parallel", parallel)):
            check_positive(name, number)
        check_type("middleware", middleware, Iterable, "a list of async functions")
        if mode not in ("enforce", "observe"):
            raise ValueError(f'`mode` must be "enforce" or "observe", not {mode!r:.80}.')
        check_type("notify", notify, Iterable, "a list of URLs")
        receivers = [create_callback_receiver(on_pending)] if on_pending else []
        if urls := [notify] if isinstance(notify, str) else list(notify):
            receivers += create_receivers(urls, notify_secret, console_url)
        config = RuntimeConfig(
            deps=deps,
            deps_for=deps_for,
            lease=float(lease),
            approval_ttl=float(approval_ttl),
            receivers=tuple(receivers),
            is_observing=mode == "observe",
            parallel=max(1, int(parallel)),
            middleware=tuple(middleware),
        )
        for index, function in enumerate(config.middleware):
            check_type(f"middleware[{index}]", function, Callable, "an `async def (call, call_next)`")
        registry = ToolRegistry(tools, rules)
        self.tools, self.space = registry.tools, registry.space
        self.ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
        self.executor = Executor(config, registry, self.ledger)

    @property
    def deps(self) -> Any:
        """What tools get as `ctx.deps`. Assigning it affects the calls that start afterwards."""
        return self.executor.config.deps

    @deps.setter
    def deps(self, deps: Any) -> None:
        self.executor.config = replace(self.executor.config, deps=deps)

    @property
    def deps_for(self) -> Callable[[Principal], Any] | None:
        """The function that returns `ctx.deps` for a principal. It may be assigned, as `deps` may."""
        return self.executor.config.deps_for

    @deps_for.setter
    def deps_for(self, deps_for: Callable[[Principal], Any] | None) -> None:
        self.executor.config = replace(self.executor.config, deps_for=deps_for)

    @property
    def mode(self) -> Literal["enforce", "observe"]:
        """Whether the policy is enforced or only observed."""
        return "observe" if self.executor.config.is_observing else "enforce"

    @property
    def lease(self) -> float:
        """Seconds without a renewal after which a running write is unknown."""
        return self.executor.config.lease

    def check(
        self,
        call: CallLike,
        *,
        principal: Principal = ANONYMOUS,
        request: str | None = None,
        messages: Iterable[Any] | None = None,
    ) -> Check:
        """Make a dry run of a call, which neither runs the tool nor writes to the ledger.

        Args:
            call: A `Proposal`, a `Decision`, or a dict with `action` and `arguments`.
            principal: Whom the call is made for.
            request: The request whose earlier writes and limits apply. By default a new one.
            messages: As for `execute`.

        Returns:
            A `Check` that is valid if the call would run now without approval.
        """
        return run_sync(self.executor.check_call(BLOCKING_IO, call, principal, request, messages))

    async def acheck(
        self,
        call: CallLike,
        *,
        principal: Principal = ANONYMOUS,
        request: str | None = None,
        messages: Iterable[Any] | None = None,
    ) -> Check:
        """The async form of `check`."""
        return await self.executor.check_call(ASYNC_IO, call, principal, request, messages)

    def execute(
        self,
        call: CallLike,
        *,
        request: str,
        principal: Principal = ANONYMOUS,
        call_id: str | None = None,
        messages: Iterable[Any] | None = None,
    ) -> Outcome:
        """Check a call and run it, once.

        Args:
            call: A `Proposal`, a `Decision`, or a dict with `action` and `arguments`.
            request: Names the user's request that the call serves, such as a ticket. A retry keeps it.
            principal: Whom the call is made for. By default an anonymous principal with no scopes.
            call_id: The call's own id, such as the provider's. The same id in the same request is a repeat.
            messages: The conversation so far, as Chat Completions messages. Values are grounded in it, and rules get
                it as `ctx.messages`.

        Returns:
            The outcome. An error that a model or a backend causes is reported there, and never raised.
        """
        return self.execute_all([call], request=request, principal=principal, call_ids=[call_id], messages=messages)[0]

    async def aexecute(
        self,
        call: CallLike,
        *,
        request: str,
        principal: Principal = ANONYMOUS,
        call_id: str | None = None,
        messages: Iterable[Any] | None = None,
    ) -> Outcome:
        """The async form of `execute`."""
        return (
            await self.aexecute_all([call], request=request, principal=principal, call_ids=[call_id], messages=messages)
        )[0]

    def execute_all(
        self,
        calls: Iterable[CallLike],
        *,
        request: str,
        principal: Principal = ANONYMOUS,
        call_ids: Sequence[str | None] | None = None,
        atomic: bool = False,
        messages: Iterable[Any] | None = None,
    ) -> list[Outcome]:
        """Check and run a batch of calls, in parallel where their resources allow it.

        Args:
            calls: The calls, each as for `execute`.
            request: As for `execute`.
            principal: As for `execute`.
            call_ids: An id, or None, for each call.
            atomic: Whether to run the calls one at a time, and compensate the earlier writes if one fails. An atomic
                batch has at most 1,000 calls.
            messages: As for `execute`.

        Returns:
            The outcomes, in the order of `calls`.

        Raises:
            ValueError: `call_ids` and `calls` differ in length.
        """
        return run_sync(
            self.executor.execute_calls(
                BLOCKING_IO,
                calls,
                request=request,
                principal=principal,
                call_ids=call_ids,
                atomic=atomic,
                messages=messages,
            )
        )

    async def aexecute_all(
        self,
        calls: Iterable[CallLike],
        *,
        request: str,
        principal: Principal = ANONYMOUS,
        call_ids: Sequence[str | None] | None = None,
        atomic: bool = False,
        messages: Iterable[Any] | None = None,
    ) -> list[Outcome]:
        """The async form of `execute_all`."""
        return await self.executor.execute_calls(
            ASYNC_IO, calls, request=request, principal=principal, call_ids=call_ids, atomic=atomic, messages=messages
        )

    def check_edits(self, operation_id: str, arguments: Mapping[str, Any]) -> Check:
        """Make a dry run of approving a pending write with new arguments. An approval that fails is final.

        Args:
            operation_id: From the pending outcome.
            arguments: New values for arguments that the tool declares `editable`.

        Returns:
            A `Check` with the errors that would reject the write, masked. It is valid if this runtime lacks the tool.

        Raises:
            Rejected: There is no such operation.
        """
        return run_sync(self.executor.check_edits(BLOCKING_IO, operation_id, arguments))

    async def acheck_edits(self, operation_id: str, arguments: Mapping[str, Any]) -> Check:
        """The async form of `check_edits`."""
        return await self.executor.check_edits(ASYNC_IO, operation_id, arguments)

    def approve(
        self,
        operation_id: str,
        by: Principal,
        arguments: Mapping[str, Any] | None = None,
        *,
        expected_version: int | None = None,
    ) -> Outcome:
        """Approve or confirm a pending write, and run it if it needs nobody else. It never runs twice.

        Args:
            operation_id: From the pending outcome.
            by: To approve, another principal of the tenant with the scope `approve` and those of the write's
                `Approval`. To confirm, the requester.
            arguments: New values for arguments that the tool declares `editable`. A change cancels earlier approvals.
            expected_version: The version of the operation's record that `by` has reviewed.

        Returns:
            The operation's outcome.

        Raises:
            Rejected: There is no such operation, `by` may not approve it, an edit is not allowed, or its version is not
                `expected_version`.
        """
        return run_sync(self._approve_operation(BLOCKING_IO, operation_id, by, arguments, expected_version))

    async def aapprove(
        self,
        operation_id: str,
        by: Principal,
        arguments: Mapping[str, Any] | None = None,
        *,
        expected_version: int | None = None,
    ) -> Outcome:
        """The async form of `approve`."""
        return await self._approve_operation(ASYNC_IO, operation_id, by, arguments, expected_version)

    def _approve_operation(
        self, io: IOBackend, operation_id: str, by: Principal, edits: Mapping[str, Any] | None, version: int | None
    ) -> Awaitable[Outcome]:
        check_type("arguments", edits or {}, Mapping, "a dict")
        return self.executor.review_operation(
            io, partial(approve_operation, edits=edits or {}), operation_id, by, version
        )

    def deny(
        self, operation_id: str, by: Principal, reason: str = "", *, expected_version: int | None = None
    ) -> Outcome:
        """Reject a pending write permanently. Its requester may withdraw it in this way.

        Args:
            operation_id: From the pending outcome.
            by: An approver, or the requester.
            reason: Text for the model.
            expected_version: As for `approve`.

        Returns:
            The operation's outcome. A write that has already started is not stopped, so read its status.

        Raises:
            Rejected: There is no such operation, `by` may not deny it, or its version is not `expected_version`.
        """
        review = partial(deny_operation, reason=reason)
        return run_sync(self.executor.review_operation(BLOCKING_IO, review, operation_id, by, expected_version))

    async def adeny(
        self, operation_id: str, by: Principal, reason: str = "", *, expected_version: int | None = None
    ) -> Outcome:
        """The async form of `deny`."""
        review = partial(deny_operation, reason=reason)
        return await self.executor.review_operation(ASYNC_IO, review, operation_id, by, expected_version)

    def resolve(
        self, operation_id: str, by: Principal, applied: bool = True, *, expected_version: int | None = None
    ) -> Outcome:
        """Settle an unknown or accepted write, after a person has checked whether it took effect.

        Args:
            operation_id: From the unknown outcome.
            by: Another principal of the tenant with the scope `approve`.
            applied: True makes it a `success`, and False a `failure` that may be retried.
            expected_version: As for `approve`.

        Returns:
            The operation's outcome. One that is already settled is returned unchanged.

        Raises:
            Rejected: There is no such operation, `by` may not resolve it, it is pending or still running, or its
                version is not `expected_version`.
        """
        review = partial(resolve_operation, applied=applied)
        return run_sync(self.executor.review_operation(BLOCKING_IO, review, operation_id, by, expected_version))

    async def aresolve(
        self, operation_id: str, by: Principal, applied: bool = True, *, expected_version: int | None = None
    ) -> Outcome:
        """The async form of `resolve`."""
        review = partial(resolve_operation, applied=applied)
        return await self.executor.review_operation(ASYNC_IO, review, operation_id, by, expected_version)

    def report_result(
        self, reference: object, applied: bool, evidence: Any = None, *, tenant: str | None = None
    ) -> Outcome | None:
        """Record the final result of a write that returned `duly.Accepted`. Reports may repeat, in any order.

        Args:
            reference: The `reference` of that `Accepted`.
            applied: True makes the write a `success`, also after a failure. False makes it a `failure` that may be
                retried, unless it is already a `success`.
            evidence: What to store as the outcome's `evidence`, such as the webhook's payload.
            tenant: The write's tenant. Pass it if two tenants' backends can issue the same reference.

        Returns:
            The write's outcome. None if no write has the reference yet: the report then applies when one returns it.

        Raises:
            Rejected: `tenant` is omitted, and writes of several tenants have the reference.
            LedgerError: The report may not have been recorded. Send it again.
            TypeError: `applied` is not a boolean.
            ValueError: `reference` is not an integer, a UUID or a string of 1 to 500 characters.
        """
        return run_sync(self.executor.report_result(BLOCKING_IO, reference, applied, evidence, tenant))

    async def areport_result(
        self, reference: object, applied: bool, evidence: Any = None, *, tenant: str | None = None
    ) -> Outcome | None:
        """The async form of `report_result`."""
        return await self.executor.report_result(ASYNC_IO, reference, applied, evidence, tenant)

    def reconcile(self) -> list[Outcome]:
        """Verify unknown and accepted writes, run approved ones, resume open atomic batches, and notify.

        Returns:
            The outcome of each operation that was examined.
        """
        return run_sync(self.executor.reconcile_ledger(BLOCKING_IO))

    async def areconcile(self) -> list[Outcome]:
        """The async form of `reconcile`."""
        return await self.executor.reconcile_ledger(ASYNC_IO)

    def outcome(self, operation_id: str) -> Outcome:
        """Return the current outcome of the operation `operation_id`.

        Raises:
            Rejected: There is no such operation. The exception is also a `LookupError`.
        """
        return run_sync(self.executor.get_outcome(BLOCKING_IO, operation_id))

    async def aoutcome(self, operation_id: str) -> Outcome:
        """The async form of `outcome`."""
        return await self.executor.get_outcome(ASYNC_IO, operation_id)

    def operations(self, status: Status | None = None, tenant: str | None = None) -> Iterator[Outcome]:
        """Iterate over the ledger's writes, oldest first, reading a page at a time.

        Args:
            status: Selects the writes with this status.
            tenant: Selects the writes of this tenant.

        Returns:
            The current outcome of each write.
        """
        return iterate_sync(self._iter_outcomes(BLOCKING_IO, status, tenant))

    def aoperations(self, status: Status | None = None, tenant: str | None = None) -> AsyncIterator[Outcome]:
        """The async form of `operations`."""
        return self._iter_outcomes(ASYNC_IO, status, tenant)

    async def _iter_outcomes(self, io: IOBackend, status: Status | None, tenant: str | None) -> AsyncGenerator[Outcome]:
        async for operation in self.executor.iter_operations(io, status, tenant):
            yield self.executor.registry.make_outcome(operation)

    def list_decisions(self, tenant: str | None = None) -> Iterator[Outcome]:
        """Iterate over the decision log, oldest first: rejected writes, and what observe mode would have stopped.

        Args:
            tenant: Selects the decisions of this tenant.

        Returns:
            An outcome for each decision, with its arguments as masked JSON values.
        """
        return iterate_sync(self._iter_decisions(BLOCKING_IO, tenant))

    def alist_decisions(self, tenant: str | None = None) -> AsyncIterator[Outcome]:
        """The async form of `list_decisions`."""
        return self._iter_decisions(ASYNC_IO, tenant)

    async def _iter_decisions(self, io: IOBackend, tenant: str | None) -> AsyncGenerator[Outcome]:
        async for record in self.executor.iter_decisions(io, tenant):
            yield record.to_outcome()

    def pause_writes(
        self, tool: ToolOrName = None, tenant: str | None = None, *, by: Principal | str | None = None, reason: str = ""
    ) -> bool:
        """Reject new writes as `paused`, and make approved ones wait, in every process that uses the ledger.

        Args:
            tool: A write tool or its name. By default all.
            tenant: The tenant to pause. By default all.
            by: The operator to record. By default the login name.
            reason: Text for the record. The model does not see it.

        Returns:
            False if this pause was already in force.

        Raises:
            ValueError: This runtime has tools, and `tool` is not one of its writes.
        """
        return run_sync(self._add_pause(BLOCKING_IO, tool, tenant, by, reason))

    async def apause_writes(
        self, tool: ToolOrName = None, tenant: str | None = None, *, by: Principal | str | None = None, reason: str = ""
    ) -> bool:
        """The async form of `pause_writes`."""
        return await self._add_pause(ASYNC_IO, tool, tenant, by, reason)

    def _add_pause(
        self, io: IOBackend, tool: ToolOrName, tenant: str | None, by: Principal | str | None, reason: str
    ) -> Awaitable[bool]:
        check_type("reason", reason, str, "a string")
        names = validate_pause(tool, tenant, by)
        check_pausable(self.executor.registry, names[0])
        return self.ledger.write(io, lambda transaction: pauses.add_pause(transaction, *names, reason))

    def resume_writes(
        self, tool: ToolOrName = None, tenant: str | None = None, *, by: Principal | str | None = None
    ) -> bool:
        """Lift the pause that has exactly this `tool` and `tenant`. Approved writes run at the next `reconcile`.

        Args:
            tool: As for `pause_writes`.
            tenant: As for `pause_writes`.
            by: As for `pause_writes`.

        Returns:
            False if there was no such pause.
        """
        return run_sync(self._remove_pause(BLOCKING_IO, tool, tenant, by))

    async def aresume_writes(
        self, tool: ToolOrName = None, tenant: str | None = None, *, by: Principal | str | None = None
    ) -> bool:
        """The async form of `resume_writes`."""
        return await self._remove_pause(ASYNC_IO, tool, tenant, by)

    def _remove_pause(
        self, io: IOBackend, tool: ToolOrName, tenant: str | None, by: Principal | str | None
    ) -> Awaitable[bool]:
        names = validate_pause(tool, tenant, by)
        return self.ledger.write(io, lambda transaction: pauses.remove_pause(transaction, *names))

    def list_pauses(self) -> list[Pause]:
        """Return the pauses in force, each with its `tool`, `tenant`, `by`, `at` and `reason`."""
        return run_sync(self.ledger.read(BLOCKING_IO, pauses.list_pauses))

    async def alist_pauses(self) -> list[Pause]:
        """The async form of `list_pauses`."""
        return await self.ledger.read(ASYNC_IO, pauses.list_pauses)

    def close(self) -> None:
        """Finish background work, and release the ledger's connections. Leaving a `with` block does the same."""
        self.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
