"""The gateway's service. It sends tool calls through a runtime, and relays resources, prompts and completions."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged

from duly.core import TAKEN_STATUSES, Outcome, Principal, Problem
from duly.ledger import Ledger, LedgerError
from duly.mcp.client.connection import LIST_TIMEOUT_SECONDS, Connection, ServerUnavailableError
from duly.mcp.client.results import compile_output_schema
from duly.mcp.context import JsonObject, RelayContext
from duly.mcp.gateway.catalog import Catalog, UpstreamServers, add_server_prefix
from duly.mcp.server.service import Service, build_list_result, mark_complete
from duly.mcp.server.toolset import ToolSet, build_summary_result, describe_tool, summarize_outcome
from duly.runtime import Runtime
from duly.tools import Tool

logger = logging.getLogger("duly")

OUTCOME_META_KEY = "duly/outcome"
LEGACY_RESOURCE_NOT_FOUND = -32002  # the error code before 2026-07-28

type Feature = Literal["resources", "prompts"]
type ListedItems = list[tuple[Connection, JsonObject]]


class Gateway(Service):
    """A service whose tools follow the upstream servers' lists, as far as the pins allow.

    Args:
        servers: The connected upstream servers.
        catalog: Their initial catalog.
        principal: The caller of a request that has no bearer token.
    """

    toolset: GatewayToolSet
    unseen_values = "allow"

    def __init__(self, servers: UpstreamServers, catalog: Catalog, principal: Principal) -> None:
        super().__init__(GatewayToolSet(catalog, servers.ledger), principal)
        self._servers = servers
        self._refresh_lock = asyncio.Lock()
        self._is_catalog_stale = True  # a tool list may have changed since `catalog` was built
        self._logged_issues: set[str] = set()
        self._log_new_issues(catalog)
        Relay(self, servers).register_handlers()
        for connection in servers.connections.values():
            connection.on_change = self._handle_upstream_change

    async def list_tools(self, ctx: ServerRequestContext, params: object) -> JsonObject:
        """List the upstream tools again first, since not every server announces a change."""
        await asyncio.gather(*map(_refresh_or_connect, self._servers.connections.values()))
        await self.refresh_toolset()
        return await super().list_tools(ctx, params)

    def _handle_upstream_change(self, event: ServerEvent) -> None:
        if isinstance(event, ToolsListChanged):
            self._is_catalog_stale = True
            self.tasks.start_task(self.refresh_toolset())
        else:
            self.tasks.start_task(self.change_bus.publish(event))

    async def refresh_toolset(self) -> None:
        """Apply changed tool lists, and the changes that a person has accepted in another process."""
        async with self._refresh_lock:
            old_toolset, old_catalog = self.toolset, self.toolset.catalog
            try:
                has_new_pins = old_catalog.changes and await self._servers.load_pins() != old_catalog.pins
                if not (self._is_catalog_stale or has_new_pins):
                    return
                self._is_catalog_stale = False
                catalog = await self._servers.build_catalog(store_pins=True)
            except LedgerError:  # the recovery loop logs it, and a changed tool is never called in any case
                self._is_catalog_stale = True
                return
            self._log_new_issues(catalog)
            has_same_names = catalog.served_tools.keys() == old_catalog.served_tools.keys()
            if has_same_names and catalog.trusted_pins == old_catalog.trusted_pins:
                old_toolset.catalog = catalog
                return
            self.toolset = GatewayToolSet(catalog, self._servers.ledger)
            if self.toolset.definitions != old_toolset.definitions:
                await self.change_bus.publish(ToolsListChanged())

    def _log_new_issues(self, catalog: Catalog) -> None:
        messages = [str(issue) for issue in (*catalog.issues, *catalog.changes)]
        for message in messages:
            if message not in self._logged_issues:
                logger.warning("%s", message)
        self._logged_issues = set(messages)


async def _refresh_or_connect(connection: Connection) -> None:
    if connection.definitions is not None:
        await connection.refresh_tools()
        return
    with suppress(ServerUnavailableError, TimeoutError):
        await asyncio.wait_for(connection.get_session(), LIST_TIMEOUT_SECONDS)


class GatewayToolSet(ToolSet):
    """The upstream tools of a catalog. The result of a successful call is the server's own result."""

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        self.catalog = catalog
        tools = [tool for _, tool in catalog.served_tools.values()]
        super().__init__(
            Runtime(
                tools,
                ledger,
                lease=catalog.config.lease,
                approval_ttl=catalog.config.approval_ttl,
                mode=catalog.config.mode,
                notify=catalog.config.notify,
                notify_secret=catalog.config.notify_secret,
                console_url=catalog.config.console_url,
            )
        )

    def build_definition(self, tool: Tool[..., Any]) -> JsonObject:
        upstream, definition = self.catalog.served_tools[tool.name][0].definition, describe_tool(tool)
        definition["annotations"] = upstream.get("annotations", {}) | (
            {} if self.runtime.mode == "observe" else definition["annotations"]
        )
        definition |= {key: upstream[key] for key in ("title", "icons") if key in upstream}
        # A client compiles every output schema of a list, so an invalid one would disable all tools.
        schema = upstream.get("outputSchema")
        if schema and compile_output_schema(schema) and (schema := _widen_schema(schema) if tool.writes else schema):
            definition["outputSchema"] = schema
        return definition

    def build_result(self, outcome: Outcome, relay: RelayContext) -> JsonObject:
        if isinstance(relay.passthrough, Exception):
            raise relay.passthrough
        if relay.passthrough:
            return relay.passthrough
        if outcome.status == "success" and not outcome.operation_id:  # a read
            return dict(outcome.value)
        summary = summarize_outcome(outcome)
        if relay.result is not None and self.runtime.mode == "observe":
            return relay.result | {"_meta": relay.result.get("_meta", {}) | {OUTCOME_META_KEY: summary}}
        if outcome.status in TAKEN_STATUSES and isinstance(outcome.value, dict):
            notes = [{"type": "text", "text": summary[key]} for key in ("note", "advice") if key in summary]
            meta = outcome.value.get("_meta", {}) | {OUTCOME_META_KEY: summary}
            return outcome.value | {"content": notes + outcome.value["content"], "_meta": meta}
        result: JsonObject = build_summary_result(summary) | {"_meta": {OUTCOME_META_KEY: summary}}
        if outcome.status not in TAKEN_STATUSES:
            result["content"] += relay.error_content
        # Some clients validate the structured content of even an error against the tool's output schema.
        if "outputSchema" in self.definitions[outcome.action]:
            del result["structuredContent"]
            if outcome.status in TAKEN_STATUSES:
                result["structuredContent"] = {"duly": summary}
        return result

    def describe_missing_tool(self, name: str, available_names: list[str]) -> Problem:
        return self.catalog.withheld_tools.get(name) or super().describe_missing_tool(name, available_names)


