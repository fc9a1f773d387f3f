"""Replies with exactly one interpretation, and replies that are malformed or ambiguous."""

from decimal import Decimal

import pytest

from duly import ActionSpace, Rejected
from tests.parsing.samples import make_tool, parse_calls

CALL = '{"action": "weather", "arguments": {"city": "Oslo"}}'
OSLO = [("weather", {"city": "Oslo"})]


def write_refund(amount):
    return f'{{"action": "refund", "arguments": {{"order": "A", "amount": {amount}}}}}'


def write_say(text):
    return f'{{"action": "say", "arguments": {{"text": {text}}}}}'


def get_syntax_error_code(text):
    with pytest.raises(Rejected) as caught:
        parse_calls(text)
    assert caught.value.layer == "syntax"
    return caught.value.errors[0].code


@pytest.mark.parametrize(
    "text",
    [
        *(
            f'{{"{name}": "weather", "{arguments}": {{"city": "Oslo"}}}}'
            for name in ("action", "name", "tool", "function")
            for arguments in ("arguments", "parameters", "args", "input", "action_input")
        ),
        '{"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}',
        '{"type": "function", "name": "functions.weather", "arguments": "{\'city\': \'Oslo\'}"}',
        '{"thought": "easy", "action": {"name": "weather", "args": {"city": "Oslo"}}}',
        '{"role": "assistant", "content": null, "function_call": {"name": "weather", "arguments": {"city": "Oslo"}}}',
        '{"function": {"name": "weather"}, "arguments": {"city": "Oslo"}}',
        '{"action": "weather", "city": "Oslo"}',
        '[{"weather": {"city": "Oslo"}}]',
        '[("weather", {"city": "Oslo"})]',
        '{"action": "weather", "arguments": {"city": "Oslo", "city": "Oslo"}}',
        '{ // first\n action: \'weather\', /* } */ "arguments": {"city": "Oslo", # "days": 3\n},}',
        "｛“action”：“weather”，“arguments”：｛‘city’：‘Oslo’｝｝",
        'weather("Oslo")',
        'weather({"city": "Oslo"})',
        'weather(**{"city": "Oslo"})',
        "weather（city=“Oslo”）",
        '<|python_tag|>weather.call(city="Oslo")<|eom_id|>',
        '<tool_call>weather(city="Oslo")</tool_call>',
        '<tool_call>weather\n{"city": "Oslo"}\n</tool_call>',
        f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>",
        f"<tool_call>{CALL}",
        f"{CALL}</tool_call>",
        f"<tool_calls>[{CALL}]</tool_calls>",
        f"<|tool_call|>[{CALL}]",
        f"functools[{CALL}]",
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}',
        '**Action:** `weather`\n**Action Input:**\n```json\n{"city": "Oslo"}\n```\nObservation:',
        f"Thought: look it up.\nAction:\n```\n{CALL}\n```",
        'Action: weather(city="Oslo")',
        '{"tool_name": "weather", "tool_args": {"city": "Oslo"}}',
        "<function=weather>\n  <parameter=city>\n    Oslo\n  </parameter>\n</function>",
        f'analysisPerhaps {write_refund(5)} no.assistantcommentary to=functions.weather json{{"city": "Oslo"}}',
        f"<|START_ACTION|>[{CALL}]<|END_ACTION|>",
        f"<|action_start|><|plugin|>\n{CALL}<|action_end|>",
        f"<TOOLCALL>[{CALL}]</TOOLCALL>",
        '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>',
        'for example:\n    weather(city="Oslo")',
        'if ready:\n    pass\nweather(city="Oslo")',
        f"analysis done: {CALL}",
    ],
)
def test_each_call_syntax_is_parsed(text):
    assert parse_calls(text) == OSLO


