"""Duplicate detection: the keys under which a write is looked up, and what the earlier operations mean for it.

Two invariants decide every case. A call is replayed only if it is certainly the same write as an earlier one. A call
that may or may not be a duplicate is rejected with the earlier outcome, and neither runs nor succeeds.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from duly.core import ANONYMOUS, Outcome, Problem, Rejected
from duly.core.serialization import format_json
from duly.ledger import Transaction, operations
from duly.ledger.limits import normalize_text
from duly.ledger.operations import Operation
from duly.runtime.calls import Call, Caller
from duly.runtime.fingerprints import (
    are_similar,
    compute_digest,
    get_distinguishing_values,
    get_identifiers,
    have_different_targets,
    select_arguments,
)

UNDELIVERED_REPLAY_SECONDS = 86_400
MAX_REPORTED_ARGUMENT_CHARACTERS = 500

CALL_ID_CONFLICT = Problem("conflict", "This call id was already used in this request for a different call.")
ONCE_PER_CONFLICT = Problem("conflict", "This may be done only once, and a different call has already requested it.")
REPORTED_IDS = re.compile(r"\[([\w ]*)\]\Z")

# The ids of the batches that are running in this process, and so are certain to be alive.
ACTIVE_BATCHES: set[str] = set()


# Lookup keys


class LookupKeys:
    """The hashed names that point to the operations that concern one call.

    Names that share a prefix are adjacent on disk. Their format is stored, and must not change.

    Attributes:
        call_id_key: The call with this id in this request.
        request_key: The identical write in this request.
        fingerprint_key: The principal's identical write in any request.
        unique_key: The write with this `once_per` identity.
        rejection_key: The operation for which this call got `prior_outcome` in this request.
        rejected_call_key: The same, by call id, for a caller that was killed and sends that call again.
        mismatch_keys: For each resource, the operation that this run's `prior_outcome` reported to a distinct call.
        last_write_keys: For each resource, the last write that started.
        principal_write_keys: For each resource, the principal's last write with this tool.
        waiting_keys: For each resource, the principal's last call of this tool that waited for confirmation.
        request_write_keys: For each resource, the last write of this request.
        run_write_key: The last write of this run, and `run_undeclared_key` its last with no declared resource.
        legacy_keys: For a key above, the one that a ledger of format 5 has in its place, if that differs.
        similarity_key: The name under which the write is indexed while it is unknown or undelivered.
    """

    def __init__(self, call: Call) -> None:
        caller, tool, tenant = call.caller, call.tool, call.caller.principal.tenant
        self.call = call
        self.fingerprint = fingerprint = call.compute_fingerprint()
        self.distinguishing_values = _get_call_values(call)
        self.request = request = compute_digest(tenant, caller.principal.id, caller.request)
        self.writer = writer = compute_digest(tenant, caller.principal.id, tool.name)

        self.call_id_key = "" if call.call_id is None else f"{request}#{compute_digest(call.call_id)}"
        self.request_key = f"{request}={fingerprint.value}"
        self.fingerprint_key = f"{writer}={fingerprint.value}"
        self.rejection_key = f"{request}?{fingerprint.value}{fingerprint.explicit_defaults}"
        self.rejected_call_key = f"{self.call_id_key}?" if self.call_id_key else ""
        identity = [call.format_argument(path) for path in tool.options.once_per]
        self.unique_key = f"{compute_digest(tenant, tool.name, [*map(normalize_text, identity)])}!" if identity else ""

        self.last_write_keys = [compute_digest(tenant, resource) for resource in call.resource_ids]
        self.principal_write_keys = [f"{key}@{writer}" for key in self.last_write_keys]
        self.waiting_keys = [f"{key}&" for key in self.principal_write_keys]
        self.request_write_keys = [f"{request}>{key}" for key in self.last_write_keys]
        self.run = run = compute_digest(request, caller.run_id) if caller.run_id else request
        self.mismatch_keys = [f"{request}?{run}{key}" for key in self.last_write_keys if caller.is_named_run]
        self.run_write_key = f"{request}^{run}" if caller.run_id else ""
        self.run_undeclared_key = f"{request}*{run}" if caller.run_id else ""

        paths = sorted(self.distinguishing_values)
        self.paths_digest = compute_digest(paths)
        self.values_digest = compute_digest([self.distinguishing_values[path] for path in paths])
        self.similarity_key = f"{writer}~{self.paths_digest}{self.values_digest}{run}"
        # A run's own writes are found through its request, so a long run does not read them all for each call.
        self.excluded_suffix = run if caller.run_id and not caller.is_window else ""

        self.legacy_keys = self._compute_legacy_keys(identity)
        self.identity_keys = [
            *filter(None, (self.call_id_key, self.request_key, self.unique_key, self.fingerprint_key))
        ]
        self.replay_keys = [*self.identity_keys, *self.legacy_keys.values()]  # a replay needs the stored value
        history_keys = [*self.request_write_keys, *filter(None, (self.run_write_key, self.run_undeclared_key))]
        self.names = [
            *self.identity_keys,
            self.rejection_key,
            *filter(None, [self.rejected_call_key]),
            *self.mismatch_keys,
            *self.last_write_keys,
            *self.principal_write_keys,
            *self.waiting_keys,
            *history_keys,
            *map(get_previous_key, history_keys),
            *self.legacy_keys.values(),
        ]

    def _compute_legacy_keys(self, identity: list[str]) -> dict[str, str]:
        """Format 5 hashed values without normalising them, and included defaults in the fingerprint."""
        call, tenant, fingerprint = self.call, self.call.caller.principal.tenant, self.fingerprint.legacy_value
        resources = self.last_write_keys
        keys = {self.request_key: f"{self.request}={fingerprint}"}
        if call.resources != call.resource_ids:
            resources = [compute_digest(tenant, resource) for resource in call.resources]
            keys.update(zip(self.last_write_keys, resources, strict=True))
            keys.update(zip(self.principal_write_keys, (f"{key}@{self.writer}" for key in resources), strict=True))
        keys[self.fingerprint_key] = f"{min(resources, default='')}@{self.writer}={fingerprint}"
        if identity:
            keys[self.unique_key] = f"{compute_digest(tenant, call.tool.name, identity)}!"
        return {key: legacy_key for key, legacy_key in keys.items() if key != legacy_key}

    @property
    def lock_names(self) -> list[str]:
        """Every other key starts with one of these, or belongs to a write that takes one of these."""
        return [self.request, *(self.last_write_keys or [self.fingerprint_key]), *filter(None, [self.unique_key])]

    def matches_operation(self, operation: Operation) -> bool:
        """Return whether the call is identical to `operation`, apart from `explicit_defaults`."""
        if self.fingerprint.value in operation.digests:
            return True
        if not operation.is_legacy:
            return False
        if self.fingerprint.legacy_value in operation.digests:
            return True
        earlier = _rebuild_call(self.call, operation)  # the tool may have gained a parameter since
        return earlier is not None and earlier.compute_fingerprint().value == self.fingerprint.value

    def supersedes(self, operation: Operation) -> bool:
        """Return whether the call replaces `operation`, a write of the same tool on one of its resources."""
        caller = self.call.caller
        return (
            operation.awaits_confirmation
            and operation.principal == caller.principal.id
            and operation.request != caller.request
            and bool(self.waiting_keys)
            and not self.matches_exactly(operation)
        )

    def matches_exactly(self, operation: Operation) -> bool:
        same_defaults = operation.is_legacy or operation.explicit_defaults == self.fingerprint.explicit_defaults
        return same_defaults and self.matches_operation(operation)


def get_previous_key(key: str) -> str:
    """Return the key of the last write with an effect before the one at `key`, which may turn out to have none."""
    return f"{key}<"


def _get_call_values(call: Call) -> dict[str, str]:
    return get_distinguishing_values(call.tool, select_arguments(call.tool, call.arguments, call.proposed))


def _rebuild_call(call: Call, operation: Operation) -> Call | None:
    """Read an earlier operation as the tool is declared now. Returns None if it is pruned or no longer valid."""
    proposed = (operation.proposed or operation.arguments) | operation.edits
    if not operation.pruned:
        with suppress(Rejected):
            return Call(call.tool, call.tool.action.validate(proposed), proposed, call.caller)
    return None


def _compares_runs(caller: Caller) -> bool:
    """An adapter cannot tell whether a run has returned, so no run receives the outcomes of another in its request."""
    return caller.is_named_run and not caller.defers_delivery


# The snapshot


class LedgerSnapshot:
    """The operations that a call's keys point to at one moment, with timeouts applied.

    Attributes:
        by_key: The operations by lookup key.
        later_writes: If the call may replay an undelivered write of another request, the principal's writes since.
    """

    def __init__(self, keys: LookupKeys, transaction: Transaction) -> None:
        self.keys, self.call, self.now = keys, keys.call, transaction.now
        digests = keys.paths_digest, keys.values_digest, keys.excluded_suffix
        principal, action = self.call.caller.principal, self.call.tool.name
        writer_search = operations.SimilaritySearch(f"{keys.writer}~", *digests, principal.tenant, principal.id, action)
        found, candidates = operations.find_by_keys(transaction, keys.names, writer_search, keys.replay_keys)
        if _compares_runs(self.call.caller):
            request_search = operations.SimilaritySearch(self._get_request_index_prefix(), *digests)
            candidates += operations.find_by_keys(transaction, [], request_search)[1]
        self._versions = {(key, operation.id, operation.version) for key, operation in found.items()}
        self.by_key = {key: operations.apply_timeouts(operation, self.now) for key, operation in found.items()}
        if found:
            self._merge_legacy_keys()
        self._candidates = candidates
        self.later_writes: list[Operation] = []
        caller, identical = self.call.caller, self.by_key.get(keys.fingerprint_key)
        if identical and identical.is_settled and _is_undelivered(caller, identical):
            if self.call.tool.options.repeatable:
                identical = self.by_key[keys.fingerprint_key] = self._load_first_repetition(transaction, identical)
            if not (caller.shares_request(identical) or identical.has_no_effect):
                self.later_writes = operations.list_later_writes(transaction, identical)

    @cached_property
    def similar(self) -> list[Operation]:
        """The principal's unknown and undelivered writes with this tool that the call may be a rewording of."""
        return [operations.apply_timeouts(each, self.now) for each in self._candidates if self._concerns(each)]

    def _load_first_repetition(self, transaction: Transaction, last: Operation) -> Operation:
        """Return the oldest undelivered write that is identical to `last`, so that a retry replays each in order."""
        ids = [
            each.id
            for each in self._candidates
            if each.digests == last.digests and each.is_settled and _is_undelivered(self.call.caller, each)
        ]
        first_id = min(ids, default=last.id)
        return last if first_id == last.id else operations.get_operation(transaction, first_id)

    def _get_request_index_prefix(self) -> str:
        return f"{self.keys.request}~{self.keys.writer}"

    def _merge_legacy_keys(self) -> None:
        for key, legacy_key in self.keys.legacy_keys.items():
            legacy = self.by_key.pop(legacy_key, None)
            # A current operation can be at a legacy key only by coincidence: it has spelled out every default.
            if legacy is None or not legacy.is_legacy:
                continue
            is_binding = (
                not legacy.has_no_effect if key == self.keys.unique_key else legacy.undelivered or not legacy.is_settled
            )
            if is_binding or key not in self.by_key:
                self.by_key[key] = legacy

    def _concerns(self, operation: Operation) -> bool:
        if self.call.has_default_resource:
            return self.call.caller.shares_request(operation) or self.is_similar(operation)
        earlier = _rebuild_call(self.call, operation)
        if earlier is None:
            return not set(self.call.resources).isdisjoint(operation.resources)
        shares_resource = not set(self.call.resource_ids).isdisjoint(earlier.resource_ids)
        return shares_resource and are_similar(self.keys.distinguishing_values, _get_call_values(earlier))

    def is_similar(self, operation: Operation) -> bool:
        """Return whether the call may be a rewording of `operation`, which is a write of the same tool."""
        earlier = _rebuild_call(self.call, operation)
        if earlier is None:
            values = get_distinguishing_values(self.call.tool, operation.arguments)
        else:
            values = _get_call_values(earlier)
        return are_similar(self.keys.distinguishing_values, values)

    def is_clear(self) -> bool:
        """Return whether a new call can certainly start, with a new idempotency key.

        It may be called in a write transaction: where the answer would require the tool's validators, it is False.
        """
        if self._candidates:
            return False
        for key, operation in self.by_key.items():
            is_open = not operation.is_settled or _is_undelivered(self.call.caller, operation)
            if is_open or operation.is_legacy or operation.is_key_reusable or key in self.keys.mismatch_keys:
                return False
        return not self.by_key or detect_conflict(self) is None

    def is_current(self, transaction: Transaction) -> bool:
        """Return whether every key still points to the same version of the same operation."""
        return self._versions == operations.get_key_versions(transaction, self.keys.names)

    def get_all(self, keys: Iterable[str]) -> list[Operation]:
        return [self.by_key[key] for key in keys if key in self.by_key]

    def get_last_effect(self, key: str) -> Operation | None:
        """Return the last write at a request's or a run's `key` that may have had an effect."""
        last = self.by_key.get(key)
        return self.by_key.get(get_previous_key(key)) if last and last.has_no_effect else last

    def get_ids_in_state(self, *states: str) -> set[str]:
        """Return the ids of the operations in `states` that could replay or stop the call."""
        keys = self.keys
        found = self.get_all([*keys.identity_keys, *keys.last_write_keys, *keys.request_write_keys]) + self.similar
        return {operation.id for operation in found if operation.state in states}

    def get_new_keys(self, operation: Operation, was_stored: bool = False) -> list[tuple[str, str]]:
        """Return the keys to set, each with an operation id, when the call is recorded or started as `operation`."""
        keys, is_starting = self.keys, operation.state == "running"
        names = keys.identity_keys + (keys.last_write_keys + keys.principal_write_keys if is_starting else [])
        if was_stored:
            # Other writes have come while it waited. One that is unknown or undelivered must stay visible.
            open_keys = {key for key, other in self.by_key.items() if other.undelivered or not other.is_settled}
            protected = open_keys.intersection([keys.fingerprint_key, *keys.principal_write_keys])
            names = [name for name in names if name not in protected]
        entries = [(name, operation.id) for name in names]
        if is_starting:
            entries += self._iter_history_keys(operation, is_replay=False)
            for displaced in self.get_all(keys.last_write_keys if self.call.has_default_resource else ()):
                if displaced.is_legacy and (displaced.undelivered or not displaced.is_settled):
                    entries.append((f"{keys.writer}~-{displaced.id}", displaced.id))  # format 5 has no index entry
        if _compares_runs(self.call.caller):
            key = f"{self._get_request_index_prefix()}{keys.paths_digest}{keys.values_digest}{keys.run}"
            entries.append((operation.format_index_entry(key), operation.id))
        return entries

    def get_alias_keys(self, operation: Operation) -> list[tuple[str, str]]:
        """Return the keys to set when the call replays `operation`, which becomes a write of its request and run."""
        entries = []
        for key in filter(None, (self.keys.call_id_key, self.keys.request_key)):
            current = self.by_key.get(key)
            # By the database's clock. An id has the time of the machine that made it, and only breaks a tie.
            if current is None or (current.created_at, current.id) < (operation.created_at, operation.id):
                entries.append((key, operation.id))
        if operation.attempt_count and not operation.has_no_effect:
            entries += self._iter_history_keys(operation, is_replay=True)
        return entries

    def get_rejection_keys(self, reported: Operation) -> list[tuple[str, str]]:
        """Return the keys to set when the call is rejected with the outcome of `reported`."""
        names = [self.keys.rejection_key, *(() if self.is_similar(reported) else self.keys.mismatch_keys)]
        return [(name, reported.id) for name in (*names, self.keys.rejected_call_key) if name]

    def _iter_history_keys(self, operation: Operation, is_replay: bool) -> Iterator[tuple[str, str]]:
        keys, caller = self.keys, self.call.caller
        names = list(keys.request_write_keys)
        if caller.run_id:
            names.append(keys.run_write_key)
            if self.call.tool.options.resource is None:
                names.append(keys.run_undeclared_key)
        for name in names:
            last = self.by_key.get(name)
            if last is None or not is_replay or _started_after(operation, last):
                yield name, operation.id
                if last and not last.has_no_effect:
                    yield get_previous_key(name), last.id


