"""I/O backends, thread pools, fork safety and backoff.

Logic is written once, as coroutines that await only an `IOBackend`. An async caller awaits them with `ASYNC_IO`. A sync
caller passes `BLOCKING_IO`, whose methods block and never suspend, and runs the coroutine with `run_sync`.
"""

import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import MethodType
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary
lazy import asyncio
lazy import random
lazy import signal
lazy from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
lazy from inspect import iscoroutinefunction
lazy from queue import SimpleQueue

MAX_USER_THREADS = 256
MAX_IO_THREADS = 64
MAX_IDLE_THREADS = 64
# Half of the time for which a lease is renewed, so that a queued write cannot start after its lease has expired.
MAX_QUEUE_SECONDS = 300


class IOBackend(Protocol):
    """The operations that differ between a sync caller and an async one."""

    blocking: bool

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's `def` or `async def`. Under an async caller a `def` runs on a worker thread."""

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        """Start a user's function in the background. It continues whether or not the caller waits for it."""

    async def wait(self, future: Future[Any], timeout: float | None) -> bool:
        """Wait up to `timeout` seconds for `future`, without cancelling it, and return whether it is done."""

    async def offload[T](self, function: Callable[[], T]) -> T:
        """Run duly's own blocking I/O to completion. A cancellation is raised only afterwards."""

    async def sleep(self, seconds: float) -> None: ...

    async def gather[T](self, jobs: Sequence[Callable[[], Awaitable[T]]], limit: int) -> list[T]:
        """Run `jobs`, at most `limit` at a time, starting them in order, and return their results in order."""

    def get_detached_backend(self) -> IOBackend:
        """Return a blocking backend for work that outlives this caller. Async hooks stay on the caller's loop."""

    async def call_with_timeout(self, timeout: float | None, function: Callable[..., Any], /, **kwargs: Any) -> Any:
        """As `call`, but raise `TimeoutError` after `timeout` seconds."""
        if timeout is None:
            return await self.call(function, **kwargs)
        future = self.start(partial(function, **kwargs))
        try:
            if not await self.wait(future, timeout):
                raise TimeoutError(f"No result within timeout={timeout:g} seconds.")
            return future.result()
        finally:
            future.cancel()


class BlockingBackend(IOBackend):
    """The backend for sync callers. A user's coroutine runs on `loop`, or on a shared background loop."""

    blocking = True

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _resolve_awaitable(function(*args, **kwargs), self._loop)

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        return start_function(function, self._loop)

    async def wait(self, future: Future[Any], timeout: float | None) -> bool:
        with suppress(TimeoutError, CancelledError):
            future.exception(timeout)
        return future.done()

    async def offload[T](self, function: Callable[[], T]) -> T:
        return function()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def gather[T](self, jobs: Sequence[Callable[[], Awaitable[T]]], limit: int) -> list[T]:
        if len(jobs) == 1 or limit == 1:
            return [await job() for job in jobs]
        pool = ThreadPoolExecutor(limit, thread_name_prefix="duly")
        try:
            futures = [pool.submit(copy_context().run, _run_job, job) for job in jobs]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, running jobs finish and queued jobs do not start

    def get_detached_backend(self) -> IOBackend:
        return self


class AsyncioBackend(IOBackend):
    """The backend for callers on an event loop."""

    blocking = False

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if iscoroutinefunction(function):
            return await function(*args, **kwargs)
        future = self.start(partial(function, *args, **kwargs))
        await self.wait(future, None)
        return future.result()

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        return start_function(function, asyncio.get_running_loop())

    async def wait(self, future: Future[Any], timeout: float | None) -> bool:
        if future.done():
            return True
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def notify_loop(_: object) -> None:
            with suppress(RuntimeError):  # the loop may have closed in the meantime
                loop.call_soon_threadsafe(finished.set)

        future.add_done_callback(notify_loop)
        timer = None if timeout is None else loop.call_later(timeout, finished.set)
        try:
            await finished.wait()
        finally:
            if timer:
                timer.cancel()
        return future.done()

    async def offload[T](self, function: Callable[[], T]) -> T:
        future, cancellation = IO_THREADS.submit(function), None
        while not future.done():
            try:
                await self.wait(future, None)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation
        return future.result()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def gather[T](self, jobs: Sequence[Callable[[], Awaitable[T]]], limit: int) -> list[T]:
        if len(jobs) == 1 or limit == 1:
            return [await job() for job in jobs]
        semaphore = asyncio.Semaphore(limit)

        async def run_limited(job: Callable[[], Awaitable[T]]) -> T:
            async with semaphore:
                return await job()

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run_limited(job)) for job in jobs]
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def get_detached_backend(self) -> IOBackend:
        return BlockingBackend(asyncio.get_running_loop())


BLOCKING_IO = BlockingBackend()
ASYNC_IO = AsyncioBackend()


def run_sync[T](coroutine: Awaitable[T]) -> T:
    """Run a coroutine that was given a blocking backend. It needs no event loop, and works inside a running one."""
    try:
        coroutine.__await__().send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise RuntimeError("A coroutine that was run synchronously awaited something other than its I/O backend.")


def iterate_sync[T](stream: AsyncGenerator[T]) -> Generator[T]:
    """Iterate over an async generator that was given a blocking backend. Closing the iterator closes `stream`."""
    try:
        with suppress(StopAsyncIteration):
            while True:
                yield run_sync(stream.__anext__())
    finally:
        run_sync(stream.aclose())


