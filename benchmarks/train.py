"""A whole training step, as a user writes it with `model.loss` and Optax.

The weights are float32 and the computation is bfloat16. The optimizer is AdamW, the rows are packed, and the head is
not tied. Every layer is recomputed, except for the values that a case names. The floor leaves that recomputation out.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from benchmarks.harness import Row, case_name, implementations, packed_segment_ids, random_parameters
from jax_ssm.models._checkpoint.abstract import abstract_model

_SHARED = {"vocab_size": 128256, "hidden_size": 2048, "tie_word_embeddings": False}
_MAMBA3 = {"model_type": "mamba3", "vocab_size": 128256, "d_model": 2048, "n_layer": 48, "tie_embeddings": False}
CONFIGS: dict[str, dict[str, Any]] = {
    "mamba2-1.3b": _SHARED | {"model_type": "mamba2", "num_hidden_layers": 48, "num_heads": 64, "n_groups": 1},
    "mamba3-1.3b": _MAMBA3,
    "mamba3-mimo-1.3b": _MAMBA3 | {"ssm_cfg": {"is_mimo": True, "mimo_rank": 4}},
    "qwen3.5-1.3b": _SHARED
    | {
        "model_type": "qwen3_5_text",
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
    },
}
MATRICES = {  # the weights in the layers' projections and in the head
    "mamba2-1.3b": 2048 * (48 * (8512 + 4096) + 128256),
    "mamba3-1.3b": 2048 * (48 * (8672 + 4096) + 128256),
    "mamba3-mimo-1.3b": 2048 * (48 * (9440 + 4096) + 128256),
    "qwen3.5-1.3b": 2048 * (18 * (6176 + 2048) + 6 * (5120 + 2048) + 24 * 3 * 5632 + 128256),
}
KEPT: dict[str, list[tuple[str, ...]]] = {  # the names that each model's policies keep
    "mamba2-1.3b": [(), ("in_proj",), ("in_proj", "causal_conv1d", "ssd", "kernel")],
    "mamba3-1.3b": [()],
    "mamba3-mimo-1.3b": [()],
    "qwen3.5-1.3b": [(), ("in_proj", "mlp", "attention", "gated_delta_rule", "kernel")],
}
OPTIMIZER = optax.adamw(3e-4, weight_decay=0.1)


def train_row(name: str, config: dict[str, Any], matrices: int, b: int, t: int, kept: tuple[str, ...] = ()) -> Row:
    remat = jax.checkpoint_policies.save_only_these_names(*kept) if kept else True

    @functools.cache
    def abstract(implementation: str) -> tuple[Any, ...]:
        model = abstract_model(config, dtype=jnp.bfloat16, remat=remat, implementation=implementation)
        return nnx.split(model, nnx.Param, ...)

    def inputs() -> dict[str, Any]:
        shapes = abstract("cuda")[1:]
        parameters, constants = jax.tree.unflatten(jax.tree.structure(shapes), random_parameters(shapes))
        return {
            "tokens": jnp.asarray(np.random.default_rng(0).integers(config["vocab_size"], size=(b, t)), jnp.int32),
            "segment_ids": packed_segment_ids(b, t, 700),
            "constants": constants,
            "state": (parameters, OPTIMIZER.init(parameters)),
        }

    def step(tokens: Array, segment_ids: Array, constants: Any, state: Any, implementation: str) -> tuple[Array, Any]:
        def loss(parameters: Any) -> Array:
            return nnx.merge(abstract(implementation)[0], parameters, constants).loss(tokens, segment_ids=segment_ids)

        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters)
        updates, moments = OPTIMIZER.update(gradients, moments, parameters)
        return value, (optax.apply_updates(parameters, updates), moments)

    case = case_name("train", (name, b, t), *kept)
    calls = implementations(step, "cuda")
    operations = 6 * b * t * matrices
    return Row(f"{case}/training", inputs, calls, operations, stateful=True, wall=True, tokens=b * t, profiled=True)


def rows() -> list[Row]:
    return [train_row(name, CONFIGS[name], MATRICES[name], 8, 2048, kept) for name in CONFIGS for kept in KEPT[name]]
