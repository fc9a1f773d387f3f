"""The options of a tool, validated when it is declared. A mistake would disable a guard, so each one is an error."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from inspect import iscoroutinefunction
from numbers import Number
from typing import Any, Literal, TypedDict

from duly.core.errors import check_type, is_finite_number, suggest_name
from duly.tools.signatures import get_possible_classes, may_have_field

type Names = str | Iterable[str]
type GroundingLevel = Literal["any", "user"]
type Trust = Literal["none", "fields", "all"]

PLACEHOLDER = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True, init=False)
class Approval:
    """Who must approve a call. An `.approval` hook may return one, and it may be a `Limit`'s `then`.

    Args:
        scopes: One scope or several, all of which each approver must have besides `approve`.
        count: The number of different approvers.
        reason: Why the call needs approval. The approvers and the model see it.

    Raises:
        TypeError: `scopes` or `reason` is not text.
        ValueError: `count` is not a positive integer.
    """

    scopes: frozenset[str]
    count: int
    reason: str

    def __init__(self, scopes: Names = (), count: int = 1, reason: str = "") -> None:
        if type(count) is not int or count < 1:
            raise ValueError(f"Approval: `count` must be an integer of at least 1, not {count!r}.")
        check_type("reason", reason, str, "a string")
        object.__setattr__(self, "scopes", frozenset(_parse_items("scopes", scopes)))
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "reason", reason)


@dataclass(frozen=True)
class Limit:
    """A cap on the running total of an amount, or on the number of calls, the current call included.

    Args:
        max: The largest total that is allowed.
        of: The amount to add up: an argument, a dotted path that is summed through lists, or a function with a hook's
            parameters. By default, calls are counted.
        per: What has a total of its own.
        by: An argument, such as a currency, each value of which has a total of its own.
        within: The number of seconds that the total covers. By default, all time.
        then: Whether a call that would exceed `max` is rejected, or waits for approval.
        name: Limits with the same name share their totals across tools.

    Raises:
        ValueError: An argument has an invalid value.
    """

    max: float | Decimal
    of: str | Callable[..., Any] | None = None
    per: Literal["resource", "request", "principal", "tenant"] = "resource"
    by: str | None = None
    within: float | None = None
    then: Literal["reject", "approval"] | Approval = "reject"
    name: str | None = None

    def __post_init__(self) -> None:
        if not is_finite_number(self.max) or self.max < 0:
            raise ValueError(f"Limit: `max` must be a number that is not negative, not {self.max!r}.")
        if self.per not in ("resource", "request", "principal", "tenant"):
            raise ValueError(f'Limit: `per` is "resource", "request", "principal" or "tenant", not {self.per!r}.')
        if self.then not in ("reject", "approval") and not isinstance(self.then, Approval):
            raise ValueError(f'Limit: `then` is "reject", "approval" or a duly.Approval, not {self.then!r}.')
        if not (self.of is None or isinstance(self.of, str) or callable(self.of)):
            raise ValueError(f"Limit: `of` must be an argument's name, a dotted path or a function, not {self.of!r}.")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise ValueError(f"Limit: `name` must be a non-empty string, not {self.name!r}.")
        if self.within is not None and not (is_finite_number(self.within) and self.within > 0):
            raise ValueError(f"Limit: `within` must be a positive number of seconds, not {self.within!r}.")


class ReadOptions(TypedDict, total=False):
    """The keywords of `duly.read`."""

    name: str
    schema: Mapping[str, Any]
    scopes: Names
    resource: Names | None
    after: str | Iterable[object] | object
    timeout: float | None
    failure_exceptions: type[Exception] | Iterable[type[Exception]]
    is_error: Callable[[Any], object]
    sensitive: Names
    grounded: Names | Mapping[str, GroundingLevel] | bool
    trust: Trust
    waive: Names


class WriteOptions(ReadOptions, total=False):
    """The keywords of `duly.write`."""

    once_per: Names
    ignore: Names
    repeatable: bool
    idempotent: bool
    transactional: bool
    confirm: bool | Callable[..., Any]
    editable: Names
    dedupes: float | None
    settles: float | None
    limits: Limit | Iterable[Limit]


@dataclass(frozen=True)
class Options:
    """A tool's options in normalized form. `resource` is None for the default, and empty for independent calls."""

    name: str | None = None
    scopes: frozenset[str] = frozenset()
    resource: tuple[str, ...] | None = None
    after: tuple[str, ...] = ()
    timeout: float | None = None
    failure_exceptions: tuple[type[Exception], ...] = ()
    is_error: Callable[[Any], object] | None = None
    sensitive: tuple[str, ...] = ()
    grounded: Mapping[str, GroundingLevel] | Literal[False] = frozendict()  # by dotted path
    trust: Trust = "fields"
    waive: tuple[str, ...] = ()  # codes of `duly lint` findings
    once_per: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    repeatable: bool = False
    idempotent: bool = False
    transactional: bool = False
    confirm: bool | Callable[..., Any] = False
    editable: tuple[str, ...] = ()
    dedupes: float | None = None
    settles: float | None = None
    limits: tuple[Limit, ...] = ()


