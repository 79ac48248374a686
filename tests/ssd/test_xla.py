"""The XLA implementation's spans of chunks, its sums of decays, and its products in bfloat16."""

import jax
import numpy as np
import pytest

from jax_ssm._ops.ssd import xla
from tests.ssd.subject import SUBJECT, subject
from tests.support.accuracy import assert_close, in_float64
from tests.support.meshes import training


@pytest.mark.anywhere
@pytest.mark.parametrize("states", [None, 2])
def test_several_spans_of_several_chunks(monkeypatch, states):
    monkeypatch.setattr(xla, "_SPAN_CHUNKS", 3)
    ids = np.int32([np.repeat([0, 1, -1, 2, 3], [128, 300, 40, 1, 231]), np.zeros(700)])
    SUBJECT.check(SUBJECT.operands(2, 700, states=states, real=ids >= 0), segment_ids=ids, implementation="xla")


@pytest.mark.anywhere
def test_bfloat16_where_nearly_all_of_y_comes_through_the_states():
    slow = subject(16, 16, 1, 32)
    operands = slow.operands(1, 1024, "bfloat16", states=1)
    operands["A"] /= 300
    del operands["D"]
    slow.check(operands, implementation="xla")


def test_second_derivatives_across_chunks():
    def program(f, **options):
        gradient = jax.grad(lambda xs: jax.numpy.sin(f(**xs, dt_softplus=True, **options)[0]).sum())
        return lambda operands: jax.jvp(gradient, (operands,), (operands,))[1]

    operands = SUBJECT.operands(1, 140)
    got = jax.jit(program(SUBJECT.op, implementation="xla"))(operands)
    assert_close(got, in_float64(program(SUBJECT.reference), operands), 1e-4)


def test_no_gradient_reaches_another_document():
    ids = np.int32([np.repeat([0, 1, 2], [150, 60, 90])])
    gradient = jax.grad(lambda xs: SUBJECT(xs, segment_ids=ids, implementation="xla")[0][:, 150:210].sum())
    gradients = jax.jit(gradient)(SUBJECT.operands(1, 300))
    for name in SUBJECT.token_names:
        assert np.asarray(gradients[name])[ids == 1].all()
        assert not np.asarray(gradients[name])[ids != 1].any()


def test_a_long_row_holds_the_weights_of_only_one_span():
    big = subject(4, 16, 1, 16)
    operands = big.operands(1, 1)
    long = {name: jax.ShapeDtypeStruct((1, 2**18, *operands[name].shape[2:]), "float32") for name in big.token_names}
    step = jax.jit(training(lambda operands: big(operands, implementation="xla")))
    scratch = step.lower(operands | long).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 8 * 4 * long["x"].size  # one copy of all chunks' weights would take that much
