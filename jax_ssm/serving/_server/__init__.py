"""OpenAI's protocol over an `Engine`. It needs the extra `serve`."""

from jax_ssm.serving._server.requests import default_sampling
from jax_ssm.serving._server.server import Server, bind, favor_the_engine

__all__ = ["Server", "bind", "default_sampling", "favor_the_engine"]
