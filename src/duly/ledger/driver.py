"""The interface between the ledger and a database: the driver and transaction protocols, errors and named queries."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

lazy from duly.ledger.tool_connection import ToolTransaction


class LedgerError(Exception):
    """The ledger cannot be used."""


class LedgerUnavailable(LedgerError):
    """The database did not respond or could not write. A later retry may succeed."""


class CommitInDoubt(LedgerUnavailable):
    """A commit was sent, and whether it took effect cannot be determined now."""


class Transaction(Protocol):
    """One database transaction. Each `query` is the name of a statement in `queries/*.sql`.

    Attributes:
        now: The database's clock at the start of the transaction, in seconds since the epoch.
        may_have_pauses: False if the statement that began the transaction found no pause, which saves a round trip.
    """

    now: float
    may_have_pauses: bool = True

    def fetch_rows(self, query: str, /, **parameters: Any) -> list[tuple[Any, ...]]:
        """Run `query` and return all its rows."""

    def execute_query(self, query: str, /, **parameters: Any) -> int:
        """Run `query` and return the number of rows that it changed."""

    def execute_many(self, query: str, parameters: Iterable[Mapping[str, Any]], /) -> None:
        """Run `query` once for each mapping in `parameters`."""

    def acquire_locks(self, names: Iterable[str]) -> None:
        """Acquire an exclusive lock on each of `names`, held until the transaction ends."""

    def execute_ddl(self, statement: str) -> None:
        """Run one DDL `statement` of a migration."""

    def begin_tool_transaction(self, idle_timeout: float) -> ToolTransaction:
        """Lend the connection to a tool, which may leave it idle for `idle_timeout` seconds. See `write_exclusive`."""


class Driver(Protocol):
    """Runs transactions on one database, from any thread, and migrates it on first use.

    Attributes:
        location: The database's path or URL. It can contain a password.
        is_shared: Whether processes on other machines can open the same database.
    """

    location: str
    is_shared: bool

    def exists(self) -> bool:
        """Return whether the database contains a ledger, without creating one."""

    def read[T](self, callback: Callable[[Transaction], T]) -> T:
        """Call `callback`, which runs only queries that change nothing, and return its result."""

    def write[T](self, callback: Callable[[Transaction], T]) -> T:
        """Call `callback` in a transaction, commit it durably, and return the callback's result."""

    def write_exclusive[T](self, callback: Callable[[Transaction], T]) -> T:
        """As `write`, on the calling thread and in a transaction that no other callback shares."""
        return self.write(callback)

    def close(self) -> None:
        """Close the connections. Transactions in progress complete, and the next one reconnects."""


@cache
def load_queries() -> frozendict[str, str]:
    """Return the SQL of every query, keyed by the `-- name:` line above it."""
    _, *parts = re.split(r"^-- name: (\w+)$", "\n".join(read_sql_files("queries")), flags=re.MULTILINE)
    return frozendict({name: strip_comments(sql) for name, sql in zip(parts[::2], parts[1::2], strict=True)})


def read_sql_files(directory: str) -> list[str]:
    """Return the text of each SQL file in a `directory` of this package, ordered by file name."""
    return [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).with_name(directory).glob("*.sql"))]


def strip_comments(sql: str) -> str:
    return re.sub(r"--.*", "", sql).strip()
