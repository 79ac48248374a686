"""`python -m jax_ssm`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from jax_ssm import models
from jax_ssm._command import checkpoint, main
from jax_ssm._core import backend, extension
from tests.checkpoints.folders import edit_json

CHECKPOINT = Path(__file__).parent / "stored" / "checkpoint"


@pytest.fixture(autouse=True)
def no_cache_in_this_process(monkeypatch):
    monkeypatch.setattr(checkpoint, "keep_compiled_programs", lambda: None)


def continuation(prompt, **options):
    tokenizer = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    ids = tokenizer.encode(prompt, add_special_tokens=False).ids
    (new,) = models.generate(models.load(CHECKPOINT), [ids], **options)
    return tokenizer.decode(ids + new).removeprefix(tokenizer.decode(ids))


def test_info_says_what_serves_each_op_and_why(capsys):
    main(["info"])
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["jax"] == jax.__version__
    kernels = backend.gpus() and extension.KERNELS
    assert lines["ssd"].startswith("the CUDA kernels" if kernels else "XLA, because")


def test_info_names_a_missing_build(monkeypatch, capsys):
    monkeypatch.setattr(extension, "KERNELS", None)
    monkeypatch.setattr(extension, "ABSENCE", "it was not built")
    main(["info"])
    assert "none: it was not built" in capsys.readouterr().out


def test_generate_prints_text_and_speed_and_keeps_its_programs(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"} | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "PYTHONIOENCODING": "ascii",
    }
    command = [sys.executable, "-m", "jax_ssm", "generate", CHECKPOINT, "où est Ω", "--max-new-tokens", "12"]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=True)
    assert done.stdout == continuation("<s>où est Ω", max_new_tokens=12) + "\n"
    assert not done.stdout.isascii()
    assert re.search(r"[\d.]+ tokens per second", done.stderr)
    assert list((tmp_path / "jax_ssm").iterdir())


def test_chat_uses_the_template(capsys):
    main(["generate", str(CHECKPOINT), "why?", "--chat", "--max-new-tokens", "12"])
    assert capsys.readouterr().out == continuation("<s>user: why?</s>a:", max_new_tokens=12) + "\n"


def test_beams_give_the_answer_of_generate(capsys):
    main(["generate", str(CHECKPOINT), "why?", "--num-beams", "2", "--max-new-tokens", "4"])
    assert capsys.readouterr().out == continuation("<s>why?", max_new_tokens=4, num_beams=2) + "\n"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(CHECKPOINT, tmp_path / "model"))


def failure(capsys, *words):
    with pytest.raises(SystemExit, match="1"):
        main(["generate", *map(str, words)])
    return capsys.readouterr().err


@pytest.mark.parametrize("file", ["tokenizer_config.json", "generation_config.json"])
def test_chat_stops_at_the_end_token_of_the_tokenizer_and_at_that_of_the_config(folder, capsys, file):
    whole = continuation("<s>user: why?</s>a:", max_new_tokens=12)
    end = next(character for character in whole[2:] if character not in whole[:2] + " <s>user: why?</s>a:")
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(end)
    (folder / "chat_template.jinja").write_text("<s>user: {{ messages[0].content }}</s>a:")
    edit_json(folder / file, **{"eos_token": end} if file == "tokenizer_config.json" else {"eos_token_id": token})
    main(["generate", str(folder), "why?", "--chat", "--max-new-tokens", "12"])
    length = whole.index(end) + (file == "generation_config.json")  # the tokenizer's is special, and has no text
    assert length < len(whole) - 1
    assert capsys.readouterr().out == whole[:length] + "\n"


def test_a_nan_weight_fails(folder, capsys):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].copy()
    tensors["lm_head.weight"][5, 0] = np.nan
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert "NaN or infinite logit" in failure(capsys, folder, "a")


def test_a_prompt_that_is_not_utf8_fails(capsys):
    prompt = "café".encode("cp1252").decode(errors="surrogateescape")  # as Python reads such an argument
    assert "the prompt is not UTF-8, at character 4" in failure(capsys, CHECKPOINT, prompt)


@pytest.mark.parametrize("options", [[], ["--tokenizer", "someone/tokenizer"]])
def test_the_revision_is_that_of_the_model_and_of_its_own_tokenizer(folder, tmp_path, monkeypatch, capsys, options):
    for name, revision in ("model", "v2"), ("tokenizer", "main"):
        cached = tmp_path / "hub" / f"models--someone--{name}"
        shutil.copytree(folder, cached / "snapshots" / ("a" * 40))
        (cached / "refs").mkdir()
        (cached / "refs" / revision).write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    main(["generate", "someone/model", "a", "--revision", "v2", "--max-new-tokens", "4", *options])
    assert capsys.readouterr().out == continuation("<s>a", max_new_tokens=4) + "\n"


@pytest.mark.parametrize(
    ("missing", "options", "message"),
    [
        ("tokenizer.json", [], "with --tokenizer"),
        ("tokenizer_config.json", ["--chat"], "no chat template"),
        ("model.safetensors", [], "has no weights"),
        ("generation_config.json", ["--top-p", "7"], "top_p is 7.0"),
    ],
)
def test_a_fault_is_a_message(folder, capsys, missing, options, message):
    (folder / missing).unlink()
    assert message in failure(capsys, folder, "a", *options)
