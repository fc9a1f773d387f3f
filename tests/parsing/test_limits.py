"""Input at and past the stated limits. `benchmarks.parsing` measures the time."""

import subprocess
import sys

import pytest

from benchmarks.parsing import REPEATED_OPENERS
from duly import Rejected
from duly.actions.parsing import parse_arguments
from duly.actions.parsing.common import MAX_DEPTH, MAX_DIGITS, MAX_REPLY_CHARACTERS
from tests.parsing.samples import parse_calls

each_decoder = pytest.mark.parametrize("template", ['{"a": %s}', "{a: %s}"], ids=["native", "lenient"])


@each_decoder
def test_nesting_is_accepted_up_to_the_limit(template):
    deepest = "[" * (MAX_DEPTH - 1) + "1" + "]" * (MAX_DEPTH - 1)
    assert str(parse_arguments(template % deepest)["a"]) == deepest
    with pytest.raises(Rejected, match="too_large"):
        parse_arguments(template % f"[{deepest}]")


@each_decoder
def test_digits_are_accepted_up_to_the_limit(template):
    assert parse_arguments(template % ("9" * MAX_DIGITS)) == {"a": 10**MAX_DIGITS - 1}
    for number in ("9" * (MAX_DIGITS + 1), "0." + "9" * MAX_DIGITS, "1e999", "1e-99999999999999999999"):
        with pytest.raises(Rejected, match="too_large"):
            parse_arguments(template % number)


def test_reply_is_accepted_up_to_the_size_limit():
    frame = '{"action": "say", "arguments": {"text": "%s"}}'
    text = "x" * (MAX_REPLY_CHARACTERS - len(frame % ""))
    assert parse_calls(frame % text) == [("say", {"text": text})]
    with pytest.raises(Rejected, match="too_large"):
        parse_calls(frame % (text + "x"))


@pytest.mark.parametrize("unit", REPEATED_OPENERS)
def test_repeated_openers_are_rejected(unit):
    with pytest.raises(Rejected):
        parse_calls(unit * (20_000 // len(unit)))


def test_standard_json_and_prose_do_not_load_the_scanner():
    program = (
        "import sys, duly; from duly.actions.parsing import *; find = duly.ActionSpace([{'name': 'a'}]).find\n"
        "parse_arguments('{}'); get_visible_text('Hi [1].'); parse_stray_calls('Hi [1].', find)\n"
        """parse('{"action": "a", "arguments": {}}', find)\n"""
        "print('duly.actions.parsing.scanner' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
