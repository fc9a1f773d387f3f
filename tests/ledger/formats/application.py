"""The application whose ledger the dumps in this directory hold. It uses only duly's public interface.

A released format's dumps are never edited. To write those of a new format, from the repository's root:

    python -m tests.ledger.formats.application VERSION
"""

import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import duly
from duly.testing import ScriptedModel
from tests.support.postgres import PostgresServer, find_binary_directory

DUMP_DIRECTORY = Path(__file__).parent
ALICE, MANAGER = duly.Principal("alice"), duly.Principal("manager", scopes={"approve"})
CAROL = duly.Principal("Carol")


def create_runtime(ledger, effects):
    """Each tool appends its arguments to `effects`, or times out if its first argument starts with "lost"."""

    def apply_effect(*arguments):
        if arguments[0].lower().startswith("lost"):
            raise TimeoutError
        effects.append(arguments)

    @duly.write(resource="order:{order}", limits=[duly.Limit(500, of="amount", then="approval")])
    def refund(order: str, amount: Decimal) -> Decimal:
        apply_effect(order, amount)
        return amount

    refund.rule(lambda: {"version": Decimal("1.0")})

    @duly.write(resource="Payee:{payee}", limits=duly.Limit(500, of="amount"))
    def transfer(payee: str, amount: Decimal):
        apply_effect(payee, amount)

    @duly.write(limits=duly.Limit(500, of="amount", per="tenant", by="team", within=86_400))
    def grant_budget(team: str, amount: int):
        apply_effect(team, amount)

    @duly.write(once_per="invoice")
    def pay_invoice(invoice: str, amount: int):
        apply_effect(invoice, amount)

    @duly.write(limits=duly.Limit(2))
    def send_mail(recipient: str):
        apply_effect(recipient)

    @duly.write
    def post_message(text: str):
        apply_effect(text)

    return duly.Runtime([refund, transfer, grant_budget, pay_invoice, send_mail, post_message], ledger)


def execute_call(runtime, action, request, principal=ALICE, call_id=None, **arguments):
    return runtime.execute(duly.Proposal(action, arguments), request=request, principal=principal, call_id=call_id)


def run_agent(runtime, script):
    return duly.Agent(ScriptedModel(script), runtime=runtime).run("Refund 899.", principal=ALICE, request="chat")


def populate_ledger(location):
    with create_runtime(location, []) as runtime:
        execute_call(runtime, "transfer", "r0", payee="Pruned@Example.com", amount=450)
        subprocess.run([sys.executable, "-m", "duly", "prune", "--older-than", "0s", "--ledger", location], check=True)

        execute_call(runtime, "refund", "r1", call_id="c1", order="paid", amount="450.10")
        execute_call(runtime, "refund", "r2", order="lost", amount=5)
        run_agent(runtime, [duly.Proposal("refund", {"order": "large", "amount": 899})])

        execute_call(runtime, "transfer", "r4", payee="Bob@Example.com", amount="450.00")
        execute_call(runtime, "transfer", "r5", payee=" Eve@Example.com ", amount=300)
        execute_call(runtime, "transfer", "r6", payee="eve@example.com", amount=150)
        execute_call(runtime, "transfer", "r7", payee="Lost@Example.com", amount=5)
        undelivered = execute_call(runtime, "transfer", "r8", payee="Lost-and-found@Example.com", amount=5)
        runtime.resolve(undelivered.operation_id, MANAGER)
        execute_call(runtime, "grant_budget", "r9", team="OPS", amount=450)
        execute_call(runtime, "pay_invoice", "r10", invoice="INV-7", amount=70)
        execute_call(runtime, "send_mail", "r11", CAROL, recipient="Dan@Example.com")
        execute_call(runtime, "post_message", "r12", CAROL, text="Lost in transit")


def dump_sqlite_ledger():
    with tempfile.TemporaryDirectory() as directory:
        populate_ledger(f"{directory}/ledger.db")
        with closing(sqlite3.connect(f"{directory}/ledger.db")) as connection:
            return "\n".join([*connection.iterdump(), ""])


def dump_postgres_ledger():
    """Return the statements of pg_dump without a schema's name, so that they load into any."""
    server = PostgresServer()
    try:
        url = f"postgresql://duly@127.0.0.1:{server.port}/postgres"
        populate_ledger(url)
        command = [find_binary_directory() / "pg_dump", "--inserts", "--no-owner", url]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    finally:
        server.remove()
    return re.sub(r"(?m)^(--|SET |SELECT pg_catalog|\\|$).*\n", "", dump).replace(" public.", " ")


if __name__ == "__main__":
    for database, dump_ledger in (("sqlite", dump_sqlite_ledger), ("postgres", dump_postgres_ledger)):
        with (DUMP_DIRECTORY / f"{int(sys.argv[1])}.{database}.sql").open("x", encoding="utf-8") as file:
            file.write(dump_ledger())
