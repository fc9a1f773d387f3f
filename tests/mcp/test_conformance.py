"""One gateway over HTTP, in front of the fixtures that the official conformance suite expects."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests.mcp import conformance_server
from tests.mcp.harness import DULY_COMMAND, format_command, invoke_cli, start_http_server


@pytest.fixture(scope="module")
def gateway_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conformance")
    server = "[servers.suite]\n" + format_command([sys.executable, conformance_server.__file__])
    tools = "".join(f'tools.{name}.effect = "read"\n' for name in conformance_server.TOOLS)
    (directory / "gateway.toml").write_text(server + tools)
    with start_http_server([*DULY_COMMAND, "gateway", "--port", "0", "--ledger", "duly.db"], cwd=directory) as url:
        yield url


@pytest.mark.parametrize(
    ("revision", "scenario_count", "undeclared_features"),
    [
        ("2026-07-28", 41, "^tasks-"),
        ("2025-11-25", 24, "logging|subscribe|sampling|elicitation|sse-polling"),
    ],
)
def test_gateway_passes_every_scenario_of_its_declared_features(
    reference_directory, gateway_url, tmp_path, revision, scenario_count, undeclared_features
):
    suite = [
        reference_directory / "node/bin/node",
        reference_directory / "node_modules/.bin/conformance",
        "server",
        "--url",
        gateway_url,
    ]
    run = subprocess.run([*suite, "--requirements", revision], capture_output=True, text=True, cwd=tmp_path)
    print(run.stdout, run.stderr)
    assert [
        name for name in re.findall(r"✗ ([\w-]+): \d+ passed", run.stdout) if not re.search(undeclared_features, name)
    ] == []
    assert len(re.findall(r"✓ [\w-]+: \d+ passed", run.stdout)) == scenario_count


def test_init_lists_the_tools_at_a_url(gateway_url, tmp_path):
    assert (
        invoke_cli("gateway", "init", gateway_url, "--name", "suite", "--config", tmp_path / "new.toml").exit_code == 0
    )
    server_config = tomllib.loads((tmp_path / "new.toml").read_text())["servers"]["suite"]
    assert server_config["url"] == gateway_url
    assert server_config["tools"].keys() >= set(conformance_server.TOOLS)  # the suite makes the server add some
