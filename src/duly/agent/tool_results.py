"""The tool results and notes that duly writes for the model, and the functions that recognize them in a history.

A result is compact JSON: the status, the value or the errors, and what the model may do next.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw

from duly.core import TAKEN_STATUSES, Outcome, Problem
from duly.core.results import RECORD_MARKER as RECORD_MARKER
from duly.core.results import REJECTION_PREFIX, split_media
from duly.core.serialization import decode_json, format_json, iter_leaves
from duly.models import Call, Media, Message

DEFAULT_MAX_RESULT_LENGTH = 40_000

# Stored runs and users' histories are parsed by these and by `RECORD_MARKER`, so their text must not change.
HANDOFF_RESULT_PREFIX = '{"status":"success","transferred_to":"'
TRIM_NOTE_PREFIX = f"Earlier messages were left out to save space. {RECORD_MARKER}"

SUCCESS_RESULT = '{"status":"success"}'
PENDING_QUESTION_RESULT = '{"status":"pending","next":"The question was shown to the user."}'
INTERRUPTED_RESULT = '{"status":"unknown","next":"The turn was interrupted. This may or may not have run."}'
LATE_RESULTS_HEADING = "These calls of an earlier turn now have their results. Continue that turn."

PENDING_APPROVAL_HINT = "This has not run. It waits for a person to approve it."
PENDING_DELEGATE_HINT = "This waits for a person. Any writes that it has proposed are listed."
INVALID_CALL_HINT = "Nothing ran. Correct every error and send it again."
ACCEPTED_HINT = "This is in progress and may still fail. Do not send it again, and do not report it as completed."
UNKNOWN_OUTCOME_HINT = "This may have happened. Do not retry it, and do not report it as done or as failed."


def format_tool_result(outcome: Outcome, max_length: int) -> str:
    """Format `outcome` for a consumer that takes only text."""
    return build_tool_result(outcome, max_length)[0]


def build_tool_result(outcome: Outcome, max_length: int, was_pending: bool = False) -> tuple[str, list[Media]]:
    """Return the text of `outcome` for the model, and the images and PDFs that the text refers to as attachments.

    If it `was_pending`, the text includes its arguments, which an approver may have edited.
    """
    result: dict[str, Any] = {"status": outcome.status}
    media: list[Media] = []
    if outcome.status in TAKEN_STATUSES:
        encoded_value, media = outcome.split_media()
        result["value"] = _truncate_json(encoded_value, max_length)
    result |= _describe_outcome(outcome, max_length)
    if was_pending and outcome.status != "rejected":
        result["arguments_as_approved"] = truncate_value(outcome.arguments, max_length)
    return format_json(result), media


def _describe_outcome(outcome: Outcome, max_length: int) -> dict[str, Any]:
    """Return the fields of a result other than its value."""
    result: dict[str, Any] = {"status": outcome.status}
    if outcome.status not in TAKEN_STATUSES:
        result |= {"errors": _format_errors(outcome.errors, max_length), "retryable": outcome.retryable}
    if outcome.operation_id:
        result["operation_id"] = outcome.operation_id
    if outcome.status == "pending" and outcome.preview is not None:
        result["preview"] = truncate_value(outcome.preview, max_length)
    if outcome.verified_at:
        result["verified"] = True
    if outcome.replayed:
        result["replayed"] = True
    if outcome.partial:
        result["partial"] = truncate_value(outcome.partial, max_length)
    if outcome.status == "unknown":
        result |= {"retryable": False, "next": UNKNOWN_OUTCOME_HINT}
    elif outcome.status == "accepted":
        result["next"] = ACCEPTED_HINT
    elif outcome.layer in ("syntax", "schema"):
        result["next"] = INVALID_CALL_HINT
    return result


def format_rejection(problems: Iterable[Problem]) -> str:
    errors = _format_errors(problems, DEFAULT_MAX_RESULT_LENGTH)
    return format_json({"status": "rejected", "errors": errors, "next": INVALID_CALL_HINT})


def format_user_answer(answer: str) -> str:
    return format_json({"status": "success", "answer": answer})


def format_handoff_result(agent_name: str) -> str:
    return f'{HANDOFF_RESULT_PREFIX}{agent_name}"}}'  # a valid agent name needs no escaping


def format_delegate_result(has_output: bool, output: Any, writes: Iterable[Outcome], max_length: int) -> str:
    """Format a delegate's `output` with the outcomes of its `writes`, which its own text may misreport."""
    result: dict[str, Any] = (
        {"status": "success", "value": truncate_value(output, max_length)} if has_output else {"status": "stopped"}
    )
    if records := _build_write_records(writes, max_length):
        result["writes"] = records
    return format_json(result)


