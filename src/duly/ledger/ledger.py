"""`Ledger`: finds the database, and runs transactions on the driver that the whole process shares for it."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary
lazy import sysconfig

from duly.concurrency import IOBackend, reset_after_fork
from duly.ledger.driver import Driver, LedgerError, Transaction
lazy from duly.ledger.postgres import PostgresDriver
lazy from duly.ledger.sqlite import SQLiteDriver, read_empty_ledger

DEFAULT_FILE_NAME = "duly.db"
ROOT_MARKERS = ("pyproject.toml", ".git")
PACKAGE_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})
POSTGRES_SCHEMES = ("postgresql://", "postgres://")
# The start of a libpq keyword string, an in-memory database, or a malformed or foreign URL. Errors quote only this
# match, because the rest can contain a password.
INVALID_PATH_PREFIX = re.compile(
    r"\s*(host|port|user|password|dbname)\s*=|:memory:|file:|postgres(ql)?:|[^/:]*:(?=[^/]*//)"
)

# The drivers in whose transactions the current tool runs. A task that the tool starts shares the list.
_ENCLOSING_DRIVERS: ContextVar[list[Driver]] = ContextVar("duly_enclosing_drivers")


class Ledger:
    """A SQLite file or a PostgreSQL database, opened on first use.

    All instances with the same location share one connection pool. It is closed when the last of them that has
    used it is closed, or when all have been garbage collected.

    Args:
        location: A file's path or a `postgresql://` URL. The default is the environment variable `DULY_LEDGER`,
            else `duly.db` in the application's root directory.
        driver: A driver to use instead of the one that `location` selects.
        clock: A function that returns seconds since the epoch, to use instead of the database's clock.

    Raises:
        ValueError: `location` is neither a path nor a valid PostgreSQL URL, or is given together with `driver`.
        LedgerError: There is a `duly.db` in both the application's root directory and the working directory.
        ModuleNotFoundError: `location` is a PostgreSQL URL, and the `postgres` extra is not installed.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        driver: Driver | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        if driver and location:
            raise ValueError("Ledger: `location` and `driver` were both given. Pass only one of them.")
        self.location = driver.location if driver else _resolve_location(location)
        self._shared = SharedDriver(driver) if driver else _REGISTRY.get_driver(self.location)
        self._clock = clock
        self.is_shared = self._shared.driver.is_shared
        self.path = None if self.is_shared else Path(self.location)

    def exists(self) -> bool:
        """Return whether anything has been written to the ledger.

        Raises:
            LedgerUnavailable: The database cannot be reached.
        """
        return self._acquire_driver().exists()

    async def read[T](self, io: IOBackend, callback: Callable[[Transaction], T]) -> T:
        """Call `callback`, which runs only queries that change nothing, and return its result.

        A ledger that does not exist reads as empty, and is not created.

        Raises:
            LedgerError: The database cannot be reached, or has a newer format.
        """
        return await io.offload(partial(self._read_blocking, self._bind_clock(callback)))

    def _read_blocking[T](self, callback: Callable[[Transaction], T]) -> T:
        driver = self._acquire_driver()
        return driver.read(callback) if driver.exists() else read_empty_ledger(callback)

    async def write[T](self, io: IOBackend, callback: Callable[[Transaction], T], *, exclusive: bool = False) -> T:
        """Call `callback` in one transaction, commit it durably, and return the callback's result.

        The callback is called again if its transaction is lost, so it must have no other side effects. If it
        calls a tool, pass `exclusive`: it then shares neither its transaction nor its thread with other writers.

        Raises:
            CommitInDoubt: The commit may or may not have taken effect.
            LedgerError: Nothing was committed: the database cannot be reached, or has a newer format.
        """
        driver = self._acquire_driver()
        if driver in _ENCLOSING_DRIVERS.get(()):
            raise LedgerError("A transactional tool cannot make another write: it would wait for its own transaction.")
        return await io.offload(
            partial(driver.write_exclusive if exclusive else driver.write, self._bind_clock(callback))
        )

    def close(self) -> None:
        """Stop using the connection pool, and close it unless another instance uses it. The next use reopens it."""
        self._shared.users.discard(self)
        if not self._shared.users:
            self._shared.driver.close()

    def _acquire_driver(self) -> Driver:
        self._shared.users.add(self)
        return self._shared.driver

    def _bind_clock[T](self, callback: Callable[[Transaction], T]) -> Callable[[Transaction], T]:
        if (clock := self._clock) is None:
            return callback

        def call_with_clock(transaction: Transaction) -> T:
            transaction.now = clock()
            return callback(transaction)

        return call_with_clock

    def __repr__(self) -> str:
        return f"Ledger({str(self.path or 'postgresql://…')!r})"  # a URL can contain a password


