import json
import sys
import unicodedata
from datetime import UTC, datetime

import pytest

from duly.cli.commands.ledger import format_timestamp
from duly.cli.output import escape_controls, format_json_line

DIRECTIONS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def test_control_and_bidirectional_characters_are_escaped():
    output = escape_controls("".join(map(chr, range(sys.maxunicode + 1))))

    assert {c for c in output if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")} == {"\n", "\t"}
    assert not [c for c in output if unicodedata.bidirectional(c) in DIRECTIONS]


def test_ordinary_text_in_any_script_is_left_alone():
    text = "退款 ¥199\n\tمی‌خواهم 👩‍💻 [bold]"

    assert escape_controls(text) == text


def test_a_printed_line_of_json_reads_back_the_same():
    value = {"\u202e": "a\r\nb\\\x9b\U000e0041"}

    assert format_json_line(value).isascii()
    assert json.loads(format_json_line(value)) == value


@pytest.mark.parametrize("seconds", [0, 1.001, 59.9994, 59.9999996, 1_799_069_133.813])
def test_a_time_is_iso_8601_in_utc(seconds):
    assert format_timestamp(seconds) == datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
