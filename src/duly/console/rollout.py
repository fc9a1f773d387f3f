"""The data of the pages that operate a policy: the decision log, and pausing writes."""

from typing import Any

from starlette.exceptions import HTTPException

from duly.console.auth import User
from duly.console.parameters import MAX_PARAMETER_LENGTH, Form
from duly.ledger import Transaction, pauses, search
from duly.runtime.approvals import APPROVE_SCOPE

DECISION_PAGE_SIZE = 25
DECISION_WINDOW_SIZE = 5_000
MAX_RULE_ROWS = 50
MAX_PAUSE_EVENTS = 20


def load_decisions(
    transaction: Transaction, user: User, *, before: str, tool: str | None, code: str | None, observed: bool | None
) -> dict[str, Any]:
    """Return the template variables of a page of the decision log. The ledger stores decisions masked."""
    tenant, principal, size = user.tenant, user.requester_filter, DECISION_WINDOW_SIZE
    records, next_cursor = search.scan_decisions(
        transaction,
        tenant,
        before=before,
        size=size,
        limit=DECISION_PAGE_SIZE,
        observed=observed,
        principal=principal,
        action=tool,
        code=code,
    )
    has_summary = not (before or tool or code) and observed is not False
    counts, is_partial = (
        search.count_observed_decisions(transaction, tenant, principal, size) if has_summary else ([], False)
    )
    return {
        "decisions": records,
        "next_cursor": next_cursor,
        "rule_counts": counts[:MAX_RULE_ROWS],
        "counted_row_limit": size if is_partial else None,
    }


def load_pauses(transaction: Transaction, user: User) -> dict[str, Any]:
    """Return the template variables of the page of pauses."""
    active = pauses.list_pauses(transaction, user.tenant)
    return {
        "pauses": [(pause, may_pause(user, pause.tenant)) for pause in active],
        "pause_events": pauses.list_pause_events(transaction, user.tenant, MAX_PAUSE_EVENTS),
        "may_pause": may_pause(user, user.tenant),
    }


def may_pause(user: User, tenant: str | None) -> bool:
    """Whether `user` may add or remove a pause of `tenant`. None stands for all tenants."""
    return APPROVE_SCOPE in user.principal.scopes and (tenant == user.tenant or user.any_tenant)


def change_pause(user: User, form: Form, transaction: Transaction) -> None:
    """Add or remove the pause that `form` describes. Raises HTTP 400 or 403."""
    tool, reason = form.get("tool") or None, " ".join(form.get("reason", "").split())
    tenant = None if form.get("all_tenants") else user.tenant
    if not may_pause(user, tenant):
        raise HTTPException(403, "Pausing and resuming need the scope approve, and apply to your own tenant.")
    if any(len(text) > MAX_PARAMETER_LENGTH or "\0" in text for text in (tool or "", reason)):
        raise HTTPException(400, f"“tool” and “reason” must be text of at most {MAX_PARAMETER_LENGTH} characters.")
    match form.get("action"):
        case "pause":
            pauses.add_pause(transaction, tool, tenant, user.principal.id, reason)
        case "resume":
            pauses.remove_pause(transaction, tool, tenant, user.principal.id)
        case _:
            raise HTTPException(400, "The field “action” must be pause or resume.")
