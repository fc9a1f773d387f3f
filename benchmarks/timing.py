"""The timing harness. Each contender runs in a new process, in alternating order, so that noise affects all equally.

A benchmark calls `compare_commands`, and each command prints the result of `measure_mean_time`.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]

# Nothing may leave loopback, and no peer pays for tracing that duly does not pay for.
OFFLINE_ENVIRONMENT = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "NO_PROXY": "127.0.0.1",
    **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"), "not-a-key"),
}


def measure_mean_time(
    run_iteration: Callable[[], Any],
    expected: object,
    clock: Callable[[], float] = time.process_time,
    seconds: float = 1.0,
    read: Callable[[Any], object] = lambda result: result,
) -> float:
    """Return the mean duration of `run_iteration` by `clock`, over about `seconds`.

    `read(result)` must equal `expected`, and is not timed. The first call is a warm-up, and is counted only if it takes
    more than 20 seconds.
    """
    durations: list[float] = []
    while len(durations) < 2 or sum(durations[1:]) < seconds:
        started = clock()
        result = run_iteration()
        durations.append(clock() - started)
        if read(result) != expected:
            raise SystemExit(f"Wrong result: {result!r:.300}\nExpected: {expected!r:.300}")
        if durations[0] > 20:
            return durations[0]
    return statistics.fmean(durations[1:])


def compare_commands(
    commands: Mapping[str, Sequence[str]], rounds: int = 3, whole_process: bool = False
) -> dict[str, float]:
    """Return each contender's median seconds over `rounds` runs of `python -m <command>`.

    A sample is the last line that the command prints or, with `whole_process`, its wall time from start to exit.
    """
    names = list(commands)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(rounds):
        for name in names if round_index % 2 == 0 else reversed(names):
            started = time.perf_counter()
            output = _run_command(name, commands[name])
            wall_seconds = time.perf_counter() - started
            samples[name].append(wall_seconds if whole_process else float(output.splitlines()[-1]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _run_command(name: str, command: Sequence[str]) -> str:
    process = subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, env=os.environ | OFFLINE_ENVIRONMENT, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(f"{name} did not finish `{' '.join(command)}`:\n{process.stderr[-3000:]}")
    return process.stdout


def print_comparison(title: str, seconds: Mapping[str, float], reference: str = "duly") -> None:
    """Print the times, fastest first, each also as a multiple of that of `reference`."""
    print(f"\n{title}")
    for name, duration in sorted(seconds.items(), key=lambda entry: entry[1]):
        ratio = f"{duration / seconds[reference]:8.1f}×" if reference in seconds else ""
        print(f"  {name:22}{duration * 1000:12,.2f} ms{ratio}", flush=True)
