"""Outcome counts over time: their cache, and the chart geometry, in percentages so that it fits any viewport."""

import math
import threading
from collections import Counter, defaultdict
from itertools import count
from typing import NamedTuple

from duly.core import Status
from duly.ledger import Transaction, search
from duly.ledger.operations import STATUS_BY_STATE
from duly.ledger.search import StateCounts

HOUR, DAY = 3_600, 86_400
MAX_COMMIT_SECONDS = 30  # assumed bound on the time from a writer's clock reading until its commit is visible
STATUS_ORDER: tuple[Status, ...] = ("success", "accepted", "pending", "unknown", "failure", "rejected")
TICK_COUNT = 4


class Period(NamedTuple):
    """A time range that ends now, divided into buckets that are aligned to UTC."""

    name: str
    seconds: int
    bucket_seconds: int
    buckets_per_label: int
    label_format: str
    title_format: str


PERIODS = frozendict(
    day=Period("24 hours", DAY, HOUR, 6, "%H:%M", "%d %b, %H:%M"),
    week=Period("7 days", 7 * DAY, 6 * HOUR, 4, "%a", "%d %b, %H:%M"),
    month=Period("30 days", 30 * DAY, DAY, 7, "%d %b", "%d %b"),
)


class Histogram(NamedTuple):
    """The counts of the operations created in [`start`, `end`), by the start time of each bucket."""

    start: float
    end: float
    buckets: dict[int, StateCounts]


class _CachedCounts(NamedTuple):
    start: float
    end: float
    counts: StateCounts


class HistogramCache:
    """Exact counts for one tenant and period. A bucket is counted once, and again only after a row in it changes."""

    def __init__(self, tenant: str, period: Period) -> None:
        self._tenant, self._period = tenant, period
        self._buckets: dict[int, _CachedCounts] = {}
        self._validated_at = 0.0
        self._prune_count = 0
        self._lock = threading.Lock()

    def get_histogram(self, transaction: Transaction) -> Histogram:
        """Return the counts for the period that ends at `transaction.now`."""
        now, size = transaction.now, self._period.bucket_seconds
        start, end = now - self._period.seconds, math.nextafter(now, math.inf)
        # `list_late_changes` reports every future change to an older row. Newer rows are counted on each call.
        cacheable_end = now - search.LATE_CHANGE_SECONDS - MAX_COMMIT_SECONDS
        buckets, cached_buckets = {}, {}
        with self._lock:
            self._evict_changed_buckets(transaction)
            for bucket in range(int(start) // size * size, int(now) + 1, size):
                bucket_start, bucket_end = max(bucket, start), min(bucket + size, end)
                split = min(max(cacheable_end, bucket_start), bucket_end)
                buckets[bucket] = counts = self._count_with_cache(transaction, bucket, bucket_start, split)
                cached_buckets[bucket] = _CachedCounts(bucket_start, split, counts)
                if split < bucket_end:
                    buckets[bucket] = counts + search.count_operations(transaction, self._tenant, split, bucket_end)
            self._buckets = cached_buckets
        return Histogram(start, end, buckets)

    def _evict_changed_buckets(self, transaction: Transaction) -> None:
        prune_count, size = search.get_prune_count(transaction), self._period.bucket_seconds
        if prune_count != self._prune_count:
            self._buckets.clear()
        if self._buckets:
            since = self._validated_at - MAX_COMMIT_SECONDS
            for created_at in search.list_late_changes(transaction, self._tenant, since):
                self._buckets.pop(int(created_at) // size * size, None)
        self._validated_at, self._prune_count = transaction.now, prune_count

    def _count_with_cache(self, transaction: Transaction, bucket: int, start: float, end: float) -> StateCounts:
        """Count [`start`, `end`). If the cached range has only moved forward, query the difference."""
        cached = self._buckets.get(bucket)
        if cached is None or not cached.start <= start <= cached.end <= end:
            return search.count_operations(transaction, self._tenant, start, end)
        if (cached.start, cached.end) == (start, end):
            return cached.counts
        added = search.count_operations(transaction, self._tenant, cached.end, end)
        removed = search.count_operations(transaction, self._tenant, cached.start, start)
        return cached.counts + added - removed


class Segment(NamedTuple):
    status: Status
    offset: float
    size: float


class Bar(NamedTuple):
    start: int
    has_label: bool
    counts: Counter[Status]


class Chart:
    """The data of the Outcomes page.

    Args:
        period: The period that `histogram` covers.
        histogram: The counts to draw.
        tool_name: The tool that `bars` and `totals` count, or None for all. `tool_counts` always has every tool.
    """

    def __init__(self, period: Period, histogram: Histogram, tool_name: str | None) -> None:
        self.period, self.start, self.end = period, histogram.start, histogram.end
        self.bars: list[Bar] = []
        self.totals: Counter[Status] = Counter()
        counts_by_tool: dict[str, Counter[Status]] = defaultdict(Counter)
        for start, state_counts in histogram.buckets.items():
            counts: Counter[Status] = Counter()
            for (name, state), row_count in state_counts.items():
                counts_by_tool[name][STATUS_BY_STATE[state]] += row_count
                if tool_name in (None, name):
                    counts[STATUS_BY_STATE[state]] += row_count
            self.bars.append(Bar(start, start // period.bucket_seconds % period.buckets_per_label == 0, counts))
            self.totals.update(counts)
        self.tool_counts = sorted(counts_by_tool.items(), key=lambda item: (-item[1].total(), item[0]))
        max_total = max(bar.counts.total() for bar in self.bars)
        steps = (digit * 10**power for power in count() for digit in (1, 2, 3, 5))
        step = next(step for step in steps if step * TICK_COUNT >= max_total)
        self.axis_max = step * TICK_COUNT
        self.ticks = range(self.axis_max, -1, -step)


def stack_segments(counts: Counter[Status], full_scale: int) -> list[Segment]:
    """Return the segments of a stacked bar, as percentages of `full_scale`."""
    segments, offset = [], 0.0
    for status in STATUS_ORDER:
        if counts[status]:
            size = 100 * counts[status] / full_scale
            segments.append(Segment(status, round(offset, 2), round(size, 2)))
            offset += size
    return segments