def _started_after(operation: Operation, other: Operation) -> bool:
    return (operation.first_sent_at, operation.id) > (other.first_sent_at, other.id)


def set_alias_keys(keys: LookupKeys, replayed: Operation, transaction: Transaction) -> None:
    transaction.acquire_locks([keys.request])
    operations.set_keys(transaction, LedgerSnapshot(keys, transaction).get_alias_keys(replayed))


# Conflict detection


@dataclass(frozen=True, slots=True)
class Replay:
    """The call is this earlier operation."""

    operation: Operation


@dataclass(frozen=True, slots=True)
class Reject:
    """The call is rejected. `reported` holds the operations whose outcomes the rejection delivers."""

    problem: Problem
    reported: tuple[Operation, ...] = ()


@dataclass(frozen=True, slots=True)
class Wait:
    """The call waits for this running operation."""

    operation: Operation


type Conflict = Replay | Reject | Wait | None


def detect_conflict(snapshot: LedgerSnapshot) -> Conflict:
    """Return what keeps a new call from running, or None. The first check that finds something decides."""
    return (
        _check_call_id(snapshot)
        or _check_once_per(snapshot)
        or _check_same_request(snapshot)
        or _check_other_requests(snapshot)
        or _check_unsettled_writes(snapshot)
        or _check_undelivered_outcomes(snapshot)
    )


