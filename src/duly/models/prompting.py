"""Tool calling through the prompt, for models without native support: actions, calls and results become text."""

from duly.actions.types import make_sent_name
from duly.core.serialization import format_json
from duly.models.codecs.base import ToolCatalog, build_system_prompt
from duly.models.types import Call, Message, Request

CALL_SYNTAX_PROMPT = (
    'To take an action, reply with only this JSON: {"action": "<name>", "arguments": {<its arguments>}}'
)
REQUIRED_CALL_PROMPT = "Every reply must be an action."
OPTIONAL_CALL_PROMPT = "You are then told its result. When no action is needed, answer in plain text."


def build_prompted_request(request: Request, catalog: ToolCatalog) -> Request:
    """Return `request` without native tools, with the actions of `catalog` described in its instructions."""
    sections = [build_system_prompt(request, is_call_forced=True)]
    if catalog.entries:
        call_prompt = REQUIRED_CALL_PROMPT if request.required else OPTIONAL_CALL_PROMPT
        sections += [catalog.get_encoding(_describe_actions), f"{CALL_SYNTAX_PROMPT}\n{call_prompt}"]
    instructions = "\n\n".join(filter(None, sections))
    return Request(flatten_messages(request), instructions=instructions, stream=request.stream, cache=request.cache)


def build_format_request(request: Request, catalog: ToolCatalog) -> Request:
    """Return a request whose whole reply is the arguments of the only action in `catalog`.

    The schema is repeated in the prompt, because a grammar constrains the model without being visible to it.
    """
    [(_, translation)] = catalog.entries.values()
    schema_prompt = f"Reply with only JSON that fits this schema: {format_json(translation.schema)}"
    instructions = f"{build_system_prompt(request, is_call_forced=True)}\n\n{schema_prompt}".lstrip()
    return Request(flatten_messages(request), instructions=instructions, stream=request.stream)


def _describe_actions(catalog: ToolCatalog) -> str:
    descriptions = (
        f"{name}: {action.description}".removesuffix(": ")
        + f"\nArguments, as JSON Schema: {format_json(translation.schema)}"
        for name, (action, translation) in catalog.entries.items()
    )
    return "\n\n".join(["These actions are available.", *descriptions])


def flatten_messages(request: Request) -> list[Message]:
    """Return user and assistant messages with calls and results as text. They alternate, as many templates require."""
    messages: list[Message] = []
    for message in request.messages:
        if message.role == "system":
            continue
        if message.calls or message.role == "tool":
            if _flatten_message not in message.encodings:
                message.encodings[_flatten_message] = _flatten_message(message)
            message = message.encodings[_flatten_message]
        if messages and messages[-1].role == message.role:
            message = _merge_messages(messages.pop(), message)
        messages.append(message)
    return messages


def _flatten_message(message: Message) -> Message:
    if message.role == "tool":
        prefix = "Error from" if message.is_error else "Result of"
        text = f"{prefix} {message.name or 'the action'}: {message.text}"
        return Message("user", (text, *message.media) if message.media else text)
    calls = ", ".join(map(_format_call, message.calls))
    return Message("assistant", f"{message.text}\n{calls if len(message.calls) == 1 else f'[{calls}]'}".strip())


def _format_call(call: Call) -> str:
    return f'{{"action": "{make_sent_name(call.name)}", "arguments": {call.arguments or "{}"}}}'


def _merge_messages(first: Message, second: Message) -> Message:
    if isinstance(first.content, str) and isinstance(second.content, str):
        return Message(first.role, f"{first.content}\n\n{second.content}")
    return Message(first.role, first.parts + second.parts)
