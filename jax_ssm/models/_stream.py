"""Runs whole sequences in bfloat16 with few passes over the float32 residual stream.

A part's output waits for the next norm, which adds it. The norms stay outside `jax.checkpoint`, since all that their
backward pass needs is what the checkpoint keeps anyway: each part's normalised input.
"""

from typing import NamedTuple

from jax import Array

from jax_ssm._ops.add_norm.api import add_norm, serves
from jax_ssm._ops.project.api import Norm
from jax_ssm.models._layer import Layer, Policy, run_layer
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._mesh import shards
from jax_ssm.nn._norm import RMSNorm
from jax_ssm.nn._part import Routing
from jax_ssm.nn._projection import Settings


class Stream(NamedTuple):
    """The residual stream is `x + multiplier · y`. `routings` are those of the routers that it has passed."""

    x: Array
    y: Array | None = None
    multiplier: float = 1.0
    routings: tuple[Routing, ...] = ()

    def through_layer(self, layer: Layer, batch: Batch, remat: bool | Policy) -> "Stream":
        if not _is_plain(layer, self.x):
            x, _, routings = run_layer(layer, self._total(), None, batch, remat=remat)
            return Stream(x, routings=self.routings + routings)
        stream = self
        for stage in layer.stages:
            assert stage.norm is not None
            [(name, before, after)] = stage.branches
            part = getattr(layer, name)
            x, normed = stream._add_norm(getattr(layer, stage.norm).for_projection(before), part.settings)
            # The shards should add their gradients up before they exchange them.
            if shards(part.settings.mesh_axes) > 1:
                normed = normed[:1]
            y, _, routings = run_layer(part, normed, None, batch, remat=remat)
            stream = Stream(x, y, after, stream.routings + routings)
        return stream

    def through_norm(self, norm: RMSNorm, settings: Settings) -> Array:
        """In the dtype of `settings`."""
        if self.y is not None and type(norm) is RMSNorm and serves(settings.dtype_for(self.x), self.x.shape[-1]):
            return self._add_norm(norm.for_projection(), settings)[1][0]
        return settings.cast(norm(self._total()))

    def _total(self) -> Array:
        return self.x if self.y is None else self.x + self.multiplier * self.y.astype(self.x.dtype)

    def _add_norm(self, norm: Norm, settings: Settings) -> tuple[Array, list[Array]]:
        return add_norm(self.x, self.y, norm, multiplier=self.multiplier, implementation=settings.implementation)


def _is_plain(layer: Layer, x: Array) -> bool:
    """Whether each stage is `x += part(norm(x))`, in a dtype and a width that `add_norm` serves."""
    return (
        type(layer) is Layer
        and not hasattr(layer, "__captures__")  # `nnx.capture` may want the layer's own result
        and all(stage.norm and not stage.post_norm and len(stage.branches) == 1 for stage in layer.stages)
        and all(serves(part.settings.dtype_for(x), x.shape[-1]) for part in layer.parts.values())
    )
