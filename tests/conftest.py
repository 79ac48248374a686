"""Options and fixtures for the whole suite.

A test that takes `implementation` runs on "xla", on "cuda", and on "cuda" with the portable kernels forced. Asking for
"cuda" is an error wherever XLA would serve, so such a test cannot pass without the kernels.
"""

import functools
import gc
import os

import jax
import jaxlib.version
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jax_ssm._core import backend, extension
from tests import emulator

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Tracing and compiling are most of the suite's time, and running the programs is very little of it.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
_XLA_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if jaxlib.version.__version_info__ < (0, 11):  # later releases have only the slower emitters, and refuse the flag
    _XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*_XLA_FLAGS, os.environ.get("XLA_FLAGS", "")])
gc.set_threshold(100_000)

# JAX_SSM_PORTABLE is read at lowering, so JAX's caches must keep apart the programs of its two values.
_PORTABLE = jax.make_user_context(False)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, CUDA cases without a GPU")
    parser.addoption("--emulate", action="store_true", help="run CUDA cases on the CPU emulator")
    parser.addoption("--programs", type=int, default=2, help="how many random programs of each op tests/stress runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels: runs the CUDA kernels")
    config.addinivalue_line("markers", "gpu: needs a real GPU, which the emulator cannot stand in for")
    config.addinivalue_line("markers", "hopper: also runs with the portable kernels, because Hopper has its own")
    config.addinivalue_line("markers", "anywhere: runs on the default device, so the GPU suite has all its cases")
    config.addinivalue_line("markers", "few_programs: runs only every fourth of the random programs")
    if config.getoption("--emulate") and not backend.gpus() and not emulator.unavailable():
        _route_kernels_to_emulator()


def pytest_collection_finish():
    gc.freeze()  # the collector then skips all that has been imported


def pytest_sessionfinish():
    gc.freeze()  # pytest now collects garbage several times, and each pass over JAX's caches would take seconds


def _route_kernels_to_emulator():
    name_of = extension.target

    @functools.cache
    def target(handler):
        family = max((name for name in emulator.families() if handler.startswith(name)), key=len)
        jax.ffi.register_ffi_target(name_of(handler), emulator.load(family)[handler], platform="cpu")
        return name_of(handler)

    extension.target = target


def pytest_generate_tests(metafunc):
    if "program" in metafunc.fixturenames:
        stride = 4 if metafunc.definition.get_closest_marker("few_programs") else 1
        metafunc.parametrize("program", range(0, metafunc.config.getoption("--programs"), stride))
    cuda = ["cuda", "portable"] if metafunc.definition.get_closest_marker("hopper") else ["cuda"]
    cases = [pytest.param(name, marks=pytest.mark.kernels) for name in cuda]
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("implementation", ["xla", *cases], indirect=True)
    elif "cuda" in metafunc.fixturenames:
        metafunc.parametrize("cuda", cases, indirect=True)


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("large")) and not backend.gpus():
        _lack(item.config, "there is no GPU")


def _lack(config, reason):
    (pytest.fail if config.getoption("--require-gpu") else pytest.skip)(reason)


def _choose(request, monkeypatch):
    if request.param == "xla":
        yield "xla"
        return
    if backend.gpus():
        if reason := backend.platform_obstacle(True):
            _lack(request.config, reason)
    elif request.config.getoption("--require-gpu") or not request.config.getoption("--emulate"):
        _lack(request.config, "there is no GPU; --emulate runs the kernels on the CPU")
    elif reason := emulator.unavailable():
        pytest.skip(reason)
    else:
        monkeypatch.setattr(backend, "platform_obstacle", lambda for_gpu: None)
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setenv("JAX_SSM_PORTABLE", "1")
    with _PORTABLE(True):
        yield "cuda"


@pytest.fixture(scope="session", autouse=True)
def _share_compiled_programs(request, tmp_path_factory):
    """Gives the processes of a run on the CPU one cache of compiled programs, which lasts for that run."""
    if backend.gpus() or jax.config.jax_compilation_cache_dir:
        return
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if hasattr(request.config, "workerinput") else own
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


@pytest.fixture
def implementation(request, monkeypatch):
    """Each value of the argument of that name but None."""
    yield from _choose(request, monkeypatch)


@pytest.fixture
def cuda(request, monkeypatch):
    """As `implementation`, for tests of the kernels alone."""
    yield from _choose(request, monkeypatch)


@pytest.fixture
def cuda_calls(monkeypatch):
    """A function that lowers `f(*args)` for CUDA, with or without a GPU, and returns our custom calls' lines."""
    monkeypatch.setattr(backend, "platform_obstacle", lambda for_gpu: None)

    def lower(f, *args):
        text = jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        return [line for line in text.splitlines() if "custom_call @jax_ssm_" in line]

    return lower
