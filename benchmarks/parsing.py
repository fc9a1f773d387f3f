"""Parser speed on standard JSON, lenient JSON and worst-case repeated input: `python -m benchmarks.parsing`"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field

import duly

REPEATED_OPENERS = [
    *("[", "{", '{"a":', "f(", "x f(", "f(a=", "x f(a=1) ", "`", "``` ", "<tool_call>", "<tool_call>x", "<think>"),
    *("</think>", "<function=f>", "<function=f><parameter=a>", "[TOOL_CALLS]", "Action: f\n", "{/*}", "[#]", "['a]"),
    *("{“", '{"a": x} ', "a", " ", "\n", "*", "word ", "<|channel|>x ", "\\_"),
    *("]<]minimax[>[<invoke name=", '<function name="f"><param name="a"><![CDATA[', "<|open|>call tool=", "<|think_"),
]


class Line(BaseModel):
    sku: str
    quantity: int = Field(gt=0)
    price: float
    tags: list[str]


class Order(BaseModel):
    customer: str = Field(pattern=r"^c_\d+$")
    currency: Literal["CNY", "USD"]
    note: str
    lines: list[Line]


def place_order(
    customer: str = Field(pattern=r"^c_\d+$"),
    currency: Literal["CNY", "USD"] = "USD",
    note: str = "",
    lines: list[Line] = Field(),  # noqa: B008
) -> None:
    """Place an order."""


def make_order_call(lines: int, note: str = "Leave it at the door.") -> dict[str, Any]:
    items = [{"sku": f"S-{n}", "quantity": n + 1, "price": n + 0.99, "tags": ["new", "易碎"]} for n in range(lines)]
    return {"action": "place_order", "arguments": {"customer": "c_7", "currency": "USD", "note": note, "lines": items}}


def measure_cpu_seconds(*functions: Callable[[], object], rounds: int = 7) -> list[float]:
    """Return each function's minimum CPU seconds per call, over `rounds` interleaved rounds."""
    min_seconds = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            calls, started = 0, time.process_time()
            while (elapsed := time.process_time() - started) < 0.03:
                for _ in range(batch := calls or 1):
                    function()
                calls += batch
            min_seconds[index] = min(min_seconds[index], elapsed / calls)
    return min_seconds


def parse_baseline(text: str) -> Order:
    return Order.model_validate(json.loads(text)["arguments"])


def measure_standard_json(space: duly.ActionSpace) -> None:
    print(
        f"{'Standard JSON':24}{'baseline, µs':>14}{'parse':>9}{'decide':>9}   as multiples of json.loads plus pydantic"
    )
    calls = {
        "small": make_order_call(0),
        "3 lines": make_order_call(3),
        "5,000 lines": make_order_call(5000),
        "1 MB string": make_order_call(0, 'He said "10 of them".\n' * 45_000),
    }
    for name, call in calls.items():
        text = json.dumps(call, ensure_ascii=False)
        assert space.decide(text)[0].arguments == dict(parse_baseline(text))
        baseline, parse, decide = measure_cpu_seconds(
            *(partial(read, text) for read in (parse_baseline, space.parse, space.decide))
        )
        print(f"  {name:22}{baseline * 1e6:14,.1f}{parse / baseline:8.1f}×{decide / baseline:8.1f}×")


def measure_lenient_json(space: duly.ActionSpace) -> None:
    import json_repair

    print(f"\n{'Lenient text':24}{'duly, µs':>14}{'json_repair':>14}")
    for lines in (0, 3, 500):
        call = make_order_call(lines)
        texts = {
            "single quotes": repr(call),
            "trailing comma": json.dumps(call)[:-1] + ",}",
            "prose and fence": f"Here it is:\n```json\n{json.dumps(call, indent=2)}\n```",
        }
        for name, text in texts.items():
            assert space.parse(text)[0].arguments == json_repair.loads(text)["arguments"] == call["arguments"]
            duly_seconds, json_repair_seconds = measure_cpu_seconds(
                partial(space.parse, text), partial(json_repair.loads, text)
            )
            print(f"  {f'{name}, {lines}':22}{duly_seconds * 1e6:14,.1f}{json_repair_seconds / duly_seconds:13.1f}×")


def measure_repeated_openers(space: duly.ActionSpace) -> None:
    print(f"\n{'Repetition of':32}{'1 MB, s':>9}{'over 0.25 MB':>14}   4× is linear")
    for unit in REPEATED_OPENERS:
        seconds = []
        for size in (250_000, 1_000_000):
            started = time.process_time()
            with suppress(duly.Rejected):
                space.parse(unit * (size // len(unit)))
            seconds.append(time.process_time() - started)
        print(f"  {unit!r:30}{seconds[1]:9.3f}{seconds[1] / seconds[0]:13.1f}×")


if __name__ == "__main__":
    for measure in (measure_standard_json, measure_lenient_json, measure_repeated_openers):
        measure(duly.ActionSpace([duly.write(place_order)]))
