"""Small ops whose "kernels" are `jax.numpy`, so that the rules that lead to real kernels run on any machine."""

import jax.numpy as jnp
import numpy as np

from jax_ssm._core.call import Op
from jax_ssm._core.primitive import run

# XLA can partition jax.numpy unaided, so a program without gathers proves little. These are the calls that were traced.
launches = []  # (kernel, the shape of x, the results wanted)


def per_head(B, heads):
    return B.repeat(heads // B.shape[2], axis=2)


def plain(x, a, B):
    y = jnp.tanh(a[None, None] * x) * per_head(B, a.size)
    return y, y.sum(axis=1)


def _forward(wanted, *, x, a, B):
    launches.append(("forward", x.shape, set(wanted)))
    return dict(zip(("y", "total"), plain(x, a, B), strict=True)) | {"squashed": jnp.tanh(a[None, None] * x)}


def _backward(wanted, *, x, a, B, squashed, d_y=0, d_total=None):
    launches.append(("backward", x.shape, set(wanted)))
    d_y = d_y + (0 if d_total is None else d_total[:, None])
    inner = d_y * per_head(B, a.size) * (1 - squashed**2)
    return {
        "d_x": inner * a[None, None],
        "d_a": (inner * x).sum(axis=1),
        "d_B": (d_y * squashed).reshape(*B.shape, -1).sum(axis=3),
    }


GATE = Op("gate", lambda **xs: dict(zip(("y", "total"), plain(**xs), strict=True)), _forward, _backward)


def gate(x, a, B, *, implementation="cuda", obstacle=None):
    """Has a weight, groups, two results and a residual."""
    x, a, B = map(jnp.asarray, (x, a, B))
    results = run(
        GATE,
        {"x": (x, "bth"), "a": (a, "h"), "B": (B, "btg")},
        {"y": (x.dtype, "bth"), "total": (x.dtype, "bh")},
        split="bh",
        implementation=implementation,
        residuals={"squashed": (x.dtype, "bth")},
        obstacle=obstacle,
    )
    return results["y"], results["total"]


def plain_append(x, cache, B):
    cache = cache + jnp.sin(B)
    return x * per_head(cache, x.shape[2]), cache


def _append(*, x, cache, B, own_group=None):
    launches.append(("append", x.shape, cache.shape))
    cache = cache + jnp.sin(B)
    read = per_head(cache, x.shape[2]) if own_group is None else cache[:, :, own_group, None]
    return {"y": x * read, "cache": cache}


APPEND = Op("append", _append, lambda _, **xs: _append(**xs), whole_groups=True)


def append(x, cache, B):
    """As a cache does, every shard updates all the groups that it holds. Its gradients come from XLA."""
    results = run(
        APPEND,
        {"x": (x, "bth"), "cache": (cache, "btg"), "B": (B, "btg")},
        {"y": (x.dtype, "bth"), "cache": (cache.dtype, "btg")},
        split="bh",
        shared=["cache"],
        implementation="cuda",
    )
    return results["y"], results["cache"]


def random(*shapes):
    rng = np.random.default_rng(0)
    return tuple(rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes)


def operands(groups=2, heads=8, lead=((), (), ())):
    shapes = (4, 6, heads), (heads,), (4, 6, groups)
    return random(*((*extra, *shape) for extra, shape in zip(lead, shapes, strict=True)))
