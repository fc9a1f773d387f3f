"""The real command in a process of its own: behind pipes, or on a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys

from tests.support.polling import DEFAULT_TIMEOUT

LAUNCH = "import os; {}import duly.__main__"
STYLE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


def start_command(*arguments, **streams):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    return subprocess.Popen([sys.executable, "-c", LAUNCH.format(""), *arguments], encoding="utf-8", **streams)


def finish_command(process, stdin_text=""):
    out, err = process.communicate(stdin_text, DEFAULT_TIMEOUT)
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_command(*arguments, stdin_text="", **streams):
    return finish_command(start_command(*arguments, **streams), stdin_text)


class Terminal:
    """`raw` is every byte that the terminal was sent, and `text` the same without colours."""

    def __init__(self, *arguments):
        self._controller, device = os.openpty()
        command = [sys.executable, "-c", LAUNCH.format("os.login_tty(0); "), *arguments]
        self.process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device)
        os.close(device)
        self.raw, self._seen = b"", 0

    @property
    def text(self):
        return STYLE.sub("", self.raw.decode(errors="replace")).replace("\r", "")

    def _read(self):
        assert select.select([self._controller], [], [], DEFAULT_TIMEOUT)[0], f"Nothing followed:\n{self.text}"
        try:
            chunk = os.read(self._controller, 65536)
        except OSError:  # Linux's way to say that the other side has closed
            chunk = b""
        self.raw += chunk
        return chunk

    def expect_text(self, text):
        """Wait for a text that comes after the last one that was waited for."""
        while (index := self.text.find(text, self._seen)) < 0:
            assert self._read(), f"It ended without {text!r}:\n{self.text}"
        self._seen = index + len(text)
        return self

    def send_keys(self, keys):
        os.write(self._controller, keys.encode())
        return self

    def wait_for_exit(self):
        while self._read():
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.wait(DEFAULT_TIMEOUT)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._controller)
