"""Serialization of messages and media."""

import copy
import json
import pickle

import pytest

from duly.models import Call, Media, Message
from tests.models.helpers import make_completion

PNG = b"\x89PNG\r\n\x1a\nimage"


@pytest.mark.parametrize(
    "message",
    [
        Message("user", ("这是什么？", Media.from_bytes(PNG), Media.from_bytes(b"%PDF-1.7", "发票.pdf"))),
        Message("user", (Media.from_url("https://example.com/a.webp?size=2"),)),
        Message("assistant", "", (Call("c", "pay", '{"sum": 0.10000000000000000001}'),)),
        Message("tool", "no", call_id="c", name="pay", is_error=True),
    ],
)
def test_encoded_message_survives_json_pickle_and_copy(message, server, model, call_model):
    server.set_responses(make_completion())
    call_model(model, [message])
    assert Message.from_json(json.loads(json.dumps(message.to_json()))) == message
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message


def test_media_type_is_detected_from_content(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PNG)
    (tmp_path / "notes.png").write_text("words")
    assert Media.from_file(tmp_path / "photo.jpg").media_type == "image/png"
    with pytest.raises(ValueError, match=r"notes\.png is not"):
        Media.from_file(tmp_path / "notes.png")


@pytest.mark.parametrize(
    "value",
    [
        "Hi",
        {"content": "Hi"},
        {"role": ["user"]},
        {"role": "user", "content": 7},
        {"role": "user", "content": [{"type": "input_audio"}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///photo.png"}}]},
        {"role": "assistant", "tool_calls": [{"name": "pay"}]},
    ],
)
def test_invalid_message_is_rejected(value):
    with pytest.raises(ValueError, match="not"):
        Message.from_json(value)


def test_responses_api_parts_are_parsed():
    url = "https://example.com/a.png"
    parts = [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": url}]
    assert Message.from_json({"role": "user", "content": parts}) == Message("user", ("Hi", Media.from_url(url)))