def _widen_schema(schema: JsonObject) -> JsonObject | None:
    """Make a write's output schema accept the summary of a success whose result was lost. None if it cannot."""
    widened = {key: value for key, value in schema.items() if key != "required"}
    widened["properties"] = schema.get("properties", {}) | {
        "duly": {"type": "object", "description": "The only field if the write succeeded and its result was lost."}
    }
    is_valid = compile_output_schema(widened)
    return widened if is_valid and is_valid({"duly": {}}) else None


class Relay:
    """Forwards requests for resources, prompts and completions to the servers that the caller may use."""

    def __init__(self, service: Service, servers: UpstreamServers) -> None:
        self._service, self._servers = service, servers
        # The last lists of all servers. They are shared by all callers, and filtered for each request.
        self._resources: ListedItems = []
        self._templates: ListedItems = []
        self._prompts: dict[str, tuple[Connection, JsonObject]] = {}

    def register_handlers(self) -> None:
        """Register the handlers of each feature that at least one server provides, which also declares it."""
        add_handler: Callable[..., None] = self._service.add_request_handler
        if self._get_providers("resources"):
            add_handler("resources/list", types.PaginatedRequestParams, self._list_resources)
            add_handler("resources/templates/list", types.PaginatedRequestParams, self._list_templates)
            add_handler("resources/read", types.ReadResourceRequestParams, self._read_resource)
        if self._get_providers("prompts"):
            add_handler("prompts/list", types.PaginatedRequestParams, self._list_prompts)
            add_handler("prompts/get", types.GetPromptRequestParams, self._get_prompt)
        if any(connection.capabilities.completions is not None for connection in self._servers.connections.values()):
            add_handler("completion/complete", types.CompleteRequestParams, self._complete_argument)

    def _get_providers(self, feature: Feature) -> list[Connection]:
        configs = self._servers.config.servers
        return [
            connection
            for name, connection in self._servers.connections.items()
            if getattr(connection.capabilities, feature) is not None and getattr(configs[name], feature)
        ]

    def _get_permitted_providers(self, ctx: ServerRequestContext, feature: Feature) -> list[Connection]:
        caller, configs = self._service.identify_caller(ctx), self._servers.config.servers
        return [provider for provider in self._get_providers(feature) if configs[provider.name].allows_relay(*caller)]

    async def _list_from_providers(self, feature: Feature, method: str, items_key: str) -> ListedItems:
        """Concatenate the lists of all providers. A server that fails contributes no items."""

        async def list_items(provider: Connection) -> ListedItems:
            try:
                async with asyncio.timeout(LIST_TIMEOUT_SECONDS):
                    session = await provider.get_session()
                    return [(provider, item) for item in await session.list_all_pages(method, items_key)]
            except (OSError, MCPError, ValueError) as error:
                if getattr(error, "code", None) != types.METHOD_NOT_FOUND:
                    logger.warning("%s failed on the server %s: %s", method, provider.name, type(error).__name__)
                return []

        lists = await asyncio.gather(*map(list_items, self._get_providers(feature)))
        return [entry for entries in lists for entry in entries]

    async def _list_resources(self, ctx: ServerRequestContext, _: object = None) -> JsonObject:
        self._resources = await self._list_from_providers("resources", "resources/list", "resources")
        permitted = self._get_permitted_providers(ctx, "resources")
        resources_by_uri: dict[str, JsonObject] = {}
        for provider, resource in self._resources:
            if provider in permitted:
                resources_by_uri.setdefault(resource["uri"], resource)
        return build_list_result("resources", list(resources_by_uri.values()))

    async def _list_templates(self, ctx: ServerRequestContext, _: object = None) -> JsonObject:
        self._templates = await self._list_from_providers("resources", "resources/templates/list", "resourceTemplates")
        permitted = self._get_permitted_providers(ctx, "resources")
        templates = [template for provider, template in self._templates if provider in permitted]
        return build_list_result("resourceTemplates", templates)

    async def _list_prompts(self, ctx: ServerRequestContext, _: object = None) -> JsonObject:
        listed = await self._list_from_providers("prompts", "prompts/list", "prompts")
        name_counts = Counter(prompt["name"] for _, prompt in listed)
        self._prompts = {}
        for provider, prompt in listed:
            name = prompt["name"]
            self._prompts[add_server_prefix(provider.name, name) if name_counts[name] > 1 else name] = provider, prompt
        permitted = self._get_permitted_providers(ctx, "prompts")
        prompts = [
            prompt | {"name": name} for name, (provider, prompt) in self._prompts.items() if provider in permitted
        ]
        return build_list_result("prompts", prompts)

    async def _find_resource_providers(self, ctx: ServerRequestContext, uri: str) -> list[Connection]:
        """Return the servers that may have a resource. One that a tool result links to need not be in any list."""
        permitted = self._get_permitted_providers(ctx, "resources")
        if len(permitted) > 1 and not self._match_uri(uri, permitted):
            await asyncio.gather(self._list_resources(ctx), self._list_templates(ctx))
        return self._match_uri(uri, permitted) or permitted

    def _match_uri(self, uri: str, candidates: list[Connection]) -> list[Connection]:
        """Return the first candidate that lists `uri`, or else every candidate with a template that may match it."""
        for provider, resource in self._resources:
            if resource["uri"] == uri and provider in candidates:
                return [provider]
        matching = {
            provider
            for provider, template in self._templates
            if uri.startswith(template["uriTemplate"].partition("{")[0])
        }
        return [candidate for candidate in candidates if candidate in matching]

    async def _resolve_prompt(self, ctx: ServerRequestContext, name: str) -> tuple[Connection, str]:
        """Return the server of the prompt that is served as `name`, and the prompt's name on that server."""
        if name not in self._prompts:
            await self._list_prompts(ctx)
        if name not in self._prompts or self._prompts[name][0] not in self._get_permitted_providers(ctx, "prompts"):
            raise MCPError(types.INVALID_PARAMS, f"There is no prompt {name[:100]!r}.")
        provider, prompt = self._prompts[name]
        return provider, prompt["name"]

    async def _read_resource(self, ctx: ServerRequestContext, params: types.ReadResourceRequestParams) -> JsonObject:
        failure = MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": params.uri})
        for provider in await self._find_resource_providers(ctx, params.uri):
            try:
                result = await self._forward_request(ctx, provider, {"uri": params.uri})
            except MCPError as error:
                if error.code not in (LEGACY_RESOURCE_NOT_FOUND, types.INVALID_PARAMS):
                    failure = error
            else:
                principal = self._service.identify_caller(ctx)[0]
                self._service.result_history.record_result(principal, params.uri, params.uri, result)
                # The resource was read with the gateway's credentials, so a shared cache must not store it.
                return {"ttlMs": 0, **result, "cacheScope": "private"} if "contents" in result else result
        raise failure

    async def _get_prompt(self, ctx: ServerRequestContext, params: types.GetPromptRequestParams) -> JsonObject:
        provider, name = await self._resolve_prompt(ctx, params.name)
        return await self._forward_request(ctx, provider, {"name": name, "arguments": params.arguments or {}})

    async def _complete_argument(self, ctx: ServerRequestContext, params: types.CompleteRequestParams) -> JsonObject:
        upstream_params: JsonObject = params.model_dump(by_alias=True, exclude_none=True, exclude={"meta"})
        if isinstance(params.ref, types.PromptReference):
            provider, upstream_params["ref"]["name"] = await self._resolve_prompt(ctx, params.ref.name)
            providers = [provider]
        else:
            providers = await self._find_resource_providers(ctx, params.ref.uri)
        if not providers or providers[0].capabilities.completions is None:
            return mark_complete({"completion": {"values": []}})
        return await self._forward_request(ctx, providers[0], upstream_params)

    async def _forward_request(self, ctx: ServerRequestContext, provider: Connection, params: JsonObject) -> JsonObject:
        relay = self._service.build_relay_context(ctx, allows_input=True)
        try:
            return mark_complete(await provider.send_request(ctx.method, params, relay))
        except ServerUnavailableError as error:
            logger.warning("%s", error)
            raise MCPError(types.INTERNAL_ERROR, "The server cannot be reached.") from None