def _run_job[T](job: Callable[[], Awaitable[T]]) -> T:
    return run_sync(job())


_FORK_RESETS: WeakKeyDictionary[object, Callable[..., None]] = WeakKeyDictionary()


def reset_after_fork(method: Callable[[], None]) -> None:
    """Call the bound `method` now and in every forked child: threads, locks and connections do not survive a fork."""
    assert isinstance(method, MethodType)
    method()
    _FORK_RESETS[method.__self__] = method.__func__


def _run_fork_resets() -> None:
    for instance, function in list(_FORK_RESETS.items()):
        function(instance)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_fork_resets)


class ThreadPool:
    """Up to `max_threads` daemon threads, started on demand.

    `ThreadPoolExecutor` joins its threads at exit, so a tool that hangs would keep the process alive.
    """

    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._thread_count = 0
        self._idle_inboxes: list[SimpleQueue[Callable[[], None]]] = []
        self._backlog: deque[Callable[[], None]] = deque()
        self._local = threading.local()

    def has_capacity(self) -> bool:
        """Return whether a job that is submitted now would start at once."""
        return bool(self._idle_inboxes) or self._thread_count < self.max_threads

    def submit[T](self, function: Callable[[], T]) -> Future[T]:
        """Run `function` with the caller's context variables. The future can be cancelled until it starts."""
        future: Future[T] = Future()
        job = partial(_run_unless_expired, future, partial(copy_context().run, function), time.monotonic())
        with self._lock:
            if self._idle_inboxes:
                self._idle_inboxes.pop().put(job)
                return future
            # A job that a worker submits skips the limit: if every worker waited for a queued job, none would run.
            if self._thread_count >= self.max_threads and not hasattr(self._local, "is_worker"):
                self._backlog.append(job)
                return future
            inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
            inbox.put(job)
            threading.Thread(target=self._run_worker, args=(inbox,), name="duly-worker", daemon=True).start()
            self._thread_count += 1
        return future

    def _run_worker(self, inbox: SimpleQueue[Callable[[], None]]) -> None:
        self._local.is_worker = True
        while True:
            inbox.get()()
            with self._lock:
                if self._backlog and self._thread_count <= self.max_threads:
                    inbox.put(self._backlog.popleft())
                elif len(self._idle_inboxes) < MAX_IDLE_THREADS and self._thread_count <= self.max_threads:
                    self._idle_inboxes.append(inbox)
                else:
                    self._thread_count -= 1
                    return


# Separate pools, so that tools that hang cannot keep the ledger from recording results.
USER_THREADS = ThreadPool(MAX_USER_THREADS)
IO_THREADS = ThreadPool(MAX_IO_THREADS)


def _run_unless_expired[T](future: Future[T], function: Callable[[], T], submitted_at: float) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if time.monotonic() - submitted_at > MAX_QUEUE_SECONDS:
        future.set_exception(TimeoutError(f"No worker thread was free for {MAX_QUEUE_SECONDS} seconds."))
    else:
        _complete_future(future, function)


def _complete_future[T](future: Future[T], function: Callable[[], T]) -> None:
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def run_inline[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on this thread, and return a completed future."""
    future: Future[T] = Future()
    _complete_future(future, function)
    return future


def run_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a worker thread."""
    return USER_THREADS.submit(function)


def has_free_thread() -> bool:
    """Return whether `run_in_thread` would start a function at once."""
    return USER_THREADS.has_capacity()


class BackgroundLoop:
    """An event loop on a daemon thread, started on first use."""

    def __init__(self) -> None:
        reset_after_fork(self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="duly-loop", daemon=True).start()
            return self._loop


_SHARED_LOOP = BackgroundLoop()


def run_on_loop[T](awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None) -> Future[T]:
    """Schedule `awaitable` on `loop` if that is running, and otherwise on the shared background loop."""

    async def await_result() -> T:
        return await awaitable

    target = loop if loop and loop.is_running() else _SHARED_LOOP.get_loop()
    return asyncio.run_coroutine_threadsafe(await_result(), target)


def start_function(function: Callable[[], Any], loop: asyncio.AbstractEventLoop | None) -> Future[Any]:
    """Start a user's function: an `async def` on an event loop, any other on a worker thread."""
    if iscoroutinefunction(function):
        return run_on_loop(function(), loop)
    return run_in_thread(lambda: _resolve_awaitable(function(), loop))


def _resolve_awaitable(result: Any, loop: asyncio.AbstractEventLoop | None) -> Any:
    return run_on_loop(result, loop).result() if isinstance(result, Awaitable) else result


def run_until_signal(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `function` on a new event loop, and cancel it on SIGTERM or Ctrl-C. A second signal ends the process."""

    async def run_with_handlers() -> None:
        task, loop = asyncio.create_task(function()), asyncio.get_running_loop()

        def handle_signal(signal_number: int, _: object) -> None:
            signal.signal(signal_number, signal.SIG_DFL)
            loop.call_soon_threadsafe(task.cancel)

        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
        try:
            await task
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    with suppress(asyncio.CancelledError):
        asyncio.run(run_with_handlers())


class Backoff:
    """Delays that double from `initial` up to `maximum` seconds. With `jitter`, each is cut by up to a half."""

    def __init__(self, initial: float, maximum: float, *, jitter: bool = False) -> None:
        self._initial, self._maximum, self._jitter = initial, maximum, jitter
        self.reset()

    def reset(self) -> None:
        self._delay = self._initial

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._maximum)
        return delay * random.uniform(0.5, 1) if self._jitter else delay
