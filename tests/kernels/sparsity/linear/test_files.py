import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from ops import sparsity
from ops.sparsity import SparseWeight, load_, save
from ops.sparsity.linear import packing
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.linear.support import CONFIGS, converted, each_kind, model


def tied(seed=0):
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 32), nn.Linear(32, 40, bias=False)).half()
    made[2].weight = made[0].weight
    return made


def rewritten(path, change):
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["opsweep"])
    change(tensors := {name: one.clone() for name, one in load_file(path).items()}, about)
    save_file(tensors, path, {"opsweep": json.dumps(about)})


@each_kind
@pytest.mark.parametrize("start", ["meta", "dense", "converted"])
def test_a_model_comes_back_bit_for_bit(kind, start, device, tmp_path, monkeypatch):
    saved, x = converted(model(device=device), kind), normal(5, 70, device=device)
    save(saved, tmp_path / "model.safetensors")
    fresh = model(device="meta" if start == "meta" else device, seed=1)
    fresh = converted(fresh, "int8") if start == "converted" else fresh
    monkeypatch.delattr(SparseWeight, "to_dense")
    load_(fresh, tmp_path / "model.safetensors", device if start == "meta" else None)
    assert_same(list(fresh[0].weight.stored.parts), list(saved[0].weight.stored.parts))
    assert_same(fresh(x), saved(x))
    assert repr(fresh) == repr(saved)


@pytest.mark.parametrize("takes_head", [False, True])
def test_no_load_changes_an_embedding(takes_head, tmp_path):
    chosen = (lambda module, name: isinstance(module, nn.Linear)) if takes_head else None
    saved, ids = converted(tied(), "semi", filter_fn=chosen), torch.arange(40)
    save(saved, tmp_path / "file")
    (by_state := tied(1)).load_state_dict(saved.state_dict())
    for fresh in (by_state, load_(tied(1), tmp_path / "file"), load_(tied(1).to("meta"), tmp_path / "file")):
        assert torch.equal(fresh[0].weight, tied()[0].weight)
        assert (fresh[2].weight is fresh[0].weight) != takes_head
        torch.testing.assert_close(fresh(ids), saved(ids), atol=0.02, rtol=0)


def test_the_summary_says_what_was_left_and_why_and_what_was_saved():
    given = tied().append(nn.Linear(40, 64).half())
    given[1] = nn.Linear(256, 256, bias=False).half()
    sparsity.sparsify_(given, CONFIGS["int8"], lambda module, name: name == "1")
    found = sparsity.summary(given)
    notes = ["", "its weight is tied to '0'", "it was not chosen"]
    assert ([one.note for one in found.layers], found.saved_bytes) == (notes, 256 * (512 - 160 - 4))
    assert "1 of 3 linear layers are converted" in repr(found)


@pytest.mark.parametrize("change", [sparsity.apply_fake_sparsity, sparsity.prune_blocks_])
def test_matching_no_layer_is_never_silent(change):
    with pytest.warns(UserWarning, match="no layer of this Conv1d was changed"):
        change(nn.Conv1d(4, 4, 1))


def flip(name):
    return lambda tensors, about: tensors[name].view(torch.uint8)[-20:-19].bitwise_not_()


def disorder(tensors, about):
    weight = converted(model(), "int4")[0].weight
    weight.positions.fill_(0)
    tensors["0.weight"] = packing.packed(weight)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (flip("0.weight"), r"'0\.weight'.* checksum"),
        (flip("0.bias"), r"'0\.bias'.* checksum"),
        (disorder, "positions are out of order"),
        (lambda tensors, about: tensors.pop("0.bias"), r"it lacks '0\.bias'"),
        (lambda tensors, about: tensors.update(more=torch.ones(1)), "the model lacks 'more'"),
        (lambda tensors, about: tensors.update({"0.weight": tensors["2.0.weight"].clone()}), "shape"),
        (lambda tensors, about: about.update(format_version=2), "format 2"),
        (lambda tensors, about: about.pop("tied"), "metadata is damaged"),
    ],
)
def test_a_damaged_file_is_refused_and_the_model_stays_as_it_was(change, words, device, tmp_path):
    save(converted(model(), "int4"), path := tmp_path / "file")
    rewritten(path, change)
    fresh = model(device=device, seed=1)
    with pytest.raises(ValueError, match=words):
        load_(fresh, path)
    assert_same(fresh.state_dict(), model(device=device, seed=1).state_dict())


def test_a_file_is_written_through_a_link_with_the_usual_mode_and_a_folder_is_named(tmp_path):
    (tmp_path / "other").touch()
    (tmp_path / "link").symlink_to("file")
    save(model(), tmp_path / "link")
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "other").stat().st_mode
    with pytest.raises(IsADirectoryError, match="from_pretrained"):
        load_(model(), tmp_path)


def test_a_file_that_is_cut_or_is_not_ours_is_refused_and_a_failed_save_keeps_the_old(tmp_path):
    save(converted(model(), "int4"), path := tmp_path / "file")
    content = path.read_bytes()
    with pytest.raises(ValueError, match="meta device"):
        save(model(device="meta"), path)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [content]
    path.write_bytes(content[:-9])
    with pytest.raises(ValueError, match="cannot load"):
        load_(model(), path)
    save_file(model().state_dict(), path)
    with pytest.raises(ValueError, match="not written by"):
        load_(model(), path)


def test_a_damaged_dtype_is_refused(tmp_path):
    sparsity.save(converted(model(), "int8"), file := tmp_path / "model.safetensors")
    file.write_bytes(file.read_bytes().replace(b'"F16"', b'"I16"', 1))
    with pytest.raises(ValueError, match="checksum does not match"):
        sparsity.load_(model(), file)
