"""`load` and `save`, on checkpoints as people really have them, and on broken ones."""

import itertools
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_ssm import models
from jax_ssm.models._checkpoint import save as _save
from tests.models.families import random_model
from tests.support.accuracy import assert_close

EMBEDDING, OUT = "backbone.embeddings.weight", "backbone.layers.1.mixer.out_proj.weight"


@pytest.fixture(scope="module")
def model():
    return random_model("mamba")


@pytest.fixture
def folder(model, tmp_path):
    models.save(model, tmp_path / "model")
    return tmp_path / "model"


def assert_same_weights(got, want):
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 0)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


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


def test_dtypes_follow_the_checkpoint_unless_given(folder):
    models.save(models.load(folder, param_dtype=jnp.bfloat16), folder)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    model = models.load(folder)
    mamba = model.layers[0].mamba
    assert (model.dtype, mamba.out_proj.kernel.dtype, mamba.A_log.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)


def test_the_tokenizer_and_generation_config_outlive_their_folder(folder, tmp_path):
    files = {"tokenizer.json": "{}", "generation_config.json": '{"eos_token_id": 7}', "chat_template.jinja": "{{ 1 }}"}
    for name, text in files.items():
        (folder / name).write_text(text)
    model = models.load(folder)
    shutil.rmtree(folder)
    models.save(model, tmp_path / "copy")
    assert {name: (tmp_path / "copy" / name).read_text() for name in files} == files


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
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "convert it once"),
        (lambda f: (f / "config.json").write_text('{"a": 1,}'), "config.json is not valid JSON.*line 1"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (shutil.rmtree, "there is no folder"),
        # A model of any of these sizes would fit in no memory.
        (lambda f: edit_config(f, hidden_size=2**22, vocab_size=2**24), rf"{EMBEDDING} has shape \(40, 16\)"),
        (lambda f: edit_config(f, state_size=10**30), "state_size is 1000"),
        (lambda f: edit_config(f, num_hidden_layers=10**7), "10000000 layers, but the checkpoint holds 2"),
    ],
)
def test_a_fault_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, OSError), match=f"(?s)load: .*{message}"):
        models.load(folder)


def test_a_missing_shard_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr(_save, "_SHARD_BYTES", 8000)
    models.save(model, tmp_path)
    next(tmp_path.glob("model-*-00001-of-*")).unlink()
    with pytest.raises(FileNotFoundError, match=f"which should hold {EMBEDDING}"):
        models.load(tmp_path)


@pytest.mark.parametrize(("old_shard", "new_shard"), list(itertools.product([16000, 2**30], repeat=2)))
def test_an_interrupted_save_leaves_the_old_checkpoint(model, tmp_path, monkeypatch, old_shard, new_shard):
    """Interrupts at each rename in turn, until a save gets through."""
    monkeypatch.setattr(_save, "_SHARD_BYTES", old_shard)
    models.save(model, tmp_path)
    (tmp_path / "notes.txt").write_text("the user's own")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    new = random_model("mamba", {"state_size": 2})
    monkeypatch.setattr(_save, "_SHARD_BYTES", new_shard)
    replace = os.replace
    for allowed in itertools.count():
        renames = itertools.count()

        def interrupted(source, target, renames=renames, allowed=allowed):
            if next(renames) == allowed:
                raise KeyboardInterrupt
            replace(source, target)

        monkeypatch.setattr(os, "replace", interrupted)
        try:
            models.save(new, tmp_path)
            break
        except KeyboardInterrupt:
            assert {path: path.read_bytes() for path in before} == before
    assert allowed >= 2
    assert_same_weights(models.load(tmp_path), new)
    assert len(list(tmp_path.iterdir())) == allowed + 1  # one file for each rename, and the notes
