"""An engine without a model, and what else the server's tests share."""

import http.client
import itertools
import json
import math
import time

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jax_ssm.serving import Output
from jax_ssm.serving._engine import Stats
from jax_ssm.serving._text import Decoder

ANSWER = "Où? Ici."  # 9 tokens, and then the end token
MODEL = "some/model"
HELLO = [{"role": "user", "content": "Hi"}]


def byte_tokenizer():
    backend = Tokenizer(models.BPE({x: i for i, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{{ note }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}assistant:"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


class ScriptedEngine:
    """Answers every prompt with `ANSWER`, a token a step. A token's log-probability is minus a hundredth of its id, and
    the likeliest are 0, 1, 2 and so on. The prompt "NaN" ends in an error.

    Attributes:
      steps: How many more it takes, before its requests stand still.
      submitted: Each request's prompt as text, its `Sampling` and its index.
    """

    max_length, max_requests = 100, 4

    def __init__(self, tokenizer):
        self.steps, self.submitted, self.running = math.inf, [], {}
        self._tokenizer, self._decoder, self._cancelled = tokenizer, Decoder(tokenizer), set()

    @property
    def busy(self):
        return bool(self.running)

    def stats(self):
        return Stats(running=len(self.running), waiting=0, cache_usage=0.5, preemptions=3)

    def submit(self, prompt, sampling, *, index):
        if not prompt or not all(0 <= token < len(self._tokenizer) for token in prompt):
            raise ValueError("submit: the prompt is empty, or has a token outside the vocabulary.")
        self.submitted.append((self._tokenizer.decode(prompt), sampling, index))
        self.running[len(self.submitted)] = self._outputs(len(self.submitted), prompt, sampling)
        return len(self.submitted)

    def cancel(self, request):
        self._cancelled.add(request)

    def step(self):
        outputs = [_output(request, finish_reason="cancelled") for request in self._cancelled & self.running.keys()]
        if not outputs and self.steps > 0:
            self.steps -= 1
            outputs = list(map(next, self.running.values()))
        for output in outputs:
            if output.finish_reason:
                del self.running[output.id]
        time.sleep(0.001)
        return outputs

    def _outputs(self, request, prompt, sampling):
        top = {token: -token / 100 for token in range(sampling.logprobs or 0)}
        scores = {}
        if sampling.prompt_logprobs:
            scores["prompt_logprobs"] = [None, *(-token / 100 for token in prompt[1:])]
            scores["prompt_top_logprobs"] = [None, *[top] * (len(prompt) - 1)]
        if self._tokenizer.decode(prompt) == "NaN":
            yield _output(request, finish_reason="error")
        if sampling.max_new_tokens == 0:
            yield _output(request, finish_reason="length", logprobs=[], top_logprobs=[], **scores)
        stream, end = self._decoder.stream(prompt, sampling.stop), self._tokenizer.eos_token_id
        for count, token in enumerate(itertools.cycle([*self._tokenizer.encode(ANSWER), end]), 1):
            text, reason = stream.add(token), "length" if count == sampling.max_new_tokens else None
            reason = "stop" if stream.stopped or (token == end and sampling.eos_id is None) else reason
            if sampling.logprobs is not None:
                scores |= {"logprobs": [-token / 100], "top_logprobs": [top]}
            text += stream.finish() if reason else ""
            yield _output(request, tokens=[token], text=text, finish_reason=reason, **scores)
            scores = {}


def _output(request, **fields):
    blank = dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "finish_reason"))
    return Output(id=request, cached_tokens=1, **blank | {"tokens": [], "text": ""} | fields)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def local_client(url):
    import openai  # which the GPU suite does without

    http = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    return openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=60, http_client=http)


def send(client, path, body=None, headers=None):
    """Starts a request to `client`'s server, without the client's own checks, and returns the connection."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def fetch(client, path, body=None, headers=None):
    """The status and the text of a reply."""
    connection = send(client, path, body, headers)
    try:
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def metric(client, name):
    lines = dict(line.rsplit(" ", 1) for line in fetch(client, "/metrics")[1].splitlines())
    return float(lines.get(f"jax_ssm_{name}", 0))
