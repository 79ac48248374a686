"""Compares an op, and its gradients, with its reference in float64."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = ["float32", "bfloat16", "float16"]

# Relative L2 errors by the narrowest dtype in the call: of results, of gradients, and of the gradients whose terms
# cancel: those of an op's `sums`, and of whatever has one number a head. docs/accuracy.md derives them.
LIMITS = {"float32": (1e-5, 1e-4, 1e-4), "bfloat16": (4.4e-3, 4.7e-3, 8e-3), "float16": (5.5e-4, 5.9e-4, 1e-3)}
SUMS = ("A",)

_MOST_RECENT = 10  # the cases of a random program
_recent = {}


def normal(rng, shape, dtype="float32", scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def relative_error(got, want):
    """The L2 error over the reference's norm. It is infinite unless the two have NaN in the same places."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    if (np.isnan(got) != np.isnan(want)).any():
        return np.inf
    error = np.linalg.norm(np.nan_to_num(got - want))
    return error and error / np.linalg.norm(np.nan_to_num(want))


def assert_close(got, want, limit):
    """Checks each leaf of two trees."""
    errors = jax.tree.leaves_with_path(jax.tree.map(relative_error, got, want))
    failed = {jax.tree_util.keystr(path): f"{error:.2e}" for path, error in errors if not error <= limit}
    assert not failed, f"over {limit}: {failed}"


def remembered(f, *args):
    """`f(*args)`, cached by the arrays' values. A test's implementations thus share one run of the reference."""
    leaves, tree = jax.tree.flatten(args)
    key = f, tree, *((x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()) for x in map(np.asarray, leaves))
    if key not in _recent:
        if len(_recent) == _MOST_RECENT:
            del _recent[next(iter(_recent))]
        _recent[key] = f(*args)
    return _recent[key]


def in_float64(f, *args):
    """Calls `f` on the CPU, with every floating array in float64."""

    def widen(x):
        return np.asarray(x).astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(f)(*jax.tree.map(widen, args)))


def with_gradients(f):
    """(operands, cotangents) -> (results, gradients), for a function of one tree of operands."""

    def both(operands, cotangents):
        results, pull = jax.vjp(f, operands)
        return results, pull(cotangents)[0]

    return both


def assert_matches(op, reference, operands, *, implementation, gradients=True, limits=LIMITS, sums=SUMS, **options):
    """Checks `op(**operands, **options)`, and its gradient for each of `operands`. Returns its results.

    Array options are traced, and the others static.
    """
    settings = {"implementation": implementation, "gradients": gradients, "limits": limits, "sums": sums}
    return assert_all_match(op, reference, [(operands, options)], **settings)[0]


def assert_all_match(op, reference, calls, *, implementation, gradients=True, limits=LIMITS, sums=SUMS):
    """The same for several (operands, options) that differ only in their arrays' values. Their errors are pooled."""

    def is_traced(option):
        return any(isinstance(x, np.ndarray) for x in jax.tree.leaves(option))

    static = {name: x for name, x in calls[0][1].items() if not is_traced(x)}
    arguments = [(operands, {k: x for k, x in options.items() if k not in static}) for operands, options in calls]

    forward, exact = _reference_programs(reference, gradients, **static)
    ours = jax.jit(_programs(op, gradients, **static, implementation=implementation)[1])

    rng = np.random.default_rng(1)
    types = jax.eval_shape(forward, *arguments[0])
    arguments = [(*each, jax.tree.map(lambda y: normal(rng, y.shape, y.dtype), types)) for each in arguments]
    each_got = [ours(*each) for each in arguments]
    got, want = stacked(each_got), stacked([remembered(exact, *each) for each in arguments])

    assert jax.tree.map(lambda y: y.dtype, got[0]) == jax.tree.map(lambda y: y.dtype, types)
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(want[1]))
    of_results, of_gradients, of_sums = max(limits[x.dtype.name] for x in jax.tree.leaves(calls[0][0]))
    assert_close(got[0], want[0], of_results)
    for name, operand in calls[0][0].items() if gradients else ():
        is_sum = name in sums or all(np.ndim(x) <= 1 for x in jax.tree.leaves(operand))
        assert_close({name: got[1][name]}, {name: want[1][name]}, of_sums if is_sum else of_gradients)
    return [results for results, _ in each_got]


def _programs(f, gradients, /, **static):
    """(operands, traced options) -> results, and (operands, traced options, cotangents) -> (results, gradients)."""

    def forward(operands, traced):
        return f(**operands, **traced, **static)

    def both(operands, traced, cotangents):
        if not gradients:
            return forward(operands, traced), {}
        return with_gradients(lambda operands: forward(operands, traced))(operands, cotangents)

    return forward, both


@functools.lru_cache(maxsize=32)
def _reference_programs(reference, gradients, /, **static):
    """JAX caches by function, so tests can share one tracing and one compilation of the reference."""
    forward, both = _programs(reference, gradients, **static)
    return forward, functools.partial(in_float64, both)


def stacked(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)
