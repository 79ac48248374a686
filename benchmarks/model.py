"""Whole models with random bfloat16 weights, in wall time. A case is the model, the batch and the tokens of a call.

Prefill reads a chunk of a prompt, and decoding is one step of the engine. Attention has 1,024 tokens behind it. The
scan's state is float32, unless a row names another dtype. Of an embedding that is not also the head, the floor counts
only the tokens' rows, and of routed experts only those that an even router would choose. A batch's float32
states of Mamba-2 count as written once in a call's steps.
"""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal, random_parameters
from benchmarks.harness.timing import on_gpu
from jax_ssm.models import CausalLM, State
from jax_ssm.models._layer import uses_pages
from jax_ssm.serving import _inputs, _programs
from jax_ssm.serving._sizes import MOST_STEPS, Shape, Sizes, pages_for

CONFIGS: dict[str, dict[str, Any]] = {
    "mamba-2.8b": {
        "model_type": "mamba",
        "vocab_size": 50280,
        "hidden_size": 2560,
        "num_hidden_layers": 64,
        "tie_word_embeddings": True,
    },
    "mamba2-2.7b": {
        "model_type": "mamba2",
        "vocab_size": 50288,
        "hidden_size": 2560,
        "num_hidden_layers": 64,
        "num_heads": 80,
        "n_groups": 1,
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
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}
MATRICES = {  # the weights in the layers' projections
    "mamba-2.8b": 64 * 5120 * (3 * 2560 + 192 + 160),
    "mamba2-2.7b": 64 * 2560 * (10576 + 5120),
    "granite-4.0-h-micro": 2048 * (36 * (8512 + 4096) + 4 * (3072 + 2048) + 40 * 3 * 8192),
    "qwen3.5-9b": 4096 * (24 * (12352 + 4096) + 8 * (10240 + 4096) + 32 * 3 * 12288),
    "qwen3.5-35b-a3b": 2048 * (30 * (12352 + 4096) + 10 * (9216 + 4096) + 40 * (9 * 3 * 512 + 256)),  # a token's
}
_DEFERRED_STATES = {"mamba2-2.7b": 64 * 80 * 64 * 128, "granite-4.0-h-micro": 36 * 64 * 64 * 128}  # of one row
PAST = 1024


@functools.cache
def abstract(config: str, implementation: Any = None) -> CausalLM:
    options = {"param_dtype": jnp.bfloat16, "implementation": implementation}
    return nnx.eval_shape(lambda: CausalLM(json.loads(config), **options, rngs=nnx.Rngs(0)))


def _unread_expert_rows(config: dict[str, Any], tokens: int) -> int:
    """In rows as long as the model is wide, for a config in Qwen's terms."""
    if "moe_intermediate_size" not in config:
        return 0
    unchosen = config["num_experts"] * (1 - config["num_experts_per_tok"] / config["num_experts"]) ** tokens
    return round(config["num_hidden_layers"] * unchosen * 3 * config["moe_intermediate_size"])


def model_rows(name: str, config: dict[str, Any], matrices: int, b: int, t: int, state_dtype: str = "") -> list[Row]:
    key, label = json.dumps(config), [state_dtype] if state_dtype else []
    shape, pages = Shape(b, 0, b, MOST_STEPS if on_gpu() else 1), pages_for(PAST + MOST_STEPS)

    def randomized(layers: Any) -> Any:
        return jax.tree.map(lambda x: normal(*x.shape, dtype=state_dtype or x.dtype), layers)

    def prefill_inputs() -> dict[str, Any]:
        model = abstract(key)
        layers = randomized(jax.eval_shape(lambda: model.init_state(b, PAST + t)).layers)
        tokens = jnp.asarray(np.random.default_rng(0).integers(model.vocabulary, size=(b, t)))
        return {"weights": random_parameters(model), "tokens": tokens, "state": layers}

    def decode_inputs() -> dict[str, Any]:
        model, packed = abstract(key), _inputs.idle(shape)
        rows = _inputs.unpack(shape, packed)
        rows.seat[:] = rows.read[:] = rows.write[:] = np.arange(b)
        rows.past[:], rows.length[:], rows.tokens[:] = PAST, shape.steps, _inputs.ON_DEVICE
        sizes = Sizes(b, PAST + MOST_STEPS, b, b * pages, (), prefix_cache=False, penalties=False)
        layers = randomized(jax.eval_shape(lambda: _programs.allocate(model, sizes)).layers)
        table = jnp.arange(b * pages, dtype=jnp.int32).reshape(b, pages) if uses_pages(model.layers) else None
        carry = _programs.Carry(layers, jnp.arange(b, dtype=jnp.int32), table, None)
        return {"weights": random_parameters(model), "packed": jnp.asarray(packed), "state": carry}

    def unflatten(weights: list[Array], implementation: str) -> CausalLM:
        return jax.tree.unflatten(jax.tree.structure(abstract(key, implementation)), weights)

    def prefill(weights: list[Array], tokens: Array, state: Any, implementation: str) -> tuple[Array, Any]:
        logits, state = unflatten(weights, implementation).extend(
            tokens, State(state, jnp.full(b, PAST)), logits="last"
        )
        return logits, state.layers

    def decode(weights: list[Array], packed: Array, state: Any, implementation: str) -> tuple[Array, Any]:
        return _programs.decode(unflatten(weights, implementation), state, packed, shape=shape, alone=b == 1)[::-1]

    def row(new: int, kind: str, inputs: Any, call: Any, steps: int = 1) -> Row:
        unread_rows = 0 if config.get("tie_word_embeddings") else max(0, config["vocab_size"] - b * new)
        unwritten = 0 if b == 1 or state_dtype else 4 * b * _DEFERRED_STATES.get(name, 0) * (steps - 1) // steps
        return Row(
            f"{case_name('model', (name, b, new), *label)}/{kind}",
            inputs,
            implementations(call, "cuda"),
            2 * b * new * matrices,
            stateful=True,
            wall=True,
            tokens=b * new,
            steps=steps,
            unread_bytes=2 * (unread_rows + _unread_expert_rows(config, b * new)) * config["hidden_size"] + unwritten,
        )

    return [row(t, "prefill", prefill_inputs, prefill), row(1, "decode", decode_inputs, decode, shape.steps)]


def rows() -> list[Row]:
    def both(name: str, b: int, t: int, state_dtype: str = "") -> list[Row]:
        return model_rows(name, CONFIGS[name], MATRICES[name], b, t, state_dtype)

    return [
        *(row for name in ("mamba2-2.7b", "granite-4.0-h-micro") for row in both(name, 1, 1024) + both(name, 64, 256)),
        *both("qwen3.5-9b", 1, 1024),
        both("qwen3.5-35b-a3b", 1, 1024)[1],  # 69 GB, which needs XLA_PYTHON_CLIENT_MEM_FRACTION=.95
        both("mamba2-2.7b", 64, 256, "bfloat16")[1],  # as mamba-ssm decodes
        both("mamba-2.8b", 1, 1024)[1],
        both("granite-4.0-h-micro", 8, 1024)[1],
    ]
