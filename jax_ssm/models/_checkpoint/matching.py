"""Matches the tensors in a checkpoint's files to those of a model, and names any that do not fit."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm.models._architecture import Architecture, Names
from jax_ssm.models._checkpoint.differences import DTYPES
from jax_ssm.models._checkpoint.tensors import HEAD
from jax_ssm.models._checkpoint.weights import Stored
from jax_ssm.nn._tensor import Stack, Tensor

_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config


def by_name(check: Arguments, listed: Sequence[Stored], plan: Architecture) -> dict[str, Stored]:
    """The stored tensors by the names that `save` would write."""
    stored: dict[str, Stored] = {}
    for each in listed:
        name = plan.names.usual_spelling(each.name)
        if name.endswith(_DERIVED):
            continue
        if each.dtype not in DTYPES:
            check.fail(f"{each.name} has dtype {each.dtype}, but quantised weights are not supported.")
        if name in stored:
            check.fail(f"the checkpoint holds {name} twice: in {stored[name].file.name} and in {each.file.name}.")
        stored[name] = each

    if plan.tied and HEAD in stored:  # a tied pair may be stored under either name, or under both
        head = stored.pop(HEAD)
        embedding = stored.setdefault(f"{plan.names.embed}.weight", head)
        if embedding is not head and not np.array_equal(head.read(), embedding.read()):
            check.fail(f"{HEAD} differs from {embedding.name}, but the config ties them. Untie them in the config.")
    return stored


def match(check: Arguments, tensors: Sequence[Tensor], stored: Mapping[str, Stored], names: Names) -> dict[str, Stored]:
    """What to read for each of `tensors`, with its name and its shape. Nothing else may be stored."""
    joined = dict(stored)
    stacks = [tensor for tensor in tensors if isinstance(tensor, Stack)]
    others = [tensor for tensor in tensors if not isinstance(tensor, Stack)]
    for tensor in others:
        _join_pieces(check, joined, tensor.name, names.pieces_of(tensor.name))
    _check_tensors(check, others, joined)  # a router's shape bounds the experts whose names are listed next
    for stack in stacks:
        _stack_matrices(check, joined, stack, names.matrices_of(stack.name, stack.shape[0]))
    _check_tensors(check, stacks, joined)
    if extra := sorted(joined.keys() - {tensor.name for tensor in tensors}):
        check.fail(f"the checkpoint has {_some(extra)}, which its config has no place for.")
    return joined


def _stack_matrices(check: Arguments, stored: dict[str, Stored], stack: Stack, matrices: Sequence[str]) -> None:
    """Puts the stack in place of its experts' matrices."""
    if stack.name in stored or stored.keys().isdisjoint(matrices):
        return
    _check_present(check, matrices, stored)
    found, shape = [stored.pop(name) for name in matrices], (stack.shape[1] // stack.runs, stack.shape[2])
    for each in found:
        _check_shape(check, each, shape)

    def read() -> np.ndarray:
        whole = np.empty((len(found), *shape), widest(*{each.dtype for each in found}))
        for i, each in enumerate(found):
            whole[i] = each.read()
        return whole.reshape(stack.shape)

    stored[stack.name] = found[0]._replace(name=stack.name, shape=stack.shape, read=read)


def _join_pieces(check: Arguments, stored: dict[str, Stored], name: str, pieces: Sequence[str]) -> None:
    """Puts the tensor in place of its pieces. `transformers` cuts equal pieces, whatever the sizes of the parts."""
    if name in stored or stored.keys().isdisjoint(pieces):
        return
    _check_present(check, pieces, stored)
    first, *_ = found = [stored.pop(piece) for piece in pieces]
    label = " + ".join(each.name for each in found)
    if not all(each.shape and each.shape[1:] == first.shape[1:] for each in found):
        check.fail(f"{label} have shapes {[each.shape for each in found]}, which cannot be joined along axis 0.")
    shape = (sum(each.shape[0] for each in found), *first.shape[1:])
    stored[name] = first._replace(name=label, shape=shape, read=lambda: np.concatenate([x.read() for x in found]))


def _check_tensors(check: Arguments, tensors: Sequence[Tensor], stored: Mapping[str, Stored]) -> None:
    _check_present(check, [tensor.name for tensor in tensors], stored)
    for tensor in tensors:
        _check_shape(check, stored[tensor.name], tensor.shape)


def _check_present(check: Arguments, needed: Iterable[str], stored: Mapping[str, Stored]) -> None:
    if missing := [name for name in needed if name not in stored]:
        check.fail(f"the checkpoint lacks {_some(missing)}, which its config calls for.")


def _check_shape(check: Arguments, stored: Stored, shape: tuple[int, ...]) -> None:
    if stored.shape != shape:
        check.fail(f"{stored.name} has shape {stored.shape}, but the sizes in the config make it {shape}.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
