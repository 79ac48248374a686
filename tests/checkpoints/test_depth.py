"""The work of `load` and `save` is linear in the number of layers. Python's calls are counted in place of time."""

import cProfile
import gc

import jax
import pytest

from jax_ssm import models
from jax_ssm.nn import MeshAxes
from tests.models.families import random_model
from tests.support.meshes import cpu_mesh


def calls(function):
    gc.disable()  # or the callbacks of other tests' garbage would be counted
    try:
        with cProfile.Profile() as profile:
            function()
    finally:
        gc.enable()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(("family", "mesh_axes"), [("llama", None), ("mamba2", MeshAxes(fsdp="data"))])
def test_each_further_layer_costs_the_same(tmp_path, family, mesh_axes):
    def work(depth):
        model, folder = random_model(family, {"num_hidden_layers": depth}), tmp_path / str(depth)
        saving = calls(lambda: models.save(model, folder))
        with jax.set_mesh(mesh_axes and cpu_mesh("auto", data=2)):
            return saving, calls(lambda: models.load(folder, mesh_axes=mesh_axes))

    work(1)  # fills JAX's caches
    for two, four, six in zip(work(2), work(4), work(6), strict=True):
        assert six - four < 1.05 * (four - two)
