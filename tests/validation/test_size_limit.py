"""The limit on the size of a call's arguments."""

import json
from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel

import duly
from duly.actions.validation import MAX_SIZE, VALUE_SIZE

LONG_TEXT = "x" * (MAX_SIZE + 1)
OPEN_TOOL = {"name": "store", "parameters": {"type": "object"}}


class Document(BaseModel):
    pages: list[str]


@dataclass
class Attachment:
    content: bytes


def build_shared_tree(depth):
    """Return a value that is small in memory and has 2**depth leaves as JSON."""
    return [build_shared_tree(depth - 1)] * 2 if depth else "x" * 1000


OVERSIZED = {
    "string": lambda: LONG_TEXT,
    "non-ASCII string": lambda: "é" * MAX_SIZE,
    "key": lambda: {LONG_TEXT: 1},
    "many strings": lambda: ["x" * 1000] * 20_000,
    "many numbers": lambda: [0.5] * (MAX_SIZE // VALUE_SIZE),
    "long integers": lambda: [10**200] * 100_000,
    "shared references": lambda: build_shared_tree(100),
    "bytes": LONG_TEXT.encode,
    "model": lambda: Document(pages=[LONG_TEXT]),
    "dataclass": lambda: Attachment(LONG_TEXT.encode()),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_oversized_argument_never_reaches_the_tool(case, tmp_path):
    received = []

    @duly.write
    def store(value: Any) -> None:
        received.append(value)

    arguments = {"value": OVERSIZED[case]()}
    with duly.Runtime([store], ledger=tmp_path / "duly.db") as runtime:
        for call in (duly.Proposal("store", arguments), {"action": "store", "arguments": arguments}):
            outcome = runtime.execute(call, request="r1")
            assert (outcome.status, outcome.errors[0].code) == ("rejected", "too_large")
    assert len(received) == 0


def test_arguments_are_accepted_up_to_the_limit():
    space, text = duly.ActionSpace([OPEN_TOOL]), "x" * (MAX_SIZE - VALUE_SIZE - len("a"))
    assert len(space.validate(duly.Proposal("store", {"a": text})).arguments["a"]) == len(text)
    with pytest.raises(duly.Rejected, match="too_large"):
        space.validate(duly.Proposal("store", {"a": text + "x"}))


@pytest.mark.parametrize("case", ["string", "many numbers"])
def test_text_has_the_same_limit(case):
    reply = json.dumps({"action": "store", "arguments": {"value": OVERSIZED[case]()}})
    with pytest.raises(duly.Rejected, match="too_large"):
        duly.ActionSpace([OPEN_TOOL]).decide(reply)
