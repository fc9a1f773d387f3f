"""Fakes of the four APIs. The official SDKs' types validate each request and each response."""

import json
from dataclasses import dataclass

import anthropic.types as claude
from anthropic.types import message_create_params
from google.genai._gaos.types import interactions as google
from openai.types import chat, responses
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from pydantic import TypeAdapter

from tests.models.sdk_types import find_type_errors
from tests.support.provider_server import MockResponse, make_sse_response

SIGNATURE = "c2lnbmVkLWJ5LXRoZS1wcm92aWRlcg=="
# Gemini accepts it on a call, although the SDK's type has no such field.
PLACEHOLDER_SIGNATURE_FIELD = b',"signature":"skip_thought_signature_validator"'


@dataclass
class ReplySpec:
    """A fake reply. `calls` are (id, name, arguments). Usage is 100 input (60 cached), 30 output (10 reasoning)."""

    text: str = ""
    calls: tuple = ()
    has_reasoning: bool = False
    finish: str = "stop"


def split_text(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


class FakeApi:
    extensions = ()

    def __init__(self):
        self.type_errors = []
        self.parse_reply, self.parse_event = (
            TypeAdapter(reply_type).validate_python for reply_type in self.reply_types
        )

    def make_handler(self, spec):
        def handle_request(received):
            body = json.loads(received.raw.replace(PLACEHOLDER_SIGNATURE_FIELD, b""))
            self.type_errors += [
                type_error
                for type_error in find_type_errors(body, self.request_type)
                if not type_error.endswith(self.extensions)
            ]
            streamed = body.get("stream")
            parse, payloads = (
                (self.parse_event, [*self.build_events(spec)])
                if streamed
                else (self.parse_reply, [self.build_response(spec)])
            )
            try:
                assert not any("is_unknown" in repr(parse(value)) for value in payloads)
            except (ValueError, AssertionError) as error:
                self.type_errors.append(f"the SDK cannot parse {payloads}: {error}")
            return make_sse_response(*payloads) if streamed else MockResponse(payloads[0])

        return handle_request


class ChatApi(FakeApi):
    model, variable, path = "openai-chat/m", "OPENAI", "/v1/chat/completions"
    request_type = completion_create_params.CompletionCreateParams
    reply_types = chat.ChatCompletion, chat.ChatCompletionChunk
    extensions = ("reasoning_content is unknown",)

    def build_envelope(self, object_type, choices, **options):
        return {"id": "c", "object": object_type, "created": 1, "model": "m", "choices": choices, **options}

    def build_response(self, spec):
        message = {"role": "assistant", "content": spec.text or None}
        if spec.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in spec.calls
            ]
        if spec.has_reasoning:
            message["reasoning_content"] = SIGNATURE
        finish = {"refusal": "content_filter"}.get(spec.finish, spec.finish)
        usage = {
            "prompt_tokens": 100,
            "completion_tokens": 30,
            "total_tokens": 130,
            "prompt_tokens_details": {"cached_tokens": 60},
            "completion_tokens_details": {"reasoning_tokens": 10},
        }
        return self.build_envelope(
            "chat.completion", [{"index": 0, "message": message, "finish_reason": finish}], usage=usage
        )

    def build_events(self, spec):
        response = self.build_response(spec)
        deltas = [{"reasoning_content": piece} for piece in split_text(SIGNATURE * spec.has_reasoning)]
        deltas += [{"content": piece} for piece in split_text(spec.text)]
        for index, (id, name, arguments) in enumerate(spec.calls):
            deltas.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": ""}}]})
            deltas += [{"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in split_text(arguments)]
        for delta in deltas:
            yield self.build_envelope("chat.completion.chunk", [{"index": 0, "delta": delta}])
        end = {"index": 0, "delta": {}, "finish_reason": response["choices"][0]["finish_reason"]}
        yield self.build_envelope("chat.completion.chunk", [end])
        yield self.build_envelope("chat.completion.chunk", [], usage=response["usage"])


class ResponsesApi(FakeApi):
    model, variable, path = "openai-responses/m", "OPENAI", "/v1/responses"
    request_type = response_create_params.ResponseCreateParams
    reply_types = responses.Response, responses.ResponseStreamEvent

    def build_response(self, spec):
        output = [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}
        ] * spec.has_reasoning
        if spec.text or spec.finish == "refusal":
            part = {"type": "output_text", "text": spec.text, "annotations": []}
            part = {"type": "refusal", "refusal": "No."} if spec.finish == "refusal" else part
            output.append({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]})
        for id, name, arguments in spec.calls:
            output.append({"type": "function_call", "id": "fc", "call_id": id, "name": name, "arguments": arguments})
        return {
            **{"id": "r", "object": "response", "created_at": 1, "model": "m", "output": output},
            **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None},
            "status": "incomplete" if spec.finish == "length" else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if spec.finish == "length" else None,
            "usage": {
                "input_tokens": 100,
                "output_tokens": 30,
                "total_tokens": 130,
                "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 10},
            },
        }

    def build_events(self, spec):
        response = self.build_response(spec)
        for index, item in enumerate(response["output"]):
            location = {"output_index": index, "sequence_number": 0, "item_id": item["id"]}
            empty = {key: "" for key in ("arguments", "encrypted_content") if key in item}
            yield {"type": "response.output_item.added", "item": item | empty, **location}
            for piece in split_text(item.get("arguments", "")):
                yield {"type": "response.function_call_arguments.delta", "delta": piece, **location}
            for piece in split_text(spec.text if item["type"] == "message" else ""):
                yield {
                    "type": "response.output_text.delta",
                    "delta": piece,
                    "content_index": 0,
                    "logprobs": [],
                    **location,
                }
            yield {"type": "response.output_item.done", "item": item, **location}
        yield {"type": f"response.{response['status']}", "response": response, "sequence_number": 0}


