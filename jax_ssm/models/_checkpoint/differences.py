"""Finds what a model has that its config would not rebuild, so that `save` can refuse it by name."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

DTYPES = ("float16", "bfloat16", "float32", "float64")  # that a checkpoint's tensors may have

_ABSENT = object()
_STORE_IT = "Remove it from the model, and store it separately"
_MERGE = "Merge the adapter into the weight that it adapts, with merge_lora or by hand"


def differences(model: nnx.Module, expected: nnx.Module, derived: nnx.State) -> Iterator[str]:
    """A sentence for each place where `model` departs from `expected`, the abstract model of its config.

    Args:
      derived: The values that `load` would give the variables that no tensor holds.
    """
    values = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(derived)}
    return _compare_children("", model, expected, values)


def _compare_children(prefix: str, got: Any, want: Any, derived: Mapping[str, nnx.Variable]) -> Iterator[str]:
    ours, theirs = _children(got), _children(want)
    for name in theirs | ours:
        yield from _compare(f"{prefix}{name}", ours.get(name, _ABSENT), theirs.get(name, _ABSENT), derived)


def _compare(path: str, got: Any, want: Any, derived: Mapping[str, nnx.Variable]) -> Iterator[str]:
    if not _is_stateful(want):
        if _is_stateful(got):
            yield f"{path} is a {type(got).__name__} that the config has no place for. {_advice(got, _STORE_IT)}."
        elif want is not _ABSENT and not _is_option(path) and any(map(_is_numeric, (got, want))) and got != want:
            yield f"{path} is {'missing' if got is _ABSENT else got}, but the config makes it {want}."
    elif got is None or got is _ABSENT:
        yield f"{path} is missing, but the config calls for it."
    elif isinstance(want, nnx.Variable) and isinstance(got, nnx.Variable):
        yield from _compare_variable(path, got, want, derived.get(path))
    elif type(got) is not type(want) and not (_is_container(got) and _is_container(want)):
        advice = _advice(got, "Put that back, with the weights that you want saved")
        yield f"{path} is a {type(got).__name__}, but the config makes it a {type(want).__name__}. {advice}."
    else:
        yield from _compare_children(f"{path}.", got, want, derived)


def _compare_variable(path: str, got: nnx.Variable, want: nnx.Variable, derived: nnx.Variable | None) -> Iterator[str]:
    value = got.get_value()
    if isinstance(value, jax.core.Tracer):
        yield f"{path} is being traced. Call save outside jit."
    elif not isinstance(value, jax.Array | np.ndarray):
        yield f"{path} holds a {type(value).__name__}, but must hold an array."
    elif isinstance(value, jax.Array) and value.is_deleted():
        yield f"{path} has been deleted or donated. Save the model that the step returned."
    elif isinstance(value, jax.Array) and not value.is_fully_addressable:
        yield f"{path} is spread over several processes. Store the model with Orbax, and save it from one process."
    elif value.shape != want.shape:
        yield f"{path} has shape {value.shape}, but the config makes it {want.shape}."
    elif derived is not None:
        if not _same_but_for_rounding(np.asarray(value), np.asarray(derived.get_value())):
            yield f"{path} has been changed, but a checkpoint does not hold it: it follows from the config."
    elif value.dtype.name not in DTYPES:
        yield f"{path} has dtype {value.dtype.name}. Cast it to float32, bfloat16 or float16."


def _same_but_for_rounding(got: np.ndarray, want: np.ndarray) -> bool:
    """Casting a whole model to 16 bits, and perhaps back, changes nothing that is worth keeping."""
    return any(np.array_equal(got, each) for each in (want, want.astype(jnp.bfloat16), want.astype(np.float16)))


def _advice(node: Any, otherwise: str) -> str:
    return _MERGE if any(isinstance(each, nnx.LoRA | nnx.LoRAParam) for each in _descendants(node)) else otherwise


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, list | tuple | nnx.List):
        return dict(enumerate(node))
    if isinstance(node, dict | nnx.Dict):
        return dict(node)
    if isinstance(node, nnx.Pytree):
        return {name: child for name, child in vars(node).items() if not name.startswith("_pytree__")}
    return {}


def _descendants(node: Any) -> Iterator[Any]:
    """The node and all below it. A user's module may refer back to its parent."""
    seen, pending = {id(node)}, [node]
    while pending:
        yield (node := pending.pop())
        fresh = {id(child): child for child in _children(node).values() if id(child) not in seen}
        seen.update(fresh)
        pending += fresh.values()


def _is_container(node: Any) -> bool:
    return isinstance(node, list | tuple | dict | nnx.List | nnx.Dict)


def _is_stateful(node: Any) -> bool:
    """Whether this is or holds a module, a variable or an array."""
    return any(isinstance(each, nnx.Pytree | nnx.Variable | jax.Array | np.ndarray) for each in _descendants(node))


def _is_numeric(node: Any) -> bool:
    """Whether this is a constant such as an epsilon, a window or a flag."""
    return type(node) in (bool, int, float) or (isinstance(node, tuple) and bool(node) and all(map(_is_numeric, node)))


def _is_option(path: str) -> bool:
    """Whether this says only how the model runs. A layer keeps what follows from the mesh in private attributes."""
    return path == "remat" or path.rpartition(".")[2].startswith("_")
