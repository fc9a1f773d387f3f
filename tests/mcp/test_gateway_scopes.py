"""Which callers may use the resources, prompts and completions of an upstream server."""

import sys

import pytest
from mcp.shared.exceptions import MCPError
from mcp_types import PromptReference

from tests.mcp import conformance_server
from tests.mcp.harness import (
    DULY_COMMAND,
    READ_CONFIG,
    ShopServer,
    connect_with_token,
    format_command,
    start_http_server,
)

pytestmark = pytest.mark.anyio

STAFF_TOKEN, GUEST_TOKEN = "staff" * 4, "guest" * 4
AUTH = f"""
[auth]
tokens = [{{ token = "{STAFF_TOKEN}", id = "al", scopes = "staff" }}, {{ token = "{GUEST_TOKEN}", id = "bo" }}]
"""
SCOPED_TOOL = 'tools.get_order = { effect = "read", scopes = "staff" }\n'
SERVER_SETTINGS = {
    "unscoped": "",
    "implicit": SCOPED_TOOL,
    "scoped": 'scopes = "staff"\n',
    "public": "scopes = []\n" + SCOPED_TOOL,
}


@pytest.fixture(scope="module")
def gateway_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scopes")
    tables = "".join(ShopServer(directory / name).server_table + settings for name, settings in SERVER_SETTINGS.items())
    command = format_command([sys.executable, conformance_server.__file__])
    (directory / "gateway.toml").write_text(f'{AUTH}{tables}[servers.suite]\n{command}scopes = "staff"')
    with start_http_server([*DULY_COMMAND, "gateway", "--port", "0", "--ledger", "duly.db"], cwd=directory) as url:
        yield url


@pytest.mark.parametrize(
    ("token", "expected"), [(STAFF_TOKEN, ["unscoped", "scoped", "public"]), (GUEST_TOKEN, ["unscoped", "public"])]
)
async def test_resources_and_prompts_follow_the_scopes_of_their_server(gateway_url, token, expected):
    async with connect_with_token(gateway_url, token) as client:
        uris = [resource.uri for resource in (await client.list_resources()).resources]
        prompts = [prompt.name for prompt in (await client.list_prompts()).prompts]
        assert [uri for uri in uris if uri.startswith("shop:")] == [f"shop://{name}/terms" for name in expected]
        assert [name for name in prompts if name.endswith("_greet")] == [f"{name}_greet" for name in expected]
        for name in SERVER_SETTINGS:
            # A shop server answers for any URI, and its answer names the server.
            text = (await client.read_resource(f"shop://{name}/terms")).contents[0].text
            assert (text == f"Terms of {name}") == (name in expected)
            if name in expected:
                assert (await client.get_prompt(f"{name}_greet")).messages[0].content.text == name
            else:
                with pytest.raises(MCPError, match="no prompt"):
                    await client.get_prompt(f"{name}_greet")


async def test_templates_and_completions_follow_the_scopes_of_their_server(gateway_url):
    reference, argument = PromptReference(type="ref/prompt", name="test_simple_prompt"), {"name": "a", "value": "p"}
    async with connect_with_token(gateway_url, STAFF_TOKEN) as client:
        assert (await client.complete(reference, argument)).completion.values == ["paris"]
        assert len((await client.list_resource_templates()).resource_templates) == 1
    async with connect_with_token(gateway_url, GUEST_TOKEN) as client:
        assert (await client.list_resource_templates()).resource_templates == []
        with pytest.raises(MCPError, match="no prompt"):
            await client.complete(reference, argument)


@pytest.mark.parametrize(
    ("settings", "resource_count"), [(READ_CONFIG + 'scopes = "staff"', 1), ('scopes = "staff"', 0)]
)
async def test_without_auth_only_explicit_scopes_withhold_resources(shop, settings, resource_count):
    async with shop.connect_gateway(settings) as client:
        assert len((await client.list_resources()).resources) == resource_count
