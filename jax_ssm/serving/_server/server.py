"""The server's life: its socket, its engine's thread, and its end."""

import asyncio
import gc
import logging
import socket
import sys
from typing import TYPE_CHECKING

import uvicorn

from jax_ssm.serving import Engine, Sampling
from jax_ssm.serving._server.app import build_app
from jax_ssm.serving._server.endpoints import Endpoints
from jax_ssm.serving._server.metrics import Metrics
from jax_ssm.serving._server.worker import Worker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Longer than clients and proxies keep an idle connection, so that none is closed just as a request sets out on it.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Finds a bad address before the model loads. The socket refuses connections until a `Server` runs on it."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def favor_the_engine() -> None:
    """Sets the whole process up so that the engine's thread never waits long. Call it once all is compiled."""
    # That thread gives up Python's lock at each call into JAX, and by default may wait 5 ms each time to get it back.
    sys.setswitchinterval(2e-4)
    # A full collection would otherwise stop all threads while it walks through the traces of every program.
    gc.collect()
    gc.freeze()


class Server(uvicorn.Server):
    """`run([socket])` serves until a signal comes, `should_exit` is set or the engine fails.

    Requests that have begun then finish. No other thread may use the engine meanwhile.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        name: str,
        defaults: Sampling,
        max_queue: int,
        api_key: str | None = None,
    ) -> None:
        metrics = Metrics()
        self.worker = Worker(engine, metrics, max_queue)
        endpoints = Endpoints(self.worker, tokenizer, name, defaults, engine.max_length)
        app = build_app(endpoints, self.worker, metrics, name, api_key)
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", access_log=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS)
        )

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.start()
        try:
            await super().serve(sockets)
        finally:
            self.worker.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if listener.family == socket.AF_INET6 else host
            logging.getLogger("uvicorn.error").info("Ready at http://%s:%d/v1", host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """After a second Ctrl-C, requests end with an error of ours, and not each with a traceback in the log."""
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (closing.done() or self.force_exit):
            await asyncio.wait([closing], timeout=0.1)
        self.worker.close_all(503, "The server was stopped.")
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=1)
        await closing

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.worker.failure is not None
