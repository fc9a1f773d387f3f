"""Reports on a catalog, for `duly gateway check`, `duly gateway accept` and `duly lint --config`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from difflib import unified_diff

from duly.ledger.admin import Pin
from duly.mcp.client.definitions import get_pinned_fields
from duly.mcp.gateway.catalog import Catalog, DefinitionChange
from duly.mcp.gateway.config import UNLISTED_TOOL, RuleConfig
from duly.tools.lint import LintFinding, lint_tools

# The configuration cannot change a tool's description.
IGNORED_LINT_CODES = ("vague_name", "no_description", "no_exclusions")
# It cannot change a schema either, but a rule that references the argument has the same effect.
CODES_RESOLVED_BY_RULE = ("untyped_parameter", "unbounded_parameter", "open_choice", "raw_command", "identity_argument")

FIX_TEMPLATES = frozendict(
    untyped_parameter='Add a rule that requires a type, as in "type(args.{}) == string".',
    unbounded_parameter='Add a rule that requires bounds, as in "args.{0} > 0 && args.{0} <= 1000".',
    open_choice="Add a rule that lists its values, as in \"args.{} in ['a', 'b']\".",
    raw_command="Hide the tool, or add a rule that lists the allowed values of `args.{}`.",
    identity_argument='Add a rule that ties it to the caller, as in "args.{} == principal.id".',
    secret_parameter="Hide the tool, or have its server read the secret from `env` or `headers`.",
)


def describe_policy(catalog: Catalog, pin: Pin) -> str:
    """Summarize how the gateway treats the calls of a tool."""
    gateway, tool = catalog.config, catalog.get_tool_config(pin)
    granted_scopes = gateway.principal.principal.scopes if gateway.principal else ()
    missing_scopes = [] if gateway.auth else [scope for scope in tool.scopes or () if scope not in granted_scopes]
    rules = _list_rules(catalog, pin)
    labels = {
        "write" if tool.is_write else "read": True,
        f"forbidden until [principal] has the scope {' and '.join(missing_scopes)}": missing_scopes,
        "not in the file": tool is UNLISTED_TOOL,
        "always needs approval": tool.approval_condition == "true",
        f"needs approval if {tool.approval_condition}": tool.approval_condition not in ("true", "false"),
        "confirmed": tool.confirm_condition == "true",
        f"confirmed if {tool.confirm_condition}": tool.confirm_condition not in ("true", "false"),
        "previewed": tool.preview,
        f"rules: {len(rules)}": rules,
        f"limits: {len(tool.limits or ())}": tool.limits,
        "verified": tool.verify,
    }
    return ", ".join(label for label, applies in labels.items() if applies)


def _list_rules(catalog: Catalog, pin: Pin) -> list[RuleConfig]:
    return [*catalog.config.select_rules(pin.definition).values(), *catalog.get_tool_config(pin).rules]


def format_diff(change: DefinitionChange) -> Iterator[str]:
    """Yield the lines of a unified diff from the pinned definition to the current one."""
    pinned_lines, current_lines = (
        json.dumps(get_pinned_fields(pin.definition), indent=2, sort_keys=True, ensure_ascii=False).split("\n")
        for pin in (change.pinned, change.current)
    )
    name = f"{change.pinned.server}: {change.pinned.tool}"
    return unified_diff(pinned_lines, current_lines, f"{name}, pinned", f"{name}, current", lineterm="")


def lint_catalog(catalog: Catalog) -> list[LintFinding]:
    """Return the lint findings that the configuration can resolve, each with a fix in terms of the TOML file."""
    findings = []
    for finding in lint_tools(tool for _, tool in catalog.served_tools.values()):
        rules = _list_rules(catalog, catalog.served_tools[finding.tool][0])
        has_rule = any(finding.argument in rule.require.get_referenced_fields("args") for rule in rules)
        if finding.code in IGNORED_LINT_CODES or (has_rule and finding.code in CODES_RESOLVED_BY_RULE):
            continue
        template = FIX_TEMPLATES.get(finding.code)
        findings.append(replace(finding, fix=template.format(finding.argument)) if template else finding)
    return findings
