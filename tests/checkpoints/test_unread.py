"""Checkpoints that hold more than a language model: `load` leaves the rest unread, and `save` never loses it."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_ssm import models
from tests.checkpoints.folders import INDEX, assert_same_weights, contents, edit_json, edit_tensors, write
from tests.models.families import CONFIGS, random_model

# Neither the size nor the dtype of these may count.
UNREAD = {
    "model.visual.pos_embed.weight": np.ones((100, 100), np.float16),
    "mtp.layers.7.mlp.up_proj.weight": np.ones((2, 2), np.int8),
}
CONFIG = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": CONFIGS["qwen3_5_text"] | {"eos_token_id": 7},
    "vision_config": {"depth": 1},
}


@pytest.fixture(scope="module")
def qwen():
    return random_model("qwen3_5_text")


@pytest.fixture(scope="module")
def text_only(qwen, tmp_path_factory):
    models.save(qwen, path := tmp_path_factory.mktemp("text"))
    return path


@pytest.fixture(params=["one file", "shards"])
def multimodal(text_only, tmp_path, request):
    tensors = load_file(text_only / "model.safetensors")
    text = {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}
    write(folder := tmp_path / "multimodal", {"config.json": json.dumps(CONFIG)})
    if request.param == "one file":
        save_file(text | UNREAD, folder / "model.safetensors")
    else:
        save_file(text, folder / "text.safetensors")
        save_file(UNREAD, folder / "rest.safetensors")
        files = dict.fromkeys(text, "text.safetensors") | dict.fromkeys(UNREAD, "rest.safetensors")
        write(folder, {INDEX: json.dumps({"weight_map": files})})
    return folder


def test_the_language_model_is_loaded_and_saved_alone(qwen, text_only, multimodal, tmp_path):
    (multimodal / "rest.safetensors").unlink(missing_ok=True)  # a shard that is not read need not be there
    loaded = models.load(multimodal)
    assert_same_weights(loaded, qwen)
    assert loaded.config == CONFIG["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    shutil.copytree(text_only, tmp_path / "text")
    models.save(loaded, tmp_path / "text")
    assert contents(tmp_path / "text")["model.safetensors"] == contents(text_only)["model.safetensors"]


def test_the_top_of_a_config_overrules_its_text_config():
    config = CONFIG | {"eos_token_id": 9, "tie_word_embeddings": True}
    built = nnx.eval_shape(lambda: models.CausalLM(config, rngs=nnx.Rngs(0)))
    assert (built.config["model_type"], built.config["eos_token_id"], built.unembed) == ("qwen3_5_text", 9, None)


@pytest.mark.parametrize("case", ["its own family", "another family", "a broken config"])
def test_save_does_not_replace_unread_tensors(qwen, model, multimodal, case):
    if case == "a broken config":
        write(multimodal, {"config.json": "{"})
    before = contents(multimodal), multimodal.stat().st_mtime_ns
    with pytest.raises(ValueError, match=r"save: .* leaves unread, such as model\.visual\..* Save to another folder"):
        models.save(model if case == "another family" else qwen, multimodal)
    assert (contents(multimodal), multimodal.stat().st_mtime_ns) == before


@pytest.mark.parametrize("multimodal", ["shards"], indirect=True)
def test_nor_those_of_a_checkpoint_that_lacks_a_shard(qwen, multimodal):
    (multimodal / "text.safetensors").unlink()
    with pytest.raises(ValueError, match="leaves unread"):
        models.save(qwen, multimodal)


@pytest.mark.parametrize("multimodal", ["one file"], indirect=True)
def test_the_language_model_is_still_checked(multimodal):
    edit_tensors(multimodal, lambda x: x.update({"model.audio.weight": np.ones(1, np.float32)}))
    with pytest.raises(ValueError, match=r"has model\.audio\.weight, which"):
        models.load(multimodal)
    edit_json(multimodal / "config.json", text_config=CONFIG["text_config"] | {"num_hidden_layers": 3})
    with pytest.raises(ValueError, match="3 layers, but the checkpoint holds 2"):
        models.load(multimodal)
    save_file(UNREAD, multimodal / "model.safetensors")
    with pytest.raises(ValueError, match="no tensor of the language model"):
        models.load(multimodal)
