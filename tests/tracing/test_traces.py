import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from duly.cli import main


def run_traced_app(output_format, content="false"):
    environment = os.environ | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": content}
    command = [sys.executable, Path(__file__).with_name("traced_app.py"), output_format]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("output_format", ["sync", "async"])
def test_spans_nest_and_say_which_layer_stopped_a_call(output_format):
    seen = json.loads(run_traced_app(output_format).stdout)
    names = {span["context"]["span_id"]: span["name"] for span in seen["spans"]}
    assert {(span["name"], names.get(span["parent_id"])) for span in seen["spans"]} == {
        ("invoke_agent cashier", None),
        ("chat ScriptedModel", "invoke_agent cashier"),
        ("execute_tool charge", "invoke_agent cashier"),
        ("bank call", "execute_tool charge"),
        ("execute_tool unknown_action", None),
        ("execute_tool charge", None),
        ("reconcile charge", None),
    }
    calls = [span["attributes"] for span in seen["spans"] if span["name"] == "execute_tool charge"]
    assert [(each["duly.status"], each.get("duly.layer"), each.get("duly.codes", [None])[0]) for each in calls] == [
        ("success", None, None),
        ("rejected", "schema", "missing_card"),
        ("rejected", "rules", "bad_card"),
        ("unknown", "effect", "tool_error"),
        ("pending", "authorization", "approval_required"),
        ("success", None, None),
    ]
    assert not any("gen_ai.tool.call.arguments" in each for each in calls)
    [examined] = [span["attributes"] for span in seen["spans"] if span["name"] == "reconcile charge"]
    assert examined["duly.status"] == "unknown"
    [scope] = seen["metrics"]["resource_metrics"][0]["scope_metrics"]
    points = {metric["name"]: metric["data"]["data_points"] for metric in scope["metrics"]}
    assert sum(point["value"] for point in points["duly.tool.calls"]) == 7
    assert [point["attributes"]["duly.status"] for point in points["duly.agent.runs"]] == ["unsettled"]
    durations = {name: sum(point["count"] for point in points[name]) for name in points if name.endswith(".duration")}
    assert durations == {
        "gen_ai.execute_tool.duration": 7,
        "gen_ai.client.inference.duration": 5,
        "gen_ai.invoke_agent.duration": 1,
        "duly.reconcile.duration": 1,
    }


def test_token_metrics_have_conventional_names():
    program = """
import duly, json
from duly.models import Message, Reply, Usage
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
reply = Reply(Message("assistant", "Hi."), Usage(100, 30, 60, 10, cache_write_tokens=5))
duly.Agent(duly.testing.ScriptedModel([reply])).run("Hello")
print(reader.get_metrics_data().to_json())
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    [scope] = json.loads(output)["resource_metrics"][0]["scope_metrics"]
    points = {metric["name"]: metric["data"]["data_points"][0] for metric in scope["metrics"]}
    assert {
        name.removeprefix("gen_ai.client.inference."): point.get("value") or point["sum"]
        for name, point in points.items()
        if name.endswith("_tokens")
    } == {
        "usage.input_tokens": 100,
        "usage.output_tokens": 30,
        "usage.cache_read.input_tokens": 60,
        "usage.cache_write.input_tokens": 5,
        "usage.reasoning.output_tokens": 10,
        "operation.input_tokens": 100,
        "operation.output_tokens": 30,
    }


def test_planted_secrets_reach_no_trace_log_line_or_export():
    process = run_traced_app("sync", content="true")
    assert "charged ********" in process.stdout and "RuntimeError" in process.stderr
    output = [process.stdout, process.stderr]
    ids = [json.loads(line)["operation_id"] for line in CliRunner().invoke(main, ["ops", "--json"]).stdout.splitlines()]
    assert len(ids) == 3
    for command in (["ops"], ["export"], ["export", "--format", "csv"], *(["show", each] for each in ids)):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0 and "charge" in result.output
        output.append(result.output)
    assert "PLANTED" not in "".join(output)


def test_nothing_of_opentelemetry_is_loaded_while_it_is_off():
    program = (
        "import sys, duly; duly.Agent(duly.testing.ScriptedModel(['Hi.'])).run('Hello');"
        "print([name for name in sys.modules if name.startswith('opentelemetry')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
