"""One layer of a `CausalLM`."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_ssm._core.checks import Arguments
from jax_ssm._ops.project.api import Residual
from jax_ssm.models._architecture import Stage
from jax_ssm.models._state import LayerState
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._norm import RMSNorm
from jax_ssm.nn._part import Block, Capacity, Memory, Output, Part, Routing
from jax_ssm.nn._projection import Settings, first_matrix

Policy = Callable[..., Any]  # of `jax.checkpoint`
_POLICY_FACTORIES = (
    "offload_dot_with_no_batch_dims",
    "save_and_offload_only_these_names",
    "save_any_names_but_these",
    "save_anything_except_these_names",
    "save_from_both_policies",
    "save_only_these_names",
)


class Result(NamedTuple):
    """Of a layer. `routings` has an entry for each of its routers, in a call without a state."""

    x: Array
    state: LayerState | None
    routings: tuple[Routing, ...]


class _Branch(NamedTuple):
    name: str
    before: float
    after: float


class _Stage(NamedTuple):
    """What a layer keeps of a `Stage`. It compares by value, so layers that are alike share one trace."""

    norm: str | None
    branches: tuple[_Branch, ...]
    post_norm: str | None


class Layer(nnx.Module):
    """Runs a list of stages. Each norm and each part is an attribute, under the name that its family gives."""

    # The manual promises None for those of these that a layer lacks.
    norm: Any = None
    mamba: Any = None
    delta: Any = None
    attention: Any = None
    conv: Any = None
    post_norm: Any = None
    mlp_norm: Any = None
    mlp: Any = None
    post_mlp_norm: Any = None

    def __init__(
        self,
        stages: Sequence[Stage],
        width: int,
        make_norm: Callable[[], RMSNorm],
        settings: Settings,
        kernel_init: nnx.Initializer | None,
        rngs: nnx.Rngs,
    ) -> None:
        for stage in stages:
            for norm in filter(None, (stage.norm, stage.post_norm)):
                setattr(self, norm.name, make_norm())
            for branch in stage.branches:
                setattr(self, branch.name, branch.build(width, **vars(settings), kernel_init=kernel_init, rngs=rngs))
        self.stages = tuple(
            _Stage(
                stage.norm and stage.norm.name,
                tuple(_Branch(branch.name, branch.before, branch.after) for branch in stage.branches),
                stage.post_norm and stage.post_norm.name,
            )
            for stage in stages
        )

    @property
    def parts(self) -> dict[str, Part]:
        return {branch.name: getattr(self, branch.name) for stage in self.stages for branch in stage.branches}

    def allocate(self, capacity: Capacity) -> LayerState:
        state = LayerState()
        for name, part in self.parts.items():
            state = state.with_memory(name, part.allocate(capacity))
        return state

    def with_backlog(self, state: LayerState, rows: int, steps: int) -> LayerState:
        """As `Part.with_backlog`. `LayerState.without_backlog` undoes it."""
        for name, part in self.parts.items():
            state = state.with_memory(name, Memory(part.with_backlog(state.by_slot.get(name), rows, steps)))
        return state

    def first_matrix(self, stage: int = 0) -> Array | None:
        """For `Batch.upcoming`, before this stage."""
        return first_matrix(getattr(self, self.stages[stage].branches[0].name))

    def owns(self, state: LayerState) -> bool:
        """Whether `state` has the memory of this layer's parts, and no other."""
        needed = {name for name, part in self.parts.items() if part.uses_slots}
        needed |= {array for part in self.parts.values() for array in part.page_arrays}
        return needed == {name for name, value in (state.by_slot | state.by_page).items() if value is not None}

    def __call__(self, x: Array, state: LayerState | None, batch: Batch) -> Result:
        routings: tuple[Routing, ...] = ()
        for i, stage in enumerate(self.stages):
            looks_ahead = batch.upcoming is not None and i + 1 < len(self.stages)
            own = replace(batch, upcoming=self.first_matrix(i + 1)) if looks_ahead else batch
            x, state, more = self._run_stage(stage, checkpoint_name(x, "residual") if i else x, state, own)
            routings += more
        return Result(x, state, routings)

    def _run_stage(self, stage: _Stage, x: Array, state: LayerState | None, batch: Batch) -> Result:
        total = x if stage.post_norm is None else None
        routings: tuple[Routing, ...] = ()
        for name, before, after in stage.branches:
            part: Part = getattr(self, name)
            # The part's last projection adds the residual.
            block = Block(
                norm=None if stage.norm is None else getattr(self, stage.norm).for_projection(before),
                residual=total if total is None or after == 1 else Residual(total, after),
            )
            memory = None if state is None else state.memory_of(name, part.page_arrays)
            output = part.forward(x if block.norm else before * x, memory, batch, block)
            if state is not None and output.memory is not None:
                state = state.with_memory(name, output.memory)
            routings += _routings_of(output)
            y = output.y.astype(x.dtype)
            total = after * y if total is None else y
        assert total is not None
        return Result(total if stage.post_norm is None else x + getattr(self, stage.post_norm)(total), state, routings)


