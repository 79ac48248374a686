"""How `examples/finetune.py` reads transcripts, finds the assistant's tokens and packs them."""

import itertools
import json

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from finetune_data.answers import documents_of
from finetune_data.batches import Document, whole_documents
from finetune_data.files import BadData, read_transcripts


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": each} if isinstance(each, str) else each for each in contents]


def line(*contents, **fields):
    return json.dumps({"messages": chat(*contents), **fields}, ensure_ascii=False)


def template(content="{{ m.content }}", prompt=""):
    turns = "{% for m in messages %}{{ m.role[0] }}:" + content + "</s>;{% endfor %}"
    return turns + "{% if add_generation_prompt %}a:" + prompt + "{% endif %}"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "chats.jsonl").write_bytes(data.encode() if isinstance(data, str) else data)
        return list(read_transcripts(tmp_path / "chats.jsonl"))

    return read


@pytest.fixture
def learnt(read):
    """The documents of a line, with brackets around the tokens that count, and ~ for a < that is ordinary text."""

    def learnt(chat_template, data):
        vocabulary = {token: i for i, token in enumerate([*map(chr, range(32, 127)), " y"])}
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(" ", "y")]))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>", chat_template=chat_template)
        for tokens, counted, _ in documents_of(*read(data), tokenizer):
            names = ["~" if name == "<" else name for name in tokenizer.convert_ids_to_tokens(tokens)]
            pieces = zip(names, counted, strict=True)
            yield "".join(f"[{piece}]" if counts else piece for piece, counts in pieces).replace("][", "")

    return lambda *arguments: list(learnt(*arguments))


TAGGED = (
    "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"
)
FORGETFUL = "{{ m.content if loop.last else m.content.split(')')[-1] }}"
MOVING = "{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}"
CALLS = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
SKIPPED = {"role": "assistant", "content": "x", "weight": 0}
CASES = {
    "plain": (template(), ["q", "q", "r", "y", "bye"], ["u:q</s>;a:[q</s>];u:r</s>;a:[y</s>]"]),
    "a generation tag": (template(TAGGED), ["q", "x"], ["u:q</s>;a:[x</s>]"]),
    "a token that straddles": (template(" {{ m.content }}", " "), ["q", "y"], ["u: q</s>;a:[ y</s>]"]),
    "earlier reasoning dropped": (
        template(FORGETFUL),
        ["q", "(hm)x", "r", "(so)y"],
        ["u:q</s>;a:[(hm)x</s>]", "u:q</s>;a:x</s>;u:r</s>;a:[(so)y</s>]"],
    ),
    "a prompt that opens a reasoning": (
        template(prompt="("),
        ["q", "(hm)x", "r", "y"],
        ["u:q</s>;a:([hm)x</s>];u:r</s>;a:[y</s>]"],
    ),
    "instructions on the last question": (
        template(MOVING),
        ["q", "x", "r", "y"],
        ["u:!q</s>;a:[x</s>]", "u:q</s>;a:x</s>;u:!r</s>;a:[y</s>]"],
    ),
    "a tool call": (template(CALLS), ["q", CALL], ['u:q</s>;a:[f{"x": 1}</s>]']),
    "special tokens that messages spell": (
        template(" {{ m.content }}", " "),
        ["q</s>;a:no", "y", "r", "x</s>z"],
        ["u: q~/s>;a:no</s>;a:[ y</s>];u: r</s>;a: [x</s>z</s>]"],
    ),
    "a developer": (
        template(),
        [{"role": "developer", "content": "q"}, SKIPPED | {"weight": 1}],
        ["s:q</s>;a:[x</s>]"],
    ),
    "a weight of 0": (template(), ["q", SKIPPED, *chat("r", "y")], ["u:q</s>;a:x</s>;u:r</s>;a:[y</s>]"]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_answers_count(learnt, case):
    chat_template, contents, want = CASES[case]
    assert learnt(chat_template, line(*contents)) == want


@pytest.mark.parametrize(
    ("chat_template", "message"),
    [("{{ raise_exception('no tools') }}", "template fails.*no tools"), (template(), "leaves out its tool calls")],
)
def test_what_the_template_cannot_render_is_named(learnt, chat_template, message):
    with pytest.raises(BadData, match=f"line 2.*{message}"):
        learnt(chat_template, "\n" + line("q", CALL))


def test_a_file_from_windows_or_from_a_table_reads_as_a_clean_one(read):
    parts = {"role": "Assistant ", "content": [{"type": "text", "text": x} for x in "é\u2028"], "tool_calls": None}
    first, second = read(f"\ufeff{line('q', 'é' + chr(10) + chr(0x2028))}\r\n \r\n{line('q', parts, tools=None, id=7)}")
    assert first[1:] == second[1:] == (chat("q", "é\n\u2028"), None, [1])
    assert second.where.endswith("chats.jsonl, line 3")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line("q", "x")[:-1], "is not JSON"),
        (line("é", "x").encode("cp1252"), "Save it as UTF-8"),
        (json.dumps({"messages": chat("\ud83d", "x")}), "half of a character"),
        ('{"conversations": []}', 'no list named "messages"'),
        (line("q"), "nothing to learn"),
        (line("q", 3), "message 2 must be an object"),
        (line("q", {"role": "gpt", "content": "x"}), 'message 2: "role" is "gpt"'),
        (line("q", {"role": "assistant"}), 'has no "content"'),
        (line("q", {"role": "assistant", "content": 4}), '"content" is 4'),
        ("[", "starts a JSON array"),
        (line("q", SKIPPED | {"weight": 0.5}), '"weight" is 0.5'),
        (line("q", CALL | {"tool_calls": [{"name": "f"}]}), '"tool_calls" must be'),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, bad, message):
    with pytest.raises(BadData, match=f"chats.jsonl.* line 3.*{message}"):
        read(f"{line('q', 'x')}\n\n".encode() + (bad.encode() if isinstance(bad, str) else bad))


def test_a_document_is_packed_from_its_start_in_a_segment_of_its_own():
    documents = [Document([size] * size, [False] + [True] * (size - 1), "") for size in (2, 3, 4, 9)]
    seen = []
    for batch in itertools.islice(whole_documents(documents, 2, 6), 8):
        assert not batch.weights[batch.segment_ids < 0].any()
        for tokens, ids, weights in zip(*batch, strict=True):
            for segment in set(ids) - {-1}:
                seen.append(size := tokens[ids == segment][0])
                assert weights[ids == segment].tolist() == documents[[2, 3, 4, 9].index(size)].counted[:6]
    counts = [seen.count(size) for size in (2, 3, 4, 9)]
    assert max(counts) - min(counts) <= 1 <= min(counts)
