"""Checks an installed jax_ssm as a user would meet it. Run it with the interpreter that it is installed for."""

import argparse
import importlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ssm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["kernels", "pure"], help="whether the kernels should have been compiled")
    kind = parser.parse_args().kind

    package = Path(jax_ssm.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
    assert (package / "py.typed").exists()
    assert (importlib.util.find_spec("jax_ssm._kernels") is not None) == (kind == "kernels")
    with tempfile.TemporaryDirectory() as elsewhere:
        subprocess.run([sys.executable, "-m", "jax_ssm", "info"], cwd=elsewhere, check=True)

    x, dt, B = jnp.ones((1, 4, 2, 8)), jnp.ones((1, 4, 2)), jnp.ones((1, 4, 1, 8))
    operands = x, dt, jnp.zeros(2), B, B
    y, _ = jax.jit(jax_ssm.ssd)(*operands)
    np.testing.assert_allclose(y[0, :, 0, 0], [8, 16, 24, 32], rtol=1e-5)
    if kind == "kernels":
        assert importlib.import_module("jax_ssm._kernels").handlers()
        for_cuda = jax.jit(jax_ssm.ssd).trace(*operands).lower(lowering_platforms=("cuda",))
        assert "jax_ssm_ssd" in for_cuda.as_text()
    print(f"{package} works with JAX {jax.__version__}")


if __name__ == "__main__":
    main()