def detect_stored_conflict(snapshot: LedgerSnapshot, stored: Operation) -> Conflict:
    """As `detect_conflict`, for an approved or queued operation. It is a duplicate only if an edit has made it one."""
    other = snapshot.by_key.get(snapshot.keys.unique_key)
    if other and other.id != stored.id and not other.has_no_effect:
        return Reject(ONCE_PER_CONFLICT)
    if stored.state != "queued" or stored.undoes:
        return _check_unsettled_writes(snapshot)
    return _check_unsettled_writes(snapshot) or _check_undelivered_outcomes(snapshot, stored.batch)


def _check_call_id(snapshot: LedgerSnapshot) -> Conflict:
    earlier = snapshot.by_key.get(snapshot.keys.call_id_key)
    if earlier is None:
        # The same call id is a retry by a caller that was killed before it read this call's `prior_outcome`.
        reported = snapshot.by_key.get(snapshot.keys.rejected_call_key)
        return _reject_with_outcome(snapshot.call.caller, reported) if reported else None
    return Replay(earlier) if snapshot.keys.matches_operation(earlier) else Reject(CALL_ID_CONFLICT)


def _check_once_per(snapshot: LedgerSnapshot) -> Conflict:
    earlier = snapshot.by_key.get(snapshot.keys.unique_key)
    if earlier is None or earlier.has_no_effect or snapshot.keys.supersedes(earlier):
        return None
    if earlier.principal == snapshot.call.caller.principal.id and snapshot.keys.matches_exactly(earlier):
        return Replay(earlier)
    return Reject(ONCE_PER_CONFLICT)


