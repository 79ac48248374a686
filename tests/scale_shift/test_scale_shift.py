"""`scale_shift`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm import reference, scale_shift
from tests.support.accuracy import assert_close, assert_matches, in_float64, normal
from tests.support.meshes import cpu_mesh, place, run, training


def operands(shape, dtype="float32"):
    x = np.asarray(normal(np.random.default_rng(0), shape, dtype))
    return {"x": x, "scale": np.array(1.7, np.float32), "shift": np.array(-0.3, np.float32)}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "float32"), ((3, 0), "float32"), ((2, 3, 343), "float32"), ((4099,), "bfloat16"), ((2, 8), "float16")],
    ids=str,
)
def test_against_the_reference(implementation, shape, dtype):
    assert_matches(scale_shift, reference.scale_shift, operands(shape, dtype), implementation=implementation)


@pytest.mark.parametrize("axes", [(1, None, None), (0, 0, None)], ids=["folded", "looped"])
def test_vmap(implementation, axes):
    x, scale = operands((3, 5))["x"], np.arange(3) if axes[1] == 0 else 2
    got = jax.vmap(functools.partial(scale_shift, implementation=implementation), axes)(x, scale, 1.5)
    assert_close(got, jax.vmap(reference.scale_shift, axes)(x, scale, 1.5), 1e-6)


def test_only_a_request_gets_the_kernel(cuda_calls):
    assert not cuda_calls(lambda x: scale_shift(x, 2.0), np.ones(3))
    assert len(cuda_calls(lambda x: scale_shift(x, 2.0, implementation="cuda"), np.ones(3))) == 1


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_every_axis_shards(mode):
    mesh, inputs = cpu_mesh(mode, data=2, model=4), operands((2, 8))
    placed = place(mesh, inputs, {"x": P("data", "model"), "scale": P(), "shift": P()})
    with jax.set_mesh(mesh):
        got, found = run(training(lambda xs: scale_shift(**xs)), placed)
    assert_close(got, in_float64(training(lambda xs: reference.scale_shift(**xs)), inputs), 1e-5)
    assert set(found) == {("all-reduce", 1)}


@pytest.mark.large
def test_past_2_to_the_31_elements(cuda):
    def tail(last):
        return scale_shift(jnp.pad(last, (2**31, 0)), 2, 1, implementation=cuda)[-4:]

    assert jax.jit(tail)(jnp.array([1, 2, 3], jnp.bfloat16)).tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(3, int)}, TypeError, "x has dtype int32. Cast it"),
        ({"scale": np.ones(3)}, ValueError, r"scale has shape \(3,\), but must be \(\)"),
        ({"shift": 1j}, TypeError, "shift has dtype complex64, but must be a real number"),
        ({"implementation": ""}, ValueError, "implementation is ''"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"^scale_shift: {message}"):
        scale_shift(**operands((3,)) | changes)
