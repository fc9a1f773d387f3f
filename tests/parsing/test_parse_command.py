"""`duly parse`."""

import json

import pytest
from click.testing import CliRunner

from duly.cli import main
from tests.parsing.samples import INTEGER, STRING, make_tool

WEATHER = make_tool("weather", ["city"], city=STRING, days=INTEGER)


@pytest.fixture
def run_parse(tmp_path):
    def invoke_cli(reply, *options, tools=None):
        path = tmp_path / "tools.json"
        path.write_bytes(json.dumps([WEATHER]).encode() if tools is None else tools)
        return CliRunner().invoke(main, ["parse", "--tools", str(path), *options], input=reply)

    return invoke_cli


def test_decisions_are_printed_with_coerced_values(run_parse):
    result = run_parse('[weather(city="上海", days="3"), weather("Oslo")]')
    assert (result.exit_code, result.stdout) == (0, 'weather(city="上海", days=3)\nweather(city="Oslo")\n')


def test_rejection_names_its_layer_and_codes_and_exits_with_one(run_parse):
    result = run_parse("weather(days=2)", "--json")
    output = json.loads(result.stdout)
    assert (result.exit_code, output["decisions"], output["layer"]) == (1, [], "schema")
    assert [error["code"] for error in output["errors"]] == ["missing_city"]
    assert run_parse('weather(city="Os').stderr.startswith("rejected at syntax\n  cut_off: ")


def test_control_characters_are_escaped(run_parse):
    assert run_parse('weather(city="\x9b2J\u202e")').stdout == 'weather(city="\\u009b2J\\u202e")\n'


@pytest.mark.parametrize("content", [[WEATHER], {"tools": [WEATHER]}, WEATHER])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tools_file_accepts_common_layouts_and_encodings(run_parse, content, encoding):
    result = run_parse('weather("Oslo")', "--json", tools=json.dumps(content).encode(encoding))
    assert json.loads(result.stdout)["decisions"] == [{"action": "weather", "arguments": {"city": "Oslo"}}]


@pytest.mark.parametrize("tools", [b"", b"[{]", b"[]", b'["weather"]', b"[{}]", b'[{"name": "a", "parameters": 1}]'])
def test_invalid_tools_file_is_named_in_the_error(run_parse, tools):
    result = run_parse("weather()", tools=tools)
    assert result.exit_code == 2
    assert "tools.json" in result.stderr


def test_invalid_utf8_is_rejected(run_parse):
    assert "not UTF-8" in run_parse(b'weather("\xff")').stderr
