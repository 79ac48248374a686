"""The sampler, against a reference that sorts."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm._ops.sample import api
from jax_ssm._ops.sample.settings import FIELDS, MAX_LOGPROBS, NOT_FINITE, WORDS
from jax_ssm.serving import Sampling
from jax_ssm.serving._sampling import device_settings
from tests.sample import reference
from tests.support.meshes import cpu_mesh, place

ROWS, SIZE = 24, 2051  # most tests share these, and so one program

sample = jax.jit(api.sample, static_argnames="implementation")
score = jax.jit(api.score, static_argnames="implementation")
warm = functools.partial(Sampling, temperature=1.0, seed=0)


def random_logits(rows=ROWS, size=SIZE, seed=0):
    return 2 * np.random.default_rng(seed).standard_normal((rows, size), np.float32)


def settings_of(samplings, rows=ROWS):
    return np.stack([device_settings(samplings[i % len(samplings)], i) for i in range(rows)])


def run(logits, settings, implementation, *penalties, positions=None):
    positions = np.arange(len(logits), dtype=np.int32) if positions is None else positions
    return jax.device_get(sample(logits, settings, positions, *penalties, implementation=implementation))


def expected(logits, samplings, texts=None):
    """The tokens of `run` with `settings_of(samplings)`."""
    fields = settings_of(samplings, len(logits)).view(FIELDS)[:, 0]
    return [
        reference.draw(
            reference.probabilities(row, samplings[i % len(samplings)], *(texts[i] if texts else ())),
            (fields["key_high"][i], fields["key_low"][i]),
            i,
        )
        for i, row in enumerate(logits)
    ]


MIXED = [
    Sampling(),
    warm(),
    warm(top_k=3, logprobs=0),
    warm(temperature=5.0, top_k=700, logprobs=3),
    warm(temperature=0.7, top_p=0.6, logprobs=MAX_LOGPROBS),
    warm(temperature=3.0, min_p=0.4),
    warm(temperature=2.0, top_k=40, top_p=0.3, min_p=0.1),
    Sampling(top_k=5, top_p=0.5, logprobs=7),
]
LOGITS = {
    "spread": lambda x: x,
    "tied": lambda x: np.round(x / 4),  # with zeros of both signs
    "close together": lambda x: x / 64 - 100,
}


def assert_reports(found, logits, samplings):
    for i, row in enumerate(logits):
        wanted, want = samplings[i % len(samplings)].logprobs, reference.log_probabilities(row)
        top = reference.ranked(row)[: wanted or 0]
        assert found.top_tokens[i].tolist() == [*top, *[-1] * (MAX_LOGPROBS - len(top))]
        np.testing.assert_allclose(found.top_logprobs[i], np.pad(want[top], (0, MAX_LOGPROBS - len(top))), atol=3e-6)
        np.testing.assert_allclose(found.logprobs[i], 0 if wanted is None else want[found.tokens[i]], atol=3e-6)
        assert (found.top_logprobs[i][found.top_tokens[i] == found.tokens[i]] == found.logprobs[i]).all()


@pytest.mark.parametrize(
    ("rows", "size", "kind"),
    [
        *((ROWS, SIZE, kind) for kind in LOGITS),
        (8, 1, "spread"),
        (8, 17_409, "tied"),  # several parts, a whole batch of loads, and more ids than a histogram has bins
        pytest.param(64, 128_256, "spread", marks=pytest.mark.gpu),
    ],
)
def test_each_row_follows_its_own_settings(implementation, rows, size, kind):
    logits = LOGITS[kind](random_logits(rows, size))
    found, _ = run(logits, settings_of(MIXED, rows), implementation)
    assert found.tokens.tolist() == expected(logits, MIXED)
    assert_reports(found, logits, MIXED)


TIED = [0, 1, 0, 1, 1, 0]
SPREAD = np.log([0.2, 0.4, 0.1, 0.3])
LARGE = [50, 70, 90, 80, -60, 89.99999]


@pytest.mark.parametrize(
    ("logits", "options", "want"),
    [
        (TIED, {"temperature": 0}, [1]),
        (TIED, {"top_k": 2}, [1, 3]),
        (TIED, {"top_p": 0.3}, [1, 3]),
        (TIED, {"top_k": 2, "top_p": 0.99}, [1, 3]),  # top_p does not bring back a tied token
        (TIED, {"top_k": 2, "top_p": 0.5}, [1]),  # the share is reached exactly
        ([-0.0, 0.0, -0.0, 0.0], {"top_k": 1}, [0]),
        (SPREAD, {"top_p": 0.75}, [0, 1, 3]),
        (SPREAD, {"temperature": 0.5, "top_p": 0.8}, [1, 3]),  # the temperature comes before top_p
        (SPREAD, {"top_k": 2, "top_p": 0.55}, [1]),  # and so does top_k
        (SPREAD, {"top_p": 0.65, "min_p": 0.7}, [1, 3]),  # but min_p comes after it
        (SPREAD, {"min_p": 1}, [1]),
        (LARGE, {"temperature": 1e-300, "top_k": 10**30, "top_p": 0.9}, [2]),
        (LARGE, {"top_p": 1e-300}, [2]),
        (LARGE, {"temperature": 1e300, "top_k": 2}, [2, 5]),
        ([3e38, -3e38, 3e38], {"top_p": 0.9}, [0, 2]),
    ],
)
def test_the_tokens_that_can_be_drawn(implementation, logits, options, want):
    rows = np.full((ROWS, SIZE), -1e4, np.float32)
    rows[:, : 401 * len(logits) : 401] = logits
    found, _ = run(rows, settings_of([warm(**options)]), implementation)
    assert sorted(set(found.tokens.tolist())) == [401 * i for i in want]


@pytest.mark.parametrize("varied", ["position", "seed"])
def test_the_distribution(varied):
    """The kernel draws the same tokens as XLA, as the tests above show."""
    ids, chances, draws = [3, 1027, 2050, 4, 1028], np.array([0.3, 0.05, 0.4, 0.15, 0.1]), 2400
    logits = np.full((ROWS, SIZE), -1e4, np.float32)
    logits[:, ids] = np.log(chances)
    tokens = []
    for batch in np.arange(draws, dtype=np.int32).reshape(-1, ROWS):
        settings = np.stack([device_settings(warm(seed=int(i) if varied == "seed" else 0)) for i in batch])
        tokens += run(logits, settings, "xla", positions=batch * (varied == "position"))[0].tokens.tolist()
    counts = np.array([tokens.count(token) for token in ids])
    assert counts.sum() == draws
    assert ((counts - draws * chances) ** 2 / (draws * chances)).sum() < 18.5  # chi-squared, passed once in 1,000


def test_a_row_depends_on_no_other_and_repeats_bit_for_bit(implementation):
    logits, settings, positions = random_logits(), settings_of(MIXED), np.arange(ROWS, dtype=np.int32)
    first, _ = run(logits, settings, implementation)
    others = random_logits(seed=1), settings_of([Sampling()])
    others[0][:8], others[1][:8] = logits[:-9:-1], settings[:-9:-1]
    second, _ = run(*others, implementation, positions=positions[::-1])
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a[:-9:-1], b[:8])


def test_penalties_read_and_update_their_slots(implementation):
    samplings = [
        Sampling(repetition_penalty=1.3, logprobs=2),
        Sampling(presence_penalty=0.6),
        Sampling(frequency_penalty=0.3),
        warm(repetition_penalty=0.7, presence_penalty=-2, frequency_penalty=0.5, top_k=4),
        Sampling(repetition_penalty=1.02, frequency_penalty=0.1),
    ]
    logits = random_logits() - np.float32(20 * (np.arange(ROWS) % 2))[:, None]
    texts = [(top[[0, 2]], top[[1, 1, 1, 2, 3]][: i % 6]) for i, top in enumerate(map(reference.ranked, logits))]
    texts = [
        (answer[:1], [*prompt, *answer]) if i % 3 else (prompt, answer) for i, (prompt, answer) in enumerate(texts)
    ]
    slots = np.random.default_rng(0).permutation(ROWS).astype(np.int32)
    counts = np.zeros((ROWS, SIZE), np.int32)
    counts[slots] = [api.count_tokens(*text, SIZE) for text in texts]
    want = counts.copy()
    slots[:2], texts[:2] = (-1, ROWS), [((), ())] * 2

    found, counts = run(logits, settings_of(samplings), implementation, counts, slots)
    assert found.tokens.tolist() == expected(logits, samplings, texts) != expected(logits, samplings)
    assert_reports(found, logits, samplings)
    for slot, (prompt, answer), token in list(zip(slots, texts, found.tokens, strict=True))[2:]:
        want[slot] = api.count_tokens(prompt, [*answer, token], SIZE)
    np.testing.assert_array_equal(counts, want)


def test_a_penalty_that_overflows_a_logit_still_gives_its_token(implementation):
    logits, counts = np.full((ROWS, SIZE), 1e4, np.float32), np.zeros((ROWS, SIZE), np.int32)
    counts[:, 77] = 1
    settings = settings_of([warm(repetition_penalty=1e-300, top_p=0.9)])
    assert (run(logits, settings, implementation, counts, np.arange(ROWS, dtype=np.int32))[0].tokens == 77).all()


def test_a_logit_that_is_not_finite_ends_only_its_row(implementation):
    logits, counts, slots = random_logits(), np.zeros((ROWS, SIZE), np.int32), np.arange(ROWS, dtype=np.int32)
    want, broken = expected(logits, MIXED), np.arange(0, ROWS, 3)
    logits[broken, -broken] = [np.nan, np.inf, -np.inf, -np.nan] * 2
    logits[3] = np.nan
    found, counts = run(logits, settings_of(MIXED), implementation, counts, slots)
    assert found.tokens.tolist() == [NOT_FINITE if i in broken else token for i, token in enumerate(want)]
    assert (found.top_tokens[broken] == -1).all()
    assert not any(x[broken].any() for x in (found.logprobs, found.top_logprobs, counts))


def test_a_logit_that_is_not_finite_is_found_in_any_part_of_a_long_row(cuda):
    logits = random_logits(8, 17_409)
    logits[range(4), [0, 9000, 16_384, -1]] = -np.inf, np.nan, -np.nan, np.inf
    logits[4, 8192:16_384] = np.nan
    found, _ = run(logits, settings_of([Sampling()], 8), cuda)
    assert found.tokens.tolist() == [NOT_FINITE] * 5 + logits[5:].argmax(axis=1).tolist()


def test_given_tokens_get_the_numbers_that_sampling_reports(implementation):
    logits, settings = random_logits(), settings_of(MIXED)
    sampled, _ = run(logits, settings, implementation)
    tokens = np.int32([*sampled.tokens[:-2], -5, SIZE])
    scored = jax.device_get(score(logits, settings, tokens, implementation=implementation))
    for a, b in zip(sampled, scored, strict=True):
        np.testing.assert_array_equal(a[:-2], b[:-2])
    assert scored.tokens[-2:].tolist() == [NOT_FINITE] * 2


def test_no_settings_lead_outside_the_vocabulary(cuda):
    rng = np.random.default_rng(0)
    special = np.float32([0, 1e-44, 1e-38, 0.5, -1, 3e38, np.inf, np.nan]).view(np.int32)
    settings, counts = (
        rng.choice([*special, 1, 30], (ROWS, WORDS)),
        rng.integers(-(2**31), 2**31, (ROWS, SIZE), np.int32),
    )
    found, _ = run(random_logits(), np.int32(settings), cuda, counts, np.arange(ROWS, dtype=np.int32))
    assert ((found.tokens >= 0) & (found.tokens < SIZE)).all()


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_logits_sharded_on_the_vocabulary(mode):
    logits, mesh = random_logits(8, 64), cpu_mesh(mode, tensor=4)
    want = expected(logits, MIXED)
    with jax.set_mesh(mesh):
        arguments = np.zeros((8, 64), np.int32), np.arange(8, dtype=np.int32)
        found, counts = run(place(mesh, logits, P(None, "tensor")), settings_of(MIXED, 8), None, *arguments)
    assert found.tokens.tolist() == counts.argmax(axis=1).tolist() == want


def test_a_gpu_gets_one_custom_call(cuda_calls):
    (call,) = cuda_calls(api.sample, random_logits(), settings_of(MIXED), np.zeros(ROWS, np.int32))
    assert "sample_forward" in call
