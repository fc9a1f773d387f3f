"""Reasoning blocks: their content is neither a call nor part of the answer."""

import re

_TAG_NAME = (
    r"(?:\w{1,9}[:_|])?(?:think(?:ing|_fast|_faster)?|thought|reasoning|scratch_?pad|inner_monologue)(?::\w{1,16})?"
)
# Special tokens such as <|START_THINKING|>, <|begin_of_thought|> and <|think:end|>, matched by the words in them.
_TOKEN = r"<\|(?=[\w:]{0,24}(?:think|thought|reason))(?:[a-z]{1,12}[_:]){0,3}(?:%s)(?![a-z])[\w:]{0,24}\|>"
_OPENING_TOKEN, _CLOSING_TOKEN = _TOKEN % "start|begin", _TOKEN % "end"
_APERTUS_OPENER = "<|inner_prefix|>"
_MUSE_OPENER = "to=self<|message|>"

# Each literal opener, in lower case, with the pattern that closes its block.
_CLOSERS = frozendict(
    {
        "[think]": r"\[/THINK\]",  # Mistral
        "[unused16]": r"\[unused17\]",  # Pangu
        "◁think▷": "◁/think▷",  # Kimi-VL
        "<|open|>think<|sep|>": r"<\|close\|>think<\|sep\|>|(?=<\|open\|>response<\|sep\|>)",  # Kimi K3
        _APERTUS_OPENER: r"<\|inner_suffix\|>",
        "<|channel>thought": r"<channel\|>",  # Gemma 4
        "<|channel|>analysis<|message|>": r"<\|end\|>|(?=<\|(?:start|channel)\|>)",  # harmony
        "<|content_thinking|>": r"<\|end_message\|>",  # Inkling
        _MUSE_OPENER: r"<\|eom\|>",
    }
)
# Openers that are plain words. They count only at the start of a reply.
_TEXT_CLOSERS = frozendict(
    {
        "analysis": "assistantfinal|(?=assistantcommentary)",  # harmony, when a server strips its special tokens
        "Here is my thought process:": "Here(?: is|'s) my response:",  # Granite 3.2
        "Here's my thought process:": "Here(?: is|'s) my response:",
    }
)

# A lower-case "[think]" is only a word in brackets.
_MARKUP_OPENER = rf"(?!\[t)(?ai:<{_TAG_NAME}>|{_OPENING_TOKEN}|{'|'.join(map(re.escape, _CLOSERS))})"
REASONING_OPENER = "|".join(
    [
        _MARKUP_OPENER,
        r"\Aanalysis(?=(?:We|The|User|Need|I) )",
        *(rf"\A{opener}(?=(?s:.*?)(?:{closer}))" for opener, closer in _TEXT_CLOSERS.items()),
    ]
)

# Many chat templates open the block in the prompt, so that the reply holds only its closer.
REASONING_CLOSER = (
    rf"</{_TAG_NAME}>|(?ai:{_CLOSING_TOKEN})|\[/THINK\]|\[unused17\]|◁/think▷|<channel\|>|<\|inner_suffix\|>"
    r"|<\|close\|>think<\|sep\|>|\[BEGIN FINAL RESPONSE\]"
)

# Tokens that only delimit the messages of a turn, in Kimi K3, Inkling, Muse, Command and Apriel.
_FRAME_TOKENS = (
    *("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>", "<|end_of_msg|>"),
    *("<|message_model|>", "<|content_text|>", "<|end_message|>", "<|content_model_end_sampling|>"),
    *("<|start|>assistant", "to=user<|message|>", "<|eot|>", "<|assistant_end|>"),
    *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "[END FINAL RESPONSE]"),
)
MESSAGE_FRAME = "|".join(map(re.escape, _FRAME_TOKENS))

