"""Any projection can be replaced by any module from `x` to `y`."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from jax_ssm.nn._projection import Projection
from jax_ssm.serving import Engine, Sampling
from tests.models.families import random_model, random_tokens
from tests.support.accuracy import assert_close

TOKENS = random_tokens(2, 6)


def projections(model):
    """Each projection with the module that holds it, and its name there."""
    for path, module in list(nnx.iter_modules(model)):
        if isinstance(module, Projection):
            owner = model
            for key in path[:-1]:
                owner = owner[key] if isinstance(owner, nnx.List | nnx.Dict) else getattr(owner, key)
            yield owner, path[-1], module


def adapted_and_merged(family, every=1, **options):
    """A model with LoRA on every few projections, and one with the same updates added to its kernels."""
    adapted, merged = random_model(family, **options), random_model(family, **options)
    rng = np.random.default_rng(1)
    for (owner, name, base), (_, _, plain) in list(zip(projections(adapted), projections(merged), strict=True))[
        ::every
    ]:
        inputs, outputs = base.kernel.shape
        a, b = (np.float32(rng.normal(0, 0.3, shape)) for shape in ((inputs, 2), (2, outputs)))
        initializers = {"a_initializer": lambda *_, a=a: a, "b_initializer": lambda *_, b=b: b}
        setattr(owner, name, nnx.LoRA(inputs, 2, outputs, base_module=base, **initializers, rngs=nnx.Rngs(0)))
        plain.kernel.set_value(jax.device_put(np.asarray(plain.kernel[...]) + a @ b))
    return adapted, merged


@jax.jit
def whole_and_decoded(model):
    return model(TOKENS), model.extend(TOKENS[:, :1], model.init_state(2, 8))[0]


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("family", "every"), [("jamba", 1), ("falcon_h1", 1), ("mamba2", 5), ("nemotron_h", 2), ("lfm3", 1)]
)
def test_an_adapter_equals_its_merged_weights(family, every):
    with jax.default_matmul_precision("highest"):
        assert_close(*map(whole_and_decoded, adapted_and_merged(family, every)), 2e-5)


def test_adapters_train_and_generate():
    adapted, merged = adapted_and_merged("mamba2", remat=True)
    got, want = map(jax.jit(jax.grad(lambda model: (model(TOKENS) ** 2).sum())), (adapted, merged))
    of_kernel = np.asarray(want.layers[0].mamba.out_proj.kernel[...])
    a = np.asarray(adapted.layers[0].mamba.out_proj.lora_a[...])
    assert_close(got.layers[0].mamba.out_proj.lora_b[...], a.T @ of_kernel, 1e-4)
    answers = [models.generate(model, [[3, 9]], max_new_tokens=6, eos_id=()) for model in (adapted, merged)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("remat", [False, True])
def test_a_replacement_keeps_its_state_between_calls(remat):
    model = random_model("llama", {"num_hidden_layers": 1}, remat=remat)
    mlp = model.layers[0].mlp
    mlp.out_proj = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mlp.out_proj)
    step = nnx.jit(nnx.value_and_grad(lambda model: (model(TOKENS) ** 2).sum()))
    assert step(model)[0] != step(model)[0]


@pytest.mark.parametrize("num_beams", [1, 2])
def test_generate_applies_no_dropout_and_leaves_the_model_in_training_mode(num_beams):
    model = random_model("llama", {"num_hidden_layers": 1})
    mlp, dropout = model.layers[0].mlp, nnx.Dropout(0.9, rngs=nnx.Rngs(0))
    want = models.generate(model, TOKENS, max_new_tokens=6, num_beams=num_beams)
    mlp.out_proj = nnx.Sequential(dropout, mlp.out_proj)
    assert models.generate(model, TOKENS, max_new_tokens=6, num_beams=num_beams) == want
    assert not dropout.deterministic


class Probe(nnx.Module):
    def __init__(self, base):
        self.base = base

    def __call__(self, x):
        self.sow(nnx.Intermediate, "x", x)
        return self.base(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_capture_records_what_is_sown_and_each_layers_output(dtype):
    model = random_model("llama", {"num_hidden_layers": 1}, dtype=dtype, remat=True)
    layer = model.layers[0]
    layer.attention.in_proj["q"] = Probe(layer.attention.in_proj["q"])

    @jax.jit
    def record(model):
        logits, values = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(TOKENS)
        [sown] = jax.tree.leaves(values["layers"][0]["attention"]["in_proj"]["q"]["x"])
        [output] = jax.tree.leaves(values["layers"][0]["__call__"])
        got = sown.astype("float32"), model.head(model.norm(output))
        return got, (model.layers[0].norm(model.embed(TOKENS)), logits)

    assert_close(*record(model), 2**-8)


def test_an_engine_takes_the_weights_of_a_model_with_dropout():
    model = random_model("llama", {"num_hidden_layers": 1})
    want = jax.jit(models.CausalLM.log_probs)(model, TOKENS)[0, 1:]
    mlp = model.layers[0].mlp
    mlp.out_proj = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mlp.out_proj)
    engine = Engine(model, max_requests=1, max_length=16, step_tokens=8)
    engine.set_weights(model)
    [output] = engine.generate(TOKENS[:1], Sampling(max_new_tokens=0, prompt_logprobs=True))
    assert_close(np.float32(output.prompt_logprobs[1:]), want, 1e-5)
