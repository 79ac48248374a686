"""The signature and checks of `attention`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jax_ssm._core.call import Arrays, Implementation, Op, Types
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import run
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.options import check_sequences
from jax_ssm._core.sequences.order import places
from jax_ssm._ops.flash_attention import cuda, xla
from jax_ssm._ops.flash_attention.ranges import gather_tokens, own_tokens, ranges, whole_rows

_MAX_HEAD = 256
_MAX_SCALE = 1e38  # the kernels hold it in float32, times log₂ e
_MAX_TOKENS = 2**30  # the kernels number tokens in int32, with a bit to spare


def _on_own_queries(kernels: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """A shard of time has all the keys but only the queries `tokens`, so `query_range` must count from its first."""

    def serve(wanted: Types, *, tokens: Array, query_range: Array, **others: Any) -> Arrays:
        if len(tokens) != query_range.shape[1]:
            query_range = jnp.where(query_range < 0, -1, (query_range - tokens[0]).clip(0, len(tokens)))
        return kernels(wanted, query_range=query_range, **others)

    return serve


ATTENTION = Op(
    "attention",
    xla.forward,
    _on_own_queries(cuda.forward),
    _on_own_queries(cuda.backward),
    xla_backward=xla.backward,
    derives_on_xla=True,
)


def attention(
    q: Float[ArrayLike, "b t h p"],
    k: Float[ArrayLike, "b t g p"],
    v: Float[ArrayLike, "b t g p"],
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    lengths: Int[ArrayLike, " b"] | None = None,
    segment_ids: Int[ArrayLike, "b t"] | None = None,
    offsets: Int[ArrayLike, " s+1"] | None = None,
    time_axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Float[Array, "b t h p"]:
    """Attention over whole sequences, without a cache. For a query `i` and the keys `j` that it sees:

        out[i] = Σ softmax(scale · q[i]·k[j]) · v[j]

    The axes are batch `b`, tokens `t`, heads `h`, groups `g` and head size `p`. A query sees only its own sequence.
    Padding is skipped as if it were not there, and gives zeros and zero gradients whatever it holds. The kernels serve
    bfloat16 and float16 with any `p` up to 256 that is a multiple of 8. XLA serves float32, under "cuda" too.

    Args:
      q: The queries. Head `i` uses group `i // (h // g)`.
      k: The keys.
      v: The values.
      causal: Static; whether a query sees no later token.
      scale: Static; `p ** -0.5` by default.
      window: Static; a query sees only the keys that are fewer than this many real tokens away.
      lengths: The real tokens at the start of each row.
      segment_ids: Each run of real tokens with one id is a sequence. A negative id marks padding.
      offsets: With `b = 1`, sequence `i` is the tokens `offsets[i]:offsets[i+1]`.
      time_axis_name: The `shard_map` axis that splits time. Keys and values are gathered along it.
      implementation: "cuda", "xla", or None for the kernels on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `out`, in the shape and dtype of `q`.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> q, v = jnp.zeros((1, 4, 1, 8)), jnp.arange(4.0).reshape(1, 4, 1, 1).repeat(8, axis=3)
      >>> jax_ssm.attention(q, q, v, segment_ids=jnp.array([[0, 0, 1, 1]]))[0, :, 0, 0].tolist()
      [0.0, 0.5, 2.0, 2.5]
    """
    check = Arguments("attention")
    queries = check.floating("q", q, "bthp")
    keys, values = check.floating("k", k, "btgp"), check.floating("v", v, "btgp")
    check.groups("k", of="q")
    check.nonempty("q", "p")
    b, t, _, p = queries.shape
    factor = p**-0.5 if scale is None else check.real("scale", scale)
    if not abs(factor) <= _MAX_SCALE:
        check.fail(f"scale is {factor}, but must be from {-_MAX_SCALE} to {_MAX_SCALE}.")
    given = check_sequences(
        check,
        "",
        state=None,
        reset=None,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=None,
        reverse=False,
        time_axis_name=time_axis_name,
    )
    rows = whole_rows(b, t, given.lengths, given.segment_ids, given.offsets, time_axis_name)
    key_range, query_range = ranges(
        rows,
        causal=check.flag("causal", causal),
        window=None if window is None else check.integer("window", window, minimum=1),
    )
    could_overflow = queries.dtype == jnp.float16 and not keys.dtype == values.dtype == jnp.float16
    dtype = jnp.dtype(jnp.float32) if could_overflow else queries.dtype
    operands = {
        "q": (queries.astype(dtype), "bthp"),
        "k": (gather_tokens(keys.astype(dtype), time_axis_name), "bcgp"),
        "v": (gather_tokens(values.astype(dtype), time_axis_name), "bcgp"),
        "key_range": (own_tokens(key_range, time_axis_name), "btr"),
        "query_range": (query_range, "bcr"),
        "tokens": (own_tokens(places(rows.c), time_axis_name)[0], "t"),
    }
    if dtype == jnp.float32 and implementation in (None, "cuda"):
        implementation = "xla"
    results = run(
        ATTENTION,
        operands,
        {"out": (dtype, "bthp")},
        split="bht",
        implementation=implementation,
        attributes={"scale": factor},
        residuals={"statistics": (jnp.float32, "bhtr"), "saved_out": (queries.dtype, "bthp")},
        obstacle=_obstacle(b * rows.c, p),
    )
    return results["out"].astype(queries.dtype)


def _obstacle(tokens: int, p: int) -> str | None:
    if p % 8 or p > _MAX_HEAD:
        return f"the head size of q is {p}, and the kernels need a multiple of 8 up to {_MAX_HEAD}"
    return "q has 2**30 tokens or more" if tokens >= _MAX_TOKENS else None
