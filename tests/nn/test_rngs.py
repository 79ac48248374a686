"""Whatever draws parameters says what to pass as `rngs`."""

import functools

import jax
import pytest
from flax import nnx

from jax_ssm import models, nn

CONFIG = {"model_type": "mamba3", "vocab_size": 8, "d_model": 32, "n_layer": 1}
BUILDERS = {
    **{layer.__name__: functools.partial(layer, 32) for layer in (nn.Mamba, nn.Mamba2, nn.Mamba3)},
    "GatedDeltaNet": functools.partial(nn.GatedDeltaNet, 32, num_heads=2),
    "Attention": functools.partial(nn.Attention, 32, num_heads=2),
    "Experts": functools.partial(nn.Experts, 32, hidden_features=8, num_experts=2, top_k=1),
    "CausalLM": functools.partial(models.CausalLM, CONFIG),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_seed_a_key_or_other_streams_are_refused(name):
    for rngs in 0, None, jax.random.key(0), nnx.Rngs(dropout=0):
        with pytest.raises(TypeError, match=rf"{name}: rngs is .*nnx\.Rngs"):
            BUILDERS[name](rngs=rngs)
