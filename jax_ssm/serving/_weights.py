"""The weights that an engine runs on, and the devices that they are on."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jax_ssm._core.checks import Arguments
from jax_ssm.models._limits import default_device
from jax_ssm.models._lora import merge_lora
from jax_ssm.models._model import CausalLM


@dataclass(frozen=True, eq=False)
class Layout:
    """All of a model that its programs depend on, but for the shapes.

    Comparing two structures takes milliseconds. So equal layouts are one object, and compare by identity.

    Attributes:
      shardings: Of the leaves.
      home: Where everything goes that is not sharded: one device, or a copy on each device of the mesh.
    """

    structure: Any
    shardings: tuple[Sharding, ...]
    home: Sharding


_shared_layout = functools.lru_cache(maxsize=64)(Layout)


class Weights:
    """A model taken apart once. Flattening a module at each call would cost as much as a token does."""

    def __init__(self, check: Arguments, model: CausalLM) -> None:
        leaves, structure = jax.tree.flatten(model)
        _check_values(check, leaves)
        self._mesh = jax.sharding.get_mesh()
        home = self._find_home(leaves)
        self.leaves: list[Array] = [
            x if isinstance(x, Array) and (x.committed or x.sharding == home) else jax.device_put(x, home)
            for x in leaves
        ]
        self.layout = _shared_layout(structure, tuple(x.sharding for x in self.leaves), home)

    def under_mesh(self) -> contextlib.AbstractContextManager[Any]:
        """The mesh of the model's first use. It is a setting of each thread, and any thread may run the engine."""
        return contextlib.nullcontext() if jax.sharding.get_mesh() == self._mesh else jax.set_mesh(self._mesh)

    def check_present(self, check: Arguments) -> None:
        if any(x.is_deleted() for x in self.leaves):
            check.fail(
                "the weights that the engine shared with its model have been donated or deleted. "
                "Call set_weights with the current model, which copies them.",
                RuntimeError,
            )

    def replace(self, check: Arguments, model: CausalLM) -> None:
        """Takes copies of this model's weights, with the dtypes and shardings of the old ones."""
        _check_values(check, leaves := jax.tree.leaves(model))
        placed = [x.sharding for x in leaves if isinstance(x, Array) and x.committed]
        # Training may have another mesh than the engine, or none.
        with jax.set_mesh(getattr(placed[0], "mesh", None)) if placed else self.under_mesh():
            model = without_adapters(model)
        ours, theirs = _describe(jax.tree.unflatten(self.layout.structure, self.leaves)), _describe(model)
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                check.fail(
                    f"model has another architecture: its {name} is {theirs.get(name, 'missing')}, "
                    f"and the engine's is {ours.get(name, 'missing')}. Make a new Engine for it."
                )
        # One at a time, so that the old weights and the new are never both held whole.
        with jax.set_mesh(None):
            for i, x in enumerate(jax.tree.leaves(model)):
                dtype = self.leaves[i].dtype
                cast = x if x.dtype == dtype else x.astype(dtype)  # a dropout's random key has no `astype`
                self.leaves[i] = jax.device_put(cast, self.layout.shardings[i], may_alias=cast is not x)

    def _find_home(self, leaves: list[Any]) -> Sharding:
        if not self._mesh.empty:
            return NamedSharding(self._mesh, PartitionSpec())
        placed = next((x.sharding for x in leaves if isinstance(x, Array) and x.committed), None)
        if isinstance(placed, NamedSharding):
            return NamedSharding(placed.mesh, PartitionSpec())
        return placed or make_single_device_sharding(default_device())


def without_adapters(model: CausalLM) -> CausalLM:
    """A copy with any adapters folded in. It shares the other arrays."""
    merged = nnx.clone(model)
    merge_lora(merged)
    return merged


def _check_values(check: Arguments, leaves: list[Any]) -> None:
    for x in leaves:
        if isinstance(x, jax.core.Tracer) or not isinstance(x, Array | np.ndarray):
            check.fail("model is abstract or traced. Pass one that holds its weights, outside jit.", TypeError)
        if isinstance(x, Array) and x.is_deleted():
            check.fail("model has weights that were donated or deleted. Pass the model that the step returned.")


def _describe(model: CausalLM) -> dict[str, Any]:
    """The shape of each weight, and each constant that the programs hold, such as an epsilon or a window."""
    found: dict[str, Any] = {}
    for path, x in jax.tree.leaves_with_path(model):
        found[jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")] = f"of shape {x.shape}"
    for place, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            is_constant = type(value) in (int, float) or isinstance(value, tuple)
            if is_constant and name != "roles" and not name.startswith("_"):  # not the mesh's
                found[".".join(map(str, (*place, name)))] = value
    return found
