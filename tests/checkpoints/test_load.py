"""`load`, on folders as people really have them, and on broken ones."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_ssm import models
from tests.checkpoints.folders import EMBEDDING, INDEX, OUT, assert_same_weights, edit_json, edit_tensors, save, write
from tests.models.families import CONFIGS, random_model


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize("name", ["dtype", "param_dtype"])
def test_a_misspelt_dtype_is_refused_before_the_checkpoint_is_opened(name, tmp_path):
    with pytest.raises(TypeError, match=f"^load: {name} is 'bf16'. Pass a floating dtype"):
        models.load(tmp_path, **{name: "bf16"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(model, folder, encoding):
    text = json.dumps(model.config | {"_name_or_path": "C:\\модели\\模型"}, indent=2, ensure_ascii=False)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert_same_weights(models.load(folder), model)


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}', "1e999"])
def test_infinity_in_a_config(tmp_path, infinity):
    models.save(random_model("mamba2"), tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace("1.2", infinity))
    assert models.load(tmp_path).layers[0].mamba.dt_limit == (0.3, np.inf)


@pytest.mark.parametrize(
    ("family", "ssm_cfg"),
    [
        ("mamba", {"dt_rank": 3}),
        ("mamba2", {"layer": "Mamba2", "headdim": 8, "ngroups": 2, "dt_limit": [0.3, 1.2], "chunk_size": 128}),
    ],
)
def test_the_authors_config_and_names_with_a_padded_vocabulary(tmp_path, family, ssm_cfg):
    model = random_model(family, {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True})
    models.save(model, tmp_path)
    ssm_cfg = ssm_cfg | {"d_state": 4, "d_conv": 3, "bias": True}
    config = {"d_model": 16, "n_layer": 2, "vocab_size": 37, "ssm_cfg": ssm_cfg, "pad_vocab_size_multiple": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm": True, "fused_add_norm": True}))
    edit_tensors(
        tmp_path, lambda x: x.update(dict.fromkeys(["backbone.embedding.weight", "lm_head.weight"], x.pop(EMBEDDING)))
    )
    loaded = models.load(tmp_path)
    assert_same_weights(loaded, model)
    assert jax.tree.structure(loaded.layers) == jax.tree.structure(model.layers)  # and so the same logits

    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_layer_idx": [1]}))
    with pytest.raises(ValueError, match="attn_layer_idx is"):
        models.load(tmp_path)


def test_olmos_convolution_whole_or_in_pieces_and_its_other_names(tmp_path):
    models.save(model := random_model("olmo_hybrid"), tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    whole, q, k, v = (f"model.layers.0.linear_attn.{part}conv1d.weight" for part in ("", "q_", "k_", "v_"))
    assert [len(saved[name]) for name in (q, k, v)] == [8, 8, 32]
    taps = np.concatenate([saved.pop(name) for name in (q, k, v)])
    for old, new in ("input_layernorm", "attention_layer_norm"), ("post_attention_layernorm", "feedforward_layer_norm"):
        saved = {name.replace(old, new): x for name, x in saved.items()}

    def load(convolution):
        save_file(saved | convolution, tmp_path / "model.safetensors")
        return models.load(tmp_path)

    thirds = dict(zip((q, k, v), np.split(taps, 3), strict=True))
    assert_same_weights(load({whole: taps}), model)
    assert_same_weights(load(thirds), model)
    for convolution, message in (
        ({q: thirds[q], k: thirds[k]}, f"lacks {v}"),
        (thirds | {whole: taps}, "has no place for"),
        (thirds | {v: taps}, rf"{v} has shape \(80, 1, 3\), but"),
        (thirds | {v: taps.ravel()}, "cannot be joined"),
    ):
        with pytest.raises(ValueError, match=message):
            load(convolution)


def test_dtypes_follow_the_checkpoint_unless_given(folder):
    models.save(models.load(folder, param_dtype=jnp.bfloat16), folder)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    model = models.load(folder)
    mamba = model.layers[0].mamba
    assert (model.dtype, mamba.out_proj.kernel.dtype, mamba.A_log.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)


def truncate(folder):
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, lambda x: x.pop(OUT)), f"lacks {OUT}"),
        (lambda f: edit_tensors(f, lambda x: x.update(stray=x[OUT])), "has stray, which"),
        (lambda f: edit_tensors(f, lambda x: x.update({OUT: x[OUT].T})), rf"{OUT} has shape \(32, 16\)"),
        (lambda f: edit_tensors(f, lambda x: x.update({OUT: x[OUT].astype(np.int8)})), f"{OUT} has dtype I8"),
        (lambda f: edit_tensors(f, lambda x: x.update({"lm_head.weight": -x[EMBEDDING]})), "the config ties them"),
        (truncate, "truncated: it ends before the end of backbone.norm_f.weight"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "not a whole safetensors file"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: edit_config(f, eos_token_id="2"), 'eos_token_id in config.json is "2", but must be'),
        (lambda f: edit_config(f, eos_token_id=[2, True]), r"eos_token_id in config.json is \[2, true\]"),
        (lambda f: write(f, {"generation_config.json": '{"eos_token_id": -1}'}), "in generation_config.json is -1"),
        (lambda f: write(f, {"generation_config.json": "{"}), "generation_config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text('{"a": 1,}'), "config.json is not valid JSON.*line 1"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (shutil.rmtree, "there is no folder"),
        # A model of any of these sizes would fit in no memory.
        (lambda f: edit_config(f, hidden_size=2**22, vocab_size=2**24), rf"{EMBEDDING} has shape \(40, 16\)"),
        (lambda f: edit_config(f, state_size=10**30), "state_size is 1000"),
        (lambda f: edit_config(f, num_hidden_layers=4000), "4000 layers, but the checkpoint holds 2"),
        (lambda f: edit_config(f, num_hidden_layers=10**7), "10000000 layers, but the limit is 4096"),
    ],
)
def test_a_fault_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, OSError), match=f"(?s)load: .*{message}"):
        models.load(folder)


def test_a_folder_has_no_revisions(folder):
    with pytest.raises(ValueError, match="only a hub id has revisions"):
        models.load(folder, revision="main")


def test_a_config_may_name_the_file_of_weights(model, folder, tmp_path):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    write(folder, {"model.safetensors": "other weights"})
    edit_config(folder, transformers_weights="tuned.safetensors")
    models.save(models.load(folder), tmp_path / "copy")
    assert_same_weights(models.load(tmp_path / "copy"), model)
    edit_config(folder, transformers_weights="../copy/model.safetensors")
    with pytest.raises(ValueError, match="not a file within the checkpoint"):
        models.load(folder)


def test_a_missing_shard_is_named(model, tmp_path):
    save(model, tmp_path, sharded=True)
    next(tmp_path.glob("model-*-00001-of-*")).unlink()
    with pytest.raises(FileNotFoundError, match=f"which should hold {EMBEDDING}"):
        models.load(tmp_path)


@pytest.mark.parametrize("file", ["../outside.safetensors", "a/../../outside.safetensors", "absolute", "", None, 3])
def test_an_index_cannot_name_a_file_outside_its_folder(folder, tmp_path, file):
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / "a").mkdir()
    write(folder, {INDEX: json.dumps({"weight_map": {OUT: str(outside) if file == "absolute" else file}})})
    with pytest.raises(ValueError, match=f"puts {OUT} in .* not a file within the checkpoint"):
        models.load(folder)


def test_variables_that_no_tensor_holds_follow_from_the_config(tmp_path):
    built = jax.jit(lambda: models.CausalLM(CONFIGS["llama"], rngs=nnx.Rngs(0)))()
    assert jax.tree.leaves(nnx.state(built, nnx.Not(nnx.Param)))
    models.save(built, tmp_path)
    assert_same_weights(models.load(tmp_path), built)


def test_a_stored_variable_need_not_be_a_param(model, folder, monkeypatch):
    """As with a router's bias, which no gradient trains."""
    build = models.CausalLM.__init__

    def with_a_buffer(self, *arguments, **options):
        build(self, *arguments, **options)
        self.norm.scale = nnx.Variable(self.norm.scale[...])

    monkeypatch.setattr(models.CausalLM, "__init__", with_a_buffer)
    loaded = models.load(folder)
    assert not isinstance(loaded.norm.scale, nnx.Param)
    assert_same_weights(loaded, model)
