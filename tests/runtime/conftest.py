import asyncio
import threading

import pytest

import duly
from duly.ledger import Ledger
from tests.support.clock import Clock
from tests.support.payments import ALICE, FakePaymentService, make_refund_tool


class Harness:
    """Calls a runtime's sync methods, or their async forms on `loop`."""

    def __init__(self, runtime, loop):
        self.runtime, self.loop = runtime, loop

    def __getattr__(self, name):
        if self.loop is None:
            return getattr(self.runtime, name)
        method = getattr(self.runtime, f"a{name}")
        return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(method(*args, **kwargs), self.loop).result()

    def submit(self, call, request="r1", principal=ALICE, **options):
        """Execute one call, or a list of calls as a batch."""
        execute = self.execute_all if isinstance(call, list) else self.execute
        return execute(call, request=request, principal=principal, **options)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def ledger(ledger, request):
    """The ledger's location, or a `Ledger` on the test's clock if the test uses one."""
    return Ledger(ledger, clock=request.getfixturevalue("clock")) if "clock" in request.fixturenames else ledger


@pytest.fixture
def service():
    service = FakePaymentService()
    yield service
    service.release.set()


@pytest.fixture(params=["sync", "async"])
def loop(request):
    if request.param == "sync":
        yield None
        return
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def create_harness(ledger, service, loop):
    """Creates a runtime on the test's ledger, with `tools` or with a refund tool that has these `options`."""
    runtimes = []

    def create_harness(tools=None, runtime=None, **options):
        tools = [make_refund_tool(**options)] if tools is None else tools
        runtimes.append(duly.Runtime(tools, ledger, **{"deps": service} | (runtime or {})))
        return Harness(runtimes[-1], loop)

    yield create_harness
    for runtime in runtimes:
        runtime.close()
