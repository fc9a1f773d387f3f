"""The text of a Word file, in reading order, with tracked changes applied."""

from collections.abc import Iterator
from typing import Any

lazy from docx.oxml import parse_xml
lazy from docx.package import Package

from duly.core.media import Media, detect_media_type
from duly.documents.content import (
    STRIKETHROUGH_MARK,
    SUBSCRIPTS,
    SUPERSCRIPTS,
    ContentBuilder,
    convert_parser_errors,
    expand_archive,
)

NAMESPACE = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
# Properties, deleted and moved text, and the second copy of a text box that is stored for old versions of Word.
SKIPPED_ELEMENTS = frozenset(("pPr", "rPr", "del", "moveFrom", "Fallback"))
CHARACTER_ELEMENTS = frozendict(tab="\t", ptab="\t", br="\n", cr="\n", noBreakHyphen="-")
NOTE_ELEMENTS = ("footnote", "endnote", "comment")
VERTICAL_ALIGNMENTS = frozendict(superscript=SUPERSCRIPTS, subscript=SUBSCRIPTS)


def read_word(builder: ContentBuilder, data: bytes) -> None:
    """Add the headers, the body, the footnotes, endnotes and comments, the footers, and the images."""
    section_count = len(builder.sections)
    with convert_parser_errors("a Word file"):
        body = Package.open(expand_archive(data, builder.archive_budget)).main_document_part
        related_parts: dict[str, list[Any]] = {"body": [body]}
        for relationship in body.rels.values():
            if not relationship.is_external:
                related_parts.setdefault(relationship.reltype.rpartition("/")[2], []).append(relationship.target_part)
        for part_type in ("header", "body", "footnotes", "endnotes", "comments", "footer"):
            parts = dict.fromkeys(related_parts.get(part_type, ()))
            # python-docx's paragraphs omit insertions, content controls, text boxes and notes, so the XML is read.
            for text in dict.fromkeys(_get_text(parse_xml(part.blob)).strip() for part in parts):
                builder.add_text(text)
    image_parts = dict.fromkeys(related_parts.get("image", ()))
    images = [Media.from_bytes(part.blob) for part in image_parts if detect_media_type(part.blob)]
    (builder.illustrations if len(builder.sections) > section_count else builder.scans).extend(images)


def _get_text(parent: Any) -> str:
    return "".join(_iterate_text(parent))


def _iterate_text(parent: Any) -> Iterator[str]:
    for element in parent.iterchildren("*"):
        name = element.tag.rpartition("}")[2]
        if name == "t":
            yield _format_text(element.text or "", _read_properties(parent.find(f"{NAMESPACE}rPr")))
        elif name == "checkBox":
            properties = _read_properties(element)
            yield "☒" if _is_enabled(properties, "checked" if "checked" in properties else "default") else "☐"
        elif name == "ddList":
            yield _get_selected_entry(element)
        elif name in CHARACTER_ELEMENTS:
            yield CHARACTER_ELEMENTS[name]
        elif name in ("p", "tr"):
            yield _get_text(element).removesuffix(" | ") + "\n"
        elif name == "tc":
            yield _get_text(element).strip().replace("\n", " ") + " | " * _get_column_span(element)
        elif name.removesuffix("Reference") in NOTE_ELEMENTS:
            yield _format_note(element, name)
        elif name not in SKIPPED_ELEMENTS:
            yield from _iterate_text(element)


def _read_properties(parent: Any) -> dict[str, str]:
    """Return the `val` of each child of `parent`, which may be None. A Boolean property without one is true."""
    children = () if parent is None else parent.iterchildren("*")
    return {child.tag.rpartition("}")[2]: child.get(f"{NAMESPACE}val", "true") for child in children}


def _is_enabled(properties: dict[str, str], name: str) -> bool:
    return properties.get(name) in ("true", "on", "1")


def _format_text(text: str, properties: dict[str, str]) -> str:
    """Apply the run `properties` that change the meaning of `text`."""
    if _is_enabled(properties, "vanish"):
        return ""
    if translation := VERTICAL_ALIGNMENTS.get(properties.get("vertAlign", "")):
        text = text.translate(translation)
    if text.strip() and (_is_enabled(properties, "strike") or _is_enabled(properties, "dstrike")):
        return f"{STRIKETHROUGH_MARK}{text}{STRIKETHROUGH_MARK}"
    return text


def _get_selected_entry(drop_down: Any) -> str:
    properties = _read_properties(drop_down)
    entries = [entry.get(f"{NAMESPACE}val", "") for entry in drop_down.iterchildren(f"{NAMESPACE}listEntry")]
    index = int(properties.get("result", properties.get("default", "0")))
    return entries[index] if 0 <= index < len(entries) else ""


def _get_column_span(cell: Any) -> int:
    span = cell.find(f"{NAMESPACE}tcPr/{NAMESPACE}gridSpan")
    return 1 if span is None else min(int(span.get(f"{NAMESPACE}val")), 63)  # Word's limit on columns


def _format_note(element: Any, name: str) -> str:
    """Format a note, or a reference to one, with a label that links the two."""
    label = f"[{name.removesuffix('Reference')} {element.get(f'{NAMESPACE}id')}]"
    if name not in NOTE_ELEMENTS:
        return label
    text = _get_text(element).strip()
    return f"{label} {text}\n" if text else ""
