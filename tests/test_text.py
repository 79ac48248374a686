"""Tokenizers, chat templates and the stream of text."""

import codecs
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from jax_ssm._command.checkpoint import open_tokenizer
from jax_ssm._core.checks import Arguments
from jax_ssm.serving._text import Decoder, Encoder
from tests.checkpoints.folders import edit_json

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
    tokens = Encoder(tokenizer).encode(CHECK, [{"role": "user", "content": prompt}] if chat else prompt)
    return "".join(tokenizer.convert_ids_to_tokens(tokens))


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
    edit_json(folder / "tokenizer_config.json", model_max_length=3)
    assert tokens_of(folder, "abcd") == "<s>▁abcd"


def test_the_tokenizer_is_that_of_tokenizer_json_whatever_class_or_path_is_named(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", tokenizer_file="/gone/tokenizer.json")
    assert tokens_of(folder, "A b") == "<s>▁a▁b"


def test_a_vocabulary_with_merges_serves_as_a_tokenizer(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    assert Encoder(open_tokenizer(CHECK, str(tmp_path), None)).encode(CHECK, "a a") == [0, 2]


def test_a_tokenizers_own_code_is_never_run(folder):
    (folder / "own.py").write_text("raise SystemExit('this ran')")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert tokens_of(folder, "a") == "<s>▁a"
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    with pytest.raises(ValueError, match=r"(?s)does not load.*custom code"):
        tokens_of(folder, "a")


def test_a_damaged_tokenizer_is_a_message(folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"generate: the tokenizer of .* does not load"):
        tokens_of(folder, "a")


def test_a_prompt_far_too_long_is_refused_from_its_start(folder, monkeypatch):
    tokenizer, sizes = open_tokenizer(CHECK, str(folder), None), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options))
    with pytest.raises(ValueError, match="more tokens than max_length, which is 100"):
        Encoder(tokenizer).encode(CHECK, "a" * 10**7, max_length=100)
    assert sum(sizes) < 10**4


def test_a_long_text_of_few_tokens_is_not_refused(folder):
    tokenizer = open_tokenizer(CHECK, str(folder), None)
    tokenizer.add_tokens(["-" * 400])
    assert len(Encoder(tokenizer).encode(CHECK, "-" * 400 * 99, max_length=100)) == 100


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


def stream_text(decoder, prompt, answer, stop=()):
    """The pieces of text, and how many tokens it took to reach a stop, if one came."""
    stream, pieces = decoder.stream(prompt, stop), []
    for token in answer:
        pieces.append(stream.add(token))
        if stream.stopped:
            break
    count = len(pieces)
    return [*pieces, stream.finish()], count if stream.stopped else None


def random_cases(tokenizer):
    """Prompts and answers, with the text that each answer adds."""
    rng = np.random.default_rng(0)
    for _ in range(500):
        # A model's vocabulary is often padded with ids that its tokenizer lacks.
        prompt, answer = (rng.integers(len(tokenizer) + 1, size=rng.integers(1, most)).tolist() for most in (12, 40))
        yield prompt, answer, added_text(tokenizer, prompt, answer)


def added_text(tokenizer, prompt, answer):
    known, whole = map(tokenizer.backend_tokenizer.decode, (prompt, prompt + answer))
    while not whole.startswith(known):  # the answer has completed or spoiled the prompt's last characters
        known = known[:-1]
    return whole.removeprefix(known)


@pytest.mark.parametrize("build", [byte_fallback, byte_level, metaspace])
def test_the_stream_is_what_any_answer_adds_to_the_decoded_prompt(build):
    decoder = Decoder(tokenizer := build())
    for prompt, answer, want in random_cases(tokenizer):
        assert "".join(stream_text(decoder, prompt, answer)[0]) == want, (prompt, answer)


@pytest.mark.parametrize("build", [byte_fallback, byte_level, metaspace])
@pytest.mark.parametrize("stop", [[" a"], ["aa ", " ."], ["é", "\n", "  a"]])
def test_any_answer_ends_at_the_token_that_completes_a_stop_string(build, stop):
    decoder, stops = Decoder(tokenizer := build()), 0
    for prompt, answer, want in random_cases(tokenizer):
        count = None
        for length in range(1, len(answer) + 1):
            text = added_text(tokenizer, prompt, answer[:length])
            if starts := [text.index(each) for each in stop if each in text]:
                want, count, stops = text[: min(starts)], length, stops + 1
                break
        pieces, taken = stream_text(decoder, prompt, answer, stop)
        assert ("".join(pieces), taken) == (want, count), (prompt, answer)
    assert stops > 10


@pytest.mark.parametrize(
    ("answer", "stop", "want", "taken"),
    [
        ("▁a ▁.", [], [" a", " .", ""], None),
        ("<0xC3> <0xA9> a ▁a", [], ["", "", "éa", " a", ""], None),
        ("<0xC3> <0xA9> <0xFF> a", [], ["", "", "", "\ufffd\ufffd\ufffda", ""], None),  # a stray byte spoils its run
        ("<0xC3> <0xA9> </s> <0xFF>", [], ["", "", "", "", "\ufffd\ufffd\ufffd"], None),
        ("a <0xE4> <0xB8>", [], ["a", "", "", "\ufffd\ufffd"], None),
        ("▁a a a ▁. a", ["aa ."], [" ", "", "a", "", ""], 4),
        ("▁a ▁a a", ["a ."], [" ", "a ", "a", "a"], None),  # false starts
        ("a <0x0A> <0x0A>", ["\n"], ["a", "", ""], 2),
        ("a </s> a", ["ab", "</s>"], ["", "a", ""], 2),
    ],
)
def test_text_comes_as_soon_as_it_is_certain(answer, stop, want, taken):
    tokenizer = byte_fallback()
    prompt, answer = tokenizer.convert_tokens_to_ids(["a"]), tokenizer.convert_tokens_to_ids(answer.split())
    assert stream_text(Decoder(tokenizer), prompt, answer, stop) == (want, taken)


def test_a_long_run_of_broken_characters_is_decoded_in_short_windows():
    decoder, sizes = Decoder(tokenizer := byte_level()), []
    decoder.decode = lambda tokens: sizes.append(len(tokens)) or tokenizer.backend_tokenizer.decode(tokens)
    half = tokenizer.convert_tokens_to_ids("Ã")
    assert "".join(stream_text(decoder, [1] * 1000, [half] * 1000)[0]) == "\ufffd" * 1000
    assert max(sizes) < 20


@pytest.mark.parametrize(
    ("build", "pieces", "want"),
    [
        (byte_fallback, "▁a <0xC3> <0x0A> </s>", [b" a", b"\xc3", b"\n", b"</s>"]),
        (byte_level, "Ġ. aĠÃ ©ä ¸ĸ", [b" .", b"a \xc3", b"\xa9\xe4", b"\xb8\x96"]),
        (metaspace, "▁a ▁▁", [b" a", b"  "]),
    ],
)
def test_the_bytes_of_a_token(build, pieces, want):
    decoder = Decoder(tokenizer := build())
    tokens = [*tokenizer.convert_tokens_to_ids(pieces.split()), len(tokenizer)]
    assert list(map(decoder.token_bytes, tokens)) == [*want, b""]
