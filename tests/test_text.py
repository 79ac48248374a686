"""The command's tokenizers, chat templates and stream of text."""

import codecs
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from jax_ssm._command.text import encode_prompt, open_tokenizer, stream_text
from jax_ssm._core.checks import Arguments

CHECKPOINT = Path(__file__).parent / "stored" / "checkpoint"
CHECK = Arguments("generate")


@pytest.fixture
def folder(tmp_path):
    """A tokenizer with no model beside it."""
    for file in CHECKPOINT.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    return tmp_path


def tokens_of(folder, prompt, chat=False):
    tokenizer = open_tokenizer(CHECK, str(folder), None)
    return "".join(tokenizer.convert_ids_to_tokens(encode_prompt(CHECK, tokenizer, prompt, chat)))


def update_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values))


def test_a_template_may_mark_the_assistants_text(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}q:{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    assert tokens_of(folder, "why?", chat=True) == "<s>▁q:why?"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no users') }}", "no users"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 + messages }}", "TypeError"),
    ],
)
def test_a_template_that_fails_is_a_message(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=f"generate: the chat template fails.*{message}"):
        tokens_of(folder, "a", chat=True)


def test_files_from_windows_give_the_same_tokens(folder):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}\n{{ m.content }}{% endfor %}\n")
    want = tokens_of(folder, "é", chat=True)
    for file in folder.iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert tokens_of(folder, "é", chat=True) == want == "▁é"


def test_a_prompt_is_neither_cut_nor_padded(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=9, pad_token="<unk>")
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", model_max_length=3)
    assert tokens_of(folder, "abcd") == "<s>▁abcd"


def test_the_tokenizer_is_that_of_tokenizer_json_whatever_class_or_path_is_named(folder):
    update_json(
        folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", tokenizer_file="/gone/tokenizer.json"
    )
    assert tokens_of(folder, "A b") == "<s>▁a▁b"


def test_a_vocabulary_with_merges_serves_as_a_tokenizer(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    assert encode_prompt(CHECK, open_tokenizer(CHECK, str(tmp_path), None), "a a", chat=False) == [0, 2]


def test_a_tokenizers_own_code_is_never_run(folder):
    (folder / "own.py").write_text("raise SystemExit('this ran')")
    update_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert tokens_of(folder, "a") == "<s>▁a"
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    with pytest.raises(ValueError, match=r"(?s)does not load.*custom code"):
        tokens_of(folder, "a")


def test_a_damaged_tokenizer_is_a_message(folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"generate: the tokenizer of .* does not load"):
        tokens_of(folder, "a")


def build_tokenizer(pieces, decoder):
    backend = Tokenizer(BPE({piece: i for i, piece in enumerate(["</s>", *pieces])}, []))
    backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", clean_up_tokenization_spaces=True)


def byte_fallback():
    """As in Llama 2 and Mistral."""
    pieces = ["a", "▁a", "▁", "▁.", *(f"<0x{byte:02X}>" for byte in "é世\n ".encode() + b"\xff")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return build_tokenizer(pieces, decoders.Sequence(steps))


def byte_level():
    """As in GPT-NeoX and Llama 3, where a token may hold parts of two characters."""
    ((data, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("a é世")
    return build_tokenizer([*data, data[1] + ".", data[:3], data[3:5], data[5:]], decoders.ByteLevel())


def metaspace():
    return build_tokenizer(["a", "▁a", "▁", "▁▁", "▁."], decoders.Metaspace())


@pytest.mark.parametrize("build", [byte_fallback, byte_level, metaspace])
def test_the_stream_is_what_any_answer_adds_to_the_decoded_prompt(build):
    tokenizer, rng = build(), np.random.default_rng(0)
    for _ in range(500):
        # A model's vocabulary is often padded with ids that its tokenizer lacks.
        prompt, answer = (rng.integers(len(tokenizer) + 1, size=rng.integers(1, most)).tolist() for most in (4, 12))
        known, whole = map(tokenizer.backend_tokenizer.decode, (prompt, prompt + answer))
        while not whole.startswith(known):  # a stray byte has spoiled the prompt's last characters
            known = known[:-1]
        assert "".join(stream_text(tokenizer, prompt, answer)) == whole.removeprefix(known), (prompt, answer)


@pytest.mark.parametrize(
    ("answer", "want"),
    [
        ("▁a ▁.", [" a", " .", ""]),
        ("<0xC3> <0xA9> a ▁a", ["éa", " a", ""]),
        ("<0xC3> <0xA9> <0xFF> a", ["\ufffd\ufffd\ufffda", ""]),  # a stray byte after a whole character
        ("<0xC3> <0xA9> </s> <0xFF>", ["\ufffd\ufffd\ufffd"]),
        ("a <0xE4> <0xB8>", ["a", "\ufffd\ufffd"]),
    ],
)
def test_text_comes_as_soon_as_it_is_certain(answer, want):
    tokenizer = byte_fallback()
    prompt, answer = tokenizer.convert_tokens_to_ids(["a"]), tokenizer.convert_tokens_to_ids(answer.split())
    assert list(stream_text(tokenizer, prompt, answer)) == want
