"""Either scan on inputs so plain that its results can be worked out by hand."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import jax_ssm

HALVE = -math.log(2)


@dataclass(frozen=True)
class UnitScan:
    """By default x = dt = 1, B and C are the first unit vector and A = -ln 2, which gives y = 1, 1.5, 1.75, ...

    Operands have the axes of `ssd`. `selective_scan` gets each of a head's `p` rows as a channel.
    """

    op: str  # "ssd" or "scan"
    dtype: str
    p: int
    n: int
    implementation: str

    def operands(self, t, *, b=1, h=1, g=1, x=1.0, dt=1.0, A=HALVE, state=None):
        unit = np.broadcast_to(np.arange(self.n) == 0, (b, t, g, self.n)).astype(self.dtype)
        step_dtype = "float32" if self.op == "ssd" else self.dtype  # as each op's layer passes it
        operands = {
            "x": np.broadcast_to(np.reshape(x, (-1, 1, 1)), (b, t, h, self.p)).astype(self.dtype),
            "dt": np.broadcast_to(np.reshape(dt, (-1, 1)), (b, t, h)).astype(step_dtype),
            "A": np.full(h, A, np.float32),
            "B": unit,
            "C": unit.copy(),
        }
        if state is not None:
            operands["state"] = np.float32(state)[:, None, None, None] * np.ones((h, self.p, self.n), np.float32)
        return operands

    def whole(self, operands, **options):
        """Returns y (b, t, h, p) and the states (m, h, p, n)."""
        op = jax_ssm.ssd if self.op == "ssd" else _selective_scan_by_head
        return op(**operands, **options, implementation=self.implementation)

    def __call__(self, operands, **options):
        """Returns y (b, t, h) and the states (m, h) of one channel."""
        y, state = self.whole(operands, **options)
        return y[..., -1].astype(jnp.float32), state[..., -1, 0]

    def assert_near(self, got, want, *, unrounded=None):
        """`unrounded` is the tolerance of a float32 result, where no factor of it was rounded to 16 bits."""
        if self.dtype != "float32" and self.op == "ssd":
            rtol = 1e-2
        else:
            rtol = unrounded or (1e-4 if self.dtype == "float32" else 4e-3)
        np.testing.assert_allclose(np.ravel(got), want, rtol=rtol)


def _selective_scan_by_head(x, dt, A, B, C, state=None, **options):
    (b, t, h, p), (g, n) = x.shape, B.shape[2:]
    y, state = jax_ssm.selective_scan(
        x.reshape(b, t, h * p),
        dt.repeat(p, axis=2),
        A.repeat(p * n).reshape(h * p, n),
        B[:, :, 0] if g == 1 else B,
        C[:, :, 0],  # alike in all groups
        state=None if state is None else state.reshape(-1, h * p, n),
        **options,
    )
    return y.reshape(x.shape), state.reshape(-1, h, p, n)
