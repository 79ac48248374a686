"""Mamba-3 over many tokens, as a scan that knows nothing of the token before.

The trapezoid rule writes a token's input twice: once at the token, and once at the next. The scan does both at the
first, with the next token's weight added. So only a call's last token has a write left over. The state keeps that
token, and the next call adds it before its scan starts.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.xla import select
from jax_ssm._ops.conv.api import causal_conv1d
from jax_ssm._ops.mamba3_scan.api import mamba3_scan
from jax_ssm._ops.mamba3_step import formulas
from jax_ssm._ops.mamba3_step.formulas import Tokens, Weights
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._mesh import MeshAxes, Role, place
from jax_ssm.nn._pool import read_rows, write_rows
from jax_ssm.nn._projection import Settings
from jax_ssm.nn._recurrent import MambaState

_MARKS = 8  # a whole vector of the convolution's kernel
_ROLES: tuple[tuple[Role, ...], ...] = (None, None, "tensor", None), (None, "tensor", None, None)  # of a state


def chunked(
    tokens: Tokens,
    weights: Weights,
    state: MambaState | None,
    batch: Batch,
    settings: Settings,
    *,
    min_rate: float,
    epsilon: float,
) -> tuple[Array, MambaState | None]:
    """What `mamba3_step` gives for a few tokens."""
    options = {name: value for name, value in batch.sequence_options().items() if name not in ("slots", "reset")}
    options["implementation"] = settings.implementation
    steps, (B, C) = formulas.discretized(tokens, weights, min_rate), formulas.normalized(tokens, weights, epsilon)
    of_next, of_first = _shifted(steps.before, **options | {"reverse": not batch.reverse})
    rank, dtype = B.shape[2], tokens.x.dtype
    scan = partial(
        mamba3_scan,
        formulas.by_rank(tokens.x, weights.mimo_x).astype(dtype),
        B,
        C,
        B_bias=formulas.paired(weights.B_bias, rank).astype(dtype),
        C_bias=formulas.paired(weights.C_bias, rank).astype(dtype),
        D=weights.D,
        log_decay=steps.log_decay,
        dt=steps.dt,
        frequency=steps.frequency,
        now=steps.now,
        later=steps.now + of_next,
        **options,
    )
    if state is None:
        y, _ = scan()
    else:
        axes = settings.mesh_axes
        rows, pools = zip(*(read_rows(*each, batch, axes) for each in zip(state, _ROLES, strict=True)), strict=True)
        previous, start = rows if batch.reset is None else (select(~batch.reset, x, 0) for x in rows)
        owed, wide = formulas.written(previous[:, 0], weights), widest(jnp.float32, start, dtype)
        y, final = scan(state=start.astype(wide) + of_first[:, 0, :, None, None].astype(wide) * owed.astype(wide))
        ends = _last_token(tokens.x, B, previous, axes, options), final.astype(start.dtype)
        state = MambaState(*(write_rows(*each, batch, axes) for each in zip(pools, ends, _ROLES, strict=True)))
    # XLA joins the passes that read `z` on the way back only if no product is its source.
    z = lax.optimization_barrier(tokens.z) if state is None else tokens.z
    return formulas.gated(checkpoint_name(y, "mamba3_scan"), z, weights), state


def _shifted(x: Array, **options: Any) -> tuple[Array, Array]:
    """For `(b, t, d)`, the token before each one in its segment, and each sequence's last. Zero where there is none."""
    return causal_conv1d(x, jnp.broadcast_to(jnp.eye(2, 1, dtype=x.dtype), (2, x.shape[2])), **options)


def _last_token(x: Array, B: Array, previous: Array, mesh_axes: MeshAxes | None, options: dict[str, Any]) -> Array:
    """The state's `conv`. A sequence without tokens keeps `previous`."""
    (h, p), (r, g, n), s = x.shape[2:], B.shape[2:], len(previous)

    def last_of(x: Array, role: Role) -> Array:
        _, last = _shifted(place(x, mesh_axes, ..., ..., role), **options)
        return place(last, mesh_axes, ..., None, role)

    # The ones after B show whether there was a token.
    marked = last_of(
        jnp.pad(lax.collapse(B.swapaxes(2, 3), 2, 5), [(0, 0), (0, 0), (0, _MARKS)], constant_values=1), None
    )
    # A selection, because XLA partitions a repeat with all-to-alls.
    own = place(jnp.arange(h)[:, None] // (h // g) == jnp.arange(g)[None], mesh_axes, "tensor", None)
    copies = jnp.where(own[None, None, :, :, None], marked[..., :-_MARKS].reshape(s, 1, 1, g, r * n), 0).sum(axis=3)
    parts = last_of(lax.collapse(x, 2, 4), "tensor").reshape(s, 1, h, p), copies
    last = jnp.concatenate([place(part, mesh_axes, ..., None, "tensor", None) for part in parts], axis=-1)
    return select(marked[:, 0, -1] == 1, last.astype(previous.dtype), previous)
