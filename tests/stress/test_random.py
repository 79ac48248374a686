"""Seeded random calls against the reference. `--programs` sets how many of each op are compiled.

A program fixes the sizes, dtypes and options. Each of its cases draws new data, lengths, ids, slots or pages.
"""

import numpy as np
import pytest

import jax_ssm
from jax_ssm import Rope
from jax_ssm._core import backend
from tests.attention.calls import arguments, assert_agrees
from tests.conv.subject import subject as conv_subject
from tests.delta.subject import subject as delta_subject
from tests.experts import calls as experts
from tests.flash_attention import calls as flash_attention
from tests.mamba3 import calls as mamba3
from tests.scan.subject import subject as scan_subject
from tests.ssd.subject import subject as ssd_subject
from tests.support.accuracy import DTYPES, assert_all_match, normal

CASES = 10  # of a program


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most):
        """Small sizes are as likely as large ones."""
        return int(np.exp(self.rng.uniform(0, np.log(most + 1))))

    def coin(self, chance=0.5):
        return bool(self.rng.random() < chance)

    def ints(self, low, high, *shape):
        return self.rng.integers(low, high, shape, np.int32, endpoint=True)


def draw_layout(dice, kind, b, t, sequences):
    """A sequence option, and which tokens it leaves real."""
    token = np.arange(t)
    if kind == "lengths":
        lengths = dice.ints(-1, t + 1, b)
        return {kind: lengths}, token < lengths[:, None]
    if kind == "segment_ids":
        borders, gaps = (dice.rng.random((b, t)) < dice.pick(0, 0.02, 0.3) for _ in range(2))
        ids = np.where(gaps, -1, borders.cumsum(1) % 3).astype(np.int32)
        return {kind: ids}, ids >= 0
    if kind == "offsets":
        offsets = np.sort(dice.ints(0, t, sequences + 1))
        return {kind: offsets}, [(token >= offsets[0]) & (token < offsets[-1])]
    return {}, None


def check_recurrent(dice, subject, optional, cuda, *, per_token=(), pools=True, **static):
    kind, dtype = dice.pick(None, "lengths", "segment_ids", "offsets"), dice.pick(*DTYPES)
    sequences, t = dice.size(4), dice.pick(dice.size(20), 1 + dice.size(150), int(dice.ints(60, 300)))
    per_token = per_token if t > 16 else ()  # a handful of numbers has no typical error
    b, start = 1 if kind == "offsets" else sequences, dice.pick("zero", "state", "reset", "slots" if pools else "state")
    dropped = [name for name in optional if dice.coin(0.3)]
    static = subject.options | static | {"reverse": dice.coin(0.3)}

    def draw(seed):
        options, real = draw_layout(dice, kind, b, t, sequences)
        states = {"zero": None, "slots": 2 * sequences}.get(start, sequences)
        operands = subject.operands(b, t, dtype, states=states, real=real, seed=seed)
        operands |= {name: np.broadcast_to(operands[name], operands["dt"].shape).copy() for name in per_token}
        if start == "reset":
            options["reset"] = dice.rng.random(sequences) < 0.5
        if start == "slots":
            rows = dice.rng.permutation(states).astype(np.int32).reshape(2, -1)
            options["slots"] = tuple(np.where(dice.rng.random(rows.shape) < 0.2, -1, rows))
        return {name: x for name, x in operands.items() if name not in dropped}, options | static

    calls = [draw(seed) for seed in range(CASES)]
    options = {"implementation": cuda, "gradients": start != "slots", "limits": subject.limits}
    assert_all_match(subject.op, subject.reference, calls, sums=subject.sums, **options)


def test_causal_conv1d(cuda, program):
    dice = Dice(0, program)
    subject = conv_subject(d=dice.pick(dice.size(300), 8 * dice.size(40)), k=dice.pick(4, dice.size(8)))
    check_recurrent(dice, subject, ["bias"], cuda, activation=dice.pick("silu", None))


@pytest.mark.hopper
def test_ssd(cuda, program):
    dice = Dice(1, program)
    g, (p, n) = dice.size(2), (dice.pick(64, 8 * dice.size(32), dice.size(100)) for _ in range(2))
    subject, limit = ssd_subject(g * dice.size(4), p, g, n), dice.pick(None, None, (0.02, 0.5))
    check_recurrent(dice, subject, ["D", "z"], cuda, per_token=["A"] * dice.coin(0.3), dt_limit=limit)


@pytest.mark.hopper
def test_gated_delta_rule(cuda, program):
    dice = Dice(6, program)
    g, (p, n) = dice.size(2), (dice.pick(128, 8 * dice.size(32), dice.size(100)) for _ in range(2))
    normalize = dice.coin(0.7) and n > 1  # one number, normalised, has a gradient of all but zero
    h = g * dice.size(3)
    subject = delta_subject(h, p, g, n, normalize=normalize, large=h * p * n > 2**15)
    check_recurrent(dice, subject, ["log_decay"], cuda, scale=dice.pick(None, None, -0.3))


