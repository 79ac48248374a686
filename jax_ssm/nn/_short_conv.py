"""The gated short convolution of LFM2 (Liquid AI, 2025)."""

from collections.abc import Iterator
from typing import Any

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_ssm._core.checks import Arguments
from jax_ssm._ops.conv.api import causal_conv1d
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._convolution import Convolution
from jax_ssm.nn._mesh import zeros
from jax_ssm.nn._part import Block, Capacity, Memory, Output, Part
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._tensor import Tensor, weight_and_bias


class ShortConv(Part):
    """`out_proj(C · conv(B · x))`, where `B, C, x = in_proj(input)`. A slot holds the convolution's last inputs."""

    uses_slots = True

    def __init__(
        self,
        in_features: int,
        *,
        conv_width: int,
        use_bias: bool = False,
        kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
        **keywords: Any,
    ) -> None:
        self.settings = settings = Settings(**keywords)
        settings.check(Arguments("ShortConv"), features=in_features)
        options: dict[str, Any] = {"use_bias": use_bias, "kernel_init": kernel_init, "rngs": rngs}
        self.in_proj = nnx.Dict(
            {name: Projection(in_features, in_features, settings, split="outputs", **options) for name in "BCx"}
        )
        self.conv = Convolution(conv_width, in_features, settings, "tensor", use_bias=use_bias, rngs=rngs)
        self.out_proj = Projection(in_features, in_features, settings, split="inputs", **options)

    def allocate(self, capacity: Capacity) -> Memory:
        (width, channels), settings = self.conv.kernel.shape, self.settings
        shape = (capacity.slots, width - 1, channels)
        return Memory(zeros(shape, settings.state_dtype, settings.mesh_axes, None, None, "tensor"))

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        B, C, x = self.settings.project(
            x, *(self.in_proj[name] for name in "BCx"), norm=block.norm, copies=block.copies, name="in_proj"
        )
        y, window = batch.run_recurrence(self._convolve, memory and memory.by_slot, B * x)
        [y] = self.settings.project(C * checkpoint_name(y, "causal_conv1d"), self.out_proj, residual=block.residual)
        return Output(y, memory and Memory(window))

    def tensors(self) -> Iterator[Tensor]:
        yield from weight_and_bias("in_proj", *(self.in_proj[name] for name in "BCx"))
        yield from weight_and_bias("conv", self.conv, layout="taps")
        yield from weight_and_bias("out_proj", self.out_proj)

    def _convolve(self, batch: Batch, window: Array | None, x: Array) -> tuple[Array, Array]:
        options: dict[str, Any] = batch.sequence_options() | {"implementation": self.settings.implementation}
        return causal_conv1d(x, *self.conv.arrays(), state=window, **options)
