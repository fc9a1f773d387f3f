import json
import random
import re
import time
from collections import Counter
from datetime import datetime

import pytest
from click.testing import CliRunner

from benchmarks.console import generate_operations, insert_operations
from duly.cli.commands.ledger import ops_command
from duly.concurrency import BLOCKING_IO, run_sync
from duly.console import search
from duly.console.statistics import DAY, HOUR, PERIODS, HistogramCache
from duly.ledger.admin import prune_operations
from duly.ledger.operations import STATUS_BY_STATE
from tests.console.harness import propose_refund
from tests.support.payments import APPROVER

STATE_WEIGHTS = dict.fromkeys(STATUS_BY_STATE, 1)


def read_tiles(page):
    """Return the count and the link of each status tile."""
    counts = {
        status: int(count.replace(",", "")) for status, count in re.findall(r"([a-z]+) ([\d,]+) [\d.]+%", page.text)
    }
    return {
        status: (count, next(link for link in page.links if f"status={status}" in link))
        for status, count in counts.items()
    }


@pytest.mark.parametrize("period_key", PERIODS)
def test_each_tile_counts_the_whole_period_and_links_to_exactly_its_rows(
    ledger, open_runtime, sign_in, clock, monkeypatch, period_key
):
    runtime = open_runtime([])  # with the tool, the console would run the approved operations
    monkeypatch.setattr(search, "FIRST_WINDOW_SIZE", 7)
    monkeypatch.setattr(search, "LATER_WINDOW_SIZE", 30)
    period = PERIODS[period_key]
    stored = list(generate_operations(260, STATE_WEIGHTS, days=1.3 * period.seconds / DAY))
    insert_operations(runtime, iter(stored))
    client = sign_in(runtime)
    clock.frozen_at = time.time()

    for tool_name in ("", "ship_order"):
        tiles = read_tiles(client.get_page("/outcomes", period=period_key, tool=tool_name))

        assert len(tiles) == 6
        for status, (count, link) in tiles.items():
            expected = [
                operation.id
                for operation in reversed(stored)
                if (operation.tenant, STATUS_BY_STATE[operation.state]) == ("default", status)
                and operation.created_at >= clock.frozen_at - period.seconds
                and tool_name in ("", operation.action)
            ]
            assert (count, client.list_all_ids(link)) == (len(expected), expected), status


def test_tiles_agree_with_the_ops_command_over_forty_days(runtime, location, sign_in, clock):
    insert_operations(runtime, generate_operations(4_500, days=40))
    output = CliRunner().invoke(ops_command, ["--ledger", str(location), "--tenant", "default", "--json"]).stdout
    records = [json.loads(line) for line in output.splitlines()]
    client, clock.frozen_at = sign_in(runtime), time.time()

    for period_key, period in PERIODS.items():
        start = clock.frozen_at - period.seconds
        recent = [each for each in records if datetime.fromisoformat(each["created_at"]).timestamp() >= start]
        tiles = read_tiles(client.get_page("/outcomes", period=period_key))

        assert {status: count for status, (count, _) in tiles.items() if count} == Counter(
            each["status"] for each in recent
        )
        assert client.list_all_ids(tiles["failure"][1])[::-1] == [
            each["operation_id"] for each in recent if each["status"] == "failure"
        ]


def test_tile_link_excludes_operations_created_after_the_count(runtime, sign_in):
    counted, client = propose_refund(runtime, 5), sign_in(runtime)
    count, link = read_tiles(client.get_page("/outcomes"))["success"]

    propose_refund(runtime, 6, order_id="order_2")

    assert (count, client.list_all_ids(link)) == (1, [counted])


@pytest.mark.parametrize("forget", [False, True])
def test_cached_counts_follow_a_late_review_and_a_prune(ledger, runtime, sign_in, clock, forget):
    pending, client = propose_refund(runtime), sign_in(runtime)
    propose_refund(runtime, 5, order_id="order_2")

    def get_counts():
        clock.ahead += 2 * HOUR
        tiles = read_tiles(client.get_page("/outcomes"))
        assert all(count == len(client.list_all_ids(link)) for count, link in tiles.values())
        return {status: count for status, (count, _) in tiles.items() if count}

    assert get_counts() == {"pending": 1, "success": 1}
    runtime.deny(pending, by=APPROVER)
    assert get_counts() == {"rejected": 1, "success": 1}
    run_sync(prune_operations(BLOCKING_IO, runtime.ledger, 3 * HOUR, forget=forget))
    assert get_counts() == {"rejected": 1}


def test_cached_counts_equal_a_fresh_count_under_random_changes(runtime, clock):
    rng, created_at, states = random.Random(4), {}, {}
    caches = {period: HistogramCache("default", period) for period in PERIODS.values()}
    clock.frozen_at = 1.8e9

    for index in range(300):
        clock.ahead += rng.choice([1, 10, 25, 35, 70, 700, HOUR, DAY / 3])
        if not states or rng.random() < 0.5:
            operation_id = propose_refund(runtime, order_id=f"order_{index}", request=f"r{index}")
            created_at[operation_id], states[operation_id] = clock(), "pending"
        else:
            operation_id = rng.choice(list(states)[-rng.choice([1, 3, 100]) :])
            states[operation_id] = runtime.deny(operation_id, by=APPROVER).status
        period = rng.choice(list(caches))
        histogram = run_sync(runtime.ledger.read(BLOCKING_IO, caches[period].get_histogram))

        expected = {start: Counter() for start in histogram.buckets}
        for operation_id, timestamp in created_at.items():
            if timestamp >= clock() - period.seconds:
                bucket = int(timestamp) // period.bucket_seconds * period.bucket_seconds
                expected[bucket]["refund_order", states[operation_id]] += 1
        assert histogram.buckets == expected
