"""The Mamba-1 layer."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.conv.api import causal_conv1d
from jax_ssm._ops.mamba_step.api import Weights, mamba_layer_step
from jax_ssm._ops.scan.api import selective_scan
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._convolution import Convolution
from jax_ssm.nn._initializers import check_kernel_inits, check_rngs, initial_dt_bias
from jax_ssm.nn._mesh import MeshAxes, parameter
from jax_ssm.nn._norm import RMSNorm, check_epsilon
from jax_ssm.nn._part import Block, Memory, Output
from jax_ssm.nn._projection import Projection, Settings, are_fusable, weights_of
from jax_ssm.nn._recurrent import MambaState, RecurrentLayer, expanded, is_step, step_options
from jax_ssm.nn._tensor import Tensor, weight_and_bias


class Mamba(RecurrentLayer):
    """The Mamba layer (Gu and Dao, 2023), with the paper's initialisation.

        x, z     = in_proj(input)
        x        = silu(conv(x))
        dt, B, C = x_proj(x)
        output   = out_proj(selective_scan(x, dt_proj(dt), -exp(A_log), B, C, D=D, z=z))

    Args:
      in_features: The width of the input and the output.
      state_size: The size `n` of each channel's state.
      conv_width: The tokens that the convolution sees.
      expand: The layer has `expand * in_features` channels.
      dt_rank: The width that `dt` passes through; by default `in_features / 16`, rounded up.
      use_bias: Whether `in_proj` and `out_proj` have biases.
      use_conv_bias: Whether the convolution has one.
      use_norms: Whether `dt`, `B` and `C` each pass an RMS norm, as in FalconMamba and Jamba.
      use_norm_scales: Whether those norms learn a scale, as in Jamba.
      epsilon: Of those norms.
      dt_init_range: The step sizes start log-uniform between these two.
      kernel_init: Of `in_proj` and `x_proj`; by default uniform within `1 / sqrt(fan in)`.
      out_kernel_init: Of `out_proj`; by default `kernel_init`.
      dtype: To compute in; by default the wider of the input's and `param_dtype`.
      param_dtype: Of the parameters, though `A_log`, `dt_bias` and `D` are never narrower than float32.
      mesh_axes: How to shard the parameters. Its tensor axes split the channels.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> from flax import nnx
      >>> layer = jax_ssm.nn.Mamba(8, rngs=nnx.Rngs(0))
      >>> nnx.jit(lambda layer, x: layer(x))(layer, jnp.ones((2, 5, 8))).shape
      (2, 5, 8)
    """

    def __init__(
        self,
        in_features: int,
        *,
        state_size: int = 16,
        conv_width: int = 4,
        expand: float = 2,
        dt_rank: int | None = None,
        use_bias: bool = False,
        use_conv_bias: bool = True,
        use_norms: bool = False,
        use_norm_scales: bool = False,
        epsilon: float = 1e-6,
        dt_init_range: tuple[float, float] = (1e-3, 1e-1),
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("Mamba")
        self.in_features = check.integer("in_features", in_features, minimum=1)
        self.state_size = n = check.integer("state_size", state_size, minimum=1)
        self.conv_width = check.integer("conv_width", conv_width, minimum=1)
        self.channels = d = expanded(check, in_features, expand)
        self.dt_rank = rank = check.integer(
            "dt_rank", math.ceil(in_features / 16) if dt_rank is None else dt_rank, minimum=1
        )
        if use_norm_scales and not use_norms:
            check.fail("use_norm_scales is True, but there are no norms. Pass use_norms=True too.")
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, channels=d)
        inward, outward = check_kernel_inits(check, kernel_init, out_kernel_init)
        check_rngs(check, rngs)
        projection = partial(Projection, settings=settings, rngs=rngs)
        norm = partial(RMSNorm, epsilon=check_epsilon(check, epsilon), settings=settings, use_scale=use_norm_scales)

        self.in_proj = nnx.Dict(
            {name: projection(in_features, d, split="outputs", use_bias=use_bias, kernel_init=inward) for name in "xz"}
        )
        self.conv = Convolution(conv_width, d, settings, "tensor", use_bias=use_conv_bias, rngs=rngs)
        self.x_proj = projection(d, rank + 2 * n, split="inputs", kernel_init=inward)
        self.norm = nnx.Dict(dt=norm(rank), B=norm(n), C=norm(n)) if use_norms else None
        self.dt_proj = projection(rank, d, split="outputs")
        exact = at_least_float32(param_dtype)
        self.dt_bias = parameter(initial_dt_bias(check, dt_init_range, rngs, d, exact), mesh_axes, "tensor")
        self.A_log = parameter(jnp.broadcast_to(jnp.log(1 + jnp.arange(n, dtype=exact)), (d, n)), mesh_axes, "tensor")
        self.D = parameter(jnp.ones(d, exact), mesh_axes, "tensor")
        self.out_proj = projection(d, in_features, split="inputs", use_bias=use_bias, kernel_init=outward)

    def _state_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        return {"j": self.conv_width - 1, "d": self.channels}, {"d": self.channels, "n": self.state_size}

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        if memory and is_step(x, batch) and (output := self._fused_step(x, memory.by_slot, batch, block)):
            return output
        conv, ssm = memory.by_slot if memory else (None, None)
        project = self.settings.project
        x, z = project(x, self.in_proj["x"], self.in_proj["z"], norm=block.norm, copies=block.copies, name="in_proj")
        x, conv = batch.run_recurrence(self._convolve, conv, x)
        x = checkpoint_name(x, "causal_conv1d")
        dt, B, C = jnp.split(project(x, self.x_proj)[0], [self.dt_rank, self.dt_rank + self.state_size], axis=-1)
        if self.norm is not None:
            dt, B, C = self.norm["dt"](dt), self.norm["B"](B), self.norm["C"](C)
        y, ssm = batch.run_recurrence(self._scan, ssm, x, project(dt, self.dt_proj)[0], B, C, z)
        [y] = project(checkpoint_name(y, "selective_scan"), self.out_proj, residual=block.residual)
        return Output(y, memory and Memory(MambaState(conv, ssm)))

    def tensors(self) -> Iterator[Tensor]:
        yield from weight_and_bias("in_proj", self.in_proj["x"], self.in_proj["z"])
        yield from weight_and_bias("conv1d", self.conv, layout="taps")
        yield from weight_and_bias("x_proj", self.x_proj)
        for name, norm in (self.norm or {}).items():
            yield from norm.tensors(f"{name.lower()}_layernorm")
        yield from weight_and_bias("dt_proj", self.dt_proj)
        yield Tensor("dt_proj.bias", [self.dt_bias])
        yield Tensor("A_log", [self.A_log])
        yield Tensor("D", [self.D])
        yield from weight_and_bias("out_proj", self.out_proj)

    def _fused_step(self, x: Array, state: MambaState, batch: Batch, block: Block) -> Output | None:
        """One token of a few rows, as one custom call. None if that cannot serve."""
        inward, inner = [self.in_proj["x"], self.in_proj["z"]], [self.x_proj, self.dt_proj]
        operands = self.settings.fused_operands(x, inward, self.out_proj, (block.norm, None), batch.upcoming)
        if operands is None or not are_fusable(inner):
            return None
        (x_proj, dt_proj), biases = weights_of(inner, self.settings.dtype_for(x))
        if any(bias is not None for bias in biases):
            return None
        norms = [] if self.norm is None else [self.norm[name] for name in ("dt", "B", "C")]
        scales = [None if norm.scale is None else norm.scale[...] for norm in norms]
        results = mamba_layer_step(
            *operands,
            Weights(*self.conv.arrays(), x_proj, dt_proj, self.A_log[...], self.D[...], self.dt_bias[...], *scales),
            epsilon=norms[0].epsilon if norms else None,
            residual=block.residual,
            **step_options(state, batch, self.settings.implementation),
        )
        return results and Output(results[0], Memory(MambaState(*results[1:])))

    def _convolve(self, batch: Batch, window: Array | None, x: Array) -> tuple[Array, Array]:
        options: dict[str, Any] = batch.sequence_options() | {"implementation": self.settings.implementation}
        return causal_conv1d(x, *self.conv.arrays(), activation="silu", state=window, **options)

    def _scan(
        self, batch: Batch, state: Array | None, x: Array, dt: Array, B: Array, C: Array, z: Array
    ) -> tuple[Array, Array]:
        return selective_scan(
            x,
            dt,
            -jnp.exp(self.A_log[...]),
            B,
            C,
            D=self.D[...],
            z=z,
            dt_bias=self.dt_bias[...],
            dt_softplus=True,
            state=state,
            **batch.sequence_options(),
            implementation=self.settings.implementation,
        )
