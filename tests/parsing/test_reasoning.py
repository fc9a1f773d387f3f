"""Reasoning blocks in each model family's delimiters."""

import pytest

from duly import Proposal, Rejected
from duly.actions.parsing import get_visible_text, parse_prompted_reply, parse_stray_calls
from duly.actions.parsing.reasoning import ReasoningFilter
from tests.parsing.samples import SPACE, write_reply

DRAFT = f"I could send\n{write_reply('envelope', [('weather', {'city': 'Rome'})])}\nbut I should ask."
# Delimiters whose opener a chat template may also put in the prompt.
PAIRS = {
    "qwen": ("<think>", "</think>"),
    "apertus": ("<|inner_prefix|>", "<|inner_suffix|>"),
    "kimi k3": ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
    "kimi-vl": ("◁think▷", "◁/think▷"),
    "minimax m3": ("<mm:think>", "</mm:think>"),
    "seed": ("<seed:think>", "</seed:think>"),
    "exaone": ("<thought>", "</thought>"),
    "hunyuan": ("<think:opensource>", "</think:opensource>"),
    "k2 horizon": ("<ifm|think>", "</ifm|think_fast>"),
    "command": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    "solar": ("<|think:start|>", "<|think:end|>"),
    "plamo": ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    "gemma 4": ("<|channel>thought\n", "<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "pangu": ("[unused16]", "[unused17]"),
}
MESSAGES = {
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "inkling": ("<|message_model|><|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
}
BLOCKS = PAIRS | MESSAGES
PREFIXES = {
    **{family: opener + DRAFT + closer for family, (opener, closer) in BLOCKS.items()},
    **{f"{family}, opened in the prompt": DRAFT + closer for family, (_, closer) in PAIRS.items()},
    "apriel": f"{DRAFT}\n[BEGIN FINAL RESPONSE]\n",
    "granite": f"Here is my thought process: {DRAFT} Here is my response: ",
}


@pytest.mark.parametrize("family", PREFIXES)
def test_drafted_call_is_neither_proposed_nor_visible(family):
    reply = PREFIXES[family] + "Which city?"
    assert parse_prompted_reply(reply, SPACE.find) == parse_stray_calls(reply, SPACE.find) == []
    assert get_visible_text(reply) == "Which city?"


@pytest.mark.parametrize("family", PREFIXES)
def test_call_after_reasoning_is_proposed(family):
    reply = PREFIXES[family] + write_reply("hermes", [("weather", {"city": "Oslo"})])
    assert SPACE.parse(reply) == parse_stray_calls(reply, SPACE.find) == [Proposal("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("family", BLOCKS)
def test_unclosed_block_is_cut_off(family):
    with pytest.raises(Rejected, match="cut_off"):
        parse_prompted_reply(BLOCKS[family][0] + write_reply("envelope", [("orders", {})]), SPACE.find)


def test_apertus_call_inside_block_counts_only_if_it_ends_the_turn():
    reply = f"<|inner_prefix|>{DRAFT}{write_reply('apertus', [('orders', {})])}"
    assert SPACE.parse(reply) == SPACE.parse(reply.removesuffix("<|tools_suffix|>")) == [Proposal("orders")]
    assert parse_prompted_reply(f"{reply} No.<|inner_suffix|>Which city?", SPACE.find) == []
    assert parse_prompted_reply(f"{reply}<|inner_suffix|>Which city?", SPACE.find) == []
    with pytest.raises(Rejected, match="cut_off"):
        SPACE.parse(f"{reply} No, I should")


def test_message_delimiters_are_not_visible():
    assert get_visible_text("Sunny.<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>") == "Sunny."
    assert get_visible_text("Rain?\n[BEGIN FINAL RESPONSE]\nSunny.\n[END FINAL RESPONSE]<|end|>") == "Sunny."


def filter_stream(text, chunk_size):
    reasoning_filter = ReasoningFilter()
    return "".join(reasoning_filter.feed(text[start : start + chunk_size]) for start in range(0, len(text), chunk_size))


@pytest.mark.parametrize("family", BLOCKS)
def test_stream_omits_reasoning_at_any_chunk_size(family):
    assert {filter_stream(f"{PREFIXES[family]}\nWhich city?", size) for size in (1, 2, 3, 7, 1000)} == {"Which city?"}


@pytest.mark.parametrize("text", ["to be or not", "[1, 2]", "<b>Hi</b>", "[think] twice", '{"a": "<think>"}'])
def test_stream_keeps_text_without_reasoning(text):
    assert filter_stream(text, 1) == text
