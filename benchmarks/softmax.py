"""The softmax over the last axis. The mask is additive, and shared by the heads."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, with_training

SCALE = 0.125


def with_jax(x: Array, mask: Array | None = None) -> Array:
    logits = x.astype(jnp.float32) * SCALE
    return jax.nn.softmax(logits if mask is None else logits + mask.astype(jnp.float32)).astype(x.dtype)


def row(shape: tuple[int, ...], dtype: DTypeLike = jnp.bfloat16, *, masked: bool = False) -> Row:
    def inputs() -> dict[str, Array]:
        x = {"x": normal(*shape, dtype=dtype)}
        return x | {"mask": normal(shape[0], 1, *shape[2:], dtype=dtype)} if masked else x

    options = ["mask"] * masked + ["float32"] * (dtype == jnp.float32)
    calls = implementations(lambda **inputs: jax_ssm.softmax(**inputs, scale=SCALE), "cuda") | {"xla": with_jax}
    return Row(case_name("softmax", shape, *options), inputs, calls)


def rows() -> list[Row]:
    only_forward = [row((8, 32, 1024, 1024), masked=True), row((8, 131072), jnp.float32)]
    return [*(with_training(each)[0] for each in only_forward), *with_training(row((4096, 50257)))]
