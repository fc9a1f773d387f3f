"""`duly gateway check` and `init`, and `duly lint --config`."""

import asyncio
import json
import subprocess
import sys
import tomllib

import pytest

from duly.mcp.gateway.config import ToolConfig
from duly.tools import WriteOptions
from tests.mcp.harness import DULY_COMMAND, KEYED_CONFIG, READ_CONFIG, REFUND_CONFIG, VERIFIED_CONFIG, invoke_cli

KEY_PATH = "servers.shop.tools.refund_order"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_config_accepts_every_write_option_that_needs_no_python():
    assert WriteOptions.__annotations__.keys() - ToolConfig.model_fields.keys() == {
        "failure_exceptions",
        "schema",
        "transactional",
    }


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (REFUND_CONFIG + 'aproval = "true"', f"{KEY_PATH}: `aproval` is no key here. Did you mean `approval`?"),
        (REFUND_CONFIG + 'rules = [{ requires = "true" }]', f"{KEY_PATH}.rules[0]: `requires` is no key here."),
        (
            REFUND_CONFIG + 'approval = "args.amount >"',
            f"{KEY_PATH}.approval: `args.amount >` is not valid CEL at line 1, column 14",
        ),
        (REFUND_CONFIG + 'approval = "amount > 5"', f"{KEY_PATH}.approval: `amount` is not defined."),
        (REFUND_CONFIG + 'approval = "result.ok"', f"{KEY_PATH}.approval: `result` is not defined."),
        (REFUND_CONFIG + "approval = \"args.reason.startswith('a')\"", "Did you mean `startsWith`?"),
        (REFUND_CONFIG + "approval = \"principal.name == 'a'\"", "`principal` has no field `name`"),
        (
            REFUND_CONFIG + 'approval = "args.amout > 5"',
            f"{KEY_PATH}.approval: The tool has no argument `amout`. Did you",
        ),
        (REFUND_CONFIG + "approval = \"args['amout'] > 5\"", "The tool has no argument `amout`."),
        (REFUND_CONFIG + 'once_per = "order"', f"{KEY_PATH}: `once_per` names `order`, which the tool does not have."),
        (REFUND_CONFIG + 'key_argument = "key"', f"{KEY_PATH}: `key_argument` names `key`"),
        (REFUND_CONFIG + 'approval = ""', f"{KEY_PATH}.approval: This must be a CEL expression"),
        (
            REFUND_CONFIG + 'after = "get_ordr"',
            f"{KEY_PATH}.after: There is no tool `get_ordr`. Did you mean `get_order`?",
        ),
        (REFUND_CONFIG + "dedupes = 60", "`dedupes` requires `key_argument`"),
        (REFUND_CONFIG + 'timeout = "10s"', f"{KEY_PATH}.timeout: This must be a number"),
        (REFUND_CONFIG + 'limits = [{ max = "5" }]', f"{KEY_PATH}.limits[0].max: This must be a number"),
        (REFUND_CONFIG + 'limits = [{ max = 5, per = "day" }]', f"{KEY_PATH}.limits[0].per: This must be 'resource'"),
        (READ_CONFIG + "approval = true", "`approval` applies only to a write."),
        (READ_CONFIG + "confirm = true", "Only a write takes it."),
        (
            VERIFIED_CONFIG.replace('call = "get_order"', 'call = "get_ordr"'),
            f"{KEY_PATH}.verify.call: The server has no tool",
        ),
        (
            VERIFIED_CONFIG.replace("{ order_id =", "{ order ="),
            f"{KEY_PATH}.verify.arguments: get_order has no argument `order`",
        ),
        (VERIFIED_CONFIG.replace('"read"', '"write"'), "calls get_order, which is a write"),
        (REFUND_CONFIG.replace("refund_order", "refund_ordr"), "no such tool. Did you mean `refund_order`?"),
        ('env = { KEY = "${NOT_SET}" }', "servers.shop.env.KEY: The environment variable NOT_SET is not set."),
        ('cwd = "C:\\Users\\al"', "A path with backslashes goes in 'single quotes'."),
        ("prompts =\xa0true", "It has a no-break space"),
        (REFUND_CONFIG + 'approval = "args.reason == \u201clost\u201d"', "It has curly quotes"),
        ('url = "https://example.com"', "servers.shop: Set exactly one of `command` and `url`."),
        ('[servers.b]\ncommand = "npx -y server"', "put its arguments in `args`"),
        ('[auth]\ntokens = [{ token = "hunter2", id = "al" }]', "auth.tokens[0].token: String should have at least 16"),
    ],
)
def test_check_reports_each_error_with_its_key_path(shop, text, expected_message):
    shop.write_config(text)
    result = invoke_cli("gateway", "check")
    assert result.exit_code == 1
    assert expected_message in result.output
    assert "hunter2" not in result.output


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_check_accepts_bom_and_line_endings_and_has_no_side_effects(shop, tmp_path, newline):
    rule = "rules = [{ require = \"args.reason != 'args.x' && principal.scopes.all(s, size(s) > 0)\" }]  # 退款\n"
    shop.config_path.write_text(shop.write_config(VERIFIED_CONFIG + rule).read_text(), "utf-8-sig", newline=newline)
    report = json.loads(invoke_cli("gateway", "check", "--json").output)
    assert (report["mistakes"], report["tools"]["refund_order"]) == ([], "write, rules: 1, verified")
    assert (shop.read_log("calls"), list(tmp_path.glob("*.db"))) == ([], [])


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
def test_check_reports_an_encoding_other_than_utf8(shop, encoding):
    shop.config_path.write_text(shop.server_table + "# 退款", encoding)
    assert "Save the file with the encoding UTF-8" in invoke_cli("gateway", "check").output


