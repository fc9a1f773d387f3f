"""The durable record of every write: one set of SQL queries, run by a SQLite or a PostgreSQL driver."""

from duly.ledger.driver import CommitInDoubt, Driver, LedgerError, LedgerUnavailable, Transaction
from duly.ledger.ledger import Ledger

__all__ = ["CommitInDoubt", "Driver", "Ledger", "LedgerError", "LedgerUnavailable", "Transaction"]
