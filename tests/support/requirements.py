"""What a test requires of the machine. Without it the test is skipped with a reason, or fails under CI."""

import os
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"


def skip_or_fail(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def get_data_file(name):
    """Return the path of a public data set. These are stored beside the checkout, and are optional under CI too."""
    path = SHARED_DIRECTORY / "data" / name
    if not path.exists():
        pytest.skip(f"the data set {name} is not beside this checkout")
    return path
