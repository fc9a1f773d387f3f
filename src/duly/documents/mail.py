"""The text of an e-mail: its headers, its body and its attachments."""

import codecs
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from email import message_from_bytes, policy
from email.message import EmailMessage
from functools import cache
from html.parser import HTMLParser
from typing import Any, cast

from duly.core.media import Media, detect_media_type
from duly.documents.content import (
    STRIKETHROUGH_MARK,
    SUBSCRIPTS,
    SUPERSCRIPTS,
    ContentBuilder,
    DocumentError,
    SizeLimitError,
    convert_parser_errors,
)

HEADER_NAMES = ("From", "Reply-To", "To", "Cc", "Date", "Subject")
SIGNATURE_SUBTYPES = ("pkcs7-signature", "x-pkcs7-signature", "pgp-signature")
ENCRYPTED_SUBTYPES = ("encrypted", "pkcs7-mime", "x-pkcs7-mime")
MAX_HEADER_LENGTH = 65536  # the standard parser takes quadratic time
# Mail clients label text with these charsets while they use characters that only the superset has.
CHARSET_SUPERSETS = frozendict(
    {
        "us-ascii": "utf-8",
        "iso-8859-1": "cp1252",
        "gb2312": "gb18030",
        "gbk": "gb18030",
        "big5": "cp950",
        "shift_jis": "cp932",
        "euc-kr": "cp949",
    }
)
ENCODED_WORD_CHARSET = re.compile(r"(?<==\?)[\w-]++(?=\?[BbQq]\?)")
VERTICAL_ALIGNMENT_TAGS = frozendict(sup=SUPERSCRIPTS, sub=SUBSCRIPTS)
STRIKETHROUGH_TAGS = ("s", "strike", "del")
HIDDEN_TAGS = ("script", "style", "title")
LINE_TAGS = frozenset(
    ("p", "div", "br", "tr", "li", "dt", "dd", "blockquote", "pre", "hr", "h1", "h2", "h3", "h4", "h5", "h6")
)


class MailReader:
    """Adds a message to `builder`. `read_attachment` does the same for a file of any format, given its name."""

    def __init__(self, builder: ContentBuilder, read_attachment: Callable[[ContentBuilder, bytes, str], None]) -> None:
        self._builder, self._read_attachment = builder, read_attachment
        self._skipped_part_ids: set[int] = set()

    def read_message(self, data: bytes) -> None:
        if self._builder.attachment:
            self._builder.archive_budget.consume(len(data))  # it is parsed once more for each level of nesting
        parser_policy = policy.default.clone(header_factory=cache(_parse_header))  # called on every access to a header
        with convert_parser_errors("an e-mail"):
            message = message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=parser_policy)
            if message.get_content_subtype() in ENCRYPTED_SUBTYPES:
                raise DocumentError("It is encrypted, or signed in a binary form. Save a decrypted copy.")
            self._add_headers(message)
            for part in message.walk():
                if id(part) not in self._skipped_part_ids:
                    self._add_part(part)

    def _add_headers(self, message: EmailMessage) -> None:
        lines = [f"{name}: {value}".rstrip() for name in HEADER_NAMES for value in message.get_all(name, ())]
        self._builder.add_text("\n".join(lines))

    def _add_part(self, part: EmailMessage) -> None:
        content_type = part.get_content_type()
        if content_type == "multipart/alternative":
            self._skip_duplicate_body(part)
        elif content_type == "message/rfc822":
            self._builder.add_text("[Attached message]")
            self._add_headers(part.get_content())
        elif part.is_multipart() or content_type.partition("/")[2] in SIGNATURE_SUBTYPES:
            return
        elif content_type.startswith("multipart/"):
            raise DocumentError("Its parts cannot be found: the MIME boundary is missing. Save the message again.")
        elif content_type in ("text/plain", "text/html") and not (part.is_attachment() or part.get_filename()):
            self._builder.add_text(_decode_text(part))
        else:
            self._add_attachment(part)

    def _skip_duplicate_body(self, alternatives: EmailMessage) -> None:
        """Keep the plain form of a body, unless it is a stub that refers to the HTML form."""
        plain, html = alternatives.get_body(("plain",)), alternatives.get_body(("html",))
        if plain is not None and html is not None:
            is_stub = 2 * len(_decode_text(cast(EmailMessage, plain))) < len(_decode_text(cast(EmailMessage, html)))
            self._skipped_part_ids.add(id(plain if is_stub else html))

    def _add_attachment(self, part: EmailMessage) -> None:
        builder, data = self._builder, cast(bytes, part.get_payload(decode=True))
        name = part.get_filename() or part.get_content_type()
        if (detect_media_type(data) or "").startswith("image/") and not part.is_attachment():
            builder.illustrations.append(Media.from_bytes(data, name))
            return
        builder.add_text(f"[Attachment: {name}]")
        outer_name, builder.attachment = builder.attachment, name
        try:
            if part.get_content_maintype() == "text" and (
                part.get_content_charset() or part.get_content_subtype() == "html"
            ):
                builder.add_text(_decode_text(part))
            else:
                self._read_attachment(builder, data, name)
        except SizeLimitError as error:
            raise SizeLimitError(f"Attachment {name!r:.100}: {error.reason}") from None
        except DocumentError as error:
            builder.add_text("[It could not be read.]")
            logging.getLogger("duly").warning("%r: attachment %.100r is omitted: %r", builder.name, name, error.reason)
        finally:
            builder.attachment = outer_name


