"""The rows of whole layers and models, on tiny shapes."""

import dataclasses
import functools

import jax
import pytest

from benchmarks import experts, layer, loss, model, report, serving, train
from benchmarks.harness.kernel_times import by_kind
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
    _, state = jax.eval_shape(row.calls["cuda"], **jax.eval_shape(row.inputs))
    assert row.name == "model/tiny,2,1,bfloat16/decode"
    assert {layer.mamba.ssm.dtype.name for layer in state.layers} == {"bfloat16"}


def test_the_floor_of_a_token_counts_one_table_of_the_vocabulary():
    configs = (CONFIGS["qwen3_5_text"] | {"tie_word_embeddings": tied} for tied in (True, False))
    tied, untied = (model.model_rows("tiny", each, 1, 1, 4)[1].fewest_bytes("cuda") for each in configs)
    assert untied == tied + 2 * 16  # the embedding's one row


def test_the_floor_of_a_token_counts_only_its_experts():
    config = CONFIGS["qwen3_5_moe_text"]
    one, two = (model.model_rows("tiny", config | {"num_experts_per_tok": k}, 1, 1, 4)[1] for k in (1, 2))
    expert = 2 * 3 * config["hidden_size"] * config["moe_intermediate_size"]
    assert two.fewest_bytes("cuda") - one.fewest_bytes("cuda") == config["num_hidden_layers"] * expert


def test_the_products_of_experts_have_the_layers_operations():
    shape = (4, 16, 8, 2, 8)
    [layer_row, _], [products, _], step = (
        experts.layer_rows(shape),
        experts.product_rows(shape),
        experts.step_row(shape),
    )
    inputs = jax.eval_shape(products.inputs)
    assert layer_row.operations == sum(2 * x.size * w.shape[-1] for x, w in inputs["grouped"] + inputs["dense"])
    for row in layer_row, products, step:
        assert jax.tree.leaves(jax.eval_shape(row.calls["cuda"], **jax.eval_shape(row.inputs)))


def test_the_engine_is_recorded_with_its_latencies(tmp_path, monkeypatch):
    monkeypatch.setitem(model.CONFIGS, "tiny", CONFIGS["llama"] | {"num_hidden_layers": 1})
    monkeypatch.setitem(model.MATRICES, "tiny", 1)
    monkeypatch.setattr("benchmarks.harness.results.RECORDED", tmp_path)
    common = ["--model", "tiny", "--out", str(tmp_path), "--input", "5"]
    sizes = ["--requests", "3", "--max-requests", "1", "--max-length", "32", "--step-tokens", "16"]
    serving.main(["many", *common, *sizes, "--output", "4", "--kernels"])
    serving.main(["uneven", *common, *sizes, "--long", "20"])
    serving.main(["token", *common, "--requests", "3", "--output", "8"])
    results = Results.read(tmp_path)
    figures = results.rows["serving/tiny,3,5,4/engine"]["times"]["cuda"]
    assert figures["tokens_per_second"] == pytest.approx(27e6 / figures["us"], abs=1)
    assert len(results.rows) == len(figures["latencies_ms"]) == 4
    assert "between tokens, 99th percentile" in report.tables(results)


def test_prefill_and_the_layer_give_their_shapes():
    rows = model.model_rows("tiny", CONFIGS["bamba"], 1, 2, 4)[0], layer.layer_rows(2, 20, 32)[0]
    prefill, forward = (jax.eval_shape(row.calls["cuda"], **jax.eval_shape(row.inputs)) for row in rows)
    assert (prefill[0].shape, forward.shape) == ((2, 40), (2, 20, 32))


def test_a_training_step_is_recorded_with_its_compile_time(tmp_path):
    row = on_xla(train.train_row("tiny", CONFIGS["llama"] | {"num_hidden_layers": 1}, 1, 2, 4, ("mlp",)))
    jax.config.update("jax_numpy_dtype_promotion", "standard")  # for Adam, on the thread that compiles too
    try:
        assert time_all([(row, "xla")], tmp_path, 1) == 0
    finally:
        jax.config.update("jax_numpy_dtype_promotion", "strict")
    assert Results.read(tmp_path).rows["train/tiny,2,4,mlp/training"]["times"]["xla"]["compile_s"] > 0


def test_kernels_by_kind():
    times = {
        "nvjet_sm90_tst": 3.0,
        "gemm_fusion_dot_1": 2.0,
        "loop_add_fusion": 4.0,
        "ssd_decays<float>": 1.0,
        "x": 0.5,
    }
    assert by_kind(times) == {"matrix products": 5, "XLA's fusions": 4, "SSD": 1, "other": 0.5}


def test_both_losses_of_the_benchmark_agree():
    row = loss.loss_rows(8, 16, 32)[0]
    inputs = row.inputs()
    with jax.numpy_dtype_promotion("standard"):
        ours, plain = (jax.jit(call)(**inputs) for call in row.calls.values())
    assert float(ours) == pytest.approx(float(plain), 1e-5)
