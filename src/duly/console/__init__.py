"""The web console: an inbox of writes that await review, and a searchable view of the ledger."""

from duly.console.app import Console

__all__ = ["Console"]
