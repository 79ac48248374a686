"""Picking a token from each row of float32 logits, as the engine does. Shapes are (b, vocabulary).

The logits are standard normal, so that `top_p` keeps most of the tokens. In the rows that are greedy, "argmax" is
`jnp.argmax` alone.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal
from jax_ssm._ops.sample.api import count_tokens, sample
from jax_ssm.serving._sampling import Sampling, device_settings, has_penalty

CASES = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=0.8, seed=0),
    "top_p": Sampling(temperature=0.8, top_p=0.9, seed=0),
    "top_k,top_p": Sampling(temperature=0.8, top_k=50, top_p=0.9, seed=0),
    "penalties": Sampling(repetition_penalty=1.1, presence_penalty=0.5),
    "logprobs": Sampling(logprobs=5),
}


def row(b: int, vocabulary: int, case: str) -> Row:
    sampling = CASES[case]

    def inputs() -> dict[str, Any]:
        text = np.random.default_rng(0).integers(vocabulary, size=(2, 1024))
        return {
            "logits": normal(b, vocabulary, dtype=jnp.float32),
            "settings": jnp.asarray(np.stack([device_settings(sampling, i) for i in range(b)])),
            "rows": jnp.arange(b),
            "state": jnp.tile(count_tokens(text[0], text[1], vocabulary), (b, 1)),
        }

    def call(logits: Array, settings: Array, rows: Array, state: Array, implementation: Any) -> Any:
        return sample(logits, settings, rows, state, rows, implementation=implementation)

    calls = implementations(call)
    if case == "greedy":
        calls["argmax"] = lambda logits, state, **_: (logits.argmax(axis=1), state)
    read = 4 * b * vocabulary * (1 + has_penalty(sampling))
    return Row(f"{case_name('sampling', (b, vocabulary), case)}/step", inputs, calls, bytes=read, stateful=True)


def rows() -> list[Row]:
    return [*(row(64, 128256, case) for case in CASES), *(row(1, 128256, case) for case in ("greedy", "top_p"))]
