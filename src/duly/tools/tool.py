"""`Tool`, and the decorators `@read` and `@write` that declare one."""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property, partial, update_wrapper
from inspect import iscoroutinefunction
from types import FrameType, MethodType
from typing import Any, Concatenate, Self, Union, Unpack, get_args, get_origin, overload
from weakref import WeakValueDictionary

from pydantic import ConfigDict, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import SchemaValidator

from duly.actions import Action, ActionSpace, Parameter, SchemaAction, TypedAction
from duly.actions.typed.strict_schema import CoreSchema, transform_schema
from duly.actions.types import describe_with_name
from duly.core import Accepted, Principal
from duly.core.media import Media
from duly.core.results import ResultSerializer, is_lazy_iterable_class
from duly.core.serialization import encode_json
from duly.tools.docstrings import split_docstring
from duly.tools.invocation import invoke_async, invoke_sync
from duly.tools.options import Options, ReadOptions, WriteOptions, parse_options
from duly.tools.signatures import EMPTY, CallableInfo, Context, Hook, have_exact_type, iter_classes

COMPENSATION_SUFFIX = ".compensate"


class Tool[**P, R]:
    """A function with its contract, made by `@duly.read` or `@duly.write`. Calling it calls the function directly.

    Args:
        function: The tool's body. It takes the action's arguments by name, and `ctx`.
        action: The name, description and schema that a model is shown.
        writes: Whether the function has a side effect.
        options: The keywords of `duly.read` or `duly.write`.
        returns: The annotation that results are validated against.
        parameters: The function's typed parameters. None if the tool has only a JSON Schema.
        detects_error_results: Whether a write is unknown if its result resembles an error. It is off for an MCP tool,
            whose protocol flags errors.
        info: `CallableInfo(function)`, if the caller has it.
    """

    def __init__(
        self,
        function: Callable[P, R],
        action: Action,
        *,
        writes: bool,
        options: Mapping[str, Any],
        returns: Any = Any,
        parameters: Mapping[str, Parameter] | None = None,
        detects_error_results: bool = False,
        info: CallableInfo | None = None,
    ) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self._action = action
        self.name = action.name
        self.writes = writes
        self.returns = _unwrap_accepted(returns)
        self.detects_error_results = detects_error_results
        self.parameters = parameters
        types = {name: parameter.annotation for name, parameter in (parameters or {}).items()}
        schema = action.schema if parameters is None else {}
        self.options = parse_options(self.name, writes, action.fields, options, types, schema)
        action.writes |= writes
        self.body = Hook(function, "tool", self.name, action.fields, info)
        # For a method: its bound copies by the id of their instance. For such a copy: that instance.
        self._bound_tools: WeakValueDictionary[int, Tool[..., R]] | None = None
        self._instance: object = None
        if self.body.needs_instance:
            self._bound_tools = WeakValueDictionary()
        # The arguments that a default_factory fills in when they are omitted. Such a value does not distinguish calls.
        self.generated_fields = {
            name for name, parameter in (parameters or {}).items() if _has_default_factory(parameter)
        }
        self.rules: list[Hook] = []
        self.approval_hooks: list[Hook] = []
        self.verifier: Hook | None = None
        self.compensator: Hook | None = None
        self.previewer: Hook | None = None
        confirm = self.options.confirm
        self.confirm_hook = self._make_hook(confirm, "`confirm` function") if callable(confirm) else None
        # For each limit whose `of` is a function, by its index in `options.limits`.
        self.amount_hooks = {
            index: self._make_hook(limit.of, "limit's `of` function")
            for index, limit in enumerate(self.options.limits)
            if callable(limit.of)
        }

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<duly.{'write' if self.writes else 'read'} {self.name}>"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__[S, **Q](self: Tool[Concatenate[S, Q], R], instance: S, owner: type | None = None) -> Tool[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind a tool that was declared on a method, and its hooks, to `instance`."""
        if instance is None or self._bound_tools is None:
            return self
        if bound := self._bound_tools.get(id(instance)):
            return bound
        bound = copy(self)
        bound._bound_tools, bound._instance = None, instance
        bound.function = MethodType(self.function, instance)
        update_wrapper(bound, bound.function, updated=())
        bound.body = self.body.bind_instance(instance)
        bound.rules = [hook.bind_instance(instance) for hook in self.rules]
        bound.approval_hooks = [hook.bind_instance(instance) for hook in self.approval_hooks]
        bound.verifier = self.verifier and self.verifier.bind_instance(instance)
        bound.compensator = self.compensator and self.compensator.bind_instance(instance)
        bound.previewer = self.previewer and self.previewer.bind_instance(instance)
        bound.confirm_hook = self.confirm_hook and self.confirm_hook.bind_instance(instance)
        bound.amount_hooks = {index: hook.bind_instance(instance) for index, hook in self.amount_hooks.items()}
        return self._bound_tools.setdefault(id(instance), bound)

    @property
    def action(self) -> Action:
        """The name, description and schema that a model is shown. Raises `TypeError` for an unbound method."""
        if self.body.needs_instance:
            raise TypeError(f"{self.name} is a method. Take the tool from an instance, as in shop.{self.body.name}.")
        return self._action

    @overload
    def rule[F: Callable[..., Any]](self, function: F, *, observe: bool = False) -> F: ...
    @overload
    def rule[F: Callable[..., Any]](self, *, observe: bool = False) -> Callable[[F], F]: ...
    def rule(self, function: Callable[..., Any] | None = None, *, observe: bool = False) -> Any:
        """Add a check that raises `Refuse` to reject a call. It may return a dict of the facts that it relied on.

        With `observe=True`, a refusal goes to the decision log and the call goes on.
        """
        if function is None:
            return partial(self.rule, observe=observe)
        self._add_hook(function, "rule", observe)
        return function

    def approval[F: Callable[..., Any]](self, function: F) -> F:
        """Add a check that returns True, an `Approval` or a list of them when the call must be approved."""
        self._add_hook(function, "approval hook")
        return function

    def preview[F: Callable[..., Any]](self, function: F) -> F:
        """Set the hook that tells a reviewer what a call will do, as text or a dict. It may raise `Refuse`."""
        self._add_hook(function, "preview hook")
        return function

    def verify[F: Callable[..., Any]](self, function: F) -> F:
        """Set the hook that looks up the effect. It returns evidence, or a falsy value if the effect is absent."""
        self._add_hook(function, "verify hook")
        return function

    def compensate[F: Callable[..., Any]](self, function: F) -> F:
        """Set the hook that undoes the effect when an atomic batch fails. It may take `result`."""
        self._add_hook(function, "compensation")
        return function

    def _make_hook(self, function: Callable[..., Any], role: str, observe: bool = False) -> Hook:
        hook = Hook(function, role, self.name, self._action.fields, observe=observe)
        if self._instance is not None:
            return hook.bind_instance(self._instance)
        if hook.needs_instance and not self.body.needs_instance:
            raise TypeError(f"{self.name}: the {role} `{hook.name}` takes `self`, and the tool is not a method.")
        return hook

    def _add_hook(self, function: Callable[..., Any], role: str, observe: bool = False) -> None:
        if role != "rule" and not self.writes:
            raise TypeError(f"{self.name} is a read, and only a write takes a {role}. Declare it with @duly.write.")
        single_hooks = {"verify hook": self.verifier, "compensation": self.compensator, "preview hook": self.previewer}
        if existing := single_hooks.get(role):
            raise TypeError(f"{self.name} already has the {role} `{existing.name}`, and takes only one.")
        hook = self._make_hook(function, role, observe)
        if self._instance is not None:
            # Otherwise this copy would be collected, and the next attribute access would give one without the hook.
            vars(self._instance)[f"_duly_{self.name}"] = self
        match role:
            case "rule":
                self.rules.append(hook)
            case "approval hook":
                self.approval_hooks.append(hook)
            case "verify hook":
                self.verifier = hook
            case "preview hook":
                self.previewer = hook
            case _:
                self.compensator = hook
        for bound in list((self._bound_tools or {}).values()):
            bound._add_hook(function, role, observe)

    def is_allowed_for(self, principal: Principal) -> bool:
        """Whether `principal` has every scope that this tool requires."""
        return self.options.scopes <= principal.scopes

    def make_compensation_tool(self) -> Tool[..., Any] | None:
        """Return the compensation as a write of its own, or None. It inherits no claims about the backend."""
        if self.compensator is None:
            return None
        tool: Tool[..., Any] = copy(self)
        tool.name, tool.body = self.name + COMPENSATION_SUFFIX, self.compensator
        tool.returns, tool.result_validator, tool._returns_bytes = Any, None, False
        tool.options = Options(
            timeout=self.options.timeout, sensitive=self.options.sensitive, transactional=self.options.transactional
        )
        tool.rules, tool.approval_hooks, tool.verifier, tool.compensator = [], [], None, None
        tool.previewer, tool.confirm_hook, tool.amount_hooks = None, None, {}
        return tool

    def bind_call(self, ctx: Context[Any], undone_value: Any = None) -> Callable[[], Any]:
        """Return a function, sync or async as the tool's is, that calls the tool and returns a `ToolResult`.

        That function raises `Fail` for `failure_exceptions`, and raises an exception that the tool returned.
        """
        function = self.body.bind_context(ctx, undone_value)
        run = invoke_async if iscoroutinefunction(function) else invoke_sync
        return partial(run, function, self.options.failure_exceptions)

    def validate_result(self, value: Any) -> Any:
        """Return `value` validated against the return annotation. Raises pydantic's `ValidationError`."""
        if self.result_validator is None or have_exact_type([value], self.returns):
            return value
        return self.result_validator.validate_python((value,))[0]

    def dump_result(self, value: Any, scan: bytes | None = None) -> tuple[Any, list[str]]:
        """Return a result as the JSON values that the ledger stores, and why any part has no JSON form."""
        serializer = ResultSerializer("base64" if self._returns_bytes else "utf8")
        return serializer.to_values(value, scan), serializer.errors

    def load_result(self, stored: Any) -> Any:
        """Return a stored result with its declared types. JSON mode lets a strict model read a date from text."""
        return self.result_validator.validate_json(encode_json([stored]))[0] if self.result_validator else stored

    @cached_property
    def _returns_bytes(self) -> bool:
        return any(cls is bytes for _, cls in iter_classes("", self.returns))

    @cached_property
    def result_validator(self) -> SchemaValidator | None:
        """The return annotation's validator, built on first use."""
        returns: Any = self.returns
        if returns is Any:
            return None
        try:
            # In a tuple, since pydantic rejects a config for a type that has its own.
            adapter = TypeAdapter(
                tuple[returns], config=ConfigDict(arbitrary_types_allowed=True, val_json_bytes="base64")
            )
            schema = transform_schema(dict(adapter.core_schema), _accept_list_for_iterator)
            return SchemaValidator(schema, {"val_json_bytes": "base64"})
        except Exception as error:
            raise TypeError(
                f"{self.name}: no result can be validated against its return annotation. {error}"
            ) from error


