"""A gated MLP on up to 64 rows, as one custom call."""

from jax import Array
from jaxtyping import Float

from jax_ssm._core.call import Arrays, Implementation, Op, Types
from jax_ssm._core.checks import Arguments
from jax_ssm._core.extension import call_handler
from jax_ssm._core.primitive import run
from jax_ssm._ops.project import pair, xla
from jax_ssm._ops.project.api import Residual
from jax_ssm._ops.project.cuda import MANY_ROWS


def _on_xla(*, x: Array, inward: xla.Settings, outward: xla.Settings, **weights: Array) -> Arrays:
    gate, up = xla.forward(x=x, settings=inward, **pair.named("in_", weights)).values()
    return {"y": xla.forward(x=up, gate=gate, settings=outward, **pair.named("out_", weights))["y0"]}


def _on_cuda(wanted: Types, *, inward: xla.Settings, outward: xla.Settings, **operands: Array) -> Arrays:
    if not pair.serves(operands, inward, outward, MANY_ROWS):  # `vmap` has folded its axis into the rows
        return _on_xla(**operands, inward=inward, outward=outward)
    shapes = dict.fromkeys(("gate", "up"), (*operands["x"].shape[:2], len(operands["out_kernel0"])))
    operands, results, attributes = pair.for_handler(wanted, operands, shapes, inward, outward)
    return call_handler("project_mlp", operands, results, **attributes)


MLP_STEP = Op("mlp_step", _on_xla, _on_cuda)


def mlp_step(
    x: Float[Array, "b t d"],
    inward: pair.Matrices,
    outward: pair.Matrices,
    *,
    residual: Array | Residual | None,
    implementation: Implementation,
) -> Float[Array, "b t d"] | None:
    """`residual + outward(up · silu(gate))`, where `inward` gives `gate` and `up`. None if the kernel cannot serve."""
    check = Arguments("mlp_step")
    arrays = {"x": check.floating("x", x, "btd")}
    both = pair.check_pair(check, arrays, inward, outward, "ee", residual, implementation, most_rows=MANY_ROWS)
    if both is None:
        return None
    results = {"y": (both.dtype, "btd")}
    out = run(MLP_STEP, both.operands, results, split="b", implementation=implementation, attributes=both.attributes)
    return out["y"]