def _check_same_request(snapshot: LedgerSnapshot) -> Conflict:
    earlier, window = snapshot.by_key.get(snapshot.keys.request_key), snapshot.call.caller.window
    if earlier is None or (window is not None and earlier.is_settled and snapshot.now - earlier.updated_at > window):
        return None
    if earlier.state == "rejected" and earlier.errors[0].code in ("denied", "superseded"):
        return Replay(earlier)
    if earlier.has_no_effect or snapshot.call.may_repeat:
        return None
    return _replay_if_certain(snapshot, earlier)


def _check_other_requests(snapshot: LedgerSnapshot) -> Conflict:
    call, earlier = snapshot.call, snapshot.by_key.get(snapshot.keys.fingerprint_key)
    if earlier is None:
        return None
    if earlier.state == "running":  # nobody knows yet whether its outcome will be delivered
        return Wait(earlier)
    if earlier.unclaimed and not call.caller.has_received(earlier):
        is_recent = snapshot.now - earlier.settled_at <= UNDELIVERED_REPLAY_SECONDS
        return Replay(earlier) if is_recent else _reject_with_outcome(call.caller, earlier)
    if call.tool.options.idempotent and (earlier.is_settled or earlier.state == "unknown"):
        return None
    if not earlier.is_settled:
        return _replay_if_certain(snapshot, earlier)
    return _check_settled_write(snapshot, earlier)


