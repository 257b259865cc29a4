"""The Python calls, which `runner` exports."""

import importlib
import random

# rich draws a number as it is imported, and the caller's generator must stay as it was.
_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
