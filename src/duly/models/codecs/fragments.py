"""Assembly of tool calls from the fragments of a Chat Completions stream.

In the specification, `index` alone identifies a call, and its `arguments` are the concatenation of its fragments.
`CallAssembler` applies that rule. Some servers omit `index` or reuse it, change the `id`, split the `name`, or restart
the arguments. Only a stream for which the rule fails is passed to `StreamRepairer`, which accepts a fragment only if
exactly one call can take it.
"""

from itertools import pairwise
from typing import Any

import msgspec

from duly.models.codecs.base import MAX_CALLS, CallBuilder, ReplyBuilder, ToolCatalog, encode_payload, is_json_object
from duly.models.errors import log_warning

EMPTY_OBJECT = "{}"


class Fragment(msgspec.Struct, gc=False):
    """One element of a delta's `tool_calls`. An absent string field is empty."""

    index: int | None
    id: str
    name: str
    arguments: str
    extra_content: Any = None


class AmbiguousStreamError(Exception):
    """The fragments of a stream have more than one interpretation."""


class CallAssembler:
    """Groups fragments by `index` and emits their deltas, until a fragment contradicts the call at its index."""

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.fragments: list[Fragment] = []
        self.calls_by_index: dict[int | None, CallBuilder] = {}
        self.is_consistent = True

    def add_fragment(self, fragment: Fragment) -> int:
        """Record `fragment` and return the size of its content."""
        size = len(fragment.id) + len(fragment.name) + len(fragment.arguments)
        if fragment.extra_content:
            size += len(encode_payload(fragment.extra_content))
        if size:
            self.fragments.append(fragment)
            if self.is_consistent:
                self._extend_call(fragment)
        return size

    def _extend_call(self, fragment: Fragment) -> None:
        call = self.calls_by_index.get(fragment.index)
        if call is None:
            call = self.calls_by_index[fragment.index] = self.builder.open_call("", "")
        if fragment.id or fragment.name:
            call.id, call.name = call.id or fragment.id, call.name or fragment.name
            self.is_consistent = fragment.id in ("", call.id) and fragment.name in ("", call.name)
        if not self.is_consistent or ("{" in fragment.arguments and _follows_complete_object(call, fragment.arguments)):
            self.is_consistent = False
            return
        if fragment.arguments:
            call.chunks.append(fragment.arguments)
        if fragment.extra_content:
            call.extra_fields["extra_content"] = fragment.extra_content
        if call.name and (call.emitted_count > 1 or not _may_be_replaced(call.chunks)):
            self.builder.emit_arguments(call)

    def finish_calls(self) -> str | None:
        """Store the final calls in the builder. If the stream is ambiguous, store none and return the reason."""
        builder = self.builder
        if self.is_consistent and all(call.name and _has_valid_arguments(call) for call in builder.calls):
            if None not in self.calls_by_index:
                builder.calls = [call for _, call in sorted(self.calls_by_index.items())]
        else:
            try:
                builder.calls = self._repair_calls()
            except AmbiguousStreamError as error:
                log_warning(f"Discarding the tool calls of an ambiguous stream: {error}")
                builder.calls = []
                return str(error)
        for call in builder.calls:
            builder.needs_payload |= bool(call.extra_fields)
            builder.emit_arguments(call)
        return None

    def _repair_calls(self) -> list[CallBuilder]:
        calls = StreamRepairer(self.builder.catalog, self.fragments).build_calls()
        for call, original in zip(calls, self.builder.calls, strict=False):
            emitted = "".join(original.chunks[: original.emitted_count])
            if emitted:  # emit only the remainder, and nothing if the emitted text is no longer a prefix
                is_prefix = call.arguments.startswith(emitted)
                call.chunks = [emitted, call.arguments[len(emitted) :]] if is_prefix else call.chunks
                call.emitted_count = 1 if is_prefix and call.chunks[1] else len(call.chunks)
        return calls


