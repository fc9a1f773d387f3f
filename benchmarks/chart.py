"""Draws the first table of docs/benchmarks.md as docs/images/speed.svg: `python -m benchmarks.chart`."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, TOP, ROW, DOUBLING = 300, 44, 34, 56  # pixels
SERIES = {"sdk": "than the openai SDK by hand", "framework": "than the fastest framework"}
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } line { stroke: #d1d9e0 }
.paper { fill: #fff } .sdk { fill: #93a8e8 } .framework { fill: #2b4fc7 }
"""


def parse_rows(page: str) -> list[tuple[str, dict[str, float]]]:
    """Each workload, with the ratios in its SDK and framework columns."""
    table = re.search(r"(?m)^\|.*(\n\|.*)+", page)[0].splitlines()[2:]
    match = []
    for line in table:
        title, _, _, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        ratios = {name: re.search(r"([\d.]+)×", cell) for name, cell in zip(SERIES, cells, strict=False)}
        match.append((title, {name: float(ratio[1]) for name, ratio in ratios.items() if ratio}))
    return match


def get_x_position(ratio: float) -> float:
    return LEFT + round(math.log2(ratio) * DOUBLING, 1)


def render_svg(page: str) -> str:
    workloads = parse_rows(page)
    bottom, parts = TOP + ROW * len(workloads), ['<text x="12" y="24">Times as fast (log scale):</text>']
    for number, (name, label) in enumerate(SERIES.items()):
        x = LEFT + 230 * number
        parts += [
            f'<rect class="{name}" x="{x}" y="14" width="11" height="11"/><text x="{x + 16}" y="24">{label}</text>'
        ]
    for ratio in (1, 2, 4, 8, 16, 32, 64, 128):
        parts += [f'<line x1="{get_x_position(ratio)}" x2="{get_x_position(ratio)}" y1="{TOP - 4}" y2="{bottom}"/>']
        parts += [f'<text x="{get_x_position(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio}×</text>']
    for number, (title, ratios) in enumerate(workloads):
        y = TOP + ROW * number
        parts += [f'<text x="{LEFT - 10}" y="{y + 18}" text-anchor="end">{escape(title)}</text>']
        for index, (name, ratio) in enumerate(ratios.items()):
            top = y + 13 * index + (0 if len(ratios) > 1 else 7)
            parts += [
                f'<rect class="{name}" x="{LEFT}" y="{top}" width="{get_x_position(ratio) - LEFT:.1f}" height="12"/>'
            ]
            parts += [f'<text x="{get_x_position(ratio) + 4:.1f}" y="{top + 11}">{ratio:g}×</text>']
    size = f'width="760" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style><rect class="paper" rx="6" {size}/>'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "images/speed.svg").write_text(render_svg((DOCS / "benchmarks.md").read_text("utf-8")), "utf-8")
