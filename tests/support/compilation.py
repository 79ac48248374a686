"""Shows what JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """A list that gets the name of each program that is compiled meanwhile, or read from the persistent cache."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
