"""Kernels are loaded before their program starts. The emulator checks that on every call, and these on a GPU."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm._core import extension
from tests.support.recurrent import subjects


@pytest.mark.gpu
def test_a_program_loads_its_own_kernel_on_each_card_even_in_a_branch_that_is_not_taken(cuda):
    program = """
import jax, numpy as np, jax_ssm
from jax_ssm._kernels import count_loads

assert count_loads() == (0, 0)
run = jax.jit(lambda x, taken: jax.lax.cond(taken, lambda x: jax_ssm.softmax(x, implementation="cuda"), abs, x))
for cards, card in enumerate(jax.local_devices(), start=1):
    x = jax.device_put(np.ones((2, 8), np.float32), card)
    for taken in (False, True, True):
        np.testing.assert_allclose(run(x, taken), 1 / 8 if taken else 1, rtol=1e-6)
        assert count_loads() == (cards, 0), count_loads()
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, check=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", subjects())
def test_no_kernel_is_loaded_late_in_a_loop_over_slices(cuda, name, graphs):
    """XLA fuses the call with the slices of the loop's inputs and outputs, which gives it buffers of another kind."""
    op = subjects()[name]
    operands = op.operands(2, 128, "bfloat16")
    xs = jnp.stack([operands["x"], -operands["x"], 2 * operands["x"]])

    def step(x):
        y, pull = jax.vjp(lambda x: op(operands | {"x": x}, implementation=cuda)[0], x)
        return y, pull(x)[0]

    options = {"xla_gpu_graph_min_graph_size": 1} if graphs else {"xla_gpu_enable_command_buffer": ""}
    run = jax.jit(lambda xs: jax.lax.map(step, xs), compiler_options=options)
    for _ in range(3):  # XLA records its graphs after a first run without them
        looped = run(xs)
    for got, want in zip(looped, jax.jit(step)(xs[2]), strict=True):
        np.testing.assert_array_equal(np.float32(got[2]), np.float32(want))
    ahead, late = extension.KERNELS.count_loads()
    assert ahead > 0
    assert late == 0


@pytest.mark.parametrize(
    ("version", "value", "initializes"),
    [((0, 10, 2), "", False), ((0, 10, 2), "=true", False), ((0, 10, 2), "=false", True), ((0, 11, 0), "=true", True)],
)
def test_the_stage_is_left_out_where_xla_would_abort(monkeypatch, version, value, initializes):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_enable_dynamic_slice_fusion{value} --xla_gpu_autotune_level=0")
    assert ("initialize" in extension._stages()) == initializes
