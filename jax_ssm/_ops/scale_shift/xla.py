"""`scale_shift` in `jax.numpy`."""

from jax import Array

from jax_ssm._core.call import Arrays


def forward(*, x: Array, scale: Array, shift: Array) -> Arrays:
    return {"y": (x.astype(scale.dtype) * scale + shift).astype(x.dtype)}
