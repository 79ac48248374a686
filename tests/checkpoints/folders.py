"""Makes, edits and reads checkpoints' folders."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import jax
from safetensors.numpy import load_file, save_file

from jax_ssm import models
from jax_ssm.models._checkpoint import save as _save
from tests.support.accuracy import assert_close

EMBEDDING, OUT = "backbone.embeddings.weight", "backbone.layers.1.mixer.out_proj.weight"
INDEX = "model.safetensors.index.json"


def save(model, folder, sharded=False):
    """In one file, or in about two."""
    size = sum(x.nbytes for x in jax.tree.leaves(model))
    with mock.patch.object(_save, "_SHARD_BYTES", int(0.7 * size) if sharded else size):
        models.save(model, folder)


def with_files(model, files):
    """The model, as loaded from a folder that also had these files. The folder is gone afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        models.save(model, folder)
        write(Path(folder), files)
        return models.load(folder)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def other_files(folder):
    """The text of all but the config and the weights."""
    files = contents(folder)
    shards = json.loads(files[INDEX])["weight_map"].values() if INDEX in files else ["model.safetensors"]
    return {name: files[name].decode(errors="replace") for name in files.keys() - {"config.json", INDEX, *shards}}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_same_weights(got, want):
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 0)
