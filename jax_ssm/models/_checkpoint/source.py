"""What a model keeps of its checkpoint besides the weights."""

import json
from dataclasses import dataclass, field

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.config import parse_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FOLDER = "additional_chat_templates"

# Glob patterns, relative to the checkpoint's folder.
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", f"{TEMPLATE_FOLDER}/*.jinja")
TOKENIZER = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "tokenizer_config.json",
    "vocab.json",
)
COMPANIONS = (GENERATION_CONFIG, *TOKENIZER, *CHAT_TEMPLATES)


@dataclass(frozen=True)
class Source:
    """Held as text and bytes, which makes it a static part of the model, and lets the folder go.

    Attributes:
      config: JSON, in the form of `transformers`.
      files: The name and contents of each of the `COMPANIONS` that the checkpoint has.
    """

    config: str = field(repr=False)
    files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)

    def end_tokens(self, check: Arguments) -> tuple[int, ...]:
        """The generation config's, or else the config's."""
        for name, data in (GENERATION_CONFIG, dict(self.files).get(GENERATION_CONFIG, "{}")), (CONFIG, self.config):
            value = parse_json(check, name, data).get("eos_token_id")
            if value is None:
                continue
            tokens = value if isinstance(value, list) else [value]
            if not all(type(token) in (int, float) and token >= 0 and token % 1 == 0 for token in tokens):
                check.fail(
                    f"eos_token_id in {name} is {json.dumps(value)}, but must be a token's id or a list of ids, "
                    "without quotes, as in 2 or [2, 7]."
                )
            return tuple(map(int, tokens))
        return ()
