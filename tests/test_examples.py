"""Runs the examples that need one process."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ssm import _command, models
from jax_ssm._command import checkpoint
from jax_ssm._core import backend
from jax_ssm._core.checks import Arguments

ROOT = Path(__file__).parents[1]
CHECKPOINT = ROOT / "tests" / "stored" / "checkpoint"

pytestmark = pytest.mark.anywhere


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("layer", ["mamba2", pytest.param("mamba", marks=pytest.mark.gpu)])
@jax.numpy_dtype_promotion("standard")  # Optax's Adam does not run under "strict"
def test_train_on_a_text_from_windows(run, tmp_path, layer):
    line = "Съешь же ещё этих булок, 世界.\n"
    (tmp_path / "text.txt").write_text(line * 40, "utf-8-sig", newline="\r\n")
    sys.stdout.reconfigure(encoding="cp1252")
    out = run("train.py", "--text", tmp_path / "text.txt", "--layer", layer, "--steps", 20)
    assert f"on {len(line.encode()) * 40 - 129:,} bytes, with {'the CUDA kernels' if backend.gpus() else 'XLA'}" in out
    loss, entropy = map(float, re.search(r"loss: ([\d.]+) nats.*entropy is (\d\.\d+)", out).groups())
    assert loss < entropy / 2
    assert "этих" in out.split("\n\n", 1)[1][40:]  # past the prompt


@pytest.mark.parametrize(
    ("data", "message"), [("é".encode("cp1252") * 999, "is not UTF-8"), (b"", "has 0 bytes")], ids=["cp1252", "empty"]
)
def test_train_names_a_bad_text(run, capsys, tmp_path, data, message):
    (tmp_path / "text.txt").write_bytes(data)
    with pytest.raises(SystemExit):
        run("train.py", "--text", tmp_path / "text.txt")
    assert message in capsys.readouterr().err


@jax.numpy_dtype_promotion("standard")  # Optax's Adam does not run under "strict"
def test_finetune_and_then_generate(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("abcdefgh")
    options = "--steps", 40, "--batch", 2, "--length", 32, "--learning-rate", 0.03
    out = run("finetune.py", CHECKPOINT, tmp_path / "tuned", "--text", tmp_path / "text.txt", *options)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", out)]
    assert losses[-1] < losses[0] / 10
    assert {x.dtype.name for x in jax.tree.leaves(models.load(tmp_path / "tuned"))} == {"float32"}

    monkeypatch.setattr(checkpoint, "keep_compiled_programs", lambda: None)
    _command.main(["generate", str(tmp_path / "tuned"), "abc"])
    assert capsys.readouterr().out == "defgh\n"


@jax.numpy_dtype_promotion("standard")
def test_finetune_keeps_the_checkpoint_if_its_last_update_diverges(run, tmp_path):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "model")
    (tmp_path / "text.txt").write_text("abcdefgh")
    options = "--steps", 1, "--batch", 2, "--length", 32, "--learning-rate", 1e38
    with pytest.raises(SystemExit, match="nothing was saved"):
        run("finetune.py", folder, folder, "--text", tmp_path / "text.txt", *options)
    assert (folder / "model.safetensors").read_bytes() == (CHECKPOINT / "model.safetensors").read_bytes()


@jax.numpy_dtype_promotion("standard")
def test_finetune_adapters_on_chats_with_a_new_token(run, tmp_path, monkeypatch, capsys):
    tokenizer = checkpoint.open_tokenizer(Arguments("test"), str(CHECKPOINT), None)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content + ('<turn>', eos_token)[loop.index0 % 2] }}{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in (("a", "yes"), ("b", "no"))
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    files = "--chat", tmp_path / "chats.jsonl", "--tokenizer", tmp_path / "tokenizer"
    options = "--steps", 60, "--batch", 1, "--length", 32, "--learning-rate", 0.02, "--lora"
    assert "the assistant's 9 of 15 tokens" in run("finetune.py", CHECKPOINT, tmp_path / "tuned", *files, *options)

    before, after = models.load(CHECKPOINT), models.load(tmp_path / "tuned")
    assert after.vocabulary == 41
    np.testing.assert_array_equal(after.norm.scale[...], before.norm.scale[...])
    monkeypatch.setattr(checkpoint, "keep_compiled_programs", lambda: None)
    for question, answer in chats:
        _command.main(["generate", str(tmp_path / "tuned"), question["content"], "--chat"])
        assert capsys.readouterr().out.strip() == answer["content"]


def test_finetune_names_a_bad_text(run, capsys, tmp_path):
    (tmp_path / "text.txt").write_text("é", "cp1252")
    with pytest.raises(SystemExit):
        run("finetune.py", CHECKPOINT, tmp_path / "tuned", "--text", tmp_path / "text.txt")
    assert "text.txt is not UTF-8" in capsys.readouterr().err


def test_finetune_refuses_its_output_before_it_trains(run, capsys, tmp_path):
    (tmp_path / "tuned").touch()
    with pytest.raises(SystemExit):
        run("finetune.py", CHECKPOINT, tmp_path / "tuned")
    out, error = capsys.readouterr()
    assert "is a file" in error
    assert "step 0" not in out


def test_serve(run):
    out = run("serve.py", CHECKPOINT)
    assert "Each request got the tokens that it gets without drafts." in out
    assert re.search(r"[1-9]\d* accepted, [1-9]\d* rolled back", out)
