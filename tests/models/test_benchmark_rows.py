"""The rows of whole layers and models, on tiny shapes."""

import dataclasses
import functools

import jax

from benchmarks import layer, model
from benchmarks.harness.results import Results
from benchmarks.harness.sweep import time_all
from tests.models.families import CONFIGS


def on_xla(row):
    return dataclasses.replace(row, calls={"xla": functools.partial(row.calls["cuda"], implementation="xla")})


def test_decoding_is_recorded_in_tokens_per_second(tmp_path):
    _, row = map(on_xla, model.model_rows("tiny", CONFIGS["llama"], 1, 2, 4))
    assert time_all([(row, "xla")], tmp_path, 1) == 0
    figures = Results.read(tmp_path).rows["model/tiny,2,1/decode"]["times"]["xla"]
    assert figures["tokens_per_second"] == round(2e6 / figures["us"])


def test_decoding_keeps_a_narrow_state():
    _, row = model.model_rows("tiny", CONFIGS["mamba2"], 1, 2, 4, "bfloat16")
    _, (_, state) = jax.eval_shape(row.calls["cuda"], **jax.eval_shape(row.inputs))
    assert row.name == "model/tiny,2,1,bfloat16/decode"
    assert {layer.mamba.ssm.dtype.name for layer in state.layers} == {"bfloat16"}


def test_the_floor_of_a_token_counts_one_table_of_the_vocabulary():
    configs = (CONFIGS["qwen3_5_text"] | {"tie_word_embeddings": tied} for tied in (True, False))
    tied, untied = (model.model_rows("tiny", each, 1, 1, 4)[1].fewest_bytes("cuda") for each in configs)
    assert untied == tied + 2 * 16  # the embedding's one row


def test_prefill_and_the_layer_give_their_shapes():
    rows = model.model_rows("tiny", CONFIGS["bamba"], 1, 2, 4)[0], layer.layer_rows(2, 20, 32)[0]
    prefill, forward = (jax.eval_shape(row.calls["cuda"], **jax.eval_shape(row.inputs)) for row in rows)
    assert (prefill[0].shape, forward.shape) == ((2, 40), (2, 20, 32))
