"""A relative bias and cross-attention, against the first decoder layer of the real T5-small."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm import KVCache, decode_attention
from tests.support.accuracy import assert_close

torch = pytest.importorskip("torch", reason="the comparisons with transformers need PyTorch")
transformers = pytest.importorskip("transformers")
huggingface_hub = pytest.importorskip("huggingface_hub")

B, T, MEMORY, HEADS, SIZE = 2, 24, 19, 8, 64


@pytest.fixture(scope="module")
def layer():
    try:  # from_pretrained would keep trying for a minute and a half where there is no network
        folder = huggingface_hub.snapshot_download(
            "google-t5/t5-small", allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    model = transformers.T5ForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    return model.eval().requires_grad_(False).decoder.block[0].layer


def heads(projection, x):
    return projection(x).numpy().reshape(B, -1, HEADS, SIZE)


def joined(attention, out):
    return attention.o(torch.tensor(np.asarray(out)).flatten(2)).numpy()


def hidden(tokens):
    return torch.randn(B, tokens, 512, generator=torch.Generator().manual_seed(tokens)) / 4


def test_self_attention_with_a_relative_bias(layer, implementation):
    attention, x = layer[0].SelfAttention, hidden(T)
    want = attention(x, mask=torch.full((1, 1, T, T), -torch.inf).triu(1))[0].numpy()

    q, k, v = (heads(projection, x) for projection in (attention.q, attention.k, attention.v))
    bias, cache = attention.compute_bias(T, T).numpy(), KVCache.zeros(B, T, HEADS, SIZE, jnp.float32)
    for part in (slice(0, T - 2), slice(T - 2, T - 1), slice(T - 1, T)):
        out, cache = decode_attention(
            q[:, part], k[:, part], v[:, part], cache, scale=1.0, bias=bias[:, :, part], implementation=implementation
        )
        assert_close(joined(attention, out), want[:, part], 1e-5)


def test_cross_attention(layer, implementation):
    attention, x, memory, lengths = layer[1].EncDecAttention, hidden(T), hidden(MEMORY), np.int32([MEMORY, 7])
    mask = np.where(np.arange(MEMORY) < lengths[:, None, None, None], np.float32(0), -np.inf)
    want = attention(x, key_value_states=memory, mask=torch.tensor(mask))[0].numpy()

    cache = KVCache.zeros(B, 32, HEADS, SIZE, jnp.float32).append(
        heads(attention.k, memory), heads(attention.v, memory), lengths=lengths, implementation=implementation
    )
    out, _ = decode_attention(heads(attention.q, x), None, None, cache, scale=1.0, implementation=implementation)
    assert_close(joined(attention, out), want, 1e-5)
