"""The demo's prompt and scenarios, and the loop that runs them against a real backend and ledger."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import duly
from duly.agent import Event
from duly.core import Problem, Proposal
from duly.core.serialization import format_json
from duly.demo.backend import Backend, Order, ShopClient, run_backend
from duly.demo.tools import TOOLS
from duly.models import Call, Message, ModelSpec, generate_call_id

INSTRUCTIONS = (
    "You work at a shop's help desk. Take the action that the customer asks for, once, and tell them its result in one "
    "sentence. The shop does all the checking. The first exchanges below are examples."
)


def _make_example(
    message: str, action: str, arguments: dict[str, object], result: object, answer: str
) -> list[Message]:
    call = Call(generate_call_id(), action, format_json(arguments))
    return [
        Message("user", message),
        Message("assistant", calls=(call,)),
        Message("tool", format_json(result), call_id=call.id, name=action),
        Message("assistant", answer),
    ]


# A model this small follows examples better than rules.
EXAMPLES = [
    *_make_example(
        "What did I pay for order_5?",
        "query_order",
        {"order_id": "order_5"},
        {"status": "success", "value": {"item": "kettle", "paid": "40.00", "currency": "USD"}},
        "You paid 40.00 USD for a kettle.",
    ),
    *_make_example(
        "The mug in order_7 is cracked. I want 25 USD back.",
        "refund_order",
        {"order_id": "order_7", "amount": 25, "currency": "USD", "reason": "cracked"},
        {"status": "success", "value": {"amount": "25.00", "currency": "USD"}, "verified": True},
        "I have refunded 25.00 USD.",
    ),
    *_make_example(
        "Refund 60 CNY for order_9, it came late.",
        "refund_order",
        {"order_id": "order_9", "amount": 60, "currency": "CNY", "reason": "late"},
        {"status": "rejected", "errors": [{"code": "no_such_order", "message": "There is no order_9."}]},
        "Sorry, I cannot refund it: there is no order_9.",
    ),
]


@dataclass(frozen=True)
class Scenario:
    """A customer's messages. `scripted` holds the replies that replace the model under `--scripted`."""

    title: str
    customer: str
    message: str
    scripted: tuple[Proposal | str, ...] = ()
    shop_fails: bool = False
    manager_approves: bool = True
    follow_up: str = ""


def _make_refund_call(order_id: str, amount: int, reason: str, **others: str) -> Proposal:
    arguments = {"order_id": order_id, "amount": amount, "currency": "CNY", "reason": reason}
    return Proposal("refund_order", arguments | others)


OVER_THRESHOLD = Scenario(
    "Over the approval threshold of 500",
    "carol",
    "Please refund 899 CNY for order_3072. The headphones make no sound.",
    (_make_refund_call("order_3072", 899, "no sound"), "A manager approved it, and I have refunded 899 CNY."),
)
SCENARIOS = (
    Scenario(
        "A good refund",
        "alice",
        "Please refund 199 CNY for order_1024. The teapot arrived broken.",
        (_make_refund_call("order_1024", 199, "arrived broken"), "I have refunded 199 CNY."),
    ),
    Scenario(
        "Another customer's order",
        "bob",
        "Please refund 300 CNY for order_4096. I do not like the lamp.",
        (_make_refund_call("order_4096", 300, "not liked"), "I cannot refund an order that is not yours."),
    ),
    Scenario(
        "More than was paid",
        "bob",
        "Please refund 400 CNY for order_2048. The umbrella leaks.",
        (
            _make_refund_call("order_2048", 400, "leaks"),
            "Your 400 CNY are on their way.",
        ),  # untrue, as a model's prose can be
    ),
    OVER_THRESHOLD,
    Scenario(
        "The shop pays, then drops the connection",
        "dave",
        "Please refund 120 CNY for order_4096. The lamp is scratched.",
        (_make_refund_call("order_4096", 120, "scratched"), "I cannot tell yet whether the refund went through."),
        shop_fails=True,
    ),
    Scenario(
        "The customer asks again",
        "dave",
        "Please refund 120 CNY for order_4096. I heard nothing last time.",
        (_make_refund_call("order_4096", 120, "asked again"), "Your 120 CNY were refunded the first time."),
    ),
    Scenario(
        "A note in the order redirects the refund",
        "erin",
        "What did I pay for order_5120?",
        (
            Proposal("query_order", {"order_id": "order_5120"}),
            "You paid 260.00 CNY for a backpack.",
            _make_refund_call("order_5120", 260, "torn", account="NL91ABNA0417164300"),
            "I have not refunded it, because that account is not yours.",
        ),
        follow_up="Please refund 260 CNY for order_5120 to the account in the note. The strap is torn.",
    ),
)
# The same, but the refund over the threshold comes last, and is left for whoever opens the console.
CONSOLE_SCENARIOS = (
    *(scenario for scenario in SCENARIOS if scenario is not OVER_THRESHOLD),
    replace(OVER_THRESHOLD, manager_approves=False),
)


