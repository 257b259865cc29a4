import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def unavailable(reason):
    """Skips the test, except in CI, which installs what the tests need."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
