"""The Mamba-3 layer."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.mamba3_step.api import mamba3_step
from jax_ssm._ops.mamba3_step.formulas import Tokens, Weights
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._initializers import check_kernel_inits, check_rngs, initial_dt_bias
from jax_ssm.nn._mamba3_chunked import chunked
from jax_ssm.nn._mesh import MeshAxes, parameter
from jax_ssm.nn._norm import check_epsilon
from jax_ssm.nn._part import Block, Memory, Output
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._recurrent import MambaState, RecurrentLayer, count_heads, is_step, step_options
from jax_ssm.nn._tensor import Tensor, weight_and_bias

_PROJECTED = ("z", "x", "B", "C", "dt", "A", "trapezoid", "angle")
_SHARED_BY_HEADS = ("B", "C", "angle")


class Mamba3(RecurrentLayer):
    """The Mamba-3 layer (Lahoti and others, 2026), with its authors' initialisation. For each head and token:

        z, x, B, C, dt, A, trapezoid, angle = in_proj(input)
        Δ, λ = softplus(dt + dt_bias), sigmoid(trapezoid)
        U    = x ⊗ (rms_norm(B) · B_scale + B_bias)
        S    ← exp(−Δ · rate(A)) · rotate(S + (1 − λ) Δ · U of the token before, −Δ π tanh(angle)) + λ Δ · U
        y    = (S · (rms_norm(C) · C_scale + C_bias) + D · x) · silu(z)
        output = out_proj(y)

    `rate(A)` is `1 + A` from 0 up, and `1 / (1 − A)` below. Above rank 1, each rank has its own `B` and `C`, and scales
    `x`, `z` and `y` by its row of `mimo_x`, `mimo_z` and `mimo_out`. `U` and `y` are then sums over the ranks.

    Args:
      in_features: The width of the input and the output.
      state_size: The size `n` of the state of each feature of a head. It is even.
      head_dim: The size `p` of a head.
      num_groups: Runs of heads that share `B` and `C`.
      expand: The heads have `expand * in_features` features in all.
      rank: Of what a token writes to the state. Above 1 is the paper's MIMO. The kernels serve up to 8.
      rope_fraction: The share of the `n` features that rotate, in pairs.
      num_heads: Overrules `expand`.
      min_rate: A lower bound on `rate(A)`.
      epsilon: Of the norms.
      use_bias: Whether `in_proj` and `out_proj` have biases.
      dt_init_range: The step sizes start log-uniform between these two.
      kernel_init: Of `in_proj`; by default uniform within `1 / sqrt(fan in)`.
      out_kernel_init: Of `out_proj`; by default `kernel_init`.
      dtype: To compute in; by default the wider of the input's and `param_dtype`.
      param_dtype: Of the projections. The other parameters are never narrower than float32.
      mesh_axes: How to shard the parameters. Its tensor axes split the heads.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> from flax import nnx
      >>> layer = jax_ssm.nn.Mamba3(8, state_size=4, head_dim=8, rank=2, rngs=nnx.Rngs(0))
      >>> y, state = nnx.jit(jax_ssm.nn.Mamba3.extend)(layer, jnp.ones((3, 1, 8)), layer.init_state(3))
      >>> y.shape, state.ssm.shape
      ((3, 1, 8), (3, 2, 8, 4))
    """

    def __init__(
        self,
        in_features: int,
        *,
        state_size: int = 128,
        head_dim: int = 64,
        num_groups: int = 1,
        expand: float = 2,
        rank: int = 1,
        rope_fraction: float = 0.5,
        num_heads: int | None = None,
        min_rate: float = 1e-4,
        epsilon: float = 1e-5,
        use_bias: bool = False,
        dt_init_range: tuple[float, float] = (1e-3, 1e-1),
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("Mamba3")
        self.in_features = check.integer("in_features", in_features, minimum=1)
        self.state_size = n = check.integer("state_size", state_size, minimum=2)
        self.head_dim = p = check.integer("head_dim", head_dim, minimum=1)
        self.num_groups = g = check.integer("num_groups", num_groups, minimum=1)
        self.rank = r = check.integer("rank", rank, minimum=1)
        self.num_heads = h = count_heads(check, in_features, expand, p, num_heads)
        if h % g:
            check.fail(f"num_groups is {g}, but must divide the {h} heads.")
        if n % 2:
            check.fail(f"state_size is {n}, but must be even, because its features rotate in pairs.")
        if not 2 / n <= check.real("rope_fraction", rope_fraction) <= 1:
            check.fail(f"rope_fraction is {rope_fraction}, but must be from 2 / state_size = {2 / n:g} to 1.")
        self.min_rate = check.real("min_rate", min_rate)
        if not 0 <= self.min_rate < float("inf"):
            check.fail(f"min_rate is {min_rate}, but must be finite and not negative. A usual value is 1e-4.")
        self.epsilon = check_epsilon(check, epsilon)
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, groups=g, heads=h)
        inward, outward = check_kernel_inits(check, kernel_init, out_kernel_init)
        check_rngs(check, rngs)
        projection = partial(Projection, settings=settings, use_bias=use_bias, rngs=rngs)

        sizes = h * p, h * p, r * g * n, r * g * n, h, h, h, max(1, int(n * rope_fraction) // 2)
        self.in_proj: nnx.Dict[Projection] = nnx.Dict()
        for name, size in zip(_PROJECTED, sizes, strict=True):
            is_shared = name in _SHARED_BY_HEADS
            self.in_proj[name] = projection(
                in_features, size, split=None if is_shared else "outputs", kernel_init=inward
            )

        exact = at_least_float32(param_dtype)

        def by_rank(size: int, value: float) -> nnx.Param:
            return parameter(jnp.full((h, r, size), value, exact), mesh_axes, "tensor")

        self.dt_bias = parameter(initial_dt_bias(check, dt_init_range, rngs, h, exact), mesh_axes, "tensor")
        self.D = parameter(jnp.ones(h, exact), mesh_axes, "tensor")
        self.B_scale, self.C_scale = (parameter(jnp.ones(n, exact), mesh_axes) for _ in "BC")
        self.B_bias, self.C_bias = by_rank(n, 1), by_rank(n, 1)
        self.mimo_x, self.mimo_z, self.mimo_out = (by_rank(p, value) if r > 1 else None for value in (1 / r, 1, 1 / r))
        self.out_proj = projection(h * p, in_features, split="inputs", kernel_init=outward)

    def _state_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        h, p, n = self.num_heads, self.head_dim, self.state_size
        return {"j": 1, "h": h, "w": p + self.rank * n}, {"h": h, "p": p, "n": n}

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        inward = (self.in_proj[name] for name in _PROJECTED)
        parts = self.settings.project(x, *inward, norm=block.norm, copies=block.copies, name="in_proj")
        y, state = batch.run_recurrence(self._mix, memory and memory.by_slot, *parts)
        [y] = self.settings.project(lax.collapse(y, 2, 4), self.out_proj, residual=block.residual)
        return Output(y, memory and Memory(state))

    def tensors(self) -> Iterator[Tensor]:
        yield from weight_and_bias("in_proj", *(self.in_proj[name] for name in _PROJECTED))
        stored_as = {"B_scale": "B_norm.weight", "C_scale": "C_norm.weight", "mimo_out": "mimo_o"}
        for name in Weights._fields:
            if (weight := getattr(self, name)) is not None:
                yield Tensor(stored_as.get(name, name), [weight])
        yield from weight_and_bias("out_proj", self.out_proj)

    def _mix(self, batch: Batch, state: MambaState | None, *parts: Array) -> tuple[Array, MambaState | None]:
        """All that lies between the projections."""
        heads, groups = (self.num_heads, self.head_dim), (self.rank, self.num_groups, self.state_size)
        named = dict(zip(_PROJECTED, parts, strict=True))
        for name, shape in {"x": heads, "z": heads, "B": groups, "C": groups}.items():
            named[name] = named[name].reshape(*parts[0].shape[:2], *shape)
        tokens = Tokens(**named)
        weights = Weights(**{name: w[...] for name in Weights._fields if (w := getattr(self, name)) is not None})
        if state is None or not is_step(tokens.x, batch):
            return chunked(tokens, weights, state, batch, self.settings, min_rate=self.min_rate, epsilon=self.epsilon)
        options = step_options(state, batch, self.settings.implementation)
        y, conv, ssm = mamba3_step(tokens, weights, min_rate=self.min_rate, epsilon=self.epsilon, **options)
        return y, MambaState(conv, ssm)
