"""Opens files like those that users have stored. If these tests fail, so do their files: fix the code, not the data.

`checkpoint/` and the logits in `checkpoint.safetensors` were written by `transformers`. Each file in `layers/` has a
layer's parameters, its state after a prompt, a further input `x`, and the output `y`.
"""

from pathlib import Path

import jax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jax_ssm
from jax_ssm import models, nn
from tests.support.accuracy import assert_close

HERE = Path(__file__).parent
LAYERS = {
    "Mamba": lambda: nn.Mamba(8, state_size=4, use_bias=True, use_norms=True, use_norm_scales=True, rngs=nnx.Rngs(0)),
    "Mamba2": lambda: nn.Mamba2(8, state_size=4, head_dim=4, num_groups=2, use_bias=True, rngs=nnx.Rngs(0)),
    "Attention": lambda: nn.Attention(
        8, num_heads=2, num_kv_heads=1, head_dim=8, rope=jax_ssm.Rope(8), use_bias=True, rngs=nnx.Rngs(0)
    ),
}


def by_name(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def parameters(module):
    return by_name(nnx.to_pure_dict(nnx.state(module)))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer(kind):
    stored = load_file(HERE / "layers" / f"{kind}.safetensors")
    x, y = stored.pop("x"), stored.pop("y")
    structure, empty = nnx.split(nnx.eval_shape(LAYERS[kind]))
    sizes = (2, 8) if kind == "Attention" else (2,)
    like = {"parameters": nnx.to_pure_dict(empty), "state": jax.eval_shape(lambda: LAYERS[kind]().init_state(*sizes))}
    assert {name: (a.shape, a.dtype) for name, a in by_name(like).items()} == {
        name: (a.shape, a.dtype) for name, a in stored.items()
    }
    filled = jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in by_name(like)])
    got, _ = jax.jit(lambda filled: nnx.merge(structure, filled["parameters"]).extend(x, filled["state"]))(filled)
    assert_close(got, y, 1e-5)


def test_a_checkpoint():
    stored, model = load_file(HERE / "checkpoint.safetensors"), models.load(HERE / "checkpoint")
    assert_close(jax.jit(models.CausalLM.__call__)(model, stored["tokens"]), stored["logits"], 1e-4)
    layout = [f"{name} {x.shape}" for name, x in parameters(model).items()]
    assert layout == (HERE / "parameters.txt").read_text().splitlines()
