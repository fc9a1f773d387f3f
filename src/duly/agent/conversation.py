"""A stored conversation, as one of its runs reads and extends it.

The ledger has one row for each message, so a run's own entries have none. The rows are a valid history after every
commit: a call without a result is followed by a placeholder. The result replaces the placeholder, unless other turns
have been made since. Then it is reported in a note, because providers cache and sign the earlier messages.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from duly.agent.history import estimate_tokens
from duly.agent.tool_results import TRIM_NOTE_PREFIX, is_trim_note
from duly.agent.transcript import Transcript
from duly.concurrency import IOBackend
from duly.core import Principal
from duly.core.errors import validate_identifier
from duly.core.serialization import decode_json, format_json
from duly.ledger import Ledger, Transaction, conversations
from duly.ledger.conversations import StoredMessage
from duly.models import Message

PAGE_SIZE = 100
# The messages since the last trim fit the context, apart from the last reply. More than this were never trimmed.
MAX_READ_TO_CONTEXT_RATIO = 2
CONTINUATION_NOTE = '{"status":"resumed","next":"An earlier turn was interrupted. Continue it from its last results."}'


class ConversationUpdate(NamedTuple):
    """What one commit adds to a conversation.

    Attributes:
        rows: The new messages, and then the placeholders.
        last_position: The position of the last message that is not a placeholder.
        context: The trimmed messages up to `last_position`, if they were trimmed since the previous commit.
    """

    rows: list[StoredMessage]
    last_position: int
    context: str | None

    def commit(self, transaction: Transaction, key: str, holder: str, lease: float | None) -> bool:
        """Store the update, and return False if `holder` has lost the conversation's lease."""
        if not conversations.store_messages(transaction, key, holder, lease, self.rows):
            return False
        if self.context is not None:
            conversations.set_context(transaction, key, self.context, self.last_position)
        return True


class StoredConversation:
    """One principal's conversation `conversation_id`.

    Attributes:
        key: Its id in the ledger.
        unread_count: How many of its first messages `load_context` did not read.
    """

    def __init__(self, io: IOBackend, ledger: Ledger, principal: Principal, conversation_id: str) -> None:
        self.id = validate_identifier("`conversation_id`", conversation_id)
        self.key = conversations.get_key(principal, conversation_id)
        self._io, self._ledger = io, ledger
        self._last_position = self.unread_count = 0
        self._collected_count = 0  # how many of the transcript's messages are stored or in `_unsaved`
        self._unsaved: list[Message] = []
        self._is_trimmed = False

    async def load_all_messages(self) -> list[Message]:
        """Return every stored message, untrimmed."""
        return _decode_rows(await self._ledger.read(self._io, partial(conversations.list_messages, key=self.key)))

    async def load_unread_messages(self) -> list[Message]:
        list_rows = partial(conversations.list_messages, key=self.key, before=self.unread_count + 1)
        return _decode_rows(await self._ledger.read(self._io, list_rows))

    async def load_context(self, transcript: Transcript, run_id: str, context_tokens: int | None) -> None:
        """Put the conversation before the messages of `transcript`, which has only a new run's prompt, if any."""
        read_context = partial(self._read_context, context_tokens)
        messages, last_row, self.unread_count = await self._ledger.read(self._io, read_context)
        self._last_position = last_row.position if last_row else 0
        step, is_last_turn = transcript.step, last_row is not None and last_row.run_id == run_id
        if step and is_last_turn:
            self._last_position -= len(step.calls)
            del messages[len(messages) - len(step.calls) :]
        elif step:
            step.is_detached = True
        elif not (is_last_turn or transcript.messages or transcript.has_ended):
            transcript.messages.append(Message("user", CONTINUATION_NOTE))
        self._collected_count, self._unsaved, self._is_trimmed = len(messages), [], False
        transcript.messages[:0] = messages

    def _read_context(
        self, context_tokens: int | None, transaction: Transaction
    ) -> tuple[list[Message], StoredMessage | None, int]:
        """Return the messages for the model, the last row, and how many of the first rows they lack."""
        if context_tokens is None:
            rows = conversations.list_messages(transaction, self.key)
            return _decode_rows(rows), rows[-1] if rows else None, 0
        context, context_position = conversations.get_context(transaction, self.key)
        last_row = next(iter(conversations.list_messages(transaction, self.key, count=1)), None)
        messages: list[Message] = []
        before, token_count = last_row.position + 1 if last_row else 0, 0
        while before > context_position + 1:
            if token_count > context_tokens * MAX_READ_TO_CONTEXT_RATIO:
                start = next((index for index, message in enumerate(messages) if message.role == "user"), None)
                if start is not None:
                    return [Message("user", TRIM_NOTE_PREFIX + "{}"), *messages[start:]], last_row, before - 1 + start
            rows = conversations.list_messages(transaction, self.key, context_position, before, PAGE_SIZE)
            messages[:0] = page = _decode_rows(rows)
            before, token_count = before - PAGE_SIZE, token_count + estimate_tokens(page)
        return [*map(Message.from_json, decode_json(context)), *messages], last_row, context_position

    def record_trim(self, messages: Sequence[Message], trimmed_messages: Sequence[Message]) -> None:
        """Call this when `trimmed_messages` replace the transcript's `messages`, some of which may be unsaved."""
        self._unsaved += messages[self._collected_count :]
        self._collected_count, self._is_trimmed = len(trimmed_messages), True

    def build_update(self, messages: Sequence[Message], placeholders: list[Message], run_id: str) -> ConversationUpdate:
        """Encode the changes since `mark_stored`, given the transcript's `messages`."""
        new_messages = [*self._unsaved, *messages[self._collected_count :]]
        rows = [
            StoredMessage(position, run_id, format_json(message.to_json()))
            for position, message in enumerate(new_messages + placeholders, self._last_position + 1)
        ]
        context = _encode_context(messages) if self._is_trimmed else None
        return ConversationUpdate(rows, self._last_position + len(new_messages), context)

    def mark_stored(self, messages: Sequence[Message], update: ConversationUpdate) -> None:
        self._last_position = update.last_position
        self._collected_count, self._unsaved, self._is_trimmed = len(messages), [], False


def _encode_context(messages: Sequence[Message]) -> str:
    """Omit the trim note's sources, which grow with the conversation: `load_unread_messages` has them on demand."""
    return format_json([(replace(each, sources=()) if is_trim_note(each) else each).to_json() for each in messages])


def _decode_rows(rows: Sequence[StoredMessage]) -> list[Message]:
    return [Message.from_json(decode_json(row.message)) for row in rows]
