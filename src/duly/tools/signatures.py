"""Inspects callables and their annotations, and binds a call's arguments to a tool's function or a hook."""

import inspect
import re
import sys
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, is_dataclass
from functools import partial, reduce
from itertools import chain
from types import MethodType, NoneType, SimpleNamespace
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from duly.core import Principal
from duly.core.errors import suggest_name

EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Context[Deps]:
    """What the runtime passes to a tool and its hooks. A parameter with this annotation is hidden from the model.

    Attributes:
        principal: Who makes the call.
        deps: The runtime's `deps`, or what `deps_for(principal)` returned.
        request: The request that the call serves.
        key: The idempotency key of a write: the same for every attempt at one operation and every check of it.
        facts: What the rules returned.
        arguments: All of the call's arguments, validated.
        load_messages: Returns `messages`.
        tool: The name of the tool.
        connection: For a `transactional` write or its compensation, a DB-API connection in the ledger's transaction.
            None in other tools and hooks.
    """

    principal: Principal
    deps: Deps = field(repr=False)
    request: str = ""
    key: str = ""
    facts: dict[str, Any] = field(default_factory=dict, repr=False)
    arguments: dict[str, Any] = field(default_factory=dict, repr=False)
    tool: str = field(default="", kw_only=True)
    connection: Any = field(default=None, repr=False, kw_only=True)
    load_messages: Callable[[], list[dict[str, Any]]] = field(default=list, repr=False, compare=False, kw_only=True)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, as Chat Completions messages. It is empty if the caller supplied none."""
        return self.load_messages()


class CallableInfo:
    """The name, docstring and unbound parameters of a function, a method, a partial or a callable instance.

    Attributes:
        target: The function or class that the callable finally calls.
        parameters: The parameters that a caller supplies. Those that a partial binds are left out.
        declared_names: The names of all of its parameters, the bound ones included.
        bound_keywords: The keywords that a partial binds.
        needs_instance: Whether it is a method that has not been bound. `parameters` then leaves out `self`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.bound_keywords: set[str] = set()
        self.name: str = getattr(function, "__name__", "")
        self.docstring = ""
        signature = self._inspect(function)
        self.return_annotation = signature.return_annotation
        self.parameters = {name: item for name, item in signature.parameters.items() if name not in self.bound_keywords}
        self.needs_instance = next(iter(self.parameters), None) == "self" and inspect.isfunction(function)
        if self.needs_instance:
            del self.parameters["self"]

    def _inspect(self, function: Callable[..., Any]) -> inspect.Signature:
        # update_wrapper gives a partial a __wrapped__, and following it would expose the bound parameters.
        inner = inspect.unwrap(function, stop=lambda item: isinstance(item, partial | MethodType))
        self.name = self.name or getattr(function, "__name__", "")
        if hasattr(function, "__name__") or "__doc__" in getattr(function, "__dict__", ()):
            self.docstring = self.docstring or _get_own_docstring(function)
        if isinstance(inner, partial):
            self.bound_keywords |= inner.keywords.keys()
            return _bind_positional(self._inspect(inner.func), inner.args)
        if not (inspect.isroutine(inner) or inspect.isclass(inner)):
            cls = type(inner)
            self.name = (
                self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
            )
            docstrings = (self.docstring,) if self.docstring else (cls.__doc__, cls.__call__.__doc__)
            self.docstring = "\n\n".join(inspect.cleandoc(text) for text in docstrings if text)
            inner = cls.__call__
        self.target = inspect.unwrap(inner)
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        self.declared_names = signature.parameters.keys()
        return signature

    @property
    def is_generator(self) -> bool:
        """Whether calling it only creates a generator."""
        return inspect.isgeneratorfunction(self.target) or inspect.isasyncgenfunction(self.target)

    @property
    def global_names(self) -> dict[str, Any]:
        """The namespace in which its annotations were written."""
        module = sys.modules.get(getattr(self.target, "__module__", ""))
        return getattr(self.target, "__globals__", None) or getattr(module, "__dict__", {})

    def evaluate_annotation(self, name: str, annotation: Any, local_names: Mapping[str, Any]) -> Any:
        """Resolve the forward references in the annotation of the parameter `name`. Raises `TypeError`."""
        if annotation is EMPTY:
            return Any
        if type(annotation) is type:
            return annotation
        holder = SimpleNamespace(__annotations__={name: annotation})
        try:
            return get_type_hints(holder, self.global_names, dict(local_names), include_extras=True)[name]
        except NameError as error:
            raise TypeError(f"{self.name}: the annotation of `{name}` cannot be read: {error}.") from error

    def is_context(self, annotation: Any) -> bool:
        """Whether `annotation` is `Context` or an optional one. Its type argument need not be defined."""
        if type(annotation) is type:
            return annotation is Context
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__resolved_str__
        if isinstance(annotation, str):
            match = re.match(r"(?:['\" ]|None \||(?:[\w.]+\.)?(?:Optional|Annotated)\[)*([\w.]*)", annotation)
            first, *rest = path = match[1].split(".") if match else [""]
            if first not in self.global_names:
                return path[-1] == "Context"
            # Subscripting a module's globals does not resolve a lazy import, and evaluating the name does.
            root = ForwardRef(first).evaluate(globals=self.global_names, format=Format.FORWARDREF)
            annotation = reduce(lambda holder, name: getattr(holder, name, None), rest, root)
        origin = get_origin(annotation)
        if origin is Annotated or origin is Union:
            return any(map(self.is_context, get_args(annotation)[: 1 if origin is Annotated else None]))
        return (origin or annotation) is Context


