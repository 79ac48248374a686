"""Which tokens `generate` chooses from given logits."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from tests.models.families import CONFIGS
from tests.support.layers import randomized

pytestmark = pytest.mark.anywhere

ROWS, SIZE = 256, 6
NEVER = -1e4


class Bigram(models.CausalLM):
    """Its logits are the row of `table` that the last token names."""

    def head(self, hidden):
        return self.table[...][hidden.argmax(axis=-1)]


@pytest.fixture(scope="module")
def bigram():
    config = CONFIGS["mamba"] | {"vocab_size": SIZE, "num_hidden_layers": 1}
    model = randomized(lambda: Bigram(config, implementation="xla", rngs=nnx.Rngs(0)))
    model = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), model)
    model.embed.embedding.set_value(jax.device_put(np.eye(SIZE, model.width, dtype=np.float32)))
    model.norm.scale.set_value(jax.device_put(np.ones(model.width, np.float32)))

    def with_logits(logits):
        model.table = nnx.Param(jax.device_put(np.broadcast_to(np.float32(logits), (SIZE, SIZE))))
        return model

    return with_logits


def chosen(model, **options):
    answers = models.generate(model, [[0]] * ROWS, max_new_tokens=1, key=jax.random.key(0), **options)
    return sorted({token for (token,) in answers})


TIED = [0, 1, 0, 1, 1, 0]
SPREAD = [*np.log([0.2, 0.4, 0.1, 0.3]), NEVER, NEVER]
LARGE = [50, 70, 90, 80, -60, 89.99999]


@pytest.mark.parametrize(
    ("logits", "temperature", "top_k", "top_p", "want"),
    [
        (TIED, 0, None, None, [1]),
        (TIED, 1, 1, None, [1]),
        (TIED, 1, 4, None, [0, 1, 3, 4]),
        (TIED, 1, None, 0.3, [1, 3]),
        (TIED, 1, None, 0.85, [0, 1, 2, 3, 4]),
        (TIED, 1, 4, 0.5, [1, 3]),
        ([-0.0, 0.0, -0.0, 0.0, -1, -1], 1, 1, None, [0]),
        (SPREAD, 1, None, 0.75, [0, 1, 3]),
        (SPREAD, 1, None, 0.65, [1, 3]),
        (SPREAD, 0.5, None, 0.8, [1, 3]),  # the temperature comes before top_p
        (SPREAD, 1, 4, 0.35, [1]),
        ([0.1, 0, 0, 0, 0, 0], 1, 4, 0.45, [0, 1]),  # and so does top_k
        (SPREAD, 1, 99, None, [0, 1, 2, 3]),
        (LARGE, 1e-38, None, None, [2]),
        (LARGE, 1e-300, 4, 0.9, [2]),
        (LARGE, 1, None, 1e-40, [2]),
        (LARGE, 1, None, 1e-300, [2]),
        (LARGE, 1e300, 4, None, [1, 2, 3, 5]),
        (LARGE, 1e300, None, 0.4, [2, 3, 5]),
    ],
)
def test_the_tokens_that_can_be_drawn(bigram, logits, temperature, top_k, top_p, want):
    assert chosen(bigram(logits), temperature=temperature, top_k=top_k, top_p=top_p) == want


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 1}, {"num_beams": 2}], ids=str)
def test_one_logit_that_is_not_finite_is_an_error(bigram, value, options):
    with pytest.raises(FloatingPointError, match=r"prompts\[0\]"):
        chosen(bigram([0, 1, 2, value, 3, 4]), **options)


def test_beams_that_are_empty_or_whose_prompt_is_done_may_be_nan(bigram):
    table = np.full((SIZE, SIZE), np.nan)
    table[0] = [NEVER, -50, -50, NEVER, NEVER, 0]  # ends at once, and leaves two hopeless beams to turn NaN
    table[3] = table[4] = [NEVER, NEVER, NEVER, 0, -1, NEVER]
    prompts = [[0], [3]] * (ROWS // 2)
    answers = models.generate(bigram(table), prompts, max_new_tokens=3, num_beams=2, eos_id=5)
    assert answers[:2] == [[5], [3, 3, 3]]
    answers = models.generate(bigram(table), [[3]] * ROWS, max_new_tokens=3, num_beams=2, eos_id=[0, 1, 2, 4, 5])
    assert answers[0] == [3, 3, 3]
