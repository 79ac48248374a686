"""The feed-forward part of a model's layer."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax import Array, lax

from jax_ssm._core.checks import Arguments
from jax_ssm._ops.project.mlp import mlp_step
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._part import Block, Memory, Output, Part
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._tensor import Tensor, weight_and_bias


class MLP(Part):
    """`out_proj(up · silu(gate_multiplier · gate))` if it is gated, and otherwise `out_proj(relu(up)²)`."""

    def __init__(
        self,
        in_features: int,
        *,
        hidden_features: int,
        gated: bool = False,
        gate_multiplier: float = 1.0,
        use_bias: bool = False,
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
        **keywords: Any,
    ) -> None:
        self.settings = settings = Settings(**keywords)
        settings.check(Arguments("MLP"), features=hidden_features)
        self.gate_multiplier = gate_multiplier
        options: dict[str, Any] = {"use_bias": use_bias, "kernel_init": kernel_init, "rngs": rngs}
        self.in_proj = nnx.Dict(
            {
                name: Projection(in_features, hidden_features, settings, split="outputs", **options)
                for name in (("gate", "up") if gated else ("up",))
            }
        )
        options["kernel_init"] = out_kernel_init or kernel_init
        self.out_proj = Projection(hidden_features, in_features, settings, split="inputs", **options)

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        if memory is not None and (output := self._fused_step(x, batch, block)):
            return output
        project = self.settings.project
        if "gate" in self.in_proj:
            gate, up = project(
                x, self.in_proj["gate"], self.in_proj["up"], norm=block.norm, copies=block.copies, name="mlp"
            )
            if memory is None:  # XLA joins the passes that read `gate` on the way back only if no product is its source
                gate = lax.optimization_barrier(gate)
            [y] = project(up, self.out_proj, gate=gate * self.gate_multiplier, residual=block.residual)
        else:
            [up] = project(x, self.in_proj["up"], norm=block.norm, name="mlp")
            [y] = project(jax.nn.relu(up) ** 2, self.out_proj, residual=block.residual)
        return Output(y)

    def tensors(self) -> Iterator[Tensor]:
        for name in sorted(self.in_proj):
            yield from weight_and_bias(f"{name}_proj", self.in_proj[name])
        yield from weight_and_bias("down_proj", self.out_proj)

    def _fused_step(self, x: Array, batch: Batch, block: Block) -> Output | None:
        """A few rows of a gated MLP, in one custom call. None if that cannot serve."""
        if "gate" not in self.in_proj or self.gate_multiplier != 1:
            return None
        inward = [self.in_proj["gate"], self.in_proj["up"]]
        operands = self.settings.fused_operands(x, inward, self.out_proj, (block.norm, None), batch.upcoming)
        y = operands and mlp_step(*operands, residual=block.residual, implementation=self.settings.implementation)
        return None if y is None else Output(y)