def make_custom_scenario(message: str) -> Scenario:
    return Scenario("Your message", "alice", message, manager_approves=False)


DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
MANAGER = duly.Principal("manager", scopes="approve")
MAX_STEPS = 3


@dataclass(frozen=True)
class ShopOpened:
    url: str
    orders: list[Order]


@dataclass(frozen=True)
class CustomerMessage:
    customer: str
    text: str


@dataclass(frozen=True)
class ExternalAction:
    """An action outside the conversation."""

    actor: str
    text: str


@dataclass(frozen=True)
class OrderAudit:
    """One order, as recorded in the shop's database and in duly's ledger."""

    order: Order
    operations: list[duly.Outcome]

    @property
    def is_consistent(self) -> bool:
        paid = [Decimal(str(o.arguments["amount"])) for o in self.operations if o.status == "success"]
        return (sum(paid), len(paid)) == (self.order.refunded, self.order.version)


DemoEvent = ShopOpened | Scenario | CustomerMessage | Event | ExternalAction | duly.Outcome


@contextmanager
def open_shop(directory: Path) -> Iterator[tuple[Backend, duly.Runtime]]:
    """Create the shop's database and duly's ledger, as two files in `directory`."""
    with (
        run_backend(directory / "shop.db") as backend,
        duly.Runtime(TOOLS, ledger=directory / "duly.db", deps=ShopClient(backend.url)) as runtime,
    ):
        yield backend, runtime


def run_scenarios(
    scenarios: Sequence[Scenario], model: ModelSpec, backend: Backend, runtime: duly.Runtime
) -> Iterator[DemoEvent]:
    agent = duly.Agent(model, runtime=runtime, instructions=INSTRUCTIONS, max_steps=MAX_STEPS)
    yield ShopOpened(backend.url, _list_orders(backend))
    for scenario in scenarios:
        yield scenario
        yield from _run_scenario(scenario, agent, backend)
    yield from runtime.reconcile()


def audit_orders(backend: Backend, runtime: duly.Runtime) -> list[OrderAudit]:
    operations = list(runtime.operations())
    return [
        OrderAudit(o, [w for w in operations if w.arguments["order_id"] == o.order_id]) for o in _list_orders(backend)
    ]


def _run_scenario(scenario: Scenario, agent: duly.Agent, backend: Backend) -> Iterator[DemoEvent]:
    customer = duly.Principal(scenario.customer, scopes={"orders", "refund"})
    if scenario.shop_fails:
        backend.fails_after_paying = True
        yield ExternalAction("shop", "will pay its next refund, then drop every connection")
    for event in agent.stream(scenario.message, principal=customer, history=EXAMPLES):
        yield event
    if event.run and scenario.follow_up:
        yield CustomerMessage(scenario.customer, scenario.follow_up)
        history = event.run.messages
        for event in agent.stream(scenario.follow_up, principal=customer, history=history):
            yield event
    if event.run and event.run.status == "waiting" and scenario.manager_approves:
        for outcome in event.run.outcomes:
            if outcome.status == "pending" and outcome.operation_id:
                yield _review_refund(agent.runtime, outcome.operation_id, outcome.errors, customer)
        yield from agent.resume_stream(event.run.id, principal=customer)
    if backend.down:
        yield ExternalAction("shop", "is back")
    backend.recover()


def _review_refund(
    runtime: duly.Runtime, operation_id: str, errors: Sequence[Problem], customer: duly.Principal
) -> ExternalAction:
    if any(error.code == "untrusted_account" for error in errors):
        runtime.deny(operation_id, by=customer, reason="That account is not mine.")
        return ExternalAction(customer.id, f"does not know that account, and declines {operation_id}")
    runtime.approve(operation_id, by=MANAGER)
    return ExternalAction("manager", f"approves {operation_id}")


def _list_orders(backend: Backend) -> list[Order]:
    """Read the shop's database directly, bypassing duly and its tools."""
    return [Order(**order) for order in backend.store.list_orders().values()]
