import os
import subprocess
import sys
from pathlib import Path

import pytest

from ops.backend.cpu import has_avx512
from tests.kernels.depthwise.support import FLOAT, HALF, arguments, assert_right

AVX2 = {"NUMBA_CPU_NAME": "znver3", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+avx"}


def test_the_tuned_tiles_match_the_reference():
    # In NCHW, two strips of two panels. In NHWC, a last vector that overlaps.
    for layout, size, taps, stride, dtype in [
        ("NCHW", (1, 2, 201, 259), 5, 2, HALF),
        ("NHWC", (2, 19, 9, 11), 3, 1, HALF),
        ("NHWC", (1, 19, 9, 13), 7, 2, FLOAT),
    ]:
        assert_right(arguments(layout, size, (taps, taps), dtype=dtype) | {"stride": stride})


def test_a_processor_with_avx2_alone_has_tiles_that_match_too():
    if not has_avx512():
        pytest.skip("the test above runs this processor's own code")
    check = test_the_tuned_tiles_match_the_reference.__name__
    code = f"from tests.kernels.depthwise.test_cpu import *; assert not has_avx512(); {check}()"
    root, env = Path(__file__).parents[3], os.environ | AVX2
    done = subprocess.run([sys.executable, "-c", code], cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
