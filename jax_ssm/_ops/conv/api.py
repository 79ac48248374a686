"""The signature and checks of `causal_conv1d`."""

from typing import Literal

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.options import Recurrence, Slots, check_sequences
from jax_ssm._ops.conv import cuda, xla
from jax_ssm._ops.conv.window import WINDOW

CONV = Op("causal_conv1d", xla.forward, cuda.forward, cuda.backward)


def causal_conv1d(
    x: Float[ArrayLike, "b t w"],
    weight: Float[ArrayLike, "k d"],
    bias: Float[ArrayLike, " d"] | None = None,
    *,
    activation: Literal["silu"] | None = None,
    start: int | None = None,
    state: Float[ArrayLike, "m k-1 d"] | None = None,
    reset: Bool[ArrayLike, " s"] | None = None,
    lengths: Int[ArrayLike, " b"] | None = None,
    segment_ids: Int[ArrayLike, "b t"] | None = None,
    offsets: Int[ArrayLike, " s+1"] | None = None,
    slots: Slots | None = None,
    reverse: bool = False,
    time_axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "b t d"], Float[Array, "m k-1 d"]]:
    """A causal, depthwise convolution over time, for training, prefill and decoding. For each channel:

        y[t] = activation(bias + Σᵢ weight[i] · x[t − (k − 1) + i])

    The axes are batch `b`, tokens `t`, channels `d`, width `k`, sequences `s` and rows of state `m`. The kernels serve
    `k` up to 8.

    Args:
      x: The input, in float32, bfloat16 or float16. Its `w` columns are the `d` channels, unless `start` is given.
      weight: The taps, oldest first.
      bias: Added before the activation.
      activation: "silu" or None.
      start: Static. Reads `x[..., start:start + d]` without a copy. A sharded last axis of `x` is gathered.
      state: The inputs before each sequence, oldest first; zero by default. With `slots`, a pool.
      reset: Where true, a sequence starts from zero whatever `state` holds.
      lengths: The real tokens of each row. The rest are padding, which is skipped and gives `y = 0`.
      segment_ids: Packed documents: the window is cleared where the id changes. Negative ids are padding.
      offsets: For a batch of 1: sequence `i` is tokens `offsets[i]:offsets[i + 1]`, with a state of its own.
      slots: Each sequence's row of the pool, or a pair `(read, write)`, where `write` may have a slot for each token.
      reverse: Whether time runs backwards.
      time_axis_name: The `shard_map` axis that splits time. `state` and `lengths` are then the whole rows'.
      implementation: "cuda", "xla", or None for the kernels on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `y` in the dtype of `x`, and the last `k − 1` inputs (or the whole pool) in the dtype of `state`, or else of `x`.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> x, weight = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1), jnp.array([[10.0], [1.0]])
      >>> y, state = jax_ssm.causal_conv1d(x, weight)
      >>> y.ravel().tolist(), state.ravel().tolist()
      ([1.0, 12.0, 23.0], [3.0])
    """
    check = Arguments("causal_conv1d", names={"h": "d", "j": "k - 1"})
    inputs = check.floating("x", x, "bth" if start is None else "btw")
    taps = check.floating("weight", weight, "kh")
    check.nonempty("weight", "kh")
    k, d = taps.shape
    check.sizes["j"] = k - 1
    first = 0 if start is None else check.integer("start", start)
    if first + d > inputs.shape[2]:
        check.fail(
            f"start is {first}, but weight's {d} channels from there pass the end of x {inputs.shape}. Lower it."
        )
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        check.fail(f'activation is {activation!r}. Use None or "silu".')

    windowed = inputs.shape[2] != d
    recurrence = Recurrence(
        CONV,
        {
            "x": (inputs, "btw" if windowed else "bth"),
            "weight": (taps, "kh"),
            "bias": (check.optional("bias", bias, "h"), "h"),
        },
        y="bth",
        state=(inputs.dtype, "jh"),
        implementation=implementation,
        split="b" if windowed else "bh",
        attributes={"silu": activation == "silu", "start": first},
        sizes={"j": k - 1},
        obstacle=cuda.obstacle(k),
        memory=WINDOW,
    )
    sequences = check_sequences(
        check,
        "jh",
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
