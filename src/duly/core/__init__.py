"""The value types, exceptions and JSON serialization that every layer shares."""

from duly.core.errors import Doubt, Fail, Layer, Problem, Refuse, Rejected
from duly.core.types import ANONYMOUS, TAKEN_STATUSES, Accepted, Check, Decision, Outcome, Principal, Proposal, Status

__all__ = [
    "ANONYMOUS",
    "TAKEN_STATUSES",
    "Accepted",
    "Check",
    "Decision",
    "Doubt",
    "Fail",
    "Layer",
    "Outcome",
    "Principal",
    "Problem",
    "Proposal",
    "Refuse",
    "Rejected",
    "Status",
]
