"""Renders the demo's events. No text is read as markup, and the model's text is escaped."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from duly.agent import Event
from duly.cli.output import STATUS_COLORS, escape_controls, escape_line, format_call, format_json_line
from duly.core import Layer, Outcome
from duly.demo.scenarios import CustomerMessage, DemoEvent, ExternalAction, OrderAudit, Scenario, ShopOpened

MAX_WIDTH = 110
MIN_WIDTH = 40
MARGIN = 7
STATUS_SYMBOLS = {"success": "✓", "pending": "…", "unknown": "?", "failure": "✗", "rejected": "✗"}
RUN_STATUS_NOTES = {
    "done": "every write of this run succeeded",
    "waiting": "until a person decides",
    "unsettled": "a write may have happened, whatever the model says",
    "failed": "the last refund proposed was not made, whatever the model says",
    "stopped": "the model used up its steps",
}


class DemoRenderer:
    def __init__(self, model: str) -> None:
        self.model = model
        self.console = Console(markup=False, emoji=False, highlight=False)
        self.console.width = max(MIN_WIDTH, min(self.console.width, MAX_WIDTH))
        self.scenario_count = 0
        self.buffered_text = ""

    def render_all(self, items: Iterable[DemoEvent]) -> None:
        """Render each event as it arrives, with a spinner in between."""
        with self.console.status("", spinner_style="dim") if self.console.is_terminal else nullcontext():
            for item in items:
                self.render_item(item)

    def render_item(self, item: DemoEvent) -> None:
        match item:
            case ShopOpened():
                self.render_shop(item)
            case Scenario(title=title, customer=customer, message=message):
                self.scenario_count += 1
                self.print_heading(f"{self.scenario_count} · {title}")
                self.render_item(CustomerMessage(customer, message))
            case CustomerMessage(customer, text):
                self.print_lines(customer, Text(escape_controls(text), "bold"))
            case Event():
                self.render_event(item)
            case Outcome():
                self.print_lines("duly", *format_demo_outcome(item))
            case ExternalAction(actor, text):
                self.print_lines(actor, Text(text, "italic"))

    def render_shop(self, shop: ShopOpened) -> None:
        self.print_heading("A model proposes; duly decides, runs it once, and proves what happened")
        self.print_lines("model", Text(escape_controls(self.model)))
        orders = (f"{o.order_id}  {o.customer:6} {o.item:11}{o.paid:>7} {o.currency}" for o in shop.orders)
        self.print_lines("shop", Text(f"{shop.url}, with a database of its own"), *(Text(o, "dim") for o in orders))

    def render_event(self, event: Event) -> None:
        if event.type == "text":
            self.buffered_text += event.text
            return
        if text := self.buffered_text.strip():
            self.print_lines("model", Text(f"“{escape_controls(text)}”", "cyan"))
        self.buffered_text = ""
        if event.proposal:
            self.print_lines("model", Text(format_call(event.proposal.action, event.proposal.arguments), "cyan"))
        elif event.outcome:
            self.render_item(event.outcome)
        elif event.type == "end" and event.run:
            note = RUN_STATUS_NOTES[event.run.status]
            if event.run.status == "done" and not event.run.outcomes:
                note = "nothing was written, whatever the model says"
            self.print_lines("run", Text.assemble((event.run.status, "bold"), (f"  {note}", "dim")))

    def render_audit(self, audits: list[OrderAudit]) -> None:
        self.print_heading("The shop's database, beside duly's ledger")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1))
        table.add_column("order")
        for title in ("paid", "shop: refunded", "payouts"):
            table.add_column(title, justify="right")
        table.add_column("ledger")
        table.add_column("agree", justify="center")
        for audit in audits:
            order = audit.order
            entries = Text("\n").join(map(format_ledger_entry, audit.operations)) or Text("nothing", "dim")
            is_consistent = Text("✓", "green") if audit.is_consistent else Text("✗", "bold red")
            table.add_row(
                order.order_id, str(order.paid), str(order.refunded), str(order.version), entries, is_consistent
            )
        self.console.print(table)

    def print_heading(self, title: str) -> None:
        self.console.print()
        self.console.rule(Text(title, "bold"), align="left", style="dim")

    def print_lines(self, actor: str, *lines: Text) -> None:
        for line in Text("\n").join(lines).wrap(self.console, self.console.width - MARGIN - 2):
            line.rstrip()
            self.console.print(Text.assemble((f"{actor:>{MARGIN}}  ", "dim"), line))
            actor = ""


def format_demo_outcome(outcome: Outcome) -> Iterator[Text]:
    status = Text(f"{outcome.status}  ", f"bold {STATUS_COLORS[outcome.status]}")
    if outcome.replayed:
        yield Text.assemble(status, f"a replay of {outcome.operation_id}: nothing ran again")
    else:
        yield Text.assemble(status, Text("  ").join(format_layers(outcome)))
    for error in outcome.errors:
        yield Text.assemble((escape_line(error.code), STATUS_COLORS[outcome.status]), f": {escape_line(error.message)}")
    record = outcome.to_json()
    if outcome.status == "pending" and record["preview"]:
        yield Text.assemble(("preview", "bold"), f" {escape_line(record['preview'])}")
    if outcome.verified_at:
        refund = escape_line(" ".join(record["evidence"].values()))
        yield Text.assemble(("evidence", "green"), f" read back from the shop: {refund}")
    elif outcome.status == "success":
        yield Text(format_json_line(record["value"]))


def format_layers(outcome: Outcome) -> Iterator[Text]:
    """Yield the five layers: those that the call passed, the one that stopped it, and those that it did not reach."""
    names = get_args(Layer)
    stop = names.index(outcome.layer) if outcome.layer else len(names)
    for index, name in enumerate(names):
        # An unknown or undelivered earlier write rejects a call before its rules run.
        skipped = outcome.status == "rejected" and names.index("schema") < index < stop
        if index == stop:
            yield Text(f"{STATUS_SYMBOLS[outcome.status]} {name}", f"bold {STATUS_COLORS[outcome.status]}")
        else:
            yield Text(f"· {name}", "dim") if index > stop or skipped else Text(f"✓ {name}", "green")


def format_ledger_entry(outcome: Outcome) -> Text:
    status = (outcome.status, STATUS_COLORS[outcome.status])
    return Text.assemble(f"{outcome.arguments['amount']} ", status, ", verified" if outcome.verified_at else "")
