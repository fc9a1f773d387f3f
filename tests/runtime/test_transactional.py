"""Writes whose SQL commits with their record. Rows are counted on a separate connection."""

import asyncio
import itertools
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm

import duly
from duly.testing import crash_test
from tests.ledger.faulty_proxy import FaultyProxy
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER
from tests.support.polling import wait_until
from tests.support.processes import ChildProcess, make_signal_hook, run_concurrently


class Database:
    def __init__(self, location):
        self.location, self.is_postgres = location, location.startswith("postgresql:")
        self.run_sql("CREATE TABLE notes (number INTEGER)")

    def run_sql(self, sql):
        with closing((psycopg if self.is_postgres else sqlite3).connect(self.location, autocommit=True)) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def list_notes(self):
        return [number for (number,) in self.run_sql("SELECT number FROM notes ORDER BY number")]


@pytest.fixture
def database(ledger):
    return Database(ledger)


@pytest.fixture
def postgres_database(postgres):
    return Database(postgres.create_ledger())


def make_tool(after_insert=lambda connection: None, **options):
    @duly.write(transactional=True, **options)
    def add_note(number: int, ctx: duly.Context):
        ctx.connection.execute(f"INSERT INTO notes VALUES ({number})")
        return after_insert(ctx.connection)

    return add_note


def make_call(number=1):
    return duly.Proposal("add_note", {"number": number})


def execute_once(database, after_insert, **options):
    """Return the status and codes of one call, and check that the ledger agrees and is still usable."""
    bodies = [lambda connection: None, after_insert, lambda connection: None]
    tool = make_tool(lambda connection: bodies.pop(0)(connection), **options)
    with duly.Runtime([tool], database.location) as runtime:
        runtime.execute(make_call(0), request="r0")  # so that the connection has cached the ledger's statements
        outcome = runtime.execute(make_call(), request="r1")
        assert [recorded.status for recorded in runtime.operations()] == ["success", outcome.status]
        assert runtime.execute(make_call(2), request="r2").status == "success"
    assert database.list_notes() == ([0, 1, 2] if outcome.status == "success" else [0, 2])
    return [outcome.status, *get_error_codes(outcome)]


def raise_error(error):
    raise error


def test_duplicates_rules_limits_and_approval_apply(create_harness, database):
    tool = make_tool(lambda connection: "added", limits=duly.Limit(10, of="number", per="principal"))
    tool.rule(lambda number: number != 3)
    tool.approval(lambda number: number == 5)
    harness = create_harness([tool])
    assert harness.submit(make_call()).value == "added"
    assert harness.submit(make_call()).replayed
    assert harness.submit(make_call(3)).layer == "rules"
    pending = harness.submit(make_call(5))
    assert (pending.status, database.list_notes()) == ("pending", [1])
    assert [harness.approve(pending.operation_id, APPROVER).status for _ in range(2)] == ["success"] * 2
    assert harness.submit(make_call(6)).status == "rejected"
    assert database.list_notes() == [1, 5]


def test_tool_gets_the_facts_as_the_ledger_stores_them():
    @duly.write(transactional=True)
    def add_note(number: int, ctx: duly.Context):
        return type(ctx.facts["note"]).__name__

    add_note.rule(lambda: {"note": duly.Proposal("stored as JSON")})
    with duly.Runtime([add_note]) as runtime:
        assert runtime.execute(make_call(), request="r1").value == "dict"


def test_write_is_one_commit(database):
    with duly.Runtime([make_tool()], database.location) as runtime:
        write, commits = runtime.ledger.write, []
        runtime.ledger.write = lambda *args, **options: (commits.append(1), write(*args, **options))[1]
        runtime.execute(make_call(), request="r1")
    assert (commits, database.list_notes()) == ([1], [1])


def swallow_error(connection, sql):
    with suppress(Exception):
        connection.execute(sql)
    with suppress(Exception):
        connection.execute("INSERT INTO notes VALUES (9)")
    raise KeyError


