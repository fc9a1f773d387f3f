"""A durable write, synced to disk, beside a LangGraph step and a DBOS step on SQLite.

python -m benchmarks.writes [one] [many] [transaction] [large]
"""

import asyncio
import itertools
import shutil
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypedDict

from benchmarks.timing import compare_commands, measure_mean_time, print_comparison

STEPS = 50  # in one iteration; the peers' cost of starting a workflow is spread over them
WRITERS = 32
MILLION = 1_000_000
INSERT_PAYMENT = "INSERT INTO payments VALUES (:amount)"

paid: list[int] = []  # the effect


def create_runtime(path: Path):
    import duly

    @duly.write(resource="order:{order}", scopes="pay")
    def pay(order: int, amount: int) -> int:
        paid.append(amount)
        return amount

    return duly.Runtime([pay], path), duly.Principal("alice", scopes={"pay"})


def iterate_calls():
    """Each call has a request and an order of its own, which is the ledger's worst case."""
    for number in itertools.count(time.time_ns()):
        yield {"action": "pay", "arguments": {"order": number, "amount": 1}}, f"request {number}"


def set_up_duly(path: Path):
    runtime, alice = create_runtime(path)

    def run_iteration():
        for call, request in itertools.islice(iterate_calls(), STEPS):
            runtime.execute(call, request=request, principal=alice)

    return run_iteration


def set_up_duly_async(path: Path):
    runtime, alice = create_runtime(path)

    async def run_iteration():
        for call, request in itertools.islice(iterate_calls(), STEPS):
            await runtime.aexecute(call, request=request, principal=alice)

    return lambda: asyncio.run(run_iteration())


def set_up_langgraph(path: Path):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        left: int

    def pay(state: State):
        paid.append(1)
        return {"left": state["left"] - 1}

    graph = StateGraph(State).add_node(pay).add_edge(START, "pay")
    graph.add_conditional_edges("pay", lambda state: "pay" if state["left"] else END)
    app, threads = graph.compile(SqliteSaver(sqlite3.connect(path, check_same_thread=False))), itertools.count()
    return lambda: app.invoke({"left": STEPS}, {"configurable": {"thread_id": next(threads)}}, durability="sync")


def set_up_dbos(path: Path):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})

    @DBOS.step()
    def pay(amount):
        paid.append(amount)
        return amount

    @DBOS.workflow()
    def run_iteration():
        for _ in range(STEPS):
            pay(1)

    DBOS.launch()
    return run_iteration


def set_up_baseline(path: Path):
    """Two bare commits: one before the effect and one after."""
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE writes (state)")

    def run_iteration():
        for _ in range(STEPS):
            row = connection.execute("INSERT INTO writes VALUES ('running')").lastrowid
            paid.append(1)
            connection.execute("UPDATE writes SET state = 'success' WHERE rowid = ?", [row])

    return run_iteration


def create_payments_table(path: Path):
    """Return a function that counts the rows added since its last call. The file stays in WAL mode for everyone."""
    connection = sqlite3.connect(path, autocommit=True)
    connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE payments (amount INTEGER)")
    return lambda _: connection.execute("DELETE FROM payments").rowcount


def set_up_duly_transaction(path: Path, uses_sqlalchemy: bool = False):
    import sqlalchemy
    from sqlalchemy.orm import Session

    import duly

    connection = ContextVar("connection")
    engine = sqlalchemy.create_engine("sqlite://", creator=connection.get, poolclass=sqlalchemy.NullPool)

    @duly.write(resource="order:{order}", scopes="pay", transactional=True)
    def pay(order: int, amount: int, ctx: duly.Context) -> int:
        if uses_sqlalchemy:
            connection.set(ctx.connection)
            with Session(engine) as session, session.begin():
                session.execute(sqlalchemy.text(INSERT_PAYMENT), {"amount": amount})
        else:
            ctx.connection.execute(INSERT_PAYMENT, {"amount": amount})
        return amount

    runtime, alice = duly.Runtime([pay], path), duly.Principal("alice", scopes={"pay"})

    def run_iteration():
        for call, request in itertools.islice(iterate_calls(), STEPS):
            runtime.execute(call, request=request, principal=alice)

    return run_iteration


