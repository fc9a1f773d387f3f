"""Pausing writes: validating an operator's request, and the check that a write passes before its intent commits."""

from typing import Any
lazy import getpass

from duly.core import Principal, Problem, Rejected
from duly.core.errors import check_type, suggest_name, validate_identifier
from duly.ledger import Transaction, pauses
from duly.runtime.calls import Call, ToolRegistry
from duly.tools import Tool
from duly.tools.tool import COMPENSATION_SUFFIX

PAUSED = Problem("paused", "An operator has paused this write. Nothing was done. Tell the user, and do not retry now.")

type ToolOrName = Tool[..., Any] | str | None


def is_call_paused(transaction: Transaction, call: Call) -> bool:
    name = call.tool.name.removesuffix(COMPENSATION_SUFFIX)
    return pauses.is_paused(transaction, name, call.caller.principal.tenant)


def check_not_paused(transaction: Transaction, call: Call) -> None:
    if is_call_paused(transaction, call):
        raise Rejected("authorization", [PAUSED])


def validate_pause(
    tool: ToolOrName, tenant: str | None, by: Principal | str | None
) -> tuple[str | None, str | None, str]:
    """Return the names of the tool, the tenant and the operator. Raises `ValueError` or `TypeError`."""
    check_type("by", by, Principal | str | None, "a duly.Principal or a name")
    name = tool.name if isinstance(tool, Tool) else tool
    operator = by.id if isinstance(by, Principal) else getpass.getuser() if by is None else by
    return (
        None if name is None else validate_identifier("`tool`", name),
        None if tenant is None else validate_identifier("`tenant`", tenant),
        validate_identifier("`by`", operator),
    )


def check_pausable(registry: ToolRegistry, name: str | None) -> None:
    """A misspelled name would pause nothing. A runtime without tools cannot tell, and accepts any."""
    write_names = [each.name for each in registry.tools.values() if each.writes]
    if name and registry.tools and name not in write_names:
        raise ValueError(f"`tool` is {name!r}, which is not a write of this runtime.{suggest_name(name, write_names)}")
