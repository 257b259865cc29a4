import os

import pytest


def unavailable(reason):
    """Skips the test, except in CI, which installs what the tests need."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
