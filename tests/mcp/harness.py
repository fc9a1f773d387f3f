"""Controls the shop server from a test, and connects clients to gateways in front of it."""

import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
from click.testing import CliRunner
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from duly.cli import main
from duly.core import ANONYMOUS
from duly.mcp.gateway.catalog import UpstreamServers
from duly.mcp.gateway.config import load_gateway_config
from duly.mcp.gateway.proxy import Gateway

TESTS_DIRECTORY = Path(__file__).parent
DULY_COMMAND = [sys.executable, "-m", "duly"]

# Each of these ends inside a tool's table, so that a test can append settings to it.
READ_CONFIG = '[servers.shop.tools.get_order]\neffect = "read"\n'
REFUND_CONFIG = READ_CONFIG + '[servers.shop.tools.refund_order]\neffect = "write"\nresource = "order:{order_id}"\n'
KEYED_CONFIG = REFUND_CONFIG + 'key_argument = "request_key"\n'
VERIFIED_CONFIG = KEYED_CONFIG + (
    'verify = { call = "get_order", arguments = { order_id = "args.order_id" }, '
    'expect = "key in result.refund_keys" }\n'
)


class ShopServer:
    """The state directory of a `shop_server.py`, whose name is also the server's name in a gateway."""

    def __init__(self, directory):
        directory.mkdir()
        self.directory = directory
        self.config_path = directory.parent / "gateway.toml"
        self.args = ["-S", str(TESTS_DIRECTORY / "shop_server.py"), str(directory)]

    @property
    def server_table(self):
        return f"[servers.{self.directory.name}]\n{format_command([sys.executable, *self.args])}"

    def write_config(self, settings="", preamble=""):
        """Write a gateway file with `preamble` before the server's table and `settings` after it."""
        self.config_path.write_text(f"{preamble}\n{self.server_table}{settings}")
        return self.config_path

    def connect_gateway(self, settings="", preamble="", **options):
        return connect_gateway(self.write_config(settings, preamble), **options)

    def read_log(self, name):
        path = self.directory / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def list_refunds(self):
        return [entry["amount"] for entry in self.read_log("refunds")]

    def list_calls(self, tool_name):
        return [entry["arguments"] for entry in self.read_log("calls") if entry["name"] == tool_name]

    def set_faults(self, **faults):
        self._replace_file("faults.json", faults)

    def set_definitions(self, **definitions):
        self._replace_file("definitions.json", definitions)

    def set_results(self, **results):
        self._replace_file("results.json", results)

    def _replace_file(self, name, value):
        (self.directory / "temporary").write_text(json.dumps(value))
        (self.directory / "temporary").replace(self.directory / name)


def format_command(command):
    """Return the `command` and `args` lines of a server's table."""
    return f"command = {json.dumps(command[0])}\nargs = {json.dumps(command[1:])}\n"


@asynccontextmanager
async def connect_gateway(config_path, ledger=None, **client_options):
    """Yield a client of an in-process gateway. Its upstream servers are real processes."""
    config = load_gateway_config(config_path)
    async with UpstreamServers(config, config_path, ledger) as servers:
        principal = config.principal.principal if config.principal else ANONYMOUS
        gateway = Gateway(servers, await servers.build_catalog(store_pins=True), principal)
        async with gateway.run_background_tasks(), Client(gateway, **client_options) as client:
            yield client


@asynccontextmanager
async def connect_with_token(url, token, **client_options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http_client,
        Client(streamable_http_client(url, http_client=http_client), **client_options) as client,
    ):
        yield client


async def call_refund(client, amount=199, request=None, **arguments):
    meta = {"duly/request": request} if request else None
    return await client.call_tool("refund_order", {"order_id": "o1", "amount": amount, **arguments}, meta=meta)


def parse_first_block(result):
    """Return the JSON in the first content block, where a model reads the outcome."""
    return json.loads(result.content[0].text)


def get_status_and_codes(result):
    assert result.is_error
    summary = parse_first_block(result)
    return [summary["status"], *(error["code"] for error in summary["errors"])]


async def list_tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def invoke_cli(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


@contextmanager
def start_http_server(command, **options):
    """Start a server process, and yield the URL that it prints."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output = ""
            while not (url := re.search(r"http://\S+", output)):
                line = process.stderr.readline()
                assert line, output
                output += line
            yield url[0]
        finally:
            process.terminate()
            process.communicate()


def run_typescript_client(reference_directory, calls, *command):
    """Make `calls` with the official TypeScript client, and return their results."""
    node = reference_directory / "node/bin/node"
    script = [node, TESTS_DIRECTORY / "client.mjs", reference_directory, json.dumps(calls)]
    return json.loads(subprocess.run([*script, *command], stdout=subprocess.PIPE, check=True).stdout)
