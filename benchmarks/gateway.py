"""The latency that a gateway adds to an MCP call: duly's, with its checks enabled, and FastMCP's proxy, with none.

The official client calls the official SDK's server over stdio: directly, and through each. All three run at once
and alternate call by call, so that noise affects them equally. A write through duly is synced to disk twice.
"""

import asyncio
import json
import logging
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.timing import ROOT, print_comparison

SERVER_ARGS = ["-m", "benchmarks.gateway", "server"]
GATEWAY_CONFIG = f"""
[servers.shop]
command = {json.dumps(sys.executable)}
args = {json.dumps(SERVER_ARGS)}
cwd = {json.dumps(str(ROOT))}

[servers.shop.tools.get_order]
effect = "read"
rules = [{{ require = "args.order_id.startsWith('order_')" }}]

[servers.shop.tools.refund_order]
effect = "write"
resource = "order:{{order_id}}"
rules = [{{ require = "args.amount <= 10000" }}]
approval = "args.amount > 500"
"""
# The tool, its other arguments and the number of calls.
WORKLOADS: dict[str, tuple[str, dict[str, Any], int]] = {
    "A read": ("get_order", {"lines": 1}, 1000),
    "A read of 2,000 lines": ("get_order", {"lines": 2000}, 100),
    "A write": ("refund_order", {"amount": 19.9, "lines": 1}, 1000),
    "A write that returns 2,000 lines": ("refund_order", {"amount": 19.9, "lines": 2000}, 100),
}


def run_server() -> None:
    from mcp.server import MCPServer

    shop = MCPServer("shop", log_level="ERROR")

    @shop.tool()
    async def get_order(order_id: str, lines: int) -> dict[str, Any]:
        return {"order_id": order_id, "lines": [{"sku": f"sku_{n}", "price": 19.9} for n in range(lines)]}

    @shop.tool()
    async def refund_order(order_id: str, amount: float, lines: int) -> dict[str, Any]:
        return await get_order(order_id, lines) | {"refunded": amount}

    shop.run()


def run_proxy() -> None:
    """FastMCP at its fastest: one session with the server, kept open for every call."""
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from fastmcp.server import create_proxy

    logging.disable(logging.INFO)

    async def serve_proxy() -> None:
        async with Client(StdioTransport(sys.executable, SERVER_ARGS, cwd=str(ROOT))) as client:
            await create_proxy(client).run_stdio_async(show_banner=False, log_level="ERROR")

    asyncio.run(serve_proxy())


async def compare_latencies(directory: Path) -> None:
    from mcp import Client, StdioServerParameters

    (directory / "gateway.toml").write_text(GATEWAY_CONFIG)
    commands = {
        "direct": SERVER_ARGS,
        "duly": ["-m", "duly", "gateway", "--config", str(directory / "gateway.toml")],
        "FastMCP's proxy": ["-m", "benchmarks.gateway", "proxy"],
    }
    async with AsyncExitStack() as stack:
        clients = {}
        for name, args in commands.items():
            parameters = StdioServerParameters(command=sys.executable, args=args, cwd=ROOT)
            clients[name] = await stack.enter_async_context(Client(parameters))
            await clients[name].list_tools()
        await assert_checks_enabled(clients["duly"])
        order_numbers = count()
        for title, (tool, arguments, call_count) in WORKLOADS.items():
            durations: dict[str, list[float]] = {name: [] for name in clients}
            for number in range(call_count):
                for name in clients if number % 2 else reversed(clients):
                    order = {"order_id": f"order_{next(order_numbers)}"}  # never the same, so that no write is a replay
                    durations[name].append(await time_call(clients[name], tool, order | arguments))
            seconds = {name: statistics.median(times) for name, times in durations.items()}
            print_comparison(f"{title}, median wall time", seconds)
            duly_overhead, proxy_overhead = (seconds[name] - seconds["direct"] for name in ("duly", "FastMCP's proxy"))
            print(f"  duly adds {duly_overhead / proxy_overhead:.0%} of what the proxy adds")


async def assert_checks_enabled(client: Any) -> None:
    for amount, status in [("much", "rejected"), (10_001, "rejected"), (501, "pending")]:
        result = await client.call_tool("refund_order", {"order_id": "order_big", "amount": amount, "lines": 1})
        if result.meta["duly/outcome"]["status"] != status:
            raise SystemExit(f"The gateway's checks are not on: {result!r:.300}")


async def time_call(client: Any, tool: str, arguments: dict[str, Any]) -> float:
    start_time = time.perf_counter()
    result = await client.call_tool(tool, arguments)
    seconds = time.perf_counter() - start_time
    order = result.structured_content or {}
    if (order.get("order_id"), len(order.get("lines", ()))) != (arguments["order_id"], arguments["lines"]):
        raise SystemExit(f"Wrong result: {result!r:.300}")
    return seconds


def time_two_syncs(path: Path) -> float:
    """Return the lower bound for a durable write: two syncs of an allocated page."""
    durations = []
    with path.open("wb", buffering=0) as file:
        for _ in range(200):
            start_time = time.perf_counter()
            os.pwrite(file.fileno(), os.urandom(4096), 0)
            getattr(os, "fdatasync", os.fsync)(file.fileno())
            durations.append(time.perf_counter() - start_time)
    return 2 * statistics.median(durations)


def main() -> None:
    # Beside the checkout, since /tmp may be in memory, where syncing costs nothing.
    with tempfile.TemporaryDirectory(dir=ROOT, prefix=".bench-") as directory:
        asyncio.run(compare_latencies(Path(directory)))
        print(f"\nTwo syncs of this disk take {time_two_syncs(Path(directory) / 'page') * 1000:.2f} ms")


if __name__ == "__main__":
    {"server": run_server, "proxy": run_proxy}.get(sys.argv[-1], main)()
