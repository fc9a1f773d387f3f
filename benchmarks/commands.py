"""The command line, each run a whole process: wall time, CPU time and peak memory, beside a baseline or a peer.

python -m benchmarks.commands [help] [extract] [ledger]
"""

import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.contenders.workloads import PERSON
from benchmarks.stub import Answer, run_stub_server
from benchmarks.timing import OFFLINE_ENVIRONMENT, ROOT
from benchmarks.writes import fill

DULY = "-m", "duly"
CONCURRENCY = "8"
REAL_WRITES = 1000

CLICK_ALONE = "import click; click.group()(lambda: None)()"

INSTRUCTOR = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
import instructor
from benchmarks.contenders.workloads import Person

client = instructor.from_provider("openai/stub", base_url=sys.argv[1])

def row(numbered):
    number, line = numbered
    person = client.create(response_model=Person, messages=[{"role": "user", "content": json.loads(line)["text"]}])
    return json.dumps({"source": f"{sys.argv[2]}:{number}", "value": person.model_dump()})

with open(sys.argv[2]) as lines, ThreadPoolExecutor(int(sys.argv[3])) as pool:
    for text in pool.map(row, enumerate(lines, 1)):
        print(text, flush=True)
"""

# It reads and writes each record as JSON. It masks nothing, escapes nothing, and has no history.
BARE_DUMP = """
import json, sqlite3, sys
for (record,) in sqlite3.connect(sys.argv[1]).execute("SELECT record FROM duly_operations ORDER BY id"):
    sys.stdout.write(json.dumps(json.loads(record)) + "\\n")
"""

# On Linux a child's peak memory starts from its parent's, so a small parent stands between.
MEASURED = """
import os, sys
_, status, used = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), file=sys.stderr)
sys.exit(bool(status))
"""

Check = Callable[[Iterator[str]], bool]


def measure_command(name: str, arguments: list[str], check: Check, directory: Path) -> tuple[float, float, float]:
    """Seconds of wall and of CPU, and megabytes. The lines written, to `{out}` or else printed, must pass `check`."""
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        printed, out = Path(temporary_directory, "printed"), Path(temporary_directory, "out.jsonl")
        command = [
            sys.executable,
            "-Sc",
            MEASURED,
            *(str(out) if argument == "{out}" else argument for argument in arguments),
        ]
        with printed.open("w") as file:
            started = time.perf_counter()
            process = subprocess.run(command, cwd=ROOT, stdout=file, stderr=subprocess.PIPE, text=True)
            wall = time.perf_counter() - started
        with (out if out.exists() else printed).open(encoding="utf-8") as lines:
            if process.returncode or not check(lines):
                raise SystemExit(f"{name} gave a wrong result:\n{process.stderr[-3000:]}")
    cpu, megabytes = map(float, process.stderr.split()[-2:])
    return wall, cpu, megabytes


def compare_runs(title: str, commands: dict[str, list[str]], check: Check, directory: Path, rounds: int) -> None:
    """They take turns. Prints the medians, and each wall time as a multiple of the first's."""
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            samples[name].append(measure_command(name, arguments, check, directory))
    medians = {name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in samples.items()}
    first = next(iter(medians.values()))[0]
    print(f"\n{title}")
    for name, (wall, cpu, megabytes) in medians.items():
        print(f"  {name:26}{wall:9.3f} s{wall / first:7.1f}×{cpu:9.3f} s CPU{megabytes:7.0f} MB", flush=True)


def time_help(directory: Path) -> None:
    commands = {"click alone": ["-c", CLICK_ALONE, "--help"], "duly": [*DULY, "--help"]}
    compare_runs("--help", commands, lambda lines: next(lines).startswith("Usage:"), directory, rounds=15)


def time_extract(directory: Path, count: int) -> None:
    inputs = directory / "in.jsonl"
    inputs.write_text("".join(json.dumps({"text": f"Letter {n}: Li Wei is 31."}) + "\n" for n in range(count)))
    expected = [{"source": f"{inputs}:{number + 1}", "value": PERSON} for number in range(count)]
    with run_stub_server(Answer(PERSON)) as url:
        os.environ["OPENAI_BASE_URL"] = url
        reference = [*DULY, "extract", str(inputs), "--field", "text", "--model", "openai/stub", "-j", CONCURRENCY]
        reference += ["--schema", "benchmarks.contenders.workloads:Person"]
        commands = {
            "duly": reference,
            "duly --output (resumable)": [*reference, "--output", "{out}"],
            "Instructor": ["-c", INSTRUCTOR, url, str(inputs), CONCURRENCY],
        }
        title = f"Extract from {count:,} rows, {CONCURRENCY} at once"
        compare_runs(
            title, commands, lambda lines: list(map(json.loads, lines)) == expected, directory, 3 if count < 5000 else 1
        )


def create_large_ledger(path: Path, count: int) -> None:
    """Real writes, and copies of them and their events under later ids. Making a million takes minutes."""
    fill(path, REAL_WRITES)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TEMP TABLE operations AS SELECT * FROM duly_operations")
        db.execute("CREATE TEMP TABLE events AS SELECT * FROM duly_events")
        for copy in range(1, count // REAL_WRITES):
            prefix = {"prefix": f"op_f{copy:04x}"}
            db.execute("UPDATE operations SET record = replace(record, id, :prefix || substr(id, 9))", prefix)
            db.execute("UPDATE operations SET id = :prefix || substr(id, 9)", prefix)
            db.execute("UPDATE events SET operation_id = :prefix || substr(operation_id, 9)", prefix)
            db.execute("INSERT INTO duly_operations SELECT * FROM operations")
            db.execute("INSERT INTO duly_events SELECT * FROM events")


def time_ledger(directory: Path, count: int) -> None:
    path = directory / f"{count}.db"
    create_large_ledger(path, count)
    commands = {"a bare dump": ["-c", BARE_DUMP, str(path)]}
    for arguments in ("ops", "ops --json", "export", "export --format csv"):
        commands[f"duly {arguments}"] = [*DULY, *arguments.split(), "--ledger", str(path)]

    def complete(lines: Iterator[str]) -> bool:
        return sum("op_" in line and "success" in line and "alice" in line for line in lines) == count

    compare_runs(f"A ledger of {count:,} operations", commands, complete, directory, 3 if count < 500_000 else 1)
    path.unlink()


def main(directory: Path, rows: list[str]) -> None:
    os.environ.update(OFFLINE_ENVIRONMENT)
    if "help" in rows:
        time_help(directory)
    for count in (1000, 10_000) if "extract" in rows else ():
        time_extract(directory, count)
    for count in (100_000, 1_000_000) if "ledger" in rows else ():
        time_ledger(directory, count)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), sys.argv[1:] or ["help", "extract", "ledger"])
