"""Detects a reply that is only a call to a declared action, in markup that no format reads.

Such a reply must not become the answer. Its arguments are never extracted, because that would be a guess. The test
stops at the first word of prose, so an ordinary answer costs one or two matches.
"""

import re

from duly.actions.parsing.common import ActionLookup, resolve_action
from duly.actions.types import Action

_MAX_WORDS = 200  # before the first argument
_WORD = re.compile(r"\w(?:\w|\\_|[.-](?=\w))*+")
_WORD_PARTS = re.compile(r"[A-Z]?[a-z]++|[A-Z]++")
_CALL_KEYWORDS = frozenset(
    {"call", "tool", "toolcall", "function", "func", "fn", "invoke", "action", "execute", "exec", "command", "cmd"}
)
_ARGUMENT_KEYWORDS = frozenset(
    {"arg", "args", "argument", "arguments", "param", "params", "parameter", "parameters", "input"}
)
_NEUTRAL_KEYWORDS = frozenset(
    {"name", "id", "index", "type", "key", "with", "assistant", "tools", "calls", "functions"}
)
_PROSE_PUNCTUATION = frozenset("\"'`*.,;:!?()[]{}<>-“”‘’，。：；！？（）、")
_KEY_END = re.compile(r"""\\?["'*]{0,2}+ ?[:=：＝]""")
_OPENING_BRACKET = re.compile(r"[(（]|\s{0,9}+[{｛]")
_SIGNATURE = re.compile(r"[(（](?:[^\W\d]|[.…*])[\w\s,.…:*|]*+[)）]")
_BRACKET_OR_STRING = re.compile(
    r"""(?P<open>[{(｛（])|(?P<close>[})｝）])|"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?"""
)
_DATA_KEY = re.compile(r"""<([\w-]++)>|"([\w-]++)":|^[ \t]*+([\w-]++):""", re.MULTILINE)
_LAST_ARGUMENT = re.compile(r"(?:\n[ \t*-]*+(?P<key>\w++)\**+ ?[:=][^\n]*+|[=:]\S*[^\s.])\Z")


def is_unrecognized_call(text: str, find: ActionLookup) -> bool:
    """Return whether `text` consists of markup, a declared action's name and that action's arguments."""
    action: Action | None = None
    name_end = 0
    has_keyword = False
    for count, word in enumerate(_WORD.finditer(text)):
        if action and word[0] in action.fields and _is_delimited(text, word):
            return _ends_in_arguments(text, name_end, word.start(), action, has_keyword)
        if not action and (action := _resolve_word(word[0], find)):
            name_end = word.end()
            if bracket := _OPENING_BRACKET.match(text, name_end):
                return _ends_after_bracket(text, bracket.end() - 1, find)
        elif count < _MAX_WORDS and _is_markup(text, word):
            parts = {part.lower() for part in _WORD_PARTS.findall(word[0])}
            has_keyword |= not parts.isdisjoint(_CALL_KEYWORDS)
            if (
                action
                and not parts.isdisjoint(_ARGUMENT_KEYWORDS)
                and (_is_delimited(text, word) or _is_in_tag(text, word.start()))
            ):
                return _ends_in_arguments(text, name_end, word.start(), action, has_keyword=True)
        else:  # prose, or a positional value between tags
            return bool(action and has_keyword and text[word.start() - 1] == ">" and text.rstrip().endswith(">"))
    # No argument was given. Without a keyword the name alone may be the answer, as in <b>weather</b>.
    return bool(action and has_keyword and not text.rstrip().endswith((".", "?", "!", "。")))


def _resolve_word(word: str, find: ActionLookup) -> Action | None:
    return resolve_action(word, find) or ("." in word and find(word.partition(".")[2])) or None  # tools.weather


def _is_markup(text: str, word: re.Match[str]) -> bool:
    """Return whether `word` is a keyword, an identifier, a key, part of a tag, or attached to a symbol."""
    value = word[0]
    if value.lower() in _CALL_KEYWORDS or value.lower() in _NEUTRAL_KEYWORDS or value.lower() in _ARGUMENT_KEYWORDS:
        return True
    if "_" in value or (value.isupper() and len(value) > 1) or (value.isascii() and value[-1].isdigit()):
        return True
    before, after = text[word.start() - 1 : word.start()], text[word.end() : word.end() + 1]
    if text.endswith(("```", "~~~"), 0, word.start()) or (before == "[" and after in "] ") or after == "(":
        return True
    has_symbol = any(item.strip() and item not in _PROSE_PUNCTUATION for item in (before, after))
    return has_symbol or _is_in_tag(text, word.start()) or bool(_KEY_END.match(text, word.end()))


def _is_in_tag(text: str, offset: int) -> bool:
    start = max(0, offset - 300)
    return text.rfind("<", start, offset) > text.rfind(">", start, offset)


def _is_delimited(text: str, word: re.Match[str]) -> bool:
    """Return whether `word` is followed by syntax, as a key is, and not by the rest of a sentence."""
    after = text[word.end() : word.end() + 1]
    is_option = text.endswith("--", 0, word.start())
    return is_option or after not in " .,;?!)`" or bool(_KEY_END.match(text, word.end()))


def is_only_markup(text: str) -> bool:
    """Return whether `text` has no word of prose."""
    return all(_is_markup(text, word) for word in _WORD.finditer(text))


def _ends_after_bracket(text: str, start: int, find: ActionLookup) -> bool:
    """Return whether only markup or a further call follows the arguments whose bracket opens at `start`."""
    if _SIGNATURE.match(text, start):
        return False
    depth = 0
    for match in _BRACKET_OR_STRING.finditer(text, start):
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
        if depth == 0:
            word = next(
                (
                    word
                    for word in _WORD.finditer(text, match.end())
                    if _resolve_word(word[0], find) or not _is_markup(text, word)
                ),
                None,
            )
            return not word or bool(_OPENING_BRACKET.match(text, word.end()) and text.rstrip()[-1] not in ".!?。")
    return True


def _ends_in_arguments(text: str, name_end: int, key_start: int, action: Action, has_keyword: bool) -> bool:
    """Return whether the arguments that start at `key_start` last to the end of `text`, with no prose after them."""
    text = text.rstrip()
    if not has_keyword and _is_record(text, name_end, key_start, action):
        return False
    if has_keyword and _is_in_tag(text, name_end):
        return True  # also if the markup is cut off
    if last := _LAST_ARGUMENT.search(text, max(name_end, text.rfind("\n"), len(text) - 1000)):
        return last["key"] is None or last["key"] in action.fields or text[-1] in "}])"
    if text[-1].isalnum():
        return ("\n" not in text[key_start:] and text.endswith("--", 0, key_start)) or _ends_in_markup_word(text)
    return text[-1] not in ".!?。！？"


def _ends_in_markup_word(text: str) -> bool:
    *_, word = _WORD.finditer(text, max(0, len(text) - 100))
    return _is_markup(text, word)


def _is_record(text: str, name_end: int, key_start: int, action: Action) -> bool:
    """Return whether `text` is data that happens to hold an action's name, such as a report under the key `weather`."""
    if _KEY_END.match(text, name_end) or text.startswith(">", name_end):
        keys = ("".join(groups) for groups in _DATA_KEY.findall(text, key_start - 1))
        return any(key not in action.fields for key in keys)
    is_json = text.lstrip().startswith(("{", "[{", "```json"))
    return is_json and text.find("{", name_end, key_start) < 0  # {"topic": "weather", "city": "Oslo"}
