import base64
import datetime
import io
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor

import docx
import pypdfium2
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml

from duly import Document, DocumentError
from duly.documents import pdf
from duly.documents.content import SizeBudget
from duly.documents.workbook import iterate_sheets
from tests.support.documents import (
    SCAN,
    make_email,
    make_pdf,
    make_word_file,
    make_workbook,
    replace_in_archive,
    save_to_bytes,
)

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
WORD_XMLNS = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
SHEET = "xl/worksheets/sheet1.xml"


def read_email(message):
    return Document.from_bytes(message.as_bytes(), "mail.eml")


def test_pdf_text_keeps_page_numbers_across_blank_page():
    document = Document.from_bytes(make_pdf("Invoice 7\nfor infor-\nmation", "", "Total 199"))
    assert document.text == "Invoice 7\nfor infor-\nmation\n\nTotal 199"
    assert document.find_section(document.text.index("Total")).page == 3
    assert document.scans + document.illustrations == ()


@pytest.mark.parametrize(
    ("pages", "counts"), [([SCAN], (1, 0)), (["Cover", SCAN], (0, 1)), ([SCAN + "Scanned on 8 January"], (0, 1))]
)
def test_pdf_with_scanned_page_is_attached(pages, counts):
    document = Document.from_bytes(make_pdf(*pages))
    assert (len(document.scans), len(document.illustrations)) == counts


def test_pdf_form_has_its_field_values():
    assert Document.from_bytes(make_pdf("Amount:", field_value="199.00")).text.split() == ["Amount:", "199.00"]


def test_pdf_is_attached_without_the_extra(monkeypatch):
    monkeypatch.setattr(pdf, "find_spec", lambda name: None)
    assert [media.media_type for media in Document.from_bytes(make_pdf("Total")).scans] == ["application/pdf"]


def test_pdfium_is_used_by_one_thread_at_a_time(monkeypatch):
    get_textpage, open_pages, counts = pypdfium2.PdfPage.get_textpage, set(), []

    def record_concurrency(page):
        open_pages.add(id(page))
        text_page = get_textpage(page)
        counts.append(len(open_pages))
        open_pages.remove(id(page))
        return text_page

    monkeypatch.setattr(pypdfium2.PdfPage, "get_textpage", record_concurrency)
    with ThreadPoolExecutor(8) as pool:
        documents = list(pool.map(Document.from_bytes, [make_pdf(*[f"File {index}"] * 10) for index in range(16)]))
    assert max(counts) == 1
    assert [document.text.count(f"File {index}") for index, document in enumerate(documents)] == [10] * 16


def test_word_file_has_headers_tables_footnotes_and_accepted_changes():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Contract 7"
    document.sections[0].footer.paragraphs[0].text = "Confidential"
    paragraph = document.add_paragraph("Pay in ")
    for content in (
        "<w:del {}><w:r><w:delText>30</w:delText></w:r></w:del>",
        "<w:moveFrom {}><w:r><w:t>45</w:t></w:r></w:moveFrom>",
        "<w:ins {}><w:r><w:t>60</w:t></w:r></w:ins>",
        '<w:r {}><w:t xml:space="preserve"> </w:t><w:t>days</w:t><w:footnoteReference w:id="2"/></w:r>',
    ):
        paragraph._p.append(parse_xml(content.format(WORD_XMLNS)))
    table = document.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Item"
    table.cell(0, 2).text, table.cell(1, 0).text, table.cell(1, 2).text = "Price", "Lamp", "199"
    note = '<w:footnote w:id="2"><w:p><w:r><w:t>Net.</w:t></w:r></w:p></w:footnote>'
    notes = f"<w:footnotes {WORD_XMLNS}>{note}</w:footnotes>"
    part = Part(PackURI("/word/footnotes.xml"), docx.opc.constants.CONTENT_TYPE.WML_FOOTNOTES, notes.encode())
    document.part.relate_to(part, docx.opc.constants.RELATIONSHIP_TYPE.FOOTNOTES)
    assert Document.from_bytes(save_to_bytes(document)).text.split("\n\n") == [
        "Contract 7",
        "Pay in 60 days[footnote 2]\nItem |  | Price\nLamp |  | 199",
        "[footnote 2] Net.",
        "Confidential",
    ]