@contextmanager
def forbid_nested_writes(ledger: Ledger) -> Iterator[None]:
    """Make a write to `ledger` from this context raise `LedgerError`, where it would otherwise deadlock."""
    drivers = [*_ENCLOSING_DRIVERS.get(()), ledger._shared.driver]
    token = _ENCLOSING_DRIVERS.set(drivers)
    try:
        yield
    finally:
        drivers.clear()
        _ENCLOSING_DRIVERS.reset(token)


class SharedDriver:
    """A driver, and the ledgers that have used it since they were last closed."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.users: WeakSet[Ledger] = WeakSet()


class DriverRegistry:
    """The process's driver for each location, for as long as a `Ledger` refers to it."""

    def __init__(self) -> None:
        self._drivers: WeakValueDictionary[str, SharedDriver] = WeakValueDictionary()
        reset_after_fork(self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def get_driver(self, location: str) -> SharedDriver:
        key = location if location.startswith(POSTGRES_SCHEMES) else os.path.realpath(location)
        with self._lock:
            return self._drivers.get(key) or self._drivers.setdefault(key, SharedDriver(_create_driver(key)))


_REGISTRY = DriverRegistry()


def _create_driver(location: str) -> Driver:
    if not location.startswith(POSTGRES_SCHEMES):
        return SQLiteDriver(Path(location))
    try:
        return PostgresDriver(location)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('A PostgreSQL ledger requires the extra: pip install "duly[postgres]"') from error


def _resolve_location(location: str | os.PathLike[str] | None) -> str:
    """Return a PostgreSQL URL, or an absolute path, so that changing directory cannot start a second ledger."""
    text = os.fspath(location or os.environ.get("DULY_LEDGER") or find_default_path())
    if text.startswith(POSTGRES_SCHEMES):
        return text
    if prefix := INVALID_PATH_PREFIX.match(text):
        raise ValueError(f"A ledger is a file's path or a postgresql:// URL, but this one starts with {prefix[0]!r}.")
    return str(Path(text).expanduser().absolute())


def find_default_path() -> Path:
    """Return the path of the application's `duly.db`, which does not depend on where its script was started from.

    Raises:
        LedgerError: The application's root directory and the working directory each have a `duly.db`.
    """
    start = _find_script_directory() or Path.cwd()
    roots = (each for each in (start, *start.parents) if any((each / name).exists() for name in ROOT_MARKERS))
    in_root, in_working_directory = next(roots, start) / DEFAULT_FILE_NAME, Path(DEFAULT_FILE_NAME)
    if not in_working_directory.exists():
        return in_root
    if not in_root.exists():
        return in_working_directory.absolute()
    if not in_root.samefile(in_working_directory):
        raise LedgerError(
            f"There are two default ledgers, {in_root} and {in_working_directory.absolute()}, and a write recorded "
            "in one could run again with the other. Select one with DULY_LEDGER or `ledger=`, or move the other away."
        )
    return in_root


def _find_script_directory() -> Path | None:
    """Return the directory of the main script, or None if there is none or it belongs to an installed program."""
    # While multiprocessing imports the parent's script in a child, it is only `__mp_main__`.
    main_module = sys.modules.get("__mp_main__") or sys.modules.get("__main__")
    file_name = getattr(main_module, "__file__", None)
    if not file_name or file_name.startswith("<"):  # such as <stdin>
        return None
    script = Path(file_name).resolve()
    if PACKAGE_DIRECTORY_NAMES & set(script.parts) or any(map(script.is_relative_to, _list_installation_directories())):
        return None
    return next(directory for directory in script.parents if directory.is_dir())  # it can be inside a zip file


@cache
def _list_installation_directories() -> list[Path]:
    """Return the directories that hold the standard library, installed programs, and duly itself."""
    schemes = [sysconfig.get_paths(), sysconfig.get_paths(sysconfig.get_preferred_scheme("user"))]
    directories = [Path(paths[name]) for paths in schemes for name in ("stdlib", "scripts")]
    directories += [Path(sys.executable or os.devnull).parent, Path(__file__).parents[1]]
    return [directory.resolve() for directory in directories]
