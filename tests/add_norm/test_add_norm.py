"""The addition to the residual stream and the norm after it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm._ops.add_norm.api import add_norm
from jax_ssm._ops.project.api import Norm
from jax_ssm.reference._recurrence import widen
from tests.support.accuracy import LIMITS, assert_close, assert_matches, in_float64, normal
from tests.support.meshes import cpu_mesh, place, run, training

LIMIT = LIMITS["bfloat16"][2]


def ours(x, scale, y=None, offset=0.0, multiplier=1.0, implementation=None):
    norm = Norm(scale, 0.01, offset=offset)
    total, copies = add_norm(x, y, norm, multiplier=multiplier, implementation=implementation)
    return total, copies[0]


def reference(x, scale, y=None, offset=0.0, multiplier=1.0):
    dtype = jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype
    x, y, scale = widen(x, jnp.zeros_like(x) if y is None else y, jnp.broadcast_to(scale, x.shape))
    total = x + multiplier * y
    return total, (total / jnp.sqrt((total**2).mean(-1, keepdims=True) + 0.01) * (offset + scale)).astype(dtype)


def operands(shape, y="bfloat16", scale="float32"):
    rng = np.random.default_rng(0)
    given = {"x": normal(rng, shape), "scale": normal(rng, shape[-1:], scale)}
    return given | ({"y": normal(rng, shape, y)} if y else {})


@pytest.mark.parametrize(
    ("shape", "y", "scale", "options"),
    [
        ((2, 3, 2052), "bfloat16", "float32", {}),
        ((2, 300, 24), "bfloat16", "bfloat16", {"offset": 1.0, "multiplier": 0.3}),
        ((1, 5, 8195), None, "bfloat16", {}),
        ((2, 3, 35), "float32", "bfloat16", {"multiplier": 0.3}),
        ((2, 0, 8), "bfloat16", "float32", {}),
    ],
    ids=str,
)
def test_against_the_reference(implementation, shape, y, scale, options):
    given = operands(shape, y, scale)
    given["scale"][:3] = np.array([0, 1e-30, -1e-12]) - options.get("offset", 0)  # the backward pass divides by these
    total, _ = assert_matches(ours, reference, given, **options, implementation=implementation)
    assert_close(total, in_float64(lambda given: reference(**given, **options)[0], given), 1e-6)


@pytest.mark.parametrize("used", [(0, 1, 2, 3, 4), (3,), ()], ids=str)
def test_the_gradients_of_the_copies_add_up(implementation, used):
    def copies(x, y, scale, implementation):
        total, normed = add_norm(x, y, Norm(scale, 0.01), implementation=implementation)
        return total, [normed[i] for i in used]

    def exact(**given):
        total, normed = reference(**given)
        return total, [normed] * len(used)

    assert_matches(copies, exact, operands((2, 300, 24)), implementation=implementation)


def test_a_gain_of_zero_gets_its_gradient(implementation):
    def gradient(f):
        return jax.grad(lambda scale, x, weights: (f(x, scale)[1].astype(x.dtype) * weights).sum())

    x, weights = (normal(np.random.default_rng(seed), (2, 9, 8)) for seed in (0, 1))
    got = jax.jit(gradient(functools.partial(ours, implementation=implementation)))(np.zeros(8, "f"), x, weights)
    assert_close(got, in_float64(gradient(reference), np.zeros(8), x, weights), LIMIT)


def test_the_backward_pass_keeps_no_float32_features():
    kept = jax.eval_shape(lambda given: jax.vjp(lambda given: ours(**given), given)[1], operands((2, 3, 8)))
    assert [x.dtype for x in jax.tree.leaves(kept) if x.shape == (2, 3, 8)] == [jnp.bfloat16]


def _scalar(f):
    return lambda given: sum(jnp.sin(y.astype(given["x"].dtype) / 4).sum() for y in f(**given))


def _forward(f):
    return lambda given: jax.jvp(f, (given,), (jax.tree.map(jnp.cos, given),))[1]


def test_the_gradient_of_each_element_of_a_vmap(implementation):
    def program(f):
        return jax.vmap(jax.grad(_scalar(f)), ({"x": 0, "y": 0, "scale": None},))

    given = operands((3, 2, 5, 16))
    got = jax.jit(program(functools.partial(ours, implementation=implementation)))(given)
    assert_close(got, in_float64(program(reference), given), LIMIT)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: _forward(lambda given: f(**given)),
        lambda f: _forward(jax.grad(_scalar(f))),
        lambda f: jax.grad(lambda given: (jax.grad(_scalar(f))(given)["x"] ** 2).sum()),
    ],
    ids=["forward", "forward over reverse", "reverse over reverse"],
)
def test_other_derivatives(transform):
    given = operands((2, 9, 16))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(jax.jit(transform(ours))(given), in_float64(transform(reference), given), LIMIT)


def test_gradients_have_the_same_bits_on_every_run(cuda):
    call, given = jax.jit(jax.grad(_scalar(functools.partial(ours, implementation=cuda)))), operands((2, 300, 24))
    jax.tree.map(np.testing.assert_array_equal, call(given), call(given))


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_sharding_gathers_nothing(mode):
    mesh, given = cpu_mesh("explicit" if mode == "explicit" else "auto", data=2, time=2), operands((2, 6, 32))
    specs = {"x": P("data", "time"), "y": P("data", "time"), "scale": P()}

    def normed(given):
        return ours(**given)[1]

    with jax.set_mesh(mesh):
        f = jax.shard_map(normed, in_specs=(specs,), out_specs=specs["x"]) if mode == "manual" else normed
        got, found = run(training(f), place(mesh, given, specs))
    assert_close(got, in_float64(training(lambda given: reference(**given)[1]), given), LIMIT)
    assert {collective.kind for collective in found} == {"all-reduce"}


@pytest.mark.large
def test_past_2_to_the_31_elements(cuda):
    def tails(f, rows, last):
        y = jnp.pad(last, [(0, 0), (rows - 1, 0), (0, 0)])
        x = y.astype(jnp.float32 if y.dtype == jnp.bfloat16 else y.dtype)
        normed, pull = jax.vjp(lambda y, scale: f(x, scale, y)[1], y, jnp.full(4096, 2, x.dtype))
        d_y, d_scale = pull(jnp.roll(normed, 1, -1))
        return normed[0, -1], d_y[0, -1], d_scale

    last = normal(np.random.default_rng(0), (1, 1, 4096), "bfloat16")
    got = jax.jit(functools.partial(tails, functools.partial(ours, implementation=cuda), 2**19 + 3))(last)
    assert_close(got, in_float64(functools.partial(tails, reference, 1), last), LIMIT)
