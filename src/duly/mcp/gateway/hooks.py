"""Builds a declared tool from its configuration: each CEL expression becomes the hook that a Python tool would have.

The hooks are async, so that none of them costs a thread switch.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from duly.core import Accepted, Fail, Refuse
from duly.core.serialization import encode_json
from duly.mcp.client.connection import Connection
from duly.mcp.client.definitions import RemoteAction
from duly.mcp.client.results import get_payload
from duly.mcp.client.tools import RemoteTool
from duly.mcp.context import JsonObject
from duly.mcp.gateway.config import ApprovalConfig, PreviewConfig, RuleConfig, ToolConfig, VerifyConfig
from duly.mcp.gateway.expressions import Expression
from duly.tools import Approval, Context, Tool

MAX_EVIDENCE_BYTES = 4096

type AsyncHook = Callable[[Context[Any]], Awaitable[Any]]


def build_tool(
    name: str,
    config: ToolConfig,
    connection: Connection,
    definition: JsonObject,
    read_definitions: Mapping[str, JsonObject],
    shared_rules: Sequence[RuleConfig],
) -> Tool[..., Any]:
    """Declare an upstream tool. Its value is the server's result, unchanged.

    Args:
        name: The name to serve it under.
        config: Its table in the gateway's file.
        connection: The connection to its server.
        definition: Its pinned definition.
        read_definitions: For `verify` and `preview`, the pinned definition of the tool that it calls, if available.
        shared_rules: The top-level rules that apply to it.

    Raises:
        InvalidDefinitionError: Its input schema is invalid.
        TypeError, ValueError: `config` does not match `definition`.
    """

    def is_failure(ctx: Context[Any], payload: Any) -> bool:
        return config.failed is not None and config.failed.evaluate_condition(_build_variables(ctx, payload))

    async def call_server(context: Context[Any]) -> JsonObject | Accepted[JsonObject]:
        result = await remote.call_as_tool(tool, context)
        if config.accepted is None or (tool.options.is_error and tool.options.is_error(result)):
            return result
        variables = _build_variables(context, get_payload(result))
        if config.accepted.when and not config.accepted.when.evaluate_condition(variables):
            return result
        return Accepted(result, reference=config.accepted.reference.evaluate(variables))

    remote = RemoteTool(connection, definition, config.is_write, config.key_argument, is_failure)
    action = RemoteAction(name, definition, config.key_argument, config.is_write and not config.extra_arguments)
    options = config.build_tool_options(_build_option_hook)
    if is_error := config.is_error:
        options["is_error"] = lambda result: is_error.evaluate_condition({"result": get_payload(result)})
    tool = Tool(call_server, action, writes=config.is_write, options=options)
    for number, rule in enumerate([*shared_rules, *config.rules], 1):
        tool.rule(observe=rule.observe)(_build_rule_hook(rule, number))
    if config.approval_condition != "false":
        tool.approval(_build_approval_hook(config.approval))
    readers = {key: RemoteTool(connection, definition) for key, definition in read_definitions.items()}
    if config.preview:
        tool.preview(_build_preview_hook(config.preview, readers.get("preview")))
    if config.verify:
        tool.verify(_build_verify_hook(config.verify, readers.get("verify")))
    return tool


def _build_rule_hook(rule: RuleConfig, number: int) -> AsyncHook:
    async def check_rule(context: Context[Any]) -> None:
        if not rule.require.evaluate_condition(_build_threshold_variables(context)):
            raise Refuse(rule.code, rule.message)

    check_rule.__name__ = f"number {number}" if rule.code == "refused" else rule.code
    return check_rule


def _build_approval_hook(config: Expression | list[ApprovalConfig] | None) -> AsyncHook:
    tables = config if isinstance(config, list) else [ApprovalConfig.model_construct(when=config)]
    approvals = [(table.when, table.build_approval()) for table in tables]

    async def list_approvals(context: Context[Any]) -> list[Approval]:
        variables = _build_threshold_variables(context)
        return [approval for when, approval in approvals if when is None or when.evaluate_condition(variables)]

    list_approvals.__name__ = "approval"  # messages name a hook by its key in the file
    return list_approvals


def _build_option_hook(option: str, expression: Expression) -> AsyncHook:
    """Build the function for `confirm` or for a limit's `of`. The name of the latter identifies its counter."""
    evaluate = expression.evaluate_condition if option == "confirm" else expression.evaluate

    async def evaluate_option(context: Context[Any]) -> Any:
        return evaluate(_build_threshold_variables(context))

    evaluate_option.__name__ = option if option == "confirm" else expression.source
    return evaluate_option


async def _call_reader(config: VerifyConfig | PreviewConfig, reader: RemoteTool | None, variables: JsonObject) -> Any:
    if reader is None:
        raise LookupError(f"A hook calls {config.call}, which is withheld or missing from its server.")
    arguments = {name: expression.evaluate(variables) for name, expression in config.arguments.items()}
    return get_payload(await reader.call_from_hook(arguments))


def _build_preview_hook(config: Expression | PreviewConfig, reader: RemoteTool | None) -> AsyncHook:
    async def preview(context: Context[Any]) -> Any:
        variables = _build_variables(context)
        if isinstance(config, Expression):
            return _sort_keys(config.evaluate(variables))
        payload = await _call_reader(config, reader, variables)
        return _sort_keys(config.show.evaluate(variables | {"result": payload})) if config.show else payload

    return preview


def _sort_keys(value: Any) -> Any:
    """CEL returns the entries of a map in a random order."""
    return {key: _sort_keys(value[key]) for key in sorted(value, key=str)} if isinstance(value, dict) else value


def _build_verify_hook(config: VerifyConfig, reader: RemoteTool | None) -> AsyncHook:
    async def verify(context: Context[Any]) -> JsonObject | None:
        variables = _build_variables(context)
        payload = await _call_reader(config, reader, variables)
        if config.failed and config.failed.evaluate_condition(variables | {"result": payload}):
            raise Fail("not_applied", f"{config.call} reports that the write was not applied.", retryable=True)
        if not config.expect.evaluate_condition(variables | {"result": payload}):
            return None
        evidence = {"call": config.call, "expect": config.expect.source}
        return evidence | {"result": payload} if len(encode_json(payload)) <= MAX_EVIDENCE_BYTES else evidence

    return verify


def _build_variables(ctx: Context[Any], result: Any = None) -> JsonObject:
    principal = {"id": ctx.principal.id, "tenant": ctx.principal.tenant, "scopes": sorted(ctx.principal.scopes)}
    return {"args": ctx.arguments, "principal": principal, "key": ctx.key, "tool": ctx.tool, "result": result}


def _build_threshold_variables(ctx: Context[Any]) -> JsonObject:
    return _build_variables(ctx) | {"args": _round_away_from_nearest(ctx.arguments)}


def _round_away_from_nearest(value: Any) -> Any:
    """Convert each inexact Decimal to the adjacent double on its own side of the nearest one.

    CEL has only doubles. The nearest to 500.00000000000000001 is 500, which would pass a threshold of 500.
    """
    if isinstance(value, dict):
        return {key: _round_away_from_nearest(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_round_away_from_nearest(item) for item in value]
    if isinstance(value, Decimal) and value != (rounded := Decimal(repr(float(value)))):
        return math.nextafter(float(value), math.inf if value > rounded else -math.inf)
    return value
