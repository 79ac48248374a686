"""Wherever a save stops, the folder holds the old checkpoint or the new one, and the next save tidies it."""

import contextlib
import errno
import io
import itertools
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import pytest

from jax_ssm import models
from jax_ssm.models._checkpoint import save as _save
from tests.checkpoints.folders import assert_same_weights, contents, other_files, save, with_files, write
from tests.models.families import random_model

OLD = {
    "generation_config.json": '{"eos_token_id": 7}',
    "tokenizer.json": "old",
    "merges.txt": "old",
    "additional_chat_templates/rag.jinja": "old",
}
NEW = {"tokenizer.json": "new", "additional_chat_templates/tools.jinja": "new"}
KEPT = {name: text for name, text in OLD.items() if name != "generation_config.json"}
MINE = {"notes.txt": "mine", "model-best.safetensors": "mine"}


@pytest.fixture(scope="module")
def old():
    return with_files(random_model("mamba", {"num_hidden_layers": 1}), OLD)


@pytest.fixture(scope="module")
def bare():
    """Its shapes are those of `old`, so no check of `load` would notice a mixture."""
    return jax.tree.map(lambda x: -x, random_model("mamba", {"num_hidden_layers": 1, "layer_norm_epsilon": 0.5}))


@pytest.fixture(scope="module")
def new(bare):
    return with_files(bare, NEW)


@contextlib.contextmanager
def at_each_step(hook):
    """Calls `hook` before and after everything that changes the disk. After `open`, a new file is still empty."""
    busy = False

    def call_hook():
        nonlocal busy
        if not busy:
            busy = True
            try:
                hook()
            finally:
                busy = False

    def wrap(function):
        def step(*arguments, **options):
            call_hook()
            result = function(*arguments, **options)
            try:
                call_hook()
            except BaseException:
                getattr(result, "close", lambda: None)()
                raise
            return result

        return step

    steps = [(os, name) for name in ("mkdir", "rmdir", "unlink", "rename", "replace", "chmod", "fsync")]
    with contextlib.ExitStack() as stack:
        for owner, name in [*steps, (io, "open"), (_save, "save_file")]:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


def states_during(action, folder):
    """A copy of each state that `action` takes the folder through. A kill would leave one of them."""
    seen, copies = [], []

    def copy():
        if (state := contents(folder)) not in seen:
            seen.append(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}.{len(seen)}")))

    with at_each_step(copy):
        action()
    return copies


def outcome(folder, candidates):
    """Which of the `(model, files)` the folder holds. All its parts must belong to that one."""
    loaded = models.load(folder)
    epsilons = [model.config["layer_norm_epsilon"] for model, _ in candidates]
    model, files = candidates[index := epsilons.index(loaded.config["layer_norm_epsilon"])]
    assert_same_weights(loaded, model)
    assert {name: data.decode() for name, data in loaded.source.files} == files
    if (folder / "config.json").exists():  # then other libraries open it too
        assert {name: text for name, text in other_files(folder).items() if name[0] != "."} == files | MINE
    return index


def assert_tidy(folder, files):
    assert other_files(folder) == files | MINE
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    ("was_sharded", "sharded", "brings_tokenizer"),
    [(False, False, True), (False, True, False), (True, False, False), (True, True, True)],
)
def test_a_kill_at_any_step(old, bare, new, tmp_path, was_sharded, sharded, brings_tokenizer):
    folder = tmp_path / "model"
    save(old, folder, was_sharded)
    write(folder, MINE)
    model, files = (new, NEW) if brings_tokenizer else (bare, KEPT)
    outcomes = []
    for state in states_during(lambda: save(model, folder, sharded), folder):
        outcomes.append(outcome(state, [(old, OLD), (model, files)]))
        save(model, state)
        assert_tidy(state, files)
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 3
    assert_tidy(folder, files)


def test_a_kill_of_the_save_that_follows_a_kill(old, new, tmp_path):
    folder = tmp_path / "model"
    save(old, folder, sharded=True)
    write(folder, MINE)
    states = states_during(lambda: save(new, folder), folder)
    killed = next(state for state in states if not (state / "config.json").exists())
    outcomes = [outcome(state, [(new, NEW), (old, OLD)]) for state in states_during(lambda: save(old, killed), killed)]
    assert outcomes == sorted(outcomes)
    assert_tidy(killed, OLD)


def test_an_error_at_any_step_leaves_an_ordinary_folder(old, new, tmp_path):
    first = tmp_path / "first"
    save(old, first, sharded=True)
    write(first, MINE)
    seen = []

    def fail_at_a_new_state():
        state = {re.sub("[0-9a-f]{8}", "", name): len(data) for name, data in contents(folder).items()}
        if not failed and state not in seen:
            seen.append(state)
            failed.append(True)
            raise OSError(errno.ENOSPC, "No space left on device")

    for attempt in itertools.count():
        folder, failed = shutil.copytree(first, tmp_path / str(attempt)), []
        with at_each_step(fail_at_a_new_state), contextlib.suppress(OSError):
            save(new, folder)
        assert (folder / "config.json").exists()
        outcome(folder, [(old, OLD), (new, NEW)])
        if not failed:
            break
    assert attempt > 10


def test_loads_and_saves_at_the_same_time(old, new, tmp_path):
    models.save(old, tmp_path)
    write(tmp_path, MINE)

    def save_and_load(model):
        models.save(model, tmp_path)
        return models.load(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        for loaded in pool.map(save_and_load, [old, new] * 4):
            want = old if loaded.source.files == old.source.files else new
            assert loaded.config == want.config
            assert_same_weights(loaded, want)
    assert_tidy(tmp_path, (OLD, NEW)[outcome(tmp_path, [(old, OLD), (new, NEW)])])
