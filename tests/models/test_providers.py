"""Model names, URLs, API keys and provider-specific behaviour."""

import pickle
import re

import pytest

import duly
from duly.models import BadKey, Call, Message, Model, NotConfigured, resolve_model
from duly.models.providers import PROVIDERS
from tests.models.helpers import FACTORIAL, WEATHER, make_completion
from tests.support.provider_server import MockResponse

HISTORY = [
    Message("user", "Hi"),
    Message("assistant", "", (Call("toolu_01D7FLrfh4", "math.factorial", '{"n": 5}'),)),
    Message("tool", "120", call_id="toolu_01D7FLrfh4", name="math.factorial"),
    Message("user", "And 6?"),
]


def get_request_url(name, **options):
    """Return the URL of the model's requests, without sending one."""
    return Model(name, **{"api_key": "k"} | options)._responder.get_endpoint().config.url


@pytest.mark.parametrize(
    ("name", "base_url", "url"),
    [
        ("openai/m", None, "https://api.openai.com/v1/responses"),
        ("openai/m", "https://eu.api.openai.com/v1", "https://eu.api.openai.com/v1/responses"),
        ("openai/m", "http://box/v1/", "http://box/v1/chat/completions"),
        ("openai/m", "http://box/v1/chat/completions", "http://box/v1/chat/completions"),
        ("openai-chat/m", None, "https://api.openai.com/v1/chat/completions"),
        ("openai-responses/m", "http://box/v1", "http://box/v1/responses"),
        ("anthropic/m", None, "https://api.anthropic.com/v1/messages"),
        ("anthropic/m", "http://box/anthropic/v1", "http://box/anthropic/v1/messages"),
        ("google/m", None, "https://generativelanguage.googleapis.com/v1beta/interactions"),
        ("azure/m", "https://box/?api-version=preview", "https://box/openai/v1/chat/completions?api-version=preview"),
        ("groq/m", None, "https://api.groq.com/openai/v1/chat/completions"),
        ("groq/m", "http://box/v1", "http://box/v1/chat/completions"),
        ("ollama/qwen3:8b", None, "http://localhost:11434/v1/chat/completions"),
    ],
)
def test_name_and_base_url_determine_request_url(name, base_url, url):
    assert get_request_url(name, base_url=base_url) == url


@pytest.mark.parametrize("name", [name for name, provider in PROVIDERS.items() if provider.api == "chat"])
def test_provider_reads_only_its_own_variables(server, call_model, monkeypatch, name):
    for provider in PROVIDERS.values():
        monkeypatch.setenv(provider.key_variables[0], f" key-in-{provider.key_variables[0]}\n")
    monkeypatch.setenv(PROVIDERS[name].url_variable, server.url)
    server.set_responses(make_completion())
    call_model(f"{name}/vendor/model", HISTORY, [WEATHER], required=True)
    [sent] = server.received
    assert re.findall(r"key-in-(\w+)", str(sent.headers)) == [PROVIDERS[name].key_variables[0]]
    assert sent.body["model"] == "vendor/model"
    assert sent.body["tools"][0]["function"]["strict"] is PROVIDERS[name].supports_strict
    assert ("tool_choice" in sent.body) == (name not in ("deepseek", "dashscope", "moonshot", "zhipu", "ollama"))


