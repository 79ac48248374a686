"""Compares with `transformers`, on checkpoints that it writes."""

import copy

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_ssm import gated_delta_rule, models
from tests.models.families import CONFIGS, WITH_EXPERTS, for_the_fused_step, random_tokens
from tests.support.accuracy import assert_close

torch = pytest.importorskip("torch", reason="the comparisons with transformers need PyTorch")
transformers = pytest.importorskip("transformers")


def write(family, folder, changes=None, **options):
    """A random model of theirs, with no weight left at 0 or 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[family] | (changes or {})))
    return fill_and_save(transformers.AutoModelForCausalLM.from_config(config), folder, **options)


def fill_and_save(model, folder, **options):
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(0 if weight.ndim > 1 or "bias" in name else 0.75, 0.5 if "embed" in name else 0.25)
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.normal_(0, 0.25)
    model.save_pretrained(folder, **options)
    return model


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens, dtype=torch.long), use_cache=False).logits.numpy()


def assert_logits(model, tokens, want):
    """In one call, and token by token."""
    assert_close(jax.jit(models.CausalLM.__call__)(model, tokens), want, 1e-4)
    state, extend = model.init_state(*tokens.shape), jax.jit(models.CausalLM.extend)
    for i in range(tokens.shape[1]):
        logits, state = extend(model, tokens[:, i : i + 1], state)
        assert_close(logits, want[:, i : i + 1], 1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_in_one_call_and_token_by_token_and_after_saving(family, tmp_path):
    tokens = random_tokens(2, 19)
    theirs = write(family, tmp_path / "theirs", max_shard_size="8KB")
    want = their_logits(theirs, tokens)
    model = models.load(tmp_path / "theirs")
    assert_logits(model, tokens, want)

    models.save(model, tmp_path / "ours")
    reloaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_close(their_logits(reloaded, tokens), want, 1e-5)  # their sums depend on the weights' alignment
    assert_close(jax.tree.leaves(models.load(tmp_path / "ours")), jax.tree.leaves(model), 0)


# transformers 5.17 lacks LFM3, normalises Bamba and Granite across groups, and records no logits of Granite's routers.
NEED_5_27 = ("bamba", "lfm3", "granitemoehybrid", "granitemoehybrid with experts")
IN_CI = ("mamba2", "jamba with experts", *NEED_5_27)  # a GPU host may have an older release
BALANCED = ("qwen3_5_moe_text", "qwen3_next", "granitemoehybrid with experts", "jamba with experts")  # by transformers


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f in IN_CI else pytest.mark.gpu) for f in CONFIGS])
def test_the_loss_and_its_gradients(family, tmp_path):
    if family in NEED_5_27:
        pytest.importorskip("transformers", minversion="5.27")
    tokens, lengths, answers = random_tokens(2, 19), np.array([19, 11]), random_tokens(2, 19, seed=1) % 4 > 0
    real, balance = np.arange(19) < lengths[:, None], 0.5 * (family in BALANCED)
    changes = {"output_router_logits": True, "router_aux_loss_coef": balance} if balance else {}
    theirs = write(family, tmp_path / "weights", changes).requires_grad_(True)
    theirs.get_input_embeddings().padding_idx = None  # or PyTorch drops the gradient of that token, even if it is real
    labels, mask = torch.tensor(np.where(answers & real, tokens, -100)).long(), torch.tensor(real) if balance else None
    want = theirs(torch.tensor(tokens).long(), attention_mask=mask, labels=labels, use_cache=False).loss
    want.backward()
    for weight in theirs.parameters():  # a checkpoint of the gradients puts them in our layout
        weight.data = weight.grad
    theirs.save_pretrained(tmp_path / "gradients")

    options = {"lengths": lengths, "weights": answers, "balance": balance}
    loss = jax.jit(nnx.value_and_grad(lambda model: model.loss(tokens, **options)))
    got, gradients = loss(models.load(tmp_path / "weights", implementation="xla"))
    assert_close(got, want.item(), 1e-5)
    assert_close(gradients, nnx.state(models.load(tmp_path / "gradients"), nnx.Param), 1e-4)


def test_the_balance_of_sigmoid_routers(tmp_path):
    """`transformers` has no such loss, so this takes only the logits and the choices from its routers."""
    theirs, tokens, seen = write("nemotron_h with experts", tmp_path), random_tokens(2, 19), []
    for layer in theirs.model.layers:
        layer.mixer.gate.register_forward_hook(lambda router, inputs, outputs: seen.append(outputs))
    their_logits(theirs, tokens)
    logits, _, chosen = map(torch.cat, zip(*seen, strict=True))
    scores = logits.sigmoid() / logits.sigmoid().sum(dim=1, keepdim=True)
    want = 12 * (chosen.flatten().bincount(minlength=12) / len(chosen) * scores.mean(dim=0)).sum()
    got = jax.jit(lambda model: model.loss(tokens, weights=0 * tokens, balance=2.0))(models.load(tmp_path))
    assert_close(got, 2 * want.item(), 1e-5)


@pytest.mark.parametrize("family", ["granitemoehybrid with experts", "nemotron_h with experts"])
def test_experts_as_transformers_holds_them_in_memory(family, tmp_path):
    write(family, tmp_path / "published")
    write(family, tmp_path / "stacked", save_original_format=False)
    assert any(".experts.down_proj" in name for name in load_file(tmp_path / "stacked" / "model.safetensors"))
    assert_close(*(jax.tree.leaves(models.load(tmp_path / each)) for each in ("stacked", "published")), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_on_the_kernels(family, cuda, cuda_calls, tmp_path):
    tokens, theirs = random_tokens(2, 19), write(family, tmp_path, for_the_fused_step(family))
    model = models.load(tmp_path, implementation=cuda)
    assert_logits(model, tokens, their_logits(theirs, tokens))
    assert "experts_step" in "".join(cuda_calls(models.CausalLM.extend, model, tokens[:, :1], model.init_state(2, 19)))


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "n", "p"), [("qwen3_5_text", 128, 128), ("olmo_hybrid", 96, 192)])
def test_the_delta_rule_on_the_kernels_with_the_published_heads(family, n, p, cuda, tmp_path):
    tokens = random_tokens(2, 150)
    theirs = write(
        family, tmp_path, {"linear_key_head_dim": n, "linear_value_head_dim": p, "linear_conv_kernel_dim": 4}
    )
    assert_logits(models.load(tmp_path, implementation=cuda), tokens, their_logits(theirs, tokens))


def test_a_call_in_the_form_of_flash_linear_attention_ports_as_the_manual_says():
    torch.manual_seed(0)
    b, t, g, h, n, p = 2, 70, 2, 4, 6, 5
    q, k, v, state = (torch.randn(shape) for shape in [(b, t, g, n), (b, t, g, n), (b, t, h, p), (b, h, n, p)])
    log_decay, beta = -0.1 * torch.rand(b, t, h), torch.rand(b, t, h)
    want = transformers.models.qwen3_5.modeling_qwen3_5.torch_chunk_gated_delta_rule(
        *(x.repeat_interleave(h // g, dim=2) for x in (q, k)),
        v,
        g=log_decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    operands = (x.numpy() for x in (q, k, v, log_decay, beta))
    y, final = gated_delta_rule(*operands, normalize=True, state=state.numpy().swapaxes(2, 3))
    assert_close([y, final.swapaxes(2, 3)], [x.numpy() for x in want], 1e-5)


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", False), ("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_language_model_of_a_multimodal_checkpoint(family, tied, tmp_path):
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=copy.deepcopy(CONFIGS[f"{family}_text"]),
        vision_config=vision | {"out_hidden_size": 16, "num_position_embeddings": 4},
        tie_word_embeddings=tied,
    )
    theirs = fill_and_save(transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "theirs")
    model, tokens = models.load(tmp_path / "theirs"), random_tokens(2, 19)
    want = their_logits(theirs, tokens)
    assert_close(jax.jit(models.CausalLM.__call__)(model, tokens), want, 1e-4)

    models.save(model, tmp_path / "ours")
    reloaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_close(their_logits(reloaded, tokens), want, 1e-5)


@pytest.mark.parametrize("family", ["bamba", "qwen3_5_text", "lfm3", "mistral"])  # the last two outrun their windows
def test_beam_search(family, tmp_path):
    theirs, prompts = write(family, tmp_path), [[3, 9, 27], [5], [7, 8], [11, 2, 30, 31]]
    options, ends = {"max_new_tokens": 8, "num_beams": 3}, [*range(4, 40, 4), 33]
    settings = {"eos_token_id": ends, "pad_token_id": 0, "early_stopping": "never"}
    want = [theirs.generate(torch.tensor([p]), **options, **settings)[0, len(p) :].tolist() for p in prompts]
    assert models.generate(models.load(tmp_path), prompts, **options, eos_id=ends) == want
    assert len(set(map(len, want))) > 1
