"""The prompt, the grammar and the token decoding of a local model."""

from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Any

from duly.concurrency import IOBackend
from duly.core.serialization import format_json
from duly.models.codecs.base import ReplyBuilder, ToolCatalog, build_system_prompt, get_catalog, omit_none
from duly.models.errors import ModelError
from duly.models.local.engine import load_engine
from duly.models.prompting import CALL_SYNTAX_PROMPT, flatten_messages
from duly.models.types import Delta, Message, ModelOptions, Reply, Request, Responder, Usage, generate_call_id

DEFAULT_MAX_TOKENS = 2048

MAX_CYCLE_TOKENS = 100
MIN_CYCLE_REPETITIONS = 6
MIN_REPEATED_TOKENS = 80  # so that a short run of zeros is not a cycle

# Without an example, a small model rarely makes an optional call.
OPTIONAL_CALL_PROMPT = """When no action is needed, answer in plain text.

An example, with other actions:
user: Hi there.
assistant: Hello! How can I help?
user: Set an alarm for 7:00.
assistant: {"action": "set_alarm", "arguments": {"time": "7:00"}}
user: Result of set_alarm: ok
assistant: Your alarm is set for 7:00.
user: How much is a ticket to Rome?
assistant: {"action": "find_price", "arguments": {"item": "ticket to Rome"}}
user: Result of find_price: 40
assistant: A ticket to Rome costs 40."""
AFTER_RESULT_PROMPT = "\n\nTell the user this result in plain words, unless another action is still needed."
AFTER_ANSWER_PROMPT = "\n\nThat is the user's answer. Now send the action that needed it, as JSON."
AFTER_ERROR_PROMPT = (
    "\n\nDo not send the same action again. Correct it, or tell the user in plain words what went wrong."
)

# Weak models often generate unbounded whitespace. `lenient` leaves unsupported schema keywords to validation.
GUIDANCE_OPTIONS = frozendict(
    whitespace_flexible=False, item_separator=", ", key_separator=": ", coerce_one_of=True, lenient=True
)
# Text cannot start like a call, fenced or not, so a model that starts a call must complete a valid one.
TEXT_RULE = r"PROSE: /[^{\[`<\s](.|\n)*/"


class LocalModel(Responder):
    """Generates a reply in this process."""

    def __init__(self, name: str, options: ModelOptions) -> None:
        self.name, self.options = name, options

    async def respond(self, io: IOBackend, request: Request) -> AsyncGenerator[Delta | Reply]:
        builder = ReplyBuilder(request, get_catalog(tuple(request.actions), "grammar"))
        fields, decoder = self._build_request_fields(request, builder.catalog), TokenDecoder(builder)
        engine = await io.call(load_engine, self.name.partition("/")[2])
        chunks = await io.call(engine.start_generation, fields)
        try:
            while chunk := await io.call(partial(engine.read_chunk, chunks)):
                if decoder.decode_chunk(chunk):
                    break
                if request.stream:
                    for delta in builder.deltas:
                        yield delta
                builder.deltas.clear()
        finally:
            del chunks  # otherwise a traceback that references this frame would keep the engine generating
        for delta in builder.deltas if request.stream else ():
            yield delta
        in_text = bool(request.actions and not builder.calls)
        yield Reply(builder.build_message(), builder.usage, builder.finish, in_text, self.name)

    def _build_request_fields(self, request: Request, catalog: ToolCatalog) -> dict[str, Any]:
        if any(message.media for message in request.messages if message.role != "tool"):
            raise ModelError(f"{self.name} accepts only text. For images and PDFs, use a model behind a server.")
        fields = {
            "messages": build_chat_messages(request, catalog),
            "max_tokens": self.options.get("max_tokens") or DEFAULT_MAX_TOKENS,
            "temperature": self.options.get("temperature") or 0,
            "top_p": self.options.get("top_p"),
            "enable_thinking": False,  # the grammar does not allow a reasoning block
        }
        if catalog.entries:
            fields |= {"grammar": catalog.get_encoding(_build_grammar, request.required), "grammar_type": "lark"}
        return omit_none({**fields, **(self.options.get("extra_body") or {})})


def build_chat_messages(request: Request, catalog: ToolCatalog) -> list[dict[str, str]]:
    """Return the messages for the model's chat template."""
    sections = [build_system_prompt(request, is_call_forced=True)]
    if catalog.entries:
        sections.append("\n".join(["These actions are available.", *_describe_actions(catalog), CALL_SYNTAX_PROMPT]))
        sections[-1] += "" if request.required else f"\n{OPTIONAL_CALL_PROMPT}"
    messages = [{"role": "system", "content": "\n\n".join(sections).strip()}] if any(sections) else []
    messages += [{"role": message.role, "content": _format_as_text(message)} for message in flatten_messages(request)]
    if not request.required and request.messages and request.messages[-1].role == "tool":
        result = request.messages[-1]
        prompt = AFTER_ANSWER_PROMPT if result.name == "ask_user" else AFTER_RESULT_PROMPT
        messages[-1]["content"] += AFTER_ERROR_PROMPT if result.is_error else prompt
    return messages


