"""`linear_cross_entropy` against its reference, in several blocks of which the first is short."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm import linear_cross_entropy, reference
from jax_ssm._ops.cross_entropy import xla
from tests.support.accuracy import DTYPES, LIMITS, assert_close, assert_matches, in_float64, normal
from tests.support.meshes import cpu_mesh, place, run, training

VOCABULARY, WIDTH = 52, 16
RNG = np.random.default_rng(0)
LABELS = np.where(RNG.random((2, 10)) < 0.2, -100, RNG.integers(VOCABULARY, size=(2, 10))).astype(np.int32)
PATHS = pytest.mark.parametrize("reduction", ["mean", "none"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(xla, "BLOCK_LOGITS", 3 * VOCABULARY)
    monkeypatch.setattr(xla, "ROW_MULTIPLE", 3)


def operands(dtype="float32"):
    rng = np.random.default_rng(1)
    x, table = normal(rng, (2, 10, WIDTH), dtype), normal(rng, (VOCABULARY, WIDTH), dtype)
    return {"x": x, "table": table, "weights": rng.random((2, 10), np.float32)}


def bound(op, labels=LABELS, **options):
    return lambda operands: op(**operands, labels=labels, scale=0.7, **options)


@pytest.mark.anywhere
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("dtype", "reduction"), [*((d, "mean") for d in DTYPES), ("float32", "sum"), ("float16", "none")]
)
def test_results_and_gradients_with_nan_in_the_ignored_rows(dtype, reduction):
    given = operands(dtype)
    given["x"][LABELS < 0] = given["weights"][LABELS < 0] = np.nan
    options = {"labels": LABELS, "scale": -0.7, "reduction": reduction}
    assert_matches(linear_cross_entropy, reference.linear_cross_entropy, given, implementation=None, **options)


@pytest.mark.anywhere
def test_labels_past_the_vocabulary_no_weight_and_huge_logits():
    @jax.jit
    def losses(x, labels, weights):
        call = partial(linear_cross_entropy, table=jnp.eye(3), labels=labels, weights=weights)
        return call(x, reduction="none"), *jax.value_and_grad(call)(x)

    x, ones = np.float32([[0, 0, 0], [1e30, 1e30, -1e30]]), np.ones(2, bool)
    each, mean, _ = losses(x, np.array([3, -1]), ones)
    np.testing.assert_array_equal([*each, mean], [np.nan, 0, np.nan])
    each, _, gradient = losses(x, np.array([-1, 0]), ones)
    np.testing.assert_allclose(each, [0, np.log(2)], rtol=1e-6)
    np.testing.assert_array_equal(gradient, [[0, 0, 0], [-0.5, 0.5, 0]])
    for labels, weights in [([-1, -1], ones), ([0, 1], ~ones)]:
        assert not any(np.any(y) for y in losses(x, np.array(labels), weights))


@pytest.mark.parametrize("rows", [(), (0,)])
def test_one_row_and_none(rows):
    loss = jax.jit(jax.value_and_grad(linear_cross_entropy, 1))
    value, gradient = loss(np.ones((*rows, 2), "f"), np.ones((4, 2), "f"), np.zeros(rows, np.int32))
    assert value == pytest.approx(0 if rows else np.log(4))
    assert gradient[0, 0] == (0 if rows else -0.75)


@pytest.mark.anywhere
def test_float16_keeps_small_probabilities_and_a_float32_table_gets_a_float32_gradient():
    x, table = np.ones((2, 1), np.float16), np.zeros((70_001, 1), np.float32)
    loss = partial(linear_cross_entropy, labels=np.zeros(2, np.int32), weights=np.full(2, 1e-4, "f"), reduction="sum")
    gradient = jax.jit(jax.grad(loss, 1))(x, table)
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient[1:], 2e-4 / 70_001, rtol=2**-11)


def _squared(f):
    return lambda given: (f(given) ** 2).sum()


def _forward(f):
    return lambda given: jax.jvp(f, (given,), (jax.tree.map(jnp.cos, given),))[1]


def _mapped(f):
    return lambda given: jax.vmap(lambda x: f(given | {"x": x}))(jnp.stack([given["x"], -given["x"]]))


def _in_scan(f):
    return lambda given: jax.lax.map(jax.checkpoint(f), jax.tree.map(lambda x: x[None], given))


TRANSFORMS = {
    "forward over reverse": lambda f: _forward(jax.grad(_squared(f))),
    "reverse over reverse": lambda f: jax.grad(_squared(lambda given: jax.grad(_squared(f))(given)["x"])),
    "reverse over forward over vmap": lambda f: jax.grad(_squared(_forward(_mapped(f)))),
    "vmap of reverse of remat in a scan": lambda f: _mapped(jax.grad(_squared(_in_scan(f)))),
}


@pytest.mark.usefixtures("small_blocks")
@PATHS
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name, reduction):
    ours, exact = (
        TRANSFORMS[name](bound(op, reduction=reduction))
        for op in (linear_cross_entropy, reference.linear_cross_entropy)
    )
    assert_close(jax.jit(ours)(operands()), in_float64(exact, operands()), 1e-4)


@pytest.mark.usefixtures("small_blocks")
@PATHS
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_sharded_rows_and_vocabulary(mode, reduction):
    mesh = cpu_mesh("explicit" if mode == "explicit" else "auto", data=2, model=2)
    specs = {"x": P("data"), "table": P("model"), "weights": P("data")}

    def shard(given, labels):
        options = {"reduction": "none" if reduction == "none" else "sum", "vocabulary_axis_name": "model"}
        loss = bound(linear_cross_entropy, labels, **options)(given)
        weight = jnp.where(labels < 0, 0, given["weights"]).sum()
        return loss if reduction == "none" else jax.lax.psum(loss, "data") / jax.lax.psum(weight, "data")

    def loss(given):
        if mode != "manual":
            return bound(linear_cross_entropy, reduction=reduction)(given)
        out_specs = P("data") if reduction == "none" else P()
        return jax.shard_map(shard, in_specs=(specs, P("data")), out_specs=out_specs)(given, LABELS)

    with jax.set_mesh(mesh):
        got, found = run(training(loss), place(mesh, operands(), specs))
    want = in_float64(training(bound(reference.linear_cross_entropy, reduction=reduction)), operands())
    assert_close(got, want, 1e-5)
    assert {kind for kind, _ in found} == {"all-reduce"}
    assert max(size for _, size in found) == VOCABULARY // 2 * WIDTH  # a shard of the table's gradient


def test_a_second_derivative_across_shards_of_the_vocabulary():
    mesh, transform = cpu_mesh("explicit", model=2), TRANSFORMS["reverse over reverse"]
    with jax.set_mesh(mesh):
        given = place(mesh, operands(), {"x": P(), "table": P("model"), "weights": P()})
        got = jax.jit(transform(bound(linear_cross_entropy)))(given)
    assert_close(got, in_float64(transform(bound(reference.linear_cross_entropy)), operands()), 1e-4)


def test_a_summed_loss_does_three_products_work_and_two_with_a_frozen_table():
    def products(argnums):
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(256, 1024), (512, 1024)]]
        loss = jax.value_and_grad(partial(linear_cross_entropy, labels=np.zeros(256, np.int32)), argnums)
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(loss).lower(*shapes).compile().cost_analysis()["flops"] / (2 * 256 * 512 * 1024)

    assert (round(products((0, 1))), round(products(0))) == (3, 2)


@pytest.mark.gpu
@PATHS
def test_a_large_vocabulary_repeats_its_bits(reduction):
    rng = np.random.default_rng(0)
    given = {"x": normal(rng, (2200, 64), "bfloat16"), "table": normal(rng, (128_256, 64), "bfloat16", 0.3)}
    labels = rng.integers(128_256, size=2200)
    ours = jax.jit(training(bound(linear_cross_entropy, labels, reduction=reduction, implementation="cuda")))
    got = ours(given)
    jax.tree.map(np.testing.assert_array_equal, got, ours(given))
    exact = jax.jit(training(bound(reference.linear_cross_entropy, labels, reduction=reduction)))
    want = exact(jax.tree.map(np.float32, given))
    assert_close(got[0], want[0], 1e-5)
    assert_close(got[1], want[1], LIMITS["bfloat16"][1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": 1.0}, "x is a scalar"),
        ({"table": np.ones((WIDTH, 3))}, r"table has shape \(16, 3\), but must be \(vocabulary, width\)"),
        ({"table": np.ones((0, WIDTH))}, "vocabulary must be at least 1"),
        ({"labels": LABELS[0]}, r"labels has shape \(10,\), but must be x.shape\[:-1\]"),
        ({"labels": LABELS * 1.0}, "labels has dtype float32"),
        ({"weights": np.ones(10)}, "weights has shape"),
        ({"scale": np.inf}, "scale is inf"),
        ({"reduction": None}, "reduction is None"),
        ({"vocabulary_axis_name": "model"}, "no axis of a shard_map"),
        ({"implementation": "triton"}, "implementation is 'triton'"),
    ],
)
def test_errors(change, message):
    with pytest.raises((TypeError, ValueError), match=f"linear_cross_entropy: .*{message}"):
        jax.eval_shape(lambda: linear_cross_entropy(**operands() | {"labels": LABELS} | change))
