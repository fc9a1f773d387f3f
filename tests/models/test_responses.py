"""Providers' own forms of usage, compaction and error reasons."""

import json

import pytest

from duly.models import ContextTooLong, Model, ModelError, Usage
from tests.models.fake_apis import FAKE_APIS, ReplySpec
from tests.models.helpers import make_chunk, make_completion
from tests.support.provider_server import MockResponse, make_sse_response

COUNTS = {"prompt_tokens": 100, "completion_tokens": 30}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"usage": COUNTS | {"num_cached_tokens": 60}}, Usage(100, 30, 60)),
        ({"x_groq": {"id": "r", "usage": COUNTS}}, Usage(100, 30)),
        ({"usage": COUNTS | {"total_tokens": 500}}, Usage(100, 400)),
        ({"usage": COUNTS | {"total_tokens": 500, "prompt_tokens_details": {"audio_tokens": 370}}}, Usage(100, 30)),
        (
            {"usage": COUNTS | {"prompt_tokens_details": {"cache_write_tokens": 7}}},
            Usage(100, 30, cache_write_tokens=7),
        ),
    ],
    ids=["mistral", "groq", "gemini", "mistral audio", "cache write"],
)
def test_chat_usage_is_read_in_each_form(server, model, call_model, fields, expected):
    server.set_responses(make_completion() | fields, make_sse_response(make_chunk("stop", content="Hi") | fields))
    assert [call_model(model, stream=stream).usage for stream in (False, True)] == [expected, expected]


def test_responses_usage_has_cache_writes(server, call_model):
    response = FAKE_APIS["responses"].build_response(ReplySpec("Hi"))
    response["usage"]["input_tokens_details"]["cache_write_tokens"] = 7
    server.set_responses(response)
    assert call_model(Model("openai-responses/m", base_url=server.url)).usage.cache_write_tokens == 7


def test_streamed_compaction_block_is_kept_whole(server, call_model):
    start, *events = FAKE_APIS["anthropic"].build_events(ReplySpec("Hello."))
    fields = {"content": "A summary.", "encrypted_content": "abc"}
    compaction = [
        {"type": "content_block_start", "index": 9, "content_block": {"type": "compaction", "content": None}},
        {"type": "content_block_delta", "index": 9, "delta": {"type": "compaction_delta", **fields}},
        {"type": "content_block_stop", "index": 9},
    ]
    server.set_responses(make_sse_response(start, *compaction, *events))
    message = call_model(Model("anthropic/m", base_url=server.url), stream=True).message
    assert (message.text, json.loads(message.original.items[0])) == ("Hello.", {"type": "compaction", **fields})


@pytest.mark.parametrize("raw", ["The image is too small.", '{"error": {"message": "The image is too small."}}'])
def test_openrouter_error_has_reason_of_its_provider(server, model, call_model, raw):
    server.set_responses(MockResponse({"error": {"message": "Provider returned error", "metadata": {"raw": raw}}}, 400))
    with pytest.raises(ModelError, match=r"Provider returned error: The image is too small\.$"):
        call_model(model)


@pytest.mark.parametrize(
    ("message", "error_type"),
    [
        ("`max_tokens` exceeds the budget. See https://example.com/thinking#max-tokens-and-context-window", ModelError),
        ("Unknown parameter: 'context_window'.", ModelError),
        ("This model's maximum context length is 8192 tokens.", ContextTooLong),
        ("input length and `max_tokens` exceed context limit: 199000 + 21333 > 200000", ContextTooLong),
        ("Input is too long for requested model.", ContextTooLong),
    ],
)
def test_only_exceeded_context_is_context_too_long(server, model, call_model, message, error_type):
    server.set_responses(MockResponse({"error": {"message": message}}, 400))
    with pytest.raises(ModelError) as raised:
        call_model(model)
    assert raised.type is error_type
