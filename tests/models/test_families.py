"""Every family gives the same on the kernels as on XLA. This needs neither PyTorch nor the hub."""

import jax
import numpy as np
import pytest

from jax_ssm import models
from tests.models.families import CONFIGS, random_model, random_tokens
from tests.support.accuracy import assert_close


@jax.jit
def prefill_and_decode(model, tokens, lengths):
    prefilled, state = model.extend(tokens[:, :-1], model.init_state(len(tokens), 64), lengths=lengths)
    return prefilled, model.extend(tokens[:, -1:], state)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
def test_prefill_and_decoding(family, cuda):
    arguments = random_tokens(2, 41), np.array([40, 23])
    got, want = (prefill_and_decode(random_model(family, implementation=each), *arguments) for each in (cuda, "xla"))
    assert_close(got, want, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["falcon_mamba", "bamba", "qwen3_5_text", "olmo_hybrid", "lfm2_moe"])
def test_gradients_on_packed_documents(family, cuda):
    tokens, ids = random_tokens(2, 40), np.repeat([[0, 1, 1, 2], [0, 0, 1, -1]], 10, axis=1)
    gradients = jax.jit(jax.grad(lambda model: (model(tokens, segment_ids=ids) ** 2).sum()))
    got, want = (gradients(random_model(family, implementation=each, remat=True)) for each in (cuda, "xla"))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bamba", "qwen3_5_text"])
def test_beam_search(family, cuda):
    prompts = [[3, 9, 27], [5]]
    got, want = (
        models.generate(random_model(family, implementation=each), prompts, max_new_tokens=8, num_beams=3)
        for each in (cuda, "xla")
    )
    assert got == want
