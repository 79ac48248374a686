"""Finds the assistant's tokens in a transcript, whatever the chat template.

Each answer is learnt after the history that the model would get when it generates. Many templates only append, and
then a transcript is one document. Where a template rewrites earlier turns, as by dropping their reasoning, the next
answer starts a new document, in which those turns are only context.

As in the engine, the text of a special token stays text in what the assistant is told. In its own messages it is the
token, which the model may have to learn.
"""

import functools
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune_data.batches import Document
from finetune_data.files import BadData, Transcript
from jax_ssm._core.checks import Arguments
from jax_ssm.serving._text.special import Masking

_masking_of = functools.lru_cache(maxsize=1)(Masking)
_MARK = "\ue000"  # a character of private use, which stands in for an answer


def documents_of(transcript: Transcript, tokenizer: PreTrainedTokenizerBase) -> Iterator[Document]:
    masking, masks = _masking_of(tokenizer), {}
    if masking.is_spelled_in(
        [transcript.tools, *(each for each in transcript.messages if each["role"] != "assistant")]
    ):
        masks = masking.masks(Arguments(transcript.where), transcript)
        messages = [each if each["role"] == "assistant" else masking.mask(each, masks) for each in transcript.messages]
        transcript = transcript._replace(messages=messages, tools=masking.mask(transcript.tools, masks))

    text, spans = "", list[tuple[int, int]]()
    for index in transcript.answers:
        prompt, answer = _prompt_and_answer(transcript, index, tokenizer)
        if not prompt.startswith(text):
            yield _document(transcript.where, text, spans, tokenizer, masks)
            spans = []
        text = prompt + answer
        spans.append((len(prompt), len(text)))
    yield _document(transcript.where, text, spans, tokenizer, masks)


def _prompt_and_answer(transcript: Transcript, index: int, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """The answer ends with the end token, if the template writes one."""
    message = transcript.messages[index]

    def render(*last: dict[str, Any], prompting: bool = False) -> str:
        messages = [*transcript.messages[:index], *last]
        options: dict[str, Any] = {"tools": transcript.tools, "add_generation_prompt": prompting, "tokenize": False}
        try:
            return str(tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadData(f"{transcript.where}: the chat template fails ({type(error).__name__}: {error}).") from None

    prompt, whole, marked = render(prompting=True), render(message), render({"role": "assistant", "content": _MARK})
    start = len(prompt)
    if not whole.startswith(prompt):
        start = len(_shared_start(whole, marked))
        # If only the answer's opening differs, as when the prompt opens a reasoning that this answer lacks, the
        # answer keeps its own. Otherwise the template has rewritten the history, and the model will see the prompt's.
        if whole.startswith(_shared_start(prompt, render())):
            prompt = whole[:start]
    answer = whole[start:]

    calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if _MARK not in marked or not all(name in answer for name in calls):
        lost = "tool calls" if _MARK in marked else "content"
        raise BadData(f"{transcript.where}, message {index + 1}: the chat template leaves out its {lost}.")
    _, _, surplus = marked.rpartition(_MARK)[2].partition(str(tokenizer.eos_token))
    return prompt, answer.removesuffix(surplus)


def _shared_start(a: Any, b: Any) -> Any:
    """Of two strings, or of two lists."""
    return a[: next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))]


def _document(
    where: str, text: str, spans: list[tuple[int, int]], tokenizer: PreTrainedTokenizerBase, masks: dict[int, int]
) -> Document:
    """A token counts if any of it lies in an answer, since the first may take in a space from the prompt."""
    if masks:
        encode = functools.partial(_masking_of(tokenizer).encode, Arguments(where), masks=masks)
        tokens = encode(text)
        runs = [range(len(_shared_start(tokens, encode(text[:low]))), len(encode(text[:high]))) for low, high in spans]
        return Document(tokens, [any(i in run for run in runs) for i in range(len(tokens))], where)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    counted = [any(start < high and end > low for low, high in spans) for start, end in encoded.offset_mapping]
    return Document(encoded.input_ids, counted, where)
