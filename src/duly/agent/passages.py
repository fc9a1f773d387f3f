"""Finding a passage in a text, whatever its line breaks, hyphenation and Unicode composition."""

import re
import unicodedata
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

# The scripts that have no spaces between words, where a line break stands for nothing: Thai, Lao, Burmese, Khmer,
# Chinese and Japanese, with their punctuation.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f"
UNSPACED += "\U00020000-\U0003ffff"
REPLACED_SPAN = re.compile(
    rf"""(?=[-\s\xad\u200b\ufb00-\ufb06\u2f00-\u2fd5])(?:
        (?P<removed> (?<=[{UNSPACED}])\s++ | \s++(?=[{UNSPACED}]) | (?<=[^\W\d])-\s*+(?=[^\W\d]) | \xad\s*+ | \u200b )
      | (?P<space> \s{{2,}}+ | [^\S ] )
      | [\ufb00-\ufb06\u2f00-\u2fd5]  # ligatures, and the radicals that PDFs have in place of Chinese characters
    )""",
    re.VERBOSE,
)
QUOTATION_MARKS = (("‘", "'"), ("’", "'"), ("“", '"'), ("”", '"'))
NEARBY_LENGTH = 4000  # in characters

type Replacement = tuple[int, int, str]  # the start and end of a span, and its new text


class EditedText:
    """A `text` made by replacing spans of another, with the mapping of its offsets back to that one."""

    def __init__(self, original: str, replacements: Iterable[Replacement]) -> None:
        # Each piece is alternately unchanged text and a replacement. These are their starts in the two texts.
        self._starts, self._original_starts = array("q", [0]), array("q", [0])
        pieces = []
        for start, end, replacement in replacements:
            pieces += [unchanged := original[self._original_starts[-1] : start], replacement]
            new_start = self._starts[-1] + len(unchanged)
            self._starts.extend((new_start, new_start + len(replacement)))
            self._original_starts.extend((start, end))
        self.text = "".join(pieces) + original[self._original_starts[-1] :]

    def get_original_span(self, start: int, end: int) -> tuple[int, int]:
        return self._map_character(start)[0], self._map_character(end - 1)[1]

    def _map_character(self, offset: int) -> tuple[int, int]:
        index = bisect_right(self._starts, offset) - 1
        if index % 2:
            return self._original_starts[index], self._original_starts[index + 1]
        original_offset = self._original_starts[index] + offset - self._starts[index]
        return original_offset, original_offset + 1


class NormalizedText:
    """The form of a text in which passages are compared."""

    def __init__(self, original: str) -> None:
        for mark, ascii_mark in QUOTATION_MARKS:
            original = original.replace(mark, ascii_mark)
        self._composed = EditedText(original, _iterate_compositions(original))
        self._edited = EditedText(self._composed.text, _iterate_replacements(self._composed.text))
        self.text = self._edited.text

    def get_original_span(self, start: int, end: int) -> tuple[int, int]:
        return self._composed.get_original_span(*self._edited.get_original_span(start, end))


def _iterate_compositions(text: str) -> Iterator[Replacement]:
    if not unicodedata.is_normalized("NFC", text):
        end = 0
        for grapheme in map(str, unicodedata.iter_graphemes(text)):
            start, end = end, end + len(grapheme)
            if not unicodedata.is_normalized("NFC", grapheme):
                yield start, end, unicodedata.normalize("NFC", grapheme)


def _iterate_replacements(text: str) -> Iterator[Replacement]:
    for match in REPLACED_SPAN.finditer(text):
        replacement = "" if match["removed"] else " " if match["space"] else unicodedata.normalize("NFKC", match[0])
        yield match.start(), match.end(), replacement


def normalize_passage(passage: str) -> str:
    return NormalizedText(passage).text.strip()


class PassageFinder:
    """Finds passages in `texts`. Of several occurrences it prefers one near the previous result.

    The values of one record are near each other, so this gives a repeated passage its own record's offsets. It also
    keeps the time linear for passages that are in the order of the text.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = [NormalizedText(text) for text in texts]
        self._index = self._offset = 0

    def find_passage(self, passage: str) -> tuple[int, int, int] | None:
        """Return the index of the text that contains `passage`, and its start and end there; None if none does.

        An occurrence that starts or ends between two digits is ignored: `199` does not occur in `21990`.
        """
        passage = normalize_passage(passage)
        if not (passage and self._texts):
            return None
        for index, start in self._search_outwards(passage):
            if start >= 0:
                self._index, self._offset = index, start
                return index, *self._texts[index].get_original_span(start, start + len(passage))
        return None

    def is_nearby(self, passage: str) -> bool:
        """Return whether `passage` occurs within `NEARBY_LENGTH` characters of the previous result."""
        start, end = max(0, self._offset - NEARBY_LENGTH), self._offset + NEARBY_LENGTH
        return self._texts[self._index].text.find(normalize_passage(passage), start, end) >= 0

    def _search_outwards(self, passage: str) -> Iterator[tuple[int, int]]:
        index, offset, text = self._index, self._offset, self._texts[self._index].text
        yield index, _find_first(text, passage, offset, offset + len(passage) + NEARBY_LENGTH)
        yield index, _find_last(text, passage, max(0, offset - NEARBY_LENGTH), offset + len(passage))
        yield index, _find_first(text, passage, offset)
        for other_index, other in enumerate(self._texts):
            yield other_index, _find_first(other.text, passage, 0)


def _find_first(text: str, passage: str, start: int, end: int | None = None) -> int:
    while (offset := text.find(passage, start, end)) >= 0 and _splits_number(text, offset, offset + len(passage)):
        start = offset + 1
    return offset


def _find_last(text: str, passage: str, start: int, end: int) -> int:
    while (offset := text.rfind(passage, start, end)) >= 0 and _splits_number(text, offset, offset + len(passage)):
        end = offset + len(passage) - 1
    return offset


def _splits_number(text: str, start: int, end: int) -> bool:
    return any(0 < offset < len(text) and text[offset - 1 : offset + 1].isdecimal() for offset in (start, end))