def _get_own_docstring(function: object) -> str:
    if isinstance(function, partial) and "__doc__" not in vars(function):
        return ""  # it would be the docstring of the class `partial`
    return inspect.getdoc(function) or ""


def _bind_positional(signature: inspect.Signature, arguments: tuple[Any, ...]) -> inspect.Signature:
    """Return `signature` without the parameters that the positional `arguments` of a partial fill."""

    def placeholder() -> None: ...

    placeholder.__signature__ = signature  # type: ignore[attr-defined]
    return inspect.signature(partial(placeholder, *arguments), annotation_format=Format.FORWARDREF)


class Hook:
    """A user's callable that takes, by name, any of the arguments in `fields`, and a `Context`.

    Args:
        function: The callable.
        role: What the callable is, for error messages: "tool", "rule", "compensation" and so on.
        owner: The name of the tool or agent that has the hook, for error messages.
        fields: The names of the arguments that it may take.
        info: `CallableInfo(function)`, if the caller has it.
        observe: Whether it is a rule whose refusal is recorded and not enforced.

    Raises:
        TypeError: `function` has a parameter that cannot be supplied.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        role: str,
        owner: str,
        fields: Collection[str],
        info: CallableInfo | None = None,
        observe: bool = False,
    ) -> None:
        info = info or CallableInfo(function)
        self.function = function
        self.observe = observe
        self.name = info.name
        self.needs_instance = info.needs_instance
        self._context_names: list[str] = []
        self._defaults: dict[str, Any] = {}  # for each argument that it takes: the value if a call omits it
        self._reserved_names = info.bound_keywords | ({"self"} if info.needs_instance else set())
        self.takes_any_keyword = self._takes_result = False
        subject = f"{owner}: the {role} `{self.name}`"
        if role != "tool" and info.is_generator:
            raise TypeError(f"{subject} is a generator, so calling it would run nothing. Return instead of yielding.")
        for name, parameter in info.parameters.items():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"{subject} takes `{name}` by position, and arguments are passed by name.")
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any_keyword = True
            elif info.is_context(parameter.annotation) or (name == "ctx" and name not in fields):
                self._context_names.append(name)
            elif name in fields:
                self._defaults[name] = None if parameter.default is EMPTY else parameter.default
            elif name == "result" and role == "compensation":
                self._takes_result = True
            elif role != "tool" or parameter.default is EMPTY:
                raise TypeError(f"{subject} takes `{name}`, which the tool does not have.{suggest_name(name, fields)}")

    def bind_context(self, ctx: Context[Any], result: Any = None) -> Callable[[], Any]:
        """Return the callable with the arguments of `ctx` bound. `result` is for a compensation."""
        values = self._select_arguments(ctx.arguments) | dict.fromkeys(self._context_names, ctx)
        if self._takes_result:
            values["result"] = result
        return partial(self.function, **values)

    def bind_arguments(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Return the callable with those of `arguments` bound that it takes, and no `Context`."""
        return partial(self.function, **self._select_arguments(arguments))

    def bind_instance(self, instance: object) -> Hook:
        """Return this hook as a method of `instance`, or itself if it takes no `self`."""
        if not self.needs_instance:
            return self
        bound = copy(self)
        override = getattr(type(instance), self.name, None)  # a subclass may override a hook without decorating it
        is_overridden = inspect.isfunction(override) and any(
            vars(cls).get(self.name) is self.function for cls in type(instance).__mro__
        )
        bound.function, bound.needs_instance = (
            MethodType(override if is_overridden and override else self.function, instance),
            False,
        )
        return bound

    def _select_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: arguments.get(name, default) for name, default in self._defaults.items()}
        if self.takes_any_keyword:  # a call must not override a value that the developer has bound
            values |= {name: value for name, value in arguments.items() if name not in self._reserved_names}
        return values


