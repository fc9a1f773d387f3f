"""The reference servers and the TypeScript client, and the example files."""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

import duly
from tests.mcp.harness import (
    DULY_COMMAND,
    VERIFIED_CONFIG,
    connect_gateway,
    format_command,
    get_status_and_codes,
    invoke_cli,
    parse_first_block,
    run_typescript_client,
)
from tests.support.polling import await_until

pytestmark = pytest.mark.anyio

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples/gateway"


def get_server_command(reference_directory, server, *args):
    if server == "git":
        return [str(reference_directory / "git/bin/mcp-server-git"), "--repository", *map(str, args)]
    return [
        str(reference_directory / "node/bin/node"),
        str(reference_directory / f"node_modules/.bin/mcp-server-{server}"),
        *map(str, args),
    ]


def write_example_config(name, command, directory):
    """Copy an example file, replacing the server that it would download with the installed one."""
    text = (EXAMPLES_DIRECTORY / f"{name}.toml").read_text()
    (directory / "gateway.toml").write_text(
        re.sub(r"command = .*\nargs = .*\n", lambda _: format_command(command), text)
    )
    return directory / "gateway.toml"


def connect_directly(command, **env):
    return Client(StdioServerParameters(command=command[0], args=command[1:], env=env))


async def assert_equal_results(gateway, upstream, calls):
    for name, arguments in calls:
        actual, expected = await gateway.call_tool(name, arguments), await upstream.call_tool(name, arguments)
        assert not expected.is_error
        assert actual.model_dump(exclude={"meta"}) == expected.model_dump(exclude={"meta"})


async def assert_passes_lint(config):
    result = await asyncio.to_thread(invoke_cli, "lint", "--config", config)
    assert result.exit_code == 0, result.output


