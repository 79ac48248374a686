"""The kernels of one decoding step of the layers of Mamba2-2.7B and Qwen3.5-9B.

Shapes are (b, h, p, g, n) and (rows, in, out).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal
from jax_ssm._ops.delta_step.api import Weights, delta_mixer_step
from jax_ssm._ops.mamba2_step.api import mixer_step
from jax_ssm._ops.project.api import Norm, project

WIDTH, HEADS, HEAD_SIZE, STATE_SIZE, TAPS = 2560, 80, 64, 128, 4
CHANNELS = HEADS * HEAD_SIZE


def mixer_row(b: int) -> Row:
    h, p, n = HEADS, HEAD_SIZE, STATE_SIZE
    parts = {"x": (h, p), "B": (1, n), "C": (1, n)}

    def inputs() -> dict[str, Any]:
        return {
            **{name: normal(b, 1, *shape) for name, shape in (parts | {"dt": (h,)}).items()},
            **{name: normal(h, dtype=jnp.float32) for name in ("A_log", "D", "dt_bias")},
            "conv_kernels": [normal(TAPS, *shape) for shape in parts.values()],
            "conv_biases": [normal(*shape) for shape in parts.values()],
            "state": (normal(b, TAPS - 1, h, p + 2 * n), normal(b, h, p, n, dtype=jnp.float32)),
        }

    def step(state: tuple[Array, Array], **operands: Any) -> tuple[Array, tuple[Array, Array]]:
        y, conv, ssm = mixer_step(**operands, conv_state=state[0], ssm_state=state[1])
        return y, (conv, ssm)

    return Row(f"{case_name('mixer', (b, h, p, 1, n))}/step", inputs, implementations(step), stateful=True)


def delta_mixer_row(b: int, h: int = 32, p: int = 128, g: int = 16, n: int = 128) -> Row:
    parts = {"v": (h, p), "k": (g, n), "q": (g, n)}

    def inputs() -> dict[str, Any]:
        exact = [normal(h, dtype=jnp.float32) for _ in range(2)]
        return {
            **{name: normal(b, 1, *shape) for name, shape in (parts | {"z": (h, p), "a": (h,), "b": (h,)}).items()},
            "weights": Weights(exact[0], exact[1], normal(p), [normal(TAPS, *shape) for shape in parts.values()]),
            "state": (normal(b, TAPS - 1, h, p + 2 * n), normal(b, h, p, n, dtype=jnp.float32)),
        }

    def step(state: tuple[Array, Array], **operands: Any) -> tuple[Array, tuple[Array, Array]]:
        y, conv, ssm = delta_mixer_step(
            **operands, epsilon=1e-6, negative_eigenvalues=False, conv_state=state[0], ssm_state=state[1]
        )
        return y, (conv, ssm)

    return Row(f"{case_name('delta_mixer', (b, h, p, g, n))}/step", inputs, implementations(step), stateful=True)


def project_row(rows: int, k: int, columns: list[int], *, output: bool) -> Row:
    """The norm and the input projections, or the gate, norm, output projection and residual."""

    def inputs() -> dict[str, Any]:
        operands = {"x": normal(rows, k), "scale": normal(k), "kernels": [normal(k, n) for n in columns]}
        return operands | ({"gate": normal(rows, k), "residual": normal(rows, *columns)} if output else {})

    def call(scale: Array, **operands: Any) -> list[Array]:
        return project(**operands, norm=Norm(scale, 1e-5))

    return Row(f"{case_name('project', (rows, k, sum(columns)))}/step", inputs, implementations(call))


def rows() -> list[Row]:
    inward = [CHANNELS, CHANNELS, STATE_SIZE, STATE_SIZE, HEADS]
    return [
        *(mixer_row(b) for b in (1, 64)),
        *(project_row(b, WIDTH, inward, output=False) for b in (1, 4, 8)),
        *(project_row(b, CHANNELS, [WIDTH], output=True) for b in (1, 4, 8)),
        *(delta_mixer_row(b) for b in (1, 64, 256)),
        project_row(1, 4096, [4096, 2048, 2048, 4096, 32, 32], output=False),
        project_row(1, 4096, [12288, 12288], output=False),
        project_row(1, 12288, [4096], output=True),
    ]
