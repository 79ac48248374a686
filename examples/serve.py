"""Speculative decoding, which `jax_ssm.serving.Engine` does not do, through `init_pool` and `extend`.

Each step gives every request up to `STEP` tokens: more of its prompt, or its newest token and a draft. The recurrent
state after each of those tokens gets a slot of its own, so a draft can be rolled back to any of them.
"""

import argparse
import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ssm import models

STEP, PAGE = 4, 16  # the tokens that a request gets in a step, and the tokens of a page
TINY_HYBRID = {
    "model_type": "bamba",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "attn_layer_indices": [1],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
}


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    total: int  # how many there will be in the end
    past: int = 0  # how many of them the pool holds
    slot: int = -1  # where the recurrent state after those is


def serve(model: models.CausalLM, requests: Sequence[Request]) -> collections.Counter[str]:
    """Completes the requests, and counts the drafted tokens that were accepted and rolled back."""
    weights, structure = jax.tree.flatten(model)  # once, not at each step

    @jax.jit(donate_argnums=2)
    def extend(weights: Any, tokens: np.ndarray, pool: models.Pool, **layout: Any) -> tuple[jax.Array, models.Pool]:
        logits, pool = jax.tree.unflatten(structure, weights).extend(tokens, pool, **layout)
        return logits.argmax(-1), pool

    rows, pages = len(requests), math.ceil(max(request.total for request in requests) / PAGE)
    slots, table = np.arange(rows * STEP).reshape(rows, STEP), np.arange(rows * pages).reshape(rows, pages)
    pool, drafts = model.init_pool(slots.size, table.size, PAGE), collections.Counter[str]()
    while any(len(request.tokens) < request.total for request in requests):
        new = [(each.tokens + draft(each.tokens))[each.past : each.total][:STEP] for each in requests]
        likeliest, pool = extend(
            weights,
            np.array([tokens + [0] * (STEP - len(tokens)) for tokens in new]),
            pool,
            lengths=np.array([len(tokens) for tokens in new]),
            slots=(np.array([request.slot for request in requests]), slots),
            table=table,
            past=np.array([request.past for request in requests]),
        )
        for request, tokens, own_slots, successors in zip(requests, new, slots, likeliest.tolist(), strict=True):
            known = len(request.tokens)
            for token, slot, successor in zip(tokens, own_slots, successors, strict=False):
                right = token == request.tokens[request.past]
                if request.past >= known:
                    drafts["accepted" if right else "rolled back"] += 1
                if not right:
                    break  # the rollback: the later slots are never read, and the later keys are overwritten
                request.past, request.slot = request.past + 1, slot
                if request.past == len(request.tokens) < request.total:
                    request.tokens.append(successor)
    return drafts


def draft(tokens: list[int]) -> list[int]:
    """Guesses that the newest token is followed by what followed it before."""
    earlier = [i for i, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    return tokens[earlier[-1] + 1 :][: STEP - 1] if earlier else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a checkpoint's folder or hub id (default: a tiny random Bamba)")
    source = parser.parse_args().model
    if source:
        model = models.load(source, param_dtype=jnp.float32)
    else:
        model = jax.jit(lambda: models.CausalLM(TINY_HYBRID, rngs=nnx.Rngs(0)))()

    rng, count = np.random.default_rng(0), 30
    prompts = [rng.integers(32, size=size).tolist() for size in (19, 27, 1, 23)]
    requests = [Request(list(prompt), len(prompt) + count) for prompt in prompts]
    drafts = serve(model, requests)

    answers = [request.tokens[-count:] for request in requests]
    print(*answers, sep="\n")
    if answers != models.generate(model, prompts, max_new_tokens=count, eos_id=()):
        raise SystemExit("That differs from what the requests get without drafts.")
    print("Each request got the tokens that it gets without drafts.")
    print(f"Drafted tokens: {drafts['accepted']} accepted, {drafts['rolled back']} rolled back.")


if __name__ == "__main__":
    main()
