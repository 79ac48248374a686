"""Random operands for Mamba-3's two ops, and their comparison with the reference."""

import numpy as np

from jax_ssm._ops.mamba3_scan.api import mamba3_scan
from jax_ssm._ops.mamba3_step.api import mamba3_step
from jax_ssm._ops.mamba3_step.formulas import Tokens, Weights
from jax_ssm.reference import _mamba3 as reference
from tests.support.accuracy import normal
from tests.support.recurrent import Subject


def scan(h=2, r=1, p=8, g=1, n=8, a=3):
    def tokens(rng, b, t, dtype):
        shapes = {"x": (h, r, p), "B": (r, g, n), "C": (r, g, n)}
        operands = {name: normal(rng, (b, t, *shape), dtype) for name, shape in shapes.items()}
        # Heads forget within a few tokens or over hundreds, so that both ends of a chunk and the states between count.
        dt, share = rng.uniform(0, 0.4, (2, b, t, h))
        small = {"dt": dt, "log_decay": -dt * np.geomspace(0.05, 4, h), "now": share, "later": share + dt}
        small["frequency"] = rng.uniform(-np.pi, np.pi, (b, t, a))
        return operands | {name: x.astype(np.float32) for name, x in small.items()}

    def weights(rng):
        # Every dtype holds these biases, so the kernels' rounding of them is no error.
        B_bias, C_bias = (rng.integers(-16, 17, (2, h, r, n)) / 16).astype(np.float32)
        return {"B_bias": B_bias, "C_bias": C_bias, "D": normal(rng, h)}

    # As for SSD's A, the gradient of a slow head's decay is a sum over all that crosses a token, whose terms cancel.
    return Subject(mamba3_scan, reference.mamba3_scan, tokens, weights, {}, (h, p, n), sums=("log_decay",))


def step_operands(b, t, dtype="float32", *, states=None, real=None, h=2, r=1, p=8, g=1, n=8, a=3, seed=0):
    """They have NaN wherever `real` is false, except in `z`."""
    rng, m = np.random.default_rng(seed), b if states is None else states
    shapes = (h, p), (h, p), (r, g, n), (r, g, n), (h,), (h,), (h,), (a,)
    tokens = Tokens(*(normal(rng, (b, t, *shape), dtype) for shape in shapes))
    for x in () if real is None else tokens[:1] + tokens[2:]:
        x[~np.asarray(real)] = np.nan
    shapes = [h, h, n, n] + [(h, r, n)] * 2 + [(h, r, p)] * (3 if r > 1 else 0)
    return {
        "tokens": tokens,
        "weights": Weights(*(normal(rng, shape) for shape in shapes)),
        "conv_state": normal(rng, (m, 1, h, p + r * n), dtype),
        "ssm_state": normal(rng, (m, h, p, n)),
    }


# The bound on the rate is high enough to matter.
STEP = Subject(mamba3_step, reference.mamba3_step, None, None, {"min_rate": 0.4, "epsilon": 1e-2}, ())
