import asyncio
import json
import unicodedata
from typing import Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

import duly
from duly.agent.passages import PassageFinder
from duly.testing import ScriptedModel
from tests.support.documents import SCAN, make_email, make_pdf
from tests.support.provider_server import MockResponse, ProviderServer

PNG = duly.Media.from_bytes(b"\x89PNG\r\n")


class Item(BaseModel):
    name: str
    price: float


class Invoice(BaseModel):
    items: list[Item]
    status: Literal["paid", "open"] = "open"
    note: str | None = None


class Complaint(BaseModel):
    evidence: list[duly.Quote] = Field(description="Overrides the description of Quote.")


def make_reply(value, quotes):
    return json.dumps({"value": value, "citations": [{"path": path, "quote": text} for path, text in quotes.items()]})


INVOICE = {"items": [{"name": "Lamp", "price": 1299.5}], "status": "paid", "note": None, "dropped": 1}
QUOTES = {"items[0].name": "Desk Lamp", "value.items.0.price": "costs 1.299,50", "/status": "Settled"}
TEXT = "Desk\nLamp costs 1.299,50 for 2 years. Settled, and paid by card."


def test_citations_have_pages_and_offsets(tmp_path):
    (path := tmp_path / "a.eml").write_bytes(make_email("Hello", {"a.pdf": make_pdf("Cover", TEXT)}).as_bytes())
    model = ScriptedModel([make_reply(INVOICE, QUOTES)])
    result = asyncio.run(duly.aextract(Invoice, ["Read this.", path], model=model, cite=True))
    assert result.value.items == [Item(name="Lamp", price=1299.5)]
    assert list(result.citations) == ["items.0.name", "items.0.price", "status"]
    start = duly.Document.from_file(path).text.index("Desk")
    assert result.citations["items.0.name"] == duly.Citation("Desk\nLamp", start, start + 9, 2, "a.pdf", 1)
    validator = jsonschema.Draft202012Validator(model.requests[0].actions[0].schema)
    assert validator.is_valid(json.loads(make_reply({"items": INVOICE["items"]}, QUOTES)))
    assert not validator.is_valid(json.loads(make_reply({"items": [{}]}, QUOTES)))


@pytest.mark.parametrize(
    ("quotes", "path", "reason"),
    [
        (dict(list(QUOTES.items())[:2]), "status", "has no entry"),
        (QUOTES | {"/status": "Paid in full"}, "status", "do not occur"),
        (QUOTES | {"/status": " "}, "status", "do not occur"),
        (QUOTES | {"value.items.0.price": "for 2 years"}, "items.0.price", "does not state it"),
        (QUOTES | {"items[0].name": "by card"}, "items.0.name", "does not state it"),
    ],
)
def test_value_without_a_passage_is_requested_again(quotes, path, reason):
    model = ScriptedModel([make_reply(INVOICE, quotes), make_reply(INVOICE, QUOTES)])
    result = duly.extract(Invoice, TEXT, model=model, cite=True)
    assert [(error.code, error.path) for error in result.attempts[0].errors] == [("uncited", path)]
    assert reason in model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    "reply", ['{"items": []', '{"value": 1}', '{"value": {}, "citations": 1}', json.dumps(INVOICE)]
)
def test_malformed_cited_reply_is_rejected(reply):
    with pytest.raises(duly.Rejected):
        duly.extract(Invoice, TEXT, model=ScriptedModel([reply]), cite=True, retries=0)


@pytest.mark.parametrize(
    ("shape", "value", "quotes", "paths"),
    [
        (int, 2, {"value": "2 years"}, [""]),
        (list[str], ["Lamp"], {"0": "Lamp"}, ["0"]),
        (Item | None, None, {}, []),
        ({"type": "object"}, {"a": {"b": True}}, {"a.b": "paid"}, ["a.b"]),
    ],
)
def test_any_shape_has_citations(shape, value, quotes, paths):
    result = duly.extract(shape, TEXT, model=ScriptedModel([make_reply(value, quotes)]), cite=True)
    assert (result.value, list(result.citations)) == (value, paths)


def test_recursive_type_keeps_its_schema():
    class Category(BaseModel):
        name: str
        children: list[Category] = []

    value = {"name": "Desk", "children": [{"name": "Lamp"}]}
    model = ScriptedModel([make_reply(value, {"name": "Desk", "children.0.name": "Lamp"})])
    assert duly.extract(Category, TEXT, model=model, cite=True).citations["children.0.name"].start == 5
    validator = jsonschema.Draft202012Validator(model.requests[0].actions[0].schema)
    assert not validator.is_valid({"value": value | {"children": [{"name": 1}]}, "citations": []})


def test_stream_yields_values_and_then_the_extraction():
    *partials, result = duly.stream(Invoice, TEXT, model=ScriptedModel([make_reply(INVOICE, QUOTES)]), cite=True)
    assert partials[-1] == INVOICE and partials.count(INVOICE) <= 2
    assert result.citations["status"].start == TEXT.index("Settled")


