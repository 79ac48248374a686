"""Context parallelism: a call whose time is split equals the whole call, and only states and ids cross devices."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.delta.subject import subject as delta_subject
from tests.support.accuracy import assert_close
from tests.support.meshes import collectives, cpu_mesh, place, training

# Four shards of three tokens. Segments end on borders, span shards, and skip shards that are all padding.
IDS = np.array(
    [
        [0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 2],
        [5, 5, -1, -1, -1, -1, -1, 5, -1, 5, 5, -1],
        [-1, -1, -1, 3, 3, -1, -1, -1, -1, 4, 4, 4],
        [0, 1, 0, 0, 0, 0, 0, -1, 0, -1, -1, -1],
        [-1] * 12,
        [7] * 12,
    ],
    np.int32,
)
LENGTHS = np.array([12, 7, 0, 3, -(2**31), 99], np.int32)
RESET = np.array([False, True, True, False, False, False])
LAYOUTS = {
    "lengths": ({"lengths": LENGTHS, "reset": RESET}, np.arange(12) < LENGTHS[:, None]),
    "segment_ids": ({"segment_ids": IDS, "reset": RESET}, IDS >= 0),
}


def by_token(name, x):
    return name == "segment_ids" or (name != "state" and np.ndim(x) >= 3)


def split(op, mesh, axis="time", **mapping):
    """`op` on whole arrays, run inside `shard_map` on shards of time."""

    def whole(**arguments):
        arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray | jax.Array)}
        call = functools.partial(op, **{k: v for k, v in arguments.items() if k not in arrays}, time_axis_name=axis)
        specs = {name: P(None, axis) if by_token(name, x) else P() for name, x in arrays.items()}
        out_specs = P(None, axis), P()
        return jax.shard_map(lambda xs: call(**xs), mesh=mesh, in_specs=(specs,), out_specs=out_specs, **mapping)(
            arrays
        )

    return whole


def split_on_one_device(op, shards):
    """As `split`, with the elements of a `vmap` for shards, which lets one GPU run them all."""

    def whole(**arguments):
        tokens = {name: x for name, x in arguments.items() if by_token(name, x)}
        tokens = {name: x.reshape(len(x), shards, -1, *x.shape[2:]) for name, x in tokens.items()}
        y, state = jax.vmap(lambda xs: op(**arguments | xs, time_axis_name="time"), 1, 1, axis_name="time")(tokens)
        return jax.lax.collapse(y, 1, 3), state[:, 0]

    return whole


def check(subject, op, operands, implementation=None, **options):
    return dataclasses.replace(subject, op=op).check(operands, implementation=implementation, **options)


@pytest.mark.parametrize(("layout", "reverse"), [("lengths", True), ("segment_ids", False)])
def test_shards_equal_the_whole(subject, layout, reverse):
    options, real = LAYOUTS[layout]
    operands = subject.operands(6, 12, states=6, real=real)
    operands["state"][RESET] = np.nan
    check(subject, split(subject.op, cpu_mesh("auto", time=4)), operands, **options, reverse=reverse)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_serve_shards(subject, dtype, cuda):
    ids = IDS[:4].repeat(25, axis=1)
    operands = subject.operands(4, 300, dtype, states=4, real=ids >= 0)
    check(subject, split_on_one_device(subject.op, 4), operands, cuda, segment_ids=ids, reset=RESET[:4])


def test_shards_of_one_token_and_no_power_of_two(subject):
    """The convolution's window spans several shards."""
    lengths = np.array([6, 2], np.int32)
    check(subject, split(subject.op, cpu_mesh("auto", time=6)), subject.operands(2, 6, states=2), lengths=lengths)


