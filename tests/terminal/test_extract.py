import csv
import io
import json
import os
import signal
import socket
import threading
from collections import Counter
from pathlib import Path

import pytest

from tests.support.polling import wait_until
from tests.support.provider_server import MockResponse
from tests.terminal.processes import DEFAULT_TIMEOUT, finish_command, run_command, start_command
from tests.terminal.replies import get_prompt, make_error_response, make_value_reply

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
EXTRACT = "extract", "--schema", "person.json"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def read_person(received):
    """The model: it understands `NAME is AGE`, and that an image shows Pic."""
    text = get_prompt(received)
    name, _, age = text.rpartition(" is ") if isinstance(text, str) else ("Pic", "", "1")
    return (
        make_error_response(int(age))
        if name == "status"
        else make_value_reply(received, {"name": name, "age": int(age)})
    )


@pytest.fixture(autouse=True)
def people(model):
    Path("person.json").write_text(json.dumps(SCHEMA))
    model.set_responses(read_person)


def write_lines(*texts, name="in.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(text)}\n" for text in texts))
    return name


def write_people(count):
    """Write the inputs, and return the expected rows."""
    write_lines(*(f"P{age} is {age}" for age in range(count)))
    return [{"source": f"in.jsonl:{age + 1}", "value": {"name": f"P{age}", "age": age}} for age in range(count)]


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def results(text):
    return [(row["source"], row["value"]["name"] if "value" in row else row["errors"][0]["code"]) for row in rows(text)]


def asked(model):
    return Counter(map(get_prompt, model.received))


def test_text_in_and_json_lines_out(model):
    completed = run_command(*EXTRACT, "--instructions", "Be exact.", stdin_text="李伟 is 31\n")
    assert (completed.returncode, completed.stderr) == (0, "")
    assert rows(completed.stdout) == [{"source": "stdin", "value": {"name": "李伟", "age": 31}}]
    assert model.received[0].body["messages"][0]["content"] == "Be exact."


def test_a_python_type_is_a_schema_too(in_process):
    completed = in_process(
        "extract", "--schema", "tests.terminal.bank_app:Person", "--format", "csv", stdin_text="Ann is 30"
    )
    assert completed.stdout == "source,name,age,errors\nstdin,Ann,30,\n"


def test_rows_keep_input_order_and_concurrency_is_limited(model):
    expected, together, last_arrived, lock = write_people(30), threading.Barrier(3), threading.Event(), threading.Lock()
    active_requests, seen = set(), []

    def answer_first_input_last(received):
        text = get_prompt(received)
        with lock:
            active_requests.add(text)
            seen.append(len(active_requests))
        if text in ("P0 is 0", "P1 is 1", "P2 is 2"):
            together.wait(DEFAULT_TIMEOUT)
        if text == "P29 is 29":
            last_arrived.set()
        if text == "P0 is 0":
            last_arrived.wait(DEFAULT_TIMEOUT)
        active_requests.remove(text)
        return read_person(received)

    model.set_responses(answer_first_input_last)
    completed = run_command(*EXTRACT, "in.jsonl", "-j", "3")
    assert (completed.returncode, rows(completed.stdout), max(seen)) == (0, expected, 3)


def test_a_row_comes_out_while_the_pipe_is_still_open():
    process = start_command(*EXTRACT, "--field", "body")
    print(json.dumps({"id": 1, "body": "Ann is 30"}), file=process.stdin, flush=True)
    assert results(process.stdout.readline()) == [("stdin:1", "Ann")]
    assert finish_command(process).returncode == 0


