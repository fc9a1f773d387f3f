"""Translates schemas to what each provider accepts, strict where that keeps the meaning, and maps replies back."""

from duly.actions.dialects.definitions import DIALECTS, Dialect
from duly.actions.dialects.translation import Translation, translate, translate_all

__all__ = ["DIALECTS", "Dialect", "Translation", "translate", "translate_all"]
