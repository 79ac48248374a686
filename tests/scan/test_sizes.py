"""Sizes, types and forms of B and C against the reference, and the three ways in which the kernels divide the work."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_ssm._ops.scan import cuda as kernels
from tests.scan.subject import subject
from tests.support.accuracy import DTYPES, LIMITS, assert_close, in_float64, normal

FORMS = ["token", "group", "channel"]


@pytest.fixture(params=["whole", "split", "chained"])
def regime(request, monkeypatch):
    """Lets a small call take the path of a large one, with whole sequences or chained blocks."""
    if request.param != "split":
        monkeypatch.setattr(kernels, "_ENOUGH_BLOCKS", 0)
    if request.param == "chained":
        monkeypatch.setattr(kernels._Plan, "forward_chain_length", 4)
        monkeypatch.setattr(kernels._Plan, "backward_chain_length", 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_types(cuda, regime, dtype):
    scan = subject(d=72)
    scan.check(scan.operands(2, 135, dtype, states=2), implementation=cuda)


@pytest.mark.parametrize(("B", "C"), list(itertools.product(FORMS, FORMS))[1:])
def test_forms(implementation, B, C):
    scan = subject(d=32, n=20, B=B, C=C)
    scan.check(scan.operands(2, 70, states=2), implementation=implementation)


@pytest.mark.parametrize(
    ("d", "n", "g", "dtype"),
    [
        (1, 1, 1, "float32"),
        (3, 256, 1, "float32"),
        (8, 96, 1, "bfloat16"),
        (16, 8, 2, "float16"),
        (16, 4, 1, "bfloat16"),
        (67, 17, 1, "bfloat16"),
        (6, 12, 6, "float32"),
        (144, 12, 2, "float32"),
    ],
)
def test_sizes(cuda, d, n, g, dtype):
    scan = subject(d=d, n=n, B="group", C="group", g=g)
    scan.check(scan.operands(2, 67, dtype, states=2), implementation=cuda)
    scan.check(scan.operands(2, 1, dtype, states=2), gradients=False, implementation=cuda)


@pytest.mark.parametrize(("t", "B", "C"), [(1, "channel", "token"), (1, "token", "group"), (4, "group", "channel")])
def test_a_few_tokens(cuda, t, B, C):
    scan = subject(d=70, B=B, C=C)
    ids = np.array([[0, -1, 1, 1], [-1, -1, -1, -1], [2, 3, 3, -1]], np.int32)[:, :t]
    operands = scan.operands(3, t, states=3, real=ids >= 0)
    scan.check(operands, segment_ids=ids, gradients=False, implementation=cuda)


@pytest.mark.parametrize("layout", ["lengths", "segment_ids", "offsets"])
def test_sequence_options_over_several_slices(cuda, regime, layout):
    t, scan = 100, subject(d=16, n=24, B="group")
    ids = np.array([[0] * 30 + [-1] * 3 + [1] * 67, [-1] * t], np.int32)
    lengths, offsets = np.array([81, 0], np.int32), np.array([2, 2, 19, 99], np.int32)
    value, states, real = {
        "lengths": (lengths, 2, np.arange(t) < lengths[:, None]),
        "segment_ids": (ids, 2, ids >= 0),
        "offsets": (offsets, 3, [(np.arange(t) >= 2) & (np.arange(t) < 99)]),
    }[layout]
    operands = scan.operands(len(real), t, states=states, real=real)
    scan.check(operands, **{layout: value}, reset=np.arange(states) == 1, reverse=True, implementation=cuda)


def test_slots(cuda, regime):
    scan, slots = subject(n=32), (np.array([2, -1, 7], np.int32), np.array([2, 0, 3], np.int32))
    scan.check(scan.operands(3, 70, states=5), slots=slots, gradients=False, implementation=cuda)


def test_more_time_splits_than_are_joined_at_once(cuda):
    scan = subject(d=8)
    scan.check(scan.operands(1, 700, states=1), implementation=cuda)


@pytest.mark.parametrize("t", [1, 70])
@pytest.mark.parametrize(
    "types",
    [
        {"x": "bfloat16", "B": "float16", "A": "bfloat16", "state": "bfloat16"},
        dict.fromkeys(["z", "C", "D", "dt_bias", "state"], "float16"),
        dict.fromkeys(["x", "dt", "z", "C"], "bfloat16"),
    ],
    ids=["narrow-x", "wide-x", "wide-B"],
)
def test_mixed_types(cuda, t, types):
    scan = subject()
    operands = scan.operands(2, t, states=2)
    operands |= {name: operands[name].astype(jax.numpy.dtype(dtype)) for name, dtype in types.items()}
    scan.check(operands, gradients=t > 1, implementation=cuda)


@pytest.mark.parametrize("t", [1, 70])
@pytest.mark.parametrize(
    ("absent", "options"),
    [(["D", "z", "dt_bias"], {}), (["z"], {"dt_softplus": True, "dt_limit": (0.05, 0.3)})],
    ids=["bare", "limited"],
)
def test_optional_parts(implementation, t, absent, options):
    scan = replace(subject(), options=options)
    operands = {name: x for name, x in scan.operands(2, t, states=2).items() if name not in absent}
    operands["dt"] = np.abs(operands["dt"])
    scan.check(operands, gradients=t > 1, implementation=implementation)


@pytest.mark.parametrize(("form", "dtype"), [("token", "bfloat16"), ("channel", "float32")])
def test_only_the_state_and_only_its_gradient(cuda, regime, form, dtype):
    scan = subject(n=24, B=form, C=form)
    ids = np.array([[0] * 150, [0] * 70 + [1] * 80, [-1] * 150, [5] * 150], np.int32)
    operands = scan.operands(4, 150, dtype, states=4, real=ids >= 0)
    rng = np.random.default_rng(1)
    seeds = normal(rng, operands["x"].shape, dtype), normal(rng, operands["state"].shape)
    options = {"segment_ids": ids, "reset": np.arange(4) == 3, **scan.options}

    def parts(op, **extra):
        def call(operands, seeds):
            def results(state):
                return op(**operands | {"state": state}, **options, **extra)

            return results(operands["state"])[1], jax.vjp(results, operands["state"])[1](seeds)

        return call

    got = jax.jit(parts(scan.op, implementation=cuda))(operands, seeds)
    assert_close(got, in_float64(parts(scan.reference), operands, seeds), LIMITS["float32"][0])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_packed_row_of_whole_and_split_sequences(cuda, monkeypatch, reverse):
    """Sequences of up to a quarter of the row stay whole, and there is one on each side of that limit."""
    monkeypatch.setattr(kernels, "_WHOLE_FRACTION", 4)
    t, scan = 600, subject(d=8)
    offsets = np.array([70, 75, 225, 225, 376, 441, 598], np.int32)
    operands = scan.operands(1, t, states=6, real=[(np.arange(t) >= 70) & (np.arange(t) < 598)])
    scan.check(operands, offsets=offsets, reverse=reverse, implementation=cuda)

    def final(op):
        return lambda **arguments: op(**arguments)[1]

    only_state = replace(scan, op=final(scan.op), reference=final(scan.reference))
    only_state.check(operands, offsets=offsets, reverse=reverse, gradients=False, implementation=cuda)


def test_packed_rows_of_more_time_splits_than_a_block_has_threads(cuda):
    t, scan = 400, subject(d=8)
    offsets = np.sort(np.random.default_rng(0).integers(0, 250, (2, 261)), axis=1).astype(np.int32)
    offsets[1, -1] = t
    operands = scan.operands(1, t, states=260)

    def row_by_row(operands):
        return [scan.reference(**operands, **scan.options, offsets=row) for row in offsets]

    got = jax.jit(jax.vmap(lambda xs, row: scan(xs, offsets=row, implementation=cuda), (None, 0)))(operands, offsets)
    want = jax.tree.map(lambda *each: np.stack(each), *in_float64(row_by_row, operands))
    assert_close(got, want, LIMITS["float32"][0])


def test_chained_blocks_may_start_in_any_order_and_run_again(cuda, monkeypatch):
    """Each launch must reset the counter: the loop reuses its scratch, and each slice of the state is a launch."""
    monkeypatch.setenv("JAX_SSM_EMULATED_REVERSE_BLOCKS", "1")
    monkeypatch.setattr(kernels, "_ENOUGH_BLOCKS", 0)
    scan = subject(d=8, n=20)
    operands = scan.operands(2, 48, states=2)

    def run(blocks):
        monkeypatch.setattr(kernels._Plan, "forward_chain_length", blocks)
        monkeypatch.setattr(kernels._Plan, "backward_chain_length", blocks)

        def step(x, _):
            results, pull = jax.vjp(lambda x: scan(operands | {"x": x}, implementation=cuda), x)
            return 0.5 * x, (results, pull(results))

        lowered = jax.jit(lambda x: jax.lax.scan(step, x, length=3)[1]).lower(operands["x"])
        assert ("chain_flags " in lowered.as_text()) == (blocks > 1)
        compiled = lowered.compile({"xla_gpu_graph_min_graph_size": 1})
        return [compiled(operands["x"]) for _ in range(3)]  # on a GPU, the later runs replay a CUDA graph

    jax.tree.map(np.testing.assert_array_equal, run(3), run(1))
