import csv
import io
import json
from pathlib import Path

import pytest

from tests.support.documents import SCAN, make_email, make_pdf, make_word_file, make_workbook
from tests.terminal.processes import run_command
from tests.terminal.replies import get_prompt, make_value_reply

EXTRACT = "extract", "--schema", "schema.json"
RECORDS = ["id: 1\nbody: Late, again", "id: 2\nbody: Lost"]


@pytest.fixture(autouse=True)
def echo_prompt(model):
    Path("schema.json").write_text('{"type": "object", "properties": {"text": {}}, "additionalProperties": false}')
    model.set_responses(lambda received: make_value_reply(received, {"text": get_prompt(received)}))


@pytest.fixture
def extract_file(in_process):
    def run_extract(name, content, *options):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return in_process(*EXTRACT, name, *options)

    return run_extract


def list_prompts(completed):
    return [json.loads(line).get("value", {}).get("text") for line in completed.stdout.splitlines()]


def test_documents_are_sent_as_text(extract_file):
    assert list_prompts(extract_file("a.pdf", make_pdf("Lost"))) == ["Lost"]
    assert list_prompts(extract_file("a.docx", make_word_file("Lost"))) == ["Lost"]
    assert list_prompts(extract_file("a.xlsx", make_workbook(A=[["Lost"]]))) == ["[Sheet: A]\nLost"]
    assert list_prompts(extract_file("a.EML", make_email("Lost").as_bytes()))[0].endswith("1024\n\nLost")


@pytest.mark.parametrize(("page", "options"), [(SCAN, ()), ("Lost", ("--send-pdf",))])
def test_pdf_is_sent_as_a_file(extract_file, page, options):
    assert [part["type"] for part in list_prompts(extract_file("a.pdf", make_pdf(page), *options))[0]] == ["file"]


@pytest.mark.parametrize(
    "content",
    [
        'id,body\n1,"Late, again"\n2,Lost',
        "\ufeffid;body\r\n1;Late, again\r\n2;Lost\r\n;\r\n",
        "id\tbody\n1\tLate, again\n\n2\tLost\n",
        "sep=;\nid;body\n1;Late, again\n2;Lost\n",
        'Body,\nExported today,\nid, body\n1, "Late, again"\nid,body\n2,Lost\n',
    ],
)
def test_csv_variants_give_the_same_records(extract_file, content):
    assert list_prompts(extract_file("a.csv", content, "--rows")) == RECORDS
    assert list_prompts(extract_file("a.csv", content, "--field", "BODY")) == ["Late, again", "Lost"]


def test_single_column_is_not_split(extract_file):
    assert list_prompts(extract_file("a.csv", "body\na; b\nc; d\n", "--field", "body")) == ["a; b", "c; d"]
    assert len(list_prompts(extract_file("a.csv", "body\na; b\nc\nd; e\nf\n", "--rows"))) == 4


def test_tsv_cell_may_start_with_a_quote(extract_file):
    assert list_prompts(extract_file("a.tsv", 'id\tbody\n1\t"A" is late\n', "--field", "body")) == ['"A" is late']


def test_rows_are_read_from_a_pipe():
    assert list_prompts(run_command(*EXTRACT, "--rows", stdin_text='id,body\n1,"Late, again"\n2,Lost')) == RECORDS


def test_workbook_rows_have_sheet_and_row_numbers(extract_file):
    rows = [[], [None, "Tickets"], [], [None, "id", "Body"], [None, 1, "Late"], [], [None, 2, "Lost"]]
    completed = extract_file("a.xlsx", make_workbook(Notes=[["a"], ["b"]], Open=rows), "--field", "body")
    assert [json.loads(line)["source"] for line in completed.stdout.splitlines()] == ["a.xlsx:Open:5", "a.xlsx:Open:7"]
    assert (completed.exit_code, list_prompts(completed)) == (0, ["Late", "Lost"])
    assert 'Sheet "Notes"' in completed.stderr and "The header is row 4" in completed.stderr
    completed = extract_file("a.xlsx", make_workbook(Notes=[["a"], ["b"]], Open=rows), "--rows")
    assert list_prompts(completed) == ["id: 1\nBody: Late", "id: 2\nBody: Lost"]
    assert "a.xlsx:Notes: It has only one column" in completed.stderr


