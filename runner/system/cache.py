"""Where figures that outlive a run are kept. `ops` keeps its compiled kernels in the same folder."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opsweep"
    return Path(os.environ.get("OPSWEEP_CACHE_DIR") or default)
