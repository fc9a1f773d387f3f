"""The `local/` provider with a real small model, and its token decoding without one."""

import importlib.util
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from pydantic import BaseModel
lazy from huggingface_hub.errors import HfHubHTTPError

from duly.actions import OutputAction
from duly.models import ContextTooLong, Media, Message, Model, ModelError, NotConfigured, Unavailable, UnknownModel
from duly.models.codecs.base import ReplyBuilder, get_catalog
from duly.models.local.engine import find_model_directory
from duly.models.local.model import TokenDecoder, build_chat_messages
from tests.models.helpers import SMALL_MODEL, WEATHER, ModelCaller, make_action, make_request
from tests.support.requirements import skip_or_fail

SWITCH = make_action("lamp.switch", "Switch the lamp.", state={"enum": ["on", "off"]})


@pytest.fixture(scope="module")
def directory():
    if not importlib.util.find_spec("mistralrs"):
        skip_or_fail("the local extra is not installed")
    try:
        return find_model_directory(SMALL_MODEL)
    except (Unavailable, UnknownModel) as error:
        skip_or_fail(str(error))


@pytest.fixture
def small_model(directory):
    return Model(f"local/{SMALL_MODEL}", max_tokens=100)


def decode_tokens(tokens, actions=()):
    decoder = TokenDecoder(ReplyBuilder(make_request(), get_catalog(tuple(actions), "grammar")))
    for token in tokens:
        decoder.add_token(token)
    return decoder


def test_required_call_is_constrained_to_action_space(small_model, call_model):
    reply = call_model(small_model, "Write a poem. No JSON!", [SWITCH], required=True, stream=True)
    [call] = reply.message.calls
    assert (call.name, reply.finish, call_model.get_streamed_text(0)) == ("lamp.switch", "stop", call.arguments)
    assert json.loads(call.arguments) in ({"state": "on"}, {"state": "off"})
    assert reply.usage.input_tokens > reply.usage.output_tokens > 0


def test_async_caller_extracts_typed_value(small_model):
    class Person(BaseModel):
        name: str
        age: int

    output = OutputAction("person", Person)
    [call] = ModelCaller(blocking=False)(small_model, "John is 25.", [output], required=True).message.calls
    assert output.parse_value(call.arguments) == Person(name="John", age=25)


def test_optional_call_allows_text_reply(directory, call_model):
    reply = call_model(Model(f"local/{SMALL_MODEL}", max_tokens=3), "Hello, how are you?", [WEATHER])
    assert reply.message.text and not reply.message.calls
    assert reply.finish == "length"


def test_repetition_stops_generation(directory, call_model):
    endless = {"grammar": 'start: " again"~900', "grammar_type": "lark"}
    reply = call_model(Model(f"local/{SMALL_MODEL}", extra_body=endless))
    assert reply.cut_off and reply.usage.output_tokens < 300


def test_unsupported_input_raises_specific_error(small_model, call_model):
    with pytest.raises(ContextTooLong):
        call_model(small_model, "word " * 9000)
    with pytest.raises(ModelError, match="only text"):
        call_model(small_model, [Message("user", (Media.from_bytes(b"%PDF-1.7"),))])


def test_cached_model_loads_offline_without_output(directory):
    program = f"from duly.models.local.engine import load_engine; load_engine({SMALL_MODEL!r})"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=offline)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(("status", "error_type"), [(404, UnknownModel), (None, Unavailable)])
def test_download_failure_is_classified(directory, call_model, monkeypatch, status, error_type):
    error = HfHubHTTPError("Not found", response=Mock(status_code=404, headers={})) if status else OSError("no route")
    monkeypatch.setattr("huggingface_hub.list_repo_files", Mock(side_effect=error))
    with pytest.raises(error_type, match=r"local/nobody/nothing.*Hugging Face"):
        call_model("local/nobody/nothing")


def test_missing_incomplete_or_invalid_directory_is_reported(directory, call_model, tmp_path):
    with pytest.raises(UnknownModel, match="neither a directory"):
        call_model(f"local/{tmp_path}/absent")
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        with pytest.raises(UnknownModel, match=f"has no {file}"):
            call_model(f"local/{tmp_path}")
        (tmp_path / file).write_text("{}")
    with pytest.raises(ModelError, match="could not be loaded"):
        call_model(f"local/{tmp_path}")


def test_missing_extra_error_includes_install_command(call_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(NotConfigured, match=r"duly\[local\]"):
        call_model("local/some/model")


@pytest.mark.parametrize("size", [1, 2, 3, 7, 200])
def test_call_is_decoded_for_any_token_size(size):
    text = '{"action": "get_weather", "arguments": {"city": "}}"}}'
    builder = decode_tokens([text[start : start + size] for start in range(0, len(text), size)], [WEATHER]).builder
    assert builder.calls[0].arguments == "".join(delta.text for delta in builder.deltas) == '{"city": "}}"}'


def test_repetition_detection_ignores_structured_output():
    rows = [token for number in range(200) for token in ('{"', "n", '":', " ", *str(number), "},")]
    assert not decode_tokens(rows).is_repeating
    assert not decode_tokens(["[", *["0", ",", " "] * 12]).is_repeating
    assert decode_tokens([*rows, *["I", " am", " a", " model", "."] * 30]).is_repeating


def test_tool_media_is_replaced_with_note():
    result = Message("tool", ("A map.", Media.from_bytes(b"\x89PNG")), call_id="c", name="get_map")
    [message] = build_chat_messages(make_request([result], required=True), get_catalog((), "grammar"))
    assert message["content"] == "Result of get_map: A map.\n[image/png omitted: this model reads only text]"
