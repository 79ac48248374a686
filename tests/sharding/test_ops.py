"""The ops shard on batch and heads, with no communication but the sums that gradients need."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.scan.subject import subject as scan_subject
from tests.ssd.subject import subject as ssd_subject
from tests.support.accuracy import assert_close
from tests.support.meshes import collectives, cpu_mesh, place, run, training
from tests.support.recurrent import subjects

TOKENS, ROWS, HEADS = P("data", None, "model"), P("data"), P("model")
SCAN = {"x": TOKENS, "dt": TOKENS, "z": TOKENS, "A": HEADS, "D": HEADS, "dt_bias": HEADS, "state": P("data", "model")}
CASES = {
    "conv": (subjects()["conv"], {"x": TOKENS, "weight": P(None, "model"), "bias": HEADS, "state": TOKENS}),
    "ssd": (ssd_subject(g=2), SCAN | {"B": ROWS, "C": ROWS}),  # more head shards than groups
    "ssd with a group a shard": (ssd_subject(h=8, g=4), SCAN | {"B": TOKENS, "C": TOKENS}),
    "scan": (scan_subject(B="token", C="group"), SCAN | {"B": ROWS, "C": ROWS}),
    "delta": (
        subjects()["delta"],
        {"x": TOKENS, "q": ROWS, "k": ROWS, "log_decay": TOKENS, "beta": TOKENS, "state": SCAN["state"]},
    ),
}
IDS = np.array([[0, 0, 1, -1, 1, 2], [3, 3, 3, 3, -1, -1]] * 2, np.int32)


def shard_shapes(arrays):
    return {name: x.sharding.shard_shape(x.shape) for name, x in arrays.items()}


@pytest.mark.parametrize("case", CASES)
def test_batch_and_heads(case, served):
    subject, specs = CASES[case]
    operands = subject.operands(4, 6, states=4, real=IDS >= 0)
    want = jax.jit(training(lambda xs: subject.reference(**xs, **subject.options, segment_ids=IDS)))(operands)
    for mode in ("auto", "explicit"):
        mesh = cpu_mesh(mode, data=2, model=4)
        placed = place(mesh, operands, specs)
        served.clear()
        with jax.set_mesh(mesh):
            got, found = run(training(lambda xs: subject(xs, segment_ids=IDS)), placed)
        assert_close(got, want, 1e-4)
        assert shard_shapes(got[1]) == shard_shapes(placed)
        assert {call.backward for call in served if call.shapes["x"] == shard_shapes(placed)["x"]} == {False, True}
        # Only the gradient of an operand that several devices hold is summed, and once.
        replicated = [name for name, spec in specs.items() if not {"data", "model"} <= set(spec)]
        assert found == sorted(("all-reduce", np.prod(shard_shapes(placed)[name])) for name in replicated)


def test_inside_shard_map():
    subject, specs = CASES["ssd with a group a shard"]
    mesh, operands = cpu_mesh("explicit", data=2, model=4), subject.operands(4, 6, states=4)
    manual = jax.shard_map(subject, mesh=mesh, in_specs=(specs,), out_specs=(TOKENS, specs["state"]))
    got, found = run(training(manual), place(mesh, operands, specs))
    assert_close(got, jax.jit(training(lambda xs: subject.reference(**xs, **subject.options)))(operands), 1e-4)
    assert found == [("all-reduce", 2)] * 3


@pytest.mark.parametrize("case", ["conv", "ssd", "scan", "delta"])
def test_the_cuda_lowering_holds_calls_at_shard_shapes(case, cuda_calls):
    subject, specs = CASES[case]
    mesh = cpu_mesh("explicit", data=2, model=4)
    operands = place(mesh, subject.operands(4, 40, states=4), specs)
    with jax.set_mesh(mesh):
        calls = cuda_calls(training(subject), operands)
    shard = "x".join(map(str, shard_shapes(operands)["x"]))
    assert len(calls) >= 2
    assert all(f"tensor<{shard}xf32>" in call and "tensor<4x40" not in call for call in calls)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("case", ["conv", "ssd", "scan", "delta"])
def test_a_pool_sharded_on_heads_is_updated_in_place(case, mode):
    (subject, specs), slots = CASES[case], np.array([5, 1000], np.int32)
    mesh, operands = cpu_mesh(mode, data=1, model=4), subject.operands(2, 1, states=1024)
    want = jax.jit(lambda xs: subject.reference(**xs, **subject.options, slots=slots))(operands)
    operands = place(mesh, operands, {name: P(*(a if a == "model" else None for a in s)) for name, s in specs.items()})
    pool = operands.pop("state")
    with jax.set_mesh(mesh):
        step = jax.jit(lambda pool, xs, slots: subject(xs, state=pool, slots=slots), donate_argnums=0)
        compiled = step.lower(pool, operands, slots).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes / 4
    assert memory.temp_size_in_bytes < pool.nbytes / 8
    assert collectives(compiled) == []
    assert_close(compiled(pool, operands, slots), want, 1e-5)


def test_an_auto_mesh_gathers_time():
    subject, mesh = subjects()["ssd"], cpu_mesh("auto", time=2)
    operands = subject.operands(1, 6)
    specs = {name: P(None, "time") if name in subject.token_names else P() for name in operands}
    got, found = run(lambda xs: subject(xs), place(mesh, operands, specs))
    assert_close(got, jax.jit(lambda xs: subject.reference(**xs, **subject.options))(operands), 1e-5)
    assert ("all-gather", operands["x"].size) in found
