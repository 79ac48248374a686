"""`remat` with a policy, and the names that the manual lists for one."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jax_ssm import models
from tests.models.families import CONFIGS, random_model, random_tokens
from tests.support.accuracy import assert_close

TOKENS = random_tokens(2, 64)
NAMES = {
    "mamba": ("in_proj", "causal_conv1d", "selective_scan", "kernel"),
    "bamba": ("in_proj", "causal_conv1d", "ssd", "attention", "residual", "mlp"),
    "qwen3_5_text": ("in_proj", "causal_conv1d", "gated_delta_rule", "gated_norm", "attention"),
}
keep = jax.checkpoint_policies.save_only_these_names


def abstract(family, **options):
    return nnx.eval_shape(lambda: models.CausalLM(CONFIGS[family], **options, rngs=nnx.Rngs(0)))


def loss(model):
    return model.loss(TOKENS)


def test_a_policy_keeps_more_and_changes_no_gradient():
    pair = [random_model("llama", remat=remat) for remat in (True, keep("mlp"))]
    kept = [jax.tree.leaves(jax.eval_shape(lambda model: jax.vjp(loss, model)[1], each)) for each in pair]
    config = CONFIGS["llama"]
    extra = 2 * config["num_hidden_layers"] * TOKENS.size * config["intermediate_size"]
    assert sum(x.size for x in kept[1]) - sum(x.size for x in kept[0]) == extra
    assert_close(*(jax.tree.leaves(jax.jit(jax.grad(loss))(each)) for each in pair), 1e-5)


@pytest.mark.parametrize("family", NAMES)
def test_no_kernel_runs_again_if_the_policy_keeps_every_name(family, cuda_calls):
    offered = set()

    def policy(primitive, *values, **parameters):
        offered.add(parameters.get("name"))
        return keep(*NAMES[family])(primitive, *values, **parameters)

    def kernels(remat):
        dtype = jnp.float16 if "residual" in NAMES[family] else jnp.bfloat16
        calls = cuda_calls(jax.grad(loss), abstract(family, dtype=dtype, remat=remat))
        return collections.Counter(re.search(r"@jax_ssm_(\w+)", line)[1] for line in calls)

    assert kernels(policy) == kernels(False) != {}
    assert offered >= set(NAMES[family])
