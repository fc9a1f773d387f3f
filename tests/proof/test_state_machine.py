"""Seeded sequences of calls, agent runs, faults, reviews, pauses, deploys and waits, checked against a model bank.

A job is one payment that a principal intends. Its caller retries as the guarantees allow: always in the same request,
and also in a new request, or in other words, while it has received nothing but `unknown`.

Two invariants are checked throughout:
- `success` for a call that did not run means that it is the same act as an earlier one.
- A call that may be a duplicate is neither run nor reported as done.
"""

import itertools
import os
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import duly
from duly.ledger import Ledger, LedgerError
from duly.models import Unavailable
from duly.runtime import leases
from duly.testing import ScriptedModel
from tests.proof import model
from tests.proof.model import BARE, CONTRACTS, Environment, SimulatedCrash
from tests.support.outcomes import get_error_codes

EXAMPLE_COUNT = int(os.environ.get("DULY_TEST_EXAMPLES", 0))
DAY = 86_400
APPROVER = duly.Principal("boss", scopes={"approve"})
FINANCE_APPROVERS = [duly.Principal(name, scopes={"approve", "finance"}) for name in ("ann", "ben")]

faults = st.fixed_dictionaries(
    {
        "bank_faults": st.lists(st.sampled_from((None, *model.BANK_FAULTS)), max_size=3),
        "ledger_fault": st.none() | st.tuples(st.sampled_from(model.LEDGER_FAULTS), st.integers(0, 5)),
        "lookup_fails": st.booleans(),
    }
)
tool_names = st.just(BARE) | st.sampled_from(list(CONTRACTS))
payments = st.tuples(tool_names, st.sampled_from("xyz"), st.sampled_from([50, 100, 300, 450]))
indexes = st.integers(0, 9)
endings = st.sampled_from(["answer", "provider error", "closed stream"])


def is_compensation(outcome):
    return outcome.action.endswith(".compensate")


@dataclass
class Job:
    number: int
    tool: str
    order: str
    amount: int
    principal: duly.Principal
    statuses: list = field(default_factory=list)  # each status that its caller received, or None
    approved: bool = False
    reason: str = "it is due"

    @property
    def needs_approval(self):
        return self.tool != BARE and self.amount >= model.APPROVAL_THRESHOLD

    def make_call(self):
        order = f"unlimited_{self.order}" if self.tool == BARE else self.order  # no rule guards the bare tool
        arguments = {"job": self.number, "order": order, "amount": self.amount, "reason": self.reason}
        return duly.Proposal(self.tool, arguments)


@dataclass
class Task:
    """The jobs of one batch or agent run. An agent's task has no `request`."""

    jobs: list
    request: str | None
    atomic: bool = False
    delivered: bool = False


