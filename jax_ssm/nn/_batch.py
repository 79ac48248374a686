"""The one description of a call's tokens that every layer gets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.options import Sequences, check_sequences
from jax_ssm._core.sharding import gathered


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch:
    """Which tokens are real, where sequences start, and where each one's memory lies. A public call has checked it.

    The fields that are not listed are the sequence options of the ops.

    Attributes:
      slots: The pair `(read, write)`. Without it, sequence `i` has slot `i`.
      past: The tokens that each sequence already holds.
      table: Each sequence's pages. Without it, sequence `i` has page `i` and no other.
      beams: As for `decode_attention`. The token of index `j` is at `j % c` on its last axis.
      num_decoding: With `offsets` and `slots`: this many leading sequences have one token each, from token 0 on. If
        other sequences follow, the last of these may instead be idle, with no token and negative slots.
      behind: For memory from `Part.with_backlog`: how many steps in a row each sequence has just deferred.
      defers: With it, whether this step may leave each sequence's slot unwritten.
      upcoming: The first matrix of the part that runs next, which a decoding kernel may start to bring into L2.
    """

    lengths: Array | None = None
    segment_ids: Array | None = None
    offsets: Array | None = None
    reset: Array | None = None
    slots: tuple[Array, Array] | None = None
    past: Array | None = None
    table: Array | None = None
    beams: Array | None = None
    behind: Array | None = None
    defers: Array | None = None
    upcoming: Array | None = None
    reverse: bool = field(default=False, metadata={"static": True})
    time_axis_name: AxisName | None = field(default=None, metadata={"static": True})
    num_decoding: int = field(default=0, metadata={"static": True})

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> "Batch":
        write = sequences.write_each if sequences.write is None else sequences.write
        return cls(
            lengths=sequences.lengths,
            segment_ids=sequences.segment_ids,
            offsets=sequences.offsets,
            reset=sequences.reset,
            slots=None if sequences.read is None or write is None else (sequences.read, write),
            reverse=sequences.reverse,
            time_axis_name=sequences.time_axis_name,
        )

    def sequence_options(self) -> dict[str, Any]:
        """The keywords that give this batch to a recurrent op."""
        names = ("lengths", "segment_ids", "offsets", "reset", "slots", "reverse", "time_axis_name")
        return {name: getattr(self, name) for name in names}

    def run_recurrence(self, mix: Callable[..., tuple[Array, Any]], state: Any, *inputs: Array) -> tuple[Array, Any]:
        """`mix(batch, state, *inputs)`, which returns `(y, state)`. The inputs and `y` are `(b, t, ...)`.

        The decoding sequences get a call of their own, as rows of one token, so that the ops use their step kernels.
        """
        if not (n := self.num_decoding):
            return mix(self, state, *inputs)
        assert self.offsets is not None
        assert self.slots is not None
        read, write = (gathered(x, 0) for x in self.slots)
        inputs = tuple(gathered(x, 1) for x in inputs)
        decoded, state = mix(Batch(slots=(read[:n], write[:n])), state, *(x[:, :n].swapaxes(0, 1) for x in inputs))
        decoded = decoded.swapaxes(0, 1)
        if n == len(read):
            return jnp.pad(decoded, [(0, 0), (0, inputs[0].shape[1] - n), *[(0, 0)] * (decoded.ndim - 2)]), state
        # To the other sequences the decoded tokens are padding, so the inputs need no slicing.
        prompts = replace(self, offsets=self.offsets[n:], slots=(read[n:], write[n:]), num_decoding=0)
        y, state = mix(prompts, state, *inputs)
        is_decoded = (jnp.arange(n, dtype=jnp.int32) < gathered(self.offsets, 0)[n]).reshape(1, n, *[1] * (y.ndim - 2))
        return lax.dynamic_update_slice_in_dim(y, jnp.where(is_decoded, decoded, y[:, :n]), 0, axis=1), state

    def new_tokens(self, t: int) -> Array | int:
        """How many real tokens each sequence has, if `lengths` or `offsets` have been clipped to `t`."""
        if self.offsets is not None:
            return jnp.diff(self.offsets)
        return t if self.lengths is None else self.lengths

    def real_tokens(self, t: int) -> Array | None:
        """The `(b, t)` mask of the tokens that are not padding, or None if all are real."""
        token = jnp.arange(t, dtype=jnp.int32)[None]
        if self.time_axis_name is not None:
            token += lax.axis_index(self.time_axis_name) * t
        if self.segment_ids is not None:
            return self.segment_ids >= 0
        if self.lengths is not None:
            return token < self.lengths[:, None]
        if self.offsets is not None:
            return (token >= self.offsets[0]) & (token < self.offsets.max())
        return None

    def zero_padding(self, x: Array) -> Array:
        """`x`, `(b, t, features)`, with zeros at padding. The ops skip padding, but a projection would spread a NaN."""
        real = self.real_tokens(x.shape[1])
        return x if real is None else jnp.where(real[..., None], x, 0)


def check_input(layer: str, in_features: int, x: ArrayLike) -> tuple[Arguments, Array]:
    """Starts the checks of a layer's public call, whose input is `(b, t, in_features)`."""
    check = Arguments(layer, {"f": "in_features"})
    check.sizes["f"] = in_features
    return check, check.floating("x", x, "btf")


def check_batch(
    check: Arguments,
    *,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    reverse: bool = False,
    time_axis_name: AxisName | None = None,
) -> Batch:
    """Checks the options that need no state against `b` and `t` in `check`."""
    sequences = check_sequences(
        check,
        "",
        state=None,
        reset=None,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=None,
        reverse=reverse,
        time_axis_name=time_axis_name,
    )
    return Batch.from_sequences(sequences)
