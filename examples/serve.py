"""Continuous batching of a hybrid model, with a shared prefix and speculative drafts, through `init_pool` and `extend`.

Each step gives every running request up to `STEP` tokens: more of its prompt, or its newest token and a draft.
"""

import argparse
import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ssm import models

ROWS, STEP, PAGE = 3, 4, 16  # requests that run at once, the tokens that each gets a step, and tokens a page
PAGES, PAGES_A_REQUEST = 8, 4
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
    slot: int = -1  # where the Mamba state after those is
    slots: list[int] = field(default_factory=list)  # its own: one for each token of a step
    pages: list[int] = field(default_factory=list)


class Scheduler:
    """Serves requests that all start with `prefix`, whose whole pages are computed and stored once."""

    def __init__(self, model: models.CausalLM, prefix: Sequence[int]) -> None:
        self.weights, structure = jax.tree.flatten(model)  # once, not at each step
        self.extend = jax.jit(
            lambda weights, tokens, pool, **layout: jax.tree.unflatten(structure, weights).extend(
                tokens, pool, **layout
            ),
            donate_argnums=2,
        )
        self.pool = model.init_pool((ROWS + 1) * STEP, PAGES, PAGE)
        self.free_slots, self.free_pages = list(range((ROWS + 1) * STEP)), list(range(PAGES))
        self.drafts: collections.Counter[str] = collections.Counter()

        self.prefix = Request([], 0)
        prefix = prefix[: len(prefix) // PAGE * PAGE]
        shared = Request(list(prefix), len(prefix))
        self.admit(shared)
        while shared.past < len(prefix):
            self.step([shared])
        self.prefix = shared

    def serve(self, requests: Sequence[Request]) -> None:
        waiting, running = collections.deque(requests), list[Request]()
        while waiting or running:
            while waiting and len(running) < ROWS and self.admit(waiting[0]):
                running.append(waiting.popleft())
            if not running:
                raise ValueError(f"a request of {waiting[0].total} tokens does not fit in the pool")
            self.step(running)
            for request in [each for each in running if len(each.tokens) == each.total]:
                running.remove(request)
                self.free_slots += request.slots
                self.free_pages += request.pages[len(self.prefix.pages) :]

    def admit(self, request: Request) -> bool:
        """Starts the request from the prefix's slot and pages, which it only reads, if there is room for the rest."""
        needed = math.ceil(request.total / PAGE) - len(self.prefix.pages)
        if needed > len(self.free_pages) or request.total > PAGES_A_REQUEST * PAGE:
            return False
        request.past, request.slot = self.prefix.past, self.prefix.slot
        request.slots = [self.free_slots.pop() for _ in range(STEP)]
        request.pages = self.prefix.pages + [self.free_pages.pop() for _ in range(needed)]
        return True

    def step(self, running: Sequence[Request]) -> None:
        tokens, lengths, past = np.zeros((ROWS, STEP), np.int32), np.zeros(ROWS, np.int32), np.zeros(ROWS, np.int32)
        read, write, table = np.full(ROWS, -1), np.full((ROWS, STEP), -1), np.full((ROWS, PAGES_A_REQUEST), -1)
        for row, request in enumerate(running):
            new = (request.tokens + draft(request.tokens))[request.past : request.total][:STEP]
            tokens[row, : len(new)], lengths[row], past[row] = new, len(new), request.past
            read[row], write[row], table[row, : len(request.pages)] = request.slot, request.slots, request.pages
        logits, self.pool = self.extend(
            self.weights, tokens, self.pool, slots=(read, write), table=table, past=past, lengths=lengths
        )
        for row, (request, likeliest) in enumerate(zip(running, jnp.argmax(logits, -1).tolist(), strict=False)):
            known = len(request.tokens)
            for i in range(lengths[row]):
                right = tokens[row, i] == request.tokens[request.past]
                if request.past >= known:
                    self.drafts["accepted" if right else "rolled back"] += 1
                if not right:
                    break  # the rollback: the later slots are never read, and the later cells are overwritten
                request.past, request.slot = request.past + 1, request.slots[i]
                if request.past == len(request.tokens) < request.total:
                    request.tokens.append(likeliest[i])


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

    rng = np.random.default_rng(0)
    prefix = rng.integers(32, size=PAGE).tolist()
    prompts = [prefix + rng.integers(32, size=size).tolist() for size in (3, 11, 1, 7, 14, 5)]
    requests = [Request(list(prompt), len(prompt) + int(rng.integers(8, 30))) for prompt in prompts]
    scheduler = Scheduler(model, prefix)
    scheduler.serve(requests)

    for prompt, request in zip(prompts, requests, strict=True):
        answer = request.tokens[len(prompt) :]
        print(answer)
        if [answer] != models.generate(model, [prompt], max_new_tokens=len(answer), eos_id=()):
            raise SystemExit("That differs from what the request gets alone.")
    print("Each request got the tokens that it gets alone.")
    print(f"Drafted tokens: {scheduler.drafts['accepted']} accepted, {scheduler.drafts['rolled back']} rolled back.")


if __name__ == "__main__":
    main()