def _check_settled_write(snapshot: LedgerSnapshot, earlier: Operation) -> Conflict:
    """An identical write of another request matters while the caller lacks its final outcome."""
    call = snapshot.call
    # An accepted write has no final outcome yet. It stops a call that it cannot replay once in each request.
    is_open = earlier.state == "accepted" and not call.may_repeat and snapshot.keys.rejection_key not in snapshot.by_key
    if not (is_open or _is_undelivered(call.caller, earlier)):
        return None
    if snapshot.now - (earlier.settled_at or earlier.updated_at) > UNDELIVERED_REPLAY_SECONDS:
        return _reject_with_outcome(call.caller, earlier)
    if call.may_repeat and _may_be_delivered_soon(snapshot, earlier):
        # If the other caller is alive this is a second write, and if it was killed this is a retry.
        is_new = _is_in_active_batch(earlier) or snapshot.keys.rejection_key in snapshot.by_key
        return None if is_new else _reject_with_outcome(call.caller, earlier)
    conflict = Replay(earlier) if call.may_repeat else _replay_if_certain(snapshot, earlier)
    if isinstance(conflict, Replay) and any(_may_reverse(call, earlier, later) for later in snapshot.later_writes):
        return _reject_with_outcome(call.caller, earlier)
    return conflict


