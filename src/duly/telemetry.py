"""Spans and metrics by OpenTelemetry's GenAI conventions. An exception is recorded by its type, never its message."""

import os
import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from functools import cache
from typing import Any

lazy from opentelemetry import metrics, trace

# The histogram buckets that the conventions recommend, in seconds and in tokens.
DURATION_BUCKETS = [0.01 * 2**power for power in range(14)]
AGENT_DURATION_BUCKETS = [0.1 * 2**power for power in range(13)]
TOKEN_BUCKETS = [4**power for power in range(14)]

# The duration histogram of each operation, and its buckets.
DURATION_METRICS = frozendict(
    chat=("gen_ai.client.inference.duration", DURATION_BUCKETS),
    invoke_agent=("gen_ai.invoke_agent.duration", AGENT_DURATION_BUCKETS),
    execute_tool=("gen_ai.execute_tool.duration", DURATION_BUCKETS),
    reconcile=("duly.reconcile.duration", DURATION_BUCKETS),
)
TOKEN_TOTALS = ("input_tokens", "output_tokens")
TOKEN_SUBSETS = ("cache_read.input_tokens", "cache_write.input_tokens", "reasoning.output_tokens")


class Span:
    """`labels` go on the span and on its metrics, so they have low cardinality. `set` adds to the span alone."""

    def __init__(self, span: trace.Span, labels: dict[str, str]) -> None:
        self._span = span
        self.labels = labels

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._span.set_attributes({key: value for key, value in attributes.items() if value not in (None, "", [])})

    def make_current(self) -> AbstractContextManager[object]:
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    async def trace_stream[T](self, stream: AsyncGenerator[T], on_item: Callable[[T], None]) -> AsyncGenerator[T]:
        """Yield from `stream`. This is the current span while the stream runs, and not while its consumer does."""
        async with aclosing(stream):
            while True:
                try:
                    with self.make_current():
                        item = await anext(stream)
                except StopAsyncIteration:
                    return
                on_item(item)
                yield item


class Recorder:
    """duly's tracer and metric instruments."""

    def __init__(self) -> None:
        self._tracer, meter = trace.get_tracer("duly"), metrics.get_meter("duly")
        self._durations = {
            operation: meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=buckets)
            for operation, (name, buckets) in DURATION_METRICS.items()
        }
        self._token_counters = {
            name: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for name in (*TOKEN_TOTALS, *TOKEN_SUBSETS)
        }
        self._token_histograms = {
            name: meter.create_histogram(
                f"gen_ai.client.inference.operation.{name}",
                "{token}",
                explicit_bucket_boundaries_advisory=TOKEN_BUCKETS,
            )
            for name in TOKEN_TOTALS
        }
        self._counters = {
            "execute_tool": meter.create_counter("duly.tool.calls", "{call}", "Tool calls, by status and layer."),
            "invoke_agent": meter.create_counter("duly.agent.runs", "{run}", "Agent runs, by status."),
        }

    @property
    def captures_content(self) -> bool:
        return os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").lower() == "true"

    def record_tokens(self, token_counts: dict[str, int], labels: dict[str, str]) -> None:
        """Record one model call's `token_counts`, keyed by the conventions' names. A count of 0 was not reported."""
        for name, count in token_counts.items():
            if count > 0:
                self._token_counters[name].add(count, labels | {"gen_ai.token.modality": "unknown"})
                if histogram := self._token_histograms.get(name):
                    histogram.record(count, labels)

    @contextmanager
    def start_span(self, operation: str, subject: str, labels: dict[str, str]) -> Iterator[Span]:
        labels = {"gen_ai.operation.name": operation, **labels}
        kind = trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(f"{operation} {subject}", kind=kind, attributes=labels)
        started_at = time.monotonic()
        try:
            yield Span(span, labels)
        except GeneratorExit:  # a consumer that closes its stream early is not an error
            raise
        except BaseException as error:
            labels["error.type"] = type(error).__name__
            raise
        finally:
            span.set_attributes(labels)
            if "error.type" in labels:
                span.set_status(trace.StatusCode.ERROR)
            span.end()
            self._durations[operation].record(time.monotonic() - started_at, labels)
            if counter := self._counters.get(operation):
                counter.add(1, labels)


_create_recorder = cache(Recorder)


def get_recorder() -> Recorder | None:
    """Return None until the application has imported OpenTelemetry's SDK, without which nothing is exported."""
    return _create_recorder() if "opentelemetry.sdk" in sys.modules else None