def set_up_dbos_transaction(path: Path):
    import sqlalchemy
    from dbos import DBOS, SQLAlchemyDatasource

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})
    datasource = SQLAlchemyDatasource.create(f"sqlite:///{path}")

    @datasource.transaction()
    def pay(amount):
        datasource.sql_session().execute(sqlalchemy.text(INSERT_PAYMENT), {"amount": amount})
        return amount

    @DBOS.workflow()
    def run_iteration():
        for _ in range(STEPS):
            pay(1)

    DBOS.launch()
    return run_iteration


TRANSACTION_CONTENDERS = {
    "duly": set_up_duly_transaction,
    "duly, SQLAlchemy": partial(set_up_duly_transaction, uses_sqlalchemy=True),
    "DBOS": set_up_dbos_transaction,
}


def measure_transaction_time(name: str, path: Path) -> float:
    """Wall seconds for one row that is committed with its record."""
    count_rows = create_payments_table(path)
    return measure_mean_time(TRANSACTION_CONTENDERS[name](path), STEPS, time.perf_counter, 3, count_rows) / STEPS


CONTENDERS = {
    "duly": set_up_duly,
    "duly, async": set_up_duly_async,
    "LangGraph": set_up_langgraph,
    "DBOS": set_up_dbos,
    "baseline": set_up_baseline,
}


def measure_write_time(name: str, writers: int, path: Path) -> float:
    """Wall seconds for one write."""
    run_iteration = CONTENDERS[name](path)

    def run_writers():
        paid.clear()
        list(pool.map(lambda _: run_iteration(), range(writers))) if writers > 1 else run_iteration()
        return len(paid)

    with ThreadPoolExecutor(writers) as pool:
        return measure_mean_time(run_writers, writers * STEPS, time.perf_counter, seconds=3) / (writers * STEPS)


def fill_ledger(path: Path, count: int) -> None:
    """Make real writes, many to a commit."""
    run_iteration = set_up_duly(path)
    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(lambda _: run_iteration(), range(count // STEPS)))
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT count(*) FROM duly_operations").fetchone() == (count,)


def make_command(name: str, writers: int = 1, path: Path | str = "") -> list[str]:
    return ["benchmarks.writes", "--measure", name, str(writers), str(path)]


def main(directory: Path, rows: list[str]) -> None:
    if "one" in rows:
        print_comparison("A durable write (wall)", compare_commands({name: make_command(name) for name in CONTENDERS}))
    if "many" in rows:
        commands = {name: make_command(name, WRITERS) for name in ("duly", "LangGraph", "DBOS")}
        print_comparison(f"A durable write, {WRITERS} threads at once (wall)", compare_commands(commands))
    if "transaction" in rows:
        commands = {name: ["benchmarks.writes", "--measure-transaction", name] for name in TRANSACTION_CONTENDERS}
        print_comparison("A transactional write (wall)", compare_commands(commands))
    if "large" in rows:
        fill_ledger(directory / "large.db", MILLION)
        commands = {"empty": make_command("duly"), "a million": make_command("duly", path=directory / "large.db")}
        print_comparison(
            "A write on a ledger of a million operations (wall)", compare_commands(commands), reference="empty"
        )


if __name__ == "__main__":
    temporary_directory = Path(tempfile.mkdtemp())
    try:
        if sys.argv[1:2] == ["--measure"]:
            print(
                measure_write_time(
                    sys.argv[2], int(sys.argv[3]), Path(sys.argv[4] or temporary_directory / "ledger.db")
                ),
                flush=True,
            )
        elif sys.argv[1:2] == ["--measure-transaction"]:
            print(measure_transaction_time(sys.argv[2], temporary_directory / "ledger.db"), flush=True)
        else:
            main(temporary_directory, sys.argv[1:] or ["one", "many", "transaction", "large"])
    finally:
        shutil.rmtree(temporary_directory)
