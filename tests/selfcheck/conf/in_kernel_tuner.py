"""`python in_kernel_tuner.py EXAMPLES STRATEGY TRIES` prints Kernel Tuner's winner for `op=conv3x3`."""

import json
import sys
from pathlib import Path

import kernel_tuner
import numpy as np
import yaml

examples, strategy, tries = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
impl = yaml.safe_load((examples / "op" / "conv3x3.yaml").read_bytes())["impls"]["cuda_c"]
shape = yaml.safe_load((examples / "shape" / "conv3x3" / "default.yaml").read_bytes())
batch, *sides = (shape[name] for name in ("batch", "channels", "height", "width"))
channels, height, width = sides
x, weight = (
    np.random.default_rng(0).standard_normal(size, np.float32) for size in ((batch, *sides), (channels, 9))
)
_, found = kernel_tuner.tune_kernel(
    "conv3x3",
    (examples / impl["source"]).read_text(),
    (batch * channels, width, height),
    [x, weight, np.zeros_like(x), *map(np.int32, sides)],
    impl["params"],
    grid_div_x=[],
    grid_div_y=["BLOCK_X", "TILE_X"],
    grid_div_z=["BLOCK_Y", "TILE_Y"],
    restrictions=[*impl["where"], f"{impl['shared']} <= 49152"],  # a launch with more would end its search
    smem_args={"size": impl["shared"]},
    block_size_names=impl["block"],
    lang="CUPY",
    compiler_options=["--std=c++17"],
    strategy=strategy,
    strategy_options={"max_fevals": tries},
    seed=0,
    quiet=True,
)
print(json.dumps({name: int(found["best_config"][name]) for name in impl["params"]}))
