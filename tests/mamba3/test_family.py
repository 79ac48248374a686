"""Mamba-3 as a model, in its authors' format.

The folders `tests/stored/mamba3-*` hold random weights under the authors' names. The logits beside them come from the
PyTorch code of mamba-ssm 2.3.2.post1: its block, its MLP, its layer's `step`, and its references for that step's two
kernels. The activation of `A` was replaced by the one that the published checkpoints use.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_ssm import models
from jax_ssm.models._checkpoint.abstract import abstract_model
from jax_ssm.serving import Engine, Sampling
from tests.support.accuracy import assert_close

STORED = Path(__file__).parents[1] / "stored"
SMALL = {"model_type": "mamba3", "vocab_size": 8, "d_model": 32, "n_layer": 1}


@pytest.mark.parametrize("kind", ["siso", "mimo"])
def test_the_authors_logits_and_a_round_trip(kind, tmp_path):
    folder, stored = STORED / f"mamba3-{kind}", load_file(STORED / f"mamba3-{kind}.safetensors")
    model = models.load(folder)
    assert_close(jax.jit(models.CausalLM.__call__)(model, stored["tokens"]), stored["logits"], 1e-5)

    models.save(model, tmp_path)
    got, want = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    assert got == want | {"vocab_size": 32}  # with its padding
    assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, folder)), 0)


def test_a_vocabulary_that_is_no_multiple_is_not_padded_again(tmp_path):
    model = models.load(STORED / "mamba3-siso")
    model.resize_vocabulary(21)
    models.save(model, tmp_path)
    assert models.load(tmp_path).vocabulary == 21
    assert "pad_token_id" not in (tmp_path / "config.json").read_text()


def test_the_sizes_of_the_published_187m():
    ssm = {"layer": "Mamba3", "is_mimo": True, "mimo_rank": 4, "chunk_size": 16, "is_outproj_norm": False}
    sizes = {"vocab_size": 128256, "d_model": 768, "d_intermediate": 1264, "n_layer": 12, "ssm_cfg": ssm}
    assert round(sum(x.size for x in jax.tree.leaves(nnx.state(abstract_model(SMALL | sizes)))) / 1e6) == 187


def test_both_output_matrices_start_scaled_by_the_depth():
    [layer] = jax.jit(lambda: models.CausalLM(SMALL | {"d_intermediate": 8}, rngs=nnx.Rngs(0)))().layers
    for kernel in layer.mamba.out_proj.kernel[...], layer.mlp.out_proj.kernel[...]:
        assert np.abs(kernel).max() == pytest.approx((2 * len(kernel)) ** -0.5, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssm_cfg": {"is_outproj_norm": True}}, "is_outproj_norm is true"),
        ({"ssm_cfg": {"d_conv": 4}}, "ssm_cfg has the unknown key d_conv. It may have d_state"),
        ({"ssm_cfg": {"d_state": 7}}, "d_state is 7, but must be even"),
        ({"ssm_cfg": {"headdim": 5}}, "headdim is 5, but must divide"),
        ({"ssm_cfg": {"ngroups": 3}}, "ngroups is 3, but must divide"),
        ({"ssm_cfg": {"dt_min": 1}}, "dt_min is 1.0, but must be at most"),
        ({"ssm_cfg": {"is_mimo": True, "mimo_rank": 1}}, "mimo_rank is 1"),
        ({"is_mimo": True}, "is_mimo at its top level. Move it into ssm_cfg"),
        ({"tie_word_embeddings": False}, "rename it to tie_embeddings"),
        ({"attn_layer_idx": [0]}, r"attn_layer_idx is \[0\]"),
    ],
)
def test_a_refusal_names_the_key(changes, message):
    with pytest.raises(ValueError, match=message):
        abstract_model(SMALL | changes)


@pytest.mark.anywhere
def test_the_engine_follows_the_model():
    """The long prompt takes several steps, while the short ones decode."""
    model, prompts = models.load(STORED / "mamba3-mimo"), [[3, 9], list(range(30)) * 2, [5]]
    engine = Engine(model, max_requests=2, max_length=80, step_tokens=32)
    outputs = engine.generate(prompts, Sampling(max_new_tokens=4, logprobs=0, eos_id=()))
    texts = [prompt + list(output.tokens) for prompt, output in zip(prompts, outputs, strict=True)]
    want = jax.jit(models.CausalLM.log_probs)(model, np.array([text + [0] * (64 - len(text)) for text in texts]))
    for prompt, output, row in zip(prompts, outputs, np.asarray(want), strict=True):
        assert_close(np.array(output.logprobs), row[len(prompt) :][:4], 1e-4)
