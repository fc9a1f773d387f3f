"""Tests against llama.cpp's Chat Completions server with a real model. `.ci/llama` installs both."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import urllib3

import duly
from duly.actions.parsing import parse_arguments
from duly.models import BadKey, ContextTooLong, Message, Model
from tests.models.helpers import make_action
from tests.support.polling import wait_until
from tests.support.postgres import find_free_port
from tests.support.requirements import skip_or_fail

LLAMA_DIRECTORY = Path(os.environ.get("DULY_LLAMA") or Path.home() / ".cache/duly/llama")
SWITCH = make_action("lamp.switch", "Switch the lamp on or off.", state={"enum": ["on", "off"]})


@pytest.fixture(scope="module")
def make_llama_model():
    if not (LLAMA_DIRECTORY / "model.gguf").exists():
        skip_or_fail("llama.cpp and its model are not installed: run .ci/llama")
    port = find_free_port()
    url, options = f"http://127.0.0.1:{port}", f"--port {port} -c 1024 -np 1 -t 1 --api-key right --no-warmup".split()
    template = Path(__file__).with_name("tool_template.jinja")  # the model's own template has no tools
    command = [
        LLAMA_DIRECTORY / "env/bin/llama-server",
        "-m",
        LLAMA_DIRECTORY / "model.gguf",
        "--chat-template-file",
        template,
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_healthy(url))
            assert process.poll() is None, "llama-server did not start"
            yield lambda **options: Model(
                "llamacpp/small", **{"base_url": url, "api_key": "right", "temperature": 0} | options
            )
        finally:
            process.kill()


def is_healthy(url):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200


def test_streamed_and_plain_replies_match_and_report_cached_tokens(make_llama_model, call_sync_or_async):
    question = "What is the capital of France? One word."
    whole, streamed = (
        call_sync_or_async(make_llama_model(max_tokens=12), question, stream=stream) for stream in (False, True)
    )
    assert "Paris" in whole.message.text
    assert whole.message.text == streamed.message.text == call_sync_or_async.get_streamed_text()
    assert streamed.usage.input_tokens == whole.usage.input_tokens > streamed.usage.cached_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_required_call_and_result_round_trip(make_llama_model, call_model, stream):
    history = [Message("user", "Switch the lamp on.")]
    reply = call_model(
        make_llama_model(max_tokens=200, extra_body={"parallel_tool_calls": False}),
        history,
        [SWITCH],
        required=True,
        stream=stream,
    )
    [call] = reply.message.calls
    assert (call.name, reply.cut_off) == ("lamp.switch", False)
    assert SWITCH.validate(parse_arguments(call.arguments))
    history += [reply.message, Message("tool", "The lamp is on.", call_id=call.id, name=call.name)]
    assert call_model(make_llama_model(max_tokens=2), history, [SWITCH]).usage.input_tokens > reply.usage.input_tokens


def test_finish_reason_and_errors_are_classified(make_llama_model, call_model):
    assert call_model(make_llama_model(max_tokens=2), "Tell me a long story.", stream=True).finish == "length"
    with pytest.raises(BadKey):
        call_model(make_llama_model(api_key="wrong"))
    with pytest.raises(ContextTooLong):
        call_model(make_llama_model(), "word " * 2000)


def test_response_format_constrains_model_without_tools(make_llama_model):
    assert duly.extract(
        bool, "Is snow white?", model=make_llama_model(max_tokens=30, tool_calling=False), retries=0
    ) in (
        True,
        False,
    )