@pytest.mark.parametrize(
    ("content", "prompts", "cause"),
    [
        ("id,text\n1,body\n2,a", [None], "Its columns, in row 1, are id, text"),
        ("body,body\n1,a", [None], "2 columns named"),
        ("id,body\n", [None], "no records"),
        ("id,body\n1,a,b\n2,c\n3,d", [None, "c", "d"], "a.csv:2: unreadable: It has 3 cells"),
        ("id,body\n1\n2,c", [None, "c"], '"body" is empty'),
        ('id,body\n1,a\n2,"b\n3,c', ["a", None], "lines 3 to 4"),
        ("id,body\n1,é\n2,c".encode("cp1252"), [None, "c"], "UTF-8"),
        ("id,body\n1,a".encode("utf-16"), [None], "UTF-16"),
        (make_pdf("a"), [None], "omit --rows"),
    ],
)
def test_bad_table_names_the_cause(extract_file, content, prompts, cause):
    completed = extract_file("a.csv", content, "--field", "body")
    assert (completed.exit_code, list_prompts(completed)) == (1, prompts)
    assert cause in completed.stderr


@pytest.mark.parametrize("title", ["Date,today", "Tickets,,,today"])
def test_ambiguous_header_is_rejected_until_an_empty_row_precedes_it(extract_file, title):
    table = "id,to,cc,body\n1,a,b,c\n2,d,e,f"
    assert "header is ambiguous" in extract_file("a.csv", f"{title}\n{table}", "--rows").stderr
    assert list_prompts(extract_file("a.csv", f"{title}\n\n{table}", "--rows"))[0] == "id: 1\nto: a\ncc: b\nbody: c"


def test_nan_fails_only_the_line_whose_field_it_is(extract_file):
    completed = extract_file(
        "a.jsonl", '{"body": "Lost", "sum": NaN}\n{"body": NaN}\n{"\\ud800": 1}', "--field", "body"
    )
    assert list_prompts(completed) == ["Lost", None, None]
    assert "a.jsonl:2: unreadable: Its value is NaN" in completed.stderr


@pytest.mark.parametrize("root_type", ["Object", 5, ["objekt"], None])
def test_bad_root_type_is_located_in_the_schema_file(extract_file, root_type):
    Path("schema.json").write_text(json.dumps({"type": root_type, "properties": {}}))
    completed = extract_file("a.txt", "Lost")
    assert completed.exit_code == 2 and "at type," in completed.stderr


def test_citations_are_written_and_cached(extract_file, model):
    reply = {"value": {"text": "Lost"}, "citations": [{"path": "text", "quote": "is Lost"}]}
    model.set_responses(lambda received: make_value_reply(received, reply))
    citation = {"text": "is\nLost", "start": 10, "end": 17, "page": 2, "attachment": None, "part": 0}
    row = json.loads(extract_file("a.pdf", make_pdf("Cover", "It is\nLost"), "--cite").stdout)
    assert row == {"source": "a.pdf", "value": {"text": "Lost"}, "citations": {"text": citation}}
    for _ in range(2):
        extract_file("a.txt", "\n\nIt is Lost", "--cite", "-o", "out.csv")
        (row,) = csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8-sig")))
        assert (row["text"], json.loads(row["citations"])["text"]["start"]) == ("Lost", 5)
    assert "has no text" in extract_file("b.pdf", make_pdf(SCAN), "--cite").stderr
    assert "--cite" in extract_file("a.txt", "Lost", "-o", "out.csv").stderr
    assert len(model.received) == 2


def test_unquoted_comma_in_a_single_column_is_not_a_header(extract_file):
    completed = extract_file("a.csv", "body\nLost\nLate, again\nBroken\n", "--rows")
    assert list_prompts(completed) == ["body: Lost", None, "body: Broken"]
    assert "Put quotes around" in completed.stderr


def test_office_lock_file_in_a_directory_is_skipped(in_process):
    Path("inbox").mkdir()
    Path("inbox/a.docx").write_bytes(make_word_file("Lost"))
    Path("inbox/~$a.docx").write_bytes(bytes(162))
    assert list_prompts(in_process(*EXTRACT, "inbox")) == ["Lost"]