@pytest.mark.parametrize("subject", ["ssd"], indirect=True)
class TestOnOneOp:
    def test_several_axes_in_another_order_than_the_mesh(self, subject):
        op = split(subject.op, cpu_mesh("auto", inner=2, outer=3), ("outer", "inner"))
        check(subject, op, subject.operands(6, 12), segment_ids=IDS, reverse=True)

    def test_without_check_vma(self, subject):
        check(subject, split(subject.op, cpu_mesh("auto", time=2), check_vma=False), subject.operands(2, 6, states=2))

    def test_a_rate_for_each_token(self, subject):
        operands = subject.operands(6, 12, states=6, real=IDS >= 0)
        operands["A"] = -np.abs(operands["dt"][..., ::-1])
        check(subject, split(subject.op, cpu_mesh("auto", time=4)), operands, segment_ids=IDS, dt_limit=(0.05, 0.3))

    def test_narrow_dtypes_are_kept(self, subject):
        operands = subject.operands(2, 8, "bfloat16", states=2)
        operands["state"] = operands["state"].astype(jnp.bfloat16)
        check(subject, split(subject.op, cpu_mesh("auto", time=2)), operands)

    def test_no_tokens(self, subject):
        operands = subject.operands(2, 0, states=2)
        call = functools.partial(subject, operands, segment_ids=np.zeros((2, 0), np.int32), time_axis_name="time")
        _, state = jax.jit(jax.vmap(call, axis_size=2, axis_name="time"))()
        np.testing.assert_array_equal(state[1], operands["state"])

    @pytest.mark.parametrize("name", ["state", "A"])
    def test_one_gradient_under_remat_in_a_scan(self, subject, name):
        operands = subject.operands(2, 8, states=2)

        def gradient(op):
            def loss(value):
                @jax.checkpoint
                def layer(total, _):
                    y, state = op(**operands | {name: value * total}, **subject.options)
                    return total + jnp.sin(y).mean() + state.mean(), None

                return jax.lax.scan(layer, 1.0, length=2)[0]

            return jax.jit(jax.grad(loss))(operands[name])

        assert_close(gradient(split(subject.op, cpu_mesh("auto", time=2))), gradient(subject.reference), 1e-4)

    def test_xla_has_forward_mode_and_second_derivatives(self, subject):
        operands = subject.operands(1, 4, states=1)

        def curvature(op):
            gradient = jax.grad(lambda dt: jnp.sin(op(**operands | {"dt": dt}, **subject.options)[0]).sum())
            return jax.jit(lambda dt: jax.jvp(gradient, (dt,), (dt,)))(operands["dt"])

        op = functools.partial(split(subject.op, cpu_mesh("auto", time=2)), implementation="xla")
        assert_close(curvature(op), curvature(subject.reference), 1e-4)

    def test_eager_on_an_explicit_mesh(self, subject):
        operands = subject.operands(2, 8)
        x = place(cpu_mesh("explicit", data=2, time=2), operands["x"], P("data", "time"))
        y, state = subject(operands | {"x": x})
        assert y.sharding.shard_shape(y.shape)[:2] == (1, 4)
        assert_close((y, state), subject.reference(**operands, **subject.options), 1e-5)

    @pytest.mark.parametrize("mode", ["explicit", "mixed"])
    def test_explicit_time_with_more_shards_of_heads_than_groups(self, subject, mode):
        mesh, operands = cpu_mesh(mode, time=2, model=4), subject.operands(2, 8)
        want = jax.jit(training(lambda xs: subject.reference(**xs, **subject.options)))(operands)
        operands["x"] = place(mesh, operands["x"], P(None, "time", "model"))
        with jax.set_mesh(mesh):
            assert_close(jax.jit(training(subject))(operands), want, 1e-4)

    def test_explicit_time_under_a_sharded_vmap(self, subject):
        mesh, operands = cpu_mesh("explicit", data=2, time=2), subject.operands(1, 8)
        xs = np.stack([operands["x"], -2 * operands["x"]])

        def mapped(op):
            return jax.jit(jax.vmap(lambda x: op(**operands | {"x": x}, **subject.options)))

        with jax.set_mesh(mesh):
            got = mapped(subject.op)(place(mesh, xs, P("data", None, "time")))
        assert_close(got, mapped(subject.reference)(xs), 1e-5)

    def test_explicit_time_inside_a_shard_map_of_the_batch(self, subject):
        mesh, operands = cpu_mesh("explicit", data=2, time=2), subject.operands(2, 8)
        want = jax.jit(training(lambda xs: subject.reference(**xs, **subject.options)))(operands)
        rows, tokens = (
            {name: spec if by_token(name, x) else P() for name, x in operands.items()}
            for spec in (P("data"), P("data", "time"))
        )
        with jax.set_mesh(mesh):
            op = jax.shard_map(subject, in_specs=(rows,), out_specs=P("data"), axis_names={"data"})
            assert_close(jax.jit(training(op))(place(mesh, operands, tokens)), want, 1e-4)

    def test_explicit_time_is_gathered_for_offsets(self, subject):
        mesh = cpu_mesh("explicit", time=2)

        def op(x, **arguments):
            return subject.op(jax.device_put(x, jax.NamedSharding(mesh, P(None, "time"))), **arguments)

        check(subject, op, subject.operands(1, 8), offsets=np.array([0, 3, 8]), gradients=False)