def _parse_header(name: str, value: str) -> Any:
    if len(value) > MAX_HEADER_LENGTH:
        raise DocumentError(f"Its header {name!r:.40} is longer than {MAX_HEADER_LENGTH:,} characters. Shorten it.")
    value = ENCODED_WORD_CHARSET.sub(lambda match: CHARSET_SUPERSETS.get(match[0].lower(), match[0]), value)
    return policy.default.header_factory(name, value)


def _decode_bytes(data: bytes, charset: str) -> str:
    for encoding in (CHARSET_SUPERSETS.get(charset, charset), charset):
        with suppress(LookupError, UnicodeDecodeError):
            return data.decode(encoding)
    raise DocumentError(f"Its text cannot be decoded with its charset, {charset!r:.40}. Save it as UTF-8.")


def _decode_text(part: EmailMessage) -> str:
    text = _decode_bytes(cast(bytes, part.get_payload(decode=True)), part.get_content_charset("utf-8"))
    if part.get_content_subtype() == "html":
        return HtmlTextParser().convert_html(text)
    return text.replace("\r\n", "\n").removeprefix("\ufeff").strip()


class HtmlTextParser(HTMLParser):
    """Converts HTML to text, with a line for each block and table row."""

    def __init__(self) -> None:
        super().__init__()
        self._chunks: list[str] = []
        self._is_hidden = False
        self._alignment_tag = ""

    def convert_html(self, html: str) -> str:
        self.feed(html)
        self.close()
        lines = (" ".join(line.split()).removesuffix(" |") for line in "".join(self._chunks).split("\n"))
        return "\n".join(line for line in lines if line.strip("| "))

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._is_hidden = tag in HIDDEN_TAGS
        if tag in VERTICAL_ALIGNMENT_TAGS or tag in LINE_TAGS:  # a new line ends a `sup` that has no end tag
            self._alignment_tag = tag
        self._chunks.append("\n" if tag in LINE_TAGS else STRIKETHROUGH_MARK if tag in STRIKETHROUGH_TAGS else "")

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False
        if tag in VERTICAL_ALIGNMENT_TAGS:
            self._alignment_tag = ""
        elif tag in STRIKETHROUGH_TAGS:
            self._chunks.append(STRIKETHROUGH_MARK)
        self._chunks.append("\n" if tag in LINE_TAGS else " | " if tag in ("td", "th") else "")

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            if translation := VERTICAL_ALIGNMENT_TAGS.get(self._alignment_tag):
                data = data.translate(translation)
            self._chunks.append(re.sub(r"\s+", " ", data))
