"""Waiting for a condition, in place of a fixed sleep."""

import asyncio
import time

DEFAULT_TIMEOUT = 60  # generous, since only a failing test waits this long


def _poll(predicate, timeout):
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate!r} returned {result!r} after timeout={timeout} s"
        yield None
    yield result


def wait_until(predicate, *, timeout=DEFAULT_TIMEOUT, interval=0.01):
    """Call `predicate` every `interval` seconds and return its first truthy result; fail after `timeout` seconds."""
    for result in _poll(predicate, timeout):
        if result:
            return result
        time.sleep(interval)
    return None


async def await_until(predicate, *, timeout=DEFAULT_TIMEOUT, interval=0.01):
    """The async form of `wait_until`."""
    for result in _poll(predicate, timeout):
        if result:
            return result
        await asyncio.sleep(interval)
    return None
