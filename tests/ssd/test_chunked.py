"""The chunked kernels over sizes, operands and ways of dividing the work."""

import jax
import numpy as np
import pytest

import jax_ssm
from jax_ssm._core import backend
from jax_ssm._ops.ssd import chunked
from tests.ssd.subject import subject
from tests.support.accuracy import LIMITS, assert_close, assert_matches, normal
from tests.support.meshes import training

pytestmark = pytest.mark.hopper


def without(operands, *names):
    return {name: x for name, x in operands.items() if name not in names}


def with_rates_for_each_token(operands):
    """A head's gradient of A is one sum of terms of both signs, so with few heads its relative error is luck."""
    return operands | {"A": np.broadcast_to(operands["A"], operands["dt"].shape).copy()}


@pytest.mark.parametrize(
    ("dtype", "t", "h", "p", "g", "n"),
    [
        ("bfloat16", 390, 3, 64, 1, 128),
        ("float16", 70, 4, 64, 2, 128),
        ("bfloat16", 130, 2, 80, 2, 256),
        ("float16", 65, 1, 256, 1, 136),
        ("bfloat16", 64, 3, 5, 3, 1),
        ("float32", 200, 3, 24, 1, 96),
        ("float32", 17, 1, 129, 1, 256),
    ],
)
def test_sizes(cuda, dtype, t, h, p, g, n):
    ssd = subject(h, p, g, n)
    ssd.check(with_rates_for_each_token(without(ssd.operands(1, t, dtype, states=1), "z")), implementation=cuda)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reset_hides_a_state_of_nan(cuda, dtype):
    ssd = subject()
    operands = ssd.operands(2, 150, dtype, states=2)
    operands["state"][1] = np.nan
    ssd.check(operands, reset=np.array([False, True]), implementation=cuda)


@pytest.mark.gpu
@pytest.mark.parametrize(("b", "t", "h", "p", "g", "n"), [(3, 700, 10, 64, 1, 128), (1, 3000, 4, 128, 2, 64)])
def test_sizes_with_many_blocks(cuda, b, t, h, p, g, n):
    ssd = subject(h, p, g, n)
    ssd.check(ssd.operands(b, t, "bfloat16", states=b), implementation=cuda)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rates_for_each_token_and_skips_for_each_channel(implementation, dtype):
    ssd, rng = subject(2, 70, 1, 136), np.random.default_rng(3)
    lengths = np.array([70, 3], np.int32)
    operands = ssd.operands(2, 70, dtype, states=2, real=np.arange(70) < lengths[:, None])
    operands |= {"A": -np.exp(normal(rng, (2, 70, 2))), "D": normal(rng, (2, 70))}
    operands["A"][1, 3:] = np.nan
    ssd.check(operands, lengths=lengths, dt_limit=(0.05, 0.3), implementation=implementation)


@pytest.mark.parametrize(("dtype", "other"), [("float16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16")])
def test_mixed_dtypes(cuda, dtype, other):
    ssd = subject()
    operands = ssd.operands(1, 70, other, states=1)
    operands |= {"x": operands["x"].astype(dtype), "state": operands["state"].astype(other)}
    if dtype == "bfloat16":  # the call casts these, so the reference must get the same values
        operands |= {name: operands[name].astype(dtype).astype(other) for name in "BCz"}
    ssd.check(operands, implementation=cuda)


@pytest.mark.parametrize("time_split_size", [64, 192, 512])
@pytest.mark.parametrize("reverse", [False, True], ids=["forwards", "reverse"])
def test_any_division_of_the_work(cuda, monkeypatch, time_split_size, reverse):
    monkeypatch.setattr(chunked._Plan, "time_split_size", time_split_size)
    monkeypatch.setattr(chunked._Plan, "head_splits", lambda self, parts: 1 if reverse else 2)
    ssd, offsets = subject(5, 8, 1, 8), np.array([2, 67, 67, 140, 460], np.int32)
    operands = ssd.operands(1, 470, "bfloat16", states=4, real=[(np.arange(470) >= 2) & (np.arange(470) < 460)])
    reset = np.array([False, False, True, False])
    ssd.check(operands, offsets=offsets, reset=reset, reverse=reverse, implementation=cuda)


@pytest.mark.parametrize("n", [8, 136])
def test_a_last_wave_of_chained_blocks(cuda, monkeypatch, n):
    """Each row is a block, and there are two more than the card has multiprocessors, be it emulated or an H100."""
    b = 134 if backend.gpus() else 6
    monkeypatch.setenv("JAX_SSM_EMULATED_REVERSE_BLOCKS", "1")  # so the blocks that would wait start first
    monkeypatch.setattr(chunked, "_MULTIPROCESSORS", 4)
    monkeypatch.setattr(chunked._Plan, "time_split_size", 192)
    ssd, lengths = subject(2, 8, 1, n), np.resize(np.int32([190, 30, 0, 129]), b)
    operands = ssd.operands(b, 190, "bfloat16", states=b, real=np.arange(190) < lengths[:, None])

    def run(shortest):
        monkeypatch.setattr(chunked, "_SHORTEST_CHAINED", shortest)
        lowered = jax.jit(training(lambda xs: ssd(xs, lengths=lengths, implementation=cuda))).lower(operands)
        assert ("chained_blocks " in lowered.as_text()) == (shortest == 1)
        return lowered.compile()(operands)

    assert_close(run(1), run(4), 0)


def test_a_pool_is_updated_in_place_across_time_splits(cuda, monkeypatch):
    monkeypatch.setattr(chunked._Plan, "time_split_size", 64)
    ssd = subject(2, 8, 1, 8)
    slots = (np.array([2, 7, -1], np.int32), np.array([2, 0, -1], np.int32))
    ssd.check(ssd.operands(3, 150, states=4), slots=slots, gradients=False, implementation=cuda)


@pytest.mark.parametrize("time_split_size", [64, 256])
def test_states_alone(cuda, monkeypatch, time_split_size):
    monkeypatch.setattr(chunked._Plan, "time_split_size", time_split_size)
    ssd = subject(2, 8, 1, 8)
    operands = with_rates_for_each_token(without(ssd.operands(2, 200, "bfloat16", states=2), "z"))
    tokens, state = without(operands, "state"), {"state": operands["state"]}

    def final(op):
        return lambda **arguments: op(**arguments)[1]

    def of_state(op):
        return lambda **arguments: op(**jax.tree.map(jax.numpy.asarray, tokens), **arguments)

    options = {"implementation": cuda, "dt_softplus": True}
    assert_matches(final(jax_ssm.ssd), final(jax_ssm.reference.ssd), operands, **options)
    results, pull = jax.vjp(lambda xs: of_state(jax_ssm.ssd)(**xs, **options), state)
    expected = jax.vjp(lambda xs: of_state(jax_ssm.reference.ssd)(**xs, dt_softplus=True), state)[1]
    assert_close(jax.jit(pull)(results), expected(results), LIMITS["bfloat16"][1])
