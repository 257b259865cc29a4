import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ops import depthwise, tuned
from ops.depthwise import bench as depthwise_bench
from ops.depthwise import cpu as depthwise_cpu
from ops.depthwise import tiling as depthwise_tiling
from ops.sparsity.linear import tiling
from ops.tuned import Tuned
from runner.core import expressions
from runner.system import cpu
from tests.support.command import opsweep

CPU = torch.device("cpu")


def saved(folder, *entries):
    usual = {"op": "op", "variant": "default", "impl": "mine", "dtype": "float", "device": "cpu"}
    content = [usual | {"hardware": cpu.name(), "params": {"id": n}} | one for n, one in enumerate(entries)]
    (folder / "tuned.json").write_text(json.dumps({"format_version": 1, "entries": content}))
    return folder / "tuned.json"


def chosen(table, dtype=torch.float32, **shape):
    return (entry := table.nearest(CPU, dtype, **shape)) and entry["params"]["id"]


def test_the_nearest_shape_is_by_ratio_for_this_hardware_and_dtype(tmp_path):
    sizes = [{"shape": {"n": n}} for n in (100, 10_000)]
    others = [{"shape": {"n": 2000}} | one for one in ({"hardware": "another"}, {"dtype": "half"})]
    table = Tuned(saved(tmp_path, *sizes, *others))
    assert [chosen(table, n=n) for n in (0, 900, 2000, 10**9)] == [0, 0, 1, 1]
    assert (chosen(table, torch.half, n=1), chosen(table, torch.bfloat16, n=1)) == (3, None)
    assert table.nearest(CPU, torch.float32, n=5) is table.nearest("cpu", torch.float32, n=5)


def test_numpy_sizes_a_folder_and_a_device_that_is_absent_are_taken(tmp_path):
    table = Tuned(saved(tmp_path, {"shape": {"n": 100}}).parent)
    assert (chosen(table, n=np.int64(90)), table.nearest("cuda", torch.float32, n=100)) == (0, None)


def test_words_must_match_and_sizes_may_be_held_exact_or_near(tmp_path):
    shapes = [{"layout": layout, "size": [64, 64], "filter": 3} for layout in ("NCHW", "NHWC")]
    table = Tuned(saved(tmp_path, *({"shape": one} for one in shapes)), exact=["filter"], within=2)
    assert chosen(table, layout="NHWC", size=torch.Size([128, 40]), filter=(3, 3)) == 1
    for other in ({"layout": "CHWN"}, {"size": (64, 129)}, {"size": (64, 64, 64)}, {"filter": 4}):
        assert chosen(table, **other) is None


def test_a_winner_is_not_given_for_a_shape_at_which_it_breaks_where(tmp_path):
    entries = [{"shape": {"n": 64 * n}, "params": {"id": n}, "where": ["n % id == 0"]} for n in (2, 3)]
    assert [chosen(Tuned(saved(tmp_path, *entries)), n=n) for n in (128, 129, 131)] == [2, 3, None]


@pytest.mark.parametrize("rule", ["tile != (2, 2) or n % 2 == 0", "tile in [[1, 1], [2, 2]] and n % 2 == 0"])
def test_where_holds_alike_for_a_list_and_a_tuple(rule, tmp_path):
    entry = {"shape": {"n": 64}, "params": {"id": 7, "tile": [2, 2]}, "where": [rule]}
    assert [chosen(Tuned(saved(tmp_path, entry)), n=n) for n in (64, 63)] == [7, None]


def test_a_mistake_is_named(tmp_path):
    file = saved(tmp_path, {"shape": {"n": 1}}, {"shape": {"n": 1}, "impl": "other"})
    with pytest.raises(ValueError, match="`impl` must name one of mine, other"):
        Tuned(file)
    with pytest.raises(ValueError, match="no entry has the shape field 'm'; they have n"):
        chosen(Tuned(file, impl="other"), m=1)
    with pytest.raises(ValueError, match="no entry has the shape field 'nn'"):
        Tuned(file, impl="other", exact="nn")
    with pytest.raises(TypeError, match="not 'float'"):
        chosen(Tuned(file, impl="other"), "float", n=1)
    for text, said in (("[]", "is no tuned.json"), ('{"format_version": 2, "entries": []}', "has format 2")):
        file.write_text(text)
        with pytest.raises(ValueError, match=said):
            Tuned(file)