class StreamRepairer:
    """Assigns the fragments of a complete, nonconforming stream to calls."""

    def __init__(self, catalog: ToolCatalog, fragments: list[Fragment]) -> None:
        self.catalog, self.fragments = catalog, fragments
        self.named_indexes = {fragment.index for fragment in fragments if fragment.name}
        self.names_by_id = {fragment.id: fragment.name for fragment in reversed(fragments) if fragment.name}
        self.calls: list[CallBuilder] = []
        self.calls_by_index: dict[int | None, list[CallBuilder]] = {None: []}  # None: every call
        self.calls_by_id: dict[str, list[CallBuilder]] = {}
        self.header_call: CallBuilder | None = None  # set if the previous fragment had a name and no arguments
        self.reuses_indexes = False
        self.changes_ids = False

    def build_calls(self) -> list[CallBuilder]:
        """Return the calls in order of appearance, or raise `AmbiguousStreamError`."""
        for fragment in self.fragments:
            if fragment.id or fragment.name or fragment.arguments:
                self._add_fragment(fragment)
            elif fragment.extra_content and (candidates := self._get_candidates(fragment)):
                candidates[-1].extra_fields["extra_content"] = fragment.extra_content
        for call in self.calls:
            if not call.name:
                raise AmbiguousStreamError(f"call {call.index} has no name")
            is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(call.chunks))
            if is_cumulative and not is_json_object(call.arguments):  # each fragment held all the arguments so far
                del call.chunks[:-1]
        return self.calls

    def _add_fragment(self, fragment: Fragment) -> None:
        has_new_id = bool(fragment.id) and fragment.id not in self.calls_by_id
        if has_new_id and not fragment.name:
            fragment.name = self.names_by_id.get(fragment.id, "")
        call = None
        if candidates := self._get_candidates(fragment):
            # A header refers to the most recent call, which it either repeats or follows.
            is_header = not fragment.arguments or (has_new_id and fragment.name and not self.changes_ids)
            call = candidates[-1] if is_header else self._select_call(candidates, fragment)
        name = fragment.name or (call.name if call and call is self.header_call else "")
        if call is None or self._starts_new_call(call, fragment, name, has_new_id):
            call = self._open_call(fragment, name)
        elif fragment.name:
            call.name = _merge_names(call.name, fragment.name)
        call.id = call.id or fragment.id
        self.changes_ids |= fragment.id not in ("", call.id)
        if fragment.id:
            self.calls_by_id.setdefault(fragment.id, [call])
        self.header_call = call if fragment.name and not fragment.arguments else None
        if fragment.arguments:
            _append_arguments(call, fragment.arguments)
        if fragment.extra_content:
            call.extra_fields["extra_content"] = fragment.extra_content

    def _open_call(self, fragment: Fragment, name: str) -> CallBuilder:
        if len(self.calls) >= MAX_CALLS:
            raise AmbiguousStreamError(f"a reply may have at most {MAX_CALLS} tool calls")
        call = CallBuilder(len(self.calls), fragment.id, name, "", {})
        self.calls.append(call)
        self.reuses_indexes |= fragment.index is not None and fragment.index in self.calls_by_index
        for index in {fragment.index, None}:
            self.calls_by_index.setdefault(index, []).append(call)
        if fragment.id:
            self.calls_by_id.setdefault(fragment.id, []).append(call)
        return call

    def _get_candidates(self, fragment: Fragment) -> list[CallBuilder]:
        """Return the calls that are compatible with the fragment's `index` and `id`."""
        with_index, with_id = self.calls_by_index.get(fragment.index), self.calls_by_id.get(fragment.id)
        if with_index is None:
            # A new index starts a call, unless the server uses it as a fragment counter or increments it late.
            is_named_later = fragment.index in self.named_indexes and not self.reuses_indexes
            return [] if fragment.name or is_named_later else with_id or self.calls_by_index[None]
        if with_id is None or fragment.index is None:
            return with_id or with_index
        if common := [call for call in with_id if call in with_index]:
            return common
        if not with_index[-1].id:
            return with_index
        if self.reuses_indexes:
            return with_id
        raise AmbiguousStreamError(f"index={fragment.index} and id={fragment.id!r:.80} identify different calls")

    def _select_call(self, candidates: list[CallBuilder], fragment: Fragment) -> CallBuilder:
        """Return the only candidate that can take the fragment's arguments, or the last one if none can."""
        if len(candidates) == 1:
            return candidates[0]
        # Removing finished calls in place keeps the assembly of many calls linear.
        candidates[:-1] = [call for call in candidates[:-1] if not self._is_finished(call)]
        matching = [call for call in candidates if fragment.name in ("", call.name)]
        if not _starts_object(fragment.arguments):
            matching = [call for call in matching if call.chunks] or matching
        unfinished = [call for call in matching if not _is_complete(call)] or [
            call for call in matching if not self._is_finished(call)
        ]
        if len(unfinished) > 1:
            raise AmbiguousStreamError(f"a fragment with index={fragment.index} fits {len(unfinished)} calls")
        return (unfinished or candidates)[-1]

    def _is_finished(self, call: CallBuilder) -> bool:
        """Whether `call` expects no more arguments. An empty object may be a placeholder."""
        if call.chunks not in ([], [EMPTY_OBJECT]):
            return _is_complete(call)
        entry = self.catalog.entries.get(call.name)
        return entry is not None and not entry[0].fields and entry[0].schema.get("additionalProperties") is False

    def _starts_new_call(self, call: CallBuilder, fragment: Fragment, name: str, has_new_id: bool) -> bool:
        arguments = fragment.arguments
        has_other_id = has_new_id and bool(call.id) and not self.changes_ids
        if not name or not call.name:
            return has_other_id and _follows_complete_object(call, arguments)
        if name != call.name:
            merged = _merge_names(call.name, name)
            is_partial_name = any(known.startswith(merged) for known in self.catalog.entries)
            return has_other_id or bool(call.chunks) or not is_partial_name
        if has_other_id:
            return not arguments or (_starts_object(arguments) and bool(call.chunks))
        if not _follows_complete_object(call, arguments) or arguments == EMPTY_OBJECT:
            return False
        if _repeats_arguments(call, arguments):
            if call.id:
                return False
            raise AmbiguousStreamError(f"call {call.index} has no id and is either restated or made twice")
        if fragment.id == call.id != "" and arguments.startswith(call.arguments.rstrip('"]} \n')):
            raise AmbiguousStreamError(f"call {call.index} is either extended or followed by one with the same id")
        return True


