"""Error classification, retries, fallback chains and redaction of secrets."""

import json
import socket
import time
import traceback
from email.utils import formatdate

import pytest
from pydantic import SecretStr

import duly
from duly.models import BadKey, ContextTooLong, Model, ModelError, QuotaExhausted, Refusal, Unavailable, UnknownModel
from tests.models.helpers import WEATHER, make_chunk, make_completion
from tests.support.provider_server import MockResponse, ProviderServer, make_sse_response

KEY = "sk-do-not-print-me"


def make_error_response(status, message="Something broke.", headers=(), **options):
    return MockResponse({"error": {"message": message, **options}}, status, dict(headers))


@pytest.mark.parametrize(
    ("response", "error_type", "attempts"),
    [
        (make_error_response(401, "Incorrect API key provided", code="invalid_api_key"), BadKey, 1),
        (make_error_response(400, "API key not valid. Please pass a valid API key."), BadKey, 1),
        (make_error_response(404, "The model `m` does not exist", code="model_not_found"), UnknownModel, 1),
        (make_error_response(404, "model: m", type="not_found_error"), UnknownModel, 1),
        (make_error_response(400, "Model Not Exist"), UnknownModel, 1),
        (MockResponse({"error": 'model "m" not found, try pulling it first'}, 404), UnknownModel, 1),
        (make_error_response(429, "You exceeded your current quota", code="insufficient_quota"), QuotaExhausted, 1),
        (make_error_response(402, "Insufficient Balance"), QuotaExhausted, 1),
        (make_error_response(400, "prompt is too long: 300000 tokens"), ContextTooLong, 1),
        (make_error_response(400, "Filtered", code="content_filter"), Refusal, 1),
        (make_error_response(400, "Unsupported parameter: top_p"), ModelError, 1),
        (make_error_response(403, "Not in this region"), ModelError, 1),
        (MockResponse({"detail": "Not Found"}, 404), ModelError, 1),
        *((make_error_response(status), Unavailable, 3) for status in (408, 409, 429, 500, 503, 529)),
        (MockResponse(b"<html>Bad gateway</html>", 502), Unavailable, 3),
        (make_error_response(500, headers={"x-should-retry": "false"}), Unavailable, 1),
    ],
)
def test_errors_are_classified_and_only_transient_ones_are_retried(
    server, model, call_sync_or_async, retry_delays, response, error_type, attempts
):
    server.set_responses(response)
    with pytest.raises(ModelError, match=f"openai/m at {server.url}.* HTTP {response.status}") as caught:
        call_sync_or_async(model)
    assert (type(caught.value), caught.value.status, len(server.received)) == (error_type, response.status, attempts)


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic", "gemini"])
@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"", b"[]", b"{}", b"null", b"[" * 9999, b'{"error": "no"}'])
def test_status_200_without_reply_raises_error(server, call_model, provider, body):
    server.set_responses(MockResponse(body))
    with pytest.raises(ModelError, match="HTTP 200 without a reply"):
        call_model(Model(f"{provider}/m", base_url=server.url))


def test_every_retry_after_format_is_honoured(server, call_sync_or_async, retry_delays):
    headers = [{"Retry-After": "7"}, {"retry-after-ms": "1500"}, {"Retry-After": formatdate(time.time() + 50)}]
    headers += [{"Retry-After": "soon"}, {"Retry-After": "nan"}]
    server.set_responses(*(make_error_response(429, headers=given) for given in headers), make_completion())
    assert call_sync_or_async(Model("openai/m", base_url=server.url, retries=5)).message.text == "Hello."
    assert (
        retry_delays[:2] == [7, 1.5] and 10 < retry_delays[2] <= 50 and all(0 < wait <= 8 for wait in retry_delays[3:])
    )
    assert len({sent.raw for sent in server.received}) == 1


def test_excessive_retry_after_raises_without_waiting(server, model, call_model, retry_delays):
    server.set_responses(make_error_response(429, headers={"Retry-After": "3600"}))
    with pytest.raises(Unavailable, match="3600 s"):
        call_model(model)
    assert retry_delays == []


def test_dropped_connection_and_truncated_body_are_retried(server, model, call_sync_or_async, retry_delays):
    server.set_responses(
        MockResponse(then="drop"),
        MockResponse(b'{"choi', headers={"Content-Length": 99}, then="drop"),
        make_completion(),
    )
    assert call_sync_or_async(model).message.text == "Hello."


def test_unresponsive_server_times_out_and_is_disconnected(server, call_sync_or_async):
    server.set_responses(MockResponse(then="hang"))
    with pytest.raises(Unavailable, match="timed out"):
        call_sync_or_async(Model("openai/m", base_url=server.url, timeout=0.2, retries=0))
    assert server.client_disconnected.wait(10)


def test_stalled_stream_is_interrupted(server, call_sync_or_async):
    server.set_responses(make_sse_response(make_chunk(content="Hel"), then="hang"))
    assert call_sync_or_async(Model("openai/m", base_url=server.url, timeout=0.5), stream=True).finish == "interrupted"


