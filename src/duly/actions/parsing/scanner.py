"""Segments a reply into calls, reasoning and prose, and classifies it as calls, an answer or an error.

A call is distinguished from a mention of one by its position in the text, never by the meaning of the prose.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from duly.actions.parsing.calls import (
    ARGUMENT_KEYS,
    KEYWORD_ARGUMENT,
    NAME_KEYS,
    extract_calls,
    read_python_line,
    read_python_list,
)
from duly.actions.parsing.common import (
    ENVELOPE,
    NAME,
    ActionLookup,
    ParseError,
    make_cut_off_error,
    make_depth_error,
    make_proposal,
    mentions_action,
    resolve_action,
)
from duly.actions.parsing.formats import (
    BARE_ACTION,
    CALL_SEPARATOR,
    FORMATS,
    HARMONY_FRAME,
    LINE_START,
    LIST_OF_PYTHON_CALLS,
    OBSERVATION,
    ORPHAN_MARKUP,
    CallReader,
)
from duly.actions.parsing.literals import LiteralReader, encode_canonical
from duly.actions.parsing.reasoning import REASONING_CLOSER, REASONING_OPENER, find_block_end, strip_frames
from duly.actions.parsing.unrecognized import is_only_markup, is_unrecognized_call
from duly.actions.types import Action
from duly.core import Proposal

_LOOKBEHIND_LENGTH = 80
_OPENS_LINE = re.compile(r"(?:\A|\n|```\w*+|[\w|｜]>)[ \t\ufeff]*+(?:[-*•] |\d++[.)] )?[`'\"*]*+\Z")
_AFTER_COLON = re.compile(r"[:：][ \t`'\"*]*+\Z")
_AFTER_WORDS = re.compile(r"[\w=.,!。，！] ?`?\Z")
_ENDS_LINE = re.compile(r"[`'\"*;, \t]*+(?:\r?\n|\Z|(?<=```)|<[|/｜]|\#)")
_ENDS_SENTENCE = re.compile(r"[`'\"*]*+(?:[.!](?:\s|\Z)|[。！])")
_SIGNATURE = re.compile(r"[(（](?:[\w\s,.…:*]|\\_){0,300}+[)）]")
_TAG_MENTION = re.compile(r"`(?!``)|['\"”]? (?:tags?|tokens?|blocks?|markers?|markup|format)\b| ?标签")
_CALL_MARKER = re.compile(
    rf"\b(?:{'|'.join({*NAME_KEYS, *ARGUMENT_KEYS} - {'name'})})\\?[\"'”’＂]?\s*+[:：]|\w[(（]\s*+\w++\s*+="
)
_BRACKETS = re.compile(
    r"""(?P<open>[{\[(｛［（])|(?P<close>[}\])｝］）])|"(?:[^"\\\n]++|\\.)*+"?|(?<!\w)'(?:[^'\\\n]++|\\.)*+'?"""
    rf"|(?P<stop>{REASONING_CLOSER}|{REASONING_OPENER}|(?m:^)```)"
)
_AFTER_SENTENCE = re.compile(r"[.!。！][ \t`]*+\Z")
_COMMENT_START = re.compile(r"(?:\A|\n)[ \t]*+(?:(?://|\#|Thought:)[ \t]*+|(?:/\*|<!--)\s*+)\Z")
_MAX_BLOCK_LENGTH = 1000
_HEADER = r"(?:(?:if(?! __name__)|elif|while|def|async def|except|for(?= [\w, ()]+ in ))\b[^\n]*|else):"
_BLOCK_BODY = re.compile(rf"(?m)^([ \t]*+){_HEADER}[ \t\r]*+(?:\#[^\n]*+)?(?:\n(?:\1[ \t][^\n]*+|\r?(?=\n)))++\Z")
_INLINE_HEADER = re.compile(rf"(?:{_HEADER}|[\w ]++= lambda[\w, ]*+:)[ \t]*+")
_OPENING_BRACKET = re.compile(r"[{\[(｛［（]")

