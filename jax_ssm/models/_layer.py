"""One layer of a `CausalLM`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ssm import KVCache
from jax_ssm._core.sequences.options import Slots
from jax_ssm._ops.project.api import Norm
from jax_ssm.models._architecture import Branch, LayerPlan
from jax_ssm.models._state import LayerState
from jax_ssm.nn._mesh import parameter
from jax_ssm.nn._projection import Block, Settings


class Layout(NamedTuple):
    """Which tokens of a call are real, and where their rows' states lie. Every layer gets the same.

    Attributes:
      past: The tokens that each row's cache holds.
    """

    lengths: Array | None = None
    segment_ids: Array | None = None
    past: Array | None = None
    slots: Slots | None = None
    table: Array | None = None
    beams: Array | None = None


class RMSNorm(nnx.Module):
    """Most of these are applied by the projection that follows them."""

    def __init__(self, features: int, epsilon: float, settings: Settings) -> None:
        self.epsilon = epsilon
        self.scale = parameter(jnp.ones(features, settings.param_dtype), settings.mesh_axes)

    def __call__(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.scale[...]

    def times(self, multiplier: float) -> Norm:
        scale = self.scale[...]
        return Norm(scale if multiplier == 1 else scale * jnp.float32(multiplier), self.epsilon)


class Layer(nnx.Module):
    """`x += mamba(norm(x)) + attention(norm(x))`, and then `x += mlp(mlp_norm(x))`. Any of the three may be None."""

    def __init__(self, plan: LayerPlan, width: int, epsilon: float, settings: Settings, rngs: nnx.Rngs) -> None:
        def build(branch: Branch | None) -> Any:
            return branch.build(width, **vars(settings), rngs=rngs) if branch else None

        self.norm: Any = RMSNorm(width, epsilon, settings) if plan.mamba or plan.attention else None
        self.mamba = build(plan.mamba)
        self.attention = build(plan.attention)
        self.mlp_norm: Any = RMSNorm(width, epsilon, settings) if plan.mlp else None
        self.mlp = build(plan.mlp)
        self.multipliers = tuple((b.before, b.after) if b else (1, 1) for b in (plan.mamba, plan.attention, plan.mlp))

    def init_state(self, rows: int, caches: int, cells: int) -> LayerState:
        mamba = None if self.mamba is None else self.mamba.init_state(rows)
        if self.attention is None:
            return LayerState(mamba)
        cache = self.attention.init_state(caches, cells)
        return LayerState(mamba, cache.keys, cache.values)

    def __call__(
        self, x: Array, state: LayerState | None, layout: Layout, time_axis_name: str | None
    ) -> tuple[Array, LayerState | None]:
        mamba, keys, values = state or LayerState()
        options = {"lengths": layout.lengths, "segment_ids": layout.segment_ids, "time_axis_name": time_axis_name}
        for_mamba, for_attention, for_mlp = (_Residual(*pair) for pair in self.multipliers)
        total = x
        if self.mamba is not None:
            y, mamba = self.mamba._run(x, mamba, block=for_mamba.block(self.norm, total), slots=layout.slots, **options)
            total = for_mamba.add(y, total)
        if self.attention is not None:
            cache = None
            if keys is not None and values is not None and layout.past is not None:
                cache = KVCache(keys, values, layout.past, table=layout.table)
            block = for_attention.block(self.norm, total)
            y, cache = self.attention._run(x, cache, block=block, beams=layout.beams, **options)
            total = for_attention.add(y, total)
            if cache is not None:
                keys, values = cache.keys, cache.values
        if self.mlp is not None:
            total = for_mlp.add(self.mlp(total, for_mlp.block(self.mlp_norm, total)), total)
        return total, None if state is None else LayerState(mamba, keys, values)


class _Residual(NamedTuple):
    """`total + after · module(before · norm(x))`. Where `after` is 1, the module's last projection does the sum."""

    before: float
    after: float

    def block(self, norm: RMSNorm, total: Array) -> Block:
        return Block(norm.times(self.before), total if self.after == 1 else None)

    def add(self, y: Array, total: Array) -> Array:
        return y if self.after == 1 else total + self.after * y.astype(total.dtype)
