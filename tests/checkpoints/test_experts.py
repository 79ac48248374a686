"""Checkpoints with experts: their two forms, their faults, and the memory that they take."""

import json
import tracemalloc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_ssm import models
from jax_ssm.models._checkpoint import placing
from jax_ssm.models._checkpoint import save as _save
from jax_ssm.nn import MeshAxes
from tests.checkpoints.folders import assert_same_weights, edit_json, edit_tensors
from tests.models.families import CONFIGS, random_model
from tests.support.meshes import cpu_mesh

MLP = "model.layers.1.feed_forward"
GATE = f"{MLP}.experts.3.w1.weight"
AXES = MeshAxes(fsdp="data", tensor="model")


@pytest.fixture(scope="module")
def model():
    return random_model("lfm2_moe")


def stack(tensors):
    for whole, names in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
        experts = [
            np.concatenate([tensors.pop(f"{MLP}.experts.{i}.{name}.weight") for name in names]) for i in range(5)
        ]
        tensors[f"{MLP}.experts.{whole}"] = np.stack(experts)


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("qwen3_5_moe_text", "model.layers.1.mlp.experts.gate_up_proj", (5, 24, 16)),
        ("lfm2_moe", GATE, (12, 16)),
        ("jamba with experts", "model.layers.0.feed_forward.experts.4.gate_proj.weight", (24, 16)),
        ("qwen3_next", "model.layers.1.mlp.experts.4.up_proj.weight", (12, 16)),
        ("granitemoehybrid with experts", "model.layers.1.block_sparse_moe.output_linear.weight", (5, 16, 24)),
        ("nemotron_h with latent experts", "backbone.layers.1.mixer.experts.11.down_proj.weight", (8, 12)),
    ],
)
def test_save_writes_the_form_that_is_published(family, name, shape, tmp_path):
    models.save(built := random_model(family), tmp_path)
    assert load_file(tmp_path / "model.safetensors")[name].shape == shape
    edit_tensors(tmp_path, lambda x: x.update({"mtp.layers.0.mlp.experts.0.up_proj.weight": np.ones(2, np.int8)}))
    assert_same_weights(models.load(tmp_path), built)


@pytest.mark.anywhere
def test_stacks_in_place_of_matrices(model, folder):
    edit_tensors(folder, stack)
    assert_same_weights(models.load(folder), model)


def test_a_mesh_without_mesh_axes(model, folder):
    with jax.set_mesh(cpu_mesh("explicit", data=2)):
        assert_same_weights(models.load(folder), model)


def test_nemotrons_router_stays_in_float32(tmp_path):
    models.save(built := random_model("nemotron_h with experts"), tmp_path)
    narrow = models.load(tmp_path, param_dtype="bfloat16").layers[0].mlp
    assert narrow.routed.in_kernel.dtype == "bfloat16"
    assert_same_weights(narrow.router, built.layers[0].mlp.router)


def stacked(change):
    return lambda tensors: (stack(tensors), change(tensors))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.pop(GATE), f"lacks {GATE}, which"),
        (lambda x: x.pop(f"{MLP}.expert_bias"), f"lacks {MLP}.expert_bias"),
        (
            lambda x: x.update({GATE.replace(".3.", ".5."): x[GATE]}),
            rf"has {MLP}.experts.5.w1.weight, which .* no place",
        ),
        (lambda x: x.update({GATE: x[GATE].T}), rf"{GATE} has shape \(16, 12\), but .* \(12, 16\)"),
        (lambda x: x.update({GATE: x[GATE].astype(np.uint8)}), f"{GATE} has dtype U8, but quantised"),
        (lambda x: x.update({f"{MLP}.experts.down_proj": np.ones((5, 16, 12))}), "experts.0.w2.weight.* no place"),
        (stacked(lambda x: x.pop(f"{MLP}.experts.down_proj")), f"lacks {MLP}.experts.down_proj"),
        (stacked(lambda x: x.update({f"{MLP}.experts.down_proj": np.ones((4, 16, 12))})), r"has shape \(4, 16, 12\)"),
    ],
)
def test_a_fault_is_named(folder, damage, message):
    edit_tensors(folder, damage)
    with pytest.raises(ValueError, match=f"^load: .*{message}"):
        models.load(folder)


