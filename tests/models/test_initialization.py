"""A model starts as its config asks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from tests.models.families import CONFIGS

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 128}
ASKED = {"initializer_range": 0.3, "time_step_min": 0.2, "time_step_max": 0.4}
MAMBA2 = {"model_type": "mamba2", "num_heads": 32, "head_dim": 4, "n_groups": 1, "state_size": 4}


def build(config, **options):
    rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))  # compiles faster than the default
    return nnx.jit(lambda rngs: models.CausalLM(SIZES | config, **options, rngs=rngs))(rngs)


def deviation(parameter):
    return np.asarray(parameter[...], np.float32).std()


@pytest.mark.parametrize("config", [{"model_type": "mamba"}, MAMBA2], ids=["mamba", "mamba2"])
@pytest.mark.parametrize("rescale", [False, True])
def test_the_mamba_families(config, rescale):
    model = build(config | ASKED | {"num_hidden_layers": 2 if rescale else 1, "rescale_prenorm_residual": rescale})
    mamba = model.layers[0].mamba
    steps = np.logaddexp(np.asarray(mamba.dt_bias[...]), 0)
    assert 0.2 <= steps.min() < 0.25
    assert 0.35 < steps.max() <= 0.4
    for parameter in model.embed.embedding, mamba.in_proj["x"].kernel:
        assert deviation(parameter) == pytest.approx(0.3, rel=0.05)
    bound = (128 * len(model.layers)) ** -0.5  # as in transformers, out_proj goes by its fan in
    assert 0.98 * bound < np.abs(mamba.out_proj.kernel[...]).max() <= bound


def test_zeros_are_allowed_since_a_checkpoint_may_have_them():
    model = build({"model_type": "mamba", "initializer_range": 0, "time_step_min": 0, "hidden_size": np.int64(8)})
    assert not model.embed.embedding[...].any()
    steps = np.logaddexp(np.asarray(model.layers[0].mamba.dt_bias[...]), 0)
    assert 1e-4 <= steps.min() < steps.max() <= 0.1


def test_initializer_range_reaches_every_matrix_of_a_hybrid():
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "use_attention_gate": False}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "tie_word_embeddings": False}
    model = build({"model_type": "lfm3"} | sizes | layers | ASKED)
    matrices = [x for x in jax.tree.leaves(model) if x.ndim == 2 and len(x) >= 64]
    assert [deviation(x) for x in matrices] == pytest.approx([0.3] * 16, rel=0.05)


def test_a_norm_that_adds_one_starts_at_zero():
    model = build(CONFIGS["qwen3_5_text"])
    recurrent, attending = model.layers
    for norm in model.norm, recurrent.norm, recurrent.mlp_norm, *attending.attention.norm.values():
        assert not np.any(norm.scale[...])
    assert np.all(np.asarray(recurrent.delta.norm.scale[...]) == 1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_weights_are_the_float32_ones_rounded(dtype):
    narrow, wide = (jax.tree.leaves(build({"model_type": "mamba"}, param_dtype=each)) for each in (dtype, jnp.float32))
    assert {x.dtype for x in narrow} == {np.dtype(dtype), np.dtype(np.float32)}
    for got, want in zip(narrow, wide, strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(want).astype(got.dtype))
