"""The environment of the stateful property test: a bank and a ledger with fault injection, and the bank's tools."""

from collections import Counter

import duly
from duly.ledger import CommitInDoubt, LedgerUnavailable

CREDIT = 1000  # a rule's maximum for each order
LIMIT = 1500  # a hard limit on each principal's total with each tool
SHARED_LIMIT = 250  # a hard limit on the total of the order `LIMITED_ORDER` with all of those tools together
LIMITED_ORDER = "w"
APPROVAL_THRESHOLD = 300
QUORUM_THRESHOLD = 400  # from this amount, two approvers with the scope `finance` are required
SETTLES = 60
DEDUPES = 500

# Tools with a resource, a rule, a limit and an approval hook, by what they declare of the bank.
CONTRACTS = {
    "unverified": {},
    "verify": {},
    "settles": {"settles": SETTLES},
    "dedupes": {"dedupes": DEDUPES},
    "both": {"dedupes": DEDUPES, "settles": SETTLES},
    "once": {"settles": SETTLES, "once_per": "job"},
}
BARE = "bare"  # a tool as a new user writes it: `@duly.write` and nothing else
BANK_FAULTS = ("lost request", "lost response", "late", "declined", "no-op", "crash before", "crash after")
LEDGER_FAULTS = ("crash", "down", "in doubt")


class SimulatedCrash(BaseException):
    """The process dies here: whatever it still tries to write is lost."""


class Environment:
    def __init__(self, clock):
        self.clock = clock
        self.payments = []  # (job, order, amount); a compensation has a negative amount
        self.first_paid_at = {}  # by idempotency key
        self.in_flight = []
        self.no_op_jobs = set()  # jobs for which the bank reported success and did nothing
        self.paused_tools, self.sent_while_paused = set(), []
        self.clear_faults()

    def clear_faults(self):
        self.bank_faults, self.ledger_fault, self.lookup_fails, self.ledger_error = [], None, False, None

    def count_payments(self, job):
        signs = Counter(amount > 0 for paid_job, _, amount in self.payments if paid_job == job)
        return signs[True] - signs[False]

    def get_order_total(self, order):
        return sum(amount for _, paid_order, amount in self.payments if paid_order == order)

    def advance_time(self, seconds):
        """A request that is in flight is applied at the last moment that `settles` allows."""
        self.clock.advance(seconds)
        for due_at, payment in self.in_flight:
            if due_at <= self.clock.ahead:
                self._apply_payment(due_at, *payment)
        self.in_flight = [(due_at, payment) for due_at, payment in self.in_flight if due_at > self.clock.ahead]

    def _apply_payment(self, now, key, deduplicates, *payment):
        if not (deduplicates and key in self.first_paid_at and now - self.first_paid_at[key] <= DEDUPES):
            self.first_paid_at.setdefault(key, now)
            self.payments.append(payment)

    def send_payment(self, payment, is_verified):
        fault = self.bank_faults.pop(0) if self.bank_faults else None
        if fault == "declined":
            raise duly.Fail("declined")
        if fault == "late":
            self.in_flight.append((self.clock.ahead + SETTLES - 5, payment))
        elif fault == "no-op" and is_verified:
            self.no_op_jobs.add(payment[2])
        elif fault not in ("lost request", "crash before"):
            self._apply_payment(self.clock.ahead, *payment)
        if fault in ("crash before", "crash after"):
            self.ledger_error = SimulatedCrash
            raise SimulatedCrash
        if fault not in (None, "no-op"):
            raise ConnectionError

    def find_payment(self, key):
        if self.lookup_fails:
            raise ConnectionError
        return key in self.first_paid_at

    def make_tool(self, name, release):
        """Declare the tool `name` as the application's `release` has it.

        Release 1 adds an optional parameter. Release 2 gives the bare tool a `resource`, and release 3 changes it.
        """
        options = CONTRACTS.get(name, {})
        is_verified = name not in (BARE, "unverified", "dedupes")

        def pay(job: int, order: str, amount: int, reason: str, ctx):
            self.sent_while_paused += [job] * (name in self.paused_tools)
            self.send_payment((ctx.key, "dedupes" in options, job, order, amount), is_verified)

        def pay_with_option(job: int, order: str, amount: int, reason: str, ctx, notify: bool = False):
            pay(job, order, amount, reason, ctx)

        def pay_back(job, order, amount, ctx):
            self.sent_while_paused += [job] * (name in self.paused_tools)
            self.send_payment((ctx.key, False, job, order, -amount), False)

        function = pay_with_option if release else pay
        if name == BARE:
            return duly.write(function, name=name, **[{}, {}, {"resource": "{order}"}, {"resource": "{job}"}][release])
        limits = [
            duly.Limit(LIMIT, of="amount", per="principal"),
            duly.Limit(
                SHARED_LIMIT,
                of=lambda order, amount: amount if order == LIMITED_ORDER else 0,
                per="tenant",
                name="payments",
            ),
        ]
        tool = duly.write(function, name=name, resource="order:{order}", limits=limits, editable="reason", **options)
        tool.rule(lambda order, amount: self.get_order_total(order) + amount <= CREDIT)
        tool.approval(lambda amount: amount >= APPROVAL_THRESHOLD)
        tool.approval(lambda amount: amount >= QUORUM_THRESHOLD and duly.Approval("finance", count=2))
        tool.compensate(pay_back)
        if is_verified:
            tool.verify(lambda ctx: self.find_payment(ctx.key))
        return tool

    def inject_ledger_faults(self, ledger):
        """From the commit that `ledger_fault` counts down to, `ledger` accepts no more writes."""
        write = ledger.write

        async def write_with_faults(io, callback):
            if self.ledger_fault and not self.ledger_error:
                fault, remaining_commits = self.ledger_fault
                self.ledger_fault = (fault, remaining_commits - 1)
                if remaining_commits == 0:
                    self.ledger_error = SimulatedCrash if fault == "crash" else LedgerUnavailable
                    if fault == "in doubt":
                        await write(io, callback)
                        raise CommitInDoubt
            if self.ledger_error:
                raise self.ledger_error
            return await write(io, callback)

        ledger.write = write_with_faults