_READERS = frozendict({f"format{index}": entry.read for index, entry in enumerate(FORMATS.values())})
# Except for the formats, each group is dispatched to the method `Scanner._handle_<group>`.
_STARTS = frozendict(
    {
        "reasoning": REASONING_OPENER,
        "reasoning_end": REASONING_CLOSER,
        **{group: entry.opener for group, entry in zip(_READERS, FORMATS.values(), strict=True)},
        "orphan_markup": ORPHAN_MARKUP,
        "bare_action": BARE_ACTION,
        "observation": OBSERVATION,
        "fence": "`{3,}+|~{3,}+",
        "bracket": rf"""[{{｛](?=\s*+(?:["'“”‘＂#/]|\\"|[\w-]{{1,80}}+\s*+[:：]|\w{{0,80}}+\Z))"""
        rf"""|[\[［](?=\s*+(?:[{{｛\[("'“‘#/]|{NAME}[(（]|[\w.]{{0,128}}+\Z))""",
        "python": rf"(?<![\w.\\-]){NAME}(?=[(（])",
        "name_line": rf"{LINE_START}{NAME}(?=\s*+(?:```\w*+\s*+)?\{{)",
    }
)
# Rejects most positions before the long alternation is tried.
_START_PREFILTER = rf"(?=[<\[\]◁✿`~{{｛［]|assistantc|to=self|{LINE_START}|(?<![\w.\\-]){NAME}[(（\[])"
_START = re.compile(
    f"{_START_PREFILTER}(?:{'|'.join(f'(?P<{group}>{pattern})' for group, pattern in _STARTS.items())})"
)
_TO_BRACE = re.compile(r"[^{]*+")
_ASCII_TAIL = re.compile(r"(?<=[^\x00-\x7f])[A-Za-z_][!-~]*+\Z")
_MORE_MEMBERS = re.compile(r"""\s*+,\s*+(?:["'][^"'\n]{1,80}+["']\s*+:|\w{1,80}+:[^{}\n]{1,200}+\})""")
_OPERATOR = re.compile(r"[ \t]*+\*[ \t]*+\d")
_MAX_ERRORS = 1000
# After a complete call, these suffixes show that a further call was cut off.
_TRUNCATED_SUFFIX = re.compile(
    r"(?:<[/|｜]?[\w▁|｜:]{0,40}+|<function [^<>]{0,9}+|\[[A-Z_]{1,12}+|<\|channel\|>[\w ]{0,20}+|<\|start\|>\w*+ ?t?o?"
    r"|[,，]|(?<!Observation)[:：]|```[a-z]++|Action: ?[\w.-]*+|\n[a-zA-Z.]++_[\w.]*+)\Z"
)
_CALL_TAG = re.compile(r"(?<!`)<[^\s<>]{0,30}(?i:tool|call|func|invoke)")
_STANDALONE_PYTHON_CALL = re.compile(r"\[?\s*+[\w.-]++\(\s*+(?:\w++\s*+=|\))")
_TAGLESS_FORMAT = re.compile(r'\[?\s*+\{\s*+"(?:name|type|arguments|parameters|tool_calls)"|\[\s*+[\w.-]++\(')
_ENVELOPE_MARKER = re.compile(r"""\[?\s*+\{\s*+["']?action["']?\s*+:|["'](?:arguments|action_input)["']\s*+:""")


def _is_at_line_start(text: str, start: int) -> bool:
    """Return whether `start` is at the start of a line or after a colon."""
    before = text[max(0, start - _LOOKBEHIND_LENGTH) : start]
    return bool(_OPENS_LINE.search(before) or _AFTER_COLON.search(before))


def _is_commented_out(text: str, start: int) -> bool:
    """Return whether the text at `start` is in a comment or in ReAct's `Thought:` line."""
    return bool(_COMMENT_START.search(text[max(0, start - _LOOKBEHIND_LENGTH) : start]))


def _is_in_python_block(text: str, start: int) -> bool:
    """Return whether `start` is in the body of a Python statement that may run it zero or several times."""
    earliest = max(0, start - _MAX_BLOCK_LENGTH)
    line = max(earliest, text.rfind("\n", earliest, start) + 1)
    if line == start:
        return False
    has_inline_header = _INLINE_HEADER.fullmatch(text[line:start].lstrip())
    return bool(has_inline_header or (text[line] in " \t" and _BLOCK_BODY.search(text, earliest, start)))


def _is_mid_sentence(text: str, start: int) -> bool:
    return not _is_at_line_start(text, start) and not _AFTER_SENTENCE.search(
        text, max(0, start - _LOOKBEHIND_LENGTH), start
    )


def _is_separate_from_prose(text: str, start: int, end: int) -> bool:
    """Return whether a Python call is part of neither a sentence nor an expression."""
    return _is_at_line_start(text, start) and bool(_ENDS_LINE.match(text, end) or _ENDS_SENTENCE.match(text, end))


