"""What a call would add to each counter of its tool's limits. The counters themselves are in `duly.ledger.limits`."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

from duly.core import Problem, Rejected
from duly.core.errors import is_finite_number
from duly.ledger.limits import EXACT_ARITHMETIC, CounterKey, normalize_text
from duly.runtime.calls import Call
from duly.runtime.fingerprints import get_argument
from duly.tools import Limit
from duly.tools.options import PLACEHOLDER

MAX_LIMIT_AMOUNT = Decimal("1e100")  # totals are exact to 200 digits


@dataclass(frozen=True, slots=True)
class LimitRequest:
    """The `amount` that a call would add to one `counter` of a limit, over the last `within` seconds."""

    limit: Limit
    counter: str
    aliases: tuple[str, ...]  # the counter's names in a ledger that was written before format 6
    amount: Decimal
    within: float | None
    subject: str  # what is counted, for messages


def make_limit_requests(call: Call, index: int, computed_amount: Any = None) -> list[LimitRequest]:
    """Return the requests of `call` to the limit at `index` in its tool's `limits`.

    Args:
        call: The call.
        index: The index of the limit.
        computed_amount: What the limit's `of` returned, if that is a function.

    Raises:
        Rejected: An amount is absent, negative or not a number.
    """
    limit, label = call.tool.options.limits[index], _get_amount_label(call, index)
    within = limit.within or (call.caller.window if limit.per == "request" else None)
    if isinstance(limit.of, str):
        amount = _sum_amounts(list(_iter_values(call.arguments, limit.of.split("."))), limit, f"`{limit.of}`")
    else:
        amount = _sum_amounts([computed_amount], limit, "The amount") if limit.of else Decimal(1)
    # Up to ledger format 5, counters were named from the values as the call spelled them.
    names = zip(
        _list_counters(call, limit, label, normalize_text), _list_counters(call, limit, label, str), strict=True
    )
    aliases: dict[str, tuple[str, ...]] = {}
    for counter, alias in names:
        aliases[counter] = (*aliases.get(counter, ()), alias)
    subject = _describe_subject(call, index)
    return [LimitRequest(limit, name, aliases[name], amount, within and float(within), subject) for name in aliases]


def _describe_subject(call: Call, index: int) -> str:
    limit, hook = call.tool.options.limits[index], call.tool.amount_hooks.get(index)
    name = limit.name or (hook.name if hook else limit.of)
    return "calls" if name is None else "the amount" if name == "<lambda>" else f"`{name}`"


def _get_amount_label(call: Call, index: int) -> str | None:
    """Return the path or the function's name that distinguishes the limit's amount from the tool's other amounts."""
    of, hooks = call.tool.options.limits[index].of, call.tool.amount_hooks
    if not callable(of):
        return of
    # Different functions may have one name, as all lambdas do.
    namesakes = [call.tool.options.limits[each].of for each, hook in hooks.items() if hook.name == hooks[index].name]
    return f"{hooks[index].name}({namesakes.index(of) or ''})"


def _iter_values(value: Any, path: Sequence[str]) -> Iterator[Any]:
    """Yield the values at `path` in `value`, for each item of each list on the way."""
    is_named_field = bool(path) and path[0] in getattr(value, "_fields", ())
    if isinstance(value, list | tuple | Set) and not is_named_field:
        for item in value:
            yield from _iter_values(item, path)
    elif path:
        yield from _iter_values(get_argument(value, path[0]), path[1:])
    else:
        yield value


def _sum_amounts(values: list[Any], limit: Limit, subject: str) -> Decimal:
    # An absent amount often means "the full amount", which no limit can count. A negative item would offset the others.
    if not all(is_finite_number(value) and 0 <= value < MAX_LIMIT_AMOUNT for value in values):
        message = f"{subject} counts towards a limit, so it must be a number that is not negative."
        raise Rejected("authorization", [Problem("limit_exceeded", message, get_error_path(limit))])
    return reduce(EXACT_ARITHMETIC.add, (Decimal(str(value)) for value in values)) if values else Decimal(0)


def get_error_path(limit: Limit) -> str:
    return limit.of if isinstance(limit.of, str) else ""


def _list_counters(call: Call, limit: Limit, label: str | None, normalize: Callable[[str], str]) -> list[str]:
    """Return the names of the counters that `call` uses for `limit`, with `normalize` applied to its values."""
    principal, tool = call.caller.principal, call.tool

    def format_argument(path: str) -> str:
        return normalize(call.format_argument(path))

    owners: Sequence[str | tuple[str, str]]
    match limit.per:
        case "resource" if tool.options.resource is not None:
            templates = tool.options.resource
            owners = [normalize(PLACEHOLDER.sub(lambda match: format_argument(match[1]), each)) for each in templates]
        case "resource" if tool.options.once_per:
            identity = ", ".join(map(format_argument, tool.options.once_per))
            owners = [normalize(f"{'' if limit.name else tool.name}({identity})")]
        case "resource" if not limit.name:
            owners = call.resources  # it names the principal, and ids that differ in case are different principals
        case "request":
            owners = [(principal.id, call.caller.request)]
        case "principal" | "resource":  # the default resources of several tools share only their principal
            owners = [principal.id]
        case "tenant":
            owners = [""]
    # A shared counter is named without a tool, and without the tool's own names for its arguments.
    tool_name, of, by = ("", limit.name, None) if limit.name else (tool.name, label, limit.by)
    key = (principal.tenant, tool_name, of, limit.per, by, limit.by and format_argument(limit.by))
    return [CounterKey(*key, owner).compute_name() for owner in owners]