def _may_reverse(call: Call, earlier: Operation, later: Operation) -> bool:
    """Return whether `later` may have reversed `earlier`, an undelivered write that is identical to `call`."""
    if not later.attempt_count or later.has_no_effect:
        return False
    is_same_task = later.request == earlier.request or later.run in earlier.received_by
    # The retry of an interrupted task replays its writes in order. Under another prompt it may be a new task, and then
    # a pair such as lock and unlock counts.
    may_be_inverse = later.action != earlier.action and later.arguments == earlier.arguments
    is_other_prompt = call.caller.prompt_digest != earlier.prompt_digest
    if is_same_task and later.undelivered and not (may_be_inverse and is_other_prompt):
        return False
    has_declared_resource = not later.once and later.resources != (f"{later.action} for {later.principal}",)
    if has_declared_resource and call.tool.options.resource is not None:
        return not set(call.resource_ids).isdisjoint(map(normalize_text, later.resources))
    identifiers, later_identifiers = (get_identifiers(call.tool, each.arguments) for each in (earlier, later))
    if identifiers and not later_identifiers and later.arguments:  # its target is not named by an identifier
        return any(path.partition(".")[0] in later.arguments for path in identifiers)
    return not have_different_targets(identifiers, later_identifiers)


def _replay_if_certain(snapshot: LedgerSnapshot, earlier: Operation) -> Conflict:
    if not snapshot.keys.matches_exactly(earlier):
        reported = snapshot.by_key.get(snapshot.keys.rejection_key)
        if not earlier.is_settled or (reported and reported.id == earlier.id):
            return None
        return _reject_with_outcome(snapshot.call.caller, earlier)
    if earlier.is_settled and not earlier.has_no_effect and _is_overwritten(snapshot, earlier):
        return Reject(describe_repeated_write(earlier))
    return Replay(earlier)


