"""Whole sequences in bfloat16, where the norms add to the residual stream and stay outside the checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm import models
from jax_ssm.models import _stream
from jax_ssm.models._layer import Layer
from jax_ssm.nn import MeshAxes
from tests.models.families import CONFIGS, random_model, random_tokens
from tests.support.accuracy import assert_close
from tests.support.meshes import cpu_mesh, place, run

TOKENS = random_tokens(2, 12)
IDS = np.array([[0] * 5 + [1] * 7, [-1] * 2 + [2] * 9 + [-1]], np.int32)
ROUNDINGS = 2**-5  # 16 of them, along the path from the loss to a weight


class Subclass(Layer):
    def __call__(self, x, state, batch):
        return super().__call__(x / 2, state, batch)


def train(model, tokens=TOKENS, ids=IDS):
    loss, gradients = nnx.value_and_grad(lambda model: model.loss(tokens, segment_ids=ids))(model)
    return loss, jax.tree.leaves(gradients)


def test_the_gradients_are_those_of_whole_layers(monkeypatch):
    """With Granite's multipliers, and a layer in the middle that must be called as a whole."""
    config = {"num_hidden_layers": 3, "layer_types": ["attention"] * 3}
    model = random_model("granitemoehybrid", config, dtype=jnp.bfloat16, remat=True)
    model.layers[1].__class__ = Subclass
    got = jax.jit(train).trace(model)
    monkeypatch.setattr(_stream, "serves", lambda dtype, width: False)
    want = jax.jit(lambda model: train(model)).trace(model)
    assert ["add_norm" in str(each.jaxpr) for each in (got, want)] == [True, False]
    assert_close(*(each.lower().compile()(model) for each in (got, want)), ROUNDINGS)


def test_remat_keeps_each_parts_input_in_bfloat16():
    def kept(layers):
        config = CONFIGS["llama"] | {"num_hidden_layers": layers}
        model = nnx.eval_shape(lambda: models.CausalLM(config, dtype=jnp.bfloat16, remat=True, rngs=nnx.Rngs(0)))
        pull = jax.eval_shape(lambda model: jax.vjp(lambda model: model.loss(TOKENS), model)[1], model)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull) if x.shape[:2] == TOKENS.shape)

    assert kept(2) - kept(1) == 2 * TOKENS.size * (2 * CONFIGS["llama"]["hidden_size"] + 4)


def test_a_replacement_keeps_its_state_between_calls():
    model = random_model("llama", {"num_hidden_layers": 1}, dtype=jnp.bfloat16, remat=True)
    mlp = model.layers[0].mlp
    mlp.out_proj = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mlp.out_proj)
    step = nnx.jit(train)
    assert step(model)[0] != step(model)[0]


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_on_a_mesh(mode, tmp_path):
    options = {"dtype": jnp.bfloat16, "remat": True}
    with jax.default_device(jax.devices("cpu")[0]):
        models.save(random_model("llama", {"num_hidden_layers": 1}), tmp_path)
        want = jax.device_get(jax.jit(train)(models.load(tmp_path, **options)))
    with jax.set_mesh(mesh := cpu_mesh(mode, data=2, model=2)):
        model = models.load(tmp_path, mesh_axes=MeshAxes(fsdp="data", tensor="model"), **options)
        got, _ = run(train, model, *place(mesh, (TOKENS, IDS), (P("data"), P("data"))))
    assert_close(got, want, ROUNDINGS)
