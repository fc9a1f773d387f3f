"""Schema migrations. A ledger's format version is the number of migrations that have been applied to it."""

from functools import cache

from duly.ledger.driver import LedgerError, Transaction, read_sql_files, strip_comments
from duly.ledger.limits import link_legacy_counters

# Steps that SQL cannot express, by the format version after whose statements they run.
DATA_MIGRATIONS = frozendict({6: link_legacy_counters})


@cache
def load_migrations() -> list[list[str]]:
    """Return the statements of each migration, in order."""
    scripts = map(strip_comments, read_sql_files("migrations"))
    return [[statement for statement in script.split(";") if statement.strip()] for script in scripts]


def list_pending_migrations(transaction: Transaction) -> list[tuple[int, list[str]]]:
    """Return the version and statements of each migration that an existing ledger lacks.

    This only reads, so a role without the privilege to alter tables can open a ledger that is up to date.

    Raises:
        LedgerError: The ledger's format is newer than this release supports.
    """
    migrations = load_migrations()
    [(version,)] = transaction.fetch_rows("get_format_version")
    if version > len(migrations):
        raise LedgerError(
            f"This ledger has format {version}, and this release of duly supports formats up to {len(migrations)}. "
            "A newer release wrote it: upgrade duly."
        )
    return list(enumerate(migrations[version:], version + 1))


def apply_migrations(transaction: Transaction) -> None:
    """Create or upgrade the ledger. One lock covers the transaction, so several processes can call this at once."""
    transaction.acquire_locks(["format"])
    transaction.execute_query("create_format_table")
    for version, statements in list_pending_migrations(transaction):
        for statement in statements:
            transaction.execute_ddl(statement)
        if version in DATA_MIGRATIONS:
            DATA_MIGRATIONS[version](transaction)
        transaction.execute_query("insert_format_version", version=version)
