"""Builds the model that a config describes, with shapes in place of its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array

from jax_ssm.models._model import CausalLM
from jax_ssm.nn._tensor import Tensor


class _ConstantStream(nnx.RngStream):
    """Always gives the same key, which is enough for weights that are never computed.

    A real stream updates its count. Under a trace, each update of a variable takes time in proportion to all that has
    been traced, which would make building a model quadratic in its layers.
    """

    def __call__(self) -> Array:
        return self.key.get_value()


def abstract_model(config: Mapping[str, Any], **options: Any) -> CausalLM:
    return nnx.eval_shape(lambda: _build(config, options))


def derived_values(model: CausalLM, tensors: Sequence[Tensor], **options: Any) -> nnx.State:
    """The values of the variables that no tensor fills, such as RoPE's frequencies. They follow from the config."""
    filled = {id(part) for tensor in tensors for part in tensor.parts}
    variables = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
    paths = {path for path, variable in variables if id(variable) not in filled}
    if not paths:
        return nnx.State({})
    return jax.jit(lambda: nnx.state(_build(model.config, options), lambda path, _: path in paths))()


def _build(config: Mapping[str, Any], options: Mapping[str, Any]) -> CausalLM:
    rngs: Any = nnx.Rngs()
    rngs.default = _ConstantStream(0, tag="default")
    return CausalLM(config, **options, rngs=rngs)
