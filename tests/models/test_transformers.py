"""Compares with `transformers`, on checkpoints that it writes."""

import copy

import jax
import numpy as np
import pytest
from flax import nnx

from jax_ssm import gated_delta_rule, models
from tests.models.families import CONFIGS, random_tokens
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


IN_CI = ("mamba2", "granitemoehybrid")


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f in IN_CI else pytest.mark.gpu) for f in CONFIGS])
def test_the_loss_and_its_gradients(family, tmp_path):
    if family in ("bamba", "lfm3"):  # 5.17 lacks LFM3, and its Bamba normalises across groups
        pytest.importorskip("transformers", minversion="5.27")
    tokens, lengths, answers = random_tokens(2, 19), np.array([19, 11]), random_tokens(2, 19, seed=1) % 4 > 0
    theirs = write(family, tmp_path / "weights").requires_grad_(True)
    theirs.get_input_embeddings().padding_idx = None  # or PyTorch drops the gradient of that token, even if it is real
    labels = np.where(answers & (np.arange(19) < lengths[:, None]), tokens, -100)
    want = theirs(torch.tensor(tokens).long(), labels=torch.tensor(labels).long(), use_cache=False).loss
    want.backward()
    for weight in theirs.parameters():  # a checkpoint of the gradients puts them in our layout
        weight.data = weight.grad
    theirs.save_pretrained(tmp_path / "gradients")

    loss = jax.jit(nnx.value_and_grad(lambda model: model.loss(tokens, lengths=lengths, weights=answers)))
    got, gradients = loss(models.load(tmp_path / "weights", implementation="xla"))
    assert_close(got, want.item(), 1e-5)
    assert_close(gradients, nnx.state(models.load(tmp_path / "gradients"), nnx.Param), 1e-4)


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


@pytest.mark.parametrize("tied", [False, True])
def test_the_language_model_of_a_multimodal_checkpoint(tied, tmp_path):
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    config = transformers.Qwen3_5Config(
        text_config=copy.deepcopy(CONFIGS["qwen3_5_text"]),
        vision_config=vision | {"out_hidden_size": 16, "num_position_embeddings": 4},
        tie_word_embeddings=tied,
    )
    theirs = fill_and_save(transformers.Qwen3_5ForConditionalGeneration(config), tmp_path / "theirs")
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