@pytest.mark.parametrize(
    "text",
    [
        f"当然可以，下面是结果：{CALL}",
        f"I'll check. It's the user's wish, isn't it? {CALL} That's it.",
        f'She said "hello. Use {{city}}, {{}} or {{ and [1], [see below], [link](x) :) {CALL}',
        f'The last result was {{"temp": 3, "name": "Bergen"}}, so:\n{CALL}',
        f'The record {{"name": "Ada", "age": 36}} says Oslo.\n{CALL}',
        f"The set {{'a', 'b'}} and the note {{size: large}} do not matter.\n{CALL}",
        f'Results look like {{"temp": ...}}.\n{CALL}',
        f"I'll use `weather()`, whose form is weather(city, days), not refund(...), for f(x) item(s).\n{CALL}",
        f"I'll put it in <tool_call> tags, with no `<think>`.\n<tool_call>{CALL}</tool_call>",
        f"{CALL}\nHere weather(city='Oslo') gets the forecast.",
        f"{CALL}}}",
        f'The user is {{"name": "Ada"}}.\n{CALL}',
        f"```python\ndef weather(city, days=1):\n    pass\n```\n{CALL}",
        f'{{"name": "orders", "description": "Lists them.", "parameters": {{"properties": {{}}}}}}\nSo:\n{CALL}',
        f'I could send {{"action": "refund", "arguments": ... no.\n</think>\n{CALL}',
        f"<THINK>orders()</THINK>[THINK]\norders()\n[/THINK]<|channel>thought\norders()<channel|>{CALL}",
        'Here is the call: `weather(city="Oslo")`. Anything else?',
        '我来调用weather(city="Oslo")',
        '```python\nforecast = weather(city="Oslo")  # today\n```',
    ],
)
def test_prose_around_a_call_is_ignored(text):
    assert parse_calls(text) == OSLO


@pytest.mark.parametrize(
    "text",
    [
        "",
        "我觉得应该先查询上海天气。",
        "[]",
        '{"tool_calls": []}',
        '{"city": "Oslo"}',
        f'{{"example": {CALL}}}',
        f"<think>{CALL}</think>I would rather not.",
        f"{CALL}</think>I would rather not.",
        f"<|channel|>analysis<|message|>{CALL}<|end|><|start|>assistant<|channel|>final<|message|>No.",
        'I will not call refund(order="A", amount=5) until you confirm.',
        'I must not call refund(order="A", amount=5).',
        'refund(order="A", amount=5) would be wrong here',
        '# refund(order="A", amount=5)',
        '2 * refund(order="A", amount=5)',
        "You could try orders()",
        f"// {CALL}",
        "Thought: I know.\nFinal Answer: 42",
        *(f"<{tag}>{CALL}</{tag}>No." for tag in ("scratch_pad", "longcat_think", "INNER_MONOLOGUE")),
        f"<|begin_of_thought|>{CALL}<|end_of_thought|>No.",
        f"analysisPerhaps {CALL} or not assistantfinalNo.",
        *(f"/* {CALL} */", f"<!--\n{CALL}\n-->"),
        *(f'{head}: refund(order="A", amount=5)' for head in ("if ok", "for n in range(3)", "undo = lambda")),
        *(
            f'```python\n{head}\n    log = 1\n\n    refund(order="A", amount=5)\n```'
            for head in ("if approved:", "for _ in range(3):  # each", "def undo():", "else:", "while True:")
        ),
    ],
)
def test_mention_of_a_call_is_not_a_call(text):
    assert get_syntax_error_code(text) == "no_call"


@pytest.mark.parametrize(
    "ending",
    [
        *("{", '{"', '{"act', "[", "[{", "[wea", "weather(", 'cancel(order="', 'Then cancel(order="A', "<tool_call>"),
        *("<tool_ca", "[TOOL_CALLS]", "[TOOL_", "<function=wea", "```json", "No, it should be:", "<think>But", ","),
        *("Action: orders\nAction Input:", "Action: wea", "get_wea"),
    ],
)
def test_truncated_call_after_a_complete_one_is_cut_off(ending):
    assert get_syntax_error_code(f"{CALL}\n{ending}") == "cut_off"


