"""`generate`, against the model's plain call on each whole text."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from jax_ssm.models import _decoding
from jax_ssm.serving import _sizing
from tests.models.families import VOCABULARY, random_model, random_tokens
from tests.support.compilation import compilations

PROMPTS = [random_tokens(size, seed=size).tolist() for size in (1, 45, 32)]


@pytest.fixture(scope="module")
def model():
    return random_model("bamba")


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(_decoding, "_LONGEST_CHUNK", 32)


def next_log_probabilities(model, text):
    logits = np.asarray(jax.jit(models.CausalLM.__call__)(model, np.pad(text, (0, 64 - len(text)))[None]), float)
    return logits[0, len(text) - 1] - np.log(np.exp(logits[0, len(text) - 1]).sum())


def greedy(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(next_log_probabilities(model, text).argmax()))
    return text[len(prompt) :]


def beam_search(model, prompt, count, width, ends):
    live, finished = [(0.0, [])], []
    for length in range(1, count + 1):
        options = [
            (score + gain, [*new, token])
            for score, new in live
            for token, gain in enumerate(next_log_probabilities(model, prompt + new))
        ]
        options.sort(reverse=True)
        finished += [(score / length, new) for score, new in options[:width] if new[-1] in ends or length == count]
        live = [option for option in options if option[1][-1] not in ends][:width]
    return max(finished)[1]


def test_greedy_prompts_of_different_lengths_and_end_tokens(model):
    want = [greedy(model, prompt, 6) for prompt in PROMPTS]
    assert models.generate(model, PROMPTS, max_new_tokens=6, eos_id=()) == want
    end = want[1][2]
    cut = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in want]
    assert models.generate(model, PROMPTS, max_new_tokens=6, eos_id=end) == cut
    assert models.generate(model, PROMPTS, max_new_tokens=0) == [[], [], []]
    assert models.generate(model, [], max_new_tokens=6) == []


def test_prompts_take_turns_if_memory_is_short(model, monkeypatch):
    want = models.generate(model, PROMPTS, max_new_tokens=6, eos_id=())
    monkeypatch.setattr(_sizing, "device_memory", lambda device: 10**5)
    assert models.generate(model, PROMPTS, max_new_tokens=6, eos_id=()) == want
    with pytest.raises(ValueError, match=r"generate: .*GiB of memory. Lower max_new_tokens"):
        models.generate(model, PROMPTS, max_new_tokens=10**4)


def test_new_prompts_and_limits_compile_nothing(model):
    models.generate(model, PROMPTS, max_new_tokens=2)
    with compilations() as compiled:
        models.generate(model, [[1, 2], [3] * 70, [4], [5]], max_new_tokens=9, eos_id=5)
    assert not compiled


def test_the_end_token_comes_from_the_generation_config_and_then_the_config(model):
    source = dataclasses.replace(model.source, config='{"eos_token_id": 3}')
    assert (model.source.end_tokens(None), source.end_tokens(None)) == ((), (3,))
    files = (("generation_config.json", b'{"eos_token_id": [4, 5]}'),)
    assert dataclasses.replace(source, files=files).end_tokens(None) == (4, 5)


def test_beam_search(model):
    plain = [beam_search(model, prompt, 5, 3, ()) for prompt in PROMPTS]
    assert plain != [greedy(model, prompt, 5) for prompt in PROMPTS]
    assert models.generate(model, PROMPTS, max_new_tokens=5, num_beams=3, eos_id=()) == plain
    ends = [tokens[2] for tokens in plain]
    want = [beam_search(model, prompt, 5, 3, ends) for prompt in PROMPTS]
    assert min(map(len, want)) < 5
    assert models.generate(model, PROMPTS, max_new_tokens=5, num_beams=3, eos_id=ends) == want


def test_samples_follow_the_tempered_top_k(model):
    chances = np.exp(next_log_probabilities(model, PROMPTS[0]) / 0.5)
    chances[np.argsort(chances)[:-4]] = 0

    def draw(seed):
        options = {"temperature": 0.5, "top_k": 4, "key": jax.random.key(seed)}
        return [tokens[0] for tokens in models.generate(model, [PROMPTS[0]] * 3, max_new_tokens=1, **options)]

    assert draw(0) == draw(0)
    counts = np.bincount([token for seed in range(100) for token in draw(seed)], minlength=VOCABULARY)
    assert not counts[chances == 0].any()
    np.testing.assert_allclose(counts / 300, chances / chances.sum(), atol=0.09)  # three standard deviations


def test_prompts_may_be_iterators(model):
    want = models.generate(model, PROMPTS, max_new_tokens=3, eos_id=())
    assert models.generate(model, iter(PROMPTS), max_new_tokens=3, eos_id=()) == want
    assert models.generate(model, map(iter, PROMPTS), max_new_tokens=3, eos_id=()) == want
    assert models.generate(model, iter(PROMPTS), max_new_tokens=0) == [[], [], []]


def with_nan_embedding(model, tokens):
    """A copy that gives NaN once it has read one of `tokens`. Its head is not tied, and stays whole."""
    model = nnx.clone(model)
    table = np.array(model.embed.embedding[...])
    table[list(tokens)] = np.nan
    model.embed.embedding.set_value(jax.device_put(table))
    return model


MODES = {"greedy": {}, "sampling": {"temperature": 0.5, "top_k": 4}, "beams": {"num_beams": 3}}


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_weight_is_an_error_that_names_the_prompt(model, mode):
    broken, prompts = with_nan_embedding(model, [7]), [[1], [2] * 45, [3, 7, 3]]
    with pytest.raises(FloatingPointError, match=r"generate: .*prompts\[2\]. Check its weights"):
        models.generate(broken, prompts, max_new_tokens=5, eos_id=(), key=jax.random.key(0), **MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_nan_in_padding_or_after_the_end_is_no_error(model, mode):
    prompts = [[1], [2] * 45, [3, 4]]  # padded with token 0

    def answers(model, ends):
        return models.generate(model, prompts, max_new_tokens=5, eos_id=ends, key=jax.random.key(0), **MODES[mode])

    ends = [0, answers(model, ())[0][0]]
    want = answers(model, ends)
    assert min(map(len, want)) < max(map(len, want))
    assert answers(with_nan_embedding(model, set(ends) - {1, 2, 3, 4}), ends) == want


def test_a_float16_overflow_is_an_error_that_names_the_dtype():
    model = random_model("llama", {"num_hidden_layers": 1}, dtype="float16")
    model.norm.scale[...] *= 1e6
    with pytest.raises(FloatingPointError, match=r"prompts\[0\].*float16"):
        models.generate(model, [[1]], max_new_tokens=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 10**9}, "max_new_tokens is 1000000000"),
        ({"max_new_tokens": 10**9, "eos_id": 2}, "max_new_tokens is too large"),
        ({"max_new_tokens": 10**30, "eos_id": 2}, "max_new_tokens is too large"),
        ({"num_beams": 10**9}, "num_beams is 1000000000"),
        ({"max_new_tokens": 10**8}, "GiB of memory. Lower max_new_tokens or the number of prompts"),
        ({"num_beams": 10**7}, "GiB of memory. Lower max_new_tokens or num_beams"),
    ],
)
@pytest.mark.anywhere
def test_a_call_that_cannot_fit_is_refused(model, options, message):
    with pytest.raises(ValueError, match=f"generate: .*{message}"):
        models.generate(model, [[1]] * 10_000, **{"max_new_tokens": 1} | options)


def test_a_model_without_attention_runs_to_its_end_token_under_any_limit():
    model = random_model("mamba", {"num_hidden_layers": 1})
    (want,) = models.generate(model, [[1]], max_new_tokens=1)
    assert models.generate(model, [[1]], max_new_tokens=10**30, eos_id=want) == [want]
    with pytest.raises(ValueError, match="max_new_tokens is 1000000000"):  # the search would never stop
        models.generate(model, [[1]], max_new_tokens=10**9, eos_id=want, num_beams=2)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, r"prompts\[1\] is empty"),
        (5, {}, "prompts is 5"),
        ([1, 2], {}, "Pass a list of lists"),
        (["text"], {}, "Pass a list of lists"),
        ([[1, VOCABULARY]], {}, "has token 40"),
        ([[1]], {"temperature": 1.0}, "key is None"),
        ([[1]], {"temperature": -1.0}, "temperature is -1.0"),
        ([[1]], {"top_p": 0}, "top_p is 0"),
        ([[1]], {"top_k": 0}, "top_k is 0"),
        ([[1]], {"eos_id": "</s>"}, "eos_id is '</s>'"),
        ([[1]], {"temperature": 1.0, "key": (2,)}, "Pass one key"),
        ([[1]], {"temperature": 1.0, "key": (), "num_beams": 2}, "beam search does not sample"),
    ],
)
def test_errors(model, prompts, options, message):
    options = options | {"key": jax.random.split(jax.random.key(0), options["key"])} if "key" in options else options
    with pytest.raises((ValueError, TypeError), match=f"generate: .*{message}"):
        models.generate(model, prompts, max_new_tokens=1, **options)
