from typing import NamedTuple

import jax
import pytest

from jax_ssm._core.call import Call
from tests.support.recurrent import subjects

SUBJECTS = subjects()


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]


@pytest.fixture(autouse=True)
def _on_cpu(request):
    """Meshes here are of CPU devices, so all else is computed there too, unless the test runs the kernels."""
    with jax.default_device(None if request.node.get_closest_marker("kernels") else jax.devices("cpu")[0]):
        yield


class Served(NamedTuple):
    op: str
    backward: bool
    results: set
    shapes: dict  # of the operands


@pytest.fixture
def served(monkeypatch):
    """Lists the calls that reach an implementation. On a GPU the kernels would get just these."""
    calls, on_xla = [], Call.on_xla

    def record(call, wanted, operands):
        shapes = {name: x.shape for name, x in operands.items()}
        calls.append(Served(call.op.name, bool(call.derivatives), set(wanted), shapes))
        return on_xla(call, wanted, operands)

    monkeypatch.setattr(Call, "on_xla", record)
    return calls