def _routings_of(output: Output) -> tuple[Routing, ...]:
    return () if output.routing is None else (output.routing,)


def uses_slots(layers: Iterable[Layer]) -> bool:
    return any(part.uses_slots for layer in layers for part in layer.parts.values())


def uses_pages(layers: Iterable[Layer]) -> bool:
    return any(part.page_arrays for layer in layers for part in layer.parts.values())


def run_layer(layer: Layer | Part, x: Any, state: LayerState | None, batch: Batch, *, remat: bool | Policy) -> Result:
    """Calls `layer` under its own `jit`, so that layers that are alike are traced once. XLA inlines the calls.

    A part in place of a layer gets no state, no norm and no residual, and its `x` is a list of copies of its input.
    """
    run: Callable[..., Any] = _recomputed(remat) if remat else _traced_once
    if batch.num_decoding and batch.slots is None and not isinstance(layer, Part) and uses_slots([layer]):
        run = _with_rows_as_slots
    result, updates = run(layer, x, state, batch)
    if updates:
        variables = _variables(layer)
        for index, value in updates.items():
            variables[index].set_raw_value(value)
    return result


@jax.jit
def _traced_once(layer: Layer | Part, x: Any, state: LayerState | None, batch: Batch) -> tuple[Result, dict[int, Any]]:
    """Also returns the variables that the call changed, such as the counter of an adapter's dropout."""
    variables = _variables(layer)
    before = [jax.tree.flatten(variable.get_raw_value()) for variable in variables]
    if isinstance(layer, Part):
        output = layer.forward(x[0], None, batch, Block(copies=x[1:]))
        result = Result(output.y, None, _routings_of(output))
    else:
        result = layer(x, state, batch)
    after = [variable.get_raw_value() for variable in variables]
    return result, {index: value for index, value in enumerate(after) if not _holds(value, *before[index])}


def _holds(value: Any, leaves: list[Any], structure: Any) -> bool:
    """A variable's value may be a container that changes in place, as under `nnx.capture`."""
    return jax.tree.structure(value) == structure and all(map(operator.is_, jax.tree.leaves(value), leaves))


def check_remat(check: Arguments, remat: Any) -> bool | Policy:
    if not (callable(remat) or isinstance(remat, bool | np.bool_)):
        check.fail(f"remat is {remat!r}. Pass True, False or a policy from jax.checkpoint_policies.", TypeError)
    for name in _POLICY_FACTORIES:
        if remat is getattr(jax.checkpoint_policies, name, None):
            check.fail(f"remat is {name}, which makes a policy. Call it, and pass what it returns.", TypeError)
    return remat if callable(remat) else bool(remat)


@lru_cache(maxsize=16)
def _recomputed(remat: bool | Policy) -> Callable[..., Any]:
    # What follows from the batch alone, such as the order of packed tokens, is small. XLA computes it only once.
    hidden_from_cse = (True, True, True, False)
    return jax.checkpoint(_traced_once, policy=remat if callable(remat) else None, prevent_cse=hidden_from_cse)


@jax.custom_jvp
def _with_rows_as_slots(layer: Layer, x: Array, state: LayerState, batch: Batch) -> Any:
    """The calls for the decoding requests and the prompts share `state`. With slots, each updates its rows in place."""
    assert batch.offsets is not None
    rows = jnp.arange(len(batch.offsets) - 1, dtype=jnp.int32)
    return _traced_once(layer, x, state, replace(batch, slots=(rows, rows)))


@_with_rows_as_slots.defjvp
def _derive_in_one_call(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """A call with slots has no derivative, but one call for all the requests gives the same result and needs none."""
    return jax.jvp(partial(_traced_once, batch=replace(primals[3], num_decoding=0)), primals[:3], tangents[:3])


def _variables(layer: Layer | Part) -> list[nnx.Variable]:
    leaves = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
