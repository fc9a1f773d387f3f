"""Runs an agent with secrets planted in it, and prints all that OpenTelemetry and the log were given.

It is a program of its own, since a process can set its providers only once.
"""

import asyncio
import json
import sys

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import duly
from duly.testing import ScriptedModel

spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))


@duly.write(sensitive="card", resource="card:{card}", timeout=10)
def charge(card: str, note: str, ctx: duly.Context) -> dict:
    with trace.get_tracer("bank").start_as_current_span("bank call"):
        pass
    if note == "explode":
        raise RuntimeError(f"PLANTED-exception with {ctx.deps['key']} and {card}")
    return {"receipt": f"charged {card}"}


@charge.rule
def known(card: str, note: str):
    if note == "refuse":
        raise duly.Refuse("bad_card", f"{card} is not known.")
    return {"checked": card}


charge.approval(lambda note: note == "wait")

calls = [
    {"action": "charge", "arguments": {"card": "PLANTED-card", "note": note}}
    for note in ("plain", "refuse", "wait", "explode")
]
invalid_calls = [{"action": "PLANTED-name"}, {"action": "charge", "arguments": {"kard": "PLANTED-card"}}]
runtime = duly.Runtime([charge], deps={"key": "PLANTED-key"})
agent = duly.Agent(
    ScriptedModel([calls[0], invalid_calls[1], calls[1], calls[3], "Done."]), name="cashier", runtime=runtime
)
prompt = "Charge PLANTED-card."
asyncio.run(agent.arun(prompt)) if sys.argv[1] == "async" else agent.run(prompt)
runtime.execute(invalid_calls[0], request="r2")
calls[2]["arguments"]["card"] += "2"
runtime.approve(runtime.execute(calls[2], request="r2").operation_id, by=duly.Principal("boss", scopes="approve"))
runtime.reconcile()
seen = [json.loads(span.to_json()) for span in spans.get_finished_spans()]
print(json.dumps({"spans": seen, "metrics": json.loads(reader.get_metrics_data().to_json())}))