def test_connection_error_includes_url(call_sync_or_async, retry_delays):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(Unavailable, match=rf"{url}.*3 attempts") as caught:
            call_sync_or_async(Model("ollama/m", base_url=url))
    assert "timed out" not in str(caught.value)


def test_echoed_secrets_are_redacted(server, call_sync_or_async):
    server.set_responses(make_error_response(401, f"Wrong key {KEY} or token tok-of-the-gateway \x1b[2J"))
    model = Model("openai/m", base_url=server.url, api_key=KEY, headers={"X-Gateway": "Bearer tok-of-the-gateway"})
    with pytest.raises(BadKey) as caught:
        call_sync_or_async(model)
    output = "".join(traceback.format_exception(caught.value)[-1:]) + repr(model)
    assert caught.value.__cause__ is caught.value.__context__ is None
    assert not any(secret in output for secret in (KEY, "tok-of", "\x1b"))


def test_redirect_is_not_followed(server, call_sync_or_async):
    with ProviderServer() as other_server:
        other_server.set_responses(make_completion())
        server.set_responses(MockResponse(b"", 307, {"Location": other_server.url}))
        with pytest.raises(ModelError, match="redirect"):
            call_sync_or_async(Model("anthropic/m", base_url=server.url, api_key=KEY))
        assert other_server.received == []


def test_rejected_tool_choice_is_replaced_by_prompt(server, model, call_model):
    server.set_responses(make_error_response(400, "Thinking mode does not support this tool_choice"), make_completion())
    call_model(model, "Hi", [WEATHER], required=True)
    call_model(model, "Hi", [WEATHER], required=True)
    assert [sent.body.get("tool_choice") for sent in server.received] == ["required", None, None]
    assert "calling one of the tools" in server.received[-1].body["messages"][0]["content"]


def test_error_that_persists_after_adaptation_is_raised(server, model, call_model):
    server.set_responses(make_error_response(400, "tool_choice is wrong, and this model does not support tools"))
    with pytest.raises(ModelError, match="HTTP 400"):
        call_model(model, "Hi", [WEATHER], required=True)
    assert len(server.received) == 2


def test_fallback_uses_first_successful_model_with_its_own_key(server, call_sync_or_async, retry_delays, caplog):
    with ProviderServer() as fallback_server:
        server.set_responses(make_error_response(529))
        fallback_server.set_responses(make_completion("From the fallback."))
        chain = [Model("anthropic/a", base_url=server.url, api_key=KEY), Model("vllm/b", base_url=fallback_server.url)]
        reply = call_sync_or_async(chain)
        assert (reply.message.text, reply.model, len(server.received)) == ("From the fallback.", "vllm/b", 3)
        assert KEY not in str(fallback_server.received[0].headers)
    assert "HTTP 529" in caplog.text


def test_failed_fallback_chain_reports_every_error(server, model, call_model):
    server.set_responses(make_error_response(401))
    with pytest.raises(ModelError, match=r"(?s)ANTHROPIC_API_KEY.*HTTP 401"):
        call_model(["anthropic/a", model])


def test_fallback_is_skipped_after_first_delta(server, model, call_model):
    server.set_responses(make_sse_response(make_chunk(content="Hel"), {"error": "overloaded"}))
    with pytest.raises(Unavailable):
        call_model([model, model], stream=True)
    assert len(server.received) == 1


def test_unpaired_surrogate_is_not_dropped_or_mismatched(server, model, call_model):
    def stream_chunks(*chunks):
        server.set_responses(
            make_sse_response(*(json.dumps(make_chunk(content=piece)) for piece in chunks), make_chunk("stop"))
        )

    stream_chunks("a\ud83d", "b")
    assert call_model(model, stream=True).cut_off
    for chunks in (["a\ud83d", "b\ud83c", "\udf27"], ["a", "\udf27"]):
        stream_chunks(*chunks)
        with pytest.raises(ModelError, match="cannot be decoded"):
            call_model(model, stream=True)


def test_tool_use_failed_output_is_returned_to_model(server, model, call_model):
    def make_tool_use_error(text):
        return make_error_response(400, "Failed to call a function.", code="tool_use_failed", failed_generation=text)

    server.set_responses(
        make_tool_use_error('<function=final_int>{"value": 2'), make_tool_use_error('<function=final_int>{"value": 25}')
    )
    assert duly.extract(int, "John is 25", model=model) == 25
    assert "cut_off" in server.received[1].body["messages"][-1]["content"]
    server.set_responses(make_tool_use_error("Let me"))
    with pytest.raises(ModelError, match="Failed to call"):
        call_model(model, "Hi", [WEATHER])


def test_non_string_api_key_is_rejected():
    with pytest.raises(TypeError, match="get_secret_value"):
        Model("openai/m", api_key=SecretStr(KEY))
