"""`extract` and `stream`: the model loop with one output action and no tools."""

import re
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, TypeForm, cast, overload

import msgspec

from duly.actions import OutputAction, parsing
from duly.agent.action_sets import ActionSet, get_extraction_actions
from duly.agent.extraction_source import NO_TEXT, ExtractionSource, QuoteSource, Source
from duly.agent.loop import LoopHandler, build_call_step, parse_output, run_loop, to_native_calls
from duly.agent.tool_results import format_rejection
from duly.agent.transcript import Step, StopReason, Transcript
from duly.concurrency import ASYNC_IO, BLOCKING_IO, IOBackend, iterate_sync, run_sync
from duly.core import Layer, Problem, Rejected
from duly.core.serialization import decode_json
from duly.models import (
    NO_USAGE,
    Call,
    ContextTooLong,
    Message,
    ModelError,
    ModelSpec,
    Reply,
    Request,
    Usage,
    generate_call_id,
    resolve_traced_model,
)
from duly.models.errors import log_warning
from duly.models.pricing import RequestUsage, compute_cost
lazy from duly.agent.citations import Citation, CitedOutputAction, get_cited_actions
lazy from duly.agent.quote import has_quote
lazy from duly.agent.streaming import NO_VALUE, PartialOutputParser
lazy from duly.documents import DocumentError

CODE_FENCE_PATTERN = r"(?s)```\w*\s(.*)```"
TOKEN_LIMIT_NOTE = (
    "The reply reached the model's token limit. Raise it with duly.Model(..., max_tokens=...), or ask for less."
)
SCAN_NOTE = "The source has an image or a scan. It has no text, so a passage from it cannot be checked."


type Citations = dict[str, Citation]  # an alias is evaluated lazily, so `Extraction` does not import `Citation`


class Attempt(msgspec.Struct, frozen=True):
    """One reply to `extract`: the `text` that the model wrote, its validation `errors`, and its token `usage`.

    `request_usage` adds the model and the time, which its price depends on.
    """

    text: str
    errors: list[Problem]
    usage: Usage
    request_usage: RequestUsage


@dataclass(frozen=True, slots=True)
class Extraction[T]:
    """The result of `extract` with `details` or `cite`.

    Attributes:
        value: The valid value.
        usage: The total of all requests.
        attempts: Each reply. The last has no errors.
        citations: With `cite`, the passage for each string, number and boolean, by its path, such as `items.0.price`.
    """

    value: T
    usage: Usage
    attempts: list[Attempt]
    citations: Citations = field(default_factory=dict)

    @property
    def cost(self) -> Decimal | None:
        """What all the requests cost in US dollars, or None if a model has no known price."""
        return compute_cost(attempt.request_usage for attempt in self.attempts)


# fmt: off
@overload
def extract[T](shape: TypeForm[T], source: Source, *, model: ModelSpec = ..., instructions: str = ...,
            context: Any = ..., retries: int = ..., details: Literal[False] = ..., cite: Literal[False] = ...) -> T: ...
@overload
def extract[T](shape: TypeForm[T], source: Source, *, model: ModelSpec = ..., instructions: str = ...,
            context: Any = ..., retries: int = ..., details: Literal[True], cite: bool = ...) -> Extraction[T]: ...
@overload
def extract[T](shape: TypeForm[T], source: Source, *, model: ModelSpec = ..., instructions: str = ...,
            context: Any = ..., retries: int = ..., details: bool = ..., cite: Literal[True]) -> Extraction[T]: ...
@overload
def extract(shape: object, source: Source, *, model: ModelSpec = ..., instructions: str = ...,
            context: Any = ..., retries: int = ..., details: bool = ..., cite: bool = ...) -> Any: ...
# fmt: on
def extract(
    shape: Any,
    source: Source,
    *,
    model: ModelSpec = None,
    instructions: str = "",
    context: Any = None,
    retries: int = 2,
    details: bool = False,
    cite: bool = False,
) -> Any:
    """Have a model fill in `shape` from `source`, and return a valid value.

    Args:
        shape: Any type that pydantic knows, or a JSON Schema. `T | None` lets the model report no value.
        source: A text, a file's `Path`, a `Document` or a `Media`; a list of these; or a list of messages.
        model: `provider/name`, a model object, or a list of fallbacks. Default: `DULY_MODEL`.
        instructions: Sent as the system message.
        context: Passed to pydantic's validators as `info.context`.
        retries: How many more requests to make after an invalid reply. Each includes the validation errors.
        details: Return an `Extraction`, which also has the usage and the attempts.
        cite: Require a passage of `source` for each value, and return an `Extraction` with the `citations`.

    Returns:
        The validated value or, with `details` or `cite`, an `Extraction`.

    Raises:
        Rejected: No reply was valid. Its `attempts` lists them all.
        ModelError: The provider returned no reply.
        DocumentError: A file cannot be read, or `source` has no text for `cite` or a `Quote`.
    """
    return run_sync(
        Extractor(BLOCKING_IO, shape, source, model, instructions, context, retries, cite).get_result(details)
    )