def test_a_bad_input_costs_its_own_row_and_sets_the_exit_code():
    Path("in.jsonl").write_bytes(b'"A is 1"\n{"cut\n"B is -1"\n"status is 400"\n"Zo\xeb is 3"\n""\n"C is 3"')
    Path("wide.txt").write_text("D is 4", "utf-16")
    with Path("huge.txt").open("wb") as huge:
        huge.truncate(33 * 2**20)
    completed = run_command(*EXTRACT, "in.jsonl", "absent.txt", "wide.txt", "huge.txt", "-", stdin_text="E is 5")
    assert completed.returncode == 1
    assert [result for _, result in results(completed.stdout)] == [
        *("A", "unreadable", "invalid_age", "model_error", "unreadable", "unreadable", "C"),
        *("unreadable", "unreadable", "unreadable", "E"),
    ]
    for cause in ("in.jsonl:2: ", "in.jsonl:5: ", "No such file", "save it as UTF-8", "32 MB", "Failed: 8"):
        assert cause in completed.stderr


def test_directory_is_read_in_name_order_and_unreadable_entries_are_reported(in_process):
    Path("in/b").mkdir(parents=True)
    for name, content in {"c.txt": b"C is 3", "b/x.png": PNG, "a.txt": b"A is 1", ".hidden": b"H is 0"}.items():
        Path("in", name).write_bytes(content)
    Path("in/loop").symlink_to(".")
    Path("in/gone").symlink_to("nowhere")
    assert results(in_process(*EXTRACT, "in").stdout) == [
        *(("in/a.txt", "A"), ("in/b/x.png", "Pic"), ("in/c.txt", "C")),
        *(("in/gone", "unreadable"), ("in/loop", "unreadable")),
    ]


def test_a_job_never_reads_its_own_files(in_process):
    expected = [("./in.jsonl:1", "A")]
    write_lines("A is 1")
    with Path("redirected.jsonl").open("a") as out:
        print('"Z is 9"', file=out, flush=True)
        assert run_command(*EXTRACT, ".", stdout=out).returncode == 0
    assert results(Path("redirected.jsonl").read_text().partition("\n")[2]) == expected
    Path("redirected.jsonl").unlink()
    for _ in range(2):  # as the shell expands ./*, which the second time has the output
        assert in_process(*EXTRACT, *(f"./{path}" for path in Path().iterdir()), "-o", "out.jsonl").exit_code == 0
        assert results(Path("out.jsonl").read_text()) == expected


@pytest.mark.parametrize(
    "saved",
    ["\ufeff{}\n{}\n", "{}\r\n{}\r\n", "{}\r{}", "\n{}\n \n\n{}\n\n", "  {} \n\t{}", "\ufeff{}\r\n\ufeff{}\r\n"],
)
def test_json_lines_as_people_save_them(in_process, saved):
    Path("in.jsonl").write_text(saved.format('{"t": "Zoë\u2028X is 1"}', '{"t": "李伟 is 2"}'), "utf-8", newline="")
    Path("person.json").write_text("\ufeff" + json.dumps(SCHEMA, indent=2), "utf-8", newline="\r\n")
    completed = in_process(*EXTRACT, "in.jsonl", "--field", "t")
    assert [name for _, name in results(completed.stdout)] == ["Zoë\u2028X", "李伟"]


def test_a_text_from_windows_reaches_the_model_as_a_clean_one(model, in_process):
    Path("a.txt").write_bytes("\ufeff\r\nZoë\r\nX is 1\r\n\r\n".encode())
    in_process(*EXTRACT, "a.txt")
    assert asked(model) == {"Zoë\nX is 1": 1}


def test_a_record_without_the_field_names_the_keys_that_it_has(in_process):
    completed = in_process(*EXTRACT, write_lines({"Body": "A is 1"}), "--field", "body")
    assert 'It has no key "body". Its keys are Body.' in completed.stderr


