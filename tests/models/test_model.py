"""The calls of `CausalLM`, on a hybrid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from tests.models.families import CONFIGS, VOCABULARY, random_model, random_tokens
from tests.support.accuracy import assert_close

TOKENS = random_tokens(2, 6)
call = jax.jit(models.CausalLM.__call__)
extend = jax.jit(models.CausalLM.extend, static_argnames="logits")


@pytest.fixture(scope="module")
def model():
    return random_model("bamba")


@pytest.fixture(scope="module")
def want(model):
    return np.asarray(call(model, TOKENS))


def test_packed_documents_are_apart_and_padding_may_hold_anything(model, want):
    tokens = np.concatenate([TOKENS[0], [-100], TOKENS[1], [10**6]])[None]
    logits = np.asarray(call(model, tokens, segment_ids=np.repeat([0, -1, 1, -1], [6, 1, 6, 1])[None]))
    assert_close(logits.reshape(2, 7, -1), np.pad(want, [(0, 0), (0, 1), (0, 0)]), 1e-5)


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_token_outside_the_vocabulary_gives_nan_in_its_row_alone(model, want, token):
    logits = call(model, np.where([[True], [False]], token, TOKENS))
    assert np.isnan(logits[0]).all()
    assert_close(logits[1], want[1], 1e-5)


def test_a_mask_with_padding_anywhere_and_then_reordered_rows(model, want):
    mask = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 0, 0]])
    tokens = np.full((2, 5), -7)
    tokens[mask == 1] = [*TOKENS[0, :3], *TOKENS[1, :2]]
    logits, state = extend(model, tokens, model.init_state(2, 8), mask=mask)
    assert_close(logits[mask == 1], np.concatenate([want[0, :3], want[1, :2]]), 1e-5)
    assert not logits[mask == 0].any()

    tokens, lengths = np.stack([TOKENS[1, 2:5], TOKENS[0, 3:], TOKENS[1, :3]]), np.array([2, 9, 0])
    last, state = extend(
        model, tokens, jax.jit(type(state).take)(state, np.array([1, 0, 1])), lengths=lengths, logits="last"
    )
    assert_close(last, np.stack([want[1, 3], want[0, 5], 0 * want[0, 0]]), 1e-5)
    assert state.lengths.tolist() == [4, 6, 2]


def test_a_pool_is_updated_in_place_and_a_new_request_ignores_its_slot(model, want):
    pool = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), model.init_pool(3, 5, page_size=4))
    layout = {"slots": np.array([2, 0]), "table": np.array([[4, 1], [0, 3]]), "past": np.zeros(2, int)}
    step = jax.jit(models.CausalLM.extend, donate_argnums=2).lower(model, TOKENS[:, :3], pool, **layout).compile()
    assert step.memory_analysis().alias_size_in_bytes >= sum(x.nbytes for x in jax.tree.leaves(pool))
    first, pool = step(model, TOKENS[:, :3], pool, **layout)
    second, pool = step(model, TOKENS[:, 3:], pool, **layout | {"past": np.array([3, 3])})
    assert_close(np.concatenate([first, second], 1), want, 1e-5)


def test_a_layer_with_a_window_keeps_only_the_window():
    model, tokens = random_model("qwen2"), random_tokens(2, 14)
    state = model.init_state(2, 16)
    assert [x.shape[1] for x in jax.tree.leaves(state.layers)] == [16, 16, 5, 5]
    first, state = extend(model, tokens[:, :7], state)
    second, state = extend(model, tokens[:, 7:], state)
    assert_close(np.concatenate([first, second], 1), call(model, tokens), 1e-5)


def test_segment_ids_that_would_wrap_are_refused(model):
    with pytest.raises(ValueError, match="CausalLM: segment_ids holds 2147483653"):
        model(TOKENS, segment_ids=np.full((2, 6), 2**31 + 5))


def test_remat_keeps_less_and_changes_no_gradient():
    def loss(model):
        return (model(TOKENS) ** 2).sum()

    pair = [random_model("llama", remat=remat) for remat in (False, True)]
    kept = [len(jax.tree.leaves(jax.eval_shape(lambda model: jax.vjp(loss, model)[1], each))) for each in pair]
    assert kept[1] < kept[0] / 2
    assert_close(*(jax.tree.leaves(jax.jit(jax.grad(loss))(each)) for each in pair), 1e-5)


def test_float32_weights_with_bfloat16_compute(want):
    model = random_model("bamba", dtype=jnp.bfloat16)
    assert jax.eval_shape(model.hidden, TOKENS).dtype == jnp.bfloat16
    logits = call(model, TOKENS)
    assert logits.dtype == jnp.float32
    assert_close(logits, want, 2e-2)


@pytest.mark.parametrize(("rows", "handler"), [(1, "layer"), (9, "mixer")])
def test_a_decoded_token_takes_one_call_in_each_layer(cuda_calls, rows, handler):
    model = random_model("mamba2")
    state = jax.eval_shape(lambda: model.init_state(rows, 0))
    calls = cuda_calls(models.CausalLM.extend, model, random_tokens(rows, 1), state)
    of_layers = [line for line in calls if "@jax_ssm_project" not in line]
    assert len(of_layers) == 1  # the layers share one function
    assert f"@jax_ssm_mamba2_step_{handler}" in of_layers[0]


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ("state", {"logits": "first"}, "logits is 'first'"),
        ("state", {"lengths": [1, 1], "mask": TOKENS}, "got lengths and mask"),
        ("state", {"mask": TOKENS[:1]}, r"mask has shape \(1, 6\)"),
        ("state", {"lengths": [1, 1], "offsets": [0, 1, 2]}, "got lengths and offsets"),
        ("state", {"offsets": [0, 1, 2]}, "offsets needs a batch of 1, but tokens has 2 rows"),
        ("state", {"num_decoding": 1}, "num_decoding is 1, but offsets is None"),
        ("state", {"slots": [0, 1]}, "state is not one"),
        ("three rows", {}, r"state.lengths has shape \(3,\)"),
        ("foreign", {}, "state has other layers"),
        ("none", {}, "state is a NoneType"),
        ("pool", {"slots": [0, 1], "past": [0, 0]}, "table is None"),
    ],
)
def test_errors(model, state, options, message):
    make = {
        "state": lambda: model.init_state(2, 8),
        "three rows": lambda: model.init_state(3, 8),
        "foreign": lambda: random_model("llama").init_state(2, 8),
        "none": lambda: None,
        "pool": lambda: model.init_pool(2, 2),
    }
    with pytest.raises((ValueError, TypeError), match=f"CausalLM.extend: .*{message}"):
        jax.eval_shape(lambda: model.extend(TOKENS, make[state](), **options))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "gpt2"}, 'model_type is "gpt2"'),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "longrope", "factor": 4}}, 'type is "longrope"'),
        ("llama", {"is_causal": False}, "is_causal is false"),
        ("llama", {"is_causal": None}, "is_causal is null"),
        ("llama", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"rope_scaling": {"full_attention": {"rope_theta": 5}}}, "one RoPE for all its layers"),
        ("llama", {"rms_norm_eps": -1e-5}, "rms_norm_eps is -1e-05, but must be a number of at least 0"),
        ("llama", {"initializer_range": -1}, "initializer_range is -1"),
        ("mamba", {"time_step_min": -0.5}, "time_step_min is -0.5"),
        ("bamba", {"attn_layer_indices": ["1"]}, "attn_layer_indices is .*must be a list of layers"),
        ("jamba with experts", {"expert_layer_offset": 2}, "expert_layer_offset is 2, but must be below"),
        ("qwen3_next", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, but must be at most the 5 experts"),
        ("qwen3_5_moe_text", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("lfm2_moe", {"layer_types": None}, "has no layer_types"),
        ("qwen2", {"use_sliding_window": False, "layer_types": ["sliding_attention"] * 2}, "has 'sliding_attention'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid"'),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor is 0.2, but"),
        ("qwen3_5_text", {"model_type": "qwen3_5", "text_config": []}, "text_config is .., but must be an object"),
        ("qwen3_5_text", {"model_type": "qwen3_5", "text_config": {}, "quantization_config": {}}, "quantization_"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3, but must divide its linear_num_v"),
        ("olmo_hybrid", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3, but must divide its linear_num_v"),
        ("olmo_hybrid", {"layer_types": ["sliding_attention"] * 2}, "has 'sliding_attention'"),
        ("lfm3", {"num_hidden_layers": 2}, "layer_types has 3 layers, but its num_hidden_layers is 2"),
        ("lfm3", {"sliding_window": None}, "sliding_window is null"),
        ("lfm3", {"rope_parameters": {"rope_theta": 5}}, "must have an entry for sliding_attention"),
        ("llama", {"rope_scaling": None, "rope_parameters": {"rope_type": "dynamic"}}, 'rope_type is "dynamic"'),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("llama", {"hidden_size": "16"}, 'hidden_size is "16", but must be an integer'),
        ("llama", {"vocab_size": None}, "has no vocab_size"),
        ("mamba2", {"time_step_limit": [0]}, "time_step_limit is .0., but must be a list of 2"),
        ("granitemoehybrid", {"num_local_experts": 64}, "num_experts_per_tok is 0"),
        ("nemotron_h with experts", {"n_group": 5}, "n_group is 5, but must divide the 12 routed experts"),
        ("nemotron_h with experts", {"topk_group": 5}, "topk_group is 5, but must be at most n_group, 4"),
        ("nemotron_h with experts", {"num_experts_per_tok": 7}, "must be at most the 6 experts"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window is 8"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(family, change, message):
    with pytest.raises(ValueError, match=message):
        models.CausalLM(CONFIGS[family] | change, rngs=nnx.Rngs(0))
