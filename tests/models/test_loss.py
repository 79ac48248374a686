"""`log_probs`, `loss` and `embeddings`, against what the logits give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm import models
from jax_ssm.nn import MeshAxes
from tests.models.families import VOCABULARY, random_model, random_tokens
from tests.support.accuracy import assert_close
from tests.support.meshes import cpu_mesh, place, run

# Padding comes first, inside a segment and over a whole shard of time, and an id returns after another.
IDS = np.array([[0, 0, -1, -1, 0, 1, 0, 0], [-1, 2, 2, 2, 2, 3, 3, -1]], np.int32)
ROW, BEFORE, PREDICTED = np.array([(0, 0, 1), (0, 1, 4), (0, 6, 7), (1, 1, 2), (1, 2, 3), (1, 3, 4), (1, 5, 6)]).T
TOKENS = np.where(IDS < 0, -100, random_tokens(2, 8))
WEIGHTS = np.where(IDS < 0, np.nan, np.random.default_rng(0).random((2, 8))).astype(np.float32)
CHANGES = {"num_hidden_layers": 1, "layer_types": ["attention"]}


def tiny(**options):
    """It has multipliers on both its embeddings and its logits."""
    return random_model("granitemoehybrid", CHANGES, **options)


def from_logits(model, temperature=1.0):
    logits = model(TOKENS, segment_ids=IDS)[ROW, BEFORE] / temperature
    picked = jax.nn.log_softmax(logits)[np.arange(len(ROW)), TOKENS[ROW, PREDICTED]]
    return jnp.zeros(TOKENS.shape).at[ROW, PREDICTED].set(picked)


def with_gradients(f, model, *arguments):
    results, gradients = jax.value_and_grad(f, has_aux=True)(model, *arguments)
    return results, jax.tree.leaves(nnx.state(gradients, nnx.Param))


def both(model, tokens=TOKENS, ids=IDS, weights=WEIGHTS, **options):
    loss = model.loss(tokens, segment_ids=ids, weights=weights, **options)
    return loss, model.log_probs(tokens, segment_ids=ids, temperature=0.5, **options)


@pytest.fixture(scope="module")
def model():
    with jax.default_device(jax.devices("cpu")[0]):
        return tiny()


@pytest.fixture(scope="module")
def want(model):
    def plain(model):
        weights = WEIGHTS[ROW, PREDICTED]
        return -(weights * from_logits(model)[ROW, PREDICTED]).sum() / weights.sum(), from_logits(model, 0.5)

    return jax.device_get(jax.jit(lambda model: with_gradients(plain, model))(model))


def test_packed_rows_with_weights_and_a_temperature(model, want):
    assert_close(jax.jit(lambda model: with_gradients(both, model))(model), want, 1e-5)


def test_lengths_and_tokens_outside_the_vocabulary(model):
    @jax.jit
    def scores(tokens, lengths):
        return model.log_probs(tokens, lengths=lengths), model.loss(tokens, lengths=lengths)

    tokens = random_tokens(2, 4)
    log_probs, loss = scores(tokens, np.array([4, 2]))
    np.testing.assert_array_equal(log_probs < 0, [[0, 1, 1, 1], [0, 1, 0, 0]])
    assert float(loss) == pytest.approx(-float(log_probs.sum()) / 4)
    assert scores(tokens, np.array([1, 0]))[1] == 0
    for token in (-1, VOCABULARY):
        tokens[0, 3] = token
        assert np.isnan(scores(tokens, np.array([4, 2]))[1])


def test_embeddings_replace_the_rows_of_the_table(model, want):
    rows = np.where(IDS[..., None] < 0, np.nan, np.asarray(model.embed.embedding[...])[TOKENS.clip(0)])

    @jax.jit
    def calls(model):
        hidden = model.hidden(None, embeddings=rows, segment_ids=IDS), model.hidden(TOKENS, segment_ids=IDS)
        return hidden, both(model, embeddings=rows)

    hidden, scores = calls(model)
    assert_close(*hidden, 1e-6)
    assert_close(scores, want[0], 1e-5)


def test_a_head_that_is_another_module():
    class Capped(nnx.Module):
        def __init__(self, table):
            self.table = table

        def attend(self, x):
            return 3 * jnp.tanh(self.table.attend(x) / 3)

    model = random_model("llama", {"num_hidden_layers": 1, "tie_word_embeddings": False})
    model.unembed = Capped(model.unembed)
    (loss, log_probs), want, cool = jax.jit(lambda m: (both(m), from_logits(m), from_logits(m, 0.5)))(model)
    assert_close(log_probs, cool, 1e-5)
    assert loss == pytest.approx(np.average(-want[ROW, PREDICTED], weights=WEIGHTS[ROW, PREDICTED]), 1e-5)


def test_time_axis_name(model, want):
    def shard(model, *arrays):
        return both(model, *arrays, time_axis_name="time")

    time = P(None, "time")
    split = jax.shard_map(shard, mesh=cpu_mesh("auto", time=4), in_specs=(P(), time, time, time), out_specs=(P(), time))
    assert_close(
        jax.jit(lambda model: with_gradients(split, model, TOKENS, IDS, WEIGHTS))(jax.device_get(model)), want, 1e-5
    )


@pytest.mark.parametrize(("mode", "spec"), [("auto", P("data")), ("explicit", P("data", "time"))])
def test_a_sharded_model(model, want, mode, spec, tmp_path):
    models.save(model, tmp_path)
    mesh = cpu_mesh(mode, data=2, time=2, model=2)
    with jax.set_mesh(mesh):
        sharded = models.load(tmp_path, mesh_axes=MeshAxes(fsdp="data", tensor="model"), remat=True)
        arrays = place(mesh, (TOKENS, IDS, WEIGHTS), (spec,) * 3)
        got, found = run(lambda *xs: with_gradients(both, *xs), sharded, *arrays)
    assert_close(got, want, 1e-5)
    assert ("all-gather", VOCABULARY * model.width) not in found


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.hidden(None), "Pass tokens, or embeddings"),
        (lambda model: model.hidden(TOKENS, embeddings=np.ones((2, 8, 3))), r"embeddings has .* \(b, t, width\)"),
        (lambda model: model.log_probs(TOKENS, temperature=0), "temperature is 0.0, but must be positive"),
        (lambda model: model.loss(TOKENS, weights=WEIGHTS[:, 1:]), r"weights has shape \(2, 7\)"),
        (lambda model: model.loss(TOKENS, balance=-1), "balance is -1.0"),
        (lambda model: models.CausalLM(model.config, remat="all", rngs=nnx.Rngs(0)), "remat is 'all'"),
        (
            lambda model: models.CausalLM(
                model.config, remat=jax.checkpoint_policies.save_only_these_names, rngs=nnx.Rngs(0)
            ),
            "remat is save_only_these_names, which makes a policy. Call it",
        ),
    ],
)
def test_errors(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
