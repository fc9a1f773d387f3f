"""The latency of each console page with a million operations in the ledger, compared with a thousand.

    python -m benchmarks.console [--operations N] [--on sqlite|postgres]

Both ledgers hold thirty days of the same mix, 90% of it in one tenant, and one decision for every ten operations.
Requests call the ASGI application directly and alternate between the ledgers. The figure is the median wall time.
Each page has its own console, so its first request finds an empty cache.
"""

import argparse
import asyncio
import html
import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import batched, islice
from typing import Any, NamedTuple

import httpx
import psycopg

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.console import Console
from duly.core import Problem
from duly.core.serialization import format_json
from duly.ledger.decisions import DecisionRecord, add_decisions
from duly.ledger.operations import Operation
from tests.support.postgres import PostgresServer, find_binary_directory

DATABASES = ("sqlite", "postgres")
DAY = 86_400
REPETITIONS = 41
TOOL_WEIGHTS = {"refund_order": 8, "ship_order": 6, "send_receipt": 4, "issue_voucher": 2, "close_account": 1}
STATE_WEIGHTS = {"success": 88, "failure": 4, "rejected": 4, "pending": 2, "unknown": 2}
REQUESTERS = ("alice", "bob", "carol", "dave", "erin")
COLUMNS = ("id", "tenant", "principal", "request", "action", "state", "due_at")
APPROVER = duly.Principal("manager", scopes="approve")
UNSCOPED_USER = duly.Principal("frank")  # sees only own operations, and has none
OPERATION_LINK = r'href="/operations/(op_\w+)"'


class Page(NamedTuple):
    """`{id}` in the path is the oldest pending or unknown operation. The response must match `expected_pattern`."""

    path: str
    expected_pattern: str = OPERATION_LINK
    principal: duly.Principal = APPROVER


MIDPOINT_TIME = time.time() - 15 * DAY
NO_RESULTS = "Nothing matches|No writes yet|Searched back to"
PAGES = {
    "inbox": Page("/"),
    "inbox, half-way on": Page(f"/?at={MIDPOINT_TIME}"),
    "inbox, own only, none": Page("/", "Nothing is waiting", UNSCOPED_USER),
    "one operation": Page("/operations/{id}", "Idempotency key"),
    "operations": Page("/operations"),
    "operations, half-way back": Page(f"/operations?at={MIDPOINT_TIME}"),
    "operations, a small tenant": Page("/operations", principal=duly.Principal("manager", "small", "approve")),
    "operations, own only": Page("/operations", principal=duly.Principal("carol")),
    "operations, own only, none *": Page("/operations", NO_RESULTS, UNSCOPED_USER),
    "filter: failure": Page("/operations?status=failure"),
    "filter: success": Page("/operations?status=success"),
    "filter: pending": Page("/operations?status=pending"),
    "filter: unknown": Page("/operations?status=unknown"),
    "filter: a status that none has": Page("/operations?status=approved", "Nothing matches"),
    "filter: a tool": Page("/operations?tool=issue_voucher"),
    "filter: a tool that none has *": Page("/operations?tool=none", NO_RESULTS),
    "filter: a requester": Page("/operations?requester=carol"),
    "filter: a resource that none has *": Page("/operations?resource=order_none", NO_RESULTS),
    "filter: a day": Page(time.strftime("/operations?until=%Y-%m-%d", time.gmtime(MIDPOINT_TIME))),
    "filter: an old request *": Page("/operations?request_of={id}", f"{OPERATION_LINK}|{NO_RESULTS}"),
    "search: an id": Page("/operations?q={id}"),
    "search: many matches": Page("/operations?q=carol"),
    "search: no match *": Page("/operations?q=order_none", NO_RESULTS),
    "chart, 24 hours": Page("/outcomes", "refund_order"),
    "chart, 7 days": Page("/outcomes?period=week", "refund_order"),
    "chart, 30 days": Page("/outcomes?period=month", "refund_order"),
    "decisions": Page("/decisions", "would have stopped"),
    "decisions, a code that none has": Page("/decisions?code=none", "No decisions|None among"),
    "pauses": Page("/pauses", "Nothing is paused"),
    "tenants": Page("/tenants", "small"),
}


def generate_operations(count: int, states: dict[str, int] = STATE_WEIGHTS, days: float = 30) -> Iterator[Operation]:
    rng, now = random.Random(8), time.time()
    for index in range(count):
        created_at = now - days * DAY * (1 - (index + rng.random()) / count)
        [state] = rng.choices(list(states), list(states.values()))
        [action] = rng.choices(list(TOOL_WEIGHTS), list(TOOL_WEIGHTS.values()))
        arguments = {"order_id": f"order_{index:07}", "amount": rng.randrange(5, 900), "currency": "CNY"}
        fields: dict[str, Any] = {
            "id": f"op_{int(created_at * 1e6):013x}{rng.randbytes(6).hex()}",
            "tenant": "default" if rng.random() < 0.9 else "small",
            "due_at": now + DAY if state == "pending" else None,
            "errors": () if state == "success" else (Problem("example", "An example error."),),
        }
        yield Operation(
            state=state,
            version=1,
            created_at=created_at,
            updated_at=created_at,
            principal=rng.choice(REQUESTERS),
            request=f"ticket-{index}",
            action=action,
            arguments=arguments,
            resources=(f"order:order_{index:07}",),
            digests=(rng.randbytes(12).hex(),),
            key=rng.randbytes(18).hex(),
            facts={"version": 1},
            **fields,
        )


