"""Pins the public names and signatures. A line of `signatures.txt` may gain a keyword, and may not otherwise change."""

import inspect
from pathlib import Path

import jax_ssm
from jax_ssm import models, nn, reference, serving
from jax_ssm.nn._part import Part


def describe(name, function):
    def plain(parameter):
        default = parameter.default
        shown = default.__name__ if isinstance(default, type) and default is not parameter.empty else default
        return parameter.replace(annotation=parameter.empty, default=shown)

    return f"{name}{inspect.Signature(list(map(plain, inspect.signature(function).parameters.values())))}"


def methods(name, kind):
    for method, function in inspect.getmembers(kind, inspect.isroutine):
        is_ours = (getattr(function, "__module__", None) or "").startswith("jax_ssm")
        if is_ours and method not in vars(Part) and (method == "__call__" or not method.startswith("_")):
            yield describe(f"{name}.{method}", function)


def signatures():
    for module in (jax_ssm, reference, nn, models, serving):
        for name in module.__all__:
            member, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(member):
                yield describe(full, member.__new__ if issubclass(member, tuple) else member.__init__)
                yield from methods(full, member)
            elif callable(member):
                yield describe(full, member)


def test_the_public_signatures():
    assert list(signatures()) == (Path(__file__).parent / "signatures.txt").read_text().splitlines()
