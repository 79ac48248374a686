"""The mixture of experts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._ops.experts_step.api import experts_step
from jax_ssm._ops.project.api import Residual, split_residual
from jax_ssm._ops.project.xla import add_residual, gate_and_normalize
from jax_ssm._ops.route.xla import Rule, probabilities
from jax_ssm.nn._batch import Batch, check_batch, check_input
from jax_ssm.nn._experts_routed import Routed
from jax_ssm.nn._experts_router import Router
from jax_ssm.nn._initializers import check_kernel_inits, check_rngs
from jax_ssm.nn._mesh import MeshAxes
from jax_ssm.nn._mlp import MLP
from jax_ssm.nn._norm import check_epsilon
from jax_ssm.nn._part import Block, Memory, Output, Part, Routing
from jax_ssm.nn._projection import Projection, Settings, are_fusable
from jax_ssm.nn._tensor import Stack, Tensor, weight_and_bias


class Experts(Part):
    """A mixture of experts that drops no token. Each expert is an MLP, and a router sends each token to `top_k`.

        scores  = softmax(x @ router.kernel), or the sigmoid
        chosen  = top_k(scores + selection_bias)
        weights = routed_scale · scores[chosen] / sum(scores[chosen])
        output  = Σ weights · expert[chosen](x) + shared(x)

    The router's logits are at least float32, and a tie goes to the expert with the lower index.

    Args:
      in_features: The width of the input and the output.
      hidden_features: The inner width of each routed expert.
      num_experts: How many routed experts there are.
      top_k: How many of them each token goes to.
      shared_features: The inner width of an expert that all tokens go to, or 0 for none.
      gated: Whether an expert's activation is `silu(gate) · up`. Otherwise it is `relu(up)²`.
      router: What turns the logits into scores: "softmax" or "sigmoid".
      router_dtype: Of the router's parameters and of its products, in place of `param_dtype` and `dtype`.
      normalize: Whether the chosen scores are divided by their sum.
      epsilon: Added to that sum, for a sigmoid router.
      routed_scale: Multiplies the weights.
      selection_bias: Whether the router has that bias. It starts at zero, and is not an `nnx.Param`.
      num_groups: Cuts the experts into this many equal runs, for `top_groups`.
      top_groups: A token chooses only within this many groups: those whose two best experts have the highest sum.
      shared_gate: Whether `sigmoid(x @ router.shared_gate)` multiplies the shared expert's activation.
      latent_features: The routed experts work at this width, between the projections `latent_in` and `latent_out`.
      use_bias: Whether the shared expert and the latent projections have biases.
      kernel_init: Of each matrix; by default uniform within `1 / sqrt(fan in)`.
      out_kernel_init: Of the routed experts' second matrices, the shared expert's and `latent_out`; by default
        `kernel_init`.
      dtype: To compute in; by default the wider of the input's and `param_dtype`.
      param_dtype: Of the parameters, though the selection bias is never narrower than float32.
      mesh_axes: How to shard the parameters. Its tensor axes split the inner width of every expert.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> from flax import nnx
      >>> layer = jax_ssm.nn.Experts(8, hidden_features=4, num_experts=6, top_k=2, rngs=nnx.Rngs(0))
      >>> y, balance = layer(jnp.zeros((3, 5, 8)), return_balance=True)
      >>> y.shape, round(float(balance), 3)
      ((3, 5, 8), 2.0)
    """

    def __init__(
        self,
        in_features: int,
        *,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        shared_features: int = 0,
        gated: bool = True,
        router: Literal["softmax", "sigmoid"] = "softmax",
        router_dtype: DTypeLike | None = None,
        normalize: bool = True,
        epsilon: float = 1e-20,
        routed_scale: float = 1.0,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        shared_gate: bool = False,
        latent_features: int | None = None,
        use_bias: bool = False,
        kernel_init: nnx.Initializer | None = None,
        out_kernel_init: nnx.Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("Experts")
        self.in_features = d = check.integer("in_features", in_features, minimum=1)
        self.num_experts = e = check.integer("num_experts", num_experts, minimum=1)
        hidden = check.integer("hidden_features", hidden_features, minimum=1)
        shared = check.integer("shared_features", shared_features)
        width = d if latent_features is None else check.integer("latent_features", latent_features, minimum=1)
        if router not in ("softmax", "sigmoid"):
            check.fail(f'router is {router!r}. Use "softmax" or "sigmoid".')
        self.rule = Rule(
            top_k=check.integer("top_k", top_k, minimum=1),
            sigmoid=router == "sigmoid",
            normalize=check.flag("normalize", normalize),
            epsilon=check_epsilon(check, epsilon, "1e-20"),
            scale=check.real("routed_scale", routed_scale),
            num_groups=check.integer("num_groups", num_groups, minimum=1),
            top_groups=check.integer("top_groups", num_groups if top_groups is None else top_groups, minimum=1),
        )
        _check_rule(check, self.rule, e)
        if check.flag("shared_gate", shared_gate) and not shared:
            check.fail("shared_gate is True, but there is no shared expert. Pass shared_features too.")
        gated, use_bias = check.flag("gated", gated), check.flag("use_bias", use_bias)
        biased = check.flag("selection_bias", selection_bias)
        self.settings = settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        settings.check(check, hidden_features=hidden, shared_features=shared)
        inward, outward = check_kernel_inits(check, kernel_init, out_kernel_init)
        check_rngs(check, rngs)

        own = settings
        if router_dtype is not None:
            own = replace(settings, dtype=check.floating_dtype("router_dtype", router_dtype), param_dtype=router_dtype)
        self.router = Router(d, e, own, selection_bias=biased, shared_gate=shared_gate, kernel_init=inward, rngs=rngs)
        self.routed = Routed(width, hidden, e, settings, gated=gated, inits=(inward, outward), rngs=rngs)
        mlp = partial(MLP, gated=gated, use_bias=use_bias, kernel_init=inward, out_kernel_init=outward, rngs=rngs)
        self.shared = mlp(d, hidden_features=shared, **vars(settings)) if shared else None
        latent = partial(Projection, settings=settings, split=None, use_bias=use_bias, rngs=rngs)
        self.latent_in = None if latent_features is None else latent(d, width, kernel_init=inward)
        self.latent_out = None if latent_features is None else latent(width, d, kernel_init=outward)

    def __call__(
        self,
        x: Float[ArrayLike, "b t in_features"],
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        return_balance: bool = False,
    ) -> Float[Array, "b t in_features"] | tuple[Float[Array, "b t in_features"], Float[Array, ""]]:
        """Runs each token through its experts. Padding reaches no expert, and gives zeros.

        With `return_balance` it returns `(y, balance)`. That is the load-balancing loss of Switch Transformers, over
        the real tokens. It is `top_k` if the router is even, and grows towards `num_experts` as it favours a few.
        """
        check, inputs = check_input("Experts", self.in_features, x)
        batch = check_batch(check, lengths=lengths, segment_ids=segment_ids)
        with_balance = check.flag("return_balance", return_balance)
        output = self.forward(batch.zero_padding(inputs), None, batch, Block())
        assert output.routing is not None
        y = batch.zero_padding(output.y)
        return (y, output.routing.balance()) if with_balance else y

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        if memory is not None and (output := self._fused_step(x, batch, block)):
            return output
        project, real = self.settings.project, batch.real_tokens(x.shape[1])
        x = gate_and_normalize(x, None, *(block.norm or ()), dtype=self.settings.dtype_for(x))
        for_router, *for_shared = [copy.astype(x.dtype) for copy in block.copies] or [x]
        logits, gate = self.router(for_router)
        rows = x if self.latent_in is None else project(x, self.latent_in)[0]
        y, sizes = self.routed(rows, logits, real, self.router.bias(logits.dtype), self.rule)
        if self.latent_out is not None:
            [y] = project(y, self.latent_out)
        if self.shared is not None:
            y = self._add_shared(for_shared or [x], gate, y)
        routing = self._routing(logits, sizes, real) if memory is None else None
        return Output(add_residual(y, *split_residual(block.residual)), routing=routing)

    def tensors(self) -> Iterator[Tensor]:
        """Under Qwen's names, and Nemotron's for what Qwen lacks."""
        router, routed = self.router, self.routed
        yield Tensor("gate.weight", [router.kernel], "matrix")
        if router.selection_bias is not None:
            yield Tensor("gate.e_score_correction_bias", [router.selection_bias])
        inward = "gate_up_proj" if routed.gated else "up_proj"
        yield Stack(f"experts.{inward}", [routed.in_kernel], runs=1 + routed.gated)
        yield Stack("experts.down_proj", [routed.out_kernel])
        if self.shared is not None:
            yield from (replace(tensor, name=f"shared_expert.{tensor.name}") for tensor in self.shared.tensors())
        if router.shared_gate is not None:
            yield Tensor("shared_expert_gate.weight", [router.shared_gate], "matrix")
        if self.latent_in is not None:
            yield from weight_and_bias("fc1_latent_proj", self.latent_in)
            yield from weight_and_bias("fc2_latent_proj", self.latent_out)

    def _fused_step(self, x: Array, batch: Batch, block: Block) -> Output | None:
        """A few tokens, in one custom call. None if that cannot serve."""
        projections = {"latent_in": self.latent_in, "latent_out": self.latent_out}
        if self.shared is not None:
            projections |= {f"shared_{name}": each for name, each in self.shared.in_proj.items()}
            projections["shared_out"] = self.shared.out_proj
        present = {name: each for name, each in projections.items() if each is not None}
        if not are_fusable(list(present.values())) or any(each.bias is not None for each in present.values()):
            return None
        variables = {name: each.kernel for name, each in present.items()}
        variables |= {
            "router": self.router.kernel,
            "in_kernel": self.routed.in_kernel,
            "out_kernel": self.routed.out_kernel,
        }
        if self.router.shared_gate is not None:
            variables["gate"] = self.router.shared_gate
        y = experts_step(
            x,
            {name: each[...] for name, each in variables.items()}
            | {"bias": self.router.bias(jnp.float32), "upcoming": batch.upcoming},
            self.rule,
            gated=self.routed.gated,
            norm=block.norm,
            residual=block.residual,
            dtype=self.settings.dtype_for(x),
            implementation=self.settings.implementation,
        )
        return None if y is None else Output(y)

    def _add_shared(self, copies: list[Array], gate: Array | None, residual: Array | Residual | None) -> Array:
        """The gate multiplies the activation, which is narrower than the output."""
        assert self.shared is not None
        project, inward = self.settings.project, self.shared.in_proj
        *gates, up = project(copies[0], *(inward[name] for name in sorted(inward)), copies=copies[1:], name="mlp")
        up = up if gates else jax.nn.relu(up) ** 2
        if gate is not None:
            up = (up.astype(gate.dtype) * jax.nn.sigmoid(gate)).astype(up.dtype)
        return project(up, self.shared.out_proj, gate=gates[0] if gates else None, residual=residual)[0]

    def _routing(self, logits: Array, sizes: Array, real: Array | None) -> Routing:
        scores = probabilities(logits, self.rule)
        scores = scores if real is None else jnp.where(real[..., None], scores, 0)
        tokens = sizes.sum() // self.rule.top_k
        return Routing(sizes.astype(scores.dtype), scores.sum(axis=(0, 1)), tokens.astype(scores.dtype))


def _check_rule(check: Arguments, rule: Rule, num_experts: int) -> None:
    if not math.isfinite(rule.scale):
        check.fail(f"routed_scale is {rule.scale}, but must be finite.")
    if num_experts % rule.num_groups:
        check.fail(f"num_groups is {rule.num_groups}, but must divide the {num_experts} experts.")
    if rule.top_groups > rule.num_groups:
        check.fail(f"top_groups is {rule.top_groups}, but must be at most num_groups, which is {rule.num_groups}.")
    if rule.top_k > (candidates := num_experts // rule.num_groups * rule.top_groups):
        check.fail(f"top_k is {rule.top_k}, but must be at most the {candidates} experts that a token can choose from.")
