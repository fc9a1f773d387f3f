"""Every Python example in the README and the docs runs, and every link between the pages resolves."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(
    r"(?P<skip_reason><!-- not run: .+ -->\s*?)?^(?P<indent> *)```(?:python|py)\b.*\n(?P<code>(?s:.*?))^(?P=indent)```",
    re.MULTILINE,
)


def extract_program(markdown):
    """A page's examples as one program, each on the line where it stands, so that a traceback points into the page."""
    lines = []
    for block in BLOCK.finditer(markdown):
        if not block["skip_reason"]:
            lines += [""] * (markdown.count("\n", 0, block.start("code")) - len(lines))
            lines += textwrap.dedent(block["code"]).splitlines()
    return "\n".join(lines)


def get_page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_program(page.read_text("utf-8"))], ids=get_page_name
)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(extract_program(page.read_text("utf-8")), "utf-8")
    (tmp_path / "empty").mkdir()
    environment = {key: value for key, value in os.environ.items() if not re.match(r"DULY_|.*_API_KEY", key)}

    process = subprocess.run(
        [sys.executable, script], cwd=tmp_path / "empty", env=environment, capture_output=True, text=True
    )

    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_between_pages_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_only_an_example_with_a_skip_reason_is_omitted():
    page = "```python\nfirst\n```\n<!-- not run: needs a key -->\n```python\nsecond\n```\n  ```python\n  third\n  ```\n"

    assert extract_program(page).splitlines() == ["", "first", *[""] * 6, "third"]
