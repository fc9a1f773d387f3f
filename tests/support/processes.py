"""Forked processes, and the steps of a write at which a fault can be injected."""

import itertools
import multiprocessing
import os
import signal
from contextlib import suppress

FORK = multiprocessing.get_context("fork")  # a child starts in milliseconds, with the test's clock and tools


class ChildProcess:
    def __init__(self, function):
        self._results, result = FORK.Pipe(duplex=False)
        self._process = FORK.Process(target=lambda: result.send(function()), daemon=True)
        self._process.start()
        result.close()

    def wait_until_stopped(self):
        assert os.WIFSTOPPED(os.waitpid(self._process.pid, os.WUNTRACED)[1])

    def signal(self, number):
        os.kill(self._process.pid, number)

    def result(self):
        """Return the function's result, or None if the process was killed."""
        result = None
        with suppress(EOFError):
            result = self._results.recv()
        self._process.join()
        assert self._process.exitcode in (0, -signal.SIGKILL)
        return result


def run_concurrently(functions):
    """Run each function in its own process, all starting at the same time."""
    barrier = FORK.Barrier(len(functions))
    children = [ChildProcess(lambda function=function: (barrier.wait(), function())[1]) for function in functions]
    return [child.result() for child in children]


def instrument_steps(runtime, step):
    """Have `step(name)` called before, inside and after each of the runtime's commits, and around each payment."""
    write = runtime.ledger.write

    async def instrumented_write(io, callback):
        def instrumented_callback(transaction):
            result = callback(transaction)
            step("inside a commit")
            return result

        step("before a commit")
        result = await write(io, instrumented_callback)
        step("after a commit")
        return result

    runtime.ledger.write, runtime.deps.step = instrumented_write, step
    return runtime


def make_signal_hook(step_index, number=signal.SIGKILL):
    """Return a step hook that signals its own process once, at the step with this index or name."""
    numbers, sent = itertools.count(), []

    def step(name):
        if step_index in (next(numbers), name) and not sent:
            sent.append(name)
            signal.raise_signal(number)

    return step
