"""Fixtures of the tests in tests/proof and tests/ledger."""

import pytest

import duly
from duly.ledger import Ledger
from tests.support.bank import FileBank, make_pay_tool
from tests.support.clock import Clock


@pytest.fixture
def bank(tmp_path):
    return FileBank(tmp_path / "payments.txt")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_at(bank, request):
    """Opens a runtime of the `pay` tool, with the given options, on a ledger."""
    opened = []
    clock = request.getfixturevalue("clock") if "clock" in request.fixturenames else None

    def open_at(location, lease=30, **options):
        bank.honours_keys = "dedupes" in options
        opened.append(duly.Runtime([make_pay_tool(**options)], Ledger(location, clock=clock), deps=bank, lease=lease))
        return opened[-1]

    yield open_at
    for runtime in opened:
        runtime.close()


@pytest.fixture
def open_runtime(open_at, ledger):
    return lambda **options: open_at(ledger, **options)
