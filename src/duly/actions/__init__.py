"""Layers 1 and 2: the actions that a model may take, and the reading and validation of its calls."""

from duly.actions.output import OutputAction
from duly.actions.space import ActionSpace
from duly.actions.types import Action, Parameter, SchemaAction, TypedAction

__all__ = ["Action", "ActionSpace", "OutputAction", "Parameter", "SchemaAction", "TypedAction"]
