"""`CausalLM.resize_vocabulary`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm import models
from tests.models.families import VOCABULARY, random_model, random_tokens
from tests.support.accuracy import assert_close

ONE_LAYER = {"num_hidden_layers": 1}


@pytest.mark.parametrize("tied", [False, True])
def test_old_tokens_keep_their_logits_and_new_ones_get_the_mean(tied, tmp_path):
    model = random_model("mamba2", ONE_LAYER | {"tie_word_embeddings": tied})
    logits = jax.jit(lambda model: model(random_tokens(2, 4)))
    before, table = np.asarray(logits(model)), np.asarray(model.embed.embedding[...])
    model.resize_vocabulary(43)
    models.save(model, tmp_path)
    model = models.load(tmp_path)
    assert (model.config["vocab_size"], model.unembed is None) == (43, tied)
    assert_close(logits(model), np.concatenate([before, *[before.mean(-1, keepdims=True)] * 3], -1), 1e-5)
    assert_close(model.embed.embedding[...][VOCABULARY:], np.stack([table.mean(0)] * 3), 1e-5)
    model.resize_vocabulary(7)
    np.testing.assert_array_equal(model.embed.embedding[...], table[:7])


def test_the_mean_of_16_bit_rows_is_summed_in_float32():
    model = random_model("mamba2", ONE_LAYER, param_dtype=jnp.float16)
    model.embed.embedding.set_value(jnp.full((VOCABULARY, 16), 60000, jnp.float16))
    model.resize_vocabulary(41)
    np.testing.assert_array_equal(model.embed.embedding[...], np.full((41, 16), 60000, np.float16), strict=True)


def test_shrinking_removes_lost_tokens_from_both_configs(tmp_path):
    models.save(random_model("mamba2", ONE_LAYER | {"eos_token_id": 39, "bos_token_id": 1}), tmp_path)
    generation = tmp_path / "generation_config.json"
    generation.write_text(json.dumps({"eos_token_id": [30, 29], "bad_words_ids": [[1, 35], [2]], "top_k": 50}))
    model = models.load(tmp_path)
    with pytest.warns(UserWarning, match=r"removes the end tokens \[30\], which leaves \[29\]"):
        model.resize_vocabulary(30)
    models.save(model, tmp_path)
    assert json.loads(generation.read_text()) == {"eos_token_id": [29], "bad_words_ids": [[2]], "top_k": 50}
    assert [models.load(tmp_path).config[f"{name}_token_id"] for name in ("bos", "eos")] == [1, None]


@pytest.mark.parametrize(("family", "size"), [("qwen3", 45), ("olmo_hybrid", 30)])
def test_transformers_opens_the_result(family, size, tmp_path):
    torch = pytest.importorskip("torch", reason="the comparisons with transformers need PyTorch")
    model = random_model(family, {"pad_token_id": 39})
    model.resize_vocabulary(size)
    models.save(model, tmp_path)
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    theirs, report = loader.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    head = (model.unembed or model.embed).embedding[...]
    torch.testing.assert_close(theirs.lm_head.weight.data, torch.tensor(np.array(head)), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (2**40, ValueError), (41.0, TypeError)])
def test_a_bad_size_changes_nothing(size, error):
    model = random_model("mamba2", ONE_LAYER)
    with pytest.raises(error, match=f"resize_vocabulary: size is {size}"):
        model.resize_vocabulary(size)
    assert model.vocabulary == model.config["vocab_size"] == len(model.embed.embedding[...]) == VOCABULARY
