"""The model loop and its two interfaces: `extract`, which has only an output, and `Agent`, which also has tools."""

# Lazy, so that a program that only extracts never loads the runtime or the ledger.
lazy from duly.agent.agent import Agent
lazy from duly.agent.citations import Citation
lazy from duly.agent.extraction import Attempt, Extraction, aextract, astream, extract, stream
lazy from duly.agent.quote import Quote
lazy from duly.agent.state import Event, Run, Thought
lazy from duly.agent.worker import LocalWorker

__all__ = [
    "Agent",
    "Attempt",
    "Citation",
    "Event",
    "Extraction",
    "LocalWorker",
    "Quote",
    "Run",
    "Thought",
    "aextract",
    "astream",
    "extract",
    "stream",
]
