"""Opens files like those that users have stored. If these tests fail, so do their files: fix the code, not the data.

`checkpoint/` and the logits in `checkpoint.safetensors` were written by `transformers`, and
`checkpoint-state.safetensors` is that model's state before the last two tokens. Each file in `layers/` has a layer's
parameters, its state after a prompt, a further input `x`, and the output `y`. `layouts/` lists the parameters and the
state of further families. `tests/mamba3/test_family.py` opens the two checkpoints of Mamba-3.
"""

from pathlib import Path

import jax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jax_ssm
from jax_ssm import models, nn
from tests.models.families import random_model
from tests.support.accuracy import assert_close

HERE = Path(__file__).parent
LAYERS = {
    "Mamba": lambda: nn.Mamba(8, state_size=4, use_bias=True, use_norms=True, use_norm_scales=True, rngs=nnx.Rngs(0)),
    "Mamba2": lambda: nn.Mamba2(8, state_size=4, head_dim=4, num_groups=2, use_bias=True, rngs=nnx.Rngs(0)),
    "Mamba3": lambda: nn.Mamba3(8, state_size=8, head_dim=4, num_groups=2, rank=2, use_bias=True, rngs=nnx.Rngs(0)),
    "GatedDeltaNet": lambda: nn.GatedDeltaNet(
        8, num_heads=4, num_key_heads=2, head_dim=4, key_dim=3, use_bias=True, use_conv_bias=True, rngs=nnx.Rngs(0)
    ),
    "Attention": lambda: nn.Attention(
        8, num_heads=2, num_kv_heads=1, head_dim=8, rope=jax_ssm.Rope(8), use_bias=True, rngs=nnx.Rngs(0)
    ),
    "Attention-gated": lambda: nn.Attention(8, num_heads=2, qk_norm="head", output_gate="feature", rngs=nnx.Rngs(0)),
}


def by_name(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def parameters(module):
    return by_name(nnx.to_pure_dict(nnx.state(module)))


def like_stored(like, stored):
    """The stored arrays in the structure of `like`, whose names, shapes and dtypes they must have."""
    assert {name: (a.shape, a.dtype) for name, a in by_name(like).items()} == {
        name: (a.shape, a.dtype) for name, a in stored.items()
    }
    return jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in by_name(like)])


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer(kind):
    stored = load_file(HERE / "layers" / f"{kind}.safetensors")
    x, y = stored.pop("x"), stored.pop("y")
    structure, empty = nnx.split(nnx.eval_shape(LAYERS[kind]))
    sizes = (2, 8) if kind.startswith("Attention") else (2,)
    like = {"parameters": nnx.to_pure_dict(empty), "state": jax.eval_shape(lambda: LAYERS[kind]().init_state(*sizes))}
    filled = like_stored(like, stored)
    got, _ = jax.jit(lambda filled: nnx.merge(structure, filled["parameters"]).extend(x, filled["state"]))(filled)
    assert_close(got, y, 1e-5)


def test_a_layer_of_experts():
    """It has no state."""
    stored = load_file(HERE / "layers" / "Experts.safetensors")
    x, y = stored.pop("x"), stored.pop("y")
    sizes = {"hidden_features": 3, "num_experts": 4, "top_k": 2, "shared_features": 5, "latent_features": 6}
    flags = dict.fromkeys(("selection_bias", "shared_gate", "use_bias"), True)
    structure, empty = nnx.split(nnx.eval_shape(lambda: nn.Experts(8, **sizes, **flags, rngs=nnx.Rngs(0))))
    filled = like_stored({"parameters": nnx.to_pure_dict(empty)}, stored)
    assert_close(jax.jit(lambda filled: nnx.merge(structure, filled["parameters"])(x))(filled), y, 1e-5)


def test_a_checkpoint():
    stored, model = load_file(HERE / "checkpoint.safetensors"), models.load(HERE / "checkpoint")
    assert_close(jax.jit(models.CausalLM.__call__)(model, stored["tokens"]), stored["logits"], 1e-4)
    layout = [f"{name} {x.shape}" for name, x in parameters(model).items()]
    assert layout == (HERE / "parameters.txt").read_text().splitlines()


def test_a_models_state():
    stored, model = load_file(HERE / "checkpoint.safetensors"), models.load(HERE / "checkpoint")
    arrays, like = load_file(HERE / "checkpoint-state.safetensors"), model.init_state(*stored["tokens"].shape)
    assert by_name(like).keys() == arrays.keys()
    state = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in by_name(like)])
    logits, _ = jax.jit(models.CausalLM.extend)(model, stored["tokens"][:, -2:], state)
    assert_close(logits, stored["logits"][:, -2:], 1e-4)


def test_the_entries_of_a_layers_state():
    """Orbax records the empty entries too, and a pickle passes all three to the class in this order."""
    [layer] = jax.eval_shape(lambda: random_model("mamba2", {"num_hidden_layers": 1}).init_state(1, 0)).layers
    entries = jax.tree.leaves_with_path(layer, is_leaf=lambda x: x is None)
    assert [jax.tree_util.keystr(path) for path, _ in entries] == [".mamba.conv", ".mamba.ssm", ".keys", ".values"]
    assert jax.tree.structure(type(layer).__new__(type(layer), layer.mamba, None, None)) == jax.tree.structure(layer)


def layout(family):
    model = random_model(family)
    arrays = parameters(model) | by_name({"state": jax.eval_shape(lambda: model.init_state(2, 8))})
    return [f"{name} {x.shape}" for name, x in arrays.items()]


@pytest.mark.parametrize("family", ["jamba", "lfm3"])
def test_the_layout_of_a_family(family):
    assert layout(family) == (HERE / "layouts" / f"{family}.txt").read_text().splitlines()
