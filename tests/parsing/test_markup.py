"""Details of single call formats, and calls in markup that no format reads."""

import pytest

import duly
from duly import ActionSpace, Proposal, Rejected
from duly.actions.parsing import parse_prompted_reply, parse_stray_calls
from duly.testing import ScriptedModel
from tests.parsing.samples import INTEGER, M3, SPACE, STRING, WRITERS, make_tool, parse_calls, write_reply

LINE = {"type": "object", "properties": {"sku": STRING, "count": INTEGER, "tags": {"type": "array", "items": STRING}}}
ORDER_SPACE = ActionSpace(
    [
        make_tool(
            "order",
            lines={"type": "array", "items": LINE},
            gift={"type": "boolean"},
            box={"properties": {"item": STRING}},
        )
    ]
)
ORDER = {
    "lines": [{"sku": "1001", "count": 2, "tags": ["true", " a <b> & c\n"]}, {"sku": "", "tags": []}, {}],
    "gift": False,
    "box": {"item": "7"},
}


@pytest.mark.parametrize("format_name", ["kimi k3", "minicpm5", "apertus", "minimax m3"])
def test_nested_arguments_keep_their_types(format_name):
    reply = write_reply(format_name, [("order", ORDER), ("order", {"gift": True})])
    assert parse_stray_calls(reply, ORDER_SPACE.find) == [
        Proposal("order", ORDER),
        Proposal("order", {"gift": True}),
    ]


@pytest.mark.parametrize("format_name", ["kimi k3", "minicpm5", "apertus", "minimax m3"])
def test_truncated_markup_is_rejected_or_complete(format_name):
    reply = write_reply(format_name, [("order", ORDER)])
    for end in range(reply.index("order") + len("order"), reply.rindex("7") + 2):
        with pytest.raises(Rejected):
            parse_stray_calls(reply[:end], ORDER_SPACE.find)


@pytest.mark.parametrize("format_name", ["kimi k3", "minicpm5", "apertus", "minimax m3"])
def test_undeclared_action_reaches_the_validator(format_name):
    assert parse_calls(write_reply(format_name, [("destroy", {"a": 1})])) == [("destroy", {"a": 1})]


def test_kimi_k3_json_block_and_response_frame():
    reply = (
        "Hm.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="weather" index="1"<|sep|><|open|>json type="object"<|sep|>{"city": "Oslo"}'
        "<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
    )
    assert parse_stray_calls(reply, SPACE.find) == [Proposal("weather", {"city": "Oslo"})]


def test_minicpm5_python_literals_and_cdata():
    text = '</param><param name="count">1'
    reply = (
        '<function name="store"><param name="flag">True</param><param name="items">[\'a\', None]</param>'
        f'<param name="text"><![CDATA[{text}]]></param></function>'
    )
    assert parse_calls(reply) == [("store", {"flag": True, "items": ["a", None], "text": text})]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("|<text>a|<count>1|</count>", "malformed_call"),
        ("|<text>a|</count>", "malformed_call"),
        ("|<items>|<item>1|</item>|<other>2|</other>|</items>", "malformed_call"),
        ("|<count>1|</count>|<count>2|</count>", "duplicate_key"),
        ("|<record>" * 300, "too_large"),
    ],
)
def test_minimax_m3_malformed_elements_are_rejected(body, code):
    with pytest.raises(Rejected, match=code):
        parse_calls(f'|<tool_call>|<invoke name="store">{body}|</invoke>|</tool_call>'.replace("|", M3))