def test_json_config_error_suggests_init(tmp_path):
    (tmp_path / "mcp.json").write_text("{}")
    assert "`duly gateway init mcp.json`" in invoke_cli("gateway", "check", "--config", "mcp.json").output


def test_gateway_does_not_start_with_a_fatal_issue(shop):
    shop.write_config(REFUND_CONFIG.replace("refund_order", "refund_ordr"))
    run = subprocess.run([*DULY_COMMAND, "gateway"], input="", capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (1, "")
    assert "Did you mean `refund_order`?" in run.stderr


def get_lint_findings(shop, text):
    hidden = "".join(f"tools.{name}.hidden = true\n" for name in ("wipe", "photo", "announce", "environment"))
    result = invoke_cli("lint", "--config", shop.write_config(hidden + KEYED_CONFIG + text), "--json")
    findings = {finding["code"]: finding["fix"] for finding in map(json.loads, result.output.splitlines())}
    assert result.exit_code == bool(findings)
    return findings


def test_lint_checks_upstream_schemas_and_the_config(shop):
    findings = get_lint_findings(shop, "approval = false")
    assert findings.keys() == {"no_scopes", "no_timeout", "no_verify", "unguarded_risk", "unbounded_parameter"}
    assert '"args.amount > 0 && args.amount <= 1000"' in findings["unbounded_parameter"]


def test_every_lint_finding_can_be_fixed_or_waived_in_the_config(shop):
    bounded = 'rules = [{ require = "args.amount > 0 && args.amount <= 1000" }]\n'
    assert get_lint_findings(shop, bounded + 'timeout = 5\ndedupes = 60\napproval = true\nwaive = "no_scopes"') == {}


def test_lint_fails_if_a_server_is_unreachable(shop):
    shop.set_faults(start=True)
    result = invoke_cli("lint", "--config", shop.write_config(READ_CONFIG))
    assert (result.exit_code, "cannot be reached" in result.output) == (1, True)


def test_init_writes_a_file_that_passes_check_and_trusts_no_hint(shop):
    shop.set_definitions(
        **{'odd "name".1': {"description": 'A\neffect = "read"\r\x1b', "inputSchema": {"type": "object"}}}
    )
    assert invoke_cli("gateway", "init", "--name", "shop", "--", sys.executable, *shop.args).exit_code == 0
    report = json.loads(invoke_cli("gateway", "check", "--json").output)
    assert (report["mistakes"], len(report["tools"])) == ([], 7)
    assert set(report["tools"].values()) == {"write, always needs approval"}
    written = shop.config_path.read_text()
    assert "exists" in invoke_cli("gateway", "init", "--", sys.executable, *shop.args).output
    assert shop.config_path.read_text() == written


@pytest.mark.parametrize(("flags", "option"), [([], "repeatable"), (["--trust-hints"], "idempotent")])
def test_init_lets_an_idempotent_write_run_again(shop, flags, option):
    shop.set_definitions(photo={"annotations": {"idempotentHint": True}})
    invoke_cli("gateway", "init", *flags, "--name", "shop", "--", sys.executable, *shop.args)
    tools = tomllib.loads(shop.config_path.read_text())["servers"]["shop"]["tools"]
    assert tools["photo"] == tools["announce"] | {option: True}
    assert tools["announce"] == {"effect": "write", "approval": True}


def test_init_reads_editor_settings_and_omits_secrets(shop, tmp_path):
    secrets = ["--api-key", "hunter2a", "--token=hunter2b", "postgresql://al:hunter2c@db/shop?sslkey=hunter2d"]
    env = {"SHOP": "hunter2e", "PORT": 8080, "DEBUG": True}
    servers = {
        "my shop": {"type": "stdio", "command": sys.executable, "args": shop.args + secrets, "env": env},
        "off": {"command": "absent", "disabled": True},
        "remote": {"url": "https://example.com//mcp", "headers": {"Authorization": "Bearer ${input:the-token}"}},
    }
    text = f'// My servers\n{{"servers": {json.dumps(servers)}, /* more */\n}}'
    (tmp_path / "mcp.json").write_text(text, "utf-8-sig", newline="\r\n")
    output = invoke_cli("gateway", "init", "mcp.json", "--trust-hints").output
    written = tomllib.loads(shop.config_path.read_text())["servers"]
    assert "hunter2" not in output + shop.config_path.read_text()
    assert "off is skipped" in output
    assert written["my shop"]["env"] == {"SHOP": "${SHOP}", "PORT": "8080", "DEBUG": "true"}
    assert written["my shop"]["tools"]["wipe"] == {"effect": "read"}
    assert written["remote"] == {"url": "https://example.com//mcp", "headers": {"Authorization": "Bearer ${the_token}"}}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"mcpServers": {"a": {"command": "x"}', "is not valid JSON"),
        ('{"mcpServers": {"a": {"command": "C:\\Python\\python.exe"}}}', "a backslash is written"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "occurs twice"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y z"}}}', "mcpServers.a.args: This must be a list"),
        ("\n", "It is empty."),
        ('"mcpServers": {"a": {"command": "x"}}', "enclose it in { and }"),
        ("[]", "lists no servers"),
        ("import mcp", "give the command that runs it"),
    ],
)
def test_init_reports_invalid_client_settings(tmp_path, text, expected_message):
    (tmp_path / "mcp.json").write_text(text)
    assert expected_message in invoke_cli("gateway", "init", "mcp.json").output
    assert not (tmp_path / "gateway.toml").exists()


@pytest.mark.anyio
async def test_configs_with_a_common_tool_cannot_share_the_default_ledger(shop, tmp_path, monkeypatch):
    monkeypatch.delenv("DULY_LEDGER")
    async with shop.connect_gateway(REFUND_CONFIG):
        assert (tmp_path / "duly.db").exists()
    for preamble, is_down, exit_code in [("", True, 1), ("", False, 1), ('ledger = "staging.db"', False, 0)]:
        shop.set_faults(start=is_down)
        (tmp_path / "staging.toml").write_text(preamble + shop.config_path.read_text())
        result = await asyncio.to_thread(invoke_cli, "gateway", "check", "-c", "staging.toml")
        assert (result.exit_code, 'ledger = "staging.db"' in result.output) == (exit_code, bool(exit_code))
