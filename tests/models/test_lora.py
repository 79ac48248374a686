"""`add_lora` and `merge_lora`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from tests.models.families import random_model, random_tokens
from tests.support.accuracy import assert_close
from tests.support.layers import randomize_adapters

TOKENS = random_tokens(2, 6)
ONE_LAYER = {"num_hidden_layers": 1}
logits = jax.jit(lambda model: model(TOKENS))


def adapted(model):
    return sorted({".".join(map(str, path[:-1])) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))})


def add_lora(model, rank=2, **options):
    models.add_lora(model, rank=rank, **{"rngs": nnx.Rngs(0)} | options)


@pytest.mark.anywhere
def test_adapters_start_at_no_change_and_merge_to_the_same_logits():
    model = random_model("qwen3_5_text")
    structure, before = jax.tree.structure(model), logits(model)
    add_lora(model, alpha=3)
    assert_close(logits(model), before, 2e-5)
    randomize_adapters(model)
    unmerged = logits(model)
    assert np.abs(unmerged - before).max() > 0.1
    models.merge_lora(model)
    assert jax.tree.structure(model) == structure
    assert_close(logits(model), unmerged, 2e-5)


def test_generate_and_save(tmp_path):
    model = random_model("mamba2", ONE_LAYER)
    add_lora(model)
    randomize_adapters(model)
    answer = models.generate(model, [[3, 9]], max_new_tokens=6)[0]
    with pytest.raises(ValueError, match=r"unmerged adapters, such as layers\.0\.mamba.* Merge them .*merge_lora"):
        models.save(model, tmp_path / "tuned")
    assert not (tmp_path / "tuned").exists()
    models.merge_lora(model)
    models.save(model, tmp_path / "tuned")
    merged = jax.jit(models.CausalLM.__call__)(models.load(tmp_path / "tuned"), np.array([[3, 9, *answer]]))
    assert np.argmax(np.asarray(merged)[0, 1:-1], axis=-1).tolist() == answer


def test_targets_are_searched_in_the_dotted_paths():
    model = random_model("llama")
    add_lora(model, targets=r"1\.mlp\.out")
    add_lora(model, targets=r"in_proj\.q$")
    assert adapted(model) == ["layers.0.attention.in_proj.q", "layers.1.attention.in_proj.q", "layers.1.mlp.out_proj"]


@pytest.mark.parametrize(("alpha", "scale"), [(None, 1), (1, 0.5)])
def test_a_16_bit_kernel_is_rounded_once(alpha, scale):
    model = random_model("llama", ONE_LAYER, param_dtype=jnp.bfloat16)
    add_lora(model, alpha=alpha, targets="mlp.out_proj")
    randomize_adapters(model)
    adapter = model.layers[0].mlp.out_proj
    kernel, a, b = (np.asarray(x[...]) for x in (adapter.base_module.kernel, adapter.lora_a, adapter.lora_b))
    assert a.dtype == b.dtype == np.float32
    models.merge_lora(model)
    want = (kernel.astype(np.float32) + np.float32(scale) * (a @ b)).astype(jnp.bfloat16)
    np.testing.assert_array_equal(np.asarray(model.layers[0].mlp.out_proj.kernel[...]), want, strict=True)


def test_shared_wrapped_and_hand_made_adapters_merge_once_and_spare_a_copy():
    model = random_model("llama")
    first, second = (layer.mlp for layer in model.layers)
    second.out_proj = first.out_proj
    first.in_proj["up"] = nnx.Sequential(first.in_proj["up"])
    add_lora(model, targets=r"0\.mlp")
    second.in_proj["up"] = nnx.LoRA(16, 2, 24, base_module=second.in_proj["up"], rngs=nnx.Rngs(0))
    randomize_adapters(model)
    twin = nnx.merge(*nnx.split(model))
    models.merge_lora(model)
    assert not adapted(model)
    with jax.default_matmul_precision("highest"):
        assert_close(logits(model), logits(twin), 2e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "layers.0.mlp.out_proj already has an adapter"),
        ({"targets": "q_proj"}, ValueError, "matches no projection.*layers.0.attention.in_proj.q"),
        ({"targets": "embed"}, ValueError, "matches no projection"),
        ({"targets": "*.q"}, ValueError, "no regular expression"),
        ({"targets": ["q", "k"]}, TypeError, "Pass one regular expression"),
        ({"rank": 0}, ValueError, "rank is 0, but must be at least 1"),
        ({"rank": 2.5}, TypeError, "rank is 2.5, but must be an integer"),
        ({"alpha": np.nan}, ValueError, "alpha is nan"),
        ({"rngs": 0}, TypeError, r"Pass nnx.Rngs\(seed\)"),
    ],
)
def test_a_refusal_leaves_the_model_unchanged(options, error, message, partly_adapted):
    with pytest.raises(error, match=f"add_lora: .*{message}"):
        add_lora(partly_adapted, **options)
    assert adapted(partly_adapted) == ["layers.0.mlp.out_proj"]


@pytest.fixture(scope="module")
def partly_adapted():
    add_lora(model := random_model("llama", ONE_LAYER), targets="mlp.out_proj")
    return model


def test_an_adapter_of_an_unknown_kind_is_not_merged(partly_adapted):
    class Custom(nnx.LoRA):
        pass

    model = nnx.clone(partly_adapted)
    inward = model.layers[0].mlp.in_proj
    inward["up"] = Custom(16, 2, 24, base_module=inward["up"], rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"merge_lora: layers.0.mlp.in_proj.up is a Custom"):
        models.merge_lora(model)
    assert len(adapted(model)) == 2
