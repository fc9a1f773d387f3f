"""The checks of `duly lint`: what a tool should declare before a model may call it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from duly.core.errors import suggest_name
from duly.tools.signatures import iter_classes
from duly.tools.tool import Tool

type AnyTool = Tool[..., Any]
type Schema = Mapping[str, Any]


@dataclass(frozen=True)
class LintFinding:
    """One failed check. `argument` is None if it concerns the whole tool."""

    tool: str
    code: str
    argument: str | None
    message: str
    fix: str


def _make_name_matcher(pattern: str) -> Callable[[str], bool]:
    """Return a predicate for names, in snake or camel case, that contain a word that matches `pattern`."""
    regex = re.compile(rf"(^|_)({pattern})(_|$)")
    return lambda name: bool(regex.search(re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", name).lower()))


_is_vague_name = _make_name_matcher(
    "^(do|run|exec|execute|handle|process|call|perform)(_(it|action|task|request|stuff|thing))?$|^(tool|data|helper|util|action|main|func|api)[0-9]*$|manager|handler"
)
_is_money_name = _make_name_matcher(
    "amount|price|cost|fee|balance|salary|payment|refund|money|usd|cny|eur|yuan|dollars"
)
_is_choice_name = _make_name_matcher("(currency|status|state|mode|kind|level|priority)$")
_is_command_name = _make_name_matcher("sql|shell|bash|cmd|command|script")
_is_identity_name = _make_name_matcher(
    "^(user|tenant|caller|actor|requester|principal|customer)(_id)?$|current_user|as_user|on_behalf_of|is_admin"
)
_is_secret_name = _make_name_matcher(
    "password|passwd|secret|credentials?|(api|access|private)_?key|^token$|(access|auth|api|bearer)_token"
)
_is_personal_name = _make_name_matcher(
    "(e_?mail|phone|mobile|address)$|(phone|card|account)_(number|no)|ssn|iban|passport|birthday|birth|id_card"
)
_is_destination_name = _make_name_matcher(
    "^(to|cc|bcc|attendees?|invitees?|accounts?|channel)$|(send|pay|forward|reply|refund|ship|share)_(to|with)"
    "|(recipient|payee|beneficiar(y|ie)|receiver|destination|iban|url|webhook|address|addresse|wallet)s?(_id)?$"
    "|^(to|target|destination|recipient|payee)_(account|e?_?mail|phone|card|user|number)|(account|phone)_number"
)
_is_risky_name = _make_name_matcher(
    "refund|pay|charge|transfer|withdraw|buy|purchase|delete|drop|remove|purge|send|grant|deploy"
)
_EXCLUSION_PATTERN = re.compile(r"\b(not|never|only|instead|unless|cannot)\b|n['’]t\b|不|勿|仅|只", re.IGNORECASE)
_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "enum", "const"}
_TYPE_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}

# code: (message, fix)
CHECKLIST = frozendict(
    {
        "vague_name": (
            "Its name does not state an action.",
            "Name it for what it does and to what, as in refund_order.",
        ),
        "no_description": ("It has no description.", "Say when to use it and when not."),
        "no_exclusions": ("Its description does not say when not to use it.", 'Add a sentence such as "Not for …".'),
        "untyped_parameter": ("It has no type.", "Give it a type."),
        "unbounded_parameter": ("A write takes this number with no bounds.", "Bound it, as in Field(gt=0, le=1000)."),
        "open_choice": ("It looks like a choice, and takes any string.", "List its values with Literal or an enum."),
        "raw_command": (
            "It takes raw SQL or a shell command.",
            "Declare one narrow tool for each thing that may be done.",
        ),
        "float_money": ("It holds money as a float, which loses digits.", "Use Decimal, or an integer of cents."),
        "unstructured_result": (
            "Its result has no structure.",
            "Annotate the return with a model, a dataclass or None.",
        ),
        "no_scopes": ("Any principal may make this write.", "Declare `scopes`."),
        "identity_argument": ("The model chooses the caller's identity.", "Take the identity from ctx.principal."),
        "unguarded_risk": (
            "A risky write has no limit and no approval.",
            "Declare `limits`, `confirm` or an approval.",
        ),
        "no_preview": (
            "It asks for confirmation, and shows only its arguments.",
            "Add a `preview` that says what the call will do, such as the charge.",
        ),
        "secret_parameter": ("It is a secret, and the model sees it.", "Keep it in the runtime's `deps`."),
        "ungrounded_destination": (
            "It is a destination, and the model or a document may choose it.",
            "List it in `grounded`.",
        ),
        "no_resource": ("It does not say what it changes.", 'Declare `resource`, as in "order:{order_id}".'),
        "no_timeout": ("A backend that hangs holds this write for ten minutes.", "Declare `timeout`."),
        "no_verify": ("After a timeout, only a person can learn what happened.", "Add `verify`, or declare `dedupes`."),
        "no_compensation": ("Another write comes `after` it, and it cannot be undone.", "Add a `compensate` hook."),
        "unmarked_personal_data": ("It is personal data, and is not masked.", "List it in `sensitive`."),
    }
)


def lint_tools(tools: Iterable[AnyTool]) -> list[LintFinding]:
    """Return every finding except those that a tool lists in `waive`, as a code or as `code:argument`."""
    tools = list(tools)
    dependency_names = {name for tool in tools if tool.writes for name in tool.options.after}
    findings = []
    for tool in tools:
        tool_codes: list[tuple[str, str | None]] = [(code, None) for code in _check_tool(tool, dependency_names)]
        for code, argument in dict.fromkeys([*tool_codes, *_check_parameters(tool)]):
            if not {code, f"{code}:{argument}"} & set(tool.options.waive):
                findings.append(LintFinding(tool.name, code, argument, *CHECKLIST[code]))
        for code in {waiver.partition(":")[0] for waiver in tool.options.waive} - CHECKLIST.keys():
            fix = suggest_name(code, CHECKLIST).strip() or "Remove it."
            findings.append(
                LintFinding(
                    tool.name, "unknown_waiver", None, f"`waive` names `{code}`, which is not a lint code.", fix
                )
            )
    return findings


def _check_tool(tool: AnyTool, dependency_names: set[str]) -> Iterator[str]:
    options, description = tool.options, tool.action.description
    violations = {
        "vague_name": _is_vague_name(tool.name),
        "no_description": not description,
        "no_exclusions": description and not _EXCLUSION_PATTERN.search(description),
        "unstructured_result": tool.parameters is not None and tool.returns in (Any, str),
    }
    if tool.writes:
        risky = _is_risky_name(tool.name) or any(map(_is_money_name, tool.action.fields))
        violations |= {
            "no_scopes": not options.scopes,
            "unguarded_risk": risky and not (options.limits or options.confirm or tool.approval_hooks),
            "no_preview": options.confirm and not tool.previewer,
            "no_resource": options.resource is None and not options.once_per,
            "no_timeout": options.timeout is None,
            "no_verify": not (tool.verifier or options.dedupes or options.idempotent or options.transactional),
            "no_compensation": tool.name in dependency_names and not tool.compensator,
        }
    return (code for code, is_violated in violations.items() if is_violated)


def _check_parameters(tool: AnyTool) -> Iterator[tuple[str, str]]:
    root = tool.action.schema
    for argument, schema in root.get("properties", {}).items():
        for name, node in _iter_subschemas(argument, schema, root, set()):
            violations = {
                "untyped_parameter": not _TYPE_KEYWORDS & node.keys(),
                "unbounded_parameter": tool.writes
                and _has_type(node, "number", "integer")
                and not _BOUND_KEYWORDS & node.keys()
                and not name.endswith("id"),
                "open_choice": _is_choice_name(name) and _is_free_text(node),
                "raw_command": _is_free_text(node)
                and (_is_command_name(name) or (name == "query" and "SQL" in tool.action.description)),
                "identity_argument": _is_identity_name(name),
                "secret_parameter": _is_secret_name(name),
                "ungrounded_destination": _is_destination(tool, name, node) and not _is_grounded(tool, argument, name),
                "unmarked_personal_data": (_is_personal_name(name) or node.get("format") == "email")
                and argument not in tool.options.sensitive,
            }
            yield from ((code, argument) for code, is_violated in violations.items() if is_violated)
    for argument, parameter in (tool.parameters or {}).items():
        if any(cls is float and _is_money_name(name) for name, cls in iter_classes(argument, parameter.annotation)):
            yield "float_money", argument


def _is_destination(tool: AnyTool, name: str, schema: Schema) -> bool:
    """A read sends data only to a URL."""
    if not _has_type(schema, "string") or {"enum", "const"} & schema.keys():
        return False
    is_url = schema.get("format") == "uri" or name.lower().endswith(("url", "urls"))
    return is_url or (tool.writes and (schema.get("format") == "email" or _is_destination_name(name)))


def _is_grounded(tool: AnyTool, argument: str, name: str) -> bool:
    paths = [path.split(".") for path in tool.options.grounded or ()]
    return any(path[0] == argument and (len(path) == 1 or path[-1] == name) for path in paths)


def _has_type(schema: Schema, *type_names: str) -> bool:
    declared = schema.get("type", ())
    return any(name in ([declared] if isinstance(declared, str) else declared) for name in type_names)


def _is_free_text(schema: Schema) -> bool:
    return _has_type(schema, "string") and not {"enum", "const", "pattern"} & schema.keys()


def _iter_subschemas(
    name: str, schema: object, root: Schema, visited_references: set[str]
) -> Iterator[tuple[str, Schema]]:
    """Yield `schema` and its subschemas, each with the name of its innermost field."""
    node = schema if isinstance(schema, dict) else {}
    yield name, node
    children = [(name, branch) for key in ("anyOf", "oneOf", "allOf") for branch in node.get(key, ())]
    children += node.get("properties", {}).items()
    if isinstance(items := node.get("items"), dict) and items:
        children.append((name, items))
    if (reference := node.get("$ref")) and reference not in visited_references:
        visited_references.add(reference)
        if target := root.get("$defs", root.get("definitions", {})).get(reference.rpartition("/")[2]):
            children.append((name, target))
    for field, child in children:
        yield from _iter_subschemas(field, child, root, visited_references)
