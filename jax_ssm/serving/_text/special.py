"""Keeps the text of a special token inside a chat message from becoming that token."""

import contextlib
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import tokenizers

from jax_ssm._core.checks import Arguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PRIVATE_USE = range(0xF0000, 0x110000)


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, tokenizers.AddedToken]:
    named = set(tokenizer.all_special_ids)
    return {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.special or i in named}


class Masking:
    """Tells the special tokens that a template writes from those that a message spells.

    To search the messages for them would not do, because a template may join strings or cut parts out, and a tokenizer
    may normalise them. So each character that could start a special token is masked: an unused character stands in for
    it. Whatever special tokens the rendered chat then has are the template's own.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._special = special_tokens(tokenizer)
        self._ids = {token.content: i for i, token in self._special.items()}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        normalized = any(token.normalized for token in self._special.values())
        self._normalizer = self._backend.normalizer if self._backend and normalized else None
        self._starts = {self._normalize(content[0]) for content in self._ids}
        self._secret = secrets.token_hex(16)
        self._control = set(self._special)  # those that no text should give, unlike the one for unknown characters
        if self._backend:
            with contextlib.suppress(Exception):  # from a model that has no such token
                self._control -= {token.id for token in self._backend.model.tokenize(chr(_PRIVATE_USE[-1]))}
            self._renamed, self._original_ids = self._rename(self._backend, tokenizer.added_tokens_decoder)

    def is_spelled_in(self, value: Any) -> bool:
        """Whether one string in `value` holds the whole text of a special token."""
        return any(map(self._pattern.search, _strings(value)))

    def masks(self, check: Arguments, value: Any) -> dict[int, int]:
        """A table for `str.translate`. It is empty if no string in `value` has a character to mask."""
        used = set[str]().union(*_strings(value))
        starts = sorted(ord(character) for character in used if self._normalize(character) in self._starts)
        masks = dict(zip(starts, (code for code in _PRIVATE_USE if chr(code) not in used), strict=False))
        if len(masks) < len(starts):
            check.fail("the messages hold nearly all of Unicode's private-use characters. Remove them.")
        return masks

    def mask(self, value: Any, masks: dict[int, int], is_name: bool = False) -> Any:
        """A template compares keys, roles and types with its own words, so those change only if they spell a token."""
        if isinstance(value, str):
            return value if is_name and not self._pattern.search(value) else value.translate(masks)
        if isinstance(value, Mapping):
            return {self.mask(k, masks, True): self.mask(v, masks, k in ("role", "type")) for k, v in value.items()}
        return [self.mask(item, masks) for item in value] if isinstance(value, list | tuple) else value

    def agrees(self, tokens: list[int], rendered: str, masked: str) -> bool:
        """Whether a rendered chat, and its tokens, have just the special tokens that the masked one has."""
        own = self._pattern.findall(masked)
        wanted = [self._ids[text] for text in own if self._ids[text] in self._control]
        return self._pattern.findall(rendered) == own and [i for i in tokens if i in self._control] == wanted

    def encode(self, check: Arguments, masked: str, masks: dict[int, int]) -> list[int]:
        """The special tokens of `masked`, with all between them unmasked and encoded as text."""
        if not self._backend:
            check.fail("a message spells a special token. Remove it, or use a tokenizer that has a tokenizer.json.")
        text = self._pattern.sub(lambda match: self._secret + match[0], masked)
        text = text.translate({mask: code for code, mask in masks.items()})
        (encoding,) = self._renamed.encode_batch([text])  # unlike `encode`, this lets other threads run
        tokens = []
        for i, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if i in self._original_ids:
                tokens.append(self._original_ids[i])
            elif i in self._control or self._ids.get(text[start:end]) == i:  # a piece of a Unigram model
                characters = map(self._backend.model.tokenize, self._special[i].content)
                tokens += [token.id for character in characters for token in character]
            else:
                tokens.append(i)
        return tokens

    def _normalize(self, character: str) -> str:
        return self._normalizer.normalize_str(character) if self._normalizer else character

    def _rename(
        self, backend: tokenizers.Tokenizer, added: Mapping[int, tokenizers.AddedToken]
    ) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer whose special tokens start with the secret, and the true id of each of its added tokens."""
        renamed = tokenizers.Tokenizer(backend.model)
        renamed.normalizer, renamed.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokens = dict(added)
        for i, token in self._special.items():
            name = self._secret + token.content
            tokens[i] = tokenizers.AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        renamed.add_tokens(list(tokens.values()))
        return renamed, {renamed.token_to_id(token.content): i for i, token in tokens.items()}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)
