import contextlib
import importlib.util
import threading

import pytest

from tests.server.scripted import ScriptedEngine, byte_tokenizer, local_client, wait_until

if not all(map(importlib.util.find_spec, ("fastapi", "openai", "uvicorn"))):
    collect_ignore_glob = ["test_*"]


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def engine(tokenizer):
    return ScriptedEngine(tokenizer)


@pytest.fixture
def serve():
    """A function that runs a server on a thread and on a free port of loopback, and returns it with its client."""
    from jax_ssm.serving import Sampling
    from jax_ssm.serving._server import Server, bind

    def start(engine, tokenizer, **options):
        options = {"name": "some/model", "defaults": Sampling(temperature=1), "max_queue": 8} | options
        server, listener = Server(engine, tokenizer, **options), stack.enter_context(bind("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        wait_until(lambda: server.started)
        return server, stack.enter_context(local_client(url))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def client(serve, engine, tokenizer):
    return serve(engine, tokenizer)[1]