def _format_as_text(message: Message) -> str:
    """Replace the media of a tool result with a note. Raising an error would end a run whose tool has already run."""
    return "\n".join(
        part if isinstance(part, str) else f"[{part.media_type} omitted: this model reads only text]"
        for part in message.parts
    )


def _describe_actions(catalog: ToolCatalog) -> Iterator[str]:
    """Yield names, descriptions and enum values only.

    The grammar already enforces each schema, and a small model that sees JSON Schema copies its keywords to the output.
    """
    for name, (action, translation) in catalog.entries.items():
        parameters = ", ".join(translation.schema.get("properties", ()))
        yield f"- {name}({parameters}): {action.description}".removesuffix(": ")
        yield from dict.fromkeys(_describe_fields(name, translation.schema))


def _describe_fields(name: str, schema: Any) -> Iterator[str]:
    """Yield a line for each field, at any depth, that has a description or an enum."""
    if not isinstance(schema, dict):
        return
    choices = f"One of {', '.join(map(format_json, schema['enum']))}." if "enum" in schema else ""
    if description := f"{schema.get('description', '')} {choices}".strip():
        yield f"  {name}: {description}"
    for child in (schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())):
        yield from _describe_fields(name, child)
    for field, child in (*schema.get("properties", {}).items(), *schema.get("$defs", {}).items()):
        yield from _describe_fields(field, child)


def _build_grammar(catalog: ToolCatalog, is_call_required: bool) -> str:
    """Return an llguidance grammar for one call or, unless `is_call_required`, for text."""
    alternatives, rules = ([], []) if is_call_required else (["PROSE"], [TEXT_RULE])
    for index, (name, (_, translation)) in enumerate(catalog.entries.items()):
        alternatives.append(f'{format_json(_format_call_prefix(name))} arguments{index} "}}"')
        rules.append(
            f"arguments{index}: %json {format_json(translation.schema | {'x-guidance': dict(GUIDANCE_OPTIONS)})}"
        )
    return "\n".join([f"start: {' | '.join(alternatives)}", *rules])


def _format_call_prefix(name: str) -> str:
    """Return the text of a call that precedes its arguments. One `}` follows them."""
    return f'{{"action": "{name}", "arguments": '


class TokenDecoder:
    """Decodes generated tokens into the text or the single call of a reply, and detects repetition."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder = builder
        self._tokens: list[str] = []
        self._buffer = ""  # an incomplete call prefix, or a `}` that may be the call's last character
        # For each distance, the number of consecutive tokens that equal the token at that distance before them.
        self._match_lengths = [0] * (MAX_CYCLE_TOKENS + 1)

    def decode_chunk(self, chunk: Any) -> bool:
        """Decode one chunk from the engine, and return whether the reply has ended."""
        choice = chunk.choices[0]
        if choice.delta.content:
            self.add_token(choice.delta.content)
        if not (choice.finish_reason or self.is_repeating):
            return False
        self.builder.finish = "stop" if choice.finish_reason == "stop" else "length"
        usage = chunk.usage
        self.builder.usage = (
            Usage(usage.prompt_tokens, usage.completion_tokens) if usage else Usage(0, len(self._tokens))
        )
        return True

    def add_token(self, token: str) -> None:
        for distance, earlier_token in enumerate(reversed(self._tokens[-MAX_CYCLE_TOKENS:]), 1):
            self._match_lengths[distance] = self._match_lengths[distance] + 1 if token == earlier_token else 0
        self._tokens.append(token)
        builder, text = self.builder, self._buffer + token
        if not builder.catalog.entries or builder.text_chunks or not (builder.calls or text.startswith("{")):
            builder.append_text(token)
            return
        if not builder.calls:
            name = next((name for name in builder.catalog.entries if text.startswith(_format_call_prefix(name))), None)
            if name is None:
                self._buffer = text
                return
            builder.open_call(generate_call_id(), name)
            text = text.removeprefix(_format_call_prefix(name))
        self._buffer = "}" if text.endswith("}") else ""
        builder.append_arguments(builder.calls[0], text.removesuffix("}"))

    @property
    def is_repeating(self) -> bool:
        """Whether the output is in a cycle, which would continue until the token limit."""
        return any(
            length >= max(distance * (MIN_CYCLE_REPETITIONS - 1), MIN_REPEATED_TOKENS)
            for distance, length in enumerate(self._match_lengths)
        )
