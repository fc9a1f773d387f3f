"""Clients for language models. Every model implements `Responder.respond`."""

from duly.core.media import Media
from duly.models.errors import (
    BadKey,
    ContextTooLong,
    ModelError,
    NotConfigured,
    QuotaExhausted,
    Refusal,
    Unavailable,
    UnknownModel,
)
from duly.models.model import Model, ModelSpec, resolve_model, resolve_traced_model
from duly.models.types import NO_USAGE, Call, Delta, Finish, Message, Reply, Request, Responder, Usage, generate_call_id

__all__ = [
    "NO_USAGE",
    "BadKey",
    "Call",
    "ContextTooLong",
    "Delta",
    "Finish",
    "Media",
    "Message",
    "Model",
    "ModelError",
    "ModelSpec",
    "NotConfigured",
    "QuotaExhausted",
    "Refusal",
    "Reply",
    "Request",
    "Responder",
    "Unavailable",
    "UnknownModel",
    "Usage",
    "generate_call_id",
    "resolve_model",
    "resolve_traced_model",
]