def test_repeated_passage_is_located_in_its_own_record():
    finder = PassageFinder(["Lamp: 5. Desk: 5."])
    assert [finder.find_passage(passage)[1] for passage in ("Lamp", "5", "Desk", "5")] == [0, 6, 9, 15]


@pytest.mark.parametrize(
    ("original", "passage"),
    [
        ("包裹一直\r\n没有送到", "包裹一直没有送到"),
        ("订单\n1024", "订单1024"),
        ("infor-\nmation", "information"),
        ("well-\nknown", "well-known"),
        ("ﬁnal  ‘o\xadﬀer’", "final 'offer'"),
        (unicodedata.normalize("NFD", "café 한국"), "café 한국"),
    ],
)
def test_passage_matches_its_typeset_form(original, passage):
    assert PassageFinder([f"ﬁ e\u0301\n\n({original})"]).find_passage(passage) == (0, 7, 7 + len(original))


@pytest.mark.parametrize(("text", "passage"), [("1 0", "10"), ("10-20", "1020"), ("café", "cafe"), ("a\nb", "ab")])
def test_different_passage_does_not_match(text, passage):
    assert PassageFinder([text]).find_passage(passage) is None


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("ab1 -\n\xad包ﬁ\u0301’", max_size=20))
def test_offsets_are_exact_after_any_prefix(prefix):
    assert PassageFinder([f"{prefix}(x y)"]).find_passage("x\ny") == (0, len(prefix) + 1, len(prefix) + 4)


def test_quote_is_checked_against_pdf_media():
    media = duly.Media.from_bytes(make_pdf("It never", "came."))
    model = ScriptedModel(['{"evidence": ["lost"]}', '{"evidence": ["never came"]}'])
    assert duly.extract(Complaint, media, model=model).evidence == ["never came"]
    assert model.requests[0].messages[0].media == (media,)


def test_agent_quote_is_checked_against_pdf_media():
    model = ScriptedModel(
        {"action": "final_Complaint", "arguments": {"evidence": [text]}} for text in ("lost", "never came")
    )
    run = duly.Agent(model, output=Complaint).run([duly.Media.from_bytes(make_pdf("It never came."))])
    assert run.output.evidence == ["never came"]


@pytest.mark.parametrize("source", [PNG, " ", duly.Media.from_bytes(make_pdf(SCAN))])
@pytest.mark.parametrize(("shape", "cite"), [(Complaint, False), (Item, True)])
def test_source_without_text_is_rejected_before_any_request(source, shape, cite):
    model = ScriptedModel([])
    with pytest.raises(duly.DocumentError, match="has no text"):
        duly.extract(shape, source, model=model, cite=cite)
    with pytest.raises(duly.DocumentError, match="has no text"):
        next(duly.stream(shape, source, model=model, cite=cite))
    assert model.requests == []


def test_rejection_names_the_scan_beside_a_text():
    with pytest.raises(duly.Rejected, match="an image or a scan"):
        duly.extract(Complaint, ["Why?", PNG], model=ScriptedModel(['{"evidence": ["lost"]}']), retries=0)


@pytest.fixture
def text_only_server():
    def respond(request):
        if b"base64" in request.raw:
            return MockResponse({"error": {"message": "This is not a multimodal model"}}, 400)
        return {"choices": [{"message": {"content": '{"name": "Lamp", "price": 1}'}, "finish_reason": "stop"}]}

    with ProviderServer() as server:
        server.set_responses(respond)
        yield server


@pytest.mark.parametrize("read_source", [duly.Document.from_bytes, duly.Media.from_bytes])
def test_text_only_model_gets_the_text_of_an_illustrated_pdf(text_only_server, read_source, caplog):
    model = duly.Model("vllm/stub", base_url=text_only_server.url)
    assert duly.extract(Item, read_source(make_pdf("Lamp: 1", SCAN)), model=model, retries=0).name == "Lamp"
    assert [b"base64" in request.raw for request in text_only_server.received] == [True, False]
    assert text_only_server.received[1].body["messages"][0]["content"] == "Lamp: 1"
    assert "only the document's text" in caplog.text


def test_attached_scan_is_never_dropped(text_only_server):
    document = duly.Document.from_bytes(make_email("See the file", {"a.pdf": make_pdf(SCAN)}).as_bytes())
    with pytest.raises(duly.ModelError, match="multimodal"):
        duly.extract(Item, document, model=duly.Model("vllm/stub", base_url=text_only_server.url))
    assert len(text_only_server.received) == 1


@pytest.mark.parametrize("text", ["Total 1995", "Total 2199", "合计1995元"])
def test_citation_of_part_of_a_number_is_rejected(text):
    with pytest.raises(duly.Rejected, match="uncited"):
        duly.extract(int, text, model=ScriptedModel([make_reply(199, {"value": "199"})]), cite=True, retries=0)


def test_passage_is_located_at_a_whole_number():
    finder = PassageFinder(["15 5 51 Lamp 55", "77 7"])
    locations = [finder.find_passage(passage) for passage in ("5", "Lamp", "5", "7")]
    assert locations == [(0, 3, 4), (0, 8, 12), (0, 3, 4), (1, 3, 4)]
