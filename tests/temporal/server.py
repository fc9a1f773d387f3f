"""A temporary Temporal development server, and workers as real processes."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.polling import wait_until
from tests.support.postgres import find_free_port

ROOT = Path(__file__).parents[2]


def find_binary():
    directory = Path(os.environ.get("DULY_TEMPORAL_CLI", "~/.cache/duly/temporal")).expanduser()
    return shutil.which("temporal") or shutil.which("temporal", path=directory / "bin")


class Server:
    """With a database `file`, its workflows survive a restart."""

    def __init__(self, file=None):
        self.port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.options = ["--db-filename", file, "--sqlite-pragma", "journal_mode=WAL"] if file else []
        self.start()

    def start(self):
        command = [find_binary(), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--namespace", "other", "--log-level", "never", *self.options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for line in self.process.stdout:  # it prints its address once it is serving
            if str(self.port) in line:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return
        raise RuntimeError("Temporal did not start.")

    def stop(self):
        """Kill the server, as in a crash."""
        self.process.kill()
        self.process.communicate()


def start_worker(app, address, environment, log, *options):
    command = [sys.executable, "-m", "duly", "worker", "--app", app, "--temporal", address, *options]
    with Path(log).open("a") as output:
        return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output)


def until(condition, seconds):  # only benchmarks/fleet.py still calls this
    return wait_until(condition, timeout=seconds)
