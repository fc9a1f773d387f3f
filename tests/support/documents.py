"""Builders of PDFs, Word files, workbooks and e-mails."""

import io
import zipfile
from email.message import EmailMessage

import docx
import openpyxl

SCAN = "q 600 0 0 790 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID A EI Q"


def make_text_operators(text):
    return "BT /F1 10 Tf 12 TL 40 750 Td " + " ".join(f"({line}) Tj T*" for line in text.split("\n")) + " ET"


def make_stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def make_pdf(*pages, field_value=None):
    """Return a PDF with a page for each text. A page that starts with `SCAN` shows an image, under the rest of it."""
    resources = "/Resources << /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {'/AcroForm << /Fields [3 0 R] >>' if field_value else ''} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< /Subtype /Widget /FT /Tx /T (a) /V ({field_value}) /F 4 /Rect [90 700 290 720] /AP << /N 4 0 R >> >>",
        make_stream(f"BT /F1 10 Tf 2 5 Td ({field_value}) Tj ET", f"/Subtype /Form /BBox [0 0 200 20] {resources}"),
    ]
    for page in pages:
        text = page.removeprefix(SCAN)
        entries = f"/MediaBox [0 0 612 792] {resources} {'/Annots [3 0 R]' if field_value else ''}"
        objects.append(f"<< /Type /Page /Parent 2 0 R {entries} /Contents {len(objects) + 2} 0 R >>")
        objects.append(make_stream(f"{page.removesuffix(text)} {make_text_operators(text) if text else ''}"))
    file, offsets = io.StringIO(), []
    file.write("%PDF-1.7\n")
    for number, content in enumerate(objects, 1):
        offsets.append(f"{file.tell():010} 00000 n \n")
        file.write(f"{number} 0 obj\n{content}\nendobj\n")
    size, start = len(objects) + 1, file.tell()
    file.write(f"xref\n0 {size}\n0000000000 65535 f \n{''.join(offsets)}")
    file.write(f"trailer\n<< /Root 1 0 R /Size {size} >>\nstartxref\n{start}\n%%EOF")
    return file.getvalue().encode()


def save_to_bytes(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def make_word_file(*paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    return save_to_bytes(document)


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    return save_to_bytes(workbook)


def replace_in_archive(data, name, old, new):
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(file := io.BytesIO(), "w", 8) as edited:
        assert old in archive.read(name)
        for member in archive.namelist():
            edited.writestr(member, archive.read(member).replace(old, new) if member == name else archive.read(member))
    return file.getvalue()


def make_email(body, attachments=(), subject="Order 1024"):
    message = EmailMessage()
    message["From"], message["Subject"] = "customer@example.com", subject
    message.set_content(body, cte="base64")
    for name, data in dict(attachments).items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message
