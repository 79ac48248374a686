"""Runs the engine on a thread of its own, and passes its outputs to the event loop.

The two threads share Python's lock, so each step's outputs cross in one batch, and all else is left to the event loop,
which has time while the device works.
"""

import asyncio
import functools
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence

from jax_ssm.serving import Engine, Output, Sampling
from jax_ssm.serving._server.errors import APIError, bad_request
from jax_ssm.serving._server.metrics import Metrics

_LOG = logging.getLogger("uvicorn.error")

Choice = tuple[Sequence[int], Sampling]  # one request to the engine


class Job:
    """The choices of one HTTP request. Only `ids` belongs to the engine's thread."""

    def __init__(self, choices: int) -> None:
        self.unfinished = choices
        self.arrived = time.perf_counter()
        self.prompt_lengths: list[int] = []
        self.last_token: dict[int, float] = {}  # when each choice that has started last moved
        self.ids: list[int] = []
        self._events: list[tuple[int, Output]] = []
        self._error: APIError | None = None
        self._changed = asyncio.Event()

    def notify(self, event: tuple[int, Output] | None = None, error: APIError | None = None) -> None:
        if event:
            self._events.append(event)
        self._error = self._error or error
        self._changed.set()

    async def wait(self) -> None:
        await self._changed.wait()
        if self._error:
            raise self._error

    async def outputs(self) -> AsyncIterator[list[tuple[int, Output]]]:
        """Whatever has come since the last time, each with its choice's index."""
        while self.unfinished or self._changed.is_set():
            await self.wait()
            self._changed.clear()
            events, self._events = self._events, []
            yield events


class Worker:
    """Call its methods from the event loop.

    Attributes:
      failure: What the engine raised, after which it serves nothing more.
    """

    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self.failure: BaseException | None = None
        self._engine, self._metrics = engine, metrics
        self._capacity = engine.max_requests + max_queue
        self._unfinished = 0
        self._jobs: set[Job] = set()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine")
        # These belong to the engine's thread.
        self._owners: dict[int, tuple[Job, int]] = {}
        self._preemptions = 0

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def admit(self, choices: int) -> Job:
        """Takes places in the queue, which each choice gives back when it ends. Call `close` at last."""
        self.check_health()
        if choices > self._capacity:
            message = f"The prompts times n make {choices} choices, but at most {self._capacity} fit. Send fewer."
            raise APIError(400, message, "prompt")
        if self._unfinished + choices > self._capacity:
            message = f"The queue is full: {self._unfinished} requests run or wait. Try again later."
            raise APIError(429, message, code="rate_limit_exceeded")
        self._unfinished += choices
        self._jobs.add(job := Job(choices))
        return job

    async def submit(self, job: Job, choices: Sequence[Choice]) -> None:
        """Returns once the engine has taken all the choices."""
        job.prompt_lengths = [len(prompt) for prompt, _ in choices]
        if job in self._jobs:
            self._commands.put(functools.partial(self._submit, job, choices))
        await job.wait()

    def close(self, job: Job, error: APIError) -> None:
        """Cancels the choices that have not ended. If there are any, whoever reads the job gets `error`."""
        self._jobs.discard(job)
        if job.unfinished:
            self._unfinished -= job.unfinished
            job.unfinished = 0
            job.notify(error=error)
            self._commands.put(functools.partial(self._cancel, job))

    def close_all(self, status: int, message: str) -> None:
        for job in list(self._jobs):
            self.close(job, APIError(status, message))

    def check_health(self) -> None:
        if self.failure:
            raise APIError(503, "The engine has failed, and the server is shutting down.")

    def _deliver(self, outputs: list[tuple[Job, int, Output]]) -> None:
        self._count(outputs)
        for job, index, output in outputs:
            if job not in self._jobs:
                continue
            if output.finish_reason == "error":
                self.close(job, APIError(500, "The model gave a NaN or infinite logit for this request."))
                continue
            if output.finish_reason:
                job.unfinished -= 1
                self._unfinished -= 1
            job.notify((index, output))

    def _count(self, outputs: list[tuple[Job, int, Output]]) -> None:
        metrics, now = self._metrics, time.perf_counter()
        metrics.new_tokens.inc(sum(len(output.tokens) for _, _, output in outputs))
        for job, index, output in outputs:
            if output.finish_reason:
                metrics.finished.labels(output.finish_reason).inc()
                metrics.duration.observe(now - job.arrived)
            if index in job.last_token:
                for _ in output.tokens:  # a step may decode several
                    metrics.between_tokens.observe((now - job.last_token[index]) / len(output.tokens))
            elif output.finish_reason != "cancelled":
                metrics.first_token.observe(now - job.arrived)
                metrics.prompt_tokens.inc(job.prompt_lengths[index])
                metrics.cached_tokens.inc(output.cached_tokens)
            job.last_token[index] = now

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        self.close_all(500, "The engine has failed. The server's log says why.")

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while self._obey():
                if self._engine.busy:
                    self._step()
        except BaseException as error:
            _LOG.exception("The engine has failed.")
            self._loop.call_soon_threadsafe(self._fail, error)

    def _obey(self) -> bool:
        """Runs the commands that have come, and waits for one if the engine is idle. Returns whether to go on."""
        for _ in range(self._commands.qsize() or int(not self._engine.busy)):
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _step(self) -> None:
        outputs = []
        for output in self._engine.step():
            owner = self._owners.pop(output.id) if output.finish_reason else self._owners[output.id]
            outputs.append((*owner, output))
        stats = self._engine.stats()
        self._metrics.running.set(stats.running)
        self._metrics.waiting.set(stats.waiting)
        self._metrics.cache_usage.set(stats.cache_usage)
        self._metrics.preemptions.inc(stats.preemptions - self._preemptions)
        self._preemptions = stats.preemptions
        if outputs:
            self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _submit(self, job: Job, choices: Sequence[Choice]) -> None:
        try:
            for index, (prompt, sampling) in enumerate(choices):
                job.ids.append(self._engine.submit(prompt, sampling, index=index))
                self._owners[job.ids[-1]] = job, index
        except Exception as error:  # it has left nothing behind, so the other requests can go on
            if isinstance(error, ValueError | TypeError):
                refusal = bad_request(error)
            else:
                _LOG.exception("The engine could not take a request.")
                refusal = APIError(500, "The engine could not take the request. The server's log says why.")
            self._cancel(job)
            self._loop.call_soon_threadsafe(self.close, job, refusal)
        else:
            self._loop.call_soon_threadsafe(job.notify)

    def _cancel(self, job: Job) -> None:
        for request in job.ids:
            self._engine.cancel(request)