def insert_after_failed_statement(connection):
    connection.commit()
    with suppress(Exception), connection:
        connection.execute("SELECT missing FROM notes")


BODIES = {
    "raises": (lambda connection: raise_error(KeyError()), "failure", "tool_error"),
    "raises Fail": (lambda connection: raise_error(duly.Fail("full", "It is full.")), "failure", "full"),
    "has invalid SQL": (lambda connection: connection.execute("SELECT missing"), "failure", "tool_error"),
    "returns an error": (lambda connection: {"ok": False}, "failure", "error_result"),
    "commits": (lambda connection: connection.commit(), "success"),
    "closes": (lambda connection: connection.close(), "success"),
    "commits and raises": (lambda connection: (connection.commit(), 1 / 0), "failure", "tool_error"),
    "commits by cursor": (lambda connection: (connection.cursor().connection.commit(), 1 / 0), "failure", "tool_error"),
    "rolls back": (lambda connection: connection.rollback(), "failure", "rolled_back"),
    "recovers from an error": (insert_after_failed_statement, "success"),
    "runs COMMIT": (lambda connection: swallow_error(connection, "COMMIT"), "failure", "tool_error"),
    "runs ROLLBACK": (lambda connection: swallow_error(connection, "ROLLBACK"), "failure", "tool_error"),
    "sets autocommit": (lambda connection: setattr(connection, "autocommit", True), "failure", "tool_error"),
    "sets row_factory": (lambda connection: setattr(connection, "row_factory", lambda *_: 1 / 0), "success"),
    "returns a cursor": (lambda connection: connection.execute("SELECT number FROM notes"), "success"),
}


@pytest.mark.parametrize("name", BODIES)
def test_row_and_record_agree_whatever_the_tool_does(database, name):
    body, *expected = BODIES[name]
    assert execute_once(database, body) == expected


@pytest.mark.parametrize("method", ["executescript", "execute"])
def test_sqlite_statement_that_ends_the_transaction_is_a_failure(tmp_path, method):
    def end_transaction(connection):
        with suppress(sqlite3.IntegrityError):
            getattr(connection, method)("INSERT OR ROLLBACK INTO notes (rowid) VALUES (1)")

    assert execute_once(Database(str(tmp_path / "shop.db")), end_transaction) == ["failure", "tool_error"]


def test_connection_is_unusable_after_the_tool_returns(database):
    cursors = []
    assert execute_once(database, lambda connection: cursors.append(connection.cursor())) == ["success"]
    with pytest.raises(RuntimeError, match="has ended"):
        cursors[0].execute("INSERT INTO notes VALUES (9)")


def test_timeout_interrupts_a_statement(database):
    endless = "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT 1 FROM t) SELECT count(*) FROM t"
    sql = "SELECT pg_sleep(600)" if database.is_postgres else endless
    assert execute_once(database, lambda connection: connection.execute(sql), timeout=0.5) == ["failure", "timeout"]


def test_tool_cannot_write_after_its_timeout(database):
    release, errors = threading.Event(), []

    def insert_late(connection):
        release.wait()
        with pytest.raises(RuntimeError) as caught:
            connection.execute("INSERT INTO notes VALUES (9)")
        errors.append(caught.value)

    assert execute_once(database, insert_late, timeout=0.5) == ["failure", "timeout"]
    release.set()
    wait_until(lambda: errors)
    assert database.list_notes() == [0, 2]


def test_async_tool(create_harness, database):
    @duly.write(transactional=True)
    async def add_note(number: int, ctx: duly.Context):
        ctx.connection.execute(f"INSERT INTO notes VALUES ({number})")
        await asyncio.sleep(0)
        return 1 / number

    harness = create_harness([add_note])
    assert [harness.submit(make_call(number)).status for number in (0, 1)] == ["failure", "success"]
    assert database.list_notes() == [1]


