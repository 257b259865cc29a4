import copy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from ops import sparsity
from tests.kernels.embeddings.support import assert_same
from tests.kernels.sparsity.linear.support import CONFIGS, converted, each_kind
from tests.kernels.sparsity.support import assert_near
from tests.support.command import ROOT, environment, quickly

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(24).view(2, 12)
SHARED = {"vocab_size": 96, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}


def model_of(family, device="cpu"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, intermediate_size=96, **sizes, **SHARED)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


@pytest.mark.parametrize("kind", ["semi", "block", "int4"])
def test_gpt2s_layers_are_converted_along_their_inputs_and_its_head_is_left(kind, device):
    sparse, twin = converted(model_of("gpt2", device), kind), model_of("gpt2", device)
    assert [one.form == "dense" for one in sparsity.summary(sparse).layers] == [False] * 8 + [True]
    twin.load_state_dict(sparse.state_dict())
    assert torch.equal(twin.lm_head.weight, model_of("gpt2", device).lm_head.weight)
    assert kind == "block" or (twin.transformer.h[0].mlp.c_fc.weight.view(16, 4, -1) != 0).sum(1).max() == 2
    assert_near(logits(sparse), logits(twin))


@pytest.mark.parametrize("kind", ["int8", "block"])
def test_a_converted_head_with_a_tied_bias_survives_loading_and_tying(kind, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=131, **sizes)).bfloat16().eval()
    model.cls.predictions.bias.data.normal_()
    want = logits(converted(model, kind, filter_fn=lambda layer, name: isinstance(layer, torch.nn.Linear)))
    model.save_pretrained(tmp_path)
    for one in (model, transformers.BertForMaskedLM.from_pretrained(tmp_path)):
        assert_same(logits(one), want)
        one.tie_weights()
        assert_same(logits(one), want)


def test_batches_of_nothing_but_padding_are_empty():
    padding = {"input_ids": TOKENS, "attention_mask": TOKENS * 0}
    with pytest.raises(ValueError, match="only empty ones"):
        sparsity.sparsify_(model_of("llama"), CONFIGS["semi"], calibration=[padding])


@each_kind
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_save_pretrained_and_from_pretrained_keep_every_bit(family, kind, device, tmp_path):
    (saved := converted(model_of(family, device), kind)).save_pretrained(
        tmp_path / "a", max_shard_size="40KB"
    )
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b").to(device)
    assert sparsity.summary(loaded) == sparsity.summary(saved)
    assert_same(logits(loaded), logits(saved))


def test_a_converted_head_is_untied_from_embeddings_that_stay_tied(tmp_path):
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 8))
    }
    saved = transformers.BartForConditionalGeneration(transformers.BartConfig(d_model=64, **sizes, **SHARED))
    converted(saved.half().eval(), "int8", filter_fn=lambda module, name: name == "lm_head")
    saved.save_pretrained(tmp_path)
    assert_same(logits(type(saved).from_pretrained(tmp_path)), logits(saved))


def test_a_checkpoint_says_what_the_model_holds_when_it_is_saved(tmp_path):
    auto, saved = transformers.AutoModelForCausalLM, model_of("gpt2")
    converted(saved.transformer.h, "int8")
    saved.save_pretrained(tmp_path / "sparse")
    assert_same(logits(auto.from_pretrained(tmp_path / "sparse").half()), logits(saved.half()))
    dense = auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path / "sparse")).eval()
    dense.save_pretrained(tmp_path / "dense")
    assert_same(logits(auto.from_pretrained(tmp_path / "dense")), logits(dense))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["falcon", "mamba"])
def test_a_model_that_multiplies_by_its_weights_itself_still_runs(family, mode):
    sparse, twin = converted(model_of(family), "semi"), model_of(family)
    twin.load_state_dict(sparse.state_dict())
    with mode():
        assert_near(sparse(TOKENS).logits, twin(TOKENS).logits)


@pytest.mark.parametrize("damage", [lambda state, name: state[name][200:201].bitwise_not_(), dict.pop])
def test_a_damaged_checkpoint_is_refused(damage, tmp_path):
    converted(model_of("llama"), "int4").save_pretrained(tmp_path)
    state = copy.deepcopy(load_file(tmp_path / "model.safetensors"))
    damage(state, "model.layers.1.mlp.up_proj.weight")
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"up_proj\.weight.* damaged"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_calibrated_model_loads_into_one_that_was_built_on_the_meta_device(family, tmp_path):
    saved = sparsity.sparsify_(model_of(family), CONFIGS["int4"], calibration=[{"input_ids": TOKENS}])
    assert saved.config.use_cache
    sparsity.save(saved, tmp_path / "file")
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(saved.config).eval()
    assert_same(logits(sparsity.load_(empty, tmp_path / "file")), logits(saved))


def test_the_example_prunes_saves_and_generates_in_another_process(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(96)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "dense")
    model_of("llama").save_pretrained(tmp_path / "dense")
    (tmp_path / "text").write_text(" ".join(f"w{n * n % 96}" for n in range(600)))
    said = ""
    for given in (["prune", "dense", "text", "small"], ["generate", "small", "w5 w6"]):
        command = [sys.executable, ROOT / "examples" / "ship_a_model.py", *given]
        done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        said += done.stdout
    assert "14 of 15 linear layers are converted" in said
    assert said.splitlines()[-1].startswith("w5 w6 w")


def test_decoding_is_timed_beside_the_dense_model(tmp_path, device):
    sizes = "shape.layers=1", "shape.hidden=128", "shape.intermediate=64", "shape.vocabulary=64"
    words = "op=decode", "variant=int4", "shape.work=generate,step,linear", *sizes
    outcome = quickly(tmp_path, *words, config=ROOT / "examples", device=device.type)
    outcome.assert_all_ok()
    assert len(outcome.rows) == 6
