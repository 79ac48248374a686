"""What the implementations hold besides their operands and results."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ssm


def types(b, t, d, n):
    shapes = dict.fromkeys(["x", "dt", "z"], (b, t, d)) | dict.fromkeys("BC", (b, t, n))
    operands = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    return operands | {"A": jax.ShapeDtypeStruct((d, n), jnp.float32)}


def training(implementation):
    return jax.grad(lambda xs: jnp.sin(jax_ssm.selective_scan(**xs, implementation=implementation)[0]).sum())


def float32_results(call):
    """The bytes of a custom call's float32 results."""
    shapes = re.findall(r"tensor<([\dx]+)xf32>", call.rpartition("->")[2])
    return sum(4 * math.prod(map(int, shape.split("x"))) for shape in shapes)


def test_xla_never_holds_all_the_states():
    shape = 2, 4096, 256, 64
    memory = jax.jit(training("xla")).lower(types(*shape)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * math.prod(shape) / 3


def test_the_kernels_train_a_large_layer_in_a_gibibyte(cuda_calls):
    forward, backward = cuda_calls(training("cuda"), types(8, 4096, 5120, 16))
    assert 2**29 < float32_results(forward) + float32_results(backward) < 2**30


@pytest.mark.parametrize(("t", "states"), [(1000, 0), (4096, 8), (65536, 8)])
def test_inference_on_many_channels_holds_only_a_few_states(cuda_calls, t, states):
    (call,) = cuda_calls(lambda xs: jax_ssm.selective_scan(**xs)[0], types(8, t, 5120, 16))
    assert float32_results(call) <= states * 4 * 8 * 5120 * 16


def test_a_state_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"selective_scan: .*n is 257, past the kernels' limit of 256"):
        jax.eval_shape(lambda xs: jax_ssm.selective_scan(**xs, implementation="cuda"), types(1, 4, 8, 257))
