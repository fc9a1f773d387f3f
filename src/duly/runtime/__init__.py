"""Layers 3 to 5: rules, authorization and the effect. `execution` holds the path of one call, from top to bottom."""

from duly.runtime.middleware import CallInfo, CallNext, Middleware
from duly.runtime.runtime import Runtime

__all__ = ["CallInfo", "CallNext", "Middleware", "Runtime"]
