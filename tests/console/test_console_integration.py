"""The console in Chromium, with the parts of a deployment: nginx, a JWKS endpoint, PostgreSQL and its outage."""

import json
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from playwright.sync_api import expect

import duly
from duly.web import AuthConfig
from tests.console.harness import APPROVAL_OVER_500, propose_refund, run_timers_until, serve_console
from tests.support.payments import ALICE, make_refund_call, make_refund_tool
from tests.support.polling import wait_until
from tests.support.postgres import find_free_port
from tests.support.requirements import skip_or_fail

NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate certificate.pem; ssl_certificate_key key.pem;
        location / {{ proxy_pass {upstream}; proxy_set_header Host $http_host; {directives} }}
    }}
}}
"""
CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
    "-keyout key.pem -out certificate.pem"
)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def open_through_nginx(browser, stack, tmp_path):
    """Return a function that starts a TLS proxy for `upstream`, and opens a page on it."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        skip_or_fail("nginx is not installed: .ci/run installs it")

    def open_through_nginx(upstream, directives=""):
        port, config = find_free_port(), tmp_path / "nginx.conf"
        subprocess.run(CERTIFICATE_COMMAND.split(), cwd=tmp_path, check=True, capture_output=True)
        config.write_text(NGINX_CONFIG.format(port=port, upstream=upstream, directives=directives))
        process = stack.enter_context(subprocess.Popen([program, "-p", tmp_path, "-c", config, "-e", "stderr"]))
        stack.callback(process.terminate)
        wait_until(lambda: process.poll() is not None or is_listening(port))
        context = browser.new_context(base_url=f"https://127.0.0.1:{port}", ignore_https_errors=True)
        return stack.enter_context(context).new_page()

    return open_through_nginx


@pytest.fixture
def identity_provider(stack):
    """An `[auth]` table whose JWKS is served on loopback, a token signed with its key, and one with another key."""
    keys = [ec.generate_private_key(ec.SECP256R1()) for _ in range(2)]
    public_key = jwt.algorithms.ECAlgorithm.to_jwk(keys[0].public_key(), as_dict=True)

    class JwksHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": [public_key | {"kid": "k1", "alg": "ES256"}]}).encode())

    server = stack.enter_context(HTTPServer(("127.0.0.1", 0), JwksHandler))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    stack.callback(server.shutdown)
    settings = {"issuer": "idp", "audience": "duly", "jwks_url": f"http://127.0.0.1:{server.server_port}/jwks"}
    claims = {"iss": "idp", "aud": "duly", "sub": "erin", "scope": "approve", "exp": time.time() + 600}
    tokens = [jwt.encode(claims, jwt.Key.load(key, "ES256"), "ES256", {"kid": "k1"}) for key in keys]
    return AuthConfig.model_validate({"jwt": settings}), *tokens


@pytest.fixture
def postgres_runtime(postgres, stack, payment_service):
    tools = [make_refund_tool(limits=APPROVAL_OVER_500)]
    return stack.enter_context(duly.Runtime(tools, postgres.create_ledger(), deps=payment_service))


def test_jwks_sign_in_behind_tls_approves_on_postgres(
    postgres_runtime, identity_provider, open_through_nginx, stack, payment_service
):
    config, token, foreign_token = identity_provider
    operation_id = propose_refund(postgres_runtime)
    page = open_through_nginx(stack.enter_context(serve_console(postgres_runtime, config))[0])
    page.goto(f"/operations/{operation_id}")

    for text, expected_text in ((foreign_token, "The token is invalid"), (token, "order_1024")):
        page.get_by_label("Your token").fill(text)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("main")).to_contain_text(expected_text)
    assert [(each["secure"], each["httpOnly"]) for each in page.context.cookies()] == [(True, True)]
    page.get_by_role("button", name="Approve and run").click()
    expect(page.get_by_text("Done and verified")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()

    expect(page.get_by_label("Your token")).to_be_visible()
    assert (page.url.startswith("https:"), payment_service.list_amounts()) == (True, [899])


def test_sign_out_behind_a_bearer_proxy_says_where_to_sign_out(
    runtime, identity_provider, open_through_nginx, stack, payment_service
):
    config, token, _ = identity_provider
    propose_refund(runtime)
    url, _ = stack.enter_context(serve_console(runtime, config))
    page = open_through_nginx(url, f'proxy_set_header Authorization "Bearer {token}";')
    page.goto("/")
    page.get_by_role("button", name="Approve and run").click()
    expect(page.get_by_text("It was done")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()

    expect(page.get_by_text("Sign out of your single sign-on provider")).to_be_visible()
    assert payment_service.list_amounts() == [899]


def test_stale_approval_pays_nothing_and_keeps_the_focus_on_its_card(runtime, open_page, payment_service):
    propose_refund(runtime), propose_refund(runtime, order_id="order_2")
    page = open_page(runtime)
    payment_service.version += 1

    page.keyboard.press("a")
    page.keyboard.press("Enter")

    expect(page.get_by_role("article").first).to_contain_text("stale_approval")
    expect(page.get_by_role("article").first).to_be_focused()
    assert payment_service.list_amounts() == []


@pytest.mark.parametrize(
    ("fault", "button", "expected_amounts", "expected_reversals"),
    [("error_after_commit", "It was applied", [1, 2, 3], []), ("error_before_commit", "It was not applied", [1], [1])],
)
def test_resolving_a_write_finishes_its_atomic_batch(
    open_runtime, open_page, payment_service, fault, button, expected_amounts, expected_reversals
):
    tool, reversals = make_refund_tool(verify=False), []
    tool.compensate(lambda amount: reversals.append(amount))
    runtime, calls = open_runtime([tool]), [make_refund_call(amount, f"order_{amount}") for amount in (1, 2, 3)]
    payment_service.inject_fault(None, fault)
    runtime.execute_all(calls, request="r1", principal=ALICE, atomic=True)
    page = open_page(runtime)

    page.get_by_text("Resolve…").click()
    page.get_by_role("button", name=button).click()

    expect(page.get_by_text("No write waits")).to_be_visible()
    assert (payment_service.list_amounts(), reversals) == (expected_amounts, expected_reversals)


def test_approval_during_a_ledger_outage_is_reported_and_can_be_repeated(
    postgres, postgres_runtime, open_page, payment_service, monkeypatch
):
    monkeypatch.setattr("duly.ledger.postgres.RETRY_SECONDS", 1)
    propose_refund(postgres_runtime)
    page = open_page(postgres_runtime)

    postgres.stop()
    try:
        page.get_by_role("button", name="Approve and run").click()
        expect(page.get_by_text("Try again once the ledger is available")).to_be_visible()
        expect(page.get_by_text("stopped updating")).to_be_visible()
    finally:
        postgres.start()
        monkeypatch.undo()
    assert payment_service.list_amounts() == []

    run_timers_until(page, page.get_by_text("stopped updating").is_hidden)
    page.get_by_role("button", name="Back to it").click()
    page.get_by_role("button", name="Approve and run").click()
    expect(page.get_by_text("It was done")).to_be_visible()
    assert payment_service.list_amounts() == [899]
