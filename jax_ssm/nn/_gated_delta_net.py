"""The Gated DeltaNet layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.delta.api import gated_delta_rule
from jax_ssm._ops.delta_step.api import Weights, delta_layer_step, delta_mixer_step
from jax_ssm._ops.delta_step.xla import gates
from jax_ssm._ops.gated_norm.api import gated_norm
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._convolution import Convolution
from jax_ssm.nn._initializers import check_kernel_inits, check_rngs, initial_dt_bias
from jax_ssm.nn._mesh import MeshAxes, parameter, shards, split_if_even
from jax_ssm.nn._norm import RMSNorm, check_epsilon
from jax_ssm.nn._part import Block, Memory, Output
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._recurrent import MambaState, RecurrentLayer, is_step, step_options
from jax_ssm.nn._tensor import Tensor, weight_and_bias
from jax_ssm.nn._windows import Windows

_PROJECTED = ("v", "k", "q", "z", "a", "b")
_CONVOLVED = ("v", "k", "q")  # in the order of the state's last axis


class GatedDeltaNet(RecurrentLayer):
    """The Gated DeltaNet layer (Yang, Kautz and Hatamizadeh, 2025), as in Qwen3.5 and OLMo Hybrid.

        q, k, v, z, a, b = in_proj(input)
        q, k, v          = silu(conv(q, k, v))
        y                = gated_delta_rule(q, k, v, -exp(A_log) · softplus(a + dt_bias), sigmoid(b), normalize=True)
        output           = out_proj(norm(y) · silu(z))

    Each of the six parts has a matrix of its own. The norm works within each head, and all heads share its scale.

    Args:
      in_features: The width of the input and the output.
      num_heads: The heads `h` of the values and of the state.
      num_key_heads: The runs of heads that share a query and a key; by default `num_heads`.
      head_dim: The size `p` of a value.
      key_dim: The size `n` of a query and of a key.
      conv_width: The tokens that the convolution sees.
      negative_eigenvalues: Doubles `sigmoid(b)`, so that a token can flip the state along its key (Grazzi and others).
      epsilon: Of the norm.
      use_bias: Whether `in_proj` and `out_proj` have biases.
      use_conv_bias: Whether the convolution has one.
      dt_init_range: `softplus(dt_bias)` starts log-uniform between these two.
      kernel_init: Of `in_proj`; by default uniform within `1 / sqrt(fan in)`.
      out_kernel_init: Of `out_proj`; by default `kernel_init`.
      dtype: To compute in; by default the wider of the input's and `param_dtype`.
      param_dtype: Of the parameters, though `A_log` and `dt_bias` are never narrower than float32.
      mesh_axes: How to shard the parameters. Its tensor axes split the heads, and the key heads if there are enough.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> from flax import nnx
      >>> layer = jax_ssm.nn.GatedDeltaNet(8, num_heads=2, head_dim=8, key_dim=4, rngs=nnx.Rngs(0))
      >>> y, state = nnx.jit(jax_ssm.nn.GatedDeltaNet.extend)(layer, jnp.ones((3, 5, 8)), layer.init_state(3))
      >>> y.shape, state.ssm.shape
      ((3, 5, 8), (3, 2, 8, 4))
    """

    def __init__(
        self,
        in_features: int,
        *,
        num_heads: int,
        num_key_heads: int | None = None,
        head_dim: int = 128,
        key_dim: int = 128,
        conv_width: int = 4,
        negative_eigenvalues: bool = False,
        epsilon: float = 1e-6,
        use_bias: bool = False,
        use_conv_bias: bool = False,
        dt_init_range: tuple[float, float] = (1e-3, 1e-1),
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("GatedDeltaNet")
        self.in_features = check.integer("in_features", in_features, minimum=1)
        self.num_heads = h = check.integer("num_heads", num_heads, minimum=1)
        self.num_key_heads = g = check.integer(
            "num_key_heads", h if num_key_heads is None else num_key_heads, minimum=1
        )
        self.head_dim = p = check.integer("head_dim", head_dim, minimum=1)
        self.key_dim = n = check.integer("key_dim", key_dim, minimum=1)
        self.conv_width = check.integer("conv_width", conv_width, minimum=1)
        if h % g:
            check.fail(f"num_key_heads is {g}, but must divide the {h} heads.")
        self.negative_eigenvalues = check.flag("negative_eigenvalues", negative_eigenvalues)
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, groups=g, heads=h)
        self._windows = Windows(p, n, g, max(1, shards(mesh_axes) // g), settings)
        inward, outward = check_kernel_inits(check, kernel_init, out_kernel_init)
        check_rngs(check, rngs)
        projection = partial(Projection, settings=settings, use_bias=use_bias, rngs=rngs)

        self.in_proj: nnx.Dict[Projection] = nnx.Dict()
        self.conv: nnx.Dict[Convolution] = nnx.Dict()
        for name, size in {"q": g * n, "k": g * n, "v": h * p, "z": h * p, "a": h, "b": h}.items():
            role = split_if_even(mesh_axes, g if name in ("q", "k") else h)
            self.in_proj[name] = projection(in_features, size, split="outputs" if role else None, kernel_init=inward)
            if name in _CONVOLVED:
                self.conv[name] = Convolution(conv_width, size, settings, role, use_bias=use_conv_bias, rngs=rngs)
        exact = at_least_float32(param_dtype)
        self.dt_bias = parameter(initial_dt_bias(check, dt_init_range, rngs, h, exact), mesh_axes, "tensor")
        self.A_log = parameter(jnp.log(jax.random.uniform(rngs.params(), (h,), exact, 0.01, 16)), mesh_axes, "tensor")
        self.norm = RMSNorm(p, check_epsilon(check, epsilon), settings)
        self.out_proj = projection(h * p, in_features, split="inputs", kernel_init=outward)

    def _state_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        h, p, n = self.num_heads, self.head_dim, self.key_dim
        return {"j": self.conv_width - 1, "h": h, "w": p + 2 * n}, {"h": h, "p": p, "n": n}

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        state = memory and memory.by_slot
        if state is not None and is_step(x, batch) and (output := self._fused_step(x, state, batch, block)):
            return output
        inward = (self.in_proj[name] for name in _PROJECTED)
        parts = self.settings.project(x, *inward, norm=block.norm, copies=block.copies, name="in_proj")
        y, state = batch.run_recurrence(self._mix, state, *parts)
        [y] = self.settings.project(lax.collapse(y, 2, 4), self.out_proj, residual=block.residual)
        return Output(y, memory and Memory(state))

    def tensors(self) -> Iterator[Tensor]:
        """Under OLMo's names, which join nothing."""
        for name in "qkvzab":
            yield from weight_and_bias(f"{'g' if name == 'z' else name}_proj", self.in_proj[name])
        for name in "qkv":
            yield from weight_and_bias(f"{name}_conv1d", self.conv[name], layout="taps")
        yield Tensor("dt_bias", [self.dt_bias])
        yield Tensor("A_log", [self.A_log])
        yield from self.norm.tensors("o_norm")
        yield from weight_and_bias("o_proj", self.out_proj)

    def _mix(
        self, batch: Batch, state: MambaState | None, v: Array, k: Array, q: Array, z: Array, a: Array, b: Array
    ) -> tuple[Array, MambaState | None]:
        """All that lies between the projections."""
        z = z.reshape(*z.shape[:2], self.num_heads, self.head_dim)
        if state is not None and is_step(v, batch):
            v, k, q = self._windows.by_head((v, k, q))
            y, conv, ssm = delta_mixer_step(v, k, q, z, a, b, **self._step_arguments(state, batch))
            return y, MambaState(conv, ssm)
        return self._chunked((v, k, q), z, a, b, state, batch)

    def _chunked(
        self, parts: Sequence[Array], z: Array, a: Array, b: Array, state: MambaState | None, batch: Batch
    ) -> tuple[Array, MambaState | None]:
        """Many tokens, on the chunked kernels."""
        conv, ssm = state or (None, None)
        implementation = self.settings.implementation
        (v, k, q), conv = self._windows.convolve(self._convolutions(), parts, conv, batch)
        log_decay, beta = gates(a, b, self.A_log[...], self.dt_bias[...], self.negative_eigenvalues)
        y, ssm = gated_delta_rule(
            q,
            k,
            v,
            log_decay,
            beta,
            normalize=True,
            state=ssm,
            implementation=implementation,
            **batch.sequence_options(),
        )
        y = checkpoint_name(y, "gated_delta_rule")
        y = gated_norm(
            y, z, self._norm_scale(), epsilon=self.norm.epsilon, norm_before_gate=True, implementation=implementation
        )
        return checkpoint_name(y, "gated_norm"), None if conv is None else MambaState(conv, ssm)

    def _fused_step(self, x: Array, state: MambaState, batch: Batch, block: Block) -> Output | None:
        """A few tokens of a few rows, with the projections in the same custom call. None if that cannot serve."""
        inward = [self.in_proj[name] for name in _PROJECTED]
        operands = self.settings.fused_operands(x, inward, self.out_proj, (block.norm, None), batch.upcoming)
        results = operands and delta_layer_step(
            *operands, residual=block.residual, **self._step_arguments(state, batch)
        )
        return results and Output(results[0], Memory(MambaState(*results[1:])))

    def _step_arguments(self, state: MambaState, batch: Batch) -> dict[str, Any]:
        convolution = self._windows.weights(self._convolutions())
        return {
            "weights": Weights(self.A_log[...], self.dt_bias[...], self._norm_scale(), **convolution),
            "epsilon": self.norm.epsilon,
            "negative_eigenvalues": self.negative_eigenvalues,
            **step_options(state, batch, self.settings.implementation),
        }

    def _convolutions(self) -> list[Convolution]:
        return [self.conv[name] for name in _CONVOLVED]

    def _norm_scale(self) -> Array:
        assert self.norm.scale is not None
        return self.norm.scale[...]
