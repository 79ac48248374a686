"""Decides whether the kernels or XLA serve a call."""

import warnings

import jax

from jax_ssm._core import extension
from jax_ssm._core.call import Call, Implementation

_OLDEST_CARD = 8.0


def check_request(name: str, implementation: Implementation, obstacle: str | None) -> None:
    """Raises what can be known while tracing."""
    if implementation not in (None, "cuda", "xla"):
        raise ValueError(f'{name}: implementation is {implementation!r}. Use None, "cuda" or "xla".')
    if implementation == "cuda" and obstacle:
        raise ValueError(_refusal(name, obstacle))


def use_kernels(call: Call, for_gpu: bool) -> bool:
    """Chooses at lowering, and warns if a GPU has to do without the kernels."""
    if call.implementation == "xla" or (call.implementation is None and not for_gpu):
        return False
    reason = call.obstacle or platform_obstacle(for_gpu)
    if reason and call.implementation == "cuda":
        raise RuntimeError(_refusal(call.op.name, reason))
    if reason:
        warnings.warn(
            f"{call.op.name}: the slower XLA implementation serves this call, because {reason}. "
            'Pass implementation="xla" to choose it without a warning.',
            RuntimeWarning,
            stacklevel=1,
        )
    return reason is None


def platform_obstacle(for_gpu: bool) -> str | None:
    """Why no kernel can run here, or None. Lowering for CUDA with no GPU in sight assumes a capable one."""
    if not for_gpu:
        return "the program is not compiled for an NVIDIA GPU (that needs one, and the package jax[cuda13])"
    if extension.KERNELS is None:
        return extension.ABSENCE
    cards = gpus()
    for card in cards:
        if float(card.compute_capability) < _OLDEST_CARD:
            return f"{card.device_kind} has compute capability {card.compute_capability}, below {_OLDEST_CARD}"
    needed, driver = extension.KERNELS.runtime_version() // 1000, extension.KERNELS.driver_version() // 1000
    if cards and driver < needed:
        return f"the NVIDIA driver supports CUDA {driver} and the kernels need CUDA {needed} (update the driver)"
    return None


def gpus() -> list[jax.Device]:
    """This process's NVIDIA devices."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _refusal(name: str, reason: str) -> str:
    return f'{name}: implementation="cuda" cannot serve this call, because {reason}. Use implementation=None or "xla".'
