"""The recurrent ops under JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.accuracy import DTYPES, assert_close, in_float64
from tests.support.recurrent import subjects


def loss_of(f):
    return lambda operands: sum(jnp.sin(y).sum() for y in f(operands))


def both(subject, implementation):
    """The op and its reference, as functions of the operands."""

    def reference(operands, **options):
        return subject.reference(**operands, **subject.options, **options)

    return functools.partial(subject, implementation=implementation), reference


def test_eager_gradients(subject, implementation):
    op, reference = both(subject, implementation)
    operands = subject.operands(2, 20)
    assert_close(jax.grad(loss_of(op))(operands), in_float64(jax.grad(loss_of(reference)), operands), 1e-4)


@pytest.mark.parametrize("result", [0, 1], ids=["y", "state"])
def test_one_cotangent_and_one_gradient(subject, implementation, result):
    def gradient(f):
        return lambda operands: jax.grad(lambda x: jnp.sin(f(operands | {"x": x})[result]).sum())(operands["x"])

    op, reference = both(subject, implementation)
    operands = subject.operands(2, 70, states=2)
    assert_close(jax.jit(gradient(op))(operands), in_float64(gradient(reference), operands), 1e-4)


@pytest.mark.parametrize("weights", [False, True], ids=["folded", "looped"])
def test_vmap_of_grad_and_grad_of_vmap(subject, implementation, weights):
    operands = subject.operands(1, 20, states=2)
    mapped = list(operands) if weights else ["x", "state"]
    operands |= {name: np.stack([operands[name], operands[name] / 2, operands[name] / 3]) for name in mapped}
    axes, offsets = (
        {name: 0 if name in mapped else None for name in operands},
        np.array([[0, 5, 20], [2, 2, 9]] * 2)[:3],
    )

    def program(f):
        def each(operands, offsets):
            return loss_of(functools.partial(f, offsets=offsets))(operands)

        return lambda operands: (
            jax.vmap(jax.grad(each), (axes, 0))(operands, offsets),
            jax.grad(lambda operands: jax.vmap(each, (axes, 0))(operands, offsets).sum())(operands),
        )

    op, reference = both(subject, implementation)
    assert_close(jax.jit(program(op))(operands), in_float64(program(reference), operands), 1e-4)


def test_each_element_of_a_vmap_has_its_own_pool(subject, implementation):
    operands = subject.operands(2, 1, states=3)
    pools, slots = np.stack([operands["state"], -operands.pop("state")]), np.array([[0, 2], [2, 1]])

    def program(f):
        return lambda operands, pools: jax.vmap(lambda pool, slots: f(operands, state=pool, slots=slots))(pools, slots)

    op, reference = both(subject, implementation)
    assert_close(jax.jit(program(op))(operands, pools), in_float64(program(reference), operands, pools), 1e-5)


@pytest.mark.parametrize("t", [1, 40])
def test_a_scan_over_layers_stacks_their_pools(subject, implementation, t):
    operands = subject.operands(2, t, states=16)
    pools = np.stack([operands["state"], -operands.pop("state")])

    def program(f):
        return lambda operands, pools: lax.map(lambda pool: f(operands, state=pool, slots=np.array([5, 2])), pools)

    op, reference = both(subject, implementation)
    assert_close(jax.jit(program(op))(operands, pools), in_float64(program(reference), operands, pools), 1e-5)


def test_checkpoint_inside_scan(subject, implementation):
    def program(f):
        def layers(operands):
            def layer(carry, _):
                y, state = f(operands | {"x": carry[0], "state": carry[1]})
                return (jnp.tanh(y), state), None

            return lax.scan(jax.checkpoint(layer), (operands["x"], operands["state"]), length=2)[0]

        return jax.grad(loss_of(layers))

    op, reference = both(subject, implementation)
    operands = subject.operands(2, 20, states=2)
    assert_close(jax.jit(program(op))(operands), in_float64(program(reference), operands), 1e-4)


def test_xla_has_forward_mode_and_higher_derivatives(subject):
    def program(f):
        gradient = jax.grad(loss_of(f))
        return lambda operands: (
            jax.jvp(f, (operands,), (operands,))[1],
            jax.jvp(gradient, (operands,), (operands,))[1],
            jax.grad(lambda operands: jnp.square(gradient(operands)["x"]).sum())(operands),
        )

    op, reference = both(subject, "xla")
    operands = subject.operands(1, 5, states=1)
    assert_close(jax.jit(program(op))(operands), in_float64(program(reference), operands), 1e-4)


def test_float64_runs_in_float64(subject):
    op, reference = both(subject, "xla")
    operands = subject.operands(1, 70, states=1)
    assert_close(in_float64(op, operands), in_float64(reference, operands), 1e-13)


@pytest.mark.parametrize("t", [1, 40])
def test_a_donated_pool_is_updated_in_place(subject, implementation, t):
    operands = subject.operands(2, t, states=4096)
    pool, slots = operands.pop("state"), np.array([5, 4000], np.int32)
    step = jax.jit(
        lambda pool, xs, i: subject(xs, state=pool, slots=i, implementation=implementation), donate_argnums=0
    )
    memory = step.lower(pool, operands, slots).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 2


@pytest.mark.parametrize("op", ["ssd", "delta"])
def test_one_token_does_not_copy_a_donated_pool_of_matrices(op, cuda):
    case, slots = subjects()[op], np.array([7, 3], np.int32)
    operands = case.operands(2, 1, states=512)
    pool = operands.pop("state")
    step = jax.jit(lambda xs, pool: case(xs, state=pool, slots=slots, implementation=cuda), donate_argnums=1)
    memory = step.lower(operands, pool).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes // 8


def test_unused_results_are_not_written(subject, cuda_calls):
    operands = subject.operands(2, 40)
    (inference,) = cuda_calls(lambda operands: subject(operands)[0], operands)
    assert "y" in re.search(r'results = "(.*?)"', inference)[1].split()
    assert "state " not in inference
    training = cuda_calls(jax.grad(lambda operands: jnp.sin(subject(operands)[0]).sum()), operands)
    assert len(training) >= 2
    assert not any("state " in call for call in training)


@pytest.mark.parametrize("first", range(3))
def test_operands_of_mixed_dtypes_need_no_implicit_promotion(subject, first):
    operands = subject.operands(1, 4, states=1)
    mixed = {name: x.astype(jnp.dtype(DTYPES[i % 3])) for i, (name, x) in enumerate(operands.items(), first)}
    for f in both(subject, "xla"):
        y, state = jax.jit(f).lower(mixed).out_info
        assert (y.dtype, state.dtype) == (mixed["x"].dtype, mixed["state"].dtype)