def _is_overwritten(snapshot: LedgerSnapshot, earlier: Operation) -> bool:
    """Return whether a later write of this request may have reversed the effect of `earlier`."""
    call, caller, keys = snapshot.call, snapshot.call.caller, snapshot.keys
    on_resource = [snapshot.get_last_effect(key) for key in keys.request_write_keys]
    # Another principal may serve the same request, and format 5 has no keys by request.
    on_resource += [last for last in snapshot.get_all(keys.last_write_keys) if caller.shares_request(last)]
    # A write with no declared resource may have changed any resource, and any write may have changed what it did.
    in_run = snapshot.get_last_effect(
        keys.run_write_key if call.tool.options.resource is None else keys.run_undeclared_key
    )
    for later in filter(None, [*on_resource, in_run]):
        if later.has_no_effect or not _started_after(later, earlier):
            continue
        if (later.action, later.principal) == (earlier.action, earlier.principal) and keys.matches_exactly(later):
            continue  # a duplicate that ran in observe mode reverses nothing
        if later.run == caller.run_id and (caller.is_named_run or caller.is_window):
            return True
        # A retry that has not reached `earlier` yet is replaying the sequence, and will reach `later` too.
        if caller.has_received(earlier) or (later in on_resource and not _is_undelivered(caller, earlier)):
            return True
    return False


def describe_repeated_write(earlier: Operation) -> Problem:
    return Problem(
        "repeated_write",
        f"An identical write ({earlier.id}) has the status {earlier.to_outcome().status}, and a later write of this "
        "request may have changed the same resource. This call did not run. To repeat the write, use a new request.",
    )


def _check_unsettled_writes(snapshot: LedgerSnapshot) -> Conflict:
    call, keys = snapshot.call, snapshot.keys
    last_writes = snapshot.get_all(keys.last_write_keys)
    request_keys = [*keys.request_write_keys, *map(get_previous_key, keys.request_write_keys)]
    for operation in [*last_writes, *snapshot.get_all(request_keys), *snapshot.similar]:
        if operation.state == "unknown" and _affects_call(snapshot, operation):
            subject = "similar write" if call.has_default_resource else "write to this resource"
            message = (
                f"An earlier {subject}, {operation.id}, may or may not have taken effect. This call cannot run until "
                f"that is known: a person can settle it with `duly resolve {operation.id}`."
            )
            return Reject(Problem("resource_unsettled", message))
    return next((Wait(other) for other in [*last_writes, *snapshot.similar] if other.state == "running"), None)


def _affects_call(snapshot: LedgerSnapshot, operation: Operation) -> bool:
    """Return whether an unknown or undelivered write to one of the call's resources is a reason to stop the call."""
    call = snapshot.call
    if operation.idempotent or (operation.action == call.tool.name and call.tool.options.idempotent):
        return False
    if not call.has_default_resource or operation.action != call.tool.name:
        return True
    return call.caller.shares_request(operation) or snapshot.is_similar(operation)


def _check_undelivered_outcomes(snapshot: LedgerSnapshot, own_batch: str | None = None) -> Conflict:
    call, keys = snapshot.call, snapshot.keys
    undelivered = {}
    for operation in [*snapshot.similar, *snapshot.get_all([*keys.principal_write_keys, *keys.request_write_keys])]:
        if operation.action != call.tool.name or (own_batch and operation.batch == own_batch):
            continue
        if not (_is_undelivered(call.caller, operation) and _affects_call(snapshot, operation)):
            continue
        # Concurrent callers would otherwise stop each other indefinitely, each with its latest write.
        if _may_be_delivered_soon(snapshot, operation) and (
            _is_in_active_batch(operation)
            or keys.rejection_key in snapshot.by_key
            or not snapshot.is_similar(operation)
        ):
            continue
        if not _was_stopped_since(snapshot, operation):
            undelivered[operation.id] = operation
    for operation in snapshot.get_all(keys.mismatch_keys):  # the call that repeats it may still be to come
        is_repeated = operation.action == call.tool.name and snapshot.is_similar(operation)
        if is_repeated and not _was_stopped_since(snapshot, operation):
            undelivered[operation.id] = operation
    if not undelivered:
        return None
    # Only one is reported and delivered. The others must still stop the reworded calls that may repeat them.
    closest = min(undelivered.values(), key=partial(_rank_candidate, snapshot))
    return _reject_with_outcome(call.caller, closest)


