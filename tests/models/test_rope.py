"""Each form of RoPE in a config gives the frequencies and the scale that `transformers` computes."""

import json

import numpy as np
import pytest

from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._checkpoint.config import Config
from tests.models.families import CONFIGS

torch = pytest.importorskip("torch", reason="the comparisons with transformers need PyTorch")
transformers = pytest.importorskip("transformers")

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "empty rope_scaling": ("llama", {"rope_scaling": {}, "rope_parameters": YARN | {"rope_theta": 77.0}}),
    "both spellings": ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 7}}),
    "context at the top": ("llama", {"rope_scaling": LLAMA3 | {ORIGINAL: 4096}, ORIGINAL: 64}),
    "context at the top for yarn": ("qwen3", {"rope_scaling": YARN, ORIGINAL: 64}),
    "no context": ("mistral", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
    "no factor": ("qwen2", {"rope_scaling": YARN | {"factor": None}}),
    "betas": ("lfm2", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    "null truncate": ("qwen2", {"rope_scaling": YARN | {"truncate": None}}),
    "mscale": ("falcon_h1", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}, "rope_theta": 100.0}),
    "attention_factor": ("bamba", {"rope_scaling": YARN | {"attention_factor": 0.8}}),
    "granite": ("granitemoehybrid", {"position_embedding_type": "rope", "rope_scaling": YARN}),
    "proportional": ("llama", {"rope_scaling": {"rope_type": "proportional", "factor": 2.0}}),
    "a quarter by default": ("qwen3_5_text", {"rope_parameters": None}),
    "the share at the top": ("qwen3_5_text", {"rope_parameters": None, "partial_rotary_factor": 0.75}),
    "a share with yarn": ("qwen3_5_text", {"rope_parameters": YARN | {"mrope_section": [2, 1, 1]}}),
    "olmo's default": ("olmo_hybrid", {"rope_parameters": None}),
    "no base": ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}),
    "no base at the top": ("olmo_hybrid", {"rope_parameters": None, "rope_theta": None}),
    "lfm3's defaults": ("lfm3", {"rope_parameters": None}),
    "lfm3 with yarn": ("lfm3", {"rope_parameters": {"full_attention": YARN, "sliding_attention": {}}, ORIGINAL: 64}),
}


@pytest.mark.parametrize("case", CASES)
def test_frequencies_and_scale(case, tmp_path):
    family, change = CASES[case]
    config = CONFIGS[family] | {"head_dim": 32, "max_position_embeddings": 2048} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).rotary_emb
    prefix = "full_attention_" if family == "lfm3" else ""
    [attention] = [
        b for b in _families.describe(Config(Arguments("test"), config)).layers[-1][0].branches if b.name == "attention"
    ]
    rope = attention.build.keywords["rope"]
    if theirs is None:
        assert rope is None
        return
    frequencies = rope.base ** -(np.arange(0, rope.dim, 2) / rope.dim) if rope.frequencies is None else rope.frequencies
    np.testing.assert_allclose(frequencies, getattr(theirs, f"{prefix}inv_freq").numpy(), rtol=1e-5)
    assert rope.scale == pytest.approx(getattr(theirs, f"{prefix}attention_scaling"))
