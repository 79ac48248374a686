"""The two endpoints that generate text."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jax_ssm._core.checks import Arguments
from jax_ssm.serving import Sampling
from jax_ssm.serving._server.errors import APIError, bad_request
from jax_ssm.serving._server.replies import ChatReply, CompletionReply, Reply, event
from jax_ssm.serving._server.requests import Body, ChatBody, CompletionBody
from jax_ssm.serving._server.worker import Job, Worker
from jax_ssm.serving._text import Decoder, Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_SECONDS = 60  # so that a stalled client cannot keep the server from ending
MAX_PROMPT_TOKENS = 2**22  # over all choices of a request, with each log-probability that is asked of them
_CLIENT_LEFT = 499, "The client has closed the connection."  # nginx's status for it

_Body = TypeVar("_Body", bound=Body)


class Endpoints:
    """Tokenising, and writing a whole reply, can take long. They run on other threads, so that streams keep flowing."""

    def __init__(
        self, worker: Worker, tokenizer: "PreTrainedTokenizerBase", name: str, defaults: Sampling, max_length: int
    ) -> None:
        self._worker, self._name, self._defaults, self._max_length = worker, name, defaults, max_length
        self._encoder, self._decoder = Encoder(tokenizer), Decoder(tokenizer)
        self._watchers: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive

    async def complete(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        sampling = body.sampling(self._defaults)
        job = self._admit(request, len(body.prompt) * body.n)
        prompts = await self._submit(job, body, sampling, body.prompt)
        echoes = await asyncio.to_thread(self._echoes, body.prompt) if body.echo else None
        return await _respond(job, body, CompletionReply(self._name, prompts, body.n, self._decoder, echoes))

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        sampling = body.sampling(self._defaults)
        job = self._admit(request, body.n)
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        prompts = await self._submit(job, body, sampling, [messages], body.chat_template_kwargs)
        return await _respond(job, body, ChatReply(self._name, prompts, body.n, self._decoder))

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"The model {name!r:.100} is not served here. Ask for {self._name!r}."
            raise APIError(404, message, "model", "model_not_found")

    async def _read(self, request: Request, kind: type[_Body]) -> _Body:
        data = bytearray()
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(MAX_BODY_SECONDS):
                async for chunk in request.stream():
                    data += chunk
                    _check_size(len(data))
        except TimeoutError:
            raise APIError(408, f"The body did not come within {MAX_BODY_SECONDS} seconds. Send it again.") from None
        except ClientDisconnect:
            raise APIError(*_CLIENT_LEFT) from None
        body = kind.parse(data)
        self.check_model(body.model)
        return body

    def _admit(self, request: Request, choices: int) -> Job:
        job = self._worker.admit(choices)

        async def watch() -> None:
            """ASGI also reports a disconnect once the reply has been sent, so this closes every job."""
            try:
                while (await request.receive())["type"] != "http.disconnect":
                    pass
            finally:
                self._worker.close(job, APIError(*_CLIENT_LEFT))

        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def _submit(
        self, job: Job, body: Body, sampling: Sampling, given: Sequence[Any], options: dict[str, Any] | None = None
    ) -> list[list[int]]:
        """Returns the tokens of each prompt."""
        prompts = await asyncio.to_thread(self._tokenize, body, sampling, given, options)
        choices = []
        for prompt in prompts:
            count = body.new_tokens(self._defaults, len(prompt), self._max_length)
            choices += [(prompt, dataclasses.replace(sampling, max_new_tokens=count))] * body.n
        await self._worker.submit(job, choices)
        return prompts

    def _tokenize(
        self, body: Body, sampling: Sampling, given: Sequence[Any], options: dict[str, Any] | None
    ) -> list[list[int]]:
        check, prompts, total = Arguments("serve"), [], 0
        for prompt in given:
            if isinstance(prompt, str) or isinstance(body, ChatBody):
                try:
                    prompt = self._encoder.encode(check, prompt, options, self._max_length)
                except ValueError as error:
                    raise bad_request(error, body.PROMPT) from None
            prompts.append(prompt)
            total += len(prompt) * body.n * (1 + (sampling.logprobs or 0) * sampling.prompt_logprobs)
            if total > MAX_PROMPT_TOKENS:
                message = (
                    f"The prompts' tokens times n, and with echo times 1 + logprobs, exceed {MAX_PROMPT_TOKENS}. "
                    "Split the request."
                )
                raise APIError(400, message, body.PROMPT)
        return prompts

    def _echoes(self, given: Sequence[str | list[int]]) -> list[str]:
        return [
            prompt if isinstance(prompt, str) else self._decoder.decode(prompt, skip_special_tokens=False)
            for prompt in given
        ]


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise APIError(413, f"The body has more than {MAX_BODY_BYTES} bytes. Split the request, or shorten it.")


async def _respond(job: Job, body: Body, reply: Reply) -> Response:
    if body.stream:
        return _EventStream(_events(job, reply, body.stream_options.include_usage))
    outputs = [output async for outputs in job.outputs() for output in outputs]
    return Response(await asyncio.to_thread(reply.whole, outputs), media_type="application/json")


async def _events(job: Job, reply: Reply, include_usage: bool) -> AsyncIterator[bytes]:
    try:
        async for outputs in job.outputs():
            if data := b"".join(reply.chunk(*output) for output in outputs):
                yield data
    except APIError as error:  # the status has been sent
        yield event(error.body())
    else:
        yield (reply.usage_chunk() if include_usage else b"") + b"data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Leaves `receive` to the job's watcher."""
        self.headers["cache-control"] = "no-cache"
        await self.stream_response(send)