def test_workbook_has_its_visible_sheets():
    rows = [["id", "date", "paid", "sum"], [], [1024, datetime.date(2027, 1, 8), True, 0.1 + 0.2], ["#N/A"]]
    assert Document.from_bytes(make_workbook(Orders=rows, Hidden=[["secret"]], Empty=[])).text.splitlines() == [
        "[Sheet: Orders]",
        "id | date | paid | sum",
        "1024 | 2027-01-08 | True | 0.3",
        "#N/A |  |  | ",
    ]


def test_email_has_decoded_headers_body_and_attachments():
    inner = make_email("Forwarded text", {"terms.docx": make_word_file("Net 60")})
    message = make_email("包裹没有送到", {"a.pdf": make_pdf("Cover", "Total 199"), "photo.png": PNG}, "投诉")
    message.add_attachment(inner)
    message.add_attachment("Zoë", charset="latin-1", filename="name.txt")
    document = read_email(message)
    assert document.text.startswith("From: customer@example.com\nSubject: 投诉\n\n包裹没有送到\n\n[Attachment: a.pdf]")
    sections = [document.find_section(document.text.index(text)) for text in ("199", "Forwarded", "Net 60", "Zoë")]
    assert [(section.attachment, section.page) for section in sections] == [
        *(("a.pdf", 2), (None, None), ("terms.docx", None), ("name.txt", None))
    ]
    assert [media.name for media in document.scans] == ["photo.png"]


@pytest.mark.parametrize(
    ("plain", "expected"), [("Lamp costs 199 in total", "Lamp costs 199 in total"), ("HTML", "R&D\nLamp | 199")]
)
def test_email_has_one_form_of_its_body(plain, expected):
    message = make_email(plain)
    message.add_alternative("<style>p {}</style><p>R&amp;D</p><tr><td>Lamp</td><td>199</td></tr>", subtype="html")
    message.get_body(("html",)).add_related(PNG, "image", "png", cid="<logo>")
    document = read_email(message)
    assert (document.text.partition("\n\n")[2], len(document.scans), len(document.illustrations)) == (expected, 0, 1)


def test_email_without_a_name_is_detected_by_its_mime_header():
    assert Document.from_bytes(make_email("Never came").as_bytes(), "stdin").text.endswith("Never came")


def test_unreadable_attachment_is_reported(caplog):
    document = read_email(make_email("See the file", {"broken.pdf": b"%PDF-1.7"}))
    assert document.text.endswith("See the file\n\n[Attachment: broken.pdf]\n\n[It could not be read.]")
    assert "broken.pdf" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", b"%PDF-1.7", "cannot be read as a PDF"),
        ("a.docx", b"PK\x03\x04", "may be damaged"),
        ("a.doc", b"\xd0\xcf\x11\xe0", "Save it as .docx"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "password"),
        ("a.eml", b"Content-Type: text/plain; charset=x\n\na", "charset, 'x'"),
        ("a.eml", b"Content-Type: multipart/mixed\n\na", "boundary"),
        pytest.param("a.eml", b"Subject: " + b"a " * 40000, "longer than 65,536", id="long_header"),
        ("a.txt", b" \n", "empty"),
    ],
)
def test_unreadable_file_names_the_cause(name, data, cause):
    with pytest.raises(DocumentError, match=f"{name}: .*{cause}"):
        Document.from_bytes(data, name)


@pytest.fixture(scope="module")
def large_word_file():
    """A file that expands to 20 MB."""
    padding = b"<w:p/>".ljust(2**20) * 20
    return replace_in_archive(make_word_file("a"), "word/document.xml", b"<w:body>", b"<w:body>" + padding)


def test_attachments_share_the_size_limit(large_word_file):
    assert read_email(make_email("a", {"1.docx": large_word_file})).text.endswith("a")
    with pytest.raises(DocumentError, match=r"2\.docx.*expands to more than 32 MB"):
        read_email(make_email("a", {"1.docx": large_word_file, "2.docx": large_word_file}))


@pytest.mark.parametrize(("declared_size", "cause"), [(2**30, "expands to more than 32 MB"), (100, "damaged")])
def test_archive_is_read_only_up_to_its_declared_size(large_word_file, declared_size, cause):
    data = bytearray(large_word_file)
    struct.pack_into("<I", data, data.rindex(b"word/document.xml") - 22, declared_size)
    with pytest.raises(DocumentError, match=cause):
        Document.from_bytes(bytes(data))


def test_sheet_with_outlying_cell_is_rejected():
    data = replace_in_archive(make_workbook(A=[["a"], ["b"]]), SHEET, b'r="A2"', b'r="ZZ9000"')
    with pytest.raises(DocumentError, match="row 9,000 and column 702"):
        Document.from_bytes(data)


