"""A card: everything that a reviewer is shown of one operation, in the inbox and on the operation's page."""

from dataclasses import dataclass, replace

from duly.console.auth import User
from duly.console.parameters import Form
from duly.console.related import find_blocker, list_last_writes, list_later_writes
from duly.console.rendering import OperationView, make_mask, make_view
from duly.console.reviews import FormState, get_form_state
from duly.core.serialization import format_json
from duly.ledger import Transaction, operations, pauses
from duly.ledger.operations import Operation
from duly.runtime.approvals import ReviewAction, get_review_actions
from duly.runtime.calls import ToolRegistry
from duly.runtime.fingerprints import compute_digest
from duly.tools import Tool

MAX_LATER_WRITES = 3
MAX_INBOX_CHARACTERS, MAX_INBOX_LINES = 3_000, 40


@dataclass(frozen=True, kw_only=True)
class Card:
    """An operation and its context, masked, as one user may see them.

    Attributes:
        version: The version of the last transition, which the review forms submit.
        tool: None in a console that does not have the tool.
        runs_on_approval: The user's approval is the last that it needs, and the console then runs it.
        is_blocked: An unknown write keeps it from running. `blocker` is that write, if the user may see it.
        later_writes: The newest `MAX_LATER_WRITES` writes to its resources since it was proposed.
    """

    operation: OperationView
    version: int
    tool: Tool[..., object] | None
    actions: frozenset[ReviewAction]
    form: FormState
    runs_on_approval: bool
    is_paused: bool
    is_blocked: bool
    blocker: OperationView | None
    later_writes: list[OperationView]

    @property
    def revision(self) -> str:
        """A digest that changes when the reviewer must read the card again."""
        view, later_writes = self.operation, [[each.id, each.state] for each in self.later_writes]
        return compute_digest(
            self.version, view.state, view.attempt_running, self.is_paused, self.is_blocked, later_writes
        )

    @property
    def is_too_long(self) -> bool:
        """Whether the inbox links to the operation's page instead of offering a decision."""
        view = self.operation
        text = format_json(
            [view.arguments, view.edits, view.preview, view.facts, [each.message for each in view.errors]]
        )
        return len(text) > MAX_INBOX_CHARACTERS or text.count("\\n") > MAX_INBOX_LINES


def load_card(transaction: Transaction, registry: ToolRegistry, user: User, operation: Operation, form: Form) -> Card:
    """Return the card of `operation`. `form` is a refused submission to fill the forms from, and may be empty."""
    tool, mask = registry.find_tool(operation), make_mask(operation)
    blocker, later_writes, is_paused = None, [], False
    if operation.state in ("pending", "approved"):
        is_paused = any(each.tool in (None, operation.action) for each in pauses.list_pauses(transaction, user.tenant))
        last_writes = list_last_writes(transaction, operation)
        blocker = find_blocker(transaction, registry, operation, last_writes)
        later_writes = [each for each in list_later_writes(transaction, operation, last_writes) if user.may_see(each)]

    def make_related_view(other: Operation) -> OperationView:
        view = make_view(other, transaction.now)
        return replace(view, arguments=mask(view.arguments))  # the other tool may not declare them sensitive

    view = make_view(operation, transaction.now)
    missing_counts = [each.required_count - each.approver_count for each in view.quorums]
    missing_count = sum(count for count in missing_counts if count > 0)
    is_last_approval = len(operation.required_approvals) == 1 and missing_count <= 1
    return Card(
        operation=view,
        version=operations.get_event_version(transaction, operation),
        tool=tool,
        actions=get_review_actions(operation, user.principal),
        form=get_form_state(operation, form),
        runs_on_approval=bool(tool) and is_last_approval and not (blocker or is_paused),
        is_paused=is_paused,
        is_blocked=blocker is not None,
        blocker=make_related_view(blocker) if blocker and user.may_see(blocker) else None,
        later_writes=[make_related_view(each) for each in later_writes[:MAX_LATER_WRITES]],
    )
