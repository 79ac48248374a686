"""What the recurrent layers share: their calls and their state."""

import math
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.options import Slots, check_sequences
from jax_ssm._ops.fused_step import MAX_TOKENS
from jax_ssm.nn._batch import Batch, check_batch, check_input
from jax_ssm.nn._mesh import zeros
from jax_ssm.nn._part import Block, Capacity, Memory, Part


class MambaState(NamedTuple):
    """What a recurrent layer remembers. Axis 0 of each array is rows, and zeros are a fresh state.

    Attributes:
      conv: The convolution's last inputs: `(m, k - 1, d)` for `Mamba`. For `Mamba2` it is `(m, k - 1, h, p + 2n)`,
        since each head keeps its `x` and its own copy of its group's `B` and `C`. `GatedDeltaNet` keeps `v`, `k`
        and `q` in the same way. `Mamba3` keeps the last `x` and the last normalised `B`: `(m, 1, h, p + rank · n)`.
      ssm: The scan's state: `(m, d, n)` or `(m, h, p, n)`.
    """

    conv: Array
    ssm: Array


class RecurrentLayer(Part):
    """A layer that mixes tokens through a `MambaState`."""

    uses_slots = True
    in_features: int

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
        check, inputs = check_input(type(self).__name__, self.in_features, x)
        batch = check_batch(
            check, lengths=lengths, segment_ids=segment_ids, reverse=reverse, time_axis_name=time_axis_name
        )
        return batch.zero_padding(self.forward(batch.zero_padding(inputs), None, batch, Block()).y)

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
        check, inputs = check_input(type(self).__name__, self.in_features, x)
        if not isinstance(state, MambaState):
            check.fail(f"state is a {type(state).__name__}. Pass the MambaState from init_state or extend.", TypeError)
        conv_axes, ssm_axes = self._state_axes()
        check.sizes |= conv_axes | ssm_axes
        check.names |= {"j": "past tokens", "w": "features"}
        ssm = check.floating("state.ssm", state.ssm)
        sequences = check_sequences(
            check,
            "".join(ssm_axes),
            state=ssm,
            reset=reset,
            lengths=lengths,
            segment_ids=segment_ids,
            offsets=offsets,
            slots=slots,
            reverse=reverse,
            time_axis_name=time_axis_name,
        )
        conv = check.floating("state.conv", state.conv, check.letters["state"][0] + "".join(conv_axes))
        batch = Batch.from_sequences(sequences)
        y, memory, _ = self.forward(batch.zero_padding(inputs), Memory(MambaState(conv, ssm)), batch, Block())
        assert memory is not None
        return batch.zero_padding(y), memory.by_slot

    def allocate(self, capacity: Capacity) -> Memory:
        return Memory(self.init_state(capacity.slots))

    def _state_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        """The letter and size of each axis of one sequence's `conv` and `ssm`."""
        raise NotImplementedError


def is_step(x: Array, batch: Batch) -> bool:
    """Whether a call with a state is short enough for the kernels that go token by token."""
    return x.shape[1] <= MAX_TOKENS and batch.time_axis_name is None


def step_options(state: MambaState, batch: Batch, implementation: Implementation) -> dict[str, Any]:
    """The keywords that give a state and a batch to a fused step."""
    options = {name: value for name, value in batch.sequence_options().items() if name != "time_axis_name"}
    return options | {"conv_state": state.conv, "ssm_state": state.ssm, "implementation": implementation}


def expanded(check: Arguments, in_features: int, expand: float) -> int:
    """The channels of a layer."""
    channels = check.real("expand", expand) * in_features
    if not (1 <= channels < math.inf and math.isclose(channels, round(channels))):
        check.fail(f"expand is {expand}, but expand * in_features must be a whole number of channels, at least 1.")
    return round(channels)


def count_heads(check: Arguments, in_features: int, expand: float, head_dim: int, num_heads: int | None) -> int:
    if num_heads is not None:
        return check.integer("num_heads", num_heads, minimum=1)
    channels = expanded(check, in_features, expand)
    if channels % head_dim:
        check.fail(f"head_dim is {head_dim}, but must divide expand * in_features = {channels}. Or pass num_heads.")
    return channels // head_dim
