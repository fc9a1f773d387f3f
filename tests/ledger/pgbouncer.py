"""A temporary PgBouncer in transaction mode, in front of an empty ledger on the test's PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.polling import wait_until
from tests.support.postgres import find_free_port
from tests.support.requirements import skip_or_fail

CONFIG = """
[databases]
ledger = host=127.0.0.1 port={server_port} user=duly dbname=postgres connect_query='{connect_query}'

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {session_count}
server_round_robin = 1
"""


class PgBouncer:
    """Consecutive transactions of one client run in different sessions, whose defaults are unsafe for a ledger."""

    SESSION_COUNT = 2

    def __init__(self, server):
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not program:
            skip_or_fail("PgBouncer is not installed")
        self.port = find_free_port()
        self.url = f"postgresql://duly@127.0.0.1:{self.port}/ledger?application_name=test"
        schema = server.create_ledger().rpartition("%3D")[2]
        connect_query = (
            f"SET search_path TO {schema}; SET synchronous_commit TO off; "
            "SET default_transaction_isolation TO serializable"
        )
        self._directory = Path(tempfile.mkdtemp(prefix="duly-pgbouncer-"))
        self._directory.chmod(0o755)
        config_path = self._directory / "pgbouncer.ini"
        settings = {"server_port": server.port, "port": self.port, "session_count": self.SESSION_COUNT}
        config_path.write_text(CONFIG.format(connect_query=connect_query, **settings))
        self._process = subprocess.Popen([program, "--quiet", config_path], user=server.user)
        wait_until(self._is_listening)

    def _is_listening(self):
        assert self._process.poll() is None, "PgBouncer exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def close(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._directory)
