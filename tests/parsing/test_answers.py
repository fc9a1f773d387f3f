"""Classification of a reply as an answer, calls or an error."""

import pytest

from duly import Proposal, Rejected
from duly.actions.parsing import get_visible_text, parse_arguments, parse_prompted_reply, parse_stray_calls
from tests.parsing.samples import SPACE, WRITERS, write_reply

CALLS = [("weather", {"city": "Oslo"})]
OSLO = [Proposal(*CALLS[0])]
HERMES = write_reply("hermes", CALLS)
NO_FAMILY = {"envelope", "fenced list", "python dict", "python lines", "quoted python", "glm-4"}
FAMILIES = sorted(WRITERS.keys() - NO_FAMILY - {"react"})
ANSWERS = [
    "It is sunny.",
    "O(1)",
    "sin(x)",
    "[1, 2, 3]",
    '{"name": "Ada"}',
    '{"name": "Ada", "age": 36, "note": "<think> </think>"}',
    "Use this:\n```python\nplot(x=data, y=[1, 2])\nshow(block=True)\n```",
    "I called weather(city='Oslo') and it is sunny.",
    "Qwen wraps calls in <tool_call> tags, and thoughts in `<think>` and `</think>`.",
    "Like this:\n```xml\n<think>hm</think>\n<parameter name='a'>1</parameter>\n```",
    "Action: restart the server\nObservation: it came back",
    "We have\nf(x=1)\nFinal Answer: 42",
    "  a < b, and {braces are fine\n",
]


@pytest.mark.parametrize("answer", ANSWERS)
def test_plain_answer_is_unchanged(answer):
    assert parse_stray_calls(answer, SPACE.find) == []
    assert parse_prompted_reply(answer, SPACE.find) == []
    assert get_visible_text(answer) == answer


@pytest.mark.parametrize("format_name", FAMILIES)
def test_calls_left_in_content_are_parsed(format_name):
    assert parse_stray_calls(f"<think>Hm.</think>\n{write_reply(format_name, CALLS)}", SPACE.find) == OSLO


@pytest.mark.parametrize(
    "content",
    [
        write_reply("fenced list", CALLS),
        f"You would send {write_reply('list', CALLS)}",
        f"A call looks like this:\n```\n{HERMES}\n```",
        f"A call looks like {write_reply('hermes', [('other', {})])}",
    ],
)
def test_prose_is_not_searched_with_native_tool_calling(content):
    assert parse_stray_calls(content, SPACE.find) == []


@pytest.mark.parametrize(
    "content",
    [
        f"Let me look.\n{HERMES}",
        f"{HERMES} Done!",
        f"Let me look.\n{HERMES[:-20]}",
        HERMES[:-20],
        write_reply("react", CALLS),
    ],
)
def test_malformed_markup_or_markup_beside_prose_is_rejected(content):
    with pytest.raises(Rejected):
        parse_stray_calls(content, SPACE.find)


@pytest.mark.parametrize("format_name", WRITERS)
def test_prompted_model_may_call_in_any_format(format_name):
    assert parse_prompted_reply(f"Let me look.\n{write_reply(format_name, CALLS)}", SPACE.find) == OSLO


@pytest.mark.parametrize("content", ['Sure: {"action": "destroy", "arguments": {}}', "destroy()", "[destroy()]"])
def test_prompted_call_to_an_unknown_action_reaches_the_validator(content):
    assert parse_prompted_reply(content, SPACE.find) == [Proposal("destroy")]


@pytest.mark.parametrize("content", ['Sure: {"action": "wea', 'Sure:\nweather(city="Os', "<think>Hm", "<tool_call>"])
def test_truncated_prompted_call_is_rejected(content):
    with pytest.raises(Rejected, match="cut_off"):
        parse_prompted_reply(content, SPACE.find)


@pytest.mark.parametrize(
    "content",
    [
        "<think>Say ``` rain?</think>\nSunny.",
        "Rain?\n</think>\n\nSunny.",
        "Say ``` rain?\n</think>\n\nSunny.",
        "[THINK]Rain?[/THINK]Sunny.",
        "<|channel|>analysis<|message|>Rain?<|end|><|start|>assistant<|channel|>final<|message|>Sunny.<|return|>",
    ],
)
def test_reasoning_is_removed_from_the_answer(content):
    assert get_visible_text(content) == "Sunny."


@pytest.mark.parametrize(
    "content",
    [
        "<think>It may be sunny",
        "<|channel|>analysis<|message|>It may be sunny",
        "Action: weather\nAction Input: Oslo\nObservation: sunny\nFinal Answer: Sunny.",
        write_reply("react", CALLS) + "Observation: sunny",
    ],
)
def test_unclosed_reasoning_and_invented_results_are_rejected(content):
    with pytest.raises(Rejected):
        get_visible_text(content)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [("", {}), (" \n", {}), ("null", {}), ("{}", {}), ("{'a': True,}", {"a": True}), ('"{\\"a\\": 1}"', {"a": 1})],
)
def test_native_arguments_are_parsed_leniently(text, arguments):
    assert parse_arguments(text) == arguments


@pytest.mark.parametrize("text", ['{"a": 19', '{"a": 1}{"a": 2}', '{"a": 1, "a": 2}', "[1]", "5", '{"a": "\ud83d"}'])
def test_truncated_or_ambiguous_native_arguments_are_rejected(text):
    with pytest.raises(Rejected):
        parse_arguments(text)