def draw_mamba3_sizes(dice):
    g, p, n = dice.size(2), dice.pick(64, dice.size(140)), dice.pick(128, 2 * dice.size(128))
    rank, angles = dice.pick(1, 4, dice.size(8)), dice.pick(n // 2, dice.size(n // 2))
    return {"h": g * dice.size(5), "r": rank, "p": p, "g": g, "n": n, "a": angles}


@pytest.mark.few_programs
def test_mamba3_scan(cuda, program):
    dice = Dice(7, program)
    check_recurrent(dice, mamba3.scan(**draw_mamba3_sizes(dice)), [], cuda, pools=False)


@pytest.mark.few_programs
def test_mamba3_step(cuda, program):
    dice = Dice(8, program)
    sizes, kind = draw_mamba3_sizes(dice), dice.pick(None, "lengths", "segment_ids", "offsets")
    sequences, t, dtype = dice.size(4), dice.pick(1, dice.size(16)), dice.pick(*DTYPES)
    b, static = 1 if kind == "offsets" else sequences, mamba3.STEP.options | {"reverse": dice.coin(0.3)}

    def draw(seed):
        options, real = draw_layout(dice, kind, b, t, sequences)
        rows = dice.rng.permutation(2 * sequences).astype(np.int32).reshape(2, -1)
        options["slots"] = tuple(np.where(dice.rng.random(rows.shape) < 0.2, -1, rows))
        return mamba3.step_operands(b, t, dtype, states=rows.size, real=real, seed=seed, **sizes), options | static

    calls = [draw(seed) for seed in range(CASES)]
    assert_all_match(mamba3.STEP.op, mamba3.STEP.reference, calls, implementation=cuda, gradients=False)


def test_selective_scan(cuda, program):
    dice = Dice(2, program)
    g, (B, C) = dice.size(3), (dice.pick("token", "token", "group", "channel") for _ in range(2))
    subject = scan_subject(g * dice.pick(dice.size(70), 8 * dice.size(10)), dice.pick(16, dice.size(50)), B, C, g)
    check_recurrent(dice, subject, ["D", "z", "dt_bias"], cuda, dt_limit=dice.pick(None, None, (0.02, 0.5)))


@pytest.mark.hopper
def test_decode_attention(cuda, program):
    dice = Dice(3, program)
    b, g, p = dice.size(4), dice.size(2), 8 * dice.pick(8, 16, dice.size(32))
    h, t, layout = g * dice.size(8), dice.pick(1, 1, dice.size(8), dice.size(100)), dice.pick("plain", "ring", "paged")
    page = dice.pick(16, dice.size(40))
    c = page * (1 + int(dice.ints(t, 400)) // page)
    static = {"h": h, "g": g, "p": p, "dtype": dice.pick(*DTYPES, "bfloat16"), "ring": layout == "ring"}
    static |= {"page": page if layout == "paged" else None, "cells": dice.pick(None, None, "int8", "float8_e4m3fn")}
    # A rotated key may round to either of two 8-bit neighbours, which the reference cannot foresee.
    rope = None if static["cells"] else Rope(dice.pick(p, 2 * dice.size(p // 2)), interleaved=dice.coin())
    usual = {
        "rope": rope,
        "window": dice.size(c),
        "lengths": lambda rng: rng.integers(0, t + 1, b, np.int32),
        "softcap": 5.0,
        "sinks": lambda rng: normal(rng, h),
        "alibi_slopes": lambda rng: np.abs(normal(rng, h, scale=0.02)),
    }
    rare = {
        "mask": lambda rng: rng.random((b, 1, t, c)) < 0.8,
        "bias": lambda rng: normal(rng, (h, t, c)),
        "head_mask": lambda rng: rng.random((b, h)) < 0.8,
        "return_weights": True,
    }
    options = {name: x for name, x in usual.items() if dice.coin(0.4) and x is not None}
    options |= {name: x for name, x in rare.items() if dice.coin(0.1)}
    packed = dice.coin(0.35)
    if packed:
        options = {name: x for name, x in options.items() if name not in ("lengths", *rare)}
        b, t = b + dice.size(6), min(c, t + dice.size(150))
    for seed in range(CASES):
        past = dice.ints(0, 3 * c if layout == "ring" else c - t + 1, b)
        if packed:  # offsets may start below 0, fall, and end past t
            steps = [dice.pick(1, 1, dice.size(8), dice.size(t), 0, -1) for _ in range(b + 1)]
            options["offsets"] = np.cumsum(steps, dtype=np.int32)
        assert_agrees(arguments(past, t, c, seed=seed, **static, **options), cuda)


@pytest.mark.hopper
def test_attention(cuda, program):
    dice = Dice(5, program)
    kind, g, p = dice.pick(None, "lengths", "segment_ids", "offsets"), dice.size(2), 8 * dice.pick(8, 16, dice.size(32))
    longest = 700 if backend.gpus() else 140  # the emulator's time grows with its square
    b, t = 1 if kind == "offsets" else dice.size(3), dice.pick(8 + dice.size(60), int(dice.ints(60, longest)))
    sizes, sequences = (b, t, g * dice.size(4), g, p, dice.pick("bfloat16", "float16")), dice.size(6)
    static = {"causal": dice.coin(0.7), "window": dice.pick(None, 3 + dice.size(t)), "scale": dice.pick(None, -0.05)}
    layouts = [draw_layout(dice, kind, b, t, sequences)[0] for _ in range(CASES if kind else 2)]
    flash_attention.assert_agrees(cuda, sizes, layouts, **static)


@pytest.mark.hopper
def test_grouped_matmul(cuda, program):
    dice = Dice(12, program)
    scale, multiple, dtype = 8 if backend.gpus() else 1, dice.pick(8, 8, 8, 1), dice.pick(*DTYPES, "bfloat16")
    rows, groups = 8 + dice.size(250 * scale), dice.size(5 * scale)
    inputs, outputs = (multiple * dice.size(80 * scale // multiple) for _ in range(2))

    def draw():
        operands = {
            "x": normal(dice.rng, (rows, inputs), dtype),
            "weights": normal(dice.rng, (groups, inputs, outputs), dtype),
        }
        sizes = dice.rng.multinomial(
            dice.pick(rows, rows, rows // 2, 2 * rows), dice.rng.dirichlet(np.full(groups, 0.5))
        )
        return operands, {"group_sizes": np.where(dice.rng.random(groups) < 0.1, -1, sizes).astype(np.int32)}

    calls = [draw() for _ in range(CASES)]
    assert_all_match(jax_ssm.grouped_matmul, jax_ssm.reference.grouped_matmul, calls, implementation=cuda)


def test_experts(cuda, program):
    """Even programs train the layer, and odd ones take its decoding step."""
    dice, steps = Dice(11, program), program % 2
    width, hidden, shared, latent = (
        8 * dice.size(40) if steps or dice.coin() else 8 + dice.size(100) for _ in range(4)
    )
    width += 24  # the shared gate's gradient has this many numbers, and a handful has no typical error
    groups = dice.pick(1, 1, 2, 4)
    count = groups * (8 * dice.size(4) if steps else 2 + dice.size(16))
    top_groups = dice.size(groups)
    keywords = {"hidden_features": hidden, "num_experts": count, "num_groups": groups, "top_groups": top_groups}
    keywords |= {name: dice.coin() for name in ("gated", "normalize", "selection_bias")}
    keywords |= {"top_k": 1 + dice.size(min(10, count // groups * top_groups - 1)), "routed_scale": dice.pick(1.0, 2.5)}
    keywords |= {"router": dice.pick("softmax", "sigmoid"), "latent_features": dice.pick(None, None, latent)}
    if dice.coin():
        keywords |= {"shared_features": shared, "shared_gate": dice.coin()}
    shape = (dice.size(3), dice.size(5) if steps else 20 + dice.size(200 if backend.gpus() else 20), width)
    check, dtype = experts.assert_steps if steps else experts.assert_trains, dice.pick(*DTYPES)
    for seed in range(3 if backend.gpus() else 1):
        check(cuda, shape, dtype, seed, **keywords)


def test_softmax(cuda, program):
    dice = Dice(4, program)
    dtype = dice.pick(*DTYPES)
    width = 1 + dice.size(200 if dtype == "float16" else 20_000)  # a wider row's gradients are subnormal in float16
    shape = (dice.size(3), dice.size(3), 7 + dice.size(5), width)
    mask_shape, kind = tuple(size if dice.coin(0.7) else 1 for size in shape), dice.pick(None, "boolean", *DTYPES)
    scale, sloped = dice.pick(1.0, 0.125, -0.5), dice.coin()

    def draw():
        options = {"scale": scale}
        if kind:
            kept = dice.rng.random(mask_shape) < 0.8
            added = np.where(kept, normal(dice.rng, mask_shape), -np.inf)
            options["mask"] = kept if kind == "boolean" else added.astype(normal(dice.rng, 1, kind).dtype)
        if sloped and kind in DTYPES:
            options["slopes"] = np.abs(normal(dice.rng, shape[1]))
        return {"x": normal(dice.rng, shape, dtype, scale=2)}, options

    assert_all_match(jax_ssm.softmax, jax_ssm.reference.softmax, [draw() for _ in range(CASES)], implementation=cuda)
