"""The work that benchmarks.speed times.

`python -m benchmarks.contenders.workloads WORKLOAD SIZE CONTENDER URL` is one contender's run. Little is imported
at the top, since one workload is timed from the start of the process.
"""

import sys
import time
from importlib import import_module

from pydantic import BaseModel

AGENTS_AT_ONCE = 200


class Person(BaseModel):
    name: str
    age: int
    email: str
    subscribed: bool


class Item(BaseModel):
    sku: str
    title: str
    quantity: int
    price: float
    tags: list[str]


class Invoice(BaseModel):
    # Defaults let a peer that validates each partial value as an Invoice give one before the end.
    number: str = ""
    items: list[Item] = []


PERSON = {"name": "Li Wei", "age": 31, "email": "li.wei@example.com", "subscribed": True}


def make_invoice(items):
    """About 100 bytes of JSON an item."""
    lines = [
        {"sku": f"A-{n:05}", "title": f"Teapot {n}", "quantity": n % 7 + 1, "price": n + 0.25, "tags": ["home", "sale"]}
        for n in range(items)
    ]
    return {"number": "2027-0042", "items": lines}


def make_tools(count=20, asynchronous=False):
    """Functions that add."""

    def make_tool(number):
        def add(a: int, b: int) -> int:
            return a + b

        async def async_add(a: int, b: int) -> int:
            return a + b

        tool = async_add if asynchronous else add
        tool.__name__ = tool.__qualname__ = f"add_{number:02}"
        tool.__doc__ = f"Add in register {number}.\n\nArgs:\n    a: The first number.\n    b: The second number.\n"
        return tool

    return [make_tool(number) for number in range(count)]


def get_expected_total(steps):
    """What the stub answers at the end if every tool ran and its result came back."""
    return str(sum(range(1, steps)))


def time_start(contender, url, size):
    if contender.make_extractor(url, Person)().model_dump() != PERSON:
        raise SystemExit("Wrong result.")


def time_extract(contender, url, size):
    from benchmarks.timing import measure_mean_time

    output_type, value = _get_sample(size)
    return measure_mean_time(contender.make_extractor(url, output_type), value, read=_to_builtins)


def time_aextract(contender, url, size):
    import asyncio

    from benchmarks.timing import measure_mean_time

    async def run_iteration():
        return [await run() for _ in range(10)]  # so that starting the loop is no large part of an iteration

    output_type, value = _get_sample(size)
    runner, run = asyncio.Runner(), contender.make_async_extractor(url, output_type)
    return (
        measure_mean_time(
            lambda: runner.run(run_iteration()), [value] * 10, read=lambda values: list(map(_to_builtins, values))
        )
        / 10
    )


def _get_sample(size):
    return (Invoice, make_invoice(size)) if size else (Person, PERSON)


def time_stream(contender, url, size):
    from benchmarks.timing import measure_mean_time

    streamer = contender.make_streamer(url, Invoice)

    def run_iteration():
        count = 0
        for count, partial in enumerate(streamer(), 1):  # noqa: B007
            last = partial
        return count > size, last  # at least one partial value for each item

    return measure_mean_time(
        run_iteration, (True, make_invoice(size)), read=lambda result: (result[0], _to_builtins(result[1]))
    )


def time_agent_steps(contender, url, size):
    from benchmarks.timing import measure_mean_time

    return measure_mean_time(contender.make_agent(url, make_tools(), size), get_expected_total(size)) / size


def time_many_tools(contender, url, size):
    from benchmarks.timing import measure_mean_time

    return measure_mean_time(contender.make_agent(url, make_tools(size), 10), get_expected_total(10)) / 10


def time_declare(contender, url, size):
    from benchmarks.timing import measure_mean_time

    return measure_mean_time(lambda: contender.make_agent(url, make_tools(size), 2)(), get_expected_total(2))


def time_large_result(contender, url, size):
    from benchmarks.timing import measure_mean_time

    items = make_invoice(size)["items"]

    def list_items(a: int, b: int) -> list[dict]:
        """List the items."""
        return items

    return measure_mean_time(contender.make_agent(url, [list_items], 2), str(size))


def time_concurrent_agents(contender, url, size):
    import asyncio

    from benchmarks.timing import measure_mean_time

    async def create_runner():
        return contender.make_async_agent(url, make_tools(asynchronous=True), size)

    async def run_iteration():
        return await asyncio.gather(*(run() for _ in range(AGENTS_AT_ONCE)))

    runner = asyncio.Runner()
    run = runner.run(create_runner())
    return measure_mean_time(
        lambda: runner.run(run_iteration()), [get_expected_total(size)] * AGENTS_AT_ONCE, clock=time.perf_counter
    )


def _to_builtins(value):
    return value.model_dump() if isinstance(value, BaseModel) else value


def main(workload, size, contender, url):
    print(globals()[f"time_{workload}"](import_module(f"benchmarks.contenders.with_{contender}"), url, int(size)))


if __name__ == "__main__":
    main(*sys.argv[1:])
