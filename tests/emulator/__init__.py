"""Runs the CUDA kernels, unchanged, on the CPU. README.md in this folder says what it catches and how to extend it."""

import ctypes
import functools
import itertools
import platform
import shutil
import sys

import jax

from . import build


def unavailable():
    """Why the emulator cannot run on this machine, or None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the emulator's fibers are written for Linux on x86-64"
    if not shutil.which("g++"):
        return "the emulator needs g++ 12 or later"
    if not build.cuda_headers():
        return "the emulator needs CUDA's headers: pip install nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl"
    return None


def families():
    """The names of the folders in ffi/ that have kernels of their own."""
    return sorted(path.name for path in build.FFI.iterdir() if any(path.glob("*.c[cu]")) and path.name != "common")


@functools.cache
def load(family=None):
    """Builds one family, or else all, and returns its handlers by name, to be registered for the platform "cpu"."""
    if family is None:
        return {name: handler for each in families() for name, handler in load(each).items()}
    if family not in families():
        raise ValueError(f"there is no kernel family {family!r}; choose from {families()}")
    return load_folder(build.FFI / family)


def load_folder(folder):
    """As `load`, for any folder of kernels in the checkout."""
    if reason := unavailable():
        raise RuntimeError(reason)
    library = ctypes.CDLL(str(build.library(folder)))
    library.handler_name.argtypes = library.handler_entry.argtypes = [ctypes.c_size_t]
    library.handler_name.restype = ctypes.c_char_p
    library.handler_entry.restype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    names = itertools.takewhile(bool, map(library.handler_name, itertools.count()))
    return {name.decode(): jax.ffi.pycapsule(library.handler_entry(i)) for i, name in enumerate(names)}
