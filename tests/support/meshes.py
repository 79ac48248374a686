"""Meshes of CPU devices, and the collectives that a program compiled for one holds."""

import math
import re
from typing import NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding


def cpu_mesh(mode, **sizes):
    """`mode` is "auto", "explicit", or "mixed": the first axis Explicit and the others Auto."""
    explicit = {"auto": 0, "mixed": 1, "explicit": len(sizes)}[mode]
    types = tuple(AxisType.Explicit if i < explicit else AxisType.Auto for i in range(len(sizes)))
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def place(mesh, tree, specs):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), tree, specs)


class Collective(NamedTuple):
    kind: str
    size: int  # the elements of one device's result. One that XLA has combined from several counts as several


_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def collectives(compiled):
    return sorted(
        Collective(kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for results, kind in _COLLECTIVE.findall(compiled.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", results)
    )


def run(f, *args):
    """Returns the results of `jit(f)`, and its collectives."""
    compiled = jax.jit(f).lower(*args).compile()
    return compiled(*args), collectives(compiled)


def training(f):
    """operands -> the results of `f`, and the gradients that they give as their own cotangents."""

    def both(operands):
        results, pull = jax.vjp(f, operands)
        return results, pull(results)[0]

    return both