class PaymentMachine(RuleBasedStateMachine):
    def __init__(self, ledger, clock):
        super().__init__()
        self.environment = Environment(clock)
        self.ledger = Ledger(ledger, clock=clock)
        self.environment.inject_ledger_faults(self.ledger)
        self.jobs, self.tasks, self.counter, self.release = [], [], itertools.count(), 0
        self.door_states, self.rent_count, self.undelivered_rent_at = [], 0, None
        self.operation_count_at_rent, self.gifts, self.ring_counts = 0, Counter(), Counter()
        self.approvers_by_operation = defaultdict(set)  # who has tried to approve it since its last edit
        self.open_runtimes = ExitStack()
        self.restart_process()

    @contextmanager
    def inject_faults(self, faults):
        vars(self.environment).update(faults, bank_faults=list(faults["bank_faults"]))
        with suppress(SimulatedCrash, LedgerError):
            yield
        self.environment.clear_faults()

    def list_payments(self, status=None):
        return [outcome for outcome in self.runtime.operations(status) if "job" in outcome.arguments]

    def run_agent(self, calls, ending, principal, prompt="Go."):
        """Make each call in a reply of its own. Return the run, or None if it did not return to its caller."""
        last_reply = Unavailable("503") if ending == "provider error" else "Done."
        agent = duly.Agent(ScriptedModel([*calls, last_reply]), runtime=self.runtime)
        with suppress(Unavailable), closing(agent.stream(prompt, principal=principal)) as events:
            for event in events:
                if event.run or (event.type == "text" and ending == "closed stream"):
                    return event.run
        return None

    def submit_task(self, task, faults, ending="answer"):
        calls, principal, outcomes = [job.make_call() for job in task.jobs], task.jobs[0].principal, []
        with self.inject_faults(faults):
            if task.request is None:
                run = self.run_agent(calls, ending, principal)
                outcomes = run.outcomes if run else []
            else:
                try:
                    outcomes = self.runtime.execute_all(
                        calls, atomic=task.atomic, request=task.request, principal=principal
                    )
                except LedgerError as error:
                    raise AssertionError("execute_all raised an error of the ledger") from error
        outcome_by_job = {outcome.arguments["job"]: outcome for outcome in outcomes}
        for job in task.jobs:
            outcome = outcome_by_job.get(job.number)
            job.statuses.append(outcome and outcome.status)
            if outcome:
                self.receive_outcome(job, outcome)
                task.delivered |= outcome.status != "unknown" and outcome.operation_id is not None

    def receive_outcome(self, job, outcome):
        if outcome.status == "success" and not self.has_unknown_compensation(job):
            assert self.environment.count_payments(job.number) == 1, outcome
        if outcome.status == "failure" and not outcome.replayed:
            assert self.environment.count_payments(job.number) == 0, outcome
        for error in outcome.errors:
            if error.code == "prior_outcome":  # the caller now knows how those jobs ended, and stops retrying them
                self.tasks = [
                    task for task in self.tasks if not any(f'"job":{job.number},' in error.message for job in task.jobs)
                ]

    def has_unknown_compensation(self, job):
        return any(is_compensation(o) and o.arguments["job"] == job.number for o in self.list_payments("unknown"))

    def create_task(self, payments, principal_id, request, atomic=False):
        principal = duly.Principal(principal_id)
        jobs = [Job(number, *payment, principal) for number, payment in enumerate(payments, len(self.jobs))]
        self.jobs += jobs
        self.tasks.append(Task(jobs, request, atomic and all(job.tool != BARE for job in jobs)))
        return self.tasks[-1]

    @rule(
        payments=st.lists(payments, min_size=1, max_size=3),
        principal_id=st.sampled_from(["alice", "bob"]),
        atomic=st.booleans(),
        faults=faults,
    )
    def execute_batch(self, payments, principal_id, atomic, faults):
        self.submit_task(self.create_task(payments, principal_id, f"r{next(self.counter)}", atomic), faults)

    @rule(tools=st.lists(st.sampled_from(list(CONTRACTS)), min_size=2, max_size=3, unique=True), faults=faults)
    def pay_towards_shared_limit(self, tools, faults):
        self.execute_batch([(tool, model.LIMITED_ORDER, 100) for tool in tools], "erin", False, faults)

    @rule(payment=payments, faults=faults)
    def execute_call(self, payment, faults):
        self.execute_batch([payment], "alice", False, faults)

    @rule(payments=st.lists(payments, min_size=1, max_size=2), ending=endings, faults=faults)
    def start_agent(self, payments, ending, faults):
        self.submit_task(self.create_task(payments, "alice", None), faults, ending)

    @precondition(lambda self: self.tasks)
    @rule(index=indexes, new_request=st.booleans(), reword=st.booleans(), ending=endings, faults=faults)
    def retry_task(self, index, new_request, reword, ending, faults):
        task = self.tasks[-1 - index % len(self.tasks)]
        may_use_new_request = not task.delivered or all(job.tool == "once" for job in task.jobs)
        if task.request is None and not may_use_new_request:
            return
        if task.request and new_request and may_use_new_request:
            task.request = f"r{next(self.counter)}"
        # Only a run tracks the delivery of `pending`. After a killed batch the approver sees both wordings.
        is_untracked = task.request is not None and any(job.needs_approval for job in task.jobs)
        if reword and not (task.delivered or task.atomic or is_untracked):
            for job in task.jobs:
                job.reason += " again"
        self.submit_task(task, faults, ending)

    @rule(actions=st.lists(st.sampled_from(["lock", "unlock"]), min_size=1, max_size=4), ending=endings)
    def operate_door(self, actions, ending):
        calls = [duly.Proposal(action, {"name": "front"}) for action in actions]
        run = self.run_agent(calls, ending, duly.Principal("alice"), prompt=" ".join(actions))
        assert run is None or run.status != "done" or self.door_states[-1] == actions[-1]

    @rule(
        names=st.lists(st.sampled_from(["bob", "carol", "dave"]), min_size=2, unique=True),
        notes=st.lists(st.sampled_from(["for you", "Enjoy.", "注文7のお礼", "注文7です"]), min_size=2, max_size=3),
        is_parallel=st.booleans(),
    )
    def retry_similar_writes(self, names, notes, is_parallel):
        """Each attempt but the last is interrupted, and each has its own wording and order."""
        number = next(self.counter)
        for index, note in enumerate(notes, 1):
            names = names[::-1]
            calls = [duly.Proposal("send_gift", {"event_id": number, "to": name, "note": note}) for name in names]
            ending = "answer" if index == len(notes) else "provider error"
            self.run_agent([calls] if is_parallel else calls, ending, duly.Principal("carol"))
        assert [self.gifts[number, name] for name in names] == [1] * len(names)

    @rule(count=st.integers(1, 3), completed_count=st.integers(1, 3), ending=endings.filter("answer".__ne__))
    def retry_repeatable_writes(self, count, completed_count, ending):
        number = next(self.counter)
        calls = [duly.Proposal("ring_bell", {"bell_id": number})] * count
        self.run_agent(calls[:completed_count], ending, duly.Principal("carol"))
        assert self.run_agent(calls, "answer", duly.Principal("carol")).status == "done"
        assert self.ring_counts[number] == count

    @rule(ending=endings)
    def pay_rent(self, ending):
        """The same call each time. It is a new payment, unless the last one is undelivered."""
        count_before, now = self.rent_count, self.environment.clock.ahead
        run = self.run_agent([duly.Proposal("pay_rent", {"amount": 900})], ending, duly.Principal("alice"))
        if self.undelivered_rent_at is None:
            assert self.rent_count == count_before + 1
            self.undelivered_rent_at = None if run else now
            self.operation_count_at_rent = len(list(self.runtime.operations()))
            return
        assert self.rent_count == count_before
        if run:
            is_recent = now - self.undelivered_rent_at < DAY
            may_be_reversed = len(list(self.runtime.operations())) > self.operation_count_at_rent
            if not (is_recent and may_be_reversed):
                assert get_error_codes(run.outcomes[0]) == ([] if is_recent else ["prior_outcome"])
            self.undelivered_rent_at = None

    def approve_write(self, runtime, outcome, approver, edits=None):
        job, approvers = self.jobs[outcome.arguments["job"]], self.approvers_by_operation[outcome.operation_id]
        approvers.add(approver)
        job.approved |= job.amount < model.QUORUM_THRESHOLD or approvers >= set(FINANCE_APPROVERS)
        with suppress(duly.Rejected):
            runtime.approve(outcome.operation_id, approver, edits)

    @rule(
        index=indexes,
        approvers=st.lists(st.sampled_from([*FINANCE_APPROVERS, APPROVER]), max_size=3) | st.just(FINANCE_APPROVERS),
        has_tools=st.booleans(),
        faults=faults,
    )
    def review_write(self, index, approvers, has_tools, faults):
        """With no `approvers`, the write is denied."""
        if pending := self.list_payments("pending"):
            outcome = pending[index % len(pending)]
            runtime = self.runtime if has_tools else duly.Runtime([], self.ledger)
            with self.inject_faults(faults):
                for approver in approvers:
                    self.approve_write(runtime, outcome, approver)
                if not approvers:
                    runtime.deny(outcome.operation_id, APPROVER)

    @rule(approvers=st.permutations(FINANCE_APPROVERS))
    def edit_partly_approved_write(self, approvers):
        """The second approver changes an argument, so the first one's approval no longer counts."""
        for outcome in self.list_payments("pending"):
            job = self.jobs[outcome.arguments["job"]]
            if job.amount >= model.QUORUM_THRESHOLD and not self.approvers_by_operation[outcome.operation_id]:
                self.approve_write(self.runtime, outcome, approvers[0])
                self.approvers_by_operation[outcome.operation_id].clear()
                self.approve_write(self.runtime, outcome, approvers[1], {"reason": "it was checked"})
                return

    @rule(faults=faults)
    def reconcile_writes(self, faults):
        with self.inject_faults(faults):
            self.runtime.reconcile()

    @rule(seconds=st.sampled_from([10, 40, 100, 1000, 100_000]))
    def advance_time(self, seconds):
        self.environment.advance_time(seconds)

    @rule(names=st.sets(tool_names, max_size=4), tenant=st.sampled_from([None, "default"]))
    def set_pauses(self, names, tenant):
        """Another process pauses exactly these tools."""
        operator = duly.Runtime([], self.ledger)
        for pause in operator.list_pauses():
            operator.resume_writes(pause.tool, pause.tenant, by=APPROVER)
        for name in sorted(names):
            operator.pause_writes(name, tenant, by=APPROVER)
        self.environment.paused_tools = names

    @rule()
    def deploy_release(self):
        self.release = min(self.release + 1, 3)
        self.restart_process()

    @rule()
    def restart_process(self):
        @duly.write
        def lock(name: str):
            self.door_states.append("lock")

        @duly.write
        def unlock(name: str):
            self.door_states.append("unlock")

        @duly.write
        def pay_rent(amount: int):
            self.rent_count += 1

        @duly.write
        def send_gift(event_id: int, to: str, note: str):
            self.gifts[event_id, to] += 1

        @duly.write(repeatable=True)
        def ring_bell(bell_id: int):
            self.ring_counts[bell_id] += 1

        tools = [self.environment.make_tool(name, self.release) for name in (*CONTRACTS, BARE)]
        # parallel=1, so that the seed determines everything
        self.runtime = duly.Runtime([*tools, lock, unlock, pay_rent, send_gift, ring_bell], self.ledger, parallel=1)
        self.open_runtimes.enter_context(self.runtime)

    @rule()
    def resolve_writes(self):
        """A person waits until no request is in flight, checks the bank, and records what is there."""
        self.environment.advance_time(100)
        for outcome in self.list_payments("unknown"):
            expected_count = 0 if is_compensation(outcome) else 1
            applied = self.environment.count_payments(outcome.arguments["job"]) == expected_count
            self.runtime.resolve(outcome.operation_id, APPROVER, applied)

    @invariant()
    def check_effects_and_statuses(self):
        recorded = Counter((o.arguments["job"], is_compensation(o), o.status) for o in self.list_payments())
        for job in self.jobs:
            count, success_count = self.environment.count_payments(job.number), recorded[job.number, False, "success"]
            assert count in (0, 1), job
            assert count >= success_count - recorded[job.number, True, "unknown"], job
            assert count <= success_count + recorded[job.number, False, "unknown"], job
            if set(job.statuses) <= {"rejected", "failure"} or (job.needs_approval and not job.approved):
                assert count == 0, job

    @invariant()
    def check_rules_and_limits(self):
        totals = Counter()
        for job in self.jobs:
            totals[job.principal, job.tool] += job.amount * self.environment.count_payments(job.number)
        assert all(total <= model.LIMIT for (_, tool), total in totals.items() if tool != BARE)
        assert self.environment.get_order_total(model.LIMITED_ORDER) <= model.SHARED_LIMIT
        assert all(self.environment.get_order_total(order) <= model.CREDIT for order in "xyz")

    @invariant()
    def check_pauses(self):
        assert self.environment.sent_while_paused == []

    def teardown(self):
        """Once the faults stop, reconciliation finalizes every write that it can, and a person resolves the rest."""
        try:
            self.environment.clear_faults()
            self.set_pauses(set(), None)
            for _ in range(2):
                self.environment.advance_time(100_000)
                self.runtime.reconcile()
            for outcome in self.list_payments("unknown"):
                job = outcome.arguments["job"]
                if outcome.action in ("verify", "settles", "both", "once"):
                    assert self.environment.count_payments(job) == 0, outcome
                    assert outcome.action == "verify" or job in self.environment.no_op_jobs, outcome
            while self.list_payments("unknown"):
                self.resolve_writes()
                self.runtime.reconcile()
            assert self.list_payments("pending") == []
            self.check_effects_and_statuses()
        finally:
            self.open_runtimes.close()


def test_no_sequence_of_faults_pays_twice_or_reports_a_false_status(ledger, clock, monkeypatch, request, caplog):
    caplog.set_level("ERROR", "duly")
    monkeypatch.setattr(leases, "WAIT_TIMEOUT_SECONDS", 0)  # simulated time does not advance during a call
    # No attempt outlives its step, so no lease is renewed. The cleanup of a closed stream has delay=0, and runs inline.
    monkeypatch.setattr(leases.LEASE_RENEWER, "add", lambda callback, interval, delay=None: delay == 0 and callback())
    is_shared = ledger.startswith("postgresql:")
    counter = itertools.count()

    @seed(int(os.environ.get("DULY_TEST_SEED", 3)))
    def create_machine():
        location = request.getfixturevalue("postgres").create_ledger() if is_shared else f"{ledger}{next(counter)}"
        return PaymentMachine(location, clock)

    run_state_machine_as_test(
        create_machine,
        settings=settings(
            max_examples=EXAMPLE_COUNT or (10 if is_shared else 50),
            stateful_step_count=25,
            deadline=None,
            phases=[Phase.generate, *([Phase.shrink] if EXAMPLE_COUNT else [])],
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
