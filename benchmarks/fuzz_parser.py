"""Fuzzes the parser with atheris: `python -m benchmarks.fuzz_parser CORPUS_DIRECTORY -max_total_time=600`.

It fails on any exception but `Rejected`, on a call that is not plain JSON or does not round-trip, and where a fast path
disagrees with the slow one. An empty corpus directory is seeded with a reply in every format.
"""

import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["duly"]):
    from duly import Rejected
    from duly.actions.parsing import get_visible_text, parse, parse_arguments, parse_prompted_reply, parse_stray_calls
    from duly.actions.parsing.common import ParseError, parse_standard_json
    from duly.actions.parsing.literals import LiteralReader
    from duly.actions.parsing.scanner import ScannedReply
    from duly.core.serialization import format_json

from tests.parsing.samples import SPACE, WRITERS, write_reply

SEED_CALLS = [
    ("store", {"text": 'a "b"\n\\ 好', "ratio": -1.5e-7, "items": [None, True], "record": {"k": [1]}}),
    ("orders", {}),
]


def check_input(data: bytes) -> None:
    text = data.decode(errors="ignore")
    for parser in (get_visible_text, parse_arguments):
        with suppress(Rejected):
            parser(text)
    results = []
    for parser in (parse, parse_prompted_reply, parse_stray_calls):
        with suppress(Rejected):
            results.append(parser(text, SPACE.find_action))
    for calls in filter(None, results):
        assert calls == ScannedReply(text, SPACE.find_action).get_calls()
        for call in calls:
            assert parse_arguments(format_json(call.arguments)) == call.arguments
    try:
        native = parse_standard_json(text)
    except ParseError:
        return
    assert native is None or repr(native) == repr(LiteralReader(text).read_value())


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    if not any(corpus.iterdir()):
        for name in WRITERS:
            (corpus / name).write_text(write_reply(name, SEED_CALLS), encoding="utf-8")
        (corpus / "reasoning").write_text(
            "<think>f(1)</think>\n{action: 'say', /* x */ “args”: {text: 'a',},}", "utf-8"
        )
        (corpus / "single envelope").write_text(
            'So:\n```json\n{"action": "say", "arguments": {"n": 1.5,}}\n```\nOK.', "utf-8"
        )
    atheris.Setup(sys.argv, check_input)
    atheris.Fuzz()
