"""A runtime's tools for other frameworks. Each adapter imports its framework, so it is loaded on first use."""

from importlib import import_module
from types import ModuleType

__all__ = ["langchain", "openai_agents", "pydantic_ai"]

# For each adapter: the package that it imports, and the distribution that installs it.
_REQUIREMENTS = frozendict(
    langchain=("langchain_core", "langchain"),
    openai_agents=("agents", "openai-agents"),
    pydantic_ai=("pydantic_ai", "pydantic-ai"),
)


def __getattr__(name: str) -> ModuleType:
    """Import an adapter. Unlike `lazy import`, this can name the distribution that is missing."""
    if name not in _REQUIREMENTS:
        raise AttributeError(f"There is no adapter {name!r}. The adapters are {', '.join(_REQUIREMENTS)}.")
    package, distribution = _REQUIREMENTS[name]
    try:
        return import_module(f"duly.adapters.{name}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == package:
            error.add_note(f"duly.adapters.{name} needs its framework. Run: pip install {distribution}")
        raise