def parse_options(
    tool_name: str,
    writes: bool,
    fields: Collection[str],
    keywords: Mapping[str, Any],
    types: Mapping[str, Any] = frozendict(),
    schema: Mapping[str, Any] = frozendict(),
) -> Options:
    """Validate and normalize the options of a tool.

    Args:
        tool_name: The tool's name, with which each error message starts.
        writes: Whether the tool is a write.
        fields: The names of its arguments.
        keywords: The options as the developer wrote them.
        types: The annotation of each parameter, if the tool is typed.
        schema: The JSON Schema of the arguments, if it is not.

    Raises:
        TypeError: An option is unknown, or its value has the wrong type.
        ValueError: An option has an invalid value, or contradicts another.
    """
    try:
        options = Options(**dict(_parse_keywords(keywords, writes)))
        if options.name not in (None, tool_name):
            raise ValueError(f"name={options.name!r} differs from the name of the tool's action.")
        _check_argument_paths(options, fields, types)
        for option in ("repeatable", "idempotent"):
            if options.once_per and getattr(options, option):
                raise ValueError(f"a write cannot be both `once_per` and `{option}`.")
        for option in ("dedupes", "settles") if options.transactional else ():
            if getattr(options, option) is not None:
                raise ValueError(f"a `transactional` write is never unknown, so `{option}` has no effect. Remove it.")
        for limit in options.limits:
            _check_limit(limit, options, schema, types)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{tool_name}: {error}") from None
    return options


def _parse_keywords(keywords: Mapping[str, Any], writes: bool) -> Iterator[tuple[str, Any]]:
    allowed = (WriteOptions if writes else ReadOptions).__optional_keys__ & _PARSERS.keys()
    for option, value in keywords.items():
        if option not in allowed:
            hint = " Only a write takes it." if option in _PARSERS else suggest_name(option, allowed)
            raise TypeError(f"`{option}` is not an option of this tool.{hint}")
        if value is not None:
            yield option, _PARSERS[option](option, value)


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _parse_items(option: str, value: Any, item_type: type = str) -> tuple[Any, ...]:
    items = _to_tuple(value)
    if not all(isinstance(item, item_type) for item in items):
        raise TypeError(f"`{option}` takes one {item_type.__name__} or several, not {value!r}.")
    return items


def _parse_name(option: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"`{option}` must be a non-empty string, not {value!r}.")
    return value


