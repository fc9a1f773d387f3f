"""Declaring tools: `@read`, `@write`, their options and their hooks."""

from duly.tools.options import Approval, Limit, Options, ReadOptions, WriteOptions
from duly.tools.signatures import Context
from duly.tools.tool import Tool, read, write

__all__ = ["Approval", "Context", "Limit", "Options", "ReadOptions", "Tool", "WriteOptions", "read", "write"]
