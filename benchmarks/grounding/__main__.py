"""Measure grounding, and print the results as Markdown."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.grounding import airline, cost
from benchmarks.timing import OFFLINE_ENVIRONMENT


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["scenarios", "cost"]))
@click.option(
    "--airline",
    "airline_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also check the τ-bench airline conversations in this gzipped JSON Lines file.",
)
def main(parts, airline_path):
    with TemporaryDirectory() as directory:
        os.environ.update(OFFLINE_ENVIRONMENT, DULY_LEDGER=str(Path(directory, "duly.db")))
        if airline_path:
            airline.print_report(airline_path)
        if not parts or "scenarios" in parts:
            from benchmarks.grounding import contenders  # it imports the three frameworks

            contenders.print_report()
        if not parts or "cost" in parts:
            cost.print_report()


if __name__ == "__main__":
    main()
