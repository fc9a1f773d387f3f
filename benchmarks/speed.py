"""What the library itself costs around a model: duly and its peers against a stub that answers at once."""

import os
from dataclasses import dataclass, replace

import click

from benchmarks.contenders.workloads import PERSON, make_invoice
from benchmarks.stub import Answer, Steps, run_stub_server
from benchmarks.timing import compare_commands, print_comparison

ALL_CONTENDERS = ("duly", "baseline", "openai", "instructor", "pydantic_ai", "openai_agents", "langchain", "agno")
STREAMERS = tuple(name for name in ALL_CONTENDERS if name not in ("openai_agents", "agno"))
SDKS = {"responses": "openai-responses", "anthropic": "anthropic", "gemini": "gemini"}  # with duly's provider for each
AGENTS = tuple(name for name in ALL_CONTENDERS if name != "instructor")


@dataclass(frozen=True)
class Row:
    title: str
    workload: str
    size: int
    script: Answer | Steps
    contenders: tuple[str, ...]
    target: float = 2  # times as fast as the fastest peer
    latency: float = 0
    provider: str = "openai-chat"


ROWS = {
    "start": Row("Start a process and extract once (wall)", "start", 0, Answer(PERSON), ALL_CONTENDERS, 3.5),
    "extract": Row("Extract 4 fields (CPU)", "extract", 0, Answer(PERSON), ALL_CONTENDERS, 4),
    "nested": Row("Extract 200 nested items (CPU)", "extract", 200, Answer(make_invoice(200)), ALL_CONTENDERS, 2),
    "agent": Row("Agent, 20 tools, 10 steps (CPU a step)", "agent_steps", 10, Steps(10), AGENTS, 6),
    "agent-long": Row("Agent, 20 tools, 100 steps (CPU a step)", "agent_steps", 100, Steps(100), AGENTS, 10),
    "stream": Row("Stream 2 KB with partial values (CPU)", "stream", 20, Answer(make_invoice(20)), STREAMERS, 10),
    "stream-large": Row(
        "Stream 50 KB with partial values (CPU)", "stream", 500, Answer(make_invoice(500)), STREAMERS, 25
    ),
    "concurrent": Row(
        "200 agents at once, 5 steps, 50 ms of latency (wall)", "concurrent_agents", 5, Steps(5), AGENTS, 6, 0.05
    ),
}

# Beyond the rows with targets of their own: other interfaces and sizes, each also at ten times the size.
ASYNC, BUILDERS = ("duly", "openai", "instructor"), ("duly", "pydantic_ai", "openai_agents", "langchain", "agno")
ROWS["nested-x10"] = Row(
    "Extract 2,000 nested items (CPU)", "extract", 2000, Answer(make_invoice(2000)), ALL_CONTENDERS
)
ROWS["async"] = Row("Extract 4 fields, async (CPU)", "aextract", 0, Answer(PERSON), ASYNC)
for tag, n in (("", 1), ("-x10", 10)):
    ROWS[f"tools{tag}"] = Row(f"Agent, {500 * n:,} tools (CPU a step)", "many_tools", 500 * n, Steps(10), AGENTS)
    ROWS[f"declare{tag}"] = Row(f"Declare {500 * n:,} tools, run once (CPU)", "declare", 500 * n, Steps(2), BUILDERS)
    ROWS[f"result{tag}"] = Row(f"Agent, a result of {n} MB (CPU)", "large_result", 10_000 * n, Steps(2), AGENTS)
for sdk, provider in SDKS.items():
    for name in ("extract", "nested", "agent", "agent-long", "stream", "stream-large"):
        title = f"{provider}: {ROWS[name].title}"
        ROWS[f"{sdk}-{name}"] = replace(ROWS[name], title=title, contenders=("duly", sdk), target=2, provider=provider)


def run_row(row: Row, contenders: list[str], rounds: int) -> None:
    os.environ["BENCH_PROVIDER"] = row.provider
    with run_stub_server(row.script, row.latency) as url:
        command = ["benchmarks.contenders.workloads", row.workload, str(row.size)]
        seconds = compare_commands(
            {name: [*command, name, url] for name in contenders}, rounds, whole_process=row.workload == "start"
        )
    print_comparison(row.title, seconds)
    peers = [duration for name, duration in seconds.items() if name not in ("duly", "baseline")]
    if peers and "duly" in seconds:
        speedup = min(peers) / seconds["duly"]
        result = "met" if speedup >= row.target else "MISSED"
        print(f"  {speedup:.1f}× the fastest peer; the target of {row.target}× is {result}")


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--only", multiple=True, type=click.Choice([*ALL_CONTENDERS, *SDKS]), help="Run only these contenders.")
@click.option("--rounds", default=3, show_default=True, help="Fresh processes for each contender.")
def main(rows: tuple[str, ...], only: tuple[str, ...], rounds: int) -> None:
    for name in rows or ROWS:
        run_row(ROWS[name], [contender for contender in ROWS[name].contenders if not only or contender in only], rounds)


if __name__ == "__main__":
    main()