def _follows_complete_object(call: CallBuilder, arguments: str) -> bool:
    return _starts_object(arguments) and call.chunks != [EMPTY_OBJECT] and _is_complete(call)


def _append_arguments(call: CallBuilder, arguments: str) -> None:
    """Append `arguments`, unless they replace a placeholder or repeat a complete object."""
    if call.chunks == [EMPTY_OBJECT] and _starts_object(arguments):
        call.chunks[0] = arguments
    elif not (_follows_complete_object(call, arguments) and _repeats_arguments(call, arguments)):
        call.chunks.append(arguments)


def _repeats_arguments(call: CallBuilder, arguments: str) -> bool:
    return arguments == EMPTY_OBJECT or (is_json_object(arguments) and _minify(arguments) == _minify(call.arguments))


def _minify(text: str) -> str:
    return msgspec.json.format(text, indent=-1)


def _may_be_replaced(chunks: list[str]) -> bool:
    """Whether `chunks` look like a placeholder or like cumulative arguments, whose deltas are withheld."""
    return chunks[:1] == [EMPTY_OBJECT] or (len(chunks) > 1 and chunks[1].startswith(chunks[0]))


def _merge_names(prefix: str, name: str) -> str:
    return name if name.startswith(prefix) else prefix + name


def _starts_object(text: str) -> bool:
    return text.lstrip().startswith("{")


def _has_valid_arguments(call: CallBuilder) -> bool:
    return not call.chunks or is_json_object(call.arguments)


def _is_complete(call: CallBuilder) -> bool:
    """Whether the arguments are a JSON object. The last character is tested first, to avoid most of the parsing."""
    return bool(call.chunks) and call.chunks[-1].rstrip()[-1:] in "}" and is_json_object(call.arguments)
