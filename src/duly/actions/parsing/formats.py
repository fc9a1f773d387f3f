"""The markup in which model families write calls. A format is one entry of `FORMATS`: an opener and a reader."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from duly.actions.parsing.calls import (
    PYTHON_CALL_START,
    convert_field_text,
    convert_text,
    decode_arguments,
    extract_calls,
    read_python_call,
    read_python_line,
    read_python_list,
)
from duly.actions.parsing.common import (
    ENVELOPE,
    MAX_DEPTH,
    NAME,
    ActionLookup,
    ParseError,
    make_cut_off_error,
    make_depth_error,
    make_proposal,
    resolve_action,
)
from duly.actions.parsing.literals import BLANK, LiteralReader, parse_literal, set_member
from duly.actions.parsing.reasoning import MESSAGE_FRAME
from duly.actions.schemas.nodes import SchemaNode, resolve_schema
from duly.core import Proposal

CallReader = Callable[[LiteralReader, ActionLookup], list[Proposal]]

LINE_START = r"(?<![^\n\ufeff>])"  # also after a byte-order mark, or a tag such as the end of a thinking block
LIST_OF_PYTHON_CALLS = re.compile(rf"[\[［](?={BLANK}{NAME}[(（])")
_FENCE = re.compile(r"\s*+```\w*+")
_FENCE_END = re.compile(r"\s*+```")
_NEWLINE_AT_EITHER_END = re.compile(r"\A\r?\n|\r?\n\Z")
# A template does not indent the closing tag. If a model does, the whitespace around the value is indentation too.
_INDENTED_LINE = re.compile(r"\r?\n[ \t]*+([^\r\n]*+)\r?\n[ \t]++")


def _compile_token(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+(?:{pattern})")


def _read_arguments(reader: LiteralReader) -> dict[str, Any]:
    fenced = reader.consume_if_match(_FENCE)
    if reader.peek_character() not in ("{", "｛", '"'):
        raise reader.make_unexpected_error("the arguments as a JSON object")
    arguments = decode_arguments(reader.read_container() if reader.peek_character() == "{" else reader.read_value())
    if fenced:
        reader.consume_if_match(_FENCE_END)
    return arguments


def read_plain_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    """Read calls in JSON or Python syntax, at a position where markup requires some."""
    fenced = reader.consume_if_match(_FENCE)
    next_character = reader.peek_character()
    if reader.consume_if_match(LIST_OF_PYTHON_CALLS):
        calls = read_python_list(reader, find)
    elif PYTHON_CALL_START.match(reader.text, reader.offset):
        calls = read_python_line(reader, find)
    elif next_character in ("{", "[", "｛", "［"):
        calls = extract_calls(reader.read_container(), find)
    else:
        raise reader.make_unexpected_error("a call")
    if not calls:
        raise ParseError(f"The markup does not contain a call. Write one as {ENVELOPE}.")
    if fenced:
        reader.consume_if_match(_FENCE_END)
    return calls


def make_object_reader(header: str, end: str = "") -> CallReader:
    """Return a reader for a `header` whose group is the action's name, followed by the arguments as an object.

    The call has no arguments if `end` directly follows the header.
    """
    header_pattern, end_pattern = _compile_token(header), _compile_token(end)

    def read_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
        name = reader.consume_required(header_pattern, "the action's name and its arguments")[1]
        if end and reader.consume_if_match(end_pattern):
            return [make_proposal(name, {}, find)]
        arguments = _read_arguments(reader)
        if end:
            reader.consume_if_match(end_pattern)  # optional: servers often strip it as a stop token
        return [make_proposal(name, arguments, find)]

    return read_calls


def make_tagged_reader(
    header: str, key: str, value_end: str, end: str, *, padded: bool = False, cdata: bool = False
) -> CallReader:
    """Return a reader for a `header` followed by each argument as untyped text between tags.

    Args:
        header: The pattern whose group is the action's name.
        key: An argument's opening tag. Group 1 is its name, and an optional group 2 says whether it is a string.
        value_end: An argument's closing tag.
        end: The call's closing tag.
        padded: Whether each value is on lines of its own.
        cdata: Whether a value may be a CDATA section, in which every tag is data.
    """
    header_pattern, key_pattern, end_pattern = _compile_token(header), _compile_token(key), _compile_token(end)
    any_key = re.compile(key)
    # The closing tag is data unless another argument or the end of the call follows it.
    value_end_pattern = re.compile(rf"{value_end}(?=\s*+(?:{key}|{end}))")
    cdata_end_pattern = re.compile(rf"\]\]>\s*+{value_end_pattern.pattern}")

    def read_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
        name = reader.consume_required(header_pattern, "the action's name")[1]
        if reader.peek_character() == "{":
            arguments = _read_arguments(reader)
            reader.consume_if_match(end_pattern)
            return [make_proposal(name, arguments, find)]
        action, arguments = resolve_action(name, find), {}
        while not reader.consume_if_match(end_pattern):
            opening = reader.consume_required(key_pattern, "an argument or the call's closing tag")
            is_cdata = cdata and reader.consume_if_match(_CDATA_START)
            closing = (cdata_end_pattern if is_cdata else value_end_pattern).search(reader.text, reader.offset)
            if not closing:
                raise make_cut_off_error(reader.text)
            text, field = reader.text[reader.offset : closing.start()], opening[1].strip()
            field = field.replace("&quot;", '"').replace("&amp;", "&")
            reader.offset = closing.end()
            if is_cdata:
                text = text.replace("]]><![CDATA[", "")  # XML splits a section to write "]]>"
            for inner in () if is_cdata else any_key.finditer(text):
                if not action or inner[1] in action.fields or text[inner.start() - 1 : inner.start()] in "\n>":
                    raise ParseError(f"The value of {field!r} is not closed before {inner[0]!r}. Close each value.")
            if padded:
                line = _INDENTED_LINE.fullmatch(text)
                text = line[1] if line else _NEWLINE_AT_EITHER_END.sub("", text)
            if opening.lastindex == 2:  # DSML and Kimi K3 say whether the value is a string
                set_member(arguments, field, text if opening[2] in ("true", "string") else parse_literal(text))
            else:
                set_member(arguments, field, convert_field_text(text, action, field))
        return [make_proposal(name, arguments, find)]

    return read_calls


def make_section_reader(end: str, read_item: CallReader = read_plain_calls, *, closed: bool = True) -> CallReader:
    """Return a reader for calls up to `end`. Unless `closed`, the section also ends where no call follows."""
    end_pattern = _compile_token(end)

    def read_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
        calls = _read_section_item(read_item, reader, find)
        while not reader.consume_if_match(end_pattern) and (closed or _NEXT_CALL.match(reader.text, reader.offset)):
            reader.consume_if_match(_SEPARATOR)
            calls += _read_section_item(read_item, reader, find)
        return calls

    return read_calls


def _read_section_item(default_reader: CallReader, reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    for opener, read in _SECTION_ITEMS:
        if reader.consume_if_match(opener):
            return read(reader, find)
    return default_reader(reader, find)


def make_choice_reader(*choices: tuple[str, CallReader]) -> CallReader:
    """Return a reader that uses the first choice whose pattern matches, or `read_plain_calls` if none does."""
    compiled = [(_compile_token(pattern), read) for pattern, read in choices]

    def read_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
        chosen = (read for pattern, read in compiled if pattern.match(reader.text, reader.offset))
        return next(chosen, read_plain_calls)(reader, find)

    return read_calls


def _read_apertus_calls(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    """Read a list of objects whose only key is an action's name, declared or not."""
    if reader.peek_character() != "[":
        raise reader.make_unexpected_error("a list of calls")
    items = reader.read_container()
    if items and all(isinstance(item, dict) and len(item) == 1 for item in items):
        return [make_proposal(name, decode_arguments(value), find) for item in items for name, value in item.items()]
    if calls := extract_calls(items, find):
        return calls
    raise ParseError('The list does not hold calls. Write each one as {"<name>": {...}}.')


