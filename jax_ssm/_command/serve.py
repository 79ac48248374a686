"""`python -m jax_ssm serve`."""

import argparse
import contextlib
import signal
import sys

import jax

from jax_ssm._command import checkpoint
from jax_ssm._core.checks import Arguments
from jax_ssm.nn import MeshAxes
from jax_ssm.serving import Engine
from jax_ssm.serving._server import Server, bind, default_sampling, favor_the_engine


def run(arguments: argparse.Namespace) -> None:
    check = Arguments("serve")
    _check_arguments(check, arguments)
    try:
        listener = bind(arguments.host, arguments.port)
    except OSError as error:
        check.fail(f"cannot listen on {arguments.host}:{arguments.port} ({error}). Change --host or --port.", OSError)
    with listener:
        server = _build(check, arguments)
        favor_the_engine()
        # uvicorn handles SIGTERM while it runs, and then raises it again for this handler, which lets us exit with 0.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])
    if server.worker.failure:
        sys.exit(1)


def _check_arguments(check: Arguments, arguments: argparse.Namespace) -> None:
    key = arguments.api_key
    # An empty key is most often an unset variable, and must not leave the server open.
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        check.fail("the key from --api-key or JAX_SSM_API_KEY must be printable ASCII without spaces, and not empty.")
    if not 0 <= arguments.port < 2**16:
        check.fail(f"--port is {arguments.port}, but must be from 0 to 65535.")
    check.integer("--max-queue", arguments.max_queue)
    if not 1 <= arguments.tensor_parallel <= jax.local_device_count():
        check.fail(
            f"--tensor-parallel is {arguments.tensor_parallel}, "
            f"but must be from 1 to the number of devices, which is {jax.local_device_count()}."
        )


def _build(check: Arguments, arguments: argparse.Namespace) -> Server:
    checkpoint.keep_compiled_programs()
    tokenizer = checkpoint.named_tokenizer(check, arguments)
    with contextlib.ExitStack() as stack:
        mesh_axes = None
        if (ways := arguments.tensor_parallel) > 1:
            stack.enter_context(jax.set_mesh(jax.make_mesh((ways,), ("tensor",), devices=jax.local_devices()[:ways])))
            mesh_axes = MeshAxes(tensor="tensor")
        model = checkpoint.named_model(arguments, mesh_axes)
        defaults = default_sampling(check, model.source)
        engine = Engine(
            model, tokenizer=tokenizer, max_length=arguments.max_length, max_requests=arguments.max_requests
        )
        print(f"Compiling for {engine.max_requests} requests of up to {engine.max_length} tokens.", file=sys.stderr)
        engine.warm_up()
    options = {"max_queue": arguments.max_queue, "api_key": arguments.api_key}
    return Server(engine, tokenizer, name=arguments.model, defaults=defaults, **options)
