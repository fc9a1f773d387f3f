"""Reads files as text: e-mail, Word files, workbooks, PDFs and plain text. Each format's library loads on first use."""

from duly.documents.content import DocumentError
from duly.documents.document import Document

__all__ = ["Document", "DocumentError"]
