"""A temporary PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path


def find_binary_directory():
    """Return the directory of initdb and pg_ctl, or None. Debian keeps them off the PATH."""
    candidates = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True), shutil.which("initdb")]
    return candidates[0] and Path(candidates[0]).resolve().parent


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self):
        self.user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        self.directory = Path(tempfile.mkdtemp(prefix="duly-postgres-"))
        self.port = find_free_port()
        if self.user:
            shutil.chown(self.directory, self.user)
        self._run_program("initdb", "--no-sync", "--auth=trust", "--username=duly", "--encoding=UTF8", "--locale=C")
        self.start()

    def _run_program(self, program, *arguments):
        command = [find_binary_directory() / program, "-D", self.directory / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -k {self.directory} -c listen_addresses=127.0.0.1 -c max_connections=300"
        self._run_program("pg_ctl", "start", "-l", self.directory / "log", "-o", options)

    def stop(self):
        """Stop as in a crash: no checkpoint, and clients are cut off."""
        self._run_program("pg_ctl", "stop", "-m", "immediate")

    @property
    def running(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def remove(self):
        self.stop()
        shutil.rmtree(self.directory)

    def create_ledger(self):
        """The URL of an empty ledger: a schema of its own, which is far quicker to make than a database."""
        import psycopg

        url, schema = f"postgresql://duly@127.0.0.1:{self.port}/postgres", f"ledger_{uuid.uuid4().hex}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{url}?options=-csearch_path%3D{schema}"
