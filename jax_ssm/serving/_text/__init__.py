"""From text and chats to tokens, and from tokens to a stream of text, with a tokenizer of `transformers`."""

from jax_ssm.serving._text.decoding import Decoder, TextStream
from jax_ssm.serving._text.encoding import Chat, Encoder

__all__ = ["Chat", "Decoder", "Encoder", "TextStream"]