_MAX_DELIMITER_LENGTH = 80
_APERTUS_CALLS = re.compile(r"<\|tools_prefix\|>\s*+\[(?s:.*)\](?:<\|tools_suffix\|>)?(?:<\|assistant_end\|>)?\s*+")
_LEADING_FRAMES = re.compile(rf"(?:\s++|{MESSAGE_FRAME})*+")
_TRAILING_FRAMES = re.compile(rf"(?:{MESSAGE_FRAME})(?:\s++|{MESSAGE_FRAME}|<\|end\|>)*+\Z")


def find_block_end(text: str, opener: re.Match[str]) -> int | None:
    """Return the offset at which the block that `opener` starts ends, or None if it is not closed."""
    if closer := _compile_closer(opener[0]).search(text, opener.end()):
        return closer.end()
    # Apertus calls tools without closing the block, and then ends its turn. Earlier call markup is only a draft.
    start = text.rfind("<|tools_prefix|>", opener.end()) if opener[0] == _APERTUS_OPENER else -1
    return start if start >= 0 and _APERTUS_CALLS.fullmatch(text, start) else None


def strip_frames(text: str) -> str:
    """Remove the message delimiters from both ends of `text`."""
    leading = _LEADING_FRAMES.match(text)
    trailing = _TRAILING_FRAMES.search(text, max(0, len(text) - 200))
    if leading and (trailing or leading[0].strip()):
        return text[leading.end() : trailing.start() if trailing else None].rstrip()
    return text


def _compile_closer(opener: str) -> re.Pattern[str]:
    if pattern := _TEXT_CLOSERS.get(opener) or _CLOSERS.get(opener.lower()):
        return re.compile(pattern, re.IGNORECASE)
    if opener.startswith("<|"):
        return re.compile(_CLOSING_TOKEN, re.IGNORECASE | re.ASCII)
    # K2 Horizon names its tag for the reasoning effort, and may close it with the tag of another effort.
    name = r"ifm\|think\w{0,7}" if opener.startswith("<ifm|") else re.escape(opener[1:-1])
    return re.compile(f"</{name}>", re.IGNORECASE)


class ReasoningFilter:
    """Removes the reasoning blocks, message delimiters and whitespace at the start of streamed text.

    A block that the prompt opened cannot be recognised before its closer arrives, so its text passes through.
    """

    def __init__(self) -> None:
        self._buffer = ""
        self._closer: re.Pattern[str] | None = None
        self._has_started = False

    def feed(self, text: str) -> str:
        """Add the next chunk of a reply.

        Args:
            text: The chunk. It may end in the middle of a delimiter.

        Returns:
            The text that is now known to be visible, which may be empty.
        """
        if self._has_started:
            return text
        text, offset = self._buffer + text, 0
        while True:
            if self._closer:
                if not (closer := self._closer.search(text, offset)):
                    self._buffer = text[max(offset, len(text) - _MAX_DELIMITER_LENGTH) :]
                    return ""
                offset, self._closer = closer.end(), None
            if not (prefix := _STREAM_PREFIX.match(text, offset)):
                break
            offset = prefix.end()
            self._closer = _compile_closer(prefix["opener"]) if prefix["opener"] else None
        self._buffer = text[offset:]
        self._has_started = not _is_partial_delimiter(self._buffer)
        return self._buffer if self._has_started else ""


_HARMONY_FINAL = "<|channel|>final<|message|>"
_STREAM_PREFIX = re.compile(
    rf"\s++|{MESSAGE_FRAME}|{re.escape(_HARMONY_FINAL)}|{REASONING_CLOSER}|(?P<opener>{_MARKUP_OPENER})"
)
_INCOMPLETE_TAG = re.compile(r"<[\w:|/]*+")


def _is_partial_delimiter(text: str) -> bool:
    if len(text) > _MAX_DELIMITER_LENGTH:
        return False
    delimiters = (*_CLOSERS, *_FRAME_TOKENS, _HARMONY_FINAL)
    return bool(_INCOMPLETE_TAG.fullmatch(text)) or any(item.lower().startswith(text.lower()) for item in delimiters)
