"""What the GPU's trace shows of a decoding step."""

import collections
import functools

import jax
import pytest

from jax_ssm.serving import _inputs, _programs
from jax_ssm.serving._sizes import Shape, Sizes
from tests.models.families import random_model

STEPS, AROUND_THE_LOOP = 3, 12


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the trace's own types
@pytest.mark.parametrize("family", ["mamba", "mamba2", "bamba"])
def test_a_step_is_one_launch_of_a_graph(cuda, family, tmp_path):
    model = random_model(family, implementation=cuda)
    shape = Shape(2, 0, 2, STEPS)
    carry = _programs.allocate(model, Sizes(2, 16, 2, 2 * (family == "bamba"), (shape,), prefix_cache=True))
    inputs = jax.device_put(_inputs.idle(shape))
    # Without the option, XLA launches each kernel by itself while a profiler runs.
    options = {"xla_enable_command_buffers_during_profiling": True}
    run = jax.jit(
        functools.partial(_programs.decode, shape=shape, alone=False), donate_argnums=1, compiler_options=options
    )
    for _ in range(3):
        carry, _ = jax.block_until_ready(run(model, carry, inputs))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(run(model, carry, inputs))

    trace = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    streams = [line for line in trace.find_plane_with_name("/device:GPU:0").lines if line.name.startswith("Stream")]
    launches = [(event.name, dict(event.stats)["correlation_id"]) for line in streams for event in line.events]
    sizes = collections.Counter(launch for _, launch in launches)
    graphs = {launch for name, launch in launches if "jax_ssm" in name}
    assert 0 < len(graphs) <= STEPS, launches
    # Beside the graphs there are the loop's own launch at each step, and those before and after the loop.
    assert len(sizes.keys() - graphs) <= STEPS + AROUND_THE_LOOP, launches
