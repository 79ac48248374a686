"""A new kind of layer and a family for it, with no edit to the package. `docs/extending.md` explains the steps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jax_ssm
from jax_ssm import models
from jax_ssm.models._architecture import Architecture, Branch, NormName, Stage
from jax_ssm.models._families import FAMILIES
from jax_ssm.nn._part import Memory, Output, Part
from jax_ssm.nn._projection import Projection, Settings
from jax_ssm.nn._tensor import Tensor, weight_and_bias
from tests.support.accuracy import assert_close


class Retention(Part):
    """Linear attention with one head and a learnt decay: `S ← exp(-exp(log_rate)) · S + v ⊗ k`, and `y = S q`."""

    uses_slots = True

    def __init__(self, in_features, *, key_size, kernel_init, rngs, **keywords):
        self.settings = Settings(**keywords)
        self.state_shape = (1, in_features, key_size)
        projection = partial(Projection, settings=self.settings, split=None, kernel_init=kernel_init, rngs=rngs)
        sizes = {"q": key_size, "k": key_size, "v": in_features}
        self.in_proj = nnx.Dict({name: projection(in_features, size) for name, size in sizes.items()})
        self.log_rate = nnx.Param(jnp.full(1, -2.0, jnp.float32))
        self.out_proj = projection(in_features, in_features)

    def allocate(self, capacity):
        return Memory(by_slot=jnp.zeros((capacity.slots, *self.state_shape)))

    def forward(self, x, memory, batch, block):
        q, k, v = self.settings.project(x, *(self.in_proj[name] for name in "qkv"), norm=block.norm)
        y, state = jax_ssm.ssd(
            v[:, :, None],
            jnp.ones((*x.shape[:2], 1)),
            -jnp.exp(self.log_rate[...]),
            k[:, :, None],
            q[:, :, None],
            state=None if memory is None else memory.by_slot,
            **batch.sequence_options(),
            implementation=self.settings.implementation,
        )
        [y] = self.settings.project(y[:, :, 0], self.out_proj, residual=block.residual)
        return Output(y, None if memory is None else Memory(by_slot=state))

    def tensors(self):
        yield from weight_and_bias("qkv_proj", *(self.in_proj[name] for name in "qkv"))
        yield Tensor("log_rate", [self.log_rate])
        yield from weight_and_bias("o_proj", self.out_proj)


def describe(config):
    branch = Branch("retention", "mixer", partial(Retention, key_size=config.size("key_size", 4)))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[Stage(NormName("norm", "input_layernorm"), [branch])]] * config.depth("num_hidden_layers"),
        epsilon=config.nonnegative("rms_norm_eps", 1e-6),
        tied=False,
    )


CONFIG = {"model_type": "toy", "vocab_size": 6, "hidden_size": 16, "num_hidden_layers": 2, "key_size": 8}
TEXT = [0, 1, 0, 2, 0, 3, 0, 4]  # what follows a 0 depends on the tokens before it
call = jax.jit(models.CausalLM.__call__)


@pytest.fixture(scope="module", autouse=True)
def family():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "toy", describe)
        yield


def build():
    return models.CausalLM(CONFIG, rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def trained(family):
    optimizer, tokens = optax.rmsprop(5e-3), np.int32([TEXT])

    def loss(model):
        return -jax.nn.log_softmax(model(tokens[:, :-1]))[0, np.arange(7), tokens[0, 1:]].mean()

    def step(_, carry):
        model, moments = carry
        updates, moments = optimizer.update(jax.grad(loss)(model), moments)
        return optax.apply_updates(model, updates), moments

    @jax.jit
    def train():
        model = build()
        return jax.lax.fori_loop(0, 100, step, (model, optimizer.init(model)))[0]

    return train()


def test_it_learns_a_text_and_generates_it(trained):
    assert models.generate(trained, [TEXT[:1], TEXT[:3]], max_new_tokens=5) == [TEXT[1:6], TEXT[3:]]


def test_it_is_saved_and_loaded(trained, tmp_path):
    models.save(trained, tmp_path)
    assert load_file(tmp_path / "model.safetensors")["model.layers.1.mixer.qkv_proj.weight"].shape == (32, 16)
    assert_close(jax.tree.leaves(models.load(tmp_path)), jax.tree.leaves(trained), 0)


def test_beam_search_finds_the_likeliest_answer(trained):
    """With a beam for every pair of tokens, the search over three tokens is exhaustive."""
    model = jax.tree.map(lambda x: 0.6 * x, trained)  # less sure of itself, so that the beams change places
    tokens = np.int32([[5, *answer] for answer in np.ndindex(6, 6, 6)])
    chances = np.asarray(jax.nn.log_softmax(call(model, tokens[:, :-1])))
    scores = np.take_along_axis(chances, tokens[:, 1:, None], axis=2).sum(axis=(1, 2))
    assert models.generate(model, [[5]], max_new_tokens=3, num_beams=36) == [tokens[scores.argmax(), 1:].tolist()]


def test_it_runs_in_a_pool(trained):
    extend, tokens, slots = jax.jit(models.CausalLM.extend), np.int32([TEXT]), np.int32([2])
    first, pool = extend(trained, tokens[:, :4], trained.init_pool(3, 0), slots=slots, past=np.int32([0]))
    second, _ = extend(trained, tokens[:, 4:], pool, slots=slots, past=np.int32([4]))
    assert_close(np.concatenate([first, second], axis=1), call(trained, tokens), 1e-5)
