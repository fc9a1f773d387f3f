"""The site builds, and its reference is complete."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import duly
from benchmarks import chart

ROOT = Path(__file__).parents[1]
FIELD_CODE = re.compile(r"(missing|unsupported|invalid|unexpected)_.*")


def parse_source_nodes():
    paths = [path for path in (ROOT / "src").rglob("*.py") if "demo" not in path.parts]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]


def find_code_positions(nodes):
    """Return the index of the parameter `code` for each function or class that has one, by name."""
    positions = dict.fromkeys(["Problem", "Refuse", "Fail", "Doubt"], 0)
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name != "__init__":
            arguments = node.args.args
        elif isinstance(node, ast.ClassDef):
            arguments = [a for item in node.body if getattr(item, "name", "") == "__init__" for a in item.args.args]
        else:
            continue
        names = [argument.arg for argument in arguments if argument.arg != "self"]
        if "code" in names:
            positions[node.name] = names.index("code")
    return positions


def iter_error_codes(nodes):
    """Yield each string literal that is passed as a `code`."""
    positions = find_code_positions(nodes)
    for node in nodes:
        if (
            isinstance(node, ast.Call)
            and (name := getattr(node.func, "id", getattr(node.func, "attr", ""))) in positions
        ):
            keywords = [keyword.value for keyword in node.keywords if keyword.arg == "code"]
            for argument in keywords or node.args[positions[name] :][:1]:
                if isinstance(argument, ast.Constant) and re.fullmatch("[a-z_]+", str(argument.value)):
                    yield argument.value


def test_reference_lists_exactly_the_error_codes_of_the_source():
    nodes = parse_source_nodes()
    literals = {node.value for node in nodes if isinstance(node, ast.Constant)}
    cells = re.findall(r"(?m)^\| (`.+?) \|", (ROOT / "docs/reference/codes.md").read_text("utf-8"))
    documented = {code for cell in cells for code in re.findall(r"`(\w+)`", cell)}

    assert documented - literals == set()
    assert {code for code in iter_error_codes(nodes) if not FIELD_CODE.fullmatch(code)} - documented == set()


def test_each_top_level_name_has_a_docstring_and_a_reference_entry():
    page = (ROOT / "docs/reference/api.md").read_text("utf-8")
    for name in duly.__all__:
        assert f"::: duly.{name}\n" in page
        public_object = getattr(duly, name)
        if inspect.isclass(public_object) or inspect.isfunction(public_object):
            assert ast.get_docstring(ast.parse(inspect.getsource(public_object)).body[0]), name


def test_site_builds_without_warnings(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert "--older-than" in (tmp_path / "docs/reference/commands/index.html").read_text("utf-8")
    assert "execute_all" in (tmp_path / "docs/reference/api/index.html").read_text("utf-8")


def test_chart_matches_the_benchmark_table():
    page, image = (chart.DOCS / name for name in ("benchmarks.md", "images/speed.svg"))
    assert image.read_text("utf-8") == chart.render_svg(page.read_text("utf-8"))
