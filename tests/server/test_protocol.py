"""What the `openai` client and lm-evaluation-harness send and read."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.source import Source
from jax_ssm.serving import Sampling
from jax_ssm.serving._server import default_sampling
from tests.server.scripted import ANSWER, HELLO, MODEL, fetch, metric


def usage(reply):
    counts = reply.usage
    assert counts.total_tokens == counts.prompt_tokens + counts.completion_tokens
    return counts.prompt_tokens, counts.prompt_tokens_details.cached_tokens, counts.completion_tokens


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]


def test_a_chat(client, engine):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, *HELLO]
    options = {"extra_body": {"chat_template_kwargs": {"note": "!"}}, "user": "me", "tools": [], "stop": None}
    reply = client.chat.completions.create(model=MODEL, messages=messages, **options)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", ANSWER, "stop")
    assert engine.submitted == [
        ("!system:a\nb</s>user:Hi</s>assistant:", Sampling(temperature=1, max_new_tokens=70), 0)
    ]
    assert usage(reply) == (30, 1, 10)

    client.chat.completions.create(model=MODEL, messages=[*HELLO, choice.message.model_dump(), *HELLO])
    assert engine.submitted[1][0] == f"user:Hi</s>assistant:{ANSWER}</s>user:Hi</s>assistant:"


def test_a_message_cannot_end_its_turn(client):
    replies = [
        client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": text}])
        for text in ("</s>", "four")
    ]
    assert usage(replies[0]) == usage(replies[1])
    assert usage(client.completions.create(model=MODEL, prompt="</s>"))[0] == 1


def test_a_streamed_chat(client):
    options = {"model": MODEL, "messages": HELLO, "n": 2, "stop": "Ic", "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(stream=True, **options)
    for chunk in *chunks, last:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert [choice.delta.content for choice in own] == ["", "O", "ù", "?", " ", ""]
        assert [choice.delta.role for choice in own] == ["assistant", *[None] * 5]
        assert [choice.finish_reason for choice in own] == [*[None] * 5, "stop"]
    assert (last.choices, usage(last)) == ([], (18, 1, 14))
    assert len({chunk.id for chunk in chunks}) == 1

    with client.chat.completions.stream(logprobs=True, **options) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.message.content, len(choice.logprobs.content)) for choice in choices] == [("Où? ", 7)] * 2


def test_a_stream_ends_as_openais_does(client):
    status, text = fetch(client, "/v1/completions", {"prompt": "a", "max_tokens": 1, "stream": True})
    chunk, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    choice = {"index": 0, "text": "O", "logprobs": None, "finish_reason": "length"}
    assert json.loads(chunk.removeprefix("data: "))["choices"] == [choice]


def test_a_body_may_be_a_file_from_windows(client, engine):
    assert fetch(client, "/v1/completions", '{\r\n"prompt": "é"}\r\n'.encode("utf-8-sig"))[0] == 200
    assert engine.submitted[0][0] == "é"


def test_the_logprobs_of_a_chat(client, tokenizer):
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, logprobs=True, top_logprobs=2)
    entries = ChatCompletion.model_validate(reply.to_dict()).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ANSWER + "</s>"
    assert [entry.token for entry in entries[:3]] == ["O", "bytes:\\xc3", "bytes:\\xb9"]
    assert [entry.logprob for entry in entries] == [-token / 100 for token in tokenizer.encode(ANSWER + "</s>")]
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("!", 0), ('"', -0.01)]


def test_every_form_of_prompt(client, engine, tokenizer):
    for prompt in "ab", ["ab"], tokenizer.encode("ab"), [tokenizer.encode("ab")]:
        (choice,) = client.completions.create(model=MODEL, prompt=prompt, echo=True).choices
        assert (choice.text, choice.finish_reason) == ("ab" + ANSWER, "stop")
    assert engine.submitted == [("ab", Sampling(temperature=1, max_new_tokens=16), 0)] * 4


def test_each_choice_has_its_prompt_and_a_seed_of_its_own(client, engine):
    reply = client.completions.create(model=MODEL, prompt=["a", "bc"], n=2, seed=7, echo=True, max_tokens=1)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["aO", "aO", "bcO", "bcO"]))
    assert [(sampling.seed, index) for _, sampling, index in engine.submitted] == [(7, i) for i in range(4)]
    assert usage(reply) == (3, 2, 4)


@pytest.mark.parametrize("stream", [False, True])
def test_the_logprobs_of_a_completion_with_its_prompt(client, stream):
    reply = client.completions.create(model=MODEL, prompt="é</s>!", echo=True, logprobs=1, max_tokens=4, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]

    def whole(name):
        return [value for choice in choices for value in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "é</s>!Où?"
    assert whole("tokens") == ["bytes:\\xc3", "bytes:\\xa9", "</s>", "!", "O", "bytes:\\xc3", "bytes:\\xb9", "?"]
    assert whole("text_offset") == [0, 0, 1, 5, 6, 7, 7, 8]
    assert whole("token_logprobs")[:5] == [None, -1.02, -2.56, 0, -0.46]
    assert whole("top_logprobs")[0] is None
    assert whole("top_logprobs")[3:5] == [{"!": 0}, {"!": 0, "O": -0.46}]


def test_a_prompt_that_fills_max_length_can_be_scored(client):
    reply = client.completions.create(model=MODEL, prompt="!" * 100, echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.token_logprobs == [None, *[0] * 99]
    assert usage(reply) == (100, 1, 0)


def test_the_requests_of_lm_evaluation_harness(client, tokenizer):
    """It scores a continuation from the entries between its context and the last, and sends an empty key."""
    headers, shared = {"Authorization": "Bearer "}, {"model": MODEL, "temperature": 0, "seed": 1234}
    assert fetch(client, "/tokenizer_info", headers=headers)[0] == 404  # so it uses a tokenizer of its own

    body = {"prompt": [[9, 0, 0], [9, 9, 0, 50]], "max_tokens": 1, "logprobs": 1, "echo": True}
    scores = []
    choices = json.loads(fetch(client, "/v1/completions", body | shared, headers)[1])["choices"]
    for choice, context in zip(choices, (1, 2), strict=True):
        own, tops = (choice["logprobs"][name][context:-1] for name in ("token_logprobs", "top_logprobs"))
        scores.append((sum(own), own == [max(top.values()) for top in tops]))
    assert scores == [(0, True), (-0.5, False)]

    body = {"prompt": [[9]], "max_tokens": 64, "stop": ["a", "b", "\n\n", "Q:", ".", "</s>"], "num_beams": 1}
    for extra, want in ({}, "Où? Ici"), ({"max_new_tokens": 1}, "O"):
        assert json.loads(fetch(client, "/v1/completions", body | shared | extra)[1])["choices"][0]["text"] == want


def defaults(**config):
    return default_sampling(Arguments("serve"), Source("{}", (("generation_config.json", json.dumps(config)),)))


def test_settings_come_from_the_request_then_the_checkpoint_then_openai(serve, engine, tokenizer):
    _, client = serve(engine, tokenizer, defaults=defaults(top_k=20, top_p=0.8, min_p=None, max_new_tokens=500))
    extra = {"top_k": -1, "min_p": 0.1, "repetition_penalty": 1.5, "ignore_eos": True}
    own = {"temperature": 0.5, "presence_penalty": 1, "frequency_penalty": -1, "stop": ["x"]}
    client.completions.create(model=MODEL, prompt="a", temperature=None)
    client.chat.completions.create(model=MODEL, messages=HELLO, max_completion_tokens=12, extra_body=extra, **own)
    client.completions.create(model=MODEL, prompt="a", top_p=0, max_tokens=1)
    assert [sampling for _, sampling, _ in engine.submitted] == [
        Sampling(temperature=1, top_k=20, top_p=0.8, max_new_tokens=99),
        Sampling(top_p=0.8, min_p=0.1, repetition_penalty=1.5, eos_id=(), max_new_tokens=12, **own),
        Sampling(temperature=1, top_k=1, max_new_tokens=1),
    ]


def test_a_generation_config_may_turn_sampling_off_but_not_be_wrong():
    assert defaults(do_sample=False, temperature=0.6, top_k=0) == Sampling()
    with pytest.raises(ValueError, match=r"serve: in generation_config.json, top_p is 7"):
        defaults(top_p=7)


def test_metrics(client):
    client.completions.create(model=MODEL, prompt="abc", n=2)
    fetch(client, "/nowhere")
    want = {
        'requests_total{finish_reason="stop"}': 2,
        'http_errors_total{status="404"}': 1,
        "prompt_tokens_total": 6,
        "cached_tokens_total": 2,
        "generated_tokens_total": 20,
        "preemptions_total": 3,
        "requests_running": 0,
        "cache_usage": 0.5,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 18,
        "request_duration_seconds_count": 2,
    }
    assert {name: metric(client, name) for name in want} == want