def test_a_config_with_far_more_experts_is_refused_by_its_router(folder):
    edit_json(folder / "config.json", num_experts=2**24)
    with pytest.raises(ValueError, match=r"gate.weight has shape \(5, 16\)"):
        models.load(folder)


def test_the_selection_bias_stays_in_float32(model, folder):
    models.save(models.load(folder, param_dtype="bfloat16"), folder)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    router = models.load(folder).layers[1].mlp.router
    assert (router.kernel.dtype, router.selection_bias.dtype) == ("bfloat16", "float32")
    np.testing.assert_array_equal(router.selection_bias[...], model.layers[1].mlp.router.selection_bias[...])


def test_save_refuses_a_changed_router(model, tmp_path):
    changed = nnx.clone(model)
    changed.layers[1].mlp.rule = model.layers[1].mlp.rule._replace(top_k=1)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.rule is .*top_k=1"):
        models.save(changed, tmp_path)


def peak_bytes(f):
    """What Python and NumPy hold at most during the call. The arrays of JAX do not count."""
    tracemalloc.start()
    try:
        return f(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.anywhere
@pytest.mark.parametrize("family", ["jamba with experts", "granitemoehybrid with experts"])
def test_the_host_holds_less_than_the_experts_of_one_layer(family, tmp_path, monkeypatch):
    sizes = {"num_local_experts": 19, "intermediate_size": 8192, "expert_layer_period": 1}
    built = jax.tree.map(
        lambda x: jax.device_put(np.ones(x.shape, x.dtype)),
        nnx.eval_shape(lambda: models.CausalLM(CONFIGS[family] | sizes, rngs=nnx.Rngs(0))),
    )
    layer = sum(x.nbytes for x in jax.tree.leaves(built.layers[0].mlp.routed))
    monkeypatch.setattr(_save, "_SHARD_BYTES", layer // 2)
    written = []

    def write(arrays, *arguments, **options):
        assert sum(x.nbytes for x in arrays.values()) < layer
        assert all(reference() is None for reference in written)
        written.extend(map(weakref.ref, arrays.values()))
        save_file(arrays, *arguments, **options)

    monkeypatch.setattr(_save, "save_file", write)
    models.save(built, tmp_path)
    assert written
    models.load(tmp_path)  # what it imports and traces only once must not count
    for axes in None, AXES:
        with jax.set_mesh(cpu_mesh("auto", data=2, model=1)) if axes else nullcontext():
            loaded, peak = peak_bytes(lambda axes=axes: models.load(tmp_path, mesh_axes=axes))
        assert layer // 2 < peak < layer
        assert (np.asarray(loaded.layers[1].mlp.routed.in_kernel[...]) == 1).all()


@pytest.mark.gpu
def test_a_device_never_holds_a_stack_twice():
    whole, chunk = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(256, 2048, 1024), (32, 2, 512, 2048)])
    memory = placing._insert.lower(whole, chunk, 0).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * whole.size
    assert memory.temp_size_in_bytes <= 2 * 2 * chunk.size


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(model, folder, monkeypatch):
    size = sum(x.nbytes for x in jax.tree.leaves(model))
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 2 * size, "bytes_in_use": size + 1})
    monkeypatch.setattr(placing, "default_device", lambda: card)
    assert models.load(folder, param_dtype="bfloat16").dtype == "bfloat16"
    monkeypatch.delattr(placing, "_place")
    with pytest.raises(ValueError, match=r"^load: the model does not fit.*XLA_PYTHON_CLIENT_MEM_FRACTION.*bfloat16"):
        models.load(folder)


def test_only_a_shard_must_fit(model, folder, monkeypatch):
    monkeypatch.setattr(placing, "device_memory", lambda device: 0.7 * sum(x.nbytes for x in jax.tree.leaves(model)))
    with jax.set_mesh(cpu_mesh("auto", data=2, model=1)):
        assert_same_weights(models.load(folder, mesh_axes=AXES), model)
        with pytest.raises(ValueError, match=r"does not fit.* on each device"):
            models.load(folder, mesh_axes=MeshAxes())


def test_memory_that_runs_out_while_reading_is_explained(folder, monkeypatch):
    def place(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2560 bytes.")

    monkeypatch.setattr(placing, "_place", place)
    with pytest.raises(ValueError, match=r"ran out at model\.embed_tokens.*XLA_PYTHON_CLIENT_MEM_FRACTION"):
        models.load(folder)
