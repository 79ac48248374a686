"""The recurrent layers: their definitions, their states, and their sequence options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import nn, reference
from jax_ssm._ops.mamba3_step.formulas import Tokens, Weights
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._part import Block, Memory
from jax_ssm.reference import _mamba3
from tests.support.accuracy import assert_close, in_float64, normal, with_gradients
from tests.support.layers import randomized

WIDTH = 16
LAYERS = {
    "Mamba": functools.partial(nn.Mamba, WIDTH, state_size=4, dt_rank=3, use_bias=True),
    "Mamba2": functools.partial(nn.Mamba2, WIDTH, state_size=4, head_dim=8, num_groups=2, use_bias=True),
    "Mamba3": functools.partial(nn.Mamba3, WIDTH, state_size=8, head_dim=8, num_groups=2, rank=2, use_bias=True),
    "GatedDeltaNet": functools.partial(
        nn.GatedDeltaNet, WIDTH, num_heads=4, num_key_heads=2, head_dim=8, key_dim=4, use_bias=True, use_conv_bias=True
    ),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
extend = jax.jit(lambda layer, x, state, **options: layer.extend(x, state, **options))
call = jax.jit(lambda layer, x, **options: layer(x, **options))


def make(kind, **options):
    return randomized(lambda: LAYERS[kind](**options, rngs=nnx.Rngs(0)))


def tokens(b, t):
    return normal(np.random.default_rng(0), (b, t, WIDTH))


def linear(projection, x):
    return x @ projection.kernel[...] + (0 if projection.bias is None else projection.bias[None, None])


def convolved(conv, x):
    return reference.causal_conv1d(x, conv.kernel[...], conv.bias[...], activation="silu")[0]


def rms_norm(x, groups=1, epsilon=1e-5):
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    return (grouped / jnp.sqrt((grouped**2).mean(-1, keepdims=True) + epsilon)).reshape(x.shape)


def scan_parameters(layer):
    return {"A": -jnp.exp(layer.A_log[...]), "D": layer.D[...], "dt_bias": layer.dt_bias[...], "dt_softplus": True}


def plain_mamba(layer, u):
    x = convolved(layer.conv, linear(layer.in_proj["x"], u))
    parts = dict(zip(("dt", "B", "C"), jnp.split(linear(layer.x_proj, x), [3, 7], -1), strict=True))
    dt, B, C = (rms_norm(part, epsilon=1e-6) * layer.norm[name].scale[None, None] for name, part in parts.items())
    z = linear(layer.in_proj["z"], u)
    y, _ = reference.selective_scan(x, linear(layer.dt_proj, dt), B=B, C=C, z=z, **scan_parameters(layer))
    return linear(layer.out_proj, y)


def plain_mamba2(layer, u):
    z, x, B, C, dt = (linear(layer.in_proj[name], u) for name in ("z", "x", "B", "C", "dt"))
    x, B, C = (
        convolved(layer.conv[name], part).reshape(*u.shape[:2], count, -1)
        for name, part, count in (("x", x, 4), ("B", B, 2), ("C", C, 2))
    )
    y, _ = reference.ssd(x, dt, B=B, C=C, dt_limit=(0.2, 0.9), **scan_parameters(layer))
    return linear(
        layer.out_proj, rms_norm(y.reshape(z.shape) * jax.nn.silu(z), groups=2) * layer.norm.scale[None, None]
    )


def plain_mamba3(layer, u):
    shapes = dict.fromkeys("xz", (4, 8)) | dict.fromkeys("BC", (2, 2, 8))
    parts = (linear(layer.in_proj[name], u).reshape(*u.shape[:2], *shapes.get(name, [-1])) for name in Tokens._fields)
    weights = Weights(*(getattr(layer, name)[...] for name in Weights._fields))
    conv, ssm = layer.init_state(len(u))
    y, *_ = _mamba3.mamba3_step(Tokens(*parts), weights, min_rate=0.6, epsilon=1e-3, conv_state=conv, ssm_state=ssm)
    return linear(layer.out_proj, y.reshape(*u.shape[:2], -1))


def plain_gated_delta_net(layer, u):
    q, k, v, z, a, b = (linear(layer.in_proj[name], u) for name in "qkvzab")
    q, k, v = (
        convolved(layer.conv[name], part).reshape(*u.shape[:2], count, -1)
        for name, part, count in (("q", q, 2), ("k", k, 2), ("v", v, 4))
    )
    log_decay = -jnp.exp(layer.A_log[None, None]) * jax.nn.softplus(a + layer.dt_bias[None, None])
    y, _ = reference.gated_delta_rule(q, k, v, log_decay, 2 * jax.nn.sigmoid(b), normalize=True)
    y = rms_norm(y, epsilon=1e-3) * layer.norm.scale[None, None, None]
    return linear(layer.out_proj, y.reshape(z.shape) * jax.nn.silu(z))


@pytest.mark.parametrize(
    ("kind", "plain", "options"),
    [
        ("Mamba", plain_mamba, {"use_norms": True, "use_norm_scales": True}),
        ("Mamba2", plain_mamba2, {"dt_limit": (0.2, 0.9)}),
        ("Mamba3", plain_mamba3, {"min_rate": 0.6, "epsilon": 1e-3}),
        ("GatedDeltaNet", plain_gated_delta_net, {"negative_eigenvalues": True, "epsilon": 1e-3}),
    ],
    ids=list(LAYERS),
)
def test_values_and_gradients_match_the_definition(kind, plain, options, implementation):
    operands = make(kind, **options, implementation=implementation), tokens(2, 21)
    cotangent = operands[1][::-1].copy()
    y, gradients = jax.jit(with_gradients(lambda each: each[0](each[1])))(operands, cotangent)
    want, want_gradients = in_float64(with_gradients(lambda each: plain(*each)), operands, cotangent)
    assert_close(y, want, 1e-5)
    assert_close(gradients, want_gradients, 1e-4)


@each_layer
def test_any_split_equals_the_whole(kind, implementation):
    """The pieces go back and forth between the kernels for many tokens and those for few."""
    layer, x = make(kind, implementation=implementation), tokens(2, 37)
    state, ys = layer.init_state(2), []
    for piece in np.split(x, [1, 18, 19, 36], axis=1):
        y, state = extend(layer, piece, state)
        ys.append(y)
    assert_close(np.concatenate(ys, 1), call(layer, x), 1e-5)


@each_layer
def test_segments_are_apart_and_padding_is_skipped(kind):
    layer, x = make(kind), tokens(1, 9)
    ids = np.array([[-1, 0, 0, -1, 0, 1, 1, 1, -1]])
    x[ids < 0] = np.nan
    y, gradients = jax.jit(with_gradients(lambda layer: layer(x, segment_ids=ids)))(layer, np.ones_like(x))
    assert_close(y[ids >= 0].reshape(2, 3, -1), call(layer, x[ids >= 0].reshape(2, 3, -1)), 1e-5)
    assert not y[ids < 0].any()
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


@each_layer
def test_reverse_flips_time(kind):
    layer, x = make(kind), tokens(2, 3)
    assert_close(jax.jit(lambda x: layer(x, reverse=True))(x), call(layer, x[:, ::-1])[:, ::-1], 1e-5)


@each_layer
@pytest.mark.parametrize("t", [1, 17])
def test_packed_sequences_in_a_pool(kind, t, implementation):
    """Sequence 0 continues slot 2 into slot 0, and sequence 1 starts fresh and stores nothing."""
    layer, x, rng = make(kind, implementation=implementation), tokens(2, t), np.random.default_rng(1)
    _, pool = extend(layer, normal(rng, (3, 1, WIDTH)), layer.init_state(3))
    pool = jax.tree.map(np.array, pool)
    want, final = extend(layer, x, jax.tree.map(lambda rows: np.stack([rows[2], 0 * rows[2]]), pool))
    slots = np.array([2, -1]), np.array([0, -1])
    y, after = extend(layer, x.reshape(1, 2 * t, -1), pool, offsets=np.array([0, t, 2 * t]), slots=slots)
    assert_close(y.reshape(x.shape), want, 1e-5)
    assert_close(after, jax.tree.map(lambda rows, new: np.concatenate([new[:1], rows[1:]]), pool, final), 1e-5)


def test_mamba3_resets_a_row_and_keeps_an_empty_one_in_a_long_call():
    """The layer does these itself around the scan, while the op for a few tokens has its own tests."""
    layer, x, rng = make("Mamba3"), tokens(3, 17), np.random.default_rng(1)
    state = jax.tree.map(lambda rows: normal(rng, rows.shape), layer.init_state(3))
    state.conv[0] = state.ssm[0] = np.nan
    options = {"reset": np.array([True, False, False]), "lengths": np.array([2, 0, 3])}
    y, after = extend(layer, x, state, **options)
    assert_close((y[:, :3], after), extend(layer, x[:, :3], state, **options), 1e-5)
    assert all(np.isfinite(rows).all() for rows in after)


def test_every_projection_of_gated_delta_net_can_be_replaced(implementation):
    layer, x = make("GatedDeltaNet", implementation=implementation), tokens(2, 3)
    want = extend(layer, x, layer.init_state(2))
    for name, projection in list(layer.in_proj.items()):
        layer.in_proj[name] = nnx.Sequential(projection)
    layer.out_proj = nnx.Sequential(layer.out_proj, jnp.negative)
    y, state = extend(layer, x, layer.init_state(2))
    assert_close((-y, state), want, 1e-5)


def test_decoding_requests_of_gated_delta_net_take_the_fused_kernel(cuda_calls):
    layer, rows = make("GatedDeltaNet"), np.arange(3, dtype=np.int32)
    batch = Batch(offsets=np.array([0, 1, 2, 30], np.int32), slots=(rows, rows), num_decoding=2)
    calls = cuda_calls(layer.forward, tokens(1, 30), Memory(layer.init_state(3)), batch, Block())
    [fused] = [call for call in calls if "@jax_ssm_delta_step_mixer" in call]
    assert ": (tensor<2x1x4x8xf32>" in fused


@each_layer
def test_dtypes(kind):
    layer = nnx.eval_shape(lambda: LAYERS[kind](param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    wide = {path[0] for path, value in nnx.to_flat_state(nnx.state(layer)) if value.dtype == jnp.float32}
    others = {"GatedDeltaNet": {"A_log", "dt_bias"}, "Mamba3": set(Weights._fields)}
    assert wide == others.get(kind, {"A_log", "dt_bias", "D"})
    x = jax.ShapeDtypeStruct((2, 20, WIDTH), jnp.bfloat16)
    y, state = jax.eval_shape(lambda layer, x: layer.extend(x, layer.init_state(2)), layer, x)
    assert (y.dtype, state.conv.dtype, state.ssm.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)


@each_layer
def test_empty_inputs(kind):
    layer = make(kind)
    for b, t in (0, 3), (0, 20), (2, 0):
        y, state = jax.eval_shape(extend, layer, tokens(b, t), layer.init_state(b))
        assert (y.shape, state.ssm.shape[0]) == ((b, t, WIDTH), b)


@pytest.mark.parametrize("kind", ["Mamba", "Mamba2", "GatedDeltaNet"])
def test_the_papers_initialisation(kind):
    layer = jax.jit(lambda: LAYERS[kind](rngs=nnx.Rngs(0)))()
    rates, steps = np.exp(layer.A_log[...]), np.log1p(np.exp(layer.dt_bias[...]))
    if kind == "Mamba":
        np.testing.assert_allclose(rates, np.tile([1, 2, 3, 4], (32, 1)), rtol=1e-6)
    if kind == "GatedDeltaNet":
        least, ones, inward = 0.01, layer.norm.scale, layer.in_proj["v"]
    else:
        least, ones, inward = 1, layer.D, layer.in_proj["x"]
    assert least <= rates.min() < rates.max() <= 16
    assert 1e-3 <= steps.min() < steps.max() <= 1e-1
    assert (ones[...] == 1).all()
    assert 0.9 * WIDTH**-0.5 < np.abs(inward.kernel[...]).max() <= WIDTH**-0.5


def test_the_initialisation_of_mamba3():
    layer = jax.jit(lambda: LAYERS["Mamba3"](kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)))()
    wanted = dict.fromkeys(Weights._fields[1:], 1) | {"mimo_x": 0.5, "mimo_out": 0.5}
    assert {name: np.unique(getattr(layer, name)[...]).item() for name in wanted} == wanted


@each_layer
def test_the_initialisation_keywords(kind):
    inits = {"kernel_init": nnx.initializers.ones, "out_kernel_init": nnx.initializers.zeros}
    layer = jax.jit(lambda: LAYERS[kind](dt_init_range=(200, 200), **inits, rngs=nnx.Rngs(0)))()
    np.testing.assert_allclose(layer.dt_bias[...], 200, rtol=1e-5)
    assert all((projection.kernel[...] == 1).all() for projection in layer.in_proj.values())
    assert not layer.out_proj.kernel[...].any()


@pytest.mark.parametrize("kind", ["Mamba2", "GatedDeltaNet"])
def test_the_kernels_get_whole_projections(kind):
    """A slice or a join on the way to a kernel would be a copy."""
    operations = {equation.primitive.name for equation in jax.make_jaxpr(make(kind))(tokens(2, 32)).eqns}
    assert "dot_general" in operations
    assert not operations & {"slice", "dynamic_slice", "split", "concatenate", "gather", "transpose"}


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_gated_norm(norm_before_gate, implementation):
    options = {"num_groups": 2, "norm_before_gate": norm_before_gate, "implementation": implementation}
    norm, (x, z) = randomized(lambda: nn.GatedRMSNorm(WIDTH, **options)), tokens(2, 3)
    gate = z / (1 + np.exp(-z))
    want = rms_norm(x, 2) * gate if norm_before_gate else rms_norm(x * gate, 2)
    assert_close(jax.jit(norm)(x, z), want * norm.scale[None], 1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: make("Mamba2", head_dim=5), "Mamba2: head_dim is 5, but must divide"),
        (lambda: make("Mamba2", num_groups=3), "Mamba2: num_groups is 3, but must divide the 4 heads"),
        (lambda: make("Mamba2", multipliers=(1, 2)), "Mamba2: multipliers has 2 values"),
        (lambda: make("Mamba2", mesh_axes=nn.MeshAxes(tensor="model")), "Mamba2: mesh_axes names 'model'"),
        (lambda: make("Mamba2", implementation="triton"), "Mamba2: implementation is 'triton'"),
        (lambda: make("Mamba", implementation="triton"), "Mamba: implementation is 'triton'"),
        (lambda: make("Mamba", expand=0.3), "Mamba: expand is 0.3"),
        (lambda: make("Mamba", use_norm_scales=True), "Mamba: use_norm_scales is True"),
        (lambda: make("Mamba")(np.ones((3, WIDTH), np.float32)), r"Mamba: x has shape \(3, 16\)"),
        (lambda: make("Mamba").extend(tokens(2, 1), None), "Mamba: state is a NoneType"),
        (lambda: make("Mamba").extend(tokens(2, 1), make("Mamba").init_state(3)), "Mamba: state has shape"),
        (lambda: make("Mamba", epsilon=-1), "Mamba: epsilon is -1"),
        (lambda: make("Mamba2", epsilon=-1), "Mamba2: epsilon is -1"),
        (lambda: make("Mamba2", dt_init_range=(0, 1)), r"Mamba2: dt_init_range is \(0, 1\)"),
        (lambda: make("Mamba", kernel_init=0.02), "Mamba: kernel_init is 0.02"),
        (lambda: make("Mamba")(tokens(1, 1), segment_ids=np.int64([[2**31 + 5]])), "Mamba: segment_ids holds"),
        (lambda: make("Mamba3", state_size=5), "Mamba3: state_size is 5, but must be even"),
        (lambda: make("Mamba3", rank=0), "Mamba3: rank is 0"),
        (lambda: make("Mamba3", num_groups=3), "Mamba3: num_groups is 3, but must divide the 4 heads"),
        (lambda: make("Mamba3", rope_fraction=0.1), "Mamba3: rope_fraction is 0.1, but must be from .* 0.25 to 1"),
        (lambda: make("Mamba3", min_rate=-1), "Mamba3: min_rate is -1"),
        (lambda: make("GatedDeltaNet", num_key_heads=3), "GatedDeltaNet: num_key_heads is 3, but must divide the 4"),
        (lambda: make("GatedDeltaNet", key_dim=0), "GatedDeltaNet: key_dim is 0"),
        (lambda: make("GatedDeltaNet", negative_eigenvalues="no"), "GatedDeltaNet: negative_eigenvalues is 'no'"),
        (lambda: make("GatedDeltaNet", epsilon=-1), "GatedDeltaNet: epsilon is -1"),
        (lambda: make("GatedDeltaNet", dtype="bf16"), "GatedDeltaNet: dtype is 'bf16'. Pass a floating dtype"),
        (lambda: make("GatedDeltaNet", param_dtype="int8"), "GatedDeltaNet: param_dtype is 'int8'"),
        (lambda: nn.GatedRMSNorm(8, epsilon=float("nan")), "GatedRMSNorm: epsilon is nan"),
        (lambda: nn.GatedRMSNorm(8, num_groups=3), "GatedRMSNorm: num_groups is 3"),
    ],
)
def test_errors(fault, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fault()
