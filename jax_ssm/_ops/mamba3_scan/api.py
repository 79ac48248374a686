"""The signature and checks of `mamba3_scan`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32, widest
from jax_ssm._core.sequences.context import Local, Memory
from jax_ssm._core.sequences.options import Recurrence, check_sequences
from jax_ssm._core.sequences.xla import select
from jax_ssm._ops.mamba3_scan import cuda, xla

SCAN = Op("mamba3_scan", xla.forward, cuda.forward, cuda.backward)

_TICKS = 2**16  # in a turn
_NO_OPTIONS: dict[str, Any] = dict.fromkeys(("state", "reset", "lengths", "segment_ids", "offsets")) | {
    "reverse": False
}


def mamba3_scan(
    x: Float[ArrayLike, "b t h r p"],
    B: Float[ArrayLike, "b t r g n"],
    C: Float[ArrayLike, "b t r g n"],
    *,
    B_bias: Float[ArrayLike, "h r n"],
    C_bias: Float[ArrayLike, "h r n"],
    D: Float[ArrayLike, " h"],
    log_decay: Float[ArrayLike, "b t h"],
    dt: Float[ArrayLike, "b t h"],
    frequency: Float[ArrayLike, "b t a"],
    now: Float[ArrayLike, "b t h"],
    later: Float[ArrayLike, "b t h"],
    implementation: Implementation = None,
    **sequence_options: Any,
) -> tuple[Float[Array, "b t h r p"], Float[Array, "m h p n"]]:
    """A scan whose state rotates as it decays, and to which each token writes a matrix of rank `r`. For each head:

        S    ← exp(log_decay) · S, with features 2j and 2j + 1 of each row rotated by −dt · frequency[j], for j < a
        U    = Σᵣ x[r] ⊗ (B[r] + B_bias[r])
        y[r] = (S + now · U) · (C[r] + C_bias[r]) + D · x[r]
        S    ← S + later · U

    So a token's input has the weight `now` in its own output, and `later` in all that follows. The kernels round `B`,
    `C` and their biases to the dtype of `x`. The sequence options are those of `ssd`, without `slots`.
    """
    check = Arguments("mamba3_scan")
    shapes = {
        "bthrp": {"x": x},
        "btrgn": {"B": B, "C": C},
        "hrn": {"B_bias": B_bias, "C_bias": C_bias},
        "h": {"D": D},
        "bth": {"log_decay": log_decay, "dt": dt, "now": now, "later": later},
        "bta": {"frequency": frequency},
    }
    operands = {
        name: (check.floating(name, value, letters), letters)
        for letters, arrays in shapes.items()
        for name, value in arrays.items()
    }
    check_sizes(check, "frequency")
    recurrence = Recurrence(
        SCAN,
        operands,
        y="bthrp",
        state=(at_least_float32(operands["x"][0].dtype), "hpn"),
        implementation=implementation,
        obstacle=cuda.obstacle(check.sizes["r"]),
        memory=Memory(_effect, _fade),
        **cuda.residuals(check.sizes, operands["x"][0].dtype),
    )
    return recurrence(check_sequences(check, "hpn", slots=None, **_NO_OPTIONS | sequence_options))


def check_sizes(check: Arguments, angles: str) -> None:
    """Checks the sizes that both of Mamba-3's ops have. `angles` names the argument with the axis `a`."""
    check.nonempty("x", "hp")
    check.nonempty("B", "rn")
    check.nonempty(angles, "a")
    check.groups("B", of="x")
    if check.sizes["n"] % 2 or 2 * check.sizes["a"] > check.sizes["n"]:
        check.fail(f"B has {check.sizes['n']} features, but needs an even number and two for each of {angles}'s.")


def _effect(local: Local, operands: Arrays, real: Array) -> Array:
    """`(b, h, 1 + a)`: a run's log-decay, and then its angles."""
    names = "log_decay", "dt", "frequency"
    dtype = widest(jnp.float32, *(operands[name] for name in names))
    log_decay, dt, frequency = (select(real, operands[name], 0).astype(dtype) for name in names)
    # A long sum of floats would lose the angle's last digits. So whole ticks are added as integers, which wrap exactly.
    turns = dt[..., None] * frequency[:, :, None] / math.tau
    ticks = (turns - jnp.round(turns)) * _TICKS
    whole = jnp.round(ticks).astype(jnp.int32).sum(axis=1, dtype=jnp.int32) % _TICKS
    angles = (whole.astype(dtype) + (ticks - jnp.round(ticks)).sum(axis=1)) * (math.tau / _TICKS)
    return jnp.concatenate([log_decay.sum(axis=1)[..., None], angles], axis=-1)


def _fade(effect: Array, state: Array) -> Array:
    dtype = widest(state, effect)
    effect = effect[:, :, None].astype(dtype)
    return xla.rotated(state.astype(dtype), -effect[..., 1:]) * jnp.exp(effect[..., :1])
