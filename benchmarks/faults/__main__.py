"""Take duly and its peers through the same faults, and print what the payment service paid, as Markdown."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.faults.faults import FAULTS, no_fault
from benchmarks.faults.services import FakeServices
from benchmarks.faults.shop import BEST, BY_HAND, DEFAULTS
from benchmarks.faults.trial import PROCESSES, Trial
from benchmarks.timing import OFFLINE_ENVIRONMENT

TRIAL_CONCURRENCY = 6  # trials, which mostly wait
NO_TELEMETRY = {"LANGCHAIN_TRACING_V2": "false", "DO_NOT_TRACK": "1"}
NAMES = {
    "duly": "duly",
    "pydantic_ai": "Pydantic AI",
    "openai_agents": "OpenAI Agents",
    "langchain": "LangChain",
    "agno": "agno",
}
PACKAGES = "duly pydantic-ai-slim openai-agents dbos dbos-openai-agents langchain langgraph langchain-openai agno"
SETTINGS = {DEFAULTS: "At the defaults", BEST: "At the best setting", BY_HAND: "With guards written by hand"}


@dataclass(frozen=True)
class Cell:
    is_correct: bool
    text: str
    details: str


def get_module_name(contender):
    return f"benchmarks.faults.with_{contender}"


def run_trial(setting, contender, fault):
    with FakeServices() as services, TemporaryDirectory() as directory:
        trial, log = Trial(get_module_name(contender), setting, services, Path(directory)), Path(directory, "log")
        title = f"{contender}, {setting}, {fault.__name__}"
        try:
            is_correct = fault(trial)
        except RuntimeError as error:
            raise click.ClickException(f"{title}: {error}\n{log.read_text()[-3000:]}") from error
        paid = " + ".join(map(str, trial.paid)) or "0"
        notes = "".join(f" ({status})" for status in sorted(set(trial.statuses) - {"done"}))
        results, log_tail = services.model.tool_results, log.read_text()[-600:]
        details = f"--- {title}: paid {paid}{notes}\nThe model received: {results}\n{log_tail}"
        return Cell(is_correct, f"✓ {paid}{notes}" if is_correct else f"✗ **{paid}**{notes}", details)


def print_table(title, head, rows):
    print(f"### {title}\n")
    for row in [head, ["---"] * len(head), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def print_report(cells, columns, faults):
    for setting, contenders in columns.items():
        rows = [[FAULTS[fault], *(cells[setting, name, fault].text for name in contenders)] for fault in faults]
        print_table(SETTINGS[setting], ["Fault", *map(NAMES.get, contenders)], rows)

    def score(setting, name):
        return str(sum(cells[setting, name, fault].is_correct for fault in faults)) if name in columns[setting] else ""

    rows = [[title, *(score(setting, name) for name in columns[BEST])] for setting, title in SETTINGS.items()]
    print_table(f"Correct, out of {len(faults)}", ["Setting", *map(NAMES.get, columns[BEST])], rows)
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES.split())
    print(f"Python {platform.python_version()}, {versions}.")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([fault.__name__ for fault in FAULTS]))
@click.option("--only", multiple=True, type=click.Choice(list(NAMES)), help="Run just these contenders.")
@click.option("--explain", is_flag=True, help="Also show what the model received and the end of each process's log.")
def main(names, only, explain):
    contenders = only or list(NAMES)
    faults = [fault for fault in FAULTS if not names or fault.__name__ in names]
    columns = {DEFAULTS: contenders, BEST: contenders, BY_HAND: [name for name in contenders if name != "duly"]}
    os.environ.update(OFFLINE_ENVIRONMENT | NO_TELEMETRY)
    # The `openai` client imports its chat API on first use, which every process would otherwise pay for.
    PROCESSES.set_forkserver_preload([*map(get_module_name, contenders), "openai.resources.chat"])
    trials = [
        (setting, name, fault) for fault in [no_fault, *faults] for setting in columns for name in columns[setting]
    ]
    with ThreadPoolExecutor(TRIAL_CONCURRENCY) as pool:
        cells = dict(zip(trials, pool.map(lambda trial: run_trial(*trial), trials), strict=True))
    if explain:
        click.echo("\n".join(cell.details for cell in cells.values()), err=True)
    print_report(cells, columns, faults)


if __name__ == "__main__":
    main()
