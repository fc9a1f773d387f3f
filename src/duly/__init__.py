"""A model proposes; duly decides whether the proposal may run, runs it once, and proves what happened."""

# Every import is lazy, so that a program loads only the packages that it uses.
lazy from duly import adapters as adapters
lazy from duly import agui as agui
lazy from duly import mcp as mcp
lazy from duly import temporal as temporal
lazy from duly import testing as testing
lazy from duly.actions import ActionSpace
lazy from duly.agent import Agent, Citation, Event, LocalWorker, Quote, Run, aextract, astream, extract, stream
lazy from duly.core import Accepted, Decision, Fail, Outcome, Principal, Problem, Proposal, Refuse, Rejected
lazy from duly.documents import Document, DocumentError
lazy from duly.ledger import LedgerError
lazy from duly.models import Media, Message, Model, ModelError
lazy from duly.runtime import Runtime
lazy from duly.tools import Approval, Context, Limit, Tool, read, write

__all__ = [
    "Accepted",
    "ActionSpace",
    "Agent",
    "Approval",
    "Citation",
    "Context",
    "Decision",
    "Document",
    "DocumentError",
    "Event",
    "Fail",
    "LedgerError",
    "Limit",
    "LocalWorker",
    "Media",
    "Message",
    "Model",
    "ModelError",
    "Outcome",
    "Principal",
    "Problem",
    "Proposal",
    "Quote",
    "Refuse",
    "Rejected",
    "Run",
    "Runtime",
    "Tool",
    "aextract",
    "astream",
    "extract",
    "read",
    "stream",
    "write",
]