def test_the_lookup_knows_the_runners_name_of_the_cpu_and_its_functions():
    assert cpu.name().startswith(tuned.hardware(CPU) + ", ")
    assert {name: f(7, 2) for name, f in tuned._FUNCTIONS.items() if name != "abs"} == {
        "cdiv": 4,
        "min": 2,
        "max": 7,
    }
    assert tuned._FUNCTIONS.keys() == expressions.FUNCTIONS.keys()


def test_shipping_replaces_only_that_hardwares_entries_with_the_clear_winners(tmp_path, monkeypatch):
    monkeypatch.setattr(
        tuned, "SHIPPED", saved(tmp_path, {}, {"hardware": "another"}).rename(tmp_path / "ours")
    )
    tuned.ship(
        saved(
            tmp_path, *({"params": {"id": n}, "gain_over_default": gain} for n, gain in ((8, 1.01), (9, 1.1)))
        )
    )
    assert [one["params"]["id"] for one in tuned.read(tuned.SHIPPED)] == [1, 9]


@pytest.mark.xdist_group("depthwise")
def test_the_library_uses_the_tiles_that_a_user_has_tuned(tmp_path, monkeypatch):
    space = [f"op.impls.tunable.params.{name}" for name in ("unroll=2", "tile_rows=2", "tile_cols=0")]
    shape = "shape.layout=NCHW", "shape.channels=5", "shape.height=11", "shape.width=19"
    outcome = opsweep(tmp_path, "tune", "sweep=tune", "only_on=cpu", "timing=quick", *space, *shape)
    assert outcome.code == 0, outcome.out + outcome.err

    asked, launcher = [], depthwise_cpu.launcher
    monkeypatch.setattr(depthwise_cpu, "launcher", lambda *args: asked.append(args[4]) or launcher(*args))
    monkeypatch.setenv(tuned.VARIABLE, str(outcome.run / "tuned.json"))
    for channels in (6, 60):
        depthwise.depthwise_conv2d(torch.ones(1, channels, 11, 19), torch.ones(channels, 1, 3, 3))
    assert asked == [(2, 0, 0, 2), (0, 0, 0, 0)]


def test_a_tuned_tile_replaces_the_cost_models_choice_for_a_sparse_layer(tmp_path, monkeypatch):
    shape = {"rows": 16, "in_features": 512, "out_features": 256, "group_size": 128}
    entry = {"op": "sparse_linear", "variant": "int4", "impl": "tunable", "dtype": "half", "shape": shape}
    monkeypatch.setenv(
        tuned.VARIABLE, str(saved(tmp_path, entry | {"params": {"tile_rows": 64, "strips": 2}}))
    )

    def tile(size, rows):
        asked = tiling.tuned_tile("int4", size, rows, (256, 512), torch.half, CPU)
        return tiling.tiling_for("int4", size, rows, (256, 512), 132, asked)[:2]

    assert [tile(128, 16), tile(128, 1), tile(64, 16)] == [(64, 2), (8, 1), (8, 1)]


def test_each_shipped_entry_is_the_tile_that_the_library_takes_on_its_hardware(monkeypatch):
    monkeypatch.delenv(tuned.VARIABLE, raising=False)
    entries = tuned.read(tuned.SHIPPED)
    assert {one["op"] for one in entries} == {"depthwise", "sparse_linear"}
    for entry in entries:
        monkeypatch.setattr(tuned, "hardware", lambda device, entry=entry: entry["hardware"])
        shape, place = entry["shape"], (getattr(torch, entry["dtype"]), torch.device(entry["device"]))
        if entry["op"] == "depthwise":
            g = depthwise_bench.geometry_for(SimpleNamespace(shape=shape))
            [role] = (role for role, names in depthwise_tiling.VARIANTS.items() if entry["variant"] in names)
            tile = depthwise_tiling.tuned_tile(role, g, *place, shape["batch"])
            names = "tile_rows", "tile_cols", "tile_channels", "unroll"
        else:
            size = {"block": shape["blocksize"], "int4": shape["group_size"]}.get(entry["variant"], 0)
            sides = shape["out_features"], shape["in_features"]
            tile = tiling.tuned_tile(entry["variant"], size, shape["rows"], sides, *place)
            names = tile._fields
        assert dict(zip(names, tile, strict=True)) == entry["params"]


def test_a_factor_under_one_and_a_users_missing_file_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="within is a factor"):
        Tuned(saved(tmp_path, {"shape": {}}), within=0.5)
    monkeypatch.setenv(tuned.VARIABLE, str(tmp_path / "missing.json"))
    with pytest.raises(FileNotFoundError, match=tuned.VARIABLE):
        tiling.tuned_tile("semi", 0, 1, (64, 64), torch.half, CPU)
