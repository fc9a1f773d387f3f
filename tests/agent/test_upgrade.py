"""Runs that were stored in ledger format 5 can be resumed."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import duly
from duly import Proposal
from duly.ledger.runs import get_run_id
from duly.testing import ScriptedModel
from tests.support.payments import ALICE, APPROVER


@pytest.fixture
def effects():
    return []


@pytest.fixture
def runtime(tmp_path, effects):
    @duly.read
    def get_order(order: str):
        return "x" * 400

    @duly.write(resource="order:{order}", scopes="refund")
    def refund(order: str, amount: int):
        effects.append((order, amount))

    @duly.write
    def send_email(to: str):
        effects.append(to)

    refund.approval(lambda amount: amount > 500)
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as connection:
        connection.executescript((Path(__file__).parent / "data/waiting_runs_format_5.sql").read_text())
    with duly.Runtime([get_order, refund, send_email], tmp_path / "ledger.db") as runtime:
        yield runtime


def approve_pending_writes(runtime):
    for outcome in list(runtime.operations("pending")):
        duly.Runtime(ledger=runtime.ledger).approve(outcome.operation_id, by=APPROVER)


def test_trimmed_run_resumes_after_approval(runtime, effects):
    approve_pending_writes(runtime)
    script = [Proposal("refund", {"order": "A_2", "amount": 20}), *[Proposal("get_order", {"order": "A_1"})] * 8, "Ok."]
    agent = duly.Agent(ScriptedModel(script), runtime=runtime, context_tokens=1200, reasoning=True)
    run = agent.resume(get_run_id("default", "alice", "approval"), principal=ALICE)
    assert effects == [("A_1", 900)]  # the refund of A_2 ran before the upgrade
    assert (run.status, run.output, run.thoughts[0].text) == ("done", "Ok.", "Plan.")
    assert [outcome.status for outcome in run.outcomes] == ["rejected", "success", "success"]
    assert agent.resume(run.id, principal=ALICE).messages == run.messages


@pytest.mark.parametrize(("recipients", "status"), [([], "failed"), (["bob@example.com"], "done")])
def test_run_resumes_with_answer_and_keeps_its_failed_write(runtime, effects, recipients, status):
    script = [*[Proposal("send_email", {"to": to}) for to in recipients], "Ok."]
    agent = duly.Agent(ScriptedModel(script), runtime=runtime, ask_user=True)
    run = agent.resume(get_run_id("default", "alice", "question"), principal=ALICE, answer="bob@example.com")
    assert (run.status, effects) == (status, recipients)


def test_run_resumes_inside_delegate(runtime, effects):
    approve_pending_writes(runtime)
    clerk = duly.Agent(ScriptedModel(["Refunded."]), name="clerk", runtime=runtime)
    agent = duly.Agent(ScriptedModel(["Ok."]), tools=[clerk])
    run = agent.resume(get_run_id("default", "alice", "delegate"), principal=ALICE)
    assert (run.status, effects) == ("done", [("B_1", 700)])


def test_run_that_waited_before_the_upgrade_becomes_ready(runtime, effects):
    agent = duly.Agent(ScriptedModel(["Ok."] * 3), runtime=runtime, reasoning=True)
    assert agent.resume_ready_runs() == []
    approve_pending_writes(runtime)
    assert get_run_id("default", "alice", "approval") in [run.id for run in agent.resume_ready_runs()]
    assert effects == [("A_1", 900)]
