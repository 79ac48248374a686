"""Whole models with random bfloat16 weights, in wall time. A case is the model, the batch and the tokens of a call.

Prefill reads a chunk of a prompt, and decoding is one step of `generate`. Attention has 1,024 tokens behind it. The
scan's state is float32, unless a row names another dtype. Of an embedding that is not also the head, the floor counts
only the tokens' rows.
"""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal, random_parameters
from jax_ssm.models import CausalLM, _sampling

CONFIGS: dict[str, dict[str, Any]] = {
    "mamba2-2.7b": {
        "model_type": "mamba2",
        "vocab_size": 50288,
        "hidden_size": 2560,
        "num_hidden_layers": 64,
        "num_heads": 80,
        "n_groups": 1,
        "tie_word_embeddings": True,
    },
    "mamba-2.8b": {
        "model_type": "mamba",
        "vocab_size": 50280,
        "hidden_size": 2560,
        "num_hidden_layers": 64,
        "tie_word_embeddings": True,
    },
    "granite-4.0-h-micro": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 2048,
        "layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)],
        "num_local_experts": 0,
        "shared_intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12,
        "logits_scaling": 8,
        "residual_multiplier": 0.22,
        "tie_word_embeddings": True,
    },
    "qwen3.5-9b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
}
MATRICES = {  # the weights in the layers' projections
    "mamba2-2.7b": 64 * 2560 * (10576 + 5120),
    "mamba-2.8b": 64 * 5120 * (3 * 2560 + 192 + 160),
    "granite-4.0-h-micro": 2048 * (36 * (8512 + 4096) + 4 * (3072 + 2048) + 40 * 3 * 8192),
    "qwen3.5-9b": 4096 * (24 * (12352 + 4096) + 8 * (10240 + 4096) + 32 * 3 * 12288),
}
PAST = 1024


@functools.cache
def abstract(config: str, implementation: Any = None) -> CausalLM:
    options = {"param_dtype": jnp.bfloat16, "implementation": implementation}
    return nnx.eval_shape(lambda: CausalLM(json.loads(config), **options, rngs=nnx.Rngs(0)))


def model_rows(name: str, config: dict[str, Any], matrices: int, b: int, t: int, state_dtype: str = "") -> list[Row]:
    key, steps = json.dumps(config), _sampling.steps_per_call()
    label = [state_dtype] if state_dtype else []

    def inputs(new: int) -> dict[str, Any]:
        model = abstract(key)
        shapes = jax.eval_shape(lambda: model.init_state(b, PAST + t))
        layers = jax.tree.map(lambda x: normal(*x.shape, dtype=state_dtype or x.dtype), shapes.layers)
        state = dataclasses.replace(shapes, layers=layers, lengths=jnp.full(b, PAST))
        tokens = jnp.asarray(np.random.default_rng(0).integers(model.vocabulary, size=(b, new)))
        return {"weights": random_parameters(model), "tokens": tokens, "state": (normal(b, model.width), state)}

    def unpack(weights: list[Array], state: Any, implementation: str) -> tuple[CausalLM, Array, Any]:
        model = jax.tree.unflatten(jax.tree.structure(abstract(key, implementation)), weights)
        return model, state[0], dataclasses.replace(state[1], lengths=jnp.full(b, PAST))

    def prefill(weights: list[Array], tokens: Array, state: Any, implementation: str) -> tuple[Array, Any]:
        model, hidden, state = unpack(weights, state, implementation)
        logits, state = model.extend(tokens, state, logits="last")
        return logits, (hidden, state)

    def decode(weights: list[Array], tokens: Array, state: Any, implementation: str) -> tuple[Array, Any]:
        model, hidden, state = unpack(weights, state, implementation)
        tokens, (hidden, state, _) = _sampling.decode(model, (hidden, state, None), steps=steps)
        return tokens, (hidden, state)

    def row(new: int, kind: str, call: Any, steps: int = 1) -> Row:
        calls, make = implementations(call, "cuda"), functools.partial(inputs, new)
        operations = 2 * b * new * matrices
        unread_rows = 0 if config.get("tie_word_embeddings") else max(0, config["vocab_size"] - b * new)
        return Row(
            f"{case_name('model', (name, b, new), *label)}/{kind}",
            make,
            calls,
            operations,
            stateful=True,
            wall=True,
            tokens=b * new,
            steps=steps,
            unread_bytes=2 * unread_rows * config["hidden_size"],
        )

    return [row(t, "prefill", prefill), row(1, "decode", decode, steps)]


def rows() -> list[Row]:
    sizes = {name: [(1, 1024), (64, 256)] for name in CONFIGS} | {"qwen3.5-9b": [(1, 1024)]}
    sizes |= {"mamba-2.8b": [(1, 1024)], "granite-4.0-h-micro": [(1, 1024), (8, 256), (64, 256)]}
    cases = [(name, CONFIGS[name], MATRICES[name], b, t) for name in CONFIGS for b, t in sizes[name]]
    _, narrow = model_rows(*cases[1], state_dtype="bfloat16")  # as mamba-ssm decodes
    return [*(row for case in cases for row in model_rows(*case)), narrow]
