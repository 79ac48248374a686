"""The attention layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import check_time_axis
from jax_ssm._ops.attention.api import decode_attention
from jax_ssm._ops.attention.cache import KVCache
from jax_ssm._ops.attention.rope import Rope, check_rope
from jax_ssm._ops.attention.stateless import causal_attention
from jax_ssm.nn._mesh import MeshAxes, place, shards, split_if_even, zeros
from jax_ssm.nn._padding import real_tokens, zero_padding
from jax_ssm.nn._projection import Block, Projection, Settings, project


class RopeArray(nnx.Variable):
    """A `Rope`'s frequencies or table, which is no parameter."""


class Attention(nnx.Module):
    """Causal self-attention with grouped keys and values.

        q, k, v = in_proj(input)
        output  = out_proj(attention(rope(q), rope(k), v))

    `extend` runs on `decode_attention`. A call without a cache runs on cuDNN where that can serve (16-bit types and
    heads of up to 128 features on an NVIDIA GPU, unless `implementation` is "xla"), and otherwise on blockwise XLA.

    Args:
      in_features: The width of the input.
      num_heads: The query heads.
      num_kv_heads: The groups of heads that share keys and values; by default `num_heads`.
      head_dim: The size of a head; by default `in_features / num_heads`.
      scale: Multiplies the scores; by default `head_dim ** -0.5`.
      rope: Rotates queries and keys by their position in their segment.
      window: The most tokens that a query sees, itself included.
      use_bias: Whether `in_proj` and `out_proj` have biases.
      use_out_bias: Overrules `use_bias` for `out_proj`.
      out_features: The width of the output; by default `in_features`.
      dtype: To compute in; by default the wider of the input's and `param_dtype`.
      param_dtype: Of the parameters.
      mesh_axes: How to shard the parameters. Its tensor axes split the heads, and the groups if there are enough.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> from flax import nnx
      >>> layer = jax_ssm.nn.Attention(16, num_heads=2, num_kv_heads=1, rope=jax_ssm.Rope(8), rngs=nnx.Rngs(0))
      >>> y, cache = nnx.jit(jax_ssm.nn.Attention.extend)(layer, jnp.ones((2, 5, 16)), layer.init_state(2, 32))
      >>> y.shape, cache.lengths.tolist()
      ((2, 5, 16), [5, 5])
    """

    def __init__(
        self,
        in_features: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        rope: Rope | None = None,
        window: int | None = None,
        use_bias: bool = False,
        use_out_bias: bool | None = None,
        out_features: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("Attention")
        self.in_features = check.integer("in_features", in_features, minimum=1)
        self.num_heads = h = check.integer("num_heads", num_heads, minimum=1)
        self.num_kv_heads = g = check.integer("num_kv_heads", h if num_kv_heads is None else num_kv_heads, minimum=1)
        if head_dim is None and in_features % h:
            check.fail(f"num_heads is {h}, which does not divide in_features, {in_features}. Pass head_dim.")
        self.head_dim = p = check.integer("head_dim", in_features // h if head_dim is None else head_dim, minimum=1)
        check.sizes |= {"h": h, "g": g, "p": p}
        check.groups("num_kv_heads", of="the layer")
        self.scale = p**-0.5 if scale is None else check.real("scale", scale)
        self.window = None if window is None else min(check.integer("window", window, minimum=1), 2**31 - 1)
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, groups=g, heads=h)

        # A module holds arrays only in variables, so the Rope is kept in two parts.
        arrays = {} if rope is None else check_rope(check, rope)
        given = {name: RopeArray(jnp.array(x)) for name, x in arrays.items() if getattr(rope, name) is not None}
        self.rope_arrays = nnx.Dict(given) if given else None
        self.rope_form = (
            None if rope is None else (int(rope.dim), float(rope.base), bool(rope.interleaved), float(rope.scale))
        )

        self.in_proj: nnx.Dict[Projection] = nnx.Dict()
        for name, heads in (("q", h), ("k", g), ("v", g)):
            split: Any = "outputs" if split_if_even(mesh_axes, heads) else None
            self.in_proj[name] = Projection(in_features, heads * p, settings, split=split, use_bias=use_bias, rngs=rngs)
        self.out_proj = Projection(
            h * p,
            check.integer("out_features", in_features if out_features is None else out_features, minimum=1),
            settings,
            split="inputs",
            use_bias=use_bias if use_out_bias is None else use_out_bias,
            rngs=rngs,
        )

    @property
    def rope(self) -> Rope | None:
        if self.rope_form is None:
            return None
        dim, base, interleaved, scale = self.rope_form
        arrays: dict[str, Any] = {name: x[...] for name, x in (self.rope_arrays or {}).items()}
        return dataclasses.replace(Rope(dim, base=base, interleaved=interleaved, scale=scale), **arrays)

    def __call__(
        self,
        x: Float[ArrayLike, "b t in_features"],
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t out_features"]:
        """Runs whole sequences. The options are those of `jax_ssm.ssd`; padding gives zeros.

        Segments do not see each other, and positions restart in each. `time_axis_name` gathers keys and values.
        """
        return self._run(x, None, lengths=lengths, segment_ids=segment_ids, time_axis_name=time_axis_name)[0]

    def init_state(self, batch: int, capacity: int) -> KVCache:
        """An empty cache of `capacity` tokens a row, in the layer's dtype."""
        check, axes = Arguments("Attention"), self.settings.mesh_axes
        rows, cells = check.integer("batch", batch), check.integer("capacity", capacity, minimum=1)
        shape, role = (rows, cells, self.num_kv_heads, self.head_dim), split_if_even(axes, self.num_kv_heads)
        keys, values = (zeros(shape, self.settings.state_dtype, axes, None, None, role) for _ in range(2))
        return KVCache(keys, values, zeros((rows,), jnp.int32, axes))

    def extend(
        self,
        x: Float[ArrayLike, "b t in_features"],
        state: KVCache,
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        beams: Int[ArrayLike, "b/w w c"] | None = None,
    ) -> tuple[Float[Array, "b t out_features"], KVCache]:
        """Continues from any `KVCache` by a prompt or a token, with the options of `jax_ssm.decode_attention`."""
        if not isinstance(state, KVCache):
            Arguments("Attention").fail(f"state is a {type(state).__name__}. Pass a jax_ssm.KVCache.", TypeError)
        y, cache = self._run(x, state, lengths=lengths, beams=beams)
        assert cache is not None
        return y, cache

    def _run(
        self,
        x: ArrayLike,
        state: KVCache | None,
        *,
        block: Block | None = None,
        lengths: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        time_axis_name: str | None = None,
        beams: ArrayLike | None = None,
    ) -> tuple[Array, KVCache | None]:
        check = Arguments("Attention", {"f": "in_features"})
        check.sizes["f"] = self.in_features
        inputs = check.floating("x", x, "btf")
        if time_axis_name is not None:
            check_time_axis(check, time_axis_name)
        real = real_tokens(check, lengths=lengths, segment_ids=segment_ids, time_axis_name=time_axis_name)
        cleared, (norm, residual) = (real if block is None else None), block or Block()
        parts = project(zero_padding(inputs, cleared), *(self.in_proj[name] for name in "qkv"), norm=norm)
        q, k, v = (y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim) for y in parts)
        if state is None:
            ids = None if segment_ids is None else check.indices("segment_ids", segment_ids)
            out = self._attend_whole(q, k, v, real, ids, time_axis_name)
        else:
            options: dict[str, Any] = {"scale": self.scale, "rope": self.rope, "window": self.window}
            out, state = decode_attention(
                q, k, v, state, lengths=lengths, beams=beams, **options, implementation=self.settings.implementation
            )
        return zero_padding(self.out_proj(lax.collapse(out, 2, 4), residual=residual), cleared), state

    def _attend_whole(
        self, q: Array, k: Array, v: Array, real: Array | None, ids: Array | None, time_axis_name: str | None
    ) -> Array:
        def gather(x: Array) -> Array:
            return x if time_axis_name is None else lax.all_gather(x, time_axis_name, axis=1, tiled=True)

        def own(x: Array) -> Array:
            return (
                x if time_axis_name is None else lax.dynamic_slice_in_dim(x, lax.axis_index(time_axis_name) * t, t, 1)
            )

        b, t = q.shape[:2]
        if ids is None:  # any padding is at the end, where no real token sees it
            c = t * (1 if time_axis_name is None else lax.axis_size(time_axis_name))
            index = jnp.broadcast_to(jnp.arange(c), (b, c))
            start = jnp.zeros_like(index)
        else:
            index, start = _count_within_segments(gather(ids))
        last, first = own(index), own(start)
        if (rope := self.rope) is not None:
            positions = jnp.maximum(last - first, 0) if real is None else jnp.where(real, last - first, 0)
            q, k = rope(q, positions), rope(k, positions)
        axes = self.settings.mesh_axes
        if split_if_even(axes, self.num_kv_heads) is None:  # each shard takes a copy of its heads' group
            k, v = (
                place(x.repeat(shards(axes) // self.num_kv_heads, 2), axes, ..., ..., "tensor", None) for x in (k, v)
            )
        return causal_attention(
            q,
            gather(k),
            gather(v),
            index=index,
            first=first if self.window is None else jnp.maximum(first, last + 1 - self.window),
            last=last,
            plain=ids is None and time_axis_name is None,
            window=self.window,
            scale=self.scale,
            implementation=self.settings.implementation,
        )


def _count_within_segments(ids: Array) -> tuple[Array, Array]:
    """For each token, the real tokens before it in its row (-1 at padding), and the same for its segment's first."""
    layout = jax.typeof(ids).sharding
    if layout.mesh.explicit_axes:
        whole_rows = layout.update(spec=jax.sharding.PartitionSpec(layout.spec[0], None))
        count = jax.sharding.auto_axes(_count_within_segments, out_sharding=(whole_rows, whole_rows))
        return count(jax.sharding.reshard(ids, whole_rows))
    real = ids >= 0
    index = jnp.cumsum(real, axis=1, dtype=jnp.int32) - 1
    latest = lax.cummax(jnp.where(real, jnp.arange(ids.shape[1]), 0), axis=1)
    previous = jnp.take_along_axis(ids, jnp.roll(latest, 1, axis=1), axis=1)
    start = lax.cummax(jnp.where(real & (ids != previous), index, 0), axis=1)
    return jnp.where(real, index, -1), start
