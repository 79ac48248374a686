"""`save` refuses by name whatever `load` would not give back, before it writes anything."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from tests.checkpoints.folders import assert_same_weights, contents
from tests.models.families import CONFIGS


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    models.save(jax.jit(lambda: models.CausalLM(CONFIGS["llama"], rngs=nnx.Rngs(0)))(), path)
    return path


def abstract(kind, *sizes, **options):
    return nnx.eval_shape(lambda: kind(*sizes, **options, rngs=nnx.Rngs(0)))


def adapt(model):
    mlp = model.layers[1].mlp
    adapter = abstract(nnx.LoRA, 24, 2, 16)
    adapter.base_module = nnx.data(mlp.out_proj)
    mlp.out_proj = adapter


def slow_rope(model):
    nnx.update(model, jax.tree.map(lambda x: np.asarray(x) / 2, nnx.state(model, nnx.Not(nnx.Param))))


def put(owner, name, value):
    setattr(owner, name, nnx.data(value))


CHANGES = {
    r"embed.embedding has shape \(42, 16\), but the config makes it \(40, 16\)": lambda m: m.embed.embedding.set_value(
        np.zeros((42, 16), np.float32)
    ),
    "layers.1 is missing": lambda m: m.layers.pop(),
    "layers.2 is a Layer that the config has no place for": lambda m: m.layers.append(m.layers[0]),
    "unembed is missing": lambda m: put(m, "unembed", None),
    "value_head is a Linear that the config has no place": lambda m: put(m, "value_head", abstract(nnx.Linear, 16, 1)),
    "heads is a list that the config has no place for": lambda m: put(m, "heads", [abstract(nnx.Linear, 16, 1)]),
    "prompt is a ndarray that the config has no place for": lambda m: put(m, "prompt", np.zeros((2, 16))),
    "layers.0.mlp.out_proj.bias is a Param that": lambda m: put(
        m.layers[0].mlp.out_proj, "bias", nnx.Param(np.ones(16))
    ),
    "layers.1.mlp.out_proj is a LoRA, .* Merge the adapter": adapt,
    "layers.0.mlp.out_proj is a Linear, but": lambda m: put(m.layers[0].mlp, "out_proj", abstract(nnx.Linear, 24, 16)),
    "layers.0.mlp.out_proj is a function, but": lambda m: put(m.layers[0].mlp, "out_proj", lambda x: x),
    "norm.scale has dtype int8": lambda m: m.norm.scale.set_value(np.ones(16, np.int8)),
    "norm.scale holds a ShapeDtypeStruct": lambda m: m.norm.scale.set_value(jax.ShapeDtypeStruct((16,), "float32")),
    "norm.scale has been deleted or donated": lambda m: m.norm.scale.get_value().delete(),
    "norm.epsilon is 0.5, but the config makes it 1e-06": lambda m: setattr(m.norm, "epsilon", 0.5),
    "layers.0.attention.window is 4, but the config makes it None": lambda m: setattr(
        m.layers[0].attention, "window", 4
    ),
    r"layers.0.attention.\S+ has been changed": slow_rope,
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_is_refused_by_name(source, message):
    before, model = contents(source), models.load(source)
    CHANGES[message](model)
    with pytest.raises(ValueError, match=f"save: .*\n  {message}"):
        models.save(model, source)
    assert contents(source) == before


def test_a_refusal_makes_no_folder(source, tmp_path):
    with pytest.raises(ValueError, match="Call save outside jit"):
        jax.jit(lambda model: models.save(model, tmp_path / "new"))(models.load(source))
    assert not (tmp_path / "new").exists()


def test_options_casts_shared_layers_and_notes_are_no_obstacle(source, tmp_path):
    model = models.load(source, dtype="bfloat16", remat=True, implementation="xla")
    model = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), model)
    model.layers[1] = model.layers[0]
    model.note = "step 5"
    models.save(model, tmp_path)
    loaded = models.load(tmp_path)
    assert_same_weights(nnx.state(loaded.layers[1], nnx.Param), nnx.state(model.layers[0], nnx.Param))
