"""`crash_test`: checks a write's contract by running it under injected faults and counting its effects."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, NoReturn

from duly.concurrency import BLOCKING_IO, IOBackend, run_sync
from duly.core import Decision, Fail, Outcome, Principal, Proposal
from duly.ledger import Ledger, LedgerUnavailable, Transaction
from duly.ledger.operations import generate_id, get_operation
from duly.runtime import Runtime
from duly.tools import Context, Tool
from duly.tools.signatures import Hook

LEASE_SECONDS = 300
SETTLE_HINT = "The backend accepted it. Pass a `settle` function that makes the backend finish it."


@dataclass(frozen=True)
class InjectedFault:
    """One fault to inject.

    Attributes:
        description: What goes wrong, for the report.
        backend_fault: What happens to the first call of the tool.
        fails_first_verify: Whether the first call of `verify` raises.
        crash_point: Where the process dies: 2n - 1 is just before commit n, and 2n just after. 0 is never.
    """

    description: str
    backend_fault: Literal["lose_request", "lose_response", "delay_request", "skip_effect", "report_first"] | None = (
        None
    )
    fails_first_verify: bool = False
    crash_point: int = 0


NO_FAULT = InjectedFault("nothing goes wrong")


def crash_test(
    make_runtime: Callable[[], Runtime],
    call: Proposal | Decision | Mapping[str, Any],
    *,
    effects: Callable[[], int],
    principal: Principal | None = None,
    settle: Callable[[Runtime], object] | None = None,
) -> list[str]:
    """Run a write with a fault at each step in turn, and retry it after each.

    Args:
        make_runtime: Called before each fault. It resets the backend to a state in which `call` passes its rules, and
            returns the runtime. That runtime's ledger is not used: each fault has a temporary one. A
            `transactional` write is the exception, since its tables are there.
        call: The write to test. If it needs confirmation or approval, it gets them.
        effects: Returns how many times the write has taken effect, counted in the backend and not by duly.
        principal: The caller. By default, one that has the tool's scopes.
        settle: For a write that returns `duly.Accepted`. It makes the backend finish every request that it has
            accepted, and passes each result to `report_result` of the runtime that it is given.

    Returns:
        The description of each fault that was injected.

    Raises:
        AssertionError: The write took effect twice, a status was untrue, or the write has no effect without a fault.
        TypeError: `make_runtime` or `effects` is not a function, or returns the wrong type.
        ValueError: `call` names no write of the runtime.
    """
    for name, function in ("make_runtime", make_runtime), ("effects", effects), ("settle", settle or effects):
        if not callable(function):
            raise TypeError(f"`{name}` is called for each fault, so pass a function, not {function!r:.80}.")
    descriptions = []
    for fault in _iter_faults():
        if not isinstance(runtime := make_runtime(), Runtime):
            raise TypeError(f"`make_runtime` must return a duly.Runtime, not {runtime!r:.80}.")
        with tempfile.TemporaryDirectory() as directory, closing(runtime):
            scenario = FaultScenario(runtime, call, effects, principal, fault, Path(directory) / "ledger.db", settle)
            if scenario.is_applicable():
                with _suppress_default_logging(fault), scenario.open_runtimes:
                    scenario.run()
                if fault.crash_point and not scenario.ledger.has_crashed:
                    break  # the write has no more commits to crash at
                descriptions.append(fault.description)
    return descriptions


def _iter_faults() -> Iterator[InjectedFault]:
    yield NO_FAULT
    yield InjectedFault("the request is lost", "lose_request")
    yield InjectedFault("the answer is lost", "lose_response")
    yield InjectedFault("the answer is lost, and the first look-up fails", "lose_response", fails_first_verify=True)
    yield InjectedFault("the request lands late, after the retry", "delay_request")
    yield InjectedFault("the backend says yes and does nothing", "skip_effect")
    yield InjectedFault("the report arrives before the tool returns", "report_first")
    for commit in count(1):
        yield InjectedFault(f"the process dies before commit {commit}", crash_point=2 * commit - 1)
        yield InjectedFault(f"the process dies after commit {commit}", crash_point=2 * commit)


@contextmanager
def _suppress_default_logging(fault: InjectedFault) -> Iterator[None]:
    """Keep injected faults off standard error, where they would look real. A program's own handlers still get them."""
    logger, handler = logging.getLogger("duly"), logging.NullHandler()
    if fault is not NO_FAULT:
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class FaultScenario:
    """One fault, and the retries that follow it."""

    def __init__(
        self,
        original_runtime: Runtime,
        call: Proposal | Decision | Mapping[str, Any],
        count_effects: Callable[[], int],
        principal: Principal | None,
        fault: InjectedFault,
        ledger_path: Path,
        settle: Callable[[Runtime], object] | None,
    ) -> None:
        tool = _find_write_tool(original_runtime, call)
        self.original_runtime, self.call, self.fault = original_runtime, call, fault
        self.settle, self.backend = settle, FaultyBackend(tool, fault, self._settle_backend)
        location = original_runtime.ledger.location if tool.options.transactional else ledger_path
        self.ledger = CrashingLedger(location, fault.crash_point)
        self.request = generate_id("crash_test") if tool.options.transactional else "crash test"
        self.principal = principal or Principal("tester", scopes=tool.options.scopes)
        self.open_runtimes = ExitStack()  # so that none writes to the ledger after it is deleted
        self.runtime = self._create_runtime()
        self.options = tool.options
        self.count_effects, self.initial_count = count_effects, count_effects()
        if not isinstance(self.initial_count, int):
            raise TypeError(f"`effects` must return a count, such as len(payments), not {self.initial_count!r:.80}.")
        self.statuses: list[str] = []

    def is_applicable(self) -> bool:
        """False for a fault that the tool's contract excludes, or that the tool has no means to detect."""
        if self.options.transactional:  # there is no backend that could lose or delay a request
            return self.fault.backend_fault in (None, "lose_response") and not self.fault.fails_first_verify
        if self.fault.backend_fault == "report_first":
            return self.settle is not None
        if self.fault.backend_fault == "delay_request":
            return self.options.settles != 0
        needs_verify = self.fault.fails_first_verify or self.fault.backend_fault == "skip_effect"
        return self.backend.tool.verifier is not None or not needs_verify

    def run(self) -> None:
        """Make the call and retry it: after a restart, after delayed requests and reports, and after reconciliation."""
        with closing(self.ledger):
            self._execute_call()
            self.ledger.restart(elapsed_seconds=2 * LEASE_SECONDS if self.fault.crash_point else 0)
            self.runtime = self._create_runtime()
            self._execute_call()
            self.backend.deliver_delayed_requests()
            self._settle_backend()
            self._execute_call()
            self.ledger.restart(elapsed_seconds=(self.options.settles or 0) + 2 * LEASE_SECONDS)
            if not self.options.transactional:  # the application's ledger has other operations too
                self.runtime.reconcile()
            self._settle_backend()
            self._execute_call()
            self._execute_call()
        if self.fault is NO_FAULT and self.count_effects() == self.initial_count:
            hint = SETTLE_HINT if "accepted" in self.statuses else "A call that cannot succeed proves nothing."
            self._raise_failure("it did not take effect", hint)
        if self.fault is NO_FAULT and self.settle and self.statuses[-1] == "accepted":
            self._raise_failure("it stayed accepted", "Does `settle` report the `reference` that the tool returned?")

    def _settle_backend(self) -> None:
        if self.settle:
            _call_blocking(partial(self.settle, self.runtime))

    def _create_runtime(self) -> Runtime:
        original = self.original_runtime
        runtime = Runtime([self.backend.tool], self.ledger, original.deps, original.deps_for, LEASE_SECONDS)
        return self.open_runtimes.enter_context(runtime)

    def _execute_call(self) -> None:
        call_id = "the call" if self.options.repeatable else None
        outcome = self.runtime.execute(self.call, request=self.request, principal=self.principal, call_id=call_id)
        with suppress(LedgerUnavailable):  # the process died
            while outcome.status == "pending" and (reviewer := self._find_reviewer(outcome.operation_id or "")):
                outcome = self.runtime.approve(outcome.operation_id or "", reviewer)
        if not self.ledger.is_down:
            self._check_outcome(outcome)

    def _find_reviewer(self, operation_id: str) -> Principal | None:
        """Return the requester or a new approver, whichever the operation waits for; None if it waits for neither."""
        operation = run_sync(self.ledger.read(BLOCKING_IO, lambda db: get_operation(db, operation_id)))
        if operation.state != "pending":
            return None
        if operation.awaits_confirmation:
            return self.principal
        scopes = {"approve", *(scope for quorum in operation.quorums for scope in quorum.scopes)}
        return Principal(f"approver {len(operation.approvers) + 1} of {operation_id}", self.principal.tenant, scopes)

    def _check_outcome(self, outcome: Outcome) -> None:
        self.statuses.append(" ".join([outcome.status, *(f"({error.code})" for error in outcome.errors)]))
        effect_count = self.count_effects() - self.initial_count
        if effect_count > 1:
            self._raise_failure(f"it took effect {effect_count} times", self._get_duplicate_hint())
        if outcome.status == "success" and not effect_count:
            hint = "Does `effects` count it?" if self.fault is NO_FAULT else "Does `verify` query the backend?"
            if self.options.transactional and not self.backend.call_count:
                hint = "It was replayed from an earlier fault: `make_runtime` must create a new database."
            self._raise_failure("it was reported as success, and did not take effect", hint)
        if outcome.status in ("failure", "rejected") and effect_count and not outcome.partial:
            self._raise_failure(
                f"it was reported as {outcome.status}, and took effect", "Raise Fail only when nothing happened."
            )
        if outcome.status == "rejected" and not self.backend.call_count:
            self._raise_failure("the tool was never called", "`make_runtime` must set up a state in which it passes.")

    def _get_duplicate_hint(self) -> str:
        if self.options.idempotent:
            return "It declares `idempotent`: does a repeated call really have no further effect?"
        if self.options.dedupes:
            return "It declares `dedupes`: does the backend really honour ctx.key?"
        return "Does `verify` find the effect by ctx.key?"

    def _raise_failure(self, violation: str, hint: str) -> NoReturn:
        name, statuses = self.backend.tool.name, ", ".join(self.statuses)
        raise AssertionError(f"{name}: when {self.fault.description}, {violation}. Statuses: {statuses}. {hint}")


