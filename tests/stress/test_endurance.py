"""Long runs, and calls from several threads."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ssm
from jax_ssm import KVCache, Rope, nn
from tests.attention.calls import arguments
from tests.support.accuracy import assert_close, normal
from tests.support.meshes import training
from tests.support.recurrent import subjects

STEPS, STEPS_OF_A_CALL = 100_000, 100


def build(kind, implementation):
    options = {"implementation": implementation, "rngs": nnx.Rngs(0)}
    if kind == "Attention":
        layer = nn.Attention(64, num_heads=2, num_kv_heads=1, rope=Rope(32), **options)
        return layer, lambda: KVCache.zeros(1, 256, 1, 32, jnp.float32, ring=True)
    layer = getattr(nn, kind)(64, **options)
    return layer, lambda: layer.init_state(1)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["Mamba", "Mamba2", "Attention"])
def test_decoding_neither_leaks_nor_drifts(cuda, kind):
    layer, empty = build(kind, cuda)
    x = normal(np.random.default_rng(0), (1, STEPS, 64))
    want_y, want_state = jax.jit(type(layer).extend)(layer, x, empty())

    @functools.partial(jax.jit, donate_argnums=0)
    def decode(state, tokens):
        return jax.lax.scan(lambda state, token: layer.extend(token[None, None], state)[::-1], state, tokens)

    state, used = empty(), []
    for tokens in x[0].reshape(-1, STEPS_OF_A_CALL, 64):
        state, y = jax.block_until_ready(decode(state, tokens))
        used.append(jax.devices()[0].memory_stats()["bytes_in_use"])
    assert min(used[-100:]) <= min(used[:100])  # a reading may include a buffer that is about to be freed
    assert_close((y[:, 0, 0], state), (want_y[0, -STEPS_OF_A_CALL:], want_state), 1e-4)


@pytest.mark.gpu
def test_threads_get_the_bits_that_one_gets(cuda):
    calls = [
        functools.partial(jax.jit(training(functools.partial(subject, implementation=cuda))), operands)
        for subject in subjects().values()
        for operands in [subject.operands(2, 700, "bfloat16", states=2)]
    ]
    attend = jax.jit(functools.partial(jax_ssm.decode_attention, implementation=cuda))
    calls += [functools.partial(attend, **arguments([900, 33], t, 1024, p=64, dtype="bfloat16")) for t in (1, 100)]

    def bits(call):
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(call())]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(bits, 20 * calls))
    assert together == 20 * [bits(call) for call in calls]