def _read_minimax_call(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    """Read a MiniMax-M3 call, whose arguments are nested XML elements with a special token before each tag."""
    name = reader.consume_required(_MINIMAX_NAME, "the action's name")[1]
    action = resolve_action(name, find)
    children = _read_minimax_children(
        reader, "invoke", resolve_schema(action.schema if action else {}), 1, is_array=False
    )
    return [make_proposal(name, children, find)]


def _read_minimax_children(reader: LiteralReader, tag: str, node: SchemaNode, depth: int, *, is_array: bool) -> Any:
    """Read elements up to the closing `tag`, as a list if `is_array` and otherwise as an object."""
    if depth > MAX_DEPTH:
        raise make_depth_error()
    items: list[Any] = []
    members: dict[str, Any] = {}
    while True:
        if not (match := reader.consume_if_match(_MINIMAX_TAG)) and not _MINIMAX_CLOSING_TAG.search(
            reader.text, reader.offset
        ):
            raise make_cut_off_error(reader.text)
        if match and match[1] == f"/{tag}":
            return items if is_array else members
        if not match or match[1].startswith("/") or (is_array and match[1] != "item"):
            raise ParseError(f"Expected {'<item>' if is_array else 'an element'} or </{tag}>. Close each element.")
        value = _read_minimax_value(reader, match[1], node.get_child(len(items) if is_array else match[1]), depth)
        if is_array:
            items.append(value)
        else:
            set_member(members, match[1], value)


def _read_minimax_value(reader: LiteralReader, tag: str, node: SchemaNode, depth: int) -> Any:
    """Read the content of the element `tag`. The markup has no types, so `node` supplies them."""
    types = frozenset("number" if name == "integer" else name for name in node.types)
    child = _MINIMAX_TAG.match(reader.text, reader.offset)
    if child and not child[1].startswith("/"):
        is_array = child[1] == "item" and "array" in types and "item" not in node.field_names
        return _read_minimax_children(reader, tag, node, depth + 1, is_array=is_array)
    end = reader.text.find(_MINIMAX_TOKEN, reader.offset)
    if end < 0 or not _MINIMAX_CLOSING_TAG.search(reader.text, end):
        raise make_cut_off_error(reader.text)
    text, reader.offset = reader.text[reader.offset : end], end
    closing = reader.consume_if_match(_MINIMAX_TAG)
    if not closing or closing[1] != f"/{tag}":
        raise ParseError(f"The value of {tag!r} is not closed. Close each element.")
    if not text.strip() and "string" not in types:  # an empty container, or a null item
        return [] if "array" in types else {} if "object" in types else None if "null" in types else text
    return convert_text(text, types)


def _read_printed_call(reader: LiteralReader, find: ActionLookup) -> list[Proposal]:
    reader.consume_if_match(_PRINT)
    call = read_python_call(reader, find)
    reader.consume_required(_PRINT_END, "a closing parenthesis")
    return [call]


@dataclass(frozen=True)
class Format:
    """One call syntax. `read` starts where `opener` ends. If `is_single_call`, it may also appear in any section."""

    opener: str
    read: CallReader
    is_single_call: bool = False


def _make_deepseek_token(words: str) -> str:
    return f"<[｜|]{words.replace(' ', '[▁ ]')}[｜|]>"


_ID = r"([\w.:/-]{1,128}+)"
_DEEPSEEK_SEPARATOR = _make_deepseek_token("tool sep")
_DSML = r"(?:[｜|]DSML[｜|] ?|steptml:)?"
_LABEL = r"[ \t]*+\**+{}(?: \d++)?\**+[ \t]*+[:：]\**+[ \t]*+"
_ACTION, _INPUT = _LABEL.format("Action"), _LABEL.format("Action[ _][Ii]nput")
_PRINT, _PRINT_END = _compile_token(r"print\("), _compile_token(r"\)")
_SEPARATOR = _compile_token("[,;]")
_NEXT_CALL = _compile_token(rf"[,;]?\s*+(?:\{{|<function=|{NAME}\()")
_HERMES = r"(?:\w{1,20}:|longcat_)?tool_call>"
_HERMES_END = f"</{_HERMES}"
_GLM = make_tagged_reader(
    _ID, r"<arg_key>([^<>]{1,200}+)</arg_key>\s*+<arg_value>", "</arg_value>", rf"(?={_HERMES_END})"
)
_CDATA_START = _compile_token(r"<!\[CDATA\[")
_MINIMAX_TOKEN = "]<]minimax[>["
_MINIMAX = re.escape(_MINIMAX_TOKEN)
_MINIMAX_NAME = _compile_token(rf'"{_ID}"\s*+>')
_MINIMAX_TAG = _compile_token(rf"{_MINIMAX}<([^<>\n]{{1,200}}+)>")
_MINIMAX_CLOSING_TAG = re.compile(rf"{_MINIMAX}</[^<>\n]{{1,200}}+>")
_KIMI_HEAD = rf'"{_ID}"(?: index="\d*+")?\s*+<\|sep\|>'
_KIMI_JSON_HEAD = rf'{_KIMI_HEAD}\s*+<\|open\|>json(?: type="object")?<\|sep\|>'
_KIMI_CALL_END = r"<\|close\|>call<\|sep\|>"
_KIMI_ARGUMENT = r'<\|open\|>argument key="([^"\n]{1,200}+)"(?: type="(\w++)")?\s*+<\|sep\|>'

FORMATS = frozendict(
    {
        "Apertus": Format(
            r"<\|tools_prefix\|>", make_section_reader(r"<\|tools_suffix\|>", _read_apertus_calls, closed=False)
        ),
        "Kimi K3's section": Format(r"<\|open\|>tools<\|sep\|>", make_section_reader(r"<\|close\|>tools<\|sep\|>")),
        "Kimi K3": Format(
            r"<\|open\|>call tool=",
            make_choice_reader(
                (
                    _KIMI_JSON_HEAD,
                    make_object_reader(_KIMI_JSON_HEAD, rf"<\|close\|>json<\|sep\|>\s*+{_KIMI_CALL_END}"),
                ),
                ("", make_tagged_reader(_KIMI_HEAD, _KIMI_ARGUMENT, r"<\|close\|>argument<\|sep\|>", _KIMI_CALL_END)),
            ),
            is_single_call=True,
        ),
        "MiniCPM5": Format(
            "<function name=",
            make_tagged_reader(
                rf'"{_ID}"\s*+>', r'<param name="([^"\n]{1,200}+)"\s*+>', "</param>", "</function>", cdata=True
            ),
            is_single_call=True,
        ),
        "MiniMax-M3's section": Format(f"{_MINIMAX}<tool_call>", make_section_reader(f"{_MINIMAX}</tool_call>")),
        "MiniMax-M3": Format(f"{_MINIMAX}<invoke name=", _read_minimax_call, is_single_call=True),
        "MiniMax's section": Format("<minimax:tool_call>", make_section_reader("</minimax:tool_call>")),
        "Hermes, Qwen, GLM": Format(
            rf"<{_HERMES}(?:\s*+<tool_call>)*+",
            make_section_reader(
                _HERMES_END,
                make_choice_reader((rf"{_ID}\s*+(?:<|\Z)", _GLM), (rf"{_ID}\s*+\{{", make_object_reader(_ID))),
                closed=False,
            ),
        ),
        "Qwen-Coder, Llama's function tag": Format(
            "<function=",
            make_tagged_reader(
                rf'"?{_ID}"?(?:>|(?=\{{))',
                r'<parameter="?([^<>"\n]{1,200}+)"?>',
                "</parameter>",
                "</function>",
                padded=True,
            ),
            is_single_call=True,
        ),
        "Llama": Format(
            r"<\|python_(?:tag|start)\|>", make_section_reader(r"<\|(?:eom_id|eot_id|python_end)\|>", closed=False)
        ),
        "Mistral": Format(
            r"\[TOOL_CALLS\]",
            make_choice_reader(
                (rf"{_ID}\s*+[\[{{]", make_object_reader(rf"{_ID}(?:\[CALL_ID\][\w-]*+)?\s*+(?:\[ARGS\])?"))
            ),
        ),
        "Mistral without its first token": Format(
            rf"(?<![\w.\\-])(?={NAME}\[ARGS\])", make_object_reader(rf"({NAME})\[ARGS\]")
        ),
        "Step's section": Format("<｜tool_calls_begin｜>", make_section_reader("<｜tool_calls_end｜>")),
        "Step": Format(
            "<｜tool_call_begin｜>(?:function<｜tool_sep｜>)?",
            make_section_reader("<｜tool_call_end｜>"),
            is_single_call=True,
        ),
        "DeepSeek's section": Format(
            _make_deepseek_token("tool calls begin"), make_section_reader(_make_deepseek_token("tool calls end"))
        ),
        "DeepSeek V3 and V3.1": Format(
            _make_deepseek_token("tool call begin"),
            make_object_reader(
                rf"(?:function{_DEEPSEEK_SEPARATOR}(?=[\w.-]))?{_ID}(?:{_DEEPSEEK_SEPARATOR})?",
                _make_deepseek_token("tool call end"),
            ),
            is_single_call=True,
        ),
        "DSML's section, Jamba, OLMo": Format(
            rf"<{_DSML}(?:function_|tool_)calls>", make_section_reader(rf"</{_DSML}(?:function_|tool_)calls>")
        ),
        "DSML, MiniMax": Format(
            rf"<{_DSML}invoke name=",
            make_tagged_reader(
                rf'"{_ID}"\s*+>',
                rf'<{_DSML}parameter name="([^"\n]{{1,200}}+)"(?: string="(true|false)")?\s*+>',
                rf"</{_DSML}parameter>",
                rf"</{_DSML}invoke>",
            ),
            is_single_call=True,
        ),
        "Kimi's section": Format(
            r"<\|tool_calls_section_begin\|>", make_section_reader(r"<\|tool_calls_section_end\|>")
        ),
        "Kimi": Format(
            r"<\|tool_call_begin\|>",
            make_object_reader(
                r"([\w./-]{1,128}+)(?::\d++)?\s*+<\|tool_call_argument_begin\|>", r"<\|tool_call_end\|>"
            ),
            is_single_call=True,
        ),
        "harmony": Format(
            r"(?:<\|start\|>assistant|<\|channel\|>\w{1,20}+|\A(?= ?to=functions\.))\s{0,9}+to=(?!(?:self|user)<)",
            make_object_reader(
                rf"{_ID}(?:<\|(?:channel|constrain)\|>|[\w .=/-]){{0,200}}+\s*+<\|message\|>", r"<\|call\|>"
            ),
        ),
        "harmony without its tokens": Format("assistantcommentary to=", make_object_reader(rf"{_ID} ?(?:json|code)?")),
        "FunctionGemma": Format("<start_function_call>", make_object_reader(f"call:{_ID}", "<end_function_call>")),
        "Gemma 4": Format(r"<\|tool_call>", make_object_reader(f"call:{_ID}", r"<tool_call\|>")),
        "Gemma 3": Format(
            r"```tool_(?:code|call)\b", make_section_reader("```", make_choice_reader((r"print\(", _read_printed_call)))
        ),
        "Granite, Phi": Format(
            r"<function_call>|<\|tool_call\|>|\bfunctools(?=\[\s*+\{)",
            make_section_reader(r"</function_call>|<\|/tool_call\|>", closed=False),
        ),
        "Command, InternLM, LFM, LM Studio, Nemotron": Format(
            r"<\|(?:START_ACTION|action_start\|>\s?<\|plugin|tool_call_start)\|>|\[TOOL_REQUEST\]|<TOOLCALL>",
            make_section_reader(
                r"<\|(?:END_ACTION|action_end|tool_call_end)\|>|\[END_TOOL_REQUEST\]|</TOOLCALL>", closed=False
            ),
        ),
        "Qwen-Agent": Format("✿FUNCTION✿", make_object_reader(rf":\s*+{_ID}\s*+✿ARGS✿:")),
        "ReAct": Format(
            rf"{LINE_START}{_ACTION}(?=[`\"']?{_ID}[`\"']?\s*+{_INPUT})",
            make_object_reader(rf"[`\"']?{_ID}[`\"']?\s*+{_INPUT}", r"(?:None|null)[ \t\r]*+(?m:$)|(?=Observation:)"),
        ),
    }
)
_SECTION_ITEMS = [(_compile_token(entry.opener), entry.read) for entry in FORMATS.values() if entry.is_single_call]

# Argument markup outside any call: its call has no opener, or was closed too early.
ORPHAN_MARKUP = (
    rf"</?{_DSML}parameter(?:[=>]| name=)|</?arg_(?:key|value)>|\[ARGS\]|<\|tool_call_argument_begin\|>"
    rf"|<param name=|</param>|<\|(?:open|close)\|>argument|{_MINIMAX}"
    rf"|{_DEEPSEEK_SEPARATOR}|{LINE_START}{_INPUT}"
)
BARE_ACTION = rf"{LINE_START}{_ACTION}(?=(?P<bare_name>{NAME})(?![(（]))"
OBSERVATION = (
    rf"(?:{LINE_START}{_LABEL.format('(?:Observation|Final Answer)')}|{_make_deepseek_token('tool output begin')}"
    r"|<(?:\|?tool_response|tool_result|start_function_response)>|<function_results>(?:\s*+<\w++>){0,4}+"
    r"|\[TOOL_RESULTS\]|✿RESULT✿:|<\|start\|>functions\.)(?=\s*+[^\s<])"
)

_HARMONY = r"<\|start\|>assistant|<\|channel\|>\w++\s*+(?:<\|constrain\|>\w++)?<\|message\|>|<\|(?:end|return)\|>"
HARMONY_FRAME = re.compile(_HARMONY)
# What may separate the calls of one group: punctuation, fences, list markers and control tokens, but no words.
CALL_SEPARATOR = re.compile(
    rf"(?:{MESSAGE_FRAME}|<tool_sep>|{_HARMONY}|[\s,;，；\ufeff\u200b'\"*•-]++|(?:`{{3,}}+|~{{3,}}+)\w*+|`++|\d{{1,3}}[.)](?=\s)"
    r"|<[|｜][\w▁/]{1,40}+[|｜]>|</s>|</?(?:tool_call|tools?|json)>|<(?:end_of_turn|eos|start_function_response)>"
    r"|<turn\|>|<\|tool_response>)*+"
)
