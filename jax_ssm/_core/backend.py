"""Decides whether the kernels or XLA serve a call."""

import warnings

import jax

from jax_ssm._core import extension
from jax_ssm._core.call import Call, Implementation

Version = tuple[int, int]  # of CUDA: major and minor

_OLDEST_CARD = 80  # compute capabilities, written as in sm_80
_HOPPER = 90  # the one architecture whose code comes without PTX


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
    build = extension.KERNELS.architectures(), extension.KERNELS.compiler_version()
    reasons = (_card_obstacle(card, *build, extension.KERNELS.driver_version()) for card in gpus())
    return next(filter(None, reasons), None)


def _card_obstacle(card: jax.Device, architectures: list[int], compiler: Version, driver: Version) -> str | None:
    """Why the driver cannot load the kernels on this card, or None.

    Machine code runs on the later cards of its own generation, under any driver of the compiler's major version. For
    other cards the driver compiles the kernels' PTX, and it refuses PTX from a newer compiler, even by a minor version.
    """
    capability = round(10 * float(card.compute_capability))
    named = f"{card.device_kind} has compute capability {card.compute_capability}"
    if capability < _OLDEST_CARD:
        return f"{named}, below {_OLDEST_CARD / 10}"
    if driver[0] < compiler[0]:
        return (
            f"the NVIDIA driver supports CUDA {driver[0]} and the kernels need CUDA {compiler[0]} (update the driver)"
        )
    if any(built // 10 == capability // 10 and built <= capability for built in architectures):
        return None
    rebuild = f"reinstall jax_ssm with JAX_SSM_ARCHITECTURES={capability}"
    if architectures == [_HOPPER]:
        return f"{named}, and the kernels were compiled for Hopper alone ({rebuild})"
    if driver < compiler:
        return (
            f"{named}, for which the kernels hold only PTX from CUDA {dotted(compiler)}, and the NVIDIA driver loads "
            f"PTX only up to CUDA {dotted(driver)} (update the driver, or {rebuild})"
        )
    return None


def dotted(version: Version) -> str:
    return "{}.{}".format(*version)


def gpus() -> list[jax.Device]:
    """This process's NVIDIA devices."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _refusal(name: str, reason: str) -> str:
    return f'{name}: implementation="cuda" cannot serve this call, because {reason}. Use implementation=None or "xla".'
