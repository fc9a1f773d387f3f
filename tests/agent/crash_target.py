"""Runs an agent in a process that kills itself at a crash point. Arguments: DIRECTORY LEDGER CRASH_POINT [REQUEST]."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.agent.harness import Harness, make_call, make_refund
from tests.support.payments import ALICE

SCRIPT = [make_call("look_up", order="order_1"), make_refund(20), make_refund(30), "Refunded twice."]
LEASE = 0.4


def get_next_reply(request):
    return SCRIPT[sum(message.role == "assistant" for message in request.messages)]


def run_until_killed(*arguments):
    command = [sys.executable, "-m", "tests.agent.crash_target", *map(str, arguments)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL


def main(directory, ledger, crash_point, request=None):
    def crash_at(point):
        if point == crash_point:
            os.kill(os.getpid(), signal.SIGKILL)

    def reply_or_crash(request):
        crash_at(f"request {len(agent.model.requests)}")
        return get_next_reply(request)

    harness = Harness(directory, ledger, lambda: crash_at(f"payment {len(harness.paid)}"), verifiable=True, lease=LEASE)
    harness.runtime.tools["refund"].rule(lambda amount: crash_at(f"rule {amount}"))
    agent = harness.make_agent(*[reply_or_crash] * 4)
    agent.run("Refund it", principal=ALICE, request=request)


if __name__ == "__main__":
    main(*sys.argv[1:])