def _unwrap_accepted(annotation: Any) -> Any:
    """Return a return annotation with `T` in place of `Accepted[T]`, since a result is validated without it."""
    if annotation is Accepted:
        return Any
    if (origin := get_origin(annotation)) is Accepted:
        return get_args(annotation)[0]
    return Union[*map(_unwrap_accepted, get_args(annotation))] if origin is Union else annotation


def _accept_list_for_iterator(node: CoreSchema) -> CoreSchema:
    """An iterator has been read into a list by the time that the result is validated."""
    if node.get("type") == "generator":
        return {**node, "type": "list"}
    if node.get("type") == "is-instance" and is_lazy_iterable_class(node["cls"]):
        return {"type": "union", "choices": [node, {"type": "list"}]}
    return node


def _has_default_factory(parameter: Parameter) -> bool:
    return any(field.default_factory for field in _get_field_infos(parameter.annotation, parameter.default))


def _get_field_infos(annotation: Any, default: Any) -> list[FieldInfo]:
    return [item for item in (default, *getattr(annotation, "__metadata__", ())) if isinstance(item, FieldInfo)]


@overload
def read[**P, R](function: Callable[P, R], /, **options: Unpack[ReadOptions]) -> Tool[P, R]: ...
@overload
def read[**P, R](**options: Unpack[ReadOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def read(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Declare a tool that changes nothing. It may be called any number of times, and is not recorded.

    Args:
        function: A function, a method, a `functools.partial` or a callable instance.
        **options: The options of a read, which the manual lists under "Declaring tools".

    Returns:
        The tool, or a decorator if `function` is omitted.

    Raises:
        TypeError: A parameter of `function` cannot be described to a model, or an option is unknown.
        ValueError: An option has an invalid value.
    """
    return _make_decorator(function, False, options)


@overload
def write[**P, R](function: Callable[P, R], /, **options: Unpack[WriteOptions]) -> Tool[P, R]: ...
@overload
def write[**P, R](**options: Unpack[WriteOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def write(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Declare a tool that has a side effect. Each call is recorded before it runs, and runs once.

    Args:
        function: A function, a method, a `functools.partial` or a callable instance.
        **options: The options that the manual lists under "Declaring tools".

    Returns:
        The tool, or a decorator if `function` is omitted.

    Raises:
        TypeError: A parameter of `function` cannot be described to a model, or an option is unknown.
        ValueError: An option has an invalid value, or contradicts another.
    """
    return _make_decorator(function, True, options)


def _make_decorator(function: Callable[..., Any] | None, writes: bool, options: Mapping[str, Any]) -> Any:
    local_names = sys._getframe(2).f_locals  # a string annotation may name a class that is local to the caller

    def declare(function: Callable[..., Any]) -> Tool[..., Any]:
        return _declare_tool(
            function.function if isinstance(function, Tool) else function, writes, options, local_names
        )

    return declare if function is None else declare(function)


def _declare_tool(
    function: Callable[..., Any], writes: bool, options: Mapping[str, Any], local_names: Mapping[str, Any]
) -> Tool[..., Any]:
    if isinstance(function, classmethod):
        raise TypeError(f"{function.__name__} is a classmethod. Declare it once it is bound: duly.write(Shop.refund).")
    if not callable(function):
        raise TypeError(f"A tool must be callable, not {function!r}. Options are passed by keyword.")
    info = CallableInfo(function)
    if writes and info.is_generator:
        raise TypeError(f"{info.name} is a generator, so calling it would run nothing. Return instead of yielding.")
    if info.needs_instance and not _is_in_class_body(info.target):
        raise TypeError(
            f"{info.name} is a method. Decorate it in its class body, or declare it once it is bound, "
            f"as in duly.write(shop.{info.name})."
        )
    options = dict(options)
    if (definition := options.pop("schema", None)) is None:
        action, parameters = _build_typed_action(info, options.get("name") or info.name, local_names)
    else:
        action, parameters = _build_schema_action(info, options.get("name"), definition), None
    returns = info.evaluate_annotation("return", info.return_annotation, local_names)
    return Tool(
        function,
        action,
        writes=writes,
        options=options,
        returns=returns,
        parameters=parameters,
        detects_error_results=True,
        info=info,
    )


def _is_in_class_body(method: Callable[..., Any]) -> bool:
    """Whether the body of the class that defines `method` is being executed."""
    class_name = method.__qualname__.rpartition(".")[0]
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != class_name:
        frame = frame.f_back
    return frame is not None


def _build_typed_action(
    info: CallableInfo, name: str, local_names: Mapping[str, Any]
) -> tuple[Action, dict[str, Parameter] | None]:
    annotations = {}
    for key, parameter in info.parameters.items():
        if key == "ctx" if parameter.annotation is EMPTY else info.is_context(parameter.annotation):
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{name}: `{parameter}` has no schema. Name each parameter, or pass `schema=`.")
        annotation = info.evaluate_annotation(key, parameter.annotation, local_names)
        if not info.is_context(annotation):
            _check_parameter_type(name, key, annotation)
            annotations[key] = annotation
    # The entry of a parameter that has a description of its own stays in the tool's description.
    described = {key for key, value in annotations.items() if _has_description(value, info.parameters[key].default)}
    description, entries = split_docstring(info.docstring, info.declared_names - described)
    parameters = {
        key: Parameter(annotation, info.parameters[key].default, entries.get(key, ""))
        for key, annotation in annotations.items()
    }
    return TypedAction(name, describe_with_name(name, description), parameters), parameters


def _has_description(annotation: Any, default: Any) -> bool:
    has_text = any(isinstance(item, str) for item in getattr(annotation, "__metadata__", ()))
    return has_text or any(field.description for field in _get_field_infos(annotation, default))


def _check_parameter_type(tool_name: str, name: str, annotation: Any) -> None:
    classes = [cls for _, cls in iter_classes(name, annotation)]
    if Principal in classes:
        raise TypeError(
            f"{tool_name}: `{name}` holds a Principal, and the model would choose it. "
            "Take `ctx: duly.Context` and read `ctx.principal`."
        )
    if Media in classes:
        raise TypeError(f"{tool_name}: `{name}` holds a Media, which a model cannot write. Take a URL or an id.")
    if any(issubclass(cls, (SecretStr, SecretBytes, Secret)) for cls in classes):
        raise TypeError(
            f"{tool_name}: `{name}` holds a SecretStr, and a value that a model passes is not secret. "
            "Keep keys in the runtime's `deps`, and list personal data in `sensitive`."
        )


def _build_schema_action(info: CallableInfo, name: str | None, definition: object) -> Action:
    if not isinstance(definition, Mapping) or not definition.keys() & {"name", "function"}:
        raise TypeError(
            f'{info.name}: `schema` must be a dict with "name", "description" and "parameters", '
            f"not {definition!r:.200}."
        )
    [parsed] = ActionSpace([definition]).actions.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in info.parameters.values())
    action = SchemaAction(name or parsed.name, parsed.description, parsed.schema, only_declared_fields=not takes_any)
    for field in action.fields:
        if field in info.bound_keywords:
            raise TypeError(f"{action.name}: `schema` has `{field}`, which the partial binds. Remove one of them.")
        if not takes_any and field not in info.parameters:
            raise TypeError(f"{action.name}: `schema` has `{field}`, which `{info.name}` does not take. Add it.")
    return action