def format_pending_approval(operation_id: str, preview: Any, max_length: int) -> str:
    shown = {} if preview is None else {"preview": truncate_value(preview, max_length)}
    return format_json({"status": "pending", "operation_id": operation_id, **shown, "next": PENDING_APPROVAL_HINT})


def format_pending_delegate(writes: Iterable[Outcome], max_length: int) -> str:
    """Format the result of a delegate that is waiting, with the `writes` that it has made so far."""
    records = _build_write_records(writes, max_length)
    return format_json({"status": "pending", "writes": records, "next": PENDING_DELEGATE_HINT})


def format_status_note(heading: str, writes: Iterable[Outcome], max_length: int = DEFAULT_MAX_RESULT_LENGTH) -> str:
    """Format the text of a user message that reports `writes` outside any tool result."""
    return f"{heading} {RECORD_MARKER}" + format_json({"writes": _build_write_records(writes, max_length)})


def build_late_result_messages(results: Iterable[tuple[Call, Message]]) -> list[Message]:
    """Report the results of calls whose placeholders other turns have followed. An answer is the user's own message."""
    records, media, answers, sources = [], list[Media](), [], list[tuple[str, str, str, str]]()
    for call, message in results:
        result = decode_json(message.text)
        records.append({"action": call.name, "arguments": decode_or_keep_text(call.arguments), **result})
        media += message.media
        source = ("error" if message.is_error else "tool", call.name, call.arguments, message.text)
        sources += [source] if message.sources is None else message.sources  # a delegate's output is no source
        answers += [Message("user", result["answer"])] if result.get("answer") else []
    text = f"{LATE_RESULTS_HEADING} {RECORD_MARKER}" + format_json({"writes": records})
    return [Message("user", (text, *media) if media else text, sources=tuple(sources)), *answers] if records else []


def _build_write_records(writes: Iterable[Outcome], max_length: int) -> list[dict[str, Any]]:
    return [
        {"action": outcome.action, "arguments": truncate_value(outcome.arguments, max_length)}
        | _describe_outcome(outcome, max_length)
        for outcome in writes
    ]


def _format_errors(problems: Iterable[Problem], max_length: int) -> Any:
    errors = [
        {"code": problem.code, "message": problem.message} | ({"path": problem.path} if problem.path else {})
        for problem in problems
    ]
    return truncate_value(errors, max_length)


def truncate_value(value: Any, max_length: int) -> Any:
    """Return `value` as JSON values or, above `max_length` characters, as a truncated string that says so."""
    return decode_json(format_json(_truncate_json(split_media(value)[0], max_length)))


def _truncate_json(encoded: str, max_length: int) -> Raw | str:
    text = decode_json(encoded) if len(encoded) > max_length and encoded.startswith('"') else encoded
    if len(text) <= max_length:
        return Raw(encoded)
    return f"{text[:max_length]}… [cut: {len(text) - max_length:,} of {len(text):,} characters are left out]"


def is_rejection_feedback(message: Message) -> bool:
    return message.text.startswith(REJECTION_PREFIX)


def is_trim_note(message: Message) -> bool:
    return message.role == "user" and message.text.startswith(TRIM_NOTE_PREFIX)


def get_handoff_target(message: Message) -> str | None:
    """Return the agent's name if `message` is a handoff's result. A tool's value is nested, so it cannot forge one."""
    if message.role == "tool" and message.text.startswith(HANDOFF_RESULT_PREFIX):
        return message.text.removeprefix(HANDOFF_RESULT_PREFIX).removesuffix('"}')
    return None


def decode_or_keep_text(text: str) -> Any:
    """Decode `text` as JSON, or return it unchanged: a history may come from another program."""
    try:
        return decode_json(text)
    except ValueError, RecursionError:
        return text


def iter_source_parts(messages: Iterable[Message]) -> Iterator[str | Media]:
    """Yield the text and media from users and tools in `messages`, without the model's own or duly's error feedback."""
    for message in messages:
        if message.role == "user" and not is_rejection_feedback(message):
            yield message.text
            yield from message.media
        elif message.role == "tool" and not message.is_error:
            yield from (leaf for _, leaf in iter_leaves(decode_or_keep_text(message.text)) if isinstance(leaf, str))
            yield from message.media
