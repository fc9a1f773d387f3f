"""Helpers for testing programs that use duly."""

from duly.testing.scripted import ScriptedModel
lazy from duly.testing.fault_injection import (
    crash_test,
)  # it loads the runtime, which a test of `extract` does not need

__all__ = ["ScriptedModel", "crash_test"]
