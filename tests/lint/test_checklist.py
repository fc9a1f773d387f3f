"""The checks of `duly lint`."""

import inspect
import json
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field

import duly
from duly.cli import main
from duly.demo.tools import TOOLS
from duly.tools.lint import CHECKLIST, lint_tools

COMPLETE_OPTIONS = {"scopes": "pay", "resource": "bank", "timeout": 5, "dedupes": 60, "limits": duly.Limit(5)}


class Line(BaseModel):
    unitPrice: float = Field(gt=0)
    phone: str


def make_tool(parameters=None, name="pay_invoice", doc="Pay it. Not for refunds.", returns=None, **options):
    def function(**_): ...

    signature_parameters = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, annotation=hint)
        for key, hint in (parameters or {}).items()
    ]
    function.__signature__ = inspect.Signature(signature_parameters, return_annotation=returns)
    function.__name__, function.__doc__ = name, doc
    return duly.write(function, **COMPLETE_OPTIONS | options)


TOOLS_BY_VIOLATION = {
    "vague_name": [make_tool(name="doIt")],
    "no_description": [make_tool(doc=None)],
    "no_exclusions": [make_tool(doc="Pay it.")],
    "untyped_parameter": [make_tool({"note": object})],
    "unbounded_parameter": [make_tool({"seats": int | None})],
    "open_choice": [make_tool({"currency": str})],
    "raw_command": [make_tool({"sql": str})],
    "float_money": [make_tool({"lines": list[Line]}, sensitive="lines")],
    "unstructured_result": [make_tool(returns=str)],
    "no_scopes": [make_tool(scopes=())],
    "identity_argument": [make_tool({"user_id": str})],
    "unguarded_risk": [make_tool(limits=())],
    "no_preview": [make_tool(confirm=True)],
    "secret_parameter": [make_tool({"apiKey": str})],
    "ungrounded_destination": [make_tool({"recipient": str})],
    "no_resource": [make_tool(resource=None)],
    "no_timeout": [make_tool(timeout=None)],
    "no_verify": [make_tool(dedupes=None)],
    "no_compensation": [make_tool(), make_tool(name="send_receipt", after="pay_invoice")],
    "unmarked_personal_data": [make_tool({"lines": list[Line]}, waive="float_money:lines")],
}


@pytest.mark.parametrize("code", CHECKLIST)
def test_each_violation_gives_only_its_own_finding(code):
    assert [finding.code for finding in lint_tools(TOOLS_BY_VIOLATION[code])] == [code]


def test_complete_declarations_have_no_findings():
    amount = Annotated[Decimal, Field(gt=0)]
    complete_tool = make_tool(
        {"amount": amount, "currency": Literal["CNY"], "invoice_id": int, "page_token": str, "email": str},
        sensitive="email",
    )
    assert lint_tools([complete_tool, *TOOLS]) == []


def test_waiver_covers_only_its_code_and_unknown_waiver_is_reported():
    findings = lint_tools([make_tool({"sql": str, "cmd": str}, timeout=None, waive=["raw_command:sql", "no_timout"])])
    reported = [(finding.code, finding.argument) for finding in findings]
    assert reported == [("no_timeout", None), ("raw_command", "cmd"), ("unknown_waiver", None)]


failing_app, passing_app = duly.Runtime(TOOLS_BY_VIOLATION["no_timeout"]), duly.Runtime([make_tool()])


def test_lint_command_prints_json_and_sets_the_exit_code():
    result = CliRunner().invoke(main, ["lint", "--app", f"{__name__}:failing_app", "--json"])
    assert (result.exit_code, json.loads(result.output)["fix"]) == (1, "Declare `timeout`.")
    assert CliRunner().invoke(main, ["lint", "--app", f"{__name__}:passing_app"]).exit_code == 0
