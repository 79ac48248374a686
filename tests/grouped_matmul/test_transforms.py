"""`grouped_matmul` under JAX's transformations and on meshes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm import grouped_matmul, reference
from tests.support.accuracy import assert_close, normal
from tests.support.meshes import cpu_mesh, place, run, training

RNG = np.random.default_rng(0)
GIVEN = {"x": normal(RNG, (12, 8)), "weights": normal(RNG, (3, 8, 4))}
SIZES = np.int32([2, 7, 1])


def bound(op, **options):
    return lambda given: op(**given, group_sizes=SIZES, **options)


def test_vmap_with_shared_weights(implementation):
    given, sizes = GIVEN | {"x": normal(RNG, (2, 12, 8))}, np.int32([SIZES, [0, 1, 11]])

    def mapped(op):
        return jax.jit(training(lambda given: jax.vmap(op, (0, None, 0))(given["x"], given["weights"], sizes)))(given)

    assert_close(mapped(partial(grouped_matmul, implementation=implementation)), mapped(reference.grouped_matmul), 1e-5)


@pytest.mark.anywhere
def test_forward_mode_and_second_derivatives():
    def derivatives(op):
        f = bound(op)
        gradient = jax.grad(lambda given: jnp.sin(f(given)).sum())
        twice = jax.grad(lambda given: sum((each**2).sum() for each in gradient(given).values()))
        return jax.jit(lambda given: (jax.jvp(f, (given,), (given,))[1], twice(given)))(GIVEN)

    assert_close(derivatives(grouped_matmul), derivatives(reference.grouped_matmul), 1e-4)


def test_the_scratch_on_xla_does_not_grow_with_the_groups():
    def scratch(groups):
        x, weights = jax.ShapeDtypeStruct((4096, 64), "float32"), jax.ShapeDtypeStruct((groups, 64, 64), "float32")
        program = jax.jit(partial(grouped_matmul, implementation="xla")).lower(x, weights, np.ones(groups, np.int32))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert scratch(256) <= 2 * scratch(4)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("x", "weights"),
    [(P("data"), P(None, None, "model")), (P(None, "model"), P(None, "model"))],
    ids=["rows and out", "in"],
)
def test_sharded_without_a_gather(mode, x, weights):
    mesh = cpu_mesh(mode, data=2, model=2)
    with jax.set_mesh(mesh):
        got, collectives = run(training(bound(grouped_matmul)), place(mesh, GIVEN, {"x": x, "weights": weights}))
    assert {each.kind for each in collectives} == {"all-reduce"}
    assert_close(got, jax.jit(training(bound(reference.grouped_matmul)))(GIVEN), 1e-5)
