"""What a request may ask for: one new user message, and replies to interrupts. The rest of its body is ignored."""

from base64 import b64decode
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from ag_ui.core import ContentPart, DataSource, ResumeEntry, RunAgentInput, TextPart, UrlSource, UserMessage

from duly.core.errors import validate_identifier
from duly.core.serialization import encode_json
from duly.models import Media

# The id of each message that the server makes starts with this, so that one sent back is never a new prompt.
SERVER_ID_PREFIX = "duly-"
MAX_RESUME_ENTRIES = 100

CONFIRMATION_SCHEMA = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}
ANSWER_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


@dataclass
class RunReplies:
    """The replies to one run's interrupts.

    Attributes:
        confirmations: Whether each write is confirmed, by operation id.
        answers: The answer to each question, by call id.
    """

    confirmations: dict[str, bool] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TurnInput:
    """A validated request.

    Attributes:
        prompt: The parts of the new user message. Empty if there is none.
        request: Identifies `prompt`. It omits `runId`, which a client changes when it retries.
        replies: The replies to interrupts, by the id of the agent's run.
    """

    thread_id: str
    client_run_id: str
    prompt: list[str | Media]
    request: str
    replies: dict[str, RunReplies]


def format_interrupt_id(run_id: str, kind: str, subject_id: str) -> str:
    return f"{run_id}/{kind}/{subject_id}"


def parse_input(body: bytes) -> TurnInput:
    """Parse the JSON of a `RunAgentInput`.

    Raises:
        ValueError: It is invalid. The message is safe to return to the client.
    """
    run_input = RunAgentInput.model_validate_json(body)
    thread_id = validate_identifier("`threadId`", run_input.thread_id)
    prompt, request = list[str | Media](), ""
    match run_input.messages:
        case [*_, UserMessage() as message] if not message.id.startswith(SERVER_ID_PREFIX):
            prompt = [message.content] if isinstance(message.content, str) else list(map(_parse_part, message.content))
            if not any(isinstance(part, Media) or part.strip() for part in prompt):
                raise ValueError("The last message's `content` is empty.")
            request = "agui_" + blake2b(encode_json((thread_id, message.id, prompt)), digest_size=16).hexdigest()
    entries = run_input.resume or []
    if len(entries) > MAX_RESUME_ENTRIES:
        raise ValueError(f"`resume` has {len(entries)} entries, and may have at most {MAX_RESUME_ENTRIES}.")
    replies: dict[str, RunReplies] = {}
    for entry in entries:
        _add_reply(replies, entry)
    return TurnInput(thread_id, run_input.run_id, prompt, request, replies)


def _parse_part(part: ContentPart) -> str | Media:
    if isinstance(part, TextPart):
        return part.text
    if part.type in ("image", "document") and isinstance(part.source, DataSource):
        return Media.from_bytes(b64decode(part.source.value, validate=True))
    if part.type in ("image", "document") and isinstance(part.source, UrlSource):
        return Media.from_url(part.source.value, part.source.mime_type)
    raise ValueError("A `content` part must be text, or an image or a PDF with a `data` or `url` source.")


def _add_reply(replies: dict[str, RunReplies], entry: ResumeEntry) -> None:
    run_id, _, rest = entry.interrupt_id.partition("/")
    kind, _, subject_id = rest.partition("/")
    run_replies = replies.setdefault(run_id, RunReplies())
    payload: Any = entry.payload
    match kind, entry.status, payload:
        case "confirmation", "cancelled", _:
            run_replies.confirmations[subject_id] = False
        case "confirmation", _, {"approved": bool(is_confirmed)} | bool(is_confirmed):
            if isinstance(payload, dict) and len(payload) > 1:  # ignoring an edit would confirm something else
                raise ValueError("The `payload` of a confirmation may have only `approved`.")
            run_replies.confirmations[subject_id] = is_confirmed
        case "question", "cancelled", _:
            pass
        case "question", _, {"answer": str(answer)} | str(answer) if answer.strip():
            run_replies.answers[subject_id] = answer
        case "confirmation" | "question", _, _:
            expected = '{"approved": true or false}' if kind == "confirmation" else '{"answer": "some text"}'
            raise ValueError(f"The `payload` for a {kind} must be {expected}.")
        case _:
            raise ValueError(f"interruptId={entry.interrupt_id!r:.80} is not the id of an interrupt.")
