"""The signature and checks of `ssd`."""

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.options import Recurrence, Slots, check_sequences
from jax_ssm._ops.matrix_state import obstacle
from jax_ssm._ops.ssd import cuda, xla
from jax_ssm._ops.step_size import check_step_size, decaying_memory

SSD = Op("ssd", xla.forward, cuda.forward, cuda.backward)


def ssd(
    x: Float[ArrayLike, "b t h p"],
    dt: Float[ArrayLike, "b t h"],
    A: Float[ArrayLike, " h"] | Float[ArrayLike, "b t h"],
    B: Float[ArrayLike, "b t g n"],
    C: Float[ArrayLike, "b t g n"],
    *,
    D: Float[ArrayLike, " h"] | Float[ArrayLike, "h p"] | None = None,
    z: Float[ArrayLike, "b t h p"] | None = None,
    dt_bias: Float[ArrayLike, " h"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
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
    """The scan of Mamba-2 (Dao and Gu, 2024), for training, prefill and decoding. For each head and token:

        Δ = clip(softplus(dt + dt_bias), *dt_limit)
        S ← exp(Δ·A) · S + Δ · x ⊗ B
        y = (S · C + D · x) · silu(z)

    The axes are batch `b`, tokens `t`, heads `h`, head size `p`, groups `g`, state size `n`, sequences `s` and rows of
    state `m`. The kernels serve `p` and `n` up to 256.

    Args:
      x: The input, in float32, bfloat16 or float16.
      dt: The step size before its bias, softplus and limits.
      A: The decay rate itself, normally negative, for each head or for each token too.
      B: What writes to the state. Head `i` uses group `i // (h // g)`.
      C: What reads from the state.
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
      >>> ones, halve = jnp.ones((1, 3, 1, 1)), jnp.log(jnp.array([0.5]))
      >>> y, state = jax_ssm.ssd(ones, ones[..., 0], halve, ones, ones)
      >>> [round(value, 4) for value in y.ravel().tolist()]
      [1.0, 1.5, 1.75]
    """
    check = Arguments("ssd")
    inputs = check.floating("x", x, "bthp")
    arrays = {
        "x": inputs,
        "dt": check.floating("dt", dt, "bth"),
        "A": check.floating("A", A, "h", "bth"),
        "B": check.floating("B", B, "btgn"),
        "C": check.floating("C", C, "btgn"),
        "D": check.optional("D", D, "h", "hp"),
        "z": check.optional("z", z, "bthp"),
        "dt_bias": check.optional("dt_bias", dt_bias, "h"),
    }
    check.nonempty("x", "hp")
    check.nonempty("B", "n")
    check.groups("B", of=f"x {inputs.shape}")
    step_size = check_step_size(check, dt_softplus, dt_limit)
    recurrence = Recurrence(
        SSD,
        {name: (value, check.letters[name]) for name, value in arrays.items() if value is not None},
        y="bthp",
        state=(at_least_float32(inputs.dtype), "hpn"),
        implementation=implementation,
        attributes={"step_size": step_size},
        obstacle=obstacle(check.sizes),
        memory=decaying_memory(step_size),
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
