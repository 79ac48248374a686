"""Puts a checkpoint's weights on the devices, with little more memory there than they take, and little on the host."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.weights import Stored
from jax_ssm.models._limits import default_device, device_memory
from jax_ssm.nn._tensor import Stack, Tensor, from_matrices

_CHUNKS = 8  # in which a stack is converted and sent


def check_room(check: Arguments, tensors: Sequence[Tensor], *, sharded: bool) -> None:
    """Refuses weights that exceed what a device has free."""
    devices = jax.sharding.get_mesh().local_devices if sharded else [default_device()]
    free = min(device_memory(each) - (each.memory_stats() or {}).get("bytes_in_use", 0) for each in devices)
    if _bytes_on_a_device(tensors, sharded) > free:
        _fail_to_fit(check, tensors, sharded, f"only {free / 2**30:,.1f} GiB are free")


def read_weights(check: Arguments, tensors: Sequence[Tensor], stored: Mapping[str, Stored], *, sharded: bool) -> None:
    """Fills the variables of `tensors`. The host holds one tensor at a time."""
    total = sum(tensor.nbytes for tensor in tensors)
    hidden = bool(os.environ.get("TQDM_DISABLE")) or None  # None hides it outside a terminal or a notebook
    with tqdm(
        desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, delay=0.5, disable=hidden
    ) as progress:
        for tensor in tensors:
            try:
                (_fill_stack if isinstance(tensor, Stack) else _fill)(tensor, stored[tensor.name].read(), sharded)
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either, depending on the call
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                _fail_to_fit(check, tensors, sharded, f"the memory ran out at {tensor.name}")
            progress.update(tensor.nbytes)


def _fill(tensor: Tensor, stored: np.ndarray, sharded: bool) -> None:
    for part, value in zip(tensor.parts, tensor.split(stored), strict=True):
        sharding = _sharding(part) if sharded else None
        part.set_raw_value(_place(value.astype(part.dtype, copy=False), sharding).block_until_ready())


def _fill_stack(stack: Tensor, stored: np.ndarray, sharded: bool) -> None:
    """Casting, sending and transposing each copy what they get, so they get a few experts at a time."""
    [part], step = stack.parts, math.ceil(len(stored) / _CHUNKS)
    matrices = stored.reshape(len(stored), stack.runs, -1, stored.shape[2])
    of_part = of_chunk = None
    if sharded:
        of_part = _sharding(part)
        _, inputs, outputs = of_part.spec
        of_chunk = NamedSharding(of_part.mesh, PartitionSpec(None, None, outputs, inputs))
    with jax.set_mesh(jax.sharding.get_mesh() if sharded else None):
        whole = jnp.zeros(part.shape, part.dtype, device=of_part)
        for first in range(0, len(stored), step):
            # JAX lets go of its source late. If that were a view, it would keep all of `stored` during the next read.
            chunk = _place(matrices[first : first + step].astype(part.dtype, copy=True), of_chunk)
            whole = _insert(whole, chunk, first).block_until_ready()
    part.set_raw_value(whole)


@partial(jax.jit, donate_argnums=0)
def _insert(whole: Array, matrices: Array, first: int) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, from_matrices(matrices), first, axis=0)


def _place(value: np.ndarray, sharding: NamedSharding | None) -> Array:
    if sharding is None:
        return jax.device_put(value)
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def _sharding(variable: nnx.Variable) -> NamedSharding:
    return NamedSharding(jax.sharding.get_mesh(), PartitionSpec(*variable.get_metadata("out_sharding", ())))


def _bytes_on_a_device(tensors: Sequence[Tensor], sharded: bool) -> int:
    parts = (part for tensor in tensors for part in tensor.parts)
    return sum(math.prod(_sharding(x).shard_shape(x.shape) if sharded else x.shape) * x.dtype.itemsize for x in parts)


def _fail_to_fit(check: Arguments, tensors: Sequence[Tensor], sharded: bool, problem: str) -> NoReturn:
    dtype = max(tensors, key=lambda tensor: tensor.nbytes).parts[0].dtype
    narrower = "hold the weights in bfloat16, or " * (dtype.itemsize > 2)
    check.fail(
        f"the model does not fit: in {dtype.name} its weights need {_bytes_on_a_device(tensors, sharded) / 2**30:,.1f} "
        f"GiB on {'each' if sharded else 'the'} device, and {problem}. On a GPU, JAX takes 75% of the memory by "
        "default. To give it more, set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 before it starts. "
        f"Otherwise {narrower}shard the model over more devices."
    )
