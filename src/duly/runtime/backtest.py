"""Backtests: evaluating recorded calls under the present declarations, without running a tool or writing the ledger.

Limit usage and the identities of writes are rebuilt from the calls, in a temporary database.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from duly.concurrency import IOBackend
from duly.core import Outcome, Rejected
from duly.ledger.decisions import DecisionRecord
from duly.ledger.limits import normalize_text, reserve_usage
from duly.ledger.operations import UsageRecord
from duly.ledger.sqlite import TemporaryLedger
from duly.runtime.calls import Call
from duly.runtime.decisions import create_record
from duly.runtime.environment import Environment
from duly.runtime.fingerprints import compute_digest
from duly.runtime.idempotency import ONCE_PER_CONFLICT
from duly.runtime.observation import Observation
from duly.runtime.policy import evaluate_policy
from duly.runtime.recordings import RecordedCall, Verdict
from duly.runtime.requirements import Requirements
from duly.tools import Context


class Change(NamedTuple):
    """A recorded call that would now get another verdict.

    Attributes:
        decision: The masked call, with the errors that it would now get.
        deps_readers: The hooks that read `ctx.deps` for this call, and so saw today's data.
    """

    source: str
    before: Verdict
    after: Verdict
    decision: DecisionRecord
    deps_readers: tuple[str, ...]


class _Usage(NamedTuple):
    id: str
    charges: tuple[UsageRecord, ...]
    first_sent_at: float


class Backtest:
    """Evaluates calls in the order in which they were made. Observe mode, and `observe=True`, count as enforced.

    Attributes:
        deps_readers: The tool and the name of each hook that has read `ctx.deps`.
    """

    def __init__(self, env: Environment) -> None:
        self._tracker = _DepsTracker(env.io)
        self._env = replace(env, io=cast(IOBackend, self._tracker))
        self._ledger = TemporaryLedger()
        self.deps_readers: set[tuple[str, str]] = set()

    def reset(self) -> None:
        """Forget the calls so far."""
        self._ledger.clear()

    def close(self) -> None:
        self._ledger.close()

    async def evaluate_call(self, recorded: RecordedCall) -> Change | None:
        """Return how the call's verdict would change, or None."""
        self._ledger.now, self._tracker.readers = recorded.time, {}
        verdict, outcome = await self._decide(recorded)
        self.deps_readers.update((recorded.action, name) for name in self._tracker.readers)
        if verdict == recorded.verdict:
            return None
        tool, caller = self._env.registry.find_by_name(recorded.action), recorded.caller
        outcome = replace(outcome, sensitive=(*outcome.sensitive, *recorded.sensitive))
        decision = create_record(outcome, tool, caller)
        return Change(recorded.source, recorded.verdict, verdict, decision, tuple(self._tracker.readers))

    async def _decide(self, recorded: RecordedCall) -> tuple[Verdict, Outcome]:
        if isinstance(error := recorded.arguments, Rejected):
            return "reject", Outcome("rejected", recorded.action, {}, errors=error.errors, layer=error.layer)
        call = self._env.registry.validate_call(recorded.proposal, recorded.caller)
        if isinstance(call, Outcome):
            return "reject", call
        try:
            identities = _list_identities(call)
            if self._is_duplicate(call, identities):
                return "replay", call.make_outcome("success", replayed=True)
            required = await self._apply_policy(call, recorded, identities)
        except Rejected as rejection:
            return "reject", call.make_rejection(rejection.layer, *rejection.errors)
        if required:
            return "hold", call.make_outcome("pending", layer="authorization", errors=list(required.errors))
        return "run", call.make_outcome("success")

    def _is_duplicate(self, call: Call, identities: dict[str, str]) -> bool:
        """Raises `Rejected` if a different call has the same `once_per` identity."""
        for name, fingerprint in identities.items():
            for (stored,) in self._ledger.fetch_rows("get_key", name=name):
                earlier_fingerprint, _, time = stored.partition(" ")
                if earlier_fingerprint != fingerprint:
                    raise Rejected("effect", [ONCE_PER_CONFLICT])
                window = None if call.tool.options.once_per else call.caller.window
                return window is None or self._ledger.now - float(time) <= window
        return False

    async def _apply_policy(
        self, call: Call, recorded: RecordedCall, identities: dict[str, str]
    ) -> Requirements | None:
        observation = Observation()
        evaluation = await evaluate_policy(self._env, call, observation=observation)
        if observation.rule_refusals:
            raise observation.rule_refusals[0]
        if not call.tool.writes:
            return None

        async def finish() -> Requirements:
            return evaluation.finish(self._ledger)

        required = await evaluation.run_with_preview(finish)
        if recorded.has_effect:  # a call that would wait is assumed to be approved
            reserve_usage(self._ledger, _Usage("", evaluation.get_usage_records(), recorded.time))
            for name, fingerprint in identities.items():
                self._ledger.execute_query("set_key", name=name, id=f"{fingerprint} {recorded.time}")
        return required


def _list_identities(call: Call) -> dict[str, str]:
    """Return the key under which a write may happen only once, if any, with a digest of its caller and arguments."""
    tool, principal = call.tool, call.caller.principal
    if not tool.writes or (call.may_repeat and not tool.options.once_per):
        return {}
    fingerprint = call.compute_fingerprint()
    digest = compute_digest(principal.id, fingerprint.value, fingerprint.explicit_defaults)
    identity = [normalize_text(call.format_argument(path)) for path in tool.options.once_per]
    return {compute_digest(principal.tenant, tool.name, identity or (call.caller.request, digest)): digest}


class _DepsTracker:
    """An I/O backend that notes which hooks read `ctx.deps`, however indirectly."""

    def __init__(self, io: IOBackend) -> None:
        self._io = io
        self.readers: dict[str, None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._io, name)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, partial):
            name = getattr(function.func, "__name__", type(function.func).__name__)
            for keyword, value in function.keywords.items():
                if isinstance(value, Context):
                    kwargs[keyword] = _TrackedContext.wrap(value, partial(self.readers.setdefault, name))
        return await self._io.call(function, *args, **kwargs)


class _TrackedContext(Context[Any]):
    @classmethod
    def wrap(cls, ctx: Context[Any], on_read: Callable[[], object]) -> Context[Any]:
        tracked = object.__new__(cls)
        vars(tracked).update(vars(ctx), _on_read=on_read)
        return tracked

    def __getattribute__(self, name: str) -> Any:
        if name == "deps" and (on_read := vars(self).get("_on_read")):
            on_read()
        return super().__getattribute__(name)
