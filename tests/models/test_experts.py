"""Models with experts: their balance, their selection bias, adapters and the engine."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm import models
from jax_ssm._core.checks import Arguments
from jax_ssm.nn import MeshAxes
from jax_ssm.serving import Engine, Sampling, _sizing
from jax_ssm.serving._weights import Weights
from tests.models.families import for_the_fused_step, random_model, random_tokens
from tests.support.accuracy import assert_close
from tests.support.layers import randomize_adapters
from tests.support.meshes import cpu_mesh, place

FAMILY = "nemotron_h with experts"  # two layers of them, and no mixer
TOKENS = random_tokens(2, 8)
IDS = np.array([[0, 0, -1, -1, 0, 1, 1, 1], [-1, 2, 2, 2, 2, 3, 3, -1]], np.int32)
AXES = MeshAxes(fsdp="data", tensor="model")
PROMPTS = [[3, 9, 27, 4, 4], [5]]


@pytest.fixture(scope="module")
def model():
    with jax.default_device(jax.devices("cpu")[0]):
        return random_model(FAMILY)


def biases(model):
    return [np.asarray(layer.mlp.router.selection_bias[...]) for layer in model.layers]


def balance(model, tokens=TOKENS, ids=IDS, **options):
    """With no weight on any token, it is all of the loss."""
    return model.loss(tokens, segment_ids=ids, weights=0 * tokens, balance=1.0, **options)


def with_gradients(f, model, *arguments):
    value, gradients = jax.value_and_grad(f)(model, *arguments)
    return value, jax.tree.leaves(gradients)


@pytest.fixture(scope="module")
def want(model):
    """Of the real tokens alone, in one row."""
    real = TOKENS[IDS >= 0][None]
    return jax.device_get(jax.jit(lambda model: with_gradients(balance, model, real, None))(model))


def test_balance_leaves_out_padding_and_survives_remat(want):
    model, run = (
        random_model(FAMILY, remat=True),
        jax.jit(lambda model, ids: with_gradients(balance, model, TOKENS, ids)),
    )
    assert want[0] > 2
    assert_close(run(model, IDS), want, 1e-5)
    assert not any(np.any(x) for x in jax.tree.leaves(run(model, np.full_like(IDS, -1))))


def test_balance_in_bfloat16_pools_the_same_layers(want):
    """That dtype takes another path through the layers."""
    assert_close(jax.jit(balance)(random_model(FAMILY, dtype="bfloat16", remat=True)), want[0], 2**-6)


def test_balance_with_time_axis_name(model, want):
    def shard(model, tokens, ids):
        return balance(model, tokens, ids, time_axis_name="time")

    time = P(None, "time")
    split = jax.shard_map(shard, mesh=cpu_mesh("auto", time=4), in_specs=(P(), time, time), out_specs=P())
    assert_close(jax.jit(lambda model: with_gradients(split, model, TOKENS, IDS))(jax.device_get(model)), want, 1e-5)


@pytest.mark.parametrize(("mode", "spec"), [("auto", P("data")), ("explicit", P("data", "time"))])
def test_a_sharded_model_is_loaded_balanced_and_saved(model, want, mode, spec, tmp_path):
    models.save(model, tmp_path)
    with jax.set_mesh(mesh := cpu_mesh(mode, data=2, time=2, model=2)):
        sharded = models.load(tmp_path, mesh_axes=AXES, remat=True)
        got = jax.jit(lambda *xs: with_gradients(balance, *xs))(sharded, *place(mesh, (TOKENS, IDS), (spec, spec)))
    assert_close(got, want, 1e-5)
    assert sharded.layers[0].mlp.routed.in_kernel.get_value().sharding.spec == P(None, "data", "model")
    models.save(sharded, tmp_path)
    assert_close(jax.tree.leaves(models.load(tmp_path)), jax.tree.leaves(model), 0)


def test_balance_changes_nothing_without_a_router():
    dense = random_model("llama", {"num_hidden_layers": 1})
    with_it, without = (jax.make_jaxpr(lambda model, x=x: model.loss(TOKENS, balance=x))(dense) for x in (1.0, 0.0))
    assert str(with_it) == str(without)


@jax.numpy_dtype_promotion("standard")  # Optax's Adam does not run under "strict"
def test_the_manuals_recipes_leave_the_selection_bias_alone(model):
    def kernels(tree):
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), tree)

    @jax.jit
    def step(model):
        gradients = jax.grad(lambda model: model.loss(TOKENS, balance=0.1))(model)
        plain = optax.adamw(0.1, weight_decay=0.5, mask=kernels)
        whole = optax.apply_updates(model, plain.update(gradients, plain.init(model), model)[0])
        model = nnx.clone(model)
        nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param).update(model, nnx.state(gradients))
        return whole, model

    for trained in step(model):
        assert_close(biases(trained), biases(model), 0)
        assert np.all(trained.layers[0].mlp.router.kernel[...] != model.layers[0].mlp.router.kernel[...])


def test_adapters_leave_routers_and_routed_experts_alone(tmp_path):
    model = random_model("nemotron_h with latent experts", {"hybrid_override_pattern": "E"})
    before = jax.tree.leaves((model.layers[0].mlp.router, model.layers[0].mlp.routed))
    models.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    adapted = {".".join(path[3:-1]) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))}
    assert adapted == {"latent_in", "latent_out", "shared.in_proj.up", "shared.out_proj"}
    logits = jax.jit(lambda model: model(TOKENS))
    randomize_adapters(model)
    unmerged = logits(model)
    models.merge_lora(model)
    models.save(model, tmp_path)
    merged = models.load(tmp_path)
    assert_close(logits(merged), unmerged, 2e-5)
    assert_close(jax.tree.leaves((merged.layers[0].mlp.router, merged.layers[0].mlp.routed)), before, 0)


@pytest.mark.parametrize("targets", ["router", "shared|routed", r"mlp\.routed\.in_kernel$", "out_proj|experts"])
def test_adapters_for_them_are_refused(model, targets):
    with pytest.raises(ValueError, match=r"routed experts of layers\.0\.mlp\. Those cannot have adapters"):
        models.add_lora(nnx.clone(model), rank=2, targets=targets, rngs=nnx.Rngs(0))


def test_an_mlp_of_routed_experts_alone_has_no_target():
    with pytest.raises(ValueError, match=r"matches no projection.* routed experts are not projections"):
        models.add_lora(random_model("lfm2_moe"), rank=2, targets=r"1\.mlp", rngs=nnx.Rngs(0))


@pytest.mark.parametrize("targets", ["mlp.*", "out", r"layers\.1\."])
def test_wider_targets_pass_them_by(model, targets):
    models.add_lora(model := nnx.clone(model), rank=2, targets=targets, rngs=nnx.Rngs(0))
    assert model.layers[1].mlp.shared.out_proj.lora_a.shape == (20, 2)


def assert_greedy(model, answers):
    rows = [prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)]
    logits = jax.jit(models.CausalLM.__call__)(model, np.array([np.pad(row, (0, 12 - len(row))) for row in rows]))
    for best, prompt, answer in zip(np.argmax(np.asarray(logits), axis=-1), PROMPTS, answers, strict=True):
        assert best[len(prompt) - 1 :][:6].tolist() == answer


@pytest.mark.parametrize("mode", [None, "explicit", "auto"])
def test_an_engine_takes_new_weights_and_a_new_bias(mode, tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        model = random_model("lfm2_moe", {"num_key_value_heads": 2})
        models.save(model, tmp_path)
        with jax.set_mesh(mode and cpu_mesh(mode, model=2)):
            other = models.load(tmp_path, mesh_axes=mode and MeshAxes(tensor="model"))
            engine = Engine(jax.tree.map(lambda x: -x, other), max_requests=2, max_length=32, step_tokens=8)
        engine.set_weights(model)
        assert_greedy(model, [each.tokens for each in engine.generate(PROMPTS, Sampling(max_new_tokens=6, eos_id=()))])
        with pytest.raises(ValueError, match=r"another architecture: its layers\.1\.mlp\.rule"):
            engine.set_weights(random_model("lfm2_moe", {"num_key_value_heads": 2, "num_experts_per_tok": 3}))


def test_a_call_of_the_engine_decodes_more_tokens_if_they_choose_few_experts(monkeypatch):
    model = random_model("nemotron_h with experts", {"n_routed_experts": 400})
    costs = _sizing._Costs(model, Weights(Arguments("Engine"), model))
    costs.on_cpu = False
    monkeypatch.setattr(_sizing, "_BYTES_A_CALL", 0.9 * costs.weights)
    assert [costs.decoding_shape(rows).steps for rows in (1, 64, 1024)] == [_sizing.MOST_STEPS, 3, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h with latent experts"])
def test_generate_on_the_kernels(family, cuda):
    model, on_xla = (random_model(family, for_the_fused_step(family), implementation=each) for each in (cuda, "xla"))
    assert_greedy(on_xla, models.generate(model, PROMPTS, max_new_tokens=6, eos_id=()))