# fmt: off
@overload
async def aextract[T](shape: TypeForm[T], source: Source, *, model: ModelSpec = ..., instructions: str = ...,
                   context: Any = ..., retries: int = ...,
                   details: Literal[False] = ..., cite: Literal[False] = ...) -> T: ...
@overload
async def aextract[T](shape: TypeForm[T], source: Source, *, model: ModelSpec = ..., instructions: str = ...,
                   context: Any = ..., retries: int = ...,
                   details: Literal[True], cite: bool = ...) -> Extraction[T]: ...
@overload
async def aextract[T](shape: TypeForm[T], source: Source, *, model: ModelSpec = ..., instructions: str = ...,
                   context: Any = ..., retries: int = ...,
                   details: bool = ..., cite: Literal[True]) -> Extraction[T]: ...
@overload
async def aextract(shape: object, source: Source, *, model: ModelSpec = ..., instructions: str = ...,
                   context: Any = ..., retries: int = ..., details: bool = ..., cite: bool = ...) -> Any: ...
# fmt: on
async def aextract(
    shape: Any,
    source: Source,
    *,
    model: ModelSpec = None,
    instructions: str = "",
    context: Any = None,
    retries: int = 2,
    details: bool = False,
    cite: bool = False,
) -> Any:
    """The async form of `extract`."""
    return await Extractor(ASYNC_IO, shape, source, model, instructions, context, retries, cite).get_result(details)


def stream(
    shape: Any,
    source: Source,
    *,
    model: ModelSpec = None,
    instructions: str = "",
    context: Any = None,
    retries: int = 2,
    cite: bool = False,
) -> Generator[Any]:
    """Like `extract`, with the same arguments and exceptions, but yield partial values as the reply arrives.

    Closing the iterator closes the connection.

    Yields:
        Unvalidated partial values as plain JSON, and last the validated value. None is mutated after it is yielded.
        After an invalid reply, the partial values restart from empty. With `cite`, the last is an `Extraction`.
    """
    return iterate_sync(
        Extractor(BLOCKING_IO, shape, source, model, instructions, context, retries, cite).stream_values()
    )


def astream(
    shape: Any,
    source: Source,
    *,
    model: ModelSpec = None,
    instructions: str = "",
    context: Any = None,
    retries: int = 2,
    cite: bool = False,
) -> AsyncGenerator[Any]:
    """The async form of `stream`."""
    return Extractor(ASYNC_IO, shape, source, model, instructions, context, retries, cite).stream_values()


