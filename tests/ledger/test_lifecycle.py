from collections import defaultdict
from pathlib import Path
from typing import get_args

from duly.ledger.operations import TRANSITIONS, EventName, Operation, OperationChanges

PAGE = Path(__file__).parents[2] / "docs" / "guarantees.md"


def render_diagram():
    arrows = defaultdict(list)
    for event, transitions in TRANSITIONS.items():
        for before, after in transitions.items():
            arrows["[*]" if before == "new" else before, after].append(event)
    lines = [f"    {before} --> {after}: {', '.join(events)}" for (before, after), events in arrows.items()]
    return "\n".join(["stateDiagram-v2", *lines])


def test_the_diagram_in_the_docs_matches_the_transition_table():
    documented = PAGE.read_text("utf-8").partition("```mermaid\n")[2].partition("\n```")[0]
    assert documented == render_diagram(), f"Put this in {PAGE.name}:\n{render_diagram()}"


def test_the_types_of_a_transition_match_the_table_and_the_record():
    assert set(get_args(EventName.__value__)) == TRANSITIONS.keys()
    assert OperationChanges.__annotations__.items() <= Operation.__annotations__.items()
