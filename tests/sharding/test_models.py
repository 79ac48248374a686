"""A hybrid model on meshes: loading, training with time split, and generating."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm import models
from jax_ssm.nn import MeshAxes
from jax_ssm.serving import Engine, Sampling
from tests.models.families import random_model, random_tokens
from tests.support.accuracy import assert_close
from tests.support.meshes import cpu_mesh, place, run, training

TOKENS = random_tokens(2, 12)
IDS = np.array([[0] * 5 + [1] * 7, [-1] * 2 + [2] * 9 + [-1]], np.int32)
AXES = MeshAxes(fsdp="data", tensor="model")
BOTH_MODES = pytest.mark.parametrize("mode", ["auto", "explicit"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("bamba")
    models.save(random_model("bamba"), path)
    return path


def train(model, tokens, ids):
    logits, gradients = training(lambda model: model(tokens, segment_ids=ids))(model)
    return logits, jax.tree.leaves(gradients)


@pytest.fixture(scope="module")
def trained(folder):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(train)(models.load(folder), TOKENS, IDS))


@pytest.fixture(scope="module")
def generate(folder):
    """A function that continues two prompts, and what it gives on one device."""

    def texts(model):
        return models.generate(model, [[1, 2, 3], [4]], max_new_tokens=4, eos_id=())

    with jax.default_device(jax.devices("cpu")[0]):
        return texts, texts(models.load(folder))


@BOTH_MODES
def test_load_puts_each_weight_on_its_shards_and_save_joins_them(folder, mode, tmp_path):
    with jax.set_mesh(cpu_mesh(mode, data=2, model=2)):
        model = models.load(folder, mesh_axes=AXES)
        models.save(model, tmp_path)
    for weight in jax.tree.leaves(nnx.state(model, nnx.Param)):
        assert len(weight.sharding.device_set) == 4
    mamba = model.layers[0].mamba
    assert mamba.in_proj["x"].kernel[...].sharding.spec == P("data", "model")
    assert mamba.out_proj.kernel[...].sharding.spec == P("model", "data")
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(models.load(each)) for each in (tmp_path, folder)))


def test_a_model_with_more_shards_than_groups_is_saved(tmp_path):
    models.save(model := random_model("mamba2", {"n_groups": 1}), tmp_path)
    with jax.set_mesh(cpu_mesh("auto", data=1, model=2)):
        sharded = models.load(tmp_path, mesh_axes=AXES)
    models.save(sharded, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(models.load(tmp_path)), jax.tree.leaves(model))


@pytest.mark.parametrize(("mode", "spec"), [("auto", P("data")), ("explicit", P("data", "time"))])
def test_training(folder, trained, mode, spec, served):
    mesh = cpu_mesh(mode, data=2, time=2, model=2)
    with jax.set_mesh(mesh):
        model = models.load(folder, mesh_axes=AXES, remat=True)
        got, found = run(train, model, *place(mesh, (TOKENS, IDS), (spec, spec)))
    assert_close(got, trained, 1e-4)
    assert "all-to-all" not in {kind for kind, _ in found}
    assert (1, 12 if mode == "auto" else 6, 2, 8) in {call.shapes["x"] for call in served if call.op == "ssd"}


def test_time_axis_name(folder, trained):
    def shard(model, tokens, ids):
        return model(tokens, segment_ids=ids, time_axis_name="time")

    tokens = P(None, "time")
    split = jax.shard_map(shard, mesh=cpu_mesh("auto", time=2), in_specs=(P(), tokens, tokens), out_specs=tokens)
    logits, gradients = jax.jit(training(lambda model: split(model, TOKENS, IDS)))(models.load(folder))
    assert_close((logits, jax.tree.leaves(gradients)), trained, 1e-4)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *itertools.product(["jamba", "lfm3"], ["auto", "explicit"]),
        ("qwen3_5_text", "explicit"),
        ("olmo_hybrid", "auto"),
    ],
)
def test_families_with_further_norms_and_gates(family, mode, tmp_path):
    def both(model):
        return model(TOKENS, segment_ids=IDS), model.extend(TOKENS, model.init_state(2, 12))[0]

    with jax.default_device(jax.devices("cpu")[0]):
        models.save(random_model(family), tmp_path)
        want = jax.jit(both)(models.load(tmp_path))
    with jax.set_mesh(cpu_mesh(mode, data=2, model=2)):
        assert_close(jax.jit(both)(models.load(tmp_path, mesh_axes=AXES)), want, 1e-4)


def test_a_call_outside_an_explicit_mesh_says_so(folder):
    with jax.set_mesh(cpu_mesh("explicit", data=2, model=2)):
        model = models.load(folder, mesh_axes=AXES)
    with pytest.raises(ValueError, match=r"^CausalLM: the model is sharded on 'data'.* under jax\.set_mesh"):
        jax.eval_shape(models.CausalLM.loss, model, TOKENS)


@BOTH_MODES
def test_generate(folder, generate, mode):
    texts, want = generate
    with jax.set_mesh(cpu_mesh(mode, data=2, model=2)):
        assert texts(models.load(folder, mesh_axes=AXES)) == want


@BOTH_MODES
def test_an_engine_remembers_its_mesh_and_takes_weights_that_are_not_sharded(folder, generate, mode):
    with jax.set_mesh(cpu_mesh(mode, model=2)):
        model = models.load(folder, mesh_axes=MeshAxes(tensor="model"))
        blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), model)
        engine = Engine(blank, max_requests=1, max_length=32, step_tokens=32)
    with jax.default_device(jax.devices("cpu")[0]):
        engine.set_weights(models.load(folder))
    engine.warm_up()
    sampling = Sampling(max_new_tokens=4, eos_id=())
    assert [output.tokens for output in engine.generate([[1, 2, 3], [4]], sampling)] == generate[1]
    penalized = replace(sampling, presence_penalty=1.0)
    first, _, last = engine.generate([[5] * 20] * 3, [replace(penalized, prompt_logprobs=True), penalized, penalized])
    assert (last.tokens, last.cached_tokens, len(first.prompt_logprobs)) == (first.tokens, 16, 20)


def last_logits(model, tokens, num_decoding=0, **options):
    """Serves four new requests from a pool."""
    return model.extend(tokens, model.init_pool(4, 4), num_decoding=num_decoding, logits="last", **options)[0]


FIRST_TOKENS = {"slots": np.int32([3, 1, 0, 2]), "table": np.int32([[0], [1], [2], [3]]), "past": np.zeros(4, np.int32)}


@pytest.fixture(scope="module")
def first_logits(folder):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(last_logits)(models.load(folder), TOKENS[0, :4, None], **FIRST_TOKENS))


@pytest.mark.parametrize("num_decoding", [1, 4])
def test_packed_requests_whose_arguments_are_sharded(folder, first_logits, num_decoding):
    with jax.set_mesh(cpu_mesh("explicit", data=2, model=2)):
        tokens, where = jax.device_put(TOKENS[:1], P(None, "data")), jax.device_put(FIRST_TOKENS, P("data"))
        serve = jax.jit(last_logits, static_argnums=2)
        got = serve(models.load(folder, mesh_axes=AXES), tokens, num_decoding, offsets=np.arange(5), **where)
    assert_close(got, first_logits, 1e-4)


def test_a_mask_that_is_sharded_on_time(folder, first_logits):
    tokens, mask = np.tile(TOKENS[:1, :4], (4, 1)), np.eye(4, dtype=bool)
    with jax.set_mesh(cpu_mesh("explicit", data=2, model=2)):
        tokens, mask = jax.device_put((tokens, mask), P(None, "data"))
        got = jax.jit(last_logits)(models.load(folder, mesh_axes=AXES), tokens, mask=mask, **FIRST_TOKENS)
    assert_close(got, first_logits, 1e-4)