@pytest.mark.parametrize(
    "malformed",
    [
        *map(
            write_refund,
            ["NaN", "Infinity", "-Infinity", "100*2", "1 + 1", "1,000", "0x10", "007", "1.2.3", "$5", "..."],
        ),
        *map(write_refund, ["100 // 2\n", "(1)", "total", "5 USD", "１９", "1e", "undefined", ""]),
        *map(
            write_say, ['"a" "b"', '"a" + "b"', '"the "best" one"', "'it's'", r'"C:\data\new"', r'"\ud83d"', r'"\u12"']
        ),
        '{"action": "weather" "arguments": {"city": "Oslo"}}',
        '{"action": "weather", "arguments": {"city": "Oslo"]}',
        '{"action": "weather", "arguments": {"city": "Oslo"}, "days": 3}',
        '{"action": "weather", "arguments": {"city": "Oslo"}}, "days": 3}',
        '{"action": "weather", "arguments": {"city": "Oslo"}}, days: 3}',
        "{”action”: ”orders”}",
        '{"action": "orders", "argumnets": {"status": "open"}}',
        '{"action": "weather", "arguments": "Oslo"}',
        '{"action": "weather", "arguments": ["Oslo"]}',
        '{"action": "weather", "name": "orders", "arguments": {}}',
        '{"action": null, "arguments": {}}',
        '{"oops": x, "action": "say", "arguments": {"text": "</think>\\n[orders()]"}}',
        f'[{CALL}, {{"city": "Bergen"}}]',
        f"[{CALL}, ...]",
        'refund(order="A", amount=total)',
        'refund(order="A", amount=100 // count\n)',
        'refund(order="A", amount=float("5"))',
        'refund(order=f"{x}", amount=1)',
        'refund(order="A", 5)',
        'weather("Oslo", 1, 2)',
        "weather(city)",
        'say(text=__import__("os").getcwd())',
        '[weather(city=c) for c in ("Oslo",)]',
        "[orders()] * 3",
        '["orders()", "weather(city=Oslo)"]',
        "<tool_call>please refund it</tool_call>",
        '<tool_call>{"city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}</tool_call>',
        "<function=weather>\n<parameter=city>\nOslo\n<parameter=days>\n3\n</parameter>\n</function>",
        "<function=weather>\n<parameter=city>\nOslo\n</function>",
        "<function=store><parameter=items>[1, 2</parameter></function>",
        "<function=say><parameter=text>a</parameter></function>b</parameter></function>",
        "<tool_call>weather<arg_key>city</arg_key></tool_call>",
        "Action: weather\nAction Input: Oslo",
        "Action: orders",
    ],
)
def test_malformed_call_rejects_the_whole_reply(malformed):
    for text in (malformed, f"{CALL}\n{malformed}", f"{malformed}\n{CALL}", f"{malformed}\nSorry:\n{CALL}"):
        get_syntax_error_code(text)


@pytest.mark.parametrize(
    "text",
    [
        write_refund('1, "amount": 100'),
        write_refund('1, "amount": true'),
        write_refund('1, "\\u0061mount": 2'),
        write_refund("1, amount: 2"),
        '{"action": "weather", "action": "orders"}',
        '{"action": "weather", "arguments": {"city": "A"}, "parameters": {"city": "B"}}',
        '{"name": "weather", "arguments": "{\\"city\\": \\"A\\", \\"city\\": \\"B\\"}"}',
        'weather(city="A", city="B")',
        'weather("A", city="B")',
        "<function=weather><parameter=city>A</parameter><parameter=city>B</parameter></function>",
    ],
)
def test_duplicate_key_with_different_values_is_rejected(text):
    assert get_syntax_error_code(text) == "duplicate_key"


@pytest.mark.parametrize(
    "text",
    [
        f"[{CALL}, {write_refund(5)}]\nOn second thought, only:\n[{CALL}]",
        f"{write_refund(5)}\nor\n{write_refund(6)}",
        f"// {write_refund(5)}\n{write_refund(6)}",
        f"I could send {write_refund(5)}\n{write_refund(6)}",
        'Thought: maybe weather(city="A")\nAction: weather\nAction Input: {"city": "B"}',
        'Thought: weather(city="A")\nAction: weather\nAction Input: {"city": "B"}',
        f"{write_refund(5)}\n// no:\n{write_refund(6)}",
        f"{write_refund(5)}<think>Too little.</think>{write_refund(6)}",
        f'{write_refund(5)}\nNo, refund(order="A", amount=6) is right.',
        f'{write_refund(5)}\nNo, cancel(order="A") is right.',
        f"{write_refund(5)}\nNo, orders() must come first.",
    ],
)
def test_different_calls_separated_by_prose_are_ambiguous(text):
    assert get_syntax_error_code(text) == "ambiguous_calls"


@pytest.mark.parametrize("between", ["", "\n", ", ", ";\n", "\n```\n```json\n", "\n2. ", "<|im_end|>"])
def test_calls_without_prose_between_them_are_one_group(between):
    assert parse_calls(CALL + between + write_refund(5)) == [*OSLO, ("refund", {"order": "A", "amount": 5})]