def _is_at_line_end(text: str, start: int, end: int) -> bool:
    """Return whether a call ends a line of prose, with no full stop that would make it part of the sentence."""
    return bool(_AFTER_WORDS.search(text, max(0, start - 3), start) and _ENDS_LINE.match(text, end))


def _is_signature(text: str, start: int, parenthesis: int) -> bool:
    """Return whether this is `name(city, days)` or `name(...)` in a sentence, or a function definition."""
    signature = _SIGNATURE.match(text, parenthesis)
    return text.endswith("def ", 0, start) or bool(
        signature and not _is_separate_from_prose(text, start, signature.end())
    )


def _is_tag_mention(text: str, start: int, end: int) -> bool:
    """Return whether the tag at `start` is the subject of a sentence, as in "the <tool_call> tag"."""
    return start > 0 and text[start] in "<[]◁" and bool(_TAG_MENTION.match(text, end))


def _resembles_call(text: str) -> bool:
    return bool(_CALL_MARKER.search(text))


def _find_bracket_end(text: str, start: int, stopped: int) -> int:
    """Return where the first bracket in the unparsable `text[start:stopped]` closes, or `start` if it has none."""
    if not _OPENING_BRACKET.search(text, start, stopped):
        return start
    depth = 0
    for match in _BRACKETS.finditer(text, start):
        if match.lastgroup == "stop":
            return match.start()
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
        if depth <= 0 and match.lastgroup == "close":
            return match.end()
    return len(text)


class SegmentType(Enum):
    """What a segment of a reply contains."""

    MARKUP = auto()  # a model family's own tags
    PLAIN = auto()  # JSON or Python
    MENTION = auto()  # a call that is commented out, or a Python call in a sentence or under `if`, `for` or `def`
    REASONING = auto()
    OBSERVATION = auto()


@dataclass(slots=True)
class Segment:
    """The span `text[start:end]`, with its `calls` or its `error`. `fenced` means that it is in a code fence."""

    type: SegmentType
    start: int
    end: int
    fenced: bool
    calls: list[Proposal] = field(default_factory=list)
    error: ParseError | None = None


