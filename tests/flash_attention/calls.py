"""Builds calls of `attention` whose padding is NaN, and compares them with the reference."""

import jax
import numpy as np

import jax_ssm
from tests.support.accuracy import assert_all_match, normal, with_gradients


def real_tokens(b, t, *, lengths=None, segment_ids=None, offsets=None, **_):
    token = np.broadcast_to(np.arange(t), (b, t))
    if lengths is not None:
        return token < lengths[:, None]
    if offsets is not None:
        return (token >= offsets[0]) & (token < offsets.max())
    return token >= 0 if segment_ids is None else segment_ids >= 0


def operands(b, t, h=2, g=1, p=16, dtype="bfloat16", *, seed=0, **layout):
    rng, real = np.random.default_rng(seed), real_tokens(b, t, **layout)
    xs = {name: normal(rng, (b, t, heads, p), dtype) for name, heads in zip("qkv", (h, g, g), strict=True)}
    for x in xs.values():
        x[~real] = np.nan
    return xs


def ids(*rows):
    """`segment_ids` from rows of (id, count) pairs."""
    return np.int32([np.repeat(*zip(*row, strict=True)) for row in rows])


def assert_agrees(implementation, sizes, layouts=({},), **static):
    """Checks the output and all gradients for each of `layouts`, which share one program."""
    calls = [(operands(*sizes, seed=seed, **layout), layout | static) for seed, layout in enumerate(layouts)]
    outs = assert_all_match(jax_ssm.attention, jax_ssm.reference.attention, calls, implementation=implementation)
    for out, layout in zip(outs, layouts, strict=True):
        assert not np.asarray(out)[~real_tokens(*sizes[:2], **layout)].any()


def _both_passes(xs, d_out, layout, **static):
    out, gradients = with_gradients(lambda xs: jax_ssm.attention(**xs, **layout, **static))(xs, d_out)
    return {"out": out} | {f"d_{name}": x for name, x in gradients.items()}


_compiled = jax.jit(_both_passes, static_argnames=("implementation", "causal", "window", "scale"))


def both_passes(xs, d_out, layout, **static):
    """The output and the gradients by name, in float32."""
    return {name: np.float32(x) for name, x in _compiled(xs, d_out, layout, **static).items()}
