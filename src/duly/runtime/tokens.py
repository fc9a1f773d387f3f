"""String matching for grounding: the forms of addresses, the comparison key of a value, and whole-token search."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import NamedTuple

BLOCK_LENGTH = 1024

# Scripts that put no space between a word and its neighbours: Thai, Han, kana and Hangul.
_UNSPACED = (
    "\u0e00-\u0e7f\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_WORD = rf"[^\W{_UNSPACED}]"
_SPACES = " \u00a0\u2009\u202f"
_WITHOUT_SPACES = str.maketrans("", "", _SPACES)
_EMAIL = r"""[^\s@<>(),;:"]{1,256}@[^\s@<>(),;:"/.]{1,256}(?:\.[^\s@<>(),;:"/.]{1,256})+\.?"""
_URL_START = r"(?:[a-z][a-z0-9+.-]{1,30}://|www\.)"


class _Patterns:
    """Compiled on first use, since a character class of this size takes milliseconds."""

    def __init__(self) -> None:
        self.index_term = re.compile(rf"{_WORD}++(?:[-./+]{_WORD}++)*+|[{_UNSPACED}]")  # a token never splits one
        self.unspaced_character = re.compile(f"[{_UNSPACED}]")
        self.term_rest = re.compile(f"(?:[-./+]?{_WORD})*+")
        self.mailbox = re.compile(  # RFC 5322 allows a comment in parentheses after the address
            rf"""(?:(?:"[^"]*"\s*|[^<>,;@"]*)<({_EMAIL})>|(?:mailto:)?({_EMAIL}))(?: ?\([^()@]*\))?"""
        )
        self.url = re.compile(rf"{_URL_START}\S+")
        self.url_in_text = re.compile(
            rf"""(?:(?:https?|ftp)://|(?<![a-z0-9@./-])www\.)[^\s<>"`\u3000-\u303f\uff00-\uffef]"""
            rf"""(?:(?<=[/=.#])[{_UNSPACED}]+|(?!\]\()[^\s<>"`\u3000-\u303f\uff00-\uffef{_UNSPACED}])*"""
        )
        self.iban = re.compile(r"[a-z]{2}[0-9]{2}[a-z0-9]{11,30}")
        self.spaced_iban = re.compile(
            rf"(?<![a-z0-9_])(?=([a-z]{{2}}[{_SPACES}]?[0-9]{{2}}(?:[{_SPACES}]{{0,2}}[a-z0-9]){{11,31}}))"
        )
        self.iban_group = re.compile("[a-z0-9]+")
        self.decimal = re.compile(r"-?[0-9]+\.[0-9]+")
        self.formatted_number = re.compile(r"(?<![0-9.,])[0-9]+(?:(?:,[0-9]{3})+(?:\.[0-9]+)?|\.[0-9]+)")
        # What continues a token to its right. The text to its left is reversed and matched in the same way.
        self.continuation = re.compile(rf"(?!\.\.\.|--)[-.@/\\+]{{0,3}}{_WORD}")
        self.url_continuation = re.compile(rf"(?!\.\.\.)[-.@/\\+?#&=%~:]{{0,8}}{_WORD}|/[{_UNSPACED}]")
        self.digit_continuation = re.compile(r"[,:][0-9]")


_get_patterns = cache(_Patterns)


def fold_case(text: str) -> str:
    """Return `text` in lower case, with every character at its original index."""
    return text.lower() if text.isascii() else text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")


def compute_key(value: str | float | Decimal) -> str:
    """Return the string by which `value` is compared: equal for each spelling of an IBAN, a number or a URL's root."""
    if type(value) is not str:
        value = str(value) if isinstance(value, int) else _format_number(Decimal(str(value)))
    key = fold_case(value.strip())
    if key[-1:] == "0" and "." in key and _get_patterns().decimal.fullmatch(key):
        return key.rstrip("0").removesuffix(".")
    if key[-1:] == "/" and "://" in key:
        return key[:-1]
    if 15 < len(key) < 70 and key[2:5].strip()[:2].isdigit() and _is_iban(key):
        return key.translate(_WITHOUT_SPACES)
    return key


def _format_number(number: Decimal) -> str:
    return f"{number:f}" if number.is_finite() and abs(number.adjusted()) < 100 else str(number)


def _is_iban(folded: str) -> bool:
    """The checksum is not required of the usual spellings, since an invented IBAN rarely has the right one."""
    compact = folded.translate(_WITHOUT_SPACES)
    if not _get_patterns().iban.fullmatch(compact):
        return False
    if len(compact) == 32 and not compact.strip("0123456789abcdef"):  # a UUID or an MD5 digest
        return False
    is_usual_spelling = all(len(group) == 4 for group in folded.split()[:-1])
    digit_count = sum(map(str.isdigit, compact))
    return (is_usual_spelling and digit_count >= 6) or digit_count >= 12 or _has_iban_checksum(compact)


def _has_iban_checksum(compact: str) -> bool:
    return int("".join(str(int(character, 36)) for character in compact[4:] + compact[:4])) % 97 == 1


def list_addresses(text: str) -> list[str]:
    """Return `text` if it is as a whole a URL or an IBAN, or each e-mail address if it is a list of mailboxes."""
    patterns, text = _get_patterns(), text.strip()
    folded = fold_case(text)
    if patterns.url.fullmatch(folded) or (len(folded) < 70 and _is_iban(folded)):
        return [text]
    if "@" not in text:
        return []
    addresses, position = [], 0
    while match := patterns.mailbox.match(folded, position):
        addresses.append(text[slice(*match.span(match.lastindex or 0))])
        position = match.end()
        while folded[position : position + 1] in (",", ";", " ", "\n"):
            position += 1
    # No top-level domain is a number, so lodash@4.17.21 is a package's version.
    return [each for each in addresses if not each.rpartition(".")[2].isdigit()] if position == len(text) else []


def iter_urls(text: str) -> Iterator[str]:
    """Yield the web URLs inside `text`, without the punctuation of the sentence around them."""
    for match in _get_patterns().url_in_text.finditer(fold_case(text)):
        url = text[match.start() : match.end()]
        stripped = url.rstrip(".,;:!?'*_)]}\u2019\u201d")
        has_open_parenthesis = stripped.count("(") > stripped.count(")") and url[len(stripped) :].startswith(")")
        yield stripped + ")" * has_open_parenthesis


def _is_whole_token(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is not part of a longer word, number, path or address."""
    patterns, token = _get_patterns(), text[start:end]
    continuation = patterns.url_continuation if "://" in token or token.startswith("www.") else patterns.continuation
    before, after = text[max(0, start - 10) : start][::-1], text[end : end + 10]
    if "@" in token and before[:1] == "'":  # as in o'brien@example.com
        before = "." + before[1:]
    if after[:1] == "@" and token[-1].isdigit() and continuation is patterns.continuation:
        after = ""  # an id such as mia_li_3668 is often given as the local part of an e-mail address
    for edge, neighbor, pattern in ((token[0], before, patterns.continuation), (token[-1], after, continuation)):
        if not patterns.unspaced_character.match(edge) and pattern.match(neighbor):
            return False
        if edge.isdigit() and patterns.digit_continuation.match(neighbor):
            return False
    return True


def _iter_respelled_tokens(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the key and the span of each IBAN and number in `text` that is not spelled as its key is."""
    patterns = _get_patterns()
    for match in patterns.formatted_number.finditer(text):
        if (key := compute_key(match[0].replace(",", ""))) != match[0] and _is_whole_token(text, *match.span()):
            yield key, *match.span()
    for match in patterns.spaced_iban.finditer(text):
        # The words after an IBAN look like more of its groups, so it may end at any of them.
        groups, compact = list(patterns.iban_group.finditer(text, *match.span(1))), ""
        for index, group in enumerate(groups):
            compact += group[0]
            if not index or not patterns.iban.fullmatch(compact):
                continue
            is_prefix = index + 1 < len(groups) and groups[index + 1][0].isdigit() and len(group[0]) == 4
            if (not is_prefix or _has_iban_checksum(compact)) and _is_whole_token(text, match.start(), group.end()):
                yield compact, match.start(), group.end()


class Occurrence[T](NamedTuple):
    """A token at `text[start:end]`. `label` is what the text was added with."""

    label: T
    text: str
    start: int
    end: int


class TokenIndex[T]:
    """Finds whole tokens in texts. A text is indexed once, by the first search after it was added.

    The index maps each term to the blocks of text that have it, and a search reads only the blocks of its rarest term.
    """

    def __init__(self) -> None:
        self._unindexed: list[tuple[T, str]] = []
        self._blocks: list[tuple[T, str, str, int, int]] = []
        self._blocks_by_term: defaultdict[str, list[int]] = defaultdict(list)
        self._respelled: defaultdict[str, list[Occurrence[T]]] = defaultdict(list)

    def add_text(self, label: T, text: str) -> None:
        self._unindexed.append((label, text))

    def contains(self, key: str) -> bool:
        return next(self.iter_occurrences(key), None) is not None

    def iter_occurrences(self, key: str) -> Iterator[Occurrence[T]]:
        """Yield where `key`, a non-empty result of `compute_key`, occurs as a whole token."""
        for label, text in self._unindexed:
            self._index_text(label, text)
        self._unindexed.clear()
        yield from self._respelled.get(key, ())
        postings = [self._blocks_by_term.get(term, ()) for term in _get_patterns().index_term.findall(key)]
        for block_index in min(postings, key=len, default=range(len(self._blocks))):
            label, text, folded, block_start, block_end = self._blocks[block_index]
            start = folded.find(key, max(0, block_start - len(key)), block_end + len(key))
            while start >= 0:
                if _is_whole_token(folded, start, start + len(key)):
                    yield Occurrence(label, text, start, start + len(key))
                start = folded.find(key, start + 1, block_end + len(key))

    def _index_text(self, label: T, text: str) -> None:
        patterns, folded, start = _get_patterns(), fold_case(text), 0
        while start < len(folded):
            term_rest = patterns.term_rest.match(folded, min(start + BLOCK_LENGTH, len(folded)))
            end, block_index = term_rest.end() if term_rest else len(folded), len(self._blocks)
            for term in set(patterns.index_term.findall(folded, start, end)):
                self._blocks_by_term[term].append(block_index)
            self._blocks.append((label, text, folded, start, end))
            start = end
        for key, start, end in _iter_respelled_tokens(folded):
            self._respelled[key].append(Occurrence(label, text, start, end))
