"""What a model keeps of its checkpoint besides the weights."""

from dataclasses import dataclass, field
from typing import Any

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.config import Config, parse_json

COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


@dataclass(frozen=True)
class Source:
    """Held as text and bytes, which makes it a static part of the model, and lets the folder go.

    Attributes:
      config: JSON, in the form of `transformers`.
      files: The name and contents of each of the `COMPANIONS` that the checkpoint has.
    """

    config: str = field(repr=False)
    files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)

    def end_tokens(self, check: Arguments) -> Any:
        """An id or a list, as the checkpoint has it."""
        for data in (dict(self.files).get("generation_config.json", "{}"), self.config):
            settings = Config(check, parse_json(check, "generation_config.json", data))
            if settings.has("eos_token_id"):
                return settings.values["eos_token_id"]
        return ()
