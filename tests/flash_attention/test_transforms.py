"""`attention` under JAX's transformations, and what it costs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm._ops.flash_attention import xla
from jax_ssm._ops.flash_attention.ranges import Rows, ranges
from tests.flash_attention.calls import ids, operands
from tests.support.accuracy import assert_close, assert_matches, in_float64

ROWS = ids([(0, 9), (-1, 3), (0, 8), (1, 20)], [(2, 40)], [(-1, 5), (0, 35)], [(0, 1), (1, 30), (-1, 9)])
LAYOUTS = {
    "segment_ids": ROWS.reshape(2, 2, 40),
    "lengths": np.int32([[40, 7], [0, 33]]),
    "offsets": np.int32([[0, 9, 40], [3, 3, 30]]),
}


@pytest.mark.parametrize("option", LAYOUTS)
def test_vmap(implementation, option):
    """Queries and the layout are mapped. The keys and values are shared, so their gradients are sums."""

    def mapped(op):
        def call(q, k, v, layout, **static):
            return jax.vmap(lambda q, layout: op(q, k, v, **{option: layout}, **static), (1, 0))(q, layout)

        return call

    b = 1 if option == "offsets" else 2
    xs = operands(b, 40, 1) | {"q": operands(2 * b, 40, 1, seed=1)["q"].reshape(b, 2, 40, 1, 16)}
    ops = mapped(jax_ssm.attention), mapped(jax_ssm.reference.attention)
    assert_matches(*ops, xs, layout=LAYOUTS[option], window=12, implementation=implementation)


def test_vmap_of_gradients_in_a_checkpointed_scan(implementation):
    def gradients(op, xs, segment_ids):
        def loss(xs, segment_ids):
            layer = jax.checkpoint(lambda q, _: (op(q, xs["k"], xs["v"], segment_ids=segment_ids), None))
            return jnp.square(jax.lax.scan(layer, xs["q"], length=2)[0].astype(jnp.float32)).sum()

        return jax.vmap(jax.vmap(jax.grad(loss)))(xs, segment_ids)

    xs = {name: x.reshape(2, 2, 1, 40, 1, 16) for name, x in operands(4, 40, 1, segment_ids=ROWS).items()}
    arguments = xs, ROWS.reshape(2, 2, 1, 40)
    got = jax.jit(functools.partial(gradients, functools.partial(jax_ssm.attention, implementation=implementation)))
    want = in_float64(functools.partial(gradients, jax_ssm.reference.attention), *arguments)
    assert_close(got(*arguments), want, 1e-2)  # four passes in a row, each rounded


@pytest.mark.parametrize("wanted", ["q", "v"])
def test_one_gradient_alone(implementation, wanted):
    xs = operands(1, 40, 2, segment_ids=ROWS[:1])
    others = {name: x for name, x in xs.items() if name != wanted}
    ops = jax_ssm.attention, jax_ssm.reference.attention
    assert_matches(*ops, {wanted: xs[wanted]}, **others, segment_ids=ROWS[:1], implementation=implementation)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(xla, "BLOCK", 16)


DERIVATIVES = {
    "forward": lambda f, x: jax.jvp(f, (x,), (x,))[1],
    "forward over reverse": lambda f, x: jax.jvp(jax.grad(f), (x,), (x,))[1],
    "reverse over reverse": lambda f, x: jax.grad(lambda x: jnp.square(jax.grad(f)(x)["k"]).sum())(x),
    "reverse over forward": lambda f, x: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[1])(x),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives_on_xla(derivative):
    def derive(op, xs):
        return DERIVATIVES[derivative](lambda xs: jnp.sin(op(**xs, segment_ids=ROWS[:1])).sum(), xs)

    xs = operands(1, 40, 2, 1, 4, "float32", segment_ids=ROWS[:1])
    got = in_float64(functools.partial(derive, functools.partial(jax_ssm.attention, implementation="xla")), xs)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(got))
    assert_close(got, in_float64(functools.partial(derive, jax_ssm.reference.attention), xs), 1e-10)


@pytest.mark.anywhere
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives_by_default(derivative):
    def derive(op, xs):
        return DERIVATIVES[derivative](lambda xs: jnp.sin(op(**xs).astype(jnp.float32)).sum(), xs)

    xs = operands(1, 12, 2, 1, 8, "float16")
    got = jax.jit(functools.partial(derive, jax_ssm.attention))(xs)
    assert_close(got, in_float64(functools.partial(derive, jax_ssm.reference.attention), xs), 1e-2)


def test_cuda_refuses_higher_derivatives():
    def loss(xs):
        return jax_ssm.attention(**xs, implementation="cuda").sum()

    with pytest.raises(TypeError, match='higher derivatives need implementation="xla"'):
        jax.eval_shape(functools.partial(DERIVATIVES["forward over reverse"], loss), operands(1, 12, 1))


@pytest.mark.usefixtures("small_blocks")
def test_xla_skips_the_blocks_that_no_query_sees(monkeypatch):
    visits, logits = [], xla._logits

    def counted(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return logits(*arguments)

    monkeypatch.setattr(xla, "_logits", counted)
    segment_ids = ids([(0, 32), (-1, 16), (1, 32)])
    key_range, query_range = ranges(Rows(1, 80, None, jnp.asarray(segment_ids), None), causal=True, window=None)
    jax.block_until_ready(xla.forward(**operands(1, 80), key_range=key_range, query_range=query_range, scale=1.0))
    jax.effects_barrier()
    assert len(visits) == 6  # of 25


def test_memory_is_linear_in_the_tokens(implementation):
    def scratch(t):
        def loss(q, k, v, segment_ids):
            out = jax_ssm.attention(q, k, v, segment_ids=segment_ids, implementation=implementation)
            return jnp.square(out).sum()

        x, segment_ids = jax.ShapeDtypeStruct((1, t, 2, 64), jnp.bfloat16), jax.ShapeDtypeStruct((1, t), jnp.int32)
        return jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x, segment_ids).compile().memory_analysis()

    t = 2**17
    assert scratch(t).temp_size_in_bytes < 16 * t * 2 * 64 * 4  # 16 copies of q in float32; a mask would be 256


def test_strict_promotion_and_64_bit_ids():
    """The ids differ only above their low 32 bits."""
    xs, small = operands(1, 6), np.int32([[0, 0, -1, 1, 1, 1]])
    op = jax.jit(functools.partial(jax_ssm.attention, window=2, implementation="xla"))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = op(**xs, segment_ids=np.int64(small) << 32)
        for layout in ({}, {"lengths": np.int64([3])}, {"offsets": np.int64([1, 3])}):
            jax.jit(jax.grad(lambda xs, layout: op(**xs, **layout).sum())).lower(operands(1, 600), layout)
    np.testing.assert_array_equal(got, op(**xs, segment_ids=small))
