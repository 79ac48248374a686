"""The signature and checks of `gated_delta_rule`."""

import math

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.options import Recurrence, Slots, check_sequences
from jax_ssm._ops.delta import cuda, xla
from jax_ssm._ops.delta.transition import TRANSITION
from jax_ssm._ops.matrix_state import obstacle

DELTA = Op("gated_delta_rule", xla.forward, cuda.forward, cuda.backward)


def gated_delta_rule(
    q: Float[ArrayLike, "b t g n"],
    k: Float[ArrayLike, "b t g n"],
    v: Float[ArrayLike, "b t h p"],
    log_decay: Float[ArrayLike, "b t h"] | None,
    beta: Float[ArrayLike, "b t h"],
    *,
    scale: float | None = None,
    normalize: bool = False,
    state: Float[ArrayLike, "m h p n"] | None = None,
    reset: Bool[ArrayLike, " s"] | None = None,
    lengths: Int[ArrayLike, " b"] | None = None,
    segment_ids: Int[ArrayLike, "b t"] | None = None,
    offsets: Int[ArrayLike, " s+1"] | None = None,
    slots: Slots | None = None,
    reverse: bool = False,
    time_axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "b t h p"], Float[Array, "m h p n"]]:
    """The gated delta rule (Yang, Kautz and Hatamizadeh, 2025), for training, prefill and decoding. For each head:

        S ← exp(log_decay) · S
        S ← S + beta · (v - S k) ⊗ k
        y = scale · S q

    The axes are batch `b`, tokens `t`, heads `h`, head size `p`, groups `g`, key size `n`, sequences `s` and rows of
    state `m`. The kernels serve `p` and `n` up to 256.

    Args:
      q: The queries. Head `i` uses group `i // (h // g)`.
      k: The keys. The state can grow without bound if `beta · Σk²` exceeds 2, which `normalize` rules out.
      v: The values, in float32, bfloat16 or float16.
      log_decay: From -inf, which clears the state, to 0. None means 0, which is DeltaNet.
      beta: How much of what the state holds for `k` is replaced by `v`, from 0 to 2.
      scale: Static; `n ** -0.5` by default.
      normalize: Whether `q` and `k` are first divided by `√(Σq² + 1e-6)` and `√(Σk² + 1e-6)`.
      state: Where each sequence starts from; zero by default. With `slots`, a pool.
      reset: Where true, a sequence starts from zero whatever `state` holds.
      lengths: The real tokens of each row. The rest are padding, which is skipped and gives `y = 0`.
      segment_ids: Packed documents: the state is cleared where the id changes. Negative ids are padding.
      offsets: For a batch of 1: sequence `i` is tokens `offsets[i]:offsets[i + 1]`, with a state of its own.
      slots: Each sequence's row of the pool, or a pair `(read, write)`, where `write` may have a slot for each token.
      reverse: Whether time runs backwards.
      time_axis_name: The `shard_map` axis that splits time. `state` and `lengths` are then the whole rows'.
      implementation: "cuda", "xla", or None for the kernels on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `y` in the dtype of `v`, and the final state (or the whole pool) in the dtype of `state`, by default float32.

    Examples:
      With `beta = 1`, a new value for a key replaces the old one:

      >>> import jax.numpy as jnp, jax_ssm
      >>> key, values = jnp.ones((1, 3, 1, 1)), jnp.array([5.0, 7.0, 2.0]).reshape(1, 3, 1, 1)
      >>> y, state = jax_ssm.gated_delta_rule(key, key, values, None, jnp.ones((1, 3, 1)))
      >>> y.ravel().tolist()
      [5.0, 7.0, 2.0]
    """
    check = Arguments("gated_delta_rule")
    queries, keys = check.floating("q", q, "btgn"), check.floating("k", k, "btgn")
    values = check.floating("v", v, "bthp")
    operands = {
        "x": (values, "bthp"),  # the code that all recurrences share knows the values by this name
        "q": (queries, "btgn"),
        "k": (keys, "btgn"),
        "log_decay": (check.optional("log_decay", log_decay, "bth"), "bth"),
        "beta": (check.floating("beta", beta, "bth"), "bth"),
    }
    check.nonempty("v", "hp")
    check.nonempty("k", "n")
    check.groups("k", of=f"v {values.shape}")
    scale = check.sizes["n"] ** -0.5 if scale is None else check.real("scale", scale)
    if not math.isfinite(scale):
        check.fail(f"scale is {scale}, but must be finite. Pass None for n ** -0.5.")
    recurrence = Recurrence(
        DELTA,
        operands,
        y="bthp",
        state=(at_least_float32(values.dtype), "hpn"),
        implementation=implementation,
        attributes={"scale": scale, "normalize": check.flag("normalize", normalize)},
        obstacle=obstacle(check.sizes),
        memory=TRANSITION,
    )
    sequences = check_sequences(
        check,
        "hpn",
        state=state,
        reset=reset,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=slots,
        reverse=reverse,
        time_axis_name=time_axis_name,
    )
    return recurrence(sequences)
