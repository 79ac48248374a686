"""The parameters of a layer's `causal_conv1d`."""

from flax import nnx
from jax import Array

from jax_ssm.nn._initializers import draw, fan_in_uniform, uniform
from jax_ssm.nn._mesh import Role, parameter
from jax_ssm.nn._projection import Settings


class Convolution(nnx.Module):
    """A kernel of `(width, channels)`, and perhaps a bias."""

    def __init__(
        self, width: int, channels: int, settings: Settings, role: Role, *, use_bias: bool, rngs: nnx.Rngs
    ) -> None:
        axes, dtype, bound = settings.mesh_axes, settings.param_dtype, width**-0.5
        self.kernel = parameter(draw(fan_in_uniform(), rngs, (width, channels), dtype), axes, None, role)
        self.bias = parameter(draw(uniform(-bound, bound), rngs, (channels,), dtype), axes, role) if use_bias else None

    def arrays(self) -> tuple[Array, Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]