def _parse_boolean(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{option}` is True or False, not {value!r}.")
    return value


def _parse_condition(option: str, value: Any) -> Any:
    if not (isinstance(value, bool) or callable(value)):
        raise TypeError(f"`{option}` is True or False, or a function of the call's arguments, not {value!r}.")
    return value


def _parse_seconds(option: str, value: Any) -> float:
    if not is_finite_number(value) or value < 0 or (value == 0 and option != "settles"):
        raise ValueError(f"`{option}` must be a positive number of seconds, not {value!r}.")
    return float(value)


def _parse_templates(option: str, value: Any) -> tuple[str, ...]:
    templates = _parse_items(option, value)
    if any(re.search("[{}]", PLACEHOLDER.sub("", template)) for template in templates):
        raise ValueError(f"`{option}` has an unmatched brace, in {value!r}.")
    return templates


def _parse_tool_names(option: str, value: Any) -> tuple[str, ...]:
    return _parse_items(option, [getattr(item, "name", item) for item in _to_tuple(value)])


def _parse_exception_types(option: str, value: Any) -> tuple[type[Exception], ...]:
    items = _to_tuple(value)
    if not all(isinstance(item, type) and issubclass(item, Exception) for item in items):
        raise TypeError(f"`{option}` must be one or more subclasses of Exception, not {value!r}.")
    return items


def _parse_predicate(option: str, value: Any) -> Any:
    if not callable(value) or iscoroutinefunction(value):
        raise TypeError(f"`{option}` must be a synchronous function that takes the result, not {value!r}.")
    return value


def _parse_grounded(option: str, value: Any) -> Any:
    if isinstance(value, bool):
        return frozendict() if value else False
    paths = _parse_items(option, value)
    levels = value if isinstance(value, Mapping) else dict.fromkeys(paths, "any")
    for path, level in levels.items():
        if level not in ("any", "user"):
            raise ValueError(f'`{option}` gives `{path}` the level {level!r}. It must be "any" or "user".')
    return frozendict(levels)


def _parse_trust(option: str, value: Any) -> Any:
    if value not in ("none", "fields", "all"):
        raise ValueError(f'`{option}` is "none", "fields" or "all", not {value!r}.')
    return value


_PARSERS: Mapping[str, Callable[[str, Any], Any]] = frozendict(
    name=_parse_name,
    scopes=lambda option, value: frozenset(_parse_items(option, value)),
    resource=_parse_templates,
    after=_parse_tool_names,
    timeout=_parse_seconds,
    failure_exceptions=_parse_exception_types,
    is_error=_parse_predicate,
    sensitive=_parse_items,
    grounded=_parse_grounded,
    trust=_parse_trust,
    waive=_parse_items,
    # Sorted, so that an identity is the same in every process even if it was given as a set.
    once_per=lambda option, value: tuple(sorted(_parse_items(option, value))),
    ignore=_parse_items,
    repeatable=_parse_boolean,
    idempotent=_parse_boolean,
    transactional=_parse_boolean,
    confirm=_parse_condition,
    editable=_parse_items,
    dedupes=_parse_seconds,
    settles=_parse_seconds,
    limits=lambda option, value: _parse_items(option, value, Limit),
)


def _check_argument_paths(options: Options, fields: Collection[str], types: Mapping[str, Any]) -> None:
    for option, path in _iter_argument_paths(options):
        name, *attributes = [path] if option in ("sensitive", "ignore", "editable") else path.split(".")
        if name not in fields:
            hint = suggest_name(name, fields)
            raise ValueError(f"`{option}` names `{name}`, which the tool does not have.{hint}")
        if types and not all(may_have_field(types.get(name), attribute) for attribute in attributes):
            raise ValueError(f"`{option}` names `{path}`, which the tool does not have.")
        if name in options.ignore and option in ("resource", "once_per", "limits"):
            raise ValueError(f"`{name}` distinguishes calls in `{option}`, so it cannot be in `ignore`.")


def _iter_argument_paths(options: Options) -> Iterator[tuple[str, str]]:
    """Yield each option that refers to an argument, with the dotted path that it gives."""
    for option in ("sensitive", "once_per", "ignore", "editable"):
        yield from ((option, path) for path in getattr(options, option))
    yield from (("grounded", path) for path in options.grounded or ())
    for template in options.resource or ():
        yield from (("resource", path) for path in PLACEHOLDER.findall(template))
    for limit in options.limits:
        yield from (("limits", path) for path in (limit.of, limit.by) if isinstance(path, str))


def _check_limit(limit: Limit, options: Options, schema: Any, types: Mapping[str, Any]) -> None:
    """Raise `ValueError` for a limit that would never accumulate, or that would reject every call."""
    if limit.per == "resource" and options.resource == ():
        raise ValueError('a limit is per resource, and the tool has none. Set `per`, as in per="principal".')
    if limit.name and sum(other.name == limit.name for other in options.limits) > 1:
        raise ValueError(f"two limits have name={limit.name!r}, so each call would count twice. Rename one.")
    if isinstance(limit.of, str) and not _may_be_number(limit.of.split("."), schema, types):
        raise ValueError(f"a limit has of={limit.of!r}, which is not a number. Declare it as int or Decimal.")
    # Without `within`, a total that covers a single call is still a cap on that call's amount.
    expects_several_calls = limit.within is not None or (limit.of is None and limit.max >= 1)
    if expects_several_calls and _counts_one_call(limit, options):
        raise ValueError(
            f"a limit keeps a separate total for each {', '.join(options.once_per)}, and `once_per` allows one call "
            'for each, so it never accumulates. Give it per="principal" or per="tenant", or declare a wider `resource`.'
        )


def _counts_one_call(limit: Limit, options: Options) -> bool:
    """Whether each counter of `limit` belongs to a single `once_per` identity."""
    if not options.once_per or limit.name:  # other tools add to a named limit
        return False
    if limit.per == "resource" and options.resource is None:
        return True
    templates = options.resource if limit.per == "resource" and options.resource else ("",)
    counter_paths = ([*PLACEHOLDER.findall(template), *filter(None, [limit.by])] for template in templates)
    return all(
        any(f"{identity}.".startswith(f"{path}.") for path in paths)
        for paths in counter_paths
        for identity in options.once_per
    )


def _may_be_number(path: list[str], schema: Any, types: Mapping[str, Any]) -> bool:
    if types:
        classes = get_possible_classes(types[path[0]], path[1:])
        return any(cls is object or (cls is not bool and issubclass(cls, Number)) for cls in classes)
    for name in path:
        schema = _get_item_schema(schema.get("properties", {}).get(name)) if isinstance(schema, Mapping) else None
    declared = schema.get("type", "number") if isinstance(schema, Mapping) else "number"
    return "number" in declared or "integer" in declared or "array" in declared


def _get_item_schema(schema: Any) -> Any:
    """Return the schema of the innermost items if `schema` is that of an array, and else `schema`."""
    while isinstance(schema, Mapping) and isinstance(schema.get("items"), Mapping):
        schema = schema["items"]
    return schema
