"""The grouped product. Shapes are (rows, groups, in, out), and each row falls into a group at random.

In a "skewed" case the i-th group's share of the rows is proportional to 1 / i.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, with_training


def product_row(rows: int, groups: int, inputs: int, outputs: int, *options: str) -> Row:
    shares = 1 / np.arange(1, groups + 1) if "skewed" in options else np.ones(groups)
    sizes = np.random.default_rng(0).multinomial(rows, shares / shares.sum())

    def operands() -> dict[str, Array]:
        x, weights = normal(rows, inputs), normal(groups, inputs, outputs)
        return {"x": x, "weights": weights, "group_sizes": jnp.asarray(sizes, jnp.int32)}

    return Row(
        case_name("grouped_matmul", (rows, groups, inputs, outputs), *options),
        operands,
        implementations(jax_ssm.grouped_matmul),
        2 * rows * inputs * outputs,
        unread_bytes=2 * int((sizes == 0).sum()) * inputs * outputs,
    )


def rows() -> list[Row]:
    trained = [
        product_row(49152, 128, 2688, 1920),
        product_row(49152, 128, 2688, 1856),
        product_row(65536, 256, 2048, 1024),
        product_row(65536, 256, 2048, 1024, "skewed"),
        product_row(65536, 256, 512, 2048),
    ]
    decoded = [product_row(384, 128, 2688, 1856), product_row(512, 256, 2048, 1024)]
    return [*(row for each in trained for row in with_training(each)), *(with_training(each)[0] for each in decoded)]
