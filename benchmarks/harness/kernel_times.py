"""The time of each kernel that a call launches, from CUPTI."""

import collections
import ctypes
import functools
import re
from collections.abc import Callable, Mapping

# The first pattern that a kernel's name starts with gives its kind.
_KINDS = {
    "SSD": r"ssd_",
    "Mamba-3": r"mamba3_",
    "delta rule": r"delta_",
    "attention": r"flash_attention_",
    "convolution": r"conv_",
    "gated norm": r"gated_norm_",
    "residual and norm": r"add_norm_",
    "matrix products": r"nvjet|cutlass|sm\d+_xmma|splitK|.*gemm",
    "XLA's fusions": r"wrapped_|triton_|.*fusion",
    "other": r"",
}


def kernel_times(run: Callable[[], object]) -> dict[str, float]:
    """Microseconds by kernel, in the order of launch. `run` must wait for its work to end."""
    # JAX's public wrapper runs the call once more just before it measures, which would leave the data in L2.
    from jax.experimental.mosaic.gpu import profiler

    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext  # type: ignore[union-attr]
    cupti._cupti_init()
    try:
        run()
    finally:
        launches = cupti._cupti_get_timings(False)  # stays attached for the next call
    times: dict[str, float] = collections.defaultdict(float)
    for name, milliseconds in launches:
        times[short_name(name)] += 1e3 * milliseconds
    return dict(times)


def by_kind(times: Mapping[str, float]) -> dict[str, float]:
    """Sums the result of `kernel_times` for each kind of kernel, with the largest sum first."""
    sums: dict[str, float] = collections.defaultdict(float)
    for name, us in times.items():
        sums[next(kind for kind, pattern in _KINDS.items() if re.match(pattern, name))] += us
    return {kind: round(sums[kind], 2) for kind in sorted(sums, key=lambda kind: -sums[kind])}


@functools.cache
def short_name(symbol: str) -> str:
    """A kernel's name with its template arguments, but no namespaces and no parameters."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    full = demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    name = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", full.decode() if full else symbol)
    return re.sub(r"\(\w+\)(?=\d)", "", name).split("(")[0][:96]