def _was_stopped_since(snapshot: LedgerSnapshot, operation: Operation) -> bool:
    """Return whether the caller has read a `prior_outcome` for this call, at a time when `operation` existed."""
    caller, reported = snapshot.call.caller, snapshot.by_key.get(snapshot.keys.rejection_key)
    if reported is None:
        return False
    if caller.is_named_run:
        return caller.run_id in reported.received_by
    return not _is_undelivered(caller, reported) and operation.settled_at <= reported.updated_at


def _rank_candidate(snapshot: LedgerSnapshot, operation: Operation) -> tuple[bool, bool, int, str]:
    """Return a sort key that is lowest for the write that the call most probably repeats."""
    call, batch = snapshot.call, snapshot.call.caller.batch
    arguments = call.tool.action.dump_arguments(call.arguments)
    difference_count = sum(operation.arguments.get(name) != value for name, value in arguments.items())
    is_reported = batch is not None and operation.id in batch.reported
    return not snapshot.is_similar(operation), is_reported, difference_count, operation.id


def _is_undelivered(caller: Caller, operation: Operation) -> bool:
    if not (operation.is_settled or operation.is_in_review) or caller.has_received(operation):
        return False
    if operation.undelivered if operation.is_settled else operation.proposal_undelivered:
        return True
    is_other_run = _compares_runs(caller) and caller.shares_request(operation) and operation.run != caller.run_id
    return is_other_run and not operation.has_no_effect


def _may_be_delivered_soon(snapshot: LedgerSnapshot, operation: Operation) -> bool:
    """Return whether a run or a batch received the outcome less than a lease ago, and is not known to have ended."""
    return operation.undelivered and operation.receiver_alive_until >= snapshot.now


def _is_in_active_batch(operation: Operation) -> bool:
    return not ACTIVE_BATCHES.isdisjoint(operation.received_by)


def may_see_arguments(caller: Caller, operation: Operation) -> bool:
    """The anonymous principal stands for any number of users, who must not see each other's arguments."""
    return caller.principal.id != ANONYMOUS.id or caller.shares_request(operation)


def _reject_with_outcome(caller: Caller, earlier: Operation) -> Reject:
    description = _describe_outcome(caller, earlier)
    message = f"{description} This call did not run. Send it again if it is still needed. [{earlier.id}]"
    return Reject(Problem("prior_outcome", message), (earlier,))


def _describe_outcome(caller: Caller, operation: Operation) -> str:
    outcome = operation.to_outcome().to_json()
    status = "is pending" if operation.is_in_review else f"ended in {outcome['status']}"
    if not may_see_arguments(caller, operation):  # an error's message may quote the arguments too
        return f"An earlier {operation.action} call, which this one may repeat, {status}."
    arguments = format_json(outcome["arguments"])[:MAX_REPORTED_ARGUMENT_CHARACTERS]
    errors = "; ".join(f"{error['code']}: {error['message']}" for error in outcome["errors"])
    return f"Your earlier {operation.action} {arguments} {status}. {errors}".strip()


def get_reported_ids(outcome: Outcome) -> list[str]:
    """Return the ids of the earlier operations that a `prior_outcome` rejection reports."""
    messages = [
        error.message for error in outcome.errors if error.code == "prior_outcome" and outcome.layer == "effect"
    ]
    return [word for message in messages for ids in REPORTED_IDS.findall(message) for word in ids.split()]
