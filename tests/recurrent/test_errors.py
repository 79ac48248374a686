"""Bad sequence options get a message that names the op, the argument and the fix."""

import jax
import numpy as np
import pytest

ROW, ROWS, TOKENS = np.zeros(1, int), np.zeros(2, int), np.zeros((2, 20), int)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": ROWS, "segment_ids": TOKENS}, ValueError, "got lengths and segment_ids. Pass at most one"),
        ({"lengths": ROW}, ValueError, r"lengths has shape \(1,\), but must be \(b,\) = \(2,\)"),
        ({"lengths": ROWS * 1.0}, TypeError, "lengths has dtype float.*Cast it to int32"),
        ({"lengths": "all"}, TypeError, "lengths is of type str"),
        ({"segment_ids": TOKENS > 0}, TypeError, "segment_ids has dtype bool.*mask.astype"),
        ({"segment_ids": TOKENS.astype(np.uint8)}, TypeError, "segment_ids has dtype uint8.*signed"),
        ({"segment_ids": ROWS}, ValueError, r"segment_ids has shape \(2,\), but must be \(b, t\) = \(2, 20\)"),
        ({"offsets": ROWS}, ValueError, "offsets needs a batch of 1"),
        ({"offsets": TOKENS}, ValueError, r"offsets has shape \(2, 20\), but must be \(s \+ 1,\)"),
        ({"reset": ROWS}, TypeError, "reset has dtype int32, but must be boolean"),
        ({"slots": ROWS, "state": None}, ValueError, "slots index a pool, but state is None"),
        ({"slots": (ROWS,) * 3}, ValueError, "slots is a tuple of 3"),
        ({"slots": TOKENS}, ValueError, r"slots has shape \(2, 20\)"),
        ({"slots": (ROWS, TOKENS)}, ValueError, r"slots\[1\] has a slot for each of 20 tokens. Pass at most 16"),
        ({"slots": (ROWS, TOKENS), "reverse": True}, ValueError, "neither offsets nor reverse"),
        ({"state": np.zeros((3, 1, 1))}, ValueError, r"state has shape \(3, 1, 1\), but must be"),
        ({"reverse": "yes"}, TypeError, "reverse is 'yes', but must be True or False"),
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'. Use None"),
        ({"x": np.zeros((2, 20, 4), int)}, TypeError, "[xv] has dtype int32. Cast it"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(subject, options, error, message):
    with pytest.raises(error, match=f"^{subject.op.__name__}: .*{message}"):
        subject(subject.operands(2, 20, states=2) | options)


def test_a_traced_static_option(subject):
    with pytest.raises(TypeError, match="reverse is traced, but must be static"):
        jax.jit(lambda reverse: subject(subject.operands(1, 2), reverse=reverse))(True)


def test_slots_refuse_differentiation(subject):
    with pytest.raises(ValueError, match=r"slots cannot be differentiated. Index the pool instead"):
        jax.grad(lambda operands: subject(operands, slots=ROW)[0].sum())(subject.operands(1, 2, states=3))


def test_only_xla_has_forward_mode_and_higher_derivatives(subject):
    operands = subject.operands(1, 2)
    with pytest.raises(TypeError, match='forward-mode derivatives need implementation="xla"'):
        jax.jvp(subject, (operands,), (operands,))
    gradient = jax.grad(lambda operands: subject(operands)[0].sum())
    with pytest.raises(TypeError, match='higher derivatives need implementation="xla"'):
        jax.grad(lambda operands: gradient(operands)["x"].sum())(operands)


@pytest.mark.parametrize(("name", "shape"), [("segment_ids", (1, 2)), ("lengths", 1), ("offsets", 2), ("slots", 1)])
def test_integers_past_int32_are_refused(subject, name, shape):
    operands = subject.operands(1, 2, states=1)
    for f in (subject.op, subject.reference):
        with pytest.raises(ValueError, match=f"{name} holds 2147483653, which does not fit in int32"):
            f(**operands, **{name: np.full(shape, 2**31 + 5)})
