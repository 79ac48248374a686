"""The primitive's rules for derivatives, `vmap` and unused results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.core import toy
from tests.support.accuracy import assert_close
from tests.support.meshes import training

pytestmark = pytest.mark.usefixtures("launches")


def trained(f):
    return lambda *operands: training(lambda xs: f(*xs))(operands)


def in_scan(f):
    return lambda x, a, B: jax.lax.scan(lambda x, a: f(x, a, B), x, jnp.stack([a, -a]))


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.checkpoint, in_scan], ids=["eager", "jit", "remat", "scan"]
)
def test_values_and_gradients(transform):
    operands = toy.operands()
    assert_close(trained(transform(toy.gate))(*operands), jax.jit(trained(transform(toy.plain)))(*operands), 1e-5)


@pytest.mark.parametrize(
    ("axes", "batch"),
    [((0, None, 0), 12), ((2, None, None), 12), ((None, None, 1), 12), ((0, 0, 0), 4), ((None, 1, None), 4)],
    ids=["data", "only x", "only B", "everything", "only the weight"],
)
def test_vmap_folds_into_the_batch_unless_a_weight_is_mapped(axes, batch, launches):
    stacked = toy.operands(lead=[() if axis is None else (3,) for axis in axes])
    operands = [x if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(stacked, axes, strict=True)]

    def both_orders(f):
        return jax.jit(lambda *xs: (jax.vmap(trained(f), axes)(*xs), trained(jax.vmap(f, axes))(*xs)))(*operands)

    assert_close(both_orders(toy.gate), both_orders(toy.plain), 1e-5)
    assert {(kernel, shape[0]) for kernel, shape, _ in launches} == {("forward", batch), ("backward", batch)}


def test_nested_vmap():
    def nested(f):
        return jax.jit(jax.vmap(jax.vmap(trained(f), (0, 0, None)), (0, None, 0)))

    operands = toy.operands(lead=[(2, 3), (3,), (2,)])
    assert_close(nested(toy.gate)(*operands), nested(toy.plain)(*operands), 1e-5)


def test_jacobians_map_the_cotangent_alone():
    x, a, B = toy.operands()
    got, want = (jax.jit(jax.jacrev(lambda a, f=f: f(x, a, B)[1]))(a) for f in (toy.gate, toy.plain))
    assert_close(got, want, 1e-5)


def test_kernels_are_asked_only_for_what_is_used(launches):
    x, a, B = toy.operands()
    jax.jit(lambda x: toy.gate(x, a, B)[1]).lower(x)
    jax.jit(jax.grad(lambda x: toy.gate(x, a, B)[0].sum())).lower(x)
    assert [wanted for *_, wanted in launches] == [{"total"}, {"squashed"}, {"d_x"}]


def test_kernels_never_see_an_empty_axis(launches):
    x, a, B = toy.operands()
    (y, total), gradients = jax.jit(trained(toy.gate))(x[:, :0], a, B[:, :0])
    assert (y.shape, launches) == ((4, 0, 8), [])
    assert not total.any()
    assert not gradients[1].any()


def test_only_xla_has_forward_mode_and_higher_derivatives():
    x, a, B = toy.operands()

    def forward_mode(f):
        return jax.jit(lambda x: jax.jvp(lambda x: f(x, a, B), (x,), (x,)))(x)

    def hessian(f):
        return jax.jit(jax.hessian(lambda a: f(x, a, B)[1].sum()))(a)

    for derivative, name in ((forward_mode, "forward-mode"), (hessian, "higher")):
        with pytest.raises(TypeError, match=f'^gate: {name} derivatives need implementation="xla"'):
            derivative(toy.gate)
        assert_close(derivative(functools.partial(toy.gate, implementation="xla")), derivative(toy.plain), 1e-5)
