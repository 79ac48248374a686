"""`python -m jax_ssm info`."""

import collections
import importlib.metadata
import platform

import jax

from jax_ssm._core import backend, extension

_OPS = (
    "causal_conv1d",
    "ssd",
    "selective_scan",
    "gated_delta_rule",
    "attention",
    "decode_attention",
    "softmax",
    "grouped_matmul",
    "nn.Experts",
    "nn.Mamba3",
)


def report() -> str:
    devices = jax.local_devices()
    on_gpu = devices[0] in backend.gpus()
    obstacle = backend.platform_obstacle(on_gpu)
    lines = {
        **{package: _version(package) for package in ("jax_ssm", "jax", "jaxlib", "flax")},
        "python": platform.python_version(),
        "devices": ", ".join(f"{n} x {kind}" for kind, n in collections.Counter(map(_kind, devices)).items()),
        "kernels": _kernels(),
        **dict.fromkeys(_OPS, f"XLA, because {obstacle}" if obstacle else "the CUDA kernels"),
        "scale_shift": "XLA, which fuses it into its neighbours",
        "linear_cross_entropy": "XLA, in blocks of rows",
    }
    return "\n".join(f"{name:22}{value}" for name, value in lines.items())


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _kind(device: jax.Device) -> str:
    capability = f" (compute capability {device.compute_capability})" if device in backend.gpus() else ""
    return device.device_kind + capability


def _kernels() -> str:
    if extension.KERNELS is None:
        return f"none: {extension.ABSENCE}"
    cards = ", ".join(f"sm_{architecture}" for architecture in extension.KERNELS.architectures())
    driver = extension.KERNELS.driver_version()
    return (
        f"built for {cards} with CUDA {backend.dotted(extension.KERNELS.compiler_version())}; "
        + (f"the driver supports CUDA {backend.dotted(driver)}" if any(driver) else "there is no NVIDIA driver")
        + ("; JAX_SSM_PORTABLE rules out Hopper's own" if extension.portable_only() else "")
    )
