"""Adapters and a resized vocabulary on a mesh."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ssm import models
from jax_ssm.nn import MeshAxes
from jax_ssm.serving import Engine
from tests.models.families import random_model, random_tokens
from tests.support.accuracy import assert_close
from tests.support.layers import randomize_adapters
from tests.support.meshes import cpu_mesh, place

TOKENS = random_tokens(2, 4)
AXES = MeshAxes(fsdp="data", tensor="model")

pytestmark = pytest.mark.parametrize("mode", ["auto", "explicit"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.save(random_model("llama", {"num_hidden_layers": 1}), path := tmp_path_factory.mktemp("llama"))
    return path


def assert_sharded(variable, mesh, *spec):
    assert variable.get_metadata("out_sharding") == spec
    assert variable.get_value().sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), 2)


def test_adapters_train_and_merge_on_their_shards(folder, mode):
    def tune(model, tokens):
        models.add_lora(model, rank=3, alpha=2, targets="mlp", rngs=nnx.Rngs(0))
        randomize_adapters(model)
        gradients = jax.jit(jax.grad(lambda model, tokens: (model(tokens) ** 2).sum()))(model, tokens)
        mlp = nnx.clone(model.layers[0].mlp)
        models.merge_lora(model)
        return mlp, jax.device_get(jax.tree.leaves((gradients, model)))

    _, want = tune(models.load(folder), TOKENS)
    with jax.set_mesh(mesh := cpu_mesh(mode, data=2, model=2)):
        mlp, got = tune(model := models.load(folder, mesh_axes=AXES), place(mesh, TOKENS, P("data")))
    assert_close(got, want, 1e-4)
    assert_sharded(mlp.in_proj["up"].lora_a, mesh, "data", None)
    assert_sharded(mlp.in_proj["up"].lora_b, mesh, None, "model")
    assert_sharded(mlp.out_proj.lora_a, mesh, "model", None)
    assert_sharded(mlp.out_proj.lora_b, mesh, None, "data")
    assert_sharded(model.layers[0].mlp.out_proj.kernel, mesh, "model", "data")
    with pytest.raises(ValueError, match=r"add_lora: the model is sharded on 'data'.* under jax\.set_mesh"):
        models.add_lora(model, rank=2, rngs=nnx.Rngs(0))


def test_the_rows_are_split_whenever_the_new_size_allows(folder, mode):
    plain = models.load(folder)
    with jax.set_mesh(mesh := cpu_mesh(mode, data=2, model=2)):
        model = models.load(folder, mesh_axes=AXES)
    for size, rows in (43, None), (30, "model"):
        plain.resize_vocabulary(size)
        with jax.set_mesh(mesh):
            model.resize_vocabulary(size)
        assert_sharded(model.embed.embedding, mesh, rows, "data")
        assert_sharded(model.unembed.embedding, mesh, rows, "data")
        assert_close(*(np.asarray(each.unembed.embedding.get_value()) for each in (model, plain)), 1e-6)


def test_embeddings_may_be_split_on_their_width(folder, mode):
    """As they are after a projection whose outputs are split."""
    embeddings = np.random.default_rng(0).standard_normal((2, 4, 16), np.float32)
    derive = jax.jit(jax.grad(lambda x, model: model.loss(TOKENS, embeddings=x)))
    want = np.asarray(derive(embeddings, models.load(folder, dtype="bfloat16")))
    with jax.set_mesh(mesh := cpu_mesh(mode, data=1, model=2)):
        model = models.load(folder, dtype="bfloat16", mesh_axes=AXES)
        assert_close(derive(place(mesh, embeddings, P(None, None, "model")), model), want, 2**-5)


def test_an_engine_takes_weights_from_another_mesh(folder, mode):
    with jax.set_mesh(cpu_mesh(mode, data=2, model=2)):
        trained = models.load(folder, mesh_axes=AXES)
        models.add_lora(trained, rank=2, targets="mlp.out_proj", rngs=nnx.Rngs(0))
        randomize_adapters(trained)
        models.merge_lora(merged := nnx.clone(trained))
    engine = Engine(models.load(folder), max_requests=1, max_length=16)
    engine.set_weights(trained)
    assert_close(jax.device_get(engine._weights.leaves), jax.device_get(jax.tree.leaves(merged)), 1e-6)