def _find_write_tool(runtime: Runtime, call: Proposal | Decision | Mapping[str, Any]) -> Tool[..., Any]:
    name = call["action"] if isinstance(call, Mapping) else call.action
    action = runtime.space.find(name)
    if action is None or not runtime.tools[action.name].writes:
        raise ValueError(f"crash_test tests a write, and this runtime has none named {name!r}.")
    return runtime.tools[action.name]


class FaultyBackend:
    """Wraps a tool, as `self.tool`, so that `fault` is injected into its first call."""

    def __init__(self, tool: Tool[..., Any], fault: InjectedFault, settle: Callable[[], None]) -> None:
        self.call_count, self._settle = 0, settle
        self._original, self._fault, self._fails_next_verify = tool, fault, fault.fails_first_verify
        self._delayed_requests: list[Callable[[], Any]] = []
        self.tool = copy(tool)
        self.tool.body = Hook(self._call_tool, "tool", tool.name, ())
        if tool.verifier:
            self.tool.verifier = Hook(partial(self._call_verifier, tool.verifier), "verify", tool.name, ())

    def deliver_delayed_requests(self) -> None:
        """Let each delayed request reach the backend, which may reject so old a request."""
        with suppress(Fail):
            for send_request in self._delayed_requests:
                send_request()

    def _call_tool(self, ctx: Context[Any]) -> Any:
        self.call_count += 1
        send_request = partial(_call_blocking, self._original.bind_call(ctx))
        match self._fault.backend_fault if self.call_count == 1 else None:
            case None | "report_first" as fault:
                returned = send_request()
                if fault:
                    self._settle()
                return replace(returned.accepted, value=returned.value) if returned.accepted else returned.value
            case "skip_effect":
                return None
            case "lose_response":
                send_request()
            case "delay_request":
                self._delayed_requests.append(send_request)
        raise ConnectionError("crash_test dropped the connection")

    def _call_verifier(self, verifier: Hook, ctx: Context[Any]) -> Any:
        if self._fails_next_verify:
            self._fails_next_verify = False
            raise ConnectionError("crash_test dropped the look-up")
        return _call_blocking(verifier.bind_context(ctx))


def _call_blocking(function: Callable[[], Any]) -> Any:
    return run_sync(BLOCKING_IO.call(function))


class CrashingLedger(Ledger):
    """A ledger with a manual clock. From `crash_point` on it commits nothing, which is how a dead process appears."""

    def __init__(self, location: str | Path, crash_point: int) -> None:
        self.is_down = self.has_crashed = False
        self._now = time.time()
        self._points_until_crash = crash_point
        super().__init__(location, clock=lambda: self._now)

    def restart(self, elapsed_seconds: float) -> None:
        """Accept commits again, and advance the clock."""
        self.is_down, self._points_until_crash = False, 0
        self._now += elapsed_seconds

    async def write[T](self, io: IOBackend, callback: Callable[[Transaction], T], *, exclusive: bool = False) -> T:
        self._pass_crash_point()
        result = await super().write(io, callback, exclusive=exclusive)
        self._pass_crash_point()
        return result

    def _pass_crash_point(self) -> None:
        self._points_until_crash -= 1
        if self._points_until_crash == 0:
            self.is_down = self.has_crashed = True
        if self.is_down:
            raise LedgerUnavailable("crash_test killed the process.")
