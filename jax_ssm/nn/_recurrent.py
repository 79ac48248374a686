"""What `Mamba` and `Mamba2` share: their calls, their state, and their convolution's parameters."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.options import Sequences, Slots, check_sequences, check_time_axis
from jax_ssm.nn._mesh import Role, parameter, zeros
from jax_ssm.nn._padding import mask_of, zero_padding
from jax_ssm.nn._projection import Block, Settings, fan_in_uniform

Options = dict[str, Any]  # keywords of the ops: the sequence options but `state`, and `implementation`

_NO_OPTIONS: Options = dict.fromkeys(("reset", "lengths", "segment_ids", "offsets", "slots")) | {"reverse": False}


class MambaState(NamedTuple):
    """What a Mamba layer remembers. Axis 0 of each array is rows, and zeros are a fresh state.

    Attributes:
      conv: The convolution's last inputs: `(m, k - 1, d)` for `Mamba`. For `Mamba2` it is `(m, k - 1, h, p + 2n)`,
        since each head keeps its `x` and its own copy of its group's `B` and `C`.
      ssm: The scan's state: `(m, d, n)` or `(m, h, p, n)`.
    """

    conv: Array
    ssm: Array


class RecurrentLayer(nnx.Module):
    """A layer that mixes tokens through a `MambaState`."""

    in_features: int
    settings: Settings

    def __call__(
        self,
        x: Float[ArrayLike, "b t in_features"],
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        reverse: bool = False,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t in_features"]:
        """Runs whole sequences from a fresh state. The options are those of `jax_ssm.ssd`; padding gives zeros."""
        return self._run(
            x, None, lengths=lengths, segment_ids=segment_ids, reverse=reverse, time_axis_name=time_axis_name
        )[0]

    def init_state(self, batch: int) -> MambaState:
        """The fresh state of `batch` sequences, which is also a pool of that many slots."""
        rows = Arguments(type(self).__name__).integer("batch", batch)
        conv, ssm = self._state_axes()
        dtype, axes = self.settings.state_dtype, self.settings.mesh_axes
        return MambaState(
            zeros((rows, *conv.values()), dtype, axes, None, None, "tensor"),
            zeros((rows, *ssm.values()), at_least_float32(dtype), axes, None, "tensor"),
        )

    def extend(
        self,
        x: Float[ArrayLike, "b t in_features"],
        state: MambaState,
        *,
        reset: Bool[ArrayLike, " s"] | None = None,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        offsets: Int[ArrayLike, " s+1"] | None = None,
        slots: Slots | None = None,
        reverse: bool = False,
        time_axis_name: str | None = None,
    ) -> tuple[Float[Array, "b t in_features"], MambaState]:
        """Continues from `state` by a prompt or a token, with the options of `jax_ssm.ssd`. Returns `(y, state)`."""
        if not isinstance(state, MambaState):
            message = f"state is a {type(state).__name__}. Pass the MambaState from init_state or extend."
            Arguments(type(self).__name__).fail(message, TypeError)
        layout: Options = {"lengths": lengths, "segment_ids": segment_ids, "offsets": offsets, "slots": slots}
        y, final = self._run(x, state, **layout, reset=reset, reverse=reverse, time_axis_name=time_axis_name)
        assert final is not None
        return y, final

    def _run(
        self,
        x: ArrayLike,
        state: MambaState | None,
        *,
        block: Block | None = None,
        time_axis_name: str | None = None,
        **options: Any,
    ) -> tuple[Array, MambaState | None]:
        check = Arguments(type(self).__name__)
        conv, ssm = self._state_axes()
        check.sizes |= {"f": self.in_features} | conv | ssm
        inputs = check.floating("x", x, "btf")
        options = _NO_OPTIONS | options
        sequences = check_sequences(check, "".join(ssm), state=None if state is None else state.ssm, **options)
        if state is not None:
            assert sequences.state is not None
            rows = check.letters["state"][0]
            state = MambaState(check.floating("state.conv", state.conv, rows + "".join(conv)), sequences.state)

        check_time_axis(check, time_axis_name)
        options |= {"time_axis_name": time_axis_name, "implementation": self.settings.implementation}
        if block is not None:
            return self._mix(inputs, state, sequences, options, block)
        real = mask_of(sequences, inputs.shape[1], time_axis_name)
        y, state = self._mix(zero_padding(inputs, real), state, sequences, options, Block())
        return zero_padding(y, real), state

    def _state_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        """The letter and size of each axis of one sequence's `conv` and `ssm`."""
        raise NotImplementedError

    def _mix(
        self, x: Array, state: MambaState | None, sequences: Sequences, options: Options, block: Block
    ) -> tuple[Array, MambaState | None]:
        """The layer itself. `sequences` are `options` in their checked form."""
        raise NotImplementedError


class Convolution(nnx.Module):
    """The parameters of a `causal_conv1d`: a kernel of `(width, channels)`, and perhaps a bias."""

    def __init__(
        self, width: int, channels: int, settings: Settings, role: Role, *, use_bias: bool, rngs: nnx.Rngs
    ) -> None:
        axes, dtype, bound = settings.mesh_axes, settings.param_dtype, width**-0.5
        self.kernel = parameter(fan_in_uniform(rngs.params(), (width, channels), dtype), axes, None, role)
        bias = jax.random.uniform(rngs.params(), (channels,), dtype, -bound, bound) if use_bias else None
        self.bias = None if bias is None else parameter(bias, axes, role)

    def arrays(self) -> tuple[Array, Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]


def initial_dt_bias(key: Array, size: int, dtype: DTypeLike) -> Array:
    """Biases whose softplus is log-uniform between 0.001 and 0.1."""
    step = jnp.exp(jax.random.uniform(key, (size,), dtype, math.log(1e-3), math.log(1e-1)))
    return jnp.log(jnp.expm1(step))


def expanded(check: Arguments, in_features: int, expand: float) -> int:
    """The channels of a layer."""
    channels = check.real("expand", expand) * in_features
    if not (1 <= channels < math.inf and math.isclose(channels, round(channels))):
        check.fail(f"expand is {expand}, but expand * in_features must be a whole number of channels, at least 1.")
    return round(channels)