def test_retry_of_a_cancelled_call_is_a_replay(database):
    started, release = threading.Event(), threading.Event()

    async def cancel_and_retry(runtime):
        task = asyncio.create_task(runtime.aexecute(make_call(), request="r1"))
        await asyncio.to_thread(started.wait)
        task.cancel()
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await runtime.aexecute(make_call(), request="r2")

    with duly.Runtime([make_tool(lambda _: (started.set(), release.wait()))], database.location) as runtime:
        assert asyncio.run(cancel_and_retry(runtime)).replayed
    assert database.list_notes() == [1]


def test_nested_write_fails_without_a_deadlock(database):
    def report_result(connection):
        duly.Runtime([], database.location).report_result("re_1", applied=True)

    assert execute_once(database, report_result) == ["failure", "tool_error"]


def test_concurrent_tools_run_on_their_own_threads_and_fail_alone(database):
    caller = ContextVar("caller")

    @duly.write(transactional=True, resource=[])
    def add_note(number: int, ctx: duly.Context):
        ctx.connection.execute(f"INSERT INTO notes VALUES ({caller.get()})")
        return 1 / (number % 3)

    @duly.write(resource=[])
    def send_mail(number: int):
        return number

    def execute_calls(number):
        caller.set(number)
        calls = [duly.Proposal("send_mail", {"number": number}), make_call(number)]
        return [runtime.execute(call, request=str(number)).status for call in calls]

    with duly.Runtime([add_note, send_mail], database.location) as runtime, ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(execute_calls, range(45)))
    assert statuses == [["success", "success" if number % 3 else "failure"] for number in range(45)]
    assert database.list_notes() == [number for number in range(45) if number % 3]


def test_racing_processes_insert_once(database):
    runtime = duly.Runtime([make_tool()], database.location)
    assert run_concurrently([lambda: runtime.execute(make_call(), request="r1").status] * 3) == ["success"] * 3
    assert database.list_notes() == [1]


@pytest.mark.parametrize("needs_approval", [False, True])
def test_sigkill_at_each_step_leaves_both_or_neither(database, needs_approval):
    def execute_call(number, step):
        tool = make_tool(lambda connection: (step("inserted"), connection.commit(), step("tool committed")))
        tool.approval(lambda: needs_approval)
        with duly.Runtime([tool], database.location) as runtime:
            write = runtime.ledger.write

            async def write_in_steps(io, callback, **options):
                step("before a commit")
                result = await write(io, lambda db: (callback(db), step("inside a commit"))[0], **options)
                step("after a commit")
                return result

            runtime.ledger.write = write_in_steps
            outcome = runtime.execute(make_call(number), request=str(number), principal=ALICE)
            return runtime.approve(outcome.operation_id, APPROVER).status if needs_approval else outcome.status

    survivals = []
    for index in itertools.count():
        status = ChildProcess(lambda index=index: execute_call(index, make_signal_hook(index, signal.SIGKILL))).result()
        with duly.Runtime([], database.location) as reader:
            recorded = [outcome for outcome in reader.operations() if outcome.status != "pending"]
        assert [(each.status, each.arguments["number"]) for each in recorded] == [
            ("success", number) for number in database.list_notes()
        ]
        survivals.append(index in database.list_notes())
        assert execute_call(index, lambda name: None) == "success"
        assert database.list_notes() == list(range(index + 1))
        if status:
            break
    assert survivals == [False] * (10 if needs_approval else 4) + [True, True]


def test_compensation_is_transactional_too(database):
    tool = make_tool(resource="note:{number}")
    tool.compensate(lambda number, ctx: ctx.connection.execute(f"DELETE FROM notes WHERE number = {number}").rowcount)

    @duly.write
    def charge_card():
        assert database.list_notes() == [1]
        raise duly.Fail("declined", "It was declined.")

    with duly.Runtime([tool, charge_card], database.location) as runtime:
        outcomes = runtime.execute_all([make_call(), duly.Proposal("charge_card")], request="r1", atomic=True)
    assert ([get_error_codes(each) for each in outcomes], database.list_notes()) == (
        [["compensated"], ["declined"]],
        [],
    )


