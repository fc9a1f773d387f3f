"""The text of a PDF, page by page."""

import re
import threading
from contextlib import closing
from importlib.util import find_spec

lazy import pypdfium2

from duly.core.media import Media
from duly.documents.content import ContentBuilder, DocumentError, convert_parser_errors

# pdfium is not thread-safe, even across documents. Its objects are also closed under the lock: the garbage collector
# would close them on any thread.
PDFIUM_LOCK = threading.Lock()
MAX_IMAGE_SHARE = 0.25  # of a page's area; above it, the text may be only a stamp or a caption
MAX_UNMAPPED_SHARE = 0.1  # of a page's characters; a font without a Unicode mapping yields its glyph numbers
UNMAPPED_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffd]")
LINE_END_HYPHEN = "\ufffe"  # pdfium's replacement for a hyphen and the line break after it


def read_pdf(builder: ContentBuilder, data: bytes, name: str) -> None:
    """Add the text of each page, and the PDF itself if it shows more than that text."""
    section_count = len(builder.sections)
    is_complete = find_spec("pypdfium2") is not None and _read_pages(builder, data)
    if len(builder.sections) == section_count:
        builder.scans.append(Media.from_bytes(data, name))
    elif not is_complete:
        builder.illustrations.append(Media.from_bytes(data, name))


def _read_pages(builder: ContentBuilder, data: bytes) -> bool:
    """Add the text of each page, and return whether that is all the content."""
    with convert_parser_errors("a PDF"), PDFIUM_LOCK, closing(_open_pdf(data)) as pdf:
        is_form = pdf.get_formtype() != pypdfium2.raw.FORMTYPE_NONE
        is_complete = not is_form  # a check box has no text
        for index in range(len(pdf)):
            if is_form:
                with closing(pdf[index]) as page:  # the values of its fields become text when it is loaded again
                    pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY)
            with closing(pdf[index]) as page:
                text = _read_page_text(page)
                is_complete = is_complete and not _has_graphic_content(page, text)
            builder.add_text(text, index + 1)
    return is_complete


def _open_pdf(data: bytes) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise DocumentError("It is protected by a password. Save a copy without one.") from None
        raise


def _read_page_text(page: pypdfium2.PdfPage) -> str:
    with closing(page.get_textpage()) as text_page:
        text = text_page.get_text_range().replace("\r\n", "\n").replace(LINE_END_HYPHEN, "-\n")
    mapped_text, unmapped_count = UNMAPPED_CHARACTER.subn("", text)
    return "" if unmapped_count > MAX_UNMAPPED_SHARE * len(text) else mapped_text.strip()


def _has_graphic_content(page: pypdfium2.PdfPage, text: str) -> bool:
    if not text:
        return next(page.get_objects(), None) is not None
    image_area = 0.0
    for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        left, bottom, right, top = image.get_bounds()
        image_area += (right - left) * (top - bottom)
    return bool(image_area > MAX_IMAGE_SHARE * page.get_width() * page.get_height())
