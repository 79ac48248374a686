"""Weights in `pytorch_model.bin`."""

import json
import os
import sys

import jax.numpy as jnp
import pytest
from safetensors.numpy import load_file

from jax_ssm import models
from tests.checkpoints.folders import EMBEDDING, assert_same_weights, write


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="pickled weights need PyTorch")


@pytest.fixture
def tensors(torch, folder):
    """Taken out of `folder`."""
    arrays = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return {name: torch.tensor(array) for name, array in arrays.items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_one_file_with_a_tied_head_and_parameters(torch, model, folder, tensors, zipped):
    tensors[EMBEDDING] = tensors["lm_head.weight"] = torch.nn.Parameter(tensors[EMBEDDING].T.contiguous().T)
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    loaded = models.load(folder)
    os.truncate(folder / "pytorch_model.bin", 0)  # the model does not lean on the file
    assert_same_weights(loaded, model)


def test_shards_in_bfloat16(torch, model, folder, tensors):
    weight_map = {name: f"part{i % 2}.bin" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        torch.save({name: x.bfloat16() for name, x in tensors.items() if weight_map[name] == file}, folder / file)
    write(folder, {"pytorch_model.bin.index.json": json.dumps({"weight_map": weight_map})})
    assert_same_weights(models.load(folder).embed, [model.embed.embedding[...].astype(jnp.bfloat16)])


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code(torch, folder, tensors):
    torch.save(tensors | {"extra": MakesFolder(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds objects besides tensors"):
        models.load(folder)
    assert not (folder / "ran").exists()


def test_other_contents_and_damage_are_named(torch, folder, tensors):
    file = folder / "pytorch_model.bin"
    for held, message in ({"model": tensors}, "'model' in .* is a dict"), ([1], "holds a list"):
        torch.save(held, file)
        with pytest.raises(ValueError, match=message):
            models.load(folder)
    torch.save(tensors, file)
    for size in 1000, 0:
        os.truncate(file, size)
        with pytest.raises(ValueError, match="not a whole PyTorch file"):
            models.load(folder)


def test_without_pytorch(folder, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"pytorch_model\.bin, and reading that needs PyTorch"):
        models.load(folder)


def test_a_pytorch_that_would_run_code_is_refused(torch, folder, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(ImportError, match=r"torch>=2\.6"):
        models.load(folder)
