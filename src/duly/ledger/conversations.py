"""Storage of conversations: their messages, and the lease that lets one turn run at a time.

A message's content is opaque here. `key` is the stored id of a conversation, which `get_key` derives.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from duly.core import Principal
from duly.core.serialization import encode_json
from duly.ledger.driver import Transaction
from duly.ledger.runs import get_expiry

MAX_POSITION = 2**31 - 1


class StoredMessage(NamedTuple):
    position: int
    run_id: str
    message: str


def get_key(principal: Principal, conversation_id: str) -> str:
    """Derive the key from the principal too, so that nobody can name another principal's conversation."""
    return blake2b(encode_json((principal.tenant, principal.id, conversation_id)), digest_size=16).hexdigest()


def acquire_lease(transaction: Transaction, key: str, holder: str, lease: float) -> bool:
    """Lease a conversation for `lease` seconds, unless another holder has it. A new one is created."""
    now = transaction.now
    return bool(
        transaction.execute_query("acquire_conversation_lease", id=key, holder=holder, now=now, until=now + lease)
    )


def is_leased(transaction: Transaction, key: str) -> bool:
    return bool(transaction.fetch_rows("find_conversation_lease", id=key, now=transaction.now))


def update_lease(transaction: Transaction, key: str, holder: str, lease: float | None) -> None:
    """Renew a conversation's lease for `lease` seconds, or release it if `lease` is None."""
    transaction.execute_query("update_conversation_lease", id=key, holder=holder, until=get_expiry(transaction, lease))


def store_messages(
    transaction: Transaction, key: str, holder: str, lease: float | None, messages: Sequence[StoredMessage]
) -> bool:
    """Insert or replace `messages`, and update the lease as `update_lease` does. False if the lease was lost."""
    now, until = transaction.now, get_expiry(transaction, lease)
    if not transaction.execute_query("advance_conversation", id=key, holder=holder, now=now, until=until):
        return False
    transaction.execute_many("upsert_conversation_message", [{"id": key, **row._asdict()} for row in messages])
    return True


def list_messages(
    transaction: Transaction, key: str, after: int = 0, before: int = MAX_POSITION, count: int = MAX_POSITION
) -> list[StoredMessage]:
    """Return the last `count` messages between the positions `after` and `before`, oldest first."""
    rows = transaction.fetch_rows("list_conversation_messages", id=key, after=after, before=before, count=count)
    return [StoredMessage(*row) for row in reversed(rows)]


def get_context(transaction: Transaction, key: str) -> tuple[str, int]:
    """Return the JSON list of messages that replaces the first ones after trimming, and how many it replaces."""
    rows = transaction.fetch_rows("get_conversation_context", id=key)
    return rows[0] if rows else ("[]", 0)


def set_context(transaction: Transaction, key: str, context: str, position: int) -> None:
    transaction.execute_query("update_conversation_context", id=key, context=context, position=position)


def list_waiting_run_ids(transaction: Transaction, key: str) -> list[str]:
    """Return the conversation's runs that wait for an answer or an approval, oldest first."""
    return [run_id for (run_id,) in transaction.fetch_rows("list_waiting_conversation_runs", id=key)]


def delete_idle_conversations(transaction: Transaction, older_than: float, min_waiting_age: float, count: int) -> int:
    """Delete up to `count` conversations with no turn in `older_than` seconds, and return how many.

    One with a waiting run must also have had no turn in `min_waiting_age` seconds.
    """
    now = transaction.now
    cutoffs = {"cutoff": now - older_than, "suspended_cutoff": now - min_waiting_age}
    rows = transaction.fetch_rows("delete_idle_conversations", now=now, count=count, **cutoffs)
    transaction.execute_query("delete_messages_of_conversations", ids=[key for (key,) in rows])
    return len(rows)
