"""The attention layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._ops.attention.api import decode_attention
from jax_ssm._ops.attention.cache import KVCache
from jax_ssm._ops.attention.rope import Rope, check_rope
from jax_ssm._ops.flash_attention.api import attention
from jax_ssm._ops.flash_attention.ranges import own_tokens, positions, whole_rows
from jax_ssm.nn._batch import Batch, check_batch, check_input
from jax_ssm.nn._initializers import check_kernel_inits, check_rngs
from jax_ssm.nn._mesh import MeshAxes, place, shards, split_if_even, zeros
from jax_ssm.nn._norm import RMSNorm, check_epsilon
from jax_ssm.nn._part import Block, Capacity, Memory, Output, Part
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._tensor import Tensor, weight_and_bias


class RopeArray(nnx.Variable):
    """A `Rope`'s frequencies or table, which is no parameter."""


class Attention(Part):
    """Self-attention with grouped keys and values.

        q, k, v = in_proj(input)
        output  = out_proj(attention(rope(q), rope(k), v))

    A call on whole sequences runs on `jax_ssm.attention`, and `extend` on `jax_ssm.decode_attention`.

    Args:
      in_features: The width of the input.
      num_heads: The query heads.
      num_kv_heads: The groups of heads that share keys and values; by default `num_heads`.
      head_dim: The size of a head; by default `in_features / num_heads`.
      causal: Whether a query sees no later token. Only a causal layer has `init_state` and `extend`.
      scale: Multiplies the scores; by default `head_dim ** -0.5`.
      rope: Rotates queries and keys by their position in their segment.
      window: A query sees only the tokens that are fewer than this many away.
      qk_norm: An RMS norm on queries and keys before `rope`: within each "head", or over "all" their heads.
      epsilon: Of that norm.
      zero_centered_norm: Whether that norm multiplies by `1 + scale`, with a `scale` that starts at 0, as in Qwen3.5.
      output_gate: Multiplies attention's result by the sigmoid of one more projection of the input, which has a value
        for each "head" or for each "feature".
      use_bias: Whether `in_proj` and `out_proj` have biases, apart from the gate.
      use_gate_bias: Whether the gate's projection has one.
      use_out_bias: Overrules `use_bias` for `out_proj`.
      out_features: The width of the output; by default `in_features`.
      kernel_init: Of `in_proj`; by default uniform within `1 / sqrt(fan in)`.
      out_kernel_init: Of `out_proj`; by default `kernel_init`.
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

    page_arrays = ("keys", "values")

    def __init__(
        self,
        in_features: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
        scale: float | None = None,
        rope: Rope | None = None,
        window: int | None = None,
        qk_norm: Literal["head", "all"] | None = None,
        epsilon: float = 1e-6,
        zero_centered_norm: bool = False,
        output_gate: Literal["head", "feature"] | None = None,
        use_bias: bool = False,
        use_gate_bias: bool = False,
        use_out_bias: bool | None = None,
        out_features: int | None = None,
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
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
        self.causal = check.flag("causal", causal)
        self.scale = p**-0.5 if scale is None else check.real("scale", scale)
        self.window = None if window is None else min(check.integer("window", window, minimum=1), 2**31 - 1)
        if qk_norm not in (None, "head", "all"):
            check.fail(f'qk_norm is {qk_norm!r}. Use None, "head" or "all".')
        if output_gate not in (None, "head", "feature"):
            check.fail(f'output_gate is {output_gate!r}. Use None, "head" or "feature".')
        self.qk_norm = qk_norm
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, groups=g, heads=h)

        # A module holds arrays only in variables, so the Rope is kept in two parts.
        arrays = {} if rope is None else check_rope(check, rope)
        given = {name: RopeArray(jnp.array(x)) for name, x in arrays.items() if getattr(rope, name) is not None}
        self.rope_arrays = nnx.Dict(given) if given else None
        self.rope_form = None if rope is None else _static_fields(rope)

        inward, outward = check_kernel_inits(check, kernel_init, out_kernel_init)
        check_rngs(check, rngs)
        projection = partial(Projection, settings=settings, kernel_init=inward, rngs=rngs)
        self.in_proj: nnx.Dict[Projection] = nnx.Dict()
        for name, heads in (("q", h), ("k", g), ("v", g)):
            split: Any = "outputs" if split_if_even(mesh_axes, heads) else None
            self.in_proj[name] = projection(in_features, heads * p, split=split, use_bias=use_bias)
        if output_gate is not None:
            gates = h if output_gate == "head" else h * p
            self.in_proj["gate"] = projection(in_features, gates, split="outputs", use_bias=use_gate_bias)
        centered = check.flag("zero_centered_norm", zero_centered_norm)
        rms_norm = partial(RMSNorm, epsilon=check_epsilon(check, epsilon), settings=settings, zero_centered=centered)

        def norm(heads: int) -> RMSNorm:
            return rms_norm(p) if qk_norm == "head" else rms_norm(heads * p, role=split_if_even(mesh_axes, heads))

        self.norm = nnx.Dict(q=norm(h), k=norm(g)) if qk_norm else None
        self.out_proj = projection(
            h * p,
            check.integer("out_features", in_features if out_features is None else out_features, minimum=1),
            split="inputs",
            use_bias=use_bias if use_out_bias is None else use_out_bias,
            kernel_init=outward,
        )

    @property
    def rope(self) -> Rope | None:
        if self.rope_form is None:
            return None
        held = (self.rope_arrays or {}).items()  # to which `nnx.capture` adds an item
        arrays: dict[str, Any] = {name: x[...] for name, x in held if isinstance(x, RopeArray)}
        return Rope(**dict(self.rope_form), **arrays)

    def __call__(
        self,
        x: Float[ArrayLike, "b t in_features"],
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        offsets: Int[ArrayLike, " s+1"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t out_features"]:
        """Runs whole sequences. The options are those of `jax_ssm.attention`; padding gives zeros.

        Sequences do not see each other, and positions restart in each. `time_axis_name` gathers keys and values.
        """
        check, inputs = check_input("Attention", self.in_features, x)
        batch = check_batch(
            check, lengths=lengths, segment_ids=segment_ids, offsets=offsets, time_axis_name=time_axis_name
        )
        return batch.zero_padding(self.forward(batch.zero_padding(inputs), None, batch, Block()).y)

    def init_state(self, batch: int, capacity: int) -> KVCache:
        """An empty cache of `capacity` tokens a row. With room for the whole `window` it is a ring, and never full."""
        self._check_causal()
        check, axes = Arguments("Attention"), self.settings.mesh_axes
        rows, cells = check.integer("batch", batch), check.integer("capacity", capacity, minimum=1)
        shape, role = (rows, cells, self.num_kv_heads, self.head_dim), split_if_even(axes, self.num_kv_heads)
        keys, values = (zeros(shape, self.settings.state_dtype, axes, None, None, role) for _ in range(2))
        return KVCache(keys, values, zeros((rows,), jnp.int32, axes), ring=self._holds_window(cells))

    def extend(
        self,
        x: Float[ArrayLike, "b t in_features"],
        state: KVCache,
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        offsets: Int[ArrayLike, " s+1"] | None = None,
        reset: Bool[ArrayLike, " s"] | None = None,
        beams: Int[ArrayLike, "b/w w c"] | None = None,
    ) -> tuple[Float[Array, "b t out_features"], KVCache]:
        """Continues from any `KVCache` by a prompt or a token, with the options of `jax_ssm.decode_attention`.

        `reset` has a flag for each row of the cache. Where it is true, the row forgets what it holds and starts afresh.
        """
        check, inputs = check_input("Attention", self.in_features, x)
        if not isinstance(state, KVCache):
            check.fail(f"state is a {type(state).__name__}. Pass a jax_ssm.KVCache.", TypeError)
        batch = check_batch(check, lengths=lengths, offsets=offsets)
        if reset is not None:
            each = "b" if offsets is None else "s"
            held = check.indices("state.lengths", state.lengths, each)
            state = replace(state, lengths=jnp.where(check.boolean("reset", reset, each), 0, held))
        y, cache = self._attend(batch.zero_padding(inputs), state, batch, Block(), beams)
        assert cache is not None
        return batch.zero_padding(y), cache

    def allocate(self, capacity: Capacity) -> Memory:
        cells = capacity.page_size
        cache = self.init_state(capacity.pages, cells if capacity.pooled else min(cells, self.window or cells))
        return Memory(by_page={"keys": cache.keys, "values": cache.values})

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        cache, beams = None, None
        if memory is not None:
            assert batch.past is not None
            keys, values = memory.by_page["keys"], memory.by_page["values"]
            ring = batch.table is None and self._holds_window(keys.shape[1])
            cache = KVCache(keys, values, batch.past, ring=ring, table=batch.table)
            beams = _beams_of_ring(batch.beams, cache) if ring and batch.beams is not None else batch.beams
        y, cache = self._attend(x, cache, batch, block, beams)
        return Output(y, None if cache is None else Memory(by_page={"keys": cache.keys, "values": cache.values}))

    def tensors(self) -> Iterator[Tensor]:
        for name, projection in self.in_proj.items():
            yield from weight_and_bias(f"{name}_proj", projection)
        for name, norm in (self.norm or {}).items():
            yield from norm.tensors(f"{name}_norm")
        yield from weight_and_bias("o_proj", self.out_proj)

    def _check_causal(self) -> None:
        if not self.causal:
            Arguments("Attention").fail(
                "causal is False, so each token depends on later ones and no cache can continue a sequence. "
                "Call the layer on whole sequences, or build it with causal=True."
            )

    def _holds_window(self, cells: int) -> bool:
        return self.window is not None and cells >= self.window

    def _attend(
        self, x: Array, cache: KVCache | None, batch: Batch, block: Block, beams: ArrayLike | None
    ) -> tuple[Array, KVCache | None]:
        names = [name for name in ("q", "k", "v", "gate") if name in self.in_proj]
        q, k, v, *gates = self.settings.project(
            x, *(self.in_proj[name] for name in names), norm=block.norm, copies=block.copies, name="in_proj"
        )
        q, k, v = self._normalized_heads("q", q), self._normalized_heads("k", k), _split_last(v, self.num_kv_heads)
        if cache is None:
            out = checkpoint_name(self._attend_whole(q, k, v, batch), "attention")
        else:
            self._check_causal()
            out, cache = decode_attention(
                q,
                k,
                v,
                cache,
                lengths=batch.lengths,
                offsets=batch.offsets,
                scale=self.scale,
                rope=self.rope,
                window=self.window,
                beams=beams,
                implementation=self.settings.implementation,
            )
        for gate in gates:
            out *= jax.nn.sigmoid(_split_last(gate, self.num_heads))
        [y] = self.settings.project(lax.collapse(out, 2, 4), self.out_proj, residual=block.residual)
        return y, cache

    def _normalized_heads(self, name: str, x: Array) -> Array:
        """The queries or the keys as `(b, t, heads, p)`, after any `qk_norm`."""
        heads = self.num_heads if name == "q" else self.num_kv_heads
        if self.norm is None:
            return _split_last(x, heads)
        norm = self.norm[name]
        return norm(_split_last(x, heads)) if self.qk_norm == "head" else _split_last(norm(x), heads)

    def _attend_whole(self, q: Array, k: Array, v: Array, batch: Batch) -> Array:
        if (rope := self.rope) is not None:
            b, t = q.shape[:2]
            rows = whole_rows(b, t, batch.lengths, batch.segment_ids, batch.offsets, batch.time_axis_name)
            own = own_tokens(positions(rows), batch.time_axis_name)
            q, k = rope(q, own), rope(k, own)
        axes = self.settings.mesh_axes
        if split_if_even(axes, self.num_kv_heads) is None:  # each shard takes a copy of its heads' group
            k, v = (
                place(x.repeat(shards(axes) // self.num_kv_heads, 2), axes, ..., ..., "tensor", None) for x in (k, v)
            )
        return attention(
            q,
            k,
            v,
            causal=self.causal,
            scale=self.scale,
            window=self.window,
            lengths=batch.lengths,
            segment_ids=batch.segment_ids,
            offsets=batch.offsets,
            time_axis_name=batch.time_axis_name,
            implementation=self.settings.implementation,
        )


def _static_fields(rope: Rope) -> tuple[tuple[str, Any], ...]:
    fields = {"dim": int, "base": float, "interleaved": bool, "scale": float}
    return tuple((name, kind(getattr(rope, name))) for name, kind in fields.items())


def _split_last(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def _beams_of_ring(beams: Array, cache: KVCache) -> Array:
    """The entries for the tokens in a ring's cells. A model's `beams` are as long as its largest cache."""
    newest = cache.lengths.reshape(*beams.shape[:2], 1)
    cell = jnp.arange(cache.keys.shape[1], dtype=jnp.int32)[None, None]
    return jnp.take_along_axis(beams, (newest - (newest - cell) % cell.size) % beams.shape[2], axis=2)