UNRECOGNIZED_CALLS = [
    '<x:use tool="weather"><x:arg name="city">Oslo</x:arg></x:use>',
    '<x:use tool="weather"><x:arg name="town">Os',
    '<atem:invoke name="say"><atem:parameter name="text">It is <b>very</b> late.</atem:parameter></atem:invoke>',
    "<weather><city>Oslo</city></weather>",
    '<weather city="Oslo"/>',
    "<zz>weather</zz><k>city</k><v>Oslo</v>",
    "<|a|>weather<|b|>city<|c|>Oslo<|d|>",
    '<|fn_begin|>weather<|fn_args|>{"city": "New York"}<|fn_end|>',
    '<|begin|>{"name": "weather", "arguments": {"city": "Oslo"}}<|finish|>',
    '<|go|>[{"weather": {"city": "Oslo"}}]<|stop|>',
    "<use_tool>orders</use_tool>",
    '<|im_start|>\n{"arguments": {"city": "Oslo"}, "name": "weather"}\n<|im_start|>',
    'weather(city="New York"); say(text="It is late")',
    '<use_tool name="weather">Oslo</use_tool>',
    "<tool_call:6124c78e>weather<tool_sep:6124c78e>\n<arg_key:6124c78e>city</arg_key:6124c78e>",
    '[CALL weather] {"city": "Oslo"} [/CALL]',
    '[[invoke weather city="Oslo"]]',
    '⟦weather⟧{"city": "Oslo"}⟦/⟧',
    '@@weather("Oslo")@@',
    "$$ weather city=Oslo $$",
    '>>>weather\n{"city": "Oslo"}',
    "/weather --city Oslo",
    'TOOL_CALL: tools.weather(city="Oslo")',
    "BEGIN_CALL\nweather\ncity = Oslo\nEND_CALL",
    "tool: say\nargs:\n  text: It is late.",
    "```yaml\ntool: weather\ncity: Oslo\n```",
    '**Tool:** weather\n**Arguments:** {"city": "Oslo"}',
    '{"skill": "weather", "data": {"city": "Oslo"}}',
    '{"cmd": "weather", "city": "Oslo"}',
    '<think>Hm.</think>\n<run what="weather" city="Oslo">',
    'Let me check.\n<my_tool name="weather"><city>Oslo</city></my_tool>',
    f"```\n{write_reply('hermes', [('weather', {'city': 'Oslo'})])}\n```",
    *(write_reply(name, [("weather", {"city": "Oslo"})]) for name in WRITERS if name not in ("fenced list", "react")),
]
MENTIONS = [
    "weather",
    "weather is a tool that takes a city.",
    "weather: sunny\ncity: Oslo",
    "weather:\n  city: Oslo\n  temperature: 20",
    "`weather` takes `city` and `days`.",
    "`weather(city='Oslo')` returns the forecast (in Celsius)",
    "Call weather(city='Oslo') to see it.",
    "Call weather.",
    "Note: weather needs a city: which one?",
    "I can use weather with city=Oslo",
    "I have weather(city, days) and say(text)",
    "- weather\n- orders",
    '["weather", "orders"]',
    '{"tools": ["weather", "orders"]}',
    "<b>weather</b>",
    "<p>The weather tool needs a <code>city</code></p>",
    "<ul><li>weather</li><li>orders</li></ul>",
    "<weather><city>Oslo</city><temperature>20</temperature></weather>",
    '{"topic": "weather", "city": "Oslo"}',
    '{"weather": "sunny", "city": "Oslo"}',
    "Tool: weather\ncity: Oslo\nIt was sunny there.",
    "[weather](https://example.com/docs)",
    "我可以用 weather 查询 city：请告诉我。",
    'The markup is `<my_tool name="weather"><city>Oslo</city></my_tool>`',
]


@pytest.mark.parametrize("find_calls", [parse_stray_calls, parse_prompted_reply])
@pytest.mark.parametrize("reply", UNRECOGNIZED_CALLS)
def test_reply_that_is_only_a_call_is_never_the_answer(reply, find_calls):
    try:
        calls = find_calls(reply, SPACE.find)
    except Rejected as rejection:
        assert rejection.layer == "syntax"
    else:
        assert calls[:1] in ([Proposal("weather", {"city": "Oslo"})], [Proposal("weather", {"city": "New York"})])


@pytest.mark.parametrize("find_calls", [parse_stray_calls, parse_prompted_reply])
@pytest.mark.parametrize("reply", MENTIONS)
def test_mention_of_a_tool_is_an_answer(reply, find_calls):
    assert find_calls(reply, SPACE.find) == []


def test_agent_runs_only_the_retry_of_a_call_in_unrecognized_markup():
    cities = []

    @duly.read
    def weather(city: str) -> str:
        cities.append(city)
        return "sunny"

    model = ScriptedModel(
        [
            '<use_tool name="weather"><city>Rome</city></use_tool>',
            "<|inner_prefix|>Not Rome." + write_reply("apertus", [("weather", {"city": "Oslo"})]),
            "<|inner_prefix|>Done.<|inner_suffix|>Sunny.",
        ]
    )
    assert duly.Agent(model, tools=[weather]).run("Weather?").output == "Sunny."
    assert cities == ["Oslo"]