def test_environment_key_is_not_sent_to_custom_base_url(server, call_model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-openai")
    server.set_responses(MockResponse({}, 401))
    with pytest.raises(BadKey, match="api_key="):
        call_model(Model("openai/m", base_url=server.url))
    assert "key-of-openai" not in str(server.received[0].headers)


def test_environment_is_read_on_each_request(server, call_model, monkeypatch):
    model = Model("openai/m")
    server.set_responses(make_completion())
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    for key in ("first", "second"):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        call_model(model)
    monkeypatch.setenv("DULY_MODEL", "openai/default")
    call_model(None)
    assert [sent.headers["Authorization"] for sent in server.received[:2]] == ["Bearer first", "Bearer second"]
    assert server.received[2].body["model"] == "default"


@pytest.mark.parametrize(
    ("host", "url"), [("box", "http://box:11434"), ("box:80", "http://box:80"), ("https://box", "https://box")]
)
def test_ollama_host_defaults_scheme_and_port(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert get_request_url("ollama/m") == f"{url}/v1/chat/completions"


def test_used_model_can_be_pickled(server, model, call_model):
    server.set_responses(make_completion())
    assert call_model(model) == call_model(pickle.loads(pickle.dumps(model)))


def test_mistral_call_ids_and_message_order(server, call_model):
    server.set_responses(make_completion())
    call_model(Model("mistral/m", base_url=server.url), HISTORY, stream=True)
    body = server.received[0].body
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert re.fullmatch("[A-Za-z0-9]{9}", body["messages"][2]["tool_call_id"])
    assert body["messages"][1]["tool_calls"][0]["id"] == body["messages"][2]["tool_call_id"]
    assert "stream_options" not in body


def test_deepseek_reasoning_content_and_cached_tokens(server, call_model):
    server.set_responses(
        make_completion() | {"usage": {"prompt_tokens": 9, "completion_tokens": 1, "prompt_cache_hit_tokens": 8}}
    )
    assert call_model(Model("deepseek/m", base_url=server.url), HISTORY).usage.cached_tokens == 8
    assert server.received[0].body["messages"][1]["reasoning_content"] == ""


def test_disabled_tool_calling_uses_prompt(server, call_model):
    server.set_responses(make_completion('{"action": "math_factorial", "arguments": {"n": 6}}'))
    model = Model("ollama/m", base_url=server.url, tool_calling=False)
    assert call_model(model, HISTORY, [WEATHER, FACTORIAL], instructions="Be brief.").in_text
    body = server.received[0].body
    system, _, call, result = body["messages"]
    assert set(body) == {"model", "messages"}
    assert all(
        expected_text in system["content"] for expected_text in ("Be brief.", "The weather in a city.", '"city"')
    )
    assert call == {"role": "assistant", "content": '{"action": "math_factorial", "arguments": {"n": 5}}'}
    assert result["role"] == "user" and "120" in result["content"] and "And 6?" in result["content"]


def test_unsupported_tools_error_switches_to_prompt(server, call_model, caplog):
    server.set_responses(
        MockResponse({"error": {"message": "library/gemma:2b does not support tools"}}, 400), make_completion()
    )
    model = Model("ollama/gemma:2b", base_url=server.url)
    assert call_model(model, "Hi", [WEATHER]).in_text and call_model(model, "Hi", [WEATHER]).in_text
    assert ["tools" in sent.body for sent in server.received] == [True, False, False]
    assert "no tool calling" in caplog.text


@pytest.mark.parametrize(
    ("spec", "options", "expected_text"),
    [
        ("gpt-5-mini", {}, "provider/name"),
        ("antropic/m", {}, "Did you mean `anthropic`"),
        ("anthropic/m", {}, "ANTHROPIC_API_KEY"),
        ("azure/m", {}, "AZURE_OPENAI_ENDPOINT"),
        ("vllm/m", {"base_url": "localhost:8000"}, "http://"),
        ("vllm/m", {"base_url": "http://box:port"}, "http://"),
        ("vllm/m", {"base_url": "http://me:secret@box"}, "credentials"),
        ("vllm/m", {"api_key": "secret\nX-More: 1"}, "line break"),
        ("vllm/m", {"proxy": "socks5://me:secret@box"}, "socks5"),
        ("vllm/m", {"proxy": "http://me:secret@box:port"}, "proxy"),
    ],
)
def test_invalid_setting_error_omits_secret(spec, options, expected_text):
    with pytest.raises(NotConfigured, match=expected_text) as caught:
        get_request_url(spec, **{"api_key": None} | options)
    assert "secret" not in str(caught.value)


def test_missing_model_and_unknown_option_errors_suggest_fix():
    for empty_spec in (None, "", []):
        with pytest.raises(NotConfigured, match="DULY_MODEL"):
            resolve_model(empty_spec)
    with pytest.raises(TypeError, match="Did you mean `temperature`"):
        Model("openai/m", temprature=0)


def test_llama_cpp_uses_response_format_after_ignoring_tools(server):
    model = Model("llamacpp/m", base_url=server.url)
    server.set_responses(
        make_completion("He is 25."), make_completion('{"value": "old"}'), make_completion('{"value": 25}')
    )
    assert duly.extract(int, "How old is John?", model=model) == 25
    assert duly.extract(int, "And now?", model=model, retries=0) == 25
    first, *later = (received.body for received in server.received)
    assert "tools" in first and "response_format" not in first
    for body in later:
        assert not body.keys() & {"tools", "tool_choice"}
        assert body["response_format"]["json_schema"]["schema"]["required"] == ["value"]
        assert '"value"' in body["messages"][0]["content"]
    assert "invalid_value" in later[1]["messages"][-1]["content"]
