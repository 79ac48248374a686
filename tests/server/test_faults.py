"""Bad requests, limits, the API key, clients that leave, and the server's end."""

import gc
import json
import math

import openai
import pytest

from jax_ssm.serving._server import endpoints, worker
from tests.server.scripted import ANSWER, HELLO, MODEL, fetch, metric, send, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def refusal(client, path, body=None, headers=None):
    status, text = fetch(client, path, body, headers)
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error["param"], error["message"]


BAD_FIELDS = [
    (CHAT, {"tools": [{"type": "function"}]}, "tools", "tools is not supported"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format", "response_format is not supported"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "not supported"),
    (CHAT, {"echo": True}, "echo", "not supported"),
    (TEXT, {"logit_bias": {"5": 1}}, "logit_bias", "not supported"),
    (TEXT, {"best_of": 2}, "best_of", "not supported"),
    (TEXT, {"suffix": "a"}, "suffix", "not supported"),
    (TEXT, {"temprature": 1}, "temprature", "not supported"),
    (TEXT, {"temperature": -1}, "temperature", "temperature is -1.0, but must be"),
    (TEXT, {"temperature": math.nan}, "temperature", "temperature is nan"),
    (TEXT, {"temperature": "1"}, "temperature", "should be a valid number"),
    (TEXT, {"seed": 2**70}, "seed", "must be at most"),
    (TEXT, {"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
    (TEXT, {"n": 0}, "n", "greater than or equal to 1"),
    (TEXT, {"n": 13}, "prompt", "at most 12 fit"),
    (TEXT, {"logprobs": 21}, "logprobs", "less than or equal to 20"),
    (TEXT, {"stop": ""}, "stop[0]", "at least 1 character"),
    (TEXT, {"stop": ["a"] * 33}, "stop", "at most 32"),
    (TEXT, {"prompt": None}, "prompt", "required"),
    (TEXT, {"prompt": []}, "prompt", "no list may be empty"),
    (TEXT, {"prompt": ["a", [1]]}, "prompt", "a list of token ids"),
    (TEXT, {"prompt": [1.5]}, "prompt", "a list of token ids"),
    (TEXT, {"prompt": ""}, None, "the prompt is empty"),
    (TEXT, {"prompt": [[1], [2**70]], "stream": True}, None, "outside the vocabulary"),
    (TEXT, {"prompt": "\ud800"}, None, "Invalid JSON"),
    (TEXT, {"prompt": "a" * 100}, "prompt", "100 tokens and 1 more for the answer exceed max_length, which is 100"),
    (TEXT, {"prompt": "a" * 10**6}, "prompt", "more tokens than max_length"),
    (TEXT, {"max_tokens": 100}, "prompt", "lower max_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"messages": []}, "messages", "at least 1"),
    (CHAT, {"messages": ["a"]}, "messages[0]", "should be an object"),
    (CHAT, {"messages": [{"role": "user</s>", "content": "a"}]}, "messages[0].role", "'system', 'user' or"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content", '"text"'),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls", "not supported"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "messages", "has 'chat_template'"),
]


def test_bad_requests_are_named_and_harm_no_other(client, engine):
    engine.steps = 1
    other = client.completions.create(model=MODEL, prompt="a", stream=True)
    wait_until(lambda: engine.steps == 0)
    for path, fields, param, words in BAD_FIELDS:
        status, named, message = refusal(
            client, path, ({"prompt": "a"} if path == TEXT else {"messages": HELLO}) | fields
        )
        assert (status, named, words in message) == (400, param, True), (fields, message)
    for body in b"", b"{", b"[]", b"\xff", b"[" * 10**5:
        assert refusal(client, TEXT, body)[:2] == (400, None)
    assert refusal(client, TEXT, {"prompt": "a", "model": "other"})[:2] == (404, "model")
    assert [refusal(client, path)[0] for path in ("/docs", "/v1/models/other", TEXT)] == [404, 404, 405]

    wait_until(lambda: len(engine.running) == 1)
    engine.steps = math.inf
    assert "".join(chunk.choices[0].text for chunk in other) == ANSWER
    assert len(client.completions.create(model=MODEL, prompt="a", n=12).choices) == 12  # no place has leaked


def test_a_large_body_is_refused_before_it_has_come(client):
    assert refusal(client, TEXT, b"{", {"Content-Length": str(endpoints.MAX_BODY_BYTES + 1)})[0] == 413
    assert refusal(client, TEXT, iter([b" " * 2**20] * 9))[0] == 413  # in chunks, with no length


def test_a_body_that_stalls_is_refused(client, monkeypatch):
    monkeypatch.setattr(endpoints, "MAX_BODY_SECONDS", 0.01)
    assert refusal(client, TEXT, b"{", {"Content-Length": "9"})[0] == 408


def test_a_request_cannot_ask_for_a_huge_reply(client, monkeypatch):
    monkeypatch.setattr(endpoints, "MAX_PROMPT_TOKENS", 99)
    body = {"prompt": ["abcde"] * 2, "n": 2, "logprobs": 4}
    assert fetch(client, TEXT, body)[0] == 200
    assert refusal(client, TEXT, body | {"echo": True})[:2] == (400, "prompt")


def test_all_but_health_needs_the_key(serve, engine, tokenizer):
    _, client = serve(engine, tokenizer, api_key="key")
    for path, body in (TEXT, {"prompt": "a"}), (CHAT, {}), ("/v1/models", None), ("/metrics", None), ("/a", None):
        for value in "", "Bearer ", "Bearer ke", "Bearer keyé", "Basic key":
            assert refusal(client, path, body, {"Authorization": value} if value else {})[0] == 401
    assert fetch(client, "/health")[0] == 200
    assert not engine.submitted
    assert client.completions.create(model=MODEL, prompt="a").choices[0].text == ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(client, engine, stream):
    engine.steps = 0
    connection = send(client, TEXT, {"prompt": "a", "n": 12, "stream": stream})
    wait_until(lambda: len(engine.running) == 12)
    with pytest.raises(openai.RateLimitError, match="The queue is full"):
        client.completions.create(model=MODEL, prompt="a")
    connection.close()
    wait_until(lambda: metric(client, 'requests_total{finish_reason="cancelled"}') == 12)
    engine.steps = math.inf
    assert len(client.completions.create(model=MODEL, prompt="a", n=12).choices) == 12


def test_a_client_may_leave_in_the_middle_of_its_body(client):
    send(client, TEXT, b"{", {"Content-Length": "9"}).close()
    wait_until(lambda: metric(client, 'http_errors_total{status="499"}') == 1)


def test_no_request_is_kept_after_its_end(client):
    for stream in False, True:
        for prompt in "a", "", "NaN", "a" * 100:
            fetch(client, TEXT, {"prompt": prompt, "stream": stream})

    def jobs():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is worker.Job]

    fetch(client, TEXT, {"prompt": "a"})
    wait_until(lambda: len(jobs()) <= 1)  # a thread may still hold the last


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_not_finite_are_an_error_for_that_request(client, engine, stream):
    with pytest.raises(openai.APIError, match="NaN or infinite logit"):
        list(client.completions.create(model=MODEL, prompt=["a", "NaN"], stream=stream))
    assert client.completions.create(model=MODEL, prompt="a").choices[0].text == ANSWER


def test_running_requests_finish_before_the_server_ends(serve, engine, tokenizer):
    server, client = serve(engine, tokenizer)
    engine.steps = 1
    running = client.completions.create(model=MODEL, prompt="a", stream=True)
    server.should_exit = True
    wait_until(lambda: not server.servers[0].is_serving())
    engine.steps = math.inf
    assert "".join(chunk.choices[0].text for chunk in running) == ANSWER


def test_a_second_interrupt_ends_running_requests_with_an_error(serve, engine, tokenizer):
    server, client = serve(engine, tokenizer)
    engine.steps = 1
    running = client.completions.create(model=MODEL, prompt="a", stream=True)
    server.should_exit = server.force_exit = True
    with pytest.raises(openai.APIError, match="The server was stopped"):
        list(running)


def test_an_engine_that_fails_answers_its_requests_and_ends_the_server(serve, engine, tokenizer):
    server, client = serve(engine, tokenizer)
    engine.step = lambda: 1 / 0
    with pytest.raises(openai.InternalServerError, match="The engine has failed"):
        client.completions.create(model=MODEL, prompt="a")
    wait_until(lambda: not server.servers[0].is_serving())
    assert isinstance(server.worker.failure, ZeroDivisionError)