class Extractor(LoopHandler[Any]):
    """The loop handler of one `extract` or `stream` call."""

    def __init__(
        self,
        io: IOBackend,
        shape: Any,
        source: Source,
        model: ModelSpec,
        instructions: str,
        context: Any,
        retries: int,
        cite: bool,
    ) -> None:
        if retries < 0:
            raise ValueError(f"`retries` must be 0 or more, not {retries}.")
        self._source, self._shape, self._cite = ExtractionSource(source), shape, cite
        self._io, self._model, self._instructions = io, resolve_traced_model(model), instructions
        self._context, self._retries = context, retries
        self._actions = get_extraction_actions(shape)
        if cite:
            self._actions = get_cited_actions(self._actions.offered[0], not isinstance(shape, dict))
        self._output_action = cast(OutputAction, self._actions.offered[0])
        self._quote_source = QuoteSource(self._source.iterate_texts())
        self._transcript = Transcript([])
        self._citations: Citations = {}
        self._attempts: list[Attempt] = []
        self._rejected_layer: Layer = "syntax"
        self._is_streaming = self._reached_token_limit = False

    async def get_result(self, details: bool) -> Any:
        await self._read_source()
        async for _ in run_loop(self, self._transcript):
            pass
        return self._build_result(details)

    async def stream_values(self) -> AsyncGenerator[Any]:
        self._is_streaming = True
        await self._read_source()
        async with aclosing(run_loop(self, self._transcript)) as partial_values:
            async for partial_value in partial_values:
                yield partial_value
        yield self._build_result(details=False)

    async def _read_source(self) -> None:
        source = self._source
        if not (source.is_plain_text and source.has_text()):
            needs_text = self._needs_text()
            await self._io.offload(lambda: source.read_files(include_pdf_media=needs_text))
            if needs_text and not source.has_text():
                raise DocumentError(NO_TEXT)
        self._transcript.messages = source.build_messages()

    def _needs_text(self) -> bool:
        return self._cite or (not isinstance(self._shape, dict) and has_quote(self._shape, self._output_action))

    def _build_result(self, details: bool) -> Any:
        if not (details or self._cite):
            return self._get_value()
        usage = sum((attempt.usage for attempt in self._attempts), NO_USAGE)
        return Extraction(self._get_value(), usage, self._attempts, self._citations)

    def _get_value(self) -> Any:
        if self._transcript.final_step is None:
            rejection = Rejected(self._rejected_layer, self._attempts[-1].errors, self._attempts)
            if self._reached_token_limit:  # the errors are written for the model, and this note for the programmer
                rejection.add_note(TOKEN_LIMIT_NOTE)
            if self._source.has_scans() and self._needs_text():
                rejection.add_note(SCAN_NOTE)
            raise rejection
        return self._transcript.output

    def get_action_set(self, transcript: Transcript) -> ActionSet:
        return self._actions

    def get_stop_reason(self, transcript: Transcript) -> StopReason | None:
        return "steps" if transcript.step_count > self._retries else None

    async def request_reply(self, actions: ActionSet, transcript: Transcript) -> AsyncGenerator[Any]:
        reply = None
        while reply is None:
            request = Request(
                transcript.messages, actions.offered, self._instructions, required=True, stream=self._is_streaming
            )
            try:
                if not self._is_streaming:
                    reply = await self._model.reply(self._io, request)
                    break
                parser, previous_value = PartialOutputParser(self._output_action), NO_VALUE
                async with aclosing(self._model.respond(self._io, request)) as chunks:
                    async for chunk in chunks:
                        if isinstance(chunk, Reply):
                            reply = chunk
                        elif (value := parser.feed(chunk)) is not NO_VALUE and value is not previous_value:
                            yield (previous_value := value)  # it stays the same object while citations arrive
            except ModelError as error:
                if not await self._replace_media_with_text(error):
                    raise
        text = "\n".join([call.arguments for call in reply.message.calls]) or reply.message.text
        self._attempts.append(Attempt(text, [], reply.usage, RequestUsage.from_reply(reply)))
        self._reached_token_limit = reply.finish == "length"
        self.append_reply(reply, actions, transcript)

    async def _replace_media_with_text(self, error: ModelError) -> bool:
        """If the first request was rejected and its media has a text form, use that form and return True.

        Only an error tells that a model reads no images or PDFs, and every server words it differently.
        """
        is_rejected = type(error) in (ModelError, ContextTooLong) or (error.status == 500 and "support" in str(error))
        if self._attempts or not is_rejected or not any(message.media for message in self._transcript.messages):
            return False
        if (messages := await self._io.offload(self._source.build_text_messages)) is None:
            return False
        log_warning(f"Sending only the document's text, without its images and scanned pages: {error}")
        self._transcript.messages = messages
        return True

    def parse_reply(self, reply: Reply, actions: ActionSet) -> tuple[Message, Step]:
        """Also accept bare JSON: a server may ignore a required call, and send the call or its value as text."""
        if reply.cut_off or reply.message.calls:
            return super().parse_reply(reply, actions)
        text = parsing.get_visible_text(reply.message.text)
        text = fenced[1] if (fenced := re.fullmatch(CODE_FENCE_PATTERN, text)) else text
        try:
            value = decode_json(text)
        except ValueError, RecursionError:
            return super().parse_reply(reply, actions)
        may_be_call = self._output_action.name in text or self._is_call_envelope(value)
        if may_be_call and (proposals := parsing.parse_prompted_reply(text, actions.known_space.find)):
            return build_call_step(to_native_calls(proposals, actions))
        is_wrapper = isinstance(value, dict) and "value" in value and value.keys() <= set(self._output_action.fields)
        if self._output_action.is_wrapped and not is_wrapper:
            text = f'{{"value":{text}}}'
        return build_call_step([Call(generate_call_id(), self._output_action.name, text)])

    def _is_call_envelope(self, value: Any) -> bool:
        """Detect a call with a wrong action name, which must not be accepted as a value with a `name` field."""
        fields = self._output_action.fields
        if self._output_action.is_wrapped or not fields or not isinstance(value, dict):
            return False
        return any(isinstance(value.get(key), dict) and key not in fields for key in ("arguments", "parameters"))

    async def execute_calls(self, actions: ActionSet, transcript: Transcript) -> AsyncGenerator[Any]:
        assert transcript.step is not None
        for call_state in transcript.step.calls:
            if call_state.call.name != self._output_action.name:
                problem = Problem("unknown_action", f"The only action is {self._output_action.name}.")
                call_state.set_result(format_rejection([problem]), is_error=True)
                self.record_rejection(transcript, transcript.step, Rejected("schema", [problem]))
        return
        yield

    async def accept_output(self, actions: ActionSet, transcript: Transcript, step: Step) -> Any:
        with self._quote_source:
            output = parse_output(step, actions, self._context)
        if not self._cite:
            return output
        self._citations = cast("CitedOutputAction", self._output_action).check_citations(
            output, self._quote_source.finder, self._source.list_quotable_parts()
        )
        return output.value

    def record_rejection(self, transcript: Transcript, step: Step, rejection: Rejected) -> None:
        self._rejected_layer = rejection.layer
        self._attempts[-1].errors.extend(rejection.errors)
