"""From a string or a chat to tokens."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jax_ssm._core.checks import Arguments
from jax_ssm.serving._text.special import Masking

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Chat = Sequence[Mapping[str, Any]]

# The other arguments of `apply_chat_template` would replace the template, or change what the call returns.
_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents", "tools"}


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def encode(
        self,
        check: Arguments,
        prompt: str | Chat,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_length: int | None = None,
    ) -> list[int]:
        """A string gets the tokens of `tokenizer.encode`, and a chat those of `apply_chat_template`, except that the
        text of a special token stays text in a message and in `chat_template_kwargs`.

        A prompt far past `max_length` is refused without reading all of it. The caller checks the exact length.
        """
        if isinstance(prompt, str):
            return self._encode(check, prompt, max_length, add_special_tokens=True)
        self._check_chat(check, prompt, chat_template_kwargs := chat_template_kwargs or {})
        chat = [[dict(message) for message in prompt], dict(chat_template_kwargs)]
        rendered = self._render(check, *chat)
        tokens = self._encode(check, rendered, max_length, add_special_tokens=False)
        masks = self._masking.masks(check, chat)
        if not masks:
            return tokens
        masked = self._render(check, *self._masking.mask(chat, masks))
        if self._masking.agrees(tokens, rendered, masked):
            return tokens
        return self._masking.encode(check, masked, masks)

    @functools.cached_property
    def _masking(self) -> Masking:
        return Masking(self._tokenizer)

    def _check_chat(self, check: Arguments, messages: Chat, options: Mapping[str, Any]) -> None:
        if not self._tokenizer.chat_template:
            check.fail("the tokenizer has no chat template. Send the prompt as plain text.")
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            check.fail('a chat must be a list of one or more messages, such as {"role": "user", "content": "Hello"}.')
        if not isinstance(options, Mapping):
            check.fail(f"chat_template_kwargs is of type {type(options).__name__}, but must be a dict.", TypeError)
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - _TEMPLATE_ARGUMENTS
        for name in sorted(reserved & options.keys()):
            check.fail(f"chat_template_kwargs has {name!r}, which is not a variable of the template. Remove it.")

    def _render(self, check: Arguments, messages: Any, options: Any) -> str:
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            check.fail(f"the chat template fails ({type(error).__name__}: {error}).")

    def _encode(self, check: Arguments, text: str, max_length: int | None, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # a lone surrogate, which is how Python keeps an undecodable byte
            check.fail(f"the prompt is not UTF-8, at character {error.start + 1}. Convert it to UTF-8, as iconv does.")
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        if max_length is not None:
            most = max_length + 1024  # a cut through a long token leaves several short ones
            size = 8 * most
            while size < len(text):
                if len(encode(text[:size])) > most:
                    check.fail(f"the prompt has more tokens than max_length, which is {max_length}. Shorten it.")
                size *= 2
        return encode(text)
