"""The declarations that span several tools: a runtime's rules, and limits that share a name."""

from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from duly.core.errors import check_type, suggest_name
from duly.tools.options import Limit, Options
from duly.tools.signatures import EMPTY, CallableInfo, Hook
from duly.tools.tool import Tool

type AnyTool = Tool[..., Any]


def assign_rules(rules: Iterable[Callable[..., Any]], tools: Collection[AnyTool]) -> dict[str, list[Hook]]:
    """Return, by tool name, the `rules` for which the tool has every parameter that has no default.

    Raises:
        TypeError: A rule is not a function, or applies to none of `tools`, as it would with a misspelt parameter.
    """
    check_type("rules", rules, Iterable, "a list of functions")
    assigned: dict[str, list[Hook]] = {}
    for index, rule in enumerate(rules):
        check_type(f"rules[{index}]", rule, Callable, "a function")
        info = CallableInfo(rule)
        if info.needs_instance:
            raise TypeError(f"rules[{index}]: the rule `{info.name}` takes `self`. Take it from an instance.")
        parameters = {
            name: parameter
            for name, parameter in info.parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD
            and name != "ctx"
            and not info.is_context(parameter.annotation)
        }
        hook = Hook(rule, "rule", f"rules[{index}]", parameters, info)
        required = {name for name, parameter in parameters.items() if parameter.default is EMPTY}
        names = [tool.name for tool in tools if required.issubset(tool.action.fields)]
        if tools and not names:
            raise TypeError(f"rules[{index}]: the rule `{info.name}` {_describe_mismatch(required, tools)}")
        for name in names:
            assigned.setdefault(name, []).append(hook)
    return assigned


def _describe_mismatch(parameter_names: set[str], tools: Collection[AnyTool]) -> str:
    fields = {name for tool in tools for name in tool.action.fields}
    if unknown := sorted(parameter_names - fields):
        return f"takes `{unknown[0]}`, which no tool has.{suggest_name(unknown[0], fields)}"
    names = ", ".join(f"`{name}`" for name in sorted(parameter_names))
    return f"takes {names}, and no tool has all of them. Give the optional ones a default."


def check_shared_limits(options_by_tool: Mapping[str, Options]) -> None:
    """Raise `ValueError` if two limits with one name disagree on what their counter is. `then` may differ."""
    first_declarations: dict[str, tuple[str, dict[str, object]]] = {}
    for tool_name, options in options_by_tool.items():
        for limit in options.limits:
            if limit.name is None:
                continue
            settings = _describe_counter(limit, options)
            first_tool, first_settings = first_declarations.setdefault(limit.name, (tool_name, settings))
            for option, value in settings.items():
                if value != first_settings[option]:
                    raise ValueError(
                        f"The limits with name={limit.name!r} differ in `{option}`: {first_settings[option]} in "
                        f"{first_tool}, and {value} in {tool_name}. Declare them alike, or give one another name."
                    )


def _describe_counter(limit: Limit, options: Options) -> dict[str, object]:
    """The tools may have different names for the arguments in `of` and `by`."""
    owner: str = limit.per
    if limit.per == "resource" and options.resource is None:
        owner = "the `once_per` identity" if options.once_per else "the default resource"
    return {
        "max": Decimal(str(limit.max)),
        "per": owner,
        "within": limit.within,
        "of": "a count of calls" if limit.of is None else "an amount",
        "by": "an argument" if limit.by else None,
    }


def find_sensitive_limit_names(tools: Iterable[AnyTool]) -> set[str]:
    """Return the names of the shared limits to whose totals some tool adds a `sensitive` amount."""
    return {limit.name for tool in tools for limit in tool.options.limits if limit.name and is_sensitive(limit, tool)}


def is_sensitive(limit: Limit, tool: AnyTool) -> bool:
    """Return whether the amount that `tool` adds to `limit` may be that of a `sensitive` argument."""
    if isinstance(limit.of, str):
        return limit.of.partition(".")[0] in tool.options.sensitive
    return limit.of is not None and bool(tool.options.sensitive)
