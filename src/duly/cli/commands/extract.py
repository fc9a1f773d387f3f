"""`duly extract`."""

import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TextIO

import click
lazy import msgspec

from duly.cli.output import escape_line
lazy from duly.agent import extract
lazy from duly.cli.extraction.inputs import STDIN, Content, Inputs, get_file_id
lazy from duly.cli.extraction.job import (
    CsvWriter,
    ExtractionJob,
    JsonLinesWriter,
    ProgressReport,
    ResultCache,
    Row,
    list_cache_files,
    load_output_schema,
)
lazy from duly.core import Rejected
lazy from duly.models import NO_USAGE, ModelError, resolve_model
lazy from duly.models.pricing import RequestUsage, compute_cost, describe_cost


@click.command("extract")
@click.argument("files", nargs=-1)
@click.option("--schema", required=True, metavar="FILE|MODULE:TYPE", help="A JSON Schema file, or a Python type.")
@click.option("--model", envvar="DULY_MODEL", show_envvar=True, metavar="PROVIDER/NAME", help="The model to ask.")
@click.option("--instructions", default="", help="What else the model should know about the task.")
@click.option("--lines", "as_lines", is_flag=True, help="Read JSON Lines, as for FILE.jsonl: each line is an input.")
@click.option("--rows", "as_rows", is_flag=True, help="Read CSV, TSV or workbooks: each record is an input.")
@click.option("--field", metavar="NAME", help="Send only this column of each record, or this key of each JSON line.")
@click.option("--cite", is_flag=True, help="Add the passage that supports each value, checked against the input.")
@click.option("--send-pdf", "sends_pdf", is_flag=True, help="Send each PDF itself, in place of its text.")
@click.option("--output", "-o", metavar="FILE", type=click.Path(path_type=Path), help="Write here, resumably.")
@click.option(
    "--format", "output_format", type=click.Choice(["jsonl", "csv"]), help="Default: csv for FILE.csv, else jsonl."
)
@click.option("--json", "output_format", flag_value="jsonl", help="The same as --format jsonl.")
@click.option(
    "--concurrency", "-j", default=8, type=click.IntRange(1, 256), show_default=True, help="Requests at once."
)
@click.option("--retries", default=2, type=click.IntRange(0, 20), show_default=True, help="After an invalid reply.")
def extract_command(
    files: tuple[str, ...],
    schema: str,
    model: str | None,
    instructions: str,
    as_lines: bool,
    as_rows: bool,
    field: str | None,
    cite: bool,
    sends_pdf: bool,
    output: Path | None,
    output_format: str | None,
    concurrency: int,
    retries: int,
) -> None:
    """Extract a typed value from each input.

    FILES are texts, images, PDFs, e-mails, Word files, workbooks, JSON Lines files or directories of them; by default,
    standard input. Each input gives one row, in order: its `source`, and its `value` or `errors`. Exits with 1 if any
    row has errors.

    With --output, the same command continues a job that was interrupted, and tries the failed inputs again.

    \b
    Examples:
      echo "John is 25" | duly extract --schema user.json --model openai/gpt-6.1-terra
      duly extract --schema shop:Invoice scans/ --output invoices.csv
      duly extract --schema complaint.json tickets.xlsx --field body -o complaints.jsonl
    """
    if as_lines and as_rows:
        raise click.UsageError("Pass either --lines, for JSON Lines, or --rows, for CSV, TSV and workbooks.")
    output_schema = load_output_schema(schema)
    if not model:
        raise click.UsageError("Name a model with --model provider/name, or set DULY_MODEL.")
    responder, report = resolve_model(model), ProgressReport()
    names = files or (STDIN,)
    _validate_paths(names, output)
    as_csv = output_format == "csv" if output_format else bool(output and output.suffix.lower() == ".csv")
    requests: list[RequestUsage] = []

    def extract_value(content: Content) -> object:
        try:
            result = extract(
                output_schema.target,
                content,
                model=responder,
                instructions=instructions,
                retries=retries,
                details=True,
                cite=cite,
            )
        except Rejected as rejection:
            requests.extend([attempt.request_usage for attempt in rejection.attempts])
            raise
        requests.extend([attempt.request_usage for attempt in result.attempts])
        value = output_schema.to_json(result.value)
        return {"value": value, "citations": msgspec.to_builtins(result.citations)} if cite else value

    def write(row: Row) -> None:
        writer.write(row)
        output_file.flush()
        report.add(row)

    with ExitStack() as stack:
        task = [output_schema.schema, model, instructions, *(["cite"] if cite else [])]
        cache = stack.enter_context(closing(ResultCache(output, task))) if output else None
        output_file = stack.enter_context(_open_output(output, as_csv)) if output else sys.stdout
        # A job that read its own output, which may be a redirection into an input directory, would never end.
        excluded_files: list[str | Path | int] = [
            schema,
            1,
            2,
            *([output, *list_cache_files(output)] if output else []),
        ]
        excluded_ids = set(map(get_file_id, excluded_files))
        inputs = Inputs(names, as_lines, as_rows, field, sends_pdf, cite, excluded_ids, _print_note)
        writer = CsvWriter(output_file, output_schema, cite) if as_csv else JsonLinesWriter(output_file, cite)
        if sys.stderr.isatty() and not output_file.isatty() and not (STDIN in names and sys.stdin.isatty()):
            stack.enter_context(report.show_progress_bar(inputs.count()))
        code = _run_job(ExtractionJob(extract_value, write, concurrency, cache), inputs, report)
    if report.rows > 1 or output:
        click.echo(f"{report} The same command continues the job." if code and output else report, err=True)
    if requests and (cost := compute_cost(requests)) is not None:
        click.echo(describe_cost(cost, sum((request.usage for request in requests), NO_USAGE)), err=True)
    raise click.exceptions.Exit(code)


def _validate_paths(names: tuple[str, ...], output: Path | None) -> None:
    if names.count(STDIN) > 1:
        raise click.UsageError("Standard input, `-`, can be read only once.")
    if output and all(os.path.realpath(name) == os.path.realpath(output) for name in names):
        raise click.UsageError(escape_line(f"{output} is both the input and the output. Name a new file for --output."))
    if output and output.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise click.UsageError("--output cannot be a workbook. Name it .csv, which a spreadsheet opens.")
    if STDIN in names and sys.stdin.isatty():
        click.echo("Type or paste the text, then press Ctrl-D.", err=True)


def _print_note(note: str) -> None:
    click.echo(escape_line(note), file=sys.stderr)


def _open_output(output: Path, as_csv: bool) -> TextIO:
    # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
    return output.open("w", encoding="utf-8-sig" if as_csv else "utf-8", newline="")


def _run_job(job: ExtractionJob, inputs: Inputs, report: ProgressReport) -> int:
    """Run `job`, and return the exit code."""
    try:
        job.run(inputs)
    except KeyboardInterrupt:
        click.echo("Interrupted.", file=sys.stderr)
        return 130
    except ModelError as error:
        click.echo(escape_line(f"Error: {error}"), file=sys.stderr)
        return 1
    if not report.rows:
        click.echo("Error: There are no inputs: the files have no lines, or the directories no files.", file=sys.stderr)
    return 1 if report.failed or not report.rows else 0
