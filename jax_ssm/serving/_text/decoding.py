"""From tokens to a stream of text."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax_ssm.serving._text.special import special_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_INCOMPLETE = "\ufffd"  # what half a character decodes to
_CONTEXT = 4  # tokens, which is enough to hold any character

# A byte-level vocabulary writes a printable byte as itself, and numbers the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class Decoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.special = {i: token.content for i, token in special_tokens(tokenizer).items()}
        if backend := getattr(tokenizer, "backend_tokenizer", None):  # its calls cost a tenth of the wrapper's
            self.decode, self._piece = backend.decode, backend.id_to_token
        else:
            size = len(tokenizer)
            self.decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
            self._piece = lambda token: tokenizer.convert_ids_to_tokens(token) if token < size else None
        self._letter = tokenizer.encode("a", add_special_tokens=False)
        self._bytes: dict[int, bytes] = {}

    def stream(self, prompt: Sequence[int], stop: Sequence[str] = ()) -> "TextStream":
        return TextStream(self, prompt, stop)

    def has_text(self, token: int) -> bool:
        """A model's vocabulary is often padded with ids that its tokenizer lacks."""
        return token not in self.special and self._piece(token) is not None

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._piece(token)))

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 of one token in the middle of a text, which may be part of a character, or a special token."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        if not self.has_text(token):
            return self.special.get(token, "").encode()
        piece = self._piece(token)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        text = _added(self.decode(self._letter), self.decode([*self._letter, token]))
        if _INCOMPLETE in text and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        return text.encode()


class TextStream:
    """What an answer adds to the decoded prompt, up to the first stop string. Special tokens have no text.

    A token's text depends on its neighbours. The first token of a text loses its leading space, a character may span
    tokens, and one stray byte turns a whole run of byte tokens into U+FFFD. So a new token is decoded together with the
    last few, and text is held back until no later token can change it or make it part of a stop string.

    Attributes:
      stopped: Whether the answer has reached a stop string, or a special token whose whole text is one.
    """

    def __init__(self, decoder: Decoder, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._decoder, self._stop = decoder, stop
        self._window: list[int] = []
        for token in filter(decoder.has_text, map(int, reversed(prompt))):
            self._window.append(token)
            if len(self._window) >= _CONTEXT and not decoder.is_byte(token):
                break
        self._window.reverse()
        self._known: str = decoder.decode(self._window)  # the part of the window's text that is accounted for
        self._held = ""  # certain text that may be the start of a stop string

    def add(self, token: int) -> str:
        """The text that the answer's next token makes certain. After a stop there is none."""
        if self.stopped:
            return ""
        if not self._decoder.has_text(token):
            return self._end_here() if self._decoder.special.get(token) in self._stop else ""
        self._window.append(token)
        is_byte = self._decoder.is_byte(token)
        if is_byte and not self._stop:
            return ""
        certain = self._decoder.decode(self._window).removesuffix(_INCOMPLETE)
        new = _added(self._known, certain)
        text = self._held + new
        if any(stop in text for stop in self._stop):
            return self._end_here()
        if is_byte or not new:
            return ""
        self._known = certain
        if len(self._window) > 4 * _CONTEXT:
            del self._window[:-_CONTEXT]
            self._known = self._decoder.decode(self._window).removesuffix(_INCOMPLETE)
        cut = min((_possible_start(text, stop) for stop in self._stop), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """The text that was held back, once the answer has ended."""
        if self.stopped:
            return ""
        text = self._held + _added(self._known, self._decoder.decode(self._window))
        starts = [text.index(stop) for stop in self._stop if stop in text]
        self.stopped = bool(starts)
        return text[: min(starts, default=None)]

    def _end_here(self) -> str:
        text, self.stopped = self.finish(), True
        return text


def _added(known: str, text: str) -> str:
    """`text` starts with `known`, unless the answer has completed or spoiled the prompt's last characters."""
    if text.startswith(known):
        return text[len(known) :]
    changes = (i for i, (old, new) in enumerate(zip(known, text, strict=False)) if old != new)
    return text[next(changes, len(known)) :]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
