"""Moves the parameter entries of a Google, NumPy, Sphinx or Epydoc docstring into the schema, and keeps the rest."""

import re
from collections.abc import Collection
from textwrap import dedent

_SECTION_TITLE = re.compile(r"(?:(?:keyword|other) )?(?:args|arguments|params|parameters)|kwargs", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_ENTRY_PATTERNS = frozendict(
    google=re.compile(r"(?:[-*] )?`?(?P<names>\w+)`?\s*(?:\(.*?\))?\s*[:：](?P<text>.*)"),
    numpy=re.compile(r"(?P<names>\w+(?:, ?\w+)*)(?:\s*:(?P<type>.*))?(?P<text>)"),
    sphinx=re.compile(
        r"[:@](?:param|parameter|arg|argument|key|keyword|kwarg|(?P<is_type>type)) "
        r"(?:[^:]* )?(?P<names>\w+):(?P<text>.*)"
    ),
)


def split_docstring(docstring: str, parameter_names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return `docstring` without the entries for `parameter_names`, and the text of those entries by name.

    Every other line stays in the description, so nothing that the developer wrote for the model is lost.
    """
    if "\n" not in docstring:
        return docstring, {}
    lines = docstring.splitlines()
    kept: list[str] = []
    descriptions: dict[str, str] = {}
    style, heading, section_indent, index = "sphinx", [], 0, 0
    while index < len(lines):
        line = lines[index].strip()
        is_underlined = index + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[index + 1].strip()))
        if (is_underlined or line.endswith(":")) and _SECTION_TITLE.fullmatch(line.removesuffix(":")):
            # The heading is written only if a line of its section stays in the description.
            style, section_indent = "numpy" if is_underlined else "google", _get_indent(lines[index])
            heading = lines[index : index + 1 + is_underlined]
            index += len(heading)
            continue
        entry = None if is_underlined else _ENTRY_PATTERNS[style].fullmatch(line)
        names = entry["names"].replace(" ", "").split(",") if entry else []
        if entry and all(name in parameter_names for name in names):
            end = _find_block_end(lines, index)
            text = f"{entry['text']}\n{dedent('\n'.join(lines[index + 1 : end]))}".strip()
            if style == "numpy":  # "name: text" under a NumPy heading
                text = text or (entry["type"] or "").strip()
            if not entry.groupdict().get("is_type"):
                descriptions |= {name: f"{descriptions.get(name, '')} {text}".strip() for name in names}
            index = end
            continue
        ends_section = line.endswith(":") if style == "numpy" else bool(line)
        if is_underlined or (ends_section and _get_indent(lines[index]) <= section_indent):
            style, heading = "sphinx", []
        if line:
            kept += heading
            heading = []
        kept.append(lines[index])
        index += 1
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip(), descriptions


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _find_block_end(lines: list[str], start: int) -> int:
    """Return the index after the last line that continues `lines[start]` with a deeper indent."""
    end = start + 1
    for index in range(start + 1, len(lines)):
        if lines[index].strip():
            if _get_indent(lines[index]) <= _get_indent(lines[start]):
                break
            end = index + 1
    return end