class Scanner:
    """Splits a reply into segments in one pass. The text between segments is prose.

    An error does not end the scan, because it may turn out to be in a reasoning block or in an answer's code.
    """

    def __init__(self, text: str, find: ActionLookup) -> None:
        self.text = text
        self.find = find
        self.reader = LiteralReader(text)
        self.segments: list[Segment] = []
        self.fence = ""
        self.error_count = 0
        self.rescan_budget = len(text) + 10_000  # characters that may be read twice, which keeps the time linear

    def scan_text(self) -> list[Segment]:
        while match := _START.search(self.text, self.reader.offset):
            self.reader.offset = match.end()
            group = match.lastgroup or ""
            if group != "bracket" and _is_tag_mention(self.text, *match.span()):
                continue
            if group in _READERS:
                self._read_segment(SegmentType.MARKUP, match.start(), _READERS[group])
            else:
                getattr(self, f"_handle_{group}")(match)
        return self.segments

    def _add_segment(self, segment_type: SegmentType, start: int, result: list[Proposal] | ParseError) -> None:
        if isinstance(result, list):
            if segment_type is SegmentType.PLAIN and _is_commented_out(self.text, start):
                segment_type = SegmentType.MENTION
            self.segments.append(Segment(segment_type, start, self.reader.offset, bool(self.fence), result))
            return
        self.error_count += 1
        if self.error_count > _MAX_ERRORS:
            self.reader.offset = len(self.text)
        self.segments.append(Segment(segment_type, start, self.reader.offset, bool(self.fence), error=result))

    def _try_read(self, read_calls: CallReader) -> list[Proposal] | ParseError:
        try:
            calls = read_calls(self.reader, self.find)
            if calls and _MORE_MEMBERS.match(self.text, self.reader.offset):
                raise ParseError("The call is closed before its last arguments. Check its braces.")
            if calls and _OPERATOR.match(self.text, self.reader.offset):
                raise ParseError("The call is part of an expression. Write out each call, and nothing else.")
        except (ParseError, RecursionError) as exception:
            error = exception.with_traceback(None) if isinstance(exception, ParseError) else make_depth_error()
            error.offset = max(self.reader.offset, error.offset or 0)
            self.reader.offset = len(self.text) if error.code == "too_large" else error.offset
            return error
        return calls

    def _read_segment(self, segment_type: SegmentType, start: int, read_calls: CallReader) -> None:
        body = self.reader.offset
        result = self._try_read(read_calls)
        if isinstance(result, ParseError) and self.reader.offset < len(self.text):
            # Skip the whole malformed call, so that the content of its strings is not scanned as markup.
            self.reader.offset = max(self.reader.offset, _find_bracket_end(self.text, body, self.reader.offset))
        self._add_segment(segment_type, start, result)

    def _handle_reasoning(self, match: re.Match[str]) -> None:
        end = find_block_end(self.text, match)
        self.reader.offset = end or len(self.text)
        unclosed = ParseError("The reply ends inside a thinking block. Close it, and then answer.", "cut_off")
        self._add_segment(SegmentType.REASONING, match.start(), [] if end else unclosed)

    def _handle_reasoning_end(self, match: re.Match[str]) -> None:
        self.segments.clear()
        self._add_segment(SegmentType.REASONING, 0, [])

    def _handle_orphan_markup(self, match: re.Match[str]) -> None:
        message = f"{match[0].strip()!r} is outside any call. Send the call again, whole."
        self._add_segment(SegmentType.MARKUP, match.start(), ParseError(message, offset=match.end()))

    def _handle_bare_action(self, match: re.Match[str]) -> None:
        if resolve_action(match["bare_name"], self.find):
            self.reader.offset = match.end("bare_name")
            message = "The next line must be 'Action Input:' and a JSON object."
            self._add_segment(SegmentType.MARKUP, match.start(), ParseError(message, offset=self.reader.offset))

    def _handle_observation(self, match: re.Match[str]) -> None:
        if self.segments and self._is_certain_call(self.segments[-1]):
            message = "The reply continues as if the call had run. Stop after the call and wait for its result."
            self._add_segment(
                SegmentType.OBSERVATION, match.start(), ParseError(message, "invented_observation", match.end())
            )

    def _is_certain_call(self, segment: Segment) -> bool:
        """Return whether `segment` is certainly a call, and not code in an answer."""
        if segment.type not in (SegmentType.MARKUP, SegmentType.PLAIN):
            return False
        if "Action" in self.text[max(0, segment.start - 24) : segment.start + 12]:
            return True
        return bool(segment.calls) and (segment.type is SegmentType.MARKUP or bool(self.find(segment.calls[0].action)))

    def _handle_fence(self, match: re.Match[str]) -> None:
        if not self.fence and _is_at_line_start(self.text, match.start()):
            self.fence = match[0]
        elif match[0].startswith(self.fence):
            self.fence = ""

    def _handle_bracket(self, match: re.Match[str]) -> None:
        start = self.reader.offset = match.start()
        result = self._try_read(
            read_python_list if self.reader.consume_if_match(LIST_OF_PYTHON_CALLS) else _read_json_calls
        )
        if isinstance(result, ParseError):
            self._add_error_unless_prose(start, result)
        elif result and not self._is_inline_record(start, result):
            self._add_segment(SegmentType.PLAIN, start, result)

    def _is_inline_record(self, start: int, calls: list[Proposal]) -> bool:
        """Return whether this is only a record such as `{"name": "Ada"}` inside a sentence."""
        if any(call.arguments or self.find(call.action) for call in calls):
            return False
        return _is_mid_sentence(self.text, start) and not self._follows_separator(start)

    def _handle_name_line(self, match: re.Match[str]) -> None:
        """Read GLM-4's layout: the name on one line, and then the arguments."""

        def read_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
            reader.consume_if_match(_TO_BRACE)
            value = reader.read_container()
            named = any(isinstance(name := value.get(key), str) and resolve_action(name, find) for key in NAME_KEYS)
            return extract_calls(value, find) if named else [make_proposal(match[0], value, find)]

        if resolve_action(match[0], self.find):
            self._read_segment(SegmentType.PLAIN, match.start(), read_calls)

    def _handle_python(self, match: re.Match[str]) -> None:
        text, (start, parenthesis), action = self.text, match.span(), resolve_action(match[0], self.find)
        if not action and (tail := _ASCII_TAIL.search(match[0])):  # Chinese leaves no space before the name
            start, action = start + tail.start(), resolve_action(tail[0], self.find)
        # Prose often contains text such as f(x) and item(s).
        if not action and not KEYWORD_ARGUMENT.match(text, parenthesis + 1) and not self._follows_separator(start):
            return
        self.reader.offset = start
        result = self._try_read(read_python_line)
        if not isinstance(result, ParseError):
            self._add_call_or_mention(start, result, action)
        elif self.reader.offset == len(text) or not _is_signature(text, start, parenthesis):
            self._add_error_unless_prose(start, result)

    def _add_call_or_mention(self, start: int, calls: list[Proposal], action: Action | None) -> None:
        end = self.reader.offset
        has_only_name = len(calls) == 1 and not calls[0].arguments
        if self.text.endswith("def ", 0, start):
            return
        is_separate = _is_separate_from_prose(self.text, start, end) or (
            action and not has_only_name and _is_at_line_end(self.text, start, end)
        )
        if is_separate and not _is_in_python_block(self.text, start):
            self._add_segment(SegmentType.PLAIN, start, calls)
        elif not has_only_name or (action and not action.schema.get("required")):
            self._add_segment(SegmentType.MENTION, start, calls)

    def _follows_separator(self, start: int) -> bool:
        previous = self.segments[-1].end if self.segments else 0
        return start - previous < 80 and bool(CALL_SEPARATOR.fullmatch(self.text, previous, start))

    def _add_error_unless_prose(self, start: int, error: ParseError) -> None:
        """Record `error` for text that started like a call, unless nothing else suggests that it is one."""
        stopped = self.reader.offset
        if error.code != "too_large":
            end = max(_find_bracket_end(self.text, start, max(stopped, start + 1)), start + 1)
            self.rescan_budget -= max(0, stopped - end)
            unfinished = end == len(self.text) and error.code == "cut_off"
            span = self.text[start:end]
            if not (unfinished or self.rescan_budget < 0 or _resembles_call(span) or mentions_action(span, self.find)):
                self.reader.offset = end
                return
            self.reader.offset = max(stopped, end)
        self._add_segment(SegmentType.PLAIN, start, error)


