"""What to change in a request that a model rejects, where only the error can tell what it accepts.

An adaptation maps a `Target` to a modified one. The request is sent again if that changes it, at most once for each
adaptation. If it then succeeds, the endpoint keeps the adaptation for its later requests.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from duly.models.codecs.base import Target, ToolCatalog, omit_none
from duly.models.errors import ModelError, ProviderError, UnknownModel
from duly.models.types import ModelOptions, Request

ADAPTABLE_STATUSES = (400, 404, 422, 500)
MAX_REMEMBERED_CHECKSUMS = 4096

NO_TOOLS_PATTERN = (
    r"not support (tool|function)s?\b(?!.choice)|support tool use|enable-auto-tool-choice|requires --jinja"
)
NO_FORCED_CALL_PATTERN = r"tool.choice"
TOOLS_WITH_REASONING_PATTERN = r"tools with reasoning.{0,20}not supported"
STRICT_SCHEMA_PATTERN = (
    r"schema is too complex|grammar is too large|too many (strict tools|optional param|parameters with union)"
    r"|(strict|output_config(\.format)?): Extra inputs|not support (strict tools|output format)"
)
INVALID_PAYLOAD_PATTERN = r"bound to a different conversation|invalid.{1,3}signature.{1,6}thinking"
OUTPUT_LIMIT_PATTERN = r"max_tokens: \d+ \S+ (\d{1,9}), which is the maximum"
MAX_TOKENS_FIELD_PATTERN = r"use .{0,2}max_completion_tokens"
UNSUPPORTED_FIELD_PATTERN = r"{field}.{{0,40}}(deprecated|not support|not permitted|cannot both)"
OPTIONAL_FIELDS = ("top_p", "temperature", "cache_control", "eager_input_streaming")
CURRENT_CLAUDE_PATTERN = r"claude-[a-z]+-([5-9]|\d\d)(?!\d)"  # version 5 or later


class Adaptation(msgspec.Struct, frozen=True):
    """A change to a `Target`.

    Attributes:
        name: Identifies it among the adaptations of one request.
        warning: Follows the model's name in the log, if the change affects what the caller asked for.
    """

    name: str
    apply: Callable[[Target], Target]
    warning: str = ""


def find_claude_adaptations(target: Target) -> Iterator[Adaptation]:
    """Yield the adaptations that the model's name implies, which saves the request that would fail."""
    if re.search(CURRENT_CLAUDE_PATTERN, target.model):
        yield Adaptation("payloads", partial(_reject_payloads, []))
        yield from map(_make_omission, omit_none(target.get_sampling_fields()))


def find_adaptations(
    target: Target, request: Request, catalog: ToolCatalog, error: ProviderError
) -> Iterator[Adaptation]:
    """Yield the adaptations that may make `request` acceptable to `target` after `error`, the preferred one first."""
    if error.status not in ADAPTABLE_STATUSES:
        return
    if error.matches_pattern(TOOLS_WITH_REASONING_PATTERN) and target.provider.api == "chat":
        yield USE_RESPONSES_API
    if error.matches_pattern(NO_TOOLS_PATTERN) and request.actions and target.options.get("tool_calling") is None:
        warning = "has no tool calling, so its actions are described in the prompt."
        yield Adaptation("tool_calling", partial(_replace_options, tool_calling=False), warning)
    if error.matches_pattern(NO_FORCED_CALL_PATTERN):
        yield Adaptation("tool_choice", partial(_replace_provider, supports_forced_call=False))
    if error.matches_pattern(STRICT_SCHEMA_PATTERN):
        yield Adaptation("strict", partial(_disable_strict_mode, catalog))
    if error.matches_pattern(INVALID_PAYLOAD_PATTERN):
        payloads = [hash(message.original) for message in request.messages if message.original]
        yield Adaptation("payloads", partial(_reject_payloads, payloads))
    yield from _find_option_adaptations(error)


def _find_option_adaptations(error: ProviderError) -> Iterator[Adaptation]:
    if match := error.search(OUTPUT_LIMIT_PATTERN):
        warning = f"writes at most {match[1]} tokens, so `max_tokens` is lowered to that."
        yield Adaptation("max_tokens", partial(_replace_options, max_tokens=int(match[1])), warning)
    if error.matches_pattern(MAX_TOKENS_FIELD_PATTERN):
        yield Adaptation("max_tokens_field", partial(_replace_provider, max_tokens_field="max_completion_tokens"))
    for field in OPTIONAL_FIELDS:
        if error.matches_pattern(UNSUPPORTED_FIELD_PATTERN.format(field=field)):
            yield _make_omission(field)


def find_replacement(adaptation: Adaptation, error: ProviderError) -> Adaptation | None:
    """Return what to try instead of `adaptation`, if the request that it adapted has failed with `error`."""
    is_unserved = error.status == 501 or error.error_type in (ModelError, UnknownModel)
    return DISABLE_REASONING if adaptation is USE_RESPONSES_API and is_unserved else None


def _make_omission(field: str) -> Adaptation:
    def omit_field(target: Target) -> Target:
        return replace(target, omitted_fields=target.omitted_fields | {field})

    return Adaptation(field, omit_field, f"does not accept `{field}`, so it is not sent.")


def _replace_options(target: Target, **options: Any) -> Target:
    return replace(target, options=cast(ModelOptions, target.options | options))


def _replace_provider(target: Target, **fields: Any) -> Target:
    return replace(target, provider=replace(target.provider, **fields))


def _use_responses_api(target: Target) -> Target:
    target = _replace_provider(target, api="responses")
    return replace(target, origin=target.origin.replace(" chat ", " responses ", 1))


def _disable_strict_mode(catalog: ToolCatalog, target: Target) -> Target:
    return replace(target, complex_catalogs=(*target.complex_catalogs, catalog.checksum)[-MAX_REMEMBERED_CHECKSUMS:])


def _reject_payloads(payloads: list[int], target: Target) -> Target:
    rejected_payloads = tuple(dict.fromkeys((*target.rejected_payloads, *payloads)))[-MAX_REMEMBERED_CHECKSUMS:]
    return replace(target, binds_payloads=True, rejected_payloads=rejected_payloads)


USE_RESPONSES_API = Adaptation("api", _use_responses_api)
DISABLE_REASONING = Adaptation(
    "api",
    partial(replace, tool_reasoning_effort="none"),
    "accepts tools on Chat Completions only without reasoning, and its server did not accept a Responses request, so "
    'requests with tools have reasoning_effort="none".',
)