def insert_operations(runtime: duly.Runtime, operations: Iterator[Operation]) -> None:
    """Insert rows directly: a million real writes would take most of an hour."""
    while batch := list(islice(operations, 20_000)):
        rows = [
            {name: getattr(each, name) for name in COLUMNS}
            | {"now": each.created_at, "record": format_json(each), "running_key": ""}
            for each in batch
        ]
        run_sync(
            runtime.ledger.write(
                BLOCKING_IO, partial(lambda rows, transaction: transaction.execute_many("add_operation", rows), rows)
            )
        )


def copy_operations(url: str, operations: Iterator[Operation]) -> None:
    """Like `insert_operations`, with PostgreSQL's COPY, which is several times faster."""
    columns = (*COLUMNS, "version", "created_at", "updated_at")
    statement = f"COPY duly_operations ({', '.join(columns)}, pruned, record) FROM STDIN"
    with psycopg.connect(url) as connection, connection.cursor().copy(statement) as copy:
        for operation in operations:
            copy.write_row([*(getattr(operation, name) for name in columns), 0, format_json(operation)])


def insert_decisions(runtime: duly.Runtime, count: int) -> list[DecisionRecord]:
    """Add `count` decisions, half of them observed, by enough requesters that none is evicted. Returns them."""
    records = [
        DecisionRecord(
            id=operation.id.replace("op_", "dec_"),
            tenant=operation.tenant,
            principal=f"{operation.principal}_{index // 1_000}",
            request=operation.request,
            action=operation.action,
            arguments=operation.arguments,
            errors=operation.errors,
            observed=index % 2 == 0,
        )
        for index, operation in enumerate(generate_operations(count, {"rejected": 1}))
    ]
    for batch in batched(records, 1_000, strict=False):
        run_sync(runtime.ledger.write(BLOCKING_IO, partial(add_decisions, records=batch)))
    return records


async def open_client(runtime: duly.Runtime, principal: duly.Principal = APPROVER) -> httpx.AsyncClient:
    console = Console(runtime, principal, any_tenant=True)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(console), base_url="http://127.0.0.1")
    await client.get(console.sign_in_path)
    return client


async def time_request(client: httpx.AsyncClient, path: str, expected_pattern: str) -> tuple[float, str]:
    started = time.perf_counter()
    response = await client.get(path)
    seconds = time.perf_counter() - started
    if not re.search(expected_pattern, response.raise_for_status().text):
        raise SystemExit(f"{path} does not match {expected_pattern}.")
    return seconds, response.text


async def compare_ledgers(small: duly.Runtime, large: duly.Runtime) -> None:
    inboxes = [await (await open_client(runtime)).get("/") for runtime in (small, large)]
    oldest = [re.findall(OPERATION_LINK, inbox.text)[0] for inbox in inboxes]
    print(f"{'ms':34}{'small':>8}{'large':>8}{'ratio':>8}{'large, first request':>22}")
    for name, page in PAGES.items():
        requests = [
            partial(
                time_request,
                await open_client(runtime, page.principal),
                page.path.format(id=operation_id),
                page.expected_pattern,
            )
            for runtime, operation_id in zip((small, large), oldest, strict=True)
        ]
        samples = [[(await send_request())[0] for send_request in requests] for _ in range(REPETITIONS)]
        small_ms, large_ms = (statistics.median(column) * 1000 for column in zip(*samples, strict=True))
        print(
            f"{name:34}{small_ms:8.2f}{large_ms:8.2f}{large_ms / small_ms:7.2f}×{samples[0][1] * 1000:22.1f}",
            flush=True,
        )
    await time_full_search(await open_client(large))


async def time_full_search(client: httpx.AsyncClient) -> None:
    """Follow the search from one scan window to the next, as the page's script does."""
    paths, durations = ["/operations?q=order_none"], []
    while paths:
        seconds, page = await time_request(client, html.unescape(paths[0]), NO_RESULTS)
        paths = re.findall(r'data-partial\s+href="([^"]+)"', page)
        durations.append(seconds)
    print(f"* The first response. Searching the whole large ledger: {sum(durations):.1f} s, {len(durations)} requests.")


def create_ledgers(database: str, stack: ExitStack) -> list[str]:
    if database == "postgres":
        stack.callback((server := PostgresServer()).remove)
        return [server.create_ledger(), server.create_ledger()]
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    return [f"{directory}/small.db", f"{directory}/large.db"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--on", choices=DATABASES, help="default: both, PostgreSQL as a throw-away server")
    options = parser.parse_args()
    for database in [options.on] if options.on else DATABASES:
        if database == "postgres" and not find_binary_directory():
            print("PostgreSQL is not installed, and was not measured.")
            continue
        print(f"\n{database}: 1,000 operations against {options.operations:,}", flush=True)
        with ExitStack() as stack:
            locations = create_ledgers(database, stack)
            small, large = (stack.enter_context(duly.Runtime(ledger=location)) for location in locations)
            insert_operations(small, generate_operations(1_000))
            if database == "postgres":
                run_sync(large.ledger.write(BLOCKING_IO, lambda transaction: None))  # creates the tables
                copy_operations(locations[1], generate_operations(options.operations))
            else:
                insert_operations(large, generate_operations(options.operations))
            insert_decisions(small, 100)
            insert_decisions(large, options.operations // 10)
            asyncio.run(compare_ledgers(small, large))


if __name__ == "__main__":
    main()
