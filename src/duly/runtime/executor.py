"""The runtime's operations as coroutines that take an `IOBackend`. `Runtime`, the agent and the servers call them."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from duly.concurrency import IOBackend
from duly.core import ANONYMOUS, Check, Outcome, Principal, Status
from duly.core.errors import check_type, validate_identifier
from duly.core.results import serialize_result
from duly.ledger import Ledger, operations
from duly.ledger.decisions import DecisionRecord, list_decisions
from duly.ledger.operations import WINDOW_RUN_ID, Operation
from duly.runtime.approvals import Review, check_operation_id, dry_run_edits, record_review, refresh_preview
from duly.runtime.atomic_batches import execute_atomic_batch, resume_batch, resume_open_batches
from duly.runtime.attempts import reconcile_operation
from duly.runtime.batches import execute_batch
from duly.runtime.calls import Caller, CallLike, ToolRegistry
from duly.runtime.decisions import DecisionLog, create_record
from duly.runtime.delivery import record_delivery, revoke_delivery, update_in_chunks
from duly.runtime.environment import Environment, RuntimeConfig
from duly.runtime.execution import describe_operation, dry_run_call, start_operation
from duly.runtime.idempotency import get_reported_ids
from duly.runtime.leases import AttemptLeases, ResourceQueue
from duly.runtime.middleware import trace_call
from duly.runtime.notifications import Notifier
from duly.runtime.reports import Report, normalize_reference, record_report
from duly.runtime.sources import Conversation, parse_messages
lazy from duly.runtime.backtest import Backtest

PAGE_SIZE = 500


class Executor:
    """Owns a runtime's ledger, leases and resource queue. Each method takes the caller's I/O backend as `io`."""

    def __init__(self, config: RuntimeConfig, registry: ToolRegistry, ledger: Ledger) -> None:
        self.config, self.registry, self.ledger = config, registry, ledger
        self._leases = AttemptLeases(ledger, config.lease)
        self._resource_queue = ResourceQueue()
        self._decision_log = DecisionLog(ledger)
        self.notifier = Notifier(ledger, registry, config.receivers, config.lease) if config.receivers else None

    def _bind_backend(self, io: IOBackend) -> Environment:
        services = self._leases, self._resource_queue, self._decision_log, self.notifier
        return Environment(io, self.config, self.registry, self.ledger, *services)

    def close(self) -> None:
        """Finish the background work, and release the ledger's connections."""
        self._decision_log.close()
        if self.notifier:
            self.notifier.close()
        self.ledger.close()

    # New calls

    async def execute_calls(
        self,
        io: IOBackend,
        calls: Iterable[CallLike],
        *,
        request: str,
        principal: Principal = ANONYMOUS,
        call_ids: Sequence[str | None] | None = None,
        atomic: bool = False,
        window: float | None = None,
        run_id: str | None = None,
        defer_delivery: bool = False,
        messages: Conversation | Iterable[Any] | None = None,
        prompt_digest: str = "",
    ) -> list[Outcome]:
        """Implement `Runtime.execute_all`, which documents the other parameters.

        Args:
            window: Makes the request a run that remembers each write for this many seconds.
            run_id: Names the run that the calls are part of. Without `defer_delivery`, the writes that another run made
                in the same request are undelivered for this one.
            defer_delivery: Leaves outcomes undelivered, except to this run, until `mark_delivered`. It requires a
                `run_id` that is unique in the ledger.
            prompt_digest: Identifies the prompt of the run.
        """
        check_type("principal", principal, Principal, "a duly.Principal")
        if isinstance(calls, dict | str) or isinstance(call_ids, str):
            raise TypeError("`calls` and `call_ids` are lists. For one call, use `execute`.")
        if defer_delivery and (atomic or not run_id):
            raise ValueError("`defer_delivery=True` requires a `run_id` and `atomic=False`.")
        run_id = WINDOW_RUN_ID if window is not None else run_id or ""
        caller = Caller(
            principal,
            validate_identifier("`request`", request),
            window,
            run_id,
            defer_delivery,
            prompt_digest=prompt_digest,
            conversation=parse_messages(messages),
        )
        calls = list(calls)
        if call_ids is not None and len(call_ids) != len(calls):
            raise ValueError(f"There are {len(calls)} calls and {len(call_ids)} call ids. Give one for each call.")
        pairs = zip(calls, call_ids or [None] * len(calls), strict=True)
        validated = [self.registry.validate_call(call, caller, call_id or None) for call, call_id in pairs]
        execute = execute_atomic_batch if atomic and validated else execute_batch
        outcomes = await execute(self._bind_backend(io), caller, validated)
        if caller.conversation:
            caller.conversation.release_index()
        await self._report_outcomes(io, outcomes, caller)
        return outcomes

    async def check_call(
        self,
        io: IOBackend,
        call: CallLike,
        principal: Principal,
        request: str | None,
        messages: Conversation | Iterable[Any] | None = None,
    ) -> Check:
        check_type("principal", principal, Principal, "a duly.Principal")
        conversation = parse_messages(messages)
        caller = Caller(principal, request or operations.generate_id("check"), conversation=conversation)
        validated = self.registry.validate_call(call, caller)
        if isinstance(validated, Outcome):
            return Check(validated.errors, validated.layer)
        check = await dry_run_call(self._bind_backend(io), validated)
        if conversation:
            conversation.release_index()
        return check

    # The decision log and notifications

    async def _report_outcomes(self, io: IOBackend, outcomes: Sequence[Outcome], caller: Caller) -> None:
        if records := self._create_records(outcomes, caller):
            self._decision_log.append(records)
        if records or self._decision_log.has_observations:
            try:
                await self._decision_log.commit(io)
            except BaseException:  # a cancelled caller does not receive the outcomes that are recorded as delivered
                final_ids = [each.operation_id or "" for each in outcomes if each.status in ("success", "failure")]
                reported_ids = [operation_id for outcome in outcomes for operation_id in get_reported_ids(outcome)]
                await revoke_delivery(self._bind_backend(io), filter(None, final_ids + reported_ids))
                raise
        if self.notifier:
            self.notifier.start(io)
            if any(outcome.status == "unknown" for outcome in outcomes):
                self.notifier.wake()

    def _create_records(self, outcomes: Sequence[Outcome], caller: Caller) -> list[DecisionRecord]:
        return [
            create_record(outcome, tool, caller)
            for outcome in outcomes
            if outcome.status == "rejected" and (tool := self.registry.tools.get(outcome.action)) and tool.writes
        ]

    def log_rejection(self, outcome: Outcome, principal: Principal, request: str) -> None:
        """Add a call that its interface has rejected, such as one that cannot be parsed, to the decision log."""
        if records := self._create_records([outcome], Caller(principal, request)):
            self._decision_log.append(records)

    async def iter_decisions(
        self, io: IOBackend, tenant: str | None, observed: bool | None = None
    ) -> AsyncGenerator[DecisionRecord]:
        """Yield the records of the decision log, oldest first, including those that this process has buffered."""
        await io.offload(self._decision_log.flush_ledger)
        read_page, after = partial(list_decisions, count=PAGE_SIZE, tenant=tenant, observed=observed), ""
        while page := await self.ledger.read(io, partial(read_page, after=after)):
            for record in page:
                yield record
            after = page[-1].id

    # Stored operations

    async def _start_operation(self, env: Environment, operation: Operation, caller: Caller | None = None) -> Outcome:
        outcome = await start_operation(env, operation, caller)
        if not outcome.replayed:
            await self._report_outcomes(
                env.io, [outcome], Caller(operation.requester, operation.request, None, operation.run)
            )
        return outcome

    async def review_operation(
        self, io: IOBackend, review: Review, operation_id: str, by: Principal, expected_version: int | None
    ) -> Outcome:
        """Record a review, and run the operation if it is then approved."""
        env = self._bind_backend(io)
        operation = await env.write_ledger(partial(record_review, review, operation_id, by, expected_version))
        if operation.state == "approved":
            return await self._start_operation(env, operation)
        operation = await refresh_preview(env, operation)
        return self.registry.make_outcome(await env.wait_while_running(operation))

    async def report_result(
        self, io: IOBackend, reference: object, applied: bool, evidence: Any, tenant: str | None
    ) -> Outcome | None:
        """Implement `Runtime.report_result`."""
        check_type("applied", applied, bool, "True or False")  # the string "false" from a webhook is truthy
        if tenant is not None:
            validate_identifier("`tenant`", tenant)
        env, report = self._bind_backend(io), Report(applied, serialize_result(evidence))
        reported = await env.write_ledger(partial(record_report, normalize_reference(reference), tenant, report))
        for operation in reported:
            if operation.batch and self.registry.find_tool(operation):
                await resume_batch(env, operation.batch, set())
        return self.registry.make_outcome(reported[-1]) if reported else None

    async def check_edits(self, io: IOBackend, operation_id: str, edits: Mapping[str, Any]) -> Check:
        check_operation_id(operation_id)
        check_type("arguments", edits, Mapping, "a dict")
        return await dry_run_edits(self._bind_backend(io), operation_id, edits)

    async def advance_operation(
        self,
        io: IOBackend,
        operation_id: str,
        *,
        principal: Principal | None = None,
        run_id: str | None = None,
        defer_delivery: bool = False,
        wait: bool = False,
        on_unverified: Callable[[bool], None] | None = None,
    ) -> Outcome:
        """Run an operation if it is approved, and reconcile it if it is unknown.

        An accepted operation is verified, unless a `principal` or a `run_id` is waiting for the outcome.

        Args:
            principal: The requester as authenticated now. An approved write is rejected if they lack one of its scopes.
            run_id: The run that receives the outcome; see `execute_calls`, also for `defer_delivery`.
            wait: Whether to wait, until a `Deadline`, while another process runs the operation.
            on_unverified: As for `reconcile_operation`.

        Raises:
            NoSuchOperation: There is no such operation, or `principal` is not its requester.
        """
        env, caller = self._bind_backend(io), None
        operation = await reconcile_operation(
            env, operation_id, on_unverified, include_accepted=not (principal or run_id)
        )
        if principal and (principal.tenant, principal.id) != (operation.tenant, operation.principal):
            raise operations.NoSuchOperation(operation_id)
        if principal or run_id:
            requester = principal or operation.requester
            caller = Caller(requester, operation.request, None, run_id or operation.run, defer_delivery)
        if operation.state == "approved":
            outcome = await self._start_operation(env, operation, caller)
            if not outcome.replayed:
                return outcome
            operation = await env.load_operation(operation_id)  # another process has started it
        if wait and operation.state == "running":
            await env.wait_while_running(operation)
            operation = await reconcile_operation(env, operation_id)
        if caller:
            await record_delivery(env, caller, [operation])
        return self.registry.make_outcome(operation)

    async def get_outcome(self, io: IOBackend, operation_id: str) -> Outcome:
        check_operation_id(operation_id)
        return self.registry.make_outcome(await self._bind_backend(io).load_operation(operation_id))

    async def requires_confirmation(self, io: IOBackend, operation_id: str) -> bool:
        """Return whether the operation is waiting for its requester's confirmation."""
        return (await self._bind_backend(io).load_operation(operation_id)).awaits_confirmation

    # Delivery

    async def mark_delivered(self, io: IOBackend, operation_ids: Iterable[str]) -> None:
        """Record that the requester has received the final outcomes of these operations."""
        await update_in_chunks(self._bind_backend(io), operations.mark_delivered, operation_ids)

    async def mark_undelivered(self, io: IOBackend, operation_ids: Iterable[str]) -> None:
        """Record that the requester has not received these outcomes, and that their run has stopped."""
        await update_in_chunks(self._bind_backend(io), operations.mark_undelivered, operation_ids)

    get_reported_ids = staticmethod(get_reported_ids)

    # The whole ledger

    def create_backtest(self, io: IOBackend) -> Backtest:
        """Return a backtest of this runtime's declarations, which its caller closes."""
        return Backtest(self._bind_backend(io))

    async def record_timeouts(self, io: IOBackend) -> list[str]:
        """Record the leases and approvals that have expired, and return the ids of their operations."""
        env = self._bind_backend(io)
        operation_ids = await env.read_ledger(operations.list_overdue_ids)
        for operation_id in operation_ids:
            await env.load_operation(operation_id)
        return operation_ids

    async def resume_batches(self, io: IOBackend) -> None:
        """Continue or roll back the open atomic batches that are not waiting for a running or unknown write."""
        await resume_open_batches(self._bind_backend(io))

    async def iter_operations(
        self, io: IOBackend, status: Status | None, tenant: str | None
    ) -> AsyncGenerator[Operation]:
        """Yield the records of all operations, or of those with this `status` or `tenant`, oldest first."""
        if status is not None and status not in get_args(Status):
            raise ValueError(f"`status` is one of {', '.join(get_args(Status))}, not {status!r}.")
        await self.record_timeouts(io)
        read_page, after = partial(operations.list_operations, count=PAGE_SIZE, status=status, tenant=tenant), ""
        while page := await self.ledger.read(io, partial(read_page, after=after)):
            for operation in page:
                yield operation
            after = page[-1].id

    async def reconcile_ledger(self, io: IOBackend) -> list[Outcome]:
        """Implement `Runtime.reconcile`."""
        env = self._bind_backend(io)
        operation_ids = await self.record_timeouts(io)
        for state in (
            "unknown",
            "accepted",
            "approved",
        ):  # an unknown write blocks an approved one
            listed = self.iter_operations(io, operations.STATUS_BY_STATE[state], None)
            backlog = [operation async for operation in listed if operation.state == state]
            if state == "accepted":
                backlog = [each for each in backlog if (tool := self.registry.find_tool(each)) and tool.verifier]
            await io.gather([partial(self._advance_in_span, env, each) for each in backlog], self.config.parallel)
            operation_ids += [operation.id for operation in backlog]
        operation_ids += await resume_open_batches(env)
        if self.notifier:
            await self.notifier.send_outstanding(io)
        return [await self.get_outcome(io, operation_id) for operation_id in dict.fromkeys(operation_ids)]

    async def _advance_in_span(self, env: Environment, operation: Operation) -> Outcome:
        info = describe_operation(env, operation)
        return await trace_call(info, lambda _: self.advance_operation(env.io, operation.id), span_type="reconcile")
