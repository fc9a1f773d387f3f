"""The application of benchmarks/fleet.py. Its backend is a file of payments, and does not deduplicate."""

import os
import time
from pathlib import Path

import duly

PAYMENTS = os.environ.get("BENCH_PAYMENTS", os.devnull)
KILL_WINDOW_SECONDS = float(
    os.environ.get("BENCH_LANDING", 0)
)  # seconds on either side of the effect, during which the process may be killed


@duly.write(resource=(), scopes="pay", settles=1)
def pay(a: int, b: int, ctx: duly.Context[None]) -> int:
    time.sleep(KILL_WINDOW_SECONDS)
    with Path(PAYMENTS).open("a") as record_file:
        record_file.write(f"{ctx.request} {a} {ctx.key}\n")
    time.sleep(KILL_WINDOW_SECONDS)
    return a + b


@pay.verify
def find_payment(ctx: duly.Context[None]) -> bool:
    return ctx.key in Path(PAYMENTS).read_text()


def create_agent(ledger: str | None, lease: float) -> duly.Agent:
    return duly.Agent("openai/stub", runtime=duly.Runtime([pay], ledger, lease=lease))


agent = create_agent(None, float(os.environ.get("BENCH_LEASE", 30)))
