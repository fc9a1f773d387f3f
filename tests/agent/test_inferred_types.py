import subprocess
import sys
from pathlib import Path


def test_mypy_infers_result_types(pytestconfig):
    # From the project's root, for its strict settings and its cache.
    command = [sys.executable, "-m", "mypy", Path(__file__).with_name("inferred_types.py")]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
