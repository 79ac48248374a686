"""The Mamba-2 layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.mamba2_step.api import MAX_BACKLOG, Backlog, backlog_width, layer_step, mixer_step
from jax_ssm._ops.project.api import Norm, split_residual
from jax_ssm._ops.project.xla import add_residual
from jax_ssm._ops.ssd.api import ssd
from jax_ssm._ops.step_size import check_step_size
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._convolution import Convolution
from jax_ssm.nn._gated_norm import GatedRMSNorm, normalize_and_project
from jax_ssm.nn._initializers import check_kernel_inits, check_rngs, initial_dt_bias
from jax_ssm.nn._mesh import MeshAxes, parameter, shards, split_if_even, zeros
from jax_ssm.nn._norm import check_epsilon
from jax_ssm.nn._part import Block, Deferred, Memory, Output
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._recurrent import MambaState, RecurrentLayer, count_heads, is_step, step_options
from jax_ssm.nn._tensor import Tensor, weight_and_bias
from jax_ssm.nn._windows import Windows

_PROJECTED = ("z", "x", "B", "C", "dt")
_CONVOLVED = ("x", "B", "C")
_FEWEST_ROWS_TO_DEFER = 2  # one row's state is little beside the weights


class Mamba2(RecurrentLayer):
    """The Mamba-2 layer (Dao and Gu, 2024), with the paper's initialisation.

        z, x, B, C, dt = in_proj(input)
        x, B, C        = silu(conv(x, B, C))
        output         = out_proj(norm(ssd(x, dt, -exp(A_log), B, C, D=D), z))

    Each of the five parts has a matrix of its own, so heads shard and no kernel's operand is cut out of a wider array.

    Args:
      in_features: The width of the input and the output.
      state_size: The size `n` of the state of each feature of a head.
      head_dim: The size `p` of a head.
      num_groups: Runs of heads that share `B` and `C`, and are normalised together.
      conv_width: The tokens that the convolution sees.
      expand: The heads have `expand * in_features` features in all.
      num_heads: Overrules `expand`.
      dt_limit: Bounds `(low, high)` on the step size.
      epsilon: Of the norm.
      use_bias: Whether `in_proj` and `out_proj` have biases.
      use_conv_bias: Whether the convolution has one.
      use_out_bias: Overrules `use_bias` for `out_proj`.
      use_norm: Without the norm, the scan's output is only multiplied by `silu(z)`.
      norm_before_gate: Whether the norm comes before that gate.
      multipliers: Five constants that scale `z`, `x`, `B`, `C` and `dt` as they leave `in_proj`, as in Falcon-H1.
      dt_init_range: The step sizes start log-uniform between these two.
      kernel_init: Of `in_proj`; by default uniform within `1 / sqrt(fan in)`.
      out_kernel_init: Of `out_proj`; by default `kernel_init`.
      dtype: To compute in; by default the wider of the input's and `param_dtype`.
      param_dtype: Of the parameters, though `A_log`, `dt_bias` and `D` are never narrower than float32.
      mesh_axes: How to shard the parameters. Its tensor axes split the heads, and the groups if there are enough.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> from flax import nnx
      >>> layer = jax_ssm.nn.Mamba2(8, state_size=4, head_dim=8, rngs=nnx.Rngs(0))
      >>> y, state = nnx.jit(jax_ssm.nn.Mamba2.extend)(layer, jnp.ones((3, 5, 8)), layer.init_state(3))
      >>> y.shape, state.ssm.shape
      ((3, 5, 8), (3, 2, 8, 4))
    """

    def __init__(
        self,
        in_features: int,
        *,
        state_size: int = 128,
        head_dim: int = 64,
        num_groups: int = 1,
        conv_width: int = 4,
        expand: float = 2,
        num_heads: int | None = None,
        dt_limit: tuple[float, float] | None = None,
        epsilon: float = 1e-5,
        use_bias: bool = False,
        use_conv_bias: bool = True,
        use_out_bias: bool | None = None,
        use_norm: bool = True,
        norm_before_gate: bool = False,
        multipliers: Sequence[float] = (1.0, 1.0, 1.0, 1.0, 1.0),
        dt_init_range: tuple[float, float] = (1e-3, 1e-1),
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("Mamba2")
        self.in_features = check.integer("in_features", in_features, minimum=1)
        self.state_size = n = check.integer("state_size", state_size, minimum=1)
        self.head_dim = p = check.integer("head_dim", head_dim, minimum=1)
        self.num_groups = g = check.integer("num_groups", num_groups, minimum=1)
        self.conv_width = check.integer("conv_width", conv_width, minimum=1)
        self.num_heads = h = count_heads(check, in_features, expand, p, num_heads)
        if h % g:
            check.fail(f"num_groups is {g}, but must divide the {h} heads.")
        check_step_size(check, True, dt_limit)
        self.dt_limit = None if dt_limit is None else (float(dt_limit[0]), float(dt_limit[1]))
        if len(multipliers) != len(_PROJECTED):
            check.fail(f"multipliers has {len(multipliers)} values. Pass five: for z, x, B, C and dt.")
        self.multipliers = tuple(check.real("multipliers", value) for value in multipliers)
        check_epsilon(check, epsilon)
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, groups=g, heads=h)
        self._windows = Windows(p, n, g, max(1, shards(mesh_axes) // g), settings)
        inward, outward = check_kernel_inits(check, kernel_init, out_kernel_init)
        check_rngs(check, rngs)
        projection = partial(Projection, settings=settings, rngs=rngs)

        sizes = {"z": h * p, "x": h * p, "B": g * n, "C": g * n, "dt": h}
        roles = {name: split_if_even(mesh_axes, g if name in ("B", "C") else h) for name in sizes}
        self.in_proj: nnx.Dict[Projection] = nnx.Dict()
        self.conv: nnx.Dict[Convolution] = nnx.Dict()
        for name, size in sizes.items():
            self.in_proj[name] = projection(
                in_features, size, split="outputs" if roles[name] else None, use_bias=use_bias, kernel_init=inward
            )
            if name in _CONVOLVED:
                self.conv[name] = Convolution(
                    conv_width, size, settings, roles[name], use_bias=use_conv_bias, rngs=rngs
                )
        exact = at_least_float32(param_dtype)
        self.dt_bias = parameter(initial_dt_bias(check, dt_init_range, rngs, h, exact), mesh_axes, "tensor")
        self.A_log = parameter(jnp.log(jax.random.uniform(rngs.params(), (h,), exact, 1, 16)), mesh_axes, "tensor")
        self.D = parameter(jnp.ones(h, exact), mesh_axes, "tensor")
        self.norm = (
            GatedRMSNorm(h * p, num_groups=g, epsilon=epsilon, norm_before_gate=norm_before_gate, **vars(settings))
            if use_norm
            else None
        )
        out_bias = use_bias if use_out_bias is None else use_out_bias
        self.out_proj = projection(h * p, in_features, split="inputs", use_bias=out_bias, kernel_init=outward)

    def _state_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        h, p, n = self.num_heads, self.head_dim, self.state_size
        return {"j": self.conv_width - 1, "h": h, "w": p + 2 * n}, {"h": h, "p": p, "n": n}

    def with_backlog(self, by_slot: Any, rows: int, steps: int) -> Any:
        width = backlog_width(self.head_dim, self.state_size)
        # A narrower state is rounded at every step, so putting its write off would change the results.
        if (
            width is None
            or by_slot.ssm.dtype != jnp.float32
            or rows < _FEWEST_ROWS_TO_DEFER
            or not 1 < steps <= MAX_BACKLOG + 1
        ):
            return by_slot
        shape = rows, self.num_heads, steps - 1, width
        return Deferred(by_slot, zeros(shape, self.settings.state_dtype, self.settings.mesh_axes, None, "tensor"))

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        state = memory and memory.by_slot
        if state is not None and is_step(x, batch) and (output := self._fused_step(x, state, batch, block)):
            return output
        z, *parts = self._project_in(x, block)
        y, state = batch.run_recurrence(self._mix, state, *parts)
        y = self._project_out(y, z, block, is_short=state is not None and is_step(x, batch))
        return Output(y, memory and Memory(state))

    def tensors(self) -> Iterator[Tensor]:
        yield from weight_and_bias("in_proj", *(self.in_proj[name] for name in _PROJECTED))
        yield from weight_and_bias("conv1d", *(self.conv[name] for name in _CONVOLVED), layout="taps")
        yield Tensor("dt_bias", [self.dt_bias])
        yield Tensor("A_log", [self.A_log])
        yield Tensor("D", [self.D])
        if self.norm is not None:
            yield Tensor("norm.weight", [self.norm.scale])
        yield from weight_and_bias("out_proj", self.out_proj)

    def _mix(self, batch: Batch, state: Any, x: Array, B: Array, C: Array, dt: Array) -> tuple[Array, Any]:
        """The convolution and the scan."""
        if state is not None and is_step(x, batch):
            return self._step((x, B, C), dt, state, batch)
        return self._chunked((x, B, C), dt, state, batch)

    def _chunked(
        self, parts: Sequence[Array], dt: Array, state: MambaState | None, batch: Batch
    ) -> tuple[Array, MambaState | None]:
        """Many tokens, on the chunked kernels."""
        conv, ssm = state or (None, None)
        (x, B, C), conv = self._windows.convolve(self._convolutions(), parts, conv, batch)
        y, ssm = ssd(
            x,
            dt,
            -jnp.exp(self.A_log[...]),
            B,
            C,
            D=self.D[...],
            dt_bias=self.dt_bias[...],
            dt_softplus=True,
            dt_limit=self.dt_limit,
            state=ssm,
            implementation=self.settings.implementation,
            **batch.sequence_options(),
        )
        return checkpoint_name(y, "ssd"), None if conv is None else MambaState(conv, ssm)

    def _step(self, parts: Sequence[Array], dt: Array, state: MambaState | Deferred, batch: Batch) -> tuple[Array, Any]:
        """A few tokens, in one launch."""
        x, B, C = self._windows.by_head(parts)
        y, *states = mixer_step(x, dt, B=B, C=C, **self._step_arguments(state, batch))
        return y, _state_of(*states)

    def _fused_step(self, x: Array, state: MambaState | Deferred, batch: Batch, block: Block) -> Output | None:
        """A few tokens in all, with the projections in the same custom call. None if that cannot serve."""
        if not self._norm_is_fusable() or set(self.multipliers) != {1}:
            return None
        inward = [self.in_proj[name] for name in _PROJECTED]
        operands = self.settings.fused_operands(x, inward, self.out_proj, (block.norm, self._norm()), batch.upcoming)
        results = operands and layer_step(*operands, residual=block.residual, **self._step_arguments(state, batch))
        return None if results is None else Output(results[0], Memory(_state_of(*results[1:])))

    def _step_arguments(self, state: MambaState | Deferred, batch: Batch) -> dict[str, Any]:
        backlog = None
        if isinstance(state, Deferred):
            assert batch.behind is not None
            assert batch.defers is not None
            backlog = Backlog(state.backlog, batch.behind, batch.defers)
        return {
            "A_log": self.A_log[...],
            **self._windows.weights(self._convolutions()),
            "D": self.D[...],
            "dt_bias": self.dt_bias[...],
            "dt_limit": self.dt_limit,
            "backlog": backlog,
            **step_options(
                state.by_slot if isinstance(state, Deferred) else state, batch, self.settings.implementation
            ),
        }

    def _project_in(self, x: Array, block: Block) -> list[Array]:
        """`z`, `x`, `B`, `C` and `dt`."""
        inward = (self.in_proj[name] for name in _PROJECTED)
        parts = self.settings.project(x, *inward, norm=block.norm, copies=block.copies, name="in_proj")
        return [y if scale == 1 else y * scale for y, scale in zip(parts, self.multipliers, strict=True)]

    def _project_out(self, y: Array, z: Array, block: Block, *, is_short: bool) -> Array:
        y, project = y.reshape(z.shape), partial(self.settings.project, residual=block.residual)
        if self.norm is None or (is_short and self._norm_is_fusable()):
            return project(y, self.out_proj, gate=z, norm=self._norm())[0]
        if not is_short and (out := normalize_and_project(self.norm, self.out_proj, y, z)) is not None:
            return add_residual(out, *split_residual(block.residual))
        return project(checkpoint_name(self.norm(y, z), "gated_norm"), self.out_proj)[0]

    def _norm_is_fusable(self) -> bool:
        """Whether `out_proj` can apply the gated norm."""
        return self.settings.mesh_axes is None and (self.norm is None or not self.norm.norm_before_gate)

    def _norm(self) -> Norm | None:
        return None if self.norm is None else Norm(self.norm.scale[...], self.norm.epsilon, self.norm.num_groups)

    def _convolutions(self) -> list[Convolution]:
        return [self.conv[name] for name in _CONVOLVED]


def _state_of(conv: Array, ssm: Array, backlog: Array | None = None) -> MambaState | Deferred:
    return MambaState(conv, ssm) if backlog is None else Deferred(MambaState(conv, ssm), backlog)
