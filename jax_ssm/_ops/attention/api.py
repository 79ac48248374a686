"""The signature and checks of `decode_attention`."""

import math
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.attention import cuda, xla
from jax_ssm._ops.attention.affine import Affine
from jax_ssm._ops.attention.cache import KVCache, add_cache, updated
from jax_ssm._ops.attention.operands import Operands
from jax_ssm._ops.attention.rope import Rope

DECODE_ATTENTION = Op("decode_attention", xla.forward, cuda.forward, whole_groups=True)
_MAX_SOFTCAP = 1e30  # under a larger one, `score / softcap` would underflow in float32


def decode_attention(
    q: Float[ArrayLike, "b t h p"] | Affine,
    k: Float[ArrayLike, "b t g p"] | Affine | None,
    v: Float[ArrayLike, "b t g p"] | Affine | None,
    cache: KVCache,
    *,
    lengths: Int[ArrayLike, " b"] | None = None,
    offsets: Int[ArrayLike, " s+1"] | None = None,
    scale: float | None = None,
    rope: Rope | None = None,
    positions: Int[ArrayLike, "b t"] | None = None,
    window: int | None = None,
    mask: Bool[ArrayLike, "#b #h #t #c"] | None = None,
    bias: Float[ArrayLike, "#b #h #t #c"] | None = None,
    alibi_slopes: Float[ArrayLike, " h"] | None = None,
    softcap: float | None = None,
    sinks: Float[ArrayLike, " h"] | None = None,
    beams: Int[ArrayLike, "b/w w c"] | None = None,
    head_mask: Bool[ArrayLike, "#b #h"] | None = None,
    out_scale: Float[ArrayLike, ""] | None = None,
    return_weights: bool = False,
    implementation: Implementation = None,
) -> tuple[Any, ...]:
    """Appends `k` and `v` to the cache and attends causally, for prefill and decoding.

    The result equals `t` calls of one token each. For a query of index `i` and a key of index `j`:

        score = scale · q·k  →  softcap · tanh(score / softcap)  →  + bias  →  + alibi_slopes · (j − i)

    The axes are batch `b`, new tokens `t`, heads `h`, groups `g`, head size `p` and cache cells `c`. The kernels serve
    any `p` up to 256 that is a multiple of 8. Gradients come from XLA. A query that sees no key gives zeros, and a
    token that does not fit in the cache gives NaN.

    Args:
      q: The queries. Head `i` uses group `i // (h // g)`.
      k: The new keys. With `k = v = None` nothing is appended, and each query sees all that its row holds.
      v: The new values.
      cache: What each row holds. Donate it to have it updated in place.
      lengths: The real new tokens of each row. The rest give zeros and are not stored.
      offsets: Packs `s` requests into one row of `q`, `k` and `v`. Request `i` is the tokens `offsets[i]:offsets[i+1]`,
        and has row `i` of the cache. Other tokens give zeros. It does not work with `lengths`, `mask`, `bias`, `beams`,
        `head_mask` or `return_weights`.
      scale: Static; `p ** -0.5` by default.
      rope: Rotates `q` and `k`. The cache holds rotated keys.
      positions: For `rope`; by default the tokens' indices.
      window: Static; only keys with `i − j < window` are seen.
      mask: True where a query may see a cache cell.
      bias: Added to the score of each query and cache cell.
      alibi_slopes: Each head's slope.
      softcap: Static; bounds the scores.
      sinks: For each head, one more logit in the denominator, with no value.
      beams: With `t = 1`: row `r·w + i` reads cell `j` from row `r·w + beams[r, i, j]`, and its new token from itself.
      head_mask: A head that is False gives zeros.
      out_scale: Makes the output int8: `clip(round(out · out_scale), −128, 127)`.
      return_weights: Whether to return the float32 probabilities `(b, h, t, c)` too.
      implementation: "cuda", "xla", or None for the kernels on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `(out, cache)`, or `(out, cache, weights)`. `out` has the shape and dtype of `q`.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> q, v = jnp.zeros((1, 3, 1, 8)), jnp.arange(3.0).reshape(1, 3, 1, 1).repeat(8, axis=3)
      >>> out, cache = jax_ssm.decode_attention(q, q, v, jax_ssm.KVCache.zeros(1, 16, 1, 8))
      >>> [round(value, 4) for value in out[0, :, 0, 0].tolist()], cache.lengths.tolist()
      ([0.0, 0.5, 1.0], [3])
    """
    operands = Operands(DECODE_ATTENTION, offsets)
    check = operands.check
    if not isinstance(cache, KVCache):
        check.fail(f"cache is of type {type(cache).__name__}. Pass a jax_ssm.KVCache.", TypeError)
    if (k is None) != (v is None):
        check.fail("one of k and v is None. Pass both, or neither for cross-attention.")
    return_weights = check.flag("return_weights", return_weights)
    operands.refuse_with_offsets(
        mask=mask, bias=bias, beams=beams, head_mask=head_mask, return_weights=return_weights or None
    )
    operands.add_input("q", q, "h")
    if k is not None:
        operands.add_input("k", k, "g")
        operands.add_input("v", v, "g")
    elif window is not None or alibi_slopes is not None:
        check.fail("with k = v = None queries have no index, which window and alibi_slopes need. Use mask or bias.")
    elif rope is not None and positions is None:
        check.fail("with k = v = None queries have no index for rope. Pass positions.")
    add_cache(operands, cache)
    check.groups("the cache", of=f"q {operands.arrays['q'][0].shape}")
    operands.add_tokens(lengths, rope, positions)

    if mask is not None:
        operands.add_broadcast("mask", check.boolean("mask", mask), "bhtc")
    if head_mask is not None:
        operands.add_broadcast("head_mask", check.boolean("head_mask", head_mask), "bh")
    operands.add_factor("bias", bias, "bhtc")
    operands.add("slopes", check.optional("alibi_slopes", alibi_slopes, "h"), "h")
    operands.add("sinks", check.optional("sinks", sinks, "h"), "h")
    operands.add_factor("out_scale", out_scale, "")
    if beams is not None:
        _add_beams(operands, beams)
    operands.static |= {
        "scale": check.sizes["p"] ** -0.5 if scale is None else check.real("scale", scale),
        "window": None if window is None else min(check.integer("window", window, minimum=1), 2**31 - 1),
        "softcap": None if softcap is None else min(check.real("softcap", softcap), _MAX_SOFTCAP),
        "return_weights": return_weights,
    }
    if softcap is not None and not 0 < softcap < math.inf:
        check.fail(f"softcap is {softcap}, but must be positive and finite. Pass None for no cap.")

    dtype = operands.static["q_dtype"]
    results = {"out": (dtype if out_scale is None else jnp.int8, "bthp")}
    if return_weights:
        results["weights"] = (at_least_float32(dtype), "bhtc")
    ys = operands.bind(results, "h", implementation)
    cache = updated(cache, ys)
    return (ys["out"], cache, ys["weights"]) if return_weights else (ys["out"], cache)


def _add_beams(operands: Operands, beams: ArrayLike) -> None:
    check = operands.check
    sources, (b, t, c) = check.indices("beams", beams), (check.sizes[letter] for letter in "btc")
    if sources.ndim != 3 or (sources.shape[0] * sources.shape[1], sources.shape[2]) != (b, c):
        check.fail(f"beams has shape {sources.shape}, but must be (b/w, w, c) with b = {b} and c = {c}.")
    if t != 1:
        check.fail(f"beams is given with {t} new tokens. Pass one token a call, and prefill without beams.")
    operands.add("beams", sources.reshape(b, c), "bc")
    operands.static["beam_width"] = max(1, sources.shape[1])
