"""The layers in Flax Linen, and the ops in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_ssm
from jax_ssm import nn
from tests.support.accuracy import assert_close, normal


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.Mamba, {"state_size": 4}), (nn.Mamba2, {"state_size": 4, "head_dim": 8})]
)
def test_a_layer_inside_linen(kind, options):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x + nnx.bridge.to_linen(kind, 8, name="mixer", **options)(x)

    x = normal(np.random.default_rng(0), (2, 5, 8))
    variables = jax.jit(Block().init)(jax.random.key(0), x)
    layer = nnx.eval_shape(lambda: kind(8, **options, rngs=nnx.Rngs(0)))
    nnx.update(layer, variables["params"]["mixer"])

    got = jax.jit(jax.value_and_grad(lambda variables: (Block().apply(variables, x) ** 2).sum()))(variables)
    want = jax.jit(jax.value_and_grad(lambda layer: ((x + layer(x)) ** 2).sum()))(layer)
    assert_close((got[0], got[1]["params"]["mixer"]), (want[0], nnx.to_pure_dict(nnx.state(want[1]))), 1e-5)


def test_the_ops_inside_equinox():
    class Mixer(eqx.Module):
        """For one sequence, as is Equinox's custom."""

        taps: jax.Array
        A: jax.Array

        def __call__(self, x, ops):
            x, _ = ops.causal_conv1d(x[None], self.taps, activation="silu")
            x = x.reshape(1, -1, 2, 4)
            return ops.ssd(x, x[..., 0], self.A, x, x, dt_softplus=True)[0].sum()

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(mixer, batch, ops):
        return jax.vmap(lambda x: mixer(x, ops))(batch).sum()

    rng = np.random.default_rng(0)
    mixer, batch = Mixer(jnp.asarray(normal(rng, (3, 8))), jnp.array([-1.0, -0.1])), normal(rng, (2, 5, 8))
    assert_close(loss(mixer, batch, jax_ssm), loss(mixer, batch, jax_ssm.reference), 1e-4)