async def test_filesystem_example_applies_its_policy(reference_directory, tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    (notes / "a.png").write_bytes(b"\x89PNG")
    command, note = get_server_command(reference_directory, "filesystem", notes), str(notes / "笔记.txt")
    config = write_example_config("filesystem", command, tmp_path)
    async with connect_gateway(config) as client, connect_directly(command) as upstream:
        calls = [
            ("write_file", {"path": note, "content": "first\r\n"}),
            ("create_directory", {"path": str(notes / "old")}),
            ("read_text_file", {"path": note}),
            ("read_media_file", {"path": str(notes / "a.png")}),
            ("directory_tree", {"path": str(notes)}),
        ]
        await assert_equal_results(client, upstream, calls)
        edit = {"path": note, "edits": [{"oldText": "first", "newText": "first first"}]}
        for _ in range(2):
            assert not (await client.call_tool("edit_file", edit)).is_error
        for name, arguments, expected in [
            ("edit_file", edit | {"edits": [{"oldText": "absent", "newText": ""}]}, ["failure", "tool_error"]),
            ("write_file", {"path": str(tmp_path / "outside"), "content": ""}, ["failure", "tool_error"]),
            ("write_file", {"path": str(notes / ".bashrc"), "content": ""}, ["rejected", "dot_file"]),
            ("move_file", {"source": note, "destination": note + "2"}, ["pending", "approval_required"]),
        ]:
            assert get_status_and_codes(await client.call_tool(name, arguments)) == expected
    assert Path(note).read_text() == "first first\n"
    assert sorted(path.name for path in notes.iterdir()) == ["a.png", "old", "笔记.txt"]
    await assert_passes_lint(config)


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def git(repository):
    def run_git(*args):
        return subprocess.run(["git", "-C", repository, *args], check=True, capture_output=True, text=True).stdout

    run_git("init")
    run_git("config", "user.name", "Test")
    run_git("config", "user.email", "test@example.com")
    return run_git


async def approve_and_await_success(pending_result):
    assert get_status_and_codes(pending_result) == ["pending", "approval_required"]
    operation_id = parse_first_block(pending_result)["operation_id"]
    assert invoke_cli("approve", operation_id, "--by", "boss").exit_code == 0
    with duly.Runtime() as runtime:
        await await_until(lambda: runtime.outcome(operation_id).status == "success")


@pytest.mark.parametrize("flags", [[], ["--trust-hints"]])
async def test_git_add_after_an_edit_runs_under_the_generated_file(
    reference_directory, tmp_path, repository, git, flags
):
    config, arguments = tmp_path / "gateway.toml", {"repo_path": str(repository), "files": ["a.txt"]}
    await asyncio.to_thread(
        invoke_cli,
        "gateway",
        "init",
        "-c",
        config,
        *flags,
        "--",
        *get_server_command(reference_directory, "git", repository),
    )
    async with connect_gateway(config) as client:
        for text in ("draft", "final"):
            (repository / "a.txt").write_text(text)
            await approve_and_await_success(await client.call_tool("git_add", arguments))
            assert not (await client.call_tool("git_add", arguments)).is_error
            assert git("show", ":a.txt") == text


async def test_approved_checkout_returns_its_result_without_a_second_approval(
    reference_directory, tmp_path, repository, git
):
    git("commit", "--allow-empty", "--message", "Initial commit")
    git("branch", "next")
    arguments = {"repo_path": str(repository), "branch_name": "next"}
    async with connect_gateway(
        write_example_config("git", get_server_command(reference_directory, "git", repository), tmp_path)
    ) as client:
        await approve_and_await_success(await client.call_tool("git_checkout", arguments))
        result = await client.call_tool("git_checkout", arguments)
    assert (result.is_error, "next" in result.content[-1].text) == (False, True)
    assert git("reflog").count("checkout:") == 1


async def test_git_example_stages_edits_and_commits_once(reference_directory, tmp_path, repository, git):
    command, repository_argument = (
        get_server_command(reference_directory, "git", repository),
        {"repo_path": str(repository)},
    )
    config, commit = (
        write_example_config("git", command, tmp_path),
        repository_argument | {"message": 'Add a file\n\nIt\'s "new".'},
    )
    async with connect_gateway(config) as client, connect_directly(command) as upstream:
        for text in ("draft", "final"):
            (repository / "a.txt").write_text(text)
            await client.call_tool("git_add", repository_argument | {"files": ["a.txt"]})
        for name, arguments in [("git_commit", commit)] * 2 + [
            ("git_create_branch", repository_argument | {"branch_name": "next"})
        ]:
            assert (await client.call_tool(name, arguments)).meta["duly/outcome"]["verified_at"]
        assert (
            get_status_and_codes(
                await client.call_tool("git_commit", repository_argument | {"message": "Nothing is staged"})
            )[0]
            == "failure"
        )
        await assert_equal_results(
            client,
            upstream,
            [("git_log", repository_argument), ("git_show", repository_argument | {"revision": "HEAD"})],
        )
    assert (git("rev-list", "--count", "HEAD"), git("show", "HEAD:a.txt")) == ("1\n", "final")
    await assert_passes_lint(config)


async def test_memory_server_results_are_unchanged(reference_directory, tmp_path):
    command, config = get_server_command(reference_directory, "memory"), tmp_path / "gateway.toml"
    config.write_text(
        f"[servers.memory]\n{format_command(command)}env.MEMORY_FILE_PATH = '{tmp_path}/gateway_memory'\n"
        'tools = { create_entities.effect = "write", read_graph.effect = "read" }'
    )
    entity = {"name": "duly", "entityType": "library", "observations": ["small"]}
    async with (
        connect_gateway(config) as client,
        connect_directly(command, MEMORY_FILE_PATH=f"{tmp_path}/direct_memory") as upstream,
    ):
        await assert_equal_results(client, upstream, [("create_entities", {"entities": [entity]}), ("read_graph", {})])
    assert (tmp_path / "gateway_memory").read_text() == (tmp_path / "direct_memory").read_text()


async def test_everything_server_results_are_unchanged(reference_directory, tmp_path):
    calls = [
        ("echo", {"message": "你好"}),
        ("get-sum", {"a": 0.1, "b": 2}),
        ("get-tiny-image", {}),
        ("get-annotated-message", {"messageType": "success", "includeImage": True}),
        ("get-resource-links", {"count": 2}),
        ("get-structured-content", {"location": "Chicago"}),
    ]
    command, config = get_server_command(reference_directory, "everything"), tmp_path / "gateway.toml"
    reads = [name for name, _ in calls] + ["trigger-long-running-operation"]
    tools = "".join(f'tools.{name}.effect = "read"\n' for name in reads)
    config.write_text(f"[servers.everything]\n{format_command(command)}{tools}")
    steps = []

    async def record_progress(done, total, message):
        steps.append(done)

    async with connect_gateway(config, mode="legacy") as client, connect_directly(command) as upstream:
        await assert_equal_results(client, upstream, calls)
        await client.call_tool(reads[-1], {"duration": 0.2, "steps": 2}, progress_callback=record_progress)
        await await_until(lambda: steps)
        assert steps[0] == 1
        uri = (await upstream.list_resources()).resources[0].uri
        for send_request, field in [
            (lambda peer: peer.list_resources(), "resources"),
            (lambda peer: peer.list_resource_templates(), "resource_templates"),
            (lambda peer: peer.read_resource(uri), "contents"),
            (lambda peer: peer.list_prompts(), "prompts"),
            (lambda peer: peer.get_prompt("args-prompt", {"city": "Oslo"}), "messages"),
        ]:
            assert getattr(await send_request(client), field) == getattr(await send_request(upstream), field)
        actual, expected = [
            {tool.name: tool.input_schema for tool in (await peer.list_tools()).tools} for peer in (client, upstream)
        ]
        assert actual == expected


def test_typescript_client_confirms_a_write_whose_result_is_lost(reference_directory, shop):
    shop.set_faults(refund="die_after")
    calls = [("refund_order", {"order_id": "o1", "amount": amount}) for amount in (199, 199, "much")]
    results = run_typescript_client(
        reference_directory,
        calls,
        *DULY_COMMAND,
        "gateway",
        "--config",
        shop.write_config(VERIFIED_CONFIG + "confirm = true"),
    )
    assert [result["isError"] for result in results] == [False, False, True]
    assert shop.list_refunds() == [199]
