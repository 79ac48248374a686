"""The signature and checks of `selective_scan`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.options import Recurrence, Slots, check_sequences
from jax_ssm._ops.scan import cuda, xla
from jax_ssm._ops.step_size import check_step_size, decaying_memory

SCAN = Op("selective_scan", xla.forward, cuda.forward, cuda.backward)


def selective_scan(
    x: Float[ArrayLike, "b t d"],
    dt: Float[ArrayLike, "b t d"],
    A: Float[ArrayLike, "d n"],
    B: Float[ArrayLike, "b t n"] | Float[ArrayLike, "b t g n"] | Float[ArrayLike, "d n"],
    C: Float[ArrayLike, "b t n"] | Float[ArrayLike, "b t g n"] | Float[ArrayLike, "d n"],
    *,
    D: Float[ArrayLike, " d"] | None = None,
    z: Float[ArrayLike, "b t d"] | None = None,
    dt_bias: Float[ArrayLike, " d"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    state: Float[ArrayLike, "m d n"] | None = None,
    reset: Bool[ArrayLike, " s"] | None = None,
    lengths: Int[ArrayLike, " b"] | None = None,
    segment_ids: Int[ArrayLike, "b t"] | None = None,
    offsets: Int[ArrayLike, " s+1"] | None = None,
    slots: Slots | None = None,
    reverse: bool = False,
    time_axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "b t d"], Float[Array, "m d n"]]:
    """The scan of Mamba-1 (Gu and Dao, 2023), for training, prefill and decoding. For each channel and token:

        Δ = clip(softplus(dt + dt_bias), *dt_limit)
        S ← exp(Δ·A) · S + Δ · x · B
        y = (S · C + D · x) · silu(z)

    The axes are batch `b`, tokens `t`, channels `d`, groups `g`, state size `n`, sequences `s` and rows of state `m`.
    The kernels serve `n` up to 256.

    Args:
      x: The input, in float32, bfloat16 or float16.
      dt: The step size before its bias, softplus and limits.
      A: The decay rate itself, normally negative.
      B: What writes to the state: for each token, for each token and group, or constant for each channel. Channel `i`
        uses group `i // (d // g)`.
      C: What reads from the state, in any of the forms of `B`.
      D: The weight of a skip connection.
      z: A gate.
      dt_bias: Added to `dt`.
      dt_softplus: Whether to apply softplus.
      dt_limit: Static bounds `(low, high)` on the step size.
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
      `y` in the dtype of `x`, and the final state (or the whole pool) in the dtype of `state`, by default float32.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> ones, halve = jnp.ones((1, 3, 1)), jnp.log(jnp.array([[0.5]]))
      >>> y, state = jax_ssm.selective_scan(ones, ones, halve, ones, ones)
      >>> [round(value, 4) for value in y.ravel().tolist()]
      [1.0, 1.5, 1.75]
    """
    check = Arguments("selective_scan")
    inputs = check.floating("x", x, "btd")
    arrays = {
        "x": inputs,
        "dt": check.floating("dt", dt, "btd"),
        "A": check.floating("A", A, "dn"),
        "B": check.floating("B", B, "btn", "btgn", "dn"),
        "C": check.floating("C", C, "btn", "btgn", "dn"),
        "D": check.optional("D", D, "d"),
        "z": check.optional("z", z, "btd"),
        "dt_bias": check.optional("dt_bias", dt_bias, "d"),
    }
    check.nonempty("x", "d")
    check.nonempty("A", "n")
    check.sizes["h"] = check.sizes["d"]  # channels are grouped and sharded as heads are
    if "g" in check.sizes:
        check.groups("B" if "g" in check.letters["B"] else "C", of=f"x {inputs.shape}", unit="channels")
    step_size = check_step_size(check, dt_softplus, dt_limit)
    sequences = check_sequences(
        check,
        "dn",
        state=state,
        reset=reset,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=slots,
        reverse=reverse,
        time_axis_name=time_axis_name,
    )
    recurrence = Recurrence(
        SCAN,
        {name: (value, check.letters[name].replace("d", "h")) for name, value in arrays.items() if value is not None},
        y="bth",
        state=(at_least_float32(inputs.dtype), "hn"),
        implementation=implementation,
        attributes={"step_size": step_size},
        sizes={"w": check.sizes["n"] + -check.sizes["n"] % 4},  # whole vectors
        residuals={"checkpoints": (jnp.float32, "bchw")},  # the state before each chunk
        chunk=cuda.CHUNK,
        obstacle=cuda.obstacle(check.sizes),
        memory=decaying_memory(step_size),
    )
    return recurrence(sequences)
