"""Low-rank adapters on a model's projections (LoRA: Hu et al., 2021)."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.project.products import products
from jax_ssm.models._model import CausalLM
from jax_ssm.nn._experts import Experts
from jax_ssm.nn._initializers import check_rngs, draw, fan_in_uniform
from jax_ssm.nn._mesh import MeshAxes, Role, check_under_mesh, parameter, place
from jax_ssm.nn._projection import Projection

# Paths within `Experts`. The last is what checkpoints call the routed experts.
_WITHOUT_ADAPTERS = ("router", "router.kernel", "routed", "routed.in_kernel", "routed.out_kernel", "experts")


class Adapter(nnx.Module):
    """`base_module(x) + scale · x @ lora_a @ lora_b`, with the attribute names of `nnx.LoRA`.

    `lora_a` is sharded as the kernel's rows are, and `lora_b` as its columns. The rank is never split.
    """

    def __init__(self, base: Projection, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        self.base_module, self.scale = base, scale
        (inputs, outputs), (rows, columns) = base.kernel.shape, base.roles
        axes, dtype = base.settings.mesh_axes, at_least_float32(base.kernel.dtype)
        a, b = draw(fan_in_uniform(), rngs, (inputs, rank), dtype), jnp.zeros((rank, outputs), dtype)
        self.lora_a = parameter(a, axes, rows, None, kind=nnx.LoRAParam)
        self.lora_b = parameter(b, axes, None, columns, kind=nnx.LoRAParam)

    def __call__(self, x: Array) -> Array:
        base = self.base_module
        x, axes, (rows, columns) = base.settings.cast(x), base.settings.mesh_axes, base.roles
        # As for the kernel, stating the stored layout first gives the gradient that layout too.
        a = place(place(self.lora_a[...].astype(x.dtype), axes, rows, None), axes, base.inputs, None)
        b = place(place((self.scale * self.lora_b[...]).astype(x.dtype), axes, None, columns), axes, None, base.outputs)
        leading = [...] * (x.ndim - 1)
        [narrow] = products(x, [a], x.dtype)
        [update] = products(place(narrow, axes, *leading, None), [b], x.dtype)
        return base(x) + place(update, axes, *leading, base.outputs)


def add_lora(
    model: CausalLM,
    *,
    rank: int,
    alpha: float | None = None,
    targets: str | re.Pattern[str] | None = None,
    rngs: nnx.Rngs,
) -> None:
    """Adds `(alpha / rank) · x @ A @ B` to projections of `model`, in place.

    `B` starts at zero, so the logits stay as they were. `A` and `B` are `nnx.LoRAParam`s, and are float32 even in a
    16-bit model. They are `nnx.Param`s too, so to train them alone, filter by `nnx.LoRAParam`.

    Args:
      model: If it is sharded, call this under its mesh.
      rank: The columns of `A`, and the rows of `B`.
      alpha: By default `rank`.
      targets: A regular expression. A projection gets an adapter if `re.search` finds this in its dotted path, such as
        `layers.2.mlp.out_proj`. By default, every projection in the layers gets one. Routers and routed experts are
        not projections, and cannot have adapters.
      rngs: For `A`.

    Examples:
      >>> config = {"model_type": "mamba", "vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 1}
      >>> model = nnx.eval_shape(lambda: CausalLM(config, rngs=nnx.Rngs(0)))
      >>> add_lora(model, rank=4, targets="out_proj", rngs=nnx.Rngs(1))
      >>> model.layers[0].mamba.out_proj.lora_a.shape
      (32, 4)
    """
    check = Arguments("add_lora")
    sites = _sites(check, model)
    rank = check.integer("rank", rank, minimum=1)
    alpha = rank if alpha is None else check.real("alpha", alpha)
    if not 0 < alpha < math.inf:
        check.fail(f"alpha is {alpha}, but must be positive and finite.")
    check_rngs(check, rngs)
    check_under_mesh(check, model.settings.mesh_axes)

    pattern = _compile(check, targets)
    _refuse_routed(check, pattern, sites)
    candidates = [site for site in sites if isinstance(site.module, Projection) or _is_adapter(site.module)]
    if not (chosen := [site for site in candidates if pattern.search(site.path)]):
        examples = {site.path.split(".", 2)[-1]: site.path for site in reversed(candidates)}
        routed = any(isinstance(site.module, Experts) for site in sites)
        check.fail(
            f"targets is {targets!r}, which matches no projection. Paths are like {sorted(examples.values())}."
            + " Routers and routed experts are not projections, and cannot have adapters." * routed
        )
    for site in chosen:
        if _is_adapter(site.module):
            check.fail(f"{site.path} already has an adapter. Call merge_lora first, or leave it out of targets.")

    bases = {id(site.module): site.module for site in chosen}
    adapters = {key: Adapter(base, rank, alpha / rank, rngs) for key, base in bases.items()}
    for site in candidates:  # a projection that two modules share stays shared
        if id(site.module) in adapters:
            site.put(adapters[id(site.module)])


def merge_lora(model: CausalLM) -> None:
    """Adds each adapter's update to its projection's kernel and removes the adapter, in place.

    The sum is computed in float32, and rounded once to the kernel's dtype. This also merges an `nnx.LoRA` that you have
    put around a projection. A model without adapters stays as it is.

    Args:
      model: If it is sharded, call this under its mesh.
    """
    check = Arguments("merge_lora")
    sites = [site for site in _sites(check, model) if _is_adapter(site.module)]
    check_under_mesh(check, model.settings.mesh_axes)
    for site in sites:
        if type(site.module) not in (Adapter, nnx.LoRA) or not isinstance(site.module.base_module, Projection):
            check.fail(
                f"{site.path} is a {type(site.module).__name__}, and neither from add_lora nor a plain nnx.LoRA around "
                "a projection. Add its update to the kernel yourself, and put the projection back."
            )
    for adapter in {id(site.module): site.module for site in sites}.values():
        base, scale = adapter.base_module, adapter.scale if isinstance(adapter, Adapter) else 1.0
        operands = base.kernel[...], adapter.lora_a[...], adapter.lora_b[...]
        # A new variable, because a model from `nnx.merge` may share the old one and still have its adapter.
        base.kernel = base.kernel.replace(_merged(*operands, scale, base.settings.mesh_axes, base.roles))
    for site in sites:
        site.put(site.module.base_module)


def adapter_paths(model: CausalLM) -> list[str]:
    """Where `add_lora` has put adapters."""
    return [".".join(map(str, path)) for path, module in nnx.iter_modules(model) if isinstance(module, Adapter)]


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _merged(kernel: Array, a: Array, b: Array, scale: float, axes: MeshAxes | None, roles: tuple[Role, Role]) -> Array:
    wide = at_least_float32(kernel.dtype)
    update = place(jnp.dot(a.astype(wide), b.astype(wide), precision=lax.Precision.HIGHEST), axes, *roles)
    return place((kernel.astype(wide) + scale * update).astype(kernel.dtype), axes, *roles)


class _Site(NamedTuple):
    """A place in the model that holds a module."""

    path: str
    owner: Any
    key: str | int
    module: Any

    def put(self, module: nnx.Module) -> None:
        if isinstance(self.owner, nnx.List | list | dict):
            self.owner[self.key] = module  # type: ignore[index]
        else:
            setattr(self.owner, str(self.key), module)


def _sites(check: Arguments, model: CausalLM) -> list[_Site]:
    """Every place in the layers, except those inside an adapter. A shared module has several."""
    if not isinstance(model, CausalLM):
        check.fail(f"model is a {type(model).__name__}. Pass a CausalLM.", TypeError)

    def below(owner: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[_Site]:
        listed = isinstance(owner, nnx.List | list)
        for key, child in (
            enumerate(owner) if listed else sorted((owner if type(owner) is dict else vars(owner)).items())
        ):
            if isinstance(child, nnx.Module | list | dict) and id(child) not in ancestors:
                yield (site := _Site(f"{path}.{key}", owner, key, child))
                if not _is_adapter(child):
                    yield from below(child, site.path, (*ancestors, id(child)))

    return list(below(model.layers, "layers", (id(model), id(model.layers))))


def _refuse_routed(check: Arguments, pattern: re.Pattern[str], sites: list[_Site]) -> None:
    """Refuses a pattern that names a router or routed experts. One for a whole layer or MLP just passes them by."""
    for site in sites:
        if isinstance(site.module, Experts) and not pattern.search(f"{site.path}."):
            for path in _WITHOUT_ADAPTERS:
                if any(path.partition(".")[0] in found[0] for found in pattern.finditer(f"{site.path}.{path}")):
                    check.fail(
                        f"targets is {pattern.pattern!r}, which names the router or the routed experts of {site.path}. "
                        "Those cannot have adapters. Leave them out. To tune them, train their own parameters."
                    )


def _is_adapter(module: Any) -> bool:
    return isinstance(module, nnx.Module) and any(isinstance(x, nnx.LoRAParam) for x in vars(module).values())


def _compile(check: Arguments, targets: str | re.Pattern[str] | None) -> re.Pattern[str]:
    if not isinstance(targets, str | re.Pattern | None):
        check.fail(f'targets is {targets!r}. Pass one regular expression, such as "attention|mlp".', TypeError)
    try:
        return re.compile(targets or "")
    except re.error as error:
        check.fail(f"targets is {targets!r}, which is no regular expression: {error}.")