def test_csv_cells_stay_text_in_a_spreadsheet(in_process):
    names = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "x;=1", "x\n=1", "x\r=1", 'Zoë, "Z"']
    in_process(*EXTRACT, write_lines(*(f"{name} is 1" for name in names), name="=a.jsonl"), "-o", "out.csv")
    written = Path("out.csv").read_bytes().decode()
    assert written.startswith("\ufeffsource,name,age,errors\n")
    table = list(csv.reader(io.StringIO(written, newline="")))
    assert (len(table), table[1][1], table[-1]) == (10, "'=1+1", ["'=a.jsonl:9", 'Zoë, "Z"', "1", ""])
    for separator in ",;":
        cells = [cell for row in csv.reader(io.StringIO(written, newline=""), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("schema", "message", "table"),
    [
        (
            {"properties": {"source": {}}},
            {"source": [1], "x": -2},
            '_source,source,other,errors\nstdin,[1],"{""x"":-2}",',
        ),
        ({"type": "array", "items": {"type": "integer"}}, {"value": [1, 2]}, 'source,value,errors\nstdin,"[1,2]",'),
        ({"type": "number"}, {"value": -1.5}, "source,value,errors\nstdin,-1.5,"),
    ],
)
def test_csv_has_a_column_for_additional_properties(model, in_process, schema, message, table):
    Path("person.json").write_text(json.dumps({"type": "object"} | schema))
    model.set_responses(lambda received: make_value_reply(received, message))
    assert in_process(*EXTRACT, "--format", "csv", stdin_text="x").stdout == f"{table}\n"


@pytest.mark.parametrize("output_format", ["jsonl", "csv"])
def test_control_characters_in_values_and_file_names_are_escaped(in_process, output_format):
    name = write_lines("\x1b[2J\x9bA is 1", "", name="\x1b]0;x\x07.jsonl")
    completed = in_process(*EXTRACT, name, "--format", output_format)
    assert r"\u001b[2J\u009bA" in completed.stdout and not set("\x1b\x9b\x07") & set(completed.output)


@pytest.mark.parametrize(("stop_signal", "output"), [(signal.SIGKILL, "out.jsonl"), (signal.SIGINT, "out.csv")])
def test_an_interrupted_job_continues_with_no_row_lost_doubled_or_paid_for_again(
    model, in_process, stop_signal, output
):
    expected, stuck = write_people(40), ["P10 is 10", "P25 is 25", "P26 is 26"]
    model.set_responses(
        lambda received: MockResponse(then="hang") if get_prompt(received) in stuck else read_person(received)
    )
    job = *EXTRACT, "in.jsonl", "-j", "3", "-o", output
    process = start_command(*job)
    wait_until(lambda: len(model.received) == 27)
    assert "Another job is writing" in in_process(*job).stderr
    process.send_signal(stop_signal)
    assert finish_command(process).returncode == (130 if stop_signal == signal.SIGINT else -stop_signal)
    with Path(output).open("a") as file:
        file.write('{"source": "half a ro')

    model.set_responses(read_person)
    assert run_command(*job).returncode == 0
    written = Path(output).read_text("utf-8-sig")
    if output.endswith(".csv"):
        assert written.splitlines()[1:] == [f"in.jsonl:{age + 1},P{age},{age}," for age in range(40)]
    else:
        assert rows(written) == expected
    assert asked(model) == {f"P{age} is {age}": 1 for age in range(40)} | dict.fromkeys(stuck, 2)


def test_running_again_asks_only_about_failed_changed_and_new_inputs(model, in_process):
    job = *EXTRACT, "in.jsonl", "-o", "out.jsonl", "--retries", "0"
    write_lines("A is 1", "B is -1", "C is 3")
    assert in_process(*job).exit_code == 1
    model.received.clear()
    write_lines("N is 0", "A is 1", "B is -1", "C is 4")
    in_process(*job)
    assert set(asked(model)) == {"N is 0", "B is -1", "C is 4"}
    assert [row.get("value", {}).get("age") for row in rows(Path("out.jsonl").read_text())] == [0, 1, None, 4]


def test_an_output_that_is_not_this_jobs_is_left_alone(in_process):
    write_people(1)
    Path("mine.jsonl").write_text("precious")
    in_process(*EXTRACT, "in.jsonl", "-o", "out.jsonl")
    before = {path: path.read_bytes() for path in Path().glob("*.jsonl")}
    for arguments, cause in [
        (["in.jsonl", "-o", "mine.jsonl"], "not a job to continue"),
        (["out.jsonl", "-o", "out.jsonl"], "both the input and the output"),
        (["in.jsonl", "-o", "out.jsonl", "--model", "openai/other"], "another schema, model or instructions"),
        (["in.jsonl", "-o", "no/folder.jsonl"], "No such file"),
    ]:
        assert cause in in_process(*EXTRACT, *arguments).stderr
    assert {path: path.read_bytes() for path in Path().glob("*.jsonl")} == before


def test_a_bad_key_stops_the_job_at_once_and_what_was_done_is_kept(model, in_process):
    expected, job = write_people(100), (*EXTRACT, "in.jsonl", "-o", "out.jsonl", "-j", "1")
    model.set_responses(*[read_person] * 5, make_error_response(401))
    stopped = in_process(*job)
    assert (stopped.exit_code, len(model.received), rows(Path("out.jsonl").read_text())) == (1, 6, expected[:5])
    assert "401" in stopped.stderr
    model.set_responses(read_person)
    assert (in_process(*job).exit_code, len(model.received), rows(Path("out.jsonl").read_text())) == (0, 101, expected)


def test_a_server_that_is_down_stops_the_job(in_process, monkeypatch):
    write_people(500)
    monkeypatch.setattr("duly.models.client.DEFAULT_RETRIES", 0)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed_socket.getsockname()[1]}/v1")
        stopped = in_process(*EXTRACT, "in.jsonl")
    assert stopped.exit_code == 1 and len(rows(stopped.stdout)) < 50


