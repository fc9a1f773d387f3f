"""Checks each write of recorded τ-bench airline conversations (Sierra, MIT) against the messages before it.

A row has `messages` and `expected_actions`. A write is correct if it equals one of the expected actions.
"""

import gzip
import json
from collections import Counter

import duly

IDENTIFIERS_BY_TOOL = {
    "book_reservation": ["user_id", "flights.flight_number", "payment_methods.payment_id"],
    "cancel_reservation": ["reservation_id"],
    "send_certificate": ["user_id"],
    "update_reservation_baggages": ["reservation_id", "payment_id"],
    "update_reservation_flights": ["reservation_id", "flights.flight_number", "payment_id"],
    "update_reservation_passengers": ["reservation_id"],
}


def declare_tool(name, paths):
    properties = {path.partition(".")[0]: {} for path in paths}
    parameters = {"type": "object", "properties": properties, "additionalProperties": True}
    return duly.write(lambda **_: None, schema={"name": name, "parameters": parameters}, grounded=paths)


def iter_writes(row):
    """Yield each write as a proposal, with the messages up to the one that has it."""
    for index, message in enumerate(row["messages"]):
        for call in message.get("tool_calls") or ():
            if (name := call["function"]["name"]) in IDENTIFIERS_BY_TOOL:
                yield duly.Proposal(name, json.loads(call["function"]["arguments"])), row["messages"][: index + 1]


def print_report(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    totals, stopped, details = Counter(), Counter(), []
    with duly.Runtime([declare_tool(*item) for item in IDENTIFIERS_BY_TOOL.items()]) as runtime:
        for row in rows:
            for write, messages in iter_writes(row):
                is_correct = {"name": write.action, "kwargs": write.arguments} in row["expected_actions"]
                totals[is_correct] += 1
                if not (check := runtime.check(write, messages=messages)):
                    stopped[is_correct] += 1
                    label = "correct" if is_correct else "other"
                    details.append(f"- {row['id']}, {write.action} ({label}): {check.errors[0].message}")
    print(f"### {len(rows)} airline conversations\n\n| Writes | Count | Held or rejected |\n| --- | --- | --- |")
    for label, is_correct in (("Correct", True), ("Other", False)):
        print(f"| {label} | {totals[is_correct]} | {stopped[is_correct]} |")
    print("", *details, "", sep="\n")