def test_shared_string_counts_once_for_each_cell():
    def make_shared_string_workbook(cell_count):
        cells = b'<row><c t="s"><v>0</v></c></row>' * cell_count
        file = io.BytesIO(replace_in_archive(make_workbook(A=[]), SHEET, b"<sheetData>", b"<sheetData>" + cells))
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 32000}</t></si></sst>")
        return file.getvalue()

    assert list(iterate_sheets(make_shared_string_workbook(2), SizeBudget())) == [("A", [["a" * 32000]] * 2)]
    with pytest.raises(DocumentError, match="expands to more than 32 MB"):
        list(iterate_sheets(make_shared_string_workbook(1200), SizeBudget()))


def make_ods(row_attributes=""):
    cell = '<table:table-cell office:value-type="string"><text:p>Lamp</text:p></table:table-cell>'
    empty_cells = '<table:table-cell table:number-columns-repeated="1024"/>'
    padding = f'<table:table-row table:number-rows-repeated="1048000">{empty_cells}</table:table-row>'
    table = (
        f'<table:table table:name="A"><table:table-row {row_attributes}>{cell}</table:table-row>{padding}</table:table>'
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{table}</office:spreadsheet>")
    return file.getvalue()


def test_ods_repetition_counts_only_for_cells_with_values():
    assert Document.from_bytes(make_ods()).text == "[Sheet: A]\nLamp"
    with pytest.raises(DocumentError, match="row 9,000,000"):
        Document.from_bytes(make_ods('table:number-rows-repeated="9000000"'))


@pytest.mark.parametrize(
    ("properties", "content", "expected"),
    [
        ('<w:vertAlign w:val="superscript"/>', "<w:t>2</w:t>", "199²"),
        ('<w:vertAlign w:val="subscript"/>', "<w:t>2</w:t>", "199₂"),
        ('<w:vertAlign w:val="superscript"/>', '<w:footnoteReference w:id="2"/>', "199[footnote 2]"),
        ("<w:strike/>", "<w:t>299</w:t>", "199~~299~~"),
        ("<w:vanish/>", "<w:t>5</w:t>", "199"),
        ('<w:vanish w:val="0"/><w:strike w:val="false"/>', "<w:t>5</w:t>", "1995"),
        ("", '<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>', "199☒"),
        ("", '<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>', "199☐"),
        ("", '<w:checkBox><w:default w:val="1"/></w:checkBox>', "199☒"),
        ("", '<w:ddList><w:result w:val="1"/><w:listEntry w:val="A"/><w:listEntry w:val="B"/></w:ddList>', "199B"),
        ("", "<w:ddList/>", "199"),
    ],
)
def test_word_text_reflects_formatting_and_form_fields(properties, content, expected):
    if not properties:
        content = f'<w:fldChar w:fldCharType="begin"><w:ffData>{content}</w:ffData></w:fldChar>'
    document = docx.Document()
    document.add_paragraph("199")._p.append(parse_xml(f"<w:r {WORD_XMLNS}><w:rPr>{properties}</w:rPr>{content}</w:r>"))
    assert Document.from_bytes(save_to_bytes(document)).text == expected


def test_html_mail_does_not_join_formatted_numbers():
    data = b"Content-Type: text/html\n\n<s>29</s>19<sup><b>99</b></sup> 5 H<sub>2</sub>O<sup>1<p>7"
    assert Document.from_bytes(data, "a.eml").text == "~~29~~19⁹⁹ 5 H₂O¹\n7"


@pytest.mark.parametrize(
    ("charset", "encoding", "text"),
    [("GB2312", "gbk", "镕"), ("iso-8859-1", "cp1252", "€5"), ("shift_jis", "cp932", "①"), ("us-ascii", "utf-8", "é")],
)
def test_email_is_decoded_with_the_superset_of_its_charset(charset, encoding, text):
    body = text.encode(encoding)
    headers = f"Subject: =?{charset}?B?{base64.b64encode(body).decode()}?=\nContent-Type: text/plain; charset={charset}"
    assert Document.from_bytes(f"{headers}\n\n".encode() + body, "a.eml").text == f"Subject: {text}\n\n{text}"


@pytest.mark.parametrize("prefix", [b"\r\n", b"\xef\xbb\xbf"])
def test_pdf_may_start_with_whitespace_or_a_byte_order_mark(prefix):
    assert Document.from_bytes(prefix + make_pdf("Total 199"), "a.pdf").text == "Total 199"
