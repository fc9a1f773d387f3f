"""`ActionSpace`: the declared actions, and the path from a model's text to validated decisions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from duly.actions.types import Action, SchemaAction
from duly.actions.validation import MAX_SIZE, VALUE_SIZE, truncate_name
from duly.core import Decision, Problem, Proposal, Rejected
lazy from duly.actions.parsing import parse

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_SUBSCHEMA_KEYWORDS = frozenset(
    {"additionalProperties", "unevaluatedProperties", "propertyNames", "items", "not", "if"}
)


class ActionSpace:
    """The closed set of actions that a model may take.

    Args:
        tools: Functions declared with `@duly.read` or `@duly.write`, or dicts with a `name`, a `description` and a
            JSON Schema under `parameters`.
        coerce: Whether to convert a value to its declared type if nothing is lost, such as "3" for an integer.

    Raises:
        TypeError: If `tools` is not a list, or an item is neither a declared function nor a dict.
        ValueError: If a schema is invalid, or two names collide.
    """

    def __init__(self, tools: Iterable[Any], coerce: bool = True) -> None:
        if isinstance(tools, Mapping | str) or callable(tools):
            raise TypeError("`tools` must be a list, even if there is only one tool: `[tool]`.")
        self.coerce = coerce
        self._actions_by_name: dict[str, Action] = {}
        actions = [_convert_tool(tool) for tool in tools]
        for action in actions:
            if other := self._actions_by_name.get(action.sent_name):
                raise ValueError(_describe_collision(other, action))
            self._actions_by_name[action.sent_name] = action
        self.actions: Mapping[str, Action] = {action.name: action for action in actions}
        self._actions_by_name.update(self.actions)

    def find(self, name: str) -> Action | None:
        """Look up an action.

        Args:
            name: The declared name, or the name under which it is sent to providers.

        Returns:
            The action, or None if there is none.
        """
        return self._actions_by_name.get(name) or self._actions_by_name.get(name.removeprefix("functions."))

    def parse(self, text: str) -> list[Proposal]:
        """Extract the calls from a model's reply.

        Args:
            text: The reply.

        Returns:
            At least one call. Neither names nor values are validated.

        Raises:
            Rejected: At the `syntax` layer, unless `text` has exactly one interpretation as calls.
        """
        return parse(text, self.find)

    def validate(self, proposal: Proposal | Decision, *, context: Any = None) -> Decision:
        """Check one call against its action's schema.

        Args:
            proposal: The call. Its arguments are not modified.
            context: Passed to pydantic validators.

        Returns:
            The call with its declared name and its validated arguments.

        Raises:
            Rejected: At the `schema` layer, with every problem.
        """
        action = self._get_action(proposal.action)
        return Decision(action.name, action.validate(proposal.arguments, coerce=self.coerce, context=context))

    def decide(self, text: str, *, context: Any = None) -> list[Decision]:
        """Parse a reply and validate its calls.

        Args:
            text: The reply.
            context: Passed to pydantic validators.

        Returns:
            One decision for each call.

        Raises:
            Rejected: At the `syntax` or `schema` layer. One invalid call rejects them all.
        """
        proposals = parse(text, self.find)
        decisions, problems = [], []
        for number, proposal in enumerate(proposals, 1):
            try:
                action = self._get_action(proposal.action)
                # Parsed arguments need no input check, unless the text is long enough to exceed the size limit.
                validate = action.validate if len(text) > MAX_SIZE // VALUE_SIZE else action.validate_parsed
                arguments = validate(proposal.arguments, coerce=self.coerce, context=context)
                decisions.append(Decision(action.name, arguments))
            except Rejected as rejected:
                if len(proposals) == 1:
                    raise
                problems += [replace(error, message=f"Call {number}: {error.message}") for error in rejected.errors]
        if problems:
            raise Rejected("schema", problems)
        return decisions

    def _get_action(self, name: object) -> Action:
        if isinstance(name, str) and (action := self.find(name)):
            return action
        unknown = (
            f"There is no action {truncate_name(name)!r}." if isinstance(name, str) else "The call names no action."
        )
        known = f"The actions are: {', '.join(self.actions)}." if self.actions else "There are no actions to call."
        raise Rejected("schema", [Problem("unknown_action", f"{unknown} {known}")])


def _convert_tool(tool: Any) -> Action:
    if isinstance(action := getattr(tool, "action", tool), Action):
        return action
    if isinstance(tool, Mapping):
        return _convert_definition(tool["function"] if isinstance(tool.get("function"), Mapping) else tool)
    if callable(tool):
        name = getattr(tool, "__name__", type(tool).__name__)
        raise TypeError(
            f"`{name}` is not declared, so duly cannot tell whether it changes anything. Put `@duly.read` above it if "
            f"it only looks things up, or else `@duly.write`; or pass `duly.read({name})` or `duly.write({name})`."
        )
    raise TypeError(
        'A tool is a function under `@duly.read` or `@duly.write`, or a dict {"name", "description", "parameters"}, '
        f"not {type(tool).__name__}."
    )


def _convert_definition(tool: Mapping[str, Any]) -> Action:
    if "name" not in tool:
        raise ValueError(f'A dict tool needs a "name". This one has the keys {list(tool)}.')
    schema = next((tool[key] for key in _SCHEMA_KEYS if tool.get(key) is not None), None)
    if schema is None:
        # A closed object: if the schema is under a misspelled key, calls must not pass unchecked.
        schema = {"type": "object", "properties": {}, "additionalProperties": False}
    if _is_bare_properties(schema):
        raise ValueError(f'{tool["name"]}: the fields go inside a schema: {{"type": "object", "properties": {{...}}}}.')
    return SchemaAction(tool["name"], tool.get("description") or "", schema)


def _is_bare_properties(schema: Any) -> bool:
    """Return whether `schema` is like `{"city": {"type": "string"}}`, which is valid but checks nothing."""
    if not isinstance(schema, dict) or not schema or schema.keys() & _SUBSCHEMA_KEYWORDS:
        return False
    return all(isinstance(field, dict) and isinstance(field.get("type"), str) for field in schema.values())


def _describe_collision(first: Action, second: Action) -> str:
    if first.name == second.name:
        return f"Two actions are named `{first.name}`. Rename one of them."
    return f"`{first.name}` and `{second.name}` would both be sent to providers as `{first.sent_name}`. Rename one."
