import asyncio
import re
import socket
import threading

import pytest
from temporalio.client import WorkflowHandle

import duly
from duly.ledger import LedgerError
from duly.temporal import Fleet, FleetError, Worker, activities
from duly.testing import ScriptedModel
from tests.support.polling import wait_until
from tests.support.postgres import find_free_port
from tests.temporal.payment_app import make_prompt, pay
from tests.temporal.tls_proxy import SERVER_NAME, create_certificate, serve_tls_proxy

APP = "--app", "tests.temporal.payment_app:agent"


def test_sqlite_ledger_is_rejected(tmp_path):
    agent = duly.Agent(ScriptedModel([]), tools=[pay])
    for start in (lambda: Fleet(agent), lambda: Worker(agent), lambda: activities(agent.runtime)):
        with pytest.raises(LedgerError, match=r"another machine.*postgresql://"):
            start()
    assert not list(tmp_path.iterdir())


def test_delegate_with_different_ledger_is_rejected(deployment, postgres):
    for ledger, reason in ((None, "SQLite"), (postgres.create_ledger(), "share one ledger")):
        delegate = duly.Agent(name="delegate", runtime=duly.Runtime([pay], ledger))
        with pytest.raises(LedgerError, match=reason):
            Fleet(duly.Agent(runtime=deployment.runtime, tools=[delegate]))


def test_worker_reports_unreachable_server_in_one_line(deployment):
    process = deployment.run_cli("worker", *APP, "--temporal", address := f"127.0.0.1:{find_free_port()}")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert f"Temporal at {address} cannot be reached: Connection refused. " in process.stderr


def test_address_without_port_is_rejected(deployment):
    for address in ("localhost", "http://127.0.0.1", "[::1]"):
        with pytest.raises(FleetError, match="has no port"):
            Fleet(deployment.agent, address)


def test_unresponsive_server_raises_and_stores_nothing(deployment, monkeypatch):
    monkeypatch.setattr("duly.temporal.connection.RPC_TIMEOUT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(FleetError, match="did not answer"):
        Fleet(deployment.agent, f"127.0.0.1:{listener.getsockname()[1]}").run(make_prompt("Hello."))
    assert not deployment.runtime.ledger.exists()


def test_address_and_namespace_come_from_temporal_settings(deployment, monkeypatch, tmp_path):
    settings = tmp_path / "temporal.toml"
    settings.write_text(f'[profile.shop]\naddress = "{deployment.address}"\nnamespace = "other"\n')
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(settings))
    monkeypatch.setenv("TEMPORAL_PROFILE", "shop")
    run_id = Fleet(deployment.agent).submit(make_prompt("Hello."))

    async def get_task_queue(client):
        client = type(client)(client.service_client, namespace="other")
        return (await client.get_workflow_handle(f"duly/{run_id}").describe()).task_queue

    assert deployment.call_with_client(get_task_queue) == "duly"
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "absent")
    with pytest.raises(FleetError, match="has no namespace 'absent'"):
        Fleet(deployment.agent).submit(make_prompt("Hello."))


def test_tls_and_api_key_come_from_temporal_settings(deployment, monkeypatch, tmp_path):
    certificate, key = create_certificate(tmp_path)
    monkeypatch.setenv("TEMPORAL_API_KEY", "X" * 300)
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", SERVER_NAME)
    monkeypatch.setenv("TEMPORAL_TLS_CLIENT_CERT_PATH", str(certificate))
    monkeypatch.setenv("TEMPORAL_TLS_CLIENT_KEY_PATH", str(key))

    async def run():
        async with serve_tls_proxy(deployment.address, certificate, key) as (address, forwarded):
            with pytest.raises(FleetError, match="UnknownIssuer"):
                await Fleet(deployment.agent, address).asubmit(make_prompt("Hello."))
            monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(certificate))
            async with deployment.run_worker_task(address=address):
                return await Fleet(deployment.agent, address, task_queue=deployment.queue).arun(
                    make_prompt("Hello.")
                ), forwarded

    ended, forwarded = asyncio.run(run())
    assert ended.output == "Hello."
    assert re.search(rb"(?s)(.)\1{298}", forwarded)  # HTTP/2 codes an X in eight bits, so the key is one byte repeated


def test_missing_certificate_is_named(deployment, monkeypatch, tmp_path):
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "absent.pem"))
    with pytest.raises(FleetError, match=r"settings.*absent\.pem"):
        Fleet(deployment.agent, deployment.address)


def test_api_key_requires_tls_and_is_not_in_error(deployment, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", "key-123456")
    with pytest.raises(FleetError, match="cannot be reached") as raised:  # the development server has no TLS
        Fleet(deployment.agent, deployment.address).submit(make_prompt("Hello."))
    assert "key-123456" not in str(raised.value)


def test_caller_reports_missing_worker_and_terminated_workflow(deployment, caplog):
    run_id = deployment.fleet.submit(make_prompt("Hello."))

    def terminate_workflow():
        try:
            wait_until(lambda: "No worker is on the task queue" in caplog.text, timeout=20)
        finally:
            deployment.call_with_handle(run_id, WorkflowHandle.terminate)

    threading.Thread(target=terminate_workflow).start()
    with pytest.raises(FleetError, match="terminated"):
        deployment.fleet.resume(run_id)
    assert "No worker" in caplog.text
