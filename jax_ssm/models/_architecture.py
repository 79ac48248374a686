"""What a family makes of a config: the layers of a `CausalLM`, and their names in a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from flax import nnx


@dataclass(frozen=True)
class Branch:
    """One term of a layer: `after · module(before · norm(x))`.

    Attributes:
      build: Makes the module from the model's width and the keywords that every layer takes.
    """

    build: Callable[..., nnx.Module]
    before: float = 1.0
    after: float = 1.0


@dataclass(frozen=True)
class LayerPlan:
    """`mamba` and `attention` work side by side on one norm's output. `mlp` follows, with a norm of its own."""

    mamba: Branch | None = None
    attention: Branch | None = None
    mlp: Branch | None = None


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each module. The defaults are Llama's.

    Attributes:
      gate: If it is the same as `up`, one tensor holds both.
      aliases: Other spellings of the start of a name, and the one that `save` writes.
    """

    embed: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    layers: str = "model.layers"
    # Within a layer:
    norm: str = "input_layernorm"
    mamba: str = "mamba"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    layers: Sequence[LayerPlan]
    epsilon: float
    tied: bool  # whether the head is the embedding
    names: Names
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