class AnthropicApi(FakeApi):
    model, variable, path = "anthropic/m", "ANTHROPIC", "/v1/messages"
    request_type = message_create_params.MessageCreateParams
    reply_types = claude.Message, claude.RawMessageStreamEvent

    def build_response(self, spec):
        content = [{"type": "thinking", "thinking": "Let me see.", "signature": SIGNATURE}] * spec.has_reasoning
        content += [{"type": "text", "text": spec.text}] * bool(spec.text)
        content += [{"type": "tool_use", "id": i, "name": n, "input": json.loads(a)} for i, n, a in spec.calls]
        return {
            **{"id": "m", "type": "message", "role": "assistant", "model": "m", "content": content},
            "stop_reason": {"stop": "end_turn", "length": "max_tokens"}.get(spec.finish, spec.finish),
            "usage": {
                "input_tokens": 35,
                "cache_creation_input_tokens": 5,
                "cache_read_input_tokens": 60,
                "output_tokens": 30,
                "output_tokens_details": {"thinking_tokens": 10},
            },
        }

    def build_events(self, spec):
        response, arguments = self.build_response(spec), iter([call[2] for call in spec.calls])
        start = {"content": [], "stop_reason": None, "usage": response["usage"] | {"output_tokens": 1}}
        yield {"type": "message_start", "message": response | start}
        for index, block in enumerate(response["content"]):
            texts = [key for key in ("thinking", "signature", "text") if key in block]
            deltas = [{"type": f"{key}_delta", key: piece} for key in texts for piece in split_text(block[key])]
            empty = dict.fromkeys(texts, "") or {"input": {}}
            if not texts:
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in ["", *split_text(next(arguments))]]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": response["stop_reason"]},
            "usage": {"output_tokens": 30},
        }
        yield {"type": "message_stop"}


class GeminiApi(FakeApi):
    model, variable, path = "gemini/gemini-flash-latest", "GOOGLE_GEMINI", "/v1beta/interactions"
    request_type = google.CreateModelInteractionParam
    reply_types = google.Interaction, google.InteractionSSEEvent

    def build_response(self, spec):
        steps = [{"type": "thought", "signature": SIGNATURE}] * spec.has_reasoning
        steps += [{"type": "model_output", "content": [{"type": "text", "text": spec.text}]}] * bool(spec.text)
        steps += [{"type": "function_call", "id": i, "name": n, "arguments": json.loads(a)} for i, n, a in spec.calls]
        if spec.finish == "refusal":
            steps.append({"type": "model_output", "error": {"code": 3, "message": "Blocked: PROHIBITED_CONTENT"}})
        usage = {
            "total_input_tokens": 100,
            "total_cached_tokens": 60,
            "total_output_tokens": 20,
            "total_thought_tokens": 10,
        }
        status = "incomplete" if spec.finish == "length" else "requires_action" if spec.calls else "completed"
        return {"id": "i", "status": status, "steps": steps, "usage": usage}

    def build_events(self, spec):
        response, arguments = self.build_response(spec), iter([call[2] for call in spec.calls])
        yield {"event_type": "interaction.created", "interaction": {"id": "i", "status": "in_progress"}}
        for index, step in enumerate(response.pop("steps")):
            start, deltas = step, []
            if "signature" in step:
                start, deltas = {"type": "thought"}, [{"type": "thought_signature", "signature": SIGNATURE}]
            elif "content" in step:
                start, deltas = {"type": "model_output"}, [{"type": "text", "text": p} for p in split_text(spec.text)]
            elif "arguments" in step:
                start = step | {"arguments": {}}
                deltas = [{"type": "arguments_delta", "arguments": piece} for piece in split_text(next(arguments))]
            yield {"event_type": "step.start", "index": index, "step": start}
            yield from ({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas)
            yield {"event_type": "step.stop", "index": index}
        yield {"event_type": "interaction.completed", "interaction": response}


FAKE_APIS = {"chat": ChatApi(), "responses": ResponsesApi(), "anthropic": AnthropicApi(), "gemini": GeminiApi()}