def _read_json_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    return extract_calls(reader.read_container(), find)


class ScannedReply:
    """Classifies a reply from its segments. Each method raises `ParseError` if the reply is malformed or ambiguous."""

    def __init__(self, text: str, find: ActionLookup) -> None:
        self.text = text
        self.find = find
        self.segments = Scanner(text, find).scan_text()
        self.visible_segments = [segment for segment in self.segments if segment.type is not SegmentType.REASONING]

    def get_calls(self) -> list[Proposal]:
        """Return the calls of a reply that must contain some."""
        for segment in self.segments:
            if segment.error:
                raise segment.error
        groups = self._group_calls()
        if not groups:
            hint = (
                "Put the call on a line of its own, outside any sentence"
                if self.visible_segments
                else "Answer with a call"
            )
            raise ParseError(f"The reply makes no call. {hint}: {ENVELOPE}.", "no_call")
        if _TRUNCATED_SUFFIX.search(self.text[self.segments[-1].end :].rstrip()[-60:]):
            raise make_cut_off_error(self.text)
        called = {call.action for call in groups[0]}
        mentioned = (
            call for segment in self.visible_segments if segment.type is SegmentType.MENTION for call in segment.calls
        )
        mentions = [call for call in mentioned if call.arguments or call.action not in called]
        if len(groups) > 1 or mentions:
            first, *others = (
                [encode_canonical([call.action, call.arguments]) for call in group] for group in [*groups, mentions]
            )
            if not set(others.pop()) <= set(first) or any(group != first for group in others):
                message = "The reply has different calls with prose between them. Send the intended ones in one list."
                raise ParseError(message, "ambiguous_calls")
        return groups[0]

    def get_prompted_calls(self) -> list[Proposal]:
        """Return the calls, or none if the reply is an answer that only contains code or data."""
        if any(map(self._is_intended_call, self.visible_segments)):
            return self.get_calls()
        self.check_complete()
        if self._has_unrecognized_call():
            raise ParseError(f"The call is in an unrecognized format. Write it as {ENVELOPE}.")
        return []

    def get_stray_calls(self) -> list[Proposal]:
        """Return the calls if the reply is entirely in a model family's format, or none if it is an answer."""
        self.check_complete()
        markup = [
            segment for segment in self.visible_segments if segment.type is SegmentType.MARKUP and not segment.fenced
        ]
        if (
            self.visible_segments
            and not self.visible_segments[0].fenced
            and all(map(self._is_family_format, self.visible_segments))
            and self._has_no_prose()
        ):
            return self.get_calls()
        if any(map(self._is_declared, markup)):
            raise ParseError("A call is written out in the text, beside prose. Make it as a tool call.", "stray_call")
        if self._has_unrecognized_call():
            raise ParseError("A call is written out as text. Make it as a tool call.", "stray_call")
        return []

    def _has_unrecognized_call(self) -> bool:
        """Return whether the visible text is only a call, or ends in one whose tags have an unknown format."""
        if self._has_only_envelopes():
            return True
        text = self.get_visible_text()
        tag = _CALL_TAG.search(text)
        if tag and "```" not in text and is_unrecognized_call(text[tag.start() :], self.find):
            return True
        return is_unrecognized_call(text, self.find)

    def _has_only_envelopes(self) -> bool:
        """Return whether the reply consists of envelopes for a declared action, with only markup around them."""
        has_envelope = any(
            self._is_declared(segment)
            and segment.calls
            and _ENVELOPE_MARKER.search(self.text, segment.start, segment.end)
            for segment in self.visible_segments
        )
        return has_envelope and all(map(is_only_markup, self._get_text_between(self.segments)))

    def get_visible_text(self) -> str:
        """Return the text without reasoning blocks and message delimiters."""
        self.check_complete()
        reasoning_segments = [
            segment for segment in self.segments if segment.type is SegmentType.REASONING and not segment.fenced
        ]
        text = "".join(self._get_text_between(reasoning_segments))
        if "<|message|>" in self.text and self.text.lstrip().startswith("<|"):
            return strip_frames(HARMONY_FRAME.sub("", text).strip())
        return strip_frames(text.strip() if reasoning_segments else text)

    def check_complete(self) -> None:
        """Raise `ParseError` if the reply ends inside a reasoning block or invents a call's result."""
        for segment in self.segments:
            if (
                segment.error
                and segment.type in (SegmentType.REASONING, SegmentType.OBSERVATION)
                and not segment.fenced
            ):
                raise segment.error

    def _group_calls(self) -> list[list[Proposal]]:
        """Return the groups of consecutive calls that have no prose between them."""
        groups: list[list[Proposal]] = []
        previous = None
        for segment in self.visible_segments:
            if segment.type is SegmentType.MENTION:
                continue
            # Reasoning between two calls counts as prose: the second may be the first one's correction.
            if previous and CALL_SEPARATOR.fullmatch(self.text, previous.end, segment.start):
                if len(groups[-1]) == len(previous.calls) and self._ends_sentence(previous, segment):
                    groups.append([])
            else:
                groups.append([])
            groups[-1] += segment.calls
            previous = segment
        return groups

    def _ends_sentence(self, segment: Segment, following: Segment) -> bool:
        """Return whether a call ends a sentence such as "I could try ...", which separates it from the next line."""
        on_next_line = "\n" in self.text[segment.end : following.start]
        return segment.type is SegmentType.PLAIN and on_next_line and _is_mid_sentence(self.text, segment.start)

    def _get_text_between(self, segments: list[Segment]) -> list[str]:
        spans = [(0, 0), *((segment.start, segment.end) for segment in segments), (len(self.text), 0)]
        return [self.text[end:start] for (_, end), (start, _) in pairwise(spans)]

    def _has_no_prose(self) -> bool:
        return all(map(CALL_SEPARATOR.fullmatch, self._get_text_between(self.segments)))

    def _is_declared(self, segment: Segment) -> bool:
        if segment.calls:
            return any(self.find(call.action) for call in segment.calls)
        return mentions_action(self.text[segment.start : segment.end + 100], self.find)

    def _is_family_format(self, segment: Segment) -> bool:
        if segment.type is SegmentType.MARKUP:
            return True
        return bool(_TAGLESS_FORMAT.match(self.text, segment.start)) and self._is_declared(segment)

    def _is_intended_call(self, segment: Segment) -> bool:
        if segment.type in (SegmentType.MENTION, SegmentType.OBSERVATION):
            return False
        if self._is_declared(segment) or (segment.type is SegmentType.MARKUP and segment.calls and not segment.fenced):
            return True
        if _ENVELOPE_MARKER.search(self.text, segment.start, segment.end):
            return True
        # A reply that is only a call to an undeclared action goes to the validator. "O(1)" or a record is an answer.
        if segment is not self.visible_segments[0] or segment.fenced or not self._has_no_prose():
            return False
        if segment.type is SegmentType.MARKUP or _STANDALONE_PYTHON_CALL.match(self.text, segment.start):
            return True
        return self.text[segment.start] in "{[" and any(call.arguments for call in segment.calls)
