"""Requests that a provider would reject are corrected in advance, or after its error and then remembered."""

import hashlib
import json
import re

import pytest
from pydantic import create_model

import duly
from duly.models import Media, Message, Model, ModelError
from tests.models.fake_apis import FAKE_APIS, SIGNATURE, ReplySpec
from tests.models.helpers import FACTORIAL, WEATHER, make_completion
from tests.support.provider_server import MockResponse

CLAUDE = FAKE_APIS["anthropic"]
HELLO = CLAUDE.build_response(ReplySpec("Hello."))
TOOLS_WITH_REASONING = (
    "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


def make_error(message, status=400):
    return MockResponse({"error": {"type": "invalid_request_error", "message": message}}, status)


def make_model(server, name, **options):
    return Model(name, base_url=f"{server.url}/v1", api_key="key-of-the-test", **options)


def get_paths(server):
    return [request.path.rpartition("/")[2] for request in server.received]


class BindingServer:
    """Signs each thinking block with everything before it, and rejects a block that follows anything else."""

    def __init__(self, server, *steps):
        self.steps, self.rejection_count, self.block_counts = list(steps), 0, []
        server.set_responses(self.handle_request)

    @staticmethod
    def sign(body, turn_count):
        prefix = json.dumps([body.get("system"), body.get("tools"), body["messages"][:turn_count]])
        return hashlib.sha256(prefix.encode()).hexdigest()

    def handle_request(self, request):
        body = request.body
        signatures = [
            (index, block["signature"])
            for index, turn in enumerate(body["messages"])
            for block in turn["content"]
            if block["type"] == "thinking"
        ]
        if any(signature != self.sign(body, index) for index, signature in signatures):
            self.rejection_count += 1
            return make_error(
                "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            )
        self.block_counts.append(len(signatures))
        step = self.steps.pop(0)
        calls = [] if step == "Done." else [(f"toolu_{len(self.steps)}", step, "{}")]
        reply = CLAUDE.build_response(ReplySpec("" if calls else step, calls, has_reasoning=True))
        return json.loads(json.dumps(reply).replace(SIGNATURE, self.sign(body, len(body["messages"]))))


@duly.read
def list_orders() -> str:
    """List the orders."""
    return "order " * 100


@pytest.mark.parametrize(("model_id", "rejection_count"), [("claude-sonnet-5-5", 0), ("alias", 1)])
def test_handoff_removes_only_stale_thinking_blocks(server, model_id, rejection_count):
    claude = BindingServer(server, *["transfer_to_billing", "list_orders", "list_orders", "Done."] * 2)
    model = make_model(server, f"anthropic/{model_id}")
    billing = duly.Agent(model, name="billing", instructions="Billing.", tools=[list_orders])
    triage = duly.Agent(model, handoffs=[billing])
    assert [triage.run(prompt).output for prompt in ("Hi", "Hello")] == ["Done.", "Done."]
    assert (claude.rejection_count, claude.block_counts) == (rejection_count, [0, 0, 1, 2] * 2)


def test_trim_removes_stale_thinking_blocks(server):
    claude = BindingServer(server, *["list_orders"] * 10, "Done.")
    agent = duly.Agent(make_model(server, "anthropic/claude-opus-5-5"), tools=[list_orders], context_tokens=2000)
    assert (agent.run("Hi").output, claude.rejection_count) == ("Done.", 0)
    first_trim = claude.block_counts.index(0, 1)
    assert claude.block_counts[first_trim + 1] == 1


@pytest.mark.parametrize(("instructions", "block_count"), [("Be brief.", 2), ("Be kind.", 0)])
def test_stored_thinking_blocks_are_sent_only_under_same_instructions(server, instructions, block_count):
    claude = BindingServer(server, "list_orders", "Done.", "Done.")

    def make_agent(text):
        return duly.Agent(make_model(server, "anthropic/claude-sonnet-5-5"), tools=[list_orders], instructions=text)

    history = json.loads(json.dumps(make_agent("Be brief.").run("Hi").messages))
    make_agent(instructions).run("And?", history=history)
    assert (claude.rejection_count, claude.block_counts[-1]) == (0, block_count)


def test_earlier_claude_keeps_thinking_blocks_under_new_instructions(server, call_model):
    server.set_responses(CLAUDE.build_response(ReplySpec("Hello.", has_reasoning=True)))
    model = make_model(server, "anthropic/claude-haiku-4-5-20251001", temperature=0)
    messages = [Message("user", "Hi"), call_model(model).message, Message("user", "And?")]
    call_model(model, messages, instructions="Be kind.")
    assert SIGNATURE.encode() in server.received[1].raw and server.received[1].body["temperature"] == 0


@pytest.mark.parametrize(("field_count", "is_strict"), [(12, True), (13, False)])
def test_type_with_many_optional_fields_is_not_strict(server, field_count, is_strict):
    shape = create_model("Form", **{f"field_{index}": (str, "") for index in range(field_count)})
    server.set_responses(CLAUDE.build_response(ReplySpec('{"field_1": "a"}')))
    assert duly.extract(shape, "a", model=make_model(server, "anthropic/m")).field_1 == "a"
    [sent] = server.received
    assert ("output_config" in sent.body or sent.body["tools"][0]["strict"]) is is_strict


def test_complex_schema_loses_strict_mode_and_other_schemas_keep_it(server, call_sync_or_async):
    server.set_responses(make_error("Schema is too complex."), HELLO)
    model = make_model(server, "anthropic/m", retries=0)
    for action in WEATHER, WEATHER, FACTORIAL:
        call_sync_or_async(model, "Hi", [action])
    assert [request.body["tools"][0]["strict"] for request in server.received] == [True, False, False, True]


@pytest.mark.parametrize("name", ["azure/m", "openai/m"])
def test_tools_with_reasoning_move_to_responses_api(server, call_sync_or_async, name):
    reply = FAKE_APIS["responses"].build_response(ReplySpec("Hello.", has_reasoning=True))
    server.set_responses(make_error(TOOLS_WITH_REASONING), reply)
    model = make_model(server, name, reasoning_effort="low")
    messages = [Message("user", "Hi"), call_sync_or_async(model, "Hi", [WEATHER]).message, Message("user", "And?")]
    call_sync_or_async(model, messages, [WEATHER])
    assert get_paths(server) == ["completions", "responses", "responses"]
    assert server.received[2].body["reasoning"] == {"effort": "low"} and SIGNATURE.encode() in server.received[2].raw


def test_server_without_responses_api_gets_tools_without_reasoning(server, call_model, caplog):
    server.set_responses(make_error(TOOLS_WITH_REASONING), make_error("Not Found", 404), make_completion())
    model = make_model(server, "openai/m", reasoning_effort="low")
    for actions in [WEATHER], [WEATHER], []:
        call_model(model, "Hi", actions)
    assert get_paths(server) == ["completions", "responses", *["completions"] * 3]
    assert [request.body["reasoning_effort"] for request in server.received[2:]] == ["none", "none", "low"]
    assert caplog.text.count('reasoning_effort="none"') == 1


@pytest.mark.parametrize(
    ("name", "options", "message", "rejected", "accepted"),
    [
        ("anthropic/m", {"temperature": 0}, "`temperature` is deprecated for this model.", "temperature", "model"),
        ("openai/m", {"top_p": 0.5}, "Unsupported parameter: 'top_p' is not supported.", "top_p", "model"),
        ("openai/m", {"max_tokens": 9}, "Use 'max_completion_tokens' instead.", "max_tokens", "max_completion_tokens"),
        ("anthropic/m", {}, "max_tokens: 21333 > 8192, which is the maximum allowed", "21333", "8192"),
        ("anthropic/m", {}, "cache_control: Extra inputs are not permitted", "cache_control", "model"),
        ("anthropic/m", {}, "tools.0.custom.eager_input_streaming: Extra inputs are not permitted", "eager", "tools"),
    ],
)
def test_rejected_field_is_adapted_and_remembered(server, call_model, name, options, message, rejected, accepted):
    server.set_responses(make_error(message), HELLO if "anthropic" in name else make_completion())
    model = make_model(server, name, **options)
    for _ in range(2):
        assert call_model(model, "Hi", [WEATHER], cache=True).message.text == "Hello."
    assert [rejected.encode() in request.raw for request in server.received] == [True, False, False]
    assert accepted.encode() in server.received[2].raw


def test_adaptation_that_fails_is_tried_once_and_not_remembered(server, call_model):
    server.set_responses(make_error("Schema is too complex."))
    model = make_model(server, "anthropic/m")
    for _ in range(2):
        with pytest.raises(ModelError, match="too complex"):
            call_model(model, "Hi", [WEATHER])
    assert [request.body["tools"][0]["strict"] for request in server.received] == [True, False] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "`temperature` is deprecated for this model."), ({"temperature": 7}, "Temperature must be less than 2.")],
)
def test_error_that_no_adaptation_fixes_is_not_retried(server, call_model, options, message):
    server.set_responses(make_error(message))
    with pytest.raises(ModelError, match=re.escape(message)):
        call_model(make_model(server, "anthropic/m", **options))
    assert len(server.received) == 1


