"""A model that replies from a script."""

import re
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from duly.concurrency import IOBackend
from duly.core import Decision, Proposal
from duly.core.serialization import to_json_values
from duly.models import Call, Delta, Message, Reply, Request, Responder, Usage, generate_call_id

type ScriptedCall = Proposal | Decision | Mapping[str, Any]
type ScriptedReply = str | ScriptedCall | Sequence[ScriptedCall | str] | Reply | BaseException
type ScriptEntry = ScriptedReply | Callable[[Request], ScriptedReply]

_encode_arguments = msgspec.json.Encoder(decimal_format="number", enc_hook=to_json_values).encode


class ScriptedModel(Responder):
    """Replies to each request with the next entry of `script`, and records the requests in `requests`.

    An entry is a text; a call, as a `Proposal` or `{"action": ..., "arguments": ...}`; a list of calls and text, for
    one reply; a whole `Reply`; an exception to raise; or a function of the request that returns any of those.
    `arguments` may be a string, which is sent as it is, and a text that opens with `{"action":` is read as a call.

    Args:
        script: One entry for each request.
        chunk: The number of characters in each delta of a streamed reply.

    Raises:
        TypeError: `script` is a single entry and not a list.
    """

    def __init__(self, script: Iterable[ScriptEntry], chunk: int = 4) -> None:
        if isinstance(script, str | Mapping):
            raise TypeError("A script is a list, with an entry for each reply: ScriptedModel([...]).")
        self.script = list(script)
        self.chunk = chunk
        self.requests: list[Request] = []
        self._lock = threading.Lock()

    async def respond(self, io: IOBackend, request: Request) -> AsyncGenerator[Delta | Reply]:
        request = msgspec.structs.replace(request, messages=list(request.messages))
        with self._lock:
            index = len(self.requests)
            self.requests.append(request)
        if index >= len(self.script):
            raise AssertionError(
                f"The script has {len(self.script)} replies, and this is request {index + 1}. "
                f"Its last message is: {request.messages[-1].text:.500}"
            )
        entry = self.script[index]
        reply = _make_reply(await io.call(entry, request) if callable(entry) else entry, request)
        if request.stream:
            for delta in self._iter_deltas(reply.message):
                yield delta
        yield reply

    def _iter_deltas(self, message: Message) -> Iterator[Delta]:
        complete_deltas = [
            Delta(message.text),
            *(Delta(call.arguments, i, call.name) for i, call in enumerate(message.calls)),
        ]
        for part in complete_deltas:
            for start in range(0, len(part.text), self.chunk):
                yield Delta(part.text[start : start + self.chunk], part.call, part.name)


def _make_reply(scripted: ScriptedReply, request: Request) -> Reply:
    if isinstance(scripted, BaseException):
        raise scripted
    if isinstance(scripted, Reply):
        return scripted
    parts = list(scripted) if isinstance(scripted, list | tuple) else [scripted]
    text = "".join(part for part in parts if isinstance(part, str))
    message = Message("assistant", text, tuple(_make_call(part) for part in parts if not isinstance(part, str)))
    usage = Usage(sum(map(_estimate_tokens, request.messages)), _estimate_tokens(message))
    return Reply(message, usage, in_text=bool(re.match(r'[\s\[]*\{\s*"action"\s*:', text)), model="scripted")


def _make_call(call: object) -> Call:
    match call:
        case Proposal(name, arguments) | Decision(name, arguments):
            pass
        case {"action": str(name)} | {"name": str(name)} if isinstance(call, Mapping):
            arguments = call.get("arguments", {})
        case _:
            raise TypeError(f'A scripted call is a Proposal or {{"action": ..., "arguments": ...}}, not {call!r:.100}.')
    return Call(
        generate_call_id(), name, arguments if isinstance(arguments, str) else _encode_arguments(arguments).decode()
    )


def _estimate_tokens(message: Message) -> int:
    """Estimate the token count, so that a test can exhaust a token budget."""
    return 1 + (len(message.text) + sum(len(call.arguments) for call in message.calls)) // 4
