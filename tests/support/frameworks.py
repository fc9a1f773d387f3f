"""Cleanup after the tests that run other agent frameworks."""

import asyncio
import gc
import warnings

import pytest


@pytest.fixture(autouse=True)
def collect_framework_resources(monkeypatch):
    """Close the event loops that the frameworks' `run_sync` leaves open, and collect the connections on them."""
    loops, create_loop = [], asyncio.new_event_loop
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: loops.append(create_loop()) or loops[-1])
    yield
    asyncio.set_event_loop(None)
    for loop in loops:
        if not loop.is_running():
            has_connections = not loop.is_closed() and bool(loop._transports)
            loop.close()
            if has_connections:
                with warnings.catch_warnings(action="ignore", category=ResourceWarning):
                    gc.collect()