def test_current_claude_is_sent_no_temperature(server, call_model, caplog):
    server.set_responses(HELLO)
    call_model(make_model(server, "anthropic/claude-sonnet-5", temperature=0))
    assert "temperature" not in server.received[0].body and "does not accept `temperature`" in caplog.text


@pytest.mark.parametrize(("max_tokens", "is_streamed"), [(None, False), (21_333, False), (21_334, True)])
def test_long_anthropic_reply_is_requested_as_stream(server, call_sync_or_async, max_tokens, is_streamed):
    server.set_responses(CLAUDE.make_handler(ReplySpec("Hello, world.")))
    reply = call_sync_or_async(make_model(server, "anthropic/m", max_tokens=max_tokens))
    assert (reply.message.text, reply.finish, call_sync_or_async.deltas) == ("Hello, world.", "stop", [])
    assert server.received[0].body.get("stream", False) is is_streamed


def test_mistral_gets_pdf_as_document_url(server, call_model):
    pdf = Media.from_bytes(b"%PDF-1.7 document", "invoice.pdf")
    server.set_responses(make_completion())
    call_model(make_model(server, "mistral/m"), [Message("user", ("Total?", pdf))])
    assert server.received[0].body["messages"][0]["content"][1] == {"type": "document_url", "document_url": pdf.url}


def test_gemini_gets_placeholder_signature_on_call_of_another_model(server, call_model):
    call = {"id": "a", "function": {"name": "get_weather", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Sunny"}]
    server.set_responses(FAKE_APIS["gemini"].build_response(ReplySpec("Hello.")))
    call_model(make_model(server, "gemini/m"), [Message("user", "Hi"), *map(Message.from_json, history)], [WEATHER])
    assert [(step["type"], step.get("signature")) for step in server.received[0].body["input"][1:]] == [
        ("function_call", "skip_thought_signature_validator"),
        ("function_result", None),
    ]
