"""What `save` leaves in a folder, and what it leaves alone."""

import json
import os

import pytest

from jax_ssm import models
from tests.checkpoints.folders import INDEX, assert_same_weights, contents, other_files, save, with_files, write

TOKENIZER_A = {
    "vocab.json": "a",
    "merges.txt": "a",
    "tokenizer_config.json": "a",
    "chat_template.jinja": "a",
    "additional_chat_templates/rag.jinja": "a",
}
TOKENIZER_B = {"tokenizer.json": "b", "tokenizer_config.json": "b", "additional_chat_templates/tools.jinja": "b"}
TEMPLATE_B = {"chat_template.jinja": "b"}
TOO_LONG = json.dumps({"weight_map": {"a": "a" * 300 + ".safetensors"}})


def test_the_sources_other_files_outlive_its_folder(model, tmp_path):
    files = TOKENIZER_A | {"generation_config.json": '{"eos_token_id": 7}'}
    models.save(with_files(model, files), tmp_path)
    assert other_files(tmp_path) == files


@pytest.mark.parametrize(
    ("brought", "want"),
    [
        ({}, TOKENIZER_A),
        (TOKENIZER_B, TOKENIZER_B),
        (TEMPLATE_B, {"vocab.json": "a", "merges.txt": "a", "tokenizer_config.json": "a"} | TEMPLATE_B),
    ],
)
def test_saving_over_another_model(model, folder, brought, want):
    write(folder, TOKENIZER_A | {"generation_config.json": '{"eos_token_id": 7}'})
    models.save(with_files(model, brought), folder)
    assert other_files(folder) == want


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_shards_that_the_old_index_names_are_removed(model, tmp_path, sharded):
    names = ["model-best.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin", "notes.txt"]
    mine = dict.fromkeys([*names, "additional_chat_templates/README", "step-5/model.safetensors"], "mine")
    shards = {"a": "weights-a.safetensors", "b": "./parts/b.safetensors", "c": "gone.safetensors", "d": "notes.txt"}
    old = {"weights-a.safetensors": "", "parts/b.safetensors": "", INDEX: json.dumps({"weight_map": shards})}
    write(tmp_path, mine | old)
    save(model, tmp_path, sharded)
    assert other_files(tmp_path) == mine
    assert_same_weights(models.load(tmp_path), model)


@pytest.mark.parametrize("index", ["{", '{"weight_map": 3}', '{"weight_map": {"a": null}}', TOO_LONG], ids=range(4))
def test_saving_over_a_broken_index(model, tmp_path, index):
    write(tmp_path, {INDEX: index})
    models.save(model, tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]


def test_an_old_index_removes_nothing_outside_the_folder(model, folder, tmp_path):
    outside = tmp_path / "outside"
    write(outside, {"a.safetensors": "mine"})
    (folder / "link").symlink_to(outside)
    shards = ["../outside/a.safetensors", str(outside / "a.safetensors"), "link/a.safetensors"]
    write(folder, {INDEX: json.dumps({"weight_map": dict(enumerate(shards))})})
    models.save(model, folder)
    assert contents(outside) == {"a.safetensors": b"mine"}


@pytest.mark.parametrize(("link", "sharded"), [("symbolic", False), ("symbolic", True), ("hard", False)])
def test_links_into_a_cache_are_not_written_through(model, tmp_path, link, sharded):
    cache, folder = tmp_path / "cache", tmp_path / "links"
    save(model, cache, sharded)
    write(cache, TOKENIZER_A | {"additional_chat_templates/tools.jinja": "a"})
    folder.mkdir()
    for path in cache.iterdir():
        (os.link if link == "hard" and path.is_file() else os.symlink)(path, folder / path.name)
    before = contents(cache)
    new = models.load(folder, param_dtype="bfloat16")
    save(new, folder, sharded)
    save(with_files(model, TOKENIZER_B), folder, sharded)
    assert contents(cache) == before
    assert other_files(folder) == TOKENIZER_B


def test_the_hubs_cache_and_a_file_are_no_place_to_save(model, tmp_path):
    write(tmp_path, {"file": "mine"})
    with pytest.raises(ValueError, match="the hub cache's copy"):
        models.save(model, tmp_path / "models--lab--tiny" / "snapshots" / ("a" * 40))
    with pytest.raises(NotADirectoryError, match="is a file"):
        models.save(model, tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"]


def test_the_weights_are_as_readable_as_the_config(folder):
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
