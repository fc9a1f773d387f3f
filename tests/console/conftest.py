import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import duly
from duly.ledger import Ledger
from tests.console.harness import APPROVAL_OVER_500, ConsoleClient, serve_console
from tests.support.clock import Clock
from tests.support.payments import APPROVER, FakePaymentService, make_refund_tool
from tests.support.requirements import skip_or_fail

CHROMIUM_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"  # noqa: E501


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def payment_service():
    service = FakePaymentService()
    yield service
    service.release.set()


class FreezableClock(Clock):
    """A `Clock` that counts from `frozen_at`, if that is set, instead of the system time."""

    frozen_at = None

    def __call__(self):
        return self.frozen_at + self.ahead if self.frozen_at else super().__call__()


@pytest.fixture
def clock():
    return FreezableClock()


@pytest.fixture
def location(request, tmp_path):
    """A SQLite path, or each database in turn if the test requests the `ledger` fixture."""
    return request.getfixturevalue("ledger") if "ledger" in request.fixturenames else tmp_path / "ledger.db"


@pytest.fixture
def open_runtime(location, clock, payment_service, stack):
    def open_runtime(tools=None, lease=30, **tool_options):
        if tools is None:
            defaults = {"limits": APPROVAL_OVER_500, "editable": ["amount", "reason"]}
            tools = [make_refund_tool(**defaults | tool_options)]
        ledger = Ledger(location, clock=clock)
        return stack.enter_context(duly.Runtime(tools, ledger, deps=payment_service, lease=lease))

    return open_runtime


@pytest.fixture
def runtime(open_runtime):
    return open_runtime()


@pytest.fixture
def make_client(stack):
    """Return a factory of clients that are closed when the test ends."""
    return lambda url, username=None: stack.enter_context(ConsoleClient(url, username))


@pytest.fixture
def sign_in(stack, make_client):
    """Return a function that signs a user in to a runtime's console, which starts on first use."""
    urls = {}

    def sign_in(runtime, username="boss"):
        if runtime not in urls:
            urls[runtime], _ = stack.enter_context(serve_console(runtime))
        return make_client(urls[runtime], username)

    return sign_in


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        skip_or_fail("Chromium is not on PATH: .ci/browser installs it")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS.split())


@pytest.fixture
def open_page(browser, stack):
    """Return a function that opens a console as its operator. A script error or a blocked request fails the test."""
    browser_errors = []

    def open_page(runtime, any_tenant=False, **options):
        url, sign_in_path = stack.enter_context(serve_console(runtime, APPROVER, any_tenant=any_tenant))
        page = stack.enter_context(browser.new_context(base_url=url, **options)).new_page()
        page.on("pageerror", browser_errors.append)
        page.on("dialog", browser_errors.append)
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and browser_errors.append(message.text)
        )
        page.on("request", lambda request: request.url.startswith(url) or browser_errors.append(request.url))
        page.clock.install()
        page.goto(sign_in_path)
        return page

    yield open_page
    assert browser_errors == []