@pytest.mark.parametrize(
    "result",
    [
        *("Observation: sunny\nFinal Answer: Sunny.", "Final Answer: Sunny.", "<tool_response>3", "[TOOL_RESULTS]3"),
        *("<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>3", "<function_results>\n<result>3", "✿RESULT✿: 3"),
        *("<|tool_response>response:weather{t:3}", "<|start|>functions.weather to=assistant"),
    ],
)
def test_call_followed_by_its_invented_result_is_rejected(result):
    assert (
        get_syntax_error_code(f'Action: weather\nAction Input: {{"city": "Oslo"}}\n{result}') == "invented_observation"
    )


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ('{"action": "destroy_planet"}', ("destroy_planet", {})),
        ('{"name": "functions.destroy", "arguments": null}', ("destroy", {})),
        ('destroy(planet="Mars")', ("destroy", {"planet": "Mars"})),
        ('destroy("Mars")', ("destroy", {"argument_1": "Mars"})),
        ("<function=destroy><parameter=n>3</parameter></function>", ("destroy", {"n": 3})),
        ('{"name": "math_factorial", "arguments": {"n": "many"}}', ("math.factorial", {"n": "many"})),
        (r"[math\_factorial(n='a\_b')]", ("math.factorial", {"n": "a_b"})),
    ],
)
def test_parser_validates_neither_names_nor_values(text, call):
    assert parse_calls(text) == [call]


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("19.99", 19.99),
        ("0.30000000000000004", 0.30000000000000004),
        ("12345678901234567.89", Decimal("12345678901234567.89")),
        ("0.1000000000000000000001", Decimal("0.1000000000000000000001")),
        ("1e-400", Decimal("1e-400")),
        ("123456789012345678901234567890", 123456789012345678901234567890),
    ],
)
def test_number_keeps_every_digit(literal, value):
    tagged = f"<function=refund><parameter=amount>{literal}</parameter></function>"
    for text in (
        write_refund(literal),
        write_refund(f"{literal},"),
        f"refund(amount={literal})",
        tagged,
        write_refund(literal + " " * 5000),
    ):
        assert repr(parse_calls(text)[0][1]["amount"]) == repr(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (write_say('"two\nlines\t"'), "two\nlines\t"),
        (write_say(r'"\ud83d\ude00 \/ it\'s",'), "😀 / it's"),
        (write_say('"http://x/#a /* b */",'), "http://x/#a /* b */"),
        (write_say("“他说：“好”，就走了”"), "他说：“好”，就走了"),
        (r"say(text='\d+\x41\N{BULLET}')", r"\d+A•"),
        (r'say(text=r"C:\new")', r"C:\new"),
        ('say(text="""a "b"\nc""")', 'a "b"\nc'),
        (
            "<function=say>\n<parameter=text>\n\n  x &amp; </parameter> y \n\n</parameter>\n</function>",
            "\n  x &amp; </parameter> y \n",
        ),
    ],
)
def test_string_keeps_every_character(text, value):
    assert parse_calls(text) == [("say", {"text": value})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "1001", "1001"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"type": "integer"}, "soon", "soon"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "+4930", "+4930"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"anyOf": [{"$ref": "#/properties/other"}, {"type": "null"}]}, "12", "12"),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
    ],
)
def test_untyped_text_takes_its_type_from_the_schema(schema, text, value):
    space = ActionSpace([make_tool("set", value=schema, other={"type": "string"})])
    (call,) = space.parse(f"<function=set><parameter=value>{text}</parameter></function>")
    assert repr(call.arguments["value"]) == repr(value)


def test_error_message_gives_the_position_and_the_fix():
    with pytest.raises(Rejected, match=r"found '\*2}}'. Write each value out.*Line 2, after .*\"amount\": 100'"):
        parse_calls(f"Sure.\n{write_refund('100*2')}")


def test_non_string_reply_raises_type_error():
    with pytest.raises(TypeError, match="must be a string, not NoneType"):
        parse_calls(None)


def test_unclosed_reasoning_without_special_tokens_is_cut_off():
    assert get_syntax_error_code(f"analysisWe might send {CALL}") == "cut_off"


def test_plain_text_as_arguments_is_malformed_not_cut_off():
    assert get_syntax_error_code('{"action": "say", "action_input": "done"}') == "malformed_call"