def iter_classes(name: str, annotation: Any, visited: set[int] | None = None) -> Iterator[tuple[str, type]]:
    """Yield each class in `annotation`, at any depth, with the name of the innermost field that holds it."""
    if type(annotation) is type and annotation.__module__ == "builtins":
        yield name, annotation
        return
    origin, visited = get_origin(annotation) or annotation, set() if visited is None else visited
    for argument in get_args(annotation):
        yield from iter_classes(name, argument, visited)
    if isinstance(origin, type):
        yield name, origin
    if id(origin) not in visited:
        visited.add(id(origin))
        for field_name, inner in _get_field_types(name, origin).items():
            yield from iter_classes(field_name, inner, visited)


def have_exact_type(values: Iterable[Any], annotation: Any) -> bool:
    """Whether `annotation` consists of JSON's types and all `values` have them exactly, so need no conversion.

    Each level of nesting is checked in one pass at C speed, and no container is copied.
    """
    if annotation is Any:
        return True
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    classes = arguments if origin is Union else (origin,)
    if not all(cls in (str, int, float, bool, NoneType, list, dict) for cls in classes):
        return False
    if origin is Union or not arguments:
        return set(map(type, values)).issubset(classes)
    values = list(values)
    get_children: Any = (iter, dict.values) if origin is dict else (iter,)
    return (
        len(arguments) == len(get_children)
        and have_exact_type(values, origin)
        and all(
            have_exact_type(chain.from_iterable(map(get, values)), argument)
            for get, argument in zip(get_children, arguments, strict=True)
        )
    )


def may_have_field(annotation: Any, name: str) -> bool:
    """Whether a value of this type, or one inside it, can have a field, a key or a property called `name`."""
    classes = [cls for _, cls in iter_classes("", annotation)]
    return not classes or any(
        _allows_any_field(cls) or hasattr(cls, name) or name in _get_field_types("", cls) for cls in classes
    )


def get_possible_classes(annotation: Any, path: Collection[str] = ()) -> list[type]:
    """Return the classes that the values at `path`, through any lists, can have. `object` is an unknown class."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        alternatives = [type(value) for value in arguments]
    elif origin is Union or origin is Annotated:
        alternatives = list(arguments if origin is Union else arguments[:1])
    elif origin is Any or not isinstance(origin, type):
        alternatives = list(_get_field_types("", origin).values()) or [object]
    elif origin in (list, tuple, set, frozenset, Sequence):
        alternatives = [argument for argument in arguments if argument is not ...] or [object]
    elif path:
        first, *path = path
        alternatives = [] if origin is type(None) else [_get_field_types("", origin).get(first, object)]
    else:
        return [origin]
    return [cls for alternative in alternatives for cls in get_possible_classes(alternative, path)]


def _allows_any_field(cls: type) -> bool:
    if issubclass(cls, BaseModel):
        return cls.model_config.get("extra") == "allow"
    return cls in (Any, object) or issubclass(cls, Mapping)


def _get_field_types(name: str, origin: Any) -> Mapping[str, Any]:
    """Return the annotations of a class's fields. For an alias or a NewType, return its value under `name`."""
    if not isinstance(origin, type):
        value = getattr(origin, "__value__", None) or getattr(origin, "__supertype__", None)
        return {name: value} if value else {}
    if issubclass(origin, BaseModel):
        return {name: model_field.annotation for name, model_field in origin.model_fields.items()}
    if is_dataclass(origin) or issubclass(origin, dict | tuple):
        with suppress(NameError):  # pydantic reports a name that is undefined
            return get_type_hints(origin)
    return {}