def test_the_delta_rule_s_matrices_are_as_wide_as_its_keys():
    """Without decay, every shard's matrix counts, and their order too."""
    subject = delta_subject(h=2, p=3, g=1, n=8, gated=False)
    op = split(subject.op, cpu_mesh("auto", time=8))
    check(subject, op, subject.operands(1, 8, states=1), reverse=True)


def test_only_states_and_ids_cross_devices(subject):
    if subject.op.__name__ == "gated_delta_rule":
        subject = delta_subject(p=16, n=16)
    mesh, b, t, state = cpu_mesh("auto", time=8), 2, 8 * 64, 2 * math.prod(subject.state_shape)
    op = functools.partial(split(subject.op, mesh), **subject.options)
    operands, ids = subject.operands(b, t), np.zeros((b, t), np.int32)
    weights = {x.size for name, x in operands.items() if name not in subject.token_names}
    specs = {name: P(None, "time") if by_token(name, x) else P() for name, x in operands.items()}
    step = jax.jit(lambda xs, ids: training(lambda xs: op(**xs, segment_ids=ids)[0])(xs))
    found = collectives(step.lower(*place(mesh, (operands, ids), (specs, P(None, "time")))).compile())
    sizes = {kind: [size for k, size in found if k == kind] for kind, _ in found}
    assert sizes.keys() - {"all-reduce"} == {"collective-permute", "all-gather"}
    assert sizes["all-gather"] == [8 * b]
    assert set(sizes.get("all-reduce", ())) == weights
    assert max(sizes["collective-permute"]) == state
    # 1 + log2(8) states each way. Mamba-1's decays and the delta rule's matrices are as large, and go forwards only.
    large_effect = subject.op.__name__ in ("selective_scan", "gated_delta_rule")
    assert sizes["collective-permute"].count(state) == (11 if large_effect else 8)


def test_training_runs_each_full_pass_once(subject, served):
    op = functools.partial(split(subject.op, cpu_mesh("auto", time=4)), **subject.options)
    operands = subject.operands(2, 12)
    jax.jit(training(lambda xs: op(**xs)[0])).lower(operands)
    passes = [(call.backward, call.results & {"y", "state", "d_x", "d_state"}) for call in served]
    states = 2 if subject.op.__name__ == "gated_delta_rule" else 1  # one of them is the shard's matrix
    assert passes == [*states * [(False, {"state"})], (False, {"y"}), (True, {"d_state"}), (True, {"d_x"})]
    assert {call.shapes["x"][:2] for call in served} == {(2, 3)}


def test_an_explicit_mesh_splits_time_unasked(subject):
    mesh, (options, real) = cpu_mesh("explicit", data=2, time=2, model=2), LAYOUTS["segment_ids"]

    def op(x, **arguments):
        y, state = subject.op(jax.device_put(x, jax.NamedSharding(mesh, P("data", "time", "model"))), **arguments)
        assert jax.typeof(y).sharding.spec[:3] == ("data", "time", "model")
        return jax.device_put((y, state), jax.NamedSharding(mesh, P()))

    check(subject, op, subject.operands(6, 12, states=6, real=real), **options, reverse=True)


def test_mistakes_are_reported(subject):
    operands, name = subject.operands(1, 4, states=1), subject.op.__name__
    with pytest.raises(ValueError, match=f"^{name}: time_axis_name is 'time', which is no axis"):
        subject(operands, time_axis_name="time")
    with pytest.raises(ValueError, match=f"^{name}: offsets does not work with time_axis_name"):
        subject(operands, time_axis_name="time", offsets=np.array([0, 4]))
    with pytest.raises(ValueError, match=f"^{name}: slots does not work with time_axis_name"):
        subject(operands, time_axis_name="time", slots=np.array([0]))
