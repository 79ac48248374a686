import jax
import pytest

from jax_ssm._core import backend
from tests.core import toy


@pytest.fixture(autouse=True)
def _on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def launches(monkeypatch):
    """Lets the toy kernels run on the CPU, and lists their calls."""
    monkeypatch.setattr(backend, "platform_obstacle", lambda for_gpu: None)
    toy.launches.clear()
    return toy.launches