def test_outbox_row_can_be_accepted(database):
    with duly.Runtime([make_tool(lambda _: duly.Accepted(reference="job_1"))], database.location) as runtime:
        assert runtime.execute(make_call(), request="r1").status == "accepted"
        assert runtime.report_result("job_1", applied=True).status == "success"
    assert database.list_notes() == [1]


def test_lost_connection_does_not_call_the_tool_again(postgres_database):
    def terminate_session(connection):
        postgres_database.run_sql(f"SELECT pg_terminate_backend({connection.info.backend_pid}, 10000)")

    assert execute_once(postgres_database, terminate_session) == ["failure", "ledger_unavailable"]


def test_deferred_constraint_is_a_failure(postgres_database):
    postgres_database.run_sql("ALTER TABLE notes ADD UNIQUE (number) DEFERRABLE INITIALLY DEFERRED")
    outcome = execute_once(
        postgres_database, lambda connection: connection.execute("INSERT INTO notes VALUES (1)").rowcount
    )
    assert outcome == ["failure", "tool_error"]


@pytest.fixture
def proxy(postgres, postgres_database):
    with closing(FaultyProxy(postgres_database.location, postgres.port)) as proxy:
        yield proxy


@pytest.mark.parametrize(("dropped", "status", "notes"), [("response", "success", [1]), ("request", "failure", [])])
def test_lost_commit_is_looked_up(postgres_database, proxy, dropped, status, notes):
    with duly.Runtime([make_tool(lambda _: proxy.commit_faults.append(dropped))], proxy.url) as runtime:
        outcome = runtime.execute(make_call(), request="r1")
    assert (outcome.status, postgres_database.list_notes(), proxy.commit_faults) == (status, notes, [])


@pytest.mark.parametrize("dropped", ["response", "request"])
def test_retry_of_a_commit_in_doubt_inserts_once_in_any_request(postgres_database, proxy, monkeypatch, dropped):
    faults, proxy.stays_down_after_fault = [dropped], True
    with duly.Runtime([make_tool(lambda _: proxy.commit_faults.extend(faults))], proxy.url) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr("duly.ledger.postgres.RETRY_SECONDS", 0.5)
            assert runtime.execute(make_call(), request="r1").status == "unknown"
        faults, proxy.is_down = [], False
        assert runtime.execute(make_call(), request="r2").status == "success"
    assert postgres_database.list_notes() == [1]


class Base(orm.DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    number: orm.Mapped[int] = orm.mapped_column(primary_key=True)


def test_sqlalchemy_session(database):
    connection = ContextVar("connection")
    url = "postgresql+psycopg://" if database.is_postgres else "sqlite://"
    engine = sqlalchemy.create_engine(url, creator=connection.get, poolclass=sqlalchemy.NullPool)

    @duly.write(transactional=True)
    def add_note(number: int, ctx: duly.Context):
        connection.set(ctx.connection)
        with orm.Session(engine) as session:
            session.add(Note(number=number))
            session.flush() if number == 2 else session.commit()
        return 1 / (number - 3)

    with duly.Runtime([add_note], database.location) as runtime:
        codes = [get_error_codes(runtime.execute(make_call(number), request="r1")) for number in (1, 2, 3, 4)]
    assert (codes, database.list_notes()) == ([[], ["rolled_back"], ["tool_error"], []], [1, 4])


def test_crash_test_uses_the_database_of_the_runtime(database):
    def make_runtime():
        database.run_sql("DELETE FROM notes")
        return duly.Runtime([make_tool()], database.location)

    faults = crash_test(make_runtime, make_call(), effects=lambda: len(database.list_notes()))
    assert faults[-1] == "the process dies after commit 1"


def test_options_for_unknown_writes_are_an_error():
    with pytest.raises(ValueError, match="`dedupes` has no effect"):
        make_tool(dedupes=60)