def test_closed_pipe_ends_the_job(model):
    write_people(500)
    closed_pipe, out = os.pipe()
    os.close(closed_pipe)
    completed = run_command(*EXTRACT, "in.jsonl", "-j", "1", stdout=out)
    os.close(out)
    assert (completed.stderr, len(model.received)) == ("", 1)


def test_a_terminal_shows_progress(model, terminal):
    write_people(5)
    model.set_responses(
        lambda received: MockResponse(then="hang") if get_prompt(received) == "P3 is 3" else read_person(received)
    )
    output_text = terminal(*EXTRACT, "in.jsonl", "-o", "out.jsonl").expect_text("3/5").send_keys("\x03")
    assert output_text.expect_text("The same command continues the job.").wait_for_exit() == 130


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"type": "object",\n}', ": line "),
        (b"", "is not JSON"),
        ('{"title": "Zoë", "type": "object"}'.encode("cp1252"), "UTF-8"),
        (b'{"name": "string"}', "anything would fit"),
        (b'["name"]', "not a JSON Schema"),
        (b'{"type": "object", "properties": {"name": {"type": "text"}}}', "properties/name/type"),
        (b'{"$ref": "other.json"}', "other.json"),
    ],
)
def test_a_bad_schema_is_named_before_anything_is_asked_or_written(model, in_process, content, cause):
    Path("person.json").write_bytes(content)
    refused = in_process(*EXTRACT, "-o", "out.jsonl", stdin_text="A is 1")
    assert (refused.exit_code, model.received, Path("out.jsonl").exists()) == (2, [], False)
    assert "person.json" in refused.stderr and cause in refused.stderr


def test_a_workbook_that_no_spreadsheet_could_open_is_not_written(model, in_process):
    refused = in_process(*EXTRACT, "-o", "out.XLSX", stdin_text="A is 1")
    assert (refused.exit_code, model.received, Path("out.XLSX").exists()) == (2, [], False) and ".csv" in refused.stderr


def test_cost_includes_rejected_replies(model, in_process):
    usage = {"prompt_tokens": 100_000, "completion_tokens": 0}
    model.set_responses(lambda received: read_person(received) | {"usage": usage})
    options = "--model", "openai-chat/gpt-4o-mini", "--retries", "1"
    result = in_process(*EXTRACT, *options, write_lines("Ann is 30", "Bob is -1"))
    assert result.stderr.endswith("Cost: $0.045 for 300,000 tokens.\n")
